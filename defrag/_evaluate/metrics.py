"""Measures of a packing that need no retriever and no model: only tokens, and labels if there are any."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from retrievers._kernels import kernel, signed

from .._core.arrays import Array
from .._core.buffer import Buffer
from .._core.plan import chunk_starts
from .._plan.duplicates import Duplicates
from .results import TokenMetrics

_UNIGRAM_PRIOR = 2000.0
_BIGRAM_PRIOR = 4.0
_CHUNKS_SAMPLED = 2000  # for burstiness and diversity, whose means settle long before that


def token_metrics(plan: Array, buffer: Buffer) -> TokenMetrics:
    """`plan` must be in training order."""
    fragments = buffer.fragments(plan["doc"], plan["start"], plan["length"])
    starts = chunk_starts(plan)
    tokens, edges = fragments.tokens, fragments.offsets[starts]
    copies = Duplicates(fragments).copies(starts)
    chunks = [tokens[a:b].astype(np.int64) for a, b in pairwise(edges[: _CHUNKS_SAMPLED + 1])]
    chunks = [chunk for chunk in chunks if len(chunk) > 1]
    bigrams = [np.unique(chunk[:-1] << 32 | chunk[1:]) for chunk in chunks]
    shared = [
        (len(np.intersect1d(a, b, assume_unique=True)), len(a) + len(b))
        for a, b in pairwise(bigrams)
    ]
    return {
        "cache_bits": _cache_bits(tokens, edges, np.bincount(tokens) / len(tokens)) / len(tokens),
        "near_duplicate_rate": float(plan["length"][copies].sum(dtype=np.int64) / len(tokens)),
        "burstiness": _mean([a for a in map(zipf_coefficient, chunks) if a is not None]),
        "diversity_within": _mean([len(b) / (len(chunks[i]) - 1) for i, b in enumerate(bigrams)]),
        "diversity_between": _mean([1 - both / (sizes - both) for both, sizes in shared]),
    }


def zipf_coefficient(tokens: Array) -> float | None:
    """The a in count ~ rank ** -a, by least squares on the logarithms."""
    counts = np.sort(np.unique(tokens, return_counts=True)[1])[::-1]
    if len(counts) < 2:
        return None
    ranks = np.log(np.arange(1, len(counts) + 1))
    ranks -= ranks.mean()
    return float(-(ranks @ np.log(counts)) / (ranks @ ranks))


def topic_mates(plan: Array, topics: Sequence[Any]) -> float | None:
    """The share of documents with a topic that sit in a chunk with another of that topic."""
    labels = [_labels(value) for value in topics]
    hits: set[int] = set()
    for docs in _members(plan):
        counts = Counter(topic for doc in docs for topic in labels[doc])
        hits.update(doc for doc in docs if any(counts[topic] > 1 for topic in labels[doc]))
    return _share(hits, labels)


def link_mates(plan: Array, links: Sequence[Any], ids: Sequence[str | None]) -> float | None:
    """The share of documents that link to one at hand, and sit in a chunk with such a one."""
    row_of = {name: row for row, name in enumerate(ids)}
    targets = [{row_of[name] for name in _labels(value) if name in row_of} for value in links]
    hits = {doc for docs in _members(plan) for doc in docs if (targets[doc] & docs) - {doc}}
    return _share(hits, targets)


def _labels(value: Any) -> set[str]:
    return {
        str(one) for one in (value if isinstance(value, list) else [value]) if one not in (None, "")
    }


def _members(plan: Array) -> list[set[int]]:
    return [set(plan["doc"][a:b].tolist()) for a, b in pairwise(chunk_starts(plan))]


def _share(hits: set[int], labels: Sequence[set[Any]]) -> float | None:
    labelled = sum(map(bool, labels))
    return len(hits) / labelled if labelled else None


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None


@kernel
def _cache_bits(tokens: Array, edges: Array, background: Array) -> float:
    """The cost of the tokens under a unigram and bigram cache that restarts in each chunk."""
    vocabulary, slots = len(background), 16
    while slots < 3 * np.max(edges[1:] - edges[:-1]):
        slots *= 2
    seen = np.zeros(vocabulary + 1, np.int32)
    pairs, pair_counts = np.empty(slots, np.int64), np.zeros(slots, np.int32)
    bits = 0.0
    for chunk in range(len(edges) - 1):
        ids, previous = tokens[edges[chunk] : edges[chunk + 1]], vocabulary
        for position in range(len(ids)):
            token = signed(ids[position])
            pair = previous * vocabulary + token
            slot = (pair * 0x9E3779B1 >> 13) & (slots - 1)
            while pair_counts[slot] and pairs[slot] != pair:
                slot = (slot + 1) & (slots - 1)
            unigram = (seen[token] + _UNIGRAM_PRIOR * background[token]) / (
                position + _UNIGRAM_PRIOR
            )
            contexts = max(seen[previous] - 1, 0)
            bits -= np.log2(
                (pair_counts[slot] + _BIGRAM_PRIOR * unigram) / (contexts + _BIGRAM_PRIOR)
            )
            pairs[slot], previous = pair, token
            pair_counts[slot] += 1
            seen[token] += 1
        pair_counts[:] = 0
        for position in range(len(ids)):
            seen[ids[position]] = 0
    return bits
