"""Between numpy and Arrow by their buffers.

pyarrow's own converters import pandas wherever it is installed, which takes longer than packing
a small corpus.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .arrays import Array, offsets_of

TEXT = pa.large_string()


def from_numbers(values: Array, valid: Array | None = None) -> Any:
    values = np.ascontiguousarray(values)
    kind = pa.from_numpy_dtype(values.dtype)
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, len(values), [bits, pa.py_buffer(values)])


def from_lists(values: Array, offsets: Array) -> Any:
    return pa.LargeListArray.from_arrays(from_numbers(offsets), from_numbers(values))


def from_strings(values: Sequence[str | bytes | None], kind: Any = TEXT) -> Any:
    present = (value or b"" for value in values)
    encoded = [v.encode(errors="backslashreplace") if isinstance(v, str) else v for v in present]
    valid = np.packbits(np.array([v is not None for v in values], bool), bitorder="little")
    buffers = [valid, offsets_of([len(e) for e in encoded]), b"".join(encoded)]
    return pa.Array.from_buffers(kind, len(values), list(map(pa.py_buffer, buffers)))


def string_lengths(column: Any) -> Array:
    parts = column.chunks
    offsets = [np.frombuffer(p.buffers()[1], np.int64, len(p) + 1, 8 * p.offset) for p in parts]
    return np.concatenate(list(map(np.diff, offsets)))


def texts(table: Any, name: str) -> Any:
    """A column of strings, which are null if the table lacks it."""
    return table[name] if name in table.column_names else pa.nulls(len(table), TEXT)


def whole(column: Any) -> Any:
    """A table's column as one array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_numbers(column: Any) -> Array:
    """A numeric column without nulls, not copied."""
    values = whole(column)
    dtype = np.dtype({"float": "f4", "double": "f8"}.get(str(values.type), str(values.type)))
    if not len(values):
        return np.zeros(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def from_records(records: Array) -> Any:
    """A structured array as a table, whose one column has each record's bytes."""
    records = np.ascontiguousarray(records)
    buffers = [None, pa.py_buffer(records.view(np.uint8))]
    return pa.table({"": pa.Array.from_buffers(pa.binary(records.itemsize), len(records), buffers)})


def to_records(table: Any, dtype: Any) -> Array:
    """No table has no records."""
    size, parts = np.dtype(dtype).itemsize, filter(len, table[""].chunks if table else ())
    found = (np.frombuffer(own.buffers()[1], dtype, len(own), own.offset * size) for own in parts)
    return np.concatenate([np.zeros(0, dtype), *found])
