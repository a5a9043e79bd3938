"""Two retrievers fused: the weighted mean of their scores."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ._bm25.retriever import BM25Retriever
from ._dense.retriever import DenseRetriever
from ._protocol import Array, Fragments, Retriever, RetrieverError, Search
from ._shared.asking import CheckedSearch, mixed
from ._shared.candidates import best_candidates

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
