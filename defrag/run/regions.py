"""Stage 3: decide which documents share a buffer.

Documents are gathered into regions of bounded size, and one task deals a region's documents out to
its buffers. A region is a run of blocks or, where sets and links tie documents, a run of clusters.
Nothing here depends on the number of workers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from defrag.documents.constraints import HashedTies
from defrag.plan.links import clusters
from defrag.plan.routing import even_parts
from defrag.plan.spans import Tally
from defrag.run.deciding import Portion
from defrag.run.job import Destination, Job
from defrag.support.arrays import Array, random_stream, rows_by_value
from defrag.support.files import load_array, load_value, save_array, save_value
from defrag.support.workers import Workers

_BUFFERS_PER_REGION = 32
_DOCUMENTS_PER_REGION = 4_000_000
_SLICE = 1 << 22  # documents, of an array that has one entry for each of the corpus's
_ROOTS, TIED = "roots.npy", "tied.json"


class Region(NamedTuple):
    #: The positions of its blocks; or its first cluster, and the next region's.
    members: list[int]
    buffers: int


class Tied(TypedDict):
    regions: list[Region]
    counts: Tally
    oversize: list[int]


def route(
    job: Job, place: Destination, loads: Sequence[Portion], records: int, workers: Workers
) -> tuple[list[str], Tally]:
    """Save each buffer's document numbers. Gives the files' names, and counts of the links."""
    router, positions = job.packer.router, np.flatnonzero([load.cost for load in loads])
    if router.at_random:
        positions = random_stream(router.seed, "regions").permutation(positions)
    costs = np.array([loads[i].cost for i in positions.tolist()])
    docs = np.array([loads[i].documents for i in positions.tolist()])
    count = math.ceil(router.buffer_count(costs.sum(), 1) / _BUFFERS_PER_REGION)
    count = max(count, math.ceil(docs.sum() / _DOCUMENTS_PER_REGION))
    if router.tying.clustering:
        if not ((tied := load_value(place.buffers / TIED)) and (place.buffers / _ROOTS).exists()):
            workers.over_blocks("hashing", _hash_ties, (job, place), len(loads))
            (tied,) = workers.run("tying", tie, [(job, place, positions.tolist(), records, count)])
        regions, counts = tied["regions"], tied["counts"]
    else:
        regions, counts, weights = [], {}, costs + docs * (costs.sum() // docs.sum())
        for _, own in rows_by_value(even_parts(weights, count)):
            buffers = router.buffer_count(costs[own].sum(), docs[own].sum())
            regions.append(Region(sorted(positions[own].tolist()), buffers))
    tasks, first, threads = [], 0, workers.threads_each(len(regions))
    for members, buffers in regions:
        tasks.append((job, place, members, first, buffers, threads))
        first += buffers
    names = workers.run("routing", route_region, tasks, unit="region")
    return [name for own in names for name in own], counts


def _hash_ties(given: tuple[Job, Destination], positions: list[int]) -> list[None]:
    """Reading the fields is most of the work, and leaves only numbers to the one task that joins them."""
    (job, place), store, router = given, given[0].store(), given[0].packer.router
    for position in positions:
        if len(docs := job.docs(store, [position], place.fate, place.repeat)):
            ties = router.tying.hashed(buffer := store.buffer(docs, router.tying.clustering))
            own = docs, router.costs(buffer.lengths), ties.ids, ties.sets
            save_array(place.buffers / f"ties-{position}.npy", np.stack(own))
            save_array(
                place.buffers / f"links-{position}.npy", np.stack([ties.sources, ties.targets])
            )
    return []


def tie(job: Job, place: Destination, positions: list[int], records: int, count: int) -> Tied:
    """Save each document's cluster, and part the clusters into `count` regions of even cost."""

    def hashed(position: int) -> tuple[Array, Array, HashedTies]:
        paths = (place.buffers / f"{name}-{position}.npy" for name in ("ties", "links"))
        docs, costs, *ties = (row.copy() for path in paths for row in load_array(path))
        return docs, costs, HashedTies(*ties)

    router = job.packer.router
    found = clusters(map(hashed, positions), records, router.capacity, place.buffers)
    save_array(place.buffers / _ROOTS, found.roots)
    share, regions, first, held = found.costs.sum() / count, [], 0, 0
    for start in range(0, records, _SLICE):
        running = held + np.cumsum(found.costs[start : start + _SLICE])
        while running[-1] >= share:
            end = int(np.searchsorted(running, share))
            regions.append(Region([first, start + end + 1], router.buffer_count(running[end], 1)))
            first, running = start + end + 1, running - running[end]
        held = int(running[-1])
    if held:
        regions.append(Region([first, records], router.buffer_count(held, 1)))
    counts = {"links": found.links, "links dangling": found.dangling, "sets": len(found.oversize)}
    tied = Tied(regions=regions, counts=counts, oversize=found.oversize)
    save_value(place.buffers / TIED, tied)
    return tied


def route_region(
    job: Job, place: Destination, members: list[int], first: int, buffers: int, threads: int
) -> list[str]:
    done = load_value(marker := place.buffers / f"{first}.json")
    if done and all(marker.with_name(name).exists() for name in done):
        return list(done)
    router, roots = job.packer.router, None
    store = job.store(prefetch=router.by_topic and buffers > 1 and not router.tying.clustering)
    if router.tying.clustering:
        every, found = load_array(place.buffers / _ROOTS), []
        for start in range(members[0], len(every), _SLICE):
            some = every[start : start + _SLICE]
            found.append(start + np.flatnonzero((some >= members[0]) & (some < members[1])))
        roots = every[docs := np.concatenate(found)]
    else:
        docs = job.docs(store, members, place.fate, place.repeat)
    region, names = store.buffer(docs, router.tying.sorting), []
    for number, rows in enumerate(router.deal(region, buffers, first, threads, roots)):
        names.append(f"{first}-{number}.npy")
        save_array(place.buffers / names[-1], docs[rows])
    save_value(marker, names)
    return names
