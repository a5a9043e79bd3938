"""Read a folder while `pack` is still writing its shards."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import filelock

from .._core.errors import DefragError
from .._core.files import read_json
from .._core.manifest import LOCK, MANIFEST, Layout, read_manifest
from .chunks import Chunks
from .output import LAYOUT, STAGED, job_folder, shard_marker
from .reader import Shards
from .shards import open_shard

T = TypeVar("T")

_POLL_SECONDS = 0.2


class FollowedFolder(Shards):
    """Waits up to `timeout` seconds for the shuffle to be decided, and as long for each shard."""

    def __init__(self, path: Path, timeout: float) -> None:
        def layout() -> Layout:
            work = job_folder(path)
            return cast(Layout, read_json(work / LAYOUT)) if work else self._finished()

        self.path, self._timeout = path, timeout
        super().__init__(path, self._wait_for("its shuffle", layout))

    def shard(self, number: int) -> Chunks:
        def attempt() -> Chunks:
            work = job_folder(self.path)
            if work and work.name == self.layout["job"]:
                shard_marker(work, number).stat()
                return open_shard(work / STAGED, self.layout, number)
            if self._finished()["job"] != self.layout["job"]:
                raise DefragError(f"{self.path} no longer holds the packing that was followed")
            return open_shard(self.path, self.layout, number)

        return self._wait_for(f"shard {number}", attempt)

    def _finished(self) -> Layout:
        (self.path / MANIFEST).stat()
        return read_manifest(self.path)

    def _wait_for(self, what: str, attempt: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._timeout
        while True:
            # Asked first: a writer that finishes between the two steps must not look dead.
            abandoned = job_folder(self.path) is not None and not self._is_locked()
            try:
                return attempt()
            except FileNotFoundError as error:
                if abandoned:
                    problem = f"the run that was writing {self.path} died; run it again to resume"
                    raise DefragError(problem) from error
                if time.monotonic() > deadline:
                    problem = f"{self.path}: waited {self._timeout:g} s for {what}"
                    raise DefragError(problem) from error
            time.sleep(_POLL_SECONDS)

    def _is_locked(self) -> bool:
        if not (self.path / LOCK).exists():
            return False
        try:
            with filelock.FileLock(self.path / LOCK, timeout=0):
                return False
        except filelock.Timeout:
            return True
