"""Order each chunk so that relatives are adjacent, and mark the runs of them as groups."""

from collections.abc import Callable

import numpy as np

from retrievers import Fragments
from retrievers._kernels import kernel, signed

from .._core.arrays import Array, changes
from .._core.plan import running_in_chunk
from .neighbours import Graph, Neighbours

MAX_GROUP = 128  # fragments; bounds the pairs that are checked for near-duplicates


def related_order(chunk_of: Array, fragments: Fragments, graph: Graph) -> Array:
    """All nodes, each followed by its closest relative in the same chunk that is still unplaced.

    A run starts with its longest fragment: context helps the opening of a document, and slightly
    harms the rest, so a real model gains most when short documents follow long ones. Runs of varied
    tokens come first, since they have the most to tell the others.
    """
    sizes = np.diff(fragments.offsets)
    order, run_of = _walk(chunk_of, *graph, np.argsort(-sizes, kind="stable"))
    distinct = _distinct(fragments.tokens, fragments.offsets)
    variety = np.bincount(run_of, distinct[order]) / np.bincount(run_of, sizes[order]).clip(1)
    ordered: Array = order[np.lexsort((run_of, -variety[run_of]))]
    return ordered


def grouped(
    plan: Array, nodes: Array, near: Neighbours, graph: Graph, split_runs: Callable[[Array], None]
) -> Array:
    """Fill in `group`, `score` and `border`. `nodes` names each span's node, or holds -1.

    `split_runs` marks the further spans that must open a group, to keep near-duplicates apart.
    """
    plan, opens = plan.copy(), changes(plan["chunk"])
    without_eos = plan["start"] + plan["length"] < plan["doc_length"]
    opens[1:] |= without_eos[:-1]
    _open_runs(nodes, opens, *graph)
    split_runs(opens)
    # A new split may have cut later fragments off from their relatives, so look again.
    plan["score"] = _open_runs(nodes, opens, *graph)
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    plan["border"][opens] = _borders(nodes, np.cumsum(opens) - 1, near.ids, near.scores)
    plan["border"][plan["group"] == 0] = 0
    return plan


def _borders(nodes: Array, runs: Array, ids: Array, scores: Array) -> Array:
    """For each run, the best score between it and the one before."""
    run_of, best = np.full(len(ids) + 1, -2), np.zeros(runs.max(initial=-1) + 1, np.float32)
    run_of[nodes[nodes >= 0]] = runs[nodes >= 0]
    rows, columns = np.nonzero(abs(run_of[:-1, None] - run_of[ids]) == 1)
    np.maximum.at(best, np.maximum(run_of[rows], run_of[ids[rows, columns]]), scores[rows, columns])
    return best


@kernel
def _distinct(tokens: Array, offsets: Array) -> Array:
    """Each fragment's distinct tokens. Ids beyond 16 bits share slots, which is close enough."""
    seen_in, counts = np.full(1 << 16, -1, np.int32), np.empty(len(offsets) - 1)
    for row in range(len(counts)):
        distinct = 0
        for token in tokens[offsets[row] : offsets[row + 1]]:
            distinct += seen_in[np.uint16(token)] != row
            seen_in[np.uint16(token)] = row
        counts[row] = distinct
    return counts


@kernel
def _walk(
    chunk_of: Array, offsets: Array, targets: Array, scores: Array, first: Array
) -> tuple[Array, Array]:
    """The nodes in order, and the run of each place."""
    run_of = np.empty(len(first), np.int64)
    order, stack = np.empty(len(first), np.int64), np.empty(len(first), np.int64)
    placed, count = np.zeros(len(first), np.bool_), 0
    for start in first:
        depth, run, node = 0, count, -1 if placed[start] else start
        while node >= 0 or depth:
            if node >= 0:
                placed[node], order[count], stack[depth] = True, node, node
                run_of[count] = run
                count, depth = count + 1, depth + 1
            current, node, best = stack[depth - 1], -1, 0.0
            for edge in range(offsets[current], offsets[current + 1]):
                other = signed(targets[edge])
                if scores[edge] > best and chunk_of[other] == chunk_of[start] and not placed[other]:
                    node, best = other, scores[edge]
            depth -= node < 0
    return order, run_of


@kernel
def _open_runs(nodes: Array, opens: Array, offsets: Array, targets: Array, scores: Array) -> Array:
    """Open a run at each span that has no relative in the current one; give the others' scores."""
    best, run_of = np.zeros(len(nodes), np.float32), np.full(len(offsets) - 1, -1)
    run = 0
    for place in range(len(nodes)):
        node = nodes[place]
        if node >= 0 and not opens[place] and place - run < MAX_GROUP:
            for edge in range(offsets[node], offsets[node + 1]):
                if run_of[targets[edge]] == run:
                    best[place] = max(best[place], scores[edge])
        if best[place] == 0:
            opens[place], run = True, place
        if node >= 0:
            run_of[node] = run
    return best
