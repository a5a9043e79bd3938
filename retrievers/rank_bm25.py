"""The same scores as BM25Retriever without pruning, from the rank-bm25 library. Very slow."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from retrievers.bm25 import BM25Retriever, idf_by_frequency
from retrievers.calibration import with_chance
from retrievers.protocol import Array, Fragments, Search
from retrievers.terms import count_terms


@dataclass(frozen=True, kw_only=True)
class RankBM25Retriever:
    name: ClassVar[str] = "rank-bm25"
    usual_threshold: ClassVar[float] = BM25Retriever.usual_threshold

    k1: float = BM25Retriever.k1
    b: float = BM25Retriever.b
    threshold: float | None = None

    def index(self, fragments: Fragments) -> Search:
        from rank_bm25 import BM25Okapi

        corpus = [
            np.repeat(part.terms[first:stop], part.counts[first:stop]).tolist()
            for part in count_terms(fragments)
            for first, stop in zip(part.offsets[:-1], part.offsets[1:], strict=True)
        ]
        # Each term's BM25 weight in the fragments that have it: the library's score for that term.
        columns: dict[int, tuple[Array, Array]] = {}
        squares = np.zeros(len(corpus))
        if any(corpus):
            model, idf = BM25Okapi(corpus, k1=self.k1, b=self.b), idf_by_frequency(len(corpus))
            holders: dict[int, list[int]] = {}
            for row, terms in enumerate(corpus):
                for term in set(terms):
                    holders.setdefault(term, []).append(row)
            model.idf = {term: idf[len(rows)] for term, rows in holders.items()}
            for term, rows in holders.items():
                columns[term] = np.array(rows), np.array(model.get_batch_scores([term], rows))
                squares[rows] += columns[term][1] ** 2
        norms = np.sqrt(np.maximum(squares, 1e-30))

        def cosines(query: int) -> Array:
            totals = np.zeros(len(corpus))
            for term in set(corpus[query]):
                rows, weights = columns[term]
                totals[rows] += weights * weights[np.searchsorted(rows, query)]
            return np.asarray(totals / (norms * norms[query]))

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            ids, scores = np.full((len(queries), k), -1), np.zeros((len(queries), k), np.float32)
            for row, query in enumerate(queries):
                found = cosines(query).clip(0, 1).astype(np.float32)
                found[query] = 0
                if allowed is not None:
                    found *= allowed
                best = np.argsort(-found, kind="stable")[: min(k, np.count_nonzero(found))]
                ids[row, : len(best)], scores[row, : len(best)] = best, found[best]
            return ids, scores

        def chance() -> Array:
            twin: Any = BM25Retriever(k1=self.k1, b=self.b, signature_size=None).index(fragments)
            return np.asarray(twin.chance())

        return with_chance(search, len(corpus), chance)
