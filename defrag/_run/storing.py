"""Stage 1: read and tokenize the inputs into the token store, a block at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from retrievers._shared.kernels import start_numba

from .._read.rows import LazyRows
from .._read.source import Source, names_of
from .._support.arrays import offsets_of
from .._support.files import digest_of, save_array
from .._tokenize.store import Block, BlockSummary, index_of
from .._tokenize.tokenizer import BackendMismatch
from .job import Job
from .._support.workers import Workers

# Some of a source's blocks, with their numbers.
Share = Iterable[tuple[int, LazyRows]]
# By a block's source, and its number there.
Summaries = dict[tuple[int, int], BlockSummary]


def tokenize_inputs(job: Job, sources: Sequence[Source], workers: Workers) -> list[BlockSummary]:
    """The blocks in input order. Also saves the store's index."""
    entries = [source.entries() for source in sources]
    keys = [int(digest_of(own)[:15], 16) for own in entries]
    size = sum(source.size for source in sources)

    def tokenize_all() -> Summaries:
        fast, tasks = job.fast and job.tokenizer.trusts_fast, []
        job.blocks(fast).mkdir(exist_ok=True)
        for number, source in enumerate(sources):
            wanted = -(-workers.count * source.size // max(size, 1))
            own = _shares(source, wanted, workers.one_process)
            tasks += [(job, fast, number, keys[number], share) for share in own]
        in_bytes = size, _bytes_done(job.blocks(fast))
        found = workers.run("tokenizing", tokenize_share, tasks, "B", in_bytes, start_numba)
        return dict(sorted(block for share in found for block in share.items()))

    blocks = job.tokenizing.with_fallback(tokenize_all)
    job.tokenizing.check(summaries := list(blocks.values()), names_of(sources))
    index = index_of(summaries)
    index["source"], index["number"] = np.array(list(blocks)).T
    lines = offsets_of([block["line_count"] for block in summaries])[:-1]
    index["first_line"] = lines - lines[np.searchsorted(index["source"], index["source"])]
    index["input"] = offsets_of(list(map(len, entries)))[index["source"]]
    index["source"] = np.array(keys)[index["source"]]  # which names its blocks, whatever its place
    save_array(job.tokens / "index.npy", index)
    return summaries


def tokenize_share(job: Job, fast: bool, source: int, key: int, share: Share) -> Summaries:
    found = {}
    if not fast:  # another process, or an earlier run, may have found the mistake
        job.tokenizer.trusts_fast = False
    for number, read in share:
        if job.stop.is_set() or fast != job.fast:
            raise BackendMismatch if fast != job.fast else InterruptedError
        path = job.block_path(fast, key, number)
        stored = Block.open(path) if path.exists() else None
        if (block := job.tokenizing.block(read, stored)) is not stored:
            block.save(path)
        found[source, number] = block.summary
    return found


def _bytes_done(folder: Path) -> Callable[[], int]:
    seen: dict[Path, int] = {}

    def count() -> int:
        for path in set(folder.glob("*.arrow")) - seen.keys():
            seen[path] = Block.open(path).summary["input_bytes"]
        return sum(seen.values())

    return count


def _shares(source: Source, wanted: int, one_process: bool) -> list[Share]:
    count = min(wanted, source.max_readers()) if wanted > 1 else 1
    if one_process and count > 1 and source.shares_a_queue:
        return [_Queue(source)] * count
    return [_EveryNth(source, first, count) for first in range(count)]


@dataclass(frozen=True)
class _EveryNth:
    """Passes over the blocks of the others, and so can go to another process."""

    source: Source
    first: int
    step: int

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        return islice(enumerate(self.source.blocks()), self.first, None, self.step)


class _Queue:
    """Threads take the next block as they come, so a file is decompressed once."""

    def __init__(self, source: Source) -> None:
        self._blocks, self._lock = enumerate(source.blocks()), threading.Lock()

    def __iter__(self) -> "_Queue":
        return self

    def __next__(self) -> tuple[int, LazyRows]:
        with self._lock:
            return next(self._blocks)
