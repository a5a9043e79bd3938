"""Kernels that turn term counts into signatures: each fragment's heaviest terms, at unit length.

The inverted index of signatures, and the search over it.

The search waits for memory more than it computes, so it asks early for what it will read, and
its arrays come from numpy, which puts large ones on huge pages, and spares numba their compiling.

BM25 in numba kernels.

Each fragment becomes a vector of BM25 term weights, cut to its heaviest terms. The score of a
pair is the cosine of their vectors, which is symmetric and compares across queries.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from retrievers.calibration import by_decoys, kinds_of, with_chance
from retrievers.kernels import (
    Arrays,
    copy_spans,
    each,
    inline,
    kernel,
    over_rows,
    prefetch,
    signed,
    unsigned,
)
from retrievers.protocol import Array, Fragments, RetrieverError, Search
from retrievers.terms import TERM_BITS, TERMS, TermCounts, count_terms, spell_terms

_LEVELS = 256  # weights are ranked by level, which is cheaper than sorting them


@kernel
def add_frequencies(terms: Array, frequency: Array) -> None:
    for term in terms:
        frequency[term] += 1


@inline
def _at_least(levels: Array, level: int) -> int:
    count = np.int32(0)
    for i in range(len(levels)):
        count = np.int32(count + (levels[i] >= np.uint8(level)))
    return signed(count)


def sign_part(
    part: TermCounts, damping: Array, frequency: Array, idf: Array, most: Array
) -> tuple[Array, Array, Array]:
    """Each row's heaviest terms, up to most[row], their BM25 weights, and how many each row has.

    A term whose idf is 0 is left out.
    """
    distinct = np.diff(part.offsets)
    capacity, longest = np.minimum(distinct, most).sum(), distinct.max(initial=0)
    kept = np.empty(capacity, np.uint32), np.empty(capacity, np.float32), np.zeros_like(distinct)
    weights, levels = np.empty(longest, np.float32), np.empty(longest, np.uint8)
    scratch = weights, levels, np.empty(longest + 1, np.uint32)
    scale = np.float32((_LEVELS - 2) / float(idf.max()))
    end = _sign(part, (damping, frequency, idf, most), scale, kept, scratch)
    return kept[0][:end], kept[1][:end], kept[2]


@kernel
def _sign(part: TermCounts, rules: Arrays, scale: np.float32, kept: Arrays, scratch: Arrays) -> int:
    """Each step has a loop of its own, so that it can be vectorized."""
    (terms, counts, offsets, _), (damping, frequency, idf, most) = part, rules
    (kept_terms, kept_weights, sizes), (weights, levels, chosen) = kept, scratch
    end = 0
    for row in range(len(sizes)):
        own = terms[offsets[row] : offsets[row + 1]]
        own_counts = counts[offsets[row] : offsets[row + 1]]
        for i in range(len(own)):
            weights[i] = idf[frequency[own[i]]]
        damped, size = damping[row], most[row]
        for i in range(len(own)):
            weights[i] *= np.float32(own_counts[i]) / (np.float32(own_counts[i]) + damped)
            levels[i] = np.int32(weights[i] * scale) + (weights[i] > 0)

        cutoff, step = 0, _LEVELS // 2 if len(own) > size else 0  # bisect for the lowest level kept
        while step:
            cutoff += step * (_at_least(levels[: len(own)], cutoff + step) >= size)
            step //= 2
        cutoff = max(cutoff, 1)
        ties = size - (_at_least(levels[: len(own)], cutoff + 1) if cutoff < _LEVELS - 1 else 0)
        n = unsigned(0)
        for i in range(len(own)):
            tie = levels[i] == cutoff
            chosen[n] = i
            n += unsigned((levels[i] > cutoff) | (tie & (ties > 0)))
            ties -= tie

        total = 0.0
        for i in chosen[:n]:
            total += weights[i] * weights[i]
        norm = np.float32(1 / np.sqrt(total))
        for i in chosen[:n]:
            kept_terms[unsigned(end)], kept_weights[unsigned(end)] = own[i], weights[i] * norm
            end += 1
        sizes[row] = n
    return end


_WEIGHT_BITS = 32 - TERM_BITS
_WEIGHT_ONE = (1 << _WEIGHT_BITS) - 1
_SLOTS = 4096  # a query's terms, by their low bits; of two that collide, the heavier counts
_LANES = 256  # running maxima in `_floor`; more give a tighter floor, and take longer to rank
_REACH = 4  # least postings read on each side of the query in a long list
_SAMPLED_WEIGHT = 0.25  # of a long list that is only sampled: weak evidence beside a whole one
_MULTIPLIER = 0x5851F42D4C957F2D  # of a linear congruential generator
_LINE = 16  # four-byte values in a cache line
# The most postings that a query reads: in all, and for each of its terms.
Reading = tuple[int, int]


class Index(NamedTuple):
    """Row i's signature is entries[offsets[i]:offsets[i + 1]]."""

    #: A term, with its rounded weight in the low bits.
    entries: Array
    offsets: Array
    #: Pairs of a row and the bits of its float32 weight, in one list for each term.
    postings: Array
    #: For each entry: where its term's list starts, the entry's own place, and where the list ends.
    places: Array


def invert(terms: Array, weights: Array, offsets: Array) -> Index:
    entries, postings, places = (np.empty((len(terms), n), np.uint32) for n in (1, 2, 3))
    index = Index(entries.ravel(), offsets, postings, places)
    _invert(terms, weights, np.zeros(TERMS, np.uint32), index)
    return index


def deal_entries(entries: Array, offsets: Array, band_of: Array) -> tuple[Array, Array]:
    """Terms and weights of signatures of the same sizes: each band's entries, shuffled in it."""
    terms, weights = np.empty(len(entries), np.uint32), np.empty(len(entries), np.float32)
    pool = np.empty(len(entries), np.uint64)
    for band in range(band_of.max() + 1):
        _deal(entries, offsets, np.flatnonzero(band_of == band), pool, terms, weights)
    return terms, weights


@kernel
def _deal(
    entries: Array, offsets: Array, rows: Array, pool: Array, terms: Array, weights: Array
) -> None:
    """In the pool, an entry goes with the size of its signature, so that each swap is one access."""
    count, random, ahead = 0, 1, 1
    for _ in range(_LINE):
        ahead = ahead * _MULTIPLIER + 1
    for row in rows:
        size = np.uint64(offsets[row + 1] - offsets[row]) << np.uint64(32)
        for at in range(offsets[row], offsets[row + 1]):
            count, random, ahead = count + 1, random * _MULTIPLIER + 1, ahead * _MULTIPLIER + 1
            prefetch(pool, (ahead >> 33 & 0x7FFFFFFF) * (count + _LINE) >> 31)
            other = unsigned((random >> 33 & 0x7FFFFFFF) * count >> 31)
            pool[unsigned(count - 1)] = pool[other]
            pool[other] = size | np.uint64(entries[at])
    count = 0
    for row in rows:
        total = 0.0
        for at in range(unsigned(offsets[row]), unsigned(offsets[row + 1])):
            entry, count = signed(pool[unsigned(count)]), count + 1
            terms[at] = (entry & 0xFFFFFFFF) >> _WEIGHT_BITS
            # Scaled by the size of its old signature, a usual weight is 1.
            weights[at] = np.sqrt(entry >> 32) * max(entry & _WEIGHT_ONE, 1)
            total += weights[at] * weights[at]
        for at in range(unsigned(offsets[row]), unsigned(offsets[row + 1])):
            weights[at] /= np.sqrt(total)


@kernel
def _invert(terms: Array, weights: Array, number_of: Array, index: Index) -> None:
    entries, offsets, postings, places = index
    # Lists are numbered as they are met, so that a small buffer touches little memory.
    sizes, count = np.zeros(len(terms) + 1, np.uint32), 0
    for entry, term in enumerate(terms):
        prefetch(number_of, terms[min(entry + _LINE, len(terms) - 1)])
        known = number_of[term]
        count += known == 0
        number_of[term] = places[entry, 0] = known if known else count
        entries[entry] = term << _WEIGHT_BITS | signed(weights[entry] * _WEIGHT_ONE + 0.5)
    for entry in range(len(terms)):
        places[entry, 1] = sizes[places[entry, 0]]
        sizes[places[entry, 0]] += 1
    ends, bits = np.cumsum(sizes[: count + 1]).astype(np.uint32), weights.view(np.uint32)
    for entry in range(len(terms)):
        number = places[entry, 0]
        places[entry, 0], places[entry, 2] = ends[number - np.uint32(1)], ends[number]
        places[entry, 1] += places[entry, 0]
    for row in range(len(offsets) - 1):
        for entry in range(unsigned(offsets[row]), unsigned(offsets[row + 1])):
            postings[places[entry, 1], 0], postings[places[entry, 1], 1] = row, bits[entry]


def search_index(
    queries: Array, allowed: Array, index: Index, reading: Reading, best: Arrays
) -> None:
    """Fill `best`, which is ids and scores, with each query's best allowed rows by dot product.

    The postings that are read name the candidates. Unless those were all the postings, the best
    candidates are then scored by their whole signatures.
    """
    most_terms = int((index.offsets[queries + 1] - index.offsets[queries]).max(initial=0))
    room = reading[0] + reading[0] // 2 + 2 * _REACH * most_terms + _LANES
    reads, shares = np.empty((2, most_terms), np.uint32), np.empty(most_terms, np.float32)
    met, found = np.empty(room, np.uint32), np.empty(room, np.float32)
    lanes, slots = np.empty(_LANES, np.int32), np.zeros(_SLOTS, np.uint32)
    totals = np.where(allowed, np.float32(0), np.float32(-np.inf))
    weights, found_bits = index.postings.view(np.float32), found.view(np.int32)
    scratch = weights, totals, reads, shares, met, found, found_bits, lanes, slots
    _search(queries, index, reading, scratch, best)


@kernel
def _search(queries: Array, index: Index, reading: Reading, scratch: Arrays, best: Arrays) -> None:
    (entries, offsets, postings, places), (most, per_term), (ids, scores) = index, reading, best
    weights, totals, reads, shares, met, found, found_bits, lanes, slots = scratch
    wanted = ids.shape[1] + ids.shape[1] // 4 + 4
    for q, query in enumerate(queries):
        own = slice(offsets[query], offsets[query + 1])
        terms = own.stop - own.start
        budget = min(most, per_term * terms)
        whole = _choose_reads(places[own], weights, budget, reads[0], reads[1], shares)
        n = unsigned(0)
        for term in range(terms):
            share = shares[term]
            for at in range(unsigned(reads[0, term]), unsigned(reads[1, term])):
                met[n] = row = postings[at, 0]
                totals[row] += share * weights[at, 1]
                n += unsigned(1)
        totals[query] = min(totals[query], 0)
        for i in range(n):  # a row that was met again is found empty
            found[i] = total = totals[met[i]]
            totals[met[i]] = min(total, np.float32(0))

        floor, candidates = _floor(found_bits, signed(n), wanted, lanes), 0
        for i in range(n):
            if found_bits[i] >= floor and (candidates < 2 * wanted or found_bits[i] > floor):
                met[candidates], found[candidates] = met[i], found[i]
                for at in range(offsets[met[i]], offsets[met[i] + 1], _LINE):
                    prefetch(entries, at)
                candidates += 1
        if not whole:
            _rescore(entries[own], entries, offsets, met[:candidates], slots, found)
        _keep_best(met[:candidates], found, ids[q], scores[q])


@inline
def _choose_reads(
    places: Array, weights: Array, budget: int, firsts: Array, stops: Array, shares: Array
) -> bool:
    """Which postings a query reads and what they count for; and whether those are all.

    The shortest lists are read whole. Of the others only the query's surroundings are, which finds
    company for a fragment made of common terms without making a few rows everybody's neighbours.
    """
    lengths, longest, whole = stops[: len(places)], budget, True
    for term in range(len(places)):
        lengths[term] = places[term, 2] - places[term, 0]
    while longest > 1 and _total_up_to(lengths, longest) > budget:
        longest = longest * 3 // 4
    sampled = max(_REACH, budget // (4 * len(places) + 1))
    for term in range(len(places)):
        place, long = signed(places[term, 1]), lengths[term] > longest
        reach, whole = sampled if long else longest, whole & (not long)
        firsts[term] = max(signed(places[term, 0]), place - reach)
        stops[term] = min(signed(places[term, 2]), place + reach)
        for line in range(3):
            prefetch(weights, 2 * signed(firsts[term]) + line * _LINE)
        shares[term] = _SAMPLED_WEIGHT if long else 1
    for term in range(len(places)):
        shares[term] *= weights[places[term, 1], 1]
    return whole


@inline
def _total_up_to(lengths: Array, longest: int) -> int:
    total = 0
    for i in range(len(lengths)):
        total += lengths[i] * (lengths[i] <= longest)
    return total


@inline
def _floor(bits: Array, n: int, wanted: int, lanes: Array) -> int:
    """A positive value that the `wanted` highest of bits[:n] reach, and few others.

    Positive floats rank as their bits do. Taking the maxima of lanes needs no branches.
    """
    bits[n : n + _LANES], lanes[:] = 0, 0
    for first in range(0, n, _LANES):
        block = bits[first : first + _LANES]
        for lane in range(len(block)):
            lanes[lane] = max(lanes[lane], block[lane])
    floor, used = 0, lanes[:n]
    for bit in range(30 if n > wanted else 0, 0, -1):
        trial, reaching = np.int32(floor | 1 << bit - 1), np.int32(0)
        for lane in range(len(used)):
            reaching = np.int32(reaching + (used[lane] >= trial))
        floor = signed(trial) if reaching >= wanted else floor
    return max(floor, 1)


@inline
def _slot(entry: np.uint32) -> np.uint32:
    return entry >> np.uint32(_WEIGHT_BITS) & np.uint32(_SLOTS - 1)


@inline
def _rescore(
    own: Array, entries: Array, offsets: Array, rows: Array, slots: Array, scores: Array
) -> None:
    one = np.uint32(_WEIGHT_ONE)
    for entry in own:
        if entry & one > slots[_slot(entry)] & one:
            slots[_slot(entry)] = entry
    for i, row in enumerate(rows):
        total = np.uint32(0)
        for at in range(unsigned(offsets[row]), unsigned(offsets[row + 1])):
            theirs, mine = entries[at], slots[_slot(entries[at])]
            same_term = np.uint32(mine ^ theirs <= one)
            total = np.uint32(total + (mine & one) * (theirs & one) * same_term)
        scores[i] = total / _WEIGHT_ONE**2
    for entry in own:
        slots[_slot(entry)] = 0


@inline
def _keep_best(rows: Array, found: Array, ids: Array, scores: Array) -> None:
    held = 0
    for i, row in enumerate(rows):
        score = min(found[i], np.float32(1))
        if score > scores[-1]:
            held += held < len(ids)
            rank = held - 1
            while rank and scores[rank - 1] < score:
                ids[rank], scores[rank] = ids[rank - 1], scores[rank - 1]
                rank -= 1
            ids[rank], scores[rank] = row, score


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
        work: list[Callable[[], Any]] = [partial(invert, *signed), *beside]
        index = each(operator.call, work)[0]
        search, size = self._search(index, threads), len(fragments)
        drawn = np.sort(np.random.default_rng(0).permutation(size)[: max(_DECOYS, size // 4)])

        def decoys(band_of: Array) -> Search:
            sizes = np.diff(index.offsets)[drawn]
            offsets = np.r_[0, np.cumsum(sizes)].astype(index.offsets.dtype)
            entries = np.empty(offsets[-1], index.entries.dtype)
            copy_spans(index.entries, index.offsets[drawn], entries, offsets[:-1], sizes)
            dealt = deal_entries(entries, offsets, band_of)
            return self._search(invert(*dealt, offsets), threads)

        return with_chance(
            search, size, lambda: by_decoys(fragments, kinds(), search, drawn, decoys)
        )

    def _search(self, index: Index, threads: int) -> Search:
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
                search_index(queries[at], mask, index, budget, (ids[at], scores[at]))

            over_rows(answer, np.arange(len(queries) + 1), threads)
            return ids, scores

        return search

    def signatures(self, fragments: Fragments) -> tuple[Array, Array, Array]:
        """Terms, weights and their offsets by fragment."""
        parts = count_terms(fragments)
        frequency = np.zeros(TERMS, np.uint32)
        for part in parts:
            add_frequencies(part.terms, frequency)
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
            return sign_part(part, damping.astype(np.float32), frequency, idf, most)

        terms, weights, sizes = map(np.concatenate, zip(*each(sign, parts), strict=True))
        return terms, weights, np.concatenate([[0], np.cumsum(sizes)])

    @staticmethod
    def spell(text: str) -> dict[int, str]:
        """The words of a text, by the terms that stand for them in signatures."""
        return spell_terms(text)
