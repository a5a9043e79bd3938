"""Improve an assignment of fragments to chunks by moves and swaps.

The objective is the weight of the edges inside chunks, less a penalty for each token by which a
chunk overflows, and less a cost for each near-duplicate. A chunk's penalty rises each time it is
found overfull and sinks while it is not. That lets a good neighbour in first, and finds who has to
leave afterwards. Under --max-spans, each fragment too many counts as so many tokens of overflow.

A sweep visits each chunk once. The visit adds up each fragment's weight towards that chunk, after
which any swap with one of its members costs a few additions to score. Indices are unsigned, which
spares numba its checks for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np

from defrag.plan.best_fit import Slots
from defrag.plan.retrieval import Graph
from defrag.support.arrays import Array
from retrievers.kernels import kernel, signed, step

# Proposals for one fragment: more find better moves, in proportionally more time.
_CHUNKS_TRIED, _PARTNERS_TRIED = 16, 8
_STRANGERS_TRIED = 8  # partners picked by size alone, when a chunk is overfull
# Of a chunk's penalty at each visit. A faster rise clears overflow sooner, and evicts less wisely.
_RISE, _FALL, _MOST_RISE = 1.7, 0.8, 1e7
DUPLICATE_COST = 1e3  # far above any edge's weight, which is about 1
_GUMBEL = -np.log(-np.log((np.arange(1024) + 0.5) / 1024))


class Problem(NamedTuple):
    sizes: Array
    capacity: int
    family: Array
    #: The graph.
    offsets: Array
    targets: Array
    weights: Array
    #: The fragments from the smallest; fitting[s] counts those of size <= s.
    by_size: Array
    fitting: Array
    #: Members searched for a near-duplicate. Only crowded chunks full of them ever reach this.
    scan_limit: int
    #: The slots that each takes, those of a chunk, and the tokens that one too many counts as:
    #: 0 without a bound.
    taken: Array
    most: int
    slot_size: int

    @classmethod
    def of(
        cls, sizes: Array, capacity: int, family: Array, graph: Graph, slots: Slots | None = None
    ) -> "Problem":
        by_size = np.argsort(sizes, kind="stable").astype(np.uint32)
        fitting = np.cumsum(np.bincount(sizes)).astype(np.int32)
        scan_limit = 8 + int(4 * sizes.sum(dtype=np.int64) // ((family >= 0).sum() + 1))
        bound = (*slots, int(sizes.mean())) if slots else (np.zeros_like(sizes), 0, 0)
        return cls(sizes, capacity, family, *graph, by_size, fitting, scan_limit, *bound)


class Schedule(NamedTuple):
    """One entry a sweep."""

    temperatures: Array
    penalties: Array
    #: Otherwise it visits only the overfull chunks.
    visits_all: Array


class State(NamedTuple):
    chunk_of: Array
    loads: Array
    counts: Array
    taken: Array
    #: By how much each chunk's penalty has risen.
    rises: Array
    #: A chunk's members form a ring, from its head.
    head: Array
    after: Array
    before: Array
    #: Each fragment's weight towards its own chunk, the chunk being visited, and the node being placed.
    to_own: Array
    to_visited: Array
    to_node: Array
    #: That node's weight towards each chunk, and a neighbour of it in each that has one.
    by_chunk: Array
    contacts: Array
    members: Array


def state_of(problem: Problem, chunk_of: Array, chunks: int) -> State:
    nodes = len(chunk_of)
    after, before, contacts, members = np.empty((4, nodes + 1), np.uint32)
    to_own, to_visited, to_node = np.zeros((3, nodes), np.float32)
    counts, taken = np.zeros((2, chunks), np.int32)
    state = State(
        chunk_of, np.zeros(chunks, np.int64), counts, taken, np.ones(chunks, np.float32),
        np.full(chunks, -1, np.int32), after, before, to_own, to_visited, to_node,
        np.zeros(chunks, np.float32), contacts, members,
    )  # fmt: skip
    _start(problem, state)
    return state


def anneal(problem: Problem, chunk_of: Array, chunks: int, schedule: Schedule, seed: int) -> None:
    """Changes `chunk_of` in place."""
    _sweeps(problem, state_of(problem, chunk_of, chunks), schedule, seed)


@kernel
def _start(p: Problem, s: State) -> None:
    for node in np.arange(len(p.sizes)).astype(np.uint32):
        _enter(p, s, node, s.chunk_of[node])
        for edge in range(p.offsets[node], p.offsets[node + 1]):
            s.to_own[node] += p.weights[edge] * (s.chunk_of[p.targets[edge]] == s.chunk_of[node])


@kernel
def _sweeps(p: Problem, s: State, schedule: Schedule, seed: int) -> None:
    random = np.uint64(seed) | np.uint64(1)
    for sweep in range(len(schedule.penalties)):
        heat, penalty = schedule.temperatures[sweep], schedule.penalties[sweep]
        for home in range(len(s.loads)):
            if schedule.visits_all[sweep] or _is_overfull(p, s, home):
                for node in s.members[: begin_visit(p, s, home)]:
                    contacts = select(p, s, node)
                    chunk, partner, random = _best_move(p, s, node, contacts, heat, penalty, random)
                    _deselect(p, s, node)
                    if chunk >= 0:
                        apply_move(p, s, signed(node), home, chunk, -1)
                    if partner >= 0:
                        apply_move(p, s, partner, chunk, home, 1)
                _end_visit(p, s, home)


@step
def _best_move(
    p: Problem, s: State, node: Any, contacts: int, heat: float, penalty: float, random: np.uint64
) -> tuple[int, int, np.uint64]:
    """The chunk to go to and the partner to swap with, or -1. Noise makes this a draw by gain."""
    home, clashes = s.chunk_of[node], has_duplicate(p, s, node, node, node)
    leaving = leaving_gain(p, s, node, clashes, penalty)
    strangers = _STRANGERS_TRIED if _is_overfull(p, s, home) or clashes else 1
    random = _next_random(random)
    best, best_chunk, best_partner = heat * _GUMBEL[random & np.uint64(1023)] + 1e-5, -1, -1
    for attempt in range(strangers + min(contacts, _CHUNKS_TRIED)):
        random = _next_random(random)
        draw, partners = signed(random >> np.uint64(33)), 1
        if attempt < strangers:
            partner = _propose_stranger(p, s, node, attempt, draw)
        else:
            partner = _propose_neighbour(s, contacts, attempt - strangers, draw)
            partners = _PARTNERS_TRIED
        chunk = s.chunk_of[partner]
        if chunk == home:
            continue
        base = entering_gain(p, s, leaving, chunk, penalty)
        base += heat * _GUMBEL[random & np.uint64(1023)]
        # Near-duplicates are slow to find, so they are looked for only in what would win.
        gain = move_gain(p, s, node, chunk, base, penalty)
        if gain > best and s.counts[home] > 1:
            gain -= DUPLICATE_COST * has_duplicate(p, s, node, partner, node)
            if gain > best:
                best, best_chunk, best_partner = gain, signed(chunk), -1
        for _ in range(min(partners, s.counts[chunk])):
            gain = swap_gain(p, s, node, partner, chunk, base, penalty)
            if gain > best:
                gain -= DUPLICATE_COST * has_duplicate(p, s, node, partner, partner)
                gain -= DUPLICATE_COST * has_duplicate(p, s, partner, node, node)
                if gain > best:
                    best, best_chunk, best_partner = gain, signed(chunk), signed(partner)
            partner = s.after[partner]
    return best_chunk, best_partner, random


@step
def _next_random(state: np.uint64) -> np.uint64:
    state ^= state << np.uint64(13)
    state ^= state >> np.uint64(7)
    return state ^ state << np.uint64(17)


@step
def _propose_neighbour(s: State, contacts: int, pick: int, draw: int) -> Any:
    """The strongest contacts come first; of a hub's many others, a sample. `draw` has 31 bits."""
    half = _CHUNKS_TRIED // 2
    sampled = contacts > _CHUNKS_TRIED and pick >= half
    return s.after[s.contacts[half + (draw * (contacts - half) >> 31) if sampled else pick]]


@step
def _propose_stranger(p: Problem, s: State, node: Any, attempt: int, draw: int) -> Any:
    """In turn, one about small enough to end the overflow, and any at all."""
    if attempt & 1:
        return np.uint32(draw * len(p.sizes) >> 31)
    excess = max(s.loads[s.chunk_of[node]] - p.capacity, 0)
    return p.by_size[max(p.fitting[max(p.sizes[node] - excess, 0)] - 1 - (draw & 63), 0)]


@step
def _is_overfull(p: Problem, s: State, chunk: Any) -> Any:
    return s.loads[chunk] > p.capacity or s.taken[chunk] > p.most


@step
def _overflow(p: Problem, s: State, chunk: Any, added: int, slots: int, penalty: float) -> Any:
    tokens = max(s.loads[chunk] - p.capacity + added, 0)
    if p.slot_size:
        tokens += p.slot_size * max(s.taken[chunk] - p.most + slots, 0)
    return penalty * s.rises[chunk] * tokens


@step
def leaving_gain(p: Problem, s: State, node: Any, clashes: bool, penalty: float) -> Any:
    """The part of a gain that all of a node's moves share."""
    return (
        _overflow(p, s, s.chunk_of[node], 0, 0, penalty) - s.to_own[node] + DUPLICATE_COST * clashes
    )


@step
def entering_gain(p: Problem, s: State, leaving: float, chunk: Any, penalty: float) -> Any:
    """The part that its moves to one chunk share: the `base` of the next two."""
    return leaving + s.by_chunk[chunk] + _overflow(p, s, chunk, 0, 0, penalty)


@step
def move_gain(p: Problem, s: State, node: Any, chunk: Any, base: float, penalty: float) -> Any:
    gain = base - _overflow(p, s, s.chunk_of[node], -p.sizes[node], -p.taken[node], penalty)
    return gain - _overflow(p, s, chunk, p.sizes[node], p.taken[node], penalty)


@step
def swap_gain(
    p: Problem, s: State, node: Any, partner: Any, chunk: Any, base: float, penalty: float
) -> Any:
    home, shift = s.chunk_of[node], p.sizes[node] - p.sizes[partner]
    gain = base + (s.to_visited[partner] - s.to_own[partner] - 2 * s.to_node[partner])
    slots = p.taken[node] - p.taken[partner] if p.slot_size else 0
    there = _overflow(p, s, chunk, shift, slots, penalty)
    return gain - (_overflow(p, s, home, -shift, -slots, penalty) + there)


@step
def has_duplicate(p: Problem, s: State, node: Any, member: Any, leaving: Any) -> bool:
    """Whether the chunk of `member` holds a near-duplicate of `node`, other than `leaving`."""
    other = member
    for _ in range(p.scan_limit if p.family[node] >= 0 else 0):
        if p.family[other] == p.family[node] and other != node and other != leaving:
            return True
        other = s.after[other]
        if other == member:
            break
    return False


@step
def apply_move(p: Problem, s: State, node: int, old: int, new: int, towards_visited: int) -> None:
    """`towards_visited` is 1 if the node enters the chunk being visited, and -1 if it leaves."""
    s.to_own[node] = 0
    for edge in range(p.offsets[node], p.offsets[node + 1]):
        other, weight = p.targets[edge], p.weights[edge]
        s.to_visited[other] += towards_visited * weight
        s.to_own[other] += weight * (signed(s.chunk_of[other] == new) - (s.chunk_of[other] == old))
        s.to_own[node] += weight * (s.chunk_of[other] == new)
    s.loads[old], s.counts[old] = s.loads[old] - p.sizes[node], s.counts[old] - 1
    s.taken[old] -= p.taken[node]
    s.after[s.before[node]], s.before[s.after[node]] = s.after[node], s.before[node]
    s.head[old] = s.after[node] if s.counts[old] else -1
    _enter(p, s, node, new)


@step
def _enter(p: Problem, s: State, node: Any, chunk: Any) -> None:
    s.chunk_of[node], first = chunk, s.head[chunk]
    s.loads[chunk], s.counts[chunk] = s.loads[chunk] + p.sizes[node], s.counts[chunk] + 1
    s.taken[chunk] += p.taken[node]
    if first < 0:
        s.head[chunk] = s.after[node] = s.before[node] = node
    else:
        s.after[node], s.before[node] = first, s.before[first]
        s.after[s.before[first]] = s.before[first] = node


@step
def begin_visit(p: Problem, s: State, chunk: int) -> int:
    """Fill in `members` and `to_visited`; gives the number of members."""
    node = np.uint32(s.head[chunk])
    for place in range(s.counts[chunk]):
        for edge in range(p.offsets[node], p.offsets[node + 1]):
            s.to_visited[p.targets[edge]] += p.weights[edge]
        s.members[place], node = node, s.after[node]
    return signed(s.counts[chunk])


@step
def _end_visit(p: Problem, s: State, chunk: int) -> None:
    node = np.uint32(s.head[chunk])
    for _ in range(s.counts[chunk]):
        for edge in range(p.offsets[node], p.offsets[node + 1]):
            s.to_visited[p.targets[edge]] = 0
        node = s.after[node]
    change = _RISE if _is_overfull(p, s, chunk) else _FALL
    s.rises[chunk] = min(max(s.rises[chunk] * change, 1), _MOST_RISE)


@step
def select(p: Problem, s: State, node: Any) -> int:
    """Fill in `to_node`, `by_chunk` and `contacts`; gives the number of contacts."""
    count = 0
    for edge in range(p.offsets[node], p.offsets[node + 1]):
        other = p.targets[edge]
        s.to_node[other], s.contacts[count] = p.weights[edge], other
        count += s.by_chunk[s.chunk_of[other]] == 0
        s.by_chunk[s.chunk_of[other]] += p.weights[edge]
    return count


@step
def _deselect(p: Problem, s: State, node: Any) -> None:
    for edge in range(p.offsets[node], p.offsets[node + 1]):
        s.to_node[p.targets[edge]] = s.by_chunk[s.chunk_of[p.targets[edge]]] = 0
