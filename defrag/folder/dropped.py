"""Write the two lists of records that a packed folder does not hold, as views of the document table.

left-out.parquet lists the records that a rule dropped. set-aside.jsonl lists the bad records that
--on-error skip or --too-long skip passed over. Neither may reveal a document that was removed.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.documents.buffer import CONTENT_HASH, ID
from defrag.documents.exclusions import Exclusion
from defrag.documents.removals import Removals, is_removed_id, redact_set_aside_entry
from defrag.documents.table import (
    DROPPED_BY_A_RULE,
    NOT_A_DUPLICATE,
    DocumentRows,
    DocumentTable,
    ItemMatch,
    Status,
)
from defrag.folder.manifest import LEFT_OUT, SET_ASIDE
from defrag.folder.output import WorkFolders
from defrag.folder.trace import LEFT_OUT_SCHEMA
from defrag.support.arrays import numbers_to_arrow
from defrag.support.files import (
    CHECKSUM_BYTES,
    Checksum,
    compute_checksum,
    open_atomic,
    write_with_checksum,
)
from defrag.support.workers import Workers


def write_left_out(
    table: DocumentTable,
    evaluation_files: list[str],
    removed: Removals,
    work: WorkFolders,
    workers: Workers,
) -> Checksum:
    """Write left-out.parquet. The workers list each block's records, and one task joins the lists."""
    save_list = partial(_save_list, evaluation_files, removed, work.shards)
    parts = [path for path in table.map_blocks("listing", save_list, workers) if path is not None]
    return workers.run("listing", _join_lists, [(parts, work.staged / LEFT_OUT)])[0]


def list_dropped(rows: DocumentRows, evaluation_files: list[str], removed: Removals) -> pa.Table:
    """Return a row of left-out.parquet for each record of a block that a rule dropped."""
    dropped = np.flatnonzero(np.isin(rows.status, DROPPED_BY_A_RULE))
    ids = rows.block.values(ID, dropped)
    if removed:
        # --where drops a record before the removals are applied, so a removed id could show here.
        has_removed_text = rows.is_excluded_as(Exclusion.REMOVED)[dropped]
        for position, document_id in enumerate(ids):
            if has_removed_text[position] or is_removed_id(removed, document_id):
                ids[position] = None

    first_match: dict[int, ItemMatch] = {}
    for match in rows.matches:
        first_match.setdefault(match.row, match)
    matches = [first_match.get(row) for row in dropped.tolist()]
    reasons = np.array([status.reason for status in Status], object)
    originals = rows.duplicate_of[dropped]
    columns = {
        "doc": rows.doc[dropped],
        "id": ids,
        "input": rows.input[dropped],
        "line": rows.line[dropped],
        "tokens": rows.length[dropped],
        "reason": reasons[rows.status[dropped]],
        "matched_doc": numbers_to_arrow(originals, originals != NOT_A_DUPLICATE),
        "matched_file": [evaluation_files[match.file] if match else None for match in matches],
        "matched_line": [match.line if match else None for match in matches],
        "matched_words": [match.words if match else None for match in matches],
        "hash": rows.block.table[CONTENT_HASH].take(numbers_to_arrow(dropped)),
    }
    return pa.table(columns, schema=LEFT_OUT_SCHEMA)


def _save_list(
    evaluation_files: list[str], removed: Removals, folder: Path, rows: DocumentRows
) -> Path | None:
    """Save `list_dropped` for one block, and return the file. Return None if the list is empty."""
    dropped = list_dropped(rows, evaluation_files, removed)
    if len(dropped) == 0:
        return None
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, LEFT_OUT_SCHEMA) as writer:
        writer.write_table(dropped)
    path = folder / f"left-out-{rows.position}.arrows"
    write_with_checksum(path, sink.getvalue())
    return path


def _join_lists(parts: list[Path], path: Path) -> Checksum:
    with (
        open_atomic(path) as file,
        pq.ParquetWriter(file, LEFT_OUT_SCHEMA, compression="zstd") as writer,
    ):
        for part in parts:
            for batch in pa.ipc.open_stream(part.read_bytes()[:-CHECKSUM_BYTES]):
                writer.write_batch(batch)
    return compute_checksum(path)


def write_set_aside(
    table: DocumentTable, positions: list[int], removed: Removals, work: WorkFolders
) -> Checksum:
    """Write set-aside.jsonl, with a line for each bad record in the blocks at these positions."""
    path = work.staged / SET_ASIDE
    with open_atomic(path) as file:
        for rows in table.read(positions):
            lines = rows.line
            has_removed_text = rows.is_excluded_as(Exclusion.REMOVED)
            for row, description in enumerate(rows.block.table["set aside"].to_pylist()):
                if description is None:
                    continue
                entry = {"doc": int(rows.doc[row]), "line": int(lines[row])}
                entry = entry | json.loads(description)
                text_hash = rows.block.table[CONTENT_HASH][row].as_py()
                entry["hash"] = text_hash.hex() if text_hash else None
                # The text of a bad record may be unknown, so its id is enough to hide it.
                has_removed_id = entry["id"] is not None and is_removed_id(removed, entry["id"])
                if has_removed_text[row] or has_removed_id:
                    entry = redact_set_aside_entry(entry)
                file.write(json.dumps(entry).encode() + b"\n")
    return compute_checksum(path)
