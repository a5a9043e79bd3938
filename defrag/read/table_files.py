"""This module reads tables: Parquet, Arrow, CSV and TSV files.

The blocks of Parquet and Arrow files stay Arrow tables, so token ids never become Python lists.
Their encodings can hide any size, so a few rows are decoded at a time until they make a block.
CSV and TSV files must have a header, and are parsed into one dict for each row.
"""

import copy
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from defrag.options import Need
from defrag.read.files import CUT_OFF_HINT, MAGIC_BYTES, InputFile
from defrag.read.records import (
    BLOCK_BYTES,
    ENCODING_HINT,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    BadRecord,
    LazyBlock,
    RecordBlock,
    build_blocks,
    group_into_blocks,
)
from defrag.read.sources import FileSource, InputFormat, ReadContext, Source
from defrag.support.arrays import group_rows_by_value, lengths_to_offsets
from defrag.support.errors import DefragError

#: The most rows that are decoded at a time. More is faster, but each may be far larger than the last.
_MAX_BATCH_ROWS = 32
#: A task reads row groups worth so many blocks. Fewer share a file out better, but each task must
#: also read the footer.
_BLOCKS_PER_PART = 8
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_END_OF_STREAM = b"\xff" * 4 + bytes(4)

_DELIMITERS = ",\t;|"
_ROWS_FOR_DELIMITER = 20
_TITLE_HINT = " The first row is read as the header, so remove any title above it."
_QUOTES_HINT = (
    " Pass --format tsv if its quotes are plain text, or --format csv if they enclose cells."
)


class _ColumnarFile(FileSource):
    """The base of Parquet and Arrow files, which gathers their record batches into blocks."""

    satisfied_needs = Need.FILES
    #: The format's name, for error messages.
    format_title: str
    #: If this source is only a part of the file: the rows before that part, and about their bytes.
    rows_before = 0
    bytes_before = 0

    def blocks(self) -> Iterator[LazyBlock]:
        with self._open() as raw:
            rows_read = self.rows_before
            bytes_read = self.bytes_before
            batches = itertools.chain.from_iterable(map(_split_batch, self._read_batches(raw)))
            sized_batches = ((batch, batch.nbytes, len(batch)) for batch in batches)
            for block_batches, _ in group_into_blocks(sized_batches):
                table = pa.Table.from_batches(block_batches).combine_chunks()
                row_numbers = range(rows_read + 1, rows_read + len(table) + 1)
                input_bytes = max(
                    self._count_bytes_read(raw, rows_read + len(table)) - bytes_read, 0
                )
                yield partial(RecordBlock, table, self.name, row_numbers, input_bytes, table.nbytes)
                rows_read += len(table)
                bytes_read += input_bytes

    def _read_batches(self, raw: BinaryIO) -> Iterator[pa.RecordBatch]:
        """Yield the file's rows in order, in batches whose columns have plain types."""
        raise NotImplementedError

    def _count_bytes_read(self, raw: BinaryIO, rows_read: int) -> int:
        """Return about how many of the file's bytes its first `rows_read` rows take."""
        return raw.tell()

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Open the file, and report any error that Arrow raises while it is open as damage to it."""
        with self.file.open_raw() as raw:
            self.file.check_magic_number(raw.read(MAGIC_BYTES), self.format_title.lower())
            raw.seek(0)
            try:
                yield raw
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                if getattr(error, "errno", None):  # the file system is at fault, not the file
                    raise
                problem = f"The file is cut off, or is not a valid {self.format_title} file"
                raise self.file.make_error(f"{problem} ({error}).{CUT_OFF_HINT}") from error


class Parquet(_ColumnarFile):
    """A Parquet file, or a range of its row groups."""

    format_title = "Parquet"
    #: None stands for all of them.
    row_groups: range | None = None
    #: The number of rows in the whole file, which is known once reading has begun.
    _row_count = 0

    def parts(self) -> list["Parquet"]:
        """Split the file into ranges of row groups, which different tasks can read."""
        if self.size < BLOCK_BYTES:
            return [self]
        with self._open() as raw:
            footer = pq.ParquetFile(raw).metadata
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        row_offsets = lengths_to_offsets([group.num_rows for group in groups]).tolist()
        if not groups or row_offsets[-1] != footer.num_rows:
            return [self]  # reading it whole reports a footer that contradicts itself

        decoded_offsets = lengths_to_offsets([group.total_byte_size for group in groups])
        part_of_group = decoded_offsets[:-1] // (_BLOCKS_PER_PART * BLOCK_BYTES)
        parts = []
        for _, numbers in group_rows_by_value(part_of_group):
            first = numbers[0]
            part = copy.copy(self)
            part.row_groups = range(first, numbers[-1] + 1)
            part.rows_before = row_offsets[first]
            part.bytes_before = self.size * part.rows_before // max(footer.num_rows, 1)
            parts.append(part)
        return parts

    def _count_bytes_read(self, raw: BinaryIO, rows_read: int) -> int:
        # The position in the file says little, since Arrow reads far ahead in every column.
        return self.size * rows_read // max(self._row_count, 1)

    def _read_batches(self, raw: BinaryIO) -> Iterator[pa.RecordBatch]:
        file = pq.ParquetFile(
            raw, buffer_size=4 << 20, pre_buffer=False, page_checksum_verification=True
        )
        plain_schema = _make_plain_schema(file.schema_arrow)
        self._row_count = file.metadata.num_rows
        expected_rows = self._row_count
        if self.row_groups:
            expected_rows = sum(file.metadata.row_group(n).num_rows for n in self.row_groups)
        rows = 0
        for group in self.row_groups or range(file.num_row_groups):
            # Each row group starts with a batch of one row, whose size sets that of the next.
            for batch in file.iter_batches(batch_size=1, row_groups=[group], use_threads=False):
                if batch.schema != plain_schema:
                    batch = batch.cast(plain_schema)
                file.reader.set_batch_size(_choose_next_batch_size(batch))
                rows += len(batch)
                yield batch
        if rows != expected_rows:
            raise pa.ArrowInvalid(f"it has {rows:,} rows, but its footer says {expected_rows:,}")


class Arrow(_ColumnarFile):
    """An Arrow file in the random-access layout, or in the stream layout that `datasets` saves."""

    format_title = "Arrow"

    def _read_batches(self, raw: BinaryIO) -> Iterator[pa.RecordBatch]:
        if raw.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC:
            reader = pa.ipc.open_file(raw)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            yield from _cast_to_plain_types(batches, reader.schema)
            return
        # A stream that is cut between two batches would otherwise read as a whole one.
        raw.seek(max(self.size - len(_ARROW_END_OF_STREAM), 0))
        if raw.read() != _ARROW_END_OF_STREAM:
            raise pa.ArrowInvalid("it has no end marker")
        raw.seek(0)
        stream = pa.ipc.open_stream(raw)
        yield from _cast_to_plain_types(stream, stream.schema)
        if raw.tell() < self.size:
            raise pa.ArrowInvalid("more data follows its end marker")


def _cast_to_plain_types(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Validate the batches and yield them with plain types, casting a few rows at a time."""
    plain_schema = _make_plain_schema(schema)
    batch_size = 1
    for remaining in batches:
        remaining.validate(full=True)
        if remaining.schema == plain_schema and len(remaining):  # it cannot grow by a cast
            yield remaining
            continue
        while len(remaining):
            batch = remaining.slice(0, batch_size)
            remaining = remaining.slice(batch_size)
            if batch.schema != plain_schema:
                batch = batch.cast(plain_schema)
            batch_size = _choose_next_batch_size(batch)
            yield batch


def _split_batch(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    """Split a batch into slices that each have at most about a block's bytes."""
    rows = max(1, len(batch) * BLOCK_BYTES // max(batch.nbytes, 1))
    return [batch.slice(start, rows) for start in range(0, len(batch), rows)]


def _choose_next_batch_size(batch: pa.RecordBatch) -> int:
    """Return how many rows to decode next: a quarter of a block if they are like this batch's.

    The number grows at most fourfold each time, since the next rows may be far larger.
    """
    rows_that_fit = len(batch) * (BLOCK_BYTES // 4) // max(batch.nbytes, 1)
    return int(max(1, min(rows_that_fit, 4 * len(batch), _MAX_BATCH_ROWS)))


def _make_plain_schema(fields: Iterable[pa.Field]) -> pa.Schema:
    """Return a schema of these fields, each with its plain type."""
    return pa.schema([field.with_type(_make_plain_type(field.type)) for field in fields])


def _make_plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type with its dictionaries and views replaced, at any depth, by what they hold.

    Dictionaries hide the size of their values, and Arrow cannot take rows from views.
    """
    if pa.types.is_dictionary(arrow_type) and not pa.types.is_nested(arrow_type.value_type):
        return _make_plain_type(arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        return pa.struct(_make_plain_schema(arrow_type))
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        item = arrow_type.value_field.with_type(_make_plain_type(arrow_type.value_type))
        return pa.list_(item) if pa.types.is_list(arrow_type) else pa.large_list(item)
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    if pa.types.is_binary_view(arrow_type):
        return pa.large_binary()
    return arrow_type


class _CsvHeader(NamedTuple):
    """The line with which a CSV file's header starts, and what that tells about the file."""

    line: str
    lines_before: int
    delimiter: str


class _CsvRow(NamedTuple):
    cells: list[str]
    #: The number of its first line.
    line: int
    delimiter: str


@dataclass
class CsvFile(FileSource):
    """A CSV or TSV file with a header. Its delimiter is whichever the header uses."""

    #: The format that the user named, if any. Cells may be quoted in "csv", and never are in "tsv".
    named_format: str | None

    def blocks(self) -> Iterator[LazyBlock]:
        with self.file.open() as (stream, raw):
            yield from build_blocks(self._parse_records(stream), self.name, raw.tell, _TITLE_HINT)

    def read_rows(self, delimiter: str | None) -> Iterator[tuple[list[str], int]]:
        """Yield the cells and the line number of each row that is not blank, the first row too.

        Without a `delimiter`, it is the one that the first line suggests.
        """
        with self.file.open() as (stream, _):
            for row in self._parse_rows(stream, delimiter):
                yield row.cells, row.line

    def find_even_delimiter(self) -> str | None:
        """Return the first delimiter that gives the first rows an equal number of cells, if any.

        This suits a file without a header, whose first line may have any punctuation in its text.
        """
        for delimiter in self._list_delimiters():
            try:
                rows = list(itertools.islice(self.read_rows(delimiter), _ROWS_FOR_DELIMITER))
            except DefragError:
                continue  # If no delimiter fits, reading with the likeliest one reports the error.
            widths = {len(cells) for cells, _ in rows}
            if len(widths) == 1 and widths != {1}:
                return delimiter
        return None

    def _decode_lines(self, stream: BinaryIO) -> Iterator[str]:
        """Yield the file's lines as text, with their line ends and without a byte-order mark."""
        number = 0
        while data := stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise self.file.make_error(TOO_LARGE, number + 1)
            for line in data.splitlines(keepends=True):  # old spreadsheets end lines with \r alone
                number += 1
                try:
                    yield line.decode("utf-8-sig" if number == 1 else "utf-8")
                except UnicodeDecodeError as error:
                    problem = f"The line is not valid UTF-8.{ENCODING_HINT}"
                    raise self.file.make_error(problem, number) from error

    def _parse_records(self, stream: BinaryIO) -> Iterator[tuple[Any, int, int]]:
        """Yield the record of each row below the header, with its first line's number and its size."""
        rows = self._parse_rows(stream, delimiter=None)
        header = next(rows, None)
        if header is None:
            return
        columns = [cell.strip() for cell in header.cells]
        for name in columns:
            if name and columns.count(name) > 1:
                problem = f"In the header, two columns are named {name!r}. Rename one of them."
                raise self.file.make_error(problem, header.line)
        for cells, line, delimiter in rows:
            yield _make_record(columns, cells, delimiter), line, sum(map(len, cells))

    def _parse_rows(self, stream: BinaryIO, delimiter: str | None) -> Iterator[_CsvRow]:
        """Yield the rows that are not blank. Without a `delimiter`, the first line suggests one."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        lines = self._decode_lines(stream)
        header = self._find_header(lines)
        if header is None:
            return
        lines = itertools.chain([header.line], lines)
        delimiter = delimiter or header.delimiter
        if self.named_format == "tsv":
            reader = csv.reader(lines, strict=True, delimiter="\t", quoting=csv.QUOTE_NONE)
        else:
            reader = csv.reader(lines, strict=True, delimiter=delimiter)
        # Between tabs, a quote may be plain text. Taken for a real quote, it would merge rows.
        quotes_are_ambiguous = delimiter == "\t" and not self.named_format

        line_number = header.lines_before + 1
        column_count = 0
        try:
            for cells in reader:
                if quotes_are_ambiguous and column_count and _has_merged_rows(cells, column_count):
                    raise csv.Error("a quoted cell seems to hold further rows")
                if not column_count or any(cell.strip() for cell in cells):
                    yield _CsvRow(cells, line_number, delimiter)
                column_count = column_count or len(cells)
                line_number = header.lines_before + reader.line_num + 1
        except csv.Error as error:
            hint = _QUOTES_HINT if quotes_are_ambiguous else ""
            problem = f"The file is not valid CSV ({error}).{hint}"
            raise self.file.make_error(problem, line_number) from error

    def _find_header(self, lines: Iterator[str]) -> _CsvHeader | None:
        """Consume lines up to the first that has content, and return it. None if there is none."""
        stated_delimiter = None
        for lines_before, line in enumerate(lines):
            excel_hint = re.fullmatch(r'"?sep=(.)"?\s*', line)
            if excel_hint:
                stated_delimiter = excel_hint[1]
            elif line.strip(_DELIMITERS + " \r\n"):
                delimiter = stated_delimiter or self._guess_delimiter(line)
                return _CsvHeader(line, lines_before, delimiter)
        return None

    def _guess_delimiter(self, header_line: str) -> str:
        """Return the delimiter that the header has most often outside quotes."""
        unquoted = re.sub(r'".*?"', "", header_line)
        return max(self._list_delimiters(), key=unquoted.count)

    def _list_delimiters(self) -> str:
        """Return the possible delimiters, with the likeliest for this file's name first."""
        return "\t" + _DELIMITERS if ".tsv" in self.name.lower() else _DELIMITERS


def _has_merged_rows(cells: list[str], column_count: int) -> bool:
    """Return whether a cell seems to hold tab-separated rows that a stray quote has swallowed.

    Such rows still have their tabs, and those follow text, unlike tabs that only indent.
    """
    return any(
        "\n" in cell and len(re.findall(r"\S\t", cell)) >= column_count // 2 for cell in cells
    )


def _make_record(columns: list[str], cells: list[str], delimiter: str) -> Any:
    """Return a row as a dict, or a BadRecord if it has too few cells or extra ones with content."""
    required_cells = len(columns)
    if not columns[-1]:  # the header ends in a delimiter
        required_cells -= 1
    if len(cells) < required_cells or any(cells[len(columns) :]):
        noun = "cell" if len(cells) == 1 else "cells"
        cause = f"The row has {len(cells)} {noun}, but the header has {len(columns)}."
        return BadRecord(cause, delimiter.join(cells))
    return dict(zip(columns, cells, strict=False))


def _open_csv(file: InputFile, reading: ReadContext) -> Source:
    return CsvFile(file, reading.options["format"])


PARQUET = InputFormat("parquet", (".parquet", ".pq"), lambda file, _: Parquet(file))
ARROW = InputFormat("arrow", (".arrow", ".feather"), lambda file, _: Arrow(file))
CSV = InputFormat("csv", (".csv", ".tsv"), _open_csv)
TSV = InputFormat("tsv", (), lambda file, _: CsvFile(file, "tsv"))
