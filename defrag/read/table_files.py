"""Parquet and Arrow files. Their blocks stay Arrow tables, so token ids never become Python lists.

An encoding can hide any size, so a few rows are decoded at a time, until they make a block.

CSV and TSV with a header. The delimiter is whichever the header uses.
"""

import copy
import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from defrag.options import Need
from defrag.read.records import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    NAME_IT,
    TOO_LARGE,
    BadRecord,
    LazyRows,
    Rows,
    gathered,
    in_blocks,
)
from defrag.read.sources import FileSource, InputFormat
from defrag.support.arrays import offsets_of, rows_by_value

_MOST_ROWS = 32  # at a time: each may be far larger than those before
_PART_BLOCKS = 8  # of row groups that one task reads; each task also reads the footer
_END_OF_STREAM = b"\xff" * 4 + bytes(4)


class _TableFile(FileSource):
    meets = Need.FILES
    #: The rows of the file that come before its own, and about their bytes.
    first_row = first_byte = 0

    def _batches(self, raw: BinaryIO) -> Iterator[Any]:
        raise NotImplementedError

    def blocks(self) -> Iterator[LazyRows]:
        with self._opened() as raw:
            first, done = self.first_row, self.first_byte
            batches = (part for whole in self._batches(raw) for part in _cut(whole))
            for held, _ in gathered((batch, batch.nbytes, len(batch)) for batch in batches):
                table = pa.Table.from_batches(held).combine_chunks()
                lines = range(first + 1, first + len(table) + 1)
                read = max(raw.tell() - done, 0)
                yield partial(Rows, table, self.name, lines, read, table.nbytes)
                first, done = first + len(table), done + read

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self.file.open_raw() as raw:
            self.file.refuse_pointer(raw)
            try:
                yield raw
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                if getattr(error, "errno", None):  # the file system's fault, not the file's
                    raise
                problem = f"cut off, or not a valid {type(self).__name__} file"
                raise self.file.fault(f"{problem} ({error})") from error


def _cut(batch: Any) -> list[Any]:
    """Into parts of at most about a block."""
    step = max(1, len(batch) * BLOCK_BYTES // max(batch.nbytes, 1))
    return [batch.slice(first, step) for first in range(0, len(batch), step)]


def _next_count(batch: Any) -> int:
    fitting = len(batch) * (BLOCK_BYTES // 4) // max(batch.nbytes, 1)
    return int(max(1, min(fitting, 4 * len(batch), _MOST_ROWS)))


def _plain_schema(schema: Any) -> Any:
    return pa.schema([field.with_type(_plain_type(field.type)) for field in schema])


def _plain_type(kind: Any) -> Any:
    """Without dictionaries, which hide sizes, and views, which Arrow cannot take rows of."""
    if pa.types.is_dictionary(kind) and not pa.types.is_nested(kind.value_type):
        return _plain_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct(_plain_schema(kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        listed = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return listed(kind.value_field.with_type(_plain_type(kind.value_type)))
    views = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    return views.get(str(kind), kind)


class Parquet(_TableFile):
    #: Its row groups, if not all.
    groups: range | None = None

    def parts(self) -> list["Parquet"]:
        if self.size < BLOCK_BYTES:
            return [self]
        with self._opened() as raw:
            footer = pq.ParquetFile(raw).metadata
        groups, parts = list(map(footer.row_group, range(footer.num_row_groups))), []
        rows = offsets_of([group.num_rows for group in groups]).tolist()
        sizes = offsets_of([group.total_byte_size for group in groups])
        for _, own in rows_by_value(sizes[:-1] // (_PART_BLOCKS * BLOCK_BYTES)):
            parts.append(part := copy.copy(self))
            part.groups, part.first_row = range(own[0], own[-1] + 1), rows[own[0]]
            part.first_byte = self.size * int(sizes[own[0]]) // max(int(sizes[-1]), 1)
        return parts if parts and rows[-1] == footer.num_rows else [self]

    def _batches(self, raw: BinaryIO) -> Iterator[Any]:
        options = {"buffer_size": 4 << 20, "pre_buffer": False, "page_checksum_verification": True}
        file = pq.ParquetFile(raw, **options)
        plain, rows, stated = _plain_schema(file.schema_arrow), 0, file.metadata.num_rows
        if self.groups:
            stated = sum(file.metadata.row_group(group).num_rows for group in self.groups)
        for group in self.groups or range(file.num_row_groups):
            for batch in file.iter_batches(1, [group], use_threads=False):
                batch = batch if batch.schema == plain else batch.cast(plain)
                file.reader.set_batch_size(_next_count(batch))
                rows += len(batch)
                yield batch
        if rows != stated:
            raise pa.ArrowInvalid(f"it has {rows:,} rows, but its footer says {stated:,}")


class Arrow(_TableFile):
    """Either of Arrow's layouts; `datasets` saves the stream."""

    def _batches(self, raw: BinaryIO) -> Iterator[Any]:
        if raw.read(6) == b"ARROW1":
            reader = pa.ipc.open_file(raw)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            raw.seek(max(self.size - 8, 0))
            if raw.read() != _END_OF_STREAM:  # cut between two batches, it would read as whole
                raise pa.ArrowInvalid("it has no end marker")
            raw.seek(0)
            reader = batches = pa.ipc.open_stream(raw)
        plain, count = _plain_schema(reader.schema), 1
        for whole in batches:
            whole.validate(full=True)
            if whole.schema == plain and len(whole):  # it hides nothing
                yield whole
                continue
            while len(whole):
                batch, whole = whole.slice(0, count), whole.slice(count)
                batch = batch if batch.schema == plain else batch.cast(plain)
                count = _next_count(batch)
                yield batch
        if reader is batches and raw.tell() < self.size:
            raise pa.ArrowInvalid("something follows its end marker")


PARQUET = InputFormat("parquet", (".parquet", ".pq"), lambda file, _: Parquet(file))
ARROW = InputFormat("arrow", (".arrow", ".feather"), lambda file, _: Arrow(file))


_DELIMITERS = ",\t;|"
_PLAIN_TABS = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
_TITLE = " (the first row is taken for the header: remove any title above it)"
_QUOTES = "pass --format tsv if its quotes are plain text, or --format csv if they enclose cells"


@dataclass
class Delimited(FileSource):
    #: The format that the user named, if any: cells may be quoted in "csv", and never are in "tsv".
    chosen: str | None

    def blocks(self) -> Iterator[LazyRows]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        with self.file.open() as (stream, raw):
            yield from in_blocks(self._records(self._lines(stream)), self.name, raw.tell, _TITLE)

    def _lines(self, stream: Any) -> Iterator[str]:
        number = 0
        while data := stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise self.file.fault(TOO_LARGE, number + 1)
            for line in data.splitlines(keepends=True):  # old spreadsheets end lines with \r alone
                number += 1
                try:
                    yield line.decode("utf-8-sig" if number == 1 else "utf-8")
                except UnicodeDecodeError as error:
                    raise self.file.fault(f"not valid UTF-8{NAME_IT}", number) from error

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[Any, int, int]]:
        before, delimiter, first = 0, "", ""
        for first in lines:
            if hint := re.fullmatch(r'"?sep=(.)"?\s*', first):  # Excel's
                delimiter = hint[1]
            elif first.strip(_DELIMITERS + " \r\n"):
                break
            before += 1
        else:
            return
        candidates = "\t" + _DELIMITERS if ".tsv" in self.name.lower() else _DELIMITERS
        delimiter = delimiter or max(candidates, key=re.sub(r'".*?"', "", first).count)
        dialect: Any = _PLAIN_TABS if self.chosen == "tsv" else {"delimiter": delimiter}
        reader = csv.reader(itertools.chain([first], lines), strict=True, **dialect)
        in_doubt = delimiter == "\t" and not self.chosen
        line = before + 1
        try:
            header = [name.strip() for name in next(reader)]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise csv.Error(f"two columns are named {twice[0]!r}")
            line = before + reader.line_num + 1
            for cells in reader:
                if in_doubt and any(_holds_rows(cell, len(header)) for cell in cells):
                    raise csv.Error("a quoted cell seems to hold further rows")
                if any(cell.strip() for cell in cells):
                    yield _record(header, cells, delimiter), line, sum(map(len, cells))
                line = before + reader.line_num + 1
        except csv.Error as error:
            advice = f"; {_QUOTES}" if in_doubt else ""
            raise self.file.fault(f"not valid CSV ({error}){advice}", line) from error


def _holds_rows(cell: str, columns: int) -> bool:
    """Rows that an opening quote has merged still have their tabs, and not only as indentation."""
    return "\n" in cell and len(re.findall(r"\S\t", cell)) >= columns // 2


def _record(header: list[str], cells: list[str], delimiter: str) -> Any:
    fewest = len(header) if header[-1] else len(header) - 1  # a header may end in a delimiter
    if len(cells) < fewest or any(cells[len(header) :]):
        cause = f"{len(cells)} cells under a header of {len(header)}"
        return BadRecord(cause, delimiter.join(cells))
    return dict(zip(header, cells, strict=False))


CSV = InputFormat("csv", (".csv", ".tsv"), lambda f, how: Delimited(f, how.options["format"]))
TSV = InputFormat("tsv", (), lambda file, _: Delimited(file, "tsv"))
