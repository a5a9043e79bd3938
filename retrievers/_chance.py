"""The score that chance gives: what a fragment's best neighbour reaches where nothing is related.

A retriever searches decoys, which are its buffer's contents dealt out at random. Short fragments
match by chance far more than long ones, so each gets a level by its length, and a pair is related
above the geometric mean of its two levels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ._protocol import Array, Retriever, Search, traits_of

FALSE_RATE = 0.05  # of decoys that still find a relative: the usual level of significance
_FEWEST = 64  # fragments, to estimate that from, in a buffer and in each band of lengths
_QUERIES, _NEIGHBOURS = 256, 16  # in each band; more give steadier levels, and take longer
_ROUNDS = 6  # in which the bands' levels settle against each other


@dataclass(frozen=True)
class _SearchWithChance:
    search: Search
    #: Works out each fragment's level.
    chance: Callable[[], Array]

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        return self.search(queries, k, allowed)


def with_chance(search: Search, size: int, chance: Callable[[], Array]) -> Search:
    return _SearchWithChance(search, chance) if size >= _FEWEST else search


def mixed(search: Search, parts: Sequence[tuple[Retriever, Search, float]]) -> Search:
    """For a weighted sum of the scores of other retrievers' searches."""
    measured, fixed = [], 0.0
    for retriever, part, weight in parts:
        if traits_of(retriever).by_chance and hasattr(part, "chance"):
            measured.append((part.chance, weight))
        else:
            fixed += weight * traits_of(retriever).threshold
    if not measured:
        return search
    return _SearchWithChance(search, lambda: np.sum([w * f() for f, w in measured], 0) + fixed)


def bands_of(lengths: Array) -> Array:
    """Each row's band of lengths, which spans a factor of two, or more where rows are few."""
    order, found = np.argsort(lengths, kind="stable"), np.zeros(len(lengths), np.int64)
    while len(order):
        count = max(np.searchsorted(lengths[order], 2 * lengths[order[0]], "right"), _FEWEST)
        count = count if len(order) - count >= _FEWEST else len(order)
        order = order[count:]
        found[order] += 1
    return found


def levels(decoys: Search, decoy_lengths: Array, lengths: Array) -> Array:
    """Each fragment's level, from a search over decoys, of which there may be fewer."""
    order, sizes = np.argsort(decoy_lengths, kind="stable"), np.bincount(bands_of(decoy_lengths))
    bands = [rows[:: -(-len(rows) // _QUERIES)] for rows in np.split(order, sizes.cumsum()[:-1])]
    middles = [np.log1p(decoy_lengths[band]).mean() for band in bands]
    queries, edges = np.concatenate(bands), np.cumsum([len(band) for band in bands[:-1]], dtype=int)
    ids, scores = decoys(queries, _NEIGHBOURS, None)
    logs, rivals = np.zeros(len(bands)), np.log(len(lengths) / len(decoy_lengths))

    def at(sizes: Array) -> Array:
        return np.array(np.exp(np.interp(np.log1p(sizes), middles, logs)))

    for _ in range(_ROUNDS):
        own = at(decoy_lengths)
        best = (scores / np.sqrt(own[queries, None] * own[ids])).max(axis=1)
        for band, found in enumerate(np.split(best, edges)):
            # The best of many has an exponential tail, which moves out as rivals are added.
            bar = np.quantile(found, 1 - FALSE_RATE)
            spread = (found - bar).clip(min=0).mean() / FALSE_RATE
            logs[band] += np.log(max(bar + rivals * spread, 0.5))
    # Rounded, so that processors whose logarithms differ in the last bit agree.
    return at(lengths).round(4).astype(np.float32)
