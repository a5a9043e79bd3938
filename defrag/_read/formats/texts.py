"""Text and source files, one document a file."""

import io
import os
import tokenize
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..._folder.manifest import InputEntry
from ..._support.files import digest_of
from ..decoding import COMPRESSED_SUFFIXES
from ..folders import below, glob_base
from ..layouts import SNIFFED, refuse_many_in_one
from ..rows import BLOCK_BYTES, MAX_RECORD_BYTES, NAME_IT, TOO_LARGE, BadRecord, LazyRows, Rows
from ..source import FileRun, InputFormat
from ..streams import DamagedFile, File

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
