"""Applies the grouping constraints --keep-together, --link-field and --order-by at two points.

Before routing, `build_clusters` joins the documents that belong in one buffer, because they share a
keep-together set or link to one another. It sees the whole corpus, so it holds only numbers, in
arrays that may be files on disk.

After grouping, `order_within_groups` puts each group in the order that the user asked for: by rank,
and each document after those that it links to.
"""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from defrag.documents.constraints import BufferConstraints, DocumentLinks, HashedConstraints
from defrag.plan.spans import Tally, split_off_partial_chunks
from defrag.support.arrays import Array, lengths_to_offsets, mark_run_starts
from defrag.support.files import name_file_in_errors
from retrievers.kernels import find_root, inline, kernel, signed

# Links join clusters in rounds, up to these shares of a buffer, so that no cluster grows large
# before the others have had their turn.
_CLUSTER_SIZE_LIMITS = (1 / 512, 1 / 64, 1 / 8)
_WRITE_BYTES = 1 << 20  # of zeros at a time

# The columns of a hash table that maps a hash to a document. Hash 0 marks a free slot.
_HASH = 0
_DOC = 1


class DocumentClusters(NamedTuple):
    """The clusters of documents that must be routed to one buffer."""

    #: Each document's cluster, which is the number of its first document; -1 if it has no tokens.
    roots: Array
    #: For a cluster's first document, the memory that the cluster costs; for the others, 0.
    costs: Array
    #: How many links name a document of the corpus, and how many name none.
    links: int
    dangling: int
    #: The hashes of the keep-together sets that are too large for one cluster.
    oversize: list[int]


class _ClusterTables(NamedTuple):
    """The working arrays of `build_clusters`."""

    #: A union-find forest over the documents, and the cost of each root's cluster.
    parent: Array
    costs: Array
    #: Hash tables from an id to its document, and from a set to the root of its latest cluster.
    doc_by_id: Array
    root_by_set: Array


def build_clusters(
    parts: Iterable[tuple[Array, Array, HashedConstraints]],
    records: int,
    capacity: int,
    scratch: Path | None,
) -> DocumentClusters:
    """Cluster the corpus's documents by their keep-together sets and their links.

    Each part holds some documents' numbers, their memory costs and their constraints. No cluster
    costs more than `capacity`, unless a single document does. The working arrays are temporary files
    in the folder `scratch`, or are in memory if that is None.
    """
    parent, costs = _allocate_zeros((2, records), scratch)
    doc_by_id, root_by_set = _allocate_zeros((2, 2 * records + 1, 2), scratch)
    parent[:] = -1
    tables = _ClusterTables(parent, costs, doc_by_id, root_by_set)

    oversize = set()
    links = np.zeros((0, 2), np.int64)
    with tempfile.TemporaryFile(dir=scratch) as links_file:
        for docs, doc_costs, constraints in parts:
            overflows = _add_documents(docs, doc_costs, constraints, tables, capacity)
            oversize.update(constraints.sets[overflows].tolist())
            # A link may name a later document, so links wait until all ids are known.
            links_file.write(
                np.stack([docs[constraints.sources], constraints.targets], 1).tobytes()
            )
        links_file.flush()
        if links_file.tell() > 0:
            links = np.asarray(np.memmap(links_file, np.int64, "r+")).reshape(-1, 2)

    resolved = _resolve_targets(links, doc_by_id)
    for share in _CLUSTER_SIZE_LIMITS:
        _join_linked(links, parent, costs, int(share * capacity))
    _point_to_roots(parent)
    return DocumentClusters(parent, costs, resolved, len(links) - resolved, sorted(oversize))


def order_within_groups(
    constraints: BufferConstraints, docs: Array, groups: Array, bundles: Array, must_be_last: Array
) -> Array:
    """Return the order of a plan's spans that sorts each group by rank, with link targets first.

    The arrays have an entry for each span. `groups` and `bundles` ascend, and each group and each
    bundle stays in one piece. Without --order-by, bundles keep their order, and a bundle's spans go
    by document number. A span that `must_be_last` ends its group whatever is asked, because it stops
    in mid-document.
    """
    links = constraints.links
    if links is None:
        links = DocumentLinks(sources=docs[:0], targets=docs[:0])
    if constraints.sets is None and constraints.ranks is None and len(links.sources) == 0:
        return np.arange(len(docs))

    bundle_starts = np.flatnonzero(mark_run_starts(bundles))
    if constraints.ranks is None:
        span_ranks = docs
        bundle_ranks = bundle_starts
    else:
        span_ranks = constraints.ranks[docs]
        bundle_ranks = np.minimum.reduceat(span_ranks, bundle_starts)

    sources, targets = _find_links_in_groups(docs, groups, links)
    is_internal = bundles[sources] == bundles[targets]
    bundle_places = _sort_topologically(
        bundle_ranks, bundles[sources[~is_internal]], bundles[targets[~is_internal]]
    )
    span_places = _sort_topologically(span_ranks, sources[is_internal], targets[is_internal])
    return np.lexsort((span_places, bundle_places[bundles], must_be_last, groups))


def tally_links(plan: Array, links: DocumentLinks, chunk_size: int) -> Tally:
    """Count the links whose two documents share a group, in all chunks and in the full ones.

    The second count is needed because partial chunks may lose their groups when they are joined.
    """

    def count_kept(spans: Array) -> int:
        groups = np.cumsum(mark_run_starts(spans["chunk"], spans["group"]))
        sources, _ = _find_links_in_groups(spans["doc"], groups, links)
        return len(sources)

    full_chunks, _ = split_off_partial_chunks(plan, chunk_size)
    return {"links kept": count_kept(plan), "links in full chunks": count_kept(full_chunks)}


# Clustering.


def _allocate_zeros(shape: tuple[int, ...], scratch: Path | None) -> Array:
    """Return int64 zeros, in a mapped temporary file in `scratch`, or in memory if that is None."""
    if scratch is None:
        return np.zeros(shape, np.int64)
    with name_file_in_errors(scratch), tempfile.TemporaryFile(dir=scratch) as file:
        # The zeros are written out, since a full disk kills a process that touches a hole in a
        # mapped file.
        size = 8 * math.prod(shape)
        for written in range(0, size, _WRITE_BYTES):
            file.write(bytes(min(size - written, _WRITE_BYTES)))
        file.flush()
        return np.asarray(np.memmap(file, np.int64, "r+", shape=shape))


@inline
def _find_slot(table: Array, key: int) -> int:
    """Return the slot of the hash table that holds this key, or else the free slot for it."""
    slot = signed(np.uint64(key) % np.uint64(len(table)))
    while table[slot, _HASH] != 0 and table[slot, _HASH] != key:
        slot = (slot + 1) % len(table)
    return slot


@kernel
def _add_documents(
    docs: Array,
    doc_costs: Array,
    constraints: HashedConstraints,
    tables: _ClusterTables,
    capacity: int,
) -> Array:
    """Record the documents' ids, and add each document to the cluster of its keep-together set.

    A document for which that cluster has no space starts the set's next cluster. Return a mask of
    those documents. Of several documents with one id, the first keeps it.
    """
    parent, costs, doc_by_id, root_by_set = tables
    overflows = np.zeros(len(docs), np.bool_)
    for row, doc in enumerate(docs):
        id_hash = constraints.ids[row]
        slot = _find_slot(doc_by_id, id_hash)
        if id_hash != 0 and doc_by_id[slot, _HASH] == 0:
            doc_by_id[slot, _HASH] = id_hash
            doc_by_id[slot, _DOC] = doc

        root = doc
        set_hash = constraints.sets[row]
        if set_hash != 0:
            slot = _find_slot(root_by_set, set_hash)
            if root_by_set[slot, _HASH] != 0:
                set_root = root_by_set[slot, _DOC]
                if costs[set_root] + doc_costs[row] > capacity:
                    overflows[row] = True
                else:
                    root = set_root
            root_by_set[slot, _HASH] = set_hash
            root_by_set[slot, _DOC] = root
        parent[doc] = root
        costs[root] += doc_costs[row]
    return overflows


@kernel
def _resolve_targets(links: Array, doc_by_id: Array) -> int:
    """Replace the id hash in each `links[i, 1]` by its document, or -1. Return how many have one."""
    resolved = 0
    for link in range(len(links)):
        slot = _find_slot(doc_by_id, links[link, 1])
        if doc_by_id[slot, _HASH] != 0:
            links[link, 1] = doc_by_id[slot, _DOC]
            resolved += 1
        else:
            links[link, 1] = -1
    return resolved


@kernel
def _join_linked(links: Array, parent: Array, costs: Array, max_cost: int) -> None:
    """Join the clusters at the two ends of each link, unless they would cost over `max_cost`."""
    for link in range(len(links)):
        if links[link, 1] < 0:
            continue
        source_root = find_root(parent, links[link, 0])
        target_root = find_root(parent, links[link, 1])
        if source_root != target_root and costs[source_root] + costs[target_root] <= max_cost:
            earlier = min(source_root, target_root)
            later = max(source_root, target_root)
            parent[later] = earlier
            costs[earlier] += costs[later]
            costs[later] = 0


@kernel
def _point_to_roots(parent: Array) -> None:
    """Make every document's parent its root. One pass is enough, as a parent never comes later."""
    for doc in range(len(parent)):
        if parent[doc] >= 0:
            parent[doc] = parent[parent[doc]]


# Ordering.


def _find_links_in_groups(docs: Array, groups: Array, links: DocumentLinks) -> tuple[Array, Array]:
    """Return the source and target span of each link whose two documents share a group.

    Span i belongs to document `docs[i]` and group `groups[i]`. If the two documents share several
    groups, the last one counts.
    """
    if len(links.sources) == 0:
        return links.sources, links.targets
    doc_count = np.concatenate([docs, links.targets]).max() + 1
    link_offsets = lengths_to_offsets(np.bincount(links.sources, minlength=doc_count))
    targets = links.targets[np.argsort(links.sources, kind="stable")]

    span_of = np.full(doc_count, -1)
    link_spans = np.full((2, len(targets)), -1)
    _locate_links(docs.astype(np.int64), groups, link_offsets, targets, span_of, link_spans)
    source_spans, target_spans = link_spans[:, link_spans[0] >= 0]
    return source_spans, target_spans


@kernel
def _locate_links(
    docs: Array,
    groups: Array,
    link_offsets: Array,
    targets: Array,
    span_of: Array,
    link_spans: Array,
) -> None:
    """Write the source and target span of each link within a group into `link_spans[:, link]`.

    Document d links to `targets[link_offsets[d]:link_offsets[d + 1]]`. `span_of` is scratch space
    that starts as -1, and holds each document's latest span up to the end of the current group.
    """
    next_span = 0
    for span in range(len(docs)):
        while next_span < len(docs) and groups[next_span] == groups[span]:
            span_of[docs[next_span]] = next_span
            next_span += 1
        for link in range(link_offsets[docs[span]], link_offsets[docs[span] + 1]):
            target_span = span_of[targets[link]]
            if target_span >= 0 and groups[target_span] == groups[span]:
                link_spans[0, link] = span
                link_spans[1, link] = target_span


def _sort_topologically(ranks: Array, sources: Array, targets: Array) -> Array:
    """Return each item's place in the order by rank, but after all items that it links to.

    Item `sources[i]` links to item `targets[i]`. The items of a cycle go by rank.
    """
    order = np.argsort(ranks, kind="stable")
    if len(sources) > 0:
        offsets = lengths_to_offsets(np.bincount(sources, minlength=len(ranks)))
        sorted_targets = targets[np.lexsort((ranks[targets], sources))]
        component_of = _find_strong_components(order, offsets, sorted_targets)
        order = order[np.argsort(component_of[order], kind="stable")]
    return np.argsort(order)


@kernel
def _find_strong_components(order: Array, offsets: Array, targets: Array) -> Array:
    """Return each item's strongly connected component, by Tarjan's algorithm without recursion.

    Item i has edges to `targets[offsets[i]:offsets[i + 1]]`. Searches start from the items in
    `order`. A component gets a higher number than every component that it leads to.
    """
    component_of = np.full(len(order), -1)
    visit_time = np.zeros_like(order)  # 0 until the item is visited
    lowlink = np.zeros_like(order)
    next_edge = offsets.copy()
    path = np.empty_like(order)  # the stack of the depth-first search
    pending = np.empty_like(order)  # the stack of visited items that have no component yet
    depth = 0
    pending_count = 0
    clock = 0
    component_count = 0
    for start in order:
        if visit_time[start] == 0:
            path[0] = start
            depth = 1
        while depth > 0:
            item = path[depth - 1]
            if visit_time[item] == 0:
                clock += 1
                visit_time[item] = clock
                lowlink[item] = clock
                pending[pending_count] = item
                pending_count += 1

            if next_edge[item] < offsets[item + 1]:
                target = targets[next_edge[item]]
                if visit_time[target] == 0:
                    # Descend. The same edge is looked at again on the way back.
                    path[depth] = target
                    depth += 1
                else:
                    if component_of[target] < 0:
                        lowlink[item] = min(lowlink[item], lowlink[target])
                    next_edge[item] += 1
                continue

            depth -= 1
            if lowlink[item] == visit_time[item]:
                # The item heads a component, which holds it and all that are pending after it.
                while component_of[item] < 0:
                    pending_count -= 1
                    component_of[pending[pending_count]] = component_count
                component_count += 1
    return component_of
