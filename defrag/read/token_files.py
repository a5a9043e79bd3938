"""This module reads files that hold token ids and no text, as other tools write them.

- `MegatronPair` is Megatron's .bin file with its .idx file.
- `FlatTokens` is documents end to end, each ending in EOS, or a .npy array.
- `IndexedTokens` is flat tokens with a second file that says where documents end.
- `LabelledArrays` is LongAlign's fine-tuning examples.
- `IdRows` and `TorchBatches` hold chunks that are already packed.

All but `TorchBatches` are memory-mapped, and must be local. Like every format, they yield blocks
of records. The token ids are in the field `input_ids`.
"""

import csv
import io
import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.options import Need
from defrag.read.files import CUT_OFF_HINT, InputFile
from defrag.read.records import (
    BLOCK_BYTES,
    BLOCK_RECORDS,
    UNFINISHED_NOTICE,
    LazyBlock,
    RecordBlock,
)
from defrag.read.sources import FileSource, InputFormat, MultiFileSource, ReadContext, Source
from defrag.read.token_metadata import check_token_side_files
from defrag.support.arrays import (
    IGNORED_LABEL,
    Array,
    lengths_to_offsets,
    lists_to_arrow,
    mark_run_starts,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, import_extra
from defrag.support.files import compute_digest, load_array

MEGATRON_MAGIC = b"MMIDIDX\0\0"
#: The header of a .idx file: magic, version, dtype code, sequence count and document edge count.
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
#: The type of the tokens, by its code in that header. Code 9 is MiniLLM's.
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
#: In the "id-rows" format, so many ids come before each row's tokens.
ID_COLUMNS = 3

_NPY_MAGIC = b"\x93NUMPY"
#: The type of the tokens in one of llm.c's files, by its magic number.
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER_BYTES = 1024
_LITGPT_HEADER_BYTES = 24
#: This finds the number in a shard's path, such as "train_007.bin" or "data-007-of-100.bin".
_NUMBERED_PATH = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)(?P<suffix>(?:-of-\d+)?[^\d/]*)")
#: So many tokens are searched for an EOS at a time. The next one is usually near.
_EOS_SEARCH_TOKENS = 1 << 16
_ONLY_EOS_NOTICE = "A document has nothing but an EOS token, so it is counted as empty."


class _MappedFile(FileSource):
    """The base of the sources that memory-map their file, so that any task can read any block."""

    satisfied_needs = Need.FILES
    has_detached_blocks = False

    def max_readers(self) -> int:
        return Source.max_readers(self)


class _MappedPair(_MappedFile):
    """A file of tokens together with a second file that describes them."""

    def __init__(self, file: InputFile, side_file: InputFile) -> None:
        super().__init__(file)
        self.side_file = side_file
        self.files = [file, side_file]
        for member in self.files:  # mapping a file does not check that it is no Git LFS pointer
            member.open_raw().close()

    def fingerprint(self) -> str:
        return compute_digest([self.file.fingerprint(), self.side_file.fingerprint()])

    def _make_mismatch_error(self) -> DefragError:
        return self.file.make_error(
            f"The file is cut off, or is not the file that {self.side_file.name} describes. Check "
            "that both files are complete and were written together."
        )


class _MegatronIndex(NamedTuple):
    """The content of a .idx file. A document consists of one or more consecutive sequences."""

    dtype: str
    #: For each sequence: its number of tokens, and the byte at which it starts in the .bin file.
    lengths: Array
    byte_offsets: Array
    #: Document i has the sequences from `document_edges[i]` up to `document_edges[i + 1]`.
    document_edges: Array


class MegatronPair(_MappedPair):
    """Megatron's indexed dataset. `file` is the .bin file, and `side_file` the .idx file."""

    def blocks(self) -> Iterator[LazyBlock]:
        index = self._load_index()
        tokens = _map_file(self.file, index.dtype)
        sequence_count = len(index.lengths)
        if sequence_count == 0:
            return
        edges = index.document_edges
        expected_bytes = int(index.byte_offsets[-1]) + int(index.lengths[-1]) * tokens.itemsize
        covers_all_sequences = len(edges) > 0 and edges[0] == 0 and edges[-1] == sequence_count
        if expected_bytes != self.size or not covers_all_sequences:
            raise self._make_mismatch_error()

        document_count = len(edges) - 1
        documents_that_fit = max(1, BLOCK_BYTES * len(edges) // max(self.size, 1))
        documents_per_block = min(documents_that_fit, BLOCK_RECORDS)
        for first in range(0, document_count, documents_per_block):
            stop = min(first + documents_per_block, document_count)
            yield partial(self._read_documents, index, tokens, first, stop)

    def _load_index(self) -> _MegatronIndex:
        data = _map_file(self.side_file, "u1")
        header = data[: MEGATRON_HEADER.size].tobytes().ljust(MEGATRON_HEADER.size, b"\0")
        magic, version, dtype_code, sequence_count, edge_count = MEGATRON_HEADER.unpack(header)
        lengths_end = MEGATRON_HEADER.size + 4 * sequence_count
        offsets_end = lengths_end + 8 * sequence_count
        edges_end = offsets_end + 8 * edge_count
        is_known = magic == MEGATRON_MAGIC and version == 1 and dtype_code in MEGATRON_DTYPES
        if not is_known or len(data) < edges_end:
            raise self.side_file.make_error(
                f"The file is cut off, or is not a Megatron index of token ids.{CUT_OFF_HINT}"
            )
        return _MegatronIndex(
            dtype=MEGATRON_DTYPES[dtype_code],
            lengths=data[MEGATRON_HEADER.size : lengths_end].view("<i4"),
            byte_offsets=data[lengths_end:offsets_end].view("<i8"),
            document_edges=data[offsets_end:edges_end].view("<i8"),
        )

    def _read_documents(
        self, index: _MegatronIndex, tokens: Array, first: int, stop: int
    ) -> RecordBlock:
        """Return the documents from `first` up to `stop`, whose sequences must lie end to end."""
        edges = index.document_edges[first : stop + 1]
        sequences = slice(edges[0], edges[-1])
        token_offsets = lengths_to_offsets(index.lengths[sequences])
        # Empty documents at the end of the file point past the last sequence.
        start_byte = index.byte_offsets[min(edges[0], len(index.lengths) - 1)]
        expected_byte_offsets = start_byte + token_offsets[:-1] * tokens.itemsize
        is_misplaced = expected_byte_offsets != index.byte_offsets[sequences]
        if is_misplaced.any() or (np.diff(edges) < 0).any():
            raise self.side_file.make_error(
                "The sequences in this index do not lie end to end in the .bin file, so the "
                "index may be damaged. Write the dataset again."
            )
        document_lengths = np.diff(token_offsets[edges - edges[0]])
        block_tokens = tokens[start_byte // tokens.itemsize :][: token_offsets[-1]]
        return _make_block(self.name, block_tokens, document_lengths, first)


@dataclass
class FlatTokens(_MappedFile):
    """A file of documents end to end, each ending in EOS; or a 2-D array with one on each row.

    A block has the documents that begin within its range of tokens, and so may reach beyond it.
    """

    #: None for a .npy file, which states its own.
    dtype: str | None
    eos_id: int
    header_bytes: int = 0
    # `link_cut_shards` sets these two for numbered shards that were cut in mid-document.
    #: Whether the tokens up to the first EOS end a document that an earlier shard reads.
    is_continuation: bool = False
    #: The shards that have the rest of this one's last document.
    later_shards: Sequence["FlatTokens"] = ()

    satisfied_needs = Need.FILES | Need.TOKEN_FILES

    def fingerprint(self) -> str:
        fingerprint = self.file.fingerprint()
        if not self.is_continuation and not self.later_shards:
            return fingerprint
        later_fingerprints = [shard.file.fingerprint() for shard in self.later_shards]
        return compute_digest([fingerprint, [self.is_continuation, *later_fingerprints]])

    def blocks(self) -> Iterator[LazyBlock]:
        tokens = self.map_tokens()
        tokens_per_block = BLOCK_BYTES // 4
        if tokens.ndim == 2:
            yield from self._split_rows(tokens, tokens_per_block)
            return
        if self.is_continuation:
            tokens = tokens[len(self.read_through_first_eos()) :]
        elif len(tokens) > 1 and not any(shard.has_eos() for shard in (self, *self.later_shards)):
            raise self.file.make_error(
                f"Read as {tokens.dtype.name}, the file has no EOS token (id {self.eos_id}) to "
                "mark where its documents end. Check --eos and --token-dtype."
            )
        for start in range(0, len(tokens), tokens_per_block):
            stop = min(start + tokens_per_block, len(tokens))
            yield partial(self._read_documents, tokens, start, stop)

    def map_tokens(self) -> Array:
        """Return all the file's tokens, memory-mapped."""
        if self.dtype is None:
            return _map_npy(self.file)
        header_tokens = self.header_bytes // np.dtype(self.dtype).itemsize
        return _map_file(self.file, self.dtype)[header_tokens:]

    def has_eos(self) -> bool:
        return self._find_document_end(self.map_tokens(), 0) is not None

    def read_through_first_eos(self) -> Array:
        """Return the tokens up to and including the first EOS, or all of them if there is none."""
        tokens = self.map_tokens()
        return tokens[: self._find_document_end(tokens, 0)]

    def _split_rows(self, rows: Array, tokens_per_block: int) -> Iterator[LazyBlock]:
        """Yield the blocks of a 2-D array, in which each row is one record."""
        width = rows.shape[1]
        rows_per_block = max(1, tokens_per_block // max(width, 1))
        for first in range(0, len(rows), rows_per_block):
            block = rows[first : first + rows_per_block]
            lengths = np.full(len(block), width)
            yield partial(_make_block, self.name, block.ravel(), lengths, first)

    def _read_documents(self, tokens: Array, start: int, stop: int) -> RecordBlock:
        """Return the documents that begin at a token from `start` up to `stop`, each one whole."""
        edges = self._find_document_edges(tokens, start, stop)
        block_tokens = tokens[edges[0] : edges[-1]]
        lengths = np.diff(edges)
        if self.later_shards and len(lengths) and edges[-1] == len(tokens):
            endings = [shard.read_through_first_eos() for shard in self.later_shards]
            block_tokens = np.concatenate([block_tokens, *endings])
            lengths[-1] += sum(map(len, endings))

        block = _make_block_without_lone_eos(self.name, block_tokens, lengths, 0, self.eos_id)
        block.input_bytes = (stop - start) * tokens.itemsize
        if len(block_tokens) and block_tokens[-1] != self.eos_id:
            block.notices[UNFINISHED_NOTICE] = [len(lengths) - 1]
        # The documents are numbered within the block. Earlier ones are counted only for an error.
        block.line_count = len(lengths)
        block.lines_before = lambda: int(np.count_nonzero(tokens[: edges[0]] == self.eos_id))
        return block

    def _find_document_edges(self, tokens: Array, start: int, stop: int) -> Array:
        """Return where the documents that begin in `tokens[start:stop]` begin, and the last one ends."""
        # A document begins after each EOS, and at the start of the file.
        search_start = max(start - 1, 0)
        eos_positions = search_start + np.flatnonzero(
            tokens[search_start : stop - 1] == self.eos_id
        )
        beginnings = eos_positions + 1
        if start == 0:
            beginnings = np.insert(beginnings, 0, 0)
        if len(beginnings) == 0:  # the whole range lies within one earlier document
            return np.array([stop], np.int64)
        end = self._find_document_end(tokens, stop - 1) or len(tokens)
        return np.append(beginnings, end)

    def _find_document_end(self, tokens: Array, position: int) -> int | None:
        """Return the position after the first EOS at or beyond `position`, or None without one."""
        for start in range(position, len(tokens), _EOS_SEARCH_TOKENS):
            hits = np.flatnonzero(tokens[start : start + _EOS_SEARCH_TOKENS] == self.eos_id)
            if len(hits):
                return start + int(hits[0]) + 1
        return None


def link_cut_shards(sources: Sequence[Source]) -> None:
    """Link each numbered file of flat tokens that ends in mid-document to the files with the rest.

    The sources are changed in place. The document is then read with the shard in which it begins.
    """
    shards = {}
    for source in sources:
        if isinstance(source, FlatTokens):
            path = _NUMBERED_PATH.fullmatch(source.file.path)
            if path:
                shards[path["prefix"], path["suffix"], int(path["number"])] = source

    # Going backwards, each shard's successor is already linked to the shards that follow it.
    for prefix, suffix, number in sorted(shards, reverse=True):
        shard = shards[prefix, suffix, number]
        successor = shards.get((prefix, suffix, number + 1))
        if successor is None or successor.map_tokens().ndim != 1:
            continue
        tokens = shard.map_tokens()
        ends_in_mid_document = tokens.ndim == 1 and len(tokens) > 0 and tokens[-1] != shard.eos_id
        if ends_in_mid_document:
            successor.is_continuation = True
            if successor.has_eos():
                shard.later_shards = [successor]
            else:  # the document goes on through the whole successor
                shard.later_shards = [successor, *successor.later_shards]


class IndexedTokens(_MappedPair):
    """Flat tokens whose documents' ends are in `side_file`: datatrove's index, or Dolma's table."""

    satisfied_needs = Need.FILES | Need.TOKEN_FILES

    def __init__(self, file: InputFile, side_file: InputFile, reading: ReadContext) -> None:
        super().__init__(file, side_file)
        self._named_dtype = reading.options["token_dtype"]
        self._eos_id = reading.eos_id

    def blocks(self) -> Iterator[LazyBlock]:
        offsets, ids = self._load_index()
        token_count = offsets[-1]
        inferred_dtype = "<u4" if self.size == 4 * token_count else "<u2"
        tokens = _map_file(self.file, self._named_dtype or inferred_dtype)
        if token_count != len(tokens) or (np.diff(offsets) < 0).any():
            raise self._make_mismatch_error()

        def read_documents(first: int, stop: int) -> RecordBlock:
            columns = {"id": strings_to_arrow(ids[first:stop])} if ids else {}
            block_tokens = tokens[offsets[first] : offsets[stop]]
            lengths = np.diff(offsets[first : stop + 1])
            return _make_block_without_lone_eos(
                self.name, block_tokens, lengths, first, self._eos_id, **columns
            )

        # A new block starts at each multiple of a block's tokens, and at each of its records.
        document_count = len(offsets) - 1
        block_by_tokens = offsets[:-1] // (BLOCK_BYTES // 4)
        block_by_records = np.arange(document_count) // BLOCK_RECORDS
        block_starts = np.flatnonzero(mark_run_starts(block_by_tokens, block_by_records)).tolist()
        block_edges = pairwise([*block_starts, document_count])
        return (partial(read_documents, first, stop) for first, stop in block_edges)

    def _load_index(self) -> tuple[Array, list[str]]:
        """Return the documents' offsets in tokens, and their ids, which only Dolma's table has."""
        if self.side_file.name.endswith(".index"):
            return np.r_[0, _map_file(self.side_file, "<i8")], []
        offsets = [0]
        ids = []
        with self.side_file.open() as (stream, _):
            try:
                for _start, end, document_id, *_ in csv.reader(io.TextIOWrapper(stream, "utf-8")):
                    offsets.append(int(end))
                    ids.append(document_id)
            except (ValueError, csv.Error) as error:
                raise self.side_file.make_error(
                    "This is not Dolma's table of document starts, ends and ids. Restore that "
                    "table, or move this file away from the token file."
                ) from error
        return np.array(offsets), ids


class LabelledArrays(_MappedPair):
    """LongAlign's inputs.npy and labels.npy, which have one padded example on each row."""

    def blocks(self) -> Iterator[LazyBlock]:
        inputs = _map_npy(self.file)
        labels = _map_npy(self.side_file)
        if inputs.shape != labels.shape or inputs.ndim != 2 or inputs.size == 0:
            raise DefragError(
                f"{self.name} has shape {inputs.shape}, and {self.side_file.name} has shape "
                f"{labels.shape}. Both must be non-empty 2-D arrays of the same shape."
            )
        rows_per_block = max(1, BLOCK_BYTES // inputs[0].nbytes)
        for first in range(0, len(inputs), rows_per_block):
            rows = slice(first, first + rows_per_block)
            yield partial(self._strip_padding, inputs[rows], labels[rows], first)

    def _strip_padding(self, inputs: Array, labels: Array, first: int) -> RecordBlock:
        """Return these rows as a block, without the unlabelled zeros at the end of each.

        Id 0 is also a real token, so it counts as padding only where nothing else follows it.
        """
        is_surely_real = (inputs != 0) | (labels != IGNORED_LABEL)
        is_real = np.logical_or.accumulate(is_surely_real[:, ::-1], axis=1)[:, ::-1]
        lengths = is_real.sum(axis=1)
        label_lists = lists_to_arrow(labels[is_real], lengths_to_offsets(lengths))
        block = _make_block(self.name, inputs[is_real], lengths, first, labels=label_lists)
        block.input_bytes = inputs.nbytes
        return block


@dataclass
class IdRows(_MappedFile):
    """A file of uint16 rows without a header. Each row has three ids and then a finished chunk."""

    chunk_size: int

    def fingerprint(self) -> str:
        return compute_digest([self.file.fingerprint(), self.chunk_size])

    def blocks(self) -> Iterator[LazyBlock]:
        values = _map_file(self.file, "<u2")
        width = ID_COLUMNS + self.chunk_size
        if len(values) % width:
            raise self.file.make_error(
                f"The file does not divide into whole rows of {ID_COLUMNS} ids and "
                f"{self.chunk_size} tokens. Check that --chunk-size is the one that it was "
                "written with, and that the file is complete."
            )
        rows = values.reshape(-1, width)
        rows_per_block = max(1, BLOCK_BYTES // (values.itemsize * width))
        for first in range(0, len(rows), rows_per_block):
            yield partial(self._read_chunks, rows[first : first + rows_per_block], first)

    def _read_chunks(self, rows: Array, first: int) -> RecordBlock:
        """Return these rows as a block. A record's id is its row's three ids, joined by dashes."""
        ids = ["-".join(map(str, row_ids)) for row_ids in rows[:, :ID_COLUMNS].tolist()]
        tokens = rows[:, ID_COLUMNS:].ravel()
        lengths = np.full(len(rows), self.chunk_size)
        block = _make_block(self.name, tokens, lengths, first, id=strings_to_arrow(ids))
        block.verbatim = True
        return block


class TorchBatches(MultiFileSource):
    """Numbered .pt files, each a list of dicts whose `input_ids` are a finished chunk."""

    def max_readers(self) -> int:
        return len(self.files)

    def fingerprint(self) -> str:
        stamps = [(os.path.basename(file.path), file.size, file.version) for file in self.files]
        return compute_digest(stamps)

    def blocks(self) -> Iterator[LazyBlock]:
        return (partial(self._read_file, file) for file in self.files)

    def _read_file(self, file: InputFile) -> RecordBlock:
        torch = import_extra("torch", "torch")
        with file.open_raw() as raw:
            try:
                examples = torch.load(raw, weights_only=True, map_location="cpu")
                records = [_make_chunk_record(example) for example in examples]
            except Exception as error:  # a damaged pickle can raise anything
                first_clause = re.split("[.:]", str(error))[0]
                cause = f"{type(error).__name__}: {first_clause}"
                problem = f"The file is not a plain list of examples with input_ids ({cause})."
                raise file.make_error(problem) from error
        count = len(records)
        names = [file.name] * count
        return RecordBlock(
            records, names, range(1, count + 1), file.size, file.size, count, verbatim=True
        )


def _make_chunk_record(example: Any) -> dict[str, Any]:
    """Return the record of one example in a .pt file, without its padding if that is known."""
    length = None
    if "fragment_lens" in example:  # defrag's own export has this
        length = sum(example["fragment_lens"])
    return {"input_ids": np.asarray(example["input_ids"])[:length].tolist()}


# Choosing the source for a file


def _open_megatron(file: InputFile, reading: ReadContext) -> Source:
    """Return the source for a Megatron dataset, given either of its two files."""
    stem = os.path.splitext(file.name)[0]
    token_file = InputFile.local(stem + ".bin")
    check_token_side_files(token_file, reading)
    return MegatronPair(token_file, InputFile.local(stem + ".idx"))


def _open_tokens(file: InputFile, reading: ReadContext) -> Source:
    """Return the source for a file of tokens, judged by its header and by the files beside it."""
    stem, suffix = os.path.splitext(file.name)
    if not reading.options["format"] and os.path.exists(stem + ".idx"):
        return _open_megatron(file, reading)
    check_token_side_files(file, reading)
    folder, name = os.path.split(file.name)
    labels_name = os.path.join(folder, "labels.npy")
    if name == "inputs.npy" and os.path.exists(labels_name):
        return LabelledArrays(file, InputFile.local(labels_name))

    with file.open_raw() as raw:
        head = raw.read(_LITGPT_HEADER_BYTES)
    file.check_magic_number(head, "tokens")
    header = _parse_trainer_header(file, head)
    if header:
        dtype, header_bytes = header
        return FlatTokens(file, dtype, reading.eos_id, header_bytes)
    if head.startswith(_NPY_MAGIC):
        return FlatTokens(file, None, reading.eos_id)

    # datatrove writes .ds files, and Dolma writes files named .npy that have no header.
    index_name = f"{file.name}.index" if suffix == ".ds" else f"{stem}.csv.gz"
    if suffix in (".ds", ".npy") and os.path.exists(index_name):
        return IndexedTokens(file, InputFile.local(index_name), reading)
    named_dtype = reading.options["token_dtype"]
    if named_dtype:
        return FlatTokens(file, named_dtype, reading.eos_id)
    if suffix == ".npy":  # reading it reports that it has no header
        return FlatTokens(file, None, reading.eos_id)
    _check_dtype_is_wide_enough(file, reading.token_dtype)
    return FlatTokens(file, reading.token_dtype, reading.eos_id)


def _open_id_rows(file: InputFile, reading: ReadContext) -> Source:
    file.open_raw().close()  # mapping a file does not check that it is no Git LFS pointer
    return IdRows(file, reading.settings.chunk_size)


MEGATRON = InputFormat("megatron", (".idx",), _open_megatron, local_only=True)
TOKENS = InputFormat("tokens", (".bin", ".ds", ".npy"), _open_tokens, local_only=True)
ID_ROWS = InputFormat("id-rows", (), _open_id_rows, local_only=True)
PT_BATCHES = InputFormat("pt-batches", (".pt",), source_of_many_files=TorchBatches)


def _parse_trainer_header(file: InputFile, head: bytes) -> tuple[str, int] | None:
    """Return the tokens' dtype and the header's size, if `head` starts litgpt's or llm.c's header."""
    if head.startswith(b"LITPKDS") and len(head) == _LITGPT_HEADER_BYTES:
        dtype_code = head[15]  # litgpt uses Megatron's codes
        if dtype_code in MEGATRON_DTYPES:
            return MEGATRON_DTYPES[dtype_code], _LITGPT_HEADER_BYTES
    magic, _version, token_count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    dtype = _LLM_C_DTYPES.get(magic)
    if dtype is None:
        return None
    if file.size != _LLM_C_HEADER_BYTES + token_count * np.dtype(dtype).itemsize:
        raise file.make_error(
            f"The file's size does not match the {token_count:,} tokens that its header counts, "
            f"so it may be cut off.{CUT_OFF_HINT}"
        )
    return dtype, _LLM_C_HEADER_BYTES


def _check_dtype_is_wide_enough(file: InputFile, dtype: str) -> None:
    """Raise an error if every second token is 0, as happens when wider ids are read as `dtype`."""
    head = _map_file(file, dtype)[:4096]
    if len(head) >= 8 and head[::2].any() and not head[1::2].any():
        raise file.make_error(
            f"When the file is read as {np.dtype(dtype).name}, every second token is 0, so its "
            "ids probably have a wider type. Name that type with --token-dtype."
        )


# Mapping files and making blocks


def _map_file(file: InputFile, dtype: str) -> Array:
    """Memory-map a whole file as a flat array of this type."""
    if file.size % np.dtype(dtype).itemsize:
        raise file.make_error(
            f"The file is cut off, or does not hold {np.dtype(dtype).name} values: its size is "
            f"not a multiple of {np.dtype(dtype).itemsize} bytes.{CUT_OFF_HINT}"
        )
    if file.size == 0:  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(file.path, dtype, "r"))


def _map_npy(file: InputFile) -> Array:
    """Memory-map a .npy file, which must hold integers in one or two dimensions."""
    try:
        array = load_array(file.path)
    except (ValueError, EOFError) as error:
        raise file.make_error(
            "The file is cut off, or is not a .npy file of numbers. If it holds token ids "
            "without a header, name their type with --token-dtype. If it holds rows that each "
            f"start with {ID_COLUMNS} ids, pass --format id-rows."
        ) from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise file.make_error(
            f"The file holds {array.dtype} values of shape {array.shape}, not token ids. It must "
            "be an array of integers with one or two dimensions."
        )
    return array


def _make_block(
    name: str, tokens: Array, lengths: Array, first: int, **columns: Any
) -> RecordBlock:
    """Return a block of the documents with these lengths, whose tokens lie end to end.

    `first` is the number of records before it in the file `name`. `columns` are further fields.
    """
    table = pa.table({"input_ids": lists_to_arrow(tokens, lengths_to_offsets(lengths)), **columns})
    record_numbers = range(first + 1, first + len(lengths) + 1)
    return RecordBlock(table, name, record_numbers, tokens.nbytes, tokens.nbytes)


def _make_block_without_lone_eos(
    name: str, tokens: Array, lengths: Array, first: int, eos_id: int, **columns: Any
) -> RecordBlock:
    """Return what `_make_block` does, but with each document that is only an EOS made empty.

    Such documents come from padding, or from an EOS on both sides of each real document.
    """
    starts = lengths_to_offsets(lengths)[:-1]
    single_token_rows = np.flatnonzero(lengths == 1)
    lone_eos_rows = single_token_rows[tokens[starts[single_token_rows]] == eos_id]
    if len(lone_eos_rows):
        tokens = np.delete(tokens, starts[lone_eos_rows])
        lengths = lengths.copy()
        lengths[lone_eos_rows] = 0
    block = _make_block(name, tokens, lengths, first, **columns)
    block.notices = {_ONLY_EOS_NOTICE: lone_eos_rows.tolist()}
    return block
