"""A shard's index, by which one chunk is read and checked at a cost that does not grow with the shard.

It has an entry for each chunk, and then a record for each: what a loader needs of its spans, as JSON.
A chunk's checksum starts from the manifest's checksums of its shard, so no other packing's fits.
"""

import struct
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson
import xxhash

from .._support.files import Checksum, atomic, describe_file
from .access import Files
from .manifest import shard_file, shard_files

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
