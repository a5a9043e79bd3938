"""Choose where a long document is cut, without adding a cut.

All its pieces but one fill a chunk. The short one may be its start, its end, or lie between two
others. The choice is the one whose pieces a small cache model, which restarts in each, predicts
best: that keeps what repeats on one side of a cut.
"""

import numpy as np

from retrievers._kernels import inline, kernel, over_rows, unsigned

from ...._core.arrays import Array, offsets_of, read_only, rows_by_value
from ...._core.buffer import Buffer

_SLOT_BITS = 16  # tokens and pairs that share a slot count as one, which is close enough
_TOKEN_PRIOR, _PAIR_PRIOR = 2000.0, 4.0
_BACKGROUND_TOKENS = 1 << 22
_BATCH = 16  # probabilities multiplied before a logarithm is taken


def short_piece_places(buffer: Buffer, chunk_size: int, threads: int) -> Array:
    """For each document, how many full pieces come before its short one."""
    places: Array = buffer.lengths // chunk_size
    (long,) = np.nonzero((places > 0) & (buffer.lengths % chunk_size > 0))
    if not len(long):
        return places
    prior = _token_prior(buffer)

    def choose(first: int, stop: int) -> None:
        for number, at in rows_by_value(buffer.array_of[long[first:stop]]):
            rows, tokens = long[first:stop][at], read_only(buffer.arrays[number])
            places[rows] = _choose(
                tokens, buffer.starts[rows], buffer.lengths[rows], chunk_size, prior
            )

    over_rows(choose, offsets_of(buffer.lengths[long]), threads)
    return places


def _token_prior(buffer: Buffer) -> Array:
    """The counts that each piece starts with, from the middles of a sample of the documents."""
    rows = np.arange(0, len(buffer), 1 + int(buffer.lengths.sum()) // _BACKGROUND_TOKENS)
    lengths = buffer.lengths[rows].clip(max=_BACKGROUND_TOKENS >> 6)
    sample = buffer.gather(rows, (buffer.lengths[rows] - lengths) // 2, lengths)
    counts = np.bincount(sample.astype(np.uint16), minlength=1 << _SLOT_BITS) + 0.5
    prior: Array = (counts * (_TOKEN_PRIOR / counts.sum())).astype(np.float32)
    return prior


@kernel
def _choose(tokens: Array, starts: Array, lengths: Array, size: int, prior: Array) -> Array:
    places = np.empty(len(starts), np.int64)
    counts = np.zeros((2, 1 << _SLOT_BITS), np.uint16)
    odds = np.empty(size, np.float32)
    for doc in range(len(starts)):
        ids = tokens[starts[doc] : starts[doc] + lengths[doc]]
        full, rest = divmod(len(ids), size)
        # Moving the short piece back by one place trades a late full piece for an early one.
        traded, least = 0.0, np.inf
        for place in range(full + 1):
            early = ids[place * size : (place + 1) * size]
            _predict(early, prior, counts, odds)
            short = _cost(odds[:rest])
            if traded + short <= least:
                least, places[doc] = traded + short, place
            if place < full:
                traded += short + _cost(odds[rest:])
                _predict(ids[place * size + rest : (place + 1) * size + rest], prior, counts, odds)
                traded -= _cost(odds)
    return places


@kernel
def _predict(ids: Array, prior: Array, counts: Array, odds: Array) -> None:
    """Each token's probability after those before it."""
    singles, pairs = counts[0], counts[1]
    previous, after_previous = np.uint16(0), np.float32(0)
    for i in range(len(ids)):
        token = np.uint16(ids[i])
        pair, seen = _pair_slot(previous, token), np.float32(singles[token])
        alone = (seen + prior[token]) / (np.float32(i) + np.float32(_TOKEN_PRIOR))
        # A slot may hold other pairs too, but no pair is more frequent than its first token.
        together = min(np.float32(pairs[pair]), after_previous)
        odds[i] = (together + np.float32(_PAIR_PRIOR) * alone) / (
            after_previous + np.float32(_PAIR_PRIOR)
        )
        singles[token] += 1
        pairs[pair] += 1
        previous, after_previous = token, seen
    if len(ids) > 512:
        counts[:] = 0
    else:
        previous = np.uint16(0)
        for i in range(len(ids)):
            token = np.uint16(ids[i])
            singles[token] = pairs[_pair_slot(previous, token)] = 0
            previous = token


@inline
def _pair_slot(first: np.uint16, second: np.uint16) -> int:
    mixed = np.uint32((np.uint32(first) << 16 | np.uint32(second)) * 0x9E3779B1)
    return unsigned(mixed >> (32 - _SLOT_BITS))


@inline
def _cost(odds: Array) -> float:
    total = 0.0
    for first in range(0, len(odds), _BATCH):
        product = 1.0
        for probability in odds[first : first + _BATCH]:
            product *= probability
        total -= np.log(product)
    return total
