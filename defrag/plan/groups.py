"""Order each chunk so that relatives are adjacent, and mark the runs of them as groups.

Two fragments are near if they are relatives, or have one in common. A fragment's fit is the share
of its group that is near it. One with a poor fit does not join, so that a group is not a chain.
"""

import numpy as np

from defrag.plan.links import asked_order
from defrag.plan.repetition import Duplicates
from defrag.plan.retrieval import Graph
from defrag.plan.spans import running_in_chunk
from defrag.plan.strategy import Relations
from defrag.support.arrays import Array, changes
from retrievers.kernels import Arrays, inner, kernel, signed

MAX_GROUP = 128  # fragments; bounds the pairs that are checked for near-duplicates
# The least fit, among the fragments that it would see beyond a few. More gives purer groups, and
# less related context.
_LEAST_FIT, _FEW = 0.5, 12


def related_order(chunk_of: Array, relations: Relations, graph: Graph, item_of: Array) -> Array:
    """All nodes by their items, each item followed by its closest unplaced relative in its chunk.

    A run starts with its longest item: context helps the opening of a document, and slightly
    harms the rest, so a real model gains most when short documents follow long ones. Runs of varied
    tokens come first, since they have the most to tell the others.
    """
    fragments, least = relations.fragments, _least_fit(relations)
    sizes = np.bincount(item_of, np.diff(fragments.offsets))
    chunk_of = chunk_of.astype(np.uint32)
    order, run_of = _walk(chunk_of, graph, np.argsort(-sizes, kind="stable"), least)
    distinct = np.bincount(item_of, _distinct(fragments.tokens, fragments.offsets))
    variety = np.bincount(run_of, distinct[order]) / np.bincount(run_of, sizes[order]).clip(1)
    place_of = np.argsort(order[np.lexsort((run_of, -variety[run_of]))])
    return np.argsort(place_of[item_of], kind="stable")


def grouped(plan: Array, relations: Relations, is_cut: bool, bundle_of: Array | None) -> Array:
    """Fill in `group`, `score`, `fit` and `border`, and put each group in the order that was asked for.

    Nodes of one bundle are adjacent, and are never parted.
    """
    task, graph, nodes = relations.task, relations.graph, relations.node_of[plan["doc"]]
    bundles, opens = np.arange(len(plan)), changes(plan["chunk"])
    if bundle_of is not None:
        bundles = np.cumsum(opens | changes(bundle_of[nodes])) - 1
    firsts = np.flatnonzero(np.append(changes(bundles), True))
    without_eos = plan["start"] + plan["length"] < plan["doc_length"]
    opens[1:] |= without_eos[:-1]
    _open_runs(nodes, firsts, opens, graph, _least_fit(relations))
    if is_cut:  # a cut can leave near-duplicates of documents that are none
        lengths = plan["length"] % task.chunk_size  # a full piece has no company
        pieces = task.buffer.fragments(plan["doc"], plan["start"], lengths, task.threads)
        Duplicates(pieces).split_runs(np.arange(len(plan)), firsts, opens)
    else:
        relations.duplicates.split_runs(nodes, firsts, opens)
    # A new split may have cut later fragments off from their relatives, so look again.
    _open_runs(nodes, firsts, opens, graph, _least_fit(relations))
    runs = np.cumsum(opens) - 1
    order = asked_order(task.ties, plan["doc"], runs, bundles, without_eos)
    plan, nodes, near = plan[order], nodes[order], relations.neighbours
    plan["offset"] = running_in_chunk(plan, plan["length"])
    plan["score"] = _scores(nodes, runs, *graph)
    plan["fit"] = _fits(nodes, np.flatnonzero(np.append(opens, True)), graph)
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    plan["border"][opens] = _borders(nodes, runs, near.ids, near.scores)
    plan["border"][plan["group"] == 0] = 0
    return plan


def _least_fit(relations: Relations) -> float:
    """What the user ties together, or calls related by a threshold, need not fit."""
    ties, is_declared = relations.task.ties, bool(relations.task.options["related_by"])
    is_declared |= ties.sets is not None or ties.links is not None
    return _LEAST_FIT if relations.neighbours.by_chance and not is_declared else 0.0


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


@inner
def _count_near(node: int, others: Array, graph: Graph, marks: Array) -> int:
    """`marks` is scratch space that starts as -1."""
    offsets, targets, _ = graph
    marks[node] = node
    for edge in range(offsets[node], offsets[node + 1]):
        marks[targets[edge]] = node
    near = 0
    for other in others:
        for edge in range(offsets[other], offsets[other + 1]):
            if marks[targets[edge]] == node:
                near += 1
                break
    return near


@kernel
def _walk(chunk_of: Array, graph: Graph, first: Array, least_fit: float) -> Arrays:
    """The nodes in order, and the run of each place."""
    offsets, targets, scores = graph
    run_of, marks = np.empty(len(first), np.int64), np.full(len(first), -1)
    order, stack = np.empty(len(first), np.int64), np.empty(len(first), np.int64)
    # A node is free for the runs that start after this place: none, once it is placed.
    barred_to, count = np.full(len(first), -1), 0
    for start in first:
        depth, run, node = 0, count, start if barred_to[start] < count else -1
        while node >= 0 or depth:
            if node >= 0:
                barred_to[node], seen = run, order[max(run, count - MAX_GROUP) : count]
                if _count_near(node, seen, graph, marks) >= least_fit * (len(seen) - _FEW):
                    barred_to[node], order[count], stack[depth] = len(first), node, node
                    run_of[count] = run
                    count, depth = count + 1, depth + 1
            current, node, best = stack[depth - 1], -1, 0.0
            for edge in range(offsets[current], offsets[current + 1]):
                other = signed(targets[edge])
                is_free = chunk_of[other] == chunk_of[start] and barred_to[other] < run
                if scores[edge] > best and is_free:
                    node, best = other, scores[edge]
            if node < 0:
                depth -= 1
    return order, run_of


@kernel
def _open_runs(nodes: Array, firsts: Array, opens: Array, graph: Graph, least_fit: float) -> None:
    """Open a run at each bundle, firsts[i]:firsts[i + 1], that has no relative in the current one
    or does not fit it."""
    offsets, targets, _ = graph
    run_of, marks, run = np.full(len(offsets) - 1, -1), np.full(len(offsets) - 1, -1), 0
    for bundle in range(len(firsts) - 1):
        first, stop, joins = firsts[bundle], firsts[bundle + 1], False
        for node in nodes[first:stop]:
            if node >= 0 and not opens[first] and stop - run <= MAX_GROUP:
                for edge in range(offsets[node], offsets[node + 1]):
                    joins |= run_of[targets[edge]] == run
        if joins and least_fit:
            near = _count_near(nodes[first], nodes[run:first], graph, marks)
            joins = near >= least_fit * (first - run - _FEW)
        if not joins:
            opens[first], run = True, first
        for node in nodes[first:stop]:
            if node >= 0:
                run_of[node] = run


@kernel
def _fits(nodes: Array, starts: Array, graph: Graph) -> Array:
    """Run i is starts[i]:starts[i + 1]. In a large set, its first members stand for all."""
    fits, marks = np.zeros(len(nodes), np.float32), np.full(len(graph.offsets) - 1, -1)
    for run in range(len(starts) - 1):
        members = nodes[starts[run] : starts[run + 1]]
        for place, node in enumerate(members[: len(members) * (len(members) > 1)]):
            before, after = members[: min(place, MAX_GROUP)], members[place + 1 : MAX_GROUP]
            near = _count_near(node, before, graph, marks) + _count_near(node, after, graph, marks)
            fits[starts[run] + place] = near / (len(before) + len(after))
    return fits


@kernel
def _scores(nodes: Array, runs: Array, offsets: Array, targets: Array, scores: Array) -> Array:
    """Each span's best with an earlier one of its run."""
    best, run_of = np.zeros(len(nodes), np.float32), np.full(len(offsets) - 1, -1)
    for place, node in enumerate(nodes):
        if node >= 0:
            for edge in range(offsets[node], offsets[node + 1]):
                if run_of[targets[edge]] == runs[place]:
                    best[place] = max(best[place], scores[edge])
            run_of[node] = runs[place]
    return best
