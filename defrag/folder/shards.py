"""Chunks with their spans, in memory and as the files of one shard.

A shard is a run of consecutive chunks. The last stage of `pack`, `shuffle` and `remove` builds one
in memory as `Chunks`, and `write_shard` stores it in these files:

    chunks-N.npy       the tokens, with one row for each chunk
    targets-N.npy      for fine-tuning data, one bit for each token that says if it is trained on
    spans-N.parquet    one row for each fragment, which says where it lies and where it came from
    hashes-N.parquet   for each row of the spans file, the content hash of its document
    index-N.bin        each chunk's checksum, and a copy of its spans that can be read alone

The index lets a loader read and check one chunk at a cost that does not grow with the shard. It
holds a fixed-size entry for each chunk, followed by a JSON record for each chunk. reader.py opens
these files with the help of the functions here.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from defrag.documents.buffer import CONTENT_HASH, KEPT_PREFIX, hash_spans
from defrag.folder.manifest import (
    RESTORE_ADVICE,
    FolderLayout,
    list_required_shard_files,
    shard_file_name,
)
from defrag.options import Attention
from defrag.plan.spans import SPAN_DTYPE, Tally, make_spans, tally_plan
from defrag.support.arrays import (
    ARROW_TEXT,
    Array,
    arrow_to_numpy,
    concatenate_ranges,
    lengths_to_offsets,
    mark_run_starts,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError
from defrag.support.files import Checksum, compute_checksum, load_array, open_atomic
from retrievers import values
from retrievers.kernels import read_only

#: The fields of `Chunk.spans`.
SPAN_COLUMNS = ("offset", "doc", "start", "length", "group")
_CHUNK_SPANS_DTYPE = np.dtype([(name, np.int64) for name in SPAN_COLUMNS])

# The spans of a folder with frames have these three columns. framing.py fills in the last two.
#: The frame of the span's document as JSON, or null.
FRAME_COLUMN = "frame"
#: The span's length, less the number of its document's own tokens that it stands for.
ADDED = "added"
#: How many of the span's first tokens are the BOS and the header that open its part.
OPENING = "opening"

#: The Arrow type of a document's 128-bit content hash.
HASH_TYPE = pa.binary(16)

#: A chunk's entry in the index: its record's offset in the file, that record's size, and the
#: chunk's checksum.
INDEX_ENTRY = struct.Struct("<3Q")

#: Chunks are processed in batches of about this many tokens, which trades memory for overhead.
BATCH_TOKENS = 1 << 21

# A shard is built in memory, which bounds its tokens, its spans and the bytes of its fields. The
# lower bound on tokens keeps a small corpus from being spread over many files.
_MIN_SHARD_TOKENS = 1 << 24
_MAX_SHARD_TOKENS = 1 << 27
_MAX_SHARD_SPANS = 1 << 19
MAX_SHARD_FIELD_BYTES = 16 << 20
# Shards grow beyond their smallest size only when a folder would have more than this many.
_PREFERRED_SHARD_COUNT = 4096
#: File names have five digits, so this limit overrides all the others.
MAX_SHARD_COUNT = 100_000

T = TypeVar("T")


class _cached_property(Generic[T]):
    """A cached property without a lock, for objects that each belong to one thread.

    Before Python 3.12, `functools.cached_property` has one lock for all objects of a class, so two
    threads that load different shards would take turns.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = self._compute(instance)
        vars(instance)[self._compute.__name__] = value
        return value


@dataclass(frozen=True, eq=False)
class Chunk:
    """One training sequence of a packed folder.

    Attributes:
        tokens: The `chunk_size` token ids. Any tokens after the last fragment are padding.
        spans: A structured array with a row for each fragment (a document, or a piece of one). Its
            fields are `offset` (where the fragment begins in the chunk), `doc` (the document's
            number), `start` (where the fragment begins in the document), `length`, and `group`
            (a number that related fragments share).
        targets: A boolean for each token that says whether it is trained on, or None if the folder
            holds only plain text.
    """

    tokens: Array
    spans: Array
    targets: Array | None = None
    # The `Chunks` that this is a row of. Ids and fields are looked up there only on demand.
    _owner: Any = field(default=None, repr=False)
    _row: int = field(default=0, repr=False)

    @property
    def ids(self) -> list[str | None]:
        """The id of each fragment's document, as the input gave it."""
        return list(self._owner.get_chunk_values("id", self._row))

    @property
    def fields(self) -> dict[str, list[Any]]:
        """The record fields that --keep-field kept, each with one value for each fragment."""
        kept_fields = {}
        for column in self._owner.column_names:
            if column.startswith(KEPT_PREFIX):
                json_texts = self._owner.get_chunk_values(column, self._row)
                kept_fields[column.removeprefix(KEPT_PREFIX)] = values.decode_values(json_texts)
        return kept_fields


class Chunks:
    """Several chunks in memory, with the table of their spans.

    A "row" in the methods' arguments is a chunk's position among these chunks.

    Attributes:
        tokens: The token ids, of shape [chunks, chunk_size].
        target_bits: For fine-tuning data, one bit for each token, packed along the second axis,
            that says whether it is trained on. Otherwise it is None.
        table: An Arrow table with these chunks' rows of the spans file.
        starts: Chunk i has the spans table[starts[i]:starts[i + 1]], which may be none.
        numbers: Each chunk's number in its folder.
    """

    def __init__(
        self,
        tokens: Array,
        target_bits: Array | None,
        table: pa.Table,
        starts: Array,
        numbers: Array,
    ) -> None:
        self.tokens = tokens
        self.target_bits = target_bits
        self.table = table
        self.starts = starts
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> Chunk:
        chunk_spans = self.spans[self.starts[row] : self.starts[row + 1]]
        return Chunk(self.tokens[row], chunk_spans, self.targets(row), _owner=self, _row=row)

    def take(self, rows: Array) -> "Chunks":
        """Return a copy of the chunks in these rows, with their spans."""
        span_counts = self.starts[rows + 1] - self.starts[rows]
        span_rows = concatenate_ranges(self.starts[rows], span_counts)
        target_bits = None if self.target_bits is None else self.target_bits[rows]
        return Chunks(
            tokens=self.tokens[rows],
            target_bits=target_bits,
            table=self.table.take(numbers_to_arrow(span_rows)),
            starts=lengths_to_offsets(span_counts),
            numbers=self.numbers[rows],
        )

    def batches(self, rows: Array) -> Iterator["Chunks"]:
        """Yield the chunks in these rows, in batches of about BATCH_TOKENS tokens."""
        batch_size = max(1, BATCH_TOKENS // self.tokens.shape[1])
        for first in range(0, len(rows), batch_size):
            yield self.take(rows[first : first + batch_size])

    @property
    def column_names(self) -> list[str]:
        """The names of the columns in the table of spans."""
        return list(self.table.column_names)

    @property
    def has_fields(self) -> bool:
        """Whether the spans carry any field that --keep-field kept."""
        return any(name.startswith(KEPT_PREFIX) for name in self.column_names)

    def column(self, name: str) -> Array:
        """Return a numeric column of the table, which has one value for each span."""
        return arrow_to_numpy(self.table[name])

    def get_chunk_values(self, name: str, row: int) -> list[Any]:
        """Return the values that one chunk's spans have in a column."""
        return list(self.table[name][self.starts[row] : self.starts[row + 1]].to_pylist())

    def sources(self, rows: Array) -> Array:
        """Return the source of a blend that each of these chunks came from. None may be empty."""
        return np.asarray(self.column("source")[self.starts[rows]])

    def plan(self) -> Array:
        """Return the spans as a plan. A column that the table lacks, as in older folders, is 0."""
        names = set(SPAN_DTYPE.names or ()) & set(self.column_names)
        return make_spans(**{name: self.column(name) for name in names})

    @property
    def own_lengths(self) -> Array:
        """The number of its document's own tokens that each span stands for."""
        return self.column("length") - get_count_column(self.table, ADDED)

    def without_frames(self, pad_id: int) -> "Chunks":
        """Return these chunks with only the documents' own tokens, in the same rows of spans."""
        if ADDED not in self.column_names:
            return self
        from defrag.folder.framing import strip_frames  # which builds on this module

        return strip_frames(self, pad_id)

    def with_frames(self, pad_id: int) -> "Chunks":
        """Return these chunks of own tokens as they are stored, with any frames applied."""
        if FRAME_COLUMN not in self.column_names:
            return self
        from defrag.folder.framing import add_frames

        return add_frames(self, pad_id)

    def tally(self, chunk_size: int) -> Tally:
        """Return the counts over these chunks that the ledger and the report are made from."""
        plan = self.plan()
        if ADDED not in self.column_names:
            return tally_plan(plan, chunk_size, len(self))
        plan["doc_length"] += self.column(ADDED)  # so that a whole document counts as uncut
        return tally_plan(plan, chunk_size, len(self)) | {ADDED: int(self.column(ADDED).sum())}

    def targets(self, rows: int | slice = slice(None)) -> Array | None:
        """Return a boolean for each token that says if it is trained on, or None for plain text."""
        if self.target_bits is None:
            return None
        chunk_size = self.tokens.shape[1]
        return np.unpackbits(self.target_bits[rows], axis=-1, count=chunk_size).view(bool)

    def separate_examples(self) -> None:
        """Make each fine-tuning example a group of its own. The groups of plain text stay.

        Attention within groups then suits both kinds of document.
        """
        if self.target_bits is None:
            return
        span_counts = np.diff(self.starts)
        is_example = np.repeat(~mark_text_chunks(self.target_bits), span_counts)
        places_in_chunk = concatenate_ranges(np.zeros_like(span_counts), span_counts)
        when_alone: dict[str, Array | int] = {
            "group": places_in_chunk,
            "score": 0,
            "border": 0,
            "fit": 0,
        }
        for name, value in when_alone.items():
            column = self.column(name)
            changed = numbers_to_arrow(np.where(is_example, value, column).astype(column.dtype))
            self.table = self.table.set_column(self.column_names.index(name), name, changed)

    @_cached_property
    def spans(self) -> Array:
        """The spans of all chunks, as a read-only structured array with the SPAN_COLUMNS."""
        all_spans = np.empty(self.starts[-1], _CHUNK_SPANS_DTYPE)
        for name in SPAN_COLUMNS:
            all_spans[name] = self.column(name)
        return read_only(all_spans)

    @_cached_property
    def token_counts(self) -> Array:
        """The number of tokens in each chunk that are not padding."""
        tokens_before_span = lengths_to_offsets(self.column("length"))
        return np.diff(tokens_before_span[self.starts])

    @_cached_property
    def is_text(self) -> Array:
        """A mask of shape [chunks, chunk_size] that is true where a token is not padding."""
        positions = np.arange(self.tokens.shape[1], dtype=np.int32)
        return np.asarray(positions < self.token_counts.astype(np.int32)[:, None])

    def hash_spans(self, targets: Array | None) -> Array:
        """Return a 64-bit digest of each span's tokens, and of their `targets` if those are given.

        The digests of a document's spans add up to the same value however the document is cut.
        """
        row_of_span = np.repeat(np.arange(len(self)), np.diff(self.starts))
        flat_positions = row_of_span * self.tokens.shape[1] + self.spans["offset"]
        flat_targets = None if targets is None else targets.view(np.uint8).ravel()
        # The kernel is compiled for contiguous, writable arrays.
        starts_in_document = self.spans["start"].copy()
        lengths = self.spans["length"].copy()
        return hash_spans(
            self.tokens.ravel(), flat_targets, flat_positions, starts_in_document, lengths
        )


class Shard(Chunks):
    """All chunks of a stored shard. Its tokens and targets are opened when they are first used.

    Opening a file means reading all of it for its checksum, and many callers want only the spans.
    """

    def __init__(
        self,
        table: pa.Table,
        starts: Array,
        numbers: Array,
        open_tokens: Callable[[], Array],
        open_target_bits: Callable[[], Array | None],
    ) -> None:
        self.table = table
        self.starts = starts
        self.numbers = numbers
        self._open_tokens = open_tokens
        self._open_target_bits = open_target_bits

    @_cached_property
    def tokens(self) -> Array:
        return self._open_tokens()

    @_cached_property
    def target_bits(self) -> Array | None:
        return self._open_target_bits()


class IndexedChunk(Chunks):
    """A single chunk as a loader reads it, with the columns that the shard's index holds.

    The columns are kept as Python lists, and the Arrow table is built only if it is asked for,
    because building it would cost more than all the rest of serving a sample.
    """

    def __init__(
        self, tokens: Array, target_bits: Array | None, columns: dict[str, list[Any]], number: int
    ) -> None:
        self.tokens = tokens
        self.target_bits = target_bits
        self.starts = np.array([0, len(columns["doc"])])
        self.numbers = np.array([number])
        self._columns = columns

    @_cached_property
    def table(self) -> pa.Table:
        arrays = {}
        for name, column in self._columns.items():
            is_text = name == "id" or name.startswith(KEPT_PREFIX)
            arrays[name] = pa.array(column, ARROW_TEXT if is_text else pa.int64())
        return pa.table(arrays)

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> Array:
        return np.array(self._columns[name], np.int64)

    def get_chunk_values(self, name: str, row: int) -> list[Any]:
        return list(self._columns[name])


class RowFormat(NamedTuple):
    """The width and type of one chunk's row in a chunks file or a targets file."""

    width: int
    dtype: np.dtype[Any]


def get_count_column(spans: pa.Table, name: str) -> Array:
    """Return the column ADDED or OPENING of some spans, or zeros if their folder has no frames."""
    if name not in spans.column_names:
        return np.zeros(len(spans), np.int64)
    return arrow_to_numpy(spans[name])


def mark_text_chunks(target_bits: Array) -> Array:
    """Return which rows of packed target bits belong to chunks of plain text.

    Plain text never shares a chunk with examples, and an example's first token is never a target.
    """
    first_bits = target_bits[..., 0] >> 7
    return np.asarray(first_bits == 1)


# Attention boundaries, which follow from the spans


def default_attention(has_targets: bool) -> Attention:
    """Return where attention stops by default: at each fine-tuning example, else at each group."""
    return "document" if has_targets else "group"


def get_folder_attention(layout: FolderLayout) -> Attention:
    """Return a folder's default attention. Beside plain text, each example is a group of its own."""
    if layout.get("has_text_beside_examples"):
        return "group"
    return default_attention(layout["has_targets"])


def mark_attention_starts(chunks: Array, groups: Array, attention: str) -> Array:
    """Return a mask of the fragments that begin an attention span.

    `chunks` and `groups` give each fragment's chunk and its group in that chunk. `attention` is
    "document", "group" or "chunk": the unit within which tokens can attend to each other.
    """
    if attention == "document":
        return np.ones(len(groups), bool)
    if attention == "group":
        return mark_run_starts(chunks, groups)
    return mark_run_starts(chunks)


# Writing a shard


def chunks_per_shard(chunk_count: int, span_count: int, field_bytes: int, chunk_size: int) -> int:
    """Choose the number of chunks in a shard, from the totals of the whole folder.

    Shards must be small enough to be built in memory, and few enough to have five-digit names.
    """
    shard_tokens = chunk_count * chunk_size // _PREFERRED_SHARD_COUNT
    shard_tokens = min(max(shard_tokens, _MIN_SHARD_TOKENS), _MAX_SHARD_TOKENS)
    limit_by_tokens = shard_tokens // chunk_size
    limit_by_spans = _MAX_SHARD_SPANS * chunk_count // max(span_count, 1)
    limit_by_fields = MAX_SHARD_FIELD_BYTES * chunk_count // max(field_bytes, 1)
    fits_in_memory = min(limit_by_tokens, limit_by_spans, limit_by_fields)
    return max(fits_in_memory, min_chunks_per_shard(chunk_count), 1)


def min_chunks_per_shard(chunk_count: int) -> int:
    """Return the smallest shard size at which a folder has at most MAX_SHARD_COUNT shards."""
    return (chunk_count + MAX_SHARD_COUNT - 1) // MAX_SHARD_COUNT


def build_span_table(plan: Array, **extra_columns: Any) -> pa.Table:
    """Convert a plan to an Arrow table with the types of a spans file, and append more columns."""
    columns = {}
    for name in plan.dtype.names or ():
        stored_type = np.float32 if plan.dtype[name].kind == "f" else np.int64
        columns[name] = numbers_to_arrow(plan[name].astype(stored_type))
    return pa.table(columns | extra_columns)


def write_shard(folder: Path, shard_number: int, chunks: Chunks) -> dict[str, Checksum]:
    """Write the files of one shard, and return their checksums by name.

    If the table of spans has a CONTENT_HASH column, that column is written to the hashes file and
    to no other, so the remaining files are the same with it as without it.
    """
    _write_rows(folder / shard_file_name("chunks", shard_number), chunks.tokens)
    if chunks.target_bits is not None:
        _write_rows(folder / shard_file_name("targets", shard_number), chunks.target_bits)

    has_hashes = CONTENT_HASH in chunks.column_names
    span_table = chunks.table.drop_columns([CONTENT_HASH]) if has_hashes else chunks.table
    _write_parquet(folder / shard_file_name("spans", shard_number), span_table)

    required_files = list_required_shard_files(shard_number, chunks.target_bits is not None)
    checksums = {name: compute_checksum(folder / name) for name in required_files}

    index_name = shard_file_name("index", shard_number)
    _write_index(folder / index_name, chunks, list(checksums.values()))
    checksums[index_name] = compute_checksum(folder / index_name)

    if has_hashes:
        hashes_name = shard_file_name("hashes", shard_number)
        hash_table = pa.table({"doc": chunks.table["doc"], "hash": chunks.table[CONTENT_HASH]})
        _write_parquet(folder / hashes_name, hash_table)
        checksums[hashes_name] = compute_checksum(folder / hashes_name)
    return checksums


def _write_rows(path: Path, rows: Array) -> None:
    """Write a .npy file. np.save is avoided, since it hides a full disk behind a count of bytes."""
    with open_atomic(path) as file:
        header = np.lib.format.header_data_from_array_1_0(rows)
        np.lib.format.write_array_header_1_0(file, header)
        file.write(rows.data)


def _write_parquet(path: Path, table: pa.Table) -> None:
    with open_atomic(path) as file:
        pq.write_table(table, file, compression="zstd", use_dictionary=False)


def _write_index(path: Path, chunks: Chunks, file_checksums: list[Checksum]) -> None:
    """Write an entry for each chunk, and then a JSON record of each chunk's spans.

    `file_checksums` are those of the shard's chunks, spans and targets files, in that order.
    """
    columns = select_index_columns(chunks.table).to_pydict()
    arrays = [chunks.tokens]
    if chunks.target_bits is not None:
        arrays.append(chunks.target_bits)

    records = []
    record_offset = INDEX_ENTRY.size * len(chunks)
    with open_atomic(path) as file:
        for row, (first, stop) in enumerate(pairwise(chunks.starts.tolist())):
            record = orjson.dumps({name: column[first:stop] for name, column in columns.items()})
            chunk_rows = [array[row] for array in arrays]
            checksum = compute_chunk_checksum(file_checksums, chunk_rows, record)
            file.write(INDEX_ENTRY.pack(record_offset, len(record), checksum))
            records.append(record)
            record_offset += len(record)
        file.writelines(records)


def select_index_columns(table: pa.Table) -> pa.Table:
    """Return the columns of a table of spans that loaders need, which are those in the index."""
    needed = (*SPAN_COLUMNS, "id", "source")
    names = [name for name in table.column_names if name in needed or name.startswith(KEPT_PREFIX)]
    return table.select(names)


def compute_chunk_checksum(
    file_checksums: Iterable[Checksum], chunk_rows: list[Any], record: bytes
) -> int:
    """Return the checksum of one chunk's rows of tokens and targets, and of its index record.

    It also covers the checksums that the manifest lists for the shard's files, so a chunk from any
    other packing fails the check.
    """
    shard_key = "".join(checksum["xxh3_128"] for checksum in file_checksums).encode()
    return xxhash.xxh3_64_intdigest(b"".join([shard_key, *chunk_rows, record]))


# Opening a shard's files


def get_row_formats(layout: FolderLayout) -> dict[str, RowFormat]:
    """Return the row format of the "chunks" files and, if the folder has them, the "targets"."""
    formats = {"chunks": RowFormat(layout["chunk_size"], np.dtype(layout["dtype"]))}
    if layout["has_targets"]:
        bytes_per_row = (layout["chunk_size"] + 7) // 8
        formats["targets"] = RowFormat(bytes_per_row, np.dtype(np.uint8))
    return formats


def open_rows(path: Path, row_count: int, row_format: RowFormat) -> Array:
    """Memory-map a chunks file or a targets file, and check its shape and type."""
    try:
        rows: Array = load_array(path)
    except (ValueError, EOFError) as error:
        raise DefragError(f"{path} is damaged ({error}). {RESTORE_ADVICE}") from error
    shape = (row_count, row_format.width)
    dtype = row_format.dtype
    if rows.shape != shape or rows.dtype != dtype:
        raise DefragError(
            f"{path} holds {rows.shape} of {rows.dtype}, but the manifest calls for {shape} of "
            f"{dtype}. {RESTORE_ADVICE}"
        )
    return rows


def open_spans(path: Path, chunk_numbers: range) -> tuple[pa.Table, Array]:
    """Read a spans file, and check that it describes these chunks.

    Return its table and the array `starts`: the i-th chunk has the rows starts[i]:starts[i + 1].
    """
    table = read_spans(path)
    missing_columns = {"chunk", *SPAN_COLUMNS} - set(table.column_names)
    if missing_columns:
        raise DefragError(f"{path} has no column {min(missing_columns)!r}. {RESTORE_ADVICE}")
    boundaries = np.arange(chunk_numbers.start, chunk_numbers.stop + 1)
    starts = np.searchsorted(arrow_to_numpy(table["chunk"]), boundaries)
    if starts[0] != 0 or starts[-1] != len(table):
        expected = f"chunks {chunk_numbers[0]} to {chunk_numbers[-1]}"
        raise DefragError(f"{path} does not describe {expected}, as it should. {RESTORE_ADVICE}")
    return table, starts


def append_hashes(span_table: pa.Table, hashes_path: Path) -> pa.Table:
    """Return a shard's table of spans with the CONTENT_HASH column from its hashes file."""
    hash_table = read_spans(hashes_path)
    has_columns = {"doc", "hash"} <= set(hash_table.column_names)
    if not has_columns or not hash_table["doc"].equals(span_table["doc"]):
        raise DefragError(
            f"{hashes_path} does not list the documents of its spans file. {RESTORE_ADVICE}"
        )
    return span_table.append_column(CONTENT_HASH, hash_table["hash"])


def get_content_hashes(span_table: pa.Table) -> pa.ChunkedArray:
    """Return the content hash of each span's document, or nulls if its folder stores none."""
    if CONTENT_HASH not in span_table.column_names:
        return pa.chunked_array([pa.nulls(len(span_table), HASH_TYPE)])
    return span_table[CONTENT_HASH]


def read_spans(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Read all or some columns of a Parquet file that has one row for each span."""
    with path.open("rb") as file:
        try:
            # If Arrow's threads read ahead, they may release the file while Python exits, which
            # aborts the process.
            return pq.ParquetFile(file, pre_buffer=False).read(columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DefragError(f"{path} is damaged ({error}). {RESTORE_ADVICE}") from error
