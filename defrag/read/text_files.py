"""This module reads plain text, and the containers in which text corpora are shipped.

`TextFiles` makes one document of each text or source file. The other sources read many documents
from one file: text between separators, WikiExtractor's output, Common Crawl's WET files, tar and
WebDataset archives, and MosaicML's MDS shards. Like every input format, they yield blocks of
records, which are tokenized next.
"""

import codecs
import io
import itertools
import json
import os
import re
import tarfile
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from html import unescape
from os.path import splitext
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from defrag.folder.manifest import InputEntry
from defrag.options import Need
from defrag.read.files import COMPRESSED_SUFFIXES, DamagedFile, InputFile, open_decoded
from defrag.read.json_files import parse_json
from defrag.read.listing import (
    SNIFF_BYTES,
    check_is_single_document,
    glob_base,
    infer_split,
    relative_path,
)
from defrag.read.records import (
    BLOCK_BYTES,
    ENCODING_HINT,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    BadRecord,
    LazyBlock,
    RecordBlock,
    build_blocks,
)
from defrag.read.sources import FileSource, InputFormat, MultiFileSource, ReadContext
from defrag.support.errors import DefragError, first_line
from defrag.support.files import compute_digest

#: A record, with the line on which it starts (or else its number from 1), and its size in bytes.
#: It is a plain tuple because one is made for every record.
LocatedRecord = tuple[Any, int, int]

_FILE_TOO_LARGE = BadRecord(
    f"{TOO_LARGE}; if it holds many documents, pass --separator or a --format"
)
#: A zero byte among so many first bytes marks a file as binary.
_BINARY_PROBE_BYTES = 8192
#: The fields of a record from a WET file, each with the header that it comes from.
_WET_HEADERS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


class TextFiles(MultiFileSource):
    """Text or source files of one input, each of which is one document."""

    is_random_access = True

    def entries(self) -> list[InputEntry]:
        return [entry | {"id_prefix": self.prefix} for entry in super().entries()]

    def fingerprint(self) -> str:
        stamps = [(self._make_id(file), file.size, file.version) for file in self.files]
        return compute_digest(stamps)

    def blocks(self) -> Iterator[LazyBlock]:
        start = 0
        block_bytes = 0
        for stop, file in enumerate(self.files, 1):
            block_bytes += _measure_decoded_size(file)
            if block_bytes >= BLOCK_BYTES or stop == len(self.files):
                yield partial(self._read_block, self.files[start:stop], block_bytes)
                start = stop
                block_bytes = 0

    def _make_id(self, file: InputFile) -> str:
        """Return the id of a file's document, which is its path within the folder that was named."""
        return file.name.removeprefix(self.prefix)

    def _read_block(self, files: Sequence[InputFile], decoded_bytes: int) -> RecordBlock:
        records = [self._read_record(file) for file in files]
        names = [file.name for file in files]
        line_numbers = [1] * len(files)
        stored_bytes = sum(file.size for file in files)
        return RecordBlock(records, names, line_numbers, stored_bytes, decoded_bytes)

    def _read_record(self, file: InputFile) -> dict[str, Any] | BadRecord:
        """Return a file's record: its text, its id, and fields that describe its path."""
        data = _read_whole_file(file)
        if isinstance(data, BadRecord):
            return data
        if not self.chosen:  # without --format, check that it does not hold many documents
            check_is_single_document(file.name, data[:SNIFF_BYTES])
        text = _decode_text(data, file.encoding)
        if isinstance(text, BadRecord):
            return text
        # The path starts below the folder that was named, or that precedes a glob's first wildcard.
        path = relative_path(self.prefix or glob_base(self.name), file.name)
        folder = path.rpartition("/")[0]
        return {
            "id": self._make_id(file),
            "text": text,
            "path": path,
            "folder": folder or ".",
            "root": folder.partition("/")[0] or None,
        }


def _measure_decoded_size(file: InputFile) -> int:
    """Return the size of a file's content. A compressed file is read to find that out."""
    if file.name.lower().endswith(COMPRESSED_SUFFIXES):
        data = _read_whole_file(file)
        if isinstance(data, bytes):
            return len(data)
    return file.size


def _read_whole_file(file: InputFile) -> bytes | BadRecord:
    """Return a file's decompressed content.

    The file is a single record, so one that cannot be read gives a BadRecord and not an error.
    """
    if file.size > MAX_RECORD_BYTES:
        return _FILE_TOO_LARGE
    if not file.is_remote and not os.path.isfile(file.path):
        return BadRecord("a dangling link, or no regular file; leave it out with --exclude")
    try:
        with file.open() as (stream, raw):
            # Only a file that is being decoded can turn out larger than its size says.
            data: bytes = stream.read() if stream is raw else stream.read(MAX_RECORD_BYTES + 1)
    except PermissionError as error:
        return BadRecord(str(error.strerror))
    except DamagedFile as error:
        return BadRecord(str(error).removeprefix(f"{file.name}: "))
    if len(data) > MAX_RECORD_BYTES:
        return _FILE_TOO_LARGE
    return data


def _decode_text(data: bytes, fallback_encoding: str | None) -> str | BadRecord:
    """Return the bytes as text, or a BadRecord if they are binary or cannot be decoded.

    UTF-8 is tried first. Then comes `fallback_encoding`, or without one, the encoding that the text
    declares in a `coding:` line, as source files do.
    """
    if b"\0" in data[:_BINARY_PROBE_BYTES]:
        return BadRecord("a binary file, not text; leave it out with --exclude")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        bad_line = data.count(b"\n", 0, error.start) + 1
    try:
        encoding = fallback_encoding or tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        return data.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError):
        return BadRecord(f"line {bad_line} is not valid utf-8{ENCODING_HINT}")


class _SequentialFile(FileSource):
    """The base of the formats that hold many documents, and are parsed from start to end."""

    def blocks(self) -> Iterator[LazyBlock]:
        with self.file.open() as (stream, raw):
            yield from build_blocks(self._parse_records(stream), self.name, raw.tell)

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        """Yield the records in the file's decompressed content."""
        raise NotImplementedError

    def _append_within_limit(self, document: bytearray, data: bytes, start_line: int) -> None:
        """Add data to a document that is being collected, and raise an error if it grows too large."""
        document += data
        if len(document) > MAX_RECORD_BYTES:
            raise self.file.make_error(TOO_LARGE, start_line)


def _enumerate_lines(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its number from 1, without a byte-order mark, and with CRLF as LF."""
    lines = iter(partial(stream.readline, MAX_RECORD_BYTES), b"")
    for number, line in enumerate(lines, 1):
        if number == 1:
            line = line.removeprefix(codecs.BOM_UTF8)
        if line.endswith(b"\r\n"):
            line = line[:-2] + b"\n"
        yield number, line


def _strip_blank_lines(data: bytearray) -> bytes:
    """Remove leading blank lines and trailing white space. The first line keeps its indent."""
    return re.sub(rb"\A\s*[\r\n]", b"", bytes(data)).rstrip()


def _make_text_record(data: bytes, line: int, fields: dict[str, Any]) -> LocatedRecord:
    """Return a record of this UTF-8 text and these other fields, or a BadRecord in its place."""
    text = _decode_text(data, "utf-8")
    if isinstance(text, BadRecord):
        return text, line, len(data)
    return {"text": text, **fields}, line, len(data)


@dataclass
class SeparatedText(_SequentialFile):
    """A text file in which a separator line stands between the documents.

    A separator that is spelled like a special token, such as <|endoftext|>, also counts within a line.
    """

    separator: str

    satisfied_needs = Need.FILES | Need.TEXT | Need.SEPARATED

    def blocks(self) -> Iterator[LazyBlock]:
        return (partial(self._read_and_check_separator, read) for read in super().blocks())

    def _read_and_check_separator(self, read_block: LazyBlock) -> RecordBlock:
        """Read a block, and attach a notice for the user if the whole file is a single document."""
        block = read_block()
        is_whole_file = list(block.lines) == [1] and block.input_bytes >= self.size
        noticed_rows = [0] if is_whole_file else []
        block.notices = {"a file in which --separator parts nothing": noticed_rows}
        return block

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        separator = self.separator.strip().encode()
        is_special_token = re.fullmatch(rb"<\S+>", separator) is not None
        document = bytearray()
        start_line = 1
        # An extra separator after the last line ends the last document.
        for number, line in itertools.chain(_enumerate_lines(stream), [(0, separator)]):
            if is_special_token:
                pieces = line.split(separator)
            elif line.strip() == separator:
                pieces = [b"", b""]
            else:
                pieces = [line]
            # A separator follows each piece but the last.
            for piece in pieces[:-1]:
                data = _strip_blank_lines(document + piece)
                if data:
                    yield _make_text_record(data, start_line, {})
                document = bytearray()
            if not document or document.isspace():
                start_line = number
            self._append_within_limit(document, pieces[-1], start_line)


class WikiExtractorFile(_SequentialFile):
    """WikiExtractor's output. Each `<doc>` element is a record, and its attributes are fields."""

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        attributes: dict[str, str] | None = None  # None while outside any element
        document = bytearray()
        start_line = 0
        for number, line in _enumerate_lines(stream):
            if attributes is None:
                if line.startswith(b"<doc "):
                    attributes = _parse_doc_attributes(line)
                    document = bytearray()
                    start_line = number
                elif line.strip():
                    raise self.file.make_error("this lies outside any <doc>", number)
            elif line.strip() == b"</doc>":
                yield _make_text_record(_strip_blank_lines(document), start_line, attributes)
                attributes = None
            else:
                self._append_within_limit(document, line, start_line)
        if attributes is not None:
            raise self.file.make_error("cut off in this <doc>", start_line)


def _parse_doc_attributes(tag: bytes) -> dict[str, str]:
    """Return the attributes of an opening `<doc>` tag. Their values may hold unescaped quotes."""
    pairs = re.findall(r'(\w+)="(.*?)"(?= \w+="|>)', tag.decode(errors="replace"))
    return {name: unescape(value) for name, value in pairs}


class WetFile(_SequentialFile):
    """One of Common Crawl's WET files, in which each web page's extracted text is a record."""

    satisfied_needs = Need.FILES

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        from warcio.archiveiterator import (  # type: ignore[import-untyped]
            ArchiveIterator,
            ArchiveLoadFailed,
        )

        try:
            for number, entry in enumerate(ArchiveIterator(stream), 1):
                if entry.rec_type == "response":
                    problem = "it holds raw pages; use its WET file, or extract their text"
                    raise self.file.make_error(problem)
                data = entry.raw_stream.read(MAX_RECORD_BYTES)
                if len(data) != entry.length:
                    raise self.file.make_error(f"record {number} is cut off, or too large")
                if entry.rec_type == "conversion":  # WARC's name for extracted text
                    get_header = entry.rec_headers.get_header
                    fields = {name: get_header(header) for name, header in _WET_HEADERS.items()}
                    yield _make_text_record(data, number, fields)
        # warcio raises an AttributeError for headers that are cut off.
        except (ArchiveLoadFailed, AttributeError) as error:
            raise self.file.make_error(f"not a whole WET file ({first_line(error):.80})") from error


class _TarMember(NamedTuple):
    """A file within a tar archive, decompressed."""

    path: str
    data: bytes

    @property
    def stem(self) -> str:
        return splitext(self.path)[0]


class TarArchive(_SequentialFile):
    """A tar archive. Each member is a document, unless it is JSON or another archive.

    As in WebDataset, adjacent members with the same stem form one sample if one of them is a `.txt`.
    The sample's `.json` then gives that text's fields, and its images and label are skipped.
    """

    satisfied_needs = Need.FILES

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        try:
            for number, (record, size) in enumerate(self._parse_archive(stream), 1):
                yield record, number, size
        except tarfile.TarError as error:
            raise self.file.make_error(f"cut off, or not a tar archive ({error})") from error

    def _parse_archive(self, stream: BinaryIO) -> Iterator[tuple[Any, int]]:
        """Yield each record in an archive, and in the archives within it, with about its size."""
        last_path_by_kind: dict[str, str] = {}
        for stem, group in itertools.groupby(self._read_members(stream), lambda m: m.stem):
            members = {member.path: member.data for member in group}
            sample_text_path = f"{stem}.txt"
            is_sample = sample_text_path in members
            sample_fields = {}
            if is_sample:
                sample_fields = parse_json(members.pop(f"{stem}.json", b"{}"))
                members.pop(f"{stem}.cls", None)

            for path, data in members.items():
                if data[257:262] == b"ustar":  # the magic number of a tar archive
                    yield from self._parse_archive(io.BytesIO(data))
                elif path.endswith((".json", ".jsonl", ".ndjson")):
                    records = _parse_json_member(data)
                    if len(records) > 1:
                        last_path_by_kind["many records"] = path
                    for record in records:
                        yield record, len(data) // len(records)
                else:
                    text = _decode_text(data, None)
                    if isinstance(text, str):
                        last_path_by_kind["document"] = path
                        fields = sample_fields if path == sample_text_path else {}
                        yield _make_member_record(path, text, fields), len(data)
                    elif not is_sample or path == sample_text_path:
                        # The advice after the semicolon names flags that cannot reach a member.
                        yield BadRecord(f"{path}: {text.cause.partition(';')[0]}"), 0
            self._check_only_training_data(last_path_by_kind)

    def _check_only_training_data(self, last_path_by_kind: dict[str, str]) -> None:
        """Raise an error for a JSON member of many records that is held out, or is beside documents.

        The argument has the latest member of each kind so far: "many records" and "document".
        """
        json_path = last_path_by_kind.get("many records")
        if json_path is None:
            return
        if "document" in last_path_by_kind or infer_split(json_path) not in (None, "train"):
            paths = " and ".join(last_path_by_kind.values())
            problem = f"it holds {paths}, which may not all be training data"
            raise DefragError(f"{self.name}: {problem}; unpack it, and name the folder")

    def _read_members(self, stream: BinaryIO) -> Iterator[_TarMember]:
        """Yield the archive's regular files, other than hidden ones."""
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            while member := archive.next():
                # tarfile's list of members would otherwise grow with the archive.
                archive.members.clear()  # type: ignore[attr-defined]
                path = member.name.removeprefix("./")
                is_hidden = re.search(r"(^|/)\.", path)
                if member.isfile() and not is_hidden:
                    content: Any = archive.extractfile(member)
                    yield self._decompress_member(path, content.read(MAX_RECORD_BYTES + 1))
            # tarfile takes an archive that is cut between two members for a whole one.
            if len(archive.fileobj.read(tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it has no end marker")

    def _decompress_member(self, path: str, data: bytes) -> _TarMember:
        """Return a member with its content decompressed, and its path without that suffix."""
        if len(data) <= MAX_RECORD_BYTES:
            data = open_decoded(io.BufferedReader(io.BytesIO(data)), None).read(
                MAX_RECORD_BYTES + 1
            )
        if len(data) > MAX_RECORD_BYTES:
            raise self.file.make_error(f"{path}: {TOO_LARGE}; unpack the archive")
        if path.endswith(COMPRESSED_SUFFIXES):
            path = splitext(path)[0]
        return _TarMember(path, data)


def _make_member_record(path: str, text: str, fields: Any) -> Any:
    """Return the record of an archive's text member, with the `fields` of its sample's JSON."""
    if not isinstance(fields, dict):
        return fields  # JSON that is broken, or is no object, stands in for the record
    folder = path.rpartition("/")[0] or "."
    return {"id": path, "path": path, "folder": folder, **fields, "text": text}


def _parse_json_member(data: bytes) -> list[Any]:
    """Return the records in JSON that is a single value, an array, or one value on each line."""
    value = parse_json(data)
    if isinstance(value, BadRecord):
        return [parse_json(line) for line in data.splitlines() if line.strip()]
    if isinstance(value, list):
        return value
    return [value]


class _MdsColumn(NamedTuple):
    """A column, as the header of an MDS shard describes it."""

    name: str
    encoding: str
    #: The bytes in each value, or None if every sample states its own.
    fixed_size: int | None


class MdsShard(_SequentialFile):
    """A shard of MosaicML's streaming format. Columns of pickles, images or bytes read as null.

    It holds the number of samples, their offsets, a description of the columns in JSON, and then
    the samples. The count and the offsets are 4-byte integers.
    """

    satisfied_needs = Need.FILES

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        try:
            sample_count = int.from_bytes(stream.read(4), "little")
            offset_bytes = 4 * (sample_count + 1)
            offset_data = stream.read(min(offset_bytes, MAX_RECORD_BYTES))
            offsets = np.frombuffer(offset_data, "<u4", sample_count + 1).astype(int)
            description_bytes = offsets[0] - 4 - offset_bytes
            columns = _parse_mds_columns(stream.read(description_bytes))
            for number, size in enumerate(np.diff(offsets).tolist(), 1):
                data = stream.read(size)
                if len(data) < size:
                    raise ValueError("it ends early")
                yield _decode_mds_sample(data, columns), number, size
        except (ValueError, KeyError, IndexError) as error:
            raise self.file.make_error(f"cut off, or not an MDS shard ({error})") from error


def _parse_mds_columns(description_json: bytes) -> list[_MdsColumn]:
    description = json.loads(description_json)
    names = description["column_names"]
    encodings = description["column_encodings"]
    sizes = description["column_sizes"]
    return [_MdsColumn(*column) for column in zip(names, encodings, sizes, strict=True)]


def _decode_mds_sample(data: bytes, columns: list[_MdsColumn]) -> dict[str, Any]:
    """Return a sample's record. It holds the sizes that are not fixed, and then all its values."""
    sample = io.BytesIO(data)
    sizes = [column.fixed_size or int.from_bytes(sample.read(4), "little") for column in columns]
    return {
        column.name: _decode_mds_value(column.encoding, sample.read(size))
        for column, size in zip(columns, sizes, strict=True)
    }


def _decode_mds_value(encoding: str, data: bytes) -> Any:
    """Return one value of an MDS column, or None if it is not text, JSON, a number or an array."""
    kind, *parameters = encoding.split(":")
    if kind == "str":
        return data.decode()
    if kind == "json":
        return json.loads(data)
    if kind == "int":
        return np.frombuffer(data, "int64").item()
    if re.fullmatch(r"u?int\d+|float\d+", kind):
        return np.frombuffer(data, kind).item()
    if kind == "ndarray":
        return _decode_mds_array(data, parameters)
    return None


def _decode_mds_array(data: bytes, parameters: list[str]) -> Any:
    """Return an MDS array as a flat list.

    `parameters` has the dtype and the shape, as far as the column fixes them. What it lacks is
    stored before each array's numbers.
    """
    if parameters:
        dtype = parameters[0]
    else:  # one byte is the number of bits, plus 0, 1 or 2 for unsigned, signed or float
        letter = "uif"[data[0] & 3]
        dtype = f"{letter}{data[0] >> 3}"
        data = data[1:]
    if len(parameters) < 2:  # one byte says how many dimensions follow, and how wide each is
        dimensions = data[0] >> 2
        bytes_per_dimension = 1 << (data[0] & 3)
        data = data[1 + dimensions * bytes_per_dimension :]
    return np.frombuffer(data, dtype).tolist()


def _open_separated(file: InputFile, reading: ReadContext) -> SeparatedText:
    separator = reading.options["separator"]
    if separator is None:
        raise DefragError("--format separated needs a --separator")
    return SeparatedText(file, separator)


TEXT = InputFormat("text", source_of_many_files=TextFiles)
SEPARATED = InputFormat("separated", (), _open_separated)
WIKIEXTRACTOR = InputFormat("wikiextractor", (), lambda file, _: WikiExtractorFile(file))
WET = InputFormat("wet", (".wet", ".warc"), lambda file, _: WetFile(file))
TAR = InputFormat("tar", (".tar", ".tgz"), lambda file, _: TarArchive(file))
MDS = InputFormat("mds", (".mds",), lambda file, _: MdsShard(file))
