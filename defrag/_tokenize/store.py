"""The token store: one Arrow file a block of input, mapped into memory when it is read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .. import _arrow
from .._arrays import Array, offsets_of, rows_by_value
from .._errors import DefragError
from .._files import atomic
from .._plan.buffer import Buffer
from .._read.fields import Layout, document_ids, record_at
from .._read.rows import TOO_LARGE, BadRecord, Rows
from .documents import Documents

INDEX_DTYPE = np.dtype(
    [(name, np.int64) for name in ("source", "number", "first_doc", "first_line")]
)


def block_path(folder: Path, source: int, number: int) -> Path:
    return folder / f"{source}-{number}.arrow"


def write_block(
    path: Path,
    rows: Rows,
    documents: Documents,
    layout: Layout,
    fields: Mapping[str, list[Any]],
    summary: Mapping[str, Any],
) -> None:
    """Store the documents, where they came from, and the fields that later steps ask for."""
    columns = {
        "tokens": _arrow.from_lists(documents.tokens, documents.offsets),
        "id": _arrow.from_strings(document_ids(rows, layout)),
        "line": _arrow.from_numbers(np.asarray(rows.lines, np.int64)),
    }
    if documents.targets is not None:
        columns["targets"] = _arrow.from_lists(documents.targets.view(np.uint8), documents.offsets)
    if documents.bad:
        entries = [
            _set_aside(rows, row, documents.bad[row]) if row in documents.bad else None
            for row in range(len(rows.lines))
        ]
        columns["set aside"] = _arrow.from_strings(entries)
    for name, values in fields.items():
        columns[f"field:{name}"] = _arrow.from_strings([json.dumps(v, default=str) for v in values])
    table = pa.table(columns, metadata={"summary": json.dumps(summary)})
    with atomic(path) as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def _set_aside(rows: Rows, row: int, problem: BadRecord) -> str:
    """The part of its entry in the set-aside file that is known here."""
    record = None if problem.cause == TOO_LARGE else record_at(rows, row)
    file = rows.files if isinstance(rows.files, str) else rows.files[row]
    entry = {"file": file, "reason": problem.reason, "cause": problem.cause}
    return json.dumps(
        entry | {"record": record.raw if isinstance(record, BadRecord) else record}, default=str
    )


class Block:
    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as mapped:
            self.table = pa.ipc.open_file(mapped).read_all()

    @property
    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.table.schema.metadata[b"summary"]))

    @cached_property
    def tokens(self) -> Array:
        return _arrow.to_numbers(_arrow.whole(self.table["tokens"]).values)

    @cached_property
    def targets(self) -> Array:
        return _arrow.to_numbers(_arrow.whole(self.table["targets"]).values)

    @cached_property
    def offsets(self) -> Array:
        if not len(self.table):
            return offsets_of([])
        return _arrow.to_numbers(_arrow.whole(self.table["tokens"]).offsets)

    def values(self, name: str, rows: Array) -> list[Any]:
        stored = _arrow.whole(self.table[f"field:{name}"])
        return [_compact(json.loads(stored[row].as_py())) for row in rows.tolist()]


def _compact(value: Any) -> Any:
    """As a list, an embedding would take eight times the memory."""
    is_vector = isinstance(value, list) and len(value) > 16 and all(type(v) is float for v in value)
    return np.array(value, np.float32) if is_vector else value


class Store:
    """Finds documents by their numbers. `index` has one row a block, in input order."""

    def __init__(self, folder: Path, index: Array) -> None:
        self.folder, self.index = folder, index

    def block(self, position: int) -> Block:
        entry = self.index[position]
        path = block_path(self.folder, entry["source"], entry["number"])
        try:
            return Block(path)
        except pa.ArrowInvalid as error:
            raise DefragError(f"{path} is damaged; start again with --overwrite") from error

    def locate(self, docs: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that holds some of `docs`: its position, their places in `docs`, their rows."""
        first_docs = self.index["first_doc"]
        for position, places in rows_by_value(np.searchsorted(first_docs, docs, "right") - 1):
            yield position, places, docs[places] - first_docs[position]

    def docs(self, positions: Sequence[int]) -> Array:
        """The numbers of these blocks' documents, without the empty ones."""
        first_docs = self.index["first_doc"]
        return np.concatenate(
            [first_docs[p] + np.flatnonzero(np.diff(self.block(p).offsets)) for p in positions]
        )

    def buffer(
        self, docs: Array, pieces: Sequence[bytes] | None, fields: Sequence[str] = ()
    ) -> Buffer:
        """`docs` must ascend."""
        arrays: list[Array] = []
        metadata: dict[str, list[Any]] = {name: [] for name in fields}
        array_of, starts, lengths = np.zeros((3, len(docs)), np.int64)
        for position, places, rows in self.locate(docs):
            block = self.block(position)
            array_of[places], starts[places] = len(arrays), block.offsets[rows]
            lengths[places] = block.offsets[rows + 1] - block.offsets[rows]
            arrays.append(block.tokens)
            for name, values in metadata.items():
                values += block.values(name, rows)
        return Buffer(arrays, array_of, starts, lengths, docs, pieces, metadata)
