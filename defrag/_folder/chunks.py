"""Chunks with their spans: one, or a shard's worth. Nothing else decodes a shard's arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._documents.buffer import span_digests
from .._documents.fields import KEPT_PREFIX, kept_values
from .._plan.plan import SPAN_DTYPE, spans
from .._support import arrow
from .._support.arrays import Array, offsets_of, ranges, read_only

SPAN_COLUMNS = ("offset", "doc", "start", "length", "group")
_BATCH_TOKENS = 1 << 21


@dataclass(frozen=True, eq=False)
class Chunk:
    """`tokens` has chunk_size ids; whatever no span covers is padding. `spans` has one row a
    fragment, in order, with the fields offset, doc, start, length and group. For fine-tuning data,
    `targets` says which tokens are trained on."""

    tokens: Array
    spans: Array
    targets: Array | None = None
    _table: Any = field(default=None, repr=False)
    _first: int = field(default=0, repr=False)

    @property
    def ids(self) -> list[str | None]:
        """Each span's document id, as the input gave it."""
        return list(self._rows()["id"].to_pylist())

    @property
    def fields(self) -> dict[str, list[Any]]:
        """Each kept field, with a value for each span."""
        return kept_values(self._rows())

    def _rows(self) -> Any:
        return self._table.slice(self._first, len(self.spans))


@dataclass(frozen=True)
class Chunks:
    tokens: Array
    #: For fine-tuning data, one bit a token.
    target_bits: Array | None
    #: Their rows of the spans file. Chunk i has the rows starts[i]:starts[i + 1], perhaps none.
    table: Any
    starts: Array
    #: Their numbers in the folder.
    numbers: Array

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, row: int) -> Chunk:
        first, stop = self.starts[row], self.starts[row + 1]
        return Chunk(self.tokens[row], self.spans[first:stop], self.targets(row), self.table, first)

    def take(self, rows: Array) -> "Chunks":
        counts = self.starts[rows + 1] - self.starts[rows]
        table = self.table.take(arrow.from_numbers(ranges(self.starts[rows], counts)))
        bits = None if self.target_bits is None else self.target_bits[rows]
        return Chunks(self.tokens[rows], bits, table, offsets_of(counts), self.numbers[rows])

    def batches(self, rows: Array) -> Iterator["Chunks"]:
        step = max(1, _BATCH_TOKENS // self.tokens.shape[1])
        return (self.take(rows[first : first + step]) for first in range(0, len(rows), step))

    def column(self, name: str) -> Array:
        return arrow.to_numbers(self.table[name])

    def sources(self, rows: Array) -> Array:
        """In a blend, the folder that each of these chunks came from. They must have spans."""
        found: Array = self.column("source")[self.starts[rows]]
        return found

    def plan(self) -> Array:
        """A column that an older folder lacks is 0."""
        names = set(SPAN_DTYPE.names or ()) & set(self.table.column_names)
        return spans(**{name: self.column(name) for name in names})

    def targets(self, rows: int | slice = slice(None)) -> Array | None:
        if self.target_bits is None:
            return None
        return np.unpackbits(self.target_bits[rows], -1, self.tokens.shape[1]).view(bool)

    @cached_property
    def spans(self) -> Array:
        found = np.empty(len(self.table), [(name, np.int64) for name in SPAN_COLUMNS])
        for name in SPAN_COLUMNS:
            found[name] = self.column(name)
        return read_only(found)

    @cached_property
    def has_fields(self) -> bool:
        return any(name.startswith(KEPT_PREFIX) for name in self.table.column_names)

    @cached_property
    def loads(self) -> Array:
        return np.diff(offsets_of(self.column("length"))[self.starts])

    @cached_property
    def real(self) -> Array:
        """Where the chunks are not padding."""
        real: Array = np.arange(self.tokens.shape[1]) < self.loads[:, None]
        return real

    def digests(self, targets: Array | None) -> Array:
        """Of each span's tokens, and perhaps their `targets`."""
        corners = np.repeat(np.arange(len(self)), np.diff(self.starts)) * self.tokens.shape[1]
        offsets, starts, lengths = (self.spans[n].copy() for n in ("offset", "start", "length"))
        flags = None if targets is None else targets.view(np.uint8).ravel()
        return span_digests(self.tokens.ravel(), flags, corners + offsets, starts, lengths)
