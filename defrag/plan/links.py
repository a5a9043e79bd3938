"""The order within a group that the user asked for: by rank, and dependencies first.

Clusters of documents that belong in one buffer, because they share a set or link to one another.

This sees the whole corpus, so it holds only numbers, in arrays that may be files on disk.
"""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from defrag.documents.constraints import HashedTies, Ties
from defrag.support.arrays import Array, changes, offsets_of
from defrag.support.files import naming
from retrievers.kernels import Arrays, inline, kernel, root_of, signed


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


# Links join ever larger clusters, up to these shares of a buffer, so that none starves its neighbours.
_GROWTH = (1 / 512, 1 / 64, 1 / 8)
_Parts = Iterable[tuple[Array, Array, HashedTies]]  # documents' numbers, costs and ties


class Clusters(NamedTuple):
    #: Each document's cluster, which is the number of its first document; -1 if it is empty.
    roots: Array
    #: For such a first document, the cluster's cost; otherwise 0.
    costs: Array
    links: int
    dangling: int
    #: The hashes of the sets that are larger than one cluster.
    oversize: list[int]


def clusters(parts: _Parts, records: int, capacity: int, scratch: Path | None) -> Clusters:
    """None costs over `capacity`, unless one document does."""

    def zeros(*shape: int) -> Array:
        if scratch is None:
            return np.zeros(shape, np.int64)
        with naming(scratch), tempfile.TemporaryFile(dir=scratch) as file:
            # Written out, since a full disk kills a process that touches a hole in a mapped file.
            size = 8 * math.prod(shape)
            file.writelines(bytes(min(left, 1 << 20)) for left in range(size, 0, -(1 << 20)))
            file.flush()
            return np.asarray(np.memmap(file, np.int64, "r+", shape=shape))

    parent, loads = zeros(2, records)
    by_id, by_set = zeros(2, 2 * records + 1, 2)  # hash tables, from a hash to a document
    parent[:], oversize = -1, set()
    with tempfile.TemporaryFile(dir=scratch) as file:
        for docs, costs, ties in parts:
            overflows = _enter(docs, costs, ties, (by_id, by_set, parent, loads), capacity)
            oversize.update(ties.sets[overflows].tolist())
            file.write(np.stack([docs[ties.sources], ties.targets], 1).tobytes())
        file.flush()
        links = np.asarray(np.memmap(file, np.int64, "r+")) if file.tell() else parent[:0]
    found = _resolve(links := links.reshape(-1, 2), by_id)
    for share in _GROWTH:
        _join(links, parent, loads, int(share * capacity))
    _flatten(parent)
    return Clusters(parent, loads, found, len(links) - found, sorted(oversize))


@inline
def _slot(table: Array, key: int) -> int:
    slot = signed(np.uint64(key) % np.uint64(len(table)))
    while table[slot, 0] and table[slot, 0] != key:
        slot = (slot + 1) % len(table)
    return slot


@kernel
def _enter(docs: Array, costs: Array, ties: HashedTies, tables: Arrays, capacity: int) -> Array:
    """Gives the rows whose sets have no room left for them."""
    ids, sets = ties.ids, ties.sets
    by_id, by_set, parent, loads = tables
    overflows = np.zeros(len(docs), np.bool_)
    for row, doc in enumerate(docs):
        slot, root = _slot(by_id, ids[row]), doc
        if ids[row] and not by_id[slot, 0]:
            by_id[slot, 0], by_id[slot, 1] = ids[row], doc
        if sets[row]:
            slot = _slot(by_set, sets[row])
            if by_set[slot, 0]:
                overflows[row] = loads[by_set[slot, 1]] + costs[row] > capacity
                root = doc if overflows[row] else by_set[slot, 1]
            by_set[slot, 0], by_set[slot, 1] = sets[row], root
        parent[doc] = root
        loads[root] += costs[row]
    return overflows


@kernel
def _resolve(links: Array, by_id: Array) -> int:
    """Put its document, or -1, in each hash's place, and count the documents."""
    found, targets = 0, links[:, 1]
    for link, key in enumerate(targets):
        slot = _slot(by_id, key)
        targets[link] = by_id[slot, 1] if by_id[slot, 0] else -1
        found += targets[link] >= 0
    return found


@kernel
def _join(links: Array, parent: Array, loads: Array, most: int) -> None:
    for link in range(len(links)):
        if links[link, 1] >= 0:
            a, b = root_of(parent, links[link, 0]), root_of(parent, links[link, 1])
            if a != b and loads[a] + loads[b] <= most:
                a, b = min(a, b), max(a, b)
                parent[b], loads[a], loads[b] = a, loads[a] + loads[b], 0


@kernel
def _flatten(parent: Array) -> None:
    for doc in range(len(parent)):  # a parent always comes earlier
        if parent[doc] >= 0:
            parent[doc] = parent[parent[doc]]
