"""Reads a packed folder as an input, by putting its documents together again from their spans.

A folder stores its spans in shuffled chunk order. `open_packed_source` first sorts them by document
with an external shuffle, into files of bounded size, and each block is then a slice of one of those
files. The spans of a large folder carry their tokens through the shuffle, since fetching each span
from its shard would read at random.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import (
    CONTENT_HASH,
    FRAME,
    ID_FIELD_NAME,
    SOURCE,
    TIMES_HELD,
    WAS_HELD_OUT,
    count_field_bytes,
)
from defrag.documents.fetch import TARGETS, TOKENS, SpanTokens, take_spans
from defrag.folder.caching import get_cache_limit
from defrag.folder.manifest import InputEntry, count_records, count_shards
from defrag.folder.pieces import copy_from_folder, with_tokens
from defrag.folder.reader import StoredFolder, any_has_targets
from defrag.folder.shards import (
    ADDED,
    FRAME_COLUMN,
    MAX_SHARD_FIELD_BYTES,
    OPENING,
    get_content_hashes,
    get_count_column,
)
from defrag.options import Need
from defrag.read.records import BLOCK_BYTES, BLOCK_RECORDS, PARTIAL_COLUMN, LazyBlock, RecordBlock
from defrag.read.sources import FileSource, Source
from defrag.support.arrays import (
    ARROW_TEXT,
    Array,
    arrow_to_numpy,
    as_one_array,
    concatenate_ranges,
    get_text_column,
    group_rows_by_value,
    lengths_to_offsets,
    lists_to_arrow,
    mark_run_starts,
    numbers_to_arrow,
    strings_to_arrow,
)
from defrag.support.errors import DefragError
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

        span_lengths = _count_own_tokens(spans)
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
        for name, flat_values in self._gather_own_tokens(spans).items():
            columns[name] = lists_to_arrow(flat_values, token_offsets)
        if FRAME.column in documents.column_names:
            columns[FRAME.column] = documents[FRAME.column]
            documents = documents.drop_columns([FRAME.column])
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

    def _gather_own_tokens(self, spans: Any) -> dict[str, Array]:
        """Return what `_gather_tokens` does, with the documents' frames undone."""
        gathered = self._gather_tokens(spans)
        if FRAME.column not in spans.column_names:
            return gathered
        from defrag.folder.framing import strip_spans  # Most runs need not load this.

        own = {TOKENS: strip_spans(spans, gathered[TOKENS], self.folders[0].chunk_size)}
        if TARGETS in gathered:
            # Only plain text has frames, so the targets of such a span are all the same.
            lengths = arrow_to_numpy(spans["length"])
            own_lengths = _count_own_tokens(spans)
            places = np.minimum(
                concatenate_ranges(lengths_to_offsets(lengths)[:-1], own_lengths),
                np.repeat(np.cumsum(lengths) - 1, own_lengths),
            )
            own[TARGETS] = gathered[TARGETS][places]
        return own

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
        gathered = SpanTokens(lengths, self._dtype, any_has_targets(self.folders))
        for folder_index, rows in group_rows_by_value(arrow_to_numpy(spans["folder"])):
            copy_from_folder(
                gathered, self.folders[folder_index], rows, chunks[rows], offsets[rows]
            )
        return gathered.flat


def _count_own_tokens(spans: Any) -> Array:
    """Return each span's length without what its frame has added."""
    return np.asarray(arrow_to_numpy(spans["length"]) - get_count_column(spans, ADDED))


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
        name: The input's name, for messages.
        folders: One folder, or a training folder followed by its validation folder.
        scratch: The shuffle works in this folder. The sorted files get its name with a suffix.
        workers: Without workers the tokens stay in their shards, so that a stream starts at once.
            They are carried all the same if the shards would have to be downloaded repeatedly.
    """
    for folder in folders:
        folder.check_complete()
    is_large = (
        sum(sum(folder.estimate_shard_bytes()) for folder in folders) > _MAX_RANDOM_ACCESS_BYTES
    )
    remote_bytes = sum(map(_count_remote_bytes, folders))
    if workers is INLINE_WORKERS:
        carries_tokens = remote_bytes > 0 and remote_bytes > get_cache_limit()
    else:
        carries_tokens = is_large or remote_bytes > 0
    # A small folder needs no cuts for its tokens, and so has the same blocks wherever it lies.
    doc_edges = _choose_partition_edges(folders, carries_tokens and is_large)
    scratch = scratch.absolute()

    with open_external_shuffle(scratch, len(doc_edges) - 1, workers, carries_tokens) as shuffle:
        scatter_tasks = [
            (folders, folder_index, shards, shuffle, np.array(doc_edges), carries_tokens)
            for folder_index, folder in enumerate(folders)
            for shards in split_for_scatter(folder.estimate_shard_bytes(), workers.count)
        ]
        files = list(workers.results("reading the packed folder", _scatter_spans, scatter_tasks))
        sort_tasks = [
            (folders, Path(f"{scratch}-{first_doc}"), range(first_doc, stop_doc))
            for first_doc, stop_doc in itertools.pairwise(doc_edges)
        ]
        partitions = list(
            shuffle.map_partitions(
                workers, "reassembling documents", _sort_partition, files, sort_tasks
            )
        )

    return PackedSource(name, folders, [block for partition in partitions for block in partition])


def _count_remote_bytes(folder: StoredFolder) -> int:
    """Return the size of the folder's files if they are in a store, and 0 if they are local."""
    if not isinstance(folder.location, Url):
        return 0
    return sum(checksum["bytes"] for checksum in folder.manifest["files"].values())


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
    fields, those of any frames, and these five.

        doc      The document's number. In a blend, the numbers run on from one folder to the next.
        origin   The document's original input, counted from 1.
        packing  Which of the folders that a blend was made of the span is from; otherwise 0.
        folder   `folder_index`.
        repeat   Which repetition of its document the span belongs to, counted from 0.
    """
    folder = folders[folder_index]
    field_columns = dict.fromkeys(field.column for member in folders for field in member.fields)
    is_original_input = ["packed" not in entry for entry in folder.manifest["inputs"]]
    origin_by_input = np.cumsum(is_original_input)
    blended_names = _to_json_column(entry["folder"] for entry in folder.manifest.get("sources", ()))

    read_shard = folder.read_checked_shard
    if isinstance(folder.location, Url):
        # Tokens are checked when they are downloaded. A copy made now might be evicted before use.
        read_shard = partial(folder.shard, with_hashes=True)
    for shard in map(read_shard, shards):
        zeros = np.zeros(len(shard.table), np.int64)
        packings = shard.column("source") if folder.is_blend else zeros
        repeats = shard.column("repeat") if "repeat" in shard.column_names else zeros
        columns = {
            "doc": numbers_to_arrow(folder.number_documents(shard)),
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
        if any(member.layout.get("has_frames") for member in folders):
            columns[FRAME.column] = get_text_column(shard.table, FRAME_COLUMN)
            for name in (ADDED, OPENING):
                columns[name] = numbers_to_arrow(get_count_column(shard.table, name))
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


def _scatter_spans(
    folders: list[StoredFolder],
    folder_index: int,
    shards: range,
    shuffle: ExternalShuffle,
    doc_edges: Array,
    carries_tokens: bool,
) -> list[ScatterFile]:
    """Send each span of these shards to its document's partition. `doc_edges` bound those."""
    spans = pa.concat_tables(_read_span_tables(folders, folder_index, shards))
    # Sorting before the tokens are attached spares the shuffle from moving them again.
    spans = spans.take(numbers_to_arrow(np.argsort(arrow_to_numpy(spans["doc"]))))
    if carries_tokens:
        chunks = arrow_to_numpy(spans["chunk"])
        spans = with_tokens(
            spans, folders[folder_index], chunks, has_targets=any_has_targets(folders)
        )
    partition_numbers = doc_edges.searchsorted(arrow_to_numpy(spans["doc"]), "right") - 1
    return shuffle.scatter(f"{folder_index}-{shards.start}", spans, partition_numbers)


def _sort_partition(
    folders: list[StoredFolder], path: Path, docs: range, partition: Partition
) -> list[_BlockSlice]:
    """Write a partition's spans to `path` in document order, with one copy of each document."""
    spans = partition.table(mapped=True)
    if spans is None:  # the file is written all the same, with the usual columns and no rows
        spans = next(_read_span_tables(folders, 0, shards=range(1)))[:0]
    kept_rows, times_held = _order_spans_without_repeats(spans)
    spans = take_spans(spans, kept_rows)
    if any(folder.has_repeats for folder in folders):
        # A repack adds its own epochs. A use that --drop-last has cut short still counts, while a
        # blend holds parts of documents by chance.
        round_uses = np.rint if folders[0].is_blend else np.ceil
        times_held = round_uses(times_held / folders[0].epochs).clip(min=1).astype(np.int64)
        spans = spans.append_column(TIMES_HELD.column, _to_json_column(times_held.tolist()))
    with open_atomic(path, durable=False) as file, pa.ipc.new_file(file, spans.schema) as writer:
        writer.write_table(spans)
    return _slice_into_blocks(path, spans, docs, folders[0])


def _order_spans_without_repeats(spans: Any) -> tuple[Array, Array]:
    """Return the rows that spell each document once, in order, and how often each row's document is held.

    A mix cuts each pass over a document at its own points, and --drop-last may leave a pass
    incomplete. So the pass that has the most of the document is taken. A blend repeats whole
    chunks, so a pass may have the same span several times. A part counts as a fraction of a use.
    """
    docs = arrow_to_numpy(spans["doc"])
    starts = arrow_to_numpy(spans["start"])
    repeats = arrow_to_numpy(spans["repeat"])
    lengths = _count_own_tokens(spans)
    order = np.lexsort((starts, repeats, docs))

    # A document that is in both folders is taken from the validation folder, and so stays held out.
    is_validation = arrow_to_numpy(spans["folder"]) == 1
    is_only_in_training = ~np.isin(docs, docs[is_validation])
    order = order[(is_validation | is_only_in_training)[order]]
    if len(order) == 0:
        return order, order
    tokens_by_document = np.add.reduceat(
        lengths[order], np.flatnonzero(mark_run_starts(docs[order]))
    )

    order = order[mark_run_starts(docs[order], repeats[order], starts[order])]
    starts_pass = mark_run_starts(docs[order], repeats[order])
    doc_of_pass = docs[order][starts_pass]
    tokens_by_pass = np.add.reduceat(lengths[order], np.flatnonzero(starts_pass))
    fullest_first = np.lexsort((-tokens_by_pass, doc_of_pass))
    chosen_passes = fullest_first[mark_run_starts(doc_of_pass[fullest_first])]
    order = order[np.isin(np.cumsum(starts_pass) - 1, chosen_passes)]

    times_held = tokens_by_document / tokens_by_pass[chosen_passes]
    return order, times_held[np.cumsum(mark_run_starts(docs[order])) - 1]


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


def check_no_input_comes_twice(sources: Sequence[Source]) -> None:
    """Stop if a packed folder seems to have been made from the same file as another of the sources.

    This is a guess, for the callers that cannot compare all content hashes as `pack` does.
    """
    marks_by_source = [_mark_input_files(source) for source in sources]
    for holder, held in zip(sources, marks_by_source, strict=True):
        if not isinstance(holder, PackedSource):
            continue
        for other, marks in zip(sources, marks_by_source, strict=True):
            shared_marks = marks.keys() & held.keys()
            if other is not holder and shared_marks:
                raise DefragError(
                    f"{holder.name} was packed from {held[min(shared_marks)]}, so reading "
                    f"{other.name} too would repeat those records. Combine them with `defrag "
                    "pack`, which adds each record once."
                )


def _mark_input_files(source: Source) -> dict[str, str]:
    """Map each mark by which one of a source's original files can be recognised to the file's name.

    The marks are the file's real path, and its base name together with a fingerprint.
    """
    marks = {}
    for entry in source.entries():
        name = entry["name"]
        if "packed" in entry:
            continue
        if os.path.exists(name):
            marks[os.path.realpath(name)] = name
        fingerprints = [entry["fingerprint"]]
        if isinstance(source, FileSource):  # A manifest has the quick one if the file was bundled.
            fingerprints.append(source.quick_fingerprint())
        for fingerprint in fingerprints:
            marks[f"{os.path.basename(name)} {fingerprint}"] = name
    return marks
