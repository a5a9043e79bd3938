"""Opens an input file, local or remote, as a stream of UTF-8 bytes.

Every reader of a file format starts from an `InputFile`. Compression is recognised by a file's first
bytes, not by its name. A compressed file that is cut off or damaged is always an error, and never
passes for a shorter file.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO

import zstandard

from defrag.read.records import ENCODING_HINT
from defrag.support.errors import DefragError, redact_url
from defrag.support.files import compute_digest
from defrag.support.stores import VERSION_KEYS, call_over_network, open_file_system

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# A shorter compressed file is cut off, and may have lost even the magic number of its format.
_MIN_COMPRESSED_BYTES = 9
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_ENCODING_BY_BYTE_ORDER_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
#: A Git LFS pointer starts with these bytes, and is always smaller than the size below.
LFS_POINTER = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024
LFS_POINTER_PROBLEM = (
    "The file is a Git LFS pointer, not the data itself. Run 'git lfs pull' to download the data."
)
#: The advice that follows a message about a file that may be incomplete.
CUT_OFF_HINT = " Check that it was written or copied in full."
# Each row has a format's first bytes, what such a file is, and the --format that reads it, if any.
_MAGIC_NUMBERS = (
    (rb"PAR1\x15", "a Parquet file", "parquet"),
    (rb"ARROW1\0\0|\xff{4}.{4}\x10\0\0\0", "an Arrow file", "arrow"),
    (rb"\x93NUMPY", "a NumPy array", "tokens"),
    (rb"MMIDIDX\0\0", "a Megatron index", "megatron"),
    (rb"PK\x03\x04", "a zip archive", None),
    (rb"Obj\x01", "an Avro file", None),
    (rb"ORC[\x00-\x1f]{2}", "an ORC file", None),
    (rb"SQLite format 3\0", "an SQLite database", None),
    (rb"\x89HDF\r\n", "an HDF5 file", None),
    (rb"%PDF-\d\.\d[\r\n]", "a PDF file", None),
)
_ANY_MAGIC_NUMBER = re.compile(b"|".join(row[0] for row in _MAGIC_NUMBERS), re.DOTALL)
#: So many of a file's first bytes are enough for `check_magic_number`.
MAGIC_BYTES = 16
# The `version` of a remote file whose store reports neither a date nor a checksum.
_NO_VERSION = "[]"

# A remote file is fetched in requests of at least the first size and at most the second. Larger
# requests are fewer, but waste more when only a little of the file is needed.
_REMOTE_BUFFER_BYTES = 1 << 18
_MAX_READ_AHEAD_BYTES = 16 << 20
# This process remembers the first request's bytes for the remote files that it opened last.
_MAX_CACHED_HEADS = 32
_cached_heads: dict["InputFile", bytes] = {}


class DamagedFile(DefragError):
    """An error in a file's content, which reading it again will not cure."""


class _Bzip2Error(Exception):
    """An error in bzip2 data. The bz2 module itself raises a bare OSError, as a failing disk does."""


_DECOMPRESSION_ERRORS = (
    gzip.BadGzipFile,
    zlib.error,
    zstandard.ZstdError,
    lzma.LZMAError,
    _Bzip2Error,
)


@dataclass(frozen=True)
class InputFile:
    """A local or remote file, with the size and version that it had when it was listed."""

    #: An absolute path or a URL, which finds the file from any working folder.
    path: str
    #: What the user called the file. Messages and the manifest show this.
    name: str
    size: int
    #: The modification time, or a checksum. It changes when the content does.
    version: str
    #: The value of --encoding.
    encoding: str | None = None
    #: Whether this is defrag's own copy of an input that could be read only once, such as a pipe.
    is_copy: bool = False
    _content: bytes | None = field(default=None, repr=False, compare=False)

    @classmethod
    def local(cls, name: str) -> "InputFile":
        """Describe the local file at this path."""
        try:
            status = os.stat(name)
        except OSError:  # a dangling link is reported when it is read
            status = os.lstat(name)
        return cls(os.path.abspath(name), name, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def remote(cls, url: str, info: dict[str, Any]) -> "InputFile":
        """Describe the file at this URL, from the details that fsspec lists for it."""
        versions = [info[key] for key in VERSION_KEYS if key in info]
        return cls(url, redact_url(url), info["size"], str(versions[:1]))

    @property
    def is_remote(self) -> bool:
        return not os.path.isabs(self.path)

    @property
    def location(self) -> str:
        """Where the file is, however it was named: an absolute path or a URL, with forward slashes."""
        if self.is_copy or self.is_remote:
            return locate_url(self.name)
        return self.path.replace(os.sep, "/")

    @contextmanager
    def open(self) -> Iterator[tuple[Any, BinaryIO]]:
        """Open the file, and yield (its decompressed content as UTF-8, the raw file beneath that).

        The two are the same object if the file is plain UTF-8. Errors of decompression or decoding
        within the `with` block become a DamagedFile.
        """
        with self.open_raw() as raw:
            self.check_magic_number(raw.read(MAGIC_BYTES))
            raw.seek(0)
            try:
                is_named_compressed = self.name.lower().endswith(COMPRESSED_SUFFIXES)
                if is_named_compressed and self.size < _MIN_COMPRESSED_BYTES:
                    raise EOFError
                yield open_decoded(raw, self.encoding), raw
            except EOFError as error:
                raise self.make_error(f"The compressed file is cut off.{CUT_OFF_HINT}") from error
            except _DECOMPRESSION_ERRORS as error:
                problem = f"The compressed file is damaged ({error}). Replace it with a good copy."
                raise self.make_error(problem) from error
            except UnicodeError as error:
                encoding = self.encoding or getattr(error, "encoding", "text")
                raise self.make_error(
                    f"The file is not valid {encoding}.{ENCODING_HINT}"
                ) from error

    def open_raw(self) -> BinaryIO:
        """Open the file's bytes as they are stored. The stream can seek.

        Every format opens its files here, so this is where a Git LFS pointer is refused.
        """
        if self._content is not None:
            return io.BytesIO(self._content)
        raw = self._open_buffered()
        if self.size < _MAX_LFS_POINTER_BYTES:
            if raw.read(len(LFS_POINTER)) == LFS_POINTER:
                raw.close()
                raise self.make_error(LFS_POINTER_PROBLEM)
            raw.seek(0)
        return raw

    def in_memory(self) -> "InputFile":
        """Return the same file with its bytes loaded, so that opening it needs no system call."""
        with self.open_raw() as raw:
            return replace(self, _content=raw.read())

    def fingerprint(self) -> str:
        """Return a digest of the file's size, its version and its first 4 KB."""
        with self.open_raw() as raw:
            return compute_digest([self.size, self.version, raw.read(1 << 12).hex()])

    def has_changed(self) -> bool:
        """Return whether the file has vanished, or has another size or version than when listed."""
        if self.is_copy:
            return False
        try:
            if self.is_remote:
                return self._has_changed_in_store()
            current = InputFile.local(self.path)
        except FileNotFoundError:
            return True
        return current.size != self.size or current.version != self.version

    def make_error(self, problem: str, line: int | None = None) -> DamagedFile:
        """Build an error that names this file and any line, followed by the sentences of `problem`."""
        if line is None:
            return DamagedFile(f"{self.name}: {problem}")
        return DamagedFile(f"{self.name}, line {line}: {problem}")

    def check_magic_number(self, head: bytes, expected_format: str | None = None) -> None:
        """Raise an error if the file's first bytes show a binary format other than the expected."""
        if not _ANY_MAGIC_NUMBER.match(head):
            return
        for pattern, description, format_name in _MAGIC_NUMBERS:
            if not re.match(pattern, head, re.DOTALL):
                continue
            if format_name is None:
                raise self.make_error(
                    f"This is {description}, a binary file that defrag cannot read. Convert or "
                    "unpack it, or leave it out with --exclude."
                )
            if format_name != expected_format:
                raise self.make_error(
                    f"This is {description}. To read it, pass --format {format_name}."
                )

    def _open_buffered(self) -> BinaryIO:
        if self.is_remote:
            return io.BufferedReader(_RemoteStream(self), _REMOTE_BUFFER_BYTES)
        return open(self.path, "rb")

    def _has_changed_in_store(self) -> bool:
        system, path = open_file_system(self.path)
        info = call_over_network(lambda: system.info(path), self.name)
        if info["size"] != self.size:
            return True
        # A store's listing may give other details than it gives for one file, so any match will do.
        current_versions = [str([info[key]]) for key in VERSION_KEYS if key in info]
        if not current_versions or self.version == _NO_VERSION:
            return False
        return self.version not in current_versions


def locate_url(shown_url: str) -> str:
    """Return the location of a URL from `redact_url`. An archive counts as its members' folder."""
    return re.sub(r"::\w+://", "/", shown_url)


def check_files_unchanged(files: Sequence[InputFile]) -> None:
    """Raise an error if any of these files has changed since it was listed."""
    # All caches are cleared before the first check: a hub lists a whole folder to answer for one
    # file, and the other files' checks can then reuse that listing.
    for file in files:
        if file.is_remote:
            system, path = open_file_system(file.path)
            system.invalidate_cache(path)
    for file in files:
        if file.has_changed():
            raise DefragError(
                f"{file.name} changed while it was being packed. Wait until nothing is writing to "
                "it, and run the command again."
            )


def open_decoded(raw: Any, encoding: str | None) -> Any:
    """Return a stream that decompresses `raw` and converts it to UTF-8, or `raw` if it is that.

    A byte-order mark overrides `encoding`, which defaults to UTF-8.
    """
    head = raw.read(10)
    raw.seek(0)
    stream = _open_decompressed(raw, head)
    if stream is not raw:
        head = stream.peek(4)

    for mark, marked_encoding in _ENCODING_BY_BYTE_ORDER_MARK.items():
        if head.startswith(mark):
            encoding = marked_encoding
            break
    encoding = codecs.lookup(encoding or "utf-8").name
    if encoding.startswith("utf-8") or head.startswith(codecs.BOM_UTF8):
        return stream
    pieces = iter(partial(stream.read, 1 << 20), b"")
    texts = codecs.iterdecode(pieces, encoding)
    return io.BufferedReader(_IteratorStream(map(str.encode, texts)))


def _open_decompressed(raw: Any, head: bytes) -> Any:
    """Return a stream that decompresses `raw`, or `raw` itself if `head` shows no compression."""
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    # A zstd file may begin with a skippable frame, which has its own magic number.
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        pieces = _decompress_zstd(raw)
    # A text may begin with "BZh" too, so the magic number of a block or of the end must follow.
    elif head.startswith(b"BZh") and head[4:9] in (b"1AY&S", b"\x17rE8P"):
        pieces = _decompress_streams(raw, bz2.BZ2Decompressor)
    elif head.startswith(b"\xfd7zXZ\x00"):
        pieces = _decompress_streams(raw, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ))
    else:
        return raw
    return io.BufferedReader(_IteratorStream(pieces))


def _decompress_streams(raw: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Yield the content of concatenated bzip2 or xz streams. Raise EOFError if one is cut off.

    The standard library's readers will not do, since they take damage after the first stream for
    the end of the file.
    """
    decompressor = None  # None between two streams
    while data := raw.read(1 << 16):
        while True:
            if decompressor is None:
                data = data.lstrip(b"\0")  # xz may pad its streams
                if not data:
                    break
                decompressor = new_decompressor()
            try:
                piece = decompressor.decompress(data, max_length=1 << 20)
            except OSError as error:
                raise _Bzip2Error(error) from error
            data = b""  # the decompressor keeps what it has not used yet
            yield piece
            if decompressor.eof:
                data = decompressor.unused_data
                decompressor = None
            elif decompressor.needs_input:
                break
    if decompressor is not None:
        raise EOFError


def _decompress_zstd(raw: BinaryIO) -> Iterator[bytes]:
    """Yield the content of concatenated zstd frames. Raise EOFError if one is cut off.

    zstandard's own stream reader takes a cut-off frame for the end of the file.
    """
    min_read_size = 1 << 12
    max_read_size = 1 << 17
    context = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = None  # None between two frames
    read_size = min_read_size
    while data := raw.read(read_size):
        while data:
            if frame is None:
                frame = context.decompressobj()
            piece = frame.decompress(data)
            # Where the ratio is extreme, small reads keep their output from filling the memory.
            is_extreme = len(piece) > 64 * len(data)
            read_size = min_read_size if is_extreme else min(2 * read_size, max_read_size)
            yield piece
            if not frame.eof:
                break
            data = frame.unused_data
            frame = None
    if frame is not None:
        raise EOFError


class _IteratorStream(io.RawIOBase):
    """A readable stream of the bytes that an iterator yields."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not self._unread:
            piece = next(self._pieces, None)
            if piece is None:
                return 0
            self._unread = memoryview(piece)
        size = min(len(target), len(self._unread))
        target[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


class _RemoteStream(io.RawIOBase):
    """A seekable stream over a remote file, which retries failed requests.

    fsspec's own file objects differ in what they offer, and fetch up to 50 MB for each small read.
    This one reads ahead only in proportion to how long the reading has been sequential.
    """

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._position = 0
        self._handle: Any = None
        #: The bytes that were fetched last, and their offset in the file.
        self._buffer = memoryview(b"")
        self._buffer_start = 0
        #: The offset at which the current run of sequential reads began.
        self._run_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.size
        self._position = offset
        return offset

    def readinto(self, target: Any) -> int:
        if not 0 <= self._position - self._buffer_start < len(self._buffer):
            self._refill_buffer(len(target))
        offset = self._position - self._buffer_start
        data = self._buffer[offset : offset + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        super().close()

    def _refill_buffer(self, min_size: int) -> None:
        """Fetch `min_size` bytes at the current position, or more during a long sequential read."""
        is_sequential = self._position == self._buffer_start + len(self._buffer)
        if not is_sequential:
            self._run_start = self._position
        read_ahead = min((self._position - self._run_start) // 8, _MAX_READ_AHEAD_BYTES)
        self._buffer = memoryview(self._fetch(max(min_size, read_ahead)))
        self._buffer_start = self._position

    def _fetch(self, size: int) -> bytes:
        """Return bytes from the current position, with retries. The head of a file is cached.

        A file is opened several times in a row to see what it is, and a small file is all head.
        """
        is_head = self._position == 0 and size == _REMOTE_BUFFER_BYTES
        is_cacheable = is_head and self._file.version != _NO_VERSION
        if is_cacheable:
            head = _cached_heads.get(self._file)
            if head:
                return head
        data = call_over_network(lambda: self._request(size), self._file.name)
        if is_cacheable:
            _cached_heads[self._file] = data
            for old_file in list(_cached_heads)[:-_MAX_CACHED_HEADS]:
                _cached_heads.pop(old_file, None)
        return data

    def _request(self, size: int) -> bytes:
        """Make one attempt to read from the store at the current position."""
        handle = self._handle
        self._handle = None  # until the read succeeds, so that a retry opens the file anew
        if handle is None:
            # The file system is kept, because a file in an archive closes when its system is freed.
            self._system, path = open_file_system(self._file.path)
            handle = self._system.open(path, "rb", cache_type="none")
        if handle.tell() != self._position:
            handle.seek(self._position)
        data = handle.read(size)
        self._handle = handle
        if not data and self._position < self._file.size:
            raise ConnectionError("the store sent less data than the file's size")
        return bytes(data)
