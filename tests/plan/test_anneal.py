"""The annealer's running sums give the gains that the objective itself gives."""

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from defrag.plan import annealing as a
from defrag.plan.best_fit import Slots
from defrag.plan.retrieval import undirected

NODES, CHUNKS, PENALTY = 14, 4, 0.3


def random_problem(rng, is_bounded=False):
    others = np.array([rng.permutation(np.delete(np.arange(NODES), i))[:3] for i in range(NODES)])
    graph = undirected(others.astype(np.int32), rng.random(others.shape))
    family = rng.integers(-4, 2, NODES).clip(min=-1).astype(np.int32)
    slots = Slots(rng.integers(1, 3, NODES).astype(np.int32), 5) if is_bounded else None
    problem = a.Problem.of(rng.integers(5, 20, NODES).astype(np.int32), 45, family, graph, slots)
    return problem._replace(scan_limit=NODES), rng.permutation(NODES).astype(np.uint32) % CHUNKS


def objective(p, chunk_of, rises=1):
    sources = np.repeat(np.arange(NODES), np.diff(p.offsets))
    inside = p.weights[chunk_of[sources] == chunk_of[p.targets]].sum(dtype=float) / 2
    overflow = (np.bincount(chunk_of, p.sizes, CHUNKS) - p.capacity).clip(min=0)
    overflow += p.slot_size * (np.bincount(chunk_of, p.taken, CHUNKS) - p.most).clip(min=0)
    kin = [(chunk, family) for chunk, family in zip(chunk_of, p.family, strict=True) if family >= 0]
    return (
        inside - PENALTY * (rises * overflow).sum() - a.DUPLICATE_COST * (len(kin) - len(set(kin)))
    )


@numba.njit
def score_and_apply(p, s, node, partner, swaps):
    home, chunk = s.chunk_of[node], s.chunk_of[partner]
    s.to_visited[:], s.to_node[:], s.by_chunk[:] = 0, 0, 0
    a.begin_visit(p, s, home)
    a.select(p, s, node)
    leaving = a.leaving_gain(p, s, node, a.has_duplicate(p, s, node, node, node), PENALTY)
    base = a.entering_gain(p, s, leaving, chunk, PENALTY)
    if swaps:
        gain = a.swap_gain(p, s, node, partner, chunk, base, PENALTY)
        gain -= a.DUPLICATE_COST * a.has_duplicate(p, s, node, partner, partner)
        gain -= a.DUPLICATE_COST * a.has_duplicate(p, s, partner, node, node)
        # The annealer leaves this to the partner's own turn.
        gain += a.DUPLICATE_COST * a.has_duplicate(p, s, partner, partner, partner)
    else:
        gain = a.move_gain(p, s, node, chunk, base, PENALTY)
        gain -= a.DUPLICATE_COST * a.has_duplicate(p, s, node, partner, node)
    a.apply_move(p, s, node, home, chunk, -1)
    if swaps:
        a.apply_move(p, s, partner, chunk, home, 1)
    return gain


@settings(max_examples=60)
@given(st.integers(0, 1 << 30), st.booleans())
def test_each_gain_in_a_series_of_moves_is_the_objectives(seed, is_bounded):
    problem, chunk_of = random_problem(rng := np.random.default_rng(seed), is_bounded)
    state = a.state_of(problem, chunk_of, CHUNKS)
    state.rises[:] = rng.uniform(1, 3, CHUNKS)
    for node, partner, swaps in rng.integers((NODES, NODES, 2), size=(40, 3)):
        if chunk_of[node] != chunk_of[partner]:
            before = objective(problem, chunk_of, state.rises)
            gain = score_and_apply(problem, state, np.uint32(node), np.uint32(partner), bool(swaps))
            assert gain == pytest.approx(
                objective(problem, chunk_of, state.rises) - before, abs=1e-3
            )


def test_a_cold_sweep_never_lowers_the_objective():
    gains = []
    for seed in range(50):
        problem, chunk_of = random_problem(np.random.default_rng(seed))
        problem = problem._replace(capacity=1000)  # so that no penalty rises on the way
        before = objective(problem, chunk_of)
        a.anneal(
            problem, chunk_of, CHUNKS, a.Schedule(np.zeros(1), np.ones(1), np.ones(1, bool)), 1
        )
        gains.append(objective(problem, chunk_of) - before)
    assert min(gains) >= 0 and np.median(gains) > 1
