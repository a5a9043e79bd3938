"""The one way to a packed folder's files. It holds them against the manifest, and keeps none open."""

from collections.abc import Mapping
from pathlib import Path

from defrag.folder.manifest import MANIFEST, Layout, shard_count, shard_file, shard_files
from defrag.support.errors import DefragError
from defrag.support.files import Checksum, describe_file, marks_of
from defrag.support.stores import Place


class Files:
    """Those that are `listed`, in the folder at `location`, which the user calls `path`."""

    def __init__(self, path: Place, location: Path, listed: Mapping[str, Checksum]) -> None:
        self.path, self.listed, self._location = path, listed, location
        self._found_sound: dict[str, tuple[int, int, int]] = {}

    def local(self, name: str) -> Path:
        return self._location / name

    def sizes(self) -> dict[str, int]:
        """Of those that are there."""
        return {name: own[0] for name in self.listed if (own := marks_of(self.local(name)))}

    def manifest_marks(self, at_once: bool = True) -> object:
        """They change when the manifest does. None if there is none."""
        return marks_of(self._location / MANIFEST)

    def measured(self, name: str) -> Checksum:
        """Of the file as it is now, whatever was found before."""
        marks = marks_of(path := self.local(name))
        if (found := describe_file(path)) == self.listed[name] and marks:
            self._found_sound[name] = marks
        return found

    def refuse_incomplete(self, layout: Layout) -> None:
        count, has_targets = shard_count(layout), layout["has_targets"]
        needed = {name for number in range(count) for name in shard_files(number, has_targets)}
        if needed - self.listed.keys() or shard_file("chunks", count) in self.listed:
            raise self.damaged(MANIFEST, f"it does not list the files of {count} shards")
        sizes = self.sizes()
        for name, entry in self.listed.items():
            if name not in sizes:
                raise DefragError(f"{self.path / name} is missing: the folder is incomplete")
            if sizes[name] != entry["bytes"]:
                raise self.damaged(name, f"it has {sizes[name]:,} bytes, not {entry['bytes']:,}")

    def checked(self, name: str) -> Path:
        """A file whose checksum is right. It is read for that once, and again if it changes."""
        marks = marks_of(path := self.local(name))
        is_known = marks is not None and marks == self._found_sound.get(name)
        if not is_known and self._first_look(name) != self.listed[name]:
            raise self.damaged(name, "its checksum differs")
        return path

    def _first_look(self, name: str) -> Checksum:
        return self.measured(name)

    def read(self, name: str, start: int, size: int) -> bytes:
        """A part of a file, which the caller checks."""
        if not 0 <= start <= start + size <= self.listed[name]["bytes"]:
            raise self.damaged(name, "a part lies beyond its end")
        if len(found := self._part(name, start, size)) < size:
            raise self.damaged(name, "it ends early")
        return found

    def _part(self, name: str, start: int, size: int) -> bytes:
        # This runs for every sample, and pathlib would take as long as the read.
        with open(f"{self._location}/{name}", "rb", buffering=0) as file:
            file.seek(start)
            return file.read(size)

    def damaged(self, name: str, how: str) -> DefragError:
        return DefragError(f"{self.path / name} is damaged: {how}")
