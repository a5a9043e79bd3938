"""The strategies that `related` is compared with.

`best-fit`, `random` and `pad` need no retriever. `chain` and `path` are the published methods
BM25Chunk (Zhao et al. 2024) and In-Context Pretraining (Shi et al. 2023). They order the documents
by relatedness, and then cut one at nearly every chunk boundary.
"""

from collections.abc import Iterator

import numpy as np

from defrag.plan.best_fit import assign_by_key, best_fit_within_slots, make_slots, select_slots
from defrag.plan.retrieval import Graph, NodeSearch, build_undirected_graph
from defrag.plan.spans import (
    Assignment,
    PlanningTask,
    RetrievalRequest,
    Strategy,
    join_plans,
    lay_out,
    make_spans,
)
from defrag.support.arrays import Array, group_rows_by_value
from retrievers.kernels import kernel, signed

CHAIN_POOL = 4096  # the fragments among which `chain` retrieves, as in BM25Chunk


def _assign_best_fit(task: PlanningTask) -> Assignment:
    """Pack by best-fit decreasing, which cuts only the documents that are longer than a chunk."""
    full, short = task.split_documents()
    short = task.rng.permutation(short)  # so that pieces of equal length come in random order
    sizes = task.measure(short)
    slots = make_slots(len(short), task.max_spans)

    def assign_one_key(rows: Array) -> Array:
        return best_fit_within_slots(sizes[rows], task.chunk_size, select_slots(slots, rows))

    keys = task.get_keys(short["doc"])
    short["chunk"] = assign_by_key(keys, sizes, task.chunk_size, slots, assign_one_key)
    return Assignment(join_plans([full, lay_out(short)]))


def _assign_random(task: PlanningTask) -> Assignment:
    """Shuffle the documents, concatenate them, and cut them into chunks."""
    return Assignment(task.cut_documents(task.rng.permutation(len(task.buffer))))


def _assign_padded(task: PlanningTask) -> Assignment:
    """Give every document, or every piece of a long one, a chunk of its own."""
    full, short = task.split_documents()
    short["chunk"] = np.arange(len(short))
    return Assignment(join_plans([full, short]))


def _request_short_pieces(task: PlanningTask) -> RetrievalRequest:
    """Ask for the neighbours of every piece that does not fill a chunk by itself."""
    return RetrievalRequest(task.split_documents().short)


def _assign_chain(task: PlanningTask) -> Assignment:
    """Pack as BM25Chunk does: the last fragment that was placed retrieves the next."""
    retrieval = task.retrieval
    assert retrieval is not None and task.retriever is not None
    # The retrieved neighbours serve only the grouping. The chain has to search among the fragments
    # that are still unplaced, so it needs an index of its own.
    search = NodeSearch(
        retrieval.nodes, task.retriever, retrieval.duplicate_clusters, retrieval.boilerplate
    )
    full, short = task.split_documents()
    starts = short["start"].tolist()
    lengths = short["length"].tolist()
    pieces: list[tuple[int, int, int]] = []
    for _, nodes in group_rows_by_value(task.get_keys(short["doc"])):
        pieces += _follow_chain(task, search, nodes, starts, lengths)

    piece_nodes, piece_starts, piece_lengths = np.array(pieces, np.int64).reshape(-1, 3).T
    spans = short[piece_nodes]
    spans["start"] = piece_starts
    spans["length"] = piece_lengths
    return Assignment(join_plans([full, task.cut_spans(spans)]))


def _follow_chain(
    task: PlanningTask, search: NodeSearch, nodes: Array, starts: list[int], lengths: list[int]
) -> Iterator[tuple[int, int, int]]:
    """Yield the node, start and length of each span, in the order in which they fill the chunks.

    The nodes enter a bounded pool in random order. A chunk starts with a random node of the pool,
    and goes on with the best neighbour of its last node. What overflows is cut off and stays in the
    pool. `starts` and `lengths` say what is left of each node, and are updated.
    """
    arrivals = task.rng.permutation(nodes).tolist()
    in_pool = np.zeros(len(starts), bool)
    pool_size = 0
    # The nodes to draw from at random. One that has left the pool is removed when it is drawn.
    drawable = []
    free_space = task.chunk_size
    node = -1
    while arrivals or pool_size > 0:
        is_new_chunk = free_space == task.chunk_size
        # The pool is refilled between chunks, or by one node if a chunk has taken all of it.
        wanted_size = CHAIN_POOL if is_new_chunk else 1
        while arrivals and pool_size < wanted_size:
            arrival = arrivals.pop()
            drawable.append(arrival)
            in_pool[arrival] = True
            pool_size += 1

        if is_new_chunk:
            node = -1
        else:
            ids, _ = search(np.array([node]), 1, in_pool)
            node = int(ids[0, 0])
        while node < 0 or not in_pool[node]:
            node = _pop_random(drawable, task.rng)
            if in_pool[node] and lengths[node] > free_space:
                drawable.append(node)  # its rest will stay in the pool

        length = min(free_space, lengths[node])
        yield node, starts[node], length
        starts[node] += length
        lengths[node] -= length
        if lengths[node] == 0:
            in_pool[node] = False
            pool_size -= 1
        free_space -= length
        if free_space == 0:
            free_space = task.chunk_size


def _pop_random(nodes: list[int], rng: np.random.Generator) -> int:
    """Remove a random entry from the list and return it. The last entry takes its place."""
    place = int(rng.integers(len(nodes)))
    node = nodes[place]
    nodes[place] = nodes[-1]
    nodes.pop()
    return node


def _request_openings(task: PlanningTask) -> RetrievalRequest:
    """Ask for the neighbours of each document's opening, up to the length of a chunk."""
    lengths = task.buffer.lengths.clip(max=task.chunk_size)
    return RetrievalRequest(make_spans(doc=np.arange(len(lengths)), length=lengths))


def _assign_path(task: PlanningTask) -> Assignment:
    """Pack as In-Context Pretraining does: walk the graph of neighbours, concatenate and cut."""
    assert task.retrieval is not None
    neighbours = task.retrieval.neighbours
    scores = neighbours.scores
    if task.is_later_pass:
        scores = scores * neighbours.favour_random_halves(task.rng)
    graph = build_undirected_graph(neighbours.ids, scores)
    fewest_edges_first = np.argsort(np.diff(graph.offsets), kind="stable")
    return Assignment(task.cut_documents(_walk_greedily(graph, fewest_edges_first)))


@kernel
def _walk_greedily(graph: Graph, restarts: Array) -> Array:
    """Return all nodes in the order of a walk along the strongest edge to an unvisited node.

    At a dead end, the walk goes on from the first node of `restarts` that it has not visited.
    """
    offsets, targets, weights = graph
    order = np.empty(len(restarts), np.int64)
    visited = np.zeros(len(restarts), np.bool_)
    visited_count = 0
    for node in restarts:
        while node >= 0 and not visited[node]:
            order[visited_count] = node
            visited[node] = True
            visited_count += 1

            best_neighbour = -1
            best_weight = 0.0
            for edge in range(offsets[node], offsets[node + 1]):
                if weights[edge] > best_weight and not visited[targets[edge]]:
                    best_neighbour = signed(targets[edge])
                    best_weight = weights[edge]
            node = best_neighbour
    return order


BEST_FIT = Strategy("best-fit", _assign_best_fit, bounds_spans=True)
RANDOM = Strategy("random", _assign_random, cuts=True, is_baseline=True)
PAD = Strategy("pad", _assign_padded, bounds_spans=True)
CHAIN = Strategy("chain", _assign_chain, _request_short_pieces, cuts=True)
PATH = Strategy("path", _assign_path, _request_openings, cuts=True)
