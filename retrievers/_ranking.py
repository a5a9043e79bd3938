"""From a full row of scores to the best k, for retrievers that score every fragment."""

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
