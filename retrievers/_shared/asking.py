"""Ask any retriever: trust nothing that it says, and measure its chance if it does not."""

from collections.abc import Sequence

import numpy as np

from .._chance import FEWEST, by_decoys, by_pairs, with_chance
from .._kinds import kinds_of
from .._protocol import Array, Fragments, Retriever, RetrieverError, Search, traits_of
from .kernels import kernel
from .stretches import made_of, taken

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
