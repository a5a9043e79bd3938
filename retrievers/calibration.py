"""Sort fragments into kinds of text, such as languages, or prose and code, without labels.

Naive Bayes finds clusters in a sample. Those that use their commonest words alike are one kind.

The score that chance gives: what a fragment's best neighbour reaches where nothing is related.

Short fragments match by chance far more than long ones, and so do those of one language. So each
gets a level by its kind and its length, and a pair is related above the geometric mean of its two.

Ask any retriever: trust nothing that it says, and measure its chance if it does not.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from retrievers.kernels import Arrays, kernel, made_of, taken
from retrievers.protocol import Array, Fragments, Retriever, RetrieverError, Search, traits_of
from retrievers.terms import TermCounts, count_terms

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


FEWEST = 64  # fragments to estimate chance from, in a buffer and in a band
_FALSE_RATE = 0.05  # of decoys that still find a relative: the usual level of significance
_FALSE_SHARE = 0.1  # of the real fragments that find one, the most that chance may explain
_QUERIES, _ALL_QUERIES = 256, 4096  # in a band and in all; more give steadier levels, more slowly
_NEIGHBOURS = 16
_ROUNDS_CHANCE = 6  # in which the bands' levels settle against each other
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
    for _ in range(_ROUNDS_CHANCE):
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


_ROUNDING = 1e-3
_DECOYS = 2048  # each costs what a fragment does; with fewer, chance is extrapolated further
_LONGEST_WORD = 24  # bytes; some scripts have no spaces


class CheckedSearch:
    """A search whose answers are in range, best first, and free of repeats and of the query."""

    def __init__(self, retriever: Retriever, fragments: Fragments) -> None:
        self._retriever, self._fragments, self._size = retriever, fragments, len(fragments)
        try:
            self._search = retriever.index(fragments) if self._size > 1 else None
        except RetrieverError as error:
            raise self._error(str(error)) from error
        if self._size > 1 and not callable(self._search):
            raise self._error("index() must return a search function")
        can_tell = hasattr(self._search, "chance") or self._size >= FEWEST
        #: Whether `levels` are measured, and not the retriever's threshold.
        self.by_chance = traits_of(retriever).by_chance and can_tell

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        if self._search is None:
            return np.full((len(queries), k), -1, np.int32), np.zeros((len(queries), k), np.float32)
        # Copies, so that a retriever which writes to its arguments harms only itself.
        answer = self._search(queries.copy(), k, None if allowed is None else allowed.copy())
        try:
            ids, scores = answer
            ids, scores = np.asarray(ids), np.asarray(scores, np.float32)
        except (TypeError, ValueError) as error:
            raise self._error("search must return two arrays: ids and scores") from error
        if ids.ndim != 2 or ids.shape != scores.shape or len(ids) != len(queries):
            shapes = f"{ids.shape} and {scores.shape}"
            raise self._error(f"search returned shapes {shapes}, not {(len(queries), k)} twice")
        if ids.size and ids.dtype.kind not in "iu":
            raise self._error(f"search returned ids of type {ids.dtype}, not integers")
        if len(wrong := ids[(ids < -1) | (ids >= self._size)]):
            raise self._error(f"search returned id {wrong[0]} from {self._size} fragments")
        ids = ids.astype(np.int32)
        usable = (ids >= 0) & (ids != queries[:, None])
        if len(wrong := scores[usable & ~(scores <= 1 + _ROUNDING)]):
            raise self._error(f"search returned score {wrong[0]}; scores must lie in 0..1")
        if allowed is not None:
            usable &= allowed[ids]
        return _tidied(ids, np.where(usable, np.minimum(scores, 1), 0).astype(np.float32), k)

    def levels(self) -> Array:
        """For each fragment. A pair is related above the geometric mean of its two."""
        if not self.by_chance:
            return np.full(self._size, float(traits_of(self._retriever).threshold))
        levels = np.asarray(getattr(self._search, "chance", self._measured)(), np.float32)
        if levels.shape != (self._size,) or not (levels >= 0).all():
            raise self._error("chance() must give a score of 0 or more for each fragment")
        return levels

    def _measured(self) -> Array:
        """By decoys, unless dealing the words out leaves the scores as they are."""
        retriever, fragments = self._retriever, self._fragments
        rows = np.random.default_rng(0).permutation(self._size)[:FEWEST]
        real = _all_scores(retriever, taken(fragments, rows))
        # In another order, so that noise is not the same noise.
        dealt = _all_scores(retriever, _dealt(fragments, rows[::-1], 0 * rows))[::-1, ::-1]
        is_same = np.isclose(real, dealt, atol=_ROUNDING)[(real > 0) | (dealt > 0)]
        if 2 * is_same.sum() < len(is_same):
            return by_dealt_words(retriever, fragments, self)
        return by_pairs(fragments, lambda rows: _all_scores(retriever, taken(fragments, rows)))

    def _error(self, problem: str) -> RetrieverError:
        return RetrieverError(f"retriever {type(self._retriever).__name__}: {problem}")


def mixed(search: Search, parts: Sequence[tuple[CheckedSearch, float]]) -> Search:
    """For a weighted sum of the scores of other searches."""
    if not any(part.by_chance for part, _ in parts):
        return search
    return with_chance(search, FEWEST, lambda: np.sum([w * p.levels() for p, w in parts], axis=0))


def by_dealt_words(retriever: Retriever, fragments: Fragments, search: Search) -> Array:
    """The levels of a retriever that reads the text, from a second index of decoys."""
    drawn = np.random.default_rng(0).permutation(len(fragments))[:_DECOYS]

    def decoys(band_of: Array) -> Search:
        return CheckedSearch(retriever, _dealt(fragments, drawn, band_of))

    return by_decoys(fragments, kinds_of(fragments), search, drawn, decoys)


def _dealt(fragments: Fragments, rows: Array, band_of: Array) -> Fragments:
    """These fragments with as many words as before, which are shuffled within each band."""
    own = taken(fragments, rows)
    opens = np.ones(len(own.tokens), bool)
    if own.pieces is not None:
        first = np.array([(piece or b" ")[0] for piece in own.pieces], np.uint8)[own.tokens]
        places = np.cumsum(np.array(list(map(len, own.pieces)))[own.tokens])
        opens, characters = first <= ord(" "), np.flatnonzero(first >> 6 != 0b10)
        in_word = places - np.maximum.accumulate(np.where(opens, places, 0))
        opens[characters] |= np.diff(in_word[characters] // _LONGEST_WORD, prepend=0) > 0
    opens[own.offsets[:-1][np.diff(own.offsets) > 0]] = True
    starts = np.flatnonzero(opens)
    lengths, counts = np.diff(starts, append=len(opens)), np.diff(starts.searchsorted(own.offsets))
    bands, order = np.repeat(band_of, counts), np.empty_like(starts)
    shuffled = np.random.default_rng(0).permutation(len(starts))
    order[np.argsort(bands, kind="stable")] = shuffled[np.argsort(bands[shuffled], kind="stable")]
    return made_of(own, np.arange(len(rows)), starts[order], lengths[order], counts)


def _all_scores(retriever: Retriever, fragments: Fragments) -> Array:
    size = len(fragments)
    ids, scores = CheckedSearch(retriever, fragments)(np.arange(size), size - 1)
    matrix = np.zeros((size, size + 1), np.float32)  # the last column takes the unused places
    np.put_along_axis(matrix, ids, scores, 1)
    return matrix[:, :-1]


@kernel
def _tidied(ids: Array, scores: Array, k: int) -> tuple[Array, Array]:
    best_ids, best = np.full((len(ids), k), -1, np.int32), np.zeros((len(ids), k), np.float32)
    for row in range(len(ids)):
        for column in range(ids.shape[1]):
            found, score, repeat = ids[row, column], scores[row, column], False
            for slot in range(min(k, column)):
                repeat |= best_ids[row, slot] == found
            if repeat or score <= best[row, k - 1]:
                continue
            slot = min(column, k - 1)
            while slot and best[row, slot - 1] < score:
                best_ids[row, slot], best[row, slot] = best_ids[row, slot - 1], best[row, slot - 1]
                slot -= 1
            best_ids[row, slot], best[row, slot] = found, score
    return best_ids, best
