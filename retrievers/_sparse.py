"""Kernels of the BM25 index: short signatures, their inverted lists, and the search over them."""

import numpy as np

from ._jit import kernel, signed
from ._protocol import Array

_LEVELS = 256  # weights are ranked on a histogram, which is cheaper than sorting them


@kernel
def add_frequencies(terms: Array, frequency: Array) -> None:
    for term in terms:
        frequency[term] += 1


@kernel
def sign(terms: Array, counts: Array, offsets: Array, damping: Array, frequency: Array, idf: Array,
         k1: float, size: int, min_frequency: int) -> tuple[Array, Array, Array]:  # fmt: skip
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
def invert(terms: Array, weights: Array, offsets: Array, vocabulary: int,
           reach: int) -> tuple[Array, Array, Array]:  # fmt: skip
    """Posting lists, and for each signature entry the stretch of its list that a query reads.

    A long list is read only within `reach` places of the query itself. That bounds the cost of
    a common term without making a few fragments everybody's neighbour.
    """
    # Lists are numbered as they are met, so that a small buffer touches little memory.
    number_of, lists = np.zeros(vocabulary, np.uint32), np.empty(len(terms), np.uint32)
    starts, count = np.zeros(len(terms) + 2, np.int32), 0
    for entry in range(len(terms)):
        known = number_of[terms[entry]]
        count += known == 0
        lists[entry] = number_of[terms[entry]] = known if known else count
        starts[lists[entry] + 1] += 1
    starts = np.cumsum(starts[: count + 2]).astype(np.int32)
    filled = starts.copy()
    rows, values = np.empty(len(terms), np.uint32), np.empty(len(terms), np.float32)
    stretches = np.empty((len(terms), 2), np.uint32)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            term = lists[entry]
            place = filled[term]
            filled[term] += 1
            rows[place], values[place] = row, weights[entry]
            first = max(starts[term], min(place - reach, starts[term + 1] - 2 * reach))
            stretches[entry, 0] = first
            stretches[entry, 1] = min(starts[term + 1], first + 2 * reach)
    return rows, values, stretches


@kernel
def search(queries: Array, allowed: Array, weights: Array, offsets: Array, rows: Array,
           values: Array, stretches: Array, ids: Array, scores: Array) -> None:  # fmt: skip
    """Fill ids and scores with each query's best allowed rows by dot product."""
    k = ids.shape[1]
    totals = np.zeros(len(allowed), np.float32)
    touched = np.empty(len(allowed) + 1, np.uint32)
    found = np.empty(len(allowed) + 1, np.float32)
    histogram = np.empty(2048, np.int32)
    bits = found.view(np.uint32)
    for q in range(len(queries)):
        query, n = queries[q], np.uint64(0)
        for entry in range(offsets[query], offsets[query + 1]):
            weight = weights[entry]
            for place in range(np.uint64(stretches[entry, 0]), np.uint64(stretches[entry, 1])):
                row = rows[place]
                total = totals[row]
                touched[n] = row
                n += np.uint64(total == 0)
                totals[row] = total + weight * values[place]
        totals[query] = 0
        # The leading bits of a positive float rank it: they give a floor for the best k.
        histogram[:] = 0
        for i in range(n):
            row = touched[i]
            found[i], totals[row] = min(totals[row], np.float32(1)) * allowed[row], 0
            histogram[bits[i] >> 19] += 1
        floor, above = len(histogram), 0
        while floor > 1 and above < k:
            floor -= 1
            above += histogram[floor]
        held = 0
        for i in range(n):
            if bits[i] >> 19 < floor or (held == k and found[i] <= scores[q, k - 1]):
                continue
            held += held < k
            slot = held - 1
            while slot and scores[q, slot - 1] < found[i]:
                ids[q, slot], scores[q, slot] = ids[q, slot - 1], scores[q, slot - 1]
                slot -= 1
            ids[q, slot], scores[q, slot] = touched[i], found[i]
