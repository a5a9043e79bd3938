"""--validation: which documents are held out. A document's side follows from that document alone."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from retrievers._shared.kernels import kernel
from retrievers._shared.values import value_key

from .._options.settings import Settings
from .._support.arrays import Array, mix, offsets_of, read_only, rows_by_value
from .._support.errors import DefragError
from .buffer import OWN_ID, Buffer


@dataclass(frozen=True)
class Sides:
    share: float
    field: str | None

    @classmethod
    def of(cls, settings: Settings) -> "Sides | None":
        given, field = settings.split["validation"], settings.split["validation_by"]
        if given is None:
            if field:
                raise DefragError("--validation-by needs --validation")
            return None
        match = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) ?(%?)", str(given))
        if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) < 1:
            raise DefragError(f"--validation must be a share such as 1% or 0.01, not {given!r}")
        return cls(share, field or settings.plan["keep_together"])

    @property
    def fields(self) -> list[str]:
        return [self.field or OWN_ID]

    def held_out(self, buffer: Buffer) -> Array:
        """By a hash of the field's value, or else the id, or else the text. These must never change."""
        keys = list(buffer.metadata[OWN_ID])
        if self.field:
            keys = [
                _as_text(v) or key for v, key in zip(buffer.metadata[self.field], keys, strict=True)
            ]
        encoded = ((key or "").encode(errors="surrogatepass") for key in keys)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(keys))
        if len(rows := np.flatnonzero([not key for key in keys])):
            hashes[rows] = _by_content(buffer, rows)
        held: Array = hashes / 2.0**64 < self.share
        return held


def _as_text(value: Any) -> str | None:
    """5 and "5" are alike, so that saving a corpus as CSV moves nothing."""
    return value if isinstance(value, str) else value_key(value)


def _by_content(buffer: Buffer, rows: Array) -> Array:
    """Of the decoded bytes without white space, which lossless tokenizers agree on."""
    assert buffer.pieces is not None
    spelling = (
        np.frombuffer(b"".join(buffer.pieces), np.uint8),
        offsets_of(list(map(len, buffer.pieces))),
    )
    hashes = np.zeros(len(rows), np.uint64)
    for number, at in rows_by_value(buffer.array_of[rows]):
        own = buffer.starts[rows[at]], buffer.lengths[rows[at]]
        hashes[at] = _fnv(read_only(buffer.arrays[number]), *own, *spelling)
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
