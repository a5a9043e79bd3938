"""The plan stage of `pack` plans every buffer in a task of its own, and saves the plans.

`Packer.plan_buffer` in `planner.py` does the retrieval and the planning itself. This module brings
each task its documents, and lets a resumed run skip the buffers that are finished.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import ID, Buffer, Field
from defrag.documents.fetch import (
    DESTINATION,
    TARGETS,
    TOKENS,
    ReadRequests,
    list_column_parts,
    shuffle_tokens,
)
from defrag.documents.table import Block, DocumentTable
from defrag.plan.planner import BufferPlan, Packer
from defrag.plan.routing import RoutedBuffer, Routing
from defrag.plan.spans import Tally, count_chunks, join_plans, tally_sets
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow
from defrag.support.errors import parse_size
from defrag.support.external_shuffle import Partition, split_for_scatter
from defrag.support.files import load_array, load_json, save_array, save_json
from defrag.support.workers import Workers

#: How many times its file's size a list of documents takes while it is scattered as requests.
_REQUEST_OVERHEAD = 8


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
    """The result of the plan stage: one plan for each buffer, and a last one for leftovers.

    A strategy that cuts documents leaves a partial chunk at the end of each buffer. The last plan
    joins those.
    """

    paths: list[Path]
    summaries: list[PlanSummary]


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
    if len(buffers) > 1 and unplanned:
        requests = _request_documents(routing, unplanned, packer.fields, workers)
        memory = parse_size("--memory", packer.options["memory"])
        with shuffle_tokens(
            "shuffling into buffers", table, requests, scratch, workers, in_sections=False
        ) as (partitions, files):
            pool = workers.within_memory(memory, len(unplanned))
            results = partitions.map_partitions(
                pool, "planning", plan_buffer, files, tasks, "buffer"
            )
            summaries.update(zip(unplanned, results, strict=True))
    elif unplanned:
        # A lone buffer reads the token store in order, so it needs no shuffle.
        lone_task = (table, packer, buffers[0], folder, 0, threads, None)
        (summaries[0],) = workers.run("planning", plan_buffer, [lone_task])

    leftovers = workers.run("joining", _plan_leftovers, [(packer, folder, len(buffers))])
    return Plans(
        paths=[_plan_path(folder, number) for number in range(len(buffers) + 1)],
        summaries=[summary for summary in summaries.values() if summary is not None] + leftovers,
    )


def plan_buffer(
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
    if partition is None:
        buffer = table.open_store(True).buffer(docs, packer.fields)
    else:
        pieces = table.open_store(False).pieces
        buffer = _buffer_from_spans(partition.table(mapped=True), packer.fields, pieces)
    planned = packer.plan_buffer(buffer, docs, packer.make_buffer_rng(number), threads, True)
    planned.plan["repeat"] = routed.repeat
    planned.partial_chunks["repeat"] = routed.repeat
    if packer.constraints.keep_together:
        set_hashes = packer.constraints.hash_sets(buffer)
        planned.counts.update(tally_sets(planned.plan, docs, set_hashes, routed.oversize_sets))
    return _save_plan(folder, number, planned, dropped_spans=[])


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
    columns = dict.fromkeys(field.column for field in (*fields, ID))
    return block.table.select(list(columns)).take(numbers_to_arrow(rows))


def _buffer_from_spans(spans: pa.Table, fields: Sequence[Field], pieces: Sequence[bytes]) -> Buffer:
    """Return whole documents that arrived with their tokens as a buffer, sorted by their numbers."""
    token_arrays, starts = zip(*list_column_parts(spans[TOKENS]), strict=True)
    array_of = np.repeat(np.arange(len(token_arrays)), [len(part) for part in starts])
    targets = None
    if TARGETS in spans.column_names:
        targets = [values for values, _ in list_column_parts(spans[TARGETS])]
    metadata = {}
    if fields:
        metadata = {field.name: field.decode(spans[field.column]) for field in (*fields, ID)}
    docs = arrow_to_numpy(spans["doc"])
    lengths = arrow_to_numpy(spans["length"])
    buffer = Buffer(
        token_arrays, array_of, np.concatenate(starts), lengths, docs, pieces, metadata, targets
    )
    return buffer.take(np.argsort(docs))


def _plan_leftovers(packer: Packer, folder: Path, buffer_count: int) -> PlanSummary:
    """Join the partial last chunks of all buffers into a last plan, separately for each pass."""
    saved = _load_summary(folder, buffer_count)
    if saved is not None:
        return saved
    leftovers = [load_array(_leftover_path(folder, number)) for number in range(buffer_count)]
    kept = []
    dropped = []
    with_spans = (leftover for leftover in leftovers if len(leftover) > 0)
    for _, of_one_pass in groupby(with_spans, key=lambda leftover: leftover["repeat"][0]):
        kept_spans, dropped_spans = packer.join_partial_chunks(list(of_one_pass))
        kept.append(kept_spans)
        dropped.append(dropped_spans)
    last_plan = join_plans(kept)
    was_regrouped = not np.array_equal(last_plan, join_plans(leftovers))
    counts = Counter({"ends regrouped": int(was_regrouped)})
    dropped_rows = join_plans(dropped)[["doc", "start", "length", "repeat"]].tolist()
    planned = BufferPlan(last_plan, last_plan[:0], counts, Counter())
    return _save_plan(folder, buffer_count, planned, [list(row) for row in dropped_rows])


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
