"""Recognise removed, contaminated and held-out texts, in a run's documents and in packed folders.

A document is looked up under two hashes: its content hash, and the hash of its decoded tokens. For
plain text the two are usually equal. The second one is all that is known of a document that came as
token ids, or from a folder of an earlier release, so excluded texts are listed under both.

`pack` leaves out what it recognises. `shuffle`, `remove` and the loaders only copy or serve whole
chunks, so they stop instead.
"""

import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from defrag._version import __version__
from defrag.documents.buffer import CONTENT_HASH, hash_spans
from defrag.documents.exclusions import (
    ANY_REASON,
    HASH_DTYPE,
    Exclusion,
    Exclusions,
    hashes_to_numpy,
)
from defrag.documents.fetch import TOKENS
from defrag.documents.removals import Removals, is_removed, is_removed_id
from defrag.folder.lineage import (
    check_removals_are_known,
    collect_removals,
    find_own_validation_folder,
    is_among,
)
from defrag.folder.manifest import EXCLUDED, count_shards, shard_file_name
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import read_spans
from defrag.read.packed import PackedSource, open_packed_source
from defrag.support.arrays import Array, numbers_to_arrow
from defrag.support.errors import DefragError, log
from defrag.support.files import compute_digest
from defrag.support.workers import INLINE_WORKERS, Workers
from defrag.tokenize.content_hash import TokenHasher
from defrag.tokenize.documents import read_integer_lists
from defrag.tokenize.tokenizer import load_stored_tokenizer
from retrievers.kernels import get_cache_folder

T = TypeVar("T")

# A folder's tokens are compared too if, of so many documents, more than this share decode to another
# text than their own. A smaller share comes from Unicode normalisation, and is not worth a full read.
_SAMPLED_DOCUMENTS = 256
_MAX_SHARE_OF_ALTERED_TEXTS = 0.1


class HashedDocuments(NamedTuple):
    """Consecutive records, with all that they can be recognised by. Each has a row in every array."""

    docs: Array
    ids: list[str | None]
    #: The fingerprint of each record's input.
    fingerprints: list[str]
    #: Record i has the tokens `tokens[offsets[i] : offsets[i + 1]]`, which may be none.
    tokens: Array
    offsets: Array
    content_hashes: Array
    token_hashes: Array

    def find_exclusions(self, exclusions: Exclusions, removals: Removals) -> Array:
        """Return the bits of `Exclusion` that apply to each record."""
        reasons = exclusions.look_up(self.content_hashes) | exclusions.look_up(self.token_hashes)
        if any(removals.values()):
            for row in np.flatnonzero(np.diff(self.offsets)).tolist():
                document_id = self.ids[row]
                if not is_removed_id(removals, document_id):
                    continue
                if is_removed(removals, document_id, self._list_evidence(row)):
                    reasons[row] |= np.uint8(Exclusion.REMOVED)
        return np.asarray(reasons)

    def get_hashes(self, row: int) -> set[bytes]:
        """Return the one or two hashes that a record's text is known by."""
        hashes = {self.content_hashes[[row]].tobytes(), self.token_hashes[[row]].tobytes()}
        return {text_hash for text_hash in hashes if any(text_hash)}

    def _list_evidence(self, row: int) -> list[str | int]:
        """Return all that a removal may have stored together with this record's id."""
        start = self.offsets[[row]]
        length = self.offsets[[row + 1]] - start
        (token_digest,) = hash_spans(self.tokens, None, start, np.zeros(1, np.int64), length)
        hashes = [text_hash.hex() for text_hash in self.get_hashes(row)]
        return [*hashes, self.fingerprints[row], int(token_digest)]


def hash_tokens_of_records(hasher: TokenHasher, tokens: Array, offsets: Array) -> Array:
    """Return the hash of each record's decoded tokens, or zeros for a record that has no tokens."""
    hashes = np.zeros(len(offsets) - 1, HASH_DTYPE)
    rows = np.flatnonzero(np.diff(offsets))
    hashes[rows] = hasher.hash_documents(tokens, offsets, rows).view(HASH_DTYPE)
    return hashes


def load_token_hasher(folder: StoredFolder) -> TokenHasher:
    """Return the hasher for the tokens of a packed folder."""
    return TokenHasher.of(load_stored_tokenizer(folder.location, folder.layout["tokenizer"]))


# Reading the documents of a packed folder


def map_documents(
    folder: StoredFolder, function: Callable[[HashedDocuments], T], scratch: Path, workers: Workers
) -> list[T]:
    """Put a folder's documents together from their spans, and call `function` on each block of them.

    This reads and decodes every token, so it is only for what the stored hashes cannot tell.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as sorting_folder:
        source = open_packed_source("", [folder], Path(sorting_folder, "spans"), workers)
        hasher = load_token_hasher(folder)
        tasks = [(part, hasher, function) for part in source.split_for_tasks(workers)]
        results_by_task = workers.run("hashing", _map_blocks, tasks)
    return [result for results in results_by_task for result in results]


def _map_blocks(
    source: PackedSource, hasher: TokenHasher, function: Callable[[HashedDocuments], T]
) -> list[T]:
    """Run one task of `map_documents`."""
    fingerprints = [entry["fingerprint"] for entry in source.entries()]
    results = []
    for block_slice, read_block in zip(source.slices, source.blocks(), strict=True):
        block = read_block()
        texts = read_integer_lists(block, TOKENS)
        documents = HashedDocuments(
            docs=np.array(block_slice.docs),
            ids=block.document_ids(None),
            fingerprints=[fingerprints[origin] for origin in block.origins or ()],
            tokens=texts.tokens,
            offsets=texts.offsets,
            content_hashes=hashes_to_numpy(block.records[CONTENT_HASH]),
            token_hashes=hash_tokens_of_records(hasher, texts.tokens, texts.offsets),
        )
        results.append(function(documents))
    return results


def collect_exclusions(
    folders: Sequence[StoredFolder], scratch: Path, workers: Workers
) -> Exclusions:
    """Return all the texts that these folders keep out of training.

    A folder of an earlier release has no list, so its validation folder's tokens are hashed instead.
    """
    parts = []
    for folder in folders:
        if EXCLUDED in folder.manifest["files"]:
            parts.append(Exclusions.read(folder.get_checked_path(EXCLUDED)))
            continue
        if folder.is_validation:
            parts += map_documents(folder, _hold_out_all, scratch, workers)
            continue
        validation = find_own_validation_folder(folder)
        if validation is not None and not is_among(validation, folders):
            parts += map_documents(validation, _hold_out_all, scratch, workers)
    return Exclusions.union(parts)


def _hold_out_all(documents: HashedDocuments) -> Exclusions:
    hashes = np.concatenate([documents.content_hashes, documents.token_hashes])
    return Exclusions.of(hashes, Exclusion.HELD_OUT)


# Finding excluded texts in a packed folder


class ExcludedDocument(NamedTuple):
    """A document of a packed folder whose text is excluded."""

    #: The document's number. In a blend, the numbers run on from one source to the next.
    doc: int
    id: str | None
    reasons: int


def find_excluded_documents(
    folder: StoredFolder,
    exclusions: Exclusions,
    removals: Removals,
    scratch: Path,
    workers: Workers,
) -> list[ExcludedDocument]:
    """Return the documents that a folder holds although they are excluded, in ascending order.

    A validation folder is not trained on, so only removals count against it.
    """
    exclusions = exclusions.only(Exclusion.REMOVED if folder.is_validation else ANY_REASON)
    needs_tokens = any(removals.values())
    if len(exclusions) == 0 and not needs_tokens:
        return []

    documents: set[ExcludedDocument] = set()
    with tempfile.TemporaryDirectory(dir=scratch) as shared_folder:
        exclusions = exclusions.share_through(Path(shared_folder))
        shard_runs = workers.split_range(count_shards(folder.layout))
        tasks = [(folder, shard_numbers, exclusions) for shard_numbers in shard_runs]
        for matches, lacks_hashes in workers.run("comparing", _match_stored_hashes, tasks):
            documents.update(matches)
            needs_tokens |= lacks_hashes
        if needs_tokens or _tokens_spell_other_texts(folder):
            match_block = partial(_match_documents, exclusions, removals)
            for matches in map_documents(folder, match_block, scratch, workers):
                documents.update(matches)
    return sorted({document.doc: document for document in documents}.values())


def _tokens_spell_other_texts(folder: StoredFolder) -> bool:
    """Return whether a template or a lossy tokenizer has altered this folder's texts.

    The stored hashes then cannot show a text that is excluded under its tokens alone. Chunks are in
    random order, so the uncut documents of the first shard are a fair sample.
    """
    shard = folder.shard(0, with_hashes=True).without_frames(folder.layout["pad_id"])
    rows = np.flatnonzero(shard.column("length") == shard.column("doc_length"))[:_SAMPLED_DOCUMENTS]
    spans = shard.table.take(numbers_to_arrow(rows)).to_pylist()
    hasher = load_token_hasher(folder)
    altered_count = 0
    for span in spans:
        tokens = shard.tokens[span["chunk"], span["offset"] : span["offset"] + span["length"]]
        altered_count += hasher.hash_document(tokens) != span[CONTENT_HASH]
    return not spans or altered_count > _MAX_SHARE_OF_ALTERED_TEXTS * len(spans)


def _match_stored_hashes(
    folder: StoredFolder, shard_numbers: range, exclusions: Exclusions
) -> tuple[list[ExcludedDocument], bool]:
    """Return the excluded documents in these shards, and whether any document there has no hash."""
    if not folder.has_hashes:
        return [], True
    matches: list[ExcludedDocument] = []
    lacks_hashes = False
    for shard_number in shard_numbers:
        path = folder.get_checked_path(shard_file_name("hashes", shard_number))
        hashes = read_spans(path, ["hash"])["hash"]
        lacks_hashes |= hashes.null_count > 0
        reasons = exclusions.look_up(hashes_to_numpy(hashes))
        rows = np.flatnonzero(reasons)
        if len(rows) > 0:
            shard = folder.shard(shard_number)
            docs = folder.number_documents(shard)[rows].tolist()
            ids = shard.table["id"].take(numbers_to_arrow(rows)).to_pylist()
            matches += map(ExcludedDocument, docs, ids, reasons[rows].tolist())
    return matches, lacks_hashes


def _match_documents(
    exclusions: Exclusions, removals: Removals, documents: HashedDocuments
) -> list[ExcludedDocument]:
    reasons = documents.find_exclusions(exclusions, removals)
    return [
        ExcludedDocument(int(documents.docs[row]), documents.ids[row], int(reasons[row]))
        for row in np.flatnonzero(reasons)
    ]


def describe_excluded_documents(documents: Sequence[ExcludedDocument]) -> str:
    """Return a phrase such as "3 documents (the first has the id 'a') whose text was removed"."""
    reasons = Exclusion(int(np.bitwise_or.reduce([document.reasons for document in documents])))
    first = documents[0]
    example = f"is number {first.doc}" if first.id is None else f"has the id {first.id!r}"
    counted = (
        "1 document (it" if len(documents) == 1 else f"{len(documents):,} documents (the first"
    )
    words = " or ".join(reason.words for reason in reasons)
    return f"{counted} {example}) whose text is listed as {words}"


def check_can_be_combined(
    folders: Sequence[StoredFolder], scratch: Path, workers: Workers
) -> Exclusions:
    """Stop if one of these folders holds a text that they exclude, and return all that they exclude."""
    exclusions = collect_exclusions(folders, scratch, workers)
    if len(folders) == 1:
        return exclusions
    for folder in folders:
        removals = collect_removals([other for other in folders if other is not folder])
        documents = find_excluded_documents(folder, exclusions, removals, scratch, workers)
        if documents:
            raise DefragError(
                f"Cannot use these folders together: {folder.path} holds "
                f"{describe_excluded_documents(documents)} by one of them. Repack them in one run "
                "of `defrag pack`, which keeps such texts out of training."
            )
    return exclusions


def check_may_replace(
    replaced: Sequence[StoredFolder],
    sources: Sequence[StoredFolder],
    scratch: Path,
    workers: Workers,
    removed_docs: Collection[int] = (),
) -> Exclusions:
    """Stop if a copy of the `sources` would bring back a text that the folders it replaces exclude.

    Return all that those exclude. The copy lacks the documents that `removed_docs` numbers.
    """
    check_removals_are_known(replaced, sources)
    replaced = [folder for folder in replaced if not is_among(folder, sources)]
    exclusions = collect_exclusions(replaced, scratch, workers)
    removals = collect_removals(replaced)
    for source in sources:
        documents = find_excluded_documents(source, exclusions, removals, scratch, workers)
        documents = [document for document in documents if document.doc not in removed_docs]
        if documents:
            raise DefragError(
                f"{replaced[0].path} is not replaced, because {source.path} holds "
                f"{describe_excluded_documents(documents)} there. Remove that text from "
                f"{source.path} too, or choose another output."
            )
    return exclusions


def check_once_that_they_can_be_combined(folders: Sequence[StoredFolder]) -> None:
    """Run `check_can_be_combined` for a loader, unless these very folders have passed it before.

    The check reads every document's hash, so a pass is noted in the user's cache.
    """
    if len(folders) < 2 or not any(folder.excludes_texts for folder in folders):
        return
    contents = [[folder.manifest["files"], folder.manifest.get("removed")] for folder in folders]
    # For a folder of an earlier release, the result also depends on what lies beside it.
    for folder in folders:
        if EXCLUDED not in folder.manifest["files"]:
            validation = find_own_validation_folder(folder)
            contents.append([validation.manifest["files"] if validation else None])
    note = get_cache_folder("checked-blends") / compute_digest(
        [__version__, *sorted(map(compute_digest, contents))]
    )
    if note.exists():
        return

    with tempfile.TemporaryDirectory(prefix="defrag-") as scratch:
        check_can_be_combined(folders, Path(scratch), INLINE_WORKERS)
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    except OSError as error:
        log.warning(
            "These folders will be compared again at every start, because the result cannot be "
            "saved (%s). Set DEFRAG_CACHE to a folder that can be written.",
            error,
        )
