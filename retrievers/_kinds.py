"""Sort fragments into kinds of text, such as languages, or prose and code, without labels.

Naive Bayes finds clusters in a sample. Those that use their commonest words alike are one kind.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np

from ._bm25.terms import TermCounts, count_terms
from ._protocol import Array, Fragments
from ._shared.kernels import Arrays, kernel
from ._shared.stretches import made_of

# Each of these buys truer kinds with time: tokens read of a fragment, fragments in the sample,
# slots that terms are hashed to, clusters, and rounds of fitting.
_TOKENS, _SAMPLE, _SLOTS, _CLUSTERS, _ROUNDS = 160, 4096, 1 << 13, 16, 8
_PRIOR = 8000  # terms of the whole sample that a cluster starts with, so that a small one can grow
_COMMONEST = 100  # terms by which two clusters are compared
# By what share their uses of those must differ. Samples of one kind differ by nothing, an encyclopedia
# and a technical dictionary by a seventh, prose and code by nearly half, and two languages by most.
_APART = 0.09
# A cluster of fewer sampled fragments, or with fewer distinct terms, is a subject, and not a kind.
_FEWEST, _NARROWEST = 32, 500
_STEPS = 256  # logarithms are whole numbers of these, so that all processors agree


def kinds_of(fragments: Fragments) -> Array:
    """Each fragment's kind, from 0. Every kind has some dozens of fragments, or is the only one."""
    if (clusters := min(len(fragments) // (2 * _FEWEST), _CLUSTERS)) < 2:
        return np.zeros(len(fragments), np.int64)
    counted = _slots_of(fragments, np.arange(len(fragments)))
    rng = np.random.default_rng(0)
    sample = _slots_of(fragments, np.sort(rng.permutation(len(fragments))[:_SAMPLE]))
    cluster = rng.integers(clusters, size=len(sample.lengths))
    for _ in range(_ROUNDS):
        cluster = _likeliest(sample, _uses(sample, cluster, clusters), cluster)
    cluster = _merged(_uses(sample, cluster, clusters), np.bincount(cluster, minlength=clusters))[
        cluster
    ]
    found = _likeliest(counted, _uses(sample, cluster, clusters), np.full(len(fragments), -1))
    return np.asarray(np.unique(found, return_inverse=True)[1])


def _slots_of(fragments: Fragments, rows: Array) -> TermCounts:
    """From the middle of each, since openings follow formulas."""
    starts, lengths = fragments.offsets[rows], np.diff(fragments.offsets)[rows]
    read = lengths.clip(max=_TOKENS)
    middles = made_of(fragments, rows, starts + (lengths - read) // 2, read)
    (counted,) = count_terms(replace(middles, threads=1))
    return counted._replace(terms=counted.terms % _SLOTS)


def _uses(counted: TermCounts, cluster: Array, clusters: int) -> Array:
    """For each slot, how many fragments of each cluster have it."""
    cells = counted.terms * clusters + np.repeat(cluster, np.diff(counted.offsets))
    return np.bincount(cells, minlength=_SLOTS * clusters).reshape(_SLOTS, clusters)


def _likeliest(counted: TermCounts, uses: Array, own: Array) -> Array:
    """Each fragment's best cluster. What it has added to its `own` does not count."""
    overall, sizes = uses.sum(axis=1, keepdims=True) + 0.5, uses.sum(axis=0)
    prior = (_PRIOR * overall / overall.sum()).astype(np.float32)
    counts = uses.astype(np.float32)
    odds = (counts + prior) / (sizes + _PRIOR).astype(np.float32)
    without = ((counts - 1).clip(min=0) + prior) / (sizes + _PRIOR).astype(np.float32)
    logs = tuple((np.log(table) * _STEPS).astype(np.int32) for table in (odds, without))
    scores = np.zeros((len(own), len(sizes)), np.int32)
    _add_logs(counted.terms, counted.offsets, own, logs, scores)
    return np.asarray(np.where(sizes > 0, scores, np.iinfo(np.int32).min).argmax(axis=1))


@kernel
def _add_logs(terms: Array, offsets: Array, own: Array, logs: Arrays, scores: Array) -> None:
    usual, without = logs
    for row, cluster in enumerate(own):
        for term in terms[offsets[row] : offsets[row + 1]]:
            for other in range(scores.shape[1]):
                scores[row, other] += usual[term, other]
            if cluster >= 0:
                scores[row, cluster] += without[term, cluster] - usual[term, cluster]


def _merged(uses: Array, sizes: Array) -> Array:
    """Each cluster's kind. The closest are joined, while they are alike or one is no kind."""
    kind_of, uses, sizes = np.arange(len(sizes)), uses.T.copy(), sizes.copy()
    # Only these can be among the commonest, and ranking all would take longer than the fitting.
    common = (uses * _COMMONEST * 20 > uses.sum(axis=1, keepdims=True)).any(axis=0)
    while len(kinds := np.flatnonzero(sizes).tolist()) > 1:
        is_kind = (sizes >= _FEWEST) & (np.count_nonzero(uses, axis=1) >= _NARROWEST)
        pairs = np.array(list(combinations(kinds, 2)))
        apart = _differences(uses[:, common], uses.sum(axis=1), *pairs.T)
        due = (apart < _APART) | ~is_kind[pairs].all(axis=1)
        if not due.any():
            break
        kept, gone = pairs[due][apart[due].argmin()]
        uses[kept], sizes[kept] = uses[kept] + uses[gone], sizes[kept] + sizes[gone]
        kind_of[kind_of == gone], sizes[gone] = kept, 0
    return kind_of


def _differences(uses: Array, totals: Array, firsts: Array, seconds: Array) -> Array:
    """For pairs of clusters, on their commonest terms, beyond two standard errors."""
    a, b = (uses[rows] / totals[rows, None].clip(min=1) for rows in (firsts, seconds))
    both = a + b
    least = np.sort(both, axis=1)[:, -_COMMONEST:].min(axis=1, keepdims=True, initial=2)
    noise = np.sqrt(both / 2 * (1 / totals[firsts, None] + 1 / totals[seconds, None]))
    excess = (abs(a - b) - 2 * noise).sum(axis=1, where=both >= least)
    return np.asarray(excess / both.sum(axis=1, where=both >= least).clip(min=1e-9))
