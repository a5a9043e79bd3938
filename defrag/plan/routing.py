"""The route stage decides which documents share a buffer, and so which may share a chunk.

A buffer must fit in one worker's memory. `Router` estimates what documents cost and assigns them to
buffers, by topic where the strategy retrieves. A corpus too large for one task to route is first cut
into regions: runs of blocks or, where grouping constraints connect documents, runs of the clusters
that they form. Nothing here depends on the number of workers.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from defrag.documents.buffer import Buffer, count_field_bytes
from defrag.documents.constraints import GroupingConstraints, HashedConstraints, compute_keys
from defrag.documents.table import DocumentRows, DocumentTable, Split
from defrag.plan.links import DocumentClusters, build_clusters
from defrag.plan.spans import Strategy, Tally, sum_tallies
from defrag.plan.topics import MAX_TOPICS, assign_topics
from defrag.settings import Settings
from defrag.support.arrays import (
    Array,
    group_rows_by_value,
    lengths_to_offsets,
    make_rng,
    mark_run_starts,
)
from defrag.support.errors import DefragError, parse_size
from defrag.support.files import load_array, load_json, save_array, save_json
from defrag.support.workers import Workers

_MIN_MEMORY_BYTES = 512 << 20
#: What a worker needs for the interpreter, the libraries and a tokenizer.
_BASE_BYTES = 350 << 20
#: The share of the remaining memory that a buffer may take. The rest is a margin for the allocator
#: and for larger vocabularies.
_BUFFER_SHARE = 0.4
# What planning with BM25 holds for each document, indexed token, term of a signature, and
# chunk-sized piece of a long document.
_DOCUMENT_BYTES = 700
_TOKEN_BYTES = 7
_TERM_BYTES = 28
_PIECE_BYTES = 400
_TERMS_PER_SIGNATURE = 128
#: What a document's links take as Python strings, if it has about fifty.
_LINK_BYTES = 4000
#: What a span takes in the external shuffle: its row in a table, and the arrays that sort it.
_SPAN_BYTES = 300

# Larger regions give better topics, and smaller ones need less memory to route.
_BUFFERS_PER_REGION = 32
_DOCUMENTS_PER_REGION = 4_000_000
#: An array with an entry for every document of the corpus is scanned in slices of this length.
_SCAN_SLICE_LENGTH = 1 << 22
_CLUSTER_OF_FILE = "cluster-of.npy"
_REGIONS_FILE = "regions.json"


class RoutedBuffer(NamedTuple):
    """One buffer that is ready to be planned."""

    #: A file with the ascending numbers of its documents.
    path: Path
    #: Which pass over the documents it belongs to, from 0. A mix and --epochs make further passes.
    repeat: int
    #: The hashes of the keep-together sets that are too large for any one buffer.
    oversize_sets: list[int]


class Routing(NamedTuple):
    """The result of the route stage."""

    buffers: list[RoutedBuffer]
    #: About how many bytes the buffers need from each block of the token store.
    bytes_by_block: Array
    #: About how many bytes the documents' stored fields will take in the spans files.
    field_bytes: int
    #: Counts of links and sets, for the report.
    counts: Tally


def route(
    table: DocumentTable, split: Split, router: "Router", folder: Path, workers: Workers
) -> Routing:
    """Assign the selected documents of one split to buffers, whose lists are saved in `folder`.

    Each pass over the documents gets buffers of its own, so that no document meets its own repeat.
    """
    measure = partial(_measure_block, router, split, table.token_dtype.itemsize)
    by_block = table.map_blocks("sizing buffers", measure, workers)
    statistics = np.zeros((max(map(len, by_block)), table.block_count), _BLOCK_STATISTICS)
    for position, passes in enumerate(by_block):
        statistics[: len(passes), position] = passes

    buffers = []
    counts = []
    for repeat, of_pass in enumerate(statistics):
        pass_folder = folder / f"pass-{repeat}"
        pass_folder.mkdir(exist_ok=True)
        one_pass = _Pass(table, split, repeat, router, pass_folder)
        regions = _cut_into_regions(one_pass, of_pass, workers)
        for name in _route_regions(one_pass, regions["regions"], workers):
            buffers.append(RoutedBuffer(pass_folder / name, repeat, regions["oversize_sets"]))
        counts.append(regions["counts"])
    return Routing(
        buffers=buffers,
        bytes_by_block=statistics["shuffle_bytes"].sum(axis=0),
        field_bytes=int(statistics["field_bytes"].sum()),
        counts=sum_tallies(counts),
    )


class Router:
    """Estimates the memory that documents need for planning, and assigns them to buffers.

    Its attributes are all that the buffers depend on, apart from the documents. A resumed run
    compares them to decide whether its saved buffers still hold.
    """

    def __init__(
        self,
        settings: Settings,
        strategy: Strategy,
        constraints: GroupingConstraints,
        retriever_bytes: int,
    ) -> None:
        """`retriever_bytes` is what the retriever needs for a document beyond what BM25 does."""
        options = settings.options
        self.chunk_size = settings.chunk_size
        self.seed = options["seed"]
        # The order within a group does not affect the buffers.
        self.constraints = replace(constraints, order_by=None)
        self.retriever_bytes = retriever_bytes
        self.buffer_size = options["buffer_size"]
        self.buffer_bytes = _bytes_for_a_buffer(options["memory"])
        #: The most that a buffer's documents may cost. Under --buffer-size it is rounded down to
        #: the cost of that many documents.
        most_documents = min(self.buffer_size or 1, self.buffer_bytes)
        self.capacity = self.buffer_bytes - self.buffer_bytes % most_documents
        self.by_topic = strategy.retrieves and options["routing"] == "similar"
        #: Whether each buffer must be a random sample of the whole input.
        self.at_random = strategy.is_baseline

    def estimate_costs(self, lengths: Array) -> Array:
        """Estimate how many bytes documents of these lengths take while their buffer is planned."""
        indexed_tokens = np.minimum(lengths, self.chunk_size)
        costs: Array = _TOKEN_BYTES * indexed_tokens
        costs += _TERM_BYTES * np.minimum(indexed_tokens, _TERMS_PER_SIGNATURE)
        costs += _PIECE_BYTES * (lengths // self.chunk_size)
        costs += _DOCUMENT_BYTES + self.retriever_bytes
        if self.constraints.link_field:
            costs += _LINK_BYTES
        if self.buffer_size:
            # With this least cost, a buffer that keeps to its memory also keeps to --buffer-size.
            costs = np.maximum(costs, self.buffer_bytes // self.buffer_size)
        return np.where(lengths > 0, costs, 0)

    def count_buffers(self, cost: int, documents: int) -> int:
        """Return how many buffers are needed for so many documents with this total cost."""
        count = math.ceil(cost / self.buffer_bytes)
        if self.buffer_size:
            return max(count, math.ceil(documents / self.buffer_size))
        if count > 1:
            count += count % 2  # An even number shares out better among workers.
        return count

    def find_clusters(
        self, buffers: Iterable[Buffer], records: int, scratch: Path | None
    ) -> DocumentClusters:
        """Find the clusters that sets and links form among documents numbered below `records`."""
        parts = (
            (
                buffer.docs,
                self.estimate_costs(buffer.lengths),
                self.constraints.hash_constraints(buffer),
            )
            for buffer in buffers
        )
        return build_clusters(parts, records, self.capacity, scratch)

    def divide_region(
        self,
        region: Buffer,
        buffer_count: int,
        region_number: int,
        threads: int,
        cluster_of: Array | None = None,
        repeat: int = 0,
    ) -> list[Array]:
        """Divide a region's documents among buffers of even cost, and return each buffer's rows.

        The documents are shuffled, sorted by topic and by the fields of --within and --related-by,
        and cut into runs. Rows with the same `cluster_of` stay together, which may take a few more
        buffers than `buffer_count`. Each pass, whose number is `repeat`, is shuffled in its own way.
        """
        if buffer_count == 1:
            return [np.arange(len(region))]
        rng = make_rng(self.seed, _name_stage("route", repeat), region_number)
        costs = self.estimate_costs(region.lengths)
        order = rng.permutation(len(region))
        if self.by_topic:
            topics = assign_topics(region, costs, min(buffer_count, MAX_TOPICS), rng, threads)
            order = order[np.argsort(topics[order], kind="stable")]
        if self.constraints.sorting_fields:
            keys = compute_keys(region, self.constraints.sorting_fields)
            order = order[np.argsort(keys[order], kind="stable")]
        if cluster_of is None:
            buffer_of = split_evenly(costs[order], buffer_count)
            cuts = np.searchsorted(buffer_of, range(1, buffer_count))
        else:
            order = _bring_clusters_together(order, cluster_of)
            borders = np.flatnonzero(np.append(mark_run_starts(cluster_of[order]), True))
            cost_before = lengths_to_offsets(costs[order])[borders]
            cuts = borders[_cut_within_capacity(cost_before, buffer_count, self.capacity)]
        return [np.sort(rows) for rows in np.split(order, cuts)]


def split_evenly(costs: Array, parts: int) -> Array:
    """Cut a sequence of items into runs of about equal cost, and return each item's run."""
    cost_before = lengths_to_offsets(costs)
    return np.array((cost_before[:-1] + 0.5) / cost_before[-1] * parts, np.int64)


def _name_stage(stage: str, repeat: int) -> str:
    """Return the name from which a stage's random numbers follow, which differs for each pass."""
    return f"{stage} {repeat}" if repeat > 0 else stage


def _bytes_for_a_buffer(memory: str | int) -> int:
    memory_bytes = parse_size("--memory", memory)
    if memory_bytes < _MIN_MEMORY_BYTES:
        raise DefragError(f"--memory must be at least 512MB, not {memory}.")
    return int((memory_bytes - _BASE_BYTES) * _BUFFER_SHARE)


def _bring_clusters_together(order: Array, cluster_of: Array) -> Array:
    """Reorder rows so that each cluster stands, whole, where its middle row stood in `order`.

    The order is by topic, so the middle row tends to be of the cluster's main topic.
    """
    by_cluster = order[np.argsort(cluster_of[order], kind="stable")]
    firsts = np.flatnonzero(mark_run_starts(cluster_of[by_cluster]))
    sizes = np.diff(firsts, append=len(order))
    middle_rows = by_cluster[firsts + sizes // 2]
    places = np.repeat(np.argsort(order)[middle_rows], sizes)
    return np.asarray(by_cluster[np.argsort(places, kind="stable")])


def _cut_within_capacity(cost_before: Array, parts: int, capacity: int) -> list[int]:
    """Return where to cut a sequence into at least `parts` even runs that each fit `capacity`.

    `cost_before[i]` is the total cost of the items before item i, and its last entry is the cost
    of all. An item that exceeds the capacity gets a run to itself.
    """
    cuts = [0]
    while cost_before[cuts[-1]] < cost_before[-1]:
        start = cuts[-1]
        cost_left = int(cost_before[-1] - cost_before[start])
        parts_left = max(parts + 1 - len(cuts), math.ceil(cost_left / capacity))
        even_cut = np.searchsorted(cost_before, cost_before[start] + cost_left / parts_left)
        latest_cut = np.searchsorted(cost_before, cost_before[start] + capacity, "right") - 1
        cuts.append(int(max(min(even_cut, latest_cut), start + 1)))
    return cuts[1:-1]


#: What one block contributes to one pass: its documents, their cost in a buffer, the size of their
#: fields in the spans files, and what they take in the external shuffle.
_BLOCK_STATISTICS = [
    (name, np.int64) for name in ("documents", "cost", "field_bytes", "shuffle_bytes")
]


def _measure_block(router: Router, split: Split, token_bytes: int, rows: DocumentRows) -> Array:
    """Return a row of _BLOCK_STATISTICS for each pass over this block's documents of a split."""
    block = rows.block.table
    costs = router.estimate_costs(rows.length)
    field_bytes = count_field_bytes(block) * (1 + rows.length // router.chunk_size)
    bytes_per_row = (block.nbytes - block["tokens"].nbytes) // max(len(block), 1)
    shuffle_bytes = rows.length * token_bytes + field_bytes + bytes_per_row + _SPAN_BYTES
    statistics = np.zeros(rows.uses[rows.split == split].max(initial=0), _BLOCK_STATISTICS)
    for repeat in range(len(statistics)):
        is_used = rows.in_pass(split, repeat)
        sums = [column[is_used].sum() for column in (costs, field_bytes, shuffle_bytes)]
        statistics[repeat] = (is_used.sum(), *sums)
    return statistics


class _Pass(NamedTuple):
    """One pass over the documents of one split, and the folder for its routing."""

    table: DocumentTable
    split: Split
    repeat: int
    router: Router
    folder: Path

    def docs_in(self, rows: DocumentRows) -> Array:
        """Return the numbers of a block's documents that are packed in this pass."""
        return np.asarray(rows.doc[rows.in_pass(self.split, self.repeat)])


class _Region(TypedDict):
    """The documents that one task assigns to buffers."""

    #: The positions of its blocks. With clusters, its first cluster and the next region's first.
    members: list[int]
    buffer_count: int


class _Regions(TypedDict):
    regions: list[_Region]
    counts: Tally
    oversize_sets: list[int]


def _cut_into_regions(one_pass: _Pass, statistics: Array, workers: Workers) -> _Regions:
    """Divide a pass into regions of even cost, given the _BLOCK_STATISTICS of every block."""
    router = one_pass.router
    positions = np.flatnonzero(statistics["cost"])
    if router.at_random:
        positions = make_rng(router.seed, _name_stage("regions", one_pass.repeat)).permutation(
            positions
        )
    costs = statistics["cost"][positions]
    documents = statistics["documents"][positions]
    region_count = max(
        math.ceil(router.count_buffers(costs.sum(), 1) / _BUFFERS_PER_REGION),
        math.ceil(documents.sum() / _DOCUMENTS_PER_REGION),
    )
    if router.constraints.clustering_fields:
        saved: _Regions | None = load_json(one_pass.folder / _REGIONS_FILE)
        if saved and (one_pass.folder / _CLUSTER_OF_FILE).exists():
            return saved
        one_pass.table.map_blocks("hashing", partial(_save_hashed_constraints, one_pass), workers)
        task = (one_pass, positions.tolist(), region_count)
        return workers.run("clustering", _cut_clusters_into_regions, [task])[0]

    # Regions should be even in cost and in documents, so the two count equally.
    weights = costs + documents * (costs.sum() // documents.sum())
    regions = []
    for _, blocks in group_rows_by_value(split_evenly(weights, region_count)):
        buffer_count = router.count_buffers(costs[blocks].sum(), documents[blocks].sum())
        members = sorted(positions[blocks].tolist())
        regions.append(_Region(members=members, buffer_count=buffer_count))
    return _Regions(regions=regions, counts={}, oversize_sets=[])


def _save_hashed_constraints(one_pass: _Pass, rows: DocumentRows) -> None:
    """Save one block's ids, sets and links as hashes.

    Reading the fields is most of the work of clustering. This spreads it over the workers, and
    leaves only numbers to the one task that joins the documents.
    """
    docs = one_pass.docs_in(rows)
    if len(docs) == 0:
        return
    router = one_pass.router
    buffer = rows.store.buffer(docs, router.constraints.clustering_fields)
    hashed = router.constraints.hash_constraints(buffer)
    by_document = np.stack([docs, router.estimate_costs(buffer.lengths), hashed.ids, hashed.sets])
    by_link = np.stack([hashed.sources, hashed.targets])
    save_array(one_pass.folder / f"documents-{rows.position}.npy", by_document)
    save_array(one_pass.folder / f"links-{rows.position}.npy", by_link)


def _load_hashed_constraints(
    folder: Path, positions: list[int]
) -> Iterator[tuple[Array, Array, HashedConstraints]]:
    """Yield the document numbers, costs and hashed constraints that were saved for each block."""
    for position in positions:
        docs, costs, ids, sets = np.array(load_array(folder / f"documents-{position}.npy"))
        sources, targets = np.array(load_array(folder / f"links-{position}.npy"))
        yield docs, costs, HashedConstraints(ids, sets, sources, targets)


def _cut_clusters_into_regions(one_pass: _Pass, positions: list[int], count: int) -> _Regions:
    """Save each document's cluster, and divide the clusters into `count` regions of even cost.

    A cluster is named by the number of its first document, so a region is a range of such numbers.
    """
    router = one_pass.router
    records = one_pass.table.record_count
    parts = _load_hashed_constraints(one_pass.folder, positions)
    clustered = build_clusters(parts, records, router.capacity, one_pass.folder)
    save_array(one_pass.folder / _CLUSTER_OF_FILE, clustered.roots)

    def region_between(first: int, stop: int, cost: int) -> _Region:
        return _Region(members=[first, stop], buffer_count=router.count_buffers(cost, 1))

    cost_per_region = clustered.costs.sum() / count
    regions = []
    first_cluster = 0
    open_cost = 0  # The cost of the clusters that are in no region yet.
    for start in range(0, records, _SCAN_SLICE_LENGTH):
        running_cost = open_cost + np.cumsum(clustered.costs[start : start + _SCAN_SLICE_LENGTH])
        while running_cost[-1] >= cost_per_region:
            last = int(np.searchsorted(running_cost, cost_per_region))
            regions.append(region_between(first_cluster, start + last + 1, running_cost[last]))
            first_cluster = start + last + 1
            running_cost = running_cost - running_cost[last]
        open_cost = int(running_cost[-1])
    if open_cost > 0:
        regions.append(region_between(first_cluster, records, open_cost))

    counts = {
        "links": clustered.links,
        "links dangling": clustered.dangling,
        "sets": len(clustered.oversize),
    }
    result = _Regions(regions=regions, counts=counts, oversize_sets=clustered.oversize)
    save_json(one_pass.folder / _REGIONS_FILE, result)
    return result


def _route_regions(one_pass: _Pass, regions: list[_Region], workers: Workers) -> list[str]:
    """Route every region in a task of its own, and return the names of all buffers' files."""
    threads = workers.threads_per_task(len(regions))
    first_buffers = lengths_to_offsets([region["buffer_count"] for region in regions])[:-1].tolist()
    tasks = [
        (one_pass, region, first_buffer, threads)
        for region, first_buffer in zip(regions, first_buffers, strict=True)
    ]
    by_region = workers.run("routing", route_region, tasks, unit="region")
    return [name for names in by_region for name in names]


def route_region(one_pass: _Pass, region: _Region, first_buffer: int, threads: int) -> list[str]:
    """Save the document numbers of each of a region's buffers, and return the files' names.

    `first_buffer` identifies the region. If an earlier run has routed it, its files are kept.
    """
    finished_marker = one_pass.folder / f"{first_buffer}.json"
    saved_names = load_json(finished_marker)
    if saved_names and all((one_pass.folder / name).exists() for name in saved_names):
        return list(saved_names)

    router = one_pass.router
    buffer_count = region["buffer_count"]
    if router.constraints.clustering_fields:
        docs, cluster_of = _documents_in_clusters(one_pass.folder, *region["members"])
    else:
        blocks = one_pass.table.read(region["members"])
        docs = np.concatenate([one_pass.docs_in(rows) for rows in blocks])
        cluster_of = None
    reads_whole_blocks = router.by_topic and buffer_count > 1 and cluster_of is None
    documents = one_pass.table.open_store(reads_whole_blocks).buffer(
        docs, router.constraints.sorting_fields
    )

    names = []
    buffers = router.divide_region(
        documents, buffer_count, first_buffer, threads, cluster_of, one_pass.repeat
    )
    for number, rows in enumerate(buffers):
        names.append(f"{first_buffer}-{number}.npy")
        save_array(one_pass.folder / names[-1], docs[rows])
    save_json(finished_marker, names)
    return names


def _documents_in_clusters(folder: Path, first: int, stop: int) -> tuple[Array, Array]:
    """Return the documents of the clusters from `first` up to `stop`, and the cluster of each."""
    cluster_of = load_array(folder / _CLUSTER_OF_FILE)
    parts = []
    # No document comes before its cluster's first, so the scan can begin there.
    for start in range(first, len(cluster_of), _SCAN_SLICE_LENGTH):
        in_slice = cluster_of[start : start + _SCAN_SLICE_LENGTH]
        parts.append(start + np.flatnonzero((in_slice >= first) & (in_slice < stop)))
    docs = np.concatenate(parts)
    return docs, cluster_of[docs]
