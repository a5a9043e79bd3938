"""Stage 5: shuffle the chunks of all plans, and gather their tokens into shards.

The shuffle is a function of the seed, so each plan works out where its chunks go, and no one holds it.
"""

from functools import partial
from typing import Any, TypedDict, cast

import numpy as np

from defrag.documents.table import Fate
from defrag.folder.manifest import Layout, shard_count
from defrag.folder.output import LAYOUT, shard_marker
from defrag.folder.pieces import assembled_shard
from defrag.folder.shards import chunks_per_shard, span_table, write_shard
from defrag.plan.spans import SPAN_DTYPE, Tally, tally
from defrag.run.fetching import FOR, Wishes, fetching
from defrag.run.gathering import described
from defrag.run.job import Destination, Job
from defrag.run.planning import PlanSummary
from defrag.support.arrays import Array, numbers_to_arrow, offsets_of, shuffled
from defrag.support.errors import DefragError
from defrag.support.external_shuffle import Pile, loads
from defrag.support.files import Checksum, are_whole, load_array, load_value, save_array, save_value
from defrag.support.workers import Workers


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


def write_shards(
    job: Job, place: Destination, layout: Layout, spans: list[int], weights: Array, pool: Workers
) -> list[ShardSummary]:
    """From plans with so many `spans`, which ask these `weights` of the blocks."""
    shards = range(shard_count(layout))
    marked = [shard for shard in shards if shard_marker(place.shards, shard).exists()]
    found = pool.run("checking", _finished, [(place, shard) for shard in marked], unit="shard")
    done = {shard: own for shard, own in zip(marked, found, strict=True) if own}
    if missing := [shard for shard in shards if shard not in done]:
        runs = loads(np.array(spans) * 4 * SPAN_DTYPE.itemsize, pool.count)
        seed = job.packer.options["seed"]
        wishes = Wishes(
            [partial(_wishes, place, layout, seed, run) for run in runs], weights, described
        )
        tasks = [None if shard in done else (place, layout, shard) for shard in shards]
        with fetching("dealing to shards", job, wishes, len(shards), pool, in_sections=True) as (
            piles,
            dealt,
        ):
            written = piles.each(pool, "writing", gather_shard, dealt, tasks, "shard")
            done |= zip(missing, written, strict=True)
    return [done[shard] for shard in shards]


def _finished(place: Destination, shard: int) -> ShardSummary | None:
    done = load_value(shard_marker(place.shards, shard))
    return cast(ShardSummary, done) if done and are_whole(place.staged, done["files"]) else None


def _wishes(place: Destination, layout: Layout, seed: int, plans: range) -> Any:
    """The spans of these plans, in their chunks of the shuffled order."""
    first_chunks, parts = load_array(place.plans / "first-chunks.npy"), []
    for number in plans:
        plan, own = np.array(load_array(place.plans / f"plan-{number}.npy")), first_chunks[number:]
        rows = shuffled(np.arange(own[0], own[1]), layout["chunks"], seed, undone=True)
        plan["chunk"] = rows[plan["chunk"]]
        parts.append(plan)
    spans = np.concatenate(parts)
    return span_table(
        spans, **{FOR: numbers_to_arrow(spans["chunk"] // layout["chunks_per_shard"])}
    )


def gather_shard(place: Destination, layout: Layout, shard: int, pile: Pile) -> ShardSummary:
    chunks = assembled_shard(pile.table(), layout, shard)
    files = write_shard(place.staged, shard, chunks)
    summary = ShardSummary(files=files, tally=tally(chunks.plan(), layout["chunk_size"]))
    save_value(shard_marker(place.shards, shard), summary)
    return summary
