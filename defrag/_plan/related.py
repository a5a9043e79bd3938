"""Put loose fragments into a given number of chunks, whole, beside their relatives.

1. Merge fragments along the strongest edges while the result fits in a chunk.
2. Spread those clusters evenly over the chunks, some of which then overflow.
3. Anneal, which raises the relatedness and squeezes the overflow out.
4. Repack by best fit whatever still overflows, which is rare and always succeeds.
"""

import numpy as np

from retrievers._jit import kernel, signed

from .._arrays import Array
from .anneal import anneal
from .best_fit import best_fit
from .neighbours import undirected

_NEIGHBOURS = 32
_EDGES = 12  # of those, the heaviest that could share a chunk
_SWEEPS = 14
_SETTLING_SWEEPS = 40
_FULL_EFFORT_SIZE = 64  # tokens in the mean fragment
_MERGE_NEIGHBOURS = 4
_BELOW_BEST_FIT = 0.9  # annealing can need fewer chunks than best fit, but not far fewer
_SIZE_POWER = 0.35
_HUB_POWER = 0.375
_TEMPERATURES = (0.085, 0.03)
_PRICES = (3.0, 10.0)  # of overflowing by one fragment of mean size


def neighbours_wanted(sizes: Array) -> int:
    return int(np.clip(sizes.mean() / 2, 4, _NEIGHBOURS))


def assign(
    sizes: Array,
    ids: Array,
    scores: Array,
    family: Array,
    capacity: int,
    allowance: int,
    effort: float,
    rng: np.random.Generator,
) -> Array:
    """Each fragment's chunk. Uses `allowance` chunks; failing that, as many as best fit needs."""
    sizes = sizes.astype(np.int32)
    ids, weights = _edges(sizes, ids, scores, family, capacity)
    graph = undirected(ids, weights)
    by_size = np.argsort(sizes, kind="stable").astype(np.uint32)
    fitting = np.cumsum(np.bincount(sizes)).astype(np.int32)

    # The work follows the tokens, so that millions of tiny documents take no longer than they are worth.
    share = min(1.0, float(sizes.mean()) / _FULL_EFFORT_SIZE)
    sweeps = max(2, round(_SWEEPS * effort * share))
    settling = np.arange(_SETTLING_SWEEPS)
    cooling = np.geomspace(*_TEMPERATURES, sweeps)
    temperatures = np.r_[cooling, np.where((settling % 16 == 8) & (share == 1), 0, -1)]
    prices = np.r_[np.geomspace(*_PRICES, sweeps), _PRICES[1] * 1.2**settling] / sizes.mean()

    def fits_after(chunk_of: Array, chunks: int, temperatures: Array, prices: Array) -> bool:
        seed = int(rng.integers(1 << 62))
        anneal(
            chunk_of,
            chunks,
            capacity,
            sizes,
            family,
            *graph,
            by_size,
            fitting,
            temperatures,
            prices,
            seed,
        )
        return bool(np.bincount(chunk_of, sizes).max() <= capacity)

    enough = int(best_fit(sizes, capacity).max()) + 1
    tries = [min(max(allowance, enough), len(sizes))]
    if max(sizes.sum() / capacity, enough * _BELOW_BEST_FIT) <= allowance < enough:
        tries.insert(0, allowance)
    for chunks in tries:
        chunk_of = _first_guess(sizes, ids, weights, capacity, chunks)
        if fits_after(chunk_of, chunks, temperatures, prices):
            return chunk_of
    repacked = _repacked(chunk_of, sizes, capacity, chunks)
    mended = repacked.copy()
    return mended if fits_after(mended, chunks, cooling, np.full(sweeps, 1e7)) else repacked


def _edges(
    sizes: Array, ids: Array, scores: Array, family: Array, capacity: int
) -> tuple[Array, Array]:
    """What a pair gains by meeting: more for long fragments, less for one that resembles many."""
    scores = scores * ((family[:, None] < 0) | (family[:, None] != family[ids]))
    crowding = scores[:, :8].mean(axis=1) + 1e-3
    factor = (sizes**_SIZE_POWER / crowding**_HUB_POWER).astype(np.float32)
    weights = scores * factor[:, None] * factor[ids] * (sizes[:, None] + sizes[ids] <= capacity)
    heaviest = np.argsort(-weights, axis=1, kind="stable")[:, :_EDGES]
    weights = np.take_along_axis(weights, heaviest, 1)
    ids = np.where(weights > 0, np.take_along_axis(ids, heaviest, 1), -1).astype(np.int32)
    return ids, weights / max(weights[:, 0].mean(), 1e-12)


def _first_guess(sizes: Array, ids: Array, weights: Array, capacity: int, chunks: int) -> Array:
    sources, columns = np.nonzero(ids[:, :_MERGE_NEIGHBOURS] >= 0)
    order = np.argsort(-weights[sources, columns], kind="stable")
    roots = _merge(sources[order], ids[sources, columns][order], sizes, capacity, chunks)
    loads = np.bincount(roots, sizes).astype(np.int64)
    largest_first = np.argsort(-loads, kind="stable")[: np.count_nonzero(loads)]
    first: Array = _spread(loads, largest_first, chunks)[roots]
    return first


@kernel
def _merge(sources: Array, targets: Array, sizes: Array, capacity: int, fewest: int) -> Array:
    parent, loads, clusters = np.arange(len(sizes)), sizes.astype(np.int64), len(sizes)
    for edge in range(len(sources)):
        a, b = sources[edge], signed(targets[edge])
        while parent[a] != a:
            parent[a], a = parent[parent[a]], parent[a]
        while parent[b] != b:
            parent[b], b = parent[parent[b]], parent[b]
        if a != b and loads[a] + loads[b] <= capacity and clusters > fewest:
            parent[b], loads[a], clusters = a, loads[a] + loads[b], clusters - 1
    for node in range(len(parent)):
        while parent[node] != parent[parent[node]]:
            parent[node] = parent[parent[node]]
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
        kept, loose = order[count:], np.isin(chunk_of, order[:count])
        placed = best_fit(sizes[loose], capacity, loads[kept])
        if placed.max() < chunks:
            repacked = chunk_of.copy()
            repacked[loose] = np.r_[kept, order[:count]][placed]
            return repacked
        count = min(chunks, count * 3 // 2 + 1)
