"""Share the blocks of the inputs out among tasks, so that no byte is decoded twice."""

import pickle
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .._support.errors import DefragError
from .._support.files import SEAL_BYTES, is_sound, seal
from .._support.workers import Workers
from .rows import BLOCK_BYTES, LazyRows
from .source import Source

# Some of a source's blocks, with numbers that ascend through it and never depend on the sharing.
Share = Iterable[tuple[int, LazyRows]]

_BLOCKS_IN_A_PART = 1 << 32


@contextmanager
def shared_out(
    sources: Sequence[Source], workers: Workers, scratch: Path
) -> Iterator[list[tuple[int, Share]]]:
    """Each share with its source's place among them. They can be read once."""
    size, streams = max(sum(source.size for source in sources), 1), []
    found: list[tuple[int, Share]] = []
    for number, source in enumerate(sources):
        # Twice as many as there are workers, so that no last large file keeps the others waiting.
        if workers.count == 1 or (wanted := -(-2 * workers.count * source.size // size)) <= 1:
            found.append((number, _Whole(source)))
            continue
        parts = source.parts()
        count = min(wanted // len(parts), workers.count, 1 + 4 * source.size // BLOCK_BYTES)
        for place, part in enumerate(parts):
            own = _EveryNth(part, place * _BLOCKS_IN_A_PART, 0, 1)
            if count > 1 and part.shares_a_queue and workers.one_process:
                found += [(number, _Queue(own))] * count
            elif count > 1 and (readers := min(count, part.max_readers())) > 1:
                found += [(number, _EveryNth(part, own.start, i, readers)) for i in range(readers)]
            elif count > 1 and wanted > 2 * len(parts) and part.shares_a_queue:
                streams.append((number, own, scratch / f"{number}-{place}", count))
            else:
                found.append((number, own))
    try:
        numbers = workers.run("decoding", _decode, [(own, to) for _, own, to, _ in streams])
        for (number, _, folder, count), blocks in zip(streams, numbers, strict=True):
            found += [(number, _Decoded(folder, blocks[first::count])) for first in range(count)]
        yield [(n, _until(workers.stop, own)) for n, own in found] if workers.one_process else found
    finally:
        for _, _, folder, _ in streams:
            shutil.rmtree(folder, ignore_errors=True)  # after an error, a task may still be writing


def _until(stop: threading.Event, share: Share) -> Share:
    for block in share:
        if stop.is_set():
            raise InterruptedError
        yield block


@dataclass(frozen=True)
class _EveryNth:
    """Passes over the blocks of the others, which costs nothing in a source with several readers."""

    source: Source
    start: int
    first: int
    step: int

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        return islice(enumerate(self.source.blocks(), self.start), self.first, None, self.step)


@dataclass(frozen=True)
class _Whole:
    source: Source

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        for place, part in enumerate(self.source.parts()):
            yield from enumerate(part.blocks(), place * _BLOCKS_IN_A_PART)


class _Queue:
    """Threads take the next block as they come."""

    def __init__(self, share: Share) -> None:
        self._blocks, self._lock = iter(share), threading.Lock()

    def __iter__(self) -> "_Queue":
        return self

    def __next__(self) -> tuple[int, LazyRows]:
        with self._lock:
            return next(self._blocks)


def _decode(share: Share, folder: Path) -> list[int]:
    """Processes cannot share a stream, so one of them leaves its blocks on the disk for the others."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = []
    for number, read in share:
        seal(folder / str(number), pickle.dumps(read, pickle.HIGHEST_PROTOCOL))
        numbers.append(number)
    return numbers


@dataclass(frozen=True)
class _Decoded:
    folder: Path
    numbers: list[int]

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        for number in self.numbers:
            if not is_sound(path := self.folder / str(number)):
                raise DefragError(f"{path} was damaged during the run; run the command again")
            yield number, pickle.loads(path.read_bytes()[:-SEAL_BYTES])
