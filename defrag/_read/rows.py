"""What every reader gives: blocks of records, each of which knows its place in the input."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from .._support import arrow

T = TypeVar("T")

BLOCK_BYTES = 8 << 20
BLOCK_RECORDS = 1 << 18
MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MB"
# The columns in which a packed folder gives its documents: their tokens and targets, and whether it holds
# only a part.
TOKENS, TARGETS, IN_PART = "<tokens>", "<targets>", "<in part>"
NAME_IT = "; --encoding names another"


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

    #: A list of parsed records, or a pyarrow table.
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

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.records, list) and TOKENS in self.records.column_names

    def take(self, rows: Sequence[int]) -> "Rows":
        files = self.files if isinstance(self.files, str) else [self.files[row] for row in rows]
        if isinstance(self.records, list):
            records = [self.records[row] for row in rows]
        else:
            try:
                records = self.records.take(arrow.from_numbers(np.array(rows, np.int64)))
            except pa.ArrowNotImplementedError:  # for a few rare types of column
                single_rows = (self.records.slice(row, 1) for row in rows)
                records = pa.concat_tables([self.records[:0], *single_rows])
        origins = None if self.origins is None else [self.origins[row] for row in rows]
        lines = [self.lines[row] for row in rows]
        return replace(self, records=records, files=files, lines=lines, origins=origins)

    def file_of(self, row: int) -> str:
        return self.files if isinstance(self.files, str) else self.files[row]

    def place(self, row: int) -> str:
        file = self.file_of(row)
        if not isinstance(self.files, str) and self.origins is None:
            return file
        if self.is_packed:
            return f"{file}, the document from line {self.lines[row]}"
        unit = "line" if isinstance(self.records, list) else "row"
        return f"{file}, {unit} {self.lines_before() + self.lines[row]}"


LazyRows = Callable[[], Rows]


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
