"""Defines the block of records that every reader produces and that the tokenize step consumes.

A `RecordBlock` holds consecutive records of an input and knows the file and line of each. Its
records are Python objects, an Arrow table, or JSON lines that Arrow has parsed (`JsonColumns`). Its
methods read a field in the same way from all three, so later steps need not know the input format.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import CONTENT_HASH, ID_FIELD_NAME
from defrag.documents.fetch import TOKENS
from defrag.support.arrays import Array, arrow_to_numpy, as_one_array, numbers_to_arrow
from defrag.support.errors import DefragError
from retrievers.values import to_id

T = TypeVar("T")

#: A block ends at about this many bytes or records. Larger blocks need fewer tasks and more memory.
#: Saved loader states count in blocks, so changing either number invalidates them.
BLOCK_BYTES = 8 << 20
BLOCK_RECORDS = 1 << 18
#: No record may be larger, so that a file without line breaks cannot fill the memory.
MAX_RECORD_BYTES = 256 << 20

#: The fields that may hold a record's id, in order of preference.
ID_FIELDS = ("id", "_id", "doc_id", "docid", "document_id")
#: In a block read from a packed folder, this column is 1 if the folder lacks some of the document.
PARTIAL_COLUMN = "<in part>"
#: What `get_field` returns for a field that is not there. None is a value that a field may have.
MISSING: Any = object()

# Sentences that several readers share. A hint follows another sentence, so it starts with a space.
TOO_LARGE = f"The record is larger than the limit of {MAX_RECORD_BYTES >> 20} MB."
UNFINISHED_NOTICE = "A file of token ids ends without an EOS token, perhaps in mid-document."
ENCODING_HINT = " If the file has another encoding, name it with --encoding."
TEXT_FIELD_HINT = " Name the field to pack with --text-field."
#: The `BadRecord.reason` of a record that is too large for --memory.
EXCEEDS_MEMORY = "no room"

# `JsonColumns` infers its schema from this much of the start of a block.
_SAMPLE_LINES = 16
_SAMPLE_BYTES = 1 << 20
# Larger schemas are left to Python's parser, because in Arrow each field takes space in every row.
_MAX_FIELDS = 64
_MAX_DEPTH = 6
# If a field has values of several of these types, the first that is listed here is chosen.
_ARROW_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}


@dataclass(frozen=True)
class BadRecord:
    """A placeholder for an unusable record or field, so that other records keep their numbers."""

    #: One or more whole sentences that say what is wrong. They are shown after the record's location.
    cause: str
    #: The record as it was written, if it could not be parsed.
    raw: str = ""
    #: The name under which the ledger counts the record.
    reason: str = "unreadable"
    #: The record's token count, if it was tokenized before it was found to be bad.
    tokens: int = 0


@dataclass
class RecordBlock:
    """A batch of consecutive records from one source. A `row` is an index into the block.

    Methods that take a field's `path` match it in any letter case, with dots for nested fields.
    """

    #: A list of parsed records or a pyarrow table. `read_by_columns` may also give `JsonColumns`.
    records: Any
    #: The name of the file that holds all the records, or a file name for each record.
    files: str | Sequence[str]
    #: Each record's line number (or row number, in a table), counted from 1.
    lines: Sequence[int]
    #: How far the block moves the progress bar, in bytes of the input as it is stored.
    input_bytes: int
    #: The approximate size of the records in bytes, uncompressed.
    size: int
    #: A block that is read from the middle of a file counts `lines` from its own start. It then
    #: gives the number of lines that it covers here, and otherwise 0.
    line_count: int = 0
    #: Counts the file's lines before such a block. That is slow, so it is only done for a message.
    lines_before: Callable[[], int] = field(default=int)

    #: Whether the records are finished chunks, to which no EOS is added.
    verbatim: bool = False
    #: For a source with several manifest entries, the index of the entry that each record is from.
    origins: Sequence[int] | None = None
    #: A sentence of advice, starting with a space, that is appended to a bad record's cause.
    hint: str = ""
    #: Maps each warning for the user to the rows that it is about.
    notices: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_packed(self) -> bool:
        """Whether the records are tokenized documents that were read from a packed folder."""
        return self._is_table and TOKENS in self.records.column_names

    @property
    def _is_table(self) -> bool:
        return not isinstance(self.records, Sequence)

    def take(self, rows: Sequence[int]) -> "RecordBlock":
        """Return a block of these rows, in this order. Each keeps its file, line and notices."""
        if self._is_table:
            records = _take_table_rows(self.records, rows)
        else:
            records = [self.records[row] for row in rows]
        files = self.files
        if not isinstance(files, str):
            files = [files[row] for row in rows]
        origins = self.origins
        if origins is not None:
            origins = [origins[row] for row in rows]
        lines = [self.lines[row] for row in rows]
        notices = {}
        for notice, old_rows in self.notices.items():
            affected = set(old_rows)
            notices[notice] = [new_row for new_row, row in enumerate(rows) if row in affected]
        return replace(
            self, records=records, files=files, lines=lines, origins=origins, notices=notices
        )

    def file_of(self, row: int) -> str:
        """Return the name of the file that holds this record."""
        if isinstance(self.files, str):
            return self.files
        return self.files[row]

    def describe_location(self, row: int) -> str:
        """Describe where a record is, for a message: for example, "a.jsonl, line 7"."""
        file = self.file_of(row)
        is_whole_file = not isinstance(self.files, str) and self.origins is None
        if is_whole_file:
            return file
        if self.is_packed:
            return f"{file}, the document from line {self.lines[row]}"
        unit = "row" if self._is_table else "line"
        return f"{file}, {unit} {self.lines_before() + self.lines[row]}"

    def column(self, path: str) -> list[Any]:
        """Return each record's value of a field, or a BadRecord where it has none.

        A record that lacks the field takes it from its file's path, if `parse_path_fields` finds
        it there.
        """
        values = self._read_field(path)
        name = path.lower()
        if not self._any_file_path_has(name):
            return values
        is_table = self._is_table
        for row, value in enumerate(values):
            if not isinstance(value, BadRecord):
                continue
            if is_table or isinstance(self.records[row], Mapping):
                values[row] = parse_path_fields(self.file_of(row)).get(name, value)
        return values

    def field_values(self, path: str) -> list[Any]:
        """Return each record's value of one of the user's fields, or None where it has none."""
        if self.is_packed and path.lower() == CONTENT_HASH:  # this column is defrag's, not a field
            return [None] * len(self.records)
        return [None if isinstance(value, BadRecord) else value for value in self.column(path)]

    def nested_values(self, path: str) -> list[Any]:
        """Return the same as `field_values`, but leave null members out of a table's objects.

        A table gives every object every key that any of them has, and fills the gaps with nulls.
        """
        column = self.arrow_column(path)
        if column is None:
            return self.field_values(path)
        return self._to_python(column, drop_nulls=True)

    def arrow_column(self, path: str) -> Any:
        """Return a field as one Arrow array, or None if the block does not hold it in Arrow."""
        if not self._is_table:
            if isinstance(self.records, JsonColumns):
                return self.records.columns.get(path)
            return None
        columns = dict(zip(self.records.column_names, self.records.columns, strict=True))
        column = get_field(columns, path)
        parent_path, _, member = path.rpartition(".")
        if column is MISSING and parent_path:
            parent = self.arrow_column(parent_path)
            if isinstance(parent, pa.StructArray):
                members = dict(zip(parent.type.names, parent.flatten(), strict=True))
                column = get_field(members, member)
        if column is MISSING:
            return None
        return as_one_array(column)

    def field_names(self) -> list[str]:
        """List the fields of the first record and of its file's path, as examples for a message."""
        head = self.records[:1]
        if self._is_table:
            head = head.to_pylist()
        if not head:
            return []
        # Names in angle brackets belong to defrag's internal columns.
        names = [name for name in _list_field_paths(head[0]) if not name.startswith("<")]
        if not self.is_packed:
            names.extend(parse_path_fields(self.file_of(0)))
        return names

    def find_present_fields(self, names: Sequence[str]) -> list[str]:
        """Return those of these field names that at least one record has."""
        if isinstance(self.records, list):
            objects = (record for record in self.records if isinstance(record, dict))
            keys = set[str]().union(*objects)
        else:
            keys = self.records.column_names
        return list(pick_fields(dict.fromkeys(keys), names))

    def document_ids(self, id_field: str | None) -> list[str | None]:
        """Return each record's id as text, or None if it has none.

        The id comes from `id_field`, or else from the first of ID_FIELDS that has a value.
        """
        if self.is_packed:
            return self.column(ID_FIELD_NAME)
        names = [id_field] if id_field else self.find_present_fields(ID_FIELDS)
        ids: list[str | None] = [None] * len(self.lines)
        for name in reversed(names):  # so that a preferred field overwrites the others
            for row, value in enumerate(self.field_values(name)):
                document_id = _format_id(value)
                if document_id is not None:
                    ids[row] = document_id
        return ids

    def record_at(self, row: int, names: Sequence[str] | None = None) -> Any:
        """Return one record as a Python object.

        From a table, only the fields in `names` are converted. Without `names`, all are, and a
        value that cannot be converted is replaced by its error message, because the record is then
        only wanted to show the user what was set aside.
        """
        if not self._is_table:
            return self.records[row]
        single_row = replace(self, records=self.records.slice(row, 1), lines=[self.lines[row]])
        wanted = self.records.column_names if names is None else names
        record = {}
        for name in wanted:
            try:
                value = single_row.column(name)[0]
            except DefragError as error:
                if names is not None:
                    raise
                value = str(error)
            if not isinstance(value, BadRecord):
                record[name] = value
        return record

    def _any_file_path_has(self, name: str) -> bool:
        """Return whether the path of any of the block's files supplies this lower-case field."""
        if self.is_packed:
            return False
        files = {self.files} if isinstance(self.files, str) else set(self.files)
        if name != "folder":  # any other field comes from a "key=value", and parsing is slow
            files = {file for file in files if "=" in file}
        return any(name in parse_path_fields(file) for file in files)

    def _read_field(self, path: str) -> list[Any]:
        """Return each record's value of a field, or a BadRecord. File paths are not consulted."""
        column = self.arrow_column(path)
        if column is not None:
            return self._to_python(column)
        if not self._is_table:
            return _read_field_from_objects(self.records, path)
        # The path may lead into a column that is no struct, such as one of maps or of JSON text.
        column_name, _, inner_path = path.partition(".")
        column = self.arrow_column(column_name)
        if column is None:
            names = [name for name in self.records.column_names if name != CONTENT_HASH]
            return [_explain_missing_field(dict.fromkeys(names), path)] * len(self.records)
        objects: list[Any] = [{} if value is None else value for value in self._to_python(column)]
        return _read_field_from_objects(objects, inner_path)

    def _to_python(self, column: Any, *, drop_nulls: bool = False) -> list[Any]:
        """Convert an Arrow array to Python values, parsing any JSON text that its type declares."""
        try:
            values: list[Any] = column.to_pylist()
            if drop_nulls or "arrow.json" in str(column.type):
                return list(map(_make_converter(column.type, drop_nulls), values))
            return values
        except (ValueError, OverflowError, pa.ArrowException) as error:
            problem = f"A value in the table cannot be read ({error})."
            raise DefragError(f"{self.describe_location(0)} or later: {problem}") from error


#: A function that reads one block. Sources yield these, so that a task can skip the blocks of other
#: tasks without parsing them.
LazyBlock = Callable[[], RecordBlock]


class LazyLineBlock(partial[RecordBlock]):
    """A LazyBlock of a file's lines, which also accepts the size limit of `read_by_columns`."""


def read_by_columns(read: LazyBlock, max_line_bytes: int) -> RecordBlock:
    """Read a block, and let Arrow parse it if it consists of JSON lines.

    This is faster than `read()` for a caller that needs only a few fields, and gets them through
    the block's methods. A line over `max_line_bytes` is not parsed, and becomes a BadRecord.
    """
    if isinstance(read, LazyLineBlock):
        return read(max_line_bytes=max_line_bytes)
    return read()


def reject_for_memory(size: int, limit: int) -> BadRecord:
    """Return the placeholder for a record of `size` bytes, where --memory allows only `limit`."""
    cause = (
        f"A record of {size >> 20} MB is more than --memory has room for ({limit >> 20} MB). "
        "Raise --memory: 2GB is enough for any record."
    )
    return BadRecord(cause, reason=EXCEEDS_MEMORY)


def group_into_blocks(parts: Iterable[tuple[T, int, int]]) -> Iterator[tuple[list[T], int]]:
    """Group consecutive parts of an input until each group is large enough to be a block.

    `parts` gives (part, its bytes, its number of records). Yields (parts, their total bytes).
    """
    group: list[T] = []
    group_bytes = 0
    group_records = 0
    for part, part_bytes, part_records in parts:
        group.append(part)
        group_bytes += part_bytes
        group_records += part_records
        if group_bytes >= BLOCK_BYTES or group_records >= BLOCK_RECORDS:
            yield group, group_bytes
            group = []
            group_bytes = 0
            group_records = 0
    if group:
        yield group, group_bytes


def build_blocks(
    records: Iterator[tuple[Any, int, int]],
    name: str,
    count_bytes_read: Callable[[], int],
    hint: str = "",
) -> Iterator[LazyBlock]:
    """Cut a stream of (record, line number, bytes) from the file called `name` into blocks.

    `count_bytes_read` returns how far the file has been read, for the progress bar.
    """
    parts = (((record, line), size, 1) for record, line, size in records)
    reported_bytes = 0
    for group, size in group_into_blocks(parts):
        block_records, lines = zip(*group, strict=True)
        input_bytes = count_bytes_read() - reported_bytes
        yield partial(RecordBlock, list(block_records), name, lines, input_bytes, size, hint=hint)
        reported_bytes = count_bytes_read()


def get_field(record: Any, path: str) -> Any:
    """Return a field's value, or MISSING. Letter case is ignored, and dots lead into objects."""
    if not isinstance(record, Mapping):
        return MISSING
    if path in record:
        return record[path]
    for name in record:
        if str(name).strip().lower() == path.lower():
            return record[name]
    parent_name, dot, inner_path = path.partition(".")
    if not dot:
        return MISSING
    return get_field(get_field(record, parent_name), inner_path)


def pick_fields(record: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return those of the named fields that a record has, spelled as they are in `names`."""
    fields = {}
    for name in names:
        value = get_field(record, name)
        if value is not MISSING:
            fields[name] = value
    return fields


def is_field_among(path: str, names: Iterable[object]) -> bool:
    """Return whether `path` names one of these fields, or something that is nested within one."""
    full_path = path.lower()
    top_level_name = full_path.partition(".")[0]
    return any(str(name).lower() in (full_path, top_level_name) for name in names)


@lru_cache(maxsize=64)
def parse_path_fields(file: str) -> dict[str, Any]:
    """Return the fields that a file's path implies: its folder's name, and any Hive partitions.

    "year=2020/art/a.jsonl" gives {"folder": "art", "year": 2020}.
    """
    *folders, _ = re.split(r"[/\\]", file)
    fields: dict[str, Any] = {}
    if folders and folders[-1].strip("."):
        fields["folder"] = folders[-1]
    for folder in folders:
        if "=" not in folder:
            continue
        key, _, text = folder.partition("=")
        if text == "__HIVE_DEFAULT_PARTITION__":
            fields[key.lower()] = None
        elif re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
            fields[key.lower()] = int(text)
        else:
            fields[key.lower()] = unquote(text)
    return fields


def find_absent_fields(wanted: Sequence[str], blocks: Iterable[RecordBlock]) -> Sequence[str]:
    """Return the wanted fields in which no record has a value. Reading stops once none is left."""
    absent = wanted
    for block in blocks:
        absent = [name for name in absent if not _has_any_value(block, name)]
        if not absent:
            break
    return absent


def check_no_absent_fields(names: Iterable[str], has_packed_input: bool = False) -> None:
    """Raise an error about the first of `names`, which are required fields that no record has.

    Nothing happens if there are none. `has_packed_input` adds a hint about packed folders.
    """
    name = next(iter(names), None)
    if name is None:
        return
    message = f"In the input, no record has a value in the field {name!r}. Check the field's name."
    if has_packed_input:
        message += " A packed folder has only the fields that were stored with --keep-field."
    raise DefragError(message)


def _has_any_value(block: RecordBlock, name: str) -> bool:
    return any(value is not None for value in block.field_values(name))


def _take_table_rows(table: Any, rows: Sequence[int]) -> Any:
    try:
        return table.take(numbers_to_arrow(np.array(rows, np.int64)))
    except pa.ArrowNotImplementedError:  # a few rare types of column can only be sliced
        single_rows = (table.slice(row, 1) for row in rows)
        return pa.concat_tables([table[:0], *single_rows])


def _format_id(value: Any) -> str | None:
    """Return an id as text, or None for no id. Only unusual values need `to_id`, which is slower."""
    if value is None:
        return None
    if type(value) is int or (type(value) is str and value.isprintable()):
        return str(value)
    return to_id(value)


def _read_field_from_objects(records: Iterable[Any], path: str) -> list[Any]:
    """Return each Python record's value of a field, or a BadRecord that says why it has none."""
    values = []
    for record in records:
        # The exact spelling is tried first, since it is nearly always right and much faster.
        value = record.get(path, MISSING) if type(record) is dict else MISSING
        if value is MISSING:
            value = get_field(record, path)
            if value is MISSING:
                value = _explain_missing_field(record, path)
        values.append(value)
    return values


def _explain_missing_field(record: Any, path: str) -> BadRecord:
    if isinstance(record, BadRecord):
        return record
    if not isinstance(record, Mapping):
        return BadRecord(f"A record must be a JSON object, not {type(record).__name__}.")
    names = ", ".join(f"{name!s:.40}" for name in list(record)[:12])
    present = f"Its fields include: {names}." if names else "It has no fields at all."
    return BadRecord(f"The record has no field {path!r}. {present}{TEXT_FIELD_HINT}")


def _list_field_paths(record: Any) -> list[str]:
    """List a record's innermost fields, with dots for nesting. A value that is no object has none."""
    if not isinstance(record, Mapping):
        return []
    paths: list[str] = []
    for name, value in record.items():
        inner_paths = _list_field_paths(value)
        if inner_paths:
            paths.extend(f"{name}.{inner_path}" for inner_path in inner_paths)
        else:
            paths.append(str(name))
    return paths


def _make_converter(arrow_type: Any, drop_nulls: bool) -> Callable[[Any], Any]:
    """Return a function that post-processes what `to_pylist` gives for a value of this type.

    At any depth, it parses JSON text and turns maps into dicts. With `drop_nulls`, it also leaves
    out the members of structs that are null.
    """
    if isinstance(arrow_type, pa.JsonType):
        return lambda text: json.loads(text or "null")
    if pa.types.is_struct(arrow_type):
        by_member = {member.name: _make_converter(member.type, drop_nulls) for member in arrow_type}
        return partial(_convert_struct, by_member, drop_nulls)
    if pa.types.is_map(arrow_type):
        return partial(_convert_map, _make_converter(arrow_type.item_type, drop_nulls))
    if hasattr(arrow_type, "value_field"):  # any of Arrow's list types
        return partial(_convert_list, _make_converter(arrow_type.value_type, drop_nulls))
    return lambda value: value


def _convert_struct(
    converters: Mapping[str, Callable[[Any], Any]], drop_nulls: bool, struct: dict[str, Any] | None
) -> dict[str, Any] | None:
    if struct is None:
        return None
    return {
        name: converters[name](value)
        for name, value in struct.items()
        if value is not None or not drop_nulls
    }


def _convert_map(
    convert_value: Callable[[Any], Any], pairs: list[tuple[Any, Any]] | None
) -> dict[Any, Any] | None:
    if pairs is None:
        return None
    return {key: convert_value(value) for key, value in pairs}


def _convert_list(convert_item: Callable[[Any], Any], items: list[Any] | None) -> list[Any] | None:
    if items is None:
        return None
    return list(map(convert_item, items))


@dataclass(repr=False, eq=False)
class JsonColumns(Sequence[Any]):
    """A sequence of records, each a valid JSON object on one line, with some fields in Arrow.

    Arrow parses JSON three times as fast as making Python objects does, and without the GIL. But
    its idea of JSON is not Python's. So it is only trusted to confirm that all lines are like the
    first few, and to supply the columns that it cannot get wrong. Python parses a whole record
    only when that record is asked for.
    """

    data: bytes
    #: The offset in `data` at which each line starts, followed by the length of `data`.
    line_starts: Array
    parse: Callable[[bytes], Any]
    #: The fields that at least one record has.
    column_names: list[str] = field(default_factory=list)
    #: The Arrow arrays of the fields that are an integer, or a non-empty string, in every record.
    columns: dict[str, Any] = field(default_factory=dict)
    _parsed_records: list[Any] | None = None

    @classmethod
    def of(cls, data: bytes, parse: Callable[[bytes], Any]) -> "JsonColumns | None":
        """Parse JSON lines with Arrow. Return None unless the lines are alike and rich in text.

        `parse` is Python's parser for one line.
        """
        line_starts = _find_object_lines(data)
        if line_starts is None:
            return None
        records = cls(data, line_starts, parse)

        lines_that_fit = int(line_starts.searchsorted(_SAMPLE_BYTES, "right")) - 1
        sample_size = min(_SAMPLE_LINES, lines_that_fit)
        sample = [records[row] for row in range(sample_size)]
        if not sample or any(type(record) is not dict for record in sample):
            return None
        is_rich_in_text = 8 * _count_text_characters(sample) >= line_starts[sample_size]
        if not is_rich_in_text:
            return None

        table = _parse_with_arrow(data, sample)
        if table is None or len(table) != len(records):
            return None
        columns = {name: as_one_array(table[name]) for name in table.column_names}
        if not all(map(_has_only_finite_floats, columns.values())):
            return None
        records.column_names = table.column_names
        records.columns = {name: column for name, column in columns.items() if _is_trusted(column)}
        return records

    def __len__(self) -> int:
        return len(self.line_starts) - 1

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        if self._parsed_records is not None:
            return self._parsed_records[row]
        return self.parse(self.data[self.line_starts[row] : self.line_starts[row + 1]])

    def __iter__(self) -> Iterator[Any]:
        if self._parsed_records is None:
            self._parsed_records = [self[row] for row in range(len(self))]
        return iter(self._parsed_records)


def _find_object_lines(data: bytes) -> Array | None:
    """Return the offsets of the lines and of the end, or None unless each line looks like "{...}".

    No JSON value can continue from one such line into the next. So if Arrow then finds as many
    rows as there are lines, each line holds exactly one record.
    """
    characters = np.frombuffer(data, np.uint8)
    line_starts: Array = np.r_[0, 1 + np.flatnonzero(characters[:-1] == ord("\n")), len(data)]
    if np.diff(line_starts).min() < len("{}\r\n"):
        return None
    last_offsets = line_starts[1:] - 1
    for line_ending in b"\n\r":
        last_offsets[characters[last_offsets] == line_ending] -= 1
    all_open = (characters[line_starts[:-1]] == ord("{")).all()
    all_close = (characters[last_offsets] == ord("}")).all()
    if not (all_open and all_close):
        return None
    return line_starts


def _count_text_characters(records: list[dict[str, Any]]) -> int:
    """Add up the lengths of the strings in these records' top-level fields."""
    return sum(len(value) for record in records for value in record.values() if type(value) is str)


def _parse_with_arrow(data: bytes, sample: list[Any]) -> Any:
    """Parse JSON lines into a table with the schema of the `sample` records, or return None.

    Because the schema is stated, no string becomes a date, and no line can add fields or depth.
    """
    import pyarrow.json

    try:
        record_type = _infer_arrow_type(sample, _MAX_DEPTH)
        field_count = str(record_type).count(":")  # each prints as "name: type", at any depth
        if field_count > _MAX_FIELDS:
            return None
        schema = pa.schema(record_type)
        parse_options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error")
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(data), read_options, parse_options)
        table.validate(full=True)  # the reader takes any bytes for UTF-8
    except (pa.ArrowException, UnicodeError):  # Python's parser says what is wrong, if anything is
        return None
    return table


def _infer_arrow_type(values: list[Any], depth: int) -> Any:
    """Choose one Arrow type for these JSON values, with at most `depth` levels of nesting.

    A wrong choice is safe, because a value of another type makes Arrow's reader fail.
    """
    python_types = set(map(type, values))
    if dict in python_types and depth > 0:
        values_by_member: dict[str, list[Any]] = {}
        for value in values:
            if type(value) is dict:
                for name, member_value in value.items():
                    values_by_member.setdefault(name, []).append(member_value)
        member_types = {
            name: _infer_arrow_type(member_values, depth - 1)
            for name, member_values in values_by_member.items()
        }
        return pa.struct(member_types)
    if list in python_types and depth > 0:
        items = [item for value in values if type(value) is list for item in value]
        return pa.list_(_infer_arrow_type(items, depth - 1))
    for python_type, arrow_type in _ARROW_TYPES.items():
        if python_type in python_types:
            return arrow_type
    return pa.string()


def _is_trusted(column: Any) -> bool:
    """Return whether a column that Arrow parsed holds only integers, or only non-empty strings.

    A null may stand for a missing field, and an empty string may change a record's layout.
    """
    if column.null_count:
        return False
    if column.type == pa.string():
        offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1)
        return bool((np.diff(offsets) > 0).all())
    return bool(column.type == pa.int64())


def _has_only_finite_floats(column: Any) -> bool:
    """Check floats at any depth, since Arrow accepts spellings of infinity that Python refuses."""
    if pa.types.is_struct(column.type):
        members = map(column.field, range(column.type.num_fields))
        return all(map(_has_only_finite_floats, members))
    if pa.types.is_list(column.type):
        return _has_only_finite_floats(column.values)
    if column.type == pa.float64():
        return bool(np.isfinite(arrow_to_numpy(column)).all())
    return True
