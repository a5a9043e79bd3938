"""Time `defrag pack` from text to chunks, against the fastest random packer and against `datasets`."""

import tempfile
from pathlib import Path

from eval.common import make_corpus_parser
from eval.speed.timing import compare_commands, measure, pack_command, peer_command, save_definition

FASTEST = "the fastest random packer"


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-datasets", action="store_true", help="Leave out the slow peer.")
    args = parser.parse_args()
    packing = (args.corpus, args.tokenizer, args.chunk_size)

    with tempfile.TemporaryDirectory() as scratch:
        definition, eos_id = save_definition(args.tokenizer, Path(scratch))
        commands = {
            FASTEST: peer_command(
                "fastest_random", args.corpus, definition, eos_id, args.chunk_size
            ),
            "related": pack_command(*packing),
            "random": pack_command(*packing, "--strategy", "random"),
            "best-fit": pack_command(*packing, "--strategy", "best-fit"),
            "related, one worker": pack_command(*packing, "--workers", 1),
        }
        if not args.no_datasets:
            commands["datasets"] = peer_command("group_texts", *packing)
        # This compiles the kernels. It keeps no tokens for the later runs.
        measure(commands["related"])
        costs = compare_commands(commands, args.runs)

    seconds = {name: cost.seconds for name, cost in costs.items()}
    for strategy in ("related", "random", "best-fit"):
        print(
            f"{strategy} takes {seconds[strategy] / seconds[FASTEST]:.2f} times as long as {FASTEST}"
        )
    speed_up = seconds["related, one worker"] / seconds["related"]
    print(f"all workers are {speed_up:.2f} times as fast as one")
    if "datasets" in seconds:
        print(
            f"related is {seconds['datasets'] / seconds['related']:.1f} times as fast as datasets"
        )


if __name__ == "__main__":
    main()
