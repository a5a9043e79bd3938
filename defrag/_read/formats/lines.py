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
from ..rows import BLOCK_BYTES, MAX_RECORD_BYTES, NAME_IT, TOO_LARGE, BadRecord, LazyRows, Rows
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
    except RecursionError:
        cause = TOO_DEEP
    except ValueError as error:  # a number of thousands of digits
        cause = f"not valid JSON ({error})"
    return BadRecord(cause, line[:_RAW_KEPT].decode(errors="backslashreplace"))


def _rest_of_line(stream: Any, data: bytes) -> bytes | None:
    """What finishes the last line of `data`; None as soon as that proves too long."""
    pieces, room = [data[-1:] or b"\n"], MAX_RECORD_BYTES
    while not pieces[-1].endswith(b"\n") and (piece := stream.readline(min(room + 1, 1 << 20))):
        pieces.append(piece)
        if (room := room - len(piece)) < 0 and not piece.endswith(b"\n"):
            return None
    return b"".join(pieces[1:])


class JsonLines(FileSource):
    shares_a_queue = True

    def parse(self, line: bytes) -> Any:
        return parse_json(line)

    def max_readers(self) -> int:
        with self.file.open() as (stream, raw):
            return 1 + self.size // BLOCK_BYTES if stream is raw else super().max_readers()

    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open() as (stream, raw):
            if stream is raw:
                for start in range(0, self.size, BLOCK_BYTES):
                    yield partial(self._read_at, start)
                return
            consumed = 0
            for number, (data, rest) in enumerate(_stream_blocks(stream)):
                before = partial(self._lines_before_block, number)
                yield partial(self._rows, data, rest, raw.tell() - consumed, before)
                consumed = raw.tell()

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
                raise self.file.fault("the file shrank while it was being read")
            before = partial(self._lines_before, first)
            return self._rows(data, _rest_of_line(raw, data), stop - start, before)

    def _rows(
        self, data: bytes, rest: bytes | None, input_bytes: int, before: Callable[[], int]
    ) -> Rows:
        lines = data.split(b"\n")
        last = lines.pop() + (rest or b"").removesuffix(b"\n")
        if last and rest is not None:
            lines.append(last)
        records, numbers = [], []
        for number, line in enumerate(lines, 1):
            line = line.removeprefix(codecs.BOM_UTF8)  # `cat` leaves them in mid-file
            if line and not line.isspace():
                records.append(self.parse(line))
                numbers.append(number)
        if rest is None:
            records.append(BadRecord(TOO_LARGE))
            numbers.append(len(lines) + 1)
        size, line_count = len(data) + len(rest or b""), len(lines) + (rest is None)
        return Rows(records, self.name, numbers, input_bytes, size, line_count, before)

    def _lines_before(self, stop: int) -> int:
        with self.file.open_raw() as raw:
            sizes = (min(stop - at, BLOCK_BYTES) for at in range(0, stop, BLOCK_BYTES))
            return sum(raw.read(size).count(b"\n") for size in sizes)

    def _lines_before_block(self, number: int) -> int:
        with self.file.open() as (stream, _):
            earlier = islice(_stream_blocks(stream), number)
            return sum(data.count(b"\n") + (rest != b"") for data, rest in earlier)


@dataclass
class TextLines(JsonLines):
    """One document a line."""

    newline_marker: str | None
    meets = Need.FILES | Need.TEXT | Need.LINES

    def parse(self, line: bytes) -> Any:
        try:
            text = line.removesuffix(b"\r").decode()
        except UnicodeDecodeError as error:
            raw = line[:_RAW_KEPT].decode(errors="backslashreplace")
            return BadRecord(f"not valid UTF-8 at byte {error.start + 1}{NAME_IT}", raw)
        return {"text": text.replace(self.newline_marker, "\n") if self.newline_marker else text}


def _stream_blocks(stream: Any) -> Iterator[tuple[bytes, bytes | None]]:
    while data := stream.read(BLOCK_BYTES):
        rest = _rest_of_line(stream, data)
        yield data, rest
        while rest is None:  # only a run that sets the record aside gets this far
            rest = _rest_of_line(stream, b"more")


LINES = InputFormat("lines", (), lambda file, how: TextLines(file, how.options["newline_marker"]))
