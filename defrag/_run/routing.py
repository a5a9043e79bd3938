"""Stage 2: decide which documents share a buffer.

Blocks are gathered into regions of bounded size, and one task deals a region's documents out to
its buffers. Nothing here depends on the number of workers.
"""

import math
from collections.abc import Sequence

import numpy as np

from .._core.arrays import random_stream, rows_by_value
from .._core.report import document_count
from .._plan.routing import even_parts
from .job import Job, save_array
from .tokenizing import StoredBlock
from .workers import Workers

_BUFFERS_PER_REGION = 32
_DOCUMENTS_PER_REGION = 4_000_000


def route(job: Job, blocks: Sequence[StoredBlock], workers: Workers) -> int:
    """Save each buffer's document numbers, and give the number of buffers."""
    router, positions = job.packer.router, np.flatnonzero([block.cost for block in blocks])
    if router.at_random:
        positions = random_stream(router.seed, "regions").permutation(positions)
    costs = np.array([blocks[i].cost for i in positions.tolist()])
    docs = np.array([document_count(blocks[i].summary["ledger"]) for i in positions.tolist()])
    regions = math.ceil(router.buffer_count(costs.sum(), 1) / _BUFFERS_PER_REGION)
    regions = max(regions, math.ceil(docs.sum() / _DOCUMENTS_PER_REGION))
    tasks, first, weights = [], 0, costs + docs * (costs.sum() // docs.sum())
    for _, members in rows_by_value(even_parts(weights, regions)):
        buffers = router.buffer_count(costs[members].sum(), docs[members].sum())
        tasks.append((job, sorted(positions[members].tolist()), first, buffers))
        first += buffers
    threads = workers.threads_each(len(tasks))
    workers.run("routing", route_region, [(*task, threads) for task in tasks], unit="region")
    return first


def route_region(job: Job, positions: list[int], first: int, buffers: int, threads: int) -> None:
    if (job.folders.buffers / f"{first + buffers - 1}.npy").exists():
        return
    store, router = job.store(), job.packer.router
    region = store.buffer(store.docs(positions), job.tokenizer.vocabulary.pieces, router.fields)
    for number, rows in enumerate(router.deal(region, buffers, first, threads), first):
        save_array(job.folders.buffers / f"{number}.npy", region.docs[rows])
