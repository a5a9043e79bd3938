"""The buffer: the documents that may meet in a chunk. Their tokens stay where they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from retrievers import Fragments

from .._arrays import Array, offsets_of, rows_by_value
from .gather import copy_spans


@dataclass(frozen=True)
class Buffer:
    """Document i is arrays[array_of[i]][starts[i]:][:lengths[i]]. None is empty."""

    arrays: Sequence[Array]
    array_of: Array
    starts: Array
    lengths: Array
    #: The documents' numbers in the input.
    docs: Array
    pieces: Sequence[bytes] | None
    metadata: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    #: For fine-tuning examples held in one array: which of its tokens are trained on.
    targets: Array | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array) -> "Buffer":
        chosen = rows.tolist()
        return replace(
            self,
            array_of=self.array_of[rows],
            starts=self.starts[rows],
            lengths=self.lengths[rows],
            docs=self.docs[rows],
            metadata={name: [values[i] for i in chosen] for name, values in self.metadata.items()},
        )

    def gather(self, rows: Array, starts: Array, lengths: Array) -> Array:
        """These stretches of these documents, end to end."""
        offsets = offsets_of(lengths)
        tokens = np.empty(offsets[-1], self.arrays[0].dtype)
        origins = self.starts[rows] + starts
        for number, at in rows_by_value(self.array_of[rows]):
            copy_spans(self.arrays[number], origins[at], tokens, offsets[at], lengths[at])
        return tokens

    def fragments(self, rows: Array, starts: Array, lengths: Array, threads: int = 1) -> Fragments:
        chosen = self.take(rows)
        tokens = self.gather(rows, starts, lengths)
        return Fragments(
            tokens, offsets_of(lengths), self.pieces, chosen.metadata, chosen.docs, threads
        )
