"""Time every command and every public Python entry point, on a small and a large input.

Each case runs beside its peer, or beside a floor that does the least work of its kind. The result is
a table of the ratios. `inputs.py` makes the inputs from one corpus, `commands.py` lists the cases of
the command line, and `calls.py` those of Python. Run it as `python -m eval.speed.everything CORPUS`.
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from eval.common import CorpusParser, print_table
from eval.speed.everything.calls import list_call_cases
from eval.speed.everything.commands import list_command_cases
from eval.speed.everything.inputs import Case, Inputs, Timed
from eval.speed.timing import compile_bytecode


def main() -> None:
    parser = CorpusParser(description=__doc__)
    parser.add_argument(
        "--megabytes", type=float, nargs="+", default=[2, 128], help="These are the inputs' sizes."
    )
    parser.add_argument("--only", default="", help="Run the cases that match this expression.")
    parser.add_argument("--runs", type=int, default=2, help="Report the fastest of so many runs.")
    args = parser.parse_args()
    compile_bytecode()

    rows: dict[str, list[str]] = {}
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            inputs = Inputs(args.corpus, int(megabytes * 1e6), Path(scratch))
            cases = [*list_command_cases(inputs), *list_call_cases(inputs)]
            chosen = [case for case in cases if re.search(args.only, case.name)]
            for case, seconds, peer_seconds in time_cases(chosen, args.runs):
                cells = [f"{seconds:.2f}", f"{seconds / peer_seconds:.1f}"]
                rows.setdefault(case.name, [case.name, case.peer.name]).extend(cells)
                print(f"{megabytes:g} MB, {case.name}:", *cells, file=sys.stderr)

    header = ["case", "peer or floor"]
    for megabytes in args.megabytes:
        header += [f"seconds at {megabytes:g} MB", "ratio"]
    print_table(header, list(rows.values()))


def time_cases(cases: list[Case], runs: int) -> Iterator[tuple[Case, float, float]]:
    """Yield each case with its seconds and those of its peer. A shared peer is timed only once."""
    seconds: dict[Timed, float] = {}
    for case in cases:
        for timed in (case.peer, case.ours):
            if timed not in seconds:
                # Taking the fastest run also leaves out a first one that compiles kernels.
                seconds[timed] = min(timed.measure() for _ in range(runs))
        yield case, seconds[case.ours], seconds[case.peer]


if __name__ == "__main__":
    main()
