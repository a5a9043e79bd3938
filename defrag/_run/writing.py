"""Stage 4: shuffle the chunks of all plans, and gather their tokens into shards.

The shuffle is a function of the seed, so each task works out its own rows and no one holds it.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from .. import _arrow
from .._arrays import Array, offsets_of, ranges, rows_by_value, shuffled
from .._errors import DefragError
from .._evaluate.tally import tally
from .._files import read_json, write_json
from .._folder.manifest import shard_count
from .._folder.output import LAYOUT, shard_marker
from .._folder.shards import chunks_per_shard, span_table, write_shard
from .._plan.gather import copy_spans
from .job import Job
from .workers import Workers

Summary = dict[str, Any]


def write_shards(
    job: Job, plans: list[Summary], has_targets: bool, workers: Workers
) -> tuple[dict[str, Any], list[Summary]]:
    """The folder's layout, and one summary a shard."""
    chunks, size = sum(plan["chunks"] for plan in plans), job.settings.chunk_size
    if not chunks:
        raise DefragError(
            f"the input has too few tokens for one chunk of {size}, and --drop-last drops them"
        )
    layout = {
        "job": job.work.name,
        "chunk_size": size,
        "chunks": chunks,
        "chunks_per_shard": chunks_per_shard(chunks, sum(plan["spans"] for plan in plans), size),
        "dtype": job.tokenizer.dtype.name,
        "pad_id": job.settings.padding(job.tokenizer.eos_id),
        "has_targets": has_targets,
        "tokenizer": job.tokenizer.identity(),
    }
    job.save("first-chunks", offsets_of([plan["chunks"] for plan in plans]))
    write_json(job.work / LAYOUT, layout)
    tasks = [(job, layout, shard) for shard in range(shard_count(layout))]
    return layout, workers.run("writing", gather_shard, tasks, unit="shard")


def gather_shard(job: Job, layout: dict[str, Any], shard: int) -> Summary:
    marker = shard_marker(job.work, shard)
    if marker.exists():
        return dict(read_json(marker))
    first, size = shard * layout["chunks_per_shard"], layout["chunk_size"]
    rows = np.arange(first, min(first + layout["chunks_per_shard"], layout["chunks"]))
    spans = _spans_of(job, rows, shuffled(rows, layout["chunks"], job.settings.seed))
    chunks = np.full((len(rows), size), layout["pad_id"], layout["dtype"])
    places = (spans["chunk"] - first) * size + spans["offset"]
    targets = np.zeros(chunks.shape, np.uint8) if layout["has_targets"] else None
    within = np.full(len(spans), None)
    inputs, lines, id_rows = np.zeros((3, len(spans)), np.int64)
    store, ids, taken = job.store(), [], 0
    for position, at, block_rows in store.locate(spans["doc"]):
        block = store.block(position)
        origins = block.offsets[block_rows] + spans["start"][at]
        copy_spans(block.tokens, origins, chunks.reshape(-1), places[at], spans["length"][at])
        if targets is not None:
            copy_spans(block.targets, origins, targets.reshape(-1), places[at], spans["length"][at])
        if job.settings.within:
            within[at] = [str(value) for value in block.values(job.settings.within, block_rows)]
        inputs[at] = store.index["source"][position]
        lines[at] = (
            store.index["first_line"][position] + _arrow.to_numbers(block.table["line"])[block_rows]
        )
        ids.append(_arrow.whole(block.table["id"]).take(_arrow.from_numbers(block_rows)))
        id_rows[at], taken = taken + np.arange(len(at)), taken + len(at)
    table = span_table(
        spans,
        id=pa.concat_arrays(ids).take(_arrow.from_numbers(id_rows)),
        input=_arrow.from_numbers(inputs),
        line=_arrow.from_numbers(lines),
    )
    if job.settings.within:
        table = table.append_column("within", _arrow.from_strings(within.tolist()))
    bits = None if targets is None else np.packbits(targets, axis=1)
    summary = {
        "files": write_shard(job.staged, shard, chunks, table, bits),
        "tally": tally(spans, size),
    }
    write_json(marker, summary)
    return summary


def _spans_of(job: Job, rows: Array, planned: Array) -> Array:
    """The spans of the `planned` chunks, which are numbered across all plans, as chunks `rows`."""
    first_chunks, parts = job.load("first-chunks"), []
    for number, at in rows_by_value(np.searchsorted(first_chunks, planned, "right") - 1):
        starts, local = job.load(f"starts-{number}"), planned[at] - first_chunks[number]
        counts = starts[local + 1] - starts[local]
        parts.append(job.load(f"plan-{number}")[ranges(starts[local], counts)])
        parts[-1]["chunk"] = np.repeat(rows[at], counts)
    spans = np.concatenate(parts)
    return spans[np.argsort(spans["chunk"], kind="stable")]
