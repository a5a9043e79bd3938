"""The strategies that need no retriever.

The published orders: BM25Chunk's chain, and In-Context Pretraining's path.
"""

from collections.abc import Iterator

import numpy as np

from defrag.plan.best_fit import Slots, bounded_fit, by_key
from defrag.plan.retrieval import NodeSearch, undirected
from defrag.plan.spans import joined, laid_out, spans
from defrag.plan.strategy import Relations, Strategy, Task
from defrag.support.arrays import Array, rows_by_value
from retrievers.kernels import kernel, signed


def _best_fit(task: Task) -> tuple[Array, None]:
    full, short = task.pieces()
    short = task.rng.permutation(short)
    keys, sizes, size = task.keys_of(short["doc"]), short["length"], task.chunk_size
    slots = Slots.of(len(short), task.max_spans)

    def place(rows: Array) -> Array:
        return bounded_fit(sizes[rows], size, slots and slots.among(rows))

    short["chunk"] = by_key(keys, sizes, size, slots, place)
    return joined([full, laid_out(short)]), None


def _random(task: Task) -> tuple[Array, None]:
    return task.in_order(task.rng.permutation(len(task.buffer))), None


def _pad(task: Task) -> tuple[Array, None]:
    full, short = task.pieces()
    short["chunk"] = np.arange(len(short))
    return joined([full, short]), None


BEST_FIT = Strategy("best-fit", _best_fit, bounds_spans=True)
RANDOM = Strategy("random", _random, cuts=True, is_baseline=True)
PAD = Strategy("pad", _pad, bounds_spans=True)


CHAIN_BUFFER = 4096


def _chain(task: Task) -> tuple[Array, Relations]:
    """The last fragment placed retrieves the next; the overflow is cut off and goes back."""
    full, short = task.pieces()
    relations, keys = Relations(task, short), task.keys_of(short["doc"])
    left = short["start"].tolist(), short["length"].tolist()
    search, parts = relations.search(), rows_by_value(keys)
    rows = [row for _, own in parts for row in _chained(task, search, own, *left)]
    nodes, first, length = np.array(rows, np.int64).reshape(-1, 3).T
    stream = short[nodes]
    stream["start"], stream["length"] = first, length
    return joined([full, task.cut(stream)]), relations


def _chained(
    task: Task, search: NodeSearch, nodes: Array, starts: list[int], lengths: list[int]
) -> Iterator[tuple[int, int, int]]:
    """The node, start and length of each span. `starts` and `lengths` say what is left of each node."""
    chunk_size, rng = task.chunk_size, task.rng
    arrivals = rng.permutation(nodes).tolist()
    waiting, allowed = [], np.zeros(len(starts), bool)
    room, node, in_buffer = chunk_size, -1, 0
    while arrivals or in_buffer:
        # The buffer is refilled between chunks, or by one if a chunk has taken all of it.
        while arrivals and in_buffer < (CHAIN_BUFFER if room == chunk_size else 1):
            waiting.append(arrivals.pop())
            allowed[waiting[-1]], in_buffer = True, in_buffer + 1
        node = int(search(np.array([node]), 1, allowed)[0][0, 0]) if room < chunk_size else -1
        while node < 0 or not allowed[node]:
            place = int(rng.integers(len(waiting)))
            node, waiting[place] = waiting[place], waiting[-1]
            waiting.pop()
            if allowed[node] and lengths[node] > room:
                waiting.append(node)
        taken = min(room, lengths[node])
        yield node, starts[node], taken
        starts[node], lengths[node] = starts[node] + taken, lengths[node] - taken
        if not lengths[node]:
            allowed[node], in_buffer = False, in_buffer - 1
        room = room - taken or chunk_size


def _path(task: Task) -> tuple[Array, Relations]:
    """Follow the strongest edge to an unvisited node; restart at the one with fewest edges."""
    openings = task.buffer.lengths.clip(max=task.chunk_size)
    relations = Relations(task, spans(doc=np.arange(len(openings)), length=openings))
    graph = undirected(relations.neighbours.ids, relations.neighbours.scores)
    restarts = np.argsort(np.diff(graph.offsets), kind="stable")
    return task.in_order(_walk(*graph, restarts)), relations


@kernel
def _walk(offsets: Array, targets: Array, scores: Array, restarts: Array) -> Array:
    order, visited, count = np.empty(len(restarts), np.int64), np.zeros(len(restarts), np.bool_), 0
    for node in restarts:
        while node >= 0 and not visited[node]:
            order[count], visited[node], count = node, True, count + 1
            current, node, best = node, -1, 0.0
            for edge in range(offsets[current], offsets[current + 1]):
                if scores[edge] > best and not visited[targets[edge]]:
                    node, best = signed(targets[edge]), scores[edge]
    return order


CHAIN = Strategy("chain", _chain, cuts=True, retrieves=True)
PATH = Strategy("path", _path, cuts=True, retrieves=True)
