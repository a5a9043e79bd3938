"""The table of the records that were not chosen."""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from .._support.files import atomic
from .manifest import LEFT_OUT, file_of
from .reader import StoredFolder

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
