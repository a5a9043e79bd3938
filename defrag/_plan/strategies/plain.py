"""The strategies that need no retriever."""

import numpy as np

from ..._support.arrays import Array
from ..best_fit import bounded_fit, by_key
from ..plan import joined, laid_out
from ..slots import Slots
from ..strategy import Strategy, Task


def _best_fit(task: Task) -> tuple[Array, None]:
    full, short = task.pieces()
    short = task.rng.permutation(short)
    keys, sizes, size = task.keys_of(short["doc"]), short["length"], task.chunk_size
    slots = Slots.of(len(short), task.max_spans)

    def place(rows: Array) -> Array:
        return bounded_fit(sizes[rows], size, slots and slots.among(rows))

    short["chunk"] = by_key(keys, sizes, size, slots, place)
    return joined([full, laid_out(short)]), None


def _random(task: Task) -> tuple[Array, None]:
    return task.in_order(task.rng.permutation(len(task.buffer))), None


def _pad(task: Task) -> tuple[Array, None]:
    full, short = task.pieces()
    short["chunk"] = np.arange(len(short))
    return joined([full, short]), None


BEST_FIT = Strategy("best-fit", _best_fit, bounds_spans=True)
RANDOM = Strategy("random", _random, cuts=True, is_baseline=True)
PAD = Strategy("pad", _pad, bounds_spans=True)
