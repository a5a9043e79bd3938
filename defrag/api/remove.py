"""`remove`: take documents out of a packed folder without packing it again.

Every chunk keeps its number and its shard, so a loader's saved state resumes on the result. Only
the shards that held a removed document are rewritten, and the others are linked. The manifest
remembers hashes of what was removed, so that no later command brings it back.

A training folder and the validation folder beside it are always edited together. In this module,
`splits` is the list of those one or two folders.
"""

import copy
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np
import pyarrow as pa

from defrag import earlier_releases
from defrag.documents.fetch import TOKENS
from defrag.documents.removals import (
    Removals,
    is_removed_id,
    merge_removals,
    record_removal,
    redact_set_aside_entry,
)
from defrag.documents.table import Ledger, ledger_after_removal
from defrag.folder.lineage import (
    check_no_validation_left_over,
    check_removals_are_kept,
    collect_removals,
    describe_copy_job,
    folders_replaced_at,
    with_validation_folder,
)
from defrag.folder.manifest import (
    LEFT_OUT,
    SET_ASIDE,
    InputEntry,
    JobDescription,
    Manifest,
    count_records,
    count_shards,
)
from defrag.folder.output import open_output
from defrag.folder.reader import StoredFolder
from defrag.folder.report import (
    Contamination,
    ContaminationMatch,
    StoredReport,
    add_context_to_report,
    compute_figures,
    describe_short_contexts,
)
from defrag.folder.shards import Chunks, build_span_table, default_attention, write_shard
from defrag.folder.trace import find_matching_rows, purge_left_out
from defrag.options import StrPath
from defrag.packed_folder import FolderLike, open_complete_folder
from defrag.plan.spans import Tally, sum_earlier_in_chunk, sum_tallies, tally_plan
from defrag.read.packed import PackedSource, open_packed_source
from defrag.read.records import RecordBlock
from defrag.select.decontamination import Evaluation, Questions
from defrag.settings import Settings, document_options_and_result
from defrag.support.arrays import (
    Array,
    concatenate_ranges,
    lengths_to_offsets,
    mark_run_starts,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError, check_value, log
from defrag.support.files import Checksum, compute_checksum, compute_digest, open_atomic
from defrag.support.workers import WorkerOptions, Workers, start_workers
from defrag.tokenize.documents import read_integer_lists
from defrag.tokenize.tokenizer import load_stored_tokenizer
from retrievers import Fragments

T = TypeVar("T")

# The parts that one id is often written with and without: a URL's scheme, a trailing ".0", leading
# zeros, and punctuation.
_OPTIONAL_ID_PARTS = re.compile(r"^https?://(www\.)?|\.0$|\b0+(?=\d)|[\W_]+")


class Removed(TypedDict):
    """What `remove` did, summed over the folder and its validation folder."""

    documents: Annotated[int, "This many documents were taken out of the chunks."]
    tokens: Annotated[int, "The removed documents had this many tokens."]
    chunks_changed: Annotated[int, "This many chunks held a removed document."]
    chunks_emptied: Annotated[int, "This many of the changed chunks now hold only padding."]
    shards_rewritten: Annotated[int, "This many shards were rewritten; the others are unchanged."]
    unmatched: Annotated[list[str], "No record has any of these requested ids."]
    contamination: Annotated[list[Contamination], "This says what matched each evaluation file."]


class _RemovedSpan(NamedTuple):
    """A span that was taken out: some columns of its row, and a digest of its tokens."""

    id: str | None
    input: int
    doc: int
    start: int
    length: int
    repeat: int
    digest: int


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


class _RemovedRecord(NamedTuple):
    """A record that was found: its id, and the hashes by which a later run recognises it."""

    id: str | None
    removal: Removals


class _FolderResult(NamedTuple):
    """What removing did to one folder."""

    #: The new manifest, or None if no document is left.
    manifest: Manifest | None
    #: The counts for `Removed`, under its keys.
    counts: Counter[str]
    records: list[_RemovedRecord]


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
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[WorkerOptions],
) -> Removed:
    """Write the packed `folder` to `output` without the documents that have these `ids`.

    Every chunk keeps its number, so a loader's saved state resumes on the result. If a validation
    folder lies beside `folder`, it is written in the same way, beside the output.

    Args:
        id_files: Files with further ids, one on each line. "-" is standard input.
        docs: Further documents, by their positions in the input.
        decontaminate: Evaluation files. Documents that contain one of their items are removed too.
        question_field: The fields of the evaluation files that hold the items, as for `pack`.
        overwrite: Replace an existing output, which may be the folder itself.
        work: A local folder in which to build the output if that is a URL, as for `pack`.
    """
    wanted_ids = _list_ids(ids)
    id_paths = [id_files] if isinstance(id_files, str | os.PathLike) else id_files
    id_lines = [line for path in id_paths for line in _read_id_file(path)]
    wanted_docs = {check_value("doc", doc, kind=int, low=0) for doc in docs}
    evaluation = _read_evaluation(decontaminate, question_field)
    if not (wanted_ids or id_lines or wanted_docs or evaluation):
        raise DefragError(
            "name the documents to remove, with --ids, --id, --doc or --decontaminate"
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
        wanted_ids += _convert_lines_to_ids(id_lines, splits, workers)
        wanted_ids = list(dict.fromkeys(wanted_ids))
        _check_doc_numbers(wanted_docs, splits[0])
        destination.begin(_describe_job(splits, wanted_ids, wanted_docs, evaluation))

        contamination = []
        if evaluation:
            matches = _find_contaminated(splits, evaluation, destination.spool, workers)
            wanted_docs.update(match["doc"] for _, match in matches)
            contamination = evaluation.with_matches(matches)

        results = [
            _remove_from_folder(split, set(wanted_ids), wanted_docs, staging_folder, workers)
            for split, staging_folder in zip(splits, destination.staged, strict=True)
        ]
        if results[0].manifest is None:
            raise DefragError("that would remove every document")

        records = [record for result in results for record in result.records]
        removals = merge_removals(
            [collect_removals(splits), *(record.removal for record in records)]
        )
        replaced = folders_replaced_at(destination.path)
        check_removals_are_kept(replaced, splits, removals)
        check_no_validation_left_over(replaced[len(splits) :], splits)

        matched_ids = {record.id for record in records}
        unmatched_ids = [doc_id for doc_id in wanted_ids if doc_id not in matched_ids]
        unknown_ids = [doc_id for doc_id in unmatched_ids if not is_removed_id(removals, doc_id)]
        if unknown_ids:
            _check_not_misspelled(unknown_ids, matched_ids, splits, workers)
        destination.publish(*_finish_manifests(results, removals, matched_ids))

    if unmatched_ids:
        lacks_other_split = "split" in splits[0].manifest and len(splits) == 1
        hint = "; they may be on its other side" if lacks_other_split else ""
        log.warning("%d of the ids match nothing%s", len(unmatched_ids), hint)
    counts = sum_tallies(result.counts for result in results)
    return Removed(
        documents=counts["documents"],
        tokens=counts["tokens"],
        chunks_changed=counts["chunks_changed"],
        chunks_emptied=counts["chunks_emptied"],
        shards_rewritten=counts["shards_rewritten"],
        unmatched=unmatched_ids,
        contamination=contamination,
    )


def _describe_job(
    splits: list[StoredFolder], ids: list[str], docs: set[int], evaluation: Evaluation | None
) -> JobDescription:
    """Describe this removal, so that the work of an interrupted run can be recognised."""
    evaluation_digest = evaluation.digest if evaluation else None
    request_digest = compute_digest([ids, sorted(docs), evaluation_digest])
    files_digest = compute_digest([split.manifest["files"] for split in splits])
    return describe_copy_job(splits, {"ids": request_digest, "files": files_digest})


def _finish_manifests(
    results: list[_FolderResult], removals: Removals, matched_ids: set[str | None]
) -> list[Manifest]:
    """Return the manifests of the folders that still have documents, ready to be published."""
    manifests = []
    for result in results:
        if result.manifest is None:
            continue
        for input_entry in result.manifest["inputs"]:
            # A text file that was named as an input has its name for an id, which must not stay.
            if input_entry["name"] in matched_ids:
                input_entry["name"] = "(removed)"
        manifests.append(result.manifest | {"removed": removals})
    return manifests


def _map_over_shards(
    folders: list[StoredFolder], workers: Workers, task: Callable[..., T], *arguments: Any
) -> list[T]:
    """Call task(folder, shard_numbers, *arguments) on runs of shards that cover all the folders."""
    tasks = []
    for folder in folders:
        for shard_numbers in workers.split_range(count_shards(folder.layout)):
            tasks.append((folder, shard_numbers, *arguments))
    return workers.run("removing", task, tasks)


# Working out which documents are meant


def _list_ids(ids: str | Iterable[str | int]) -> list[str]:
    """Return one id or several as a list of strings."""
    if isinstance(ids, os.PathLike):
        raise DefragError("ids must be the ids themselves; a file of them goes into id_files")
    if isinstance(ids, str | int):
        return [str(ids)]
    return [str(doc_id) for doc_id in ids]


def _read_id_file(path: StrPath) -> list[str]:
    """Return the lines of a file that are not blank. Spaces around them are kept."""
    import click

    try:
        with click.open_file(os.fspath(path), encoding="utf-8-sig") as file:
            return [line.removesuffix("\n") for line in file if line.strip()]
    except UnicodeDecodeError as error:
        raise DefragError(f"{path}: not valid UTF-8; save it as UTF-8") from error


def _convert_lines_to_ids(
    lines: list[str], splits: list[StoredFolder], workers: Workers
) -> list[str]:
    """Strip the spaces around each line, unless a document has, or had, an id with those spaces."""
    spaced_lines = {line for line in lines if line != line.strip()}
    if not spaced_lines:
        return lines
    earlier_removals = collect_removals(splits)
    exact_ids = {line for line in spaced_lines if is_removed_id(earlier_removals, line)}
    for present_ids in _map_over_shards(splits, workers, _find_present_ids, spaced_lines):
        exact_ids.update(present_ids)
    return [line if line in exact_ids else line.strip() for line in lines]


def _find_present_ids(folder: StoredFolder, shard_numbers: range, ids: set[str]) -> set[str]:
    """Return those of the `ids` that a document in these shards has."""
    present_ids: set[str] = set()
    for shard_number in shard_numbers:
        present_ids |= ids.intersection(folder.shard(shard_number).table["id"].to_pylist())
    return present_ids


def _check_doc_numbers(docs: set[int], folder: StoredFolder) -> None:
    """Raise DefragError unless each of these numbers names one record of the folder."""
    if not docs:
        return
    if folder.is_blend:
        raise DefragError("each source of a blend numbers its own documents: use --id, not --doc")
    record_count = count_records(folder.manifest)
    if max(docs) >= record_count:
        problem = f"the documents are numbered from 0 to {record_count - 1}"
        raise DefragError(f"--doc {max(docs)}: {problem}")


def _read_evaluation(
    decontaminate: StrPath | Iterable[StrPath], question_field: str | Iterable[str]
) -> Evaluation | None:
    """Read the items of the evaluation files, or return None if no file is named."""
    # Building settings checks the two options as `pack` does. Any valid chunk size will do.
    settings = Settings.from_options(
        2, {"decontaminate": decontaminate, "question_field": question_field}
    )
    return Evaluation.read(settings.options["decontaminate"], settings.options["question_field"])


def _find_contaminated(
    splits: list[StoredFolder], evaluation: Evaluation, scratch_folder: Path, workers: Workers
) -> list[tuple[int, ContaminationMatch]]:
    """Return the documents that contain an evaluation item, each after its file's number.

    The documents are put together again first, since an item may lie across a cut.
    """
    source = open_packed_source("", splits, scratch_folder / "partition", workers)
    tasks = [(part, evaluation.questions) for part in source.split_for_tasks(workers)]
    task_matches = workers.run("screening", _search_documents, tasks)
    return [match for matches in task_matches for match in matches]


def _search_documents(
    source: PackedSource, questions: Questions
) -> list[tuple[int, ContaminationMatch]]:
    """Search one task's documents for evaluation items. Return (evaluation file, match) pairs."""
    folder = source.folders[0]
    tokenizer = load_stored_tokenizer(folder.location, folder.layout["tokenizer"])
    matches = []
    for block_slice, read_block in zip(source.slices, source.blocks(), strict=True):
        block = read_block()
        token_lists = read_integer_lists(block, TOKENS)
        documents = Fragments(token_lists.tokens, token_lists.offsets, tokenizer.vocabulary.pieces)
        ids = block.document_ids(None)
        for row, file_number, line, words in questions.matches(documents):
            doc = block_slice.docs[row]
            match = ContaminationMatch(doc=doc, id=ids[row], line=line, words=words)
            matches.append((file_number, match))
    return matches


def _check_not_misspelled(
    unknown_ids: list[str],
    matched_ids: set[str | None],
    splits: list[StoredFolder],
    workers: Workers,
) -> None:
    """Raise DefragError if an id that matched nothing is nearly that of a document that stays.

    One list of ids may serve many folders, so an id that is simply absent is no error.
    """
    by_spelling = {_normalize_id(doc_id): doc_id for doc_id in unknown_ids}
    by_path = {os.path.abspath(doc_id): doc_id for doc_id in unknown_ids}
    _map_over_shards(splits, workers, _check_spellings_in_shards, by_spelling, by_path, matched_ids)


def _check_spellings_in_shards(
    folder: StoredFolder,
    shard_numbers: range,
    unknown_by_spelling: dict[str, str],
    unknown_by_path: dict[str, str],
    matched_ids: set[str | None],
) -> None:
    """Raise DefragError if a document that stays in these shards has an id like an unknown one.

    The two dicts map the normalized spelling and the absolute path of each unknown id to that id.
    """
    # A text file's id is its path below some prefix, and the user may give more or less of it.
    prefixes = {entry["id_prefix"] for entry in folder.original_inputs if "id_prefix" in entry}
    for shard_number in shard_numbers:
        stored_ids = folder.shard(shard_number).table["id"].drop_null().to_pylist()
        for stored_id in set(stored_ids) - matched_ids:
            candidates = [unknown_by_spelling.get(_normalize_id(stored_id))]
            if prefixes:
                for prefix in prefixes:
                    candidates.append(unknown_by_path.get(os.path.abspath(prefix + stored_id)))
                for slash in re.finditer("/", stored_id):
                    path_tail = stored_id[slash.end() :]
                    candidates.append(unknown_by_spelling.get(_normalize_id(path_tail)))
            misspelled_ids = [candidate for candidate in candidates if candidate]
            if misspelled_ids:
                advice = f"write {stored_id!r}, or leave it out"
                raise DefragError(f"{misspelled_ids[0]!r} matches nothing: {advice}")


def _normalize_id(doc_id: str) -> str:
    """Return a form of an id that is the same for its usual variants in case and punctuation."""
    folded = unicodedata.normalize("NFKC", doc_id).casefold()
    return " ".join(_OPTIONAL_ID_PARTS.sub(" ", folded).split())


# Editing one folder


def _remove_from_folder(
    folder: StoredFolder, ids: set[str], docs: set[int], staging_folder: Path, workers: Workers
) -> _FolderResult:
    """Write one folder's files to `staging_folder`, without the documents in `ids` or `docs`."""
    edits = _ShardChanges()
    for task_edits in _map_over_shards([folder], workers, _edit_shards, ids, docs, staging_folder):
        edits.removed_spans += task_edits.removed_spans
        edits.checksums |= task_edits.checksums
        edits.counts.update(task_edits.counts)
        edits.remaining.update(task_edits.remaining)
    document_count = len({(span.id, span.input, span.doc) for span in edits.removed_spans})
    edits.counts["documents"] = document_count
    edits.counts["tokens"] = sum(span.length for span in edits.removed_spans)

    # Records that are in no chunk are remembered too, or a later run might pack them, for example
    # with a larger budget.
    manifest = copy.deepcopy(folder.manifest)
    records = _identify_documents(edits.removed_spans, manifest["inputs"])
    if SET_ASIDE in manifest["files"]:
        records += _purge_set_aside(folder, ids, staging_folder / SET_ASIDE)
        edits.checksums[SET_ASIDE] = compute_checksum(staging_folder / SET_ASIDE)
    if LEFT_OUT in manifest["files"]:
        for row in purge_left_out(folder, ids, docs, staging_folder / LEFT_OUT):
            fingerprint = manifest["inputs"][row["input"]]["fingerprint"]
            records.append(_RemovedRecord(row["id"], record_removal(row["id"], fingerprint, None)))
        edits.checksums[LEFT_OUT] = compute_checksum(staging_folder / LEFT_OUT)
    if edits.remaining["tokens"] == 0:
        return _FolderResult(None, edits.counts, records)

    for name in manifest["files"].keys() - edits.checksums.keys():
        folder.link_file(name, staging_folder)
    manifest["files"] |= edits.checksums
    if records:
        manifest["recipe"] = None  # it would bring the records back
        _drop_contamination_quotes(manifest["report"], ids, docs)
    if edits.removed_spans:
        manifest["ledger"] = _update_ledger(folder, manifest["ledger"], edits.removed_spans)
        manifest["report"] = _update_report(manifest, edits.remaining, document_count)
        manifest["report"] = add_context_to_report(manifest, staging_folder.joinpath, workers)
    return _FolderResult(manifest, edits.counts, records)


def _identify_documents(
    removed_spans: list[_RemovedSpan], inputs: list[InputEntry]
) -> list[_RemovedRecord]:
    """Return what is to be remembered of the documents that these spans belonged to.

    A document's digest is the sum of its spans' digests. Each repeat of a document is summed by
    itself, since it may be cut in other places.
    """
    digests_by_copy: dict[tuple[str | None, int, int, int], dict[int, int]] = defaultdict(dict)
    for span in removed_spans:
        # A blend may hold one span several times, and keying by its start counts it once.
        digests_by_copy[span.id, span.input, span.doc, span.repeat][span.start] = span.digest

    records = []
    for (doc_id, input_number, _, _), span_digests in digests_by_copy.items():
        digest = sum(span_digests.values()) % 2**64
        fingerprint = inputs[input_number]["fingerprint"]
        records.append(_RemovedRecord(doc_id, record_removal(doc_id, fingerprint, digest)))
    return records


def _purge_set_aside(
    folder: StoredFolder, ids: set[str], destination: Path
) -> list[_RemovedRecord]:
    """Copy set-aside.jsonl, which quotes bad records, without the content of those with these ids.

    Return the records that were purged.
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
            if record_id in ids:
                # The entry names only its file, so every input that may contain that file counts.
                removals = [
                    record_removal(record_id, input_entry["fingerprint"], None)
                    for input_entry in folder.manifest["inputs"]
                    if entry["file"].startswith(input_entry["name"])
                ]
                records.append(_RemovedRecord(record_id, merge_removals(removals)))
                entry = redact_set_aside_entry(entry)
            new_file.write(json.dumps(entry).encode() + b"\n")
    return records


def _get_set_aside_id(entry: dict[str, Any], id_field: str | None) -> str | None:
    """Return the id of the record that an entry of set-aside.jsonl quotes."""
    if earlier_releases.may_have_id_only_in_record(entry):
        return RecordBlock([entry["record"]], "", [1], 0, 0).document_ids(id_field)[0]
    return str(entry["id"])


def _drop_contamination_quotes(report: StoredReport, ids: set[str], docs: set[int]) -> None:
    """Delete the report's contamination matches that quote one of the removed records."""
    for contamination in report.get("contamination") or ():
        contamination["matches"] = [
            match
            for match in contamination["matches"]
            if match["id"] not in ids and match["doc"] not in docs
        ]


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

    attention = default_attention(manifest["has_targets"])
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
    folder: StoredFolder, shard_numbers: range, ids: set[str], docs: set[int], staging_folder: Path
) -> _ShardChanges:
    """Rewrite those of the shards that hold a document in `ids` or `docs`. This is one task.

    For a blend, `docs` numbers the documents across all sources, one source after another.
    """
    first_doc_of_source = lengths_to_offsets([count_records(run) for run in folder.runs])
    wanted_docs = np.array(list(docs), np.int64)
    edits = _ShardChanges()
    for shard_number in shard_numbers:
        shard = folder.shard(shard_number, with_hashes=True)
        span_docs = shard.column("doc")
        if folder.is_blend:
            span_docs = span_docs + first_doc_of_source[shard.column("source")]
        rows_by_id = find_matching_rows(shard.table["id"], ids)
        rows_by_doc = np.flatnonzero(np.isin(span_docs, wanted_docs))
        removed_rows = np.union1d(rows_by_id, rows_by_doc)

        if len(removed_rows) > 0:
            edits.removed_spans += _describe_spans(shard, removed_rows)
            old_token_counts = shard.token_counts
            shard = _delete_spans(shard, removed_rows, folder.layout["pad_id"])
            is_changed = shard.token_counts < old_token_counts
            edits.counts["chunks_changed"] += int(np.count_nonzero(is_changed))
            edits.counts["chunks_emptied"] += int(
                np.count_nonzero(shard.token_counts[is_changed] == 0)
            )
            edits.counts["shards_rewritten"] += 1
            edits.checksums |= write_shard(staging_folder, shard_number, shard)
        edits.remaining.update(tally_plan(shard.plan(), folder.chunk_size, len(shard)))
    return edits


def _describe_spans(shard: Chunks, rows: Array) -> list[_RemovedSpan]:
    """Return what must be known of these rows of the shard's spans once they are removed."""
    table = shard.table.select(["id", "input", "doc", "start", "length"])
    table = table.append_column("repeat", numbers_to_arrow(shard.plan()["repeat"]))
    table = table.append_column("digest", numbers_to_arrow(shard.hash_spans(None)))
    return [_RemovedSpan(**row) for row in table.take(numbers_to_arrow(rows)).to_pylist()]


def _delete_spans(shard: Chunks, removed_rows: Array, pad_id: int) -> Chunks:
    """Return a copy of the shard without these rows of its spans, which must be in order.

    The remaining spans move to the front of their chunks, so that padding stays at the end.
    """
    kept_rows = np.delete(np.arange(len(shard.table)), removed_rows)
    plan = shard.plan()[kept_rows]
    _clear_outdated_scores(plan, shard, kept_rows, removed_rows)

    # Close the gaps, and note where each token moves in the flattened array of chunks.
    chunk_rows = plan["chunk"] - shard.numbers[0]
    chunk_positions = chunk_rows * shard.tokens.shape[1]
    old_positions = concatenate_ranges(chunk_positions + plan["offset"], plan["length"])
    plan["offset"] = sum_earlier_in_chunk(plan, plan["length"])
    new_positions = concatenate_ranges(chunk_positions + plan["offset"], plan["length"])

    # Number each chunk's groups from 0 again, since a whole group may have been removed.
    starts_group = mark_run_starts(plan["chunk"], plan["group"]).astype(np.int64)
    groups_started = sum_earlier_in_chunk(plan, starts_group) + starts_group
    plan["group"] = groups_started - 1

    def move_tokens(old_values: Array, padding: int) -> Array:
        new_values = np.full(old_values.shape, padding, old_values.dtype)
        new_values.ravel()[new_positions] = old_values.ravel()[old_positions]
        return new_values

    targets = shard.targets()
    target_bits = None
    if targets is not None:
        target_bits = np.packbits(move_tokens(targets, padding=0), axis=1)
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
