"""Put fragments into a given number of chunks, whole, beside their relatives.

1. Merge fragments along the strongest edges while the result fits in a chunk.
2. Spread those clusters evenly over the chunks, some of which then overflow.
3. Anneal, which raises the relatedness and squeezes the overflow out.
4. Repack by best fit whatever still overflows, which is rare and always succeeds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from defrag.plan.annealing import Problem, Schedule, anneal
from defrag.plan.best_fit import Slots, best_fit, bounded_fit, by_key, fullness, refitted, tight_fit
from defrag.plan.retrieval import Neighbours, undirected
from defrag.support.arrays import Array
from retrievers.kernels import Arrays, kernel, root_of, signed

_EDGES = 12  # a fragment's heaviest; each costs time in every sweep, and later ones add little
_MERGE_NEIGHBOURS = 4  # that the first guess merges along; weaker ones would chain strangers
_SETTLING_SWEEPS = 40  # in which overflow may still clear, before best fit takes over
_BELOW_BEST_FIT = 0.9  # annealing can need fewer chunks than best fit, but not far fewer
_SIZE_POWER = 0.35  # 0 would count related documents, and 1 would serve only the long ones
_HUB_POWER = 0.375  # more favours pairs that have only each other over those of higher score
# Of a neighbour that chance explains, which only attention over the whole chunk can see. Less gives
# groups more room, and chunks less of a common subject.
_STRANGER_WEIGHT = 0.25
# Of the weakest link and the strongest. One link has to outweigh all the neighbours left behind for it.
_LINK_WEIGHTS = (4.0, 24.0)
_TEMPERATURES = (0.085, 0.03)  # first and last; hotter explores more, and needs more sweeps
# First and last, for overflowing by a fragment of mean size. Less lets more relatives in, and
# leaves more to settle.
_PENALTIES = (3.0, 10.0)
_PENALTY_GROWTH = 1.2  # in each settling sweep
_NEIGHBOURS, _SWEEPS = 20, 10  # in crowded chunks; each buys relatedness with time
_CROWDED = 6  # fragments in a chunk
_TINY_FRAGMENT = 64  # tokens; below this the work follows the tokens, not the fragments


class Budget(NamedTuple):
    """How much work is done. It is counted, not timed, so a plan can be repeated."""

    neighbours: int
    sweeps: int
    #: Whether annealing may spend more sweeps on making room when chunks still overflow.
    thorough: bool


def budget_for(sizes: Array, capacity: int, effort: float) -> Budget:
    """Chunks of few fragments get more, because most neighbours and most swaps do not fit in them."""
    mean_size = float(sizes.mean())
    more = float(np.clip(_CROWDED * mean_size / capacity, 1, 2))
    return Budget(
        neighbours=int(np.clip(mean_size / 2, 4, _NEIGHBOURS * more)),
        sweeps=max(2, round(_SWEEPS * effort * more**1.5 * min(1, mean_size / _TINY_FRAGMENT))),
        thorough=mean_size >= _TINY_FRAGMENT,
    )


@dataclass(frozen=True)
class Items:
    """What is put into chunks: fragments, or bundles of them that stay together."""

    sizes: Array
    neighbours: Neighbours
    family: Array
    capacity: int
    budget: Budget
    rng: np.random.Generator
    slots: Slots | None = None

    def among(self, rows: Array) -> "Items":
        own = replace(self, sizes=self.sizes[rows], slots=self.slots and self.slots.among(rows))
        return replace(own, neighbours=self.neighbours.among(rows), family=self.family[rows])

    def by_key(self, keys: Array, place: Callable[[Array], Array]) -> Array:
        return by_key(keys, self.sizes, self.capacity, self.slots, place)


def _edges(sizes: Array, neighbours: Neighbours, family: Array, capacity: int) -> Arrays:
    """Each item's best partners (-1 for none), and what the pairs gain by meeting.

    That is more for long items, and less for one that resembles many.
    """
    ids, scores = neighbours.ids, neighbours.scores
    if neighbours.by_chance:  # under a fixed threshold, strangers keep their full weight
        scores = np.where(neighbours.related(), scores, scores * np.float32(_STRANGER_WEIGHT))
    scores = scores * ((family[:, None] < 0) | (family[:, None] != family[ids]))
    # Powers differ in their last bit between processors; rounding doubles to singles hides that.
    crowding = scores[:, :8].mean(axis=1, dtype=np.float64) + 1e-3
    factor = (sizes**_SIZE_POWER / crowding**_HUB_POWER).astype(np.float32)
    weights = scores * factor[:, None] * factor[ids] * (sizes[:, None] + sizes[ids] <= capacity)
    if (links := neighbours.links).any():
        weights *= np.where(links > 0, np.interp(links, (0, 1), _LINK_WEIGHTS), 1)
    heaviest = np.argsort(-weights, axis=1, kind="stable")[:, :_EDGES]
    weights = np.take_along_axis(weights, heaviest, 1)
    ids = np.where(weights > 0, np.take_along_axis(ids, heaviest, 1), -1).astype(np.int32)
    weights /= max(weights[:, 0].mean(), 1e-12)
    return ids, weights


def assign(items: Items, allowance: int | None = None, insist: bool = False) -> Array:
    """Each item's chunk. Uses `allowance` chunks; failing that, as many as best fit needs.

    By default it allows as few as could hold the tokens. With `insist`, a tighter search than best
    fit's gets a turn first.
    """
    sizes, capacity, slots = items.sizes.astype(np.int32), items.capacity, items.slots
    if np.sort(sizes)[:2].sum() > capacity:  # no two fit together
        return np.arange(len(sizes))
    allowance = -(-int(sizes.sum()) // capacity) if allowance is None else allowance
    ids, weights = _edges(sizes, items.neighbours, items.family, capacity)
    problem = Problem.of(sizes, capacity, items.family, undirected(ids, weights), slots)
    budget, rng = items.budget, items.rng

    def fits(chunk_of: Array) -> bool:
        return bool(fullness(chunk_of, sizes, capacity, slots).max() <= 1)

    def fits_after(chunk_of: Array, chunks: int, schedule: Schedule) -> bool:
        anneal(problem, chunk_of, chunks, schedule, int(rng.integers(1 << 62)))
        return fits(chunk_of)

    # For the first guess, an item is as large as its share of a chunk's slots, if that is more.
    bulks = sizes
    fewest, plain = sizes.sum() / capacity, bounded_fit(sizes, capacity, slots)
    if slots:
        bulks = np.maximum(sizes, slots.taken * (capacity / slots.most)).astype(np.int32)
        fewest = max(fewest, slots.taken.sum() / slots.most)
    enough = int(plain.max()) + 1
    tries = [min(max(allowance, enough), len(sizes))]
    if max(fewest, enough * _BELOW_BEST_FIT) <= allowance < enough:
        tries.insert(0, allowance)
    schedule = _schedule(budget, float(sizes.mean()))

    def mended(fitting: Array, chunks: int) -> Array:
        better, (heats, _, visits_all) = fitting.astype(np.uint32), schedule
        no_overflow = Schedule(heats, np.full(budget.sweeps, 1e7), visits_all)
        return better if fits_after(better, chunks, no_overflow) else fitting

    for chunks in tries:
        is_short = insist and chunks > allowance
        tight = tight_fit(sizes, capacity, chunks - 1, rng) if is_short else None
        if tight is not None and fits(tight):
            return mended(tight, int(tight.max()) + 1)
        chunk_of = _first_guess(bulks, ids, weights, capacity, chunks)
        if fits_after(chunk_of, chunks, schedule):
            return chunk_of
    if not slots:
        return mended(_repacked(chunk_of, sizes, capacity, chunks), chunks)
    chunk_of = refitted(chunk_of, sizes, capacity, slots, chunks)
    return mended(chunk_of if chunk_of.max() < chunks else plain, chunks)


def _schedule(budget: Budget, mean_size: float) -> Schedule:
    """First cooling, then settling what still overflows."""
    settling, sweeps = np.arange(_SETTLING_SWEEPS), budget.sweeps
    penalties = np.r_[np.geomspace(*_PENALTIES, sweeps), _PENALTIES[1] * _PENALTY_GROWTH**settling]
    return Schedule(
        temperatures=np.r_[np.geomspace(*_TEMPERATURES, sweeps), np.zeros(len(settling))],
        penalties=penalties / mean_size,
        visits_all=np.r_[np.ones(sweeps, bool), (settling % 16 == 8) & budget.thorough],
    )


def _first_guess(sizes: Array, ids: Array, weights: Array, capacity: int, chunks: int) -> Array:
    sources, columns = np.nonzero(ids[:, :_MERGE_NEIGHBOURS] >= 0)
    order = np.argsort(-weights[sources, columns], kind="stable")
    roots = _merge(sources[order], ids[sources, columns][order], sizes, capacity, chunks)
    loads = np.bincount(roots, sizes).astype(np.int64)
    largest_first = np.argsort(-loads, kind="stable")[: np.count_nonzero(loads)]
    return np.asarray(_spread(loads, largest_first, chunks)[roots])


@kernel
def _merge(sources: Array, targets: Array, sizes: Array, capacity: int, fewest: int) -> Array:
    parent, loads, clusters = np.arange(len(sizes)), sizes.astype(np.int64), len(sizes)
    for edge in range(len(sources)):
        a, b = root_of(parent, sources[edge]), root_of(parent, signed(targets[edge]))
        if a != b and loads[a] + loads[b] <= capacity and clusters > fewest:
            parent[b], loads[a], clusters = a, loads[a] + loads[b], clusters - 1
    for node in range(len(parent)):
        parent[node] = root_of(parent, node)
    return parent


@kernel
def _spread(sizes: Array, order: Array, chunks: int) -> Array:
    """Give each item to the chunk that is emptiest so far."""
    loads = np.zeros(chunks, np.int64)
    heap = np.arange(chunks)
    chunk_of = np.zeros(len(sizes), np.uint32)
    for item in order:
        chunk_of[item] = chunk = heap[0]
        loads[chunk] += sizes[item]
        place = 0
        while 2 * place + 1 < chunks:
            child = 2 * place + 1
            child += child + 1 < chunks and loads[heap[child + 1]] < loads[heap[child]]
            if loads[heap[child]] >= loads[chunk]:
                break
            heap[place], place = heap[child], child
        heap[place] = chunk
    return chunk_of


def _repacked(chunk_of: Array, sizes: Array, capacity: int, chunks: int) -> Array:
    """Empty the overfull chunks and ever more of the emptiest, until best fit places their members.

    With every chunk emptied this is plain best fit, for which `chunks` is known to be enough.
    """
    loads = np.bincount(chunk_of, sizes, chunks).astype(np.int64)
    order = np.argsort(np.where(loads > capacity, -1, loads), kind="stable")
    count = int((loads > capacity).sum())
    while True:
        kept, moved = order[count:], np.isin(chunk_of, order[:count])
        placed = best_fit(sizes[moved], capacity, loads[kept])
        if placed.max() < chunks:
            repacked = chunk_of.copy()
            repacked[moved] = np.r_[kept, order[:count]][placed]
            return repacked
        count = min(chunks, count * 3 // 2 + 1)
