"""Read a folder while `pack` is still writing its shards."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from .._support.errors import DefragError
from .._support.files import load_value
from .manifest import MANIFEST, WORK, Layout, read_manifest
from .output import FAILED, LAYOUT, LOCK, STAGED, job_folder, shard_marker
from .reader import Shards
from .shards import Chunks, open_shard

T = TypeVar("T")

_POLL_SECONDS = 0.2


class FollowedFolder(Shards):
    """Waits up to `timeout` seconds for the shuffle to be decided, and as long for each shard."""

    def __init__(self, path: Path, timeout: float) -> None:
        def layout() -> Layout:
            if not (work := job_folder(path)):
                return self._finished()
            if not (found := load_value(work / LAYOUT)):
                raise FileNotFoundError
            return cast(Layout, found)

        self.path, self._timeout, self._seen_writer = path, timeout, False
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
            is_locked = self._is_locked()
            abandoned = not is_locked and (self._seen_writer or job_folder(self.path) is not None)
            self._seen_writer |= is_locked
            try:
                return attempt()
            except FileNotFoundError as error:
                if abandoned:
                    cause = load_value(self.path / WORK / FAILED)
                    end = f"failed: {cause}" if cause else "died; run it again to resume"
                    problem = f"the run that was writing {self.path} {end}"
                    raise DefragError(problem) from error
                if time.monotonic() > deadline:
                    problem = f"{self.path}: waited {self._timeout:g} s for {what}"
                    raise DefragError(problem) from error
            time.sleep(_POLL_SECONDS)

    def _is_locked(self) -> bool:
        """Asked without writing, since a trainer may see the folder read-only."""
        if sys.platform == "win32":
            return (self.path / LOCK).exists()
        import fcntl

        try:
            with (self.path / LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False
