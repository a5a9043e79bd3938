"""Boilerplate: passages that many documents repeat word for word, such as footers and licences.

Some of the windows of a few dozen bytes are counted, once for each document that has them. Their
hashes choose which, so every document chooses the same. A run of common windows is then widened to
the passage's own ends.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple, TypedDict

import numpy as np

from retrievers import Fragments
from retrievers._shared.kernels import Arrays, inline, kernel, over_rows, prefetch, unsigned
from retrievers._shared.stretches import made_of

from .._support.arrays import Array, changes, offsets_of, ranges
from .duplicates import Duplicates

# Bytes without white space, and documents. Less of either would take names and quotations too,
# which do relate texts.
SHORTEST, MANY = 48, 8
_WINDOW = 36  # bytes; shorter than a passage, so that each has several
_ONE_IN = 4  # windows is counted; fewer would be faster, and miss more of the shortest passages
_USUAL_BYTES, _MOST_BYTES = 4, 16  # of a token
_SEEN = 128  # in a counter: the current document has been counted
_AHEAD = 32  # counters that are fetched early
_NAMED, _QUOTED = 16, 240  # passages of a buffer that are tallied, and characters of each
_TOKENS, _PASSAGE = "boilerplate", "passage "  # in a tally
_REPORTED = 5


class Passage(TypedDict):
    text: Annotated[str, "Its opening; empty if the tokens' text is unknown."]
    share: Annotated[float, "Of all tokens."]
    times: Annotated[int, "How often it occurs."]


class BoilerplateReport(TypedDict):
    share: Annotated[float, "Of all tokens."]
    commonest: Annotated[list[Passage], "The passages with the most tokens."]


class Boilerplate(NamedTuple):
    """Its occurrences, in the order of the fragments' tokens."""

    starts: Array
    stops: Array
    #: The same for occurrences of one passage, also if their ends differ.
    passages: Array

    @classmethod
    def of(cls, fragments: Fragments, family: Array) -> "Boilerplate":
        """The members of a family count as one document."""
        tokens, offsets = fragments.tokens, fragments.offsets
        sizes = _token_sizes(tuple(fragments.pieces or ()))
        counted = (family < 0) | (family == np.arange(len(family)))

        def windows(first: int, stop: int) -> Arrays:
            return _windows(tokens, offsets[first : stop + 1], sizes)

        parts = over_rows(windows, offsets, fragments.threads)
        hashes, ends, per_row = map(np.concatenate, zip(*parts, strict=True))
        counters, bounds = np.zeros(max(len(hashes), 1 << 16), np.uint8), offsets_of(per_row)
        counts = _counts(hashes, bounds, counted, counters)
        common = np.flatnonzero(counts >= MANY)
        rows = bounds.searchsorted(common, "right") - 1
        hashes, ends, counts = hashes[common], offsets[rows] + ends[common], counts[common]
        opens = changes(rows, common - np.arange(len(common)))
        first, last = np.flatnonzero(opens), np.flatnonzero(np.roll(opens, -1))
        rows, votes = rows[first], counted[rows[first]]
        starts = _widened(tokens, ends[first], offsets[rows], hashes[first], votes, -1)
        stops = _widened(tokens, ends[last], offsets[rows + 1] - 1, hashes[last], votes, 1) + 1
        stops = np.maximum.accumulate(stops)
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        own_sizes = sizes.take(tokens[ranges(starts, stops - starts)], mode="clip")
        is_long = np.diff(offsets_of(own_sizes)[offsets_of(stops - starts)]) >= SHORTEST
        # A passage is known by the least hash among its commonest windows.
        is_usual = counts >= np.maximum.reduceat(counts, first).repeat(last - first + 1) / 2
        passages = np.minimum.reduceat(np.where(is_usual, hashes, ~np.uint32(0)), first)
        return cls(starts[is_long], stops[is_long], passages[is_long])

    def cut_from(self, fragments: Fragments, rows: Array) -> Fragments:
        """These rows, which ascend, without it."""
        if not len(self.starts) and len(rows) == len(fragments):
            return fragments
        starts = np.sort(np.r_[fragments.offsets[:-1], self.stops], kind="stable")
        stops = np.sort(np.r_[self.starts, fragments.offsets[1:]], kind="stable")
        counts = 1 + np.diff(self.starts.searchsorted(fragments.offsets))
        kept = ranges(offsets_of(counts)[rows], counts[rows])
        return made_of(fragments, rows, starts[kept], (stops - starts)[kept], counts[rows])

    def tally(self, fragments: Fragments) -> dict[str, int]:
        """Each of the commonest passages is quoted from an occurrence of the usual length."""
        lengths, numbers = (
            self.stops - self.starts,
            np.unique(self.passages, return_inverse=True)[1],
        )
        tokens, counts = np.bincount(numbers, lengths), {_TOKENS: int(lengths.sum())}
        for number in np.argsort(-tokens, kind="stable")[:_NAMED]:
            own = np.flatnonzero(numbers == number)
            usual = own[np.argsort(lengths[own], kind="stable")[len(own) // 2]]
            alone = replace(fragments, offsets=np.array([self.starts[usual], self.stops[usual]]))
            text = " ".join(alone.text(0, 4 * _QUOTED).split())[:_QUOTED] if alone.pieces else ""
            name = str(self.passages[usual])
            counts |= {f"{_PASSAGE}{name} {text}": int(tokens[number]), f"times {name}": len(own)}
        return counts


def without_boilerplate(fragments: Fragments) -> Fragments:
    found = Boilerplate.of(fragments, Duplicates(fragments).family)
    return found.cut_from(fragments, np.arange(len(fragments)))


def boilerplate_report(counts: Mapping[str, int]) -> BoilerplateReport | None:
    """From the sum of the buffers' tallies, and the plan's. None if it was not looked for."""
    if _TOKENS not in counts:
        return None
    tokens, texts = Counter[str](), {}
    for key in sorted((key for key in counts if key.startswith(_PASSAGE)), key=counts.__getitem__):
        name, text = key.removeprefix(_PASSAGE).split(" ", 1)
        tokens[name], texts[name] = tokens[name] + counts[key], text
    commonest = [
        Passage(text=texts[name], share=count / counts["tokens"], times=counts[f"times {name}"])
        for name, count in tokens.most_common(_REPORTED)
    ]
    return {"share": counts[_TOKENS] / counts["tokens"], "commonest": commonest}


def _widened(
    tokens: Array, places: Array, limits: Array, window: Array, votes: Array, step: int
) -> Array:
    """Move each place on, for as long as many with the same window meet the same tokens."""
    moving, alike = np.arange(len(places)), window.astype(np.int64)
    for _ in range(2 * _WINDOW):
        can_move = places[moving] != limits[moving]
        moving, alike = moving[can_move], alike[can_move]
        alike = np.unique(alike << 31 | tokens[places[moving] + step], return_inverse=True)[1]
        agreed = np.bincount(alike, votes[moving])[alike] >= MANY
        if not agreed.any():
            break
        moving, alike = moving[agreed], alike[agreed]
        places[moving] += step
    return places


@functools.lru_cache(maxsize=4)
def _token_sizes(pieces: Sequence[bytes]) -> Array:
    """The last is that of an id whose meaning is unknown."""
    sizes = [*map(len, map(bytes.strip, pieces)), _USUAL_BYTES]
    return np.minimum(sizes, _MOST_BYTES).astype(np.uint8)


@kernel
def _windows(tokens: Array, offsets: Array, sizes: Array) -> Arrays:
    """The chosen ones' hashes, their last tokens' places in their rows, and how many a row has."""
    room = offsets[-1] - offsets[0] + 1
    hashes, ends = np.empty(room, np.uint32), np.empty(room, np.uint32)
    per_row, total = np.zeros(len(offsets) - 1, np.int64), 0
    for row in range(len(per_row)):
        state, before = np.uint64(0), total
        for place, token in enumerate(tokens[offsets[row] : offsets[row + 1]]):
            # A token's bytes shift as many older bits out of the window.
            size = np.uint64(sizes[min(unsigned(token), unsigned(len(sizes) - 1))])
            mixed = (np.uint64(token) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) * size
            state = (state << size) + (mixed ^ mixed >> np.uint64(32))
            window = state & np.uint64((1 << _WINDOW) - 1)
            hashed = window * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)
            hashes[unsigned(total)], ends[unsigned(total)] = hashed, place
            total += (hashed % np.uint64(_ONE_IN) == 0) & (size > 0)
        per_row[row] = total - before
    return hashes[:total], ends[:total], per_row


@kernel
def _counts(hashes: Array, offsets: Array, counted: Array, counters: Array) -> Array:
    """For each window, the `counted` rows that have it or another of its counter."""
    for row in range(len(counted)):
        own = hashes[offsets[row] : offsets[row + 1] if counted[row] else 0]
        for i, hashed in enumerate(own):
            ahead = min(offsets[row] + i + _AHEAD, len(hashes) - 1)
            prefetch(counters, _slot(hashes[ahead], counters))
            count = counters[_slot(hashed, counters)]
            counters[_slot(hashed, counters)] = count + (count < _SEEN - 1) | _SEEN
        for hashed in own:
            counters[_slot(hashed, counters)] &= _SEEN - 1
    counts = np.empty(len(hashes), np.uint8)
    for i, hashed in enumerate(hashes):
        counts[i] = counters[_slot(hashed, counters)]
    return counts


@inline
def _slot(hashed: np.uint32, counters: Array) -> np.uint64:
    return np.uint64(hashed) * np.uint64(len(counters)) >> np.uint64(32)
