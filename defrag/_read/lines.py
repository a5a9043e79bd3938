"""Files with one record a line. A plain file is read from any offset, so many tasks share it."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from .._errors import DefragError
from .rows import BLOCK_BYTES, MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE, BadRecord, LazyRows, Rows
from .streams import FileSource

_RAW_KEPT = 1 << 16


def parse_json(line: bytes) -> Any:
    """A record, or a BadRecord that says what is wrong with it."""
    if len(line) > MAX_RECORD_BYTES:
        return BadRecord(TOO_LARGE)
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        # Python's own parser also takes NaN and half an emoji, both of which Python writes.
        try:
            return json.loads(line.decode())
        except UnicodeDecodeError as error:
            cause = f"not valid UTF-8 at byte {error.start + 1}"
        except json.JSONDecodeError as error:
            cause = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        except RecursionError:
            cause = f"nested deeper than the limit of {MAX_NESTING} levels"
        except ValueError as error:  # a number of thousands of digits
            cause = f"not valid JSON ({error})"
        return BadRecord(cause, line[:_RAW_KEPT].decode(errors="backslashreplace"))


def _rest_of_line(stream: Any, keep: int = MAX_RECORD_BYTES + 1) -> bytes:
    """Read to the end of the line, but hold no more of it than proves it too long."""
    pieces = []
    while piece := stream.readline(1 << 20):
        if keep > 0:
            pieces.append(piece)
            keep -= len(piece)
        if piece.endswith(b"\n"):
            break
    return b"".join(pieces)


@dataclass(frozen=True)
class JsonLines(FileSource):
    def parse(self, line: bytes) -> Any:
        return parse_json(line)

    @property
    def max_readers(self) -> int:
        with self.file.open() as (stream, raw):
            return 1 + self.size // BLOCK_BYTES if stream is raw else super().max_readers

    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open() as (stream, raw):
            if stream is raw:
                for start in range(0, self.size, BLOCK_BYTES):
                    yield partial(self._read_at, start)
                return
            start = consumed = 0
            while data := stream.read(BLOCK_BYTES):
                rest = b"" if data.endswith(b"\n") else _rest_of_line(stream)
                yield partial(self._rows, data, rest, start, raw.tell() - consumed)
                start, consumed = start + len(data) + len(rest), raw.tell()

    def _read_at(self, start: int) -> Rows:
        """The lines that begin in [start, start + BLOCK_BYTES)."""
        stop = min(start + BLOCK_BYTES, self.size)
        with self.file.open_raw() as raw:
            if start:
                raw.seek(start - 1)
                raw.readline(stop - start + 1)
            first = raw.tell()
            data = raw.read(stop - first)
            if first + len(data) < stop:
                raise DefragError(f"{self.name}: the file shrank while it was being read")
            rest = b"" if not data or data.endswith(b"\n") else _rest_of_line(raw)
        return self._rows(data, rest, first, stop - start)

    def _rows(self, data: bytes, rest: bytes, start: int, input_bytes: int) -> Rows:
        lines = data.split(b"\n")
        last = lines.pop() + rest.removesuffix(b"\n")
        if last:
            lines.append(last)
        records, numbers = [], []
        for number, line in enumerate(lines, 1):
            line = line.removeprefix(codecs.BOM_UTF8)  # `cat` leaves them in mid-file
            if line and not line.isspace():
                records.append(self.parse(line))
                numbers.append(number)
        before = partial(self._lines_before, start)
        return Rows(
            records, self.name, numbers, input_bytes, len(data) + len(rest), len(lines), before
        )

    def _lines_before(self, stop: int) -> int:
        count = 0
        with self.file.open() as (stream, _):
            while stop and (data := stream.read(min(stop, BLOCK_BYTES))):
                count, stop = count + data.count(b"\n"), stop - len(data)
        return count
