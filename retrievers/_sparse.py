"""Kernels of the BM25 index: short signatures, their inverted lists, and the search over them."""

import numpy as np

from ._jit import inline, kernel, signed
from ._protocol import Array

_LEVELS = 256  # weights are ranked on a histogram, which is cheaper than sorting them


_SLOTS = 4096  # a query's terms, by their low bits; of two that collide, the heavier counts
_REACH = 4
_GLIMPSED = 0.25  # a glimpse of a long list is weak evidence beside a whole short one


@kernel
def add_frequencies(terms: Array, frequency: Array) -> None:
    for term in terms:
        frequency[term] += 1


@kernel
def sign(
    terms: Array,
    counts: Array,
    offsets: Array,
    damping: Array,
    frequency: Array,
    idf: Array,
    k1: float,
    size: int,
    min_frequency: int,
) -> tuple[Array, Array, Array]:
    """Each row's `size` heaviest terms with unit-length BM25 weights, and how many each row has."""
    rows = len(offsets) - 1
    capacity = min(len(terms), rows * size) + 1
    kept_terms, kept_weights = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
    sizes = np.zeros(rows, np.int64)
    longest = np.max(offsets[1:] - offsets[:-1]) if rows else 0
    weights, levels = np.empty(longest, np.float32), np.empty(longest, np.uint8)
    histogram = np.empty(_LEVELS, np.int64)
    scale = np.float32((_LEVELS - 2) / ((k1 + 1) * idf.max()))
    end = 0
    for row in range(rows):
        first, n = offsets[row], offsets[row + 1] - offsets[row]
        histogram[:] = 0
        for i in range(n):
            seen_in, count = frequency[terms[first + i]], np.float32(counts[first + i])
            weights[i] = idf[seen_in] * count * np.float32(k1 + 1) / (count + damping[row])
            levels[i] = (1 + signed(weights[i] * scale)) * (seen_in >= min_frequency)
            histogram[levels[i]] += 1
        cutoff, ties = _LEVELS - 1, size
        while cutoff > 1 and histogram[cutoff] < ties:
            cutoff, ties = cutoff - 1, ties - histogram[cutoff]
        start = end
        for i in range(n):
            tie = levels[i] == cutoff
            kept_terms[end], kept_weights[end] = terms[first + i], weights[i]
            end += (levels[i] > cutoff) | (tie & (ties > 0))
            ties -= tie
        total = 0.0
        for i in range(start, end):
            total += kept_weights[i] ** 2
        for i in range(start, end):
            kept_weights[i] /= np.sqrt(total)
        sizes[row] = end - start
    return kept_terms[:end], kept_weights[:end], sizes


@kernel
def invert(
    terms: Array, weights: Array, offsets: Array, vocabulary: int
) -> tuple[Array, Array, Array]:
    """Posting lists as rows and values; and for each entry its list's start, its place, its list's end."""
    # Lists are numbered as they are met, so that a small buffer touches little memory.
    number_of, stretches = np.zeros(vocabulary, np.uint32), np.empty((len(terms), 3), np.uint32)
    sizes, count = np.zeros(len(terms) + 1, np.uint32), 0
    for entry in range(len(terms)):
        known = number_of[terms[entry]]
        count += known == 0
        number_of[terms[entry]] = stretches[entry, 0] = known if known else count
        stretches[entry, 1] = sizes[stretches[entry, 0]]
        sizes[stretches[entry, 0]] += 1
    ends = np.cumsum(sizes[: count + 1]).astype(np.uint32)
    rows, values = np.empty(len(terms), np.uint32), np.empty(len(terms), np.float32)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            number = stretches[entry, 0]
            stretches[entry, 0], stretches[entry, 2] = ends[number - 1], ends[number]
            stretches[entry, 1] += stretches[entry, 0]
            rows[stretches[entry, 1]], values[stretches[entry, 1]] = row, weights[entry]
    return rows, values, stretches


@inline
def _longest_list(stretches: Array, first: int, stop: int, budget: int) -> int:
    """The length up to which a query's lists can all be read within the budget."""
    longest = budget
    while longest > 1:
        cost = 0
        for entry in range(first, stop):
            length = signed(stretches[entry, 2]) - stretches[entry, 0]
            cost += length * (length <= longest)
        if cost <= budget:
            break
        longest = longest * 3 // 4
    return longest


@kernel
def search(
    queries: Array,
    allowed: Array,
    terms: Array,
    weights: Array,
    offsets: Array,
    rows: Array,
    values: Array,
    stretches: Array,
    most: int,
    per_term: int,
    candidates: int,
    ids: Array,
    scores: Array,
) -> None:
    """Fill ids and scores with each query's best allowed rows by dot product.

    The short posting lists, up to `most` entries and `per_term` a term, name candidates, and the best of those
    are then scored in full. Of a long list only the query's surroundings are read, which finds
    company for a fragment made of common terms without making a few rows everybody's neighbours.
    """
    k = ids.shape[1]
    totals = np.zeros(len(allowed), np.float32)
    touched, found = np.empty(len(allowed) + 1, np.uint32), np.empty(len(allowed) + 1, np.float32)
    histogram, bits = np.empty(1024, np.int32), found.view(np.uint32)
    slot_terms, slot_weights = np.zeros(_SLOTS, np.uint32), np.zeros(_SLOTS, np.float32)
    for q in range(len(queries)):
        query, n, complete = queries[q], np.uint64(0), True
        own_first, own_stop = offsets[query], offsets[query + 1]
        budget = min(most, per_term * (own_stop - own_first))
        longest = _longest_list(stretches, own_first, own_stop, budget)
        reach = max(_REACH, budget // (4 * (own_stop - own_first) + 1))
        for entry in range(own_first, own_stop):
            first = signed(stretches[entry, 0])
            place = signed(stretches[entry, 1])
            stop = signed(stretches[entry, 2])
            weight = weights[entry]
            if stop - first > longest:
                first, stop, complete = max(first, place - reach), min(stop, place + reach), False
                weight *= np.float32(_GLIMPSED)
            for at in range(np.uint64(first), np.uint64(stop)):
                row = rows[at]
                total = totals[row]
                touched[n] = row
                n += np.uint64(total == 0)
                totals[row] = total + weight * values[at]
        totals[query] = 0

        # The leading bits of a positive float rank it: they give a floor for the best candidates.
        histogram[:] = 0
        for i in range(n):
            row = touched[i]
            found[i], totals[row] = min(totals[row], np.float32(1)) * allowed[row], 0
            histogram[bits[i] >> 20] += 1
        floor, above = len(histogram), 0
        while floor > 1 and above < candidates:
            floor -= 1
            above += histogram[floor]
        ties = candidates + candidates // 4 - (above - histogram[floor])

        for entry in range(own_first, own_stop):
            slot = terms[entry] & (_SLOTS - 1)
            if weights[entry] > slot_weights[slot]:
                slot_terms[slot], slot_weights[slot] = terms[entry], weights[entry]
        held = 0
        for i in range(n):
            if bits[i] >> 20 < floor:
                continue
            row, score = touched[i], found[i]
            if not complete:
                ties -= bits[i] >> 20 == floor
                if ties < 0 and bits[i] >> 20 == floor:
                    continue
                score = np.float32(0)
                for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                    place_of = terms[at] & np.uint32(_SLOTS - 1)
                    score += (
                        slot_weights[place_of]
                        * weights[at]
                        * np.float32(slot_terms[place_of] == terms[at])
                    )
                score = min(score, np.float32(1))
            if score > scores[q, k - 1]:
                held += held < k
                rank = held - 1
                while rank and scores[q, rank - 1] < score:
                    ids[q, rank], scores[q, rank] = ids[q, rank - 1], scores[q, rank - 1]
                    rank -= 1
                ids[q, rank], scores[q, rank] = row, score
        for entry in range(own_first, own_stop):
            slot_weights[terms[entry] & (_SLOTS - 1)] = 0
