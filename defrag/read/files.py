"""From a file's bytes to UTF-8, whatever its compression and encoding.

An input file, local or remote, and how it is opened.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO

import zstandard

from defrag.read.records import NAME_IT
from defrag.support.errors import DefragError
from defrag.support.files import digest_of
from defrag.support.stores import VERSION_KEYS, file_system, over_network, public_name

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_WIDE_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip


class _Bzip2Error(Exception):
    """bz2 itself raises a bare OSError, as a failing disk does."""


DAMAGE = (gzip.BadGzipFile, zlib.error, zstandard.ZstdError, lzma.LZMAError, _Bzip2Error)


def decoded(raw: Any, encoding: str | None) -> Any:
    """`raw` itself, if it is plain UTF-8."""
    head, stream = raw.read(10), raw
    raw.seek(0)
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        stream = io.BufferedReader(_Pieces(_zstd_frames(raw)))
    elif head.startswith(b"BZh") and head[4:9] in (b"1AY&S", b"\x17rE8P"):
        stream = io.BufferedReader(_Pieces(_streams(raw, bz2.BZ2Decompressor)))
    elif head.startswith(b"\xfd7zXZ\x00"):
        start = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
        stream = io.BufferedReader(_Pieces(_streams(raw, start)))
    head = head if stream is raw else stream.peek(4)
    marked = (name for mark, name in _WIDE_ENCODINGS if head.startswith(mark))
    encoding = codecs.lookup(next(marked, encoding) or "utf-8").name
    if not encoding.startswith("utf-8") and not head.startswith(codecs.BOM_UTF8):
        texts = codecs.iterdecode(iter(partial(stream.read, 1 << 20), b""), encoding)
        return io.BufferedReader(_Pieces(map(str.encode, texts)))
    return stream


def _streams(raw: BinaryIO, start: Callable[[], Any]) -> Iterator[bytes]:
    """The standard library's readers take anything after the first stream that they cannot read for the end."""
    stream = None
    while data := raw.read(1 << 16):
        while stream or (data := data.lstrip(b"\0")):  # xz may pad its streams
            stream = stream or start()
            try:
                piece, data = stream.decompress(data, 1 << 20), b""
            except OSError as error:
                raise _Bzip2Error(error) from error
            yield piece
            if stream.eof:
                data, stream = stream.unused_data, None
            elif stream.needs_input:
                break
    if stream is not None:
        raise EOFError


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


_SHORTEST_ARCHIVE = 9  # bytes; a shorter file may have lost even the mark of its format
_HEAD, _MOST_AHEAD, _MOST_HEADS = 1 << 18, 16 << 20, 32
_heads: dict["File", bytes] = {}
_LFS_POINTER = b"version https://git-lfs"


class DamagedFile(DefragError):
    """Reading it again will not help."""


class _Remote(io.RawIOBase):
    """fsspec's files differ in what they offer; beneath a BufferedReader they are all alike.

    They would fetch up to 50 MB for each small read. This reads ahead only as a run of reads grows.
    """

    def __init__(self, file: "File") -> None:
        self._file, self._place = file, 0
        self._opened: Any = None
        #: What was fetched last, and from where; and where the run of reads began.
        self._held, self._held_at, self._run_at = memoryview(b""), 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = offset + (0, self._place, self._file.size)[whence]
        return self._place

    def readinto(self, target: Any) -> int:
        if not 0 <= (skipped := self._place - self._held_at) < len(self._held):
            self._run_at = self._run_at if skipped == len(self._held) else self._place
            size = max(len(target), min((self._place - self._run_at) // 8, _MOST_AHEAD))
            self._held = memoryview(self._fetch(size))
            self._held_at, skipped = self._place, 0
        data = self._held[skipped : skipped + len(target)]
        target[: len(data)], self._place = data, self._place + len(data)
        return len(data)

    def _fetch(self, size: int) -> bytes:
        """A file is opened several times in a row to see what it is, and a small one is then all there."""
        is_head = self._place == 0 and size == _HEAD and self._file.version != "[]"
        if is_head and (head := _heads.get(self._file)):
            return head
        data = over_network(lambda: self._read(size), self._file.name)
        if is_head:
            _heads[self._file] = data
            for old in list(_heads)[:-_MOST_HEADS]:
                _heads.pop(old, None)
        return data

    def _read(self, size: int) -> bytes:
        opened, self._opened = self._opened, None  # so that it is opened anew after a failure
        if opened is None:
            self._system, path = file_system(self._file.path)  # an archive closes with its system
            opened = self._system.open(path, "rb", cache_type="none")
        if opened.tell() != self._place:
            opened.seek(self._place)
        data, self._opened = opened.read(size), opened
        if not data and self._place < self._file.size:
            raise ConnectionError("it ended early")
        return bytes(data)

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
        super().close()


@dataclass(frozen=True)
class File:
    """An input file: `path` finds it from any working folder, `name` is what the user called it."""

    path: str
    name: str
    size: int
    version: str
    encoding: str | None = None
    #: Whether it is our own copy of what could be read only once.
    is_copy: bool = False
    _held: bytes | None = field(default=None, repr=False, compare=False)

    @classmethod
    def local(cls, name: str) -> "File":
        try:
            status = os.stat(name)
        except OSError:  # a dangling link is its reader's to report
            status = os.lstat(name)
        return cls(os.path.abspath(name), name, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def remote(cls, url: str, info: dict[str, Any]) -> "File":
        marks = [info[key] for key in VERSION_KEYS if key in info]
        return cls(url, public_name(url), info["size"], str(marks[:1]))

    @property
    def is_remote(self) -> bool:
        return not os.path.isabs(self.path)

    def fingerprint(self) -> str:
        with self.open_raw() as raw:
            return digest_of([self.size, self.version, raw.read(1 << 12).hex()])

    def in_memory(self) -> "File":
        """The same file, which then opens without a call to the system."""
        with self.open_raw() as raw:
            return replace(self, _held=raw.read())

    def open_raw(self) -> BinaryIO:
        if self._held is not None:
            return io.BytesIO(self._held)
        if not self.is_remote:
            return open(self.path, "rb")
        return io.BufferedReader(_Remote(self), _HEAD)

    def _has_changed(self) -> bool:
        try:
            if not self.is_remote:
                now = self if self.is_copy else self.local(self.path)
                return (now.size, now.version) != (self.size, self.version)
            system, path = file_system(self.path)
            info = over_network(lambda: system.info(path), self.name)
        except FileNotFoundError:
            return True
        # A store may list a file with other details than it gives for that file alone.
        versions = [str([info[key]]) for key in VERSION_KEYS if key in info]
        is_same = not versions or self.version in ("[]", *versions)
        return info["size"] != self.size or not is_same

    @contextmanager
    def open(self) -> Iterator[tuple[Any, BinaryIO]]:
        """The content, and the file beneath it. They are one object when the file is plain."""
        with self.open_raw() as raw:
            self.refuse_pointer(raw)
            try:
                is_archive = self.name.lower().endswith(COMPRESSED_SUFFIXES)
                if is_archive and self.size < _SHORTEST_ARCHIVE:
                    raise EOFError
                yield decoded(raw, self.encoding), raw
            except EOFError as error:
                raise self.fault("the compressed file is cut off") from error
            except DAMAGE as error:
                raise self.fault(f"the compressed file is damaged ({error})") from error
            except UnicodeError as error:
                encoding = self.encoding or getattr(error, "encoding", "text")
                raise self.fault(f"not valid {encoding}{NAME_IT}") from error

    def fault(self, problem: str, line: int | None = None) -> DamagedFile:
        place = self.name if line is None else f"{self.name}, line {line}"
        return DamagedFile(f"{place}: {problem}")

    def refuse_pointer(self, raw: BinaryIO) -> None:
        if raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise self.fault("a Git LFS pointer, not the data; run 'git lfs pull'")
        raw.seek(0)


def refuse_changed(files: Sequence[File]) -> None:
    # All before any: a hub lists a whole folder to answer for one file, and then remembers it.
    for system, path in (file_system(file.path) for file in files if file.is_remote):
        system.invalidate_cache(path)
    for file in filter(File._has_changed, files):
        raise DefragError(f"{file.name} changed while it was being packed; run the command again")
