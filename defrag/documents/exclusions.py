"""The texts that must stay out of training, because they were removed, contaminated or held out.

A text is known by its content hash, so it is recognised under any id, in any file and with any
tokenizer. A packed folder lists these hashes in excluded.parquet, and hands the list on to every
folder that is made from it or that replaces it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntFlag
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.support.arrays import (
    Array,
    as_one_array,
    hash_integers,
    mark_run_starts,
    strings_to_arrow,
)
from defrag.support.files import Checksum, compute_checksum, load_array, open_atomic, save_array
from retrievers.values import hash_keys

#: The numpy type in which content hashes are sorted and compared. Zero bytes stand for no hash.
HASH_DTYPE = np.dtype("S16")
_SCHEMA = pa.schema({"hash": pa.binary(HASH_DTYPE.itemsize), "reason": pa.string()})
_ROWS_PER_GROUP = 1 << 20


class Exclusion(IntFlag):
    """Why a text must not be trained on. One text can have several reasons, each of which is a bit."""

    REMOVED = 1
    CONTAMINATED = 2
    HELD_OUT = 4

    @property
    def words(self) -> str:
        """The words for one reason, as excluded.parquet and messages spell it."""
        return str(self.name).lower().replace("_", " ")


NO_REASON = Exclusion(0)
ANY_REASON = ~NO_REASON


def hashes_to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """Return an Arrow column of content hashes as an array of HASH_DTYPE, with zeros for its nulls."""
    values = as_one_array(column)
    if len(values) == 0:
        return np.zeros(0, HASH_DTYPE)
    validity, data = values.buffers()
    hashes = np.frombuffer(data, HASH_DTYPE, len(values), values.offset * HASH_DTYPE.itemsize)
    if values.null_count == 0:
        return hashes
    is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")
    return np.where(is_valid[values.offset :][: len(values)], hashes, b"")


def hash_texts_with_ids(content_hashes: pa.Array | pa.ChunkedArray, ids: Sequence[Any]) -> Array:
    """Return one 64-bit hash for each record, of its content hash together with its id."""
    first_halves = hashes_to_numpy(content_hashes).view("<u8")[::2]
    return np.asarray(first_halves ^ hash_integers(hash_keys(ids)))


@dataclass(frozen=True, eq=False)
class Exclusions:
    """A set of excluded texts, with the reasons for each."""

    #: The distinct content hashes, in ascending order.
    hashes: Array
    #: The bits of `Exclusion` that apply to each hash.
    reasons: Array
    #: If this is set, the arrays are mapped from files in this folder, and tasks are sent only that.
    folder: Path | None = None

    @classmethod
    def of(cls, hashes: Array, reason: Exclusion) -> "Exclusions":
        """Return the set of these hashes, which may repeat or be missing, all with one reason."""
        distinct = np.unique(hashes[hashes != b""])
        return cls(distinct, np.full(len(distinct), reason, np.uint8))

    @classmethod
    def union(cls, parts: Iterable["Exclusions"]) -> "Exclusions":
        """Return every text of these sets, with all the reasons that they give for it."""
        filled = [part for part in parts if len(part) > 0]
        if len(filled) == 0:
            return cls(np.zeros(0, HASH_DTYPE), np.zeros(0, np.uint8))
        if len(filled) == 1:
            return filled[0]
        hashes = np.concatenate([part.hashes for part in filled])
        reasons = np.concatenate([part.reasons for part in filled])
        order = np.argsort(hashes, kind="stable")  # This sort is quick on runs that are in order.
        hashes = hashes[order]
        first_rows = np.flatnonzero(mark_run_starts(hashes))
        return cls(hashes[first_rows], np.bitwise_or.reduceat(reasons[order], first_rows))

    def __len__(self) -> int:
        return len(self.hashes)

    def only(self, wanted: Exclusion) -> "Exclusions":
        """Return the texts that have one of the `wanted` reasons, without their other reasons."""
        reasons = self.reasons & np.uint8(wanted)
        return Exclusions(self.hashes[reasons > 0], reasons[reasons > 0])

    def look_up(self, hashes: Array) -> Array:
        """Return the bits of `Exclusion` for each of these hashes, or 0 if it is not excluded."""
        if len(self) == 0:
            return np.zeros(len(hashes), np.uint8)
        positions = np.minimum(self.hashes.searchsorted(hashes), len(self) - 1)
        return np.asarray(self.reasons[positions] * (self.hashes[positions] == hashes))

    # The file in a packed folder

    @classmethod
    def read(cls, path: Path) -> "Exclusions":
        """Read a folder's excluded.parquet."""
        parts = []
        with pq.ParquetFile(path, read_dictionary=["reason"]) as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group, use_threads=False)
                reason = Exclusion[rows["reason"][0].as_py().upper().replace(" ", "_")]
                hashes = hashes_to_numpy(rows["hash"])
                parts.append(cls(hashes, np.full(len(hashes), reason, np.uint8)))
        return cls.union(parts)

    def write(self, path: Path) -> Checksum:
        """Write excluded.parquet. Each row group has hashes of one reason, in ascending order."""
        with open_atomic(path) as file, pq.ParquetWriter(file, _SCHEMA) as writer:
            for reason in Exclusion:
                hashes = self.only(reason).hashes
                for start in range(0, len(hashes), _ROWS_PER_GROUP):
                    group = hashes[start : start + _ROWS_PER_GROUP]
                    buffers = [None, pa.py_buffer(group.view(np.uint8))]
                    hash_column = pa.Array.from_buffers(_SCHEMA.types[0], len(group), buffers)
                    reason_column = pa.repeat(strings_to_arrow([reason.words])[0], len(group)).cast(
                        pa.string()
                    )
                    writer.write_table(pa.table([hash_column, reason_column], schema=_SCHEMA))
        return compute_checksum(path)

    # Sending the set to tasks

    def share_through(self, folder: Path) -> "Exclusions":
        """Save the set in a work folder, and return a copy that each task maps from there."""
        folder.mkdir(parents=True, exist_ok=True)
        save_array(folder / "hashes.npy", self.hashes)
        save_array(folder / "reasons.npy", self.reasons)
        return _map_exclusions(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.folder is None:
            return Exclusions, (self.hashes, self.reasons)
        return _map_exclusions, (self.folder,)


def _map_exclusions(folder: Path) -> Exclusions:
    return Exclusions(load_array(folder / "hashes.npy"), load_array(folder / "reasons.npy"), folder)
