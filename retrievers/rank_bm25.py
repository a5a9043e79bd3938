"""A slow reference retriever that takes its BM25 weights from the rank-bm25 library.

It gives the same scores as `BM25Retriever` does without pruning, and so serves to check that one.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from retrievers.bm25 import BM25Retriever, compute_idf_table
from retrievers.calibration import attach_calibration
from retrievers.kernels import Array
from retrievers.protocol import Fragments, Search
from retrievers.terms import count_terms


@dataclass(frozen=True, kw_only=True)
class RankBM25Retriever:
    """An exact and very slow BM25 retriever. Its parameters are those of `BM25Retriever`."""

    name: ClassVar[str] = "rank-bm25"
    usual_threshold: ClassVar[float] = BM25Retriever.usual_threshold

    k1: float = BM25Retriever.k1
    b: float = BM25Retriever.b
    threshold: float | None = None

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments, and return the function that searches them."""
        corpus = _list_terms(fragments)
        postings = self._build_postings(corpus)
        sums_of_squares = np.zeros(len(corpus))
        for rows, weights in postings.values():
            sums_of_squares[rows] += weights**2
        norms = np.sqrt(np.maximum(sums_of_squares, 1e-30))

        def compute_cosines(query: int) -> Array:
            dot_products = np.zeros(len(corpus))
            for term in set(corpus[query]):
                rows, weights = postings[term]
                query_weight = weights[np.searchsorted(rows, query)]
                dot_products[rows] += weights * query_weight
            return np.asarray(dot_products / (norms * norms[query]))

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            ids = np.full((len(queries), k), -1)
            scores = np.zeros((len(queries), k), np.float32)
            for row, query in enumerate(queries):
                cosines = compute_cosines(query).clip(0, 1).astype(np.float32)
                cosines[query] = 0
                if allowed is not None:
                    cosines[np.logical_not(allowed)] = 0
                count = min(k, np.count_nonzero(cosines))
                best = np.argsort(-cosines, kind="stable")[:count]
                ids[row, :count] = best
                scores[row, :count] = cosines[best]
            return ids, scores

        def calibrate() -> Array:
            # The fast retriever gives the same scores, so its thresholds hold here too.
            equivalent = BM25Retriever(k1=self.k1, b=self.b, signature_size=None)
            equivalent_search: Any = equivalent.index(fragments)
            return np.asarray(equivalent_search.chance())

        return attach_calibration(search, len(corpus), calibrate)

    def _build_postings(self, corpus: list[list[int]]) -> dict[int, tuple[Array, Array]]:
        """Map each term to the ascending rows of `corpus` that have it, and its BM25 weight in each."""
        from rank_bm25 import BM25Okapi

        if not any(corpus):
            return {}
        rows_by_term: dict[int, list[int]] = {}
        for row, terms in enumerate(corpus):
            for term in set(terms):
                rows_by_term.setdefault(term, []).append(row)

        model = BM25Okapi(corpus, k1=self.k1, b=self.b)
        idf = compute_idf_table(len(corpus))
        model.idf = {term: idf[len(rows)] for term, rows in rows_by_term.items()}
        # A term's weight in a fragment is the library's score for a query of that term alone.
        return {
            term: (np.array(rows), np.array(model.get_batch_scores([term], rows)))
            for term, rows in rows_by_term.items()
        }


def _list_terms(fragments: Fragments) -> list[list[int]]:
    """Return each fragment's terms, with each term repeated as often as it was counted."""
    return [
        np.repeat(part.terms[start:stop], part.counts[start:stop]).tolist()
        for part in count_terms(fragments)
        for start, stop in pairwise(part.offsets)
    ]
