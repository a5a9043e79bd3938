"""Small operations on flat arrays and offsets that several steps share."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

IGNORED = -100  # the label of a token that is not trained on


def offsets_of(lengths: Any) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """arange(start, start + length) for each pair, concatenated."""
    offsets = offsets_of(lengths)
    return np.asarray(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))


def changes(*columns: Array) -> Array:
    """True in the first row, and wherever a column differs from the row before."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def rows_by_value(values: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct value, ascending, with the rows that hold it."""
    order = np.argsort(values, kind="stable")
    for first, stop in pairwise([*np.flatnonzero(changes(values[order])), len(values)]):
        yield int(values[order[first]]), order[first:stop]


def places_in_runs(values: Array) -> Array:
    """For each row, how many equal ones come directly before it."""
    places = np.arange(len(values))
    return np.asarray(places - np.maximum.accumulate(np.where(changes(values), places, 0)))


def random_stream(seed: int, stage: str, number: int = 0) -> np.random.Generator:
    """Each task has its own, so the order in which tasks run cannot matter."""
    return np.random.default_rng([seed, number, *stage.encode()])


def mix(values: Array) -> Array:
    """A 64-bit hash of each value (the SplitMix64 finalizer)."""
    x = values.astype(np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: Array, size: int, *seed: int, undone: bool = False) -> Array:
    """What a seeded shuffle of range(size) puts at these positions, without building the shuffle; or
    if it is `undone`, where it puts these values.

    A Feistel network permutes a power of four; values beyond `size` walk on until they are back.
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(8, np.uint64)
    values, way = np.array(positions, np.uint64), -1 if undone else 1
    walking = np.arange(len(values))
    while len(walking):
        left, right = (values[walking] >> half, values[walking] & low)[::way]
        for key in keys[::way]:
            left, right = right, left ^ (mix(right + key) & low)
        left, right = (left, right)[::way]
        values[walking] = left << half | right
        walking = walking[values[walking] >= size]
    return values.astype(np.int64)
