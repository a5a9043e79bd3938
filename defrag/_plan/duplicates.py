"""Near-duplicates: fragments whose token 5-grams have a Jaccard similarity of at least 0.8.

MinHash sketches propose pairs, and the exact similarity decides. A family is a set of fragments
that such pairs connect.
"""

import numpy as np

from retrievers import Fragments
from retrievers._shared.kernels import (
    Arrays,
    inline,
    inner,
    kernel,
    over_rows,
    read_only,
    root_of,
    signed,
)

from .._support.arrays import Array, places_in_runs
from .._support.lazy import lazy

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
