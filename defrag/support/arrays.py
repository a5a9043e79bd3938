"""This module has the small operations on numpy and Arrow arrays that every step shares.

Many documents are usually held in one flat array, with `offsets` that say where each begins:
document i is `values[offsets[i] : offsets[i + 1]]`.

The conversions between numpy and Arrow work on the raw buffers. pyarrow's own converters import
pandas wherever it is installed, which takes longer than packing a small corpus.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

#: The label of a token that is not trained on, as PyTorch's cross-entropy loss expects it.
IGNORED_LABEL = -100
#: The Arrow type of all our text columns. Its 64-bit offsets allow columns of over 2 GB.
ARROW_TEXT = pa.large_string()

_FEISTEL_ROUNDS = 8
_NUMPY_FLOAT_TYPES = {"float": "f4", "double": "f8"}  # integer types have the same names in both


def lengths_to_offsets(lengths: Any) -> Array:
    """Return 0 and then the running total of the lengths: [2, 3] gives [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Return `arange(start, start + length)` for each start and length, joined end to end."""
    offsets = lengths_to_offsets(lengths)
    return np.asarray(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))


def mark_run_starts(*columns: Array) -> Array:
    """Return a mask of the first row and of each row where any column differs from the last row."""
    is_start = np.zeros(len(columns[0]), bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def group_rows_by_value(values: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct integer value, in ascending order, with the rows that hold it."""
    order = np.argsort(values, kind="stable")
    run_starts = np.flatnonzero(mark_run_starts(values[order]))
    for start, stop in pairwise([*run_starts, len(values)]):
        yield int(values[order[start]]), order[start:stop]


def index_within_runs(values: Array) -> Array:
    """Return each row's index in its run of equal values: [7, 7, 7, 4, 7] gives [0, 1, 2, 0, 0]."""
    rows = np.arange(len(values))
    run_start_of_row = np.maximum.accumulate(np.where(mark_run_starts(values), rows, 0))
    return np.asarray(rows - run_start_of_row)


def make_rng(seed: int, stage: str, number: int = 0) -> np.random.Generator:
    """Return the random generator of the task with this `number` in this `stage`.

    Each task has its own generator, so the order in which tasks run cannot change the result.
    """
    return np.random.default_rng([seed, number, *stage.encode()])


def hash_integers(values: Array) -> Array:
    """Return a 64-bit hash of each value. It is the finalizer of SplitMix64."""
    x = values.astype(np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute_positions(positions: Array, size: int, *seed: int, inverse: bool = False) -> Array:
    """Return what a seeded permutation of `range(size)` has at these positions.

    The permutation is never built, so `size` may be far larger than memory. With `inverse`, the
    inverse permutation is used, which gives the positions at which these values are.

    A Feistel network permutes the numbers below a power of four. A result that is not below `size`
    is put through the network again until it is ("cycle walking").
    """
    half_bits = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(_FEISTEL_ROUNDS, np.uint64)
    values = np.array(positions, np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        high = values[pending] >> half_bits
        low = values[pending] & half_mask
        if inverse:
            low, high = _apply_feistel_rounds(low, high, keys[::-1], half_mask)
        else:
            high, low = _apply_feistel_rounds(high, low, keys, half_mask)
        values[pending] = high << half_bits | low
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def permute_within_sections(
    positions: Array, section_sizes: Sequence[int], *seed: int, inverse: bool = False
) -> Array:
    """Do what `permute_positions` does, but keep each position within its own section.

    The sections lie end to end. With a single one, the two functions give the same result.
    """
    section_starts = lengths_to_offsets(section_sizes)
    values = np.empty(len(positions), np.int64)
    sections = section_starts.searchsorted(positions, "right") - 1
    for section, rows in group_rows_by_value(sections):
        start = section_starts[section]
        section_seed = (*seed, section) if section > 0 else seed
        size = int(section_sizes[section])
        values[rows] = start + permute_positions(
            positions[rows] - start, size, *section_seed, inverse=inverse
        )
    return values


def _apply_feistel_rounds(
    left: Array, right: Array, keys: Array, half_mask: np.uint64
) -> tuple[Array, Array]:
    """Return the two halves of each number after one round of a Feistel network for each key."""
    for key in keys:
        mixed = left ^ (hash_integers(right + key) & half_mask)
        left = right
        right = mixed
    return left, right


def numbers_to_arrow(values: Array, valid: Array | None = None) -> pa.Array:
    """Return an Arrow array that shares the values' memory. It is null where `valid` is False."""
    values = np.ascontiguousarray(values)
    validity_bitmap = None
    if valid is not None:
        validity_bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [validity_bitmap, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def lists_to_arrow(values: Array, offsets: Array) -> pa.LargeListArray:
    """Return an Arrow array of lists, of which list i is `values[offsets[i] : offsets[i + 1]]`."""
    return pa.LargeListArray.from_arrays(numbers_to_arrow(offsets), numbers_to_arrow(values))


def strings_to_arrow(
    values: Sequence[str | bytes | None], kind: pa.DataType = ARROW_TEXT
) -> pa.Array:
    """Return an Arrow array of the type `kind`, which is a large string or a large binary.

    None becomes null. Half of a surrogate pair, which UTF-8 cannot hold, is written as an escape.
    """
    encoded = [
        value.encode(errors="backslashreplace") if isinstance(value, str) else (value or b"")
        for value in values
    ]
    is_valid = np.array([value is not None for value in values], bool)
    validity_bitmap = np.packbits(is_valid, bitorder="little")
    offsets = lengths_to_offsets([len(value) for value in encoded])
    buffers = [pa.py_buffer(part) for part in (validity_bitmap, offsets, b"".join(encoded))]
    return pa.Array.from_buffers(kind, len(values), buffers)


def count_string_bytes(column: pa.ChunkedArray) -> Array:
    """Return the length in bytes of each value in a column of large strings."""
    lengths = []
    for part in column.chunks:
        offsets = np.frombuffer(part.buffers()[1], np.int64, len(part) + 1, 8 * part.offset)
        lengths.append(np.diff(offsets))
    return np.concatenate(lengths)


def get_text_column(table: pa.Table, name: str) -> Any:
    """Return the table's column of strings with this name, or a column of nulls if it has none."""
    if name in table.column_names:
        return table[name]
    return pa.nulls(len(table), ARROW_TEXT)


def as_one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a table's column as one contiguous array. It is copied only if it has several parts."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks()


def arrow_to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """Return a numpy view of a numeric Arrow column, which must have no nulls."""
    values = as_one_array(column)
    type_name = str(values.type)
    dtype = np.dtype(_NUMPY_FLOAT_TYPES.get(type_name, type_name))
    if len(values) == 0:
        return np.zeros(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def structs_to_arrow(structs: Array) -> pa.Table:
    """Return a structured numpy array as a table whose only column has each element's raw bytes."""
    structs = np.ascontiguousarray(structs)
    buffers = [None, pa.py_buffer(structs.view(np.uint8))]
    column = pa.Array.from_buffers(pa.binary(structs.itemsize), len(structs), buffers)
    return pa.table({"": column})


def arrow_to_structs(table: pa.Table | None, dtype: DTypeLike) -> Array:
    """Return the structured array that `structs_to_arrow` put in a table. None gives an empty one."""
    itemsize = np.dtype(dtype).itemsize
    arrays = [np.zeros(0, dtype)]
    if table:
        for part in table[""].chunks:
            if len(part):
                first_byte = part.offset * itemsize
                arrays.append(np.frombuffer(part.buffers()[1], dtype, len(part), first_byte))
    return np.concatenate(arrays)
