"""A JSON array of records, or records spread over several lines, parsed as a stream.

ijson would stream it too, but it changes the text around half a surrogate pair in silence, and
refuses the NaN that Python writes.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from ..._support.errors import DefragError
from ..bundles import SMALL_BYTES
from ..rows import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, LazyRows, in_blocks
from ..source import FileSource, InputFormat, Reading, Source
from ..streams import File
from .lines import MAX_DEPTH, TOO_DEEP, JsonLines, is_too_deep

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
