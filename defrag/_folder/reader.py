"""Random access to a packed folder. Chunk files are mapped, and spans are read a shard at a time."""

import os
import shutil
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._documents.fields import KEPT, TIE, Field
from .._support.errors import DefragError
from .._support.files import describe_file
from .manifest import MANIFEST, InputEntry, Layout, PackRun, read_manifest, shard_count, shard_files
from .shards import Chunk, Chunks, open_shard

_OPEN_SHARDS = 128  # each holds a file descriptor or two
_HELD_BYTES = 512 << 20


class Shards:
    """A sequence of chunks in training order."""

    is_validation = False

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.location, self.layout = path, path.absolute(), layout
        self.chunk_size = layout["chunk_size"]
        self._open: OrderedDict[int, Chunks] = OrderedDict()

    def __getstate__(self) -> object:
        return {**self.__dict__, "_open": OrderedDict()}

    def __len__(self) -> int:
        return self.layout["chunks"]

    def __getitem__(self, index: int) -> Chunk:
        shard, row = self.locate(index)
        return shard[row]

    def locate(self, index: int) -> tuple[Chunks, int]:
        """A chunk's shard, which is then kept open for a while, and its row there."""
        if not 0 <= index < len(self):
            raise DefragError(f"{self.path} has chunks 0 to {len(self) - 1}, not {index}")
        number, row = divmod(index, self.layout["chunks_per_shard"])
        if (shard := self._open.get(number)) is None:
            shard = self._open[number] = self.shard(number)
            fitting = 1 + _HELD_BYTES // (1 + shard.table.nbytes + shard.spans.nbytes)
            while len(self._open) > min(fitting, _OPEN_SHARDS):
                self._open.popitem(last=False)
        return shard, row

    def shard(self, number: int) -> Chunks:
        return open_shard(self.location, self.layout, number)

    def shards(self) -> Iterator[Chunks]:
        return map(self.shard, range(shard_count(self.layout)))


class StoredFolder(Shards):
    """A finished one."""

    def __init__(self, path: Path) -> None:
        self._seen = _marks(path)
        self.manifest = manifest = read_manifest(path)
        #: A blend may repeat a document or hold a part of one, and numbers them by source.
        self.is_blend = manifest["report"]["strategy"] == "blend"
        runs: Sequence[PackRun] = manifest["sources"] if self.is_blend else [manifest]
        self.runs = runs
        #: For each of those, whether it was held out; None if it is no side of a split.
        self.held_out = [run["split"]["is_validation"] if "split" in run else None for run in runs]
        self.is_validation = all(self.held_out)
        super().__init__(path, manifest)

    @property
    def fields(self) -> list[Field]:
        """Those whose values the spans hold."""
        ties = {name for run in self.runs for name in run.get("ties", {}).values()}
        kept = (Field(KEPT, name) for name in self.manifest.get("fields", ()))
        return [*kept, *(Field(TIE, name) for name in sorted(ties))]

    @property
    def origins(self) -> list[InputEntry]:
        """The inputs that its documents were first read from."""
        return [entry for entry in self.manifest["inputs"] if "packed" not in entry]

    def shard(self, number: int) -> Chunks:
        try:
            return super().shard(number)
        finally:  # afterwards: a new packing's manifest is the first to go, and the last to come
            self.refuse_replaced()

    def refuse_replaced(self) -> None:
        if (now := _marks(self.location)) != self._seen:
            if now is None or read_manifest(self.location)["files"] != self.manifest["files"]:
                raise DefragError(f"{self.path} was replaced or removed while it was being read")
            self._seen = now

    def checked_shard(self, number: int) -> Chunks:
        """For a copy, which would give damaged tokens a sound checksum."""
        for name in shard_files(number, self.layout["has_targets"]):
            self.checked_file(name)
        return self.shard(number)

    def checked_file(self, name: str) -> Path:
        if describe_file(self.location / name) != self.manifest["files"][name]:
            raise DefragError(f"{self.path / name} is damaged: its checksum differs")
        return self.location / name

    def link(self, name: str, folder: Path) -> None:
        """No file of a packed folder is ever changed in place, so another folder can share one."""
        (folder / name).unlink(missing_ok=True)
        try:
            os.link((self.location / name).resolve(), folder / name)
        except OSError:  # another file system, or one without links
            shutil.copyfile(self.location / name, folder / name)


def _marks(folder: Path) -> tuple[int, int, int] | None:
    try:
        status = (folder / MANIFEST).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def refuse_unlike(folders: Sequence[Shards], same_size: bool) -> None:
    """Only folders that agree can be blended."""
    if not folders:
        raise DefragError("no folders were given")
    refuse_mixed_sides(folders)
    for folder in folders[1:]:
        ours, theirs = folders[0].layout, folder.layout
        differences = {  # one vocabulary may be saved in several ways
            "tokenizer": ours["tokenizer"]["vocabulary"] != theirs["tokenizer"]["vocabulary"],
            "kind of data": ours["has_targets"] != theirs["has_targets"],
            "chunk size": same_size and ours["chunk_size"] != theirs["chunk_size"],
        }
        for what in filter(differences.get, differences):
            raise DefragError(f"{folder.path} has another {what} than {folders[0].path}")


def refuse_mixed_sides(folders: Sequence[Shards], has_others: bool = False) -> None:
    held = [folder for folder in folders if folder.is_validation]
    if held and (has_others or len(held) < len(folders)):
        advice = "to train on it, repack it with --validation none"
        raise DefragError(f"{held[0].path} is held out, and the other inputs are not; {advice}")
