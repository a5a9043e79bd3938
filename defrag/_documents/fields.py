"""The record fields that a run stores beside the tokens: for each use of a field, one column."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from retrievers._shared import values

from .._support import arrow
from .._support.arrays import Array
from .buffer import OWN_ID

# The uses. Kept fields and ties go on into the spans files, under the same names.
KEPT, TIE, READ, VECTOR = "field", "tie", "read", "vector"
_STORED: dict[str, Callable[[Any], str | bytes | None]] = {
    KEPT: values.stored_kept,
    TIE: values.stored_tie,
    READ: values.stored,
    VECTOR: values.stored_vector,
}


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
        kind = pa.large_binary() if self.use == VECTOR else pa.large_string()
        return arrow.from_strings(cells, kind), faults

    def type_of(self, column: Any) -> values.FieldType | None:
        """None if it has no value. Only a kept field is worth parsing for its exact type."""
        if self.use == KEPT:
            return values.type_of(self.restored(column))
        return "json" if set(column.to_pylist()) - {None, "null", "NaN"} else None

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
