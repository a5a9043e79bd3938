"""Write and read one shard: a chunks file, its spans file, and perhaps its targets."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._support import arrow
from .._support.arrays import Array
from .._support.errors import DefragError
from .._support.files import Checksum, atomic, describe_file
from .chunks import SPAN_COLUMNS, Chunks
from .manifest import Layout, shard_file, shard_files

_FEWEST_TOKENS, _MOST_TOKENS = 1 << 24, 1 << 27
_MOST_SPANS, MOST_FIELD_BYTES = 1 << 19, 16 << 20
_USUAL_SHARDS, _MOST_SHARDS = 4096, 100_000


def chunks_per_shard(chunks: int, spans: int, field_bytes: int, chunk_size: int) -> int:
    """Shards are small enough to be built in memory, and few enough to keep five-digit names."""
    tokens = min(max(chunks * chunk_size // _USUAL_SHARDS, _FEWEST_TOKENS), _MOST_TOKENS)
    rows = min(tokens // chunk_size, _MOST_SPANS * chunks // max(spans, 1))
    rows = min(rows, MOST_FIELD_BYTES * chunks // max(field_bytes, 1))
    return max(rows, 1, -(-chunks // _MOST_SHARDS))


def span_table(spans: Array, **others: Any) -> Any:
    columns = {
        name: arrow.from_numbers(spans[name].astype("f4" if name in ("score", "border") else "i8"))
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
    return {name: describe_file(folder / name) for name in names}


def open_shard(folder: Path, layout: Layout, number: int) -> Chunks:
    tokens, bits = open_rows(folder, layout, number)
    first, rows = number * layout["chunks_per_shard"], len(tokens)
    table = read_spans(path := folder / shard_file("spans", number))
    if missing := {"chunk", *SPAN_COLUMNS} - set(table.column_names):
        raise DefragError(f"{path} has no column {min(missing)!r}")
    starts = np.searchsorted(arrow.to_numbers(table["chunk"]), np.arange(first, first + rows + 1))
    if starts[0] != 0 or starts[-1] != len(table):
        raise DefragError(f"{path} does not describe chunks {first} to {first + rows - 1}")
    return Chunks(tokens, bits, table, starts, np.arange(first, first + rows))


def open_rows(folder: Path, layout: Layout, number: int) -> tuple[Array, Array | None]:
    """A shard's tokens, and its target bits."""
    step, size, bits = layout["chunks_per_shard"], layout["chunk_size"], None
    rows = min(step, layout["chunks"] - number * step)
    if layout["has_targets"]:
        bits = _read_rows(folder / shard_file("targets", number), (rows, -(-size // 8)), "uint8")
    return _read_rows(folder / shard_file("chunks", number), (rows, size), layout["dtype"]), bits


def _read_rows(path: Path, shape: tuple[int, int], dtype: str) -> Array:
    try:
        rows: Array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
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
