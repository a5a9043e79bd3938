"""--max-spans: a chunk has so many slots beside its tokens, and each fragment takes one.

Best-fit decreasing, into new chunks or into the gaps of existing ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from defrag.support.arrays import Array, offsets_of, rows_by_value
from retrievers.kernels import inline, inner, kernel, root_of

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


_TIGHT_TRIES, _TIGHT_STEPS = 8, 20_000  # a step adds one item to the sums that a chunk can reach


def best_fit(sizes: Array, capacity: int, loads: Array | None = None) -> Array:
    """Each item's chunk. Chunks beyond those in `loads` are opened as needed."""
    sizes = sizes.astype(np.int64)
    loads = np.zeros(0, np.int64) if loads is None else loads.astype(np.int64)
    return _best_fit(sizes, np.argsort(-sizes, kind="stable"), capacity, loads)


def bounded_fit(sizes: Array, capacity: int, slots: Slots | None) -> Array:
    """Best fit, mended where it leaves a chunk with too many fragments."""
    chunk_of = best_fit(sizes, capacity)
    return refitted(chunk_of, sizes, capacity, slots, chunk_of.max() + 1) if slots else chunk_of


def tight_fit(sizes: Array, capacity: int, chunks: int, rng: np.random.Generator) -> Array | None:
    """Each item's chunk, if a bounded search gets them into so many.

    One chunk after another takes the largest item left, and the others that fill it best.
    """
    for _ in range(min(_TIGHT_TRIES, _TIGHT_STEPS // (len(sizes) * chunks))):
        left, chunk_of = rng.permutation(len(sizes)).tolist(), np.full(len(sizes), -1)
        for chunk in range(chunks):
            left.remove(largest := max(left, key=sizes.__getitem__))
            # Bit n of a sum says that a load of n can be reached.
            sums, fitting = [1 << int(sizes[largest])], (2 << capacity) - 1
            for item in left:
                sums.append((sums[-1] | sums[-1] << int(sizes[item])) & fitting)
            load, chunk_of[largest] = sums[-1].bit_length() - 1, chunk
            for item, before in zip(left[::-1], sums[-2::-1], strict=True):
                if not before >> load & 1:
                    load, chunk_of[item] = load - int(sizes[item]), chunk
            if not (left := [item for item in left if chunk_of[item] < 0]):
                return chunk_of
    return None


def by_key(
    keys: Array, sizes: Array, capacity: int, slots: Slots | None, place: Callable[[Array], Array]
) -> Array:
    """Each item's chunk, where keys share none. place(rows) is asked only if a key needs several."""
    keys, own = np.unique(keys, return_inverse=True)[1], np.zeros(len(keys), np.int64)
    full = fullness(keys, sizes, capacity, slots)
    counts, (large,) = np.ones(len(full), np.int64), np.nonzero(full[keys] > 1)
    for key, at in rows_by_value(keys[large]):
        used, own[large[at]] = np.unique(place(large[at]), return_inverse=True)
        counts[key] = len(used)
    return np.asarray(offsets_of(counts)[keys] + own)


@inline
def _file(chunk: int, gap: int, tree: Array, top: Array, below: Array) -> None:
    below[chunk], top[gap] = top[gap], chunk
    node = len(top) + gap
    while node:
        tree[node] += 1
        node >>= 1


@kernel
def _best_fit(sizes: Array, order: Array, capacity: int, loads: Array) -> Array:
    # Chunks with the same gap form a stack; a tree of counts finds the smallest gap that fits.
    leaves = 1
    while leaves <= capacity:
        leaves *= 2
    tree, top = np.zeros(2 * leaves, np.int32), np.zeros(leaves, np.int32)
    below, chunk_of = np.empty(len(loads) + len(sizes), np.int32), np.empty(len(sizes), np.int32)
    for chunk in range(len(loads)):
        _file(chunk, capacity - loads[chunk], tree, top, below)
    opened = len(loads)
    for item in order:
        node = leaves + sizes[item]
        while node and not tree[node]:
            while node & 1:  # climb until there is a sibling to the right
                node >>= 1
            node += node > 0
        if not node:
            chunk, gap, opened = opened, capacity, opened + 1
        else:
            while node < leaves:
                node = 2 * node + (tree[2 * node] == 0)
            gap = node - leaves
            chunk, top[gap] = top[gap], below[top[gap]]
            while node:
                tree[node] -= 1
                node >>= 1
        chunk_of[item] = chunk
        _file(chunk, gap - sizes[item], tree, top, below)
    return chunk_of
