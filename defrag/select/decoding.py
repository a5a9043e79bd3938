"""Turn tokens back into bytes, for the rules that compare documents by their text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from defrag.support.arrays import Array, lengths_to_offsets
from defrag.tokenize.backends import Texts
from defrag.tokenize.turns import ANSWER_MARK, PROMPT_MARK
from retrievers.kernels import kernel, read_only, unsigned

# Decoding copies this many bytes at a time, and overwrites the surplus with the next token's. That
# spares a mispredicted branch for nearly every token. Both arrays have room for it at their ends.
_COPY_BYTES = 8


class Spellings(NamedTuple):
    """The bytes of all token ids end to end, and where those of each id start."""

    data: Array
    offsets: Array

    @classmethod
    def of(cls, pieces: Sequence[bytes]) -> "Spellings":
        """Return the spellings of a vocabulary in which token t stands for `pieces[t]`."""
        data = np.frombuffer(b"".join(pieces) + bytes(_COPY_BYTES), np.uint8)
        return cls(data, lengths_to_offsets([len(piece) for piece in pieces]))

    def decode(
        self, tokens: Array, starts: Array, stops: Array, targets: Array | None = None
    ) -> Texts:
        """Return the text of each stretch of tokens.

        With `targets`, each run of trained tokens and each run of others starts with a turn's mark.
        """
        targets = np.zeros(0, np.uint8) if targets is None else targets
        tokens, targets, starts, stops = map(read_only, (tokens, targets, starts, stops))
        return Texts(*_decode(tokens, targets, starts, stops, self.data, self.offsets))


@kernel
def _decode(
    tokens: Array,
    targets: Array,
    starts: Array,
    stops: Array,
    piece_bytes: Array,
    piece_offsets: Array,
) -> tuple[Array, Array]:
    """Return the bytes of each stretch of tokens, and their offsets. `targets` may be empty."""
    has_targets = len(targets) > 0
    size = 0
    for row in range(len(starts)):
        for token in tokens[starts[row] : stops[row]]:
            size += piece_offsets[token + 1] - piece_offsets[token] + has_targets
    data = np.empty(size + _COPY_BYTES, np.uint8)
    offsets = np.zeros(len(starts) + 1, np.int64)

    end = 0
    for row in range(len(starts)):
        for place in range(starts[row], stops[row]):
            if has_targets and (place == starts[row] or targets[place] != targets[place - 1]):
                data[end] = ANSWER_MARK if targets[place] else PROMPT_MARK
                end += 1
            token = tokens[place]
            source = piece_offsets[token]
            length = piece_offsets[token + 1] - source
            for copied in range(0, length, _COPY_BYTES):
                for i in range(_COPY_BYTES):
                    data[unsigned(end + copied + i)] = piece_bytes[unsigned(source + copied + i)]
            end += length
        offsets[row + 1] = end
    return data[:end], offsets
