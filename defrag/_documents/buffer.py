"""The buffer: the documents that may meet in a chunk. Their tokens stay where they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from retrievers import Fragments
from retrievers._shared.kernels import kernel
from retrievers._shared.stretches import copy_spans

from .._support.arrays import Array, offsets_of, rows_by_value

OWN_ID = "<id>"  # as a field's name: the document's id, whichever field it came from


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
    #: For fine-tuning examples: which tokens of each array are trained on.
    targets: Sequence[Array] | None = None
    timed: bool = False

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array) -> "Buffer":
        chosen = rows.tolist()
        metadata = {name: [values[i] for i in chosen] for name, values in self.metadata.items()}
        columns = {n: getattr(self, n)[rows] for n in ("array_of", "starts", "lengths", "docs")}
        return replace(self, metadata=metadata, **columns)

    def gather(self, rows: Array, starts: Array, lengths: Array) -> Array:
        """These stretches of these documents, end to end."""
        offsets = offsets_of(lengths)
        tokens = np.empty(offsets[-1], self.arrays[0].dtype)
        origins = self.starts[rows] + starts
        for number, at in rows_by_value(self.array_of[rows]):
            copy_spans(self.arrays[number], origins[at], tokens, offsets[at], lengths[at])
        return tokens

    def fragments(self, rows: Array, starts: Array, lengths: Array, threads: int = 1) -> Fragments:
        own, tokens = self.take(rows), self.gather(rows, starts, lengths)
        offsets, fields = offsets_of(lengths), dict(own.metadata)
        ids = fields.pop(OWN_ID, None)
        return Fragments(tokens, offsets, self.pieces, fields, own.docs, threads, self.timed, ids)

    def digests(self) -> Array:
        """A hash of each document's tokens and targets."""
        found = np.zeros(len(self), np.uint64)
        for number, at in rows_by_value(self.array_of):
            targets = self.targets[number] if self.targets else None
            own = self.starts[at], 0 * self.starts[at], self.lengths[at]
            found[at] = span_digests(self.arrays[number], targets, *own)
        return found

    def whole(self, threads: int = 1) -> Fragments:
        """Each document as one fragment."""
        rows = np.arange(len(self))
        return self.fragments(rows, 0 * rows, self.lengths, threads)


@kernel
def span_digests(
    tokens: Array, targets: Array | None, origins: Array, starts: Array, lengths: Array
) -> Array:
    """Sums of hashes of (position, token). A document's add up to the same however it is cut."""
    digests = np.zeros(len(lengths), np.uint64)
    for span in range(len(lengths)):
        for i in range(lengths[span]):
            position = np.uint64(starts[span] + i + 1)
            value = np.uint64(tokens[origins[span] + i]) | position << np.uint64(33)
            if targets is not None:
                value |= np.uint64(targets[origins[span] + i]) << np.uint64(32)
            value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            digests[span] += value ^ value >> np.uint64(31)
    return digests
