"""The write stage shuffles the chunks of each epoch's plans, and copies their tokens into shards.

The shuffle is a function of the seed, so each task works out where its own chunks go, and no process
holds the whole order. `gather_chunks` builds chunks in the same way for callers that pack in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import CONSTRAINT, CONTENT_HASH, FRAME, KEPT, SOURCE, Field
from defrag.documents.fetch import (
    DESTINATION,
    TARGETS,
    TOKENS,
    ReadRequests,
    add_descriptions,
    can_read_in_place,
    copy_from_store,
    list_column_parts,
    shuffle_tokens,
)
from defrag.documents.table import Block, DocumentTable, Split, TokenStore
from defrag.folder.manifest import (
    FolderLayout,
    TokenizerIdentity,
    count_shards,
    list_section_chunks,
)
from defrag.folder.output import LAYOUT, WorkFolders, locate_shard_marker
from defrag.folder.shards import (
    BATCH_TOKENS,
    FRAME_COLUMN,
    Chunks,
    build_span_table,
    chunks_per_shard,
    write_shard,
)
from defrag.plan.planner import Plans
from defrag.plan.routing import Routing
from defrag.plan.spans import SPAN_DTYPE, Tally, find_chunk_starts, sum_tallies
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    as_one_array,
    lengths_to_offsets,
    numbers_to_arrow,
    permute_within_sections,
    strings_to_arrow,
)
from defrag.support.errors import DefragError
from defrag.support.external_shuffle import Partition, split_for_scatter
from defrag.support.files import Checksum, files_match_checksums, load_array, load_json, save_json
from defrag.support.workers import Workers
from retrievers import values
from retrievers.kernels import copy_spans

#: The source name of the documents that are added to a blend.
OTHER_INPUTS = "(other inputs)"
#: How many times its own size a plan takes while it is scattered as read requests.
_REQUEST_OVERHEAD = 4


@dataclass(frozen=True)
class ChunkFormat:
    """What the chunks look like, and which columns their spans have."""

    chunk_size: int
    dtype: np.dtype[Any]
    pad_id: int
    #: The seed from which the order of the chunks follows.
    shuffle_seed: int
    tokenizer: TokenizerIdentity
    #: The fields that are stored with the tokens. Kept fields and constraints go into the spans.
    fields: Sequence[Field]
    #: The field of --within, if that is given.
    within: str | None
    #: If the input is a blend, the names of its sources, to which the column `source` refers.
    blend_sources: Sequence[str]

    def describe_spans(
        self, block: Block, index_row: Array, rows: Array, is_first: Array
    ) -> pa.Table:
        """Return the columns of a spans file that say which record each span comes from.

        The spans are of the documents in these `rows` of a block. `is_first` says which of them
        begin their document, and `index_row` is the block's row in the token store's index.
        """
        every_span = numbers_to_arrow(rows)
        # A constraint's value may be large, and only a repack reads it, so it is stored once.
        first_spans_only = numbers_to_arrow(rows, is_first)
        lines = index_row["first_line"] + arrow_to_numpy(block.table["line"])[rows]
        columns = {
            "id": block.table["id"].take(every_span),
            "input": numbers_to_arrow(index_row["input"] + block.origins()[rows]),
            "line": numbers_to_arrow(lines),
        }
        for field in self.fields:
            if field.use == KEPT:
                columns[field.column] = block.table[field.column].take(every_span)
            elif field.use == CONSTRAINT:
                columns[field.column] = block.table[field.column].take(first_spans_only)
        if self.within:
            keys = [
                values.canonicalize(value)
                for value in block.values(Field(CONSTRAINT, self.within), rows)
            ]
            columns["within"] = strings_to_arrow(keys)
        if self.blend_sources:
            number_of = {name: number for number, name in enumerate(self.blend_sources)}
            numbers = [number_of[name or OTHER_INPUTS] for name in block.values(SOURCE, rows)]
            columns["source"] = numbers_to_arrow(np.array(numbers, np.int64))
        return pa.table(columns)


class ShardSummary(TypedDict):
    """The files of one written shard, and the counts over its spans."""

    files: dict[str, Checksum]
    counts: Tally


class WrittenShards(NamedTuple):
    """The result of the write stage."""

    layout: FolderLayout
    #: The checksum of every file of every shard, by its name.
    files: dict[str, Checksum]
    #: Counts over the spans as they were written, for the ledger and the report.
    counts: Tally


def lay_out_folder(
    plans: Plans, routing: Routing, chunk_format: ChunkFormat, table: DocumentTable, job_name: str
) -> FolderLayout:
    """Return the shape of the folder that will hold these plans: all that a reader of chunks needs."""
    chunk_size = chunk_format.chunk_size
    chunks = sum(summary["chunks"] for summary in plans.summaries)
    spans = sum(summary["spans"] for summary in plans.summaries)
    layout: FolderLayout = {
        "job": job_name,
        "chunk_size": chunk_size,
        "chunks": chunks,
        "chunks_per_shard": chunks_per_shard(chunks, spans, routing.field_bytes, chunk_size),
        "dtype": chunk_format.dtype.name,
        "pad_id": chunk_format.pad_id,
        "has_targets": table.has_targets,
        "tokenizer": chunk_format.tokenizer,
    }
    if table.has_text_beside_examples:
        layout["has_text_beside_examples"] = True
    if table.has_frames:
        layout["has_frames"] = True
    if len(plans.epoch_chunks) > 1:
        layout["section_chunks"] = plans.epoch_chunks
    return layout


def write(
    table: DocumentTable,
    split: Split,
    routing: Routing,
    plans: Plans,
    chunk_format: ChunkFormat,
    work: WorkFolders,
    workers: Workers,
) -> WrittenShards:
    """Write the shards of one split into `work.staged`, except those that an earlier run finished."""
    layout = lay_out_folder(plans, routing, chunk_format, table, work.name)
    if layout["chunks"] == 0:
        which = "validation split" if split is Split.VALIDATION else "input"
        raise DefragError(
            f"The {which} has too few tokens for one chunk of {chunk_format.chunk_size}, and "
            "--drop-last drops them all. Leave --drop-last out, or use more data or a smaller "
            "--chunk-size."
        )
    # With this file, a trainer can begin to read shards while the others are still being written.
    save_json(work.shards / LAYOUT, {**layout, "is_validation": split is Split.VALIDATION})

    shards = range(count_shards(layout))
    summaries = _find_finished_shards(work, shards, workers)
    missing = [shard for shard in shards if shard not in summaries]
    if missing:
        requests = ReadRequests(
            parts=_request_spans(plans, layout, chunk_format.shuffle_seed, workers),
            destination_count=len(shards),
            bytes_by_block=routing.bytes_by_block,
            describe=partial(_describe_for_shard, chunk_format, table.has_frames),
            with_tokens=not can_read_in_place(table, workers),
        )
        tasks = [None if shard in summaries else (work, layout, shard, table) for shard in shards]
        with shuffle_tokens(
            "shuffling into shards", table, requests, work.scratch, workers, in_sections=True
        ) as (partitions, files):
            results = partitions.map_partitions(
                workers, "writing", gather_shard, files, tasks, "shard"
            )
            summaries.update(zip(missing, results, strict=True))

    files_by_name: dict[str, Checksum] = {}
    for shard in shards:
        files_by_name.update(summaries[shard]["files"])
    return WrittenShards(
        layout, files_by_name, sum_tallies(summaries[shard]["counts"] for shard in shards)
    )


def gather_shard(
    work: WorkFolders, layout: FolderLayout, shard: int, table: DocumentTable, partition: Partition
) -> ShardSummary:
    """Write one shard from the spans in its partition, and then mark it as finished."""
    spans = partition.table()
    store = None if TOKENS in spans.column_names else table.open_store(prefetch=False)
    chunks = assemble_shard(spans, layout, shard, store).with_frames(layout["pad_id"])
    files = write_shard(work.staged, shard, chunks)
    summary = ShardSummary(files=files, counts=chunks.tally(layout["chunk_size"]))
    if layout.get("has_frames"):
        from defrag.folder.framing import count_rearranged  # Most runs need not load this.

        summary["counts"] |= count_rearranged(chunks)
    save_json(locate_shard_marker(work.shards, shard), summary)
    return summary


def _find_finished_shards(
    work: WorkFolders, shards: range, workers: Workers
) -> dict[int, ShardSummary]:
    """Return the summaries of the shards that an earlier run wrote and that are still intact."""
    marked = [shard for shard in shards if locate_shard_marker(work.shards, shard).exists()]
    tasks = [(work, shard) for shard in marked]
    summaries = workers.run("checking", _load_if_intact, tasks, unit="shard")
    return {shard: summary for shard, summary in zip(marked, summaries, strict=True) if summary}


def _load_if_intact(work: WorkFolders, shard: int) -> ShardSummary | None:
    summary: ShardSummary | None = load_json(locate_shard_marker(work.shards, shard))
    if summary and files_match_checksums(work.staged, summary["files"]):
        return summary
    return None


def _request_spans(
    plans: Plans, layout: FolderLayout, seed: int, workers: Workers
) -> list[partial[Any]]:
    """Return functions that each give the read requests of a run of plans."""
    first_chunks = lengths_to_offsets([summary["chunks"] for summary in plans.summaries])
    span_counts = np.array([summary["spans"] for summary in plans.summaries])
    parts = []
    for run in split_for_scatter(
        span_counts * SPAN_DTYPE.itemsize * _REQUEST_OVERHEAD, workers.count
    ):
        paths = plans.paths[run.start : run.stop]
        chunk_edges = first_chunks[run.start : run.stop + 1]
        parts.append(partial(_load_shuffled_spans, paths, chunk_edges, layout, seed))
    return parts


def _load_shuffled_spans(
    paths: list[Path], chunk_edges: Array, layout: FolderLayout, seed: int
) -> pa.Table:
    """Return the spans of these plans, each with its chunk and its shard after the shuffle.

    Before the shuffle, plan i has the chunks from `chunk_edges[i]` up to `chunk_edges[i + 1]`.
    """
    plans = []
    for path, (first_chunk, stop_chunk) in zip(paths, pairwise(chunk_edges), strict=True):
        plan = np.array(load_array(path))
        chunks = np.arange(first_chunk, stop_chunk)
        shuffled_chunks = permute_within_sections(
            chunks, list_section_chunks(layout), seed, inverse=True
        )
        plan["chunk"] = shuffled_chunks[plan["chunk"]]
        plans.append(plan)
    spans = np.concatenate(plans)
    shards = spans["chunk"] // layout["chunks_per_shard"]
    return build_span_table(spans, **{DESTINATION: numbers_to_arrow(shards)})


def _describe_for_shard(
    chunk_format: ChunkFormat,
    has_frames: bool,
    block: Block,
    index_row: Array,
    rows: Array,
    is_first: Array,
) -> pa.Table:
    """Return `describe_spans` with any frames, and with the content hashes for the hashes file."""
    columns = chunk_format.describe_spans(block, index_row, rows, is_first)
    if has_frames:
        columns = columns.append_column(FRAME_COLUMN, block.take(FRAME, rows))
    hashes = block.table[CONTENT_HASH].take(numbers_to_arrow(rows))
    return columns.append_column(CONTENT_HASH, hashes)


def gather_chunks(store: TokenStore, spans: Array, chunk_format: ChunkFormat) -> Chunks:
    """Build the chunks that a part of a plan describes, from a token store in memory."""
    blocks = map(store.block, range(len(store.index)))
    has_targets = any(block.summary["fitted_to"] for block in blocks)
    described = add_descriptions(store, build_span_table(spans), chunk_format.describe_spans)
    rows = ChunkRows(chunk_format.chunk_size, chunk_format.dtype, chunk_format.pad_id, has_targets)
    return assemble_chunks(described, np.unique(spans["chunk"]), rows, store)


def gather_in_batches(
    store: TokenStore, plan: Array, first_chunk: int, chunk_format: ChunkFormat
) -> Iterator[Chunks]:
    """Yield a plan's chunks from `first_chunk` on, a few megabytes at a time."""
    chunks_per_batch = max(1, BATCH_TOKENS // chunk_format.chunk_size)
    first_spans = find_chunk_starts(plan)[first_chunk:-1:chunks_per_batch]
    for start, stop in pairwise([*first_spans, len(plan)]):
        yield gather_chunks(store, plan[start:stop], chunk_format)


class ChunkRows(NamedTuple):
    """The shape of the arrays that hold chunks."""

    chunk_size: int
    dtype: np.dtype[Any]
    pad_id: int
    has_targets: bool


def assemble_shard(
    spans: pa.Table, layout: FolderLayout, shard: int, store: TokenStore | None = None
) -> Chunks:
    """Build all chunks of a shard from its spans. Without a `store`, they carry their tokens."""
    first_chunk = shard * layout["chunks_per_shard"]
    stop_chunk = min(first_chunk + layout["chunks_per_shard"], layout["chunks"])
    dtype = np.dtype(layout["dtype"])
    rows = ChunkRows(layout["chunk_size"], dtype, layout["pad_id"], layout["has_targets"])
    chunks = assemble_chunks(spans, np.arange(first_chunk, stop_chunk), rows, store)
    if layout.get("has_text_beside_examples"):
        chunks.separate_examples()
    return chunks


def assemble_chunks(
    spans: pa.Table, numbers: Array, rows: ChunkRows, store: TokenStore | None
) -> Chunks:
    """Build the chunks with these ascending `numbers` from their spans, which may be in any order.

    The tokens are read from the `store`, or else from the spans' own columns. Whatever no span
    covers is padding.
    """
    chunk_of_span = arrow_to_numpy(spans["chunk"])
    lengths = arrow_to_numpy(spans["length"])
    places = numbers.searchsorted(chunk_of_span) * rows.chunk_size + arrow_to_numpy(spans["offset"])

    def fill_chunks(column: str, dtype: Any, padding: int) -> Array:
        chunks = np.full((len(numbers), rows.chunk_size), padding, dtype)
        if store is not None:
            copy_from_store(store, spans, column, chunks.ravel(), places)
            return chunks
        first = 0
        for flat_values, starts in list_column_parts(spans[column]):
            part = slice(first, first + len(starts))
            copy_spans(flat_values, starts, chunks.ravel(), places[part], lengths[part])
            first = part.stop
        return chunks

    tokens = fill_chunks(TOKENS, rows.dtype, rows.pad_id)
    target_bits = None
    if rows.has_targets:
        target_bits = np.packbits(fill_chunks(TARGETS, np.uint8, 0), axis=1)

    order = np.argsort(places)
    other_columns = [name for name in spans.column_names if name not in (TOKENS, TARGETS)]
    in_order = spans.select(other_columns).take(numbers_to_arrow(order))
    in_order = pa.table({name: as_one_array(in_order[name]) for name in other_columns})
    first_spans = np.append(chunk_of_span[order].searchsorted(numbers), len(order))
    return Chunks(tokens, target_bits, in_order, first_spans, numbers)
