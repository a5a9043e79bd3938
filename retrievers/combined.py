"""Retrievers that are built on top of other retrievers.

- `HybridRetriever` takes the weighted mean of two retrievers' scores.
- `LinkRetriever` puts first the documents that link to one another, by hyperlinks, citations,
  imports or replies.
- `MetadataRetriever` puts first the documents that share the value of a field, such as a repository,
  a site or a thread.

All three gather lists of candidate neighbours, and merge them with `merge_candidates`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from retrievers import values
from retrievers.bm25 import BM25Retriever
from retrievers.calibration import CheckedSearch, attach_weighted_calibration
from retrievers.dense import DenseRetriever
from retrievers.kernels import Array
from retrievers.protocol import Fragments, Retriever, RetrieverError, Search, traits_of

#: Links score above this, and text alone at most this, so that links rank first.
LINK_SCORE = 0.875
# The more links a document has, the less each one says. Up to `_MAX_FOLLOWED_LINKS` are all
# followed. Of more than that ever fewer are, down to `_MIN_FOLLOWED_LINKS`.
_MAX_FOLLOWED_LINKS = 16
_MIN_FOLLOWED_LINKS = 4

# Fragments that share a field's value score at least this, and text alone stays below it.
_SHARED_VALUE_SCORE = 0.51
# Among fragments that share a value, this small bonus breaks ties for those close in the input.
_ADJACENCY_BONUS = 0.01

# A hybrid search asks each of its two retrievers for this many candidates per neighbour returned.
_CANDIDATES_PER_NEIGHBOUR = 4
# A candidate that one retriever did not return is given this share of that retriever's last score.
_UNSEEN_SCORE_SHARE = 0.7
_QUERIES_PER_BATCH = 16_384  # This bounds the memory for candidates.


@dataclass(frozen=True, kw_only=True)
class HybridRetriever:
    """A retriever whose score is `(1 - dense_weight) * sparse score + dense_weight * dense score`."""

    name: ClassVar[str] = "hybrid"
    threshold: ClassVar[float | None] = None

    sparse: Retriever = dataclasses.field(default_factory=BM25Retriever)
    dense: Retriever = dataclasses.field(default_factory=DenseRetriever)
    dense_weight: float = 0.25

    def __post_init__(self) -> None:
        if not 0 <= self.dense_weight <= 1:
            raise RetrieverError(f"The dense_weight must lie in 0..1, not {self.dense_weight}.")

    @classmethod
    def with_embeddings(cls, **options: Any) -> "HybridRetriever":
        """Make a hybrid retriever whose `DenseRetriever` has these options."""
        return cls(dense=DenseRetriever(**options))

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.sparse, 1 - self.dense_weight), (self.dense, self.dense_weight)]

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments with both retrievers, and return the function that searches them."""
        weighted_searches = [
            (CheckedSearch(part, fragments), weight) for part, weight in self._weighted_parts()
        ]

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            batches = np.array_split(queries, 1 + len(queries) // _QUERIES_PER_BATCH)
            answers = [_fuse_searches(weighted_searches, batch, k, allowed) for batch in batches]
            ids, scores = zip(*answers, strict=True)
            return np.concatenate(ids), np.concatenate(scores)

        return attach_weighted_calibration(search, weighted_searches)


def _fuse_searches(
    weighted_searches: list[tuple[CheckedSearch, float]],
    queries: Array,
    k: int,
    allowed: Array | None,
) -> tuple[Array, Array]:
    """Return each query's k best neighbours by the weighted sum of several searches' scores.

    Every candidate starts from the score of one that no search returned. Each search that did
    return it adds what its real score gains over that estimate.
    """
    candidate_ids = []
    gains = []
    base_scores = np.zeros((len(queries), 1), np.float32)
    for search, weight in weighted_searches:
        ids, scores = search(queries, _CANDIDATES_PER_NEIGHBOUR * k, allowed)
        unseen_scores = _UNSEEN_SCORE_SHARE * scores[:, -1:]
        candidate_ids.append(ids)
        gains.append(weight * (scores - unseen_scores))
        base_scores += weight * unseen_scores
    ids, total_gains = merge_candidates(np.hstack(candidate_ids), np.hstack(gains), k, np.add)
    return ids, np.where(ids >= 0, total_gains + base_scores, 0).clip(max=1)


@dataclass(frozen=True)
class LinkRetriever:
    """A retriever that puts linked fragments first, whichever of the two links to the other.

    `link_field` lists the ids of the documents that a record refers to. The retriever `text` fills
    the remaining places.
    """

    threshold: ClassVar[float | None] = None

    link_field: str
    text: Retriever = dataclasses.field(default_factory=BM25Retriever)

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.text, 1)]

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.link_field,)

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments and their links, and return the function that searches them."""
        if self.link_field not in fragments.metadata or fragments.ids is None:
            raise RetrieverError(
                f"The fragments need ids and the field {self.link_field!r}, so that links can be "
                "followed."
            )
        sources, targets = values.resolve_links(fragments.metadata[self.link_field], fragments.ids)
        text_search = CheckedSearch(self.text, fragments)
        links = FollowedLinks(sources, targets, len(fragments))

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            ids, scores = text_search(queries, k, allowed)
            return links.merge_with_neighbours(queries, k, allowed, ids, scores)

        return attach_weighted_calibration(search, [(text_search, 1)])


class FollowedLinks:
    """The links among `size` fragments that are worth following, without their direction.

    Link i leads from `sources[i]` to `targets[i]`. Each fragment chooses its strongest links, and a
    link is followed if both of its ends choose it.
    """

    def __init__(self, sources: Array, targets: Array, size: int) -> None:
        lower_ends, upper_ends, pair_votes = _merge_link_directions(sources, targets, size)
        # Each pair is listed twice: as seen from its lower end, and then from its upper end.
        ends = np.r_[lower_ends, upper_ends]
        other_ends = np.r_[upper_ends, lower_ends]
        votes = np.tile(pair_votes, 2)

        # Rank the links of each fragment by their votes, from 0.
        degrees = np.bincount(ends, minlength=size)
        first_places = np.cumsum(degrees) - degrees
        order = np.lexsort((-votes, ends))
        ranks = np.empty(len(ends), np.int64)
        ranks[order] = np.arange(len(ends)) - first_places[ends[order]]

        limits = _MAX_FOLLOWED_LINKS**2 // degrees[ends]
        is_chosen = ranks < np.clip(limits, _MIN_FOLLOWED_LINKS, _MAX_FOLLOWED_LINKS)
        is_chosen_by_other_end = np.roll(is_chosen, len(pair_votes))
        is_followed = is_chosen & is_chosen_by_other_end

        # Row i has fragment i's followed links, padded with -1, and their votes from 0 to 1.
        width = int(ranks[is_followed].max(initial=0)) + 1
        self._linked = np.full((size, width), -1, np.int32)
        self._votes = np.zeros((size, width), np.float32)
        cells = ends[is_followed], ranks[is_followed]
        self._linked[cells] = other_ends[is_followed]
        self._votes[cells] = votes[is_followed]

    def merge_with_neighbours(
        self, queries: Array, k: int, allowed: Array | None, ids: Array, scores: Array
    ) -> tuple[Array, Array]:
        """Return each query's k best neighbours: its links, and then those that a search found.

        `ids` and `scores` are that search's answer for the same queries.
        """
        linked = self._linked[queries]
        if allowed is not None:
            linked = np.where(allowed[linked], linked, -1)
        # A link ranks higher if it is one of few, or if the two documents also read alike.
        text_scores = np.zeros(linked.shape, np.float32)
        for column in range(ids.shape[1]):
            is_same = linked == ids[:, column, None]
            text_scores += np.where(is_same, scores[:, column, None], 0)
        link_scores = LINK_SCORE + (1 - LINK_SCORE) / 2 * (self._votes[queries] + text_scores)
        candidate_ids = np.hstack([ids, linked])
        candidate_scores = np.hstack([scores.clip(max=LINK_SCORE), link_scores])
        return merge_candidates(candidate_ids, candidate_scores, k, np.maximum)

    def strengths(self, ids: Array, scores: Array) -> Array:
        """Return the link strength of each neighbour: up to 1 if it is linked, and otherwise 0.

        Row i of `ids` and `scores` holds fragment i's neighbours, with its links merged in.
        """
        is_link = np.zeros(ids.shape, bool)
        for linked in self._linked.T:
            is_link |= (ids == linked[:, None]) & (ids >= 0)
        return np.where(is_link, to_link_strengths(scores), np.float32(0))


def _merge_link_directions(sources: Array, targets: Array, size: int) -> tuple[Array, Array, Array]:
    """Return the lower end, the upper end and the votes of each distinct pair of linked fragments.

    As in PageRank, a fragment's outgoing links share one vote. A pair gets the votes of both
    directions, up to 1.
    """
    pair_keys = np.minimum(sources, targets) * size + np.maximum(sources, targets)
    distinct_keys, pair_of_link = np.unique(pair_keys, return_inverse=True)
    lower_ends, upper_ends = np.divmod(distinct_keys, max(size, 1))
    link_votes = 1 / np.bincount(sources)[sources]
    votes = np.bincount(pair_of_link, weights=link_votes, minlength=len(distinct_keys))
    return lower_ends, upper_ends, votes.clip(max=1)


def to_link_strengths(scores: Array) -> Array:
    """Map the scores of links, which lie between `LINK_SCORE` and 1, to strengths from 0 to 1."""
    return (scores - LINK_SCORE) / (1 - LINK_SCORE)


@dataclass(frozen=True)
class MetadataRetriever:
    """A retriever that puts first the fragments that have the query's value in `field`.

    The retriever `text` ranks those among themselves, and fills the remaining places.
    """

    threshold: ClassVar[float | None] = None

    field: str
    text: Retriever = dataclasses.field(default_factory=BM25Retriever)

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.text, 1 - _SHARED_VALUE_SCORE)]

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,)

    @property
    def link_field(self) -> str | None:
        return traits_of(self.text).link_field

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments and their values, and return the function that searches them."""
        if self.field not in fragments.metadata:
            raise RetrieverError(f"The fragments have no field {self.field!r} in their metadata.")
        text_search = CheckedSearch(self.text, fragments)
        value_codes = values.factorize(fragments.metadata[self.field])
        order = np.argsort(value_codes, kind="stable")
        ranks = np.argsort(order)
        text_weight = 1 - _SHARED_VALUE_SCORE

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            text_ids, text_scores = text_search(queries, k, allowed)
            # A value may have very many fragments. Those nearest in the input stand for them all.
            adjacent_ids = _find_adjacent(order, ranks, queries, k, allowed)
            ids = np.hstack([text_ids, adjacent_ids])
            query_codes = value_codes[queries][:, None]
            shares_value = (value_codes[ids] == query_codes) & (query_codes >= 0)

            distances = abs(np.arange(-k, k + 1))
            bonuses = np.where(shares_value[:, k:], _ADJACENCY_BONUS / (1 + distances), 0)
            scores = np.where(shares_value, _SHARED_VALUE_SCORE, 0)
            scores += text_weight * np.hstack([text_scores, bonuses])
            return merge_candidates(ids, scores, k, np.maximum)

        return attach_weighted_calibration(search, [(text_search, text_weight)])


def _find_adjacent(
    order: Array, ranks: Array, queries: Array, k: int, allowed: Array | None
) -> Array:
    """Return the 2k + 1 allowed fragments around each query's place in `order`.

    `ranks` is the inverse permutation of `order`. The query itself, and places beyond either end of
    `order`, are returned as -1.
    """
    allowed_ranks = np.arange(len(order)) if allowed is None else np.flatnonzero(allowed[order])
    padded = np.r_[np.full(k, -1), order[allowed_ranks], np.full(k + 1, -1)]
    window_starts = np.searchsorted(allowed_ranks, ranks[queries])
    adjacent = padded[window_starts[:, None] + np.arange(2 * k + 1)]
    return np.where(adjacent == np.asarray(queries)[:, None], -1, adjacent)


def merge_candidates(ids: Array, scores: Array, k: int, combine: np.ufunc) -> tuple[Array, Array]:
    """Return the k best distinct candidates of each row, and their scores, padded with -1 and 0.

    The scores of an id that repeats in a row are reduced with `combine`, such as `np.add`.
    """
    order = np.argsort(ids, axis=1, kind="stable")
    ids = np.take_along_axis(ids, order, axis=1)
    scores = np.take_along_axis(scores, order, axis=1)
    is_first = np.ones(ids.shape, bool)
    is_first[:, 1:] = ids[:, 1:] != ids[:, :-1]
    combined = np.zeros(ids.shape, np.float32)
    if ids.size > 0:
        combined[is_first] = combine.reduceat(scores.ravel(), np.flatnonzero(is_first))
    combined[ids < 0] = 0

    best_columns = np.argsort(-combined, axis=1, kind="stable")[:, :k]
    best_ids = np.take_along_axis(ids, best_columns, axis=1)
    best_scores = np.take_along_axis(combined, best_columns, axis=1).clip(0, 1)
    return np.where(best_scores > 0, best_ids, -1), best_scores
