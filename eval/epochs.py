"""Pack a corpus for several epochs, and measure how alike the epochs are and what each one keeps."""

import itertools
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from common import make_corpus_parser, print_table

import defrag

Group = list[dict[str, int]]


def main() -> None:
    parser = make_corpus_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options = {"tokenizer": args.tokenizer, "chunk_size": args.chunk_size}
        defrag.pack(args.corpus, scratch, epochs=args.epochs, **options)
        groups_by_epoch = read_groups(Path(scratch), args.epochs)

    pairs = [list_pairs(groups) for groups in groups_by_epoch]
    rows = []
    for epoch, groups in enumerate(groups_by_epoch):
        tokens = sum(span["length"] for group in groups for span in group)
        related_tokens = sum(span["length"] for group in groups for span in group[1:])
        chunk_count = len({group[0]["chunk"] for group in groups})
        others = pairs[:epoch] + pairs[epoch + 1 :]
        recurring = max((len(pairs[epoch] & other) for other in others), default=0)
        rows.append(
            [
                epoch,
                f"{tokens / (chunk_count * args.chunk_size):.4f}",
                f"{related_tokens / tokens:.1%}",
                f"{recurring / max(len(pairs[epoch]), 1):.1%}",
            ]
        )
    print_table(["epoch", "fill", "related context", "most pairs that another epoch has too"], rows)


def read_groups(folder: Path, epoch_count: int) -> list[list[Group]]:
    """Return the groups of each epoch, each as a list of its spans."""
    columns = ["chunk", "group", "doc", "length", "repeat"]
    spans = pq.read_table(sorted(folder.glob("spans-*.parquet")), columns=columns).to_pylist()
    groups_by_epoch: list[list[Group]] = [[] for _ in range(epoch_count)]
    for _, members in itertools.groupby(spans, lambda span: (span["chunk"], span["group"])):
        group = list(members)
        groups_by_epoch[group[0]["repeat"]].append(group)
    return groups_by_epoch


def list_pairs(groups: list[Group]) -> set[tuple[int, int]]:
    """Return the pairs of documents that share one of these groups."""
    pairs: set[tuple[int, int]] = set()
    for group in groups:
        pairs.update(itertools.combinations(sorted({span["doc"] for span in group}), 2))
    return pairs


if __name__ == "__main__":
    main()
