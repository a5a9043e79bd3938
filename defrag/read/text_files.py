"""Text and source files, one document a file.

Files of many documents: between separators, WikiExtractor's, WET, tar and WebDataset, and MDS.
"""

import io
import itertools
import json
import os
import re
import tarfile
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from html import unescape
from os.path import splitext
from typing import Any

import numpy as np

from defrag.folder.manifest import InputEntry
from defrag.options import Need
from defrag.read.files import COMPRESSED_SUFFIXES, DamagedFile, File, decoded
from defrag.read.json_files import parse_json
from defrag.read.listing import SNIFFED, below, glob_base, refuse_many_in_one, split_of
from defrag.read.records import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    NAME_IT,
    TOO_LARGE,
    BadRecord,
    LazyRows,
    Rows,
    in_blocks,
)
from defrag.read.sources import FileRun, FileSource, InputFormat, Reading
from defrag.support.errors import DefragError, first_line
from defrag.support.files import digest_of

_TOO_LARGE = BadRecord(f"{TOO_LARGE}; if it holds many documents, pass --separator or a --format")


class TextFiles(FileRun):
    shares_a_queue = True

    def entries(self) -> list[InputEntry]:
        return [entry | {"id_prefix": self.prefix} for entry in super().entries()]

    def fingerprint(self) -> str:
        return digest_of([(self._id(file), file.size, file.version) for file in self.files])

    def blocks(self) -> Iterator[LazyRows]:
        first = size = 0
        for stop, file in enumerate(self.files, 1):
            size += _decoded_size(file)
            if size >= BLOCK_BYTES or stop == len(self.files):
                yield partial(self._rows, self.files[first:stop], size)
                first, size = stop, 0

    def _id(self, file: File) -> str:
        return file.name.removeprefix(self.prefix)

    def _rows(self, files: Sequence[File], size: int) -> Rows:
        records = list(map(self._record, files))
        stored = sum(file.size for file in files)
        return Rows(records, [file.name for file in files], [1] * len(files), stored, size)

    def _record(self, file: File) -> Any:
        data = _bytes(file)
        if not self.chosen and isinstance(data, bytes):
            refuse_many_in_one(file.name, data[:SNIFFED])
        if isinstance(
            text := data if isinstance(data, BadRecord) else text_of(data, file.encoding), BadRecord
        ):
            return text
        # Below the folder that was named, or that precedes a glob's first wildcard.
        path = below(self.prefix or glob_base(self.name), file.name)
        folder = path.rpartition("/")[0]
        place = {"path": path, "folder": folder or ".", "root": folder.partition("/")[0] or None}
        return {"id": self._id(file), "text": text, **place}


def _decoded_size(file: File) -> int:
    is_compressed = file.name.lower().endswith(COMPRESSED_SUFFIXES)
    return len(data) if is_compressed and isinstance(data := _bytes(file), bytes) else file.size


def _bytes(file: File) -> bytes | BadRecord:
    """A fault of the file is one of its only record."""
    if file.size > MAX_RECORD_BYTES:
        return _TOO_LARGE
    if not (file.is_remote or os.path.isfile(file.path)):
        return BadRecord("a dangling link, or no regular file; leave it out with --exclude")
    try:
        with file.open() as (stream, raw):
            data: bytes = stream.read() if stream is raw else stream.read(MAX_RECORD_BYTES + 1)
    except PermissionError as error:
        return BadRecord(str(error.strerror))
    except DamagedFile as error:
        return BadRecord(str(error).removeprefix(f"{file.name}: "))
    return _TOO_LARGE if len(data) > MAX_RECORD_BYTES else data


def text_of(data: bytes, encoding: str | None) -> str | BadRecord:
    if b"\0" in data[:8192]:
        return BadRecord("a binary file, not text; leave it out with --exclude")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    try:  # a source file may declare its encoding
        return data.decode(encoding or tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, UnicodeError, LookupError):
        return BadRecord(f"line {line} is not valid utf-8{NAME_IT}")


TEXT = InputFormat("text", together=TextFiles)


# A record, its line or its number, and its bytes.
Records = Iterator[tuple[Any, int, int]]


class _Stream(FileSource):
    def records(self, stream: Any) -> Records:
        raise NotImplementedError

    def blocks(self) -> Iterator[LazyRows]:
        with self.file.open() as (stream, raw):
            yield from in_blocks(self.records(stream), self.name, raw.tell)

    def lines(self, stream: Any) -> Iterator[tuple[int, bytes]]:
        """With plain line ends, and without a byte-order mark."""
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES), b""), 1):
            line = line.removeprefix(b"\xef\xbb\xbf") if number == 1 else line
            yield number, line[:-2] + b"\n" if line.endswith(b"\r\n") else line

    def held(self, parts: bytearray, more: bytes, line: int) -> None:
        parts += more
        if len(parts) > MAX_RECORD_BYTES:
            raise self.file.fault(TOO_LARGE, line)


def _trimmed(data: bytearray) -> bytes:
    """Without the blank lines around it. Its first line keeps its indent."""
    return re.sub(rb"\A\s*[\r\n]", b"", bytes(data)).rstrip()


def _record(data: bytes, line: int, **fields: object) -> tuple[Any, int, int]:
    text = text_of(data, "utf-8")
    return text if isinstance(text, BadRecord) else {"text": text, **fields}, line, len(data)


@dataclass
class Separated(_Stream):
    """A separator that is spelled like a special token also counts within a line."""

    meets = Need.FILES | Need.TEXT | Need.SEPARATED
    separator: str

    def records(self, stream: Any) -> Records:
        mark, document, first = self.separator.strip().encode(), bytearray(), 1
        is_token = bool(re.fullmatch(rb"<\S+>", mark))
        for number, line in itertools.chain(self.lines(stream), [(0, mark)]):
            *ended, rest = (
                line.split(mark) if is_token else [b"", b""] if line.strip() == mark else [line]
            )
            for part in ended:
                if data := _trimmed(document + part):
                    yield _record(data, first)
                document = bytearray()
            first = first if document and not document.isspace() else number
            self.held(document, rest, first)

    def blocks(self) -> Iterator[LazyRows]:
        return (partial(self._noted, read) for read in super().blocks())

    def _noted(self, read: LazyRows) -> Rows:
        is_all = list((rows := read()).lines) == [1] and rows.input_bytes >= self.size
        return replace(rows, notices={"a file in which --separator parts nothing": [0] * is_all})


class WikiExtractor(_Stream):
    def records(self, stream: Any) -> Records:
        fields, document, first = None, bytearray(), 0
        for number, line in self.lines(stream):
            if fields is not None and line.strip() == b"</doc>":
                yield _record(_trimmed(document), first, **fields)
                fields = None
            elif fields is not None:
                self.held(document, line, first)
            elif line.startswith(b"<doc "):
                pairs = re.findall(r'(\w+)="(.*?)"(?= \w+="|>)', line.decode(errors="replace"))
                fields, document, first = {k: unescape(v) for k, v in pairs}, bytearray(), number
            elif line.strip():
                raise self.file.fault("this lies outside any <doc>", number)
        if fields is not None:
            raise self.file.fault("cut off in this <doc>", first)


class Wet(_Stream):
    meets = Need.FILES

    def records(self, stream: Any) -> Records:
        from warcio.archiveiterator import (  # type: ignore[import-untyped]
            ArchiveIterator,
            ArchiveLoadFailed,
        )

        try:
            for number, page in enumerate(ArchiveIterator(stream), 1):
                if page.rec_type == "response":
                    raise self.file.fault(
                        "it holds raw pages; use its WET file, or extract their text"
                    )
                if len(data := page.raw_stream.read(MAX_RECORD_BYTES)) != page.length:
                    raise self.file.fault(f"record {number} is cut off, or too large")
                if page.rec_type == "conversion":
                    own = {
                        name: page.rec_headers.get_header(f"WARC-{key}")
                        for name, key in _WET.items()
                    }
                    yield _record(data, number, **own)
        except (
            ArchiveLoadFailed,
            AttributeError,
        ) as error:  # the second, for a head that is cut off
            raise self.file.fault(f"not a whole WET file ({first_line(error):.80})") from error


_WET = {
    "id": "Record-ID",
    "url": "Target-URI",
    "date": "Date",
    "language": "Identified-Content-Language",
}


class Tar(_Stream):
    """A member is a document, unless it is JSON lines or another archive. In WebDataset's manner, a
    `.json` gives the fields of the `.txt` beside it, and their images and labels are passed over."""

    meets = Need.FILES

    def records(self, stream: Any) -> Records:
        try:
            for number, (record, size) in enumerate(self._of_archive(stream), 1):
                yield record, number, size
        except tarfile.TarError as error:
            raise self.file.fault(f"cut off, or not a tar archive ({error})") from error

    def _of_archive(self, stream: Any) -> Iterator[tuple[Any, int]]:
        seen: dict[bool, str] = {}  # a member of JSON lines, and one that is a document
        for stem, group in itertools.groupby(self._members(stream), lambda m: splitext(m[0])[0]):
            members, fields = dict(group), {}
            if is_sample := f"{stem}.txt" in members:
                fields = parse_json(members.pop(f"{stem}.json", b"{}"))
                members.pop(f"{stem}.cls", None)
            for path, data in members.items():
                if data[257:262] == b"ustar":
                    yield from self._of_archive(io.BytesIO(data))
                elif path.endswith((".json", ".jsonl", ".ndjson")):
                    if len(records := _json_records(data)) > 1:
                        seen[True] = path
                    yield from ((record, len(data) // len(records)) for record in records)
                elif isinstance(text := text_of(data, None), str):
                    own, seen[False] = fields if path == f"{stem}.txt" else {}, path
                    place = {"id": path, "path": path, "folder": path.rpartition("/")[0] or "."}
                    yield place | own | {"text": text} if isinstance(own, dict) else own, len(data)
                elif not is_sample or path == f"{stem}.txt":
                    yield BadRecord(f"{path}: {text.cause.partition(';')[0]}"), 0
            if True in seen and (False in seen or split_of(seen[True]) not in (None, "train")):
                problem = (
                    f"it holds {' and '.join(seen.values())}, which may not all be training data"
                )
                raise DefragError(f"{self.name}: {problem}; unpack it, and name the folder")

    def _unpacked(self, path: str, data: bytes) -> tuple[str, bytes]:
        if len(data) <= MAX_RECORD_BYTES:
            data = decoded(io.BufferedReader(io.BytesIO(data)), None).read(MAX_RECORD_BYTES + 1)
        if len(data) > MAX_RECORD_BYTES:
            raise self.file.fault(f"{path}: {TOO_LARGE}; unpack the archive")
        return splitext(path)[0] if path.endswith(COMPRESSED_SUFFIXES) else path, data

    def _members(self, stream: Any) -> Iterator[tuple[str, bytes]]:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # which would grow with the archive
                path = member.name.removeprefix("./")
                if member.isfile() and not re.search(r"(^|/)\.", path):
                    content: Any = archive.extractfile(member)
                    yield self._unpacked(path, content.read(MAX_RECORD_BYTES + 1))
            # tarfile takes an archive that is cut between two members for a whole one.
            if len(archive.fileobj.read(512)) < 512:
                raise tarfile.ReadError("it has no end marker")


def _json_records(data: bytes) -> list[Any]:
    """One value, an array of them, or one on each line."""
    if isinstance(whole := parse_json(data), BadRecord):
        return [parse_json(line) for line in data.splitlines() if line.strip()]
    return whole if isinstance(whole, list) else [whole]


class Mds(_Stream):
    """A shard of MosaicML's streaming format. Columns of pickles, images or bytes read as null."""

    meets = Need.FILES

    def records(self, stream: Any) -> Records:
        try:
            count = int.from_bytes(stream.read(4), "little")
            edges = np.frombuffer(
                stream.read(min(4 * (count + 1), MAX_RECORD_BYTES)), "<u4", count + 1
            ).astype(int)
            layout = json.loads(stream.read(edges[0] - 4 * (count + 2)))
            columns = list(
                zip(*(layout[f"column_{k}"] for k in ("names", "encodings", "sizes")), strict=True)
            )
            for number, size in enumerate(np.diff(edges).tolist(), 1):
                if len(data := stream.read(size)) < size:
                    raise ValueError("it ends early")
                sample = io.BytesIO(data)
                sizes = [own or int.from_bytes(sample.read(4), "little") for _, _, own in columns]
                pairs = zip(columns, sizes, strict=True)
                yield (
                    {name: _mds_value(kind, sample.read(n)) for (name, kind, _), n in pairs},
                    number,
                    size,
                )
        except (ValueError, KeyError, IndexError) as error:
            raise self.file.fault(f"cut off, or not an MDS shard ({error})") from error


def _mds_value(kind: str, data: bytes) -> Any:
    kind, *given = kind.split(":")
    if kind in ("str", "json"):
        return data.decode() if kind == "str" else json.loads(data)
    if re.fullmatch(r"int|u?int\d+|float\d+", kind):
        return np.frombuffer(data, "int64" if kind == "int" else kind).item()
    if kind != "ndarray":
        return None
    if not given:  # then its first byte says the type, by its bits and a letter
        given, data = [f"{'uif'[data[0] & 3]}{data[0] >> 3}"], data[1:]
    if len(given) == 1:  # then a byte says how many dimensions follow, and how wide
        data = data[1 + ((data[0] >> 2) << (data[0] & 3)) :]
    return np.frombuffer(data, given[0]).tolist()


def _separated(file: File, reading: Reading) -> Separated:
    if (separator := reading.options["separator"]) is None:
        raise DefragError("--format separated needs a --separator")
    return Separated(file, separator)


SEPARATED = InputFormat("separated", (), _separated)
WIKIEXTRACTOR = InputFormat("wikiextractor", (), lambda file, _: WikiExtractor(file))
WET = InputFormat("wet", (".wet", ".warc"), lambda file, _: Wet(file))
TAR = InputFormat("tar", (".tar", ".tgz"), lambda file, _: Tar(file))
MDS = InputFormat("mds", (".mds",), lambda file, _: Mds(file))
