"""This module times whole commands for the benchmarks.

Only the ratios within one run carry over to other machines.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import defrag
import retrievers
from defrag.settings import Settings
from defrag.tokenize.tokenizer import load_tokenizer
from eval.speed import peers

#: A command is a function from an empty scratch folder to the arguments of the Python interpreter.
Command = Callable[[Path], Sequence[object]]

_RUN_CONCURRENTLY = """
import subprocess, sys
processes = [subprocess.Popen(arguments) for arguments in {argument_lists!r}]
statuses = [process.wait() for process in processes]
sys.exit(any(statuses))
"""


class Cost(NamedTuple):
    """The time and the memory that a command took."""

    seconds: float
    #: The peak memory of the process, without mapped files. It is 0 on systems other than Linux.
    megabytes: float


def measure(command: Command) -> Cost:
    """Run the command once and return its cost. If it fails, exit with the end of its output."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        arguments = _build_arguments(command, Path(scratch))
        peak_megabytes = 0.0
        started = time.perf_counter()
        with subprocess.Popen(arguments, stdout=output, stderr=output) as process:
            while process.poll() is None:
                peak_megabytes = max(peak_megabytes, _read_megabytes(process.pid))
                time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{output.read().decode()[-3000:]}")
        return Cost(seconds, peak_megabytes)


def compare_commands(commands: Mapping[str, Command], runs: int) -> dict[str, Cost]:
    """Print and return each command's median time and highest memory over so many runs.

    The commands take turns, so that changes in the machine's load affect all of them alike.
    """
    compile_bytecode()
    costs_by_name: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            costs_by_name[name].append(measure(command))

    print(f"{os.cpu_count()} cores, median of {runs}")
    summaries = {}
    for name, costs in costs_by_name.items():
        seconds = statistics.median(cost.seconds for cost in costs)
        megabytes = max(cost.megabytes for cost in costs)
        all_times = ", ".join(f"{cost.seconds:.1f}" for cost in costs)
        print(f"{name:<34}{seconds:8.2f} s{megabytes:8.0f} MB   ({all_times})", flush=True)
        summaries[name] = Cost(seconds, megabytes)
    return summaries


def pack_command(corpus: str | Path, tokenizer: str, chunk_size: int, *flags: object) -> Command:
    """Return a command that runs `defrag pack`, with its output in the scratch folder's `out`."""
    options = ["--tokenizer", tokenizer, "--chunk-size", chunk_size, *flags]
    return lambda scratch: ["-m", "defrag", "pack", corpus, "-o", scratch / "out", *options]


def peer_command(name: str, *arguments: object) -> Command:
    """Return a command that runs a function of `peers`. The scratch folder is its last argument."""
    return lambda scratch: [peers.__file__, name, *arguments, scratch]


def save_definition(tokenizer: str, folder: Path) -> tuple[Path, int]:
    """Save a tokenizer's tokenizer.json for a peer, and return its path and the id of its EOS."""
    loaded = load_tokenizer(tokenizer, Settings.from_options(2, {}).options)
    path = folder / f"{Path(tokenizer).name}.json"
    path.write_text(loaded.definition or "", "utf-8")
    return path, loaded.eos_id


def compile_bytecode() -> None:
    """Compile defrag's modules as pip does when it installs them, and as the peers' modules are."""
    for package in (defrag, retrievers):
        compileall.compile_dir(package.__path__[0], quiet=1)


def twice_at_once(command: Command) -> Command:
    """Return a command that runs two copies of `command` at the same time.

    They share nothing, so no program can gain more from a second core than they do.
    """

    def run_both(scratch: Path) -> list[str]:
        argument_lists = [_build_arguments(command, scratch / name) for name in ("a", "b")]
        return ["-c", _RUN_CONCURRENTLY.format(argument_lists=argument_lists)]

    return run_both


def _build_arguments(command: Command, scratch: Path) -> list[str]:
    return [sys.executable, *map(str, command(scratch))]


def _read_megabytes(pid: int) -> float:
    """Return the anonymous memory of a process, or 0 if it is unknown."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:  # This is not Linux, or the process has just ended.
        return 0
    for line in status.splitlines():
        if line.startswith("RssAnon"):
            return int(line.split()[1]) / 1024
    return 0
