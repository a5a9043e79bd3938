"""Work out which records a `remove` is about: those that the user named, and their exact copies.

In this module, `splits` is a packed folder, followed by its validation folder if it has one.
"""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from defrag.documents.exclusions import HASH_DTYPE, Exclusion, Exclusions
from defrag.documents.fetch import TOKENS
from defrag.documents.removals import Removals, describe_removal, is_removed_id, merge_removals
from defrag.folder.lineage import collect_removals
from defrag.folder.manifest import SET_ASIDE, count_records, count_shards
from defrag.folder.reader import StoredFolder
from defrag.folder.report import ContaminationMatch
from defrag.folder.shards import Chunks, get_content_hashes
from defrag.folder.trace import find_matching_rows, read_left_out_batches
from defrag.options import StrPath
from defrag.read.packed import PackedSource, open_packed_source
from defrag.recognition import load_token_hasher
from defrag.select.decontamination.evaluation import Evaluation, Screen
from defrag.settings import Settings
from defrag.support.arrays import Array, numbers_to_arrow
from defrag.support.errors import DefragError
from defrag.support.workers import Workers
from defrag.tokenize.content_hash import TokenHasher
from defrag.tokenize.documents import read_integer_lists
from defrag.tokenize.tokenizer import load_stored_tokenizer
from retrievers import Fragments

T = TypeVar("T")

# The parts that one id is often written with and without: a URL's scheme, a trailing ".0", leading
# zeros, and punctuation.
_OPTIONAL_ID_PARTS = re.compile(r"^https?://(www\.)?|\.0$|\b0+(?=\d)|[\W_]+")


def map_over_shards(
    folders: list[StoredFolder], workers: Workers, task: Callable[..., T], *arguments: Any
) -> list[T]:
    """Call task(folder, shard_numbers, *arguments) on runs of shards that cover all the folders."""
    tasks = []
    for folder in folders:
        for shard_numbers in workers.split_range(count_shards(folder.layout)):
            tasks.append((folder, shard_numbers, *arguments))
    return workers.run("removing", task, tasks)


def find_named_rows(folder: StoredFolder, shard: Chunks, ids: set[str], docs: set[int]) -> Array:
    """Return the rows of a shard's spans whose document has one of these ids or numbers."""
    rows_by_id = find_matching_rows(shard.table["id"], ids)
    is_named = np.isin(folder.number_documents(shard), np.fromiter(docs, np.int64, len(docs)))
    return np.union1d(rows_by_id, np.flatnonzero(is_named))


# What is remembered of the named records


class NamedRecord(NamedTuple):
    """A record that the user named, whether it is in a chunk or was left out."""

    doc: int
    id: str | None
    #: The fingerprint of the record's input.
    fingerprint: str
    #: The hashes that its text is known by. There are none if the folder cannot tell.
    hashes: frozenset[bytes]


def identify_records(
    splits: list[StoredFolder], ids: set[str], docs: set[int], workers: Workers
) -> list[NamedRecord]:
    """Return the records that have one of these ids or numbers, except bad ones without a hash."""
    hasher = load_token_hasher(splits[0])
    records: list[NamedRecord] = []
    has_ids = False
    for folder in splits:
        fragments_by_doc = defaultdict(list)
        for of_task in map_over_shards([folder], workers, _read_named_fragments, ids, docs):
            has_ids |= of_task.has_ids
            for fragment in of_task.fragments:
                fragments_by_doc[fragment.record.doc].append(fragment)
        records += [_identify_document(parts, hasher) for parts in fragments_by_doc.values()]

        for batch in read_left_out_batches(folder):
            has_ids |= batch["id"].null_count < len(batch)
            rows = np.union1d(
                find_matching_rows(batch["id"], ids), find_matching_rows(batch["doc"], docs)
            )
            for row in batch.take(numbers_to_arrow(rows)).to_pylist():
                fingerprint = folder.manifest["inputs"][row["input"]]["fingerprint"]
                hashes = frozenset([row["hash"]] if row.get("hash") else [])
                records.append(NamedRecord(row["doc"], row["id"], fingerprint, hashes))
        records += [
            record for record in list_set_aside(folder) if record.id in ids or record.doc in docs
        ]

    if ids and not has_ids:
        raise DefragError(
            f"No document in {splits[0].path} has an id, so no id can match. Name the documents by "
            "their numbers with --doc, or pack the text again with --id-field."
        )
    return records


def list_set_aside(folder: StoredFolder) -> Iterator[NamedRecord]:
    """Yield the bad records that the folder has set aside, as far as their texts could be hashed."""
    if SET_ASIDE not in folder.manifest["files"]:
        return
    with folder.get_checked_path(SET_ASIDE).open("rb") as file:
        for entry in map(json.loads, file):
            if entry.get("hash"):
                hashes = frozenset([bytes.fromhex(entry["hash"])])
                yield NamedRecord(entry["doc"], entry["id"], "", hashes)


class _Fragment(NamedTuple):
    """One span of a named document. Its `record` has only the stored hash, if there is one."""

    record: NamedRecord
    start: int
    tokens: Array
    doc_length: int


class _ShardFragments(NamedTuple):
    fragments: list[_Fragment]
    #: Whether any document in the shards has an id.
    has_ids: bool


def _read_named_fragments(
    folder: StoredFolder, shard_numbers: range, ids: set[str], docs: set[int]
) -> _ShardFragments:
    """Return the fragments of the named documents in these shards."""
    fragments = []
    has_ids = False
    for shard_number in shard_numbers:
        shard = folder.shard(shard_number, with_hashes=True)
        has_ids |= shard.table["id"].null_count < len(shard.table)
        rows = find_named_rows(folder, shard, ids, docs)
        if len(rows) > 0:
            shard = shard.without_frames(folder.layout["pad_id"])
        spans = shard.table.take(numbers_to_arrow(rows))
        stored_hashes = get_content_hashes(spans).to_pylist()
        span_docs = folder.number_documents(shard)[rows].tolist()
        for span, doc, stored in zip(spans.to_pylist(), span_docs, stored_hashes, strict=True):
            fingerprint = folder.manifest["inputs"][span["input"]]["fingerprint"]
            record = NamedRecord(
                doc, span["id"], fingerprint, frozenset([stored] if stored else [])
            )
            chunk = shard.tokens[span["chunk"] - shard.numbers[0]]
            tokens = np.array(chunk[span["offset"] : span["offset"] + span["length"]])
            fragments.append(_Fragment(record, span["start"], tokens, span["doc_length"]))
    return _ShardFragments(fragments, has_ids)


def _identify_document(fragments: list[_Fragment], hasher: TokenHasher) -> NamedRecord:
    """Return a document's record, with the hash of its tokens if these fragments have them all."""
    record, _, first_tokens, doc_length = fragments[0]
    tokens = np.zeros(doc_length, first_tokens.dtype)
    is_known = np.zeros(doc_length, bool)
    for fragment in fragments:
        positions = slice(fragment.start, fragment.start + len(fragment.tokens))
        tokens[positions] = fragment.tokens
        is_known[positions] = True
    if not is_known.all():
        return record
    return record._replace(hashes=record.hashes | {hasher.hash_document(tokens)})


def remember_records(
    records: list[NamedRecord], *, keep_copies: bool
) -> tuple[Exclusions, Removals]:
    """Return how later runs recognise these records: by their texts, and by their ids."""
    removed_hashes: set[bytes] = set()
    removals = []
    for record in records:
        evidence: list[str] = []
        if not record.hashes and record.id is not None:
            evidence = [record.fingerprint]
        elif keep_copies:
            evidence = [text_hash.hex() for text_hash in record.hashes]
        else:
            removed_hashes |= record.hashes
        removals.append(describe_removal(record.id, evidence))
    hashes = np.frombuffer(b"".join(removed_hashes), HASH_DTYPE)
    return Exclusions.of(hashes, Exclusion.REMOVED), merge_removals(removals)


# Reading and checking what the user named


def list_ids(ids: str | Iterable[str | int]) -> list[str]:
    """Return one id or several as a list of strings."""
    if isinstance(ids, os.PathLike):
        raise DefragError(
            "The argument `ids` takes the ids themselves. To read them from a file, pass its path "
            "as `id_files`."
        )
    if isinstance(ids, str | int):
        return [str(ids)]
    return [str(doc_id) for doc_id in ids]


def read_id_file(path: StrPath) -> list[str]:
    """Return the lines of a file that are not blank. Spaces around them are kept."""
    import click

    try:
        with click.open_file(os.fspath(path), encoding="utf-8-sig") as file:
            return [line.removesuffix("\n") for line in file if line.strip()]
    except UnicodeDecodeError as error:
        raise DefragError(
            f"{path}: This file of ids is not valid UTF-8. Save it as UTF-8."
        ) from error


def convert_lines_to_ids(
    lines: list[str], splits: list[StoredFolder], workers: Workers
) -> list[str]:
    """Strip the spaces around each line, unless a document has, or had, an id with those spaces."""
    spaced_lines = {line for line in lines if line != line.strip()}
    if not spaced_lines:
        return lines
    earlier_removals = collect_removals(splits)
    exact_ids = {line for line in spaced_lines if is_removed_id(earlier_removals, line)}
    for present_ids in map_over_shards(splits, workers, _find_present_ids, spaced_lines):
        exact_ids.update(present_ids)
    return [line if line in exact_ids else line.strip() for line in lines]


def _find_present_ids(folder: StoredFolder, shard_numbers: range, ids: set[str]) -> set[str]:
    """Return those of the `ids` that a document in these shards has."""
    present_ids: set[str] = set()
    for shard_number in shard_numbers:
        present_ids |= ids.intersection(folder.shard(shard_number).table["id"].to_pylist())
    return present_ids


def check_doc_numbers(docs: set[int], folder: StoredFolder) -> None:
    """Raise DefragError unless each of these numbers names one record of the folder."""
    if not docs:
        return
    if folder.is_blend:
        raise DefragError(
            "Each source of a blend numbers its own documents, so a number is ambiguous. Name the "
            "documents with --id, not --doc."
        )
    record_count = count_records(folder.manifest)
    if max(docs) >= record_count:
        raise DefragError(
            f"--doc {max(docs)}: There is no such document. The documents are numbered from 0 to "
            f"{record_count - 1}."
        )


def read_evaluation(
    decontaminate: StrPath | Iterable[StrPath], question_field: str | Iterable[str]
) -> Evaluation | None:
    """Read the items of the evaluation files, or return None if no file is named."""
    # Building settings checks the two options as `pack` does. Any valid chunk size will do.
    settings = Settings.from_options(
        2, {"decontaminate": decontaminate, "question_field": question_field}
    )
    return Evaluation.read(settings.options["decontaminate"], settings.options["question_field"])


def find_contaminated(
    splits: list[StoredFolder], evaluation: Evaluation, scratch_folder: Path, workers: Workers
) -> list[tuple[int, ContaminationMatch]]:
    """Return the documents that contain an evaluation item, each after its file's number.

    The documents are put together again first, since an item may lie across a cut.
    """
    source = open_packed_source("", splits, scratch_folder / "partition", workers)
    screen = evaluation.save(scratch_folder)
    tasks = [(part, screen) for part in source.split_for_tasks(workers)]
    task_matches = workers.run("screening", _search_documents, tasks)
    return [match for matches in task_matches for match in matches]


def _search_documents(source: PackedSource, screen: Screen) -> list[tuple[int, ContaminationMatch]]:
    """Search one task's documents for evaluation items. Return (evaluation file, match) pairs."""
    folder = source.folders[0]
    tokenizer = load_stored_tokenizer(folder.location, folder.layout["tokenizer"])
    matches = []
    for block_slice, read_block in zip(source.slices, source.blocks(), strict=True):
        block = read_block()
        token_lists = read_integer_lists(block, TOKENS)
        documents = Fragments(token_lists.tokens, token_lists.offsets, tokenizer.vocabulary.pieces)
        ids = block.document_ids(None)
        for row, file_number, line, words in screen.find_matches(documents):
            doc = block_slice.docs[row]
            match = ContaminationMatch(doc=doc, id=ids[row], line=line, words=words)
            matches.append((file_number, match))
    return matches


def check_not_misspelled(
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
    map_over_shards(splits, workers, _check_spellings_in_shards, by_spelling, by_path, matched_ids)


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
            for prefix in prefixes:
                path = prefix + stored_id
                candidates.append(unknown_by_path.get(os.path.abspath(path)))
                for slash in re.finditer("/", path):
                    path_tail = path[slash.end() :]
                    candidates.append(unknown_by_spelling.get(_normalize_id(path_tail)))
            misspelled_ids = [candidate for candidate in candidates if candidate]
            if misspelled_ids:
                raise DefragError(
                    f"The id {misspelled_ids[0]!r} matches nothing, but the folder has a very "
                    f"similar one. If you meant that document, write {stored_id!r}. Otherwise "
                    "leave the id out."
                )


def _normalize_id(doc_id: str) -> str:
    """Return a form of an id that is the same for its usual variants in case and punctuation."""
    folded = unicodedata.normalize("NFKC", doc_id).casefold()
    return " ".join(_OPTIONAL_ID_PARTS.sub(" ", folded).split())
