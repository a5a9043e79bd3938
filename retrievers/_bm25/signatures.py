"""Kernels that turn term counts into signatures: each fragment's heaviest terms, at unit length."""

import numpy as np

from .._protocol import Array
from .._shared.kernels import Arrays, inline, kernel, signed, unsigned
from .terms import TermCounts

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


def sign(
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
