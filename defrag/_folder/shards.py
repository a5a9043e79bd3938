"""Write and read one shard: a chunks file, its spans file, and perhaps its targets."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .. import _arrow
from .._arrays import Array
from .._errors import DefragError
from .._files import atomic, describe_file
from .manifest import shard_file, shard_files

_FEWEST_TOKENS, _MOST_TOKENS = 1 << 24, 1 << 27
_MOST_SPANS = 1 << 19
_USUAL_SHARDS, _MOST_SHARDS = 4096, 100_000


def chunks_per_shard(chunks: int, spans: int, chunk_size: int) -> int:
    """Shards are small enough to be built in memory, and few enough to keep five-digit names."""
    tokens = min(max(chunks * chunk_size // _USUAL_SHARDS, _FEWEST_TOKENS), _MOST_TOKENS)
    rows = min(tokens // chunk_size, _MOST_SPANS * chunks // spans)
    return max(rows, 1, -(-chunks // _MOST_SHARDS))


def span_table(spans: Array, **others: Any) -> Any:
    columns = {
        name: _arrow.from_numbers(spans[name] if name == "score" else spans[name].astype(np.int64))
        for name in spans.dtype.names or ()
    }
    return pa.table(columns | others)


def write_shard(
    folder: Path, shard: int, chunks: Array, spans: Any, targets: Array | None
) -> dict[str, Any]:
    """`targets` has one bit a token. Gives the files' sizes and checksums."""
    for kind, rows in (("chunks", chunks), ("targets", targets)):
        if rows is not None:
            with atomic(folder / shard_file(kind, shard)) as file:
                np.lib.format.write_array_header_1_0(
                    file, np.lib.format.header_data_from_array_1_0(rows)
                )
                file.write(rows.data)  # np.save would hide a full disk behind a count of bytes
    with atomic(folder / shard_file("spans", shard)) as file:
        pq.write_table(spans, file, compression="zstd", use_dictionary=False)
    return {name: describe_file(folder / name) for name in shard_files(shard, targets is not None)}


def read_rows(path: Path, shape: tuple[int, int], dtype: str) -> Array:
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
            return pq.ParquetFile(file).read(columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DefragError(f"{path} is damaged ({error})") from error
