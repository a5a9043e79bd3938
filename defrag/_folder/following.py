"""Read a folder while `pack` is still writing its shards."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import filelock

from .._errors import DefragError
from .._files import read_json
from .manifest import LOCK, MANIFEST, read_manifest
from .output import LAYOUT, STAGED, job_folder, shard_marker
from .reader import PackedFolder, Shard, open_shard

T = TypeVar("T")

_POLL_SECONDS = 0.2


class FollowedFolder(PackedFolder):
    """Waits up to `timeout` seconds for the shuffle to be decided, and as long for each shard."""

    def __init__(self, path: str | os.PathLike[str], timeout: float) -> None:
        self._timeout = timeout
        super().__init__(path)

    def _read_manifest(self) -> dict[str, Any]:
        def layout() -> dict[str, Any]:
            if work := job_folder(self.path):
                return dict(read_json(work / LAYOUT))
            return self._finished()

        return self._wait_for("its shuffle", layout)

    def _load(self, number: int) -> Shard:
        def shard() -> Shard:
            work = job_folder(self.path)
            if work and work.name == self._manifest["job"]:
                shard_marker(work, number).stat()
                return open_shard(work / STAGED, self._manifest, number)
            if self._finished()["job"] != self._manifest["job"]:
                raise DefragError(
                    f"{self.path} no longer holds the packing that was being followed"
                )
            return open_shard(self.path, self._manifest, number)

        return self._wait_for(f"shard {number}", shard)

    def _finished(self) -> dict[str, Any]:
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
                    raise DefragError(
                        f"the run that was writing {self.path} died; run it again to resume"
                    ) from error
                if time.monotonic() > deadline:
                    raise DefragError(
                        f"{self.path}: waited {self._timeout:g} s for {what}"
                    ) from error
            time.sleep(_POLL_SECONDS)

    def _is_locked(self) -> bool:
        if not (self.path / LOCK).exists():
            return False
        try:
            with filelock.FileLock(self.path / LOCK, timeout=0):
                return False
        except filelock.Timeout:
            return True
