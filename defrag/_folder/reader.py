"""Random access to a packed folder. Chunk files are mapped, and spans are read a shard at a time."""

import copy
import itertools
import operator
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .. import _arrow
from .._arrays import Array
from .._errors import DefragError
from .._files import describe_file
from .._tokenize.tokenizer import Tokenizer
from .manifest import TOKENIZER, read_manifest, shard_count, shard_file, shard_files
from .shards import read_rows, read_spans

SPAN_COLUMNS = ("offset", "doc", "start", "length", "group")
_OPEN_SHARDS = 128  # each holds a file descriptor or two
_HELD_BYTES = 512 << 20


@dataclass(frozen=True, eq=False)
class Chunk:
    #: chunk_size token ids. Whatever no span covers is padding.
    tokens: Array
    #: One row a fragment, in order, with the fields offset, doc, start, length and group.
    spans: Array
    #: For fine-tuning data, which tokens are trained on; otherwise None.
    targets: Array | None = None
    _table: Any = field(default=None, repr=False)
    _first: int = field(default=0, repr=False)

    @property
    def ids(self) -> list[str | None]:
        """Each span's document id, as the input gave it."""
        return [row["id"] for row in self._details()]

    def _details(self) -> list[dict[str, Any]]:
        return list(self._table.slice(self._first, len(self.spans)).to_pylist())


@dataclass(frozen=True)
class Shard:
    first_chunk: int
    chunks: Array
    targets: Array | None
    table: Any
    spans: Array
    #: Row i has spans[starts[i]:starts[i + 1]].
    starts: Array

    def chunk(self, row: int) -> Chunk:
        first, size = self.starts[row], self.chunks.shape[1]
        targets = (
            None
            if self.targets is None
            else np.unpackbits(self.targets[row], count=size).view(bool)
        )
        return Chunk(
            self.chunks[row], self.spans[first : self.starts[row + 1]], targets, self.table, first
        )


def open_shard(folder: Path, layout: dict[str, Any], number: int) -> Shard:
    first, size = number * layout["chunks_per_shard"], layout["chunk_size"]
    rows = min(layout["chunks_per_shard"], layout["chunks"] - first)
    chunks = read_rows(folder / shard_file("chunks", number), (rows, size), layout["dtype"])
    targets = None
    if layout["has_targets"]:
        targets = read_rows(folder / shard_file("targets", number), (rows, -(-size // 8)), "uint8")
    path = folder / shard_file("spans", number)
    table = read_spans(path)
    if missing := {"chunk", *SPAN_COLUMNS} - set(table.column_names):
        raise DefragError(f"{path} has no column {min(missing)!r}")
    spans = np.empty(len(table), [(name, np.int64) for name in SPAN_COLUMNS])
    for name in SPAN_COLUMNS:
        spans[name] = _arrow.to_numbers(table[name])
    spans.flags.writeable = False
    starts = np.searchsorted(_arrow.to_numbers(table["chunk"]), np.arange(first, first + rows + 1))
    if starts[0] != 0 or starts[-1] != len(spans) or not np.diff(starts).all():
        raise DefragError(f"{path} does not describe chunks {first} to {first + rows - 1}")
    return Shard(first, chunks, targets, table, spans, starts)


class PackedFolder:
    """A finished packed folder: a sequence of chunks in training order."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._manifest = self._read_manifest()
        self._open: OrderedDict[int, Shard] = OrderedDict()
        self._location = self.path.absolute()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": OrderedDict()}

    def __repr__(self) -> str:
        return f"<PackedFolder {self.path}: {len(self)} chunks of {self.chunk_size} tokens>"

    def __len__(self) -> int:
        return int(self._manifest["chunks"])

    def __getitem__(self, index: int) -> Chunk:
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"{self.path} has chunks 0 to {count - 1}, not {index}")
        number, row = divmod(index % count, self._manifest["chunks_per_shard"])
        return self._shard(number).chunk(row)

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.__getitem__, range(len(self)))

    @property
    def chunk_size(self) -> int:
        return int(self._manifest["chunk_size"])

    @property
    def pad_id(self) -> int:
        return int(self._manifest["pad_id"])

    def report(self) -> dict[str, Any]:
        """The figures that `defrag report --json` prints."""
        return copy.deepcopy({**self._manifest["report"], "ledger": self._manifest["ledger"]})

    def explain(self, index: int) -> list[dict[str, Any]]:
        """What `defrag show --json` prints: a chunk's documents, and why they are together."""
        from .._evaluate.explain import explain

        return explain(self, index)

    def trace(
        self, *, chunk: int | None = None, doc: int | None = None, id: str | None = None
    ) -> list[dict[str, Any]]:
        """The spans of a chunk, or of a document by number or id, with their files and lines."""
        from .trace import trace

        return trace(self, chunk, doc, id)

    def _checked_chunk(self, index: int) -> Chunk:
        if not 0 <= index < len(self):
            raise DefragError(f"{self.path} has chunks 0 to {len(self) - 1}, not {index}")
        return self[index]

    def _read_manifest(self) -> dict[str, Any]:
        return read_manifest(self.path)

    def _load(self, number: int) -> Shard:
        return open_shard(self._location, self._manifest, number)

    def _load_checked(self, number: int) -> Shard:
        """For a copy, which would give damaged tokens a sound checksum."""
        for name in shard_files(number, self._manifest["has_targets"]):
            if describe_file(self._location / name) != self._manifest["files"][name]:
                raise DefragError(f"{self.path / name} is damaged: its checksum differs")
        return self._load(number)

    def _shard(self, number: int) -> Shard:
        if (shard := self._open.get(number)) is None:
            shard = self._open[number] = self._load(number)
            most = min(_OPEN_SHARDS, 1 + _HELD_BYTES // (shard.table.nbytes + shard.spans.nbytes))
            while len(self._open) > most:
                self._open.popitem(last=False)
        return shard

    def _shards(self) -> Iterator[Shard]:
        return map(self._load, range(shard_count(self._manifest)))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return stored_tokenizer(self._location, self._manifest["tokenizer"])


def stored_tokenizer(folder: Path, identity: dict[str, Any]) -> Tokenizer:
    definition = (folder / TOKENIZER).read_bytes().decode() if identity["xxh3_128"] else None
    return Tokenizer(
        identity["name"], definition, identity["eos_id"], identity["bos_id"], identity["chat"]
    )


Folder = str | os.PathLike[str] | PackedFolder


def as_folder(folder: Folder) -> PackedFolder:
    return folder if isinstance(folder, PackedFolder) else PackedFolder(folder)


def refuse_unlike(folders: Sequence[PackedFolder], *keys: str) -> None:
    """Folders can be blended only if they agree in these keys of their manifests."""
    if not folders:
        raise DefragError("no folders were given")
    first = folders[0]
    for folder, key in itertools.product(folders[1:], keys):
        ours, theirs = first._manifest[key], folder._manifest[key]
        if key == "tokenizer":  # one vocabulary may be saved in several ways
            ours, theirs = ours["vocabulary"], theirs["vocabulary"]
        if ours != theirs:
            what = {"has_targets": "kind of data"}.get(key, key.replace("_", " "))
            raise DefragError(f"{folder.path} has another {what} than {first.path}")
