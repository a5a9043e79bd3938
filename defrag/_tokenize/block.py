"""Blocks of documents as Arrow tables: their tokens, their origin, and the fields asked for.

The token store has one file a block of input, mapped into memory when it is read.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from .._documents.buffer import OWN_ID, Buffer
from .._documents.kept import PREFIX, FieldType, type_of
from .._documents.ledger import Ledger, summed
from .._plan.counts import total
from .._read.columns import field_values, record_at
from .._read.rows import TOO_LARGE, BadRecord, Rows
from .._support import arrow
from .._support.arrays import Array, offsets_of, rows_by_value
from .._support.errors import DefragError
from .._support.sealed import SEAL_BYTES, seal
from .documents import Documents

# As JSON. A kept field is stored again with each of a document's spans.
MAX_FIELD, MAX_KEPT = 4 << 20, 32 << 10
_as_json = json.JSONEncoder(default=str).encode
_INDEX_COLUMNS = ("source", "number", "first_doc", "first_line", "input")
INDEX_DTYPE = np.dtype([(name, np.int64) for name in _INDEX_COLUMNS])


class BlockSummary(TypedDict):
    #: Of its records and tokens. None of the tokens is placed yet.
    ledger: Ledger
    #: The tokens that are to be placed.
    tokens: int
    #: For fine-tuning examples, the chunk size that they were fitted to.
    fitted_to: int | None
    #: The stored fields, with None for one in which no record has a value.
    fields: dict[str, FieldType | None]
    is_repacked: bool
    has_ids: bool
    #: For each thing that the user should know: of how many records, and the first one's file and line.
    notices: dict[str, tuple[int, str, int]]
    #: The options by which it set records aside or truncated them, if it did.
    allowed_by: list[str]
    first_file: str
    input_bytes: int
    line_count: int


class Block:
    def __init__(self, table: Any, summary: BlockSummary) -> None:
        self.table, self.summary = table, summary

    @classmethod
    def of(
        cls,
        rows: Rows,
        documents: Documents,
        ids: list[str | None],
        size: int,
        allowed_by: list[str],
    ) -> "Block":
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
            entries = [
                _set_aside(rows, i, ids[i], bad[i]) if i in bad else None for i in range(len(ids))
            ]
            columns["set aside"] = arrow.from_strings(entries)
        summary = BlockSummary(
            ledger=_ledger(documents),
            tokens=int(documents.lengths.sum()),
            fitted_to=None if targets is None else size,
            fields={},
            is_repacked=rows.is_packed,
            has_ids=any(ids),
            notices={
                notice: (len(own), rows.file_of(min(own)), int(rows.lines[min(own)]))
                for notice, found in documents.notices.items()
                if (own := [row for row in found if row not in documents.bad])
            },
            allowed_by=allowed_by if documents.bad or np.any(documents.truncated) else [],
            first_file=rows.files if isinstance(rows.files, str) else "".join(rows.files[:1]),
            input_bytes=rows.input_bytes,
            line_count=rows.line_count,
        )
        return cls(pa.table(columns), summary)

    @classmethod
    def open(cls, path: Path) -> "Block":
        with pa.memory_map(str(path)) as mapped:
            table = pa.ipc.open_file(mapped.read_buffer(mapped.size() - SEAL_BYTES)).read_all()
        return cls(table, json.loads(table.schema.metadata[b"summary"]))

    def save(self, path: Path) -> None:
        table = self.table.replace_schema_metadata({"summary": json.dumps(self.summary)})
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        seal(path, sink.getvalue())

    def with_fields(
        self, rows: Rows, names: Iterable[str], in_spans: Sequence[str] = ()
    ) -> "Block":
        table, fields = self.table, dict(self.summary["fields"])
        for name in names:
            values = field_values(rows, name)
            texts, most = list(map(_as_json, values)), MAX_KEPT if name in in_spans else MAX_FIELD
            for row in (row for row, text in enumerate(texts) if len(text) > most):
                raise DefragError(
                    f"{rows.place(row)}: field {name!r} is over the limit of {most >> 10:,} KB"
                )
            stored = arrow.from_strings(texts)
            table, fields[name] = table.append_column(PREFIX + name, stored), type_of(values)
        return Block(table, self.summary | {"fields": fields})

    def flat(self, column: str) -> Array:
        """The "tokens" or the "targets" of all rows, end to end."""
        return arrow.to_numbers(arrow.whole(self.table[column]).values)

    @cached_property
    def offsets(self) -> Array:
        if not len(self.table):
            return offsets_of([])
        return arrow.to_numbers(arrow.whole(self.table["tokens"]).offsets)

    def documents(self, pieces: Sequence[bytes], fields: Sequence[str]) -> Buffer:
        """Those that have tokens, numbered by their rows."""
        (rows,) = np.nonzero(np.diff(self.offsets))
        return buffer_of([(self, rows)] if len(rows) else [], rows, pieces, fields)

    def values(self, name: str, rows: Array) -> list[Any]:
        column = arrow.whole(self.table["id" if name == OWN_ID else PREFIX + name])
        stored: list[Any] = column.take(arrow.from_numbers(rows)).to_pylist()
        return stored if name == OWN_ID else [_compact(json.loads(text)) for text in stored]


def buffer_of(
    parts: Iterable[tuple[Block, Array]], docs: Array, pieces: Sequence[bytes], names: Sequence[str]
) -> Buffer:
    """These rows of these blocks, which are the documents `docs`. With any fields come their ids."""
    arrays, targets, starts, ends = [], [], [], []
    metadata: dict[str, list[Any]] = {name: [] for name in (*names, OWN_ID) if names}
    for block, rows in parts:
        arrays.append(block.flat("tokens"))
        if block.summary["fitted_to"]:
            targets.append(block.flat("targets"))
        starts.append(block.offsets[rows])
        ends.append(block.offsets[rows + 1])
        for name, values in metadata.items():
            values += block.values(name, rows)
    array_of = np.repeat(np.arange(len(arrays)), list(map(len, starts)))
    first, stop = (np.concatenate([docs[:0], *edges]) for edges in (starts, ends))
    return Buffer(arrays, array_of, first, stop - first, docs, pieces, metadata, targets or None)


def _ledger(documents: Documents) -> Ledger:
    lengths, problems = documents.lengths, documents.bad.values()
    truncated = np.zeros(0) if documents.truncated is None else documents.truncated
    left_out = total({problem.reason: problem.tokens} for problem in problems)
    left_out += Counter(truncated=int(truncated.sum()))
    return summed([]) | {
        "records": len(lengths),
        "empty_documents": int((lengths == 0).sum()) - len(problems),
        "records_set_aside": Counter(problem.reason for problem in problems),
        "examples_truncated": int(np.count_nonzero(truncated)),
        "examples_with_control_tokens": documents.control_tokens,
        "tokens_in": int(lengths.sum()) + left_out.total(),
        "tokens_left_out": left_out,
    }


def _set_aside(rows: Rows, row: int, name: str | None, problem: BadRecord) -> str:
    """The part of its entry in the set-aside file that is known here."""
    record = None if problem.cause == TOO_LARGE or rows.is_packed else record_at(rows, row)
    entry = {
        "file": rows.file_of(row),
        "id": name,
        "reason": problem.reason,
        "cause": problem.cause,
    }
    shown = record.raw if isinstance(record, BadRecord) else record
    return json.dumps(entry | {"record": shown}, default=str)


def _compact(value: Any) -> Any:
    """As a list, an embedding would take eight times the memory."""
    is_vector = isinstance(value, list) and len(value) > 16 and all(type(v) is float for v in value)
    is_vector = is_vector and not all(v.is_integer() for v in value)  # those may be ids
    return np.array(value, np.float32) if is_vector else value


def block_path(folder: Path, source: int, number: int) -> Path:
    return folder / f"{source}-{number}.arrow"


class Store:
    """Finds documents by their numbers. `index` has one row a block, in input order."""

    def __init__(self, folder: Path, index: Array) -> None:
        self.folder, self.index = folder, index

    def block(self, position: int) -> Block:
        entry = self.index[position]
        return Block.open(block_path(self.folder, entry["source"], entry["number"]))

    def locate(self, docs: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that holds some of `docs`: its position, their places in `docs`, their rows."""
        first_docs = self.index["first_doc"]
        for position, places in rows_by_value(np.searchsorted(first_docs, docs, "right") - 1):
            yield position, places, docs[places] - first_docs[position]

    def docs(self, positions: Sequence[int]) -> Array:
        """The numbers of these blocks' documents, without the empty ones."""
        first_docs = self.index["first_doc"]
        filled = ((p, np.flatnonzero(np.diff(self.block(p).offsets))) for p in positions)
        return np.concatenate([first_docs[p] + rows for p, rows in filled])

    def buffer(self, docs: Array, pieces: Sequence[bytes], fields: Sequence[str]) -> Buffer:
        """`docs` must ascend."""
        parts = ((self.block(position), rows) for position, _, rows in self.locate(docs))
        return buffer_of(parts, docs, pieces, fields)
