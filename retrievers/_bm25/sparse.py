"""The inverted index of signatures, and the search over it.

The search waits for memory more than it computes, so it asks early for what it will read, and
its arrays come from numpy, which puts large ones on huge pages, and spares numba their compiling.
"""

from typing import NamedTuple

import numpy as np

from .._protocol import Array
from .._shared.kernels import Arrays, inline, kernel, prefetch, signed, unsigned
from .terms import TERM_BITS, TERMS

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


def dealt(entries: Array, offsets: Array, band_of: Array) -> tuple[Array, Array]:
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


def search(queries: Array, allowed: Array, index: Index, reading: Reading, best: Arrays) -> None:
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
