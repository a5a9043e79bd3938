"""Run the document table's queries on synthetic rows, and compare their peak memory with --memory.

    python -m eval.speed.table_queries --rows 100000000 --memory 2GB

Each query runs in a process of its own, as it would on a worker, and its result is checked.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from defrag.select.duplicates import pair_equal_keys
from defrag.select.mix import Mix, MixColumns, draw_documents
from defrag.select.queries import QueryResources, as_records
from defrag.settings import Settings
from defrag.support.arrays import hash_integers
from defrag.support.errors import parse_size
from defrag.support.files import load_array, save_array
from defrag.support.workers import choose_worker_count

ROWS_PER_BLOCK = 50_000
#: Every so many rows, one repeats the key of the row before it, as a duplicate or in a set.
REPEAT_EVERY = 20
SHARES = {"a": 0.6, "b": 0.3, "c": 0.1}
MEAN_LENGTH = 1000


def write_blocks(folder: Path, rows: int) -> tuple[list[Path], list[Path]]:
    """Write the columns that the workers would export for deduplication and for a mix."""
    rng = np.random.default_rng(0)
    key_files = []
    mix_files = []
    for first in range(0, rows, ROWS_PER_BLOCK):
        docs = np.arange(first, min(first + ROWS_PER_BLOCK, rows))
        is_repeat = docs % REPEAT_EVERY == 1
        keys = hash_integers(np.where(is_repeat, docs - 1, docs) + 1)
        lengths = rng.integers(1, 2 * MEAN_LENGTH, len(docs))
        labels = rng.integers(len(SHARES), size=len(docs), dtype=np.int32)
        key_files.append(folder / f"keys-{first}.npy")
        save_array(key_files[-1], as_records(doc=docs, key=keys))
        mix_files.append(folder / f"mix-{first}.npy")
        columns = as_records(
            doc=docs,
            key=keys,
            label=labels,
            length=lengths,
            budgeted_tokens=lengths,
            is_duplicate=np.zeros(len(docs), np.uint8),
        )
        save_array(mix_files[-1], columns)
    return key_files, mix_files


def find_duplicates(files: list[Path], rows: int, resources: QueryResources) -> None:
    pairs = pair_equal_keys(files, resources)
    assert np.array_equal(pairs[:, 1], np.arange(1, rows, REPEAT_EVERY))
    assert np.array_equal(pairs[:, 0], pairs[:, 1] - 1)


def draw_mix(files: list[Path], rows: int, resources: QueryResources) -> None:
    budget = rows * MEAN_LENGTH // 2
    mix = Mix.from_options(
        Settings.from_options(2048, {"mix": "x", "share": SHARES, "budget": budget}).options
    )
    uses, drawn = draw_documents(mix, MixColumns(files), resources)
    assert sum(len(load_array(path)) for path in uses.paths) == rows
    for share in drawn:
        assert abs(share["tokens"] - share["asked"] * budget) <= 4 * MEAN_LENGTH


def measure(query: Callable[..., None], *arguments: object) -> tuple[float, int]:
    """Return the seconds that a query takes, and this process's peak memory in bytes."""
    started = time.perf_counter()
    query(*arguments)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--memory", nargs="+", default=["2GB"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        key_files, mix_files = write_blocks(Path(scratch), args.rows)
        for memory in args.memory:
            limit = parse_size("--memory", memory)
            resources = QueryResources(Path(scratch, memory), limit, choose_worker_count(None))
            for query, files in ((find_duplicates, key_files), (draw_mix, mix_files)):
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    seconds, peak = process.apply(measure, (query, files, args.rows, resources))
                print(
                    f"{query.__name__}, {args.rows:,} rows, --memory {memory}: {seconds:.0f} s, "
                    f"peak {peak >> 20:,} MB, {peak / limit:.2f} of the limit",
                    flush=True,
                )


if __name__ == "__main__":
    main()
