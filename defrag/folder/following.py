"""Read a folder while `pack` is still writing its shards."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from defrag.folder.access import Files
from defrag.folder.manifest import MANIFEST, WORK, Layout
from defrag.folder.output import FAILED, LAYOUT, LOCK, STAGED, job_folder, shard_marker
from defrag.folder.reader import Shards, StoredFolder
from defrag.support.errors import DefragError
from defrag.support.files import Lock, load_value

T = TypeVar("T")

_POLL_SECONDS = 0.2


class FollowedFolder(Shards):
    """Waits up to `timeout` seconds for the shuffle to be decided, and as long for each shard."""

    path: Path

    def __init__(self, path: Path, timeout: float) -> None:
        def layout_and_side() -> tuple[Layout, bool]:
            if not (work := job_folder(path)):
                return (finished := self._finished()).layout, finished.is_validation
            if not (found := load_value(work / LAYOUT)):
                raise FileNotFoundError
            return cast(Layout, found), found.get("is_validation", False)

        self.path, self._timeout, self._seen_writer = path, timeout, False
        self._lock = Lock(path / LOCK, path)
        self._staged: dict[int, Files] = {}
        self._published: StoredFolder | None = None
        layout, self.is_validation = self._wait_for("its shuffle", layout_and_side)
        super().__init__(path, layout)

    def reading(self, number: int, read: Callable[[Files], T]) -> T:
        def attempt() -> T:
            work = job_folder(self.path)
            if work and work.name == self.layout["job"]:
                if not (marker := load_value(shard_marker(work, number))):
                    raise FileNotFoundError
                self._staged[number] = Files(work / STAGED, work / STAGED, marker["files"])
                return read(self._staged[number])
            if (finished := self._finished()).layout["job"] != self.layout["job"]:
                raise DefragError(f"{self.path} no longer holds the packing that was followed")
            self._published = finished
            return finished.reading(number, read)

        if self._published:
            return self._published.reading(number, read)
        if number in self._staged:
            try:
                return read(self._staged[number])
            except FileNotFoundError:  # it is being published
                del self._staged[number]
        return self._wait_for(f"shard {number}", attempt)

    def _finished(self) -> StoredFolder:
        (self.path / MANIFEST).stat()
        (finished := StoredFolder(self.path)).refuse_incomplete()
        return finished

    def _wait_for(self, what: str, attempt: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._timeout
        while True:
            # Asked first: a writer that finishes between the two steps must not look dead.
            is_locked = self._lock.is_held() is not False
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
