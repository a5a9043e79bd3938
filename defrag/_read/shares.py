"""Share one source's blocks out among several tasks."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from .rows import LazyRows
from .source import Source

# Some of a source's blocks, with their numbers.
Share = Iterable[tuple[int, LazyRows]]


def shares(source: Source, wanted: int, one_process: bool) -> list[Share]:
    count = min(wanted, source.max_readers) if wanted > 1 else 1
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
