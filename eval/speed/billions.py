"""Measure each stage of pack, verify, shuffle and export on billions of tokens, against a tenth of that.

For each stage, the script prints the time, the peak memory and the bytes read from the disk. The large
`pack` is killed after planning, and then resumed. The script runs only on Linux, and needs 7 GB of
disk for each billion tokens.
"""

import argparse
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

#: The large run is killed after this stage, which is the last one of planning.
LAST_PLANNING_STAGE = "joining"
#: This program runs one command in a process of its own, and prints a reading after each stage.
METERED_PROGRAM = """
import logging
import defrag
from eval.speed.billions import StageMeter

meter = StageMeter()
logging.getLogger("defrag").setLevel("DEBUG")
logging.getLogger("defrag").addHandler(meter)
defrag.{call}
meter.print_reading("ending")
"""


@dataclass
class Usage:
    """The resources that a stage or a whole command used."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    bytes_read: int = 0
    peak_bytes: int = 0

    def add(self, other: "Usage") -> None:
        self.seconds += other.seconds
        self.cpu_seconds += other.cpu_seconds
        self.bytes_read += other.bytes_read
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)


class StageMeter(logging.Handler):
    """A log handler that prints its process's counters, as a line of JSON, whenever a stage ends.

    The counters cover the workers only while those are threads.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        threading.Thread(target=self.watch_memory, daemon=True).start()

    def watch_memory(self) -> None:
        while True:
            self.peak_bytes = max(self.peak_bytes, read_anonymous_memory())
            time.sleep(0.05)

    def emit(self, record: logging.LogRecord) -> None:
        # The workers log "<stage> took <seconds> s" at the end of every stage.
        stage, separator, _ = record.getMessage().partition(" took ")
        if separator:
            self.print_reading(stage)

    def print_reading(self, stage: str) -> None:
        """Print the running totals, and the peak memory since the last reading."""
        reading = {
            "stage": stage,
            "time": time.time(),
            "cpu_seconds": time.process_time(),
            "bytes_read": read_process_counter("io", "read_bytes"),
            "peak_bytes": self.peak_bytes,
        }
        print(json.dumps(reading), flush=True)
        self.peak_bytes = read_anonymous_memory()


def read_process_counter(file_name: str, counter: str) -> int:
    lines = Path("/proc/self", file_name).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(counter))


def read_anonymous_memory() -> int:
    """Return the bytes of memory that this process holds, without mapped files."""
    return read_process_counter("status", "RssAnon") * 1024


def main() -> None:
    # The measured processes import this module, and must not pay for these imports.
    from eval.common import make_corpus_parser
    from eval.speed.copies import write_copies

    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--tokens", type=float, default=1e10, help="The size of the large corpus.")
    parser.add_argument(
        "--scratch", type=Path, required=True, help="A work folder, which keeps the generated text."
    )
    parser.add_argument(
        "--only",
        choices=["text", "tenth", "full"],
        help="Only generate the text, or only run on the small or on the large corpus.",
    )
    parser.add_argument("--with-inputs", action="store_true", help="Also verify against the text.")
    args = parser.parse_args()
    args.scratch = args.scratch.absolute()

    tokens = args.tokens
    if args.only == "tenth":
        tokens /= 10
    files = write_copies(args.corpus, args.tokenizer, tokens, args.scratch / "text")

    if args.only == "tenth":
        measure_commands(files, args, interrupt=False, worker_counts=[2, 1])
    if args.only is None:
        first_tenth = files[: max(round(len(files) / 10), 1)]
        measure_commands(first_tenth, args, interrupt=False, worker_counts=[2, 1])
    if args.only in (None, "full"):
        measure_commands(files, args, interrupt=True, worker_counts=[2])


def measure_commands(
    files: list[Path], args: argparse.Namespace, interrupt: bool, worker_counts: list[int]
) -> None:
    """Pack the files, run the other commands on the result, and print a table for each command."""
    inputs = str(link_inputs(files, args.scratch))
    packed = str(args.scratch / "packed")
    derived = str(args.scratch / "other")

    options = f"tokenizer={args.tokenizer!r}, chunk_size={args.chunk_size}"
    pack_call = f"pack({inputs!r}, {packed!r}, {options})"
    pack_runs = {}
    if interrupt:
        killed_run = measure_stages(pack_call, args.scratch, kill_after=LAST_PLANNING_STAGE)
        pack_runs["pack until it was killed"] = killed_run
        pack_runs["pack, resumed"] = measure_stages(pack_call, args.scratch)
    else:
        pack_runs["pack"] = measure_stages(pack_call, args.scratch)
    manifest = json.loads(Path(packed, "manifest.json").read_text())
    tokens = manifest["ledger"]["tokens_placed"]
    for title, stages in pack_runs.items():
        print_stages(title, stages, tokens)

    exported = f"{derived}/a"
    call_by_title = {
        "verify": ("verify", repr(packed)),
        "shuffle": ("shuffle", f"{packed!r}, {derived!r}, seed=1"),
        "export": ("export", f"{packed!r}, {exported!r}, format='megatron'"),
    }
    if args.with_inputs:
        call_by_title["verify with inputs"] = ("verify", f"{packed!r}, {inputs!r}")
    for title, (function, arguments) in call_by_title.items():
        for workers in worker_counts:
            stages = measure_stages(f"{function}({arguments}, workers={workers})", args.scratch)
            print_stages(f"{title}, {workers} workers", stages, tokens)
            shutil.rmtree(derived, ignore_errors=True)
    shutil.rmtree(packed)


def link_inputs(files: list[Path], scratch: Path) -> Path:
    """Return a folder of symbolic links to exactly these files."""
    folder = scratch / f"inputs-{len(files)}"
    folder.mkdir(exist_ok=True)
    for file in files:
        link = folder / file.name
        if not link.is_symlink():
            link.symlink_to(file)
    return folder


def measure_stages(call: str, scratch: Path, kill_after: str | None = None) -> dict[str, Usage]:
    """Run `defrag.<call>` in a new process with a cold cache, and return what each stage used."""
    evict_from_page_cache(scratch)
    command = [sys.executable, "-c", METERED_PROGRAM.format(call=call)]
    stages: dict[str, Usage] = defaultdict(Usage)
    previous = {"time": time.time(), "cpu_seconds": 0, "bytes_read": 0}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        for line in process.stdout:
            reading = json.loads(line)
            usage = Usage(
                seconds=reading["time"] - previous["time"],
                cpu_seconds=reading["cpu_seconds"] - previous["cpu_seconds"],
                bytes_read=reading["bytes_read"] - previous["bytes_read"],
                peak_bytes=reading["peak_bytes"],
            )
            stages[reading["stage"]].add(usage)
            previous = reading
            if reading["stage"] == kill_after:
                process.send_signal(signal.SIGKILL)

    if process.returncode == 0 and kill_after:
        sys.exit(f"defrag.{call} ended before it could be killed after the stage {kill_after!r}.")
    was_killed_on_purpose = kill_after in stages and process.returncode == -signal.SIGKILL
    if process.returncode != 0 and not was_killed_on_purpose:
        sys.exit(f"defrag.{call} failed with the exit status {process.returncode}.")
    return stages


def evict_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_stages(title: str, stages: dict[str, Usage], tokens: int) -> None:
    """Print a Markdown table with a row for each stage, and one for their total."""
    total = Usage()
    for usage in stages.values():
        total.add(usage)
    print(f"\n{title}, {tokens:,} tokens\n")
    print("| stage | s | ns a token | CPU s | GB from disk | peak MB |")
    print("|---|---|---|---|---|---|")
    for stage, usage in [*stages.items(), ("all", total)]:
        cells = [
            stage,
            f"{usage.seconds:.1f}",
            f"{usage.seconds / tokens * 1e9:.2f}",
            f"{usage.cpu_seconds:.1f}",
            f"{usage.bytes_read / 1e9:.1f}",
            f"{usage.peak_bytes / 1e6:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
