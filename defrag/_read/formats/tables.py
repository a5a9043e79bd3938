"""Parquet and Arrow files. Their blocks stay Arrow tables, so token ids never become Python lists.

An encoding can hide any size, so a few rows are decoded at a time, until they make a block.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ..._options.options import Need
from ..._support.arrays import offsets_of, rows_by_value
from ..rows import BLOCK_BYTES, LazyRows, Rows, gathered
from ..source import FileSource, InputFormat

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
