"""The planner turns a buffer of documents into a plan: a table of spans that says what goes where.

It takes three steps, which `Packer._plan_task` shows in order:

1. Retrieve each document's nearest neighbours, if the strategy uses a retriever.
2. Let the strategy assign the fragments to chunks.
3. Mark the groups of related fragments in each chunk.

`pack`, `compare`, the streaming dataset and `defragment` all plan through the `Packer` here. The
second half of this file is the plan stage of `pack`. It plans each buffer in a task of its own, and
saves the plans, so that a resumed run can skip the buffers that are finished.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
from numpy.random import Generator

from defrag.documents.buffer import CONSTRAINT, FRAME, ID, READ, VECTOR, Buffer, Field
from defrag.documents.constraints import (
    CONSTRAINT_OPTIONS,
    BufferConstraints,
    GroupingConstraints,
    compute_keys,
)
from defrag.documents.fetch import (
    DESTINATION,
    TARGETS,
    TOKENS,
    ReadRequests,
    can_read_in_place,
    list_column_parts,
    shuffle_tokens,
)
from defrag.documents.table import Block, DocumentTable
from defrag.plan.baselines import BEST_FIT, CHAIN, PAD, PATH, RANDOM
from defrag.plan.groups import mark_groups
from defrag.plan.links import DocumentClusters, tally_links
from defrag.plan.related import RELATED
from defrag.plan.repetition import NearDuplicateFinder
from defrag.plan.retrieval import Neighbours, as_defrag_errors, make_retriever, retrieve
from defrag.plan.routing import RoutedBuffer, Router, Routing
from defrag.plan.spans import (
    UNBOUNDED_CHUNKS,
    Assignment,
    PlanningTask,
    Strategy,
    Tally,
    concatenate_and_cut,
    count_chunks,
    find_chunk_starts,
    join_plans,
    shuffle_chunks,
    split_off_partial_chunks,
    sum_tallies,
    tally_duplicates,
    tally_plan,
    tally_sets,
    tally_thresholds,
)
from defrag.settings import Settings
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    group_rows_by_value,
    lengths_to_offsets,
    make_rng,
    mark_run_starts,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError, parse_size
from defrag.support.external_shuffle import Partition, split_for_scatter
from defrag.support.files import load_array, load_json, save_array, save_json
from defrag.support.workers import Workers
from retrievers import Retriever, traits_of

STRATEGIES: dict[str, Strategy] = {
    "related": RELATED,
    "best-fit": BEST_FIT,
    "random": RANDOM,
    "pad": PAD,
    "chain": CHAIN,
    "path": PATH,
}

# Values of --within that have too few documents for an index of their own are planned together, in
# pools of about _POOL_SIZE documents. A larger pool saves fixed costs, but its other values crowd
# out a document's neighbours.
_MIN_DOCUMENTS_FOR_OWN_INDEX = 64
_POOL_SIZE = 512


#: How many times its file's size a list of documents takes while it is scattered as requests.
_REQUEST_OVERHEAD = 8


# Planning one buffer in memory


class BufferPlan(NamedTuple):
    """The result of planning one buffer, or one task of a buffer."""

    #: The spans of the finished chunks.
    plan: Array
    #: The spans of the partial last chunks of a strategy that cuts documents. They are kept apart
    #: so that those of several buffers can be joined into full chunks.
    partial_chunks: Array
    #: Statistics that the spans alone cannot give, such as near-duplicates and thresholds.
    counts: Counter[str]
    #: The statistics of a random packing of the same documents, which the report compares with.
    baseline: Counter[str]


class Packer:
    """Plans buffers with the strategy, retriever and grouping constraints that the settings name.

    With `by_source`, the sources of a blend never share a chunk.
    """

    def __init__(self, settings: Settings, by_source: bool = False) -> None:
        options = settings.options
        self.settings = settings
        self.options = options
        self.chunk_size = settings.chunk_size
        self.strategy = STRATEGIES[options["strategy"]]
        #: Whether every chunk but the last is filled by cutting documents.
        self.cuts = self.strategy.cuts or options["exact"]
        self._check_options()

        self.retriever: Retriever | None = None
        link_field = None
        if self.strategy.retrieves:
            self.retriever, link_field = make_retriever(settings)
        self.traits = traits_of(self.retriever)

        self.constraints = GroupingConstraints()
        if by_source or link_field or any(map(options.get, CONSTRAINT_OPTIONS)):
            self.constraints = GroupingConstraints.from_options(
                options, link_field, by_source=by_source
            )

        #: The record fields that planning needs beside the tokens.
        self.fields = self.constraints.fields + self._list_retriever_fields()
        #: If set, this is called after each retrieval with the nodes' documents and neighbours.
        self.watcher: Callable[[Array, Neighbours], None] | None = None
        retriever_bytes = self.traits.extra_bytes if self.retriever else 0
        self.router = Router(settings, self.strategy, self.constraints, retriever_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        # A loaded retriever may hold a whole model, so another process builds its own from the settings.
        return Packer, (self.settings, self.constraints.by_source)

    def prepare(self) -> None:
        """Load what the retriever needs, so that a failure comes before hours of reading."""
        with as_defrag_errors():
            self.traits.prepare()

    def plan_all(self, buffer: Buffer, threads: int, *, is_later_pass: bool = False) -> Array:
        """Route, plan and shuffle documents in memory, as the stages of `pack` do on disk.

        In the returned plan, `doc` is a row of `buffer`. `is_later_pass` says that the caller has
        packed these documents before, and wants other neighbours for them.
        """
        total_cost = self.router.estimate_costs(buffer.lengths).sum()
        buffer_count = self.router.count_buffers(total_cost, len(buffer))
        cluster_roots = None
        if buffer_count > 1 and self.constraints.clustering_fields:
            cluster_roots = self._find_clusters(buffer).roots

        rngs = map(self.make_buffer_rng, count())
        epoch_plans = []
        for epoch in range(self.settings.epochs):
            routed = self.router.divide_region(
                buffer, buffer_count, 0, threads, cluster_roots, epoch
            )
            is_later = is_later_pass or epoch > 0
            plan = self.join_buffers(
                self.plan_buffer(
                    buffer.take(rows), rows, next(rngs), threads, is_later_pass=is_later
                )
                for rows in routed
            )
            plan["repeat"] = epoch
            epoch_plans.append(plan)
        return shuffle_chunks(epoch_plans, self.options["seed"])

    def plan_buffer(
        self,
        buffer: Buffer,
        docs: Array,
        rng: Generator,
        threads: int = 1,
        *,
        with_statistics: bool = False,
        is_later_pass: bool = False,
    ) -> BufferPlan:
        """Plan one buffer. In the returned spans, row i of the buffer is document `docs[i]`.

        The statistics for the report take time, so they are gathered only on request.
        """
        constraint_counts = {}
        if with_statistics and self.constraints.fields:
            constraint_counts = self.constraints.count_field_values(buffer)

        results = []
        for rows, keys in _split_into_tasks(buffer, self.constraints.separating_fields):
            task = self._make_task(buffer.take(rows), keys, rng, threads)
            task = replace(task, is_later_pass=is_later_pass)
            results.append(self._plan_task(task, docs[rows], with_statistics=with_statistics))

        return BufferPlan(
            plan=join_plans([result.plan for result in results]),
            partial_chunks=join_plans([result.partial_chunks for result in results]),
            counts=sum_tallies([constraint_counts, *(result.counts for result in results)]),
            baseline=sum_tallies(result.baseline for result in results),
        )

    def _plan_task(self, task: PlanningTask, docs: Array, *, with_statistics: bool) -> BufferPlan:
        """Retrieve, assign and group one task's documents, whose numbers are `docs`."""
        counts: Counter[str] = Counter()
        baseline_counts: Counter[str] = Counter()

        # Step 1: find each document's nearest neighbours.
        if self.strategy.request_retrieval is not None:
            assert self.retriever is not None
            request = self.strategy.request_retrieval(task)
            nodes = task.gather_nodes(request.spans)
            threshold = self.options["threshold"]
            retrieval = retrieve(nodes, self.retriever, k=request.neighbours, threshold=threshold)
            task = replace(task, retrieval=retrieval)
            del request  # the strategy makes its own table of spans
            if self.watcher:
                self.watcher(docs[nodes.docs], retrieval.neighbours)

        # Step 2: assign the fragments to chunks.
        assignment = self.strategy.assign(task)
        max_spans = self.options["max_spans"]
        if max_spans:
            counts[UNBOUNDED_CHUNKS] = count_chunks(assignment.plan)
            assignment = self._enforce_max_spans(task, assignment, max_spans)

        # Step 3: mark the groups of related fragments.
        if task.retrieval is not None:
            assignment = mark_groups(task, assignment, is_cut=self.cuts)
        plan = assignment.plan

        # This is drawn even if unused, so that statistics do not change the next task's plan.
        random_order = None
        if not self.strategy.is_baseline:
            random_order = task.rng.permutation(len(docs))
        if with_statistics:
            task_counts, baseline_counts = _gather_statistics(task, assignment, random_order)
            counts.update(task_counts)

        partial_chunks = plan[:0]
        if self.cuts:
            plan, partial_chunks = split_off_partial_chunks(plan, self.chunk_size)
        plan["doc"] = docs[plan["doc"]]
        partial_chunks["doc"] = docs[partial_chunks["doc"]]
        return BufferPlan(plan, partial_chunks, counts, baseline_counts)

    def join_partial_chunks(self, ends: list[Array]) -> tuple[Array, Array]:
        """Join the partial last chunks of several plans into as few chunks as can hold them.

        Return the plan of those chunks, and the spans that --drop-last drops.
        """
        plan = join_plans(ends)
        # Under --within or in a blend, two partial chunks may hold documents that must not meet.
        may_be_joined = not self.constraints.separating_fields
        if may_be_joined and count_chunks(plan) > 1:
            plan = concatenate_and_cut(plan, self.chunk_size)

        if not self.options["drop_last"]:
            return plan, plan[:0]
        if may_be_joined:
            return split_off_partial_chunks(plan, self.chunk_size)
        return plan[:0], plan

    def join_buffers(self, buffers: Iterable[BufferPlan]) -> Array:
        """Return one plan that holds the chunks of all these buffers of one pass, not yet shuffled."""
        results = list(buffers)
        last_chunks, _ = self.join_partial_chunks([result.partial_chunks for result in results])
        return join_plans([*(result.plan for result in results), last_chunks])

    def make_buffer_rng(self, buffer_number: int) -> Generator:
        """Return the random number generator with which this buffer is planned."""
        return make_rng(self.options["seed"], "plan", buffer_number)

    def describe_ineffective_constraints(self, buffer: Buffer) -> list[str]:
        """Return a warning for each grouping constraint that relates none of these documents."""
        if not self.constraints.fields:
            return []
        link_count = 0
        if self.constraints.link_field:
            link_count = self._find_clusters(buffer).links
        return self.constraints.describe_ineffective_fields(
            self.constraints.count_field_values(buffer) | {"links": link_count}
        )

    def _check_options(self) -> None:
        """Raise an error for any option that the strategy cannot honour."""
        exact = self.options["exact"]
        where = f"on the {self.strategy.name} strategy"
        if self.strategy.aims_at_fill:
            where += " with --exact" if exact else " without --exact"
        if self.options["max_spans"] and self.cuts:
            problem = f"--max-spans pads chunks, so it cannot be met {where}."
            raise DefragError(
                f"{problem} Use --strategy related (without --exact), best-fit or pad."
            )
        if self.options["max_group"] and self.options["keep_together"]:
            raise DefragError(
                "--max-group would divide the sets of --keep-together, so a run cannot have both. "
                "Sets also come from keep_together in any source of a recipe, and from a packed "
                "input that has them, unless you pass --keep-together ''."
            )
        self.settings.reject_options_that_need(self.strategy.unmet_needs(exact), where)

    def _list_retriever_fields(self) -> list[Field]:
        """Return the fields that the retriever reads, unless a constraint stores them already."""
        fields = []
        for name in self.traits.fields:
            if Field(CONSTRAINT, name) not in self.constraints.fields:
                use = VECTOR if name in self.traits.vector_fields else READ
                fields.append(Field(use, name))
        return fields

    def _make_task(
        self, buffer: Buffer, keys: Array | None, rng: Generator, threads: int
    ) -> PlanningTask:
        constraints = BufferConstraints()
        if self.constraints.fields:
            constraints = self.constraints.resolve(buffer)
        task = PlanningTask(
            buffer, self.chunk_size, self.options, self.retriever, rng, threads, constraints, keys
        )
        if not any(buffer.metadata.get(FRAME.name, ())):
            return task
        from defrag.documents.frames import FrameSizes  # Most runs need not load this.

        frames = FrameSizes.measure(buffer.metadata[FRAME.name], buffer.lengths, self.chunk_size)
        return replace(task, frames=frames)

    def _enforce_max_spans(
        self, task: PlanningTask, assignment: Assignment, max_spans: int
    ) -> Assignment:
        """Assign the fragments again with a limit, if some chunk has more than `max_spans`."""
        if np.bincount(assignment.plan["chunk"]).max(initial=0) <= max_spans:
            return assignment
        # Copying the generator leaves the next task's first plan what it is without the option.
        limited_task = replace(task, max_spans=max_spans, rng=deepcopy(task.rng))
        return self.strategy.assign(limited_task)

    def _find_clusters(self, buffer: Buffer) -> DocumentClusters:
        """Cluster the buffer's rows by their keep-together sets and their links."""
        renumbered = replace(buffer, docs=np.arange(len(buffer)))
        return self.router.find_clusters([renumbered], len(buffer), None)


def _split_into_tasks(
    buffer: Buffer, separating_fields: list[Field]
) -> Iterator[tuple[Array, Array | None]]:
    """Yield the rows of each planning task, and their keys if the task has more than one key.

    Documents have the same key if they agree in all `separating_fields`, and only then may they
    share a chunk. A key with many documents gets a task of its own, and the others are pooled.
    Plain text and fine-tuning examples never share a task, and so never share a chunk.
    """
    if buffer.has_text_beside_examples:
        for _, of_one_kind in group_rows_by_value(buffer.is_example):
            for rows, keys in _split_into_tasks(buffer.take(of_one_kind), separating_fields):
                yield of_one_kind[rows], keys
        return
    if not separating_fields:
        yield np.arange(len(buffer)), None
        return

    keys = compute_keys(buffer, separating_fields)
    key_sizes = np.bincount(keys)
    is_small = key_sizes < _MIN_DOCUMENTS_FOR_OWN_INDEX
    pooled_before = lengths_to_offsets(np.where(is_small, key_sizes, 0))[:-1]
    # Pools have negative task numbers, so that they differ from the large keys' own numbers.
    pool_tasks = -1 - pooled_before // _POOL_SIZE
    task_of_key = np.where(is_small, pool_tasks, np.arange(len(key_sizes)))

    for _, rows in group_rows_by_value(task_of_key[keys]):
        task_keys = keys[rows]
        if task_keys.min() == task_keys.max():
            yield rows, None
        else:
            yield rows, task_keys


def _gather_statistics(
    task: PlanningTask, assignment: Assignment, random_order: Array | None
) -> tuple[Counter[str], Counter[str]]:
    """Return the report's statistics for a task's plan, and those for a random packing of it.

    The random packing takes the documents in `random_order`. That is None if the plan is itself
    the random packing.
    """
    plan = assignment.plan
    random_plan = plan
    if random_order is not None:
        random_plan = task.cut_documents(random_order)

    tallies = []
    if task.retrieval is None:
        nodes = task.gather_nodes(task.split_documents().short)
        node_clusters = NearDuplicateFinder(nodes.fragments).find_clusters()
    else:
        nodes = task.retrieval.nodes
        node_clusters = task.retrieval.duplicate_clusters
        neighbours = task.retrieval.neighbours
        random_assignment = Assignment(random_plan, assignment.graph)
        random_plan = mark_groups(task, random_assignment, is_cut=False).plan
        tallies.append(tally_thresholds(neighbours.thresholds, calibrated=neighbours.calibrated))
        tallies.append(task.retrieval.boilerplate.tally(nodes.fragments))

    # A document without a node has node -1, which picks the appended "no cluster".
    document_clusters = np.append(node_clusters, -1)[nodes.node_of]
    tallies.append(tally_duplicates(plan, document_clusters))
    if task.constraints.links is not None:
        tallies.append(tally_links(plan, task.constraints.links, task.chunk_size))

    random_tallies = [
        tally_plan(random_plan, task.chunk_size),
        tally_duplicates(random_plan, document_clusters),
    ]
    return sum_tallies(tallies), sum_tallies(random_tallies)


# The plan stage of `pack`


class PlanSummary(TypedDict):
    """What the driver process learns about one saved plan."""

    chunks: int
    spans: int
    #: Counts for the report, of this plan and of a random packing of the same documents.
    counts: Tally
    baseline_counts: Tally
    #: `[doc, start, length, repeat]` for each span that --drop-last leaves out.
    dropped_spans: list[list[int]]


class Plans(NamedTuple):
    """The result of the plan stage: for each epoch, a plan for each buffer and one for leftovers.

    A strategy that cuts documents leaves a partial chunk at the end of each buffer. An epoch's last
    plan joins those.
    """

    paths: list[Path]
    summaries: list[PlanSummary]
    #: The number of chunks in each epoch that has any.
    epoch_chunks: list[int]


def plan(
    table: DocumentTable,
    routing: Routing,
    packer: Packer,
    folder: Path,
    scratch: Path,
    workers: Workers,
) -> Plans:
    """Plan every buffer for which `folder` has no plan yet, and return all the plans."""
    buffers = routing.buffers
    summaries = {number: _load_summary(folder, number) for number in range(len(buffers))}
    unplanned = [number for number, summary in summaries.items() if summary is None]
    threads = workers.threads_per_task(len(unplanned))
    tasks = [
        (table, packer, buffer, folder, number, threads) if summaries[number] is None else None
        for number, buffer in enumerate(buffers)
    ]
    memory = parse_size("--memory", packer.options["memory"])
    # A lone buffer reads the token store in order, however large that is.
    if len(buffers) == 1 or not unplanned or can_read_in_place(table, workers):
        pool = workers if len(buffers) == 1 else workers.within_memory(memory, len(unplanned))
        in_place = [(*task, None) for task in tasks if task is not None]
        planned = pool.run("planning", plan_and_save_buffer, in_place, "buffer")
    else:
        requests = _request_documents(routing, unplanned, _list_fields(table, packer), workers)
        with shuffle_tokens(
            "shuffling into buffers", table, requests, scratch, workers, in_sections=False
        ) as (partitions, files):
            pool = workers.within_memory(memory, len(unplanned))
            planned = list(
                partitions.map_partitions(
                    pool, "planning", plan_and_save_buffer, files, tasks, "buffer"
                )
            )
    summaries.update(zip(unplanned, planned, strict=True))

    (leftovers,) = workers.run("joining", _plan_leftovers, [(packer, folder, len(buffers))])
    all_summaries = [summary for summary in summaries.values() if summary is not None] + leftovers
    epoch_count = packer.settings.epochs
    epochs = np.array([*(buffer.repeat % epoch_count for buffer in buffers), *range(epoch_count)])
    epoch_chunks = np.bincount(epochs, [summary["chunks"] for summary in all_summaries])
    order = np.argsort(epochs, kind="stable").tolist()
    return Plans(
        paths=[_plan_path(folder, number) for number in order],
        summaries=[all_summaries[number] for number in order],
        epoch_chunks=[int(chunks) for chunks in epoch_chunks if chunks > 0],
    )


def plan_and_save_buffer(
    table: DocumentTable,
    packer: Packer,
    routed: RoutedBuffer,
    folder: Path,
    number: int,
    threads: int,
    partition: Partition | None,
) -> PlanSummary:
    """Plan one buffer, and save its plan under `number`.

    The documents are in a `partition` of the external shuffle, or else read from the token store.
    """
    docs = load_array(routed.path)
    fields = _list_fields(table, packer)
    if partition is None:
        buffer = table.open_store(prefetch=True).buffer(docs, fields)
    else:
        pieces = table.open_store(prefetch=False).pieces
        buffer = _buffer_from_spans(partition.table(mapped=True), fields, pieces)
    rng = packer.make_buffer_rng(number)
    planned = packer.plan_buffer(
        buffer, docs, rng, threads, with_statistics=True, is_later_pass=routed.repeat > 0
    )
    planned.plan["repeat"] = routed.repeat
    planned.partial_chunks["repeat"] = routed.repeat
    if packer.constraints.keep_together:
        set_hashes = packer.constraints.hash_sets(buffer)
        planned.counts.update(tally_sets(planned.plan, docs, set_hashes, routed.oversize_sets))
    return _save_plan(folder, number, planned, dropped_spans=[])


def _list_fields(table: DocumentTable, packer: Packer) -> list[Field]:
    """Return the columns of the document table that planning reads beside the tokens."""
    return [*packer.fields, FRAME] if table.has_frames else packer.fields


def _request_documents(
    routing: Routing, numbers: list[int], fields: Sequence[Field], workers: Workers
) -> ReadRequests:
    """Return the read requests for all documents of the buffers with these numbers."""
    paths = [(number, routing.buffers[number].path) for number in numbers]
    sizes = [_REQUEST_OVERHEAD * path.stat().st_size for _, path in paths]
    parts = [
        partial(_list_documents, paths[run.start : run.stop])
        for run in split_for_scatter(sizes, workers.count)
    ]
    describe = partial(_take_fields, fields)
    return ReadRequests(parts, len(routing.buffers), routing.bytes_by_block, describe)


def _list_documents(buffers: list[tuple[int, Path]]) -> pa.Table:
    """Return a read request for each document of these buffers, given by number and file."""
    docs = [np.array(load_array(path), np.int64) for _, path in buffers]
    destinations = np.repeat([number for number, _ in buffers], [len(part) for part in docs])
    return pa.table(
        {"doc": numbers_to_arrow(np.concatenate(docs)), DESTINATION: numbers_to_arrow(destinations)}
    )


def _take_fields(
    fields: Sequence[Field], block: Block, index_row: Array, rows: Array, is_first: Array
) -> pa.Table:
    """Return the ids of these rows and the fields that planning reads. This is a `DescribeSpans`."""
    return pa.table({field.column: block.take(field, rows) for field in (*fields, ID)})


def _buffer_from_spans(spans: pa.Table, fields: Sequence[Field], pieces: Sequence[bytes]) -> Buffer:
    """Return the documents that the external shuffle delivered as a buffer, sorted by number.

    Each row of `spans` is a whole document with its tokens. `pieces` has the bytes that each token
    id stands for.
    """
    token_arrays, starts = zip(*list_column_parts(spans[TOKENS]), strict=True)
    array_numbers = np.repeat(np.arange(len(token_arrays)), [len(part) for part in starts])
    targets = None
    if TARGETS in spans.column_names:
        targets = [values for values, _ in list_column_parts(spans[TARGETS])]
    metadata = {}
    if fields:
        metadata = {field.name: field.decode(spans[field.column]) for field in (*fields, ID)}
    buffer = Buffer(
        arrays=token_arrays,
        array_numbers=array_numbers,
        starts=np.concatenate(starts),
        lengths=arrow_to_numpy(spans["length"]),
        docs=arrow_to_numpy(spans["doc"]),
        pieces=pieces,
        metadata=metadata,
        targets=targets,
    )
    return buffer.take(np.argsort(buffer.docs))


def _plan_leftovers(packer: Packer, folder: Path, buffer_count: int) -> list[PlanSummary]:
    """Join the partial last chunks of all buffers, separately for each pass, into a plan an epoch.

    These plans are numbered after those of the buffers.
    """
    epoch_count = packer.settings.epochs
    saved = [_load_summary(folder, buffer_count + epoch) for epoch in range(epoch_count)]
    if all(saved):
        return [summary for summary in saved if summary]
    leftovers = [load_array(_leftover_path(folder, number)) for number in range(buffer_count)]
    kept = []
    dropped = []
    with_spans = (leftover for leftover in leftovers if len(leftover) > 0)
    for _, of_one_pass in groupby(with_spans, key=lambda leftover: leftover["repeat"][0]):
        kept_spans, dropped_spans = packer.join_partial_chunks(list(of_one_pass))
        kept.append(kept_spans)
        dropped.append(dropped_spans)
    last_plan = join_plans(kept)
    if packer.options["exact"]:
        last_plan = _join_passes(packer, last_plan)
    was_regrouped = not np.array_equal(last_plan, join_plans(leftovers))
    dropped_spans = join_plans(dropped)

    # A chunk that joins the ends of several passes belongs to the epoch of its first span.
    span_counts = np.diff(find_chunk_starts(last_plan))
    first_passes = last_plan["repeat"][mark_run_starts(last_plan["chunk"])]
    epoch_of_span = np.repeat(first_passes % epoch_count, span_counts)
    summaries = []
    for epoch in range(epoch_count):
        counts = Counter({"ends regrouped": int(was_regrouped)})
        of_epoch = join_plans([last_plan[epoch_of_span == epoch]])
        planned = BufferPlan(of_epoch, of_epoch[:0], counts, Counter())
        dropped_rows = dropped_spans[dropped_spans["repeat"] % epoch_count == epoch]
        listed = [list(row) for row in dropped_rows[["doc", "start", "length", "repeat"]].tolist()]
        summaries.append(_save_plan(folder, buffer_count + epoch, planned, listed))
    return summaries


def _join_passes(packer: Packer, plan: Array) -> Array:
    """Join the partial chunks that the passes have left, unless a document would meet its repeat."""
    full_chunks, partial_chunks = split_off_partial_chunks(plan, packer.chunk_size)
    joined, _ = packer.join_partial_chunks([partial_chunks])
    placements = np.unique(joined[["chunk", "doc", "repeat"]])
    if not mark_run_starts(placements["chunk"], placements["doc"]).all():
        return plan
    return join_plans([full_chunks, joined])


def _plan_path(folder: Path, number: int) -> Path:
    return folder / f"plan-{number}.npy"


def _leftover_path(folder: Path, number: int) -> Path:
    return folder / f"leftover-{number}.npy"


def _load_summary(folder: Path, number: int) -> PlanSummary | None:
    """Return the summary of a plan that an earlier run finished, or None if there is none."""
    if not (_plan_path(folder, number).exists() and _leftover_path(folder, number).exists()):
        return None
    summary: PlanSummary | None = load_json(folder / f"plan-{number}.json")
    return summary


def _save_plan(
    folder: Path, number: int, planned: BufferPlan, dropped_spans: list[list[int]]
) -> PlanSummary:
    """Save a plan and its leftover chunk, and then the summary that marks them as finished."""
    save_array(_leftover_path(folder, number), planned.partial_chunks)
    save_array(_plan_path(folder, number), planned.plan)
    summary = PlanSummary(
        chunks=count_chunks(planned.plan),
        spans=len(planned.plan),
        counts=planned.counts,
        baseline_counts=planned.baseline,
        dropped_spans=dropped_spans,
    )
    save_json(folder / f"plan-{number}.json", summary)
    return summary
