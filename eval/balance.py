"""Measure how long ranks wait for the slowest one, with and without `balance`.

Balancing reorders chunks, so the script also shows how much the mix of data swings between steps.
"""

import argparse
import tempfile

import numpy as np
from common import make_corpus_parser, print_table, read_records

import defrag
from defrag.batches.layout import merge_into_spans
from defrag.batches.order import STEPS_PER_STRETCH
from defrag.training import PackedDataset

# The swing is measured for so many of the commonest topics.
TOPIC_COUNT = 20


def main() -> None:
    args = parse_arguments()
    has_topic = read_topic_matrix(args.corpus, args.topic_field)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = defrag.pack(
            args.corpus, scratch, tokenizer=args.tokenizer, chunk_size=args.chunk_size
        )
        for ranks in args.ranks:
            step_count = len(folder) // ranks
            for balance in (False, True):
                dataset = PackedDataset(folder, pad_to=ranks, balance=balance)
                figures_by_epoch = []
                for epoch in range(args.epochs):
                    dataset.set_epoch(epoch)
                    figures_by_epoch.append(measure_epoch(dataset, step_count, ranks, has_topic))
                means = np.mean(figures_by_epoch, axis=0)
                cells = ["-" if np.isnan(mean) else f"{mean:.3g}" for mean in means]
                rows.append([ranks, balance, *cells])
    header = ["ranks", "balance", "slowest / mean", "swing of fragments a chunk", "swing of topics"]
    print_table(header, rows)
    print(
        f"\nA swing needs an epoch of over {STEPS_PER_STRETCH} steps, and that of topics needs --topic-field."
    )


def parse_arguments() -> argparse.Namespace:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--topic-field", default="topics")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--epochs", type=int, default=5)
    return parser.parse_args()


def read_topic_matrix(corpus: str, topic_field: str) -> np.ndarray:
    """Return whether each document has each of the commonest topics, as [document, topic]."""
    topic_lists = [np.atleast_1d(record.get(topic_field, [])) for record in read_records(corpus)]
    names, counts = np.unique(np.concatenate(topic_lists), return_counts=True)
    commonest = names[np.argsort(-counts)[:TOPIC_COUNT]]
    return np.array([np.isin(commonest, topics) for topics in topic_lists])


def measure_epoch(
    dataset: PackedDataset, step_count: int, ranks: int, has_topic: np.ndarray
) -> list[float]:
    """Return the slowest rank's cost over the mean cost, and the swings of fragments and of topics.

    Each step takes one chunk for each rank. A chunk costs the sum of its squared attention spans.
    """
    costs = []
    fragment_counts = []
    topic_counts = []
    for index in range(step_count * ranks):
        sample = dataset[index]
        lengths = merge_into_spans(sample["fragment_lens"], sample["fragment_groups"], "group")
        costs.append(np.square(lengths).sum())
        fragment_counts.append(len(sample["docs"]))
        topic_counts.append(has_topic[sample["docs"]].sum(axis=0))

    costs_by_step = np.reshape(costs, (step_count, ranks))
    slowest_over_mean = (costs_by_step.max(axis=1) / costs_by_step.mean(axis=1)).mean()
    fragments_by_step = np.reshape(fragment_counts, (step_count, ranks, 1)).mean(axis=1)
    topics_by_step = np.reshape(topic_counts, (step_count, ranks, has_topic.shape[1])).mean(axis=1)
    return [slowest_over_mean, measure_swing(fragments_by_step), measure_swing(topics_by_step)]


def measure_swing(values: np.ndarray) -> float:
    """Return how far the means over a stretch of steps stray from the overall means.

    `values` is [step, quantity]. The result is a root mean square, or NaN if there is too little.
    """
    if len(values) <= STEPS_PER_STRETCH or values.size == 0:
        return np.nan
    windows = np.lib.stride_tricks.sliding_window_view(values, STEPS_PER_STRETCH, axis=0)
    deviations = windows.mean(axis=-1) - values.mean(axis=0)
    return float(np.sqrt((deviations**2).mean()))


if __name__ == "__main__":
    main()
