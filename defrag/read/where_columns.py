"""Turns the values of records' fields into the typed Arrow columns on which --where is evaluated.

A column has one type, but a field of JSON records has as many as the records like. So the records
are grouped by the types of their own values, and each group becomes a table. A column of a typed
file, such as Parquet, has the type that the file declares.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.read.records import MISSING, RecordBlock, get_field
from defrag.support.errors import DefragError
from retrievers.values import to_id

#: The steps from a record to some of its values: a field's name, then members' names and `ITEM`.
Path = tuple[str, ...]
#: The step from a list to its items.
ITEM = "[]"

_LISTS = (list, tuple, set, np.ndarray)
_ARROW_TYPES = {
    NoneType: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
}
# Any value of these types has its type for a shape.
_FINAL_SHAPES = {str, bool, NoneType}
_LONG_INTEGER = pa.decimal128(38, 0)
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
# Python's parser alone would take some Unix times for a date and an hour.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{8}(T|$)")


class Cast(Enum):
    """What text is read as. Each value is the name that messages use."""

    NUMBER = "a number"
    TIME = "an ISO date"
    BOOLEAN = "true or false"
    #: The text stays text, but a blank is NULL, as it is under the casts above.
    UNLESS_BLANK = "text"


_CAST_TYPES = {
    Cast.NUMBER: pa.float64(),
    Cast.TIME: pa.timestamp("us", "UTC"),
    Cast.BOOLEAN: pa.bool_(),
    Cast.UNLESS_BLANK: pa.string(),
}
Casts = Mapping[Path, Cast]


@dataclass
class Usage:
    """The parts of a value that the condition reads. Other parts do not count for its type."""

    path: Path
    #: The usage of each part, by the name of the member or by `ITEM`.
    parts: dict[str, "Usage"] = field(default_factory=dict)
    #: Whether the condition also reads the value as a whole, as it does in `to_json(meta)`.
    is_whole: bool = False
    #: For each use of the value, the type of the constants with which it is compared there. That
    #: is str or float, or None for any other use.
    compared_with: set[type | None] = field(default_factory=set)

    def add(self, steps: Path) -> "Usage":
        """Note that the condition reads the part to which these steps lead, and return its usage."""
        usage = self
        for step in steps:
            usage = usage.parts.setdefault(step, usage.of(step))
        return usage

    def of(self, step: str) -> "Usage":
        """Return the usage of a part, whether or not the condition names it."""
        return self.parts.get(step) or Usage((*self.path, step), is_whole=self.is_whole)

    def mark_whole(self) -> None:
        """Note that the condition reads all of the value."""
        self.is_whole = True
        for part in self.parts.values():
            part.mark_whole()

    @cached_property
    def item(self) -> "Usage":
        """The usage of a list's items."""
        return self.of(ITEM)

    @property
    def member_names(self) -> list[str]:
        """The members that the condition names."""
        return [step for step in self.parts if step != ITEM]


class Column(NamedTuple):
    """The values of one field in some records."""

    usage: Usage
    values: list[Any]
    #: The Arrow type that the values share, or None if each value decides its own.
    type: Any = None


def fold_case(name: str) -> str:
    """Return a name as DuckDB compares it, which is with its ASCII letters in lower case."""
    return name.lower() if name.isascii() else re.sub("[A-Z]+", lambda m: m[0].lower(), name)


def format_path(path: Path) -> str:
    """Spell a path for a message, as in "spans[].score"."""
    return ".".join(path).replace(f".{ITEM}", ITEM)


# Reading


def read_column(block: RecordBlock, name: str, usage: Usage) -> Column:
    """Read a field of every record in a block."""
    steps = name.split(".")
    for length in range(1, len(steps)):  # A block does not follow dots into a map.
        parent_name = ".".join(steps[:length])
        parent = block.arrow_column(parent_name)
        if parent is not None and pa.types.is_map(parent.type):
            key = ".".join(steps[length:])
            values = [_get_member(members, key) for members in block.nested_values(parent_name)]
            is_item = length == len(steps) - 1 and not pa.types.is_nested(parent.type.item_type)
            return Column(usage, values, _simplify_type(parent.type.item_type) if is_item else None)
    array = block.arrow_column(name)
    declared_type = None if array is None else _simplify_type(array.type)
    return Column(usage, block.field_values(name), declared_type)


def find_parts(value: Any, steps: Path) -> list[Any]:
    """Return the parts of a value to which these steps lead. A missing member gives None."""
    parts = [value]
    for step in steps:
        if step == ITEM:
            parts = [item for part in parts if isinstance(part, _LISTS) for item in part]
        else:
            parts = [_get_member(part, step) for part in parts]
    return parts


def _get_member(value: Any, name: str) -> Any:
    """Return a member of an object, or of a map that Arrow gave as pairs, or None."""
    if isinstance(value, list) and all(type(pair) is tuple and len(pair) == 2 for pair in value):
        value = {str(key): item for key, item in value}
    member = get_field(value, name)
    return None if member is MISSING else member


def _simplify_type(declared: Any) -> Any:
    """Return a declared type without its choice of encoding.

    Return None if it leaves the type of some value open, as a column of JSON does.
    """
    if isinstance(declared, pa.BaseExtensionType) or pa.types.is_union(declared):
        return None
    if pa.types.is_struct(declared):
        members = {member.name: _simplify_type(member.type) for member in declared}
        return None if any(member is None for member in members.values()) else pa.struct(members)
    if pa.types.is_map(declared):
        item_type = _simplify_type(declared.item_type)
        return None if item_type is None else pa.map_(declared.key_type, item_type)
    if hasattr(declared, "value_field"):  # any of Arrow's list types
        item_type = _simplify_type(declared.value_type)
        return None if item_type is None else pa.list_(item_type)
    if hasattr(declared, "value_type"):  # a dictionary, or runs of equal values
        return _simplify_type(declared.value_type)
    if declared in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.float32() if declared == pa.float16() else declared


# Grouping records by type. A value's *shape* stands for its Arrow type, and is faster to make and
# to hash. It is a key of _ARROW_TYPES, an Arrow type, (list, shape) or (dict, ((name, shape), ...)).


def group_by_type(columns: Sequence[Column]) -> Iterator[tuple[list[int], list[Column]]]:
    """Yield the rows of each group of records whose values have equal types, and their columns."""
    shapes = [_find_shapes(column) for column in columns if column.type is None]
    if not shapes:
        yield list(range(len(columns[0].values))), list(columns)
        return
    rows_by_shapes = defaultdict(list)
    for row, record_shapes in enumerate(zip(*shapes, strict=True)):
        rows_by_shapes[record_shapes].append(row)
    for record_shapes, rows in rows_by_shapes.items():
        types = map(_to_arrow_type, record_shapes)
        group = []
        for usage, values, column_type in columns:
            group_type = next(types) if column_type is None else column_type
            group.append(Column(usage, [values[row] for row in rows], group_type))
        yield rows, group


def _find_shapes(column: Column) -> list[Any]:
    """Return the shape of each value in a column.

    Each group costs a query, and n fields that are an integer, a float or missing make up to 3^n
    groups. So values share a shape where the condition cannot tell their types apart.
    """
    usage, values, _ = column
    shapes = [_find_shape(value, usage) for value in values]
    if usage.parts or usage.compared_with not in ({str}, {float}):
        return shapes
    (constant_type,) = usage.compared_with
    for row, shape in enumerate(shapes):
        fits_float = shape is int and constant_type is float and abs(values[row]) < 1 << 53
        if fits_float or shape is NoneType:
            shapes[row] = constant_type
    return shapes


def _find_shape(value: Any, usage: Usage) -> Any:
    kind = type(value)
    if kind in _FINAL_SHAPES:
        return kind
    if kind is float:
        return float if value == value else NoneType
    if kind is int:
        if -(1 << 63) <= value < 1 << 63:
            return int
        return _LONG_INTEGER if abs(value) < 10**38 else float
    if isinstance(value, _LISTS):
        shapes = frozenset(map(type, value))
        if not shapes <= _FINAL_SHAPES:
            shapes = frozenset([_find_shape(item, usage.item) for item in value])
        return list, _merge_shapes(shapes)
    if isinstance(value, Mapping):
        members = {name: _get_member(value, name) for name in usage.member_names}
        if usage.is_whole:
            members = {str(to_id(name)): member for name, member in value.items()}
        return dict, tuple(
            (name, _find_shape(members[name], usage.of(fold_case(name))))
            for name in sorted(members)
        )
    try:
        scalar_type = _simplify_type(pa.scalar(value).type)
    except pa.ArrowException:  # An object that Arrow has no type for is read as its text.
        return str
    return str if scalar_type is None else scalar_type


@lru_cache(maxsize=4096)
def _merge_shapes(shapes: frozenset[Any]) -> Any:
    """Return the shape that holds all the items of one list. Only text holds items of all sorts."""
    shapes -= {NoneType}
    if len(shapes) <= 1:
        return next(iter(shapes), NoneType)
    containers = {shape[0] if isinstance(shape, tuple) else None for shape in shapes}
    if containers == {list}:
        return list, _merge_shapes(frozenset(item_shape for _, item_shape in shapes))
    if containers == {dict}:
        shapes_by_name = defaultdict(set)
        for name, shape in chain.from_iterable(members for _, members in shapes):
            shapes_by_name[name].add(shape)
        names = sorted(shapes_by_name)
        return dict, tuple((name, _merge_shapes(frozenset(shapes_by_name[name]))) for name in names)
    types = set(map(_to_arrow_type, shapes))
    if types == {pa.int64(), _LONG_INTEGER}:
        return _LONG_INTEGER
    number_tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    are_numbers = all(any(test(item_type) for test in number_tests) for item_type in types)
    return float if are_numbers else str


def _to_arrow_type(shape: Any) -> Any:
    if not isinstance(shape, tuple):
        return _ARROW_TYPES.get(shape, shape)
    container, content = shape
    if container is list:
        return pa.list_(_to_arrow_type(content))
    return pa.struct({name: _to_arrow_type(member) for name, member in content})


# Building tables


def build_tables(columns: Sequence[Column], casts: Casts) -> Iterator[tuple[list[int], Any]]:
    """Yield the rows and the table of each group that these typed columns make after the casts.

    There can be several, because text becomes an integer or a float according to its spelling.
    """
    columns = list(columns)
    for position, (usage, values, column_type) in enumerate(columns):
        if casts.get(usage.path) is Cast.NUMBER and column_type == pa.string():
            columns[position] = Column(usage, _cast_texts(values, Cast.NUMBER, usage.path))
    for rows, group in group_by_type(columns):
        arrays = {}
        for usage, values, column_type in group:
            if casts.get(usage.path) is Cast.NUMBER and column_type == pa.null():
                column_type = pa.int64()  # This fits wherever any other type of number does.
            arrays[usage.path] = _build_array(values, column_type, usage, casts)
        yield rows, pa.table(_nest(arrays))


def _nest(arrays: Mapping[Path, Any]) -> dict[str, Any]:
    """Return columns by name. Arrays whose paths start alike become the members of one struct."""
    arrays_by_name: dict[str, dict[Path, Any]] = defaultdict(dict)
    for path, array in arrays.items():
        arrays_by_name[path[0]][path[1:]] = array
    columns = {}
    for name, inner_arrays in arrays_by_name.items():
        if () in inner_arrays:
            columns[name] = inner_arrays[()]
        else:
            members = _nest(inner_arrays)
            columns[name] = pa.StructArray.from_arrays(list(members.values()), list(members))
    return columns


def _build_array(values: list[Any], value_type: Any, usage: Usage, casts: Casts) -> Any:
    """Build an array of this type, with text cast, and with NULL for NaN and for missing parts."""
    cast = casts.get(usage.path)
    if value_type == pa.null():
        values = [None] * len(values)
        if usage.member_names:
            value_type = pa.struct({})
        elif ITEM in usage.parts and cast is None:
            value_type = pa.list_(pa.null())
    has_cast_member = any((*usage.path, name) in casts for name in usage.member_names)
    if pa.types.is_map(value_type) and has_cast_member and not usage.is_whole:
        # Only as members of a struct can the values of different keys have different types.
        value_type = pa.struct(dict.fromkeys(usage.member_names, value_type.item_type))

    if pa.types.is_struct(value_type):
        return _build_structs(values, value_type, usage, casts)
    if pa.types.is_list(value_type) or pa.types.is_map(value_type):
        return _build_lists(values, value_type, usage, casts)
    if cast is None or value_type not in (pa.string(), pa.null()):
        return _build_scalars(values, value_type)

    values = _cast_texts(values, cast, usage.path)
    for value in values:
        if type(value) is int and abs(value) > 1 << 53:
            raise DefragError(
                f"--where would round the text '{value}' in {format_path(usage.path)!r} to "
                "compare it. Add ::HUGEINT where it is compared."
            )
    return _build_scalars(values, _CAST_TYPES[cast])


def _build_structs(values: list[Any], struct_type: Any, usage: Usage, casts: Casts) -> Any:
    members = {fold_case(name): (name, pa.null()) for name in usage.member_names}
    for member in struct_type:
        if usage.is_whole or fold_case(member.name) in members:
            members[fold_case(member.name)] = (member.name, member.type)
    is_missing = [not isinstance(value, Mapping | list) for value in values]
    if not members:  # DuckDB has no struct without members.
        maps: list[Any] = [None if missing else [] for missing in is_missing]
        return pa.array(maps, pa.map_(pa.string(), pa.string()))
    arrays = {}
    for step, (name, member_type) in members.items():
        member_values = [_get_member(value, name) for value in values]
        arrays[name] = _build_array(member_values, member_type, usage.of(step), casts)
    mask = pa.array(is_missing, pa.bool_())
    return pa.StructArray.from_arrays(list(arrays.values()), list(arrays), mask=mask)


def _build_lists(values: list[Any], list_type: Any, usage: Usage, casts: Casts) -> Any:
    """Build an array of lists, or of maps, whose values are lists of pairs."""
    mask = pa.array([not isinstance(value, _LISTS) for value in values], pa.bool_())
    lists = [value if isinstance(value, _LISTS) else () for value in values]
    offsets = pa.array(list(accumulate(map(len, lists), initial=0)), pa.int32())
    items = list(chain.from_iterable(lists))
    if pa.types.is_list(list_type):
        item_array = _build_array(items, list_type.value_type, usage.item, casts)
        return pa.ListArray.from_arrays(offsets, item_array, mask=mask)
    keys = pa.array([key for key, _ in items], list_type.key_type)
    item_usage = Usage((*usage.path, ITEM), is_whole=True)
    item_array = _build_array([item for _, item in items], list_type.item_type, item_usage, casts)
    return pa.MapArray.from_arrays(offsets, keys, item_array, mask=mask)


def _build_scalars(values: list[Any], value_type: Any) -> Any:
    try:
        return pa.array(values, value_type, from_pandas=True)  # `from_pandas` reads NaN as NULL
    except (pa.ArrowException, OverflowError, UnicodeError):
        # Arrow converts nothing with a loss, as a list of mixed items or a lone surrogate needs.
        convert = _to_text if value_type == pa.string() else float
        converted = [None if value is None else convert(value) for value in values]
        return pa.array(converted, value_type, from_pandas=True)


# Casting text


def _cast_texts(values: list[Any], cast: Cast, path: Path) -> list[Any]:
    """Read each text as `cast` says. A blank, such as an empty CSV cell, gives None."""
    parse = _PARSERS[cast]
    parsed = []
    for value in values:
        text = value if type(value) is str else _to_text(value)
        try:
            parsed.append(parse(text) if text and not text.isspace() else None)
        except (KeyError, ValueError, OverflowError) as error:
            example = "item" if ITEM in path else format_path(path)
            raise DefragError(
                f"--where needs {cast.value} in the field {format_path(path)!r}, not {text!r:.60}. "
                "To read other spellings, or to treat such a value as missing, write the cast "
                f"yourself, as in TRY_CAST({example} AS {SQL_TYPES[cast]})."
            ) from error
    return parsed


def _to_text(value: Any) -> str | None:
    """Return a value as JSON spells it, but text without quotes, and None for None or NaN."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=str)
    return to_id(value.tolist() if isinstance(value, np.ndarray) else value)


def _parse_number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)


def _parse_time(text: str) -> datetime:
    """Read an ISO date or time, which is in UTC unless it has a zone. Raise ValueError for others."""
    text = text.strip()
    if not _ISO_DATE.match(text):
        raise ValueError(f"{text!r} does not start with an ISO date")
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment


def _parse_boolean(text: str) -> bool:
    return _BOOLEANS[text.strip().lower()]


_PARSERS: dict[Cast, Any] = {
    Cast.NUMBER: _parse_number,
    Cast.TIME: _parse_time,
    Cast.BOOLEAN: _parse_boolean,
    Cast.UNLESS_BLANK: str,
}
#: The type to write in a condition for each cast.
SQL_TYPES = {Cast.NUMBER: "DOUBLE", Cast.TIME: "TIMESTAMPTZ", Cast.BOOLEAN: "BOOLEAN"}
