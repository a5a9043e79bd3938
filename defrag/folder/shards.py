"""A shard's index, by which one chunk is read and checked at a cost that does not grow with the shard.

It has an entry for each chunk, and then a record for each: what a loader needs of its spans, as JSON.
A chunk's checksum starts from the manifest's checksums of its shard, so no other packing's fits.

Chunks with their spans, in memory and as a shard: files of chunks, spans, index and perhaps targets.

Only `_read/packed.py` also decodes a shard's arrays, to take single documents out.
"""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from defrag.documents.buffer import KEPT_PREFIX, span_digests
from defrag.folder.access import Files
from defrag.folder.manifest import Layout, shard_file, shard_files
from defrag.plan.spans import SPAN_DTYPE, spans
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow, offsets_of, ranges
from defrag.support.errors import DefragError
from defrag.support.files import Checksum, atomic, describe_file, load_array
from retrievers import values
from retrievers.kernels import read_only

_ENTRY = struct.Struct("<3Q")  # the record's place and size, and the chunk's checksum


def write_index(
    path: Path, shard: Mapping[str, Checksum], columns: Any, starts: list[int], rows: list[Any]
) -> Checksum:
    """Of the `shard`'s files. Chunk i has the `columns` from starts[i] on, and row i of all `rows`."""
    values, records = columns.to_pydict(), []
    with atomic(path) as file:
        place = _ENTRY.size * (len(starts) - 1)
        for (first, stop), *own in zip(pairwise(starts), *rows, strict=True):
            record = orjson.dumps({name: column[first:stop] for name, column in values.items()})
            file.write(_ENTRY.pack(place, len(record), _checksum(shard, [*own, record])))
            records.append(record)
            place += len(record)
        file.writelines(records)
    return describe_file(path)


def checked_record(files: Files, number: int, row: int, rows: list[Any]) -> dict[str, list[Any]]:
    """The spans of a shard's chunk, if they and its `rows` of tokens and targets are as written."""
    index, names = shard_file("index", number), shard_files(number, has_targets=len(rows) > 1)
    place, size, checksum = _ENTRY.unpack(files.read(index, row * _ENTRY.size, _ENTRY.size))
    record = files.read(index, place, size)
    if _checksum({name: files.listed[name] for name in names}, [*rows, record]) != checksum:
        for name in (*names, index):  # names the file that is at fault
            files.checked(name)
        raise files.damaged(names[0], f"the checksum of row {row} differs")
    return dict(orjson.loads(record))


def _checksum(shard: Mapping[str, Checksum], parts: list[Any]) -> int:
    key = "".join(entry["xxh3_128"] for entry in shard.values()).encode()
    return xxhash.xxh3_64_intdigest(b"".join([key, *parts]))


SPAN_COLUMNS = ("offset", "doc", "start", "length", "group")
_SPAN = np.dtype([(name, np.int64) for name in SPAN_COLUMNS])
BATCH_TOKENS = 1 << 21
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 24, 1 << 27
_MOST_SPANS, MOST_FIELD_BYTES = 1 << 19, 16 << 20
_USUAL_SHARDS, _MOST_SHARDS = 4096, 100_000


@dataclass(frozen=True, eq=False)
class Chunk:
    """`tokens` has chunk_size ids; whatever no span covers is padding. `spans` has one row a
    fragment, in order, with the fields offset, doc, start, length and group. For fine-tuning data,
    `targets` says which tokens are trained on."""

    tokens: Array
    spans: Array
    targets: Array | None = None
    _owner: Any = field(default=None, repr=False)
    _row: int = field(default=0, repr=False)

    @property
    def ids(self) -> list[str | None]:
        """Each span's document id, as the input gave it."""
        return list(self._owner.listed("id", self._row))

    @property
    def fields(self) -> dict[str, list[Any]]:
        """Each kept field, with a value for each span."""
        kept = (name for name in self._owner.column_names if name.startswith(KEPT_PREFIX))
        texts = {name: self._owner.listed(name, self._row) for name in kept}
        return {name.removeprefix(KEPT_PREFIX): values.restored(texts[name]) for name in texts}


@dataclass(frozen=True)
class Chunks:
    tokens: Array
    #: For fine-tuning data, one bit a token.
    target_bits: Array | None
    #: Their rows of the spans file. Chunk i has the rows starts[i]:starts[i + 1], perhaps none.
    table: Any
    starts: Array
    #: Their numbers in the folder.
    numbers: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> Chunk:
        first, stop = self.starts[row], self.starts[row + 1]
        return Chunk(self.tokens[row], self.spans[first:stop], self.targets(row), self, row)

    def take(self, rows: Array) -> "Chunks":
        counts = self.starts[rows + 1] - self.starts[rows]
        table = self.table.take(numbers_to_arrow(ranges(self.starts[rows], counts)))
        bits = None if self.target_bits is None else self.target_bits[rows]
        return Chunks(self.tokens[rows], bits, table, offsets_of(counts), self.numbers[rows])

    def batches(self, rows: Array) -> Iterator["Chunks"]:
        step = max(1, BATCH_TOKENS // self.tokens.shape[1])
        return (self.take(rows[first : first + step]) for first in range(0, len(rows), step))

    @property
    def column_names(self) -> list[str]:
        return list(self.table.column_names)

    def column(self, name: str) -> Array:
        return arrow_to_numpy(self.table[name])

    def listed(self, name: str, row: int) -> list[Any]:
        """One chunk's values in a column."""
        return list(self.table[name][self.starts[row] : self.starts[row + 1]].to_pylist())

    def sources(self, rows: Array) -> Array:
        """In a blend, the folder that each of these chunks came from. They must have spans."""
        return np.asarray(self.column("source")[self.starts[rows]])

    def plan(self) -> Array:
        """A column that an older folder lacks is 0."""
        names = set(SPAN_DTYPE.names or ()) & set(self.table.column_names)
        return spans(**{name: self.column(name) for name in names})

    def targets(self, rows: int | slice = slice(None)) -> Array | None:
        if self.target_bits is None:
            return None
        return np.unpackbits(self.target_bits[rows], -1, self.tokens.shape[1]).view(bool)

    @cached_property
    def spans(self) -> Array:
        found = np.empty(self.starts[-1], _SPAN)
        for name in SPAN_COLUMNS:
            found[name] = self.column(name)
        return read_only(found)

    @property
    def has_fields(self) -> bool:
        return any(name.startswith(KEPT_PREFIX) for name in self.column_names)

    @cached_property
    def loads(self) -> Array:
        return np.diff(offsets_of(self.column("length"))[self.starts])

    @cached_property
    def real(self) -> Array:
        """Where the chunks are not padding."""
        return np.asarray(
            np.arange(self.tokens.shape[1], dtype=np.int32) < self.loads.astype(np.int32)[:, None]
        )

    def digests(self, targets: Array | None) -> Array:
        """Of each span's tokens, and perhaps their `targets`."""
        corners = np.repeat(np.arange(len(self)), np.diff(self.starts)) * self.tokens.shape[1]
        offsets, starts, lengths = (self.spans[n].copy() for n in ("offset", "start", "length"))
        flags = None if targets is None else targets.view(np.uint8).ravel()
        return span_digests(self.tokens.ravel(), flags, corners + offsets, starts, lengths)


class OneChunk(Chunks):
    """As a loader reads it. Arrow would cost more than all the rest, so its `table` is a dict of
    lists: the `served_columns`. It cannot be taken from."""

    @property
    def column_names(self) -> list[str]:
        return list(self.table)

    def column(self, name: str) -> Array:
        return np.array(self.table[name], np.int64)

    def listed(self, name: str, row: int) -> list[Any]:
        return list(self.table[name])


class Shard(Chunks):
    """Its tokens and targets are opened, and so checked, only if they are used."""

    def __init__(self, table: Any, starts: Array, first: int, rows: Callable[[str], Any]) -> None:
        numbers = first + np.arange(len(starts) - 1)
        vars(self).update(table=table, starts=starts, numbers=numbers, _rows=rows)

    def __getattr__(self, name: str) -> Any:
        if not (kind := {"tokens": "chunks", "target_bits": "targets"}.get(name)):
            raise AttributeError(name)
        return vars(self).setdefault(name, self._rows(kind))


def served_columns(table: Any) -> Any:
    """What a loader needs of some rows of a spans file."""
    needed = (*SPAN_COLUMNS, "id", "source")
    return table.select([n for n in table.column_names if n in needed or n.startswith(KEPT_PREFIX)])


def chunks_per_shard(chunks: int, spans: int, field_bytes: int, chunk_size: int) -> int:
    """Shards are small enough to be built in memory, and few enough to keep five-digit names."""
    tokens = min(max(chunks * chunk_size // _USUAL_SHARDS, _FEWEST_TOKENS), _MOST_TOKENS)
    rows = min(tokens // chunk_size, _MOST_SPANS * chunks // max(spans, 1))
    rows = min(rows, MOST_FIELD_BYTES * chunks // max(field_bytes, 1))
    return max(rows, 1, -(-chunks // _MOST_SHARDS))


def span_table(spans: Array, **others: Any) -> Any:
    wide = {"f": "f4", "i": "i8", "u": "i8"}
    columns = {
        name: numbers_to_arrow(spans[name].astype(wide[spans.dtype[name].kind]))
        for name in spans.dtype.names or ()
    }
    return pa.table(columns | others)


def write_shard(folder: Path, shard: int, chunks: Chunks) -> dict[str, Checksum]:
    for kind, rows in (("chunks", chunks.tokens), ("targets", chunks.target_bits)):
        if rows is not None:
            with atomic(folder / shard_file(kind, shard)) as file:
                header = np.lib.format.header_data_from_array_1_0(rows)
                np.lib.format.write_array_header_1_0(file, header)
                file.write(rows.data)  # np.save would hide a full disk behind a count of bytes
    with atomic(folder / shard_file("spans", shard)) as file:
        pq.write_table(chunks.table, file, compression="zstd", use_dictionary=False)
    names = shard_files(shard, chunks.target_bits is not None)
    files, index = (
        {name: describe_file(folder / name) for name in names},
        shard_file("index", shard),
    )
    arrays = [own for own in (chunks.tokens, chunks.target_bits) if own is not None]
    columns, starts = served_columns(chunks.table), chunks.starts.tolist()
    return files | {index: write_index(folder / index, files, columns, starts, arrays)}


def row_forms(layout: Layout) -> dict[str, tuple[int, np.dtype[Any]]]:
    """For each kind of file that has a row for each chunk: its width and type."""
    forms = {"chunks": (layout["chunk_size"], np.dtype(layout["dtype"]))}
    if layout["has_targets"]:
        forms["targets"] = -(-layout["chunk_size"] // 8), np.dtype(np.uint8)
    return forms


def open_spans(path: Path, chunks: range) -> tuple[Any, Array]:
    """The table, and where the rows of each of these chunks start."""
    table = read_spans(path)
    if missing := {"chunk", *SPAN_COLUMNS} - set(table.column_names):
        raise DefragError(f"{path} has no column {min(missing)!r}")
    edges = np.arange(chunks.start, chunks.stop + 1)
    starts = np.searchsorted(arrow_to_numpy(table["chunk"]), edges)
    if starts[0] != 0 or starts[-1] != len(table):
        raise DefragError(f"{path} does not describe chunks {chunks[0]} to {chunks[-1]}")
    return table, starts


def open_rows(path: Path, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    try:
        rows: Array = load_array(path)
    except (ValueError, EOFError) as error:
        raise DefragError(f"{path} is damaged ({error})") from error
    if rows.shape != shape or rows.dtype != dtype:
        raise DefragError(f"{path} holds {rows.shape} of {rows.dtype}, not {shape} of {dtype}")
    return rows


def read_spans(path: Path, columns: list[str] | None = None) -> Any:
    with path.open("rb") as file:
        try:
            # Reading ahead, Arrow's threads may let go of the file as Python exits, which aborts it.
            return pq.ParquetFile(file, pre_buffer=False).read(columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DefragError(f"{path} is damaged ({error})") from error
