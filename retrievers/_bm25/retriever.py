"""BM25 in numba kernels.

Each fragment becomes a vector of BM25 term weights, cut to its heaviest terms. The score of a
pair is the cosine of their vectors, which is symmetric and compares across queries.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from .._chance import by_decoys, with_chance
from .._kinds import kinds_of
from .._protocol import Array, Fragments, RetrieverError, Search
from .._shared.kernels import each, over_rows
from .._shared.stretches import copy_spans
from . import signatures, sparse
from .terms import TERMS, TermCounts, count_terms, spell_terms

# A query reads so many postings for each neighbour asked for, but few if it has few terms.
# More finds more of the true neighbours, in proportionally more time.
_POSTINGS_PER_NEIGHBOUR, _LEAST_POSTINGS, _POSTINGS_PER_TERM = 160, 3000, 64
# The signature of a long fragment grows with its words, which trades memory for recall.
_WORDS_PER_TERM, _MOST_GROWTH = 8, 3
_DECOYS = 8192  # or a quarter of the buffer; with fewer, chance is extrapolated further


def idf_by_frequency(fragments: int) -> Array:
    """Lucene's idf, which stays positive for a term that most fragments have."""
    frequency = np.arange(fragments + 1)
    return np.asarray(np.log1p((fragments - frequency + 0.5) / (frequency + 0.5)))


@dataclass(frozen=True, kw_only=True)
class BM25Retriever:
    """`k1` and `b` are BM25's own. `signature_size` is how many terms a fragment keeps; None
    switches all pruning off, which is exact, and quadratic in the buffer. Unless `threshold` is
    given, a pair is related above chance."""

    name: ClassVar[str] = "bm25"
    extra_bytes: ClassVar[int] = 0
    usual_threshold: ClassVar[float] = 0.3

    k1: float = 0.9
    b: float = 0.75
    signature_size: int | None = 128
    threshold: float | None = None

    def __post_init__(self) -> None:
        size = 1 if self.signature_size is None else self.signature_size
        if not (self.k1 >= 0 and 0 <= self.b <= 1 and size >= 1):
            raise RetrieverError("BM25 needs k1 >= 0, b from 0 to 1, and a positive signature_size")

    def index(self, fragments: Fragments) -> Search:
        signed, threads, kinds = (
            self.signatures(fragments),
            fragments.threads,
            cache(partial(kinds_of, fragments)),
        )
        # Inverting takes one core, so in a large buffer another finds the kinds meanwhile.
        beside = (
            [kinds] if threads > 1 and len(fragments) > _DECOYS and self.threshold is None else []
        )
        work: list[Callable[[], Any]] = [partial(sparse.invert, *signed), *beside]
        index = each(operator.call, work)[0]
        search, size = self._search(index, threads), len(fragments)
        drawn = np.sort(np.random.default_rng(0).permutation(size)[: max(_DECOYS, size // 4)])

        def decoys(band_of: Array) -> Search:
            sizes = np.diff(index.offsets)[drawn]
            offsets = np.r_[0, np.cumsum(sizes)].astype(index.offsets.dtype)
            entries = np.empty(offsets[-1], index.entries.dtype)
            copy_spans(index.entries, index.offsets[drawn], entries, offsets[:-1], sizes)
            dealt = sparse.dealt(entries, offsets, band_of)
            return self._search(sparse.invert(*dealt, offsets), threads)

        return with_chance(
            search, size, lambda: by_decoys(fragments, kinds(), search, drawn, decoys)
        )

    def _search(self, index: sparse.Index, threads: int) -> Search:
        size = len(index.offsets) - 1

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            queries = np.array(queries, np.int64)
            mask = np.ones(size, bool) if allowed is None else np.array(allowed, bool)
            if k < 1 or mask.shape != (size,) or not ((queries >= 0) & (queries < size)).all():
                raise IndexError(f"queries, k or allowed do not fit an index of {size} fragments")
            ids = np.full((len(queries), k), -1, np.int32)
            scores = np.zeros(ids.shape, np.float32)
            budget = max(_POSTINGS_PER_NEIGHBOUR * k, _LEAST_POSTINGS), _POSTINGS_PER_TERM
            if self.signature_size is None:
                budget = len(index.entries), len(index.entries)

            def answer(first: int, stop: int) -> None:
                at = slice(first, stop)
                sparse.search(queries[at], mask, index, budget, (ids[at], scores[at]))

            over_rows(answer, np.arange(len(queries) + 1), threads)
            return ids, scores

        return search

    def signatures(self, fragments: Fragments) -> tuple[Array, Array, Array]:
        """Terms, weights and their offsets by fragment."""
        parts = count_terms(fragments)
        frequency = np.zeros(TERMS, np.uint32)
        for part in parts:
            signatures.add_frequencies(part.terms, frequency)
        idf = idf_by_frequency(len(fragments)).astype(np.float32)
        # A term that one fragment alone has can match nothing, so it earns no place. In a small
        # buffer that is most terms, and dropping them would make chance matches look strong.
        if self.signature_size and len(fragments) >= 256:
            idf[1] = 0
        size, words = self.signature_size or TERMS, sum(int(part.lengths.sum()) for part in parts)
        mean_length = max(words, 1) / max(len(fragments), 1)

        def sign(part: TermCounts) -> tuple[Array, Array, Array]:
            damping = self.k1 * (1 - self.b + self.b * part.lengths / mean_length)
            most = np.clip(part.lengths // _WORDS_PER_TERM, size, size * _MOST_GROWTH)
            return signatures.sign(part, damping.astype(np.float32), frequency, idf, most)

        terms, weights, sizes = map(np.concatenate, zip(*each(sign, parts), strict=True))
        return terms, weights, np.concatenate([[0], np.cumsum(sizes)])

    @staticmethod
    def spell(text: str) -> dict[int, str]:
        """The words of a text, by the terms that stand for them in signatures."""
        return spell_terms(text)
