"""Pool two chunks, and split them again in the best way.

A split earns the weights of the retriever's edges that it keeps to one side, and a point for each
distinct pair of adjacent tokens that it keeps to one side. The points rank the fillers, between
which there are no edges, and count once what many relatives have in common.

The pool's fragments are items with a bit each. A set of them is then a small number, and a table
with an entry for every set judges all splits at once.
"""

from typing import NamedTuple

import numpy as np

from retrievers import Fragments
from retrievers._kernels import inline, kernel, over_rows, unsigned

from ...._core.arrays import Array, offsets_of
from ...neighbours import Graph

ITEMS = 11  # a larger pool lumps some of its fragments together
_SLOT_BITS = 16  # token pairs are hashed to so many
_MOST_POINTS = 1 << 16  # for one edge, so that none outweighs a clash
_POOL_WORK, _SET_WORK = 3000, 4  # beside a unit for each token pair
_CLASH = -(1 << 24)  # for near-duplicates on one side


class Stakes(NamedTuple):
    """What a split must respect, and what it can earn."""

    sizes: Array
    family: Array
    token_pairs: Array
    pair_offsets: Array
    edge_offsets: Array
    targets: Array
    points: Array


def stakes_of(fragments: Fragments, graph: Graph, family: Array, salt: int) -> Stakes:
    """The graph's values are points. `salt` changes which token pairs share a slot."""
    tokens, offsets = fragments.tokens, fragments.offsets
    parts = over_rows(
        lambda a, b: _pairs(tokens, offsets[a : b + 1], salt), offsets, fragments.threads
    )
    pairs, counts = map(np.concatenate, zip(*parts, strict=True))
    sizes, points = np.diff(offsets), np.rint(graph.values.clip(max=_MOST_POINTS)).astype(np.int32)
    return Stakes(sizes, family, pairs, offsets_of(counts), graph.offsets, graph.targets, points)


@kernel
def _pairs(tokens: Array, offsets: Array, salt: int) -> tuple[Array, Array]:
    """Each fragment's distinct token pairs, end to end, and how many each has."""
    pairs, n = np.empty(offsets[-1] - offsets[0], np.uint16), unsigned(0)
    seen_in, counts = np.full(1 << _SLOT_BITS, -1, np.int32), np.zeros(len(offsets) - 1, np.int64)
    for row in range(len(counts)):
        ids, before = tokens[offsets[row] : offsets[row + 1]], n
        for i in range(len(ids) - 1):
            mixed = np.uint32((np.uint32(ids[i]) * (salt | 1) + np.uint32(ids[i + 1])) * 0x9E3779B1)
            pairs[n] = slot = np.uint16(mixed >> (32 - _SLOT_BITS))
            n += unsigned(seen_in[slot] != row)
            seen_in[slot] = row
        counts[row] = n - before
    return pairs[:n], counts


@kernel
def split_pools(
    meetings: Array, members: Array, starts: Array, stakes: Stakes, capacity: int, chunk_of: Array
) -> int:
    """For each row of `meetings`, two fragments, split their chunks anew in `chunk_of`.

    Chunk c is members[starts[c]:starts[c + 1]], and is in one meeting at most. Gives the work done.
    """
    nodes, work = len(chunk_of), 0
    pool, bit_of = np.empty(nodes, np.uint32), np.zeros(nodes, np.uint16)
    loads, worth = np.zeros(1 << ITEMS, np.int32), np.zeros(1 << ITEMS, np.int32)
    pair_holders, family_holders = np.zeros(1 << _SLOT_BITS, np.uint16), np.zeros(nodes, np.uint16)
    for one, other in meetings:
        a, b = chunk_of[one], chunk_of[other]
        in_a, in_b = members[starts[a] : starts[a + 1]], members[starts[b] : starts[b + 1]]
        items_a = min(len(in_a), ITEMS - min(len(in_b), ITEMS // 2))
        items = min(items_a + len(in_b), ITEMS)
        _enlist(one, in_a, 0, items_a, pool, bit_of)
        _enlist(other, in_b, items_a, items, pool[len(in_a) :], bit_of)
        pooled, sets = pool[: len(in_a) + len(in_b)], 1 << items

        if _splits_that_fit(pooled, bit_of, stakes.sizes, capacity, loads[:sets]) > 1:
            _add_token_pairs(pooled, bit_of, stakes, pair_holders, worth[:sets])
            _add_edges(pooled, bit_of, stakes, worth)
            _mark_clashes(pooled, bit_of, stakes.family, family_holders, worth)
            _add_subsets(worth[:sets])
            side = _best_side(worth[:sets], loads[:sets], capacity, (1 << items_a) - 1)
            for node in pooled:
                chunk_of[node] = a if bit_of[node] & side else b
                work += stakes.pair_offsets[node + 1] - stakes.pair_offsets[node]
            work += _POOL_WORK + _SET_WORK * sets
        for node in pooled:
            bit_of[node] = 0
    return work


@inline
def _enlist(lead: int, members: Array, first: int, stop: int, pool: Array, bit_of: Array) -> None:
    """Give a chunk's members the items first..stop: the lead its own, and the surplus the last."""
    pool[0], n = lead, 1
    for node in members:
        if node != lead:
            pool[n], n = node, n + 1
    for place in range(n):
        bit_of[pool[place]] = 1 << min(first + place, stop - 1)


@inline
def _splits_that_fit(pool: Array, bit_of: Array, sizes: Array, capacity: int, loads: Array) -> int:
    """Fill in each set's load. A split is named by its side without the last item."""
    for node in pool:
        loads[bit_of[node]] = 0
    for node in pool:
        loads[bit_of[node]] += sizes[node]
    bit = 1
    while bit < len(loads):
        without, having, size = loads[:bit], loads[bit : 2 * bit], loads[bit]
        for i in range(bit):
            having[i] = without[i] + size
        bit *= 2
    fitting, least = 0, loads[-1] - capacity
    for side in range(1, len(loads) // 2):
        fitting += (loads[unsigned(side)] >= least) & (loads[unsigned(side)] <= capacity)
    return fitting


@inline
def _add_token_pairs(
    pool: Array, bit_of: Array, stakes: Stakes, holders: Array, worth: Array
) -> None:
    """worth[s] becomes the number of token pairs that exactly the items of s hold."""
    holders[:], worth[:] = 0, 0
    for node in pool:  # in the order of their items
        bit = bit_of[node]
        for slot in stakes.token_pairs[stakes.pair_offsets[node] : stakes.pair_offsets[node + 1]]:
            before = holders[slot]
            holders[slot] = now = np.uint16(before | bit)
            worth[now] += now != before
    # So far a pair counts for each set that held it on the way; take off those that it left.
    step = 1
    while step < len(worth):
        without, having = worth[:step], worth[step : 2 * step]
        for i in range(step):
            without[i] -= having[i]
        step *= 2


@inline
def _add_edges(pool: Array, bit_of: Array, stakes: Stakes, worth: Array) -> None:
    for node in pool:
        for edge in range(stakes.edge_offsets[node], stakes.edge_offsets[node + 1]):
            other = stakes.targets[edge]
            worth[bit_of[node] | bit_of[other]] += stakes.points[edge] * (other > node)


@inline
def _mark_clashes(pool: Array, bit_of: Array, family: Array, holders: Array, worth: Array) -> None:
    for node in pool:
        if family[node] >= 0:
            for item in range(ITEMS):
                if holders[family[node]] & ~bit_of[node] & 1 << item:
                    worth[bit_of[node] | 1 << item] = _CLASH
            holders[family[node]] |= bit_of[node]
    for node in pool:
        holders[family[node]] = 0


@inline
def _add_subsets(worth: Array) -> None:
    """Add to each set's entry those of all its subsets."""
    sets, step = unsigned(len(worth)), unsigned(1)
    while step < sets:
        if step < 8:  # too short a run for a loop of its own
            for i in range(sets >> unsigned(1)):
                without = i + (i & ~(step - unsigned(1)))
                worth[without + step] += worth[without]
        else:
            for first in range(unsigned(0), sets, step + step):
                for without in range(first, first + step):
                    worth[without + step] += worth[without]
        step += step


@inline
def _best_side(worth: Array, loads: Array, capacity: int, present: int) -> int:
    everyone, least = len(worth) - 1, loads[-1] - capacity
    best, most = present, worth[present] + worth[everyone - present]
    for side in range(1, len(worth) // 2):
        fits = (loads[unsigned(side)] >= least) & (loads[unsigned(side)] <= capacity)
        if fits and worth[side] + worth[everyone - side] > most:
            best, most = side, worth[side] + worth[everyone - side]
    return best
