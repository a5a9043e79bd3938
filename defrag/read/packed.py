"""Reads a packed folder as an input, by putting its documents together again from their spans.

A folder stores its spans in shuffled chunk order. `open_packed_source` first sorts them by document
with an external shuffle, into files of bounded size, and each block is then a slice of one of those
files. The spans of a large folder carry their tokens through the shuffle, since fetching each span
from its shard would read at random. This module also finds the inputs that overlap a packed folder.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import (
    CONTENT_HASH,
    ID_FIELD_NAME,
    SOURCE,
    WAS_HELD_OUT,
    count_field_bytes,
)
from defrag.documents.fetch import TARGETS, TOKENS, SpanTokens, take_spans
from defrag.folder.manifest import InputEntry, count_records, count_shards
from defrag.folder.pieces import copy_from_folder, with_tokens
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import MAX_SHARD_FIELD_BYTES, get_content_hashes
from defrag.options import Need
from defrag.read.records import BLOCK_BYTES, BLOCK_RECORDS, PARTIAL_COLUMN, LazyBlock, RecordBlock
from defrag.read.sources import FileSource, Source
from defrag.support.arrays import (
    ARROW_TEXT,
    Array,
    arrow_to_numpy,
    as_one_array,
    get_text_column,
    group_rows_by_value,
    lengths_to_offsets,
    lists_to_arrow,
    mark_run_starts,
    numbers_to_arrow,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, log
from defrag.support.external_shuffle import (
    ExternalShuffle,
    Partition,
    ScatterFile,
    open_external_shuffle,
    split_for_scatter,
)
from defrag.support.files import compute_digest, open_atomic
from defrag.support.stores import Url
from defrag.support.workers import INLINE_WORKERS, Workers
from retrievers import values

# One task sorts a partition in memory, so this trades memory against the number of files.
_SPANS_PER_PARTITION = 1 << 19
# The spans of a folder of more bytes than this carry their tokens. A smaller folder is soon all in
# the system's cache, where reading at random costs nothing.
_MAX_RANDOM_ACCESS_BYTES = 256 << 20
# The columns of a shard's spans that go through the shuffle unchanged.
_COPIED_COLUMNS = ("chunk", "offset", "start", "length", "doc_length", "id", "line")


class _BlockSlice(NamedTuple):
    """Where the spans of one block are."""

    #: An Arrow file of spans that are sorted by document.
    path: Path
    #: The rows of that file that belong to the block.
    rows: range
    #: The numbers of the block's documents, including any that have no spans.
    docs: range


@dataclass
class PackedSource(Source):
    """A source whose records are the tokenized documents of a packed folder.

    There is a record for every document number, so that documents keep their numbers. The record of
    a document that the folder does not hold has no tokens, and nulls for its id, hash and fields.
    """

    name: str
    #: One folder, or a training folder followed by its validation folder.
    folders: list[StoredFolder]
    #: One slice for each block.
    slices: list[_BlockSlice]
    #: The fingerprints of the original inputs that its documents came from. There is one set for
    #: each folder that a blend was made of, or a single set if it is no blend.
    input_fingerprints: list[set[str]]

    satisfied_needs = Need.NOTHING
    format = "a packed folder"

    def __post_init__(self) -> None:
        self._dtype = np.dtype(self.folders[0].layout["dtype"])
        ledgers = [folder.manifest["ledger"] for folder in self.folders]
        token_count = sum(ledger["tokens_placed"] - ledger["tokens_repeated"] for ledger in ledgers)
        self.size = token_count * self._dtype.itemsize

    def blocks(self) -> Iterator[LazyBlock]:
        return (partial(self._read_block, block_slice) for block_slice in self.slices)

    def max_readers(self) -> int:
        return len(self.slices)

    def fingerprint(self) -> str:
        return "+".join(compute_digest(folder.manifest["files"]) for folder in self.folders)

    def entries(self) -> list[InputEntry]:
        """Return the entries of the folder, of its original inputs, and of its earlier packings.

        The original inputs are listed because each document keeps its file and line in those.
        """
        folder = self.folders[0]
        folder_entry = super().entries()[0] | {"packed": True}
        earlier_packings = [entry for entry in folder.manifest["inputs"] if "packed" in entry]
        return [folder_entry, *folder.original_inputs, *earlier_packings]

    def split_for_tasks(self, workers: Workers) -> list["PackedSource"]:
        """Split this source into smaller sources of consecutive blocks, one for each task."""
        runs = workers.split_range(len(self.slices))
        return [replace(self, slices=self.slices[run.start : run.stop]) for run in runs]

    def _read_block(self, block_slice: _BlockSlice) -> RecordBlock:
        """Join the sorted spans of a slice into a block that has one record for each document."""
        with pa.memory_map(str(block_slice.path)) as file:
            all_spans = pa.ipc.open_file(file).read_all()
            spans = all_spans.slice(block_slice.rows.start, len(block_slice.rows))
        row_count = len(block_slice.docs)
        span_rows = arrow_to_numpy(spans["doc"]) - block_slice.docs.start

        span_lengths = arrow_to_numpy(spans["length"])
        held_lengths = np.bincount(span_rows, span_lengths, row_count).astype(np.int64)
        token_offsets = lengths_to_offsets(held_lengths)
        is_partial = np.zeros(row_count, np.int64)
        is_partial[span_rows] = held_lengths[span_rows] != arrow_to_numpy(spans["doc_length"])
        lines = np.zeros(row_count, np.int64)
        lines[span_rows] = arrow_to_numpy(spans["line"])

        # A document's id, hash, fields and origin are those of its first span. One without spans
        # has -1 here, and gets nulls and origin 0.
        first_spans = np.full(row_count, -1)
        starts_document = mark_run_starts(span_rows)
        first_spans[span_rows[starts_document]] = np.flatnonzero(starts_document)
        documents = spans.take(numbers_to_arrow(first_spans, first_spans >= 0))
        origins = np.append(arrow_to_numpy(spans["origin"]), 0)[first_spans]

        columns = {
            PARTIAL_COLUMN: numbers_to_arrow(is_partial),
            ID_FIELD_NAME: documents["id"],
            "id": documents["id"],
        }
        for name, flat_values in self._gather_tokens(spans).items():
            columns[name] = lists_to_arrow(flat_values, token_offsets)
        columns |= _restore_fields(documents)
        columns[CONTENT_HASH] = documents[CONTENT_HASH]

        size = int(token_offsets[-1]) * self._dtype.itemsize
        return RecordBlock(
            records=pa.table(columns),
            files=self.name,
            lines=lines.tolist(),
            input_bytes=size,
            size=size,
            origins=origins.tolist(),
        )

    def _gather_tokens(self, spans: Any) -> dict[str, Array]:
        """Return the spans' tokens end to end under TOKENS, and any targets under TARGETS."""
        carried_names = [name for name in (TOKENS, TARGETS) if name in spans.column_names]
        if carried_names:
            return {
                name: arrow_to_numpy(as_one_array(spans[name]).flatten()) for name in carried_names
            }
        chunks = arrow_to_numpy(spans["chunk"])
        offsets = arrow_to_numpy(spans["offset"])
        lengths = arrow_to_numpy(spans["length"])
        gathered = SpanTokens(lengths, self._dtype, self.folders[0].layout["has_targets"])
        for folder_index, rows in group_rows_by_value(arrow_to_numpy(spans["folder"])):
            copy_from_folder(
                gathered, self.folders[folder_index], rows, chunks[rows], offsets[rows]
            )
        return gathered.flat


def _restore_fields(documents: Any) -> dict[str, Any]:
    """Turn the columns that are called "use:name" into JSON columns under the fields' own names.

    Two columns of one field are merged: in a blend, one folder may have kept a field that another
    stored for a grouping constraint.
    """
    json_texts: dict[str, Any] = {}
    for column_name in documents.column_names:
        if ":" not in column_name:
            continue
        field_name = column_name.partition(":")[2]
        column = as_one_array(documents[column_name])
        if field_name in json_texts:
            column = column.fill_null(json_texts[field_name])
        json_texts[field_name] = column
    json_type = pa.json_(ARROW_TEXT)
    return {
        name: pa.ExtensionArray.from_storage(json_type, column)
        for name, column in json_texts.items()
    }


def open_packed_source(
    name: str, folders: list[StoredFolder], scratch: Path, workers: Workers = INLINE_WORKERS
) -> PackedSource:
    """Sort the spans of a packed folder by document, and return a source that reads the documents.

    Args:
        name: The input's name, or "" if the folder is only searched and needs no warnings.
        folders: One folder, or a training folder followed by its validation folder.
        scratch: The shuffle works in this folder. The sorted files get its name with a suffix.
        workers: Without workers the tokens stay in their shards, so that a stream starts at once.
    """
    for folder in folders:
        folder.check_complete()
    is_large = (
        sum(sum(folder.estimate_shard_bytes()) for folder in folders) > _MAX_RANDOM_ACCESS_BYTES
    )
    is_remote = isinstance(folders[0].location, Url)
    carries_tokens = workers is not INLINE_WORKERS and (is_large or is_remote)
    doc_edges = _choose_partition_edges(folders, carries_tokens)
    scratch = scratch.absolute()

    with open_external_shuffle(scratch, len(doc_edges) - 1, workers, carries_tokens) as shuffle:
        scatter_tasks = [
            (folders, folder_index, shards, shuffle, np.array(doc_edges), carries_tokens)
            for folder_index, folder in enumerate(folders)
            for shards in split_for_scatter(folder.estimate_shard_bytes(), workers.count)
        ]
        scattered = list(workers.results("scattering", _scatter_spans, scatter_tasks))
        sort_tasks = [
            (folders, Path(f"{scratch}-{first_doc}"), range(first_doc, stop_doc))
            for first_doc, stop_doc in itertools.pairwise(doc_edges)
        ]
        files = [result.files for result in scattered]
        partitions = list(
            shuffle.map_partitions(workers, "sorting", _sort_partition, files, sort_tasks)
        )

    slices = [block_slice for partition in partitions for block_slice in partition.slices]
    source = PackedSource(name, folders, slices, _collect_fingerprints(folders[0], scattered))
    repeated = sum(partition.repeated_documents for partition in partitions)
    if repeated and name:
        note = f"{name} holds {repeated:,} documents more than once; each is taken once."
        source.notes = [note]
        log.warning("%s", note)
    return source


def _choose_partition_edges(folders: list[StoredFolder], carries_tokens: bool) -> list[int]:
    """Return the first document of each partition, followed by the number of documents.

    The partitions are even ranges of documents, cut further where fields or tokens are heavy.
    """
    doc_count = sum(map(count_records, folders[0].runs))
    span_count = sum(
        folder.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] * len(folder)
        for folder in folders
    )
    partition_count = max(span_count, doc_count) // _SPANS_PER_PARTITION + 1
    docs_per_partition = math.ceil(doc_count / partition_count)
    edges = [*range(0, doc_count, docs_per_partition), doc_count]
    if folders[0].fields or carries_tokens:
        for folder_index in range(len(folders)):
            edges += _estimate_edges_by_bytes(folders, folder_index, carries_tokens)
    return sorted(set(edges))


def _estimate_edges_by_bytes(
    folders: list[StoredFolder], folder_index: int, carries_tokens: bool
) -> list[int]:
    """Return documents at which to cut, so that no partition has too many bytes of one folder.

    Chunks are shuffled, so the folder's first shard is a fair sample of which documents have heavy
    fields or many tokens.
    """
    folder = folders[folder_index]
    (sample,) = _read_span_tables(folders, folder_index, shards=range(1))
    order = np.argsort(arrow_to_numpy(sample["doc"]))
    docs = arrow_to_numpy(sample["doc"])[order]

    field_bytes_so_far = np.cumsum(_count_field_bytes(sample, folder)[order])
    field_bytes_so_far *= count_shards(folder.layout)
    partition_numbers = field_bytes_so_far // (2 * MAX_SHARD_FIELD_BYTES)
    edges: list[int] = docs[mark_run_starts(partition_numbers)][1:].tolist()

    if carries_tokens and len(docs):
        tokens_so_far = np.cumsum(arrow_to_numpy(sample["length"])[order], dtype=float)
        bytes_per_sampled_token = sum(folder.estimate_shard_bytes()) / tokens_so_far[-1]
        partitions_per_sampled_token = bytes_per_sampled_token / (_MAX_RANDOM_ACCESS_BYTES // 2)
        partition_numbers = (tokens_so_far * partitions_per_sampled_token).astype(np.int64)
        edges += docs[mark_run_starts(partition_numbers)][1:].tolist()
    return edges


def _read_span_tables(
    folders: list[StoredFolder], folder_index: int, shards: range
) -> Iterator[Any]:
    """Yield a table of spans for each of these shards of `folders[folder_index]`.

    The tables of all `folders` have the same columns: _COPIED_COLUMNS, the content hash, the
    fields, and these five.

        doc      The document's number. In a blend, the numbers run on from one folder to the next.
        origin   The document's original input, counted from 1.
        packing  Which of the folders that a blend was made of the span is from; otherwise 0.
        folder   `folder_index`.
        repeat   Which repetition of its document the span belongs to, counted from 0.
    """
    folder = folders[folder_index]
    field_columns = dict.fromkeys(field.column for member in folders for field in member.fields)
    first_docs = lengths_to_offsets(list(map(count_records, folder.runs)))
    is_original_input = ["packed" not in entry for entry in folder.manifest["inputs"]]
    origin_by_input = np.cumsum(is_original_input)
    blended_names = _to_json_column(entry["folder"] for entry in folder.manifest.get("sources", ()))

    for shard in map(folder.read_checked_shard, shards):
        zeros = np.zeros(len(shard.table), np.int64)
        packings = shard.column("source") if folder.is_blend else zeros
        repeats = shard.column("repeat") if "repeat" in shard.column_names else zeros
        columns = {
            "doc": numbers_to_arrow(shard.column("doc") + first_docs[packings]),
            "origin": numbers_to_arrow(origin_by_input[shard.column("input")]),
            "packing": numbers_to_arrow(packings),
            "folder": numbers_to_arrow(np.full(len(shard.table), folder_index, np.int64)),
            "repeat": numbers_to_arrow(repeats),
            CONTENT_HASH: get_content_hashes(shard.table),
        }
        for name in _COPIED_COLUMNS:
            columns[name] = shard.table[name]
        for name in field_columns:
            columns[name] = get_text_column(shard.table, name)
        columns[WAS_HELD_OUT.column] = _to_json_column(folder.held_out).take(columns["packing"])
        if len(blended_names):
            columns[SOURCE.column] = blended_names.take(shard.table["source"])
        yield pa.table(columns)


def _to_json_column(items: Iterable[object]) -> Any:
    return strings_to_arrow(list(map(values.encode_value, items)))


def _count_field_bytes(spans: Any, folder: StoredFolder) -> Array:
    """Return how many bytes each span's fields add to the size of a partition or a block."""
    if folder.traits.sizes_blocks_by_tokens_alone:
        return np.zeros(len(spans), np.int64)
    return count_field_bytes(spans)


class _ScatteredSpans(NamedTuple):
    """The result of `_scatter_spans`."""

    #: The shuffle's files that the spans were written to.
    files: list[ScatterFile]
    #: The distinct pairs of the columns "packing" and "origin" among the spans.
    packings_and_origins: list[list[int]]


def _scatter_spans(
    folders: list[StoredFolder],
    folder_index: int,
    shards: range,
    shuffle: ExternalShuffle,
    doc_edges: Array,
    carries_tokens: bool,
) -> _ScatteredSpans:
    """Send each span of these shards to its document's partition. `doc_edges` bound those."""
    spans = pa.concat_tables(_read_span_tables(folders, folder_index, shards))
    # Sorting before the tokens are attached spares the shuffle from moving them again.
    spans = spans.take(numbers_to_arrow(np.argsort(arrow_to_numpy(spans["doc"]))))
    if carries_tokens:
        spans = with_tokens(spans, folders[folder_index], arrow_to_numpy(spans["chunk"]))
    partition_numbers = doc_edges.searchsorted(arrow_to_numpy(spans["doc"]), "right") - 1
    files = shuffle.scatter(f"{folder_index}-{shards.start}", spans, partition_numbers)
    pairs = np.stack([arrow_to_numpy(spans["packing"]), arrow_to_numpy(spans["origin"])], axis=1)
    return _ScatteredSpans(files, np.unique(pairs, axis=0).tolist())


def _collect_fingerprints(folder: StoredFolder, scattered: list[_ScatteredSpans]) -> list[set[str]]:
    """Return the fingerprints of the inputs that the spans came from, one set for each packing."""
    fingerprint_by_origin = ["", *(entry["fingerprint"] for entry in folder.original_inputs)]
    fingerprints: list[set[str]] = [set() for _ in folder.runs]
    for result in scattered:
        for packing, origin in result.packings_and_origins:
            fingerprints[packing].add(fingerprint_by_origin[origin])
    return fingerprints


class _SortedPartition(NamedTuple):
    """The result of `_sort_partition`."""

    slices: list[_BlockSlice]
    #: The number of its documents that the folder holds more than once.
    repeated_documents: int


def _sort_partition(
    folders: list[StoredFolder], path: Path, docs: range, partition: Partition
) -> _SortedPartition:
    """Write a partition's spans to `path` in document order, with one copy of each document."""
    spans = partition.table(mapped=True)
    if spans is None:  # the file is written all the same, with the usual columns and no rows
        spans = next(_read_span_tables(folders, 0, shards=range(1)))[:0]
    kept_rows, repeated_documents = _order_spans_without_repeats(spans)
    spans = take_spans(spans, kept_rows)
    with open_atomic(path, durable=False) as file, pa.ipc.new_file(file, spans.schema) as writer:
        writer.write_table(spans)
    return _SortedPartition(_slice_into_blocks(path, spans, docs, folders[0]), repeated_documents)


def _order_spans_without_repeats(spans: Any) -> tuple[Array, int]:
    """Return the rows that spell each document once, in order, and how many documents had more."""
    docs = arrow_to_numpy(spans["doc"])
    starts = arrow_to_numpy(spans["start"])
    repeats = arrow_to_numpy(spans["repeat"])
    order = np.lexsort((starts, repeats, docs))

    # A document that is in both folders is taken from the validation folder, and so stays held out.
    is_validation = arrow_to_numpy(spans["folder"]) == 1
    is_only_in_training = ~np.isin(docs, docs[is_validation])
    order = order[(is_validation | is_only_in_training)[order]]

    # Each repetition of a document may be cut at other points, so only the first one is taken.
    docs = docs[order]
    repeats = repeats[order]
    starts_document = mark_run_starts(docs)
    first_repeats = repeats[starts_document][np.cumsum(starts_document) - 1]
    is_kept = mark_run_starts(docs, starts[order]) & (repeats == first_repeats)
    return order[is_kept], len(np.unique(docs[~is_kept]))


def _slice_into_blocks(
    path: Path, spans: Any, docs: range, folder: StoredFolder
) -> list[_BlockSlice]:
    """Cut the documents `docs`, whose sorted `spans` are stored at `path`, into blocks.

    Saved loader states count in blocks, so the rule for where a block ends must not change.
    """
    span_docs = arrow_to_numpy(spans["doc"])
    # A token counts as the four bytes that its text would have.
    span_sizes = 4 * arrow_to_numpy(spans["length"]) + _count_field_bytes(spans, folder)
    doc_sizes = np.bincount(span_docs - docs.start, span_sizes, len(docs))
    block_fractions = doc_sizes / BLOCK_BYTES + 1 / BLOCK_RECORDS
    block_numbers = np.cumsum(block_fractions).astype(np.int64)
    first_docs = docs.start + np.flatnonzero(mark_run_starts(block_numbers))

    slices = []
    for first_doc, stop_doc in itertools.pairwise([*first_docs.tolist(), docs.stop]):
        first_row, stop_row = np.searchsorted(span_docs, (first_doc, stop_doc)).tolist()
        slices.append(_BlockSlice(path, range(first_row, stop_row), range(first_doc, stop_doc)))
    return slices


# Inputs that overlap a packed folder


def drop_inputs_already_packed(sources: Sequence[Source], reading_digest: str) -> list[Source]:
    """Leave out, with a warning, the sources that a packed folder among them already holds.

    The folder must hold all of the source, read with the options that `reading_digest` stands for.
    """
    holders = _index_packed_inputs(sources, reading_digest)
    held_names = {name for name, _ in holders}
    kept = []
    for source in sources:
        name = os.path.normpath(source.name)
        holder = None
        if name in held_names:  # tested first, because a fingerprint opens the file
            keys = [(name, fingerprint) for fingerprint in _possible_fingerprints(source)]
            holder = next((holders[key] for key in keys if key in holders), None)
        if holder is None or holder is source:
            kept.append(source)
        elif len(holder.folders) == 1 and "split" in holder.folders[0].manifest:
            raise DefragError(f"{holder.name} holds one side of {name}: name the other side too")
        else:
            log.warning("%s is in %s already, and is not added more than once", name, holder.name)
    return kept


def _index_packed_inputs(
    sources: Sequence[Source], reading_digest: str
) -> dict[tuple[str, str], PackedSource]:
    """Map the (name, fingerprint) of each input that a packed source fully holds to that source."""
    holders = {}
    for source in sources:
        # A blend may hold only a part of its inputs.
        if not isinstance(source, PackedSource) or source.folders[0].is_blend:
            continue
        for entry in source.folders[0].manifest["inputs"]:
            is_read_alike = "packed" in entry or entry.get("reading") == reading_digest
            was_limited = "until" in entry
            if is_read_alike and not was_limited:
                holders[os.path.normpath(entry["name"]), entry["fingerprint"]] = source
    return holders


def check_nothing_packed_twice(sources: Sequence[Source], *, deduplicates: bool) -> None:
    """Refuse sources among which a packed folder overlaps another folder, or a file beside it.

    Exact copies are allowed if the run `deduplicates`. A file that has changed since one of the
    folders was packed from it is always refused, since its old documents would come twice.
    """
    packed_sources = [source for source in sources if isinstance(source, PackedSource)]
    file_sources = [source for source in sources if source.files]
    if not deduplicates:
        repeated_name = _find_repeated_input(packed_sources, file_sources)
        if repeated_name is not None:
            advice = "name only one packing of it, or pass --dedupe exact"
            raise DefragError(f"the inputs hold {repeated_name} more than once: {advice}")

    packed_names = {os.path.normpath(name) for name, _ in _list_original_inputs(packed_sources)}
    for source in file_sources:
        is_piped = source.files[0].is_copy and "://" not in source.name  # its name says nothing
        if os.path.normpath(source.name) in packed_names and not is_piped:
            advice = "pack from the files alone or, if all in it is new, give it another name"
            raise DefragError(f"{source.name} was packed before, and has changed: {advice}")


def _find_repeated_input(
    packed_sources: list[PackedSource], file_sources: list[Source]
) -> str | None:
    """Return the name of a file that these sources give more than once, or None."""
    new_inputs = [
        (source.name, fingerprint)
        for source in file_sources
        for fingerprint in _possible_fingerprints(source)
    ]
    use_counts = Counter({fingerprint for _, fingerprint in new_inputs})
    for source in packed_sources:
        for fingerprints in source.input_fingerprints:
            use_counts.update(fingerprints)

    # Small files may share a size and a time, and so a fingerprint. Their names tell them apart.
    all_inputs = _list_original_inputs(packed_sources) + new_inputs
    distinct_files = {(os.path.basename(name), fingerprint) for name, fingerprint in all_inputs}
    file_counts = Counter(fingerprint for _, fingerprint in distinct_files)
    for name, fingerprint in all_inputs:
        if use_counts[fingerprint] > file_counts[fingerprint]:
            return name
    return None


def _list_original_inputs(sources: list[PackedSource]) -> list[tuple[str, str]]:
    """Return the (name, fingerprint) of every input that these folders were first packed from."""
    return [
        (entry["name"], entry["fingerprint"])
        for source in sources
        for entry in source.folders[0].original_inputs
    ]


def _possible_fingerprints(source: Source) -> list[str]:
    """Return the fingerprints that a manifest may have for a source. A bundled file has the quick one."""
    if isinstance(source, FileSource):
        return [source.fingerprint(), source.quick_fingerprint()]
    return [source.fingerprint()]
