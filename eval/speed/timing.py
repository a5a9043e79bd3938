"""Time whole commands, for the benchmarks. Only ratios within one run carry over to other machines."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# Given an empty scratch folder, the arguments to Python.
Command = Callable[[Path], Sequence[object]]


class Cost(NamedTuple):
    seconds: float
    #: The most memory of its own (mapped files aside) that the process held; 0 where unknown.
    megabytes: float


def measure(command: Command) -> Cost:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        arguments = [sys.executable, *map(str, command(Path(scratch)))]
        started, peak = time.perf_counter(), 0.0
        with subprocess.Popen(arguments, stdout=output, stderr=output) as process:
            while process.poll() is None:
                peak = max(peak, _own_megabytes(process.pid))
                time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{output.read().decode()[-3000:]}")
        return Cost(seconds, peak)


def race(commands: Mapping[str, Command], runs: int) -> dict[str, Cost]:
    """The median time and highest memory of each command. They take turns, to share the noise."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            costs[name].append(measure(command))
    print(f"{os.cpu_count()} cores, median of {runs}")
    medians = {}
    for name, found in costs.items():
        seconds = [cost.seconds for cost in found]
        medians[name] = cost = Cost(statistics.median(seconds), max(c.megabytes for c in found))
        each = ", ".join(f"{s:.1f}" for s in seconds)
        print(f"{name:<34}{cost.seconds:8.2f} s{cost.megabytes:8.0f} MB   ({each})", flush=True)
    return medians


def pack(corpus: object, tokenizer: str, chunk_size: int, *flags: object) -> Command:
    return lambda scratch: [
        "-m", "defrag", "pack", corpus, "-o", scratch / "out", "--tokenizer", tokenizer,
        "--chunk-size", chunk_size, *flags,
    ]  # fmt: skip


def twice_at_once(command: Command) -> Command:
    """Two runs that share nothing: no program can gain more from a second core than these do."""

    def both(scratch: Path) -> list[str]:
        runs = [[sys.executable, *map(str, command(scratch / name))] for name in "ab"]
        start = f"[subprocess.Popen(run) for run in {runs!r}]"
        return ["-c", f"import subprocess, sys; sys.exit(any([p.wait() for p in {start}]))"]

    return both


def _own_megabytes(pid: int) -> float:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:  # not Linux, or the process has just ended
        return 0
    return sum(int(line.split()[1]) for line in status.splitlines() if "RssAnon" in line) / 1024
