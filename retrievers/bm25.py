"""The default retriever: BM25 in numba kernels.

Indexing a buffer and searching it take three steps, and this file has a section for each:

1. Each fragment gets a signature: its terms of highest BM25 weight, scaled to unit length. The score
   of two fragments is the cosine of their signatures, which is symmetric and compares across queries.
2. The signatures are turned into an inverted index, with one list of postings for each term.
3. A query reads a limited number of postings to find candidates, and scores the best ones in full.

A last section shuffles signatures, so that `calibration.py` can score shuffled documents.

The kernels wait for memory more than they compute. So they prefetch what they will read, and their
arrays are allocated by numpy, which puts large ones on huge pages and leaves numba less to compile.
Hot loops add conditions as 0 or 1, because a branch on them would often be mispredicted.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from retrievers.calibration import attach_calibration, calibrate_on_shuffled, cluster_by_domain
from retrievers.kernels import (
    Array,
    copy_spans,
    inline,
    join_parts,
    kernel,
    map_in_threads,
    map_over_row_ranges,
    no_alloc_helper,
    prefetch,
    signed,
    unsigned,
)
from retrievers.protocol import Fragments, RetrieverError, Search
from retrievers.terms import TERM_BITS, TERM_RANGE, TermCounts, count_terms, map_terms_to_words

# A long fragment's signature grows by one term for every so many words, up to a multiple of
# `signature_size`. This trades memory for recall.
_WORDS_PER_SIGNATURE_TERM = 8
_MAX_SIGNATURE_GROWTH = 3
# A term that only one fragment has can match nothing, so it is left out of signatures. A smaller
# buffer keeps such terms: there they are the majority, and without them chance matches look strong.
_MIN_FRAGMENTS_TO_DROP_UNIQUE_TERMS = 256
# Weights are ranked by rounding them to this many levels, which is cheaper than sorting them.
_WEIGHT_LEVELS = 256

# A query reads so many postings for each neighbour that it asks for, but fewer if it has few terms.
# Reading more finds more of the true neighbours, in proportionally more time.
_POSTINGS_PER_NEIGHBOUR = 160
_MIN_POSTINGS = 3000
_MAX_POSTINGS_PER_TERM = 64
# Of a long list, a query reads at least this many postings on each side of its own.
_MIN_SAMPLE_RADIUS = 4
# A list that is only sampled is weaker evidence than one that is read whole.
_SAMPLED_LIST_WEIGHT = 0.25
# `_find_score_floor` keeps this many maxima. More give a tighter floor, and take longer to rank.
_LANES = 256
# The size of the hash table of a query's terms. Of two terms that collide, the heavier one counts.
_QUERY_SLOTS = 4096

# Calibration shuffles this many signatures, or a quarter of the buffer if that is more. With fewer,
# the thresholds would be extrapolated further.
_MIN_SHUFFLED_FRAGMENTS = 8192

# An index entry is 32 bits: a term, followed by its weight as a fraction of `_MAX_WEIGHT`.
_WEIGHT_BITS = 32 - TERM_BITS
_MAX_WEIGHT = (1 << _WEIGHT_BITS) - 1
# The columns of `_InvertedIndex.postings`.
_FRAGMENT = 0
_WEIGHT = 1
# The columns of `_InvertedIndex.locations`.
_LIST_START = 0
_OWN_POSTING = 1
_LIST_END = 2

_CACHE_LINE = 16  # The number of four-byte values in a cache line.
_LCG_MULTIPLIER = 0x5851F42D4C957F2D  # It drives a linear congruential random number generator.


class TermSignatures(NamedTuple):
    """The signatures of fragments. Fragment i's terms are `terms[offsets[i]:offsets[i + 1]]`."""

    terms: Array
    #: The float32 weight of each term. The squares of one signature's weights add up to 1.
    weights: Array
    offsets: Array


class _InvertedIndex(NamedTuple):
    """Signatures and their posting lists. Fragment i's signature is `entries[offsets[i]:offsets[i + 1]]`."""

    #: Each entry is a term, with its rounded weight in the low bits.
    entries: Array
    offsets: Array
    #: Rows of a fragment's number and the bits of its float32 weight. The rows of one term are
    #: consecutive and sorted by fragment, and form that term's posting list.
    postings: Array
    #: For each entry, three positions in `postings`: where its term's list starts, where the entry's
    #: own posting is, and where the list ends.
    locations: Array


class _PostingBudget(NamedTuple):
    """How many postings a query may read: in total, and on average for each of its terms."""

    total: int
    per_term: int


@dataclass(frozen=True, kw_only=True)
class BM25Retriever:
    """A retriever that scores two fragments by the cosine of their BM25 term weights.

    `k1` and `b` are BM25's usual parameters. `signature_size` is how many terms a fragment keeps.
    None switches all pruning off, which is exact, but takes time quadratic in the buffer's size.
    A pair is related if it scores above `threshold`, which by default is calibrated for each buffer.
    """

    name: ClassVar[str] = "bm25"
    extra_bytes: ClassVar[int] = 0
    usual_threshold: ClassVar[float] = 0.3

    k1: float = 0.9
    b: float = 0.75
    signature_size: int | None = 128
    threshold: float | None = None

    def __post_init__(self) -> None:
        is_size_valid = self.signature_size is None or self.signature_size >= 1
        if not (self.k1 >= 0 and 0 <= self.b <= 1 and is_size_valid):
            raise RetrieverError(
                "BM25 needs k1 >= 0, b from 0 to 1, and a positive signature_size."
            )

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments, and return the function that searches them."""
        signatures = self.signatures(fragments)
        get_domains = cache(partial(cluster_by_domain, fragments))

        # Building the index takes one core. In a large buffer, another core meanwhile finds the
        # domains that calibration will ask for.
        tasks: list[Callable[[], Any]] = [partial(_build_index, signatures)]
        is_large = len(fragments) > _MIN_SHUFFLED_FRAGMENTS
        if is_large and fragments.threads > 1 and self.threshold is None:
            tasks.append(get_domains)
        index = map_in_threads(operator.call, tasks)[0]
        search = self._make_search(index, fragments.threads)

        def calibrate() -> Array:
            sample_size = max(_MIN_SHUFFLED_FRAGMENTS, len(fragments) // 4)
            sample = np.sort(np.random.default_rng(0).permutation(len(fragments))[:sample_size])

            def index_shuffled(stratum_of: Array) -> Search:
                shuffled_index = _build_index(_shuffle_signatures(index, sample, stratum_of))
                return self._make_search(shuffled_index, fragments.threads)

            return calibrate_on_shuffled(fragments, get_domains(), search, sample, index_shuffled)

        return attach_calibration(search, len(fragments), calibrate)

    def signatures(self, fragments: Fragments) -> TermSignatures:
        """Return each fragment's terms of highest BM25 weight, with weights scaled to unit length."""
        parts = count_terms(fragments)
        document_frequency = np.zeros(TERM_RANGE, np.uint32)
        for part in parts:
            _add_document_frequencies(part.terms, document_frequency)
        idf = compute_idf_table(len(fragments)).astype(np.float32)
        if self.signature_size and len(fragments) >= _MIN_FRAGMENTS_TO_DROP_UNIQUE_TERMS:
            idf[1] = 0
        word_count = sum(int(part.lengths.sum()) for part in parts)
        mean_length = max(word_count, 1) / max(len(fragments), 1)
        base_size = self.signature_size or TERM_RANGE

        def select_terms(part: TermCounts) -> tuple[Array, Array, Array]:
            saturation = self.k1 * (1 - self.b + self.b * part.lengths / mean_length)
            max_sizes = part.lengths // _WORDS_PER_SIGNATURE_TERM
            max_sizes = np.clip(max_sizes, base_size, base_size * _MAX_SIGNATURE_GROWTH)
            weighting = _Bm25Weighting(document_frequency, idf, saturation.astype(np.float32))
            return _select_heaviest_terms(part, weighting, max_sizes)

        terms, weights, sizes = zip(*map_in_threads(select_terms, parts), strict=True)
        offsets = np.r_[0, np.cumsum(np.concatenate(sizes))]
        return TermSignatures(join_parts(terms), join_parts(weights), offsets)

    @staticmethod
    def spell(text: str) -> dict[int, str]:
        """Return the words of a text, keyed by the terms that stand for them in signatures."""
        return map_terms_to_words(text)

    def _make_search(self, index: _InvertedIndex, threads: int) -> Search:
        """Return the search function of an index. It divides the queries among the threads."""
        size = len(index.offsets) - 1

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            queries = np.array(queries, np.int64)
            mask = np.ones(size, bool) if allowed is None else np.array(allowed, bool)
            if k < 1 or mask.shape != (size,) or not ((queries >= 0) & (queries < size)).all():
                raise IndexError(
                    f"The arguments do not fit an index of {size} fragments. Each query must be a "
                    "fragment's number, k must be at least 1, and `allowed` must have one entry "
                    "for each fragment."
                )
            ids = np.full((len(queries), k), -1, np.int32)
            scores = np.zeros(ids.shape, np.float32)
            budget = self._choose_budget(index, k)

            def search_range(first: int, stop: int) -> None:
                rows = slice(first, stop)
                scratch = _allocate_search_scratch(index, queries[rows], mask, budget)
                _search(index, queries[rows], budget, scratch, ids[rows], scores[rows])

            map_over_row_ranges(search_range, np.arange(len(queries) + 1), threads)
            return ids, scores

        return search

    def _choose_budget(self, index: _InvertedIndex, k: int) -> _PostingBudget:
        """Return how many postings a query for k neighbours may read. Without pruning, it is all."""
        if self.signature_size is None:
            return _PostingBudget(total=len(index.entries), per_term=len(index.entries))
        total = max(_POSTINGS_PER_NEIGHBOUR * k, _MIN_POSTINGS)
        return _PostingBudget(total, per_term=_MAX_POSTINGS_PER_TERM)


# Step 1: signatures


class _Bm25Weighting(NamedTuple):
    """The parts of a term's weight, `idf[document_frequency[term]] * count / (count + saturation)`."""

    #: For each term, how many fragments have it.
    document_frequency: Array
    idf: Array
    #: For each fragment, BM25's `k1 * (1 - b + b * length / mean_length)`.
    saturation: Array


def compute_idf_table(fragment_count: int) -> Array:
    """Return the idf for each document frequency. It is Lucene's, which is never negative."""
    frequency = np.arange(fragment_count + 1)
    return np.asarray(np.log1p((fragment_count - frequency + 0.5) / (frequency + 0.5)))


@kernel
def _add_document_frequencies(terms: Array, document_frequency: Array) -> None:
    for term in terms:
        document_frequency[term] += 1


def _select_heaviest_terms(
    counted: TermCounts, weighting: _Bm25Weighting, max_sizes: Array
) -> tuple[Array, Array, Array]:
    """Return the fragments' signatures as flat terms, flat weights, and the size of each signature.

    Fragment i keeps at most `max_sizes[i]` terms. A term whose idf is 0 is left out.
    """
    distinct_counts = np.diff(counted.offsets)
    capacity = np.minimum(distinct_counts, max_sizes).sum()
    terms = np.empty(capacity, np.uint32)
    weights = np.empty(capacity, np.float32)
    sizes = np.zeros_like(distinct_counts)

    longest = distinct_counts.max(initial=0)
    scratch = (
        np.empty(longest, np.float32),
        np.empty(longest, np.uint8),
        np.empty(longest + 1, np.uint32),
    )
    level_scale = np.float32((_WEIGHT_LEVELS - 2) / float(weighting.idf.max()))
    end = _write_signatures(
        counted, weighting, max_sizes, level_scale, scratch, terms, weights, sizes
    )
    return terms[:end], weights[:end], sizes


@kernel
def _write_signatures(
    counted: TermCounts,
    weighting: _Bm25Weighting,
    max_sizes: Array,
    level_scale: np.float32,
    scratch: tuple[Array, Array, Array],
    signature_terms: Array,
    signature_weights: Array,
    sizes: Array,
) -> int:
    """Fill the last three arrays with the fragments' signatures, and return the number of terms.

    A weight times `level_scale` is its level. Each step has its own loop, so it can be vectorized.
    """
    all_terms, all_counts, offsets, _ = counted
    document_frequency, idf, saturations = weighting
    weights, levels, chosen = scratch
    end = 0
    for fragment in range(len(sizes)):
        terms = all_terms[offsets[fragment] : offsets[fragment + 1]]
        counts = all_counts[offsets[fragment] : offsets[fragment + 1]]
        saturation = saturations[fragment]
        for i in range(len(terms)):
            weights[i] = idf[document_frequency[terms[i]]]
        for i in range(len(terms)):
            count = np.float32(counts[i])
            weights[i] *= count / (count + saturation)
            # Only a weight of 0 gets the level 0.
            levels[i] = np.int32(weights[i] * level_scale) + np.int32(weights[i] > 0)

        size = _choose_highest_levels(levels[: len(terms)], max_sizes[fragment], chosen)
        sizes[fragment] = size

        sum_of_squares = 0.0
        for i in chosen[:size]:
            sum_of_squares += weights[i] * weights[i]
        inverse_norm = np.float32(1 / np.sqrt(sum_of_squares))
        for i in chosen[:size]:
            signature_terms[unsigned(end)] = terms[i]
            signature_weights[unsigned(end)] = weights[i] * inverse_norm
            end += 1
    return end


@inline
def _choose_highest_levels(levels: Array, max_size: int, chosen: Array) -> int:
    """Write the positions of the `max_size` highest levels to `chosen`, and return their number.

    The positions ascend. The level 0 is never chosen, and of equal levels the earlier ones are.
    """
    cutoff = 0  # The lowest level that is chosen, found by bisection.
    if len(levels) > max_size:
        step = _WEIGHT_LEVELS // 2
        while step > 0:
            if _count_at_least(levels, cutoff + step) >= max_size:
                cutoff += step
            step //= 2
    cutoff = max(cutoff, 1)

    places_for_ties = max_size
    if cutoff < _WEIGHT_LEVELS - 1:
        places_for_ties -= _count_at_least(levels, cutoff + 1)
    size = unsigned(0)
    for i in range(len(levels)):
        is_tie = levels[i] == cutoff
        is_chosen = (levels[i] > cutoff) | (is_tie & (places_for_ties > 0))
        chosen[size] = i  # It is overwritten next time, unless it is chosen.
        size += unsigned(is_chosen)
        places_for_ties -= signed(is_tie)
    return size


@inline
def _count_at_least(levels: Array, level: int) -> int:
    count = np.int32(0)  # Narrow types let the processor compare more levels at once.
    for i in range(len(levels)):
        count = np.int32(count + np.int32(levels[i] >= np.uint8(level)))
    return signed(count)


# Step 2: the inverted index


def _build_index(signatures: TermSignatures) -> _InvertedIndex:
    entry_count = len(signatures.terms)
    index = _InvertedIndex(
        entries=np.empty(entry_count, np.uint32),
        offsets=signatures.offsets,
        postings=np.empty((entry_count, 2), np.uint32),
        locations=np.empty((entry_count, 3), np.uint32),
    )
    _fill_index(signatures.terms, signatures.weights, np.zeros(TERM_RANGE, np.uint32), index)
    return index


@kernel
def _fill_index(terms: Array, weights: Array, list_of_term: Array, index: _InvertedIndex) -> None:
    """Fill an index from the signatures' terms and weights, by a counting sort of the entries by term.

    `list_of_term` is scratch space with one zero for each possible term.
    """
    entries, offsets, postings, locations = index

    # Number the lists from 1 as their terms are met, so that a small buffer touches little memory.
    # Until the lists' starts are known, that column of `locations` holds each entry's list number.
    list_count = 0
    for entry, term in enumerate(terms):
        prefetch(list_of_term, terms[min(entry + _CACHE_LINE, len(terms) - 1)])
        known_number = list_of_term[term]
        list_count += signed(known_number == 0)
        new_number = known_number if known_number else list_count
        list_of_term[term] = new_number
        locations[entry, _LIST_START] = new_number
        entries[entry] = (term << _WEIGHT_BITS) | signed(weights[entry] * _MAX_WEIGHT + 0.5)

    # Count the postings of each list, which also gives each entry its place within its list.
    list_sizes = np.zeros(len(terms) + 1, np.uint32)
    for entry in range(len(terms)):
        list_number = locations[entry, _LIST_START]
        locations[entry, _OWN_POSTING] = list_sizes[list_number]
        list_sizes[list_number] += 1

    # Lay the lists end to end.
    list_ends = np.cumsum(list_sizes[: list_count + 1]).astype(np.uint32)
    for entry in range(len(terms)):
        list_number = locations[entry, _LIST_START]
        list_start = list_ends[list_number - np.uint32(1)]
        locations[entry, _LIST_START] = list_start
        locations[entry, _OWN_POSTING] += list_start
        locations[entry, _LIST_END] = list_ends[list_number]

    weight_bits = weights.view(np.uint32)
    for fragment in range(len(offsets) - 1):
        for entry in range(unsigned(offsets[fragment]), unsigned(offsets[fragment + 1])):
            posting = locations[entry, _OWN_POSTING]
            postings[posting, _FRAGMENT] = fragment
            postings[posting, _WEIGHT] = weight_bits[entry]


# Step 3: searching


class _SearchScratch(NamedTuple):
    """The working arrays of one thread, which `_search` reuses for every query."""

    #: The index's postings viewed as float32, to read their weights.
    posting_weights: Array
    #: Each fragment's score so far. Between queries it is 0, or minus infinity if it is not allowed.
    totals: Array
    #: For each term of the query: the range of postings to read, and the factor for their weights.
    read_starts: Array
    read_stops: Array
    term_factors: Array
    #: The fragments that the postings name, and their scores, also viewed as int32.
    candidates: Array
    candidate_scores: Array
    candidate_score_bits: Array
    lane_maxima: Array
    #: A hash table of the query's entries. Between queries it is all zeros.
    query_slots: Array


def _allocate_search_scratch(
    index: _InvertedIndex, queries: Array, allowed: Array, budget: _PostingBudget
) -> _SearchScratch:
    max_terms = int((index.offsets[queries + 1] - index.offsets[queries]).max(initial=0))
    # The samples of long lists come on top of the budget, and `_find_score_floor` adds padding.
    max_sampled = budget.total // 2 + 2 * _MIN_SAMPLE_RADIUS * max_terms
    capacity = budget.total + max_sampled + _LANES
    candidate_scores = np.empty(capacity, np.float32)
    return _SearchScratch(
        posting_weights=index.postings.view(np.float32),
        totals=np.where(allowed, np.float32(0), np.float32(-np.inf)),
        read_starts=np.empty(max_terms, np.uint32),
        read_stops=np.empty(max_terms, np.uint32),
        term_factors=np.empty(max_terms, np.float32),
        candidates=np.empty(capacity, np.uint32),
        candidate_scores=candidate_scores,
        candidate_score_bits=candidate_scores.view(np.int32),
        lane_maxima=np.empty(_LANES, np.int32),
        query_slots=np.zeros(_QUERY_SLOTS, np.uint32),
    )


@kernel
def _search(
    index: _InvertedIndex,
    queries: Array,
    budget: _PostingBudget,
    scratch: _SearchScratch,
    ids: Array,
    scores: Array,
) -> None:
    """Fill `ids` and `scores`, of shape [queries, k], with each query's best allowed neighbours.

    The postings that a query reads name its candidates, and give them partial scores. Unless those
    were all its postings, a shortlist of the best candidates is then scored by whole signatures.
    """
    k = ids.shape[1]
    shortlist_size = k + k // 4 + 4
    for row, query in enumerate(queries):
        start = index.offsets[query]
        stop = index.offsets[query + 1]
        term_count = stop - start
        max_postings = min(budget.total, budget.per_term * term_count)

        reads_everything = _choose_postings(index.locations[start:stop], max_postings, scratch)
        candidate_count = _score_postings(index.postings, query, term_count, scratch)
        shortlist_count = _shortlist_candidates(index, candidate_count, shortlist_size, scratch)
        if not reads_everything:
            _rescore_shortlist(index, query, shortlist_count, scratch)
        shortlist = scratch.candidates[:shortlist_count]
        _keep_best(shortlist, scratch.candidate_scores, ids[row], scores[row])


@no_alloc_helper
def _choose_postings(locations: Array, max_postings: int, scratch: _SearchScratch) -> bool:
    """Set the range of postings to read, and its factor, for each term of a query, in `scratch`.

    The shortest lists are read whole, as far as `max_postings` allows. Of a longer list, only the
    postings around the query's own are read. That finds neighbours for a fragment made of common
    terms, without making a few fragments everybody's neighbours. Return whether all lists are whole.
    """
    term_count = len(locations)
    list_lengths = scratch.read_stops[:term_count]  # This borrows the array until it is filled.
    for term in range(term_count):
        list_lengths[term] = locations[term, _LIST_END] - locations[term, _LIST_START]
    max_whole_length = max_postings
    while max_whole_length > 1 and _sum_short_lists(list_lengths, max_whole_length) > max_postings:
        max_whole_length = max_whole_length * 3 // 4
    sample_radius = max(_MIN_SAMPLE_RADIUS, max_postings // (4 * term_count + 1))

    reads_everything = True
    for term in range(term_count):
        is_sampled = list_lengths[term] > max_whole_length
        reads_everything &= not is_sampled
        radius = sample_radius if is_sampled else max_whole_length
        own_posting = signed(locations[term, _OWN_POSTING])
        start = max(signed(locations[term, _LIST_START]), own_posting - radius)
        scratch.read_starts[term] = start
        scratch.read_stops[term] = min(signed(locations[term, _LIST_END]), own_posting + radius)
        scratch.term_factors[term] = _SAMPLED_LIST_WEIGHT if is_sampled else 1
        for line in range(3):
            prefetch(scratch.posting_weights, 2 * start + line * _CACHE_LINE)
    # The query's own weights are read in a second loop, which gives the prefetches time to arrive.
    for term in range(term_count):
        scratch.term_factors[term] *= scratch.posting_weights[
            locations[term, _OWN_POSTING], _WEIGHT
        ]
    return reads_everything


@inline
def _sum_short_lists(list_lengths: Array, max_length: int) -> int:
    """Return the total length of the lists that are at most `max_length` long."""
    total = 0
    for i in range(len(list_lengths)):
        total += list_lengths[i] * signed(list_lengths[i] <= max_length)
    return total


@no_alloc_helper
def _score_postings(postings: Array, query: int, term_count: int, scratch: _SearchScratch) -> int:
    """Read the chosen postings into the candidates and their partial scores. Return their number.

    There is one candidate for each posting. Repeats, the query itself and fragments that are not
    allowed get a score of 0 or less.
    """
    totals = scratch.totals
    candidates = scratch.candidates
    count = unsigned(0)
    for term in range(term_count):
        factor = scratch.term_factors[term]
        start = unsigned(scratch.read_starts[term])
        stop = unsigned(scratch.read_stops[term])
        for posting in range(start, stop):
            fragment = postings[posting, _FRAGMENT]
            candidates[count] = fragment
            totals[fragment] += factor * scratch.posting_weights[posting, _WEIGHT]
            count += unsigned(1)

    # Taking a total resets it to 0, or leaves it at minus infinity. So a repeat finds nothing there.
    totals[query] = min(totals[query], 0)
    for i in range(count):
        total = totals[candidates[i]]
        scratch.candidate_scores[i] = total
        totals[candidates[i]] = min(total, np.float32(0))
    return signed(count)


@no_alloc_helper
def _shortlist_candidates(
    index: _InvertedIndex, candidate_count: int, wanted: int, scratch: _SearchScratch
) -> int:
    """Move the `wanted` best candidates, and a few more, to the front. Return how many were moved.

    Their signatures are prefetched, since they are about to be rescored.
    """
    score_bits = scratch.candidate_score_bits
    floor = _find_score_floor(score_bits, candidate_count, wanted, scratch.lane_maxima)
    kept = 0
    for i in range(candidate_count):
        # Very many candidates may tie at the floor, so those are taken only while there is room.
        if score_bits[i] >= floor and (kept < 2 * wanted or score_bits[i] > floor):
            fragment = scratch.candidates[i]
            scratch.candidates[kept] = fragment
            scratch.candidate_scores[kept] = scratch.candidate_scores[i]
            kept += 1
            for entry in range(index.offsets[fragment], index.offsets[fragment + 1], _CACHE_LINE):
                prefetch(index.entries, entry)
    return kept


@inline
def _find_score_floor(score_bits: Array, count: int, wanted: int, lane_maxima: Array) -> int:
    """Return a positive value that the `wanted` highest of `score_bits[:count]` reach, and few others.

    The scores are float32 viewed as int32, which keeps the order of positive ones. Score i belongs
    to lane `i % _LANES`. The result is the `wanted`-th highest of the lanes' maxima, which can be
    found without branches.
    """
    score_bits[count : count + _LANES] = 0
    lane_maxima[:] = 0
    for first in range(0, count, _LANES):
        block = score_bits[first : first + _LANES]
        for lane in range(len(block)):
            lane_maxima[lane] = max(lane_maxima[lane], block[lane])

    # Build the floor from its highest bit down. A bit stays set if enough lanes still reach it.
    floor = 0
    used_lanes = lane_maxima[:count]
    if count > wanted:
        for bit in range(29, -1, -1):
            trial = np.int32(floor | (1 << bit))
            lanes_reaching = np.int32(0)
            for lane in range(len(used_lanes)):
                lanes_reaching = np.int32(lanes_reaching + np.int32(used_lanes[lane] >= trial))
            if lanes_reaching >= wanted:
                floor = signed(trial)
    return max(floor, 1)


@no_alloc_helper
def _rescore_shortlist(
    index: _InvertedIndex, query: int, count: int, scratch: _SearchScratch
) -> None:
    """Score the first `count` candidates by the dot product of their whole signature and the query's."""
    entries = index.entries
    offsets = index.offsets
    slots = scratch.query_slots
    weight_mask = np.uint32(_MAX_WEIGHT)
    query_entries = entries[offsets[query] : offsets[query + 1]]
    for entry in query_entries:
        if (entry & weight_mask) > (slots[_get_slot(entry)] & weight_mask):
            slots[_get_slot(entry)] = entry

    for i, fragment in enumerate(scratch.candidates[:count]):
        total = np.uint32(0)
        for position in range(unsigned(offsets[fragment]), unsigned(offsets[fragment + 1])):
            candidate_entry = entries[position]
            query_entry = slots[_get_slot(candidate_entry)]
            # Two entries have the same term if they differ only in their weight bits.
            is_same_term = np.uint32((query_entry ^ candidate_entry) <= weight_mask)
            product = (query_entry & weight_mask) * (candidate_entry & weight_mask)
            total = np.uint32(total + product * is_same_term)
        scratch.candidate_scores[i] = total / _MAX_WEIGHT**2

    for entry in query_entries:
        slots[_get_slot(entry)] = 0


@inline
def _get_slot(entry: np.uint32) -> np.uint32:
    """Return an entry's slot in the hash table of the query's terms: the low bits of its term."""
    return (entry >> np.uint32(_WEIGHT_BITS)) & np.uint32(_QUERY_SLOTS - 1)


@no_alloc_helper
def _keep_best(candidates: Array, candidate_scores: Array, ids: Array, scores: Array) -> None:
    """Insertion-sort the best candidates into `ids` and `scores`, which start out as -1 and 0."""
    filled = 0
    for i, fragment in enumerate(candidates):
        score = min(candidate_scores[i], np.float32(1))
        if score > scores[-1]:
            filled = min(filled + 1, len(ids))
            rank = filled - 1
            while rank > 0 and scores[rank - 1] < score:
                ids[rank] = ids[rank - 1]
                scores[rank] = scores[rank - 1]
                rank -= 1
            ids[rank] = fragment
            scores[rank] = score


# Shuffled signatures, for calibration


def _shuffle_signatures(index: _InvertedIndex, sample: Array, stratum_of: Array) -> TermSignatures:
    """Return the signatures of the fragments in `sample`, with their terms shuffled among them.

    `stratum_of[i]` is the stratum of `sample[i]`. Terms move only within a stratum, and every
    signature keeps its size.
    """
    sizes = np.diff(index.offsets)[sample]
    offsets = np.r_[0, np.cumsum(sizes)].astype(index.offsets.dtype)
    entries = np.empty(offsets[-1], index.entries.dtype)
    copy_spans(index.entries, index.offsets[sample], entries, offsets[:-1], sizes)

    terms = np.empty(len(entries), np.uint32)
    weights = np.empty(len(entries), np.float32)
    pool = np.empty(len(entries), np.uint64)
    for stratum in range(stratum_of.max() + 1):
        fragments = np.flatnonzero(stratum_of == stratum)
        _shuffle_stratum(entries, offsets, fragments, pool, terms, weights)
    return TermSignatures(terms, weights, offsets)


@kernel
def _shuffle_stratum(
    entries: Array, offsets: Array, fragments: Array, pool: Array, terms: Array, weights: Array
) -> None:
    """Shuffle the entries of `fragments` among them, and write the result to `terms` and `weights`."""
    _shuffle_into_pool(entries, offsets, fragments, pool)
    taken = 0
    for fragment in fragments:
        start = unsigned(offsets[fragment])
        stop = unsigned(offsets[fragment + 1])
        sum_of_squares = 0.0
        for position in range(start, stop):
            item = signed(pool[unsigned(taken)])
            taken += 1
            old_signature_size = item >> 32
            entry = item & 0xFFFFFFFF
            terms[position] = entry >> _WEIGHT_BITS
            # The square root makes weights from signatures of different sizes comparable.
            weights[position] = np.sqrt(old_signature_size) * max(entry & _MAX_WEIGHT, 1)
            sum_of_squares += weights[position] * weights[position]
        for position in range(start, stop):
            weights[position] /= np.sqrt(sum_of_squares)


@inline
def _shuffle_into_pool(entries: Array, offsets: Array, fragments: Array, pool: Array) -> None:
    """Put the entries of `fragments` in `pool`, in the order of an inside-out Fisher-Yates shuffle.

    An item of the pool holds an entry in its low 32 bits, and the size of that entry's signature in
    its high ones, so that a swap is one memory access.
    """
    state = 1
    # A second generator runs ahead of the first, to tell which item to prefetch.
    future_state = 1
    for _ in range(_CACHE_LINE):
        future_state = future_state * _LCG_MULTIPLIER + 1
    count = 0
    for fragment in fragments:
        size_bits = np.uint64(offsets[fragment + 1] - offsets[fragment]) << np.uint64(32)
        for position in range(offsets[fragment], offsets[fragment + 1]):
            count += 1
            state = state * _LCG_MULTIPLIER + 1
            future_state = future_state * _LCG_MULTIPLIER + 1
            prefetch(pool, _draw_below(future_state, count + _CACHE_LINE))
            other = unsigned(_draw_below(state, count))
            pool[unsigned(count - 1)] = pool[other]
            pool[other] = size_bits | np.uint64(entries[position])


@inline
def _draw_below(state: int, limit: int) -> int:
    """Turn the high 31 bits of a random generator's state into a number in `range(limit)`."""
    return (((state >> 33) & 0x7FFFFFFF) * limit) >> 31
