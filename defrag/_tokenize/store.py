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

from retrievers._shared.values import FieldType

from .._documents import ledger
from .._documents.buffer import Buffer
from .._documents.fields import ID, Field
from .._documents.ledger import Ledger
from .._read.rows import TOO_LARGE, BadRecord, Rows
from .._support import arrow
from .._support.arrays import Array, offsets_of, rows_by_value
from .._support.files import SEAL_BYTES, seal
from .documents import Documents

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
    def of(
        cls, rows: Rows, documents: Documents, ids: list[str | None], size: int, options: list[str]
    ) -> "Block":
        """`options` are those by which records may have been set aside or truncated."""
        columns = {
            "tokens": arrow.from_lists(documents.tokens, documents.offsets),
            "id": arrow.from_strings(ids),
            "line": arrow.from_numbers(np.asarray(rows.lines, np.int64)),
        }
        if (targets := documents.targets) is not None:
            columns["targets"] = arrow.from_lists(targets.view(np.uint8), documents.offsets)
        if rows.origins is not None:
            columns["origin"] = arrow.from_numbers(np.asarray(rows.origins, np.int64))
        if bad := documents.bad:
            entries = {row: _set_aside(rows, row, ids[row], bad[row]) for row in sorted(bad)}
            columns["set aside"] = arrow.from_strings(list(map(entries.get, range(len(ids)))))
        lost = np.zeros(0) if documents.truncated is None else documents.truncated
        set_aside = [(problem.reason, problem.tokens) for problem in bad.values()]
        summary = BlockSummary(
            ledger=ledger.of_records(documents.lengths, set_aside, lost, documents.control_tokens),
            tokens=int(documents.lengths.sum()),
            fitted_to=None if targets is None else size,
            fields={},
            is_repacked=rows.is_packed,
            has_ids=any(ids),
            notices={
                notice: (len(own), rows.file_of(min(own)), int(rows.lines[min(own)]))
                for notice, found in (rows.notices | documents.notices).items()
                if (own := [row for row in found if row not in documents.bad])
            },
            allowed_by=options if bad or lost.any() else [],
            first_file=rows.files if isinstance(rows.files, str) else "".join(rows.files[:1]),
            input_bytes=rows.input_bytes,
            line_count=rows.line_count,
        )
        if documents.filtered is not None:
            columns["filtered"] = arrow.from_numbers(documents.filtered)
            summary |= {
                "filtered_by": documents.filtered_by,
                "field_names": rows.field_names()[:30],
            }
        return cls(pa.table(columns), summary)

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
        return arrow.to_numbers(arrow.whole(self.table[column]).values)

    @cached_property
    def offsets(self) -> Array:
        if not len(self.table):
            return offsets_of([])
        return arrow.to_numbers(arrow.whole(self.table["tokens"]).offsets)

    def origins(self) -> Array:
        """For each row, its source's entry in the manifest's inputs, counted from the first."""
        if "origin" not in self.table.column_names:
            return np.zeros(len(self.table), np.int64)
        return arrow.to_numbers(self.table["origin"])

    def values(self, field: Field, rows: Array) -> list[Any]:
        return field.restored(self.table[field.column].take(arrow.from_numbers(rows)))


def _set_aside(rows: Rows, row: int, name: str | None, problem: BadRecord) -> str:
    """The part of its entry in the set-aside file that is known here."""
    record = None if problem.cause.startswith(TOO_LARGE) or rows.is_packed else rows.record_at(row)
    entry = {"file": rows.file_of(row), "id": name, "reason": problem.reason}
    shown = record.raw if isinstance(record, BadRecord) else record
    return json.dumps(entry | {"cause": problem.cause, "record": shown}, default=str)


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
