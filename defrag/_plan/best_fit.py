"""Best-fit decreasing, into new chunks or into the gaps of existing ones."""

from collections.abc import Callable

import numpy as np

from retrievers._shared.kernels import inline, kernel

from .._support.arrays import Array, offsets_of, rows_by_value
from .slots import Slots, fullness, refitted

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
