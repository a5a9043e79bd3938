"""Files that hold only token ids: Megatron's, flat ones, .npy arrays, and rows that are already chunks."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ..._options.options import Need
from ..._support import arrow
from ..._support.arrays import IGNORED, Array, offsets_of
from ..._support.errors import DefragError
from ..._support.files import digest_of, load_array
from ..rows import BLOCK_BYTES, BLOCK_RECORDS, LazyRows, Rows
from ..source import FileSource, InputFormat, Reading, Source
from ..streams import File

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
# Code 9 is MiniLLM's.
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
ID_COLUMNS = 3


def _token_rows(name: str, tokens: Array, lengths: Array, first: int, **columns: Any) -> Rows:
    table = pa.table({"input_ids": arrow.from_lists(tokens, offsets_of(lengths)), **columns})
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
        hint = "for rows without a header, pass --format id-rows"
        raise file.fault(f"cut off, or not a .npy file of numbers; {hint}") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise file.fault(f"holds {array.dtype} of shape {array.shape}, not token ids")
    return array


class _Seekable(FileSource):
    meets, max_readers = Need.FILES, Source.max_readers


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

    def blocks(self) -> Iterator[LazyRows]:
        tokens = _loaded(self.file) if self.dtype is None else _mapped(self.file, self.dtype)
        step = BLOCK_BYTES // 4
        if tokens.ndim == 2:
            step = max(1, step // max(tokens.shape[1], 1))
            for first in range(0, len(tokens), step):
                rows = tokens[first : first + step]
                lengths = np.full(len(rows), rows.shape[1])
                yield partial(_token_rows, self.name, rows.ravel(), lengths, first)
            return
        if len(tokens) > 1 and self._end_of(tokens, 0) is None:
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
        rows = _token_rows(self.name, tokens[edges[0] : edges[-1]], np.diff(edges), 0)
        rows.line_count = len(edges) - 1
        rows.lines_before = lambda: int(np.count_nonzero(tokens[: edges[0]] == self.eos_id))
        return rows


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
            lists = arrow.from_lists(labels[at][real], offsets_of(real.sum(1)))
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
            names = arrow.from_strings(["-".join(map(str, row)) for row in ids.tolist()])
            lengths = np.full(len(ids), self.chunk_size)
            rows = _token_rows(self.name, tokens.ravel(), lengths, first, id=names)
            return replace(rows, verbatim=True)

        step = max(1, BLOCK_BYTES // (2 * width))
        return (partial(read, first) for first in range(0, len(flat) // width, step))


def _megatron(file: File, reading: Reading) -> Source:
    stem = os.path.splitext(file.name)[0]
    return Megatron(File.local(stem + ".bin"), File.local(stem + ".idx"))


def _tokens(file: File, reading: Reading) -> Source:
    stem, suffix = os.path.splitext(file.name)
    if not reading.options["format"] and os.path.exists(stem + ".idx"):
        return _megatron(file, reading)
    folder, name = os.path.split(file.name)
    if name == "inputs.npy" and os.path.exists(labels := os.path.join(folder, "labels.npy")):
        return LabelledArrays(file, File.local(labels))
    with file.open_raw() as raw:
        has_header = raw.read(6) == b"\x93NUMPY"
    dtype = reading.options["token_dtype"]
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
