"""The table of the records that were not chosen.

From a document to its chunks, and from a chunk to its source files and lines.
"""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.documents.buffer import kept_values
from defrag.folder.manifest import (
    LEFT_OUT,
    Manifest,
    file_of,
    shard_count,
    shard_file,
    source_names,
)
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import read_spans
from defrag.support.arrays import Array, numbers_to_arrow
from defrag.support.errors import DefragError, log
from defrag.support.files import atomic

_TEXT, _NUMBER = pa.string(), pa.int64()
LEFT_OUT_SCHEMA = pa.schema(
    {
        "doc": _NUMBER, "id": _TEXT, "input": _NUMBER, "line": _NUMBER, "tokens": _NUMBER, "reason": _TEXT,
        "matched_doc": _NUMBER, "matched_file": _TEXT, "matched_line": _NUMBER, "matched_words": _TEXT,
    }
)  # fmt: skip


class LeftOut(TypedDict):
    doc: Annotated[int, "The record's position in the input, from 0."]
    id: Annotated[str | None, "Its own id."]
    file: Annotated[str, "The input that it came from."]
    line: Annotated[int, "Its line or row there, from 1."]
    tokens: Annotated[int, "Its tokens; 0 if a filter spared counting them."]
    reason: Annotated[str, "As in the ledger."]
    matched_doc: Annotated[int | None, "For a duplicate, the earlier document that it matches."]
    matched_file: Annotated[str | None, "If it is contaminated: the evaluation file,"]
    matched_line: Annotated[int | None, "the item's line there,"]
    matched_words: Annotated[str | None, "and its own words that matched."]


def left_out_batches(folder: StoredFolder, columns: list[str] | None = None) -> Iterator[Any]:
    if LEFT_OUT in folder.manifest["files"]:
        with pq.ParquetFile(folder.checked_file(LEFT_OUT)) as table:
            yield from table.iter_batches(columns=columns)


def left_out_among(folder: StoredFolder, column: str, wanted: Set[Any]) -> list[LeftOut]:
    found = []
    for batch in left_out_batches(folder):
        is_wanted = [value in wanted for value in batch[column].to_pylist()]
        for row in batch.filter(pa.array(is_wanted, pa.bool_())).to_pylist():
            source = folder.manifest["inputs"][row.pop("input")]
            found.append(row | {"file": file_of(source, row["id"])})
    return found


def why(row: LeftOut) -> str:
    if row["matched_doc"] is not None:
        return f"{row['reason']} of doc {row['matched_doc']}"
    matched = ": it holds line {matched_line} of {matched_file}: {matched_words}".format_map(row)
    return row["reason"] + (matched if row["matched_file"] else "")


def purge(folder: StoredFolder, ids: Set[str], docs: Set[int], path: Path) -> list[dict[str, Any]]:
    """Write it without what it says of these records, and give their rows as they were."""
    found = []
    with (
        atomic(path) as file,
        pq.ParquetWriter(file, LEFT_OUT_SCHEMA, compression="zstd") as writer,
    ):
        for rows in (batch.to_pylist() for batch in left_out_batches(folder)):
            for row in (row for row in rows if row["id"] in ids or row["doc"] in docs):
                found.append(dict(row))
                row.update(id=None, matched_words=None)
            writer.write_table(pa.Table.from_pylist(rows, LEFT_OUT_SCHEMA))
    return found


class Span(TypedDict):
    chunk: Annotated[int, "The chunk's number."]
    offset: Annotated[int, "The fragment's place in the chunk."]
    length: Annotated[int, "Its tokens."]
    doc: Annotated[int, "Its record's position in the input, from 0."]
    start: Annotated[int, "Its place in the document's tokens."]
    doc_length: Annotated[int, "The document's tokens."]
    group: Annotated[int, "From 0 in each chunk."]
    score: Annotated[float, "The best with an earlier fragment of its group; 0 for the first."]
    border: NotRequired[Annotated[float, "For a first: with the group before, if neighbours."]]
    fit: NotRequired[Annotated[float, "Share of its group that is near it; 0 if alone."]]
    repeat: NotRequired[Annotated[int, "With --max-repeats, its pass over its document, from 0."]]
    id: Annotated[str | None, "The record's own id."]
    file: Annotated[str, "The input that it came from."]
    line: Annotated[int, "Its line or row there, from 1."]
    within: NotRequired[Annotated[str, "Its value of --within."]]
    source: NotRequired[Annotated[int, "Its folder in a blend."]]
    source_name: NotRequired[Annotated[str, "That folder's name."]]
    fields: NotRequired[Annotated[dict[str, object], "Its values of --keep-field."]]


def chunk_spans(folder: StoredFolder, chunk: int) -> list[Span]:
    folder.locate(chunk)  # which refuses a wrong number
    number, row = divmod(chunk, folder.layout["chunks_per_shard"])
    shard = folder.shard(number)
    return _located(shard.table[shard.starts[row] : shard.starts[row + 1]], folder.manifest)


def document_spans(folder: StoredFolder, column: str, wanted: list[Any]) -> list[Span]:
    found, sought = [], set(wanted)
    for number in range(shard_count(folder.layout)):
        path = folder.checked_file(shard_file("spans", number))
        if len(rows := rows_among(read_spans(path, [column])[column], sought)):
            found += _located(read_spans(path).take(numbers_to_arrow(rows)), folder.manifest)
    folder.refuse_replaced()
    held = {span.get(column) for span in found}
    listed: list[Any] = left_out_among(folder, column, sought - held) if sought - held else []
    held |= {row[column] for row in listed}
    if missing := ", ".join(str(one) for one in wanted if one not in held):
        problem = f"no chunk holds {column} {missing}: it is unknown, empty, or was left out"
        if not held:
            raise DefragError(problem)
        log.warning("%s", problem)
    return sorted(
        found,
        key=lambda span: (span.get("source", 0), span["doc"], span.get("repeat", 0), span["start"]),
    )


def rows_among(column: Any, wanted: Set[Any]) -> Array:
    return np.flatnonzero([value in wanted for value in column.to_pylist()])


def _located(table: Any, manifest: Manifest) -> list[Span]:
    """The rows, with each one's file in place of its input's number."""
    fields, names = kept_values(table), source_names(manifest)
    rows = table.select([name for name in table.column_names if ":" not in name]).to_pylist()
    for number, row in enumerate(rows):
        row["file"] = file_of(manifest["inputs"][row.pop("input")], row["id"])
        if fields:
            row["fields"] = {name: values[number] for name, values in fields.items()}
        if names:
            row["source_name"] = names[row["source"]]
    return list(rows)
