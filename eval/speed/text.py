"""Time `defrag pack` from text to chunks, against the usual `datasets` pipeline."""

from pathlib import Path

from eval.common import make_corpus_parser
from eval.speed import peers
from eval.speed.timing import compare_commands, measure, pack_command


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    def datasets_command(scratch: Path) -> list[object]:
        arguments = [args.corpus, args.tokenizer, args.chunk_size, scratch]
        return [peers.__file__, "group_texts", *arguments]

    defrag_command = pack_command(args.corpus, args.tokenizer, args.chunk_size)
    # This compiles the kernels and fetches the tokenizer. It keeps no tokens for the later runs.
    measure(defrag_command)
    costs = compare_commands({"defrag": defrag_command, "datasets": datasets_command}, args.runs)
    print(f"defrag is {costs['datasets'].seconds / costs['defrag'].seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
