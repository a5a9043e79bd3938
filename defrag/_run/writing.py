"""Stage 4: shuffle the chunks of all plans, and gather their tokens into shards.

The shuffle is a function of the seed, so each task works out its own rows and no one holds it.
"""

from typing import TypedDict, cast

import numpy as np
import pyarrow as pa

from .._documents.buffer import copy_spans
from .._documents.kept import PREFIX
from .._folder.chunks import Chunks
from .._folder.manifest import Layout, shard_count
from .._folder.output import LAYOUT, shard_marker
from .._folder.shards import chunks_per_shard, span_table, write_shard
from .._plan.counts import Tally, tally
from .._plan.plan import chunk_starts
from .._support import arrow
from .._support.arrays import Array, offsets_of, ranges, rows_by_value, shuffled
from .._support.errors import DefragError
from .._support.files import Checksum, are_whole
from .._support.sealed import load_array, load_value, save_array, save_value
from .job import Job
from .planning import PlanSummary
from .workers import Workers


class ShardSummary(TypedDict):
    files: dict[str, Checksum]
    tally: Tally


def write_shards(
    job: Job, plans: list[PlanSummary], has_targets: bool, workers: Workers
) -> tuple[Layout, list[ShardSummary]]:
    """The folder's layout, and one summary a shard."""
    chunks, size = sum(plan["chunks"] for plan in plans), job.settings.chunk_size
    if not chunks:
        which = "validation side" if job.is_validation else "input"
        problem = f"the {which} has too few tokens for one chunk of {size}"
        raise DefragError(f"{problem}, and --drop-last drops them")
    layout: Layout = {
        "job": job.name,
        "chunk_size": size,
        "chunks": chunks,
        "chunks_per_shard": chunks_per_shard(chunks, sum(plan["spans"] for plan in plans), size),
        "dtype": job.tokenizer.dtype.name,
        "pad_id": job.settings.pad_id(job.tokenizer.eos_id),
        "has_targets": has_targets,
        "tokenizer": job.tokenizer.identity(),
    }
    first_chunks = offsets_of([plan["chunks"] for plan in plans])
    save_array(job.folders.plans / "first-chunks.npy", first_chunks)
    save_value(job.folders.shards / LAYOUT, layout)
    tasks = [(job, layout, shard) for shard in range(shard_count(layout))]
    return layout, workers.run("writing", gather_shard, tasks, unit="shard")


def gather_shard(job: Job, layout: Layout, shard: int) -> ShardSummary:
    marker = shard_marker(job.folders.shards, shard)
    if (done := load_value(marker)) and are_whole(job.staged, done["files"]):
        return cast(ShardSummary, done)
    first, size = shard * layout["chunks_per_shard"], layout["chunk_size"]
    rows = np.arange(first, min(first + layout["chunks_per_shard"], layout["chunks"]))
    spans = _spans_of(job, rows, shuffled(rows, layout["chunks"], job.packer.options["seed"]))
    chunks = np.full((len(rows), size), layout["pad_id"], layout["dtype"])
    places = (spans["chunk"] - first) * size + spans["offset"]
    targets = np.zeros(chunks.shape, np.uint8) if layout["has_targets"] else None
    field, within = job.packer.options["within"], np.full(len(spans), None)
    inputs, lines, id_rows = np.zeros((3, len(spans)), np.int64)
    store, names, texts, taken = job.store(), ["id", *(PREFIX + name for name in job.kept)], [], 0
    for position, at, block_rows in store.locate(spans["doc"]):
        block = store.block(position)
        origins = block.offsets[block_rows] + spans["start"][at]
        lengths = spans["length"][at]
        copy_spans(block.flat("tokens"), origins, chunks.ravel(), places[at], lengths)
        if targets is not None:
            copy_spans(block.flat("targets"), origins, targets.ravel(), places[at], lengths)
        if field:
            within[at] = [str(value) for value in block.values(field, block_rows)]
        inputs[at], picked = store.index["input"][position], arrow.from_numbers(block_rows)
        if "origin" in block.table.column_names:
            inputs[at] += arrow.to_numbers(block.table["origin"].take(picked))
        lines[at] = arrow.to_numbers(block.table["line"])[block_rows]
        lines[at] += store.index["first_line"][position]
        texts.append(block.table.select(names).take(picked))
        id_rows[at], taken = taken + np.arange(len(at)), taken + len(at)
    origin = {"input": arrow.from_numbers(inputs), "line": arrow.from_numbers(lines)}
    own = pa.concat_tables(texts).take(arrow.from_numbers(id_rows)).combine_chunks()
    table = span_table(spans, id=own["id"], **origin, **{name: own[name] for name in names[1:]})
    if field:
        table = table.append_column("within", arrow.from_strings(within.tolist()))
    bits = None if targets is None else np.packbits(targets, axis=1)
    files = write_shard(job.staged, shard, Chunks(chunks, bits, table, chunk_starts(spans), rows))
    summary = ShardSummary(files=files, tally=tally(spans, size))
    save_value(marker, summary)
    return summary


def _spans_of(job: Job, rows: Array, planned: Array) -> Array:
    """The spans of the `planned` chunks, which are numbered across all plans, as chunks `rows`."""
    first_chunks, parts = load_array(job.folders.plans / "first-chunks.npy"), []
    for number, at in rows_by_value(np.searchsorted(first_chunks, planned, "right") - 1):
        starts = load_array(job.folders.plans / f"starts-{number}.npy")
        plan = load_array(job.folders.plans / f"plan-{number}.npy")
        local = planned[at] - first_chunks[number]
        counts = starts[local + 1] - starts[local]
        parts.append(plan[ranges(starts[local], counts)])
        parts[-1]["chunk"] = np.repeat(rows[at], counts)
    spans = np.concatenate(parts)
    return spans[np.argsort(spans["chunk"], kind="stable")]
