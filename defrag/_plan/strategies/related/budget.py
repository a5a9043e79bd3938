"""How much work each step of `related` gets. It is counted, not timed, so a plan can be repeated.

A large input in crowded chunks gets the least, since time counts there and annealing does well.
Chunks of few fragments get more, because most neighbours and most swaps do not fit in them. So
does a small input, where another second is not felt.
"""

from typing import NamedTuple

import numpy as np

from ...._core.arrays import Array

_NEIGHBOURS, _SWEEPS = 20, 10
_BASE_WORK = 50  # a token: about the nanoseconds that those take
_CROWDED = 6  # fragments in a chunk
_LARGE_INPUT = 40_000_000  # tokens
_TINY_FRAGMENT = 64  # tokens; below this the work follows the tokens, not the fragments


class Budget(NamedTuple):
    neighbours: int
    sweeps: int
    #: Whether annealing may spend more sweeps on making room when chunks still overflow.
    thorough: bool
    #: For regrouping, a token of the buffer.
    spare_work: float


def budget_for(sizes: Array, capacity: int, input_tokens: float, effort: float) -> Budget:
    mean_size = float(sizes.mean())
    tightness = float(np.clip(_CROWDED * mean_size / capacity, 1, 2))
    smallness = float(np.clip(_LARGE_INPUT / input_tokens, 1, 10))
    more = max(tightness, min(smallness**0.5, 2))
    return Budget(
        neighbours=int(np.clip(mean_size / 2, 4, _NEIGHBOURS * more)),
        sweeps=max(2, round(_SWEEPS * effort * more**1.5 * min(1, mean_size / _TINY_FRAGMENT))),
        thorough=mean_size >= _TINY_FRAGMENT,
        spare_work=_BASE_WORK * (effort * (smallness + (tightness - 1) / 2) - 1),
    )
