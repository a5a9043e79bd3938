"""Two changes to a plan that make its figures comparable with those of others."""

import math

import numpy as np

from retrievers._shared.kernels import kernel

from .._plan.plan import running_in_chunk
from .._support.arrays import Array, changes

_ALIKE = 64  # fragments of about one length, which change places
_PAIRED = 0.75  # of the pairs that the chunks have room for


def with_strangers(plan: Array, rng: np.random.Generator) -> Array:
    """Groups and chunks of the same sizes, with whichever fragments chance puts there."""
    by_length = np.lexsort((rng.random(len(plan)), plan["length"]))
    bands = (np.arange(len(plan)) + rng.integers(_ALIKE)) // _ALIKE
    dealt, moved = plan.copy(), ["doc", "start", "length", "doc_length"]
    dealt[moved][by_length] = plan[moved][by_length[np.lexsort((rng.random(len(plan)), bands))]]
    return dealt


def matched(plan: Array, ids: Array, scores: Array) -> tuple[Array, float]:
    """The same chunks, with the best pairs as their groups; and the score of the weakest of those.

    So every retriever has as many groups, of one size. Larger ones would favour some shapes of graph.
    `ids` and `scores` are each document's neighbours.
    """
    keys = plan["chunk"] * len(ids) + plan["doc"]
    order, near = np.argsort(keys), ids[plan["doc"]]
    wanted = plan["chunk"][:, None] * len(ids) + near
    found = order[keys[order].searchsorted(wanted).clip(max=len(keys) - 1)]
    rows, columns = np.nonzero((keys[found] == wanted) & (near >= 0))
    strengths = scores[plan["doc"][rows], columns]
    best_first = np.argsort(-strengths, kind="stable")
    pairs = np.c_[rows, found[rows, columns]][best_first]
    first_of, used = _paired(
        pairs, len(plan), math.ceil(_PAIRED * (np.bincount(plan["chunk"]) // 2).sum())
    )
    plan, opens = plan[np.argsort(first_of, kind="stable")], changes(np.sort(first_of))
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    return plan, float(np.append(0, strengths[best_first])[used])


@kernel
def _paired(pairs: Array, size: int, wanted: int) -> tuple[Array, int]:
    """The first row of each row's pair, and how many of the `pairs` were looked at."""
    first_of, is_free, used = np.arange(size), np.ones(size, np.bool_), 0
    while wanted and used < len(pairs):
        a, b, used = pairs[used, 0], pairs[used, 1], used + 1
        if is_free[a] and is_free[b]:
            is_free[a] = is_free[b] = False
            first_of[max(a, b)], wanted = min(a, b), wanted - 1
    return first_of, used
