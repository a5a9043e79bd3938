"""Measure how the time and memory of `pack` scale.

The "large" part compares four times a corpus with the corpus itself, and two workers with one. The
"awkward" part packs millions of tiny or identical documents, and very long chunks.
"""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from eval.common import make_corpus_parser, read_texts, tokenize_corpus, write_records
from eval.speed.copies import write_copies
from eval.speed.timing import Command, compare_commands, measure, pack_command, twice_at_once

COPIES = 4
MILLION = 1_000_000
REPEATED_TEXT = "The very same short document, over and over and over again."


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["large", "awkward"], help="Run only this part.")
    parser.add_argument("--keep", type=Path, help="Keep the generated corpora in this folder.")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "common.jsonl").exists():  # It is the last corpus to be written.
            write_corpora(folder, args, Path(scratch))
        # A small run with two buffers compiles the kernels.
        flags = ["--limit", 2000, "--buffer-size", 1000]
        measure(pack_command(folder / "once.jsonl", args.tokenizer, args.chunk_size, *flags))
        if args.only != "awkward":
            measure_large(folder, args)
        if args.only != "large":
            measure_awkward(folder, args)


def write_corpora(folder: Path, args: argparse.Namespace, scratch: Path) -> None:
    corpus_tokens = int(tokenize_corpus(args.corpus, args.tokenizer).lengths.sum())
    copies = write_copies(args.corpus, args.tokenizer, COPIES * corpus_tokens, scratch / "copies")
    write_texts(folder / "once.jsonl", read_texts(str(copies[0])))
    write_texts(folder / "large.jsonl", (text for copy in copies for text in read_texts(str(copy))))
    write_texts(folder / "small.jsonl", generate_tiny_texts(5 * MILLION))
    write_texts(folder / "same.jsonl", [REPEATED_TEXT] * MILLION)
    write_texts(folder / "common.jsonl", generate_tiny_texts(MILLION, prefix="everywhere "))


def write_texts(path: Path, texts: Iterable[str]) -> None:
    write_records(path, ({"text": text} for text in texts))


def generate_tiny_texts(count: int, prefix: str = "") -> Iterator[str]:
    """Yield texts of the prefix and four made-up words, whose frequencies follow Zipf's law."""
    word_numbers = np.random.default_rng(0).zipf(1.2, (count, 4)) % 100_000
    for row in word_numbers:
        yield prefix + " ".join(f"w{number}" for number in row.tolist())


def pack_with_workers(corpus: Path, workers: int, args: argparse.Namespace) -> Command:
    return pack_command(corpus, args.tokenizer, args.chunk_size, "--workers", workers)


def measure_large(folder: Path, args: argparse.Namespace) -> None:
    once = folder / "once.jsonl"
    large = folder / "large.jsonl"
    commands = {
        "the corpus": pack_with_workers(once, 2, args),
        "four times, two workers": pack_with_workers(large, 2, args),
        "four times, one worker": pack_with_workers(large, 1, args),
        "the corpus, one worker": pack_with_workers(once, 1, args),
        "two such runs at once": twice_at_once(pack_with_workers(once, 1, args)),
    }
    costs = compare_commands(commands, args.runs)
    seconds = {name: cost.seconds for name, cost in costs.items()}
    growth = seconds["four times, two workers"] / seconds["the corpus"]
    speed_up = seconds["four times, one worker"] / seconds["four times, two workers"]
    best_speed_up = 2 * seconds["the corpus, one worker"] / seconds["two such runs at once"]
    print(
        f"four times the corpus takes {growth:.1f} times as long; two workers are "
        f"{speed_up:.2f} times as fast as one, and two separate runs {best_speed_up:.2f}"
    )


def measure_awkward(folder: Path, args: argparse.Namespace) -> None:
    long_chunks = pack_command(folder / "once.jsonl", args.tokenizer, 131_072, "--workers", 2)
    commands = {
        "5 million tiny documents": pack_with_workers(folder / "small.jsonl", 2, args),
        "a million identical documents": pack_with_workers(folder / "same.jsonl", 2, args),
        "one term in a million documents": pack_with_workers(folder / "common.jsonl", 2, args),
        "chunk size 131,072": long_chunks,
    }
    compare_commands(commands, args.runs)


if __name__ == "__main__":
    main()
