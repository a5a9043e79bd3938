"""The one way to a packed folder's files. It holds them against the manifest, and keeps none open."""

from collections.abc import Mapping
from pathlib import Path

from .._support.errors import DefragError
from .._support.files import Checksum, describe_file, marks_of
from .manifest import MANIFEST, Layout, shard_count, shard_file, shard_files


class Files:
    """Those that are `listed`, in the folder at `location`, which the user calls `path`."""

    def __init__(self, path: Path, location: Path, listed: Mapping[str, Checksum]) -> None:
        self.path, self.listed, self._location = path, listed, location
        self._found_sound: dict[str, tuple[int, int, int]] = {}

    def refuse_incomplete(self, layout: Layout) -> None:
        count, has_targets = shard_count(layout), layout["has_targets"]
        needed = {name for number in range(count) for name in shard_files(number, has_targets)}
        if needed - self.listed.keys() or shard_file("chunks", count) in self.listed:
            raise self.damaged(MANIFEST, f"it does not list the files of {count} shards")
        for name, entry in self.listed.items():
            if not (marks := marks_of(self._location / name)):
                raise DefragError(f"{self.path / name} is missing: the folder is incomplete")
            if (size := marks[0]) != entry["bytes"]:
                raise self.damaged(name, f"it has {size:,} bytes, not {entry['bytes']:,}")

    def checked(self, name: str) -> Path:
        """A file whose checksum is right. It is read for that once, and again if it changes."""
        marks = marks_of(path := self._location / name)
        if marks is None or marks != self._found_sound.get(name):
            if describe_file(path) != self.listed[name] or marks is None:
                raise self.damaged(name, "its checksum differs")
            self._found_sound[name] = marks
        return path

    def read(self, name: str, start: int, size: int) -> bytes:
        """A part of a file, which the caller checks."""
        if not 0 <= start <= start + size <= self.listed[name]["bytes"]:
            raise self.damaged(name, "a part lies beyond its end")
        # This runs for every sample, and pathlib would take as long as the read.
        with open(f"{self._location}/{name}", "rb", buffering=0) as file:
            file.seek(start)
            found = file.read(size)
        if len(found) < size:
            raise self.damaged(name, "it ends early")
        return found

    def damaged(self, name: str, how: str) -> DefragError:
        return DefragError(f"{self.path / name} is damaged: {how}")
