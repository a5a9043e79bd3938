"""The steps of selection that only a run with packed inputs needs.

Adding data is idempotent. A record is *already there* if a packed input holds one with the same
content hash and id. Occurrences count: if a folder holds a record twice and the new files have it
three times, one is added. The inputs that are not packed never drop each other's records, so a
first pack keeps all copies. Two files that a repository format puts under different headers or
paths are different records.

A repack also uses each document as many times as its folder did, so that a mix keeps its shares.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from defrag._version import __version__
from defrag.documents.buffer import CONTENT_HASH, FRAME, TIMES_HELD
from defrag.documents.exclusions import hash_texts_with_ids
from defrag.documents.table import NOT_A_DUPLICATE, DocumentRows, DocumentTable, Split, Status
from defrag.folder.reader import StoredFolder
from defrag.folder.trace import read_left_out_batches
from defrag.inheritance import RunSettings
from defrag.options import MAX_PASSES
from defrag.select.excluded import hash_rows
from defrag.select.queries import QueryResources, ValuesByDocument, as_records, export_columns
from defrag.support.arrays import Array, arrow_to_numpy
from defrag.support.errors import DefragError
from defrag.support.files import compute_digest, load_array, save_array
from defrag.support.workers import Workers
from defrag.tokenize.content_hash import TokenHasher
from retrievers import values

#: The inputs that are not packed folders count as one input, which comes after all the others.
_UNPACKED = np.iinfo(np.int64).max
_OPTIONS_OF_A_DRAW = ("dedupe", "budget", "mix", "share", "seed")


def drop_already_there(
    table: DocumentTable,
    hasher: TokenHasher,
    folder: Path,
    resources: QueryResources,
    workers: Workers,
) -> DocumentTable:
    """Drop each record that an earlier packed input holds, wherever that stands among the inputs."""
    resources = resources.within("already-there")
    export = partial(_export_keys, table, hasher)
    files = export_columns(table, "hashing", export, resources.scratch, workers, prefetch=True)
    (docs,) = workers.run("comparing", find_already_there, [(files, resources)])
    return table.update("adding", partial(_drop_listed, docs), folder, workers)


def _export_keys(table: DocumentTable, hasher: TokenHasher, rows: DocumentRows) -> Array:
    """Return the columns by which a block's documents are compared. A hash takes two of them."""
    documents = hash_rows(table, hasher, rows)
    inputs = table.load_inputs()
    # A text file's id is its path below the folder that the user named, which differs if the same
    # file is reached from another folder. So such a record is known by its file's name.
    names = []
    for document_id, input_number in zip(documents.ids, rows.input.tolist(), strict=True):
        is_text_file = document_id and "id_prefix" in inputs[input_number]
        names.append(os.path.basename(str(document_id)) if is_text_file else document_id)

    holder = _UNPACKED
    if rows.block.summary["is_repacked"]:
        holder = int(rows.store.index["input"][rows.position])
    content_halves = documents.content_hashes.view(np.uint64).reshape(-1, 2)
    token_halves = documents.token_hashes.view(np.uint64).reshape(-1, 2)
    columns = as_records(
        doc=rows.doc,
        holder=np.full(len(rows.doc), holder, np.int64),
        name=values.hash_keys([values.canonicalize_id(name) for name in names]),
        id=values.hash_keys(documents.ids),
        place=_hash_places_in_repositories(rows),
        content_high=content_halves[:, 0],
        content_low=content_halves[:, 1],
        tokens_high=token_halves[:, 0],
        tokens_low=token_halves[:, 1],
    )
    return np.asarray(columns[rows.selected()])


def _hash_places_in_repositories(rows: DocumentRows) -> Array:
    """Return a hash of the header and the path that a repository format gives each file, or 0."""
    places: list[str | None] = []
    for frame in rows.block.values(FRAME, np.arange(len(rows.doc))):
        if frame is None or frame["header"] is None:
            places.append(None)
        else:
            places.append(str([frame["header"], frame["separator"], frame["label"]]))
    return values.hash_keys(places)


def find_already_there(files: list[Path], resources: QueryResources) -> ValuesByDocument:
    """Return the documents that are already there, given the files of `_export_keys`.

    Records are compared by their content hashes. The rest are compared by their tokens, which is
    all that a folder of an earlier release has.
    """
    with resources.open_database() as database:
        database.load("records", files)
        database.execute("CREATE TABLE already_there (doc BIGINT)")
        ((tokens_differ,),) = database.fetch(
            "SELECT count(*) > 0 FROM records WHERE content_low != tokens_low"
        )
        for kind in ("content", "tokens") if tokens_differ else ("content",):
            key = f"{kind}_high, {kind}_low, name"
            statements = f"""
                CREATE OR REPLACE TABLE shared_keys AS
                SELECT {key} FROM records GROUP BY ALL HAVING min(holder) < max(holder);

                -- Places in repositories can tell records apart only if all of them have one.
                CREATE OR REPLACE TABLE candidates AS
                SELECT * REPLACE (
                    CASE WHEN min(place) OVER (PARTITION BY {key}) > 0 THEN place ELSE 0 END AS place
                )
                FROM records SEMI JOIN shared_keys USING ({key});

                -- Among text files of one name and content, those whose whole path matches go first.
                CREATE OR REPLACE TABLE ranked AS
                SELECT *, holder = min(holder) OVER (PARTITION BY {key}, id) AS is_new_path
                FROM candidates;

                CREATE OR REPLACE TABLE numbered AS
                SELECT doc, holder, {key}, place, row_number() OVER (
                    PARTITION BY {key}, place, holder ORDER BY is_new_path, doc
                ) AS nth
                FROM ranked;

                -- The nth occurrence of a key is taken from the first input that has so many.
                INSERT INTO already_there
                SELECT doc FROM numbered
                QUALIFY holder > min(holder) OVER (PARTITION BY {key}, place, nth);
            """
            database.execute(statements)
        parts = database.stream("SELECT DISTINCT doc FROM already_there ORDER BY doc")
        return ValuesByDocument.save(parts, resources.scratch / "result")


def _drop_listed(docs: ValuesByDocument, rows: DocumentRows) -> None:
    listed_rows, _ = docs.look_up(rows, "doc")
    rows.drop(listed_rows, Status.ALREADY_THERE)


def drop_earlier_duplicates(
    table: DocumentTable, run: RunSettings, folder: Path, workers: Workers
) -> DocumentTable:
    """Drop the new records that a packed input with the same --dedupe and mix dropped as duplicates.

    Its budget may have dropped their originals, so repeating its command would not find them again.
    Nor would it find the duplicates of a packed example whose turns cannot be recovered.
    A record stays if no share covered its original then, or if none covers it now.
    """
    options: dict[str, Any] = dict(run.settings.options)
    asked_for = compute_digest([options[name] for name in _OPTIONS_OF_A_DRAW])
    keys = []
    for packed in run.packed_inputs:
        settings = packed.manifest["settings"]
        if compute_digest([settings.get(name) for name in _OPTIONS_OF_A_DRAW]) != asked_for:
            continue
        # Some earlier releases dropped different conversations for sharing a system prompt.
        if table.has_targets and packed.manifest["defrag_version"] != __version__:
            continue
        uncovered = _list_uncovered_documents(table, packed, workers)
        for batch in read_left_out_batches(packed):
            if "hash" in batch.schema.names:
                is_duplicate = np.array(batch["reason"].to_pylist()) == Status.DUPLICATE.reason
                originals = arrow_to_numpy(batch["matched_doc"].fill_null(NOT_A_DUPLICATE))
                stays_out = is_duplicate & ~np.isin(originals, uncovered)
                keys.append(hash_texts_with_ids(batch["hash"], batch["id"].to_pylist())[stays_out])
    if not keys:
        return table
    path = folder / "earlier-duplicates.npy"
    # The added 0 gives every key a position at or below it, even if no record is listed.
    save_array(path, np.unique(np.concatenate([*keys, np.zeros(1, np.uint64)])))
    return table.update("adding", partial(_drop_earlier_duplicates, path), folder, workers)


def _list_uncovered_documents(
    table: DocumentTable, packed: StoredFolder, workers: Workers
) -> Array:
    """Return a packed input's own numbers for its documents that it or this run left out of the mix."""
    fingerprint = compute_digest(packed.manifest["files"])
    docs = table.map_blocks("adding", partial(_list_uncovered_rows, table, fingerprint), workers)
    for batch in read_left_out_batches(packed, ["doc", "reason"]):
        is_uncovered = np.array(batch["reason"].to_pylist()) == Status.NOT_IN_THE_MIX.reason
        docs.append(arrow_to_numpy(batch["doc"])[is_uncovered])
    return np.concatenate(docs)


def _list_uncovered_rows(table: DocumentTable, fingerprint: str, rows: DocumentRows) -> Array:
    """Return a block's part of that list, if it is from the folder that has this fingerprint."""
    index = rows.store.index
    input_number = index["input"][rows.position]
    # The fingerprint of a validation folder follows that of its training folder.
    if not table.load_inputs()[input_number]["fingerprint"].startswith(fingerprint):
        return np.zeros(0, np.int64)
    first_doc = index["first_doc"][index["input"].searchsorted(input_number)]
    return np.asarray(rows.doc[rows.status == Status.NOT_IN_THE_MIX] - first_doc)


def _drop_earlier_duplicates(path: Path, rows: DocumentRows) -> None:
    if rows.block.summary["is_repacked"]:
        return
    sorted_keys = load_array(path)
    keys = hash_texts_with_ids(rows.block.table[CONTENT_HASH], rows.block.table["id"].to_pylist())
    is_listed = sorted_keys[sorted_keys.searchsorted(keys, "right") - 1] == keys
    rows.drop(is_listed & (rows.status == Status.SELECTED), Status.DUPLICATE)


def keep_repeats(
    table: DocumentTable, split: Split, folder: Path, workers: Workers
) -> DocumentTable:
    """Use each selected document of this split as many times as its packed input holds it."""
    return table.update("repeating", partial(_keep_repeats, split), folder, workers)


def _keep_repeats(split: Split, rows: DocumentRows) -> None:
    used = np.flatnonzero(rows.in_pass(split, repeat=0))
    times_held = np.array([times or 1 for times in rows.block.values(TIMES_HELD, used)], np.int64)
    if times_held.max(initial=1) > MAX_PASSES:
        raise DefragError(
            f"An input holds a document {times_held.max():,} times, and a repack can keep at most "
            f"{MAX_PASSES} repeats. Repack its sources and blend them again, or pass "
            "`--max-repeats 1` to take each document once."
        )
    rows.uses[used] = times_held
