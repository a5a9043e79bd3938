"""Take documents out of a packed folder. Every chunk keeps its number, and its shard."""

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Annotated, TypedDict

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from .._folder.chunks import Chunks
from .._folder.manifest import SET_ASIDE, Manifest, shard_count
from .._folder.reader import StoredFolder
from .._folder.report import figures
from .._folder.shards import span_table, write_shard
from .._folder.trace import rows_among
from .._plan.counts import Tally, tally, total
from .._plan.plan import running_in_chunk
from .._read.columns import document_ids
from .._read.rows import Rows
from .._serve.attention import default_attention
from .._serve.context import short_context_notes, with_context
from .._support import arrow
from .._support.arrays import Array, changes, offsets_of, ranges
from .._support.errors import DefragError
from .._support.files import Checksum, atomic, describe_file


class Removed(TypedDict):
    documents: Annotated[int, "Taken out of the chunks."]
    tokens: Annotated[int, "Theirs."]
    chunks_changed: Annotated[int, "Those that held one of them."]
    chunks_emptied: Annotated[int, "Those of them that are now all padding."]
    shards_rewritten: Annotated[int, "The others are the same files."]
    unmatched: Annotated[list[str], "The ids that no record has."]


def without(
    folder: StoredFolder, ids: list[str], staged: Path, hidden: bool | None
) -> tuple[Manifest, Removed]:
    manifest, size = copy.deepcopy(folder.manifest), folder.chunk_size
    gone, matched, tallies, files, emptied = [], set[str](), [], dict[str, Checksum](), 0
    for number in tqdm(range(shard_count(manifest)), "removing", disable=hidden, leave=False):
        shard = folder.shard(number)
        if len(rows := rows_among(shard.table["id"], ids)):
            matched.update(shard.table["id"].take(arrow.from_numbers(rows)).to_pylist())
            names = "source" if folder.is_blend else "doc", "chunk", "doc", "start", "length"
            gone.append(np.stack([shard.column(name)[rows] for name in names], 1))
            emptied -= int((shard.loads == 0).sum())
            shard = _closed_up(folder.checked_shard(number), rows, manifest["pad_id"])
            emptied += int((shard.loads == 0).sum())
            files |= write_shard(staged, number, shard)
        tallies.append(tally(shard.plan(), size, len(shard)))
    if SET_ASIDE in manifest["files"]:
        matched |= _purge_set_aside(folder, set(ids), staged / SET_ASIDE)
        files[SET_ASIDE] = describe_file(staged / SET_ASIDE)
    for name in manifest["files"].keys() - files.keys():
        _link(folder.location / name, staged / name)
    manifest["files"] |= files
    for entry in manifest["inputs"]:  # a file that was named by itself has its name for an id
        entry["name"] = "(removed)" if entry["name"] in matched else entry["name"]
    spans = np.concatenate([np.zeros((0, 5), np.int64), *gone])
    removed = Removed(
        documents=len(np.unique(spans[:, [0, 2]], axis=0)),
        tokens=int(spans[:, 4].sum()),
        chunks_changed=len(np.unique(spans[:, 1])),
        chunks_emptied=emptied,
        shards_rewritten=len(gone),
        unmatched=[name for name in ids if name not in matched],
    )
    if gone:
        manifest["ledger"]["spans_left_out"] += [] if folder.is_blend else spans[:, 2:].tolist()
        _account(manifest, removed, total(tallies), staged)
    return manifest, removed


def _closed_up(shard: Chunks, gone: Array, pad_id: int) -> Chunks:
    """Without these spans. The others move up, so that padding stays at the end of a chunk."""
    rows, size = np.delete(np.arange(len(shard.table)), gone), shard.tokens.shape[1]
    plan, table = shard.plan()[rows], shard.table.take(arrow.from_numbers(rows))
    corners = (plan["chunk"] - shard.numbers[0]) * size
    before, opens = corners + plan["offset"], changes(plan["chunk"], plan["group"])
    plan["offset"] = running_in_chunk(plan, plan["length"])
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    plan["score"][opens] = plan["border"][plan["group"] == 0] = 0
    old, new = ranges(before, plan["length"]), ranges(corners + plan["offset"], plan["length"])

    def moved(values: Array, padding: int) -> Array:
        found = np.full(values.shape, padding, values.dtype)
        found.ravel()[new] = values.ravel()[old]
        return found

    targets, ours = shard.targets(), span_table(plan)
    bits = None if targets is None else np.packbits(moved(targets, 0), axis=1)
    columns = {
        name: (ours if name in ours.column_names else table)[name] for name in table.column_names
    }
    starts = offsets_of(np.bincount(corners // size, minlength=len(shard)))
    return Chunks(moved(shard.tokens, pad_id), bits, pa.table(columns), starts, shard.numbers)


def _purge_set_aside(folder: StoredFolder, ids: set[str], path: Path) -> set[str]:
    """Records that were set aside hold text too. Gives the ids that it found."""
    matched, id_field = set(), folder.manifest["settings"].get("id_field")
    with folder.checked_file(SET_ASIDE).open("rb") as old, atomic(path) as new:
        for line in old:
            entry = json.loads(line)
            record = Rows([entry["record"]], "", [1], 0, 0)  # the first release stored no id
            name = entry.get("id") or document_ids(record, str(id_field or ""))[0]
            if name in ids:
                matched.add(name)
                entry |= {"id": None, "file": None, "cause": "removed", "record": None}
            new.write(json.dumps(entry).encode() + b"\n")
    return matched


def _link(old: Path, new: Path) -> None:
    """No file of a packed folder is ever changed in place, so two folders can share one."""
    new.unlink(missing_ok=True)
    try:
        os.link(old.resolve(), new)
    except OSError:  # another file system, or one without links
        shutil.copyfile(old, new)


def _account(manifest: Manifest, removed: Removed, counts: Tally, staged: Path) -> None:
    ledger, report, size = manifest["ledger"], manifest["report"], manifest["chunk_size"]
    if not counts["tokens"]:
        raise DefragError("that would remove every document")
    ledger["tokens_placed"] -= removed["tokens"]
    ledger["tokens_left_out"] = total([ledger["tokens_left_out"], {"removed": removed["tokens"]}])
    before = report["packed"]
    report["packed"] = figures(counts, size, before["related_context"] is not None)
    report["packed"] |= {"near_duplicates": None, "near_duplicates_kept_apart": None}
    if before["needless_cuts"] is None:
        report["packed"]["needless_cuts"] = None
    attention = default_attention(manifest["has_targets"])
    stale = short_context_notes(report.get("context", []), size, attention)
    report["notes"] = [note for note in report["notes"] if note not in stale]
    report["notes"].append(f"{removed['documents']:,} documents were removed after packing.")
    manifest["report"] = with_context(report, staged, manifest, len(manifest.get("sources", ())))
