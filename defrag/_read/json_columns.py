"""Lines of JSON, read by Arrow: three times as fast as making Python objects, and without the GIL.

Arrow's idea of JSON is not Python's. So it is only asked to confirm that all lines are like the first
few, and only for those columns that it cannot get wrong. All else is parsed by Python, when asked for.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from .._support import arrow
from .._support.arrays import Array

_SAMPLE_LINES, _SAMPLE_BYTES = 16, 1 << 20
_MOST_FIELDS, _MOST_DEPTH = 64, 6  # each field takes room in every row
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


@dataclass(repr=False, eq=False)
class JsonColumns(Sequence[Any]):
    """Records: each line is one sound object."""

    data: bytes
    starts: Array
    parse: Callable[[bytes], Any]
    #: The fields that some record has.
    column_names: list[str]
    #: Those that are an integer in every record, or a string that is not empty.
    columns: dict[str, Any]

    @classmethod
    def of(cls, data: bytes, parse: Callable[[bytes], Any]) -> "JsonColumns | None":
        """None unless the lines are alike, and mostly text."""
        letters = np.frombuffer(data, np.uint8)
        starts = np.r_[0, 1 + np.flatnonzero(letters[:-1] == ord("\n")), len(data)]
        if np.diff(starts).min() < len("{}\r\n"):
            return None
        last = starts[1:] - 1
        for ending in b"\n\r":
            last -= letters[last] == ending
        # No value can then go on in the next line, so as many rows as lines are one for each.
        if (letters[starts[:-1]] != ord("{")).any() or (letters[last] != ord("}")).any():
            return None
        found = cls(data, starts, parse, [], {})
        count = min(_SAMPLE_LINES, starts.searchsorted(_SAMPLE_BYTES, "right") - 1)
        sample = [found[row] for row in range(count)]
        if not sample or any(type(record) is not dict for record in sample):
            return None
        text = sum(len(v) for record in sample for v in record.values() if type(v) is str)
        if 8 * text < starts[count] or (table := _table(data, sample)) is None:
            return None
        found.column_names = table.column_names
        whole = {name: arrow.whole(table[name]) for name in found.column_names}
        found.columns = {name: column for name, column in whole.items() if _is_exact(column)}
        return found if len(table) == len(found) and all(map(_is_finite, whole.values())) else None

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[one] for one in range(len(self))[row]]
        if "_records" in vars(self):
            return self._records[row]
        return self.parse(self.data[self.starts[row] : self.starts[row + 1]])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._records)

    @cached_property
    def _records(self) -> list[Any]:
        return [self[row] for row in range(len(self))]


def _table(data: bytes, sample: list[Any]) -> Any:
    """With the types stated, no string becomes a date, and no line brings fields or depth without end."""
    import pyarrow.json

    try:
        kind = _type_of(sample, _MOST_DEPTH)
        if str(kind).count(":") > _MOST_FIELDS:
            return None
        how = pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error")
        at_once = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(data), at_once, how)
        table.validate(full=True)  # the reader takes any bytes for UTF-8
    except (pa.ArrowException, UnicodeError):  # Python's parser says what is wrong, if anything is
        return None
    return table


def _type_of(values: list[Any], depth: int) -> Any:
    """A value of another type than this makes the reader fail."""
    kinds = set(map(type, values))
    if dict in kinds and depth:
        members: dict[str, list[Any]] = {}
        for name, value in (pair for one in values if type(one) is dict for pair in one.items()):
            members.setdefault(name, []).append(value)
        return pa.struct({name: _type_of(own, depth - 1) for name, own in members.items()})
    if list in kinds and depth:
        items = [item for one in values if type(one) is list for item in one]
        return pa.list_(_type_of(items, depth - 1))
    return next((_TYPES[kind] for kind in (str, float, int, bool) if kind in kinds), pa.string())


def _is_exact(column: Any) -> bool:
    """A null may be a field that is missing, and an empty text may change what kind a record is."""
    if column.type == pa.string() and not column.null_count:
        return bool(np.diff(np.frombuffer(column.buffers()[1], np.int32, len(column) + 1)).all())
    return bool(column.type == pa.int64() and not column.null_count)


def _is_finite(column: Any) -> bool:
    """Arrow takes more spellings of infinity than Python does."""
    if pa.types.is_struct(column.type):
        return all(_is_finite(column.field(number)) for number in range(column.type.num_fields))
    if pa.types.is_list(column.type):
        return _is_finite(column.values)
    return column.type != pa.float64() or bool(np.isfinite(arrow.to_numbers(column)).all())
