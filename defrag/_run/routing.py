"""Stage 2: decide which documents share a buffer.

Blocks are gathered into regions of bounded size, and one task deals a region's documents out to
its buffers. Nothing here depends on the number of workers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array, offsets_of, rows_by_value
from .job import Job
from .workers import Workers

_BUFFERS_PER_REGION = 32
_BASE_BYTES = 350 << 20  # the interpreter, the libraries and a tokenizer
_BUFFER_SHARE = 0.4  # of the rest; the margin is for the allocator and for larger vocabularies


def memory_costs(lengths: Array, job: Job) -> Array:
    """About how many bytes each document takes while its buffer is planned."""
    size = job.settings.chunk_size
    indexed = np.minimum(lengths, size)
    costs: Array = 700 + 7 * indexed + 28 * np.minimum(indexed, 80) + 400 * (lengths // size)
    return costs * (lengths > 0)


def route(job: Job, blocks: Sequence[dict[str, Any]], workers: Workers) -> int:
    """Save each buffer's document numbers, and give the number of buffers."""
    positions = np.flatnonzero([block["cost"] for block in blocks])
    costs = np.array([block["cost"] for block in blocks])[positions]
    capacity = (job.settings.memory_bytes - _BASE_BYTES) * _BUFFER_SHARE
    regions = math.ceil(costs.sum() / capacity / _BUFFERS_PER_REGION)
    tasks, first = [], 0
    for _, members in rows_by_value(_even_parts(costs, regions)):
        buffers = math.ceil(costs[members].sum() / capacity)
        buffers += buffers > 1 and buffers % 2  # an even number shares out better
        tasks.append((job, positions[members].tolist(), first, buffers))
        first += buffers
    workers.run("routing", route_region, tasks, unit="region")
    return first


def route_region(job: Job, positions: list[int], first: int, buffers: int) -> None:
    if (job.plans / f"buffer-{first + buffers - 1}.npy").exists():
        return
    docs, lengths = job.store().lengths(positions)
    order = job.rng("route", first).permutation(len(docs))
    buffer_of = np.empty(len(docs), np.int64)
    buffer_of[order] = _even_parts(memory_costs(lengths, job)[order], buffers)
    for number in range(buffers):
        job.save(f"buffer-{first + number}", docs[buffer_of == number])


def _even_parts(costs: Array, parts: int) -> Array:
    """Cut a sequence into runs of about equal cost; each item's run."""
    before = offsets_of(costs)
    return np.array(before[:-1] / before[-1] * parts, np.int64)
