"""Splitting a pool anew finds the best split that fits, and rounds of it keep a plan sound."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from defrag._plan.strategies.related.assign import weigh
from defrag._plan.strategies.related.budget import budget_for
from defrag._plan.strategies.related.regroup import regroup
from defrag._plan.strategies.related.split import ITEMS, split_pools, stakes_of
from retrievers import BM25Retriever, Fragments


def random_buffer(rng, count, capacity):
    """Fragments that each draw on one of a few vocabularies; their edges; and no families."""
    sizes = rng.integers(5, 60, count)
    tokens = np.concatenate([rng.integers(8, size=n) + 6 * rng.integers(20) for n in sizes])
    fragments = Fragments(tokens.astype(np.uint16), np.r_[0, sizes.cumsum()])
    neighbours = BM25Retriever().index(fragments)(np.arange(count), 4, None)
    family = np.full(count, -1, np.int32)
    return fragments, sizes, weigh(sizes, *neighbours, family, capacity), family


@settings(max_examples=60)
@given(st.integers(0, 1 << 30), st.integers(1, 5), st.integers(1, ITEMS - 5), st.integers(0, 30))
def test_a_split_is_the_best_of_all_that_fit(seed, in_a, in_b, slack):
    rng, count = np.random.default_rng(seed), in_a + in_b
    fragments, sizes, edges, family = random_buffer(rng, count, 1000)
    family[[0, -1]] = 0
    stakes = stakes_of(fragments, edges.graph, family, seed)
    stakes = stakes._replace(points=np.ceil(edges.graph.values * 3).astype(np.int32))
    capacity = int(max(sizes[:in_a].sum(), sizes[in_a:].sum()) + slack)
    pairs = [set(stakes.token_pairs[a:b]) for a, b in pairwise(stakes.pair_offsets)]
    sources = np.repeat(np.arange(count), np.diff(stakes.edge_offsets))

    def worth(side):
        if max(sizes[side].sum(), sizes[~side].sum()) > capacity or side[0] == side[-1]:
            return -np.inf
        left, right = (set().union(*(pairs[i] for i in np.flatnonzero(s))) for s in (side, ~side))
        return stakes.points[side[sources] == side[stakes.targets]].sum() / 2 - len(left & right)

    chunk_of = (np.arange(count) >= in_a).astype(np.uint32)
    members, starts = np.arange(count, dtype=np.uint32), np.array([0, in_a, count])
    split_pools(np.array([[0, in_a]]), members, starts, stakes, capacity, chunk_of)
    sides = (side for n in range(1, count) for side in combinations(range(count), n))
    assert worth(chunk_of == 0) == max(worth(np.isin(members, side)) for side in sides)


@pytest.mark.parametrize("members", [3, 20])
def test_rounds_gather_token_pairs_whatever_the_threads(members):
    rng, capacity = np.random.default_rng(0), 45 * members + 45
    fragments, sizes, edges, family = random_buffer(rng, 1500 * members, capacity)
    start = (np.arange(len(sizes)) // members).astype(np.uint32)
    family[: 600 * members : members] = np.arange(600) // 20

    def distinct_pairs(chunk_of):
        chunks, tokens = np.repeat(chunk_of, sizes).astype(int), fragments.tokens.astype(int)
        return len(np.unique(chunks[1:] << 32 | tokens[1:] << 16 | tokens[:-1]))

    one, two = start.copy(), start.copy()
    for chunk_of, threads in ((one, 1), (two, 2)):
        threaded = Fragments(fragments.tokens, fragments.offsets, threads=threads)
        regroup(chunk_of, threaded, edges, family, capacity, 1e8, True, np.random.default_rng(1))
    assert np.array_equal(one, two)
    assert distinct_pairs(one) < 0.97 * distinct_pairs(start)
    loads = np.bincount(one, sizes, 1500)
    assert loads.min() > 0 and loads.max() <= capacity
    assert len({*zip(one[family >= 0], family[family >= 0], strict=True)}) == 600


def test_effort_buys_regrouping_for_any_input():
    def spare(size, input_tokens, effort=1):
        return budget_for(np.full(9, size), 2048, input_tokens, effort).spare_work

    assert spare(100, 1e12) == 0 < spare(100, 1e12, effort=1.5)
    assert 0 < spare(1000, 1e12) < spare(1000, 1e6)
