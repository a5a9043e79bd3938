"""Run kernels on several threads, with results in order."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ._protocol import Array

P = TypeVar("P")
T = TypeVar("T")


def each(work: Callable[[P], T], parts: Sequence[P]) -> list[T]:
    """Call work on each part, one thread a part."""
    if len(parts) == 1:
        return [work(parts[0])]
    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(work, parts))


def over_rows(work: Callable[[int, int], T], offsets: Array, threads: int) -> list[T]:
    """Call work(first, stop) on ranges of about equal weight; row i weighs diff(offsets)[i]."""
    rows = len(offsets) - 1
    if threads <= 1 or rows < 256:
        return [work(0, rows)]
    inner = np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], threads + 1)[1:-1])
    return each(lambda bounds: work(*bounds), list(pairwise([0, *inner.tolist(), rows])))
