"""The buffer: the documents that may meet in a chunk. Their tokens stay where they are.

The record fields that a run stores beside the tokens: for each use of a field, one column.

Kept fields are stored as JSON text, and each has one type over a whole folder.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.support.arrays import (
    ARROW_TEXT,
    Array,
    offsets_of,
    rows_by_value,
    string_lengths,
    strings_to_arrow,
)
from defrag.support.errors import DefragError
from retrievers import Fragments, values
from retrievers.kernels import copy_spans, kernel
from retrievers.values import FieldType

#: The name of the column that holds each document's 128-bit content hash, as 16 bytes.
CONTENT_HASH = "<hash>"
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


# The uses. Kept fields and ties go on into the spans files, under the same names.
KEPT, TIE, READ, VECTOR = "field", "tie", "read", "vector"
_STORED: dict[str, Callable[[Any], str | bytes | None]] = {
    KEPT: values.stored_kept,
    TIE: values.stored_tie,
    READ: values.stored,
    VECTOR: values.stored_vector,
}
KEPT_PREFIX = f"{KEPT}:"  # of the kept fields' columns
# What samples and rows hold already, or what a trainer would take for something else.
_TAKEN = (
    "input_ids labels targets position_ids attention_mask seq_lengths doc_ids doc_lengths docs chunk "
    "fragment_lens fragment_groups epoch corpus_idx source_name completion_mask assistant_masks"
)


class Field(NamedTuple):
    use: str
    name: str

    @property
    def column(self) -> str:
        return "id" if self == ID else f"{self.use}:{self.name}"

    def stored(self, found: Sequence[Any]) -> tuple[Any, dict[int, str]]:
        """Its column, and what is wrong with the rows whose values cannot be stored."""
        cells, faults, store = [], {}, _STORED[self.use]
        for row, value in enumerate(found):
            try:
                cells.append(store(value))
            except values.BadValue as error:
                cells.append(None)
                faults[row] = f"field {self.name!r} {error}"
        kind = pa.large_binary() if self.use == VECTOR else ARROW_TEXT
        return strings_to_arrow(cells, kind), faults

    def type_of(self, column: Any) -> FieldType | None:
        """None if it has no value. Only a kept field is worth parsing for its exact type."""
        if self.use == KEPT:
            return values.type_of(self.restored(column))
        parts = column[:64], column  # the head nearly always settles it
        return "json" if any(set(p.to_pylist()) - {None, "null", "NaN"} for p in parts) else None

    def restored(self, column: Any) -> list[Any]:
        if self.use == VECTOR:
            return [np.frombuffer(cell or b"", np.float32) for cell in column.to_pylist()]
        return list(column.to_pylist()) if self == ID else values.restored(column.to_pylist())


ID = Field(READ, OWN_ID)
# What a packed folder says of each of its documents: its folder in a blend, and if it was held out.
SOURCE, WAS_HELD_OUT = Field(READ, "<source>"), Field(READ, "<held out>")


def span_bytes(table: Any) -> Array:
    """For each row of a block or a spans file, the size of its kept fields and ties."""
    sizes = np.zeros(len(table), np.int64)
    for name in table.column_names if len(table) else ():
        if name.partition(":")[0] in (KEPT, TIE):
            sizes += string_lengths(table[name])
    return sizes


def refuse_taken(names: Iterable[str]) -> None:
    for name in set(names) & set(_TAKEN.split()):
        raise DefragError(f"--keep-field {name}: samples use that name; rename the field")


def merged_types(several: Iterable[Mapping[str, FieldType | None]]) -> dict[str, FieldType | None]:
    found: dict[str, FieldType | None] = {}
    for types in several:
        found |= {name: values.common_type([found.get(name), kind]) for name, kind in types.items()}
    return found


def kept_values(table: Any) -> dict[str, list[Any]]:
    """The kept fields of some rows of a spans file."""
    return {
        name.removeprefix(KEPT_PREFIX): values.restored(table[name].to_pylist())
        for name in table.column_names
        if name.startswith(KEPT_PREFIX)
    }
