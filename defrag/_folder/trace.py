"""From a document to its chunks, and from a chunk to its source files and lines."""

from collections.abc import Set
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np

from .._documents.fields import kept_values
from .._support import arrow
from .._support.arrays import Array
from .._support.errors import DefragError, log
from .left_out import left_out_among
from .manifest import Manifest, file_of, shard_count, shard_file, source_names
from .reader import StoredFolder
from .shards import read_spans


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
            found += _located(read_spans(path).take(arrow.from_numbers(rows)), folder.manifest)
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
