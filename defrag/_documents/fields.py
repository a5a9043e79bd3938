"""The record fields that a run stores beside the tokens: for each use of a field, one column.

Kept fields are stored as JSON text, and each has one type over a whole folder.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from retrievers._shared import values
from retrievers._shared.values import FieldType

from .._support import arrow
from .._support.arrays import Array
from .._support.errors import DefragError
from .buffer import OWN_ID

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
        kind = pa.large_binary() if self.use == VECTOR else arrow.TEXT
        return arrow.from_strings(cells, kind), faults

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
            sizes += arrow.string_lengths(table[name])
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
