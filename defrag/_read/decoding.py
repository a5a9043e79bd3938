"""From a file's bytes to UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import zstandard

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
