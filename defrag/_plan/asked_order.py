"""The order within a group that the user asked for: by rank, and dependencies first."""

import numpy as np

from retrievers._shared.kernels import kernel

from .._documents.ties import Ties
from .._support.arrays import Array, changes, offsets_of


def asked_order(ties: Ties, docs: Array, runs: Array, bundles: Array, last: Array) -> Array:
    """The spans in their new order. Runs and bundles ascend, and each stays in one piece.

    Those marked `last` end their runs whatever is asked, since they stop in mid-document.
    """
    sets, asked, links = ties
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
