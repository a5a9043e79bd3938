"""Chunks a few thousand at a time, which is how every export reads a folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .. import _arrow
from .._arrays import Array, offsets_of, ranges
from .._folder import attention as spans
from .._folder.reader import PackedFolder, Shard

_BATCH_TOKENS = 1 << 21


@dataclass(frozen=True)
class Batch:
    chunks: Array
    #: Their rows of the spans table, in the chunks' order.
    table: Any
    targets: Array | None

    @classmethod
    def of(cls, shard: Shard, rows: Array) -> "Batch":
        at = ranges(shard.starts[rows], shard.starts[rows + 1] - shard.starts[rows])
        size = shard.chunks.shape[1]
        targets = (
            None
            if shard.targets is None
            else np.unpackbits(shard.targets[rows], axis=1, count=size).view(bool)
        )
        return cls(shard.chunks[rows], shard.table.take(_arrow.from_numbers(at)), targets)

    def column(self, name: str) -> Array:
        return _arrow.to_numbers(self.table[name])

    @cached_property
    def starts(self) -> Array:
        """Chunk i has the spans starts[i]:starts[i + 1]."""
        return np.append(np.flatnonzero(self.column("offset") == 0), len(self.table))

    @cached_property
    def loads(self) -> Array:
        return np.diff(offsets_of(self.column("length"))[self.starts])

    @cached_property
    def real(self) -> Array:
        """Where the chunks are not padding."""
        real: Array = np.arange(self.chunks.shape[1]) < self.loads[:, None]
        return real

    def attention(self, mode: str) -> tuple[Array, Array]:
        """The lengths of all attention spans, and their offsets by chunk."""
        opens = spans.span_openers(self.column("chunk"), self.column("group"), mode)
        return np.diff(offsets_of(self.column("length"))[np.append(opens, True)]), offsets_of(
            opens
        )[self.starts]

    def padded(self, values: Array, fill: int) -> Array:
        """Values of the real tokens, in the chunks' shape."""
        rows = np.full(self.chunks.shape, fill, values.dtype)
        rows[self.real] = values
        return rows

    def labels(self, lengths: Array) -> Array:
        """Of the real tokens, end to end."""
        return spans.labels(
            self.chunks[self.real],
            lengths,
            None if self.targets is None else self.targets[self.real],
        )


def batches_of(shard: Shard, rows: Array) -> Iterator[Batch]:
    step = max(1, _BATCH_TOKENS // shard.chunks.shape[1])
    return (Batch.of(shard, rows[first : first + step]) for first in range(0, len(rows), step))


def all_batches(folder: PackedFolder) -> Iterator[Batch]:
    return (
        batch
        for shard in folder._shards()
        for batch in batches_of(shard, np.arange(len(shard.chunks)))
    )
