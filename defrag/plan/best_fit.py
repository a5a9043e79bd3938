"""Bin packing that ignores relatedness: best-fit decreasing, and its repairs and variants.

The `best-fit` strategy is little more than this. The `related` strategy uses it to learn how many
chunks are enough, and to repack the chunks that annealing leaves overfull.

An item is a fragment, or a bundle of fragments that stay together. `sizes` holds the items' tokens,
`capacity` is the tokens of a chunk, and `chunk_of` holds each item's chunk. Under --max-spans a chunk
also has a limited number of slots, of which each fragment takes one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from defrag.support.arrays import Array, group_rows_by_value, lengths_to_offsets
from retrievers.kernels import find_root, kernel, kernel_helper, no_alloc_helper

# The items that are tried for a chunk's free slots before it is closed. Only bundles are ever
# passed over.
_ITEMS_TRIED = 64
# Bounds on `tight_fit`. A step adds one item to the loads that a chunk can reach.
_TIGHT_TRIES = 8
_TIGHT_STEPS = 20_000


class Slots(NamedTuple):
    """The limit of --max-spans on the fragments in a chunk. None in its place means no limit."""

    #: The slots that each item takes: one, or as many as its bundle has fragments.
    taken: Array
    per_chunk: int


def make_slots(fragments: int, max_spans: int | None) -> Slots | None:
    """Return the slots for so many single fragments, or None if there is no limit."""
    if max_spans is None:
        return None
    return Slots(np.ones(fragments, np.int32), max_spans)


def select_slots(slots: Slots | None, rows: Array) -> Slots | None:
    """Return the slots of these items alone, or None if there is no limit."""
    if slots is None:
        return None
    return Slots(slots.taken[rows], slots.per_chunk)


def sum_slots(slots: Slots | None, bundle_of: Array) -> Slots | None:
    """Return the slots of the bundles that the items form, or None if there is no limit."""
    if slots is None:
        return None
    return Slots(np.bincount(bundle_of, slots.taken).astype(np.int32), slots.per_chunk)


def measure_fullness(chunk_of: Array, sizes: Array, capacity: int, slots: Slots | None) -> Array:
    """Return the used share of each chunk's tokens or slots, whichever is more. Above 1 is overfull."""
    token_shares = np.bincount(chunk_of, sizes) / capacity
    if slots is None:
        return token_shares
    slot_shares = np.bincount(chunk_of, slots.taken) / slots.per_chunk
    return np.maximum(token_shares, slot_shares)


def best_fit(sizes: Array, capacity: int, loads: Array | None = None) -> Array:
    """Return each item's chunk under best-fit decreasing.

    `loads` holds the tokens of chunks that exist already. New chunks are numbered after those.
    """
    if loads is None:
        loads = np.zeros(0, np.int64)
    sizes = sizes.astype(np.int64)
    largest_first = np.argsort(-sizes, kind="stable")
    leaves = 1 << int(capacity).bit_length()
    index = _GapIndex(
        counts=np.zeros(2 * leaves, np.int32),
        top=np.zeros(leaves, np.int32),
        below=np.empty(len(loads) + len(sizes), np.int32),
    )
    chunk_of = np.empty(len(sizes), np.int32)
    _place_by_best_fit(sizes, largest_first, capacity, loads.astype(np.int64), index, chunk_of)
    return chunk_of


def best_fit_within_slots(sizes: Array, capacity: int, slots: Slots | None) -> Array:
    """Return each item's chunk under best-fit decreasing, repaired where a chunk lacks slots."""
    chunk_of = best_fit(sizes, capacity)
    if slots is None:
        return chunk_of
    return repack_within_slots(chunk_of, sizes, capacity, slots, chunk_of.max() + 1)


def assign_by_key(
    keys: Array,
    sizes: Array,
    capacity: int,
    slots: Slots | None,
    assign_one_key: Callable[[Array], Array],
) -> Array:
    """Return each item's chunk, such that items with different keys never share a chunk.

    A key whose items fit in one chunk gets that one chunk. For any other key, `assign_one_key` is
    called with the rows of its items, and returns their chunks.
    """
    keys = np.unique(keys, return_inverse=True)[1]
    key_fullness = measure_fullness(keys, sizes, capacity, slots)
    chunks_by_key = np.ones(len(key_fullness), np.int64)
    chunk_within_key = np.zeros(len(keys), np.int64)

    rows_of_large_keys = np.flatnonzero(key_fullness[keys] > 1)
    for key, places in group_rows_by_value(keys[rows_of_large_keys]):
        rows = rows_of_large_keys[places]
        used_chunks, renumbered = np.unique(assign_one_key(rows), return_inverse=True)
        chunk_within_key[rows] = renumbered
        chunks_by_key[key] = len(used_chunks)
    return np.asarray(lengths_to_offsets(chunks_by_key)[keys] + chunk_within_key)


def repack_overfull(chunk_of: Array, sizes: Array, capacity: int, chunks: int) -> Array:
    """Return an assignment to `chunks` chunks without overflow, changing few of the chunks.

    The overfull chunks are emptied, with ever more of the emptiest, until best fit can place their
    items. With every chunk emptied this is plain best fit, for which `chunks` must be enough.
    """
    loads = np.bincount(chunk_of, sizes, chunks).astype(np.int64)
    is_overfull = loads > capacity
    emptying_order = np.argsort(np.where(is_overfull, -1, loads), kind="stable")
    emptied_count = int(is_overfull.sum())
    while True:
        emptied = emptying_order[:emptied_count]
        kept = emptying_order[emptied_count:]
        is_moved = np.isin(chunk_of, emptied)
        # Best fit numbers the kept chunks first, and then those that it opens.
        places = best_fit(sizes[is_moved], capacity, loads[kept])
        if places.max() < chunks:
            repacked = chunk_of.copy()
            repacked[is_moved] = np.concatenate([kept, emptied])[places]
            return repacked
        emptied_count = min(chunks, emptied_count * 3 // 2 + 1)


def repack_within_slots(
    chunk_of: Array, sizes: Array, capacity: int, slots: Slots, target_chunks: int
) -> Array:
    """Return an assignment in which no chunk has too many tokens or too many fragments.

    The overfull chunks are packed anew, with ever more of the emptiest, until `target_chunks` chunks
    hold all items. Failing that, the attempt that needed the fewest chunks is returned.
    """
    fullness = measure_fullness(chunk_of, sizes, capacity, slots)
    chunks = len(fullness)
    is_overfull = fullness > 1
    emptied_count = int(is_overfull.sum())
    if emptied_count == 0:
        return chunk_of

    emptying_order = np.argsort(np.where(is_overfull, -1, fullness), kind="stable")
    emptying_rank = np.argsort(emptying_order)[chunk_of]  # of each item's chunk
    best = None
    while True:
        is_moved = emptying_rank < emptied_count
        moved_slots = Slots(slots.taken[is_moved], slots.per_chunk)
        # The kept chunks are numbered from 0, and the new chunks after them.
        attempt = emptying_rank - emptied_count
        kept_count = chunks - emptied_count
        attempt[is_moved] = kept_count + _pack_evenly(sizes[is_moved], capacity, moved_slots)
        if best is None or attempt.max() < best.max():
            best = attempt
        if best.max() < target_chunks or emptied_count == chunks:
            return np.asarray(best)
        emptied_count = min(chunks, emptied_count * 3 // 2 + 1)


def tight_fit(sizes: Array, capacity: int, chunks: int, rng: np.random.Generator) -> Array | None:
    """Return each item's chunk, or None if a bounded search cannot get them into `chunks` chunks.

    One chunk after another takes the largest item left, and the other items that fill it best.
    Each try breaks ties in another random order.
    """
    tries = min(_TIGHT_TRIES, _TIGHT_STEPS // (len(sizes) * chunks))
    for _ in range(tries):
        unplaced = rng.permutation(len(sizes)).tolist()
        chunk_of = np.full(len(sizes), -1)
        for chunk in range(chunks):
            chunk_of[_choose_fullest_subset(sizes, unplaced, capacity)] = chunk
            unplaced = [item for item in unplaced if chunk_of[item] < 0]
            if not unplaced:
                return chunk_of
    return None


def _choose_fullest_subset(sizes: Array, items: list[int], capacity: int) -> list[int]:
    """Return the largest item, and the others that fill a chunk best with it (subset sum)."""
    largest = max(items, key=lambda item: sizes[item])
    others = [item for item in items if item != largest]

    # Bit n of reachable[i] says that the largest item and some of others[:i] add up to n tokens.
    within_capacity = (2 << capacity) - 1
    reachable = [1 << int(sizes[largest])]
    for item in others:
        with_item = reachable[-1] << int(sizes[item])
        reachable.append((reachable[-1] | with_item) & within_capacity)

    # Walk back from the highest load, and take each item without which it cannot be reached.
    load = reachable[-1].bit_length() - 1
    chosen = [largest]
    for place in reversed(range(len(others))):
        is_reachable_without = (reachable[place] >> load) & 1
        if not is_reachable_without:
            chosen.append(others[place])
            load -= int(sizes[others[place]])
    return chosen


# The kernel of best-fit decreasing.


class _GapIndex(NamedTuple):
    """The open chunks by their gaps (free tokens). Chunks with the same gap form a stack."""

    #: A binary tree whose root is node 1, and in which node n has the children 2n and 2n + 1. The
    #: leaf for gap g is node len(top) + g. Each node counts the chunks in the leaves below it.
    counts: Array
    #: For each gap, the chunk on top of its stack.
    top: Array
    #: For each chunk, the next chunk down in its stack.
    below: Array


@kernel
def _place_by_best_fit(
    sizes: Array, order: Array, capacity: int, loads: Array, index: _GapIndex, chunk_of: Array
) -> None:
    """Fill in `chunk_of`: each item in `order` takes the smallest gap that holds it, or a new chunk."""
    for chunk in range(len(loads)):
        _push_chunk(index, chunk, capacity - loads[chunk])
    chunk_count = len(loads)
    for item in order:
        gap = _find_smallest_gap(index, sizes[item])
        if gap >= 0:
            chunk = _pop_chunk(index, gap)
        else:
            gap = capacity
            chunk = chunk_count
            chunk_count += 1
        chunk_of[item] = chunk
        _push_chunk(index, chunk, gap - sizes[item])


@no_alloc_helper
def _find_smallest_gap(index: _GapIndex, size: int) -> int:
    """Return the smallest gap of at least `size` tokens that some chunk has, or -1."""
    leaves = len(index.top)
    node = leaves + size
    # Go right until a subtree holds a chunk. A right child (odd) has to climb before it can.
    while index.counts[node] == 0:
        while node & 1:
            node >>= 1
        if node == 0:
            return -1
        node += 1
    # Descend to that subtree's leftmost leaf that holds a chunk.
    while node < leaves:
        node *= 2
        if index.counts[node] == 0:
            node += 1
    return node - leaves


@no_alloc_helper
def _push_chunk(index: _GapIndex, chunk: int, gap: int) -> None:
    """Enter a chunk that has this gap into the index."""
    index.below[chunk] = index.top[gap]
    index.top[gap] = chunk
    node = len(index.top) + gap
    while node > 0:
        index.counts[node] += 1
        node >>= 1


@no_alloc_helper
def _pop_chunk(index: _GapIndex, gap: int) -> int:
    """Remove a chunk that has this gap from the index, and return it."""
    chunk: int = index.top[gap]
    index.top[gap] = index.below[chunk]
    node = len(index.top) + gap
    while node > 0:
        index.counts[node] -= 1
        node >>= 1
    return chunk


# Packing under --max-spans.


class _ItemsByDensity(NamedTuple):
    """Items in ascending order of their density, which is their tokens for each slot."""

    sizes: Array
    slots: Array
    densities: Array
    #: A union-find forest that skips placed items. The root of n, less one, is the last item
    #: before item n that has no chunk yet.
    unplaced: Array


def _pack_evenly(sizes: Array, capacity: int, slots: Slots) -> Array:
    """Return each item's chunk, such that chunks run out of tokens and of slots at the same time.

    Best fit leaves the small items for last, where they use up the slots of nearly empty chunks.
    Here each chunk takes the largest item left, and then its share of the others.
    """
    sizes = sizes.astype(np.int64)
    taken = slots.taken.astype(np.int64)
    # An item is as large as its share of a chunk's tokens or of its slots, whichever is more.
    largest_first = np.argsort(
        -np.maximum(sizes * slots.per_chunk, taken * capacity), kind="stable"
    )

    densities = sizes / taken.clip(min=1)
    order = np.argsort(densities, kind="stable")
    ranks = np.argsort(order)
    items = _ItemsByDensity(sizes[order], taken[order], densities[order], np.arange(len(sizes) + 1))
    chunk_by_rank = np.full(len(sizes), -1)
    _fill_chunks_evenly(items, ranks[largest_first], capacity, slots.per_chunk, chunk_by_rank)
    return np.asarray(chunk_by_rank[ranks])


@kernel
def _fill_chunks_evenly(
    items: _ItemsByDensity, openers: Array, capacity: int, slots_per_chunk: int, chunk_of: Array
) -> None:
    """Fill in `chunk_of`, which starts as -1. Each of the `openers` opens a chunk, unless placed.

    The chunk then keeps taking the item whose density best matches its free tokens per free slot.
    """
    tokens_left = items.sizes.sum()
    slots_left = items.slots.sum()
    first_unplaced = 0
    chunk = 0
    for item in openers:
        if chunk_of[item] >= 0:
            continue
        free_tokens = capacity
        free_slots = slots_per_chunk
        # The average chunk that is still to be filled can leave the spare slots unused.
        slots_needed = -(-slots_left * capacity // tokens_left)  # rounded up
        spare_slots = slots_per_chunk - min(slots_per_chunk, slots_needed)
        while item >= 0:
            chunk_of[item] = chunk
            items.unplaced[item + 1] = item
            free_tokens -= items.sizes[item]
            free_slots -= items.slots[item]
            tokens_left -= items.sizes[item]
            slots_left -= items.slots[item]

            while first_unplaced < len(chunk_of) - 1 and chunk_of[first_unplaced] >= 0:
                first_unplaced += 1
            wanted_density = free_tokens / max(free_slots - spare_slots, 1)
            stop = np.searchsorted(items.densities, wanted_density, side="right")
            stop = max(stop, first_unplaced + 1)  # the least dense item is always a candidate
            item = _find_last_that_fits(items, stop, free_tokens, free_slots)
        chunk += 1


@kernel_helper
def _find_last_that_fits(
    items: _ItemsByDensity, stop: int, free_tokens: int, free_slots: int
) -> int:
    """Return the last unplaced item before `stop` that fits in this free space, or -1."""
    if free_slots == 0:
        return -1
    item = stop
    for _ in range(_ITEMS_TRIED):
        item = find_root(items.unplaced, item) - 1
        if item < 0:
            break
        if items.sizes[item] <= free_tokens and items.slots[item] <= free_slots:
            return item
    return -1
