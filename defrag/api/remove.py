"""`remove`: take documents out of a packed folder without packing it again.

Every chunk keeps its number and its shard, so a loader's saved state resumes on the result. Only
the shards that held a removed document are rewritten, and the others are linked. The folder
remembers the hashes of the removed texts, so that no later command brings them back.

A training folder and the validation folder beside it are always edited together. In this module,
`splits` is the list of those one or two folders.
"""

import copy
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict, Unpack

import numpy as np
import pyarrow as pa

from defrag import earlier_releases
from defrag.documents.exclusions import HASH_DTYPE, Exclusions, hashes_to_numpy
from defrag.documents.removals import (
    Removals,
    describe_removal,
    is_removed_id,
    merge_removals,
    redact_set_aside_entry,
)
from defrag.documents.table import Ledger, ledger_after_removal
from defrag.folder.lineage import (
    check_no_validation_left_over,
    collect_removals,
    describe_copy_job,
    folders_replaced_at,
    merge_evaluation_sets,
    with_validation_folder,
)
from defrag.folder.manifest import EXCLUDED, LEFT_OUT, SET_ASIDE, JobDescription, Manifest
from defrag.folder.output import open_output
from defrag.folder.reader import StoredFolder
from defrag.folder.report import (
    Contamination,
    StoredReport,
    add_context_to_report,
    compute_figures,
    describe_short_contexts,
)
from defrag.folder.shards import Chunks, build_span_table, get_folder_attention, write_shard
from defrag.folder.trace import purge_left_out, read_left_out_batches
from defrag.options import StrPath
from defrag.packed_folder import FolderLike, open_complete_folder
from defrag.plan.spans import Tally, sum_earlier_in_chunk, sum_tallies
from defrag.read.records import RecordBlock
from defrag.recognition import check_may_replace, collect_exclusions, find_excluded_documents
from defrag.select import takedown
from defrag.select.decontamination.evaluation import Evaluation
from defrag.settings import document_options_and_result
from defrag.support.arrays import (
    Array,
    lengths_to_offsets,
    mark_run_starts,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError, check_value, log
from defrag.support.files import Checksum, compute_checksum, compute_digest, open_atomic
from defrag.support.workers import WorkerOptions, Workers, start_workers
from retrievers.kernels import copy_spans


class RemovedCopy(TypedDict):
    """A record that was not named, but has exactly the text of one that was."""

    doc: Annotated[int, "This is the record's position in the input, counted from 0."]
    id: Annotated[str | None, "This is the id that the input gave the record."]


class Removed(TypedDict):
    """What `remove` did, summed over the folder and its validation folder."""

    documents: Annotated[int, "This many documents were taken out of the chunks."]
    tokens: Annotated[int, "The removed documents had this many tokens."]
    chunks_changed: Annotated[int, "This many chunks held a removed document."]
    chunks_emptied: Annotated[int, "This many of the changed chunks now hold only padding."]
    shards_rewritten: Annotated[int, "This many shards were rewritten; the others are unchanged."]
    copies: Annotated[
        list[RemovedCopy],
        "These further records were removed because they are exact copies of the named ones.",
    ]
    unmatched: Annotated[list[str], "No record has any of these requested ids."]
    contamination: Annotated[list[Contamination], "This says what matched each evaluation file."]


class _RemovedSpan(NamedTuple):
    """A span that was taken out: some columns of its row."""

    id: str | None
    input: int
    doc: int
    start: int
    length: int
    repeat: int


@dataclass
class _ShardChanges:
    """What removing did to some shards."""

    removed_spans: list[_RemovedSpan] = field(default_factory=list)
    #: The checksums of the files that were written anew.
    checksums: dict[str, Checksum] = field(default_factory=dict)
    #: The counts for `Removed`, under its keys.
    counts: Counter[str] = field(default_factory=Counter)
    #: The tally of all that is left in the shards, whether they were rewritten or not.
    remaining: Counter[str] = field(default_factory=Counter)


class _FolderResult(NamedTuple):
    """What removing did to one folder."""

    #: The new manifest, or None if no document is left.
    manifest: Manifest | None
    #: The counts for `Removed`, under its keys.
    counts: Counter[str]
    #: The named records that had been set aside: each one's id, and how it is recognised again.
    bad_records: list[tuple[str, Removals]]


@document_options_and_result
def remove(
    folder: FolderLike,
    output: StrPath,
    *,
    ids: str | Iterable[str | int] = (),
    id_files: Iterable[StrPath] = (),
    docs: Iterable[int] = (),
    decontaminate: StrPath | Iterable[StrPath] = (),
    question_field: str | Iterable[str] = (),
    keep_copies: bool = False,
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[WorkerOptions],
) -> Removed:
    """Write a copy of a packed folder without certain documents, and without packing it again.

    Exact copies of those documents are removed too. Every chunk keeps its number, so a loader's
    saved state resumes on the result. If a validation folder lies beside `folder`, the documents are
    removed from it too, and it is written beside the output.

    Args:
        folder: The packed folder, as a path, a URL or a `PackedFolder`.
        output: The folder to write, or its URL. With `overwrite`, it may be `folder` itself.
        ids: The ids of the documents to remove, as the input gave them.
        id_files: Files with further ids, one on each line. "-" is standard input.
        docs: Further documents to remove, by their positions in the input, counted from 0.
        decontaminate: Evaluation files. Documents that contain one of their items are removed too.
        question_field: The fields of the evaluation files that hold the items, as for `pack`.
        keep_copies: Keep documents that have the same text as a removed one, but another id.
        overwrite: Replace an existing output.
        work: If the output is a URL, the local folder in which to build it, as for `pack`.
    """
    wanted_ids = takedown.list_ids(ids)
    id_paths = [id_files] if isinstance(id_files, str | os.PathLike) else id_files
    id_lines = [line for path in id_paths for line in takedown.read_id_file(path)]
    wanted_docs = {check_value("doc", doc, kind=int, low=0) for doc in docs}
    evaluation = takedown.read_evaluation(decontaminate, question_field)
    if not (wanted_ids or id_lines or wanted_docs or evaluation):
        raise DefragError(
            "No documents were named. Name those to remove with --ids, --id, --doc or "
            "--decontaminate."
        )

    with (
        start_workers(**options) as threads,
        open_output(output, overwrite, threads, work) as destination,
        threads.sized_for(
            lambda: sum(open_complete_folder(folder).estimate_shard_bytes())
        ) as workers,
    ):
        splits = with_validation_folder(open_complete_folder(folder))
        if len(splits) == 2:
            destination.claim_validation()
            splits[1].check_complete()
        replaced = folders_replaced_at(destination.path)
        check_no_validation_left_over(replaced[len(splits) :], splits)
        wanted_ids += takedown.convert_lines_to_ids(id_lines, splits, workers)
        wanted_ids = list(dict.fromkeys(wanted_ids))
        takedown.check_doc_numbers(wanted_docs, splits[0])
        destination.begin(_describe_job(splits, wanted_ids, wanted_docs, evaluation, keep_copies))
        scratch = destination.spool

        contamination = []
        if evaluation:
            matches = takedown.find_contaminated(splits, evaluation, scratch, workers)
            wanted_docs.update(match["doc"] for _, match in matches)
            contamination = evaluation.with_matches(matches)

        named = takedown.identify_records(splits, set(wanted_ids), wanted_docs, workers)
        removed_texts, named_removals = takedown.remember_records(named, keep_copies=keep_copies)
        named_docs = {record.doc for record in named}
        copies = _find_copies(splits, removed_texts, named_docs, scratch, workers)
        removed_docs = wanted_docs | named_docs | {record["doc"] for record in copies}
        replaced_exclusions = check_may_replace(replaced, splits, scratch, workers, removed_docs)

        results = [
            _remove_from_folder(split, set(wanted_ids), removed_docs, staging_folder, workers)
            for split, staging_folder in zip(splits, destination.staged, strict=True)
        ]
        if results[0].manifest is None:
            raise DefragError(
                "This would remove every document from the folder, so nothing was removed. Check "
                "the list of documents, or delete the folder instead."
            )

        bad_records = [record for result in results for record in result.bad_records]
        removals = merge_removals(
            [
                collect_removals([*splits, *replaced]),
                named_removals,
                *(describe_removal(record["id"], evidence=()) for record in copies),
                *(removal for _, removal in bad_records),
            ]
        )
        matched_ids = {record.id for record in named} | {doc_id for doc_id, _ in bad_records}
        unmatched_ids = [doc_id for doc_id in wanted_ids if doc_id not in matched_ids]
        unknown_ids = [doc_id for doc_id in unmatched_ids if not is_removed_id(removals, doc_id)]
        removed_ids = matched_ids | {record["id"] for record in copies}
        if unknown_ids:
            takedown.check_not_misspelled(unknown_ids, removed_ids, splits, workers)

        inherited = collect_exclusions(splits, scratch, workers)
        exclusions = Exclusions.union([inherited, replaced_exclusions, removed_texts])
        evaluation_sets = merge_evaluation_sets(splits, evaluation.sets if evaluation else [])
        manifests = []
        for result, staging_folder in zip(results, destination.staged, strict=True):
            if result.manifest is not None:
                _enter_removals(result.manifest, exclusions, removals, removed_ids, staging_folder)
                result.manifest["evaluation_sets"] = evaluation_sets
                manifests.append(result.manifest)
        destination.publish(*manifests)

    if unmatched_ids:
        lacks_other_split = "split" in splits[0].manifest and len(splits) == 1
        hint = ""
        if lacks_other_split:
            hint = " They may be in the other split's folder (training or validation)."
        log.warning("The folder has no match for %d of the ids.%s", len(unmatched_ids), hint)
    counts = sum_tallies(result.counts for result in results)
    return Removed(
        documents=counts["documents"],
        tokens=counts["tokens"],
        chunks_changed=counts["chunks_changed"],
        chunks_emptied=counts["chunks_emptied"],
        shards_rewritten=counts["shards_rewritten"],
        copies=copies,
        unmatched=unmatched_ids,
        contamination=contamination,
    )


def _describe_job(
    splits: list[StoredFolder],
    ids: list[str],
    docs: set[int],
    evaluation: Evaluation | None,
    keep_copies: bool,
) -> JobDescription:
    """Describe this removal, so that the work of an interrupted run can be recognised."""
    evaluation_digest = evaluation.digest if evaluation else None
    request_digest = compute_digest([ids, sorted(docs), evaluation_digest])
    return describe_copy_job(splits, {"ids": request_digest, "keep_copies": keep_copies})


def _find_copies(
    splits: list[StoredFolder],
    removed_texts: Exclusions,
    named_docs: set[int],
    scratch: Path,
    workers: Workers,
) -> list[RemovedCopy]:
    """Return the other records that have one of these texts, in the chunks or among those left out."""
    id_by_doc = {}
    for folder in splits:
        for document in find_excluded_documents(folder, removed_texts, {}, scratch, workers):
            id_by_doc[document.doc] = document.id
        for batch in read_left_out_batches(folder):
            if "hash" in batch.schema.names:
                rows = np.flatnonzero(removed_texts.look_up(hashes_to_numpy(batch["hash"])))
                for row in batch.take(numbers_to_arrow(rows)).to_pylist():
                    id_by_doc[row["doc"]] = row["id"]
        for record in takedown.list_set_aside(folder):
            if removed_texts.look_up(np.array(list(record.hashes), HASH_DTYPE)).any():
                id_by_doc[record.doc] = record.id
    copy_docs = sorted(id_by_doc.keys() - named_docs)
    return [RemovedCopy(doc=doc, id=id_by_doc[doc]) for doc in copy_docs]


def _enter_removals(
    manifest: Manifest,
    exclusions: Exclusions,
    removals: Removals,
    removed_ids: set[str | None],
    staging_folder: Path,
) -> None:
    """Stage a folder's list of excluded texts, and enter the removals in its manifest."""
    if len(exclusions) > 0:
        manifest["files"][EXCLUDED] = exclusions.write(staging_folder / EXCLUDED)
    if removals != manifest.get("removed", {}):
        manifest["recipe"] = None  # It would bring the records back.
    manifest["removed"] = removals
    for input_entry in manifest["inputs"]:
        # If a text file was an input by itself, that input's name ends in the removed id.
        name = input_entry["name"]
        if (
            name in removed_ids
            or name.removeprefix(input_entry.get("id_prefix", "")) in removed_ids
        ):
            input_entry["name"] = "(removed)"


# Editing one folder


def _remove_from_folder(
    folder: StoredFolder, ids: set[str], docs: set[int], staging_folder: Path, workers: Workers
) -> _FolderResult:
    """Write one folder's files to `staging_folder`, without the records that `docs` numbers.

    Bad records that were set aside are also named by their `ids`.
    """
    edits = _ShardChanges()
    for task_edits in takedown.map_over_shards(
        [folder], workers, _edit_shards, docs, staging_folder
    ):
        edits.removed_spans += task_edits.removed_spans
        edits.checksums |= task_edits.checksums
        edits.counts.update(task_edits.counts)
        edits.remaining.update(task_edits.remaining)
    document_count = len({(span.id, span.input, span.doc) for span in edits.removed_spans})
    edits.counts["documents"] = document_count
    edits.counts["tokens"] = sum(span.length for span in edits.removed_spans)

    manifest = copy.deepcopy(folder.manifest)
    bad_records = []
    if SET_ASIDE in manifest["files"]:
        bad_records = _purge_set_aside(folder, ids, docs, staging_folder / SET_ASIDE)
        edits.checksums[SET_ASIDE] = compute_checksum(staging_folder / SET_ASIDE)
    if LEFT_OUT in manifest["files"]:
        purge_left_out(folder, docs, staging_folder / LEFT_OUT)
        edits.checksums[LEFT_OUT] = compute_checksum(staging_folder / LEFT_OUT)
    if edits.remaining["tokens"] == 0:
        return _FolderResult(None, edits.counts, bad_records)

    for name in manifest["files"].keys() - edits.checksums.keys() - {EXCLUDED}:
        folder.link_file(name, staging_folder)
    manifest["files"] |= edits.checksums
    _drop_contamination_quotes(manifest["report"], docs)
    if edits.removed_spans:
        manifest["ledger"] = _update_ledger(folder, manifest["ledger"], edits.removed_spans)
        if manifest.get(
            "has_frames"
        ):  # The tokens that are still unexplained were those of frames.
            ledger = manifest["ledger"]
            ledger["tokens_added"] -= ledger["tokens_placed"] - edits.remaining["tokens"]
            ledger["tokens_placed"] = edits.remaining["tokens"]
        manifest["report"] = _update_report(manifest, edits.remaining, document_count)
        manifest["report"] = add_context_to_report(manifest, staging_folder.joinpath, workers)
    return _FolderResult(manifest, edits.counts, bad_records)


def _purge_set_aside(
    folder: StoredFolder, ids: set[str], docs: set[int], destination: Path
) -> list[tuple[str, Removals]]:
    """Copy set-aside.jsonl, which quotes bad records, without the content of the named ones.

    Return the id of each purged record that has no hash, and how it is recognised again.
    """
    id_field = folder.manifest["settings"].get("id_field")
    records = []
    with (
        folder.get_checked_path(SET_ASIDE).open("rb") as old_file,
        open_atomic(destination) as new_file,
    ):
        for line in old_file:
            entry = json.loads(line)
            record_id = _get_set_aside_id(entry, id_field)
            if entry.get("hash") and entry["doc"] in docs:
                entry = redact_set_aside_entry(entry)
            elif record_id is not None and record_id in ids:
                # The entry names only its file, so every input that may contain that file counts.
                fingerprints = [
                    input_entry["fingerprint"]
                    for input_entry in folder.manifest["inputs"]
                    if entry["file"].startswith(input_entry["name"])
                ]
                records.append((record_id, describe_removal(record_id, fingerprints)))
                entry = redact_set_aside_entry(entry)
            new_file.write(json.dumps(entry).encode() + b"\n")
    return records


def _get_set_aside_id(entry: dict[str, Any], id_field: str | None) -> str | None:
    """Return the id of the record that an entry of set-aside.jsonl quotes."""
    if earlier_releases.may_have_id_only_in_record(entry):
        return RecordBlock([entry["record"]], "", [1], 0, 0).document_ids(id_field)[0]
    return str(entry["id"])


def _drop_contamination_quotes(report: StoredReport, docs: set[int]) -> None:
    """Delete the report's contamination matches that quote one of the removed records."""
    for contamination in report.get("contamination") or ():
        matches = contamination["matches"]
        contamination["matches"] = [match for match in matches if match["doc"] not in docs]


def _update_ledger(folder: StoredFolder, ledger: Ledger, spans: list[_RemovedSpan]) -> Ledger:
    """Return the ledger after these spans were removed.

    Outside a blend, only a document's first use is listed, and its repeats are merely subtracted.
    """
    listed_spans = []
    repeated_tokens = 0
    for span in spans:
        if span.repeat > 0 and not folder.is_blend:
            repeated_tokens += span.length
        else:
            listed_spans.append([span.doc, span.start, span.length])
    return ledger_after_removal(ledger, listed_spans, repeated_tokens, folder.is_blend)


def _update_report(manifest: Manifest, remaining: Tally, removed_count: int) -> StoredReport:
    """Return the report of what remains. The caller measures its context statistics again."""
    old_report = manifest["report"]
    chunk_size = manifest["chunk_size"]

    was_retrieved = old_report["packed"]["related_context"] is not None
    figures = compute_figures(remaining, chunk_size, was_retrieved=was_retrieved)
    figures |= {"near_duplicates": None, "near_duplicates_kept_apart": None}
    if old_report["packed"]["needless_cuts"] is None:
        figures["needless_cuts"] = None

    attention = get_folder_attention(manifest)
    stale_notes = describe_short_contexts(old_report.get("context", []), chunk_size, attention)
    notes = [note for note in old_report["notes"] if note not in stale_notes]
    notes.append(f"{removed_count:,} documents were removed after packing.")

    # What only the planner could count is no longer known, and boilerplate may quote removed text.
    return old_report | {
        "links": None,
        "sets": None,
        "boilerplate": None,
        "mix": None,
        "max_spans": None,
        "packed": figures,
        "notes": notes,
    }


# Editing shards


def _edit_shards(
    folder: StoredFolder, shard_numbers: range, docs: set[int], staging_folder: Path
) -> _ShardChanges:
    """Rewrite those of the shards that hold one of these documents. This is one task."""
    wanted_docs = np.fromiter(docs, np.int64, len(docs))
    edits = _ShardChanges()
    for shard_number in shard_numbers:
        shard = folder.shard(shard_number, with_hashes=True)
        removed_rows = np.flatnonzero(np.isin(folder.number_documents(shard), wanted_docs))
        if len(removed_rows) > 0:
            pad_id = folder.layout["pad_id"]
            old_token_counts = shard.token_counts
            # The frames are applied anew, so that each part that remains has its header and EOS.
            bare = shard.without_frames(pad_id)
            edits.removed_spans += _describe_spans(bare, removed_rows)
            shard = _delete_spans(bare, removed_rows, pad_id).with_frames(pad_id)
            is_changed = shard.token_counts < old_token_counts
            edits.counts["chunks_changed"] += int(np.count_nonzero(is_changed))
            edits.counts["chunks_emptied"] += int(
                np.count_nonzero(shard.token_counts[is_changed] == 0)
            )
            edits.counts["shards_rewritten"] += 1
            edits.checksums |= write_shard(staging_folder, shard_number, shard)
        edits.remaining.update(shard.tally(folder.chunk_size))
    return edits


def _describe_spans(shard: Chunks, rows: Array) -> list[_RemovedSpan]:
    """Return what must be known of these rows of the shard's spans once they are removed."""
    table = shard.table.select(["id", "input", "doc", "start", "length"])
    table = table.append_column("repeat", numbers_to_arrow(shard.plan()["repeat"]))
    return [_RemovedSpan(**row) for row in table.take(numbers_to_arrow(rows)).to_pylist()]


def _delete_spans(shard: Chunks, removed_rows: Array, pad_id: int) -> Chunks:
    """Return a copy of the shard without these rows of its spans, which must be in order.

    The remaining spans move to the front of their chunks, so that padding stays at the end.
    """
    kept_rows = np.delete(np.arange(len(shard.table)), removed_rows)
    plan = shard.plan()[kept_rows]
    _clear_outdated_scores(plan, shard, kept_rows, removed_rows)

    # Close the gaps, and note where each span moves in the flattened array of chunks.
    chunk_rows = plan["chunk"] - shard.numbers[0]
    chunk_positions = chunk_rows * shard.tokens.shape[1]
    old_starts = chunk_positions + plan["offset"]
    plan["offset"] = sum_earlier_in_chunk(plan, plan["length"])
    new_starts = chunk_positions + plan["offset"]

    # Number each chunk's groups from 0 again, since a whole group may have been removed.
    starts_group = mark_run_starts(plan["chunk"], plan["group"]).astype(np.int64)
    groups_started = sum_earlier_in_chunk(plan, starts_group) + starts_group
    plan["group"] = groups_started - 1

    def move_tokens(old_values: Array, padding: int) -> Array:
        new_values = np.full(old_values.shape, padding, old_values.dtype)
        copy_spans(old_values.ravel(), old_starts, new_values.ravel(), new_starts, plan["length"])
        return new_values

    targets = shard.targets()
    target_bits = None
    if targets is not None:
        target_bits = np.packbits(move_tokens(targets.view(np.uint8), padding=0), axis=1)
    return Chunks(
        tokens=move_tokens(shard.tokens, padding=pad_id),
        target_bits=target_bits,
        table=_replace_plan_columns(shard.table.take(numbers_to_arrow(kept_rows)), plan),
        starts=lengths_to_offsets(np.bincount(chunk_rows, minlength=len(shard))),
        numbers=shard.numbers,
    )


def _clear_outdated_scores(
    plan: Array, shard: Chunks, kept_rows: Array, removed_rows: Array
) -> None:
    """Set to 0 the scores in `plan` that may have been measured against a removed fragment.

    `plan` holds the `kept_rows` of the shard's spans, and is changed in place.
    """
    # Number the groups from 1 across the whole shard.
    group_of_row = np.cumsum(mark_run_starts(shard.column("chunk"), shard.column("group")))
    kept_groups = group_of_row[kept_rows]
    removed_groups = group_of_row[removed_rows]

    # "score" compares a fragment with the earlier ones of its group.
    removed_before = np.searchsorted(removed_rows, kept_rows)
    group_of_last_removed = np.append(0, removed_groups)[removed_before]
    plan["score"][kept_groups == group_of_last_removed] = 0
    # "border" compares a group with the one before it.
    plan["border"][np.isin(kept_groups, [removed_groups, removed_groups + 1])] = 0
    # "fit" compares a fragment with its whole group.
    plan["fit"][np.isin(kept_groups, removed_groups)] = 0


def _replace_plan_columns(table: pa.Table, plan: Array) -> pa.Table:
    """Return a table of spans with the same columns, and the plan's values where it has them."""
    plan_table = build_span_table(plan)
    columns = {}
    for name in table.column_names:
        columns[name] = plan_table[name] if name in plan_table.column_names else table[name]
    return pa.table(columns)
