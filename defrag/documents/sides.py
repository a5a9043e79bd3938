"""--validation: which documents are held out.

Each document draws a lot, which follows from that document alone. A family (copies, near-duplicates,
sets, and whatever those connect) goes by the lot of one member, so the share is the same for all.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from defrag.documents.buffer import OWN_ID, WAS_HELD_OUT, Buffer
from defrag.support.arrays import Array, changes, mix, offsets_of, rows_by_value
from defrag.support.errors import DefragError
from retrievers import values
from retrievers.kernels import kernel, read_only

IF_TOO_ALIKE = "to let near-duplicates part, pass --validation-copies exact"
_TICKET = [("lot", np.uint64), ("side", np.int8)]
_FEW = 16  # so that a small corpus can hold out a family at all


@dataclass(frozen=True)
class Sides:
    share: float
    field: str | None
    #: Whether what a packed folder trained on stays training data. What it held out always stays so.
    keeps_training: bool = True
    #: Whether near-duplicates are kin, and not only exact copies.
    near: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Sides | None":
        given, field = options.get("validation"), options.get("validation_by")
        if given in (None, "none"):
            if field or options.get("validation_copies"):
                flag = "--validation-by" if field else "--validation-copies"
                raise DefragError(f"{flag} needs --validation with a share")
            return None
        match = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) ?(%?)", str(given))
        if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) < 1:
            demand = "--validation must be a share such as 1% or 0.01, or none"
            raise DefragError(f"{demand}, not {given!r}")
        field = (options.get("keep_together") if field is None else field) or None
        return cls(share, field, near=options.get("validation_copies") != "exact")

    def tickets(self, buffer: Buffer, eos_id: int, inputs: Sequence[Mapping[str, Any]]) -> Array:
        """Each document's lot, and the side that it has already: 1 if held out, 0, or -1 for none.

        A lot is a hash of the field's value, or else the id, or else the text. These must never change.
        """
        keys = list(map(values.id_key, buffer.metadata[OWN_ID]))
        fields = buffer.metadata[self.field] if self.field else [None] * len(keys)
        # A text file's id and folder depend on how its path was spelled.
        is_of_path = self.field in ("path", "folder")
        for row, (entry, value) in enumerate(zip(inputs, fields, strict=True)):
            if "id_prefix" in entry:
                keys[row] = None if is_of_path else values.key(value)
            else:
                keys[row] = values.key(value) or keys[row]
        found: Array = np.zeros(len(keys), _TICKET)
        found["lot"] = values.hashes(keys)
        if len(rows := np.flatnonzero([not key for key in keys])):
            found["lot"][rows] = content_hashes(buffer.take(rows), eos_id)
        before = np.array(buffer.metadata.get(WAS_HELD_OUT.name), float)  # NaN if it had no side
        is_settled = ~np.isnan(before) if self.keeps_training else before == 1
        found["side"] = np.where(is_settled, before == 1, -1)
        return found

    def held_out(self, tickets: Array) -> Array:
        """For documents without kin."""
        is_drawn = tickets["lot"] / 2.0**64 < self.share
        return np.asarray(np.where(tickets["side"] < 0, is_drawn, tickets["side"] == 1))

    def held_out_with_kin(self, tickets: Array, copies: Array, sets: Array, records: int) -> Array:
        """`copies` and `sets` are pairs of the tickets' rows, in a corpus of so many `records`.

        Those that have a side keep it. New ones follow their copies that have one, or else their sets.
        """
        tickets, most = tickets.copy(), max(self.share * records, _FEW)
        unit = families(sets, np.arange(len(tickets)))
        for pairs in (copies, np.vstack([copies, sets])):
            is_new = tickets["side"] < 0
            family = families(pairs[is_new[pairs].all(axis=1)], np.arange(len(tickets)))
            sides = tickets["side"].copy()
            for new, old in (pairs.T, pairs.T[::-1]):
                follows = is_new[new] & ~is_new[old]
                np.maximum.at(sides, family[new[follows]], tickets["side"][old[follows]])
            tickets["side"] = sides[family]
            # Licence files or a template can tie most of a corpus together, which must not all go.
            is_joined = np.isin(family, family[unit != unit[family]])
            is_large = is_joined & (np.bincount(family)[family] > most)
            if count := (tickets["side"][is_large] == 1).sum():
                problem = f"{count:,} new documents are alike, and like one that is held out"
                raise DefragError(f"{problem}; {IF_TOO_ALIKE}")
        by_rank = np.lexsort((mix(tickets["lot"]), family))  # says nothing of who is drawn
        leaders = by_rank[changes(family[by_rank])]
        tickets["lot"] = tickets["lot"][leaders][np.searchsorted(family[leaders], family)]
        return np.asarray(self.held_out(tickets) & ~is_large)


def families(pairs: Array, members: Array) -> Array:
    """For each of the `members`, the lowest number that the `pairs` connect it to."""
    numbers, rows = np.unique(np.append(pairs, members), return_inverse=True)
    root, (a, b) = np.arange(len(numbers)), rows[: pairs.size].reshape(-1, 2).T
    while (root[a] != root[b]).any():
        np.minimum.at(root, np.maximum(root[a], root[b]), np.minimum(root[a], root[b]))
        while (root != root[root]).any():
            root = root[root]
    return np.asarray(numbers[root[rows[pairs.size :]]].reshape(members.shape))


def content_hashes(buffer: Buffer, eos_id: int) -> Array:
    """Of the decoded bytes without white space and EOS, which lossless tokenizers agree on."""
    assert buffer.pieces is not None
    letters = np.frombuffer(b"".join(buffer.pieces), np.uint8)
    offsets, hashes = offsets_of(list(map(len, buffer.pieces))), np.zeros(len(buffer), np.uint64)
    for number, at in rows_by_value(buffer.array_of):
        tokens, starts, lengths = buffer.arrays[number], buffer.starts[at], buffer.lengths[at]
        lengths = lengths - (tokens[starts + lengths - 1] == eos_id)
        hashes[at] = _fnv(read_only(tokens), starts, lengths, letters, offsets)
    return mix(hashes)


@kernel
def _fnv(tokens: Array, starts: Array, lengths: Array, letters: Array, offsets: Array) -> Array:
    hashes = np.empty(len(starts), np.uint64)
    for row in range(len(starts)):
        state = np.uint64(0xCBF29CE484222325)
        for token in tokens[starts[row] : starts[row] + lengths[row]]:
            for place in range(offsets[token], offsets[token + 1]):
                if letters[place] > 32:
                    state = (state ^ np.uint64(letters[place])) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes
