"""How long ranks wait for the slowest, with and without `balance`, and what it does to the mix of steps."""

import json
import tempfile

import fsspec
import numpy as np
from common import corpus_parser

import defrag
from defrag.batches.layout import attention_lengths
from defrag.batches.order import STRETCH
from defrag.training import PackedDataset

parser = corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--topic-field", default="topics")
parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
TOPICS = 20


def swing(values: np.ndarray) -> float:
    """The standard deviation of the columns' means over every run of STRETCH steps."""
    if len(values) <= STRETCH or not values.size:
        return np.nan
    runs = np.lib.stride_tricks.sliding_window_view(values, STRETCH, axis=0).mean(axis=-1)
    return float(np.sqrt(((runs - values.mean(axis=0)) ** 2).mean()))


with fsspec.open(args.corpus, "rt", compression="infer", encoding="utf-8") as lines:
    labels = [np.atleast_1d(json.loads(line).get(args.topic_field, [])) for line in lines]
names, counts = np.unique(np.concatenate(labels), return_counts=True)
topics = np.array([np.isin(names[np.argsort(-counts)[:TOPICS]], own) for own in labels])

with tempfile.TemporaryDirectory() as scratch:
    folder = defrag.pack(args.corpus, scratch, tokenizer=args.tokenizer, chunk_size=args.chunk_size)
    print("| ranks | balance | slowest / mean | swing of fragments a chunk | swing of topics |")
    print("|---" * 5 + "|")
    for ranks in args.ranks:
        for balance in (False, True):
            dataset, found = PackedDataset(folder, pad_to=ranks, balance=balance), []
            for epoch in range(args.epochs):
                dataset.set_epoch(epoch)
                samples = [dataset[i] for i in range(len(folder) // ranks * ranks)]
                spans = (
                    attention_lengths(s["fragment_lens"], s["fragment_groups"], "group")
                    for s in samples
                )
                costs = np.reshape([np.square(own).sum() for own in spans], (-1, ranks))
                mix = np.array([[len(s["docs"]), *topics[s["docs"]].sum(axis=0)] for s in samples])
                mix = mix.reshape(len(costs), ranks, -1).mean(axis=1)
                waits = (costs.max(axis=1) / costs.mean(axis=1)).mean()
                found.append([waits, swing(mix[:, :1]), swing(mix[:, 1:])])
            cells = ("-" if np.isnan(x) else f"{x:.3g}" for x in np.mean(found, axis=0))
            print(f"| {ranks} | {balance} |", " | ".join(cells), "|")
print(f"\nA swing needs an epoch of over {STRETCH} steps, and that of topics needs --topic-field.")
