"""The score that chance gives: what a fragment's best neighbour reaches where nothing is related.

A retriever searches decoys, which are its buffer's contents dealt out at random. Short fragments
match by chance far more than long ones, so each gets a level by its length, and a pair is related
above the geometric mean of its two levels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ._protocol import Array, Search

_FALSE_RATE = 0.05  # of decoys that still find a relative: the usual level of significance
_FEWEST = 64  # fragments, to estimate that from, in a buffer and in each band of lengths
_QUERIES, _NEIGHBOURS = 256, 16  # in each band; more give steadier levels, and take longer
_ROUNDS = 6  # in which the bands' levels settle against each other


class Usual(float):
    """A threshold that the user did not choose. It serves only where chance cannot be measured."""


class SearchWithChance(NamedTuple):
    search: Search
    #: Works out each fragment's level.
    chance: Callable[[], Array]

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        return self.search(queries, k, allowed)


def with_chance(search: Search, threshold: float, size: int, chance: Callable[[], Array]) -> Search:
    measurable = isinstance(threshold, Usual) and size >= _FEWEST
    return SearchWithChance(search, chance) if measurable else search


def mixed(search: Search, parts: Sequence[tuple[Search, float, float]]) -> Search:
    """For a weighted sum of the scores of parts, each with its threshold and its weight."""
    measured = [(part.chance, w) for part, _, w in parts if isinstance(part, SearchWithChance)]
    fixed = sum(t * w for part, t, w in parts if not isinstance(part, SearchWithChance))
    if not measured:
        return search
    return SearchWithChance(search, lambda: np.sum([w * f() for f, w in measured], 0) + fixed)


def _bands(lengths: Array) -> list[Array]:
    """The rows by length, in bands that span a factor of two, or more where rows are few."""
    order, bands = np.argsort(lengths, kind="stable"), []
    while len(order):
        count = max(np.searchsorted(lengths[order], 2 * lengths[order[0]], "right"), _FEWEST)
        count = count if len(order) - count >= _FEWEST else len(order)
        bands.append(order[:count])
        order = order[count:]
    return bands


def levels(decoys: Search, decoy_lengths: Array, lengths: Array) -> Array:
    """Each fragment's level, from a search over decoys, of which there may be fewer."""
    bands = [band[:: -(-len(band) // _QUERIES)] for band in _bands(decoy_lengths)]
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
            bar = np.quantile(found, 1 - _FALSE_RATE)
            spread = (found - bar).clip(min=0).mean() / _FALSE_RATE
            logs[band] += np.log(max(bar + rivals * spread, 0.5))
    # Rounded, so that processors whose logarithms differ in the last bit agree.
    return at(lengths).round(4).astype(np.float32)
