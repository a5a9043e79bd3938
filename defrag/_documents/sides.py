"""--validation: which documents are held out. A document's side follows from that document alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrievers._shared import values
from retrievers._shared.kernels import kernel

from .._support.arrays import Array, mix, offsets_of, read_only, rows_by_value
from .._support.errors import DefragError
from .buffer import OWN_ID, Buffer
from .fields import WAS_HELD_OUT


@dataclass(frozen=True)
class Sides:
    share: float
    field: str | None
    #: Whether what a packed folder trained on stays training data. What it held out always stays so.
    keeps_training: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Sides | None":
        given, field = options.get("validation"), options.get("validation_by")
        if given in (None, "none"):
            if field:
                raise DefragError("--validation-by needs --validation with a share")
            return None
        match = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) ?(%?)", str(given))
        if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) < 1:
            demand = "--validation must be a share such as 1% or 0.01, or none"
            raise DefragError(f"{demand}, not {given!r}")
        return cls(share, (options.get("keep_together") if field is None else field) or None)

    def held_out(self, buffer: Buffer, eos_id: int) -> Array:
        """By a hash of the field's value, or else the id, or else the text. These must never change."""
        keys = list(map(values.id_key, buffer.metadata[OWN_ID]))
        if self.field:
            pairs = zip(buffer.metadata[self.field], keys, strict=True)
            keys = [values.key(value) or name for value, name in pairs]
        hashes = values.hashes(keys)
        if len(rows := np.flatnonzero([not key for key in keys])):
            hashes[rows] = _by_content(buffer.take(rows), eos_id)
        before = np.array(buffer.metadata.get(WAS_HELD_OUT.name), float)  # NaN if it had no side
        is_settled = ~np.isnan(before) if self.keeps_training else before == 1
        return np.where(is_settled, before == 1, hashes / 2.0**64 < self.share)


def _by_content(buffer: Buffer, eos_id: int) -> Array:
    """Of the decoded bytes without white space and EOS, which lossless tokenizers agree on."""
    assert buffer.pieces is not None
    letters = np.frombuffer(b"".join(buffer.pieces), np.uint8)
    offsets, hashes = offsets_of(list(map(len, buffer.pieces))), np.zeros(len(buffer), np.uint64)
    for number, at in rows_by_value(buffer.array_of):
        tokens, starts, lengths = buffer.arrays[number], buffer.starts[at], buffer.lengths[at]
        lengths = lengths - (tokens[starts + lengths - 1] == eos_id)
        hashes[at] = _fnv(read_only(tokens), starts, lengths, letters, offsets)
    return mix(hashes)


@kernel
def _fnv(tokens: Array, starts: Array, lengths: Array, letters: Array, offsets: Array) -> Array:
    hashes = np.empty(len(starts), np.uint64)
    for row in range(len(starts)):
        state = np.uint64(0xCBF29CE484222325)
        for token in tokens[starts[row] : starts[row] + lengths[row]]:
            for place in range(offsets[token], offsets[token + 1]):
                if letters[place] > 32:
                    state = (state ^ np.uint64(letters[place])) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes
