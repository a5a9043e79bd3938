"""Order each chunk so that relatives are adjacent, and mark the runs of them as groups.

Within a group, the order is the one that the user asked for: by rank, and dependencies first.
"""

import numpy as np

from retrievers import Fragments
from retrievers._shared.kernels import kernel, signed

from .._support.arrays import Array, changes, offsets_of
from .duplicates import Duplicates
from .neighbours import Graph
from .plan import running_in_chunk
from .strategy import Relations, Task

MAX_GROUP = 128  # fragments; bounds the pairs that are checked for near-duplicates


def related_order(chunk_of: Array, fragments: Fragments, graph: Graph, item_of: Array) -> Array:
    """All nodes by their items, each item followed by its closest unplaced relative in its chunk.

    A run starts with its longest item: context helps the opening of a document, and slightly
    harms the rest, so a real model gains most when short documents follow long ones. Runs of varied
    tokens come first, since they have the most to tell the others.
    """
    sizes = np.bincount(item_of, np.diff(fragments.offsets))
    chunk_of = chunk_of.astype(np.uint32)
    order, run_of = _walk(chunk_of, graph, np.argsort(-sizes, kind="stable"))
    distinct = np.bincount(item_of, _distinct(fragments.tokens, fragments.offsets))
    variety = np.bincount(run_of, distinct[order]) / np.bincount(run_of, sizes[order]).clip(1)
    place_of = np.argsort(order[np.lexsort((run_of, -variety[run_of]))])
    return np.argsort(place_of[item_of], kind="stable")


def grouped(plan: Array, relations: Relations, is_cut: bool, bundle_of: Array | None) -> Array:
    """Fill in `group`, `score` and `border`, and put each group in the order that was asked for.

    Nodes of one bundle are adjacent, and are never parted.
    """
    task, graph, nodes = relations.task, relations.graph, relations.node_of[plan["doc"]]
    bundles, opens = np.arange(len(plan)), changes(plan["chunk"])
    if bundle_of is not None:
        bundles = np.cumsum(opens | changes(bundle_of[nodes])) - 1
    firsts = np.flatnonzero(np.append(changes(bundles), True))
    without_eos = plan["start"] + plan["length"] < plan["doc_length"]
    opens[1:] |= without_eos[:-1]
    _open_runs(nodes, firsts, opens, graph)
    if is_cut:  # a cut can leave near-duplicates of documents that are none
        lengths = plan["length"] % task.chunk_size  # a full piece has no company
        pieces = task.buffer.fragments(plan["doc"], plan["start"], lengths, task.threads)
        Duplicates(pieces).split_runs(np.arange(len(plan)), firsts, opens)
    else:
        relations.duplicates.split_runs(nodes, firsts, opens)
    # A new split may have cut later fragments off from their relatives, so look again.
    _open_runs(nodes, firsts, opens, graph)
    runs = np.cumsum(opens) - 1
    order = _asked_order(task, plan["doc"], runs, bundles, without_eos)
    plan, nodes, near = plan[order], nodes[order], relations.neighbours
    plan["offset"] = running_in_chunk(plan, plan["length"])
    plan["score"] = _scores(nodes, runs, *graph)
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    plan["border"][opens] = _borders(nodes, runs, near.ids, near.scores)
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
def _walk(chunk_of: Array, graph: Graph, first: Array) -> tuple[Array, Array]:
    """The nodes in order, and the run of each place."""
    offsets, targets, scores = graph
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
            if node < 0:
                depth -= 1
    return order, run_of


@kernel
def _open_runs(nodes: Array, firsts: Array, opens: Array, graph: Graph) -> None:
    """Open a run at each bundle, firsts[i]:firsts[i + 1], that has no relative in the current one."""
    offsets, targets, _ = graph
    run_of, run = np.full(len(offsets) - 1, -1), 0
    for bundle in range(len(firsts) - 1):
        first, stop, joins = firsts[bundle], firsts[bundle + 1], False
        for node in nodes[first:stop]:
            if node >= 0 and not opens[first] and stop - run <= MAX_GROUP:
                for edge in range(offsets[node], offsets[node + 1]):
                    joins |= run_of[targets[edge]] == run
        if not joins:
            opens[first], run = True, first
        for node in nodes[first:stop]:
            if node >= 0:
                run_of[node] = run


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


def _asked_order(task: Task, docs: Array, runs: Array, bundles: Array, last: Array) -> Array:
    """The spans in their new order. Runs and bundles ascend, and each stays in one piece.

    Those marked `last` end their runs whatever is asked, since they stop in mid-document.
    """
    sets, asked, links = task.ties
    links = links or (docs[:0], docs[:0])
    if sets is None and asked is None and not len(links[0]):
        return np.arange(len(docs))
    ranks, firsts = docs if asked is None else asked[docs], np.flatnonzero(changes(bundles))
    sources, targets = links_in_runs(docs, runs, *links)
    inner = bundles[sources] == bundles[targets]
    bundle_ranks = firsts if asked is None else np.minimum.reduceat(ranks, firsts)
    across = bundles[sources[~inner]], bundles[targets[~inner]]
    among_bundles = _dependencies_first(bundle_ranks, *across)
    in_bundles = _dependencies_first(ranks, sources[inner], targets[inner])
    return np.lexsort((in_bundles, among_bundles[bundles], last, runs))


def links_in_runs(docs: Array, runs: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """For each link between documents that share a run, their spans in the last such run."""
    if not len(sources):
        return sources, targets
    span_of, found = np.full(np.r_[docs, targets].max() + 1, -1), np.full((2, len(sources)), -1)
    by_source = np.argsort(sources, kind="stable")
    offsets = offsets_of(np.bincount(sources, minlength=len(span_of)))
    _find_links(docs.astype(np.int64), runs, offsets, targets[by_source], span_of, found)
    found = found[:, found[0] >= 0]
    return found[0], found[1]


@kernel
def _find_links(
    docs: Array, runs: Array, offsets: Array, targets: Array, span_of: Array, found: Array
) -> None:
    seen = 0
    for span in range(len(docs)):
        while seen < len(docs) and runs[seen] == runs[span]:
            span_of[docs[seen]], seen = seen, seen + 1
        for link in range(offsets[docs[span]], offsets[docs[span] + 1]):
            other = span_of[targets[link]]
            if other >= 0 and runs[other] == runs[span]:
                found[0, link], found[1, link] = span, other


def _dependencies_first(ranks: Array, sources: Array, targets: Array) -> Array:
    """Each item's place: by rank, but after all that it links to. A cycle's items go by rank."""
    order = np.argsort(ranks, kind="stable")
    if len(sources):
        offsets = offsets_of(np.bincount(sources, minlength=len(ranks)))
        cycles = _components(order, offsets, targets[np.lexsort((ranks[targets], sources))])
        order = order[np.argsort(cycles[order], kind="stable")]
    return np.argsort(order)


@kernel
def _components(order: Array, offsets: Array, targets: Array) -> Array:
    """Tarjan's strongly connected components, which it numbers after all that they lead to."""
    component, seen_at, lowest = np.full(len(order), -1), np.zeros_like(order), np.zeros_like(order)
    path, waiting, next_edge = np.empty_like(order), np.empty_like(order), offsets.copy()
    depth = held = clock = count = 0
    for start in order:
        if not seen_at[start]:
            path[0], depth = start, 1
        while depth:
            item = path[depth - 1]
            if not seen_at[item]:
                clock += 1
                seen_at[item] = lowest[item] = clock
                waiting[held], held = item, held + 1
            if next_edge[item] < offsets[item + 1]:
                target = targets[next_edge[item]]
                if not seen_at[target]:
                    path[depth], depth = target, depth + 1
                    continue
                if component[target] < 0:
                    lowest[item] = min(lowest[item], lowest[target])
                next_edge[item] += 1
                continue
            depth -= 1
            if lowest[item] == seen_at[item]:
                while component[item] < 0:
                    held -= 1
                    component[waiting[held]] = count
                count += 1
    return component
