"""Stage 2: decide which documents share a buffer.

Blocks are gathered into regions of bounded size, and one task deals a region's documents out to
its buffers. Nothing here depends on the number of workers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import rows_by_value
from .._plan.routing import buffer_count, deal, even_parts, routing_fields
from .job import Job
from .workers import Workers

_BUFFERS_PER_REGION = 32
_DOCUMENTS_PER_REGION = 4_000_000


def route(job: Job, blocks: Sequence[dict[str, Any]], workers: Workers) -> int:
    """Save each buffer's document numbers, and give the number of buffers."""
    positions = np.flatnonzero([block["cost"] for block in blocks])
    if job.settings.strategy == "random":  # a region must then be a sample of the whole input
        positions = np.random.default_rng(job.settings.seed_for("regions", 0)).permutation(
            positions
        )
    costs, docs = (
        np.array([block[key] for block in blocks])[positions] for key in ("cost", "documents")
    )
    regions = math.ceil(buffer_count(costs.sum(), 1, job.settings) / _BUFFERS_PER_REGION)
    regions = max(regions, math.ceil(docs.sum() / _DOCUMENTS_PER_REGION))
    tasks, first = [], 0
    for _, members in rows_by_value(
        even_parts(costs + docs * (costs.sum() // docs.sum()), regions)
    ):
        buffers = buffer_count(costs[members].sum(), docs[members].sum(), job.settings)
        tasks.append((job, sorted(positions[members].tolist()), first, buffers))
        first += buffers
    threads = workers.threads_each(len(tasks))
    workers.run("routing", route_region, [(*task, threads) for task in tasks], unit="region")
    return first


def route_region(job: Job, positions: list[int], first: int, buffers: int, threads: int) -> None:
    if (job.plans / f"buffer-{first + buffers - 1}.npy").exists():
        return
    store = job.store()
    region = store.buffer(
        store.docs(positions), job.tokenizer.vocabulary.pieces, routing_fields(job.settings)
    )
    for number, rows in enumerate(deal(region, buffers, job.settings, first, threads), first):
        job.save(f"buffer-{number}", region.docs[rows])
