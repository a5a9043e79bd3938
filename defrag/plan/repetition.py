"""Near-duplicates: fragments whose token 5-grams have a Jaccard similarity of at least 0.8.

MinHash sketches propose pairs, and the exact similarity decides. A family is a set of fragments
that such pairs connect.

Boilerplate: passages that many documents repeat word for word, such as footers and licences.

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

from defrag.support.arrays import Array, changes, lazy, offsets_of, places_in_runs, ranges
from retrievers import Fragments
from retrievers.kernels import (
    Arrays,
    inline,
    inner,
    kernel,
    made_of,
    over_rows,
    prefetch,
    read_only,
    root_of,
    signed,
    unsigned,
)

SHINGLE = 5
SIMILARITY = 0.8

BINS = 64  # of a sketch; more would spare exact comparisons, for a byte a fragment each
BANDS = BINS // 4
# A pair at 0.8 agrees in 51 bins on average, with a standard deviation of 3.
_LIKELY, _POSSIBLE = 42, 28
_RECENT = 4  # fragments compared in each band's bucket
_MISSES = 3  # exact comparisons that a fragment may fail before its search ends
# Between the sides of a split none should be missed, so that search is wider.
_WORTH_COMPARING, _NEARBY, _PROPOSED = 39, 64, 4


class Duplicates:
    def __init__(self, fragments: Fragments) -> None:
        tokens, offsets, threads = fragments.tokens, fragments.offsets, fragments.threads
        parts = over_rows(lambda a, b: _sketch(tokens, offsets[a : b + 1]), offsets, threads)
        self.sketches = np.concatenate(parts)
        self._corpus = tokens, offsets, self.sketches

    @lazy
    def family(self) -> Array:
        """A number that the members of a family share; -1 for a fragment without one."""
        roots = _families(*self._corpus, self.sketches.view(np.uint32))
        return np.where(np.bincount(roots)[roots] > 1, roots, -1).astype(np.int32)

    def copies(self, starts: Array) -> Array:
        """Whether each fragment has a near-duplicate earlier in its run, starts[i]:starts[i + 1]."""
        return _copies(starts, *self._corpus)

    def split_runs(self, nodes: Array, firsts: Array, opens: Array) -> None:
        """Also open a run at each bundle, firsts[i]:firsts[i + 1], with a near-duplicate earlier in its own.

        Every pair in a run is compared, so this holds even for those the family search missed.
        """
        _split_runs(nodes, firsts, opens, self.family, self._corpus)


def likely_pairs(sketches: Array, band: int) -> Array:
    """Rows that agree in this band and in most bins: the earlier, the later, the bins that differ."""
    keys = sketches.view(np.uint32)
    # The next band sorts a crowded bucket, so that those most alike stand near each other.
    order = np.argsort(keys[:, band].astype(np.uint64) << 32 | keys[:, band - 1], kind="stable")
    before = places_in_runs(keys[order, band])
    places = np.flatnonzero(before)
    others = _likeliest(read_only(sketches), order, places, before[places].clip(max=_NEARBY))
    is_found = others[:, :, 0] >= 0
    rows = order[places].repeat(is_found.sum(axis=1))
    other, agreement = others[is_found].T
    return np.stack([np.minimum(rows, other), np.maximum(rows, other), BINS - agreement], 1)


@inline
def _shingle(tokens: Array, i: int) -> np.uint64:
    low = np.uint64(tokens[i]) | np.uint64(tokens[i + 1]) << np.uint64(21)
    low |= np.uint64(tokens[i + 2]) << np.uint64(42)
    high = np.uint64(tokens[i + 3]) | np.uint64(tokens[i + 4]) << np.uint64(32)
    mixed = low * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29) ^ high) * np.uint64(0xBF58476D1CE4E5B9)


@kernel
def _sketch(tokens: Array, offsets: Array) -> Array:
    """One hash a 5-gram picks a bin and competes in it; an empty bin borrows from another."""
    sketches = np.zeros((len(offsets) - 1, BINS), np.uint8)
    least, empty = np.empty(BINS, np.uint64), ~np.uint64(0)
    for row in range(len(sketches)):
        ids = tokens[offsets[row] : offsets[row + 1]]
        if len(ids) < SHINGLE:
            continue
        least[:] = empty
        for i in range(len(ids) - SHINGLE + 1):
            hashed = _shingle(ids, i)
            least[hashed >> np.uint64(58)] = min(least[hashed >> np.uint64(58)], hashed)
        for own in range(BINS):
            donor, state = own, own + 1
            while least[donor] == empty:
                state = (state * 0x2C9277B5 + 0xAC564B05) & 0xFFFFFFFF
                donor = state >> 26
            sketches[row, own] = least[donor] * np.uint64(2 * own + 1) >> np.uint64(32)
    return sketches


@inline
def _agreement(sketches: Array, a: int, b: int) -> int:
    same = 0
    for column in range(BINS):
        same += sketches[a, column] == sketches[b, column]
    return same


@kernel
def _likeliest(sketches: Array, order: Array, places: Array, before: Array) -> Array:
    """For each place in the `order`, the few rows just before it that agree most, and how much."""
    found = np.full((len(places), _PROPOSED, 2), -1)
    for number, place in enumerate(places):
        for other in order[place - before[number] : place]:
            agreement = _agreement(sketches, order[place], other)
            worst = found[number, np.argmin(found[number, :, 1])]
            if agreement >= _WORTH_COMPARING and agreement > worst[1]:
                worst[0], worst[1] = other, agreement
    return found


@inner
def _similar(tokens: Array, offsets: Array, a: int, b: int) -> bool:
    bits = 4
    while 1 << bits < 2 * (offsets[a + 1] - offsets[a] + offsets[b + 1] - offsets[b]):
        bits += 1
    keys, sides = np.empty(1 << bits, np.uint64), np.zeros(1 << bits, np.uint8)
    either = both = 0
    for side, row in ((1, a), (2, b)):
        for i in range(offsets[row], offsets[row + 1] - SHINGLE + 1):
            hashed = _shingle(tokens, i)
            slot = signed(hashed >> np.uint64(64 - bits))
            while sides[slot] and keys[slot] != hashed:
                slot = (slot + 1) & (len(keys) - 1)
            either += sides[slot] == 0
            both += sides[slot] == 1 and side == 2
            keys[slot] = hashed
            sides[slot] |= side
    return both > 0 and both >= SIMILARITY * either


@inline
def _is_copy(tokens: Array, offsets: Array, sketches: Array, a: int, b: int) -> bool:
    if offsets[a + 1] - offsets[a] < SHINGLE or _agreement(sketches, a, b) < _POSSIBLE:
        return False
    return _similar(tokens, offsets, a, b)


@kernel
def _families(tokens: Array, offsets: Array, sketches: Array, keys: Array) -> Array:
    """`keys` are the sketches again, in bands of four bins."""
    rows, bands = keys.shape
    earlier = np.empty((rows, bands), np.int32)
    latest = np.empty(4 * rows + 1, np.int32)
    for band in range(bands):
        latest[:] = -1
        for row in range(rows):
            earlier[row, band] = -1
            if offsets[row + 1] - offsets[row] >= SHINGLE:
                slot = (signed(keys[row, band]) * 0x2C1B3C6D & 0xFFFFFFFF) * len(latest) >> 32
                earlier[row, band], latest[slot] = latest[slot], row
    parent, tried_by = np.arange(rows), np.full(rows, -1)
    for row in range(rows):
        misses = 0
        for band in range(bands):
            other = earlier[row, band]
            for _ in range(_RECENT):
                if other < 0 or misses == _MISSES:
                    break
                if tried_by[other] != row and keys[other, band] == keys[row, band]:
                    tried_by[other] = row
                    apart = root_of(parent, other) != root_of(parent, row)
                    if apart and _agreement(sketches, row, other) >= _LIKELY:
                        if _similar(tokens, offsets, row, signed(other)):
                            parent[root_of(parent, row)] = root_of(parent, other)
                        else:
                            misses += 1
                other = earlier[other, band]
    for row in range(rows):
        parent[row] = root_of(parent, row)
    return parent


@kernel
def _split_runs(nodes: Array, firsts: Array, opens: Array, family: Array, corpus: Arrays) -> None:
    tokens, offsets, sketches = corpus
    run = 0
    for bundle in range(len(firsts) - 1):
        first = firsts[bundle]
        for node in nodes[first : firsts[bundle + 1]]:
            for other in nodes[first if opens[first] else run : first]:
                same_family = family[node] >= 0 and family[node] == family[other]
                if same_family or _is_copy(tokens, offsets, sketches, node, other):
                    opens[first] = True
                    break
        if opens[first]:
            run = first


@kernel
def _copies(starts: Array, tokens: Array, offsets: Array, sketches: Array) -> Array:
    copied = np.zeros(len(sketches), np.bool_)
    for run in range(len(starts) - 1):
        for row in range(starts[run], starts[run + 1]):
            for other in range(starts[run], row):
                if _is_copy(tokens, offsets, sketches, row, other):
                    copied[row] = True
                    break
    return copied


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
