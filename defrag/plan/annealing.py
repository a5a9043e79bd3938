"""Simulated annealing, with which the `related` strategy improves an assignment to chunks.

The nodes of a weighted graph are fragments, or bundles of them. The objective is the weight of the
edges inside chunks, less a penalty for each token by which a chunk overflows, and less a cost for
each near-duplicate that shares a chunk. Under --max-spans, each fragment too many counts as a fixed
number of tokens of overflow.

A chunk's penalty rises each time that the chunk is found overfull, and sinks while it is not. That
lets a good neighbour in first, and finds afterwards who has to leave.

A sweep visits each chunk once, and tries to move or swap each of its members. The visit first adds
up every node's edge weight towards that chunk, after which any swap with a member costs only a few
additions to score. Indices are unsigned, which spares numba its checks for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np

from defrag.plan.best_fit import Slots
from defrag.plan.retrieval import Graph
from defrag.support.arrays import Array
from retrievers.kernels import find_root, kernel, no_alloc_helper, signed

_MERGE_NEIGHBOURS = 4  # that the first assignment merges along; weaker ones chain unrelated nodes

# The proposals for one node. More find better moves, in proportionally more time.
_CHUNKS_TRIED = 16
_PARTNERS_TRIED = 8  # in each of those chunks
_RANDOM_PARTNERS_TRIED = 8  # picked without regard to edges, when the node has to leave its chunk

# The factors by which a visit changes a chunk's penalty, and the most that they can add up to. A
# faster rise clears overflow sooner, and evicts less wisely.
_PENALTY_RISE = 1.7
_PENALTY_FALL = 0.8
_MAX_PENALTY_FACTOR = 1e7

DUPLICATE_COST = 1e3  # far above any edge's weight, which is about 1
_MIN_GAIN = 1e-5  # a move must gain this much, so that rounding errors alone move nothing
# 1,024 quantiles of the Gumbel distribution. Adding such noise to the gains and taking the largest
# draws a move with a probability that is proportional to exp(gain / temperature).
_GUMBEL = -np.log(-np.log((np.arange(1024) + 0.5) / 1024))


class AnnealingProblem(NamedTuple):
    """What stays fixed during annealing. It is a flat tuple, so that kernels can take it."""

    #: Each node's length in tokens, and the tokens that a chunk holds.
    sizes: Array
    capacity: int
    #: Each node's cluster of near-duplicates, or -1.
    duplicate_clusters: Array
    #: The graph. Node i's edges lead to targets[offsets[i]:offsets[i + 1]].
    offsets: Array
    targets: Array
    weights: Array
    #: The nodes from the smallest to the largest, of which count_up_to_size[s] have a size <= s.
    nodes_by_size: Array
    count_up_to_size: Array
    #: How many of a chunk's members are searched for a near-duplicate. Only crowded chunks that are
    #: full of near-duplicates ever reach this limit.
    scan_limit: int
    #: Under --max-spans: the slots that each node takes, the slots of a chunk, and the tokens of
    #: overflow that one slot too many counts as. Without that option, all are 0.
    node_slots: Array
    slots_per_chunk: int
    tokens_per_slot: int


class AnnealingSchedule(NamedTuple):
    """The settings of each sweep. There are as many sweeps as penalties."""

    temperatures: Array
    #: The cost of one token of overflow.
    penalties: Array
    #: Whether the sweep visits every chunk, or only the overfull ones.
    visits_all: Array


class AnnealingState(NamedTuple):
    """The current assignment, and the running sums that make a move cheap to score."""

    #: Each node's chunk.
    chunk_of: Array
    #: Each chunk's tokens, nodes and used slots, and the factor by which its penalty has risen.
    loads: Array
    member_counts: Array
    used_slots: Array
    penalty_factors: Array
    #: A chunk's members form a circular doubly linked list. An empty chunk's first member is -1.
    first_member: Array
    next_member: Array
    previous_member: Array
    #: Each node's edge weight towards its own chunk, the visited chunk, and the selected node.
    weight_to_home: Array
    weight_to_visited: Array
    weight_to_selected: Array
    #: The selected node's edge weight towards each chunk.
    selected_weight_by_chunk: Array
    #: The selected node's contacts: one neighbour in each chunk that holds any of its neighbours.
    contacts: Array
    #: The members that the visited chunk had when the visit began.
    visited_members: Array


class _Move(NamedTuple):
    """A proposal for the selected node, and what it adds to the objective."""

    gain: float
    #: The chunk that the node moves to, or -1 if it stays.
    chunk: int
    #: The member of that chunk that takes the node's place, or -1 if none does.
    partner: int


def build_problem(
    sizes: Array, capacity: int, duplicate_clusters: Array, graph: Graph, slots: Slots | None = None
) -> AnnealingProblem:
    """Collect the annealer's inputs, and compute its lookup tables."""
    tokens_per_slot = int(sizes.mean())
    if slots is None:
        slots = Slots(taken=np.zeros_like(sizes), per_chunk=0)
        tokens_per_slot = 0
    # With this limit, a scan for each near-duplicate costs a few steps for each token in all.
    duplicate_count = (duplicate_clusters >= 0).sum()
    scan_limit = 8 + int(4 * sizes.sum(dtype=np.int64) // (duplicate_count + 1))
    return AnnealingProblem(
        sizes=sizes,
        capacity=capacity,
        duplicate_clusters=duplicate_clusters,
        offsets=graph.offsets,
        targets=graph.targets,
        weights=graph.weights,
        nodes_by_size=np.argsort(sizes, kind="stable").astype(np.uint32),
        count_up_to_size=np.cumsum(np.bincount(sizes)).astype(np.int32),
        scan_limit=scan_limit,
        node_slots=slots.taken,
        slots_per_chunk=slots.per_chunk,
        tokens_per_slot=tokens_per_slot,
    )


def anneal(
    problem: AnnealingProblem, chunk_of: Array, chunks: int, schedule: AnnealingSchedule, seed: int
) -> None:
    """Improve the assignment `chunk_of` in place. Some chunks may still overflow afterwards."""
    run_sweeps(problem, build_state(problem, chunk_of, chunks), schedule, seed)


def build_state(problem: AnnealingProblem, chunk_of: Array, chunks: int) -> AnnealingState:
    """Return the state for this assignment. The state holds `chunk_of` itself, not a copy."""
    nodes = len(chunk_of)
    state = AnnealingState(
        chunk_of=chunk_of,
        loads=np.zeros(chunks, np.int64),
        member_counts=np.zeros(chunks, np.int32),
        used_slots=np.zeros(chunks, np.int32),
        penalty_factors=np.ones(chunks, np.float32),
        first_member=np.full(chunks, -1, np.int32),
        next_member=np.empty(nodes + 1, np.uint32),
        previous_member=np.empty(nodes + 1, np.uint32),
        weight_to_home=np.zeros(nodes, np.float32),
        weight_to_visited=np.zeros(nodes, np.float32),
        weight_to_selected=np.zeros(nodes, np.float32),
        selected_weight_by_chunk=np.zeros(chunks, np.float32),
        contacts=np.empty(nodes + 1, np.uint32),
        visited_members=np.empty(nodes + 1, np.uint32),
    )
    _fill_state(problem, state)
    return state


# The assignment from which annealing starts.


def make_initial_assignment(
    sizes: Array, partners: Array, weights: Array, capacity: int, slots: Slots | None, chunks: int
) -> Array:
    """Merge nodes along their strongest edges, and spread the clusters evenly over the chunks.

    `partners` and `weights` list each node's edges, heaviest first and padded with -1. Return each
    node's chunk. Some chunks may overflow.
    """
    if slots is not None:
        # A node counts as large as its share of a chunk's slots, if that is more than its tokens.
        sizes = np.maximum(sizes, slots.taken * (capacity / slots.per_chunk)).astype(np.int32)

    sources, columns = np.nonzero(partners[:, :_MERGE_NEIGHBOURS] >= 0)
    heaviest_first = np.argsort(-weights[sources, columns], kind="stable")
    targets = partners[sources, columns][heaviest_first]
    cluster_of = _merge_along_edges(sources[heaviest_first], targets, sizes, capacity, chunks)

    cluster_sizes = np.bincount(cluster_of, sizes).astype(np.int64)
    largest_first = np.argsort(-cluster_sizes, kind="stable")[: np.count_nonzero(cluster_sizes)]
    return np.asarray(_spread_evenly(cluster_sizes, largest_first, chunks)[cluster_of])


@kernel
def _merge_along_edges(
    sources: Array, targets: Array, sizes: Array, capacity: int, min_clusters: int
) -> Array:
    """Join the two ends of each edge in turn (union-find), and return each node's root.

    No cluster grows beyond `capacity`, and merging stops when only `min_clusters` are left.
    """
    parent = np.arange(len(sizes))
    loads = sizes.astype(np.int64)
    clusters = len(sizes)
    for edge in range(len(sources)):
        root = find_root(parent, sources[edge])
        other = find_root(parent, signed(targets[edge]))
        if root != other and loads[root] + loads[other] <= capacity and clusters > min_clusters:
            parent[other] = root
            loads[root] += loads[other]
            clusters -= 1
    for node in range(len(parent)):
        parent[node] = find_root(parent, node)
    return parent


@kernel
def _spread_evenly(sizes: Array, order: Array, chunks: int) -> Array:
    """Give each item in `order` to the chunk that is emptiest so far, and return their chunks."""
    loads = np.zeros(chunks, np.int64)
    heap = np.arange(chunks)  # a binary min-heap of the chunks, by load
    chunk_of = np.zeros(len(sizes), np.uint32)
    for item in order:
        chunk = heap[0]
        chunk_of[item] = chunk
        loads[chunk] += sizes[item]

        # The chunk has grown, so sift it down the heap.
        place = 0
        while 2 * place + 1 < chunks:
            child = 2 * place + 1
            if child + 1 < chunks and loads[heap[child + 1]] < loads[heap[child]]:
                child += 1
            if loads[heap[child]] >= loads[chunk]:
                break
            heap[place] = heap[child]
            place = child
        heap[place] = chunk
    return chunk_of


# The sweeps.


@kernel
def run_sweeps(
    problem: AnnealingProblem, state: AnnealingState, schedule: AnnealingSchedule, seed: int
) -> None:
    """Run every sweep of the schedule. In a visit, each member of the chunk gets one turn."""
    random_bits = np.uint64(seed) | np.uint64(1)  # xorshift must not start from 0
    for sweep in range(len(schedule.penalties)):
        temperature = schedule.temperatures[sweep]
        penalty = schedule.penalties[sweep]
        for home in range(len(state.loads)):
            if not (schedule.visits_all[sweep] or _is_overfull(problem, state, home)):
                continue
            member_count = begin_visit(problem, state, home)
            for node in state.visited_members[:member_count]:
                contact_count = select_node(problem, state, node)
                move, random_bits = _choose_move(
                    problem, state, node, contact_count, temperature, penalty, random_bits
                )
                _deselect_node(problem, state, node)
                if move.chunk >= 0:
                    apply_move(problem, state, signed(node), home, move.chunk, -1)
                if move.partner >= 0:
                    apply_move(problem, state, move.partner, move.chunk, home, 1)
            _end_visit(problem, state, home)


@no_alloc_helper
def _choose_move(
    problem: AnnealingProblem,
    state: AnnealingState,
    node: int,
    contact_count: int,
    temperature: float,
    penalty: float,
    random_bits: np.uint64,
) -> tuple[_Move, np.uint64]:
    """Return the selected node's best move or swap, and the new state of the random generator.

    The proposals are a few random partners, and then the chunks that hold the node's neighbours.
    Each gets random noise on its gain, and so does staying, which makes the choice a weighted draw.
    """
    home = state.chunk_of[node]
    has_duplicate_at_home = has_duplicate(problem, state, node, node, node)
    leaving = score_leaving(problem, state, node, has_duplicate_at_home, penalty)
    random_attempts = 1
    if _is_overfull(problem, state, home) or has_duplicate_at_home:
        random_attempts = _RANDOM_PARTNERS_TRIED

    random_bits = _xorshift(random_bits)
    best = _Move(temperature * _GUMBEL[random_bits & np.uint64(1023)] + _MIN_GAIN, -1, -1)
    for attempt in range(random_attempts + min(contact_count, _CHUNKS_TRIED)):
        random_bits = _xorshift(random_bits)
        draw = signed(random_bits >> np.uint64(33))
        if attempt < random_attempts:
            partner = _propose_random_partner(problem, state, node, attempt, draw)
            swaps_to_try = 1
        else:
            partner = _propose_near_neighbour(state, contact_count, attempt - random_attempts, draw)
            swaps_to_try = _PARTNERS_TRIED
        chunk = state.chunk_of[partner]
        if chunk == home:
            continue
        base_gain = score_entering(problem, state, leaving, chunk, penalty)
        base_gain += temperature * _GUMBEL[random_bits & np.uint64(1023)]
        best = _try_chunk(problem, state, node, partner, swaps_to_try, base_gain, penalty, best)
    return best, random_bits


@no_alloc_helper
def _try_chunk(
    problem: AnnealingProblem,
    state: AnnealingState,
    node: int,
    partner: int,
    swaps_to_try: int,
    base_gain: float,
    penalty: float,
    best: _Move,
) -> _Move:
    """Try moving the node to the partner's chunk, and swapping it with members from `partner` on.

    Return the best of these proposals, or `best` if none gains more. Near-duplicates are slow to
    find, so they are looked for only in a proposal that would otherwise win.
    """
    chunk = state.chunk_of[partner]
    gain = score_move(problem, state, node, chunk, base_gain, penalty)
    # A move must not leave the node's own chunk empty.
    if gain > best.gain and state.member_counts[state.chunk_of[node]] > 1:
        if has_duplicate(problem, state, node, partner, node):
            gain -= DUPLICATE_COST
        if gain > best.gain:
            best = _Move(gain, signed(chunk), -1)

    for _ in range(min(swaps_to_try, state.member_counts[chunk])):
        gain = score_swap(problem, state, node, partner, chunk, base_gain, penalty)
        if gain > best.gain:
            if has_duplicate(problem, state, node, partner, partner):
                gain -= DUPLICATE_COST
            if has_duplicate(problem, state, partner, node, node):
                gain -= DUPLICATE_COST
            if gain > best.gain:
                best = _Move(gain, signed(chunk), signed(partner))
        partner = state.next_member[partner]
    return best


@no_alloc_helper
def _xorshift(bits: np.uint64) -> np.uint64:
    """Return the next state of a xorshift64 random number generator."""
    bits ^= bits << np.uint64(13)
    bits ^= bits >> np.uint64(7)
    return bits ^ (bits << np.uint64(17))


@no_alloc_helper
def _propose_near_neighbour(
    state: AnnealingState, contact_count: int, attempt: int, draw: int
) -> Any:
    """Return a swap partner from a chunk that holds a neighbour of the selected node.

    The strongest contacts come first. If there are too many to try, the later attempts sample the
    rest by `draw`, which has 31 random bits. The partner is the member after the contact, since a
    swap with the contact itself would leave the two apart.
    """
    always_tried = _CHUNKS_TRIED // 2
    place = attempt
    if contact_count > _CHUNKS_TRIED and attempt >= always_tried:
        place = always_tried + ((draw * (contact_count - always_tried)) >> 31)
    return state.next_member[state.contacts[place]]


@no_alloc_helper
def _propose_random_partner(
    problem: AnnealingProblem, state: AnnealingState, node: int, attempt: int, draw: int
) -> Any:
    """Return a swap partner without regard to edges. `draw` has 31 random bits.

    An odd attempt picks any node. An even one picks among the 64 largest nodes that are small
    enough for the swap to end the overflow of this node's chunk.
    """
    if attempt & 1:
        return np.uint32((draw * len(problem.sizes)) >> 31)
    overflow = max(state.loads[state.chunk_of[node]] - problem.capacity, 0)
    small_enough = problem.count_up_to_size[max(problem.sizes[node] - overflow, 0)]
    return problem.nodes_by_size[max(small_enough - 1 - (draw & 63), 0)]


# Scoring a proposal. Its gain is built up in three steps, so that proposals share the first two:
# `score_leaving`, then `score_entering`, then `score_move` or `score_swap`.


@no_alloc_helper
def score_leaving(
    problem: AnnealingProblem,
    state: AnnealingState,
    node: int,
    has_duplicate_at_home: bool,
    penalty: float,
) -> float:
    """Return the part of the gain that all proposals for this node share.

    The node loses its edges into its chunk, and is rid of any near-duplicate there. The chunk's
    present overflow penalty is refunded, and the last step charges the new one.
    """
    refund = _score_overflow(problem, state, state.chunk_of[node], 0, 0, penalty)
    gain: float = refund - state.weight_to_home[node]
    if has_duplicate_at_home:
        gain += DUPLICATE_COST
    return gain


@no_alloc_helper
def score_entering(
    problem: AnnealingProblem, state: AnnealingState, leaving: float, chunk: int, penalty: float
) -> float:
    """Return the base gain, which all of the selected node's proposals for this chunk share.

    It adds to `leaving` the node's edges into the chunk, and refunds the chunk's overflow penalty.
    """
    refund = _score_overflow(problem, state, chunk, 0, 0, penalty)
    base_gain: float = leaving + state.selected_weight_by_chunk[chunk] + refund
    return base_gain


@no_alloc_helper
def score_move(
    problem: AnnealingProblem,
    state: AnnealingState,
    node: int,
    chunk: int,
    base_gain: float,
    penalty: float,
) -> float:
    """Return the gain of moving the node to `chunk`, before the cost of near-duplicates there."""
    size = problem.sizes[node]
    slots = problem.node_slots[node]
    home_penalty = _score_overflow(problem, state, state.chunk_of[node], -size, -slots, penalty)
    chunk_penalty = _score_overflow(problem, state, chunk, size, slots, penalty)
    return base_gain - home_penalty - chunk_penalty


@no_alloc_helper
def score_swap(
    problem: AnnealingProblem,
    state: AnnealingState,
    node: int,
    partner: int,
    chunk: int,
    base_gain: float,
    penalty: float,
) -> float:
    """Return the gain of swapping the selected node with `partner`, which is a member of `chunk`.

    The cost of any near-duplicates that the two would meet is not included.
    """
    partner_gain: float = state.weight_to_visited[partner] - state.weight_to_home[partner]
    # An edge between the two has been counted as gained by both, but they still do not meet.
    edge_gain: float = partner_gain - 2 * state.weight_to_selected[partner]

    tokens = problem.sizes[node] - problem.sizes[partner]
    slots = 0
    if problem.tokens_per_slot > 0:
        slots = problem.node_slots[node] - problem.node_slots[partner]
    chunk_penalty = _score_overflow(problem, state, chunk, tokens, slots, penalty)
    home_penalty = _score_overflow(problem, state, state.chunk_of[node], -tokens, -slots, penalty)
    return base_gain + edge_gain - (home_penalty + chunk_penalty)


@no_alloc_helper
def _score_overflow(
    problem: AnnealingProblem,
    state: AnnealingState,
    chunk: int,
    added_tokens: int,
    added_slots: int,
    penalty: float,
) -> float:
    """Return the chunk's penalty for overflow, if so many tokens and slots were added to it."""
    excess_tokens = max(state.loads[chunk] - problem.capacity + added_tokens, 0)
    if problem.tokens_per_slot > 0:
        excess_slots = max(state.used_slots[chunk] - problem.slots_per_chunk + added_slots, 0)
        excess_tokens += problem.tokens_per_slot * excess_slots
    cost: float = penalty * state.penalty_factors[chunk] * excess_tokens
    return cost


@no_alloc_helper
def _is_overfull(problem: AnnealingProblem, state: AnnealingState, chunk: int) -> bool:
    if state.loads[chunk] > problem.capacity:
        return True
    return bool(state.used_slots[chunk] > problem.slots_per_chunk)


@no_alloc_helper
def has_duplicate(
    problem: AnnealingProblem, state: AnnealingState, node: int, member: int, ignored: int
) -> bool:
    """Return whether the chunk of `member` holds a near-duplicate of `node`, besides `ignored`."""
    cluster = problem.duplicate_clusters[node]
    if cluster < 0:
        return False
    other = member
    for _ in range(problem.scan_limit):
        if problem.duplicate_clusters[other] == cluster and other != node and other != ignored:
            return True
        other = state.next_member[other]
        if other == member:
            break
    return False


# Keeping the state up to date. Where a loop over edges turns a condition into 0 or 1, it does so to
# avoid a branch that the processor cannot predict.


@kernel
def _fill_state(problem: AnnealingProblem, state: AnnealingState) -> None:
    """Enter every node into its chunk's sums and list of members, and set `weight_to_home`."""
    nodes: Array = np.arange(len(problem.sizes)).astype(np.uint32)
    for node in nodes:
        home = state.chunk_of[node]
        _add_member(problem, state, node, home)
        for edge in range(problem.offsets[node], problem.offsets[node + 1]):
            if state.chunk_of[problem.targets[edge]] == home:
                state.weight_to_home[node] += problem.weights[edge]


@no_alloc_helper
def apply_move(
    problem: AnnealingProblem,
    state: AnnealingState,
    node: int,
    old_chunk: int,
    new_chunk: int,
    towards_visited: int,
) -> None:
    """Move the node from one chunk to another, and update the running sums.

    `towards_visited` is 1 if the node enters the visited chunk, and -1 if it leaves that chunk.
    """
    state.weight_to_home[node] = 0
    for edge in range(problem.offsets[node], problem.offsets[node + 1]):
        neighbour = problem.targets[edge]
        weight = problem.weights[edge]
        weight_gained = weight * np.float32(state.chunk_of[neighbour] == new_chunk)
        weight_lost = weight * np.float32(state.chunk_of[neighbour] == old_chunk)
        state.weight_to_visited[neighbour] += towards_visited * weight
        state.weight_to_home[neighbour] += weight_gained - weight_lost
        state.weight_to_home[node] += weight_gained
    _remove_member(problem, state, node, old_chunk)
    _add_member(problem, state, node, new_chunk)


@no_alloc_helper
def _remove_member(problem: AnnealingProblem, state: AnnealingState, node: int, chunk: int) -> None:
    """Take the node out of the chunk's sums and its list of members."""
    state.loads[chunk] -= problem.sizes[node]
    state.member_counts[chunk] -= 1
    state.used_slots[chunk] -= problem.node_slots[node]

    previous = state.previous_member[node]
    following = state.next_member[node]
    state.next_member[previous] = following
    state.previous_member[following] = previous
    if state.member_counts[chunk] > 0:
        state.first_member[chunk] = following
    else:
        state.first_member[chunk] = -1


@no_alloc_helper
def _add_member(problem: AnnealingProblem, state: AnnealingState, node: int, chunk: int) -> None:
    """Add the node to the chunk's sums, and to the end of its list of members."""
    state.chunk_of[node] = chunk
    state.loads[chunk] += problem.sizes[node]
    state.member_counts[chunk] += 1
    state.used_slots[chunk] += problem.node_slots[node]

    first = state.first_member[chunk]
    if first < 0:
        state.first_member[chunk] = node
        state.next_member[node] = node
        state.previous_member[node] = node
    else:
        last = state.previous_member[first]
        state.next_member[node] = first
        state.previous_member[node] = last
        state.next_member[last] = node
        state.previous_member[first] = node


@no_alloc_helper
def begin_visit(problem: AnnealingProblem, state: AnnealingState, chunk: int) -> int:
    """Fill in `visited_members` and `weight_to_visited`, and return the number of members."""
    node = np.uint32(state.first_member[chunk])
    for place in range(state.member_counts[chunk]):
        for edge in range(problem.offsets[node], problem.offsets[node + 1]):
            state.weight_to_visited[problem.targets[edge]] += problem.weights[edge]
        state.visited_members[place] = node
        node = state.next_member[node]
    return signed(state.member_counts[chunk])


@no_alloc_helper
def _end_visit(problem: AnnealingProblem, state: AnnealingState, chunk: int) -> None:
    """Clear `weight_to_visited`, and raise the chunk's penalty if it is overfull, or lower it."""
    node = np.uint32(state.first_member[chunk])
    for _ in range(state.member_counts[chunk]):
        for edge in range(problem.offsets[node], problem.offsets[node + 1]):
            state.weight_to_visited[problem.targets[edge]] = 0
        node = state.next_member[node]

    change = _PENALTY_RISE if _is_overfull(problem, state, chunk) else _PENALTY_FALL
    factor = state.penalty_factors[chunk] * change
    state.penalty_factors[chunk] = min(max(factor, 1), _MAX_PENALTY_FACTOR)


@no_alloc_helper
def select_node(problem: AnnealingProblem, state: AnnealingState, node: int) -> int:
    """Make this the node whose moves are scored, and return its number of contacts.

    This fills in `weight_to_selected`, `selected_weight_by_chunk` and `contacts`.
    """
    contact_count = 0
    for edge in range(problem.offsets[node], problem.offsets[node + 1]):
        neighbour = problem.targets[edge]
        weight = problem.weights[edge]
        chunk = state.chunk_of[neighbour]
        state.weight_to_selected[neighbour] = weight
        # Every neighbour is written, but only the first in its chunk is kept by being counted.
        state.contacts[contact_count] = neighbour
        is_first_in_chunk = state.selected_weight_by_chunk[chunk] == 0
        contact_count += int(is_first_in_chunk)
        state.selected_weight_by_chunk[chunk] += weight
    return contact_count


@no_alloc_helper
def _deselect_node(problem: AnnealingProblem, state: AnnealingState, node: int) -> None:
    """Clear the weights that `select_node` has filled in."""
    for edge in range(problem.offsets[node], problem.offsets[node + 1]):
        neighbour = problem.targets[edge]
        state.weight_to_selected[neighbour] = 0
        state.selected_weight_by_chunk[state.chunk_of[neighbour]] = 0
