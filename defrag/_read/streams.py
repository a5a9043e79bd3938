"""An input file, local or remote, and how it is opened."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from .._support.errors import DefragError
from .._support.files import digest_of
from .._support.retrying import over_network
from .decoding import COMPRESSED_SUFFIXES, DAMAGE, decoded
from .rows import NAME_IT

_SHORTEST_ARCHIVE = 9  # bytes; a shorter file may have lost even the mark of its format
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified")
_LFS_POINTER = b"version https://git-lfs"


class DamagedFile(DefragError):
    """Reading it again will not help."""


def file_system(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DefragError(f"{File.public_name(url)}: {error}") from error
    return system, path


class _Remote(io.RawIOBase):
    """fsspec's files differ in what they offer; beneath a BufferedReader they are all alike."""

    def __init__(self, file: "File") -> None:
        self._file, self._place = file, 0
        self._opened: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = offset + (0, self._place, self._file.size)[whence]
        return self._place

    def readinto(self, target: Any) -> int:
        data = over_network(lambda: self._read(len(target)), self._file.name)
        target[: len(data)], self._place = data, self._place + len(data)
        return len(data)

    def _read(self, size: int) -> bytes:
        opened, self._opened = self._opened, None  # so that it is opened anew after a failure
        if opened is None:
            self._system, path = file_system(self._file.path)  # an archive closes with its system
            opened = self._system.open(path, "rb")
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

    @classmethod
    def local(cls, name: str) -> "File":
        try:
            status = os.stat(name)
        except OSError:  # a dangling link is its reader's to report
            status = os.lstat(name)
        return cls(os.path.abspath(name), name, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def remote(cls, url: str, info: dict[str, Any]) -> "File":
        marks = [info[key] for key in _VERSION_KEYS if key in info]
        return cls(url, cls.public_name(url), info["size"], str(marks[:1]))

    @staticmethod
    def public_name(url: str) -> str:
        """Without a password or a signed query, since names go into messages and the manifest."""
        inner, *outer = (re.sub(r"(?<=://)[^/]*@|\?.*", "", part) for part in url.split("::"))
        # An archive's URL comes before its member's, so that a name ends in the file's own suffix.
        is_chain = re.match(r"\w+://(?!\[)", url) and not url.startswith("http")
        return "::".join([*outer[::-1], inner] if is_chain else [inner, *outer])

    @property
    def is_remote(self) -> bool:
        return not os.path.isabs(self.path)

    def fingerprint(self) -> str:
        with self.open_raw() as raw:
            return digest_of([self.size, self.version, raw.read(1 << 12).hex()])

    def open_raw(self) -> BinaryIO:
        if not self.is_remote:
            return open(self.path, "rb")
        return io.BufferedReader(_Remote(self), 1 << 20)

    def has_changed(self) -> bool:
        try:
            if not self.is_remote:
                now = self if self.is_copy else self.local(self.path)
                return (now.size, now.version) != (self.size, self.version)
            system, path = file_system(self.path)
            system.invalidate_cache(path)
            info = over_network(lambda: system.info(path), self.name)
        except FileNotFoundError:
            return True
        # A store may list a file with other details than it gives for that file alone.
        versions = [str([info[key]]) for key in _VERSION_KEYS if key in info]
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
