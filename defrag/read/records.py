"""Lines of JSON, read by Arrow: three times as fast as making Python objects, and without the GIL.

Arrow's idea of JSON is not Python's. So it is only asked to confirm that all lines are like the first
few, and only for those columns that it cannot get wrong. All else is parsed by Python, when asked for.

What every reader gives: blocks of records, which know their places in the input and their fields.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import OWN_ID
from defrag.folder.pieces import TARGETS as TARGETS
from defrag.folder.pieces import TOKENS as TOKENS
from defrag.support.arrays import Array, arrow_to_numpy, as_one_array, numbers_to_arrow
from defrag.support.errors import DefragError
from retrievers.values import as_id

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
        whole = {name: as_one_array(table[name]) for name in found.column_names}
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
    return column.type != pa.float64() or bool(np.isfinite(arrow_to_numpy(column)).all())


T = TypeVar("T")

BLOCK_BYTES = 8 << 20
BLOCK_RECORDS = 1 << 18
MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MB"
# Beside TOKENS and TARGETS, a packed folder gives its documents with whether it holds only a part.
IN_PART = "<in part>"
NO_ROOM = "no room"
UNFINISHED = "a file of tokens ends without an EOS, perhaps in mid-document"
NAME_IT = "; --encoding names another"
ID_FIELDS = ("id", "_id", "doc_id", "docid", "document_id")
NAME_THE_FIELD = "; --text-field names the one to pack"
MISSING: Any = object()


@dataclass(frozen=True)
class BadRecord:
    """Stands in for a record that cannot be used, so that the others keep their numbers."""

    cause: str
    raw: str = ""
    #: For the ledger: the kind of fault, and the record's tokens if it got that far.
    reason: str = "unreadable"
    tokens: int = 0


@dataclass
class Rows:
    """One block of records."""

    #: A list of parsed records, or a pyarrow table; or JsonColumns, for whoever asks `by_columns`.
    records: Any
    #: The file's name, or one name a record.
    files: str | Sequence[str]
    #: Each record's line or row, from 1.
    lines: Sequence[int]
    #: How far the block moves the progress bar, in bytes of the input.
    input_bytes: int
    #: About how many bytes the records have, uncompressed.
    size: int
    #: A block read from the middle of a file counts lines from its own start. It then says how
    #: many it has, and can find how many came before, which is slow and only done for an error.
    line_count: int = 0
    lines_before: Callable[[], int] = field(default=int)

    #: The records are ready chunks, to which no EOS is added.
    verbatim: bool = False
    #: For a source with several entries in the manifest: each record's among them.
    origins: Sequence[int] | None = None
    #: Added to the message about a bad record.
    hint: str = ""
    #: What the user should know, and of which rows.
    notices: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.records, Sequence) and TOKENS in self.records.column_names

    def take(self, rows: Sequence[int]) -> "Rows":
        files = self.files if isinstance(self.files, str) else [self.files[row] for row in rows]
        if isinstance(self.records, Sequence):
            records = [self.records[row] for row in rows]
        else:
            try:
                records = self.records.take(numbers_to_arrow(np.array(rows, np.int64)))
            except pa.ArrowNotImplementedError:  # for a few rare types of column
                single_rows = (self.records.slice(row, 1) for row in rows)
                records = pa.concat_tables([self.records[:0], *single_rows])
        origins = None if self.origins is None else [self.origins[row] for row in rows]
        lines = [self.lines[row] for row in rows]
        noted = {notice: set(own) for notice, own in self.notices.items()}
        notices = {n: [i for i, row in enumerate(rows) if row in own] for n, own in noted.items()}
        return replace(
            self, records=records, files=files, lines=lines, origins=origins, notices=notices
        )

    def file_of(self, row: int) -> str:
        return self.files if isinstance(self.files, str) else self.files[row]

    def place(self, row: int) -> str:
        file = self.file_of(row)
        if not isinstance(self.files, str) and self.origins is None:
            return file
        if self.is_packed:
            return f"{file}, the document from line {self.lines[row]}"
        unit = "line" if isinstance(self.records, Sequence) else "row"
        return f"{file}, {unit} {self.lines_before() + self.lines[row]}"

    def arrow_column(self, path: str) -> Any:
        """A column of a table, or a member of one; otherwise None."""
        if isinstance(table := self.records, Sequence):
            return table.columns.get(path) if isinstance(table, JsonColumns) else None
        found = lookup(dict(zip(table.column_names, table.columns, strict=True)), path)
        outer, _, member = path.rpartition(".")
        struct = self.arrow_column(outer) if found is MISSING and outer else None
        if isinstance(struct, pa.StructArray):
            found = lookup(dict(zip(struct.type.names, struct.flatten(), strict=True)), member)
        return None if found is MISSING else as_one_array(found)

    def column(self, path: str) -> list[Any]:
        """One field of every record, or else of its file's path. A BadRecord stands in for neither."""
        found, name = self._own_column(path), path.lower()
        files = (
            () if self.is_packed else {self.files} if isinstance(self.files, str) else {*self.files}
        )
        if any((name == "folder" or "=" in file) and name in path_fields(file) for file in files):
            for row, value in enumerate(found):
                is_record = not isinstance(self.records, Sequence) or isinstance(
                    self.records[row], Mapping
                )
                if isinstance(value, BadRecord) and is_record:
                    found[row] = path_fields(self.file_of(row)).get(name, value)
        return found

    def _own_column(self, path: str) -> list[Any]:
        if (found := self.arrow_column(path)) is not None:
            return self._to_python(found)
        if not isinstance(records := self.records, Sequence):
            outer, _, inner = path.partition(".")
            if (found := self.arrow_column(outer)) is None:
                return [_missing(dict.fromkeys(records.column_names), path)] * len(records)
            records = [{} if value is None else value for value in self._to_python(found)]
            path = inner
        values = []
        for record in records:
            value = record.get(path, MISSING) if type(record) is dict else MISSING
            if value is MISSING and (value := lookup(record, path)) is MISSING:
                value = _missing(record, path)
            values.append(value)
        return values

    def field_values(self, path: str) -> list[Any]:
        """A field that records may lack: None stands in for it."""
        return [None if isinstance(value, BadRecord) else value for value in self.column(path)]

    def field_names(self) -> list[str]:
        """Some, for a message."""
        first = (
            self.records[:1] if isinstance(self.records, Sequence) else self.records[:1].to_pylist()
        )
        found = [name for record in first for name in _dotted(record) if not name.startswith("<")]
        return found + ([] if self.is_packed or not first else list(path_fields(self.file_of(0))))

    def nested_values(self, path: str) -> list[Any]:
        """As `field_values`, without the nulls by which a table gives every object every key."""
        if (found := self.arrow_column(path)) is None:
            return self.field_values(path)
        return self._to_python(found, without_nulls=True)

    def present(self, names: Sequence[str]) -> list[str]:
        """Those of these fields that some record has."""
        if isinstance(records := self.records, list):
            keys = set[str]().union(*(record for record in records if isinstance(record, dict)))
        else:
            keys = records.column_names
        return list(picked(dict.fromkeys(keys), names))

    def document_ids(self, id_field: str | None) -> list[str | None]:
        """Each record's first id, of the usual fields unless one is named."""
        if self.is_packed:
            return self.column(OWN_ID)
        ids: list[str | None] = [None] * len(self.lines)
        for name in reversed([id_field] if id_field else self.present(ID_FIELDS)):
            pairs = zip(self.field_values(name), ids, strict=True)
            ids = [other if (own := as_id(value)) is None else own for value, other in pairs]
        return ids

    def record_at(self, row: int, names: Sequence[str] | None = None) -> Any:
        """Of a table, only these fields."""
        if isinstance(self.records, Sequence):
            return self.records[row]
        one, found = replace(self, records=self.records.slice(row, 1), lines=[self.lines[row]]), {}
        for name in one.records.column_names if names is None else names:
            try:
                found[name] = one.column(name)[0]
            except DefragError as error:
                if names is not None:
                    raise
                found[name] = str(error)  # it is only for the record of what was set aside
        return {name: value for name, value in found.items() if not isinstance(value, BadRecord)}

    def _to_python(self, values: Any, without_nulls: bool = False) -> list[Any]:
        try:
            if without_nulls or "arrow.json" in str(values.type):
                return list(map(_converter(values.type, without_nulls), values.to_pylist()))
            return list(values.to_pylist())
        except (ValueError, OverflowError, pa.ArrowException) as error:
            problem = f"a value cannot be read ({error})"
            raise DefragError(f"{self.place(0)} or later: {problem}") from error


LazyRows = Callable[[], Rows]


class LazyLines(partial[Rows]):
    """LazyRows that take the `room` of `by_columns`."""


def by_columns(read: LazyRows, room: int) -> Rows:
    """Faster for a caller who reads a few fields of the records, and only through `Rows`.

    A line of more bytes than there is `room` for is not parsed.
    """
    return read(room=room) if isinstance(read, LazyLines) else read()


def without_room(size: int, room: int) -> BadRecord:
    problem = f"a record of {size >> 20} MB is more than --memory has room for ({room >> 20} MB)"
    return BadRecord(f"{problem}; --memory 2GB is enough for any", reason=NO_ROOM)


def gathered(parts: Iterable[tuple[T, int, int]]) -> Iterator[tuple[list[T], int]]:
    """The parts of each block, and its size. A part comes with its bytes and its count of records."""
    held, size, records = [], 0, 0
    for part, own_size, own_records in parts:
        held.append(part)
        size, records = size + own_size, records + own_records
        if size >= BLOCK_BYTES or records >= BLOCK_RECORDS:
            yield held, size
            held, size, records = [], 0, 0
    if held:
        yield held, size


def in_blocks(
    records: Iterator[tuple[Any, int, int]], name: str, consumed: Callable[[], int], hint: str = ""
) -> Iterator[LazyRows]:
    """Blocks from a stream of (record, line, size). `consumed` says how far the file has been read."""
    done = 0
    for block, size in gathered(((record, line), size, 1) for record, line, size in records):
        values, lines = zip(*block, strict=True)
        yield partial(Rows, list(values), name, lines, consumed() - done, size, hint=hint)
        done = consumed()


def lookup(record: Any, path: str) -> Any:
    """A field's value, in any letter case, with dots for nesting; MISSING if there is none."""
    if not isinstance(record, Mapping):
        return MISSING
    if path in record:
        return record[path]
    for name in record:
        if str(name).strip().lower() == path.lower():
            return record[name]
    outer, dot, inner = path.partition(".")
    return lookup(lookup(record, outer), inner) if dot else MISSING


@lru_cache(maxsize=64)
def path_fields(file: str) -> dict[str, Any]:
    """The name of its `folder`, and its partitions, as in `lang=de/year=2020/`."""
    *folders, _ = re.split(r"[/\\]", file)
    found: dict[str, Any] = {"folder": folders[-1]} if folders and folders[-1].strip(".") else {}
    for key, _, text in (name.partition("=") for name in folders if "=" in name):
        is_number = re.fullmatch(r"0|-?[1-9]\d{0,17}", text)
        value = int(text) if is_number else unquote(text)
        found[key.lower()] = None if text == "__HIVE_DEFAULT_PARTITION__" else value
    return found


def _dotted(record: Any) -> Iterator[str]:
    for name, value in record.items() if isinstance(record, Mapping) else ():
        yield from [f"{name}.{inner}" for inner in _dotted(value)] or [str(name)]


def absent_fields(wanted: Sequence[str], blocks: Iterable[Rows]) -> Sequence[str]:
    """Those in which no record has a value. Reads no further than it must."""
    for rows in blocks:
        if not (wanted := [n for n in wanted if all(v is None for v in rows.field_values(n))]):
            break
    return wanted


def refuse_absent(names: Iterable[str], packed: bool = False) -> None:
    for name in names:
        hint = "; a packed folder has only those of --keep-field" if packed else ""
        raise DefragError(f"no record has a value in the field {name!r}{hint}")


def is_among(path: str, names: Iterable[object]) -> bool:
    """Whether it names one of these fields, or something within one."""
    own_and_outer = path.lower(), path.lower().partition(".")[0]
    return any(str(name).lower() in own_and_outer for name in names)


def picked(record: Any, names: Sequence[str]) -> dict[str, Any]:
    """Those of these fields that a record has, under these names however it spells them."""
    return {name: value for name in names if (value := lookup(record, name)) is not MISSING}


def _converter(kind: Any, without_nulls: bool) -> Callable[[Any], Any]:
    """For values of this Arrow type: JSON text is parsed, at any depth."""
    if isinstance(kind, pa.JsonType):
        return lambda text: json.loads(text or "null")
    if pa.types.is_struct(kind):
        inner = {field.name: _converter(field.type, without_nulls) for field in kind}
        return lambda own: (
            own and {k: inner[k](v) for k, v in own.items() if v is not None or not without_nulls}
        )
    if pa.types.is_map(kind):
        item = _converter(kind.item_type, without_nulls)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if hasattr(kind, "value_field"):
        element = _converter(kind.value_type, without_nulls)
        return lambda values: values and list(map(element, values))
    return lambda value: value


def _missing(record: Any, path: str) -> BadRecord:
    if isinstance(record, BadRecord):
        return record
    if not isinstance(record, Mapping):
        return BadRecord(f"a record must be a JSON object, not {type(record).__name__}")
    names = ", ".join(f"{name!s:.40}" for name in list(record)[:12]) or "no fields"
    return BadRecord(f"no field {path!r} among {names}{NAME_THE_FIELD}")
