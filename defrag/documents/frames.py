"""A frame says what --repo-format and --fim make of one document when it is written into a chunk.

The document table and the plan hold only a document's own tokens, so selection and retrieval never
see a layout. The frame travels beside them as JSON, in a column of the blocks and of the spans. The
planner leaves room for it (`FrameSizes`), and `Frame.apply` and `Frame.undo` turn a span's own tokens
into those of the chunk and back. A frame does not depend on the chunk size, so a repack reuses it.

A part is the run of one repository's files in one chunk. It has one header and one EOS, and it is one
group. A document's body is its own tokens without its BOS and its EOS.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
import orjson
import xxhash

from defrag.support.arrays import Array

#: Each order of --fim-order. PRE, SUF and MID are the marker tokens.
FIM_ORDERS = {
    "psm": ("PRE", "prefix", "SUF", "suffix", "MID", "middle"),
    "spm": ("SUF", "suffix", "PRE", "prefix", "MID", "middle"),
    "megatron-spm": ("PRE", "SUF", "suffix", "MID", "prefix", "middle"),
}


class Rearrangement(TypedDict):
    """How a body becomes the prefix, the middle and the suffix of fill-in-the-middle.

    The three are tokenized apart, so the tokens near the two cuts differ from the body's own.
    """

    order: str
    #: The ids of PRE, SUF and MID.
    markers: list[int]
    #: `[position, id]` for each token of the body that the three pieces lack.
    removed: list[list[int]]
    #: `[position, id]` for each token that only the three pieces have, when they lie end to end.
    inserted: list[list[int]]
    #: The positions there at which the middle and the suffix begin.
    cuts: list[int]


class Piece(NamedTuple):
    """The place of a span's own tokens in their document."""

    start: int
    length: int
    doc_length: int


@dataclass(frozen=True)
class Frame:
    """The token ids that a layout puts around one document, and how it rearranges the document."""

    #: The document's BOS, or nothing if it has none.
    bos: list[int]
    eos: int
    #: What follows the BOS at the start of a part. It is None outside a repository format.
    header: list[int] | None = None
    #: What comes before the file.
    separator: list[int] = field(default_factory=list)
    #: What comes between the separator and the text, and belongs to a rearranged file's prefix.
    label: list[int] = field(default_factory=list)
    #: What comes after the file.
    trailer: list[int] = field(default_factory=list)
    fim: Rearrangement | None = None

    @classmethod
    def from_json(cls, text: str) -> "Frame":
        return cls(**orjson.loads(text))

    def to_json(self) -> str:
        return orjson.dumps(self).decode()

    @property
    def opening(self) -> list[int]:
        """The tokens that begin a part."""
        return self.bos + (self.header or [])

    @property
    def part_size(self) -> int:
        """The number of tokens that a part needs once, for its opening and its EOS."""
        return 0 if self.header is None else len(self.opening) + 1

    @property
    def file_size(self) -> int:
        """The room that each piece of the file needs beside its body.

        It is at least the document's own BOS and EOS, so that a chunk can also hold its own tokens.
        """
        return max(len(self.separator) + len(self.label) + len(self.trailer), len(self.bos) + 1)

    def count_body(self, doc_length: int) -> int:
        """Return the number of tokens in the body of a document of this length."""
        return doc_length - len(self.bos) - 1

    def is_rearranged(self, doc_length: int, chunk_size: int) -> bool:
        """Return whether the file is rearranged, which it is only if it then fits in one chunk."""
        if self.fim is None:
            return False
        size = self.part_size + self.file_size + self.count_body(doc_length) + self.fim_size
        return size <= chunk_size

    @property
    def fim_size(self) -> int:
        """The further room that the file needs if it is rearranged."""
        if self.fim is None:
            return 0
        growth = len(self.fim["markers"]) + len(self.fim["inserted"]) - len(self.fim["removed"])
        return max(growth, 0)

    def apply(
        self, tokens: Array, piece: Piece, chunk_size: int, *, opens_part: bool, closes_part: bool
    ) -> Array:
        """Return what a chunk holds for a piece of the document that has these own `tokens`."""
        is_rearranged = self.is_rearranged(piece.doc_length, chunk_size)
        if self.header is None:
            if not is_rearranged:
                return tokens
            return _join(self.bos, self._rearrange(tokens[self._locate_body(piece)]), [self.eos])

        body = tokens[self._locate_body(piece)]
        content = self._rearrange(body) if is_rearranged else _join(self.label, body)
        opening = self.opening if opens_part else []
        closing = [self.eos] if closes_part else []
        return _join(opening, self.separator, content, self.trailer, closing)

    def undo(self, placed: Array, piece: Piece, chunk_size: int, *, opens_part: bool) -> Array:
        """Return a piece's own tokens, given what `apply` made of them."""
        # These are the own tokens that a chunk may lack: the BOS, the EOS and those at the cuts.
        tokens = np.full(piece.length, self.eos, np.int64)
        tokens[: self._locate_body(piece).start] = self.bos if piece.start == 0 else []
        if self.fim is not None and self.is_rearranged(piece.doc_length, chunk_size):
            for position, token in self.fim["removed"]:
                tokens[len(self.bos) + position] = token

        # Applying the frame to negative numbers, which no token id is, shows where each token went.
        stand_ins = -1 - np.arange(piece.length)
        moved = self.apply(stand_ins, piece, chunk_size, opens_part=opens_part, closes_part=False)
        places = np.flatnonzero(moved < 0)
        tokens[-1 - moved[places]] = placed[places]
        return tokens

    def _locate_body(self, piece: Piece) -> slice:
        """Return the slice of a piece's own tokens that leaves out the document's BOS and EOS."""
        first = len(self.bos) if piece.start == 0 else 0
        has_eos = piece.start + piece.length == piece.doc_length
        return slice(first, piece.length - has_eos)

    def _rearrange(self, body: Array) -> Array:
        """Return a whole body as prefix, middle and suffix in their new order, with the markers."""
        assert self.fim is not None
        removed_positions = [position for position, _ in self.fim["removed"]]
        positions, ids = np.array(self.fim["inserted"], np.int64).reshape(-1, 2).T
        shared = np.delete(body.astype(np.int64), removed_positions)
        apart = np.insert(shared, positions - np.arange(len(positions)), ids)
        prefix, middle, suffix = np.split(apart, self.fim["cuts"])
        sections = {"prefix": _join(self.label, prefix), "middle": middle, "suffix": suffix}
        for name, marker in zip(("PRE", "SUF", "MID"), self.fim["markers"], strict=True):
            sections[name] = np.array([marker])
        return _join(*(sections[name] for name in FIM_ORDERS[self.fim["order"]]))


def _join(*runs: Array | list[int]) -> Array:
    return np.concatenate([np.asarray(run, np.int64) for run in runs])


def hash_frames(frames: Sequence[str | None]) -> Array:
    """Return a 64-bit hash of each frame's JSON text, or 0 where there is no frame."""
    hashes = [xxhash.xxh3_64_intdigest(frame.encode()) if frame else 0 for frame in frames]
    return np.array(hashes, np.uint64)


class FrameSizes(NamedTuple):
    """The room that some documents need for their frames. Each array has an entry for each."""

    #: The number of pieces that fill a chunk each.
    full_counts: Array
    #: Piece k, unless it is the first, starts at the document's token `skips + k * steps`.
    skips: Array
    steps: Array
    #: What the last piece needs beyond its own tokens, apart from its part's header and EOS.
    extras: Array
    #: What the header and the EOS of the document's part need, or 0 outside a repository format.
    part_sizes: Array
    #: Only documents with the same number here may share a part. It is 0 for those that have none.
    header_numbers: Array

    @classmethod
    def measure(
        cls, frames: Sequence[Mapping[str, Any] | None], lengths: Array, chunk_size: int
    ) -> "FrameSizes":
        """Measure documents of these lengths, given the parsed JSON of their frames."""
        skips, extras, part_sizes, header_numbers = np.zeros((4, len(lengths)), np.int64)
        steps = np.full(len(lengths), chunk_size)
        full_counts = lengths // chunk_size
        number_of_header: dict[tuple[int, ...], int] = {}
        for row, (parsed, length) in enumerate(zip(frames, lengths.tolist(), strict=True)):
            if parsed is None:
                continue
            frame = Frame(**parsed)
            if frame.is_rearranged(length, chunk_size):
                extras[row] = frame.fim_size
            if frame.header is None:
                continue
            skips[row] = len(frame.bos)
            steps[row] = chunk_size - frame.part_size - frame.file_size
            part_sizes[row] = frame.part_size
            header_numbers[row] = number_of_header.setdefault(
                tuple(frame.header), len(number_of_header) + 1
            )
            # The last piece keeps at least one token of the body, so it is never just an EOS.
            full_counts[row] = (frame.count_body(length) - 1) // max(steps[row], 1)
            own_ends = 1 if full_counts[row] else len(frame.bos) + 1
            extras[row] += frame.file_size - own_ends
        return cls(full_counts, skips, steps, extras, part_sizes, header_numbers)

    def find_starts(self, docs: Array, piece_numbers: Array) -> Array:
        """Return the token of its document at which each of these pieces starts."""
        return np.where(piece_numbers > 0, self.skips[docs] + piece_numbers * self.steps[docs], 0)

    def estimate_added(self, lengths: Array, chunk_size: int) -> Array:
        """Estimate the tokens that each frame adds, before it is known which files share a part."""
        docs = np.arange(len(lengths))
        last_starts = self.find_starts(docs, self.full_counts)
        added = self.full_counts * chunk_size - last_starts + self.extras

        # The last pieces under one header fill parts in turn, and the one that opens a part pays.
        sizes = lengths - last_starts + self.extras
        free_by_header: dict[int, int] = {}
        for doc in np.flatnonzero(self.header_numbers).tolist():
            free = free_by_header.get(self.header_numbers[doc], 0) - sizes[doc]
            if free < 0:
                added[doc] += self.part_sizes[doc]
                free += chunk_size - self.part_sizes[doc]
            free_by_header[self.header_numbers[doc]] = free
        return np.asarray(added)
