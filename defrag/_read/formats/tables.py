"""Parquet and Arrow files. Their blocks stay Arrow tables, so token ids never become Python lists."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..._core.errors import DefragError
from ..reading import InputFormat
from ..rows import BLOCK_BYTES, LazyRows, Rows
from ..streams import FileSource

_MOST_ROWS = 1 << 14  # dictionary encoding can hide how large the rows are


@dataclass(frozen=True)
class _TableFile(FileSource):
    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the file system's fault, not the file's
                raise
            problem = f"cut off, or not a valid {type(self).__name__} file"
            raise DefragError(f"{self.name}: {problem} ({error})") from error

    def _rows(self, batch: Any, first: int, input_bytes: int) -> Rows:
        lines = range(first + 1, first + len(batch) + 1)
        return Rows(pa.Table.from_batches([batch]), self.name, lines, input_bytes, batch.nbytes)


@dataclass(frozen=True)
class Parquet(_TableFile):
    @property
    def max_readers(self) -> int:
        return 1 + 4 * self.size // BLOCK_BYTES

    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open_raw() as raw:
            self.file.refuse_pointer(raw)
            with self._errors_named():
                file = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            first, total = 0, file.metadata.num_rows
            for groups, rows, size in _runs_of_groups(file.metadata):
                step = min(-(-rows // max(1, round(size / BLOCK_BYTES))), _MOST_ROWS)
                # Decoded only when one of its blocks is asked for.
                batches = enumerate(_exactly(step, file, groups))
                for number, start in enumerate(range(first, first + rows, step)):
                    yield partial(self._read, batches, number, start, self.size / total)
                first += rows

    def _read(
        self, batches: Iterator[tuple[int, Any]], wanted: int, first: int, row_bytes: float
    ) -> Rows:
        with self._errors_named():
            batch = next((batch for number, batch in batches if number == wanted), None)
        if batch is None:
            raise DefragError(f"{self.name}: has fewer rows than its footer says")
        return self._rows(batch, first, int(len(batch) * row_bytes))


def _runs_of_groups(metadata: Any) -> Iterator[tuple[list[int], int, int]]:
    """Row groups, small ones together, with their rows and bytes."""
    groups, rows, size = [], 0, 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        groups.append(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if rows and (size >= BLOCK_BYTES // 2 or number == metadata.num_row_groups - 1):
            yield groups, rows, size
            groups, rows, size = [], 0, 0


def _exactly(step: int, file: Any, groups: list[int]) -> Iterator[Any]:
    """Batches of `step` rows but for the last; Arrow's own may come shorter."""
    held: list[Any] = []
    for batch in itertools.chain(file.iter_batches(step, groups, use_threads=False), [None]):
        held += [] if batch is None else [batch]
        while (rows := sum(map(len, held))) >= step or (batch is None and rows):
            table = pa.Table.from_batches(held)
            yield table.slice(0, step).combine_chunks().to_batches()[0]
            held = table.slice(step).to_batches()


@dataclass(frozen=True)
class Arrow(_TableFile):
    """Either of Arrow's layouts; `datasets` saves the stream."""

    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open_raw() as raw, self._errors_named():
            self.file.refuse_pointer(raw)
            if raw.read(6) == b"ARROW1":
                reader = pa.ipc.open_file(raw)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                raw.seek(max(self.size - 4, 0))
                if raw.read() != bytes(4):  # cut between two batches, it would read as whole
                    raise pa.ArrowInvalid("it has no end marker")
                raw.seek(0)
                batches = pa.ipc.open_stream(raw)
            first = 0
            for batch in _regrouped(batches):
                yield partial(self._rows, batch, first, batch.nbytes)
                first += len(batch)


def _regrouped(batches: Any) -> Iterator[Any]:
    """Small batches joined and large ones cut, to about a block each."""
    held, size = [], 0
    for batch in itertools.chain(batches, [None]):
        if batch is not None and len(batch):
            held.append(batch)
            size += batch.nbytes
        if held and (batch is None or size >= BLOCK_BYTES // 2):
            table = pa.Table.from_batches(held)
            step = -(-len(table) // max(1, round(size / BLOCK_BYTES)))
            for start in range(0, len(table), step):
                yield from table.slice(start, step).combine_chunks().to_batches()
            held, size = [], 0


PARQUET = InputFormat("parquet", (".parquet", ".pq"), lambda file, _: Parquet(file))
ARROW = InputFormat("arrow", (".arrow", ".feather"), lambda file, _: Arrow(file))
