"""A packed folder, read by the chunk or by the shard. All that is read is checked."""

import itertools
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from defrag.documents.buffer import KEPT, TIE, Field
from defrag.folder.access import Files
from defrag.folder.caching import CachedFiles
from defrag.folder.manifest import (
    InputEntry,
    Layout,
    PackRun,
    read_manifest,
    shard_count,
    shard_file,
)
from defrag.folder.shards import (
    Chunk,
    Chunks,
    OneChunk,
    Shard,
    checked_record,
    open_rows,
    open_spans,
    row_forms,
    served_columns,
)
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.support.files import Checksum, digest_of
from defrag.support.stores import Place, Url

T = TypeVar("T")

_TRIES = 50
_HELD_BYTES = 512 << 20
# For the whole process: the spans of shards without an index, by their files' checksums.
_held_spans: OrderedDict[object, tuple[Any, Array]] = OrderedDict()


class Shards(ABC):
    """A sequence of chunks in training order."""

    is_validation = False

    def __init__(self, path: Place, layout: Layout) -> None:
        self.path, self.location, self.layout = path, path.absolute(), layout
        self.chunk_size, self._forms = layout["chunk_size"], row_forms(layout)

    @abstractmethod
    def reading(self, number: int, read: Callable[[Files], T]) -> T:
        """Calls `read` with the files among which that shard lies."""

    def __len__(self) -> int:
        return self.layout["chunks"]

    def __getitem__(self, index: int) -> Chunk:
        chunks, row = self.locate(index)
        return chunks[row]

    def locate(self, index: int) -> tuple[Chunks, int]:
        """Chunks among which this one is, and its row there."""
        if not 0 <= index < len(self):
            raise DefragError(f"{self.path} has chunks 0 to {len(self) - 1}, not {index}")
        number, row = divmod(int(index), self.layout["chunks_per_shard"])
        return self.reading(number, partial(self._chunk, number, row)), 0

    def shard(self, number: int) -> Chunks:
        table, starts = self.reading(number, partial(self._spans, number))
        return Shard(table, starts, self._chunks_in(number).start, partial(self.rows, number))

    def shards(self) -> Iterator[Chunks]:
        return map(self.shard, range(shard_count(self.layout)))

    def rows(self, number: int, kind: str) -> Any:
        """A shard's "chunks" or "targets", mapped; None if the folder has none."""
        if kind not in self._forms:
            return None
        (width, dtype), name = self._forms[kind], shard_file(kind, number)
        shape = len(self._chunks_in(number)), width
        return self.reading(number, lambda files: open_rows(files.checked(name), shape, dtype))

    def _chunks_in(self, number: int) -> range:
        step = self.layout["chunks_per_shard"]
        return range(len(self))[number * step : (number + 1) * step]

    def _spans(self, number: int, files: Files) -> tuple[Any, Array]:
        return open_spans(files.checked(shard_file("spans", number)), self._chunks_in(number))

    def _unindexed_record(self, number: int, row: int, files: Files) -> dict[str, list[Any]]:
        """An older folder has checksums only for whole files, and spans only by the shard."""
        for kind in self._forms:
            files.checked(shard_file(kind, number))
        # Shards whose chunks were all emptied have the same spans file.
        key = files.listed[shard_file("spans", number)]["xxh3_128"], self._chunks_in(number)
        if (held := _held_spans.get(key)) is None:
            table, starts = self._spans(number, files)
            held = _held_spans[key] = served_columns(table), starts
            while len(_held_spans) > 1 + _HELD_BYTES // (1 + held[0].nbytes):
                _held_spans.popitem(last=False)
        table, starts = held
        return dict(table[starts[row] : starts[row + 1]].to_pydict())

    def _chunk(self, number: int, row: int, files: Files) -> Chunks:
        chunks, rows = self._chunks_in(number), []
        for kind, (width, dtype) in self._forms.items():
            name, size = shard_file(kind, number), width * dtype.itemsize
            # Counted from the end, so that the header need not be read.
            start = files.listed[name]["bytes"] - (len(chunks) - row) * size
            rows.append(np.frombuffer(files.read(name, start, size), dtype).reshape(1, width))
        if shard_file("index", number) in files.listed:
            columns = checked_record(files, number, row, rows)
        else:
            columns = self._unindexed_record(number, row, files)
        bits, starts = rows[1] if len(rows) > 1 else None, np.array([0, len(columns["doc"])])
        return OneChunk(rows[0], bits, columns, starts, np.array([chunks[row]]))


class StoredFolder(Shards):
    """A finished one. It opens even if it is damaged, since it may be there to be replaced."""

    def __init__(self, path: Place) -> None:
        self._files = (
            CachedFiles(path, {}) if isinstance(path, Url) else Files(path, path.absolute(), {})
        )
        self._seen = self._files.manifest_marks()
        self.manifest = manifest = read_manifest(path)
        self._files.listed = manifest["files"]
        #: A blend may repeat a document or hold a part of one, and numbers them by source.
        self.is_blend = manifest["report"]["strategy"] == "blend"
        runs: Sequence[PackRun] = manifest["sources"] if self.is_blend else [manifest]
        self.runs = runs
        #: For each of those, whether it was held out; None if it is no side of a split.
        self.held_out = [run["split"]["is_validation"] if "split" in run else None for run in runs]
        self.is_validation = all(self.held_out)
        super().__init__(path, manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A manifest grows with the folder, so another process reads it for itself, once."""
        return _reopened, (self.path, self.location, *self._digests)

    @cached_property
    def _digests(self) -> tuple[str, str]:
        return digest_of(self.manifest["files"]), digest_of(self.manifest)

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

    def reading(self, number: int, read: Callable[[Files], T]) -> T:
        has_failed = True
        try:
            for tries in itertools.count():
                try:
                    found, has_failed = read(self._files), False
                    break
                except FileNotFoundError as error:
                    is_copy = isinstance(self.path, Url) and os.path.isabs(str(error.filename))
                    if not is_copy:
                        problem = f"{error.filename} is missing: the folder is incomplete"
                        raise DefragError(problem) from error
                    if tries == _TRIES:
                        problem = "others push its files out of the cache before they are read"
                        raise DefragError(
                            f"{self.path}: {problem}; raise DEFRAG_CACHE_SIZE"
                        ) from error
                    time.sleep(tries / 100)
            return found
        finally:  # afterwards: a new packing's manifest is the first to go, and the last to come
            self.refuse_replaced(has_failed)

    def refuse_incomplete(self) -> None:
        """Before the work, and not when it comes to the file."""
        self.reading(0, lambda files: files.refuse_incomplete(self.layout))

    def refuse_replaced(self, at_once: bool = True) -> None:
        if (now := self._files.manifest_marks(at_once)) != self._seen:
            if now is None or read_manifest(self.location)["files"] != self.manifest["files"]:
                raise _replaced(self.path)
            self._seen = now

    def measured(self, name: str) -> Checksum:
        return self.reading(0, lambda files: files.measured(name))

    def shard_bytes(self) -> list[int]:
        """About what each takes in memory. Its spans are compressed, and its targets bits."""
        growth, files = {"chunks": 1, "spans": 8, "targets": 8}, self.manifest["files"]
        return [
            sum(
                files[shard_file(kind, n)]["bytes"] * growth[kind]
                for kind in (*self._forms, "spans")
            )
            for n in range(shard_count(self.layout))
        ]

    def checked_shard(self, number: int) -> Chunks:
        """With all of it checked now, and not as it is used."""
        for kind in self._forms:
            self.checked_file(shard_file(kind, number))
        return self.shard(number)

    def checked_file(self, name: str) -> Path:
        return self.reading(0, lambda files: files.checked(name))

    def link(self, name: str, folder: Path) -> None:
        """No file of a packed folder is ever changed in place, so another folder can share one."""
        (folder / name).unlink(missing_ok=True)

        def share(files: Files) -> None:
            own = files.local(name) if isinstance(self.location, Path) else files.checked(name)
            try:
                os.link(own.resolve(), folder / name)
            except OSError:  # another file system, or one without links
                shutil.copyfile(own, folder / name)

        self.reading(0, share)


def _replaced(path: Place) -> DefragError:
    problem = f"{path} was replaced or removed while it was being read"
    return DefragError(f"{problem}; after `remove`, a loader goes on from its state")


class _Gone:
    """An error while unpickling would look like the death of a worker."""

    def __init__(self, error: DefragError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error


def _reopened(*which: Any) -> object:
    try:
        return _opened_once(*which)
    except DefragError as error:
        return _Gone(error)


@lru_cache(maxsize=64)
def _opened_once(path: Place, location: Place, files: str, _whole: str) -> StoredFolder:
    if (folder := StoredFolder(location))._digests[0] != files:
        raise _replaced(path)
    folder.path = folder._files.path = path
    return folder


def refuse_unlike(folders: Sequence[Shards], same_size: bool) -> None:
    """Only folders that agree can be blended."""
    if not folders:
        raise DefragError("no folders were given")
    refuse_mixed_sides(folders)
    _refuse_unsplit_twins([own for own in folders if isinstance(own, StoredFolder)])
    for folder in folders[1:]:
        ours, theirs = folders[0].layout, folder.layout
        differences = {  # one vocabulary may be saved in several ways
            "tokenizer": ours["tokenizer"]["vocabulary"] != theirs["tokenizer"]["vocabulary"],
            "kind of data": ours["has_targets"] != theirs["has_targets"],
            "chunk size": same_size and ours["chunk_size"] != theirs["chunk_size"],
        }
        for what in filter(differences.get, differences):
            raise DefragError(f"{folder.path} has another {what} than {folders[0].path}")


def _refuse_unsplit_twins(folders: list[StoredFolder]) -> None:
    split = {e["fingerprint"]: f for f in folders if set(f.held_out) == {False} for e in f.origins}
    for folder in (own for own in folders if set(own.held_out) == {None}):
        for entry in (entry for entry in folder.origins if entry["fingerprint"] in split):
            problem = f"{split[entry['fingerprint']].path} holds out a part of {entry['name']}"
            raise DefragError(f"{problem}, and {folder.path} has it all: split both alike")


def refuse_mixed_sides(folders: Sequence[Shards], has_others: bool = False) -> None:
    held = [folder for folder in folders if folder.is_validation]
    if held and (has_others or len(held) < len(folders)):
        advice = "to train on it, repack it with --validation none"
        raise DefragError(f"{held[0].path} is held out, and the other inputs are not; {advice}")
