"""--max-spans: a chunk has so many slots beside its tokens, and each fragment takes one."""

from typing import NamedTuple

import numpy as np

from retrievers._shared.kernels import inner, kernel, root_of

from .._support.arrays import Array

_TRIED = 64  # items, before a chunk is closed. Only bundles are ever passed over.


class Slots(NamedTuple):
    #: By each item: one, or as many as its bundle has fragments.
    taken: Array
    most: int

    @classmethod
    def of(cls, fragments: int, most: int | None) -> "Slots | None":
        return None if most is None else cls(np.ones(fragments, np.int32), most)

    def among(self, rows: Array) -> "Slots":
        return Slots(self.taken[rows], self.most)

    def summed(self, owner_of: Array) -> "Slots":
        return Slots(np.bincount(owner_of, self.taken).astype(np.int32), self.most)


def fullness(chunk_of: Array, sizes: Array, capacity: int, slots: Slots | None) -> Array:
    """Each chunk's, in tokens or in slots, whichever is more. Above 1 it overflows."""
    found = np.bincount(chunk_of, sizes) / capacity
    return np.maximum(found, slots.summed(chunk_of).taken / slots.most) if slots else found


def refitted(chunk_of: Array, sizes: Array, capacity: int, slots: Slots, enough: int = 0) -> Array:
    """Pack the overfull chunks anew, with ever more of the emptiest, until `enough` chunks hold all.

    Failing that, it gives the attempt that needed the fewest.
    """
    full = fullness(chunk_of, sizes, capacity, slots)
    order = np.argsort(np.where(full > 1, -1, full), kind="stable")
    places, count, best = np.argsort(order)[chunk_of], int((full > 1).sum()), None
    while count:
        found, moved = places - count, places < count
        found[moved] = len(full) - count + _evenly(sizes[moved], capacity, slots.among(moved))
        best = found if best is None or found.max() < best.max() else best
        if best.max() < enough or count == len(full):
            break
        count = min(len(full), count * 3 // 2 + 1)
    return chunk_of if best is None else best


def _evenly(sizes: Array, capacity: int, slots: Slots) -> Array:
    """Best fit leaves the small items for last, where they use up the slots of nearly empty chunks.
    Here each chunk takes the largest item left, and then its share of the others."""
    sizes, taken = sizes.astype(np.int64), slots.taken.astype(np.int64)
    largest_first = np.argsort(-np.maximum(sizes * slots.most, taken * capacity), kind="stable")
    order = np.argsort(each := sizes / taken.clip(min=1), kind="stable")
    ranks, left = np.argsort(order), np.arange(len(sizes) + 1)
    by_rank = sizes[order], taken[order], each[order]
    chunk_of = np.full(len(sizes), -1)
    _fill(*by_rank, ranks[largest_first], capacity, slots.most, left, chunk_of)
    return np.asarray(chunk_of[ranks])


@kernel
def _fill(
    sizes: Array, taken: Array, each: Array, openers: Array, capacity: int, most: int, left: Array,
    chunk_of: Array,
) -> None:  # fmt: skip
    """Items ascend by `each`, their tokens a slot. The root of n in `left`, less one, is the last
    item before n that has no chunk yet."""
    tokens, fragments, chunk, smallest = sizes.sum(), taken.sum(), 0, 0
    for item in openers:
        if chunk_of[item] >= 0:
            continue
        gap, free = capacity, most
        # The slots that the average chunk can leave unused, of those still to be filled.
        spare = most - min(most, -(-fragments * capacity // tokens))
        while item >= 0:
            chunk_of[item], left[item + 1] = chunk, item
            gap, free = gap - sizes[item], free - taken[item]
            tokens, fragments = tokens - sizes[item], fragments - taken[item]
            while smallest < len(sizes) - 1 and chunk_of[smallest] >= 0:
                smallest += 1
            share = gap / max(free - spare, 1)
            stop = max(np.searchsorted(each, share, side="right"), smallest + 1)
            item = _last_that_fits(sizes, taken, left, stop, gap, free)
        chunk += 1


@inner
def _last_that_fits(sizes: Array, taken: Array, left: Array, stop: int, gap: int, free: int) -> int:
    for _ in range(_TRIED if free else 0):
        stop = root_of(left, stop) - 1
        if stop < 0 or (sizes[stop] <= gap and taken[stop] <= free):
            return stop
    return -1
