"""Files that hold only token ids: Megatron's, flat ones, .npy arrays, and rows that are already chunks.

Numbered .pt files, each a list of dicts whose `input_ids` are a chunk.
"""

import csv
import io
import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.options import Need
from defrag.read.files import File
from defrag.read.records import BLOCK_BYTES, BLOCK_RECORDS, UNFINISHED, LazyRows, Rows
from defrag.read.sources import FileRun, FileSource, InputFormat, Reading, Source
from defrag.support.arrays import (
    IGNORED,
    Array,
    changes,
    lists_to_arrow,
    offsets_of,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, require
from defrag.support.files import digest_of, load_array

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
# Code 9 is MiniLLM's.
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
ID_COLUMNS = 3
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # by its magic number
_NUMBERED = re.compile(r"(.*?)(\d+)((?:-of-\d+)?[^\d/]*)")


def _token_rows(name: str, tokens: Array, lengths: Array, first: int, **columns: Any) -> Rows:
    table = pa.table({"input_ids": lists_to_arrow(tokens, offsets_of(lengths)), **columns})
    lines = range(first + 1, first + len(lengths) + 1)
    return Rows(table, name, lines, tokens.nbytes, tokens.nbytes)


def _mapped(file: File, dtype: Any) -> Array:
    with file.open_raw() as raw:
        file.refuse_pointer(raw)
    if file.size % np.dtype(dtype).itemsize:
        raise file.fault(f"cut off, or not of {np.dtype(dtype).name} tokens")
    return np.asarray(np.memmap(file.path, dtype, "r")) if file.size else np.zeros(0, dtype)


def _refuse_wider_tokens(file: File, guessed: str) -> None:
    """Read as too narrow a type, every token would gain a 0 beside it."""
    head = _mapped(file, guessed)[:4096]
    if len(head) >= 8 and head[::2].any() and not head[1::2].any():
        raise file.fault(f"as {guessed}, every second token is 0; name its type with --token-dtype")


def _loaded(file: File) -> Array:
    try:
        array: Array = load_array(file.path)
    except (ValueError, EOFError) as error:
        hint = "without a header, name its --token-dtype, or for rows --format id-rows"
        raise file.fault(f"cut off, or not a .npy file of numbers; {hint}") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise file.fault(f"holds {array.dtype} of shape {array.shape}, not token ids")
    return array


class _Seekable(FileSource):
    meets, max_readers, shares_a_queue = Need.FILES, Source.max_readers, False


class _Paired(_Seekable):
    def __init__(self, file: File, other: File) -> None:
        super().__init__(file)
        self.other, self.files = other, [file, other]

    def fingerprint(self) -> str:
        return digest_of([self.file.fingerprint(), self.other.fingerprint()])


class Megatron(_Paired):
    """`file` is the .bin and `other` the .idx. A document may have several entries."""

    def blocks(self) -> Iterator[LazyRows]:
        index = _mapped(self.other, "u1")
        header = index[: MEGATRON_HEADER.size].tobytes().ljust(MEGATRON_HEADER.size, b"\0")
        magic, version, code, entries, marks = MEGATRON_HEADER.unpack(header)
        edges = MEGATRON_HEADER.size + np.cumsum([0, 4.0 * entries, 8.0 * entries, 8.0 * marks])
        known = (magic, version) == (MEGATRON_MAGIC, 1) and code in MEGATRON_DTYPES
        if not known or len(index) < edges[-1]:
            raise self.other.fault("cut off, or not a Megatron index of token ids")
        _, lengths, pointers, firsts, _ = np.split(index, edges.astype(np.int64))
        lengths, pointers, firsts = lengths.view("<i4"), pointers.view("<i8"), firsts.view("<i8")
        tokens = _mapped(self.file, MEGATRON_DTYPES[code])
        if not entries:
            return
        end = int(pointers[-1]) + int(lengths[-1]) * tokens.itemsize
        if end != self.size or not marks or firsts[0] or firsts[-1] != entries:
            raise self.file.fault(f"cut off, or not the file that {self.other.name} describes")

        def read(first: int, stop: int) -> Rows:
            own = slice(firsts[first], firsts[stop])
            offsets, start = offsets_of(lengths[own]), pointers[min(own.start, entries - 1)]
            misplaced = start + offsets[:-1] * tokens.itemsize != pointers[own]
            if misplaced.any() or (np.diff(firsts[first : stop + 1]) < 0).any():
                raise self.other.fault("its entries do not lie end to end")
            sizes = np.diff(offsets[firsts[first : stop + 1] - own.start])
            stretch = tokens[start // tokens.itemsize :][: offsets[-1]]
            return _token_rows(self.name, stretch, sizes, first)

        step = min(max(1, BLOCK_BYTES * marks // max(self.size, 1)), BLOCK_RECORDS)
        for first in range(0, marks - 1, step):
            yield partial(read, first, min(first + step, marks - 1))


@dataclass
class FlatTokens(_Seekable):
    """Documents end to end, each ending in EOS. A block has those that begin in its stretch."""

    meets = Need.FILES | Need.TOKEN_FILES
    #: None for a .npy file.
    dtype: str | None
    eos_id: int
    header: int = 0
    #: Of shards that were cut in mid-document: whether the one before has this one's start, and the
    #: later ones that have the rest of its last document.
    is_continuation: bool = False
    later: Sequence["FlatTokens"] = ()

    def fingerprint(self) -> str:
        own = self.file.fingerprint()
        others = [self.is_continuation, *(shard.file.fingerprint() for shard in self.later)]
        return digest_of([own, others]) if any(others) else own

    def tokens(self) -> Array:
        if self.dtype is None:
            return _loaded(self.file)
        return _mapped(self.file, self.dtype)[self.header // np.dtype(self.dtype).itemsize :]

    def opening(self) -> Array:
        """Up to its first EOS."""
        return (tokens := self.tokens())[: self._end_of(tokens, 0)]

    def blocks(self) -> Iterator[LazyRows]:
        tokens, step = self.tokens(), BLOCK_BYTES // 4
        if tokens.ndim == 2:
            step = max(1, step // max(tokens.shape[1], 1))
            for first in range(0, len(tokens), step):
                rows = tokens[first : first + step]
                lengths = np.full(len(rows), rows.shape[1])
                yield partial(_token_rows, self.name, rows.ravel(), lengths, first)
            return
        if self.is_continuation:
            tokens = tokens[len(self.opening()) :]
        elif len(tokens) > 1 and not any(
            self.eos_id in s.opening()[-1:] for s in (self, *self.later)
        ):
            problem = f"has no EOS ({self.eos_id}) as {tokens.dtype.name}"
            raise self.file.fault(f"{problem}; check --eos and --token-dtype")
        for start in range(0, len(tokens), step):
            yield partial(self._read, tokens, start, min(start + step, len(tokens)))

    def _end_of(self, tokens: Array, place: int) -> int | None:
        """The place after the first EOS from here on."""
        for start in range(place, len(tokens), 1 << 16):
            if len(found := np.flatnonzero(tokens[start : start + (1 << 16)] == self.eos_id)):
                return start + int(found[0]) + 1
        return None

    def _read(self, tokens: Array, start: int, stop: int) -> Rows:
        before = max(start - 1, 0)
        begins = before + 1 + np.flatnonzero(tokens[before : stop - 1] == self.eos_id)
        edges = np.r_[[] if start else [0], begins].astype(np.int64)
        end = (self._end_of(tokens, stop - 1) or len(tokens)) if len(edges) else stop
        edges = np.append(edges, end)
        own, lengths = tokens[edges[0] : edges[-1]], np.diff(edges)
        if self.later and len(lengths) and end == len(tokens):
            own = np.concatenate([own, *(shard.opening() for shard in self.later)])
            lengths[-1] += len(own) - lengths.sum()
        rows = _without_lone_eos(self.name, own, lengths, 0, self.eos_id)
        rows.input_bytes = (stop - start) * tokens.itemsize
        if len(own) and own[-1] != self.eos_id:
            rows.notices[UNFINISHED] = [len(lengths) - 1]
        rows.line_count = len(edges) - 1
        rows.lines_before = lambda: int(np.count_nonzero(tokens[: edges[0]] == self.eos_id))
        return rows


def _without_lone_eos(
    name: str, tokens: Array, lengths: Array, first: int, eos_id: int, **more: Any
) -> Rows:
    """Those come from padding, or from an EOS on both sides of each document."""
    starts, lone = offsets_of(lengths)[:-1], np.flatnonzero(lengths == 1)
    if len(lone := lone[tokens[starts[lone]] == eos_id]):
        tokens, lengths = (
            np.delete(tokens, starts[lone]),
            lengths - np.isin(np.arange(len(lengths)), lone),
        )
    notices = {"nothing but an EOS, so counted as empty": lone.tolist()}
    return replace(_token_rows(name, tokens, lengths, first, **more), notices=notices)


def join_shards(sources: Sequence[Source]) -> None:
    """Where a numbered file ends in mid-document, the next number has the rest."""
    flat = (source for source in sources if isinstance(source, FlatTokens))
    names = ((_NUMBERED.fullmatch(source.file.path), source) for source in flat)
    shards = {(name[1], name[3], int(name[2])): source for name, source in names if name}
    for start, end, number in sorted(shards, reverse=True):
        if (own := shards.get((start, end, number + 1))) and own.tokens().ndim == 1:
            tokens = (before := shards[start, end, number]).tokens()
            if tokens.ndim == 1 and len(tokens) and tokens[-1] != before.eos_id:
                before.later = [own, *(() if own.eos_id in own.opening()[-1:] else own.later)]
                own.is_continuation = True


class Bounded(_Paired):
    """Flat tokens whose documents' ends are in another file: datatrove's index, or Dolma's table."""

    meets = Need.FILES | Need.TOKEN_FILES

    def __init__(self, file: File, other: File, reading: Reading) -> None:
        super().__init__(file, other)
        self._dtype, self._eos_id = reading.options["token_dtype"], reading.eos_id

    def blocks(self) -> Iterator[LazyRows]:
        edges, ids = self._index()
        fitting = {2 * edges[-1]: "<u2", 4 * edges[-1]: "<u4"}.get(self.size, "<u2")
        tokens = _mapped(self.file, self._dtype or fitting)
        if edges[-1] != len(tokens) or (np.diff(edges) < 0).any():
            raise self.file.fault(f"cut off, or not the file that {self.other.name} describes")

        def read(first: int, stop: int) -> Rows:
            names = {"id": strings_to_arrow(ids[first:stop])} if ids else {}
            own, lengths = tokens[edges[first] : edges[stop]], np.diff(edges[first : stop + 1])
            return _without_lone_eos(self.name, own, lengths, first, self._eos_id, **names)

        weights = edges[:-1] // (BLOCK_BYTES // 4) + np.arange(len(edges) - 1) // BLOCK_RECORDS
        firsts = [*np.flatnonzero(changes(weights)).tolist(), len(weights)]
        return (partial(read, first, stop) for first, stop in pairwise(firsts))

    def _index(self) -> tuple[Array, list[str]]:
        if self.other.name.endswith(".index"):
            return np.r_[0, _mapped(self.other, "<i8")], []
        with self.other.open() as (stream, _):
            try:
                rows = [
                    (int(end), name)
                    for _, end, name, *_ in csv.reader(io.TextIOWrapper(stream, "utf-8"))
                ]
            except (ValueError, csv.Error) as error:
                raise self.other.fault("not Dolma's table of starts, ends and ids") from error
        return np.array([0, *(end for end, _ in rows)]), [name for _, name in rows]


class LabelledArrays(_Paired):
    """LongAlign's inputs.npy and labels.npy. Id 0 is padding only after a row's last label."""

    def blocks(self) -> Iterator[LazyRows]:
        inputs, labels = _loaded(self.file), _loaded(self.other)
        if inputs.shape != labels.shape or inputs.ndim != 2 or not inputs.size:
            other = f"{self.other.name} {labels.shape}"
            raise DefragError(f"{self.name} has shape {inputs.shape}, and {other}")

        def read(at: slice) -> Rows:
            filled = (inputs[at] != 0) | (labels[at] != IGNORED)
            real = np.logical_or.accumulate(filled[:, ::-1], 1)[:, ::-1]
            lists = lists_to_arrow(labels[at][real], offsets_of(real.sum(1)))
            rows = _token_rows(self.name, inputs[at][real], real.sum(1), at.start, labels=lists)
            rows.input_bytes = inputs[at].nbytes
            return rows

        step = max(1, BLOCK_BYTES // inputs[0].nbytes)
        return (partial(read, slice(first, first + step)) for first in range(0, len(inputs), step))


@dataclass
class IdRows(_Seekable):
    """Headerless uint16 rows: three id columns, then a chunk."""

    chunk_size: int

    def fingerprint(self) -> str:
        return digest_of([self.file.fingerprint(), self.chunk_size])

    def blocks(self) -> Iterator[LazyRows]:
        flat, width = _mapped(self.file, "<u2"), ID_COLUMNS + self.chunk_size
        if len(flat) % width:
            row = f"{ID_COLUMNS} ids and {self.chunk_size} tokens"
            raise self.file.fault(f"not whole rows of {row}")

        def read(first: int) -> Rows:
            ids, tokens = np.hsplit(flat.reshape(-1, width)[first : first + step], [ID_COLUMNS])
            names = strings_to_arrow(["-".join(map(str, row)) for row in ids.tolist()])
            lengths = np.full(len(ids), self.chunk_size)
            rows = _token_rows(self.name, tokens.ravel(), lengths, first, id=names)
            return replace(rows, verbatim=True)

        step = max(1, BLOCK_BYTES // (2 * width))
        return (partial(read, first) for first in range(0, len(flat) // width, step))


def _megatron(file: File, reading: Reading) -> Source:
    stem = os.path.splitext(file.name)[0]
    return Megatron(File.local(stem + ".bin"), File.local(stem + ".idx"))


def _header(file: File, head: bytes) -> tuple[str, int] | None:
    """The type of the tokens that follow llm.c's or litgpt's, and its bytes."""
    if head.startswith(b"LITPKDS") and len(head) == 24 and head[15] in MEGATRON_DTYPES:
        return MEGATRON_DTYPES[head[15]], 24
    magic, _, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (dtype := _LLM_C.get(magic)) and file.size != 1024 + count * np.dtype(dtype).itemsize:
        raise file.fault(f"cut off: its header counts {count:,} tokens")
    return (dtype, 1024) if dtype else None


def _tokens(file: File, reading: Reading) -> Source:
    stem, suffix = os.path.splitext(file.name)
    if not reading.options["format"] and os.path.exists(stem + ".idx"):
        return _megatron(file, reading)
    folder, name = os.path.split(file.name)
    if name == "inputs.npy" and os.path.exists(labels := os.path.join(folder, "labels.npy")):
        return LabelledArrays(file, File.local(labels))
    with file.open_raw() as raw:
        head = raw.read(24)
    dtype, has_header = reading.options["token_dtype"], head.startswith(b"\x93NUMPY")
    if header := _header(file, head):
        return FlatTokens(file, header[0], reading.eos_id, header[1])
    side = f"{file.name}.index" if suffix == ".ds" else f"{stem}.csv.gz"
    if suffix in (".ds", ".npy") and not has_header and os.path.exists(side):
        return Bounded(file, File.local(side), reading)
    if has_header or (suffix == ".npy" and not dtype):
        return FlatTokens(file, None, reading.eos_id)
    if not dtype:
        _refuse_wider_tokens(file, reading.token_dtype)
    return FlatTokens(file, dtype or reading.token_dtype, reading.eos_id)


MEGATRON = InputFormat("megatron", (".idx",), _megatron, local_only=True)
TOKENS = InputFormat("tokens", (".bin", ".ds", ".npy"), _tokens, local_only=True)
ID_ROWS = InputFormat(
    "id-rows", (), lambda f, how: IdRows(f, how.settings.chunk_size), local_only=True
)


class TorchBatches(FileRun):
    def max_readers(self) -> int:
        return len(self.files)

    def fingerprint(self) -> str:
        return digest_of([(os.path.basename(f.path), f.size, f.version) for f in self.files])

    def blocks(self) -> Iterator[LazyRows]:
        return (partial(self._read, file) for file in self.files)

    def _read(self, file: File) -> Rows:
        torch = require("torch", "torch")
        with file.open_raw() as raw:
            try:
                examples = torch.load(raw, weights_only=True, map_location="cpu")
                records = [_chunk_record(example) for example in examples]
            except Exception as error:  # a damaged pickle can raise anything
                cause = f"{type(error).__name__}: {re.split('[.:]', str(error))[0]}"
                problem = f"not a plain list of examples with input_ids ({cause})"
                raise file.fault(problem) from error
        lines = range(1, len(records) + 1)
        names, size = [file.name] * len(records), file.size
        return Rows(records, names, lines, size, size, len(records), verbatim=True)


def _chunk_record(example: Any) -> dict[str, Any]:
    """defrag's own export lists the fragments, which tells where the padding begins."""
    real = sum(example["fragment_lens"]) if "fragment_lens" in example else None
    return {"input_ids": np.asarray(example["input_ids"])[:real].tolist()}


PT_BATCHES = InputFormat("pt-batches", (".pt",), together=TorchBatches)
