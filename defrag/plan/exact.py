"""Fill every chunk but the last exactly, as `related` does under --exact.

It takes two steps, between which the strategy orders the chunks:

1. `exchange_to_fill` closes most gaps with whole fragments, by exchanging them between chunks.
2. `cut_to_fill` cuts up the emptiest chunks to close the gaps that are left, at one cut a gap.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from defrag.plan.retrieval import Graph
from defrag.plan.spans import PlanningTask, cut_to_gaps, join_plans, lay_out
from defrag.support.arrays import Array, group_rows_by_value

# An exchange may cost this share of a chunk in tokens with related context. More saves cuts, and
# parts more related documents.
_MAX_COST_SHARE = 1 / 16
# A chunk that finds no exchange may find one later, when other exchanges have changed its gap.
_ROUNDS = 3


class _Exchange(NamedTuple):
    """A chunk takes one fragment from another chunk, and may give a shorter one in return."""

    cost: float
    taken: int
    given: int | None


def exchange_to_fill(task: PlanningTask, spans: Array, chunk_of: Array, graph: Graph) -> Array:
    """Return each span's chunk, after exchanges that make as many chunks as possible exactly full.

    Span i is node i of the task's retrieval, and `graph` joins the related nodes. The fullest chunks
    go first. Each passes its gap on to a chunk that is not full yet, so the free space gathers in
    a few chunks.
    """
    assert task.retrieval is not None
    costs = _estimate_moving_costs(spans["length"], chunk_of, graph)
    # A fragment with a near-duplicate stays where it is, since it might meet that elsewhere.
    costs[task.retrieval.duplicate_clusters >= 0] = np.inf
    keys = task.get_keys(spans["doc"])
    exchanger = _Exchanger(spans["length"], keys, costs, chunk_of, task.chunk_size)
    for _ in range(_ROUNDS):
        for chunk in exchanger.list_partial_chunks():
            exchanger.fill_if_possible(chunk)
    return np.array(exchanger.chunk_of)


def _estimate_moving_costs(sizes: Array, chunk_of: Array, graph: Graph) -> Array:
    """Return how many tokens would lose their related context if each fragment left its chunk.

    Short fragments follow long ones. So that is the fragment's own size, or the size of its longest
    related fragment in the chunk if that is less.
    """
    sources = np.repeat(np.arange(len(sizes)), np.diff(graph.offsets).astype(np.int64))
    is_inside = chunk_of[sources] == chunk_of[graph.targets]
    longest_related = np.zeros(len(sizes))
    np.maximum.at(longest_related, sources[is_inside], sizes[graph.targets[is_inside]])
    return np.asarray(np.minimum(sizes, longest_related))


class _Exchanger:
    """Keeps track of the chunks while they exchange fragments. A full chunk never changes again."""

    def __init__(
        self, sizes: Array, keys: Array, costs: Array, chunk_of: Array, capacity: int
    ) -> None:
        self.chunk_of: list[int] = chunk_of.tolist()
        self._sizes: list[int] = sizes.tolist()
        self._keys: list[int] = keys.tolist()
        self._costs: list[float] = costs.tolist()
        self._max_cost = _MAX_COST_SHARE * capacity
        loads = np.bincount(chunk_of, sizes).astype(np.int64)
        self._gaps: list[int] = (capacity - loads).tolist()
        self._members: list[list[int]] = [[] for _ in loads]
        #: The fragments of each key and size. Those that are cheapest to move come last.
        self._offers: dict[tuple[int, int], list[int]] = defaultdict(list)
        for fragment in np.argsort(-costs, kind="stable").tolist():
            self._members[self.chunk_of[fragment]].append(fragment)
            self._offer(fragment)

    def list_partial_chunks(self) -> list[int]:
        """Return the chunks that are not full, with the fullest first."""
        partial_chunks = [chunk for chunk, gap in enumerate(self._gaps) if gap > 0]
        return sorted(partial_chunks, key=self._gaps.__getitem__)

    def fill_if_possible(self, chunk: int) -> None:
        """Make the cheapest exchange that fills the chunk exactly, unless all cost too much."""
        exchange = self._find_cheapest_exchange(chunk)
        if exchange is None or exchange.cost > self._max_cost:
            return
        other_chunk = self.chunk_of[exchange.taken]
        self._move(exchange.taken, chunk)
        if exchange.given is not None:
            self._move(exchange.given, other_chunk)
            self._costs[exchange.given] = 0  # it has already left its related fragments
            self._offer(exchange.given)

    def _find_cheapest_exchange(self, chunk: int) -> _Exchange | None:
        members = self._members[chunk]
        if not members:
            return None
        key = self._keys[members[0]]
        gap = self._gaps[chunk]

        exchanges = []
        taken = self._find_offer(key, gap, chunk)
        if taken is not None:
            exchanges.append(_Exchange(self._costs[taken], taken, None))
        for given in members:
            taken = self._find_offer(key, self._sizes[given] + gap, chunk)
            if taken is not None:
                exchanges.append(_Exchange(self._costs[taken] + self._costs[given], taken, given))
        return min(exchanges, key=lambda exchange: exchange.cost, default=None)

    def _find_offer(self, key: int, size: int, chunk: int) -> int | None:
        """Return the cheapest fragment of this key and size in another chunk that is not full."""
        offers = self._offers.get((key, size), [])
        while offers and self._gaps[self.chunk_of[offers[-1]]] == 0:
            offers.pop()
        for fragment in reversed(offers):
            other_chunk = self.chunk_of[fragment]
            if other_chunk != chunk and self._gaps[other_chunk] > 0:
                return fragment
        return None

    def _offer(self, fragment: int) -> None:
        self._offers[self._keys[fragment], self._sizes[fragment]].append(fragment)

    def _move(self, fragment: int, chunk: int) -> None:
        old_chunk = self.chunk_of[fragment]
        self._members[old_chunk].remove(fragment)
        self._gaps[old_chunk] += self._sizes[fragment]
        self._members[chunk].append(fragment)
        self._gaps[chunk] -= self._sizes[fragment]
        self.chunk_of[fragment] = chunk


def cut_to_fill(task: PlanningTask, plan: Array) -> Array:
    """Cut fragments so that every chunk is full, except the last chunk of each key."""
    keys = np.unique(task.get_keys(plan["doc"]), return_inverse=True)[1]
    chunks_by_key = np.bincount(keys[plan["offset"] == 0])
    has_several_chunks = chunks_by_key[keys] > 1

    plans = [plan[~has_several_chunks]]
    spans_to_cut = plan[has_several_chunks]
    for _, rows in group_rows_by_value(keys[has_several_chunks]):
        plans.append(_close_gaps(lay_out(spans_to_cut[rows]), task.chunk_size))
    return join_plans(plans)


def _close_gaps(plan: Array, chunk_size: int) -> Array:
    """Cut up the emptiest chunks to fill the others. What is left over forms the last chunk."""
    loads = np.bincount(plan["chunk"], plan["length"]).astype(np.int64)
    fullest_first = np.argsort(-loads, kind="stable")
    plan["chunk"] = np.argsort(fullest_first)[plan["chunk"]]

    full_chunks = int(loads.sum()) // chunk_size
    is_filler = plan["chunk"] >= full_chunks
    gaps = chunk_size - loads[fullest_first[:full_chunks]]
    filler = cut_to_gaps(plan[is_filler], np.append(gaps, chunk_size))
    return lay_out(np.concatenate([plan[~is_filler], filler]))
