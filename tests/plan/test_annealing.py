"""The gains that the annealer computes from running sums equal the changes in its objective."""

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from defrag.plan.annealing import (
    DUPLICATE_COST,
    AnnealingSchedule,
    anneal,
    apply_move,
    begin_visit,
    build_problem,
    build_state,
    has_duplicate,
    score_entering,
    score_leaving,
    score_move,
    score_swap,
    select_node,
)
from defrag.plan.best_fit import Slots
from defrag.plan.retrieval import build_undirected_graph

NODES = 14
CHUNKS = 4
PENALTY = 0.3


def make_random_problem(rng, has_slots=False):
    """Return a small random problem, and a random assignment of its nodes to chunks."""
    others = np.array([rng.permutation(np.delete(np.arange(NODES), i))[:3] for i in range(NODES)])
    graph = build_undirected_graph(others.astype(np.int32), rng.random(others.shape))
    clusters = rng.integers(-4, 2, NODES).clip(min=-1).astype(np.int32)
    slots = Slots(rng.integers(1, 3, NODES).astype(np.int32), 5) if has_slots else None
    problem = build_problem(rng.integers(5, 20, NODES).astype(np.int32), 45, clusters, graph, slots)
    return problem._replace(scan_limit=NODES), rng.permutation(NODES).astype(np.uint32) % CHUNKS


def compute_objective(problem, chunk_of, penalty_factors=1):
    """Compute the objective from its definition, without any running sum."""
    sources = np.repeat(np.arange(NODES), np.diff(problem.offsets))
    inside = problem.weights[chunk_of[sources] == chunk_of[problem.targets]].sum(dtype=float) / 2

    overflow = (np.bincount(chunk_of, problem.sizes, CHUNKS) - problem.capacity).clip(min=0)
    used_slots = np.bincount(chunk_of, problem.node_slots, CHUNKS)
    overflow += problem.tokens_per_slot * (used_slots - problem.slots_per_chunk).clip(min=0)

    places = zip(chunk_of, problem.duplicate_clusters, strict=True)
    duplicates = [(chunk, cluster) for chunk, cluster in places if cluster >= 0]
    repeats = len(duplicates) - len(set(duplicates))
    return inside - PENALTY * (penalty_factors * overflow).sum() - DUPLICATE_COST * repeats


@numba.njit
def score_and_apply(problem, state, node, partner, swaps):
    """Move the node to the partner's chunk, or swap the two, and return the annealer's gain."""
    home = state.chunk_of[node]
    chunk = state.chunk_of[partner]
    state.weight_to_visited[:] = 0
    state.weight_to_selected[:] = 0
    state.selected_weight_by_chunk[:] = 0
    begin_visit(problem, state, home)
    select_node(problem, state, node)
    has_duplicate_at_home = has_duplicate(problem, state, node, node, node)
    leaving = score_leaving(problem, state, node, has_duplicate_at_home, PENALTY)
    base_gain = score_entering(problem, state, leaving, chunk, PENALTY)
    if swaps:
        gain = score_swap(problem, state, node, partner, chunk, base_gain, PENALTY)
        gain -= DUPLICATE_COST * has_duplicate(problem, state, node, partner, partner)
        gain -= DUPLICATE_COST * has_duplicate(problem, state, partner, node, node)
        # The annealer leaves this to the partner's own turn.
        gain += DUPLICATE_COST * has_duplicate(problem, state, partner, partner, partner)
    else:
        gain = score_move(problem, state, node, chunk, base_gain, PENALTY)
        gain -= DUPLICATE_COST * has_duplicate(problem, state, node, partner, node)
    apply_move(problem, state, node, home, chunk, -1)
    if swaps:
        apply_move(problem, state, partner, chunk, home, 1)
    return gain


@settings(max_examples=60)
@given(st.integers(0, 1 << 30), st.booleans())
def test_each_gain_in_a_series_of_moves_equals_the_change_in_the_objective(seed, has_slots):
    rng = np.random.default_rng(seed)
    problem, chunk_of = make_random_problem(rng, has_slots)
    state = build_state(problem, chunk_of, CHUNKS)
    state.penalty_factors[:] = rng.uniform(1, 3, CHUNKS)
    for node, partner, swaps in rng.integers((NODES, NODES, 2), size=(40, 3)):
        if chunk_of[node] != chunk_of[partner]:
            before = compute_objective(problem, chunk_of, state.penalty_factors)
            gain = score_and_apply(problem, state, np.uint32(node), np.uint32(partner), bool(swaps))
            after = compute_objective(problem, chunk_of, state.penalty_factors)
            assert gain == pytest.approx(after - before, abs=1e-3)


def test_a_sweep_at_temperature_zero_never_lowers_the_objective():
    schedule = AnnealingSchedule(np.zeros(1), np.ones(1), np.ones(1, bool))
    gains = []
    for seed in range(50):
        problem, chunk_of = make_random_problem(np.random.default_rng(seed))
        problem = problem._replace(capacity=1000)  # so that no penalty rises on the way
        before = compute_objective(problem, chunk_of)
        anneal(problem, chunk_of, CHUNKS, schedule, 1)
        gains.append(compute_objective(problem, chunk_of) - before)
    assert min(gains) >= 0 and np.median(gains) > 1
