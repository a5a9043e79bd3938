"""From a document to its chunks, and from a chunk to its source files and lines."""

from typing import Annotated, Any, NotRequired, TypedDict

from .._core.errors import DefragError
from .._core.manifest import Manifest, shard_count, shard_file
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
    id: Annotated[str | None, "The record's own id."]
    file: Annotated[str, "The input that it came from."]
    line: Annotated[int, "Its line or row there, from 1."]
    within: NotRequired[Annotated[str, "Its value of --within."]]
    source: NotRequired[Annotated[int, "Its folder in a blend."]]


def chunk_spans(folder: StoredFolder, chunk: int) -> list[Span]:
    shard, row = folder.locate(chunk)
    return _located(shard.table[shard.starts[row] : shard.starts[row + 1]], folder.manifest)


def document_spans(folder: StoredFolder, column: str, wanted: int | str) -> list[Span]:
    import pyarrow.compute as pc  # slow to import, and seldom needed

    found = []
    for number in range(shard_count(folder.layout)):
        path = folder.location / shard_file("spans", number)
        if pc.any(matches := pc.equal(read_spans(path, [column])[column], wanted)).as_py():
            found += _located(read_spans(path).filter(matches), folder.manifest)
    if not found:
        causes = "it is unknown, empty, or was left out"
        raise DefragError(f"no chunk holds {column} {wanted}: {causes}")
    return sorted(found, key=lambda span: (span.get("source", 0), span["doc"], span["start"]))


def _located(table: Any, manifest: Manifest) -> list[Span]:
    """The rows, with each one's file in place of its input's number."""
    rows = table.to_pylist()
    for row in rows:
        source = manifest["inputs"][row.pop("input")]
        by_id = "id_prefix" in source and row["id"] is not None
        row["file"] = source["id_prefix"] + row["id"] if by_id else source["name"]
    return list(rows)
