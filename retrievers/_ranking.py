"""Pick the best k, in the form that a search returns."""

import numpy as np

from ._protocol import Array


def best_of(scores: Array, queries: Array, k: int, allowed: Array | None) -> tuple[Array, Array]:
    """`scores` is [queries, fragments]; the result is what a search returns."""
    scores = np.clip(scores, 0, 1).astype(np.float32)
    scores[np.arange(len(queries)), queries] = 0
    if allowed is not None:
        scores *= allowed
    scores = np.pad(scores, ((0, 0), (0, max(0, k - scores.shape[1]))))
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, ids, axis=1)
    return np.where(best > 0, ids, -1), best


def best_candidates(ids: Array, scores: Array, k: int, combine: np.ufunc) -> tuple[Array, Array]:
    """The best k in each row of candidates. The scores of one that repeats are combined."""
    order = np.argsort(ids, axis=1, kind="stable")
    ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
    first = np.ones(ids.shape, bool)
    first[:, 1:] = ids[:, 1:] != ids[:, :-1]
    merged = np.zeros(ids.shape, np.float32)
    if ids.size:
        merged[first] = combine.reduceat(scores.ravel(), np.flatnonzero(first))
    merged[ids < 0] = 0
    columns = np.argsort(-merged, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(merged, columns, 1).clip(0, 1)
    return np.where(best > 0, np.take_along_axis(ids, columns, 1), -1), best
