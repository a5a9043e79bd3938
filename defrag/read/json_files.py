"""Files with one record a line. A plain file is read from any offset, so many tasks share it.

A JSON array of records, or records spread over several lines, parsed as a stream.

ijson would stream it too, but it changes the text around half a surrogate pair in silence, and
refuses the NaN that Python writes.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import orjson

from defrag.options import Need
from defrag.read.files import File
from defrag.read.records import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    NAME_IT,
    TOO_LARGE,
    BadRecord,
    JsonColumns,
    LazyLines,
    LazyRows,
    Rows,
    in_blocks,
    without_room,
)
from defrag.read.sources import SMALL_BYTES, FileSource, InputFormat, Reading, Source
from defrag.support.errors import DefragError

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


_READ = 1 << 20
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_LONGEST_TOKEN = 16  # an error this near the end of what was read may only mean "read on"


def is_json_lines(file: File) -> bool:
    """Whatever the file is called, its first line tells."""
    with file.open() as (stream, _):
        while (line := stream.readline(_READ)) and not line.removeprefix(codecs.BOM_UTF8).strip():
            pass
    start: bytes = line.removeprefix(codecs.BOM_UTF8).strip()
    if start.startswith(b"["):
        return not file.name.lower().endswith(".json") and bool(re.match(rb"\[\s*\d", start))
    return start != b"{"


class JsonValues(FileSource):
    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open() as (stream, raw):
            yield from in_blocks(_Parser(stream, self.file).records(), self.name, raw.tell)


class _Parser:
    def __init__(self, stream: Any, file: File) -> None:
        self._stream, self._file = stream, file
        self._decoder, self._json = codecs.getincrementaldecoder("utf-8")(), json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[Any, int, int]]:
        while self._next():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    cause = "expected ',' or ']'" if self._next() else "the array is cut off"
                    raise self._error(cause)

    def _value(self) -> tuple[Any, int, int]:
        """A record, its line and its size. A bare string is a text."""
        self._next()
        while True:
            try:
                value, end = self._json.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos < _LONGEST_TOKEN
                unfinished = near_end or error.msg.startswith("Unterminated")
                if len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise self._error(TOO_LARGE) from error
                if unfinished and self._read_on():
                    continue
                self._move_to(error.pos)
                raise self._error(f"not valid JSON ({error.msg.removesuffix(' at')})") from error
            except RecursionError as error:
                raise self._error(TOO_DEEP) from error
            except ValueError as error:  # a number of thousands of digits
                raise self._error(f"not valid JSON ({error})") from error
            line, size = self._line, end - self._at
            value = BadRecord(TOO_DEEP) if size > 2 * MAX_DEPTH and is_too_deep(value) else value
            self._move_to(end)
            return {"text": value} if isinstance(value, str) else value, line, size

    def _next(self) -> str:
        """The next character that is not white space; nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        if found := self._next() == character:
            self._at += 1
        return found

    def _move_to(self, place: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, place), place

    def _read_on(self) -> bool:
        held = len(self._text) - self._at
        if data := self._stream.read(max(_READ, min(held, MAX_RECORD_BYTES + 1 - held))):
            self._text, self._at = self._text[self._at :] + self._decoder.decode(data), 0
        return bool(data)

    def _error(self, cause: str) -> DefragError:
        return self._file.fault(cause, self._line)


def _json_source(file: File, reading: Reading) -> Source:
    return _SmallJson(file) if file.size < SMALL_BYTES else _by_content(file)


def _by_content(file: File) -> Source:
    return JsonLines(file) if is_json_lines(file) else JsonValues(file)


class _SmallJson(FileSource):
    """Opened once, and not until it is read, since there may be very many."""

    def blocks(self) -> Iterator[LazyRows]:
        return _by_content(self.file.in_memory()).blocks()


JSONL = InputFormat("jsonl", (".jsonl", ".ndjson"), _json_source)
JSON = InputFormat("json", (".json",), _json_source)
