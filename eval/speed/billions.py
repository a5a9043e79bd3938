"""Pack, verify, shuffle and export billions of tokens, and a tenth of that: each stage's time, memory
and bytes read. The large run is killed once. Linux only; it needs 7 GB of disk for a billion tokens.
"""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np


class Meter(logging.Handler):
    """In the command's process, whose workers are threads: prints what was spent up to each stage's end."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self) -> None:
        while True:
            self.peak = max(self.peak, counter("status", "RssAnon") << 10)
            time.sleep(0.05)

    def emit(self, record: logging.LogRecord) -> None:
        if " took " in record.msg:
            self.note(record.args[0])

    def note(self, stage: str) -> None:
        spent = time.time(), time.process_time(), counter("io", "read_bytes")
        print(json.dumps([stage, self.peak, *spent]), flush=True)
        self.peak = counter("status", "RssAnon") << 10


def counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def metered(call: str, kill_after: str = "") -> dict[str, list[float]]:
    """For each stage: seconds, processor seconds, bytes from the disk, and peak memory."""
    os.sync()
    for path in (path for path in SCRATCH.rglob("*") if path.is_file()):  # so that all start cold
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    script = (
        "import logging, defrag; from eval.speed.billions import Meter; log = logging.getLogger('defrag');"
        f"log.setLevel('DEBUG'); log.addHandler(meter := Meter()); defrag.{call}; meter.note('ending')"
    )
    stages, before = {}, [time.time(), 0, 0]
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        for stage, peak, *spent in map(json.loads, run.stdout):
            *own, most = stages.get(stage, [0, 0, 0, 0])
            stages[stage], before = (
                [*np.add(own, np.subtract(spent, before)), max(most, peak)],
                spent,
            )
            if stage == kill_after:
                run.send_signal(signal.SIGKILL)
    if run.returncode != (-signal.SIGKILL if kill_after else 0):
        sys.exit(f"{call} failed")
    return stages


def show(title: str, stages: dict[str, list[float]], tokens: int) -> None:
    print(
        f"{title}, {tokens:,} tokens\n| stage | s | ns a token | CPU s | GB from disk | peak MB |"
    )
    every = np.array(list(stages.values()))
    for stage, own in (stages | {"all": [*every[:, :3].sum(axis=0), every[:, 3].max()]}).items():
        seconds, cpu, read, peak = own
        cells = f"{seconds:.1f} | {seconds / tokens * 1e9:.2f} | {cpu:.1f} | {read / 1e9:.1f}"
        print(f"| {stage} | {cells} | {peak / 1e6:.0f} |", flush=True)


def run_all(files: list[Path], kills: bool, workers: list[int]) -> None:
    packed, other = (str(SCRATCH / name) for name in ("packed", "other"))
    (inputs := SCRATCH / f"inputs-{len(files)}").mkdir(exist_ok=True)
    for file in (file for file in files if not (inputs / file.name).is_symlink()):
        (inputs / file.name).symlink_to(file)
    pack = f"pack({str(inputs)!r}, {packed!r}, tokenizer={args.tokenizer!r}, chunk_size={args.chunk_size})"
    first = metered(pack, "joining") if kills else {}
    stages = metered(pack)
    tokens = json.loads(Path(packed, "manifest.json").read_text())["ledger"]["tokens_placed"]
    if kills:
        show("pack until it was killed", first, tokens)
    show("pack, resumed" if kills else "pack", stages, tokens)
    calls = {
        "verify": f"verify({packed!r}",
        "shuffle": f"shuffle({packed!r}, {other!r}, seed=1",
        "export": f"export({packed!r}, {other + '/a'!r}, format='megatron'",
    }
    if args.with_inputs:
        calls["verify with inputs"] = f"verify({packed!r}, {str(inputs)!r}"
    for name, call in calls.items():
        for count in workers:
            show(f"{name}, {count} workers", metered(f"{call}, workers={count})"), tokens)
            shutil.rmtree(other, ignore_errors=True)
    shutil.rmtree(packed)


if __name__ == "__main__":
    from eval.common import make_corpus_parser
    from eval.speed.copies import write_copies

    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--tokens", type=float, default=1e10)
    parser.add_argument(
        "--scratch", type=Path, required=True, help="a folder; the text stays there"
    )
    parser.add_argument("--only", choices=["text", "tenth", "full"])
    parser.add_argument("--with-inputs", action="store_true", help="also verify against the text")
    args = parser.parse_args()
    SCRATCH = args.scratch.absolute()
    copies = write_copies(
        args.corpus,
        args.tokenizer,
        args.tokens / (10 if args.only == "tenth" else 1),
        SCRATCH / "text",
    )
    if args.only in (None, "tenth"):
        run_all(copies if args.only else copies[: round(len(copies) / 10)], False, [2, 1])
    if args.only in (None, "full"):
        run_all(copies, True, [2])
