"""Merge lists of candidate neighbours: of two retrievers, or of a retriever and of links.

Two retrievers fused: the weighted mean of their scores.

Documents that link to one another (hyperlinks, citations, imports, replies) are related.

A shared value in a record field (a repository, a site, a thread) counts as related.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from retrievers import values
from retrievers.bm25 import BM25Retriever
from retrievers.calibration import CheckedSearch, mixed
from retrievers.dense import DenseRetriever
from retrievers.protocol import Array, Fragments, Retriever, RetrieverError, Search, traits_of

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


_DEPTH = 4  # candidates taken from each side, for each one returned
_UNSEEN = 0.7  # a candidate that one side did not return gets this share of that side's last score
_QUERIES_AT_ONCE = 16_384


@dataclass(frozen=True, kw_only=True)
class HybridRetriever:
    """A pair's score is the mean of `sparse`'s and `dense`'s, the second with `dense_weight`."""

    name: ClassVar[str] = "hybrid"
    threshold: ClassVar[float | None] = None

    sparse: Retriever = field(default_factory=BM25Retriever)
    dense: Retriever = field(default_factory=DenseRetriever)
    dense_weight: float = 0.25

    def __post_init__(self) -> None:
        if not 0 <= self.dense_weight <= 1:
            raise RetrieverError(f"dense_weight must lie in 0..1, not {self.dense_weight}")

    @classmethod
    def with_embeddings(cls, **options: Any) -> "HybridRetriever":
        return cls(dense=DenseRetriever(**options))

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.sparse, 1 - self.dense_weight), (self.dense, self.dense_weight)]

    def index(self, fragments: Fragments) -> Search:
        sides = [
            (CheckedSearch(side, fragments), weight) for side, weight in self._weighted_parts()
        ]

        def fused(queries: Array, k: int, allowed: Array | None) -> tuple[Array, Array]:
            all_ids, gains, base = [], [], np.zeros((len(queries), 1), np.float32)
            for side, weight in sides:
                ids, scores = side(queries, _DEPTH * k, allowed)
                unseen = _UNSEEN * scores[:, -1:]
                all_ids.append(ids)
                gains.append(weight * (scores - unseen))
                base += weight * unseen
            ids, scores = best_candidates(np.hstack(all_ids), np.hstack(gains), k, np.add)
            return ids, np.where(ids >= 0, scores + base, 0).clip(max=1)

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            batches = np.array_split(queries, 1 + len(queries) // _QUERIES_AT_ONCE)
            ids, scores = zip(*(fused(batch, k, allowed) for batch in batches), strict=True)
            return np.concatenate(ids), np.concatenate(scores)

        return mixed(search, sides)


@dataclass(frozen=True)
class LinkRetriever:
    """Linked fragments come first, in either direction; `text` fills the places left.

    `link_field` lists the ids of the documents that a record refers to.
    """

    threshold: ClassVar[float | None] = None

    link_field: str
    text: Retriever = field(default_factory=BM25Retriever)

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.text, 1)]

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.link_field,)

    def index(self, fragments: Fragments) -> Search:
        if self.link_field not in fragments.metadata or fragments.ids is None:
            raise RetrieverError(f"the fragments need ids, and the field {self.link_field!r}")
        pairs = values.link_pairs(fragments.metadata[self.link_field], fragments.ids)
        by_text, links = CheckedSearch(self.text, fragments), FollowedLinks(*pairs, len(fragments))

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            return links.merged(queries, k, allowed, *by_text(queries, k, allowed))

        return mixed(search, [(by_text, 1)])


_SHARED = 0.51  # the least score of a shared value; text alone stays below it


@dataclass(frozen=True)
class MetadataRetriever:
    """Fragments with one value come first, ranked by `text`, which also fills the places left."""

    threshold: ClassVar[float | None] = None

    field: str
    text: Retriever = dataclasses.field(default_factory=BM25Retriever)

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.text, 1 - _SHARED)]

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,)

    @property
    def link_field(self) -> str | None:
        return traits_of(self.text).link_field

    def index(self, fragments: Fragments) -> Search:
        if self.field not in fragments.metadata:
            raise RetrieverError(f"the fragments have no field {self.field!r}")
        by_text, value = (
            CheckedSearch(self.text, fragments),
            values.numbers(fragments.metadata[self.field]),
        )
        order = np.argsort(value, kind="stable")
        rank = np.argsort(order)

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            ids, scores = by_text(queries, k, allowed)
            # Fragments next to the query in the input stand for the rest of its value.
            places = np.arange(len(order)) if allowed is None else np.flatnonzero(allowed[order])
            line = np.r_[np.full(k, -1), order[places], np.full(k + 1, -1)]
            steps = np.arange(-k, k + 1)
            beside = line[np.searchsorted(places, rank[queries])[:, None] + k + steps]
            ids = np.hstack([ids, np.where(beside == np.asarray(queries)[:, None], -1, beside)])
            own = value[queries][:, None]
            shared = (value[ids] == own) & (own >= 0)
            nearness = shared[:, k:] * 0.01 / (1 + abs(steps))
            scores = _SHARED * shared + (1 - _SHARED) * np.hstack([scores, nearness])
            return best_candidates(ids, scores, k, np.maximum)

        return mixed(search, [(by_text, 1 - _SHARED)])
