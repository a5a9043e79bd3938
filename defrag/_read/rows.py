"""What every reader gives: blocks of records, each of which knows its place in the input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

BLOCK_BYTES = 8 << 20
BLOCK_RECORDS = 1 << 18
MAX_RECORD_BYTES = 512 << 20
MAX_NESTING = 500
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MB"


@dataclass(frozen=True)
class BadRecord:
    """Stands in for a record that could not be parsed, so that the others keep their numbers."""

    cause: str
    raw: str = ""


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

    def take(self, rows: Sequence[int]) -> "Rows":
        files = self.files if isinstance(self.files, str) else [self.files[row] for row in rows]
        records = [self.records[row] for row in rows]
        return replace(self, records=records, files=files, lines=[self.lines[row] for row in rows])

    def place(self, row: int) -> str:
        if not isinstance(self.files, str):
            return self.files[row]
        unit = "line" if isinstance(self.records, list) else "row"
        return f"{self.files}, {unit} {self.lines_before() + self.lines[row]}"


LazyRows = Callable[[], Rows]


class Source(Protocol):
    """An input. Its blocks depend on its content alone, never on who reads them."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def max_readers(self) -> int:
        """How many tasks can usefully share it: each passes over the blocks of the others."""

    def fingerprint(self) -> str:
        """Changes when the content does."""

    def blocks(self) -> Iterator[LazyRows]: ...
