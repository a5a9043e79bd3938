"""Find exact and near-duplicate documents in the whole corpus, and drop them for --dedupe.

similarity.py defines what a duplicate is. The validation split uses the same definition and the
same search, to keep duplicates in one split. The search has three steps:

1. The workers hash and sketch (MinHash) every document's compared text. One query finds the
   documents with equal hashes.
2. Locality-sensitive hashing (LSH) proposes pairs among the others: an external shuffle brings
   together the sketches that agree in a band.
3. The workers verify a proposed pair by comparing the two documents' shingles.

Fine-tuning examples go through the first two steps by their turns, and again by their tokens, which
is all that some of them have. Plain text and examples are searched apart, so neither is ever a
duplicate of the other. A pair is always a row of two document numbers, the earlier one first.
"""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import Buffer
from defrag.documents.table import Block, DocumentRows, DocumentTable, Status, TokenStore
from defrag.plan.repetition import SKETCH_BANDS, SKETCH_BINS, find_candidate_pairs
from defrag.select import similarity
from defrag.select.queries import QueryResources, ValuesByDocument, as_records, load_checked
from defrag.support.arrays import (
    Array,
    arrow_to_structs,
    group_rows_by_value,
    hash_integers,
    index_within_runs,
    lengths_to_offsets,
    lists_to_arrow,
    mark_run_starts,
    structs_to_arrow,
)
from defrag.support.external_shuffle import (
    ExternalShuffle,
    Partition,
    ScatterFile,
    open_external_shuffle,
)
from defrag.support.files import save_array
from defrag.support.workers import Workers, start_workers
from defrag.tokenize.backends import Texts

#: One task verifies about this many pairs, and holds about this many tokens at a time.
_PAIRS_PER_TASK = 1 << 12
_TOKENS_PER_BATCH = 1 << 22
#: One task of the LSH step holds the sketches of about this many documents.
_DOCUMENTS_PER_PARTITION = 1 << 19
# Candidates are verified in rounds, the likeliest first, so that a cluster of n duplicates costs
# about n comparisons and not n squared. More rounds find a few more pairs.
_ROUNDS_FOR_SPLIT = 8
_ROUNDS_FOR_DEDUPE = 16
_CANDIDATES_PER_ROUND = 2

_SKETCH = np.dtype([("doc", "i8"), ("sketch", "u1", SKETCH_BINS)])
NO_PAIRS = np.zeros((0, 2), np.int64)
_QUERY_RESOURCES_IN_MEMORY = 1 << 30


def drop_duplicates(
    table: DocumentTable, near: bool, folder: Path, resources: QueryResources, workers: Workers
) -> DocumentTable:
    """Drop each selected document that duplicates an earlier one which is kept.

    With `near`, near-duplicates are dropped too. A document is only ever dropped for one that it
    matches itself, never through a chain of similar ones.
    """
    resources = resources.within("dedupe")
    searches = _list_searches(table, resources, workers)
    pairs = np.vstack([_pair_with_originals(search, near) for search in searches])
    pairs = _sort_by_later_document(pairs)
    dropped = ValuesByDocument.save(
        [as_records(doc=pairs[:, 1], original=pairs[:, 0])], resources.scratch / "dropped"
    )
    return table.update("deduplicating", partial(_mark_duplicates, dropped), folder, workers)


def _pair_with_originals(search: "_Search", near: bool) -> Array:
    """Return pairs of a document that is kept and a duplicate that is dropped for it."""
    exact, same_tokens, candidates = search.find(near)
    # The first document of each set of exact duplicates stands for them all.
    same_tokens = same_tokens[~np.isin(same_tokens, exact[:, 1]).any(axis=1)]
    candidates = candidates[~np.isin(candidates, exact[:, 1]).any(axis=1)]
    inexact = _choose_duplicates(search, same_tokens, candidates)
    # If an exact duplicate's original is dropped too, it matches what that one matches.
    originals = _replace_dropped(exact[:, 0], inexact)
    return np.vstack([inexact, np.column_stack([originals, exact[:, 1]])])


def _mark_duplicates(dropped: ValuesByDocument, rows: DocumentRows) -> None:
    duplicates, originals = dropped.look_up(rows, "original")
    rows.drop(duplicates, Status.DUPLICATE)
    rows.duplicate_of[duplicates] = originals


def find_duplicate_pairs(
    table: DocumentTable, near: bool, resources: QueryResources, workers: Workers
) -> Array:
    """Return enough pairs to connect every cluster of duplicates among the selected documents."""
    pairs = []
    for search in _list_searches(table, resources.within("split"), workers):
        exact, same_tokens, candidates = search.find(near)
        pairs += [exact, same_tokens, _connect_near_duplicates(search, candidates)]
    return np.vstack(pairs)


def _list_searches(
    table: DocumentTable, resources: QueryResources, workers: Workers
) -> list["_Search"]:
    """Return one search for each kind of document that the table has: examples and plain text."""
    searches = [_Search(table, resources, workers)]
    if table.has_text_beside_examples:
        searches.append(_Search(replace(table, has_targets=False), resources, workers))
    return searches


def find_duplicate_pairs_in_buffer(buffer: Buffer, threads: int) -> Array:
    """Return `find_duplicate_pairs` for documents in memory, as pairs of the buffer's rows."""
    blocks = []
    for _, rows in group_rows_by_value(np.cumsum(buffer.lengths) // _TOKENS_PER_BATCH):
        documents = buffer.take(rows).to_fragments()
        tokens = pa.table({"tokens": lists_to_arrow(documents.tokens, documents.offsets)})
        blocks.append(Block(tokens, {"fitted_to": None}))  # type: ignore[typeddict-item]
    table = DocumentTable.in_memory(blocks, buffer.pieces or (), eos_id=-1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_workers(threads, progress=False) as workers,
    ):
        resources = QueryResources(Path(scratch), _QUERY_RESOURCES_IN_MEMORY, threads)
        return find_duplicate_pairs(table, near=True, resources=resources, workers=workers)


def pair_equal_keys(key_files: list[Path], resources: QueryResources) -> Array:
    """Pair each document with the first one that has the same key. Key 0 equals nothing.

    The files hold structured arrays with the fields `doc` and `key`. The pairs are sorted by their
    later document.
    """
    with resources.open_database() as database:
        database.load("documents", key_files)
        database.execute("""
            CREATE TABLE shared_keys AS
            SELECT key, min(doc) AS first_doc
            FROM documents
            WHERE key <> 0
            GROUP BY key
            HAVING count(*) > 1
        """)
        database.execute("""
            CREATE TABLE pairs AS
            SELECT first_doc, doc
            FROM documents JOIN shared_keys USING (key)
            WHERE doc <> first_doc
        """)
        parts = database.stream("SELECT first_doc, doc FROM pairs ORDER BY doc")
        pairs = [np.column_stack([part["first_doc"], part["doc"]]) for part in parts]
    return np.vstack([NO_PAIRS, *pairs])


def connected_components(pairs: Array, members: Array) -> Array:
    """Return, for each of the `members`, the lowest number that the `pairs` connect it to."""
    numbers, nodes = np.unique(np.append(pairs, members), return_inverse=True)
    left, right = nodes[: pairs.size].reshape(-1, 2).T
    # This is union-find on whole arrays: hook the higher root of every pair under the lower one,
    # compress the paths, and repeat until both ends of every pair have the same root.
    root = np.arange(len(numbers))
    while (root[left] != root[right]).any():
        higher = np.maximum(root[left], root[right])
        np.minimum.at(root, higher, np.minimum(root[left], root[right]))
        while (root != root[root]).any():
            root = root[root]
    member_nodes = nodes[pairs.size :]
    return np.asarray(numbers[root[member_nodes]].reshape(members.shape))


class _HashedBlock(NamedTuple):
    """The files with the hashes and the sketches of one block's selected documents."""

    keys: Path
    sketches: Path
    documents: int


class _ExactDuplicates(NamedTuple):
    #: Each duplicate with the first document that has its hash, sorted by the duplicate.
    pairs: Array
    blocks: list[_HashedBlock]


class _Found(NamedTuple):
    """The result of the first two steps. Each array holds pairs, sorted by their later document."""

    #: Each exact duplicate, with the first document that has its compared text.
    exact: Array
    #: Each example with the first that has the same decoded tokens. Their turns may still differ, if
    #: those of one are unknown or if truncation has cut the difference off.
    same_tokens: Array
    #: The pairs that may be near-duplicates. Those of one later document start with the likeliest.
    candidates: Array


#: Given some documents of one block, this returns their hashes and the texts to sketch for them.
_Describe = Callable[[DocumentTable, TokenStore, Array], tuple[Array, Texts]]


def _describe_by_tokens(
    table: DocumentTable, store: TokenStore, docs: Array
) -> tuple[Array, Texts]:
    """Hash the decoded tokens. Of examples only the answers are sketched, without a system prompt."""
    texts = similarity.decode_texts(table, store, docs)
    hashes = similarity.hash_texts(texts)
    return hashes, similarity.keep_answers(texts) if table.has_targets else texts


def _describe_by_turns(table: DocumentTable, store: TokenStore, docs: Array) -> tuple[Array, Texts]:
    """Hash and sketch the examples' turns. Where those are unknown, hash the decoded tokens."""
    turns = similarity.load_turns(store, docs)
    hashes = similarity.hash_texts(turns)
    is_unknown = turns.lengths == 0
    hashes[is_unknown] = similarity.hash_texts(
        similarity.decode_texts(table, store, docs[is_unknown])
    )
    return hashes, turns


@dataclass(frozen=True)
class _Search:
    """The three steps of a search for duplicates among a table's selected documents.

    If the table `has_targets`, only its examples are searched. Otherwise only its plain text is.
    """

    table: DocumentTable
    resources: QueryResources
    workers: Workers

    def find(self, near: bool) -> _Found:
        """Find the exact duplicates and, with `near`, propose pairs of near-duplicates."""
        if not self.table.has_targets:
            exact, candidates = self._find_by("text", _describe_by_tokens, near)
            return _Found(exact, NO_PAIRS, candidates)
        exact, by_turns = self._find_by("turns", _describe_by_turns, near)
        same_tokens, by_answers = self._find_by("tokens", _describe_by_tokens, near)
        # The lists are interleaved, so that a long shared prompt or a stock answer, which floods one
        # of them, does not hide the other's likeliest candidates.
        ranks = np.concatenate([index_within_runs(pairs[:, 1]) for pairs in (by_turns, by_answers)])
        candidates = np.vstack([by_turns, by_answers])[np.argsort(ranks, kind="stable")]
        candidates = _without_repeats(candidates, already_seen=NO_PAIRS)
        return _Found(exact, same_tokens, _sort_by_later_document(candidates))

    def _find_by(self, name: str, describe: _Describe, near: bool) -> tuple[Array, Array]:
        """Return the pairs with equal hashes and, with `near`, those with similar sketches."""
        search = replace(self, resources=self.resources.within(name))
        exact = search._find_exact(describe, with_sketches=near)
        return exact.pairs, search._propose_pairs(exact) if near else NO_PAIRS

    def _find_exact(self, describe: _Describe, with_sketches: bool) -> _ExactDuplicates:
        """Find the documents with equal hashes. The same pass can save sketches for the next step."""
        folder = self.resources.scratch
        folder.mkdir(parents=True, exist_ok=True)
        hash_block = partial(_hash_block, self.table, describe, with_sketches, folder)
        blocks = self.table.map_blocks("sketching", hash_block, self.workers, prefetch=True)
        query = ([block.keys for block in blocks], self.resources)
        (pairs,) = self.workers.run("finding copies", pair_equal_keys, [query])
        return _ExactDuplicates(pairs, blocks)

    def _propose_pairs(self, exact: _ExactDuplicates) -> Array:
        """Return the pairs whose sketches suggest near-duplicates, leaving exact duplicates out.

        The pairs are sorted by their later document, and then with the most similar first.
        """
        stage = "finding near-duplicates"
        workers = self.workers
        partitions_per_band = 1 + self.table.record_count // _DOCUMENTS_PER_PARTITION
        sketch_files = self._save_distinct_sketches(exact)
        # Each band needs its own copy of all sketches on disk, so only so many bands are shuffled
        # at a time as keep the workers busy.
        bands_at_once = -(-4 * workers.count // partitions_per_band)
        candidates = np.zeros((0, 3), np.int64)
        for first_band in range(0, SKETCH_BANDS, bands_at_once):
            bands = range(first_band, min(first_band + bands_at_once, SKETCH_BANDS))
            partition_count = len(bands) * partitions_per_band
            with open_external_shuffle(
                self.resources.scratch / "bands", partition_count, workers
            ) as by_bucket:
                scatter_tasks = [
                    (by_bucket, bands, band, path) for band in bands for path in sketch_files
                ]
                files = workers.run(stage, _scatter_by_band, scatter_tasks)
                tasks = [(band,) for band in bands for _ in range(partitions_per_band)]
                proposed = list(
                    by_bucket.map_partitions(workers, stage, _propose_in_band, files, tasks)
                )
            candidates = np.unique(np.vstack([candidates, *proposed]), axis=0)
        later, _, earlier = candidates.T
        return np.column_stack([earlier, later])

    def _save_distinct_sketches(self, exact: _ExactDuplicates) -> list[Path]:
        """Collect the sketches, without those of exact duplicates, in files of a partition's size."""
        documents_before = lengths_to_offsets([block.documents for block in exact.blocks])[:-1]
        first_docs = self.table.open_store(prefetch=False).index["first_doc"]
        duplicates = exact.pairs[:, 1]
        duplicates_before = duplicates.searchsorted(np.append(first_docs, self.table.record_count))
        tasks = []
        for number, positions in group_rows_by_value(documents_before // _DOCUMENTS_PER_PARTITION):
            paths = [exact.blocks[position].sketches for position in positions]
            excluded = duplicates[
                duplicates_before[positions[0]] : duplicates_before[positions[-1] + 1]
            ]
            tasks.append((paths, excluded, self.resources.scratch / f"distinct-{number}.npy"))
        return self.workers.run("finding near-duplicates", _merge_sketches, tasks)

    def verify(self, pairs: Array) -> Array:
        """Return the pairs that really are near-duplicates."""
        batches = np.array_split(pairs, self.workers.count + len(pairs) // _PAIRS_PER_TASK)
        tasks = [(self.table, batch) for batch in batches if len(batch)]
        return np.vstack([NO_PAIRS, *self.workers.run("comparing", _verify_pairs, tasks)])


def _hash_block(
    table: DocumentTable, describe: _Describe, with_sketches: bool, folder: Path, rows: DocumentRows
) -> _HashedBlock:
    """Save the hashes, and perhaps the MinHash sketches, of a block's selected documents."""
    selected = rows.selected()
    is_searched = rows.block.is_example[selected] == table.has_targets
    docs = rows.doc[selected[is_searched]]
    files = _HashedBlock(
        keys=folder / f"keys-{rows.position}.npy",
        sketches=folder / f"sketches-{rows.position}.npy",
        documents=len(docs),
    )
    hashes, texts = describe(table, rows.store, docs)
    save_array(files.keys, as_records(doc=docs, key=hashes))
    if with_sketches:
        sketched_rows, bins = similarity.sketch_texts(texts)
        sketches = np.zeros(len(sketched_rows), _SKETCH)
        sketches["doc"] = docs[sketched_rows]
        sketches["sketch"] = bins
        save_array(files.sketches, sketches)
    return files


def _merge_sketches(paths: Iterable[Path], excluded_docs: Array, merged_path: Path) -> Path:
    sketches = np.concatenate([load_checked(path) for path in paths])
    save_array(merged_path, sketches[~np.isin(sketches["doc"], excluded_docs)])
    return merged_path


def _scatter_by_band(
    by_bucket: ExternalShuffle, bands: range, band: int, path: Path
) -> list[ScatterFile]:
    """Scatter a file of sketches so that those which agree in this band meet in one partition.

    Each of the `bands` that are being shuffled has an equal run of the partitions.
    """
    sketches = load_checked(path)
    partitions_per_band = by_bucket.count // len(bands)
    band_values = np.ascontiguousarray(sketches["sketch"]).view(np.uint32)[:, band]
    partitions = (hash_integers(band_values) % np.uint64(partitions_per_band)).astype(np.int64)
    partitions += bands.index(band) * partitions_per_band
    return by_bucket.scatter(f"{band}-{path.stem}", structs_to_arrow(sketches), partitions)


def _propose_in_band(band: int, partition: Partition) -> Array:
    """Return the likely pairs among the sketches in one partition of a band.

    A row is the later document, the number of bins in which the two sketches differ, and the
    earlier document. So sorted rows list each document's likeliest match first.
    """
    sketches = arrow_to_structs(partition.table(), _SKETCH)
    if len(sketches) == 0:
        return np.zeros((0, 3), np.int64)
    order = np.argsort(sketches["doc"])
    docs = sketches["doc"][order]
    earlier, later, differing_bins = find_candidate_pairs(sketches["sketch"][order], band).T
    return np.column_stack([docs[later], differing_bins, docs[earlier]])


def _verify_pairs(table: DocumentTable, pairs: Array) -> Array:
    """Compare the two documents of each pair, and return the pairs that are near-duplicates."""
    store = table.open_store(prefetch=False)
    docs = np.unique(pairs)
    pair_tokens = store.buffer(docs).lengths[docs.searchsorted(pairs)].sum(axis=1)
    is_duplicate = np.zeros(len(pairs), bool)
    for _, batch in group_rows_by_value(np.cumsum(pair_tokens) // _TOKENS_PER_BATCH):
        is_duplicate[batch] = similarity.are_near_duplicates(table, store, pairs[batch])
    return np.asarray(pairs[is_duplicate])


def _connect_near_duplicates(search: _Search, candidates: Array) -> Array:
    """Verify just enough of the candidate pairs to connect each cluster of near-duplicates.

    In each round, every document is compared with its likeliest candidate that is not yet known to
    be in its cluster.
    """
    verified = NO_PAIRS
    for _ in range(_ROUNDS_FOR_SPLIT):
        clusters = connected_components(verified, candidates)
        candidates = candidates[clusters[:, 0] != clusters[:, 1]]
        if len(candidates) == 0:
            break
        is_likeliest = mark_run_starts(candidates[:, 1])
        verified = np.vstack([verified, search.verify(candidates[is_likeliest])])
        candidates = candidates[~is_likeliest]
    return verified


def _choose_duplicates(search: _Search, verified: Array, candidates: Array) -> Array:
    """Decide which documents to drop, given pairs that are known to match and pairs that may.

    Returns pairs of a document that is kept and a verified duplicate that is dropped for it.
    """
    dropped = _drop_in_input_order(verified)
    if len(candidates) == 0:
        return dropped
    # Sketches propose the closest documents, so most members of a large cluster would never meet
    # its first document. That one is therefore made everyone's first candidate.
    later_docs = np.unique(candidates[:, 1])
    with_first = np.column_stack([connected_components(candidates, later_docs), later_docs])
    candidates = _sort_by_later_document(np.vstack([with_first, candidates]))

    compared = NO_PAIRS
    for _ in range(_ROUNDS_FOR_DEDUPE):
        pairs = candidates[~np.isin(candidates[:, 1], dropped[:, 1])]
        pairs = np.column_stack([_replace_dropped(pairs[:, 0], dropped), pairs[:, 1]])
        pairs = _without_repeats(pairs, already_seen=compared)
        pairs = pairs[index_within_runs(pairs[:, 1]) < _CANDIDATES_PER_ROUND]
        if len(pairs) == 0:
            break
        compared = np.vstack([compared, pairs])
        verified = np.vstack([verified, search.verify(pairs)])
        dropped = _drop_in_input_order(verified)
    return dropped


def _sort_by_later_document(pairs: Array) -> Array:
    """Sort pairs by their later document. Those of one document keep their order."""
    return np.asarray(pairs[np.argsort(pairs[:, 1], kind="stable")])


def _without_repeats(pairs: Array, already_seen: Array) -> Array:
    """Return the first occurrence of each pair that is not among `already_seen`, in order."""
    together = np.vstack([already_seen, pairs])
    first_occurrences = np.sort(np.unique(together, axis=0, return_index=True)[1])
    return np.asarray(together[first_occurrences[first_occurrences >= len(already_seen)]])


def _drop_in_input_order(verified_pairs: Array) -> Array:
    """Go through the documents in order, and drop each for its earliest match that is kept.

    Returns pairs of the kept and the dropped document, sorted by the dropped one.
    """
    kept_in_place_of: dict[int, int] = {}
    for earlier, later in verified_pairs[np.lexsort(verified_pairs.T)].tolist():
        if earlier not in kept_in_place_of:
            kept_in_place_of.setdefault(later, earlier)
    return np.array([list(kept_in_place_of.values()), list(kept_in_place_of)], np.int64).T


def _replace_dropped(docs: Array, dropped_pairs: Array) -> Array:
    """Map each dropped document to the one that was kept in its place, and any other to itself.

    `dropped_pairs` holds pairs of a kept and a dropped document, sorted by the dropped one.
    """
    if len(dropped_pairs) == 0:
        return docs
    kept, dropped = dropped_pairs.T
    nearest = dropped.searchsorted(docs).clip(max=len(dropped) - 1)
    return np.where(dropped[nearest] == docs, kept[nearest], docs)
