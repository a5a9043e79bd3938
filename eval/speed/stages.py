"""Each stage of a `pack` beside its floor: the part of it that no packer could leave out."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from defrag.settings import Settings
from defrag.support.workers import choose_worker_count, limit_tokenizer_threads
from defrag.tokenize.tokenizer import load_tokenizer
from eval.common import make_corpus_parser, read_texts, tokenize_corpus
from retrievers.terms import count_terms

# The stages log their times at debug level.
RUN = """
import logging, sys
logging.basicConfig(format="%(message)s")
logging.getLogger("defrag").setLevel("DEBUG")
import defrag
defrag.pack(sys.argv[1], sys.argv[2], tokenizer=sys.argv[3], chunk_size=int(sys.argv[4]))
"""
BATCH = 1000  # texts

parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()
cores = choose_worker_count(None)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def stages() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        given = [args.corpus, scratch, args.tokenizer, str(args.chunk_size)]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", RUN, *given], capture_output=True, check=True)
        total = time.perf_counter() - started
    took: Counter[str] = Counter()
    for name, seconds in re.findall(r"(.+) took ([\d.]+) s", done.stderr.decode()):
        took[name] += float(seconds)
    stages = {
        "tokenizing": took["tokenizing"],
        "planning": took["routing"] + took["planning"] + took["joining"],
        "writing": took["dealing to shards"] + took["writing"] + took["measuring"],
    }
    return stages | {"starting and ending": total - sum(stages.values())}


def importing() -> None:
    subprocess.run([sys.executable, "-c", "import numba, pyarrow, tokenizers"], check=True)


def encoding() -> None:
    tokenizer = load_tokenizer(args.tokenizer, Settings.from_options(2, {}).options)
    with ThreadPoolExecutor(cores) as threads:
        batches = (texts[first : first + BATCH] for first in range(0, len(texts), BATCH))
        list(threads.map(tokenizer.encode, batches))


def syncing() -> None:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "tokens").open("wb") as file:
        file.write(fragments.tokens.data)
        os.fsync(file.fileno())


FLOORS: dict[str, tuple[str, Callable[[], object]]] = {
    "starting and ending": ("importing numba, pyarrow and tokenizers", importing),
    "tokenizing": ("loading the tokenizer, and encoding texts that are in memory", encoding),
    "planning": ("counting each document's words", lambda: count_terms(fragments)),
    "writing": ("writing the tokens to one file, and syncing it", syncing),
}

with limit_tokenizer_threads(cores):
    texts, buffer = read_texts(args.corpus), tokenize_corpus(args.corpus, args.tokenizer)
    rows = np.arange(len(buffer))
    fragments = buffer.fragments(rows, 0 * rows, buffer.lengths, cores)
    # The first round compiles the kernels.
    _, *rounds = (
        {name: (seconds, timed(FLOORS[name][1])) for name, seconds in stages().items()}
        for _ in range(args.runs + 1)
    )
print(f"{cores} cores, median of {args.runs}\n| stage | seconds | its floor | which is |")
print("|---" * 4 + "|")
for name, (floor, _) in FLOORS.items():
    medians = (statistics.median(found[name][side] for found in rounds) for side in (0, 1))
    print(f"| {name} |", *(f"{seconds:.2f} |" for seconds in medians), f"{floor} |")
