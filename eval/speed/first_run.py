"""Time the first pack after an install against a later one, with and without `defrag warm`."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from eval.common import make_corpus_parser
from eval.speed.timing import Command, measure, pack_command

PROJECT_ROOT = Path(__file__).parents[2]


def time_command(description: str, *command: str | Path) -> None:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"{description}: {time.perf_counter() - started:.0f} s")


def compare_runs(case: str, command: Command, install: Path, site: Path, runs: int) -> None:
    """Print the times of a first and a second run of `command`, in a new copy of `install` at `site`."""
    first_seconds = []
    later_seconds = []
    for _ in range(runs):
        shutil.copytree(install, site)
        first_seconds.append(measure(command).seconds)
        later_seconds.append(measure(command).seconds)
        compiled_count = len(list(site.glob("**/__pycache__/**/*.nbi")))
        shutil.rmtree(site)
    first = statistics.median(first_seconds)
    later = statistics.median(later_seconds)
    times = f"{first:.1f} s, then {later:.1f} s: {first / later:.2f} times as long"
    print(f"{case}, median of {runs}: {times}; {compiled_count} kernels compiled")


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    command = pack_command(Path(args.corpus).absolute(), args.tokenizer, args.chunk_size)
    measure(command)  # This fetches the tokenizer.

    with tempfile.TemporaryDirectory() as scratch:
        install = Path(scratch, "install")
        site = Path(scratch, "site")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", install]
        time_command("building and installing, without the dependencies", *pip, PROJECT_ROOT)

        # The runs import their own copy of that install, and see no other kernels.
        os.environ.pop("NUMBA_CACHE_DIR", None)
        os.environ["PYTHONPATH"] = str(site)
        os.environ["PYTHONSAFEPATH"] = "1"
        os.environ["DEFRAG_CACHE"] = str(Path(scratch, "cache"))
        compare_runs("a fresh install", command, install, site, args.runs)

        install.rename(site)
        time_command("defrag warm", sys.executable, "-m", "defrag", "warm")
        site.rename(install)
        compare_runs("after defrag warm", command, install, site, args.runs)


if __name__ == "__main__":
    main()
