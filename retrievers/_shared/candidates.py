"""Merge lists of candidate neighbours: of two retrievers, or of a retriever and of links."""

import numpy as np

from .._protocol import Array

# The more links a document has, the less each says. Up to _MOST are all followed; of more, ever
# fewer, down to _FEWEST.
_MOST, _FEWEST = 16, 4
LINK_SCORE = 0.875  # so that links rank first, they score above this, and text alone at most this


def best_candidates(ids: Array, scores: Array, k: int, combine: np.ufunc) -> tuple[Array, Array]:
    """The best k in each row of candidates. The scores of one that repeats are combined."""
    order = np.argsort(ids, axis=1, kind="stable")
    ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
    first = np.ones(ids.shape, bool)
    first[:, 1:] = ids[:, 1:] != ids[:, :-1]
    merged = np.zeros(ids.shape, np.float32)
    if ids.size:
        merged[first] = combine.reduceat(scores.ravel(), np.flatnonzero(first))
    merged[ids < 0] = 0
    columns = np.argsort(-merged, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(merged, columns, 1).clip(0, 1)
    return np.where(best > 0, np.take_along_axis(ids, columns, 1), -1), best


def link_strengths(scores: Array) -> Array:
    return (scores - LINK_SCORE) / (1 - LINK_SCORE)


class FollowedLinks:
    """Of the links from `sources` to `targets` among `size` fragments, those that both ends choose."""

    def __init__(self, sources: Array, targets: Array, size: int) -> None:
        keys = np.minimum(sources, targets) * size + np.maximum(sources, targets)
        pairs, pair_of = np.unique(keys, return_inverse=True)
        a, b = np.divmod(pairs, max(size, 1))
        ends, others = np.r_[a, b], np.r_[b, a]
        degree = np.bincount(ends, minlength=size)
        # As in PageRank, a document's links share one vote.
        votes = np.bincount(pair_of, 1 / np.bincount(sources)[sources], len(pairs))
        strength = np.tile(votes.clip(max=1), 2)
        order = np.lexsort((-strength, ends))
        rank = np.empty(len(ends), np.int64)
        rank[order] = np.arange(len(ends)) - (np.cumsum(degree) - degree)[ends[order]]
        wanted = rank < np.clip(_MOST**2 // degree[ends], _FEWEST, _MOST)
        kept = wanted & np.roll(wanted, len(pairs))  # by both of its ends
        shape, at = (size, int(rank[kept].max(initial=0)) + 1), (ends[kept], rank[kept])
        # Each fragment's followed links, padded with -1, and their strengths from 0 to 1.
        self._linked, self._votes = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        self._linked[at], self._votes[at] = others[kept], strength[kept]

    def merged(
        self, queries: Array, k: int, allowed: Array | None, ids: Array, scores: Array
    ) -> tuple[Array, Array]:
        """The queries' links, and then the neighbours that a search has found for them."""
        own = self._linked[queries]
        own = own if allowed is None else np.where(allowed[own], own, -1)
        # Among links, one of few, or one between documents that read alike, comes first.
        alike = np.zeros(own.shape, np.float32)
        for column in range(ids.shape[1]):
            alike += (own == ids[:, column, None]) * scores[:, column, None]
        ranked = LINK_SCORE + (1 - LINK_SCORE) / 2 * (self._votes[queries] + alike)
        candidates = np.hstack([ids, own]), np.hstack([scores.clip(max=LINK_SCORE), ranked])
        return best_candidates(*candidates, k, np.maximum)

    def strengths(self, ids: Array, scores: Array) -> Array:
        """For the merged neighbours of all fragments: up to 1 where they are linked, and else 0."""
        is_link = np.zeros(ids.shape, bool)
        for linked in self._linked.T:
            is_link |= (ids == linked[:, None]) & (ids >= 0)
        return np.where(is_link, link_strengths(scores), np.float32(0))
