"""Files with one record a line. A plain file is read from any offset, so many tasks share it."""

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import orjson

from ..._options.options import Need
from ..json_columns import JsonColumns
from ..rows import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    NAME_IT,
    TOO_LARGE,
    BadRecord,
    LazyLines,
    LazyRows,
    Rows,
    without_room,
)
from ..source import FileSource, InputFormat

MAX_DEPTH = 900  # Python itself stops at 1,000
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
_RAW_KEPT = 1 << 16
_PLAIN = {str, int, bool, type(None)}


def parse_json(line: bytes) -> Any:
    """A record, or a BadRecord that says what is wrong with it."""
    if len(line) > MAX_RECORD_BYTES:
        return BadRecord(TOO_LARGE)
    try:
        record = orjson.loads(line)
        if type(record) is dict and _PLAIN.issuperset(map(type, record.values())):
            return record
        record = json.loads(line) if _may_be_rounded(record) else record
    except (orjson.JSONDecodeError, RecursionError):
        record = _parsed_by_python(line)
    is_nested = len(line) > 2 * MAX_DEPTH and line.count(b"[") + line.count(b"{") > MAX_DEPTH
    return BadRecord(TOO_DEEP) if is_nested and is_too_deep(record) else record


def _may_be_rounded(value: Any) -> bool:
    """orjson makes a float of a whole number beyond 64 bits, such as a hash used as an id."""
    if type(value) is dict:
        return any(map(_may_be_rounded, value.values()))
    if type(value) is list:
        return any(map(_may_be_rounded, value[:4]))
    return type(value) is float and abs(value) >= 1 << 63


def is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_DEPTH):
        nested = (one for one in level if type(one) in (dict, list))
        inner = (one.values() if type(one) is dict else one for one in nested)
        if not (level := [value for values in inner for value in values]):
            return False
    return True


def _parsed_by_python(line: bytes) -> Any:
    """Its parser also takes NaN and half an emoji, both of which Python writes."""
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError as error:
        cause = f"not valid UTF-8 at byte {error.start + 1}{NAME_IT}"
    except json.JSONDecodeError as error:
        cause = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        if error.msg == "Extra data":
            cause += "; a line holds one record, and ends in \\n or \\r\\n"
    except RecursionError:
        cause = TOO_DEEP
    except ValueError as error:  # a number of thousands of digits
        cause = f"not valid JSON ({error})"
    return BadRecord(cause, line[:_RAW_KEPT].decode(errors="backslashreplace"))


def _rest_of_line(stream: Any, data: bytes) -> bytearray | None:
    """What finishes the last line of `data`; None as soon as that proves too long."""
    rest, piece = bytearray(), data or b"\n"
    while not piece.endswith(b"\n"):
        if len(rest) > MAX_RECORD_BYTES:
            return None
        if not (piece := stream.readline(min(MAX_RECORD_BYTES + 1 - len(rest), 1 << 20))):
            break
        rest += piece
    return rest


class JsonLines(FileSource):
    shares_a_queue = is_json = True

    def parse(self, line: bytes) -> Any:
        return parse_json(line)

    def max_readers(self) -> int:
        with self.file.open() as (stream, raw):
            return 1 + self.size // BLOCK_BYTES if stream is raw else super().max_readers()

    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open() as (stream, raw):
            if stream is raw:
                for start in range(0, self.size, BLOCK_BYTES):
                    yield LazyLines(self._read_at, start)
                return
            consumed = 0
            for number, (data, rest) in enumerate(_stream_blocks(stream)):
                before = partial(self._lines_before_block, number)
                yield LazyLines(self._rows, data, rest, raw.tell() - consumed, before)
                consumed = raw.tell()

    def _read_at(self, start: int, room: int | None = None) -> Rows:
        """The lines that begin in [start, start + BLOCK_BYTES)."""
        stop = min(start + BLOCK_BYTES, self.size)
        with self.file.open_raw() as raw:
            if start:
                raw.seek(start - 1)
                raw.readline(stop - start + 1)
            first = raw.tell()
            data = raw.read(stop - first)
            if first + len(data) < stop:
                raise self.file.fault("the file shrank while it was being read")
            before = partial(self._lines_before, first)
            return self._rows(data, _rest_of_line(raw, data), stop - start, before, room)

    def _rows(
        self,
        data: bytes,
        rest: bytearray | None,
        input_bytes: int,
        before: Callable[[], int],
        room: int | None = None,
    ) -> Rows:
        size = len(data) + len(rest or b"")
        is_usual = self.is_json and rest is not None and 0 < size <= 2 * BLOCK_BYTES
        if room and is_usual and (columns := JsonColumns.of(data + (rest or b""), parse_json)):
            count = len(columns)
            return Rows(columns, self.name, range(1, count + 1), input_bytes, size, count, before)
        *lines, start = data.split(b"\n")
        refused = BadRecord(TOO_LARGE) if rest is None else None
        if rest is not None and (start or rest[:1].strip(b"\n")):
            length = len(start) + len(rest) - rest.endswith(b"\n")
            if room and room < length <= MAX_RECORD_BYTES:
                refused = without_room(length, room)
            else:  # in one copy, since it may be long
                lines.append(start + memoryview(rest)[: length - len(start)])
        del rest
        records, numbers = [], []
        for number, line in enumerate(lines, 1):
            line = line.removeprefix(codecs.BOM_UTF8)  # `cat` leaves them in mid-file
            if line and not line.isspace():
                records.append(self.parse(line))
                numbers.append(number)
        if refused:
            records.append(refused)
            numbers.append(len(lines) + 1)
        return Rows(
            records, self.name, numbers, input_bytes, size, len(lines) + bool(refused), before
        )

    def _lines_before(self, stop: int) -> int:
        with self.file.open_raw() as raw:
            sizes = (min(stop - at, BLOCK_BYTES) for at in range(0, stop, BLOCK_BYTES))
            return sum(raw.read(size).count(b"\n") for size in sizes)

    def _lines_before_block(self, number: int) -> int:
        with self.file.open() as (stream, _):
            earlier = islice(_stream_blocks(stream), number)
            return sum(
                data.count(b"\n") + (rest is None or len(rest) > 0) for data, rest in earlier
            )


@dataclass
class TextLines(JsonLines):
    """One document a line."""

    newline_marker: str | None
    meets = Need.FILES | Need.TEXT | Need.LINES
    is_json = False

    def parse(self, line: bytes) -> Any:
        try:
            text = line.removesuffix(b"\r").decode()
        except UnicodeDecodeError as error:
            raw = line[:_RAW_KEPT].decode(errors="backslashreplace")
            return BadRecord(f"not valid UTF-8 at byte {error.start + 1}{NAME_IT}", raw)
        return {"text": text.replace(self.newline_marker, "\n") if self.newline_marker else text}


def _stream_blocks(stream: Any) -> Iterator[tuple[bytes, bytearray | None]]:
    while data := stream.read(BLOCK_BYTES):
        rest = _rest_of_line(stream, data)
        yield data, rest
        while rest is None:  # only a run that sets the record aside gets this far
            rest = _rest_of_line(stream, b"more")


LINES = InputFormat("lines", (), lambda file, how: TextLines(file, how.options["newline_marker"]))
