"""The token store: blocks in input order, on disk or in memory. It finds documents by their numbers.

A block is an Arrow table of documents: their tokens, their origin, and the fields asked for.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import ID, Buffer, Field
from defrag.documents.table import Ledger
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    as_one_array,
    numbers_to_arrow,
    offsets_of,
    rows_by_value,
)
from defrag.support.files import SEAL_BYTES, seal
from retrievers.values import FieldType

_INDEX_COLUMNS = ("source", "number", "first_doc", "first_line", "input")


class BlockSummary(TypedDict):
    #: Of its records and tokens. None of the tokens is placed yet.
    ledger: Ledger
    #: The tokens that are to be placed.
    tokens: int
    #: For fine-tuning examples, the chunk size that they were fitted to.
    fitted_to: int | None
    #: The type in each field's column, or None if no record has a value.
    fields: dict[str, FieldType | None]
    is_repacked: bool
    has_ids: bool
    #: For each thing that the user should know: of how many records, and the first one's file and line.
    notices: dict[str, tuple[int, str, int]]
    #: The options and fields by which it set records aside or truncated them, if it did.
    allowed_by: list[str]
    first_file: str
    input_bytes: int
    line_count: int
    #: Under --where: those of its fields that some record has, and the first record's own.
    filtered_by: NotRequired[list[str]]
    field_names: NotRequired[list[str]]


class Block:
    def __init__(self, table: Any, summary: BlockSummary) -> None:
        self.table, self.summary = table, summary

    @classmethod
    def open(cls, path: Path, prefetch: bool = False) -> "Block":
        """`prefetch` has the disk read all of it at once, and else only the pages that are touched."""
        with pa.memory_map(str(path)) as mapped:
            # Arrow prefetches whatever is "read" from a map.
            size = mapped.size() - SEAL_BYTES
            start = mapped.read_buffer(size if prefetch else 1)
        table = pa.ipc.open_file(pa.foreign_buffer(start.address, size, start)).read_all()
        return cls(table, json.loads(table.schema.metadata[b"summary"]))

    def save(self, path: Path) -> None:
        table = self.table.replace_schema_metadata({"summary": json.dumps(self.summary)})
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        seal(path, sink.getvalue())

    def with_fields(self, columns: Mapping[Field, Any]) -> "Block":
        table, types = self.table, dict(self.summary["fields"])
        for field, column in columns.items():
            table = table.append_column(field.column, column)
            types[field.column] = field.type_of(column)
        return Block(table, self.summary | {"fields": types})

    def flat(self, column: str) -> Array:
        """The "tokens" or the "targets" of all rows, end to end."""
        return arrow_to_numpy(as_one_array(self.table[column]).values)

    @cached_property
    def offsets(self) -> Array:
        if not len(self.table):
            return offsets_of([])
        return arrow_to_numpy(as_one_array(self.table["tokens"]).offsets)

    def origins(self) -> Array:
        """For each row, its source's entry in the manifest's inputs, counted from the first."""
        if "origin" not in self.table.column_names:
            return np.zeros(len(self.table), np.int64)
        return arrow_to_numpy(self.table["origin"])

    def values(self, field: Field, rows: Array) -> list[Any]:
        return field.restored(self.table[field.column].take(numbers_to_arrow(rows)))


def index_of(blocks: Sequence[BlockSummary]) -> Array:
    index = np.zeros(len(blocks), [(name, np.int64) for name in _INDEX_COLUMNS])
    index["first_doc"] = offsets_of([block["ledger"]["records"] for block in blocks])[:-1]
    return index


@dataclass(frozen=True, eq=False)
class Store:
    #: A row for each block.
    index: Array
    #: Gives the block at a position.
    block: Callable[[int], Block]
    pieces: Sequence[bytes]

    def locate(self, docs: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that holds some of `docs`: its position, their places in `docs`, their rows."""
        first_docs = self.index["first_doc"]
        for position, places in rows_by_value(np.searchsorted(first_docs, docs, "right") - 1):
            yield position, places, docs[places] - first_docs[position]

    def filled(self, positions: Iterable[int]) -> Array:
        """The numbers of these blocks' documents that have tokens."""
        rows = ((p, np.flatnonzero(np.diff(self.block(p).offsets))) for p in positions)
        return np.concatenate([self.index["first_doc"][p] + own for p, own in rows])

    def buffer(self, docs: Array, fields: Sequence[Field] = ()) -> Buffer:
        """`docs` must ascend. With any fields come their ids."""
        arrays, targets = list[Array](), list[Array]()
        array_of, starts, sizes = np.zeros((3, len(docs)), np.int64)
        found: dict[Field, list[Any]] = {field: [] for field in (*fields, ID) if fields}
        for position, at, rows in self.locate(docs):
            block, array_of[at] = self.block(position), len(arrays)
            arrays.append(block.flat("tokens"))
            if block.summary["fitted_to"]:
                targets.append(block.flat("targets"))
            starts[at] = block.offsets[rows]
            sizes[at] = block.offsets[rows + 1] - starts[at]
            for field, own in found.items():
                own += block.values(field, rows)
        metadata = {field.name: own for field, own in found.items()}
        return Buffer(arrays, array_of, starts, sizes, docs, self.pieces, metadata, targets or None)
