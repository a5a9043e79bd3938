"""Time `pack` with --link-field, --keep-together and --within, against the default on the same corpus."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eval.common import make_corpus_parser, read_records, write_records
from eval.speed.timing import compare_commands, measure, pack_command


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--link-field")
    parser.add_argument("--keep-together")
    parser.add_argument(
        "--within",
        type=int,
        nargs="*",
        default=[],
        help="For each number, time --within on a generated field with that many values.",
    )
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.jsonl")
        write_records(corpus, add_generated_fields(args.corpus, args.within))
        commands = {
            name: pack_command(corpus, args.tokenizer, args.chunk_size, *flags)
            for name, flags in list_configurations(args).items()
        }
        for command in commands.values():
            measure(command)  # This compiles the kernels.
        costs = compare_commands(commands, args.runs)
    default_cost = costs.pop("default")
    for name, cost in costs.items():
        print(f"{name} takes {cost.seconds / default_cost.seconds:.2f} times the default's time")


def add_generated_fields(corpus: str, value_counts: list[int]) -> Iterator[dict[str, Any]]:
    """Yield the records with a field "of N" for each count N, which cycles through N values."""
    for number, record in enumerate(read_records(corpus)):
        yield record | {f"of {count}": number % count for count in value_counts}


def list_configurations(args: argparse.Namespace) -> dict[str, list[str]]:
    """Return the flags of each configuration that is timed, by its name."""
    configurations: dict[str, list[str]] = {"default": []}
    for count in args.within:
        configurations[f"--within of {count}"] = ["--within", f"of {count}"]
    if args.link_field:
        configurations[f"--link-field {args.link_field}"] = ["--link-field", args.link_field]
    if args.keep_together:
        flags = ["--keep-together", args.keep_together, "--order-by", "id"]
        configurations[f"--keep-together {args.keep_together}"] = flags
    return configurations


if __name__ == "__main__":
    main()
