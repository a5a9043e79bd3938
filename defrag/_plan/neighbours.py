"""Ask a retriever for neighbours, trust nothing it says, and make a graph of the answer."""

from typing import NamedTuple

import numpy as np

from retrievers import Fragments, Retriever, RetrieverError, traits_of
from retrievers._shared.candidates import LINK_SCORE, FollowedLinks
from retrievers._shared.kernels import kernel

from .._support.arrays import Array
from .._support.errors import DefragError

_ROUNDING = 1e-3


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


class CheckedSearch:
    """A search whose answers are in range, best first, and free of repeats and of the query."""

    def __init__(
        self, retriever: Retriever, fragments: Fragments, links: FollowedLinks | None
    ) -> None:
        self._retriever, self._size, self._links = retriever, len(fragments), links
        try:
            self._search = retriever.index(fragments) if self._size > 1 else None
        except RetrieverError as error:
            raise self._error(str(error)) from error
        if self._size > 1 and not callable(self._search):
            raise self._error("index() must return a search function")

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        if self._search is None:
            return np.full((len(queries), k), -1, np.int32), np.zeros((len(queries), k), np.float32)
        # Copies, so that a retriever which writes to its arguments harms only itself.
        answer = self._search(queries.copy(), k, None if allowed is None else allowed.copy())
        try:
            ids, scores = answer
            ids, scores = np.asarray(ids), np.asarray(scores, np.float32)
        except (TypeError, ValueError) as error:
            raise self._error("search must return two arrays: ids and scores") from error
        if ids.ndim != 2 or ids.shape != scores.shape or len(ids) != len(queries):
            shapes = f"{ids.shape} and {scores.shape}"
            raise self._error(f"search returned shapes {shapes}, not {(len(queries), k)} twice")
        if ids.size and ids.dtype.kind not in "iu":
            raise self._error(f"search returned ids of type {ids.dtype}, not integers")
        if len(wrong := ids[(ids < -1) | (ids >= self._size)]):
            raise self._error(f"search returned id {wrong[0]} from {self._size} fragments")
        ids = ids.astype(np.int32)
        usable = (ids >= 0) & (ids != queries[:, None])
        if len(wrong := scores[usable & ~(scores <= 1 + _ROUNDING)]):
            raise self._error(f"search returned score {wrong[0]}; scores must lie in 0..1")
        if allowed is not None:
            usable &= allowed[ids]
        found = _tidied(ids, np.where(usable, np.minimum(scores, 1), 0).astype(np.float32), k)
        return self._links.merged(queries, k, allowed, *found) if self._links else found

    def neighbours(self, k: int, threshold: float | None) -> Neighbours:
        """Of all fragments. This ends the search: its index is the largest thing a worker holds."""
        ids, scores = self(np.arange(self._size), k)
        no_links = np.broadcast_to(np.float32(0), ids.shape)
        links = self._links.strengths(ids, scores) if self._links else no_links
        chance, self._search = getattr(self._search, "chance", None), None
        if threshold is None and chance and traits_of(self._retriever).by_chance:
            levels = np.asarray(chance(), np.float32)
            if levels.shape != (self._size,) or not (levels >= 0).all():
                raise self._error("chance() must give a score of 0 or more for each fragment")
            levels = levels.clip(max=LINK_SCORE) if self._links else levels  # as the scores are
            return Neighbours(ids, scores, links, levels, True)
        fixed = traits_of(self._retriever).threshold if threshold is None else threshold
        return Neighbours(ids, scores, links, np.full(self._size, float(fixed)), False)

    def _error(self, problem: str) -> DefragError:
        return DefragError(f"retriever {type(self._retriever).__name__}: {problem}")


@kernel
def _tidied(ids: Array, scores: Array, k: int) -> tuple[Array, Array]:
    best_ids, best = np.full((len(ids), k), -1, np.int32), np.zeros((len(ids), k), np.float32)
    for row in range(len(ids)):
        for column in range(ids.shape[1]):
            found, score, repeat = ids[row, column], scores[row, column], False
            for slot in range(min(k, column)):
                repeat |= best_ids[row, slot] == found
            if repeat or score <= best[row, k - 1]:
                continue
            slot = min(column, k - 1)
            while slot and best[row, slot - 1] < score:
                best_ids[row, slot], best[row, slot] = best_ids[row, slot - 1], best[row, slot - 1]
                slot -= 1
            best_ids[row, slot], best[row, slot] = found, score
    return best_ids, best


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
