"""Time `pack` on many small JSONL files, against the same records in one file."""

import tempfile
from pathlib import Path

import fsspec

from eval.common import make_corpus_parser
from eval.speed.timing import compare_commands, measure, pack_command


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--files", type=int, default=5000, help="The number of small files.")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with fsspec.open(args.corpus, compression="infer") as file:
        lines = file.read().splitlines(keepends=True)

    with tempfile.TemporaryDirectory() as scratch:
        one_file = Path(scratch, "one.jsonl")
        one_file.write_bytes(b"".join(lines))
        many_files = Path(scratch, "many")
        many_files.mkdir()
        for number in range(args.files):
            start = number * len(lines) // args.files
            end = (number + 1) * len(lines) // args.files
            (many_files / f"{number:06}.jsonl").write_bytes(b"".join(lines[start:end]))

        commands = {
            "one file": pack_command(one_file, args.tokenizer, args.chunk_size),
            "many files": pack_command(many_files, args.tokenizer, args.chunk_size),
        }
        measure(commands["one file"])  # This compiles the kernels.
        costs = compare_commands(commands, args.runs)
    ratio = costs["many files"].seconds / costs["one file"].seconds
    print(f"{args.files:,} files take {ratio:.2f} times as long as one")


if __name__ == "__main__":
    main()
