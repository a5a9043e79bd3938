"""Each node's nearest neighbours, and the graph of those that are related."""

from typing import NamedTuple

import numpy as np

from retrievers._shared.kernels import kernel

from .._support.arrays import Array


class Graph(NamedTuple):
    """Undirected. Node i's edges lead to targets[offsets[i]:offsets[i + 1]]."""

    offsets: Array
    targets: Array
    values: Array


class Neighbours(NamedTuple):
    ids: Array
    scores: Array
    #: For a pair that is linked, the link's strength, up to 1; otherwise 0.
    links: Array
    #: For each node. A pair is related above the geometric mean of its two.
    thresholds: Array
    by_chance: bool

    def related(self) -> Array:
        bar = np.sqrt(self.thresholds[:, None] * self.thresholds[self.ids])
        return np.asarray((self.scores > bar) | (self.links > 0))

    def graph(self) -> Graph:
        """Of the pairs that are related."""
        return undirected(np.where(self.related(), self.ids, np.int32(-1)), self.scores)

    def only(self, kept: Array) -> "Neighbours":
        """The `kept` pairs, still best first."""
        order = np.argsort(~kept, axis=1, kind="stable")
        columns = np.where(kept, self.ids, -1), self.scores * kept, self.links * kept
        ids, scores, links = (np.take_along_axis(column, order, 1) for column in columns)
        return self._replace(ids=ids, scores=scores, links=links)

    def among(self, rows: Array) -> "Neighbours":
        """Of these nodes alone, which ascend and are numbered anew."""
        ids, scores, links, thresholds = (column[rows] for column in self[:4])
        places = np.searchsorted(rows, ids).clip(max=len(rows) - 1).astype(np.int32)
        renumbered = Neighbours(places, scores, links, thresholds, self.by_chance)
        return renumbered.only(rows[places] == ids)


def undirected(ids: Array, values: Array) -> Graph:
    """Every edge in both directions, once, with the larger of its two values."""
    return Graph(*_undirected(ids, values.astype(np.float32)))


@kernel
def _undirected(ids: Array, values: Array) -> tuple[Array, Array, Array]:
    nodes, k = ids.shape
    back = np.full((nodes, k), -1, np.int16)  # the edge's column in its target's own list
    offsets = np.zeros(nodes + 1, np.int64)
    for node in range(nodes):
        for column in range(k):
            target = ids[node, column]
            if target >= 0:
                for other in range(k):
                    if ids[target, other] == node:
                        back[node, column] = other
                offsets[node + 1] += 1
                offsets[target + 1] += back[node, column] < 0
    offsets = np.cumsum(offsets)
    filled = offsets.copy()
    targets, weights = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.float32)
    for node in range(nodes):
        for column in range(k):
            target = ids[node, column]
            if target >= 0:
                value = values[node, column]
                if back[node, column] >= 0:
                    value = max(value, values[target, back[node, column]])
                targets[filled[node]], weights[filled[node]] = target, value
                filled[node] += 1
    for node in range(nodes):
        for column in range(k):
            target = ids[node, column]
            if target >= 0 and back[node, column] < 0:
                targets[filled[target]], weights[filled[target]] = node, values[node, column]
                filled[target] += 1
    return offsets.astype(np.uint32), targets, weights
