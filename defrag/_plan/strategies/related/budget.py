"""How much work `related` does. It is counted, not timed, so a plan can be repeated.

Chunks of few fragments get more, because most neighbours and most swaps do not fit in them.
"""

from typing import NamedTuple

import numpy as np

from ...._support.arrays import Array

_NEIGHBOURS, _SWEEPS = 20, 10  # in crowded chunks; each buys relatedness with time
_CROWDED = 6  # fragments in a chunk
_TINY_FRAGMENT = 64  # tokens; below this the work follows the tokens, not the fragments


class Budget(NamedTuple):
    neighbours: int
    sweeps: int
    #: Whether annealing may spend more sweeps on making room when chunks still overflow.
    thorough: bool


def budget_for(sizes: Array, capacity: int, effort: float) -> Budget:
    mean_size = float(sizes.mean())
    more = float(np.clip(_CROWDED * mean_size / capacity, 1, 2))
    return Budget(
        neighbours=int(np.clip(mean_size / 2, 4, _NEIGHBOURS * more)),
        sweeps=max(2, round(_SWEEPS * effort * more**1.5 * min(1, mean_size / _TINY_FRAGMENT))),
        thorough=mean_size >= _TINY_FRAGMENT,
    )
