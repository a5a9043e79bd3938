"""Grouping, the last step of planning: order each chunk, and mark its runs of related fragments.

A group is such a run. Attention may flow within a group, and stops at its borders.

Two fragments are near each other if they are related, or if both are related to a third. A
fragment's fit is the share of its group that is near it. A fragment with a poor fit does not join,
so that a group cannot drift from one subject to another along a chain.

A node is the fragment of a document that retrieval saw. A bundle is a run of fragments that
--keep-together holds together; without that option, every fragment is a bundle of its own.
"""

import numpy as np

from defrag.plan.links import order_within_groups
from defrag.plan.repetition import NearDuplicateFinder
from defrag.plan.retrieval import Graph, Neighbours
from defrag.plan.spans import Assignment, PlanningTask, sum_earlier_in_chunk
from defrag.support.arrays import Array, mark_run_starts
from retrievers.kernels import kernel, kernel_helper, no_alloc_helper, signed

MAX_GROUP = 128  # fragments; this bounds the pairs that are checked for near-duplicates
# To join a group, a fragment must be near _MIN_FIT of its members, not counting _EXEMPT_MEMBERS of
# them. A higher fit gives purer groups, and less related context.
_MIN_FIT = 0.5
_EXEMPT_MEMBERS = 12


def order_by_relatedness(
    task: PlanningTask, chunk_of: Array, graph: Graph, item_of: Array
) -> Array:
    """Return the task's nodes in an order in which the related ones of a chunk are adjacent.

    Node i belongs to item `item_of[i]`, which is the node itself or its bundle. `chunk_of` and
    `graph` are over items. Each item is followed by its most related unplaced item in its chunk.

    A run starts with its longest item: context helps the opening of a document, and slightly harms
    the rest, so a real model gains most when short documents follow long ones. Runs of varied tokens
    come first, since they have the most to tell the others.
    """
    assert task.retrieval is not None
    fragments = task.retrieval.nodes.fragments
    sizes = np.bincount(item_of, np.diff(fragments.offsets))
    longest_first = np.argsort(-sizes, kind="stable")
    order, runs = _walk_runs(
        chunk_of.astype(np.uint32), graph, longest_first, _choose_min_fit(task)
    )

    distinct_by_item = np.bincount(item_of, _count_distinct(fragments.tokens, fragments.offsets))
    distinct_by_run = np.bincount(runs, distinct_by_item[order])
    variety = distinct_by_run / np.bincount(runs, sizes[order]).clip(min=1)
    order = order[np.lexsort((runs, -variety[runs]))]

    place_of_item = np.argsort(order)
    return np.argsort(place_of_item[item_of], kind="stable")


def mark_groups(task: PlanningTask, assignment: Assignment, *, is_cut: bool) -> Assignment:
    """Fill in the plan's `group`, `score`, `fit` and `border`, and order each group as asked.

    `is_cut` says that the plan has cut documents to fill its chunks, so that near-duplicates must be
    looked for among the pieces. The given plan may be overwritten. The result holds the graph too.
    """
    assert task.retrieval is not None
    neighbours = task.retrieval.neighbours
    graph = assignment.graph
    if graph is None:
        graph = neighbours.build_graph()
    plan = assignment.plan
    nodes = task.retrieval.nodes.node_of[plan["doc"]]

    starts_bundle = np.ones(len(plan), bool)
    if assignment.bundle_of is not None:
        starts_bundle = mark_run_starts(plan["chunk"], assignment.bundle_of[nodes])
    lacks_eos = plan["start"] + plan["length"] < plan["doc_length"]

    # A group ends with its chunk, and after a piece that stops in mid-document.
    starts_group = mark_run_starts(plan["chunk"])
    starts_group[1:] |= lacks_eos[:-1]
    if task.frames is not None:  # A part of a repository is a group by itself.
        is_in_part = task.frames.part_sizes[plan["doc"]] > 0
        starts_group |= starts_bundle & (is_in_part | np.roll(is_in_part, 1))
    _split_groups(task, plan, nodes, graph, _to_offsets(starts_bundle), starts_group, is_cut=is_cut)
    groups = np.cumsum(starts_group) - 1

    constraints = task.constraints
    if any(constraint is not None for constraint in constraints):
        bundles = np.cumsum(starts_bundle) - 1
        order = order_within_groups(constraints, plan["doc"], groups, bundles, lacks_eos)
        plan = plan[order]
        nodes = nodes[order]

    plan["offset"] = sum_earlier_in_chunk(plan, plan["length"])
    plan["group"] = sum_earlier_in_chunk(plan, starts_group)
    plan["group"][~starts_group] -= 1  # the start of the span's own group was among the earlier
    plan["score"] = _score_spans(nodes, groups, graph)
    plan["fit"] = _measure_fits(nodes, _to_offsets(starts_group), graph)
    plan["border"][starts_group] = _score_borders(nodes, groups, neighbours)
    plan["border"][plan["group"] == 0] = 0
    return Assignment(plan, graph, assignment.bundle_of)


def _split_groups(
    task: PlanningTask,
    plan: Array,
    nodes: Array,
    graph: Graph,
    bundle_offsets: Array,
    starts_group: Array,
    *,
    is_cut: bool,
) -> None:
    """Set `starts_group` at each bundle that is unrelated to its group or repeats a member of it."""
    assert task.retrieval is not None
    min_fit = _choose_min_fit(task)
    _split_at_unrelated(nodes, bundle_offsets, starts_group, graph, min_fit)

    if is_cut:
        # Pieces can be near-duplicates although their documents are not. A piece that fills its
        # chunk meets no other, so its tokens are not gathered.
        lengths = plan["length"] % task.chunk_size
        pieces = task.buffer.fragments(plan["doc"], plan["start"], lengths, task.threads)
        finder = NearDuplicateFinder(pieces)
        clusters = finder.find_clusters()
        finder.split_groups(np.arange(len(plan)), bundle_offsets, starts_group, clusters)
    else:
        finder = task.retrieval.duplicate_finder
        finder.split_groups(nodes, bundle_offsets, starts_group, task.retrieval.duplicate_clusters)

    # A new split may have cut later fragments off from those that they are related to.
    _split_at_unrelated(nodes, bundle_offsets, starts_group, graph, min_fit)


def _to_offsets(starts_run: Array) -> Array:
    """Turn a mask of the runs' first places into offsets: run i is `offsets[i]:offsets[i + 1]`."""
    return np.flatnonzero(np.append(starts_run, True))


def _choose_min_fit(task: PlanningTask) -> float:
    """Return the fit that a fragment needs to join a group.

    It is 0 where the user has said what is related, by a field or by a fixed threshold.
    """
    assert task.retrieval is not None
    has_sets_or_links = task.constraints.sets is not None or task.constraints.links is not None
    if has_sets_or_links or task.options["related_by"] or not task.retrieval.neighbours.calibrated:
        return 0.0
    return _MIN_FIT


def _score_borders(nodes: Array, groups: Array, neighbours: Neighbours) -> Array:
    """Return, for each group, the best score between one of its nodes and one of the group before.

    `nodes` and `groups` have an entry for each span. A span without a node has node -1.
    """
    # Group -2 is adjacent to no group. The extra last entry serves the neighbour id -1.
    group_of = np.full(len(neighbours.ids) + 1, -2)
    has_node = nodes >= 0
    group_of[nodes[has_node]] = groups[has_node]

    rows, columns = np.nonzero(abs(group_of[:-1, None] - group_of[neighbours.ids]) == 1)
    later_groups = np.maximum(group_of[rows], group_of[neighbours.ids[rows, columns]])
    best_scores = np.zeros(groups.max(initial=-1) + 1, np.float32)
    np.maximum.at(best_scores, later_groups, neighbours.scores[rows, columns])
    return best_scores


@kernel
def _count_distinct(tokens: Array, offsets: Array) -> Array:
    """Count each fragment's distinct tokens. Ids beyond 16 bits share slots, which is close enough."""
    last_seen_in = np.full(1 << 16, -1, np.int32)
    counts = np.empty(len(offsets) - 1)
    for row in range(len(counts)):
        distinct = 0
        for token in tokens[offsets[row] : offsets[row + 1]]:
            slot = np.uint16(token)
            distinct += int(last_seen_in[slot] != row)  # faster than a branch
            last_seen_in[slot] = row
        counts[row] = distinct
    return counts


@kernel
def _walk_runs(chunk_of: Array, graph: Graph, starts: Array, min_fit: float) -> tuple[Array, Array]:
    """Order all nodes by depth-first walks along the strongest edges within their chunks.

    Each node of `starts` begins a run, unless an earlier run has taken it. A node that fits a run
    poorly is left for a later one. Return the nodes in order, and the run of each place in that
    order. A run's number is its first place.
    """
    node_count = len(starts)
    order = np.empty(node_count, np.int64)
    runs = np.empty(node_count, np.int64)
    stack = np.empty(node_count, np.int64)
    marks = np.full(node_count, -1)
    # A node may join only runs with a higher number than this. Once it is placed, there are none.
    barred_until = np.full(node_count, -1)
    placed = 0
    for start in starts:
        run = placed
        if barred_until[start] >= run:
            continue
        node = start
        depth = 0
        while node >= 0 or depth > 0:
            if node >= 0:
                members = order[max(run, placed - MAX_GROUP) : placed]
                near_count = _count_near(node, members, graph, marks)
                if near_count >= min_fit * (len(members) - _EXEMPT_MEMBERS):
                    barred_until[node] = node_count
                    order[placed] = node
                    runs[placed] = run
                    placed += 1
                    stack[depth] = node
                    depth += 1
                else:
                    barred_until[node] = run
            node = _find_next_node(stack[depth - 1], run, chunk_of, barred_until, graph)
            if node < 0:
                depth -= 1
    return order, runs


@no_alloc_helper
def _find_next_node(node: int, run: int, chunk_of: Array, barred_until: Array, graph: Graph) -> int:
    """Return the node's strongest neighbour in its chunk that may still join this run, or -1."""
    best_neighbour = -1
    best_weight = 0.0
    for edge in range(graph.offsets[node], graph.offsets[node + 1]):
        neighbour = signed(graph.targets[edge])
        may_join = chunk_of[neighbour] == chunk_of[node] and barred_until[neighbour] < run
        if may_join and graph.weights[edge] > best_weight:
            best_neighbour = neighbour
            best_weight = graph.weights[edge]
    return best_neighbour


@kernel_helper
def _count_near(node: int, others: Array, graph: Graph, marks: Array) -> int:
    """Count the `others` that are related to the node, or to a node that is related to it.

    `marks` is scratch space with an entry for each node. It starts as -1, and needs no clearing.
    """
    offsets, targets, _ = graph
    marks[node] = node
    for edge in range(offsets[node], offsets[node + 1]):
        marks[targets[edge]] = node
    near_count = 0
    for other in others:
        for edge in range(offsets[other], offsets[other + 1]):
            if marks[targets[edge]] == node:
                near_count += 1
                break
    return near_count


@kernel
def _split_at_unrelated(
    nodes: Array, bundle_offsets: Array, starts_group: Array, graph: Graph, min_fit: float
) -> None:
    """Set `starts_group` at each bundle that cannot join the group before it.

    A bundle joins if one of its nodes is related to a member, it fits well enough, and the group
    stays within MAX_GROUP. Bundle i is the spans `bundle_offsets[i]:bundle_offsets[i + 1]`.
    """
    offsets, targets, _ = graph
    group_of = np.full(len(offsets) - 1, -1)  # a group is known by its first span
    marks = np.full(len(offsets) - 1, -1)
    group_start = 0
    for bundle in range(len(bundle_offsets) - 1):
        first = bundle_offsets[bundle]
        stop = bundle_offsets[bundle + 1]

        joins = False
        if not starts_group[first] and stop - group_start <= MAX_GROUP:
            for node in nodes[first:stop]:
                if node >= 0:
                    for edge in range(offsets[node], offsets[node + 1]):
                        joins |= group_of[targets[edge]] == group_start
        if joins and min_fit > 0:
            members = nodes[group_start:first]
            near_count = _count_near(nodes[first], members, graph, marks)
            joins = near_count >= min_fit * (len(members) - _EXEMPT_MEMBERS)

        if not joins:
            starts_group[first] = True
            group_start = first
        for node in nodes[first:stop]:
            if node >= 0:
                group_of[node] = group_start


@kernel
def _measure_fits(nodes: Array, group_offsets: Array, graph: Graph) -> Array:
    """Return each span's fit: the share of its group's other members that are near it.

    A span that is alone in its group has fit 0. A keep-together set can make a group larger than
    MAX_GROUP, and then its first members stand for all.
    """
    fits = np.zeros(len(nodes), np.float32)
    marks = np.full(len(graph.offsets) - 1, -1)
    for group in range(len(group_offsets) - 1):
        first = group_offsets[group]
        members = nodes[first : group_offsets[group + 1]]
        if len(members) == 1:
            continue
        for place, node in enumerate(members):
            before = members[: min(place, MAX_GROUP)]
            after = members[place + 1 : MAX_GROUP]
            near_count = _count_near(node, before, graph, marks)
            near_count += _count_near(node, after, graph, marks)
            fits[first + place] = near_count / (len(before) + len(after))
    return fits


@kernel
def _score_spans(nodes: Array, groups: Array, graph: Graph) -> Array:
    """Return each span's best score with a related, earlier span of its group, or 0 for none."""
    offsets, targets, scores = graph
    best_scores = np.zeros(len(nodes), np.float32)
    group_of = np.full(len(offsets) - 1, -1)  # of the nodes that have been passed
    for span, node in enumerate(nodes):
        if node < 0:
            continue
        for edge in range(offsets[node], offsets[node + 1]):
            if group_of[targets[edge]] == groups[span]:
                best_scores[span] = max(best_scores[span], scores[edge])
        group_of[node] = groups[span]
    return best_scores
