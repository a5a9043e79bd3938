"""Length-sorted batches."""

import numpy as np

from .._core.arrays import Array


def sorted_batches(lengths: Array, batch_size: int, rng: np.random.Generator) -> list[Array]:
    """Sort by length, group, and shuffle the groups. A short group holds the rest, and comes last."""
    order = np.lexsort((rng.random(len(lengths)), -lengths))
    whole = len(order) // batch_size * batch_size
    batches = list(rng.permutation(order[:whole].reshape(-1, batch_size)))
    return [*batches, order[whole:]] if whole < len(order) else batches
