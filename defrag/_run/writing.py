"""Stage 5: shuffle the chunks of all plans, and gather their tokens into shards.

The shuffle is a function of the seed, so each task works out its own rows and no one holds it.
"""

from typing import TypedDict, cast

import numpy as np

from .._documents.fates import Fate
from .._folder.manifest import Layout, shard_count
from .._folder.output import LAYOUT, shard_marker
from .._folder.shards import chunks_per_shard, write_shard
from .._plan.counts import Tally, tally
from .._support.arrays import Array, offsets_of, ranges, rows_by_value, shuffled
from .._support.errors import DefragError
from .._support.files import Checksum, are_whole, load_array, load_value, save_array, save_value
from .gathering import gather
from .job import Destination, Job
from .planning import PlanSummary
from .._support.workers import Workers


class ShardSummary(TypedDict):
    files: dict[str, Checksum]
    tally: Tally


def layout_of(
    job: Job, place: Destination, plans: list[PlanSummary], has_targets: bool, field_bytes: int
) -> Layout:
    chunks, size = sum(plan["chunks"] for plan in plans), job.settings.chunk_size
    if not chunks:
        which = "validation side" if place.fate == Fate.HELD_OUT else "input"
        problem = f"the {which} has too few tokens for one chunk of {size}"
        raise DefragError(f"{problem}, and --drop-last drops them")
    spans = sum(plan["spans"] for plan in plans)
    layout: Layout = {
        "job": place.name,
        "chunk_size": size,
        "chunks": chunks,
        "chunks_per_shard": chunks_per_shard(chunks, spans, field_bytes, size),
        "dtype": job.tokenizer.dtype.name,
        "pad_id": job.pad_id,
        "has_targets": has_targets,
        "tokenizer": job.tokenizer.identity(),
    }
    save_array(place.plans / "first-chunks.npy", offsets_of([plan["chunks"] for plan in plans]))
    save_value(place.shards / LAYOUT, {**layout, "is_validation": place.fate == Fate.HELD_OUT})
    return layout


def write_shards(job: Job, place: Destination, layout: Layout, pool: Workers) -> list[ShardSummary]:
    tasks = [(job, place, layout, shard) for shard in range(shard_count(layout))]
    return pool.run("writing", gather_shard, tasks, unit="shard")


def gather_shard(job: Job, place: Destination, layout: Layout, shard: int) -> ShardSummary:
    marker = shard_marker(place.shards, shard)
    if (done := load_value(marker)) and are_whole(place.staged, done["files"]):
        return cast(ShardSummary, done)
    first, size = shard * layout["chunks_per_shard"], layout["chunk_size"]
    rows = np.arange(first, min(first + layout["chunks_per_shard"], layout["chunks"]))
    spans = _spans_of(place, rows, shuffled(rows, layout["chunks"], job.packer.options["seed"]))
    files = write_shard(place.staged, shard, gather(job, job.store(), spans))
    summary = ShardSummary(files=files, tally=tally(spans, size))
    save_value(marker, summary)
    return summary


def _spans_of(place: Destination, rows: Array, planned: Array) -> Array:
    """The spans of the `planned` chunks, which are numbered across all plans, as chunks `rows`."""
    first_chunks, parts = load_array(place.plans / "first-chunks.npy"), []
    for number, at in rows_by_value(np.searchsorted(first_chunks, planned, "right") - 1):
        starts = load_array(place.plans / f"starts-{number}.npy")
        plan = load_array(place.plans / f"plan-{number}.npy")
        local = planned[at] - first_chunks[number]
        counts = starts[local + 1] - starts[local]
        parts.append(plan[ranges(starts[local], counts)])
        parts[-1]["chunk"] = np.repeat(rows[at], counts)
    spans = np.concatenate(parts)
    return spans[np.argsort(spans["chunk"], kind="stable")]
