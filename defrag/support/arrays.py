"""Small operations on flat arrays and offsets that several steps share.

Between numpy and Arrow by their buffers.

pyarrow's own converters import pandas wherever it is installed, which takes longer than packing
a small corpus.

A cached property for objects that each belong to one thread.

Before Python 3.12, functools' has one lock for all objects of a class, so two threads that plan
different buffers would take turns.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

IGNORED = -100  # the label of a token that is not trained on


def offsets_of(lengths: Any) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """arange(start, start + length) for each pair, concatenated."""
    offsets = offsets_of(lengths)
    return np.asarray(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))


def changes(*columns: Array) -> Array:
    """True in the first row, and wherever a column differs from the row before."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def rows_by_value(values: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct value, ascending, with the rows that hold it."""
    order = np.argsort(values, kind="stable")
    for first, stop in pairwise([*np.flatnonzero(changes(values[order])), len(values)]):
        yield int(values[order[first]]), order[first:stop]


def places_in_runs(values: Array) -> Array:
    """For each row, how many equal ones come directly before it."""
    places = np.arange(len(values))
    return np.asarray(places - np.maximum.accumulate(np.where(changes(values), places, 0)))


def random_stream(seed: int, stage: str, number: int = 0) -> np.random.Generator:
    """Each task has its own, so the order in which tasks run cannot matter."""
    return np.random.default_rng([seed, number, *stage.encode()])


def mix(values: Array) -> Array:
    """A 64-bit hash of each value (the SplitMix64 finalizer)."""
    x = values.astype(np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: Array, size: int, *seed: int, undone: bool = False) -> Array:
    """What a seeded shuffle of range(size) puts at these positions, without building the shuffle; or
    if it is `undone`, where it puts these values.

    A Feistel network permutes a power of four; values beyond `size` walk on until they are back.
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(8, np.uint64)
    values, way = np.array(positions, np.uint64), -1 if undone else 1
    walking = np.arange(len(values))
    while len(walking):
        left, right = (values[walking] >> half, values[walking] & low)[::way]
        for key in keys[::way]:
            left, right = right, left ^ (mix(right + key) & low)
        left, right = (left, right)[::way]
        values[walking] = left << half | right
        walking = walking[values[walking] >= size]
    return values.astype(np.int64)


ARROW_TEXT = pa.large_string()


def numbers_to_arrow(values: Array, valid: Array | None = None) -> Any:
    values = np.ascontiguousarray(values)
    kind = pa.from_numpy_dtype(values.dtype)
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, len(values), [bits, pa.py_buffer(values)])


def lists_to_arrow(values: Array, offsets: Array) -> Any:
    return pa.LargeListArray.from_arrays(numbers_to_arrow(offsets), numbers_to_arrow(values))


def strings_to_arrow(values: Sequence[str | bytes | None], kind: Any = ARROW_TEXT) -> Any:
    present = (value or b"" for value in values)
    encoded = [v.encode(errors="backslashreplace") if isinstance(v, str) else v for v in present]
    valid = np.packbits(np.array([v is not None for v in values], bool), bitorder="little")
    buffers = [valid, offsets_of([len(e) for e in encoded]), b"".join(encoded)]
    return pa.Array.from_buffers(kind, len(values), list(map(pa.py_buffer, buffers)))


def string_lengths(column: Any) -> Array:
    parts = column.chunks
    offsets = [np.frombuffer(p.buffers()[1], np.int64, len(p) + 1, 8 * p.offset) for p in parts]
    return np.concatenate(list(map(np.diff, offsets)))


def text_column(table: Any, name: str) -> Any:
    """A column of strings, which are null if the table lacks it."""
    return table[name] if name in table.column_names else pa.nulls(len(table), ARROW_TEXT)


def as_one_array(column: Any) -> Any:
    """A table's column as one array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def arrow_to_numpy(column: Any) -> Array:
    """A numeric column without nulls, not copied."""
    values = as_one_array(column)
    dtype = np.dtype({"float": "f4", "double": "f8"}.get(str(values.type), str(values.type)))
    if not len(values):
        return np.zeros(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def records_to_arrow(records: Array) -> Any:
    """A structured array as a table, whose one column has each record's bytes."""
    records = np.ascontiguousarray(records)
    buffers = [None, pa.py_buffer(records.view(np.uint8))]
    return pa.table({"": pa.Array.from_buffers(pa.binary(records.itemsize), len(records), buffers)})


def arrow_to_records(table: Any, dtype: Any) -> Array:
    """No table has no records."""
    size, parts = np.dtype(dtype).itemsize, filter(len, table[""].chunks if table else ())
    found = (np.frombuffer(own.buffers()[1], dtype, len(own), own.offset * size) for own in parts)
    return np.concatenate([np.zeros(0, dtype), *found])


T = TypeVar("T")


class lazy(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
