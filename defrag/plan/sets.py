"""--keep-together: make bundles of the fragments that share a value, to be packed as documents are.

A set that fits in a chunk is one bundle. A larger one is parted into as few as can hold it.
"""

from dataclasses import replace

import numpy as np

from defrag.plan.assign import Items, assign
from defrag.plan.best_fit import bounded_fit
from defrag.plan.retrieval import Neighbours
from defrag.plan.strategy import Relations
from defrag.support.arrays import Array, places_in_runs
from retrievers.combined import LINK_SCORE, link_strengths

_NEXT_IN_ORDER = 0.02  # as a score: where nothing else speaks, a set is parted along its order
_TIGHT = 0.995  # the fill asked of all but the last part of a set, where the gaps cannot be filled
# Among many fragments, one pair above chance proves little. A bundle's bar is so many times theirs.
_EVIDENCE = 2


def bundled(fragments: Items, relations: Relations, allowance: int) -> tuple[Items, Array]:
    """The bundles, and each fragment's. `relations` learns of both."""
    task, docs = relations.task, relations.nodes["doc"]
    assert task.ties.sets is not None
    own = np.where(task.ties.sets[docs] < 0, -1 - np.arange(len(docs)), task.ties.sets[docs])
    sets = np.unique(np.stack([task.keys_of(docs), own], 1), axis=0, return_inverse=True)[1]
    ranks = docs if task.ties.ranks is None else task.ties.ranks[docs]
    bundle_of = _parted(fragments, sets.ravel(), ranks, allowance if task.keys is None else None)
    bundles = _contracted(fragments, bundle_of, task.ties.links is not None)
    # Fragments of two bundles are related only if the bundles are.
    near, count = fragments.neighbours, len(bundles.sizes)
    rows, columns = np.nonzero(bundles.neighbours.related())
    pairs = rows * count + bundles.neighbours.ids[rows, columns]
    related = np.r_[pairs, np.arange(count) * (count + 1)]  # and each bundle with itself
    own, theirs = bundle_of[:, None], bundle_of[near.ids]
    kept = np.isin(own * count + theirs, related) | np.isin(theirs * count + own, related)
    relations.bundle_of, relations.graph = bundle_of, near.only(kept).graph()
    return bundles, bundle_of


def _parted(fragments: Items, sets: Array, ranks: Array, allowance: int | None) -> Array:
    """Sets are parted where least is lost, unless that leaves gaps that nothing can fill."""
    sizes, capacity, slots = fragments.sizes, fragments.capacity, fragments.slots
    no_families = np.full(len(sizes), -1, np.int32)
    near = _with_next(fragments.neighbours, sets, ranks)
    items = replace(fragments, neighbours=near, family=no_families)
    free = items.by_key(sets, lambda rows: assign(items.among(rows), insist=True))

    def chunks(bundle_of: Array) -> int:
        summed = np.bincount(bundle_of, sizes), capacity, slots and slots.summed(bundle_of)
        return int(bounded_fit(*summed).max()) + 1

    if allowance is None or chunks(free) <= allowance + 1:
        return free
    tight = items.by_key(sets, lambda rows: _tightly(items.among(rows), free[rows]))
    enough = max(allowance, chunks(tight)) + 1
    for share in (0, 0.125, 0.25, 0.5, 0.75):
        chosen = sets * share % 1 + share >= 1  # that share of the sets, evenly spread
        mixed = np.unique(np.where(chosen, tight + len(sizes), free), return_inverse=True)[1]
        if chunks(mixed) <= enough:
            return mixed
    return tight


def _tightly(items: Items, free: Array) -> Array:
    """As many parts, but all full except one: a stand-in item takes up the room that they leave."""
    parts, near = len(np.unique(free)), items.neighbours
    room = int(((parts - 1) * _TIGHT + 1) * items.capacity - items.sizes.sum())
    if (room := min(room, items.capacity - int(items.sizes.min()))) < 1:
        return free
    more = ((0, 1), (0, 0))
    ids = np.pad(near.ids, more, constant_values=-1)
    scores, links = np.pad(near.scores, more), np.pad(near.links, more)
    near = Neighbours(ids, scores, links, np.append(near.thresholds, 1), near.by_chance)
    sizes, family = np.append(items.sizes, room), np.append(items.family, np.int32(-1))
    slots = items.slots and items.slots._replace(taken=np.append(items.slots.taken, np.int32(0)))
    found = assign(replace(items, sizes=sizes, neighbours=near, family=family, slots=slots), parts)[
        :-1
    ]
    return found if len(np.unique(found)) <= parts else free


def _with_next(near: Neighbours, sets: Array, ranks: Array) -> Neighbours:
    order, following = np.lexsort((ranks, sets)), np.full(len(sets), -1, np.int32)
    following[order[:-1]] = order[1:]
    following[(near.ids == following[:, None]).any(axis=1)] = -1
    scores = np.where(following >= 0, _NEXT_IN_ORDER, 0).astype(np.float32)
    ids, links = np.c_[near.ids, following], np.c_[near.links, 0 * scores]
    return near._replace(ids=ids, scores=np.c_[near.scores, scores], links=links)


def _contracted(fragments: Items, bundle_of: Array, has_links: bool) -> Items:
    """Two bundles score the sum of their related pairs; without one, the best of their others."""
    near, family, counts = fragments.neighbours, fragments.family, np.bincount(bundle_of)
    apart = (near.ids >= 0) & (bundle_of[:, None] != bundle_of[near.ids])
    not_copies = (family[:, None] < 0) | (family[:, None] != family[near.ids])
    rows, columns = np.nonzero(apart & not_copies)
    keys = bundle_of[rows] * len(counts) + bundle_of[near.ids[rows, columns]]
    (pairs, pair_of), scores = np.unique(keys, return_inverse=True), near.scores[rows, columns]
    totals = np.bincount(pair_of, scores * near.related()[rows, columns], len(pairs))
    np.maximum.at(totals, pair_of, scores)
    order = np.lexsort((-totals, pairs // len(counts)))
    (own, other), totals = np.divmod(pairs[order], len(counts)), totals[order]
    best = (places := places_in_runs(own)) < near.ids.shape[1]
    shape, at = (len(counts), near.ids.shape[1]), (own[best], places[best])
    ids, scores = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    ids[at], scores[at] = other[best], totals[best]
    # Between two bundles, many related pairs say as much as a link, and draw them together as hard.
    links = link_strengths(scores).clip(0, 1) if has_links else np.zeros_like(scores)
    thresholds = np.bincount(bundle_of, near.thresholds) / counts
    if near.by_chance:
        raised = np.minimum(_EVIDENCE * thresholds, LINK_SCORE if has_links else 1)
        thresholds = np.where(counts > 1, raised, thresholds)
    sizes = np.bincount(bundle_of, fragments.sizes).astype(np.int64)
    # A bundle that is mostly near-duplicates, as a fork is, takes the family of the longest of them.
    copied = np.where(family >= 0, fragments.sizes, 0)
    families = family[np.lexsort((copied, bundle_of))[np.cumsum(counts) - 1]]
    families[2 * np.bincount(bundle_of, copied) < sizes] = -1
    neighbours = Neighbours(ids, scores, links, thresholds, near.by_chance)
    slots = fragments.slots and fragments.slots.summed(bundle_of)
    return replace(fragments, sizes=sizes, neighbours=neighbours, family=families, slots=slots)
