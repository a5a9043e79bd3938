"""A first run against a later one: after a fresh `pip install`, and with no compiled kernels."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from eval.common import corpus_parser
from eval.speed.timing import measure, pack

parser = corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()

command = pack(Path(args.corpus).absolute(), args.tokenizer, args.chunk_size)
measure(command)  # fetches the tokenizer

with tempfile.TemporaryDirectory() as scratch:
    installed, site, cache = (Path(scratch, name) for name in ("installed", "site", "cache"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", installed]
    started = time.perf_counter()
    subprocess.run([*pip, Path(__file__).parents[2]], check=True)
    print(
        f"building and installing, without the dependencies: {time.perf_counter() - started:.0f} s"
    )

    # The runs import a new copy of that install, and see no other kernels.
    os.environ.pop("NUMBA_CACHE_DIR", None)
    os.environ.update(PYTHONPATH=str(site), PYTHONSAFEPATH="1", DEFRAG_CACHE=str(cache))
    for case, lacks in {"a fresh install": [], "no compiled kernels": ["defrag-kernels"]}.items():
        pairs = []
        for _ in range(args.runs):
            shutil.copytree(installed, site, ignore=shutil.ignore_patterns(*lacks))
            pairs.append((measure(command).seconds, measure(command).seconds))
            compiled = len(list(site.glob("**/__pycache__/**/*.nbi")))
            shutil.rmtree(site)
        first, later = map(statistics.median, zip(*pairs, strict=True))
        times = f"{first:.1f} s, then {later:.1f} s: {first / later:.2f} times as long"
        print(f"{case}, median of {args.runs}: {times}; {compiled} kernels compiled")
