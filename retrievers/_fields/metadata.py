"""A shared value in a record field (a repository, a site, a thread) counts as related."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._bm25.retriever import BM25Retriever
from .._protocol import Array, Fragments, Retriever, RetrieverError, Search, traits_of
from .._shared import values
from .._shared.asking import CheckedSearch, mixed
from .._shared.candidates import best_candidates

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
