"""Improve an assignment in rounds: chunks that hold relatives meet in twos, and are split anew.

Annealing moves one fragment at a time; here whole groups can change places. A round costs little
and gains little, so it takes a hundred or more to matter.
"""

import numpy as np

from retrievers import Fragments
from retrievers._kernels import kernel, over_rows

from ...._core.arrays import Array, mix
from .assign import Edges
from .split import ITEMS, Stakes, split_pools, stakes_of

# A round's work beside that of its splits; a unit is about a nanosecond.
_ROUND_WORK, _FRAGMENT_WORK = 100_000, 100
_MOST_MEMBERS = 100  # of the mean chunk; among more, hash collisions outweigh what a split can gain
_WORD_EDGE_SHARE, _LEAST_EDGE_POINTS = 0.003, 5
_ROUNDS_A_HASH = 100
_ATTEMPTS = 8  # of a chunk, to find a partner that is free


def regroup(
    chunk_of: Array,
    fragments: Fragments,
    edges: Edges,
    family: Array,
    capacity: int,
    work: float,
    by_words: bool,
    rng: np.random.Generator,
) -> None:
    """Change `chunk_of` in place, while there is work and it helps. No chunk overflows or is emptied.

    Edges that were found `by_words` are a rough guess at shared token pairs, and may give way to
    them. Any other retriever knows what the tokens do not, so they only settle what it leaves open.
    """
    nodes, chunks = len(chunk_of), int(chunk_of.max()) + 1
    if work <= 0 or chunks < 2 or nodes > _MOST_MEMBERS * chunks:
        return
    scale = len(fragments.tokens) / nodes  # points for a weight of 1: more than pairs can earn
    if by_words:
        scale = max(scale * _WORD_EDGE_SHARE, _LEAST_EDGE_POINTS)
    graph = edges.graph._replace(values=edges.graph.values * scale)
    names = mix(np.arange(1, nodes + 1))

    def one_round(stakes: Stakes, tried: Array) -> int:
        members, starts = _by_chunk(chunk_of, rng.permutation(nodes), chunks)
        order, draws = rng.permutation(chunks), rng.random((chunks, _ATTEMPTS))
        meetings = _meetings(chunk_of, members, starts, edges.ids, names, tried, order, draws)

        def split(first: int, stop: int) -> int:
            return split_pools(meetings[first:stop], members, starts, stakes, capacity, chunk_of)

        return sum(over_rows(split, np.arange(len(meetings) + 1), fragments.threads))

    while work > 0:
        # Hashing anew shakes the plan out of the rut that one set of collisions leads it into.
        stakes = stakes_of(fragments, graph, family, int(rng.integers(1 << 31)))
        tried, before = np.zeros(1 << 20, bool), chunk_of.copy()
        for _ in range(_ROUNDS_A_HASH):
            work -= one_round(stakes, tried) + _ROUND_WORK + _FRAGMENT_WORK * nodes
            if work <= 0:
                break
        if np.array_equal(chunk_of, before):
            return


@kernel
def _by_chunk(chunk_of: Array, order: Array, chunks: int) -> tuple[Array, Array]:
    """Chunk c is members[starts[c]:starts[c + 1]], in the given order."""
    starts, members = np.zeros(chunks + 2, np.int64), np.empty(len(order), np.uint32)
    for chunk in chunk_of:
        starts[chunk + 2] += 1
    starts = np.cumsum(starts)
    for node in order:
        members[starts[chunk_of[node] + 1]] = node
        starts[chunk_of[node] + 1] += 1
    return members, starts


@kernel
def _meetings(
    chunk_of: Array,
    members: Array,
    starts: Array,
    neighbours: Array,
    names: Array,
    tried: Array,
    order: Array,
    draws: Array,
) -> Array:
    """Pairs of neighbours from different chunks, with no chunk twice.

    A pool is known by the sum of its fragments' `names`. One whose every split was judged is
    marked in `tried`, and does not meet again.
    """
    meetings, n = np.empty((len(order) // 2, 2), np.int64), 0
    taken, sums = np.zeros(len(order), np.bool_), np.zeros(len(order), np.uint64)
    for node, chunk in enumerate(chunk_of):
        sums[chunk] += names[node]
    for chunk in order:
        count = starts[chunk + 1] - starts[chunk]
        for attempt, draw in enumerate(draws[chunk]):
            if taken[chunk] or not count:
                break
            node = members[starts[chunk] + attempt % count]
            other = neighbours[node, int(draw * draw * neighbours.shape[1])]  # the best most often
            partner = chunk_of[other]
            pool = (sums[chunk] + sums[partner]) % np.uint64(len(tried))
            if other >= 0 and partner != chunk and not taken[partner] and not tried[pool]:
                tried[pool] = count + starts[partner + 1] - starts[partner] <= ITEMS
                taken[chunk] = taken[partner] = True
                meetings[n, 0], meetings[n, 1] = node, other
                n += 1
    return meetings[:n]
