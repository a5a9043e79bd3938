"""Choose where a long document is cut, without adding a cut.

All its pieces but one fill a chunk. The short one may be its start, its end, or lie between two
others; the choice is the one whose cuts part the fewest tokens from their last occurrence.
"""

import numpy as np

from retrievers._jit import kernel, signed
from retrievers._threads import over_rows

from .._arrays import Array, offsets_of, rows_by_value
from .buffer import Buffer

_SLOT_BITS = 17
_PAIR_WEIGHT = 2.0  # against a single token's


def short_piece_places(buffer: Buffer, chunk_size: int, threads: int) -> Array:
    """For each document, how many full pieces come before its short one."""
    places: Array = buffer.lengths // chunk_size
    (long,) = np.nonzero((places > 0) & (buffer.lengths % chunk_size > 0))

    def choose(first: int, stop: int) -> None:
        for number, at in rows_by_value(buffer.array_of[long[first:stop]]):
            rows, tokens = long[first:stop][at], buffer.arrays[number].view()
            tokens.flags.writeable = (
                False  # as mapped files are, so that one compiled kernel serves both
            )
            places[rows] = _choose(tokens, buffer.starts[rows], buffer.lengths[rows], chunk_size)

    over_rows(choose, offsets_of(buffer.lengths[long]), threads)
    return places


@kernel
def _choose(tokens: Array, starts: Array, lengths: Array, size: int) -> Array:
    places = np.empty(len(starts), np.int64)
    # Where each pair of tokens, and each token, was last seen. Clocks run on across documents.
    last_pair, last_token = np.full(1 << _SLOT_BITS, -size - 1), np.full(1 << _SLOT_BITS, -size - 1)
    clock = 0
    for doc in range(len(starts)):
        ids = tokens[starts[doc] : starts[doc] + lengths[doc]]
        # links[c] ends up as the weight of the links that a cut before token c would break.
        links, previous = np.zeros(len(ids) + 1, np.float32), 0
        for i in range(len(ids)):
            token = signed(ids[i])
            pair_slot = np.uint64(
                (previous * 0x9E3779B1 + token) * 0x2C1B3C6D & 0xFFFFFFFF
            ) >> np.uint64(32 - _SLOT_BITS)
            token_slot = np.uint64(token & ((1 << _SLOT_BITS) - 1))
            for gap, weight in (
                (clock + i - last_pair[pair_slot], _PAIR_WEIGHT),
                (clock + i - last_token[token_slot], 1.0),
            ):
                links[np.uint64(i + 1 - gap * (gap < size))] += weight
                links[np.uint64(i + 1)] -= weight
            last_pair[pair_slot] = last_token[token_slot] = clock + i
            previous = token
        clock += len(ids) + size
        links = np.cumsum(links)
        full, rest = divmod(len(ids), size)
        cost, least, places[doc] = 0.0, 0.0, full
        for place in range(full - 1, -1, -1):  # moving the short piece forward moves one cut
            cost += links[place * size + rest] - links[(place + 1) * size]
            if cost < least:
                least, places[doc] = cost, place
    return places
