"""The score that chance gives: what a fragment's best neighbour reaches where nothing is related.

Short fragments match by chance far more than long ones, and so do those of one language. So each
gets a level by its kind and its length, and a pair is related above the geometric mean of its two.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ._kinds import kinds_of
from ._protocol import Array, Fragments, Search

FEWEST = 64  # fragments to estimate chance from, in a buffer and in a band
_FALSE_RATE = 0.05  # of decoys that still find a relative: the usual level of significance
_FALSE_SHARE = 0.1  # of the real fragments that find one, the most that chance may explain
_QUERIES, _ALL_QUERIES = 256, 4096  # in a band and in all; more give steadier levels, more slowly
_NEIGHBOURS = 16
_ROUNDS = 6  # in which the bands' levels settle against each other
_PAIRED = 256  # fragments of a kind, whose pairs show the usual scores
_BINS, _HEAP = 20, 0.01  # of those scores, and the least share of pairs that makes a heap


@dataclass(frozen=True)
class _SearchWithChance:
    search: Search
    #: Works out each fragment's level.
    chance: Callable[[], Array]

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        return self.search(queries, k, allowed)


def with_chance(search: Search, size: int, chance: Callable[[], Array]) -> Search:
    return _SearchWithChance(search, chance) if size >= FEWEST else search


def by_decoys(
    fragments: Fragments,
    kinds: Array,
    search: Search,
    drawn: Array,
    decoys_of: Callable[[Array], Search],
) -> Array:
    """`decoys_of(band_of)` searches the `drawn` fragments, their contents dealt out in each band."""
    lengths = np.diff(fragments.offsets)
    bands = [
        rows[band]
        for rows in _rows_by_kind(kinds[drawn])
        for band in _bands_of_lengths(lengths[drawn[rows]])
    ]
    band_of = np.empty(len(drawn), np.int64)
    band_of[np.concatenate(bands)] = np.repeat(np.arange(len(bands)), list(map(len, bands)))
    most = int(np.clip(_ALL_QUERIES // len(bands), FEWEST, _QUERIES))
    bands = [rows[:: -(-len(rows) // most)] for rows in bands]
    queries, edges = np.concatenate(bands), np.cumsum([len(band) for band in bands[:-1]], dtype=int)
    # Kinds lie so far apart on this line that each is interpolated on its own.
    places = np.log1p(lengths) + 1e6 * kinds
    middles, logs = [places[drawn[band]].mean() for band in bands], np.zeros(len(bands))

    def levels() -> Array:
        return np.array(np.exp(np.interp(places, middles, logs)))

    def best_by_band(own: Array, queries: Array, ids: Array, scores: Array) -> list[Array]:
        return np.split((scores / np.sqrt(own[queries, None] * own[ids])).max(axis=1), edges)

    false = decoys_of(band_of)(queries, _NEIGHBOURS, None)
    for _ in range(_ROUNDS):
        bars, spreads = np.array(list(map(_tail, best_by_band(levels()[drawn], queries, *false)))).T
        # The best of many has an exponential tail, which moves out as rivals are added.
        bars += np.log(len(fragments) / len(drawn)) * spreads
        logs += np.log(bars.clip(min=0.5))
    real = best_by_band(levels(), drawn[queries], *search(drawn[queries], _NEIGHBOURS, None))
    logs += np.log1p(list(map(_margin, real, spreads / bars.clip(min=0.5))))
    return _rounded(levels())


def _rows_by_kind(kinds: Array) -> Iterator[Array]:
    return (np.flatnonzero(kinds == kind) for kind in np.unique(kinds))


def _bands_of_lengths(lengths: Array) -> Iterator[Array]:
    """The rows of each. A band spans a factor of two, or more where rows are few."""
    order = np.argsort(lengths, kind="stable")
    while len(order):
        count = max(np.searchsorted(lengths[order], 2 * lengths[order[0]], "right"), FEWEST)
        count = count if len(order) - count >= FEWEST else len(order)
        yield order[:count]
        order = order[count:]


def _tail(best: Array) -> tuple[float, float]:
    """The score that few of these reach, and by how much those exceed it."""
    bar = float(np.interp(1 - _FALSE_RATE, np.linspace(0, 1, len(best)), np.sort(best)))
    return bar, float((best - bar).clip(min=0).mean() / _FALSE_RATE)


def _margin(real: Array, spread: float) -> float:
    """How far above its level a band must score, so that few of its relatives are false.

    That is nothing where many real fragments pass the level. This is the rule of Benjamini and
    Hochberg: the fewer there are, the less often may a decoy do as well.
    """
    rates = _FALSE_SHARE * np.arange(1, len(real) + 1) / len(real)
    margins = spread * np.log(_FALSE_RATE / rates).clip(min=0)
    passing = np.sort(real)[::-1] > 1 + margins
    return float(margins[passing].min(initial=margins[0]))


def by_pairs(fragments: Fragments, scores_among: Callable[[Array], Array]) -> Array:
    """For scores that do not follow from the words, and so have no decoys: most pairs are strangers.

    `scores_among(rows)` gives the matrix of those fragments' scores.
    """
    kinds, levels = kinds_of(fragments), np.zeros(len(fragments))
    for rows in _rows_by_kind(kinds):
        scores = scores_among(np.random.default_rng(0).permutation(rows)[:_PAIRED])
        scores = scores[~np.eye(len(scores), dtype=bool)]
        levels[rows] = min(_best_of_strangers(scores, len(rows)), _valley(scores))
    return _rounded(levels)


def _best_of_strangers(scores: Array, count: int) -> float:
    """If they score as random directions do, in as many dimensions as give the same spread."""
    median, quartile = np.quantile(scores, [0.5, 0.75])
    room = max(1 - median, 1e-6)
    deviation = (quartile - median) / 0.6745 / room
    return float(median + room * np.sqrt(1 - (_FALSE_RATE / count) ** (2 * deviation**2)))


def _valley(scores: Array) -> float:
    """Where a few clear subjects make a second heap of high scores, the gap below it. Else 1."""
    shares = np.histogram(scores.clip(0, 1), _BINS, (0, 1))[0] / len(scores)
    lower, higher = np.maximum.accumulate(shares), np.maximum.accumulate(shares[::-1])[::-1]
    gaps = np.flatnonzero((2 * shares < np.minimum(lower, higher)) & (higher > _HEAP))
    return (
        float(np.median(gaps[shares[gaps] == shares[gaps].min()]) + 0.5) / _BINS if len(gaps) else 1
    )


def _rounded(levels: Array) -> Array:
    """So that processors whose last bits differ agree. Upwards, since a tie must not pass."""
    return np.asarray((levels + 1e-4).round(4), np.float32)
