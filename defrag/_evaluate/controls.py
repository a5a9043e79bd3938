"""Two changes to a plan that make its figures comparable with those of others."""

import numpy as np

from retrievers._shared.kernels import kernel, root_of

from .._plan.plan import chunk_count, running_in_chunk
from .._support.arrays import Array, changes

_ALIKE = 64  # fragments of about one length, which change places
#: Of the fragments that follow another in their chunk, so many follow a relative once it is matched.
MATCHED_SHARE = 0.5


def with_strangers(plan: Array, rng: np.random.Generator) -> Array:
    """Groups and chunks of the same sizes, with whichever fragments chance puts there."""
    by_length = np.lexsort((rng.random(len(plan)), plan["length"]))
    bands = (np.arange(len(plan)) + rng.integers(_ALIKE)) // _ALIKE
    dealt, moved = plan.copy(), ["doc", "start", "length", "doc_length"]
    dealt[moved][by_length] = plan[moved][by_length[np.lexsort((rng.random(len(plan)), bands))]]
    return dealt


def matched(plan: Array, ids: Array, scores: Array) -> tuple[Array, float]:
    """The same chunks, grouped by as many of their best pairs as any other retriever gets; and the
    threshold that does so. `ids` and `scores` are each document's neighbours."""
    keys = plan["chunk"] * len(ids) + plan["doc"]
    order, near = np.argsort(keys), ids[plan["doc"]]
    wanted = plan["chunk"][:, None] * len(ids) + near
    found = order[keys[order].searchsorted(wanted).clip(max=len(keys) - 1)]
    rows, columns = np.nonzero((keys[found] == wanted) & (near >= 0))
    strengths = scores[plan["doc"][rows], columns]
    best_first = np.argsort(-strengths, kind="stable")
    pairs = np.c_[rows, found[rows, columns]][best_first]
    first_of, used = _joined(
        pairs, len(plan), round(MATCHED_SHARE * (len(plan) - chunk_count(plan)))
    )
    plan, opens = plan[np.argsort(first_of, kind="stable")], changes(np.sort(first_of))
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    return plan, float(np.append(strengths[best_first], 0)[used])


@kernel
def _joined(pairs: Array, size: int, joins: int) -> tuple[Array, int]:
    """The first row of each row's group, and how many of the pairs it took."""
    parent, used = np.arange(size), 0
    while joins and used < len(pairs):
        a, b = root_of(parent, pairs[used, 0]), root_of(parent, pairs[used, 1])
        parent[max(a, b)], joins, used = min(a, b), joins - (a != b), used + 1
    for row in range(size):
        parent[row] = root_of(parent, row)
    return parent, used
