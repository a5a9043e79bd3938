"""This module reads JSON files, and text files that have one document on each line.

- `JsonLines` reads one record from each line. An uncompressed file can be read from any offset, so
  many tasks can share it.
- `JsonValues` reads a JSON array of records, or records that span several lines, as a stream.

A file's first line decides which of the two reads it. Like every input format, they yield blocks of
records, which are tokenized next.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import orjson

from defrag.options import Need
from defrag.read.files import CUT_OFF_HINT, InputFile
from defrag.read.records import (
    BLOCK_BYTES,
    ENCODING_HINT,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    BadRecord,
    JsonColumns,
    LazyBlock,
    LazyLineBlock,
    RecordBlock,
    build_blocks,
    reject_for_memory,
)
from defrag.read.sources import SMALL_FILE_BYTES, FileSource, InputFormat, ReadContext, Source
from defrag.support.errors import DefragError

#: The deepest nesting that a record may have. Python's own recursion stops at 1,000 levels.
MAX_DEPTH = 900
TOO_DEEP = f"The record is nested deeper than the limit of {MAX_DEPTH} levels."

#: So many bytes of a bad line are kept, to show the user what was set aside.
_BAD_LINE_BYTES = 1 << 16
_READ_BYTES = 1 << 20
#: orjson always gets values of these types right.
_EXACT_TYPES = {str, int, bool, type(None)}
_WHITE_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
#: A syntax error within so many characters of the end of what was read may only be a cut-off token.
_MAX_TOKEN_CHARACTERS = 16


class JsonLines(FileSource):
    """A file with one JSON record on each line. Blank lines are not records.

    A block is `BLOCK_BYTES` of the file and the rest of the line in which those end.
    """

    has_detached_blocks = True
    #: Whether the lines are JSON, which Arrow may then parse a block at a time.
    is_json = True

    def parse(self, line: bytes) -> Any:
        """Return the record on one line, or a BadRecord."""
        return parse_json(line)

    def max_readers(self) -> int:
        with self.file.open() as (stream, raw):
            is_seekable = stream is raw  # it needs no decompressing or transcoding
        if is_seekable:
            return 1 + self.size // BLOCK_BYTES
        return super().max_readers()

    def blocks(self) -> Iterator[LazyBlock]:
        with self.file.open() as (stream, raw):
            is_seekable = stream is raw
            if is_seekable:
                for start in range(0, self.size, BLOCK_BYTES):
                    yield LazyLineBlock(self._read_block_at, start)
                return
            consumed_bytes = 0
            for number, (data, rest) in enumerate(_split_stream(stream)):
                input_bytes = raw.tell() - consumed_bytes
                count_earlier_lines = partial(self._count_lines_before_block, number)
                yield LazyLineBlock(self._parse_block, data, rest, input_bytes, count_earlier_lines)
                consumed_bytes = raw.tell()

    def _read_block_at(self, start: int, max_line_bytes: int | None = None) -> RecordBlock:
        """Read and parse the lines that begin within `BLOCK_BYTES` of the offset `start`."""
        stop = min(start + BLOCK_BYTES, self.size)
        with self.file.open_raw() as raw:
            if start > 0:  # skip the rest of a line that began in an earlier block
                raw.seek(start - 1)
                raw.readline(stop - start + 1)
            first_line_offset = raw.tell()
            data = raw.read(stop - first_line_offset)
            if first_line_offset + len(data) < stop:
                raise self.file.make_error(
                    "The file shrank while it was being read. Wait until nothing is writing to "
                    "it, and run the command again."
                )
            count_earlier_lines = partial(self._count_lines_before_offset, first_line_offset)
            # The rest of the line gets no name here, so that `_parse_block` can free it.
            return self._parse_block(
                data,
                _read_rest_of_line(raw, data),
                stop - start,
                count_earlier_lines,
                max_line_bytes,
            )

    def _parse_block(
        self,
        data: bytes,
        rest: bytearray | None,
        input_bytes: int,
        count_earlier_lines: Callable[[], int],
        max_line_bytes: int | None = None,
    ) -> RecordBlock:
        """Parse the lines of one block. They are numbered from 1 within the block.

        Args:
            data: The block's bytes, which may end in the middle of a line.
            rest: The rest of that line, or None if it is too long for a record.
            input_bytes: How much of the stored file the block stands for, for the progress bar.
            count_earlier_lines: A slow function, called only to give an error its line number.
            max_line_bytes: The longest line that memory allows. A caller that gives this also
                accepts columns that Arrow has parsed, which is faster than Python objects.
        """
        size = len(data) + len(rest or b"")
        if max_line_bytes and self.is_json and rest is not None and 0 < size <= 2 * BLOCK_BYTES:
            columns = JsonColumns.of(data + (rest or b""), parse_json)
            if columns:
                count = len(columns)
                all_lines = range(1, count + 1)
                return RecordBlock(
                    columns, self.name, all_lines, input_bytes, size, count, count_earlier_lines
                )

        *lines, unfinished_line = data.split(b"\n")
        oversized = None  # stands in for a last line that is too long to parse
        if rest is None:
            oversized = BadRecord(TOO_LARGE)
        elif unfinished_line:
            rest_length = len(rest) - 1 if rest.endswith(b"\n") else len(rest)
            line_length = len(unfinished_line) + rest_length
            if max_line_bytes and max_line_bytes < line_length <= MAX_RECORD_BYTES:
                oversized = reject_for_memory(line_length, max_line_bytes)
            else:  # the view saves a copy of what may be a very long line
                lines.append(unfinished_line + memoryview(rest)[:rest_length])
        del rest

        records, line_numbers = self._parse_lines(lines)
        line_count = len(lines)
        if oversized:
            line_count += 1
            records.append(oversized)
            line_numbers.append(line_count)
        return RecordBlock(
            records, self.name, line_numbers, input_bytes, size, line_count, count_earlier_lines
        )

    def _parse_lines(self, lines: list[bytes]) -> tuple[list[Any], list[int]]:
        """Return the records of the lines that are not blank, and their line numbers from 1."""
        records = []
        line_numbers = []
        for number, line in enumerate(lines, 1):
            line = line.removeprefix(codecs.BOM_UTF8)  # `cat` leaves these in the middle of a file
            if line and not line.isspace():
                records.append(self.parse(line))
                line_numbers.append(number)
        return records, line_numbers

    def _count_lines_before_offset(self, offset: int) -> int:
        count = 0
        with self.file.open_raw() as raw:
            for start in range(0, offset, BLOCK_BYTES):
                count += raw.read(min(offset - start, BLOCK_BYTES)).count(b"\n")
        return count

    def _count_lines_before_block(self, number: int) -> int:
        """Decompress the file again from its start, and count the lines of the earlier blocks."""
        count = 0
        with self.file.open() as (stream, _):
            for data, rest in islice(_split_stream(stream), number):
                count += data.count(b"\n")
                if rest is None or len(rest) > 0:  # its last line went on beyond `data`
                    count += 1
        return count


@dataclass
class TextLines(JsonLines):
    """A text file with one document on each line, in which a marker may stand for a newline."""

    newline_marker: str | None

    satisfied_needs = Need.FILES | Need.TEXT | Need.LINES
    is_json = False

    def parse(self, line: bytes) -> Any:
        try:
            text = line.removesuffix(b"\r").decode()
        except UnicodeDecodeError as error:
            cause = f"The line is not valid UTF-8 at byte {error.start + 1}.{ENCODING_HINT}"
            return _make_bad_line(line, cause)
        if self.newline_marker:
            text = text.replace(self.newline_marker, "\n")
        return {"text": text}


class JsonValues(FileSource):
    """A file with a JSON array of records, or with records that each span several lines."""

    def blocks(self) -> Iterator[LazyBlock]:
        with self.file.open() as (stream, raw):
            records = _StreamingJsonParser(stream, self.file).parse_records()
            yield from build_blocks(records, self.name, raw.tell)


class _SmallJsonFile(FileSource):
    """A small JSON file of either layout. There may be very many, so it is opened only once."""

    def blocks(self) -> Iterator[LazyBlock]:
        return _open_by_layout(self.file.in_memory()).blocks()


def _open_json(file: InputFile, reading: ReadContext) -> Source:
    if file.size < SMALL_FILE_BYTES:
        return _SmallJsonFile(file)
    return _open_by_layout(file)


def _open_text_lines(file: InputFile, reading: ReadContext) -> Source:
    return TextLines(file, reading.options["newline_marker"])


JSONL = InputFormat("jsonl", (".jsonl", ".ndjson"), _open_json)
JSON = InputFormat("json", (".json",), _open_json)
LINES = InputFormat("lines", (), _open_text_lines)


def _open_by_layout(file: InputFile) -> Source:
    if _is_json_lines(file):
        return JsonLines(file)
    return JsonValues(file)


def _is_json_lines(file: InputFile) -> bool:
    """Return whether a file has one record on each line, judged by its first line that is not blank."""
    first_line = b""
    with file.open() as (stream, _):
        while not first_line and (line := stream.readline(_READ_BYTES)):
            first_line = line.removeprefix(codecs.BOM_UTF8).strip()
    if first_line.startswith(b"["):
        # This opens an array of records, unless each line is a bare list of token ids.
        starts_with_number = re.match(rb"\[\s*\d", first_line) is not None
        return starts_with_number and not file.name.lower().endswith(".json")
    return first_line != b"{"  # a brace alone opens a record that is spread over lines


def parse_json(line: bytes) -> Any:
    """Return the JSON value on a line, or a BadRecord that says what is wrong with it.

    orjson is tried first, for its speed. Python's parser is used where orjson fails or may be inexact.
    """
    if len(line) > MAX_RECORD_BYTES:
        return BadRecord(TOO_LARGE)
    try:
        record = orjson.loads(line)
        if type(record) is dict and _EXACT_TYPES.issuperset(map(type, record.values())):
            return record
        if _may_hold_rounded_integer(record):
            record = json.loads(line)
    except (orjson.JSONDecodeError, RecursionError):
        record = _parse_with_python(line)
    # Counting brackets is much cheaper than walking the record.
    may_be_deep = len(line) > 2 * MAX_DEPTH and line.count(b"[") + line.count(b"{") > MAX_DEPTH
    if may_be_deep and is_too_deep(record):
        return BadRecord(TOO_DEEP)
    return record


def is_too_deep(record: Any) -> bool:
    """Return whether a parsed record has values nested `MAX_DEPTH` levels deep, or more."""
    level = [record]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for value in level:
            if type(value) is dict:
                children.extend(value.values())
            elif type(value) is list:
                children.extend(value)
        if not children:
            return False
        level = children
    return True


def _may_hold_rounded_integer(value: Any) -> bool:
    """Return whether a value holds a float so large that it may have been written as an integer.

    orjson makes a float of an integer beyond 64 bits, such as a hash that is used as an id. Only the
    first items of a list are looked at, since it may be a long one of token ids.
    """
    if type(value) is dict:
        return any(map(_may_hold_rounded_integer, value.values()))
    if type(value) is list:
        return any(map(_may_hold_rounded_integer, value[:4]))
    return type(value) is float and abs(value) >= 1 << 63


def _parse_with_python(line: bytes) -> Any:
    """Return the line's value by Python's own parser, or a BadRecord.

    Unlike orjson, it accepts NaN and half of a surrogate pair, both of which Python writes.
    """
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError as error:
        cause = f"The record is not valid UTF-8 at byte {error.start + 1}.{ENCODING_HINT}"
    except json.JSONDecodeError as error:
        detail = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        cause = f"The record is not valid JSON ({detail})."
        if error.msg == "Extra data":
            cause += " Check that each line holds one record, and ends in \\n or \\r\\n."
    except RecursionError:
        cause = TOO_DEEP
    except ValueError as error:  # a number of thousands of digits
        cause = f"The record is not valid JSON ({error})."
    return _make_bad_line(line, cause)


def _make_bad_line(line: bytes, cause: str) -> BadRecord:
    return BadRecord(cause, line[:_BAD_LINE_BYTES].decode(errors="backslashreplace"))


def _split_stream(stream: BinaryIO) -> Iterator[tuple[bytes, bytearray | None]]:
    """Yield a stream in pieces of `BLOCK_BYTES`, each with the rest of the line in which it ends.

    That rest is None if it is too long for a record.
    """
    while data := stream.read(BLOCK_BYTES):
        rest = _read_rest_of_line(stream, data)
        yield data, rest
        # Discard what is left of an oversized line. Only a run that skips bad records gets here.
        while rest is None:
            rest = _read_rest_of_line(stream, b"an unfinished line")


def _read_rest_of_line(stream: BinaryIO, data: bytes) -> bytearray | None:
    """Read from the stream what completes the last line of `data`, including its newline.

    Return None as soon as that proves to be longer than a record may be.
    """
    rest = bytearray()
    if not data or data.endswith(b"\n"):
        return rest
    while not rest.endswith(b"\n"):
        if len(rest) > MAX_RECORD_BYTES:
            return None
        piece = stream.readline(min(MAX_RECORD_BYTES + 1 - len(rest), 1 << 20))
        if not piece:
            break
        rest += piece
    return rest


class _StreamingJsonParser:
    """A parser of JSON values, and of arrays of them, that holds only a small part of the file.

    ijson would stream them too, but it silently changes the text around half of a surrogate pair,
    and refuses the NaN that Python writes.
    """

    def __init__(self, stream: BinaryIO, file: InputFile) -> None:
        self._stream = stream
        self._file = file
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")()
        self._json_decoder = json.JSONDecoder()
        #: The text that has been read, our position in it, and that position's line in the file.
        self._text = ""
        self._position = 0
        self._line = 1

    def parse_records(self) -> Iterator[tuple[Any, int, int]]:
        """Yield each record with its line and its size. The items of a top-level array are records."""
        while self._peek():
            if self._consume("["):
                yield from self._parse_array_items()
            else:
                yield self._parse_record()

    def _parse_array_items(self) -> Iterator[tuple[Any, int, int]]:
        """Yield the records of an array whose opening bracket has been consumed."""
        if self._consume("]"):
            return
        yield self._parse_record()
        while self._consume(","):
            yield self._parse_record()
        if not self._consume("]"):
            if self._peek():
                raise self._make_error("The file is not valid JSON (expected ',' or ']').")
            raise self._make_error(f"The file's JSON array is cut off.{CUT_OFF_HINT}")

    def _parse_record(self) -> tuple[Any, int, int]:
        """Return the next value as a record, with its line and its size. A bare string is a text."""
        self._peek()
        record, end = self._decode_value()
        line = self._line
        size = end - self._position
        self._advance_to(end)
        if isinstance(record, str):
            record = {"text": record}
        elif size > 2 * MAX_DEPTH and is_too_deep(record):
            record = BadRecord(TOO_DEEP)
        return record, line, size

    def _decode_value(self) -> tuple[Any, int]:
        """Return the value at our position and where it ends, reading on until it is complete."""
        while True:
            try:
                return self._json_decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position > MAX_RECORD_BYTES:
                    raise self._make_error(TOO_LARGE) from error
                is_near_end = len(self._text) - error.pos < _MAX_TOKEN_CHARACTERS
                may_be_incomplete = is_near_end or error.msg.startswith("Unterminated")
                if may_be_incomplete and self._read_more():
                    continue
                self._advance_to(error.pos)
                cause = f"The file is not valid JSON ({error.msg.removesuffix(' at')})."
                raise self._make_error(cause) from error
            except RecursionError as error:
                raise self._make_error(TOO_DEEP) from error
            except ValueError as error:  # a number of thousands of digits
                raise self._make_error(f"The file is not valid JSON ({error}).") from error

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            space = _WHITE_SPACE.match(self._text, self._position)
            if space:
                self._advance_to(space.end())
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def _consume(self, character: str) -> bool:
        """Step over the next character if it is this one, and return whether it was."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _advance_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop the text that has been parsed and append more. Return False at the end of the file."""
        unparsed = len(self._text) - self._position
        # A value is parsed again after each read. Doubling the text keeps the total time linear.
        doubling = min(unparsed, MAX_RECORD_BYTES + 1 - unparsed)
        data = self._stream.read(max(_READ_BYTES, doubling))
        if not data:
            return False
        self._text = self._text[self._position :] + self._utf8_decoder.decode(data)
        self._position = 0
        return True

    def _make_error(self, cause: str) -> DefragError:
        return self._file.make_error(cause, self._line)
