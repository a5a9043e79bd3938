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
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from html import unescape
from os.path import splitext
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from defrag.folder.manifest import InputEntry
from defrag.options import Need
from defrag.read.base_folders import spell_base_folder
from defrag.read.files import (
    COMPRESSED_SUFFIXES,
    CUT_OFF_HINT,
    LFS_POINTER,
    LFS_POINTER_PROBLEM,
    DamagedFile,
    InputFile,
    open_decoded,
)
from defrag.read.json_files import parse_json
from defrag.read.listing import glob_base, relative_path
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
from defrag.read.sources import (
    FileSource,
    InputFormat,
    MultiFileSource,
    ReadContext,
    Source,
    describe_sources,
)
from defrag.read.splits import TRAIN, SplitCandidate, assign_splits
from defrag.support.errors import DefragError, first_line
from defrag.support.files import compute_digest

#: A record, with the line on which it starts (or else its number from 1), and its size in bytes.
#: It is a plain tuple because one is made for every record.
LocatedRecord = tuple[Any, int, int]

_FILE_TOO_LARGE = BadRecord(
    f"{TOO_LARGE} If the file holds many documents, pass --separator or a --format."
)
_EXCLUDE_HINT = " Leave it out with --exclude."
#: A zero byte among so many first bytes marks a file as binary.
_BINARY_PROBE_BYTES = 8192
#: So many first bytes of a text file are searched for the signs below.
_SNIFF_BYTES = 1 << 16
#: Each row has a pattern in the start of a file, what the file then holds, and the flag to read it.
_MULTI_DOCUMENT_SIGNS = (
    (rb'\A(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:', "JSON", "--format jsonl"),
    (rb"\AWARC/\d", "a WARC or WET archive", "--format wet"),
    (rb"(?s)\A.{257}ustar(\0| )", "a tar archive", "--format tar"),
    (rb'\A\s*<doc id="', "WikiExtractor's output", "--format wikiextractor"),
    (
        # The token is alone on a line, or between two sentences. A pattern that begins with the
        # token itself, and then looks behind, is searched for fifty times as fast.
        rb"(?m)<\|endoftext\|>((?<=^.{13})\r?$|(?<=[.!?].{13})[A-Z])",
        "several documents",
        "--separator '<|endoftext|>'",
    ),
)
#: The fields of a record from a WET file, each with the header that it comes from.
_WET_HEADERS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


class TextFiles(MultiFileSource):
    """Text or source files of one input, each of which is one document."""

    has_detached_blocks = True

    def entries(self) -> list[InputEntry]:
        id_prefix = self.prefix
        if self.base is not None:
            id_prefix = spell_base_folder(self.base, self.files[0])
        return [entry | {"id_prefix": id_prefix} for entry in super().entries()]

    def fingerprint(self) -> str:
        # Saved loader states hold this digest, so its parts must not change.
        stamps = [
            (file.name.removeprefix(self.prefix), file.size, file.version) for file in self.files
        ]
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
            _check_is_single_document(file.name, data[:_SNIFF_BYTES])
        text = _decode_text(data, file.encoding)
        if isinstance(text, BadRecord):
            return text
        if self.base is None:  # A folder of an earlier release is being verified.
            path = relative_path(self.prefix or glob_base(self.name), file.name)
            document_id = file.name.removeprefix(self.prefix)
        else:
            path = file.location.removeprefix(self.base)
            document_id = path
        folder = path.rpartition("/")[0]
        return {
            "id": document_id,
            "text": text,
            "path": path,
            "folder": folder or ".",
            "root": folder.partition("/")[0] or None,
        }


def _check_is_single_document(name: str, head: bytes) -> None:
    """Refuse to read a file as one document if its first bytes show that it holds many."""
    for pattern, content, flag in _MULTI_DOCUMENT_SIGNS:
        if re.search(pattern, head):
            raise DefragError(
                f"{name} holds {content}, but would be read as a single document. To read the "
                f"documents in it, pass {flag}. To read it as one document, pass --format text."
            )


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
        return BadRecord(f"This is a dangling link, or is not a regular file.{_EXCLUDE_HINT}")
    try:
        with file.open() as (stream, raw):
            # Only a file that is being decoded can turn out larger than its size says.
            data: bytes = stream.read() if stream is raw else stream.read(MAX_RECORD_BYTES + 1)
    except PermissionError as error:
        return BadRecord(f"The file cannot be opened ({error.strerror}). Check its permissions.")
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
        return BadRecord(f"This is a binary file, not text.{_EXCLUDE_HINT}")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        bad_line = data.count(b"\n", 0, error.start) + 1
    try:
        encoding = fallback_encoding or tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        return data.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError):
        return BadRecord(f"The text on line {bad_line} is not valid UTF-8.{ENCODING_HINT}")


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

    def has_separator(self) -> bool:
        """Return whether the separator occurs in the file. It is read only as far as the first one."""
        with self.file.open() as (stream, _):
            return any(len(self._split_line(line)) > 1 for _, line in _enumerate_lines(stream))

    @cached_property
    def _separator_bytes(self) -> bytes:
        return self.separator.strip().encode()

    @cached_property
    def _is_special_token(self) -> bool:
        return re.fullmatch(rb"<\S+>", self._separator_bytes) is not None

    def _split_line(self, line: bytes) -> list[bytes]:
        """Return the pieces of a line. A separator follows each but the last."""
        if self._is_special_token:
            return line.split(self._separator_bytes)
        if line.strip() == self._separator_bytes:
            return [b"", b""]
        return [line]

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        document = bytearray()
        start_line = 1
        # An extra separator after the last line ends the last document.
        lines = itertools.chain(_enumerate_lines(stream), [(0, self._separator_bytes)])
        for number, line in lines:
            pieces = self._split_line(line)
            for piece in pieces[:-1]:
                data = _strip_blank_lines(document + piece)
                if data:
                    yield _make_text_record(data, start_line, {})
                document = bytearray()
            if not document or document.isspace():
                start_line = number
            self._append_within_limit(document, pieces[-1], start_line)


def check_separator_occurs(sources: Sequence[Source]) -> None:
    """Raise an error if --separator occurs in none of the files that it is meant to divide."""
    separated = [source for source in sources if isinstance(source, SeparatedText)]
    if separated and not any(source.has_separator() for source in separated):
        raise DefragError(
            f"--separator {separated[0].separator!r} does not occur in {describe_sources(separated)}. "
            "Pass the whole line that stands between the documents, or '' for a blank line. Without "
            "--separator, each file is one document."
        )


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
                    raise self.file.make_error(
                        "This line lies outside any <doc> element. Check that the file is "
                        "WikiExtractor's output.",
                        number,
                    )
            elif line.strip() == b"</doc>":
                yield _make_text_record(_strip_blank_lines(document), start_line, attributes)
                attributes = None
            else:
                self._append_within_limit(document, line, start_line)
        if attributes is not None:
            problem = f"The file is cut off in this <doc> element.{CUT_OFF_HINT}"
            raise self.file.make_error(problem, start_line)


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
                    raise self.file.make_error(
                        "This WARC file holds raw pages, not extracted text. Use the matching "
                        "WET file, or extract the pages' text first."
                    )
                data = entry.raw_stream.read(MAX_RECORD_BYTES)
                if len(data) != entry.length:
                    raise self.file.make_error(
                        f"Record {number} is cut off, or is larger than the limit of "
                        f"{MAX_RECORD_BYTES >> 20} MB."
                    )
                if entry.rec_type == "conversion":  # WARC's name for extracted text
                    get_header = entry.rec_headers.get_header
                    fields = {name: get_header(header) for name, header in _WET_HEADERS.items()}
                    yield _make_text_record(data, number, fields)
        # warcio raises an AttributeError for headers that are cut off.
        except (ArchiveLoadFailed, AttributeError) as error:
            problem = f"This is not a whole WET file ({first_line(error):.80}).{CUT_OFF_HINT}"
            raise self.file.make_error(problem) from error


class _TarMember(NamedTuple):
    """A file within a tar archive, decompressed."""

    path: str
    data: bytes

    @property
    def stem(self) -> str:
        return splitext(self.path)[0]


class _ArchivedRecord(NamedTuple):
    """A record from a tar archive."""

    #: The member that it is from, with its path through any archives within the archive.
    member: SplitCandidate
    record: Any
    #: About its size in bytes.
    size: int


@dataclass
class TarArchive(_SequentialFile):
    """A tar archive. Each member is a document, unless it is JSON or another archive.

    As in WebDataset, adjacent members with the same stem form one sample if one of them is a `.txt`.
    The sample's `.json` then gives that text's fields, and its images and label are skipped.
    """

    #: The paths of the members that --split leaves out.
    skipped_members: Collection[str] = ()
    #: Whether a member of a held-out split is an error, as it is until the user passes --split.
    refuses_held_out: bool = False

    satisfied_needs = Need.FILES

    def list_members(self) -> list[SplitCandidate]:
        """Read the whole archive, and return the members that give records."""
        with self.file.open() as (stream, _):
            return list(dict.fromkeys(archived.member for archived in self._parse_archive(stream)))

    def _parse_records(self, stream: BinaryIO) -> Iterator[LocatedRecord]:
        # Members whose paths differ only in numbers are alike, so one stands for all of them.
        members_by_pattern: dict[str, SplitCandidate] = {}
        checked_count = 0
        document_path = None
        json_path = None
        previous_member = None
        for number, (member, record, size) in enumerate(self._parse_archive(stream), 1):
            if member.path in self.skipped_members:
                continue
            members_by_pattern.setdefault(re.sub(r"\d[\da-f]*\b|\d+", "", member.path), member)
            if len(members_by_pattern) > 2 * checked_count:  # doubling keeps the total time linear
                self._check_nothing_held_out(members_by_pattern.values())
                checked_count = len(members_by_pattern)
            if member is previous_member:  # it has several records
                json_path = member.path
            elif not isinstance(record, BadRecord) and not _is_json_name(member.path):
                document_path = member.path
            previous_member = member
            if json_path and document_path:
                raise DefragError(
                    f"{self.name}: The archive holds both records in JSON ({json_path}) and files "
                    f"that are one document each ({document_path}). To choose between them, "
                    "unpack it and name the folder as the input."
                )
            yield record, number, size
        self._check_nothing_held_out(members_by_pattern.values(), is_complete=True)

    def _check_nothing_held_out(
        self, members: Collection[SplitCandidate], is_complete: bool = False
    ) -> None:
        """Raise an error if the names of these members show a held-out split.

        An archive is read only once, and from its start, so its layout is never known in time to
        follow it without asking.
        """
        if not self.refuses_held_out:
            return
        # The last candidate stands for the run's other inputs, which may be training data.
        candidates = [*members, SplitCandidate("", "", is_document=True)]
        if is_complete and len({member.path.partition("/")[0] for member in members}) == 1:
            # All members are in one folder. If that is "test/", another archive may have "train/".
            candidates.append(SplitCandidate(f"{TRAIN}/0", "", is_document=True))
        for index, split in assign_splits(candidates).items():
            if split != TRAIN:
                raise DefragError(
                    f"{candidates[index].name} is named like a part of a held-out split. Pass "
                    "--split train to read only the training split, or --split all for everything."
                )

    def _parse_archive(self, stream: BinaryIO, outer_path: str = "") -> Iterator[_ArchivedRecord]:
        """Yield each record in an archive, and in the archives within it.

        `outer_path` is the path of this archive within the outermost one, with a slash.
        """
        for stem, group in itertools.groupby(self._read_members(stream), lambda m: m.stem):
            members = {member.path: member.data for member in group}
            sample_text_path = f"{stem}.txt"
            is_sample = sample_text_path in members
            sample_fields = {}
            if is_sample:
                sample_fields = parse_json(members.pop(f"{stem}.json", b"{}"))
                members.pop(f"{stem}.cls", None)

            for path, data in members.items():
                full_path = outer_path + path
                if data[257:262] == b"ustar":  # the magic number of a tar archive
                    yield from self._parse_archive(io.BytesIO(data), f"{full_path}/")
                    continue
                if data.startswith(LFS_POINTER):
                    records = [BadRecord(f"{path}: {LFS_POINTER_PROBLEM}")]
                elif _is_json_name(path):
                    records = _parse_json_member(data)
                else:
                    text = _decode_text(data, None)
                    if isinstance(text, str):
                        fields = sample_fields if path == sample_text_path else {}
                        records = [_make_member_record(path, text, fields)]
                    elif not is_sample or path == sample_text_path:
                        # These hints name flags that cannot reach a member of an archive.
                        cause = text.cause.removesuffix(ENCODING_HINT).removesuffix(_EXCLUDE_HINT)
                        records = [BadRecord(f"{path}: {cause}")]
                        data = b""
                    else:
                        continue
                is_document = len(records) == 1 and not path.endswith((".jsonl", ".ndjson"))
                member = SplitCandidate(full_path, f"{self.name}::{full_path}", is_document)
                for record in records:
                    yield _ArchivedRecord(member, record, len(data) // len(records))

    def _read_members(self, stream: BinaryIO) -> Iterator[_TarMember]:
        """Yield the archive's regular files, other than hidden ones."""
        try:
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
        except tarfile.TarError as error:
            problem = f"The file is cut off, or is not a tar archive ({error}).{CUT_OFF_HINT}"
            raise self.file.make_error(problem) from error

    def _decompress_member(self, path: str, data: bytes) -> _TarMember:
        """Return a member with its content decompressed, and its path without that suffix."""
        if len(data) <= MAX_RECORD_BYTES:
            data = open_decoded(io.BufferedReader(io.BytesIO(data)), None).read(
                MAX_RECORD_BYTES + 1
            )
        if len(data) > MAX_RECORD_BYTES:
            raise self.file.make_error(
                f"{path}: {TOO_LARGE} Unpack the archive, and name its files."
            )
        if path.endswith(COMPRESSED_SUFFIXES):
            path = splitext(path)[0]
        return _TarMember(path, data)


def _is_json_name(path: str) -> bool:
    return path.endswith((".json", ".jsonl", ".ndjson"))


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
            problem = f"The file is cut off, or is not an MDS shard ({error}).{CUT_OFF_HINT}"
            raise self.file.make_error(problem) from error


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
        raise DefragError(
            "--format separated needs a --separator. Pass the line that stands between the "
            "documents, or '' for a blank line."
        )
    return SeparatedText(file, separator)


def _open_tar(file: InputFile, reading: ReadContext) -> TarArchive:
    refuses_held_out = not reading.options["split"] and not reading.follows_earlier_rules
    return TarArchive(file, reading.skipped_members.get(file.path, ()), refuses_held_out)


TEXT = InputFormat("text", source_of_many_files=TextFiles)
SEPARATED = InputFormat("separated", (), _open_separated)
WIKIEXTRACTOR = InputFormat("wikiextractor", (), lambda file, _: WikiExtractorFile(file))
WET = InputFormat("wet", (".wet", ".warc"), lambda file, _: WetFile(file))
TAR = InputFormat("tar", (".tar", ".tgz"), _open_tar)
MDS = InputFormat("mds", (".mds",), lambda file, _: MdsShard(file))
