"""From a document to its chunks, and from a chunk to its source files and lines."""

from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc

from .._errors import DefragError
from .._settings import checked
from .manifest import shard_count, shard_file
from .shards import read_spans

if TYPE_CHECKING:
    from .reader import PackedFolder


def trace(
    folder: "PackedFolder", chunk: int | None, doc: int | None, name: str | None
) -> list[dict[str, Any]]:
    if [chunk, doc, name].count(None) != 2:
        raise DefragError("name one of --id, --doc and --chunk")
    if chunk is not None:
        return [located(span, folder._manifest) for span in folder._checked_chunk(chunk)._details()]
    checked("doc", doc or 0, kind=int, low=0, high=(1 << 63) - 1)
    column, wanted = ("id", str(name)) if doc is None else ("doc", doc)
    found = []
    for number in range(shard_count(folder._manifest)):
        path = folder.path / shard_file("spans", number)
        if pc.any(matches := pc.equal(read_spans(path, [column])[column], wanted)).as_py():
            found += read_spans(path).filter(matches).to_pylist()
    if not found:
        raise DefragError(
            f"no chunk holds {column} {wanted}: it is unknown, empty, or was left out"
        )
    found.sort(key=lambda span: (span.get("source", 0), span["doc"], span["start"]))
    return [located(span, folder._manifest) for span in found]


def located(span: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """A span's row, with its file's name in place of its input's number."""
    row = dict(span)
    source = manifest["inputs"][row.pop("input")]
    by_id = "id_prefix" in source and row["id"] is not None
    return row | {"file": source["id_prefix"] + row["id"] if by_id else source["name"]}
