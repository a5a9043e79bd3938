"""Read a packed folder whose files are not on the local disk yet.

There are two such cases, and both build on reader.py:

- `CachedFiles` fetches the files of a folder in an object store, through a cache of bounded size on
  a local disk. A cached copy is named by its checksum, so all processes and folders can share the
  cache, and no copy is ever stale.
- `FollowedFolder` waits for the shards of a folder that `pack` is still writing, so that training
  can start before packing ends.
"""

import errno
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from defrag.folder.manifest import MANIFEST, WORK, FolderLayout
from defrag.folder.output import FAILED, LAYOUT, LOCK, STAGED, find_job_folder, locate_shard_marker
from defrag.folder.reader import FolderFiles, FolderReader, StoredFolder
from defrag.support.errors import DefragError, parse_size
from defrag.support.files import (
    Checksum,
    WriterLock,
    compute_checksum,
    load_json,
    open_atomic,
    read_file_stamp,
)
from defrag.support.stores import Url
from retrievers.kernels import get_cache_folder

T = TypeVar("T")

_CACHE_SIZE_VARIABLE = "DEFRAG_CACHE_SIZE"
_DEFAULT_CACHE_SIZE = "10GB"
# After this many reads in a row from one shard, the rest of that shard is likely to follow.
_SEQUENTIAL_READS = 16
# A copy that has not been used for this many seconds may be evicted in favour of any other file.
_IDLE_SECONDS = 3600.0
# A remote manifest is checked again after this many seconds. A longer time saves requests, and a
# shorter one notices sooner that the folder was replaced.
_MANIFEST_RECHECK_SECONDS = 10.0
# A follower looks this often for what it is waiting for.
_POLL_SECONDS = 0.2


def get_cache_limit() -> int:
    """Return how many bytes the cache of remote folders' files may hold."""
    cache_size = os.environ.get(_CACHE_SIZE_VARIABLE) or _DEFAULT_CACHE_SIZE
    return parse_size(_CACHE_SIZE_VARIABLE, cache_size)


class _CacheEntry(NamedTuple):
    """A file in the cache. Entries sort from the least recently used to the most."""

    last_used: float
    size: int
    name: str


class CachedFiles(FolderFiles):
    """The files of a packed folder in an object store, read through a local cache.

    A chunk is read from a copy of its whole file if the cache has room for one, or if the shard is
    being read in order. Otherwise the chunk alone is fetched, because in a shuffled epoch a copy
    would be evicted before its second use.
    """

    path: Url

    def __init__(self, path: Url, checksums: Mapping[str, Checksum]) -> None:
        super().__init__(path, get_cache_folder("folders").absolute(), checksums)
        self._cache_limit = get_cache_limit()
        self._last_shard_read = ""
        self._reads_in_a_row = 0
        self._last_manifest_stamp: object = None
        self._manifest_checked_at = float("-inf")

    def get_local_path(self, name: str) -> Path:
        """Return the path that the file's copy has, or would have, in the cache."""
        # Passing the checksum through int() keeps a manifest from naming a path outside the cache.
        checksum = int(self.checksums[name]["xxh3_128"], 16)
        return self._local_folder / f"{checksum:032x}"

    def get_checked_path(self, name: str) -> Path:
        """Return the path of a valid copy, which is fetched if need be, and mark it as used."""
        path = super().get_checked_path(name)
        # This fails for another user's copy, or for one that the caller will find evicted.
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return path

    def compute_checksum(self, name: str) -> Checksum:
        """Download a file, and return its size and checksum. The copy is kept if it is valid."""
        remote_file = self.path / name
        remote_stamp = remote_file.read_stamp()
        if remote_stamp is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(remote_file))
        size = remote_stamp[0]
        self._make_room(size, evict_recent=True)
        with open_atomic(self.get_local_path(name), durable=False) as file:
            remote_file.copy_to(file, size)

        checksum = super().compute_checksum(name)
        if checksum != self.checksums[name]:
            self.get_local_path(name).unlink(missing_ok=True)
        return checksum

    def get_manifest_stamp(self, *, allow_stale: bool = False) -> object:
        """Return the remote manifest's size and version. A recent answer serves if `allow_stale`."""
        now = time.time()
        is_recent = abs(now - self._manifest_checked_at) <= _MANIFEST_RECHECK_SECONDS
        if not (allow_stale and is_recent):
            self._last_manifest_stamp = (self.path / MANIFEST).read_stamp()
            self._manifest_checked_at = now
        return self._last_manifest_stamp

    def _validate(self, name: str) -> bool:
        """Make sure that the cache has a valid copy. Return False if the remote file is damaged."""
        self._local_folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self.get_local_path(name)
        # All ranks and workers of a machine reach a shard together, and only one should fetch it.
        with WriterLock(path.with_name(f".{path.name}.lock"), path, waits=True):
            stamp = read_file_stamp(path)
            if stamp is not None and compute_checksum(path) == self.checksums[name]:
                self._valid_stamps[name] = stamp
                return True
            return self.compute_checksum(name) == self.checksums[name]

    def _list_sizes(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self.path.listing().items()}

    def _read_bytes(self, name: str, offset: int, size: int) -> bytes:
        """Read a range from a cached copy if one is worth having, and else from the store."""
        self._count_read(name)
        if not self._should_use_copy(name):
            return (self.path / name).read_bytes(offset, offset + size)
        with self.get_checked_path(name).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)

    def _count_read(self, name: str) -> None:
        """Keep count of how many reads in a row were from the files of one shard."""
        shard = name.partition("-")[2].partition(".")[0]  # "00003" in "chunks-00003.npy"
        if shard != self._last_shard_read:
            self._last_shard_read = shard
            self._reads_in_a_row = 0
        self._reads_in_a_row += 1

    def _should_use_copy(self, name: str) -> bool:
        """Return whether to read from a copy of the whole file. Idle copies may be evicted for it."""
        if self.get_local_path(name).exists():
            return True
        file_size = self.checksums[name]["bytes"]
        is_sequential = self._reads_in_a_row > _SEQUENTIAL_READS
        if is_sequential and 2 * file_size <= self._cache_limit:
            return True
        return self._make_room(file_size, evict_recent=False)

    def _make_room(self, size: int, *, evict_recent: bool) -> bool:
        """Evict the least recently used copies until `size` more bytes fit. Return whether they do.

        Copies that were used recently are evicted only with `evict_recent`.
        """
        entries = self._list_cache()
        excess_bytes = sum(entry.size for entry in entries) + size - self._cache_limit
        for entry in sorted(entries):
            if excess_bytes <= 0:
                break
            is_idle = time.time() - entry.last_used >= _IDLE_SECONDS
            is_being_fetched = entry.name.startswith(".")
            if is_idle or (evict_recent and not is_being_fetched):
                (self._local_folder / entry.name).unlink(missing_ok=True)
                excess_bytes -= entry.size
        return excess_bytes <= 0

    def _list_cache(self) -> list[_CacheEntry]:
        """Return all files in the cache, of any folder. Create the cache if it does not exist."""
        self._local_folder.mkdir(0o700, parents=True, exist_ok=True)
        entries = []
        for file in os.scandir(self._local_folder):
            with suppress(FileNotFoundError):  # another process is making room too
                status = file.stat()
                last_used = max(status.st_atime, status.st_mtime)
                entries.append(_CacheEntry(last_used, status.st_size, file.name))
        return entries


class FollowedFolder(FolderReader):
    """A local folder that `pack` may still be writing.

    Opening it waits up to `timeout` seconds until the run has decided the order of the chunks, and
    a read waits as long for its shard. Shards are read from the run's staging folder at first, and
    from the folder itself once the run has published them there.
    """

    path: Path

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self._timeout = timeout
        self._writer_lock = WriterLock(path / LOCK, path)
        self._has_seen_writer = False
        self._staged_shards: dict[int, FolderFiles] = {}
        self._published: StoredFolder | None = None
        layout, self.is_validation = self._wait_for(
            "the order of the chunks", self._try_to_read_layout
        )
        super().__init__(path, layout)

    def read_shard_files(self, shard_number: int, read: Callable[[FolderFiles], T]) -> T:
        """Call `read` with the files of this shard, after waiting for them if need be."""
        if self._published is not None:
            return self._published.read_shard_files(shard_number, read)
        if shard_number in self._staged_shards:
            try:
                return read(self._staged_shards[shard_number])
            except FileNotFoundError:  # the shard is being published
                del self._staged_shards[shard_number]
        return self._wait_for(
            f"shard {shard_number}", lambda: self._try_to_read_shard(shard_number, read)
        )

    def _wait_for(self, description: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it no longer raises FileNotFoundError, and return its result.

        Raise DefragError if the writer has stopped, or if the timeout passes.
        """
        deadline = time.monotonic() + self._timeout
        while True:
            # This is asked first, so that a writer that finishes in between does not look dead.
            has_writer_stopped = self._has_writer_stopped()
            try:
                return attempt()
            except FileNotFoundError as error:
                if has_writer_stopped:
                    cause = load_json(self.path / WORK / FAILED)
                    outcome = "died. Run its command again to resume it."
                    if cause:
                        outcome = f"failed: {cause}"
                    raise DefragError(f"The run that was writing {self.path} {outcome}") from error
                if time.monotonic() > deadline:
                    raise DefragError(
                        f"{self.path}: The loader waited {self._timeout:g} s for {description}, "
                        "and gave up. Check that `pack` is writing this folder, or give `follow` "
                        "more seconds."
                    ) from error
            time.sleep(_POLL_SECONDS)

    def _has_writer_stopped(self) -> bool:
        """Return whether a run began to write the folder, and no longer holds its lock."""
        # `is_held` gives None while it cannot tell, and the writer then counts as alive.
        if self._writer_lock.is_held() is not False:
            self._has_seen_writer = True
            return False
        return self._has_seen_writer or find_job_folder(self.path) is not None

    def _try_to_read_layout(self) -> tuple[FolderLayout, bool]:
        """Return the layout and whether this is a validation folder, or raise FileNotFoundError."""
        work_folder = find_job_folder(self.path)
        if not work_folder:
            published = self._try_to_open_published()
            return published.layout, published.is_validation
        layout = load_json(work_folder / LAYOUT)
        if not layout:
            raise FileNotFoundError
        return cast(FolderLayout, layout), layout.get("is_validation", False)

    def _try_to_read_shard(self, shard_number: int, read: Callable[[FolderFiles], T]) -> T:
        """Read a staged or a published shard, or raise FileNotFoundError if it is neither yet."""
        work_folder = find_job_folder(self.path)
        if work_folder and work_folder.name == self.layout["job"]:
            marker = load_json(locate_shard_marker(work_folder, shard_number))
            if not marker:
                raise FileNotFoundError
            staging_folder = work_folder / STAGED
            files = FolderFiles(staging_folder, staging_folder, marker["files"])
            self._staged_shards[shard_number] = files
            return read(files)

        published = self._try_to_open_published()
        if published.layout["job"] != self.layout["job"]:
            raise DefragError(
                f"{self.path} no longer holds the chunks that the loader was following, because "
                "another run has replaced it. Create the dataset again to read the new chunks."
            )
        self._published = published
        return published.read_shard_files(shard_number, read)

    def _try_to_open_published(self) -> StoredFolder:
        """Open the finished folder, or raise FileNotFoundError if it has no manifest yet."""
        if not (self.path / MANIFEST).exists():
            raise FileNotFoundError
        folder = StoredFolder(self.path)
        folder.check_complete()
        return folder
