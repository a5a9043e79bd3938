"""Open a file as UTF-8 bytes, whatever its compression and byte-order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import zstandard

from .._core.errors import DefragError
from .._core.files import digest_of
from .rows import BLOCK_BYTES

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_LFS_POINTER = b"version https://git-lfs"
_WIDE_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip
_MAX_STREAM_READERS = 8  # each decompresses the whole file, so more of them only waste time


class _Pieces(io.RawIOBase):
    """A stream over an iterator of bytes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not self._rest:
            if (piece := next(self._pieces, None)) is None:
                return 0
            self._rest = memoryview(piece)
        size = min(len(target), len(self._rest))
        target[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class _Remote(io.RawIOBase):
    """fsspec's files differ in what they offer; beneath a BufferedReader they are all alike."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._file.seek(offset, whence)
        return int(self._file.tell())

    def readinto(self, target: Any) -> int:
        data = self._file.read(len(target))
        target[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


def _zstd_frames(raw: BinaryIO) -> Iterator[bytes]:
    """zstandard's own stream reader takes a cut-off frame for the end of the file."""
    context = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, step = None, 1 << 12
    # Small steps where the ratio is extreme keep one step's output from filling the memory.
    while data := raw.read(step):
        while data:
            frame = frame or context.decompressobj()
            piece = frame.decompress(data)
            step = 1 << 12 if len(piece) > 64 * len(data) else min(2 * step, 1 << 17)
            yield piece
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError


def _transcoded(stream: Any, encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    while data := stream.read(1 << 20):
        yield decoder.decode(data).encode()
    yield decoder.decode(b"", final=True).encode()


def _decoded(raw: Any) -> Any:
    head = raw.read(10)
    raw.seek(0)
    stream = raw
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        stream = io.BufferedReader(_Pieces(_zstd_frames(raw)))
    elif head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        stream = bz2.BZ2File(raw)
    elif head.startswith(b"\xfd7zXZ\x00"):
        stream = lzma.LZMAFile(raw)  # noqa: SIM115 - closing the file beneath is enough
    if stream is not raw:
        head = stream.peek(4)
    for mark, encoding in _WIDE_ENCODINGS:
        if head.startswith(mark):
            return io.BufferedReader(_Pieces(_transcoded(stream, encoding)))
    return stream


@dataclass(frozen=True)
class File:
    """An input file: `path` finds it from any working folder, `name` is what the user called it."""

    path: str
    name: str
    size: int
    version: str

    @classmethod
    def local(cls, name: str) -> "File":
        status = os.stat(name)
        return cls(os.path.abspath(name), name, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def remote(cls, url: str, info: dict[str, Any]) -> "File":
        keys = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified")
        marks = [info[key] for key in keys if key in info]
        return cls(url, cls.public_name(url), info["size"], str(marks[:1]))

    @staticmethod
    def public_name(url: str) -> str:
        """Without a password or a signed query, since names go into messages and the manifest."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)

    @property
    def is_remote(self) -> bool:
        return not os.path.isabs(self.path)

    def fingerprint(self) -> str:
        with self.open_raw() as raw:
            return digest_of([self.size, self.version, raw.read(1 << 12).hex()])

    def open_raw(self) -> BinaryIO:
        if not self.is_remote:
            return open(self.path, "rb")
        import fsspec

        system, path = fsspec.core.url_to_fs(self.path)
        return io.BufferedReader(_Remote(system.open(path, "rb")), 1 << 20)

    @contextmanager
    def open(self) -> Iterator[tuple[Any, BinaryIO]]:
        """The content, and the file beneath it. They are one object when the file is plain."""
        with self.open_raw() as raw:
            self.refuse_pointer(raw)
            try:
                yield _decoded(raw), raw
            except EOFError as error:
                raise DefragError(f"{self.name}: the compressed file is cut off") from error
            except (gzip.BadGzipFile, zlib.error, zstandard.ZstdError, lzma.LZMAError) as error:
                problem = f"the compressed file is damaged ({error})"
                raise DefragError(f"{self.name}: {problem}") from error
            except UnicodeDecodeError as error:
                raise DefragError(f"{self.name}: not valid {error.encoding}") from error

    def refuse_pointer(self, raw: BinaryIO) -> None:
        if raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DefragError(f"{self.name}: a Git LFS pointer, not the data; run 'git lfs pull'")
        raw.seek(0)


@dataclass(frozen=True)
class FileSource:
    """The part of a Source that all one-file formats share."""

    file: File

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def max_readers(self) -> int:
        return min(_MAX_STREAM_READERS, 1 + 4 * self.size // BLOCK_BYTES)

    def fingerprint(self) -> str:
        return self.file.fingerprint()
