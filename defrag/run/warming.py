"""In a first run, a second process compiles the planner's kernels while this one does the rest.

numba compiles one kernel at a time in a process, but processes share its cache on disk.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.options import Settings
from defrag.plan import annealing as anneal
from defrag.plan.planner import Packer
from defrag.plan.related import RELATED
from defrag.support.arrays import Array
from retrievers import Fragments, Search
from retrievers.kernels import awaits_caching


@contextmanager
def compiling_beside(packer: Packer, dtype: str, cores: int) -> Iterator[None]:
    """Nothing waits for it: a kernel that it has not reached, or fails on, is compiled here as ever."""
    if cores < 2 or packer.strategy is not RELATED or not awaits_caching(anneal._sweeps):
        yield
        return
    with child(_plan, dtype, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


@contextmanager
def child(work: Callable[..., None], *given: str, **how: Any) -> Iterator[subprocess.Popen[bytes]]:
    """work(*given) in a new interpreter, which ends with this block or this process.

    Its input is a pipe, which the system closes even after kill -9.
    """
    script = f"""
import gc, os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
gc.disable()
sys.path[:] = {list(map(str, sys.path))!r}
from {work.__module__} import {work.__name__} as work
work(*{given!r})
"""
    with subprocess.Popen([sys.executable, "-Pc", script], stdin=subprocess.PIPE, **how) as process:
        try:
            yield process
        finally:
            process.kill()


class _Next:
    """A retriever without kernels: BM25's are the first that the run itself compiles."""

    threshold = 0.5

    def index(self, fragments: Fragments) -> Search:
        def search(queries: Array, k: int, allowed: Array | None) -> tuple[Array, Array]:
            return (queries[:, None] + 1) % len(fragments), np.ones((len(queries), 1))

        return search


def _plan(dtype: str) -> None:
    rows, rng = np.arange(16), np.random.default_rng(0)
    buffer = Buffer([np.arange(128, dtype=dtype)], 0 * rows, 8 * rows, 0 * rows + 8, rows, None)
    Packer(Settings.of(32, {"retriever": _Next()})).plan_buffer(buffer, rows, rng)
