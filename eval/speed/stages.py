"""Time each stage of a `pack` against its floor, the part of its work that no packer could avoid."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from defrag.settings import Settings
from defrag.support.workers import choose_worker_count, limit_tokenizer_threads
from defrag.tokenize.tokenizer import load_tokenizer
from eval.common import make_corpus_parser, print_table, read_texts, tokenize_corpus
from retrievers.terms import count_terms

#: This program packs with debug logging, at which each step logs "<step> took <seconds> s".
PACK_PROGRAM = """
import logging, sys
logging.basicConfig(format="%(message)s")
logging.getLogger("defrag").setLevel("DEBUG")
import defrag
defrag.pack(sys.argv[1], sys.argv[2], tokenizer=sys.argv[3], chunk_size=int(sys.argv[4]))
"""
#: This stage also gets all the time that is spent outside the logged steps.
OVERHEAD = "starting and ending"
#: The stage that each logged step belongs to.
STAGE_OF_STEP = {
    "checking": OVERHEAD,
    "decoding": "tokenizing",
    "tokenizing": "tokenizing",
    "counting": "planning",
    "sizing buffers": "planning",
    "routing": "planning",
    "shuffling into buffers": "planning",
    "planning": "planning",
    "joining": "planning",
    "shuffling into shards": "writing",
    "writing": "writing",
    "measuring": "writing",
}
TEXTS_PER_BATCH = 1000


class Floor(NamedTuple):
    """The least work that a stage has to do."""

    description: str
    run: Callable[[], object]


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    cores = choose_worker_count(None)

    stage_times = defaultdict(list)
    floor_times = defaultdict(list)
    with limit_tokenizer_threads(cores):
        floors = prepare_floors(args, cores)
        for _ in range(args.runs + 1):
            for stage, seconds in time_stages(args).items():
                stage_times[stage].append(seconds)
                floor_times[stage].append(time_call(floors[stage].run))

    rows = []
    for stage, floor in floors.items():
        # The first run compiles the kernels, and does not count.
        stage_median = statistics.median(stage_times[stage][1:])
        floor_median = statistics.median(floor_times[stage][1:])
        rows.append([stage, f"{stage_median:.2f}", f"{floor_median:.2f}", floor.description])
    print(f"{cores} cores, median of {args.runs}")
    print_table(["stage", "seconds", "floor", "the floor's work"], rows)


def time_call(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def time_stages(args: argparse.Namespace) -> dict[str, float]:
    """Pack the corpus in a new process, and return the seconds that each stage took."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [args.corpus, scratch, args.tokenizer, str(args.chunk_size)]
        command = [sys.executable, "-c", PACK_PROGRAM, *arguments]
        started = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True)
        total_seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"defrag.pack failed:\n{process.stderr}")

    seconds_by_stage = dict.fromkeys(STAGE_OF_STEP.values(), 0.0)
    for step, seconds in re.findall(r"(.+) took ([\d.]+) s", process.stderr):
        if step not in STAGE_OF_STEP:
            print(f"{step!r} is not in STAGE_OF_STEP, so it counts as {OVERHEAD}.", file=sys.stderr)
        seconds_by_stage[STAGE_OF_STEP.get(step, OVERHEAD)] += float(seconds)
    seconds_by_stage[OVERHEAD] += total_seconds - sum(seconds_by_stage.values())
    return seconds_by_stage


def prepare_floors(args: argparse.Namespace, cores: int) -> dict[str, Floor]:
    """Read and tokenize the corpus, and return each stage's floor on it."""
    texts = read_texts(args.corpus)
    documents = tokenize_corpus(args.corpus, args.tokenizer).to_fragments(cores)
    return {
        OVERHEAD: Floor("importing numba, pyarrow and tokenizers", import_dependencies),
        "tokenizing": Floor(
            "loading the tokenizer, and encoding texts that are in memory",
            partial(encode_texts, texts, args.tokenizer, cores),
        ),
        "planning": Floor("counting each document's words", partial(count_terms, documents)),
        "writing": Floor(
            "writing the tokens to one file, and syncing it",
            partial(write_tokens, documents.tokens),
        ),
    }


def import_dependencies() -> None:
    subprocess.run([sys.executable, "-c", "import numba, pyarrow, tokenizers"], check=True)


def encode_texts(texts: list[str], tokenizer_name: str, cores: int) -> None:
    # The chunk size has no effect on the tokenizer.
    tokenizer = load_tokenizer(tokenizer_name, Settings.from_options(2, {}).options)
    starts = range(0, len(texts), TEXTS_PER_BATCH)
    batches = [texts[start : start + TEXTS_PER_BATCH] for start in starts]
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(tokenizer.encode, batches))


def write_tokens(tokens: np.ndarray) -> None:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "tokens").open("wb") as file:
        file.write(tokens.data)
        file.flush()
        os.fsync(file.fileno())


if __name__ == "__main__":
    main()
