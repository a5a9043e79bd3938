"""gigatoken, which is some fifty times as fast as `tokenizers` before its version 1.0.

It works on its caller's thread and without the GIL. Texts that are in doubt go to `tokenizers`.
"""

import mmap
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import category

import numpy as np

from .._support.arrays import Array, offsets_of
from .._support.errors import log
from .backends import PROBES, Encode
from .doubts import SEPARATOR, Adapted, Doubtful
from .texts import Texts

_UNSEEN, _SURE, _NUMERAL, _IN_DOUBT = range(4)
# gigatoken remembers every word, and forgets only by being loaded anew, which is slow. So a copy is
# given this much text in any case. It is then kept until the process has grown by this much for each
# copy, and has more for each than the least --memory allows for a worker's libraries and tokenizer.
_LEAST_TEXT, _MOST_GROWTH, _WORKER_BYTES = 12 << 20, 64 << 20, 350 << 20


@dataclass
class _Copy:
    """Serves one thread at a time."""

    loaded: Any = None
    text_bytes: int = 0
    memory_at_first: int = 0


class FastBackend:
    def __init__(self, adapted: Adapted, reference: Encode) -> None:
        self._adapted, self._reference = adapted, reference
        self._kinds = np.full(0x110000, _UNSEEN, np.uint8)  # by code point
        self._idle, self._copies = list[_Copy](), 0

    def agrees(self, texts: list[str]) -> bool:
        return all(map(np.array_equal, self.encode(Texts.of(texts)), self._reference(texts)))

    def encode(self, texts: Texts) -> tuple[Array, Array]:
        places, sizes, points = texts.wide_characters()
        kinds, separator = self._kinds_of(points), self._adapted.separator
        in_doubt, edges, data = places[kinds == _IN_DOUBT], texts.offsets, texts.data
        if len(in_doubt):
            data = data.copy()
            data[in_doubt[points[kinds == _IN_DOUBT] == ord(SEPARATOR)] + 2] -= 1
        if self._adapted.parts_numerals:
            numerals = places[kinds == _NUMERAL]
            cuts = numerals, numerals + sizes[kinds == _NUMERAL], _digits_after_spaces(data)
            edges = np.sort(np.concatenate([edges, *cuts]))
        view = data.data
        parts = (view[start:stop] for start, stop in pairwise([0, *edges.tolist(), len(data)]))
        ids = self._ids(SEPARATOR.encode().join(parts))
        marks = np.flatnonzero(ids >= separator)
        is_edge = ids[marks] == separator
        offsets = (marks - np.arange(len(marks)))[is_edge][edges.searchsorted(texts.offsets)]
        stand_ins = edges[np.cumsum(is_edge)[~is_edge] - 1]
        rows = np.unique(texts.rows_at(np.r_[in_doubt, stand_ins]))
        ids = ids[ids < separator]
        return self._corrected(ids, offsets, texts, rows) if len(rows) else (ids, offsets)

    def _corrected(
        self, ids: Array, offsets: Array, texts: Texts, rows: Array
    ) -> tuple[Array, Array]:
        right, ends = self._reference(list(map(texts.text, rows)))
        parts = np.split(ids, np.c_[offsets[rows], offsets[rows + 1]].ravel())
        parts[1::2], lengths = np.split(right, ends[1:-1]), np.diff(offsets)
        lengths[rows] = np.diff(ends)
        return np.concatenate(parts), offsets_of(lengths)

    def _kinds_of(self, points: Array) -> Array:
        if unseen := sorted(set(points[self._kinds[points] == _UNSEEN].tolist())):
            characters = "".join(map(chr, unseen))
            doubts = self._adapted.doubts(characters)
            self._kinds[unseen] = [
                _IN_DOUBT if one in doubts else _NUMERAL if category(one)[0] == "N" else _SURE
                for one in characters
            ]
        kinds: Array = self._kinds[points]
        return kinds

    def _ids(self, text: bytes) -> Array:
        from gigatoken import gigatoken_rs as library

        try:
            copy = self._idle.pop()
        except IndexError:
            copy, self._copies = _Copy(), self._copies + 1
        if copy.loaded is None:
            copy.loaded, copy.text_bytes = library.load_hf_json(self._adapted.definition), 0
        # Its other calls hold the GIL, or import awkward, which takes a third of a second.
        source, no_padding = library.BytesSource(text), library.PadTruncate(0)
        ids: Array = copy.loaded.encode_batch_padded(source, no_padding, parallel=False)[0][0]
        copy.text_bytes += len(text)
        if copy.text_bytes > _LEAST_TEXT:
            memory = _private_memory()
            copy.memory_at_first = first = copy.memory_at_first or memory
            most = max(first + self._copies * _MOST_GROWTH, self._copies * _WORKER_BYTES)
            if not 0 < memory <= most:
                copy.loaded = None
        self._idle.append(copy)
        return ids


def fast_backend(
    definition: str, reference: Encode, added: list[str], as_text: bool
) -> FastBackend | None:
    """None unless it takes this tokenizer, and gives the reference's ids on some odd strings."""
    try:
        backend = FastBackend(Adapted.of(definition, as_text), reference)
        probes = [*PROBES, *added, *(f"a {token} b{token}" for token in added[:8])]
        if not backend.agrees(probes):
            raise Doubtful("its ids")
    except (ImportError, RuntimeError, Doubtful) as error:  # it refuses a tokenizer with the second
        log.debug("not using gigatoken: %s", error)
        return None
    return backend


def _digits_after_spaces(data: Array) -> Array:
    """A run of white space is split before a word, but not at a text's end, as the rule for digits makes it."""
    may_be_space = data.view(np.int8) <= ord(" ")
    is_digit = data[2:] - np.uint8(ord("0")) < 10
    return 2 + np.flatnonzero(is_digit & may_be_space[1:-1] & may_be_space[:-2])


def _private_memory() -> int:
    """In bytes; 0 where the system does not tell."""
    if not (status := Path("/proc/self/statm")).exists():
        return 0
    _, resident, shared, *_ = map(int, status.read_text().split())
    return (resident - shared) * mmap.PAGESIZE
