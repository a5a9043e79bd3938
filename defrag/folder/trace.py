"""Trace records through a packed folder: which chunks hold them, or why they were left out.

The spans files lead from a document to its chunks, and from a chunk to the input files and lines
of its documents. left-out.parquet has a row for each record that selection dropped, with the
reason. `PackedFolder.trace`, `PackedFolder.left_out` and `remove` use the functions here.
"""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.documents.buffer import read_kept_fields
from defrag.folder.manifest import (
    LEFT_OUT,
    Manifest,
    count_shards,
    get_record_file,
    list_source_names,
    shard_file_name,
)
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import FRAME_COLUMN, HASH_TYPE, read_spans
from defrag.support.arrays import Array, numbers_to_arrow
from defrag.support.errors import DefragError, log
from defrag.support.files import open_atomic

#: The columns of left-out.parquet. Files of older releases lack the content hash.
LEFT_OUT_SCHEMA = pa.schema(
    {
        "doc": pa.int64(),
        "id": pa.string(),
        "input": pa.int64(),
        "line": pa.int64(),
        "tokens": pa.int64(),
        "reason": pa.string(),
        "matched_doc": pa.int64(),
        "matched_file": pa.string(),
        "matched_line": pa.int64(),
        "matched_words": pa.string(),
        "hash": HASH_TYPE,
    }
)


class Span(TypedDict):
    """Where a fragment (a document, or a piece of one) lies in a chunk, and where it came from."""

    chunk: Annotated[int, "The fragment lies in the chunk with this number."]
    offset: Annotated[int, "The fragment begins at this position in the chunk."]
    length: Annotated[int, "The fragment has this many tokens."]
    doc: Annotated[int, "This is the record's position in the input, counted from 0."]
    start: Annotated[int, "The fragment begins at this position in the document's tokens."]
    doc_length: Annotated[int, "The whole document has this many tokens."]
    group: Annotated[
        int, "The fragment is in this group of related documents, counted from 0 in each chunk."
    ]
    score: Annotated[
        float,
        "This is the fragment's best retrieval score with an earlier fragment of its group. "
        "It is 0 for a group's first fragment.",
    ]
    border: NotRequired[
        Annotated[
            float,
            "For a group's first fragment, this is the best retrieval score between that group "
            "and the one before it, or 0 if the retriever found no neighbours between them.",
        ]
    ]
    fit: NotRequired[
        Annotated[
            float,
            "This share of the group's other fragments is closely related to this one. It is 0 "
            "for a fragment that is alone in its group.",
        ]
    ]
    repeat: NotRequired[
        Annotated[
            int,
            "With --epochs or --max-repeats, this is the pass over the data that the fragment "
            "belongs to, counted from 0.",
        ]
    ]
    added: NotRequired[
        Annotated[int, "This many of the fragment's tokens were added by --repo-format or --fim."]
    ]
    opening: NotRequired[
        Annotated[
            int,
            "With --repo-format, this many of the fragment's first tokens are the repository's "
            "header.",
        ]
    ]
    id: Annotated[str | None, "This is the id that the input gave the record."]
    file: Annotated[str, "The record came from this input file."]
    line: Annotated[int, "The record is in this line or row of its file, counted from 1."]
    within: NotRequired[Annotated[str | None, "This is the record's value of --within, if any."]]
    source: NotRequired[
        Annotated[
            int, "In a blend of several folders, the chunk came from the folder with this number."
        ]
    ]
    source_name: NotRequired[Annotated[str, "In a blend, this is the name of the source folder."]]
    fields: NotRequired[
        Annotated[dict[str, object], "These are the record's values of the --keep-field fields."]
    ]


class LeftOut(TypedDict):
    """A record that `pack` dropped, with the reason."""

    doc: Annotated[int, "This is the record's position in the input, counted from 0."]
    id: Annotated[str | None, "This is the id that the input gave the record."]
    file: Annotated[str, "The record came from this input file."]
    line: Annotated[int, "The record is in this line or row of its file, counted from 1."]
    tokens: Annotated[int, "The record has this many tokens, or 0 if it was never tokenized."]
    reason: Annotated[str, "The record was dropped for this reason, as the ledger names it."]
    matched_doc: Annotated[
        int | None, "For a duplicate, this is the number of the earlier document that it matches."
    ]
    matched_file: Annotated[
        str | None,
        "For a record that --decontaminate dropped, this is the evaluation file that it matches.",
    ]
    matched_line: Annotated[int | None, "The matching item is in this line of the evaluation file."]
    matched_words: Annotated[str | None, "These words of the record matched the evaluation item."]


# The spans of chunks and documents


def trace_chunk(folder: StoredFolder, chunk_number: int) -> list[Span]:
    """Return the spans of one chunk, in order."""
    folder.locate(chunk_number)  # raises DefragError if there is no such chunk
    shard_number, row = divmod(chunk_number, folder.layout["chunks_per_shard"])
    shard = folder.shard(shard_number)
    return _convert_to_spans(
        shard.table[shard.starts[row] : shard.starts[row + 1]], folder.manifest
    )


def trace_documents(folder: StoredFolder, column: str, wanted: list[Any]) -> list[Span]:
    """Return the spans whose `column`, "doc" or "id", has one of the `wanted` values.

    They are sorted by document, and by their place in it. This searches every shard.
    """
    wanted_set = set(wanted)
    spans = []
    for shard_number in range(count_shards(folder.layout)):
        path = folder.get_checked_path(shard_file_name("spans", shard_number))
        rows = find_matching_rows(read_spans(path, [column])[column], wanted_set)
        if len(rows) > 0:
            table = read_spans(path).take(numbers_to_arrow(rows))
            spans += _convert_to_spans(table, folder.manifest)
    folder.check_not_replaced()
    _report_unknown_documents(folder, column, wanted, placed={span.get(column) for span in spans})

    def document_order(span: Span) -> tuple[int, ...]:
        return span.get("source", 0), span["doc"], span.get("repeat", 0), span["start"]

    return sorted(spans, key=document_order)


def find_matching_rows(column: pa.Array | pa.ChunkedArray, wanted: Set[Any]) -> Array:
    """Return the numbers of the rows whose value is one of the `wanted`."""
    return np.flatnonzero([value in wanted for value in column.to_pylist()])


def _report_unknown_documents(
    folder: StoredFolder, column: str, wanted: list[Any], placed: Set[Any]
) -> None:
    """Warn of `wanted` values that are neither `placed` in a chunk nor listed as left out.

    If that is true of all of them, raise DefragError instead.
    """
    known = set(placed)
    unplaced = set(wanted) - known
    if unplaced:
        known.update(row.get(column) for row in find_left_out(folder, column, unplaced))
    unknown = ", ".join(str(value) for value in wanted if value not in known)
    if not unknown:
        return
    problem = (
        f"There is no chunk that holds {column} {unknown}. Such a record is unknown, is empty, or "
        "was left out."
    )
    if not known:
        raise DefragError(problem)
    log.warning("%s", problem)


def _convert_to_spans(table: pa.Table, manifest: Manifest) -> list[Span]:
    """Convert rows of a spans file to what users see, with names for inputs and sources."""
    kept_fields = read_kept_fields(table)
    source_names = list_source_names(manifest)
    # Columns such as "field:url", "tie:repo" and "frame" hold JSON text, and are not shown as they are.
    plain_columns = [
        name for name in table.column_names if ":" not in name and name != FRAME_COLUMN
    ]

    spans: list[Any] = table.select(plain_columns).to_pylist()
    for row, span in enumerate(spans):
        input_entry = manifest["inputs"][span.pop("input")]
        span["file"] = get_record_file(input_entry, span["id"])
        if kept_fields:
            span["fields"] = {name: values[row] for name, values in kept_fields.items()}
        if source_names:
            span["source_name"] = source_names[span["source"]]
    return spans


# The records that were left out


def read_left_out_batches(
    folder: StoredFolder, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of left-out.parquet in batches, or nothing if the folder has no such file."""
    if LEFT_OUT in folder.manifest["files"]:
        with pq.ParquetFile(folder.get_checked_path(LEFT_OUT)) as file:
            yield from file.iter_batches(columns=columns)


def find_left_out(folder: StoredFolder, column: str, wanted: Set[Any]) -> list[LeftOut]:
    """Return the dropped records whose `column`, "doc" or "id", has one of the `wanted` values."""
    shown_columns = [name for name in LEFT_OUT_SCHEMA.names if name != "hash"]
    records = []
    for batch in read_left_out_batches(folder, shown_columns):
        rows = find_matching_rows(batch[column], wanted)
        for record in batch.take(numbers_to_arrow(rows)).to_pylist():
            input_entry = folder.manifest["inputs"][record.pop("input")]
            record["file"] = get_record_file(input_entry, record["id"])
            records.append(record)
    return records


def describe_drop_reason(record: LeftOut) -> str:
    """Return why a record was dropped, with the document or evaluation item that it matched."""
    reason = record["reason"]
    if record["matched_doc"] is not None:
        return f"{reason} of doc {record['matched_doc']}"
    if record["matched_file"]:
        item = f"line {record['matched_line']} of {record['matched_file']}"
        return f"{reason}, because it matches {item} in these words: {record['matched_words']}"
    return reason


def purge_left_out(folder: StoredFolder, docs: Set[int], destination: Path) -> None:
    """Copy left-out.parquet to `destination`, without the ids and quoted words of these records.

    Their rows stay, with their content hashes.
    """
    with (
        open_atomic(destination) as file,
        pq.ParquetWriter(file, LEFT_OUT_SCHEMA, compression="zstd") as writer,
    ):
        for batch in read_left_out_batches(folder):
            rows = batch.to_pylist()
            for row in rows:
                if row["doc"] in docs:
                    row["id"] = None
                    row["matched_words"] = None
            # A column that the old file lacks is filled with nulls.
            writer.write_table(pa.Table.from_pylist(rows, LEFT_OUT_SCHEMA))
