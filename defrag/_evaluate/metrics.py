"""Measures of a packing that need only its tokens."""

from itertools import pairwise

import numpy as np

from retrievers import Fragments
from retrievers._shared.kernels import kernel, signed

from .._plan.duplicates import Duplicates
from .._plan.plan import chunk_starts
from .._support.arrays import Array
from .results import TokenMetrics

_UNIGRAM_PRIOR = 2000.0
_BIGRAM_PRIOR = 4.0
_CHUNKS_SAMPLED = 2000  # for burstiness and diversity, whose means settle long before that


def token_metrics(plan: Array, fragments: Fragments) -> TokenMetrics:
    """`plan` must be in training order."""
    starts = chunk_starts(plan)
    tokens, edges = fragments.tokens, fragments.offsets[starts]
    copies = Duplicates(fragments).copies(starts)
    chunks = [tokens[a:b].astype(np.int64) for a, b in pairwise(edges[: _CHUNKS_SAMPLED + 1])]
    chunks = [chunk for chunk in chunks if len(chunk) > 1]
    bigrams = [np.unique(chunk[:-1] << 32 | chunk[1:]) for chunk in chunks]
    both = [len(np.intersect1d(a, b, assume_unique=True)) for a, b in pairwise(bigrams)]
    jaccard = [n / (len(a) + len(b) - n) for n, (a, b) in zip(both, pairwise(bigrams), strict=True)]
    return {
        "near_duplicate_rate": float(plan["length"][copies].sum(dtype=np.int64) / len(tokens)),
        "burstiness": _mean([a for a in map(zipf_coefficient, chunks) if a is not None]),
        "diversity_within": _mean([len(b) / (len(chunks[i]) - 1) for i, b in enumerate(bigrams)]),
        "diversity_between": _mean([1 - similarity for similarity in jaccard]),
    }


def zipf_coefficient(tokens: Array) -> float | None:
    """The a in count ~ rank ** -a, by least squares on the logarithms."""
    counts = np.sort(np.unique(tokens, return_counts=True)[1])[::-1]
    if len(counts) < 2:
        return None
    ranks = np.log(np.arange(1, len(counts) + 1))
    ranks -= ranks.mean()
    return float(-(ranks @ np.log(counts)) / (ranks @ ranks))


def _mean(found: list[float]) -> float | None:
    return float(np.mean(found)) if found else None


def cache_bits(plan: Array, fragments: Fragments, starts: Array) -> Array:
    """Each document's cost under a unigram and bigram cache that restarts in each span."""
    background = np.bincount(fragments.tokens) / len(fragments.tokens)
    bits = _cache_bits(fragments.tokens, fragments.offsets, starts, background)
    return np.bincount(plan["doc"], bits)


@kernel
def _cache_bits(tokens: Array, offsets: Array, starts: Array, background: Array) -> Array:
    vocabulary, bits = len(background), np.zeros(len(offsets) - 1)
    seen = np.zeros(vocabulary + 1, np.int32)
    for span in range(len(starts) - 1):
        row, first = starts[span], offsets[starts[span]]
        ids, previous, slots = tokens[first : offsets[starts[span + 1]]], vocabulary, 16
        while slots < 3 * len(ids):
            slots *= 2
        pairs, pair_counts = np.empty(slots, np.int64), np.zeros(slots, np.int32)
        for place in range(len(ids)):
            row += first + place == offsets[row + 1]
            token = signed(ids[place])
            pair = previous * vocabulary + token
            slot = (pair * 0x9E3779B1 >> 13) & (slots - 1)
            while pair_counts[slot] and pairs[slot] != pair:
                slot = (slot + 1) & (slots - 1)
            unigram = (seen[token] + _UNIGRAM_PRIOR * background[token]) / (place + _UNIGRAM_PRIOR)
            contexts = max(seen[previous] - 1, 0) + _BIGRAM_PRIOR
            bits[row] -= np.log2((pair_counts[slot] + _BIGRAM_PRIOR * unigram) / contexts)
            pairs[slot], previous = pair, token
            pair_counts[slot] += 1
            seen[token] += 1
        for place in range(len(ids)):
            seen[ids[place]] = 0
    return bits
