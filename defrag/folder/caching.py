"""The files of a packed folder in a store, read through a cache of bounded size on a local disk.

A copy is named by its checksum, so all processes and folders share the cache, and none is stale.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from defrag.folder.access import Files
from defrag.folder.manifest import MANIFEST
from defrag.support.errors import bytes_of
from defrag.support.files import Checksum, Lock, atomic, describe_file, marks_of
from defrag.support.stores import Url
from retrievers.kernels import cache_folder

_LIMIT, _USUAL_LIMIT = "DEFRAG_CACHE_SIZE", "10GB"
_IN_A_ROW = 16  # reads of one shard, after which the rest of it is likely to follow
_UNUSED, _TRUSTED = (
    3600.0,
    10.0,
)  # seconds: until a copy may go for any other; of a look at the manifest


class CachedFiles(Files):
    """Chunks come from whole copies while there is room, or if they are read in order. Otherwise each
    is fetched by itself: in a shuffled epoch, a copy would be gone before its second use."""

    path: Url

    def __init__(self, path: Url, listed: Mapping[str, Checksum]) -> None:
        super().__init__(path, cache_folder("folders").absolute(), listed)
        self._limit = bytes_of(_LIMIT, os.environ.get(_LIMIT) or _USUAL_LIMIT)
        self._run, self._looked = ("", 0), (-_TRUSTED, object())

    def local(self, name: str) -> Path:
        return self._location / f"{int(self.listed[name]['xxh3_128'], 16):032x}"

    def sizes(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self.path.listing().items()}

    def manifest_marks(self, at_once: bool = True) -> object:
        if at_once or abs(time.time() - self._looked[0]) > _TRUSTED:
            self._looked = time.time(), (self.path / MANIFEST).marks()
        return self._looked[1]

    def measured(self, name: str) -> Checksum:
        """In the store itself. A copy stays."""
        if not (marks := (self.path / name).marks()):
            raise FileNotFoundError(2, "No such file", str(self.path / name))
        self._make_room(marks[0], for_any=True)
        with atomic(self.local(name), durable=False) as file:
            (self.path / name).copy_to(file, marks[0])
        if (found := super().measured(name)) != self.listed[name]:
            self.local(name).unlink(missing_ok=True)
        return found

    def checked(self, name: str) -> Path:
        path = super().checked(name)
        with suppress(OSError):  # another user's copy, or one that its reader will find gone
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return path

    def _first_look(self, name: str) -> Checksum:
        self._location.mkdir(0o700, parents=True, exist_ok=True)
        path = self.local(name)
        # All ranks and workers of a machine come to a shard together, and one fetches it.
        with Lock(path.with_name(f".{path.name}.lock"), path, waits=True):
            if (marks := marks_of(path)) and describe_file(path) == self.listed[name]:
                self._found_sound[name] = marks
                return self.listed[name]
            return self.measured(name)

    def _part(self, name: str, start: int, size: int) -> bytes:
        shard = name.partition("-")[2].partition(".")[0]
        self._run = shard, self._run[1] + 1 if shard == self._run[0] else 1
        whole = self.listed[name]["bytes"]
        is_wanted = self._run[1] > _IN_A_ROW and 2 * whole <= self._limit
        if not (self.local(name).exists() or is_wanted or self._make_room(whole, for_any=False)):
            return (self.path / name).read_bytes(start, start + size)
        with self.checked(name).open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(size)

    def _make_room(self, size: int, for_any: bool) -> bool:
        """Delete the copies that were used longest ago: any, or only those that lie unused."""
        self._location.mkdir(0o700, parents=True, exist_ok=True)
        copies = []
        for entry in os.scandir(self._location):
            with suppress(FileNotFoundError):  # another process is making room too
                file = entry.stat()
                copies.append((max(file.st_atime, file.st_mtime), file.st_size, entry.name))
        excess = sum(own for _, own, _ in copies) + size - self._limit
        for used, own, name in sorted(copies):
            is_busy = name.startswith(".") or not for_any  # a dot: it is being fetched
            if excess > 0 and not (is_busy and time.time() - used < _UNUSED):
                (self._location / name).unlink(missing_ok=True)
                excess -= own
        return excess <= 0
