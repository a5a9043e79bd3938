"""Time repacking a packed folder at another chunk size, against packing its text afresh."""

import tempfile
from pathlib import Path

from eval.common import make_corpus_parser
from eval.speed.timing import compare_commands, measure, pack_command


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument(
        "--first-size", type=int, default=2048, help="The chunk size of the folder to repack."
    )
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        # The first packing goes into this folder, because `measure` deletes its own.
        first_packing = pack_command(args.corpus, args.tokenizer, args.first_size)
        measure(lambda _: first_packing(Path(folder)))
        commands = {
            "fresh": pack_command(args.corpus, args.tokenizer, args.chunk_size),
            "repacked": pack_command(Path(folder, "out"), args.tokenizer, args.chunk_size),
        }
        costs = compare_commands(commands, args.runs)
    print(f"repacking takes {costs['repacked'].seconds / costs['fresh'].seconds:.2f} of the time")


if __name__ == "__main__":
    main()
