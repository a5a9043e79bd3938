"""Choose the chunks of a budget and of a validation set, so that no document is on both sides."""

import re
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from .._folder.manifest import source_names
from .._folder.reader import StoredFolder
from .._folder.shards import Chunks
from .._support import arrow
from .._support.arrays import Array, changes
from .._support.errors import DefragError

_SCALES = {"": 1, "k": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}


class Size(NamedTuple):
    amount: int
    unit: str

    @classmethod
    def parse(cls, flag: str, text: str) -> "Size":
        pattern = r"(\d[\d_]*\.?\d*) ?([kMBGT]?)[ -]?(token|chunk)s?"
        match = re.fullmatch(pattern, str(text).replace("K", "k"))
        if not match or not Decimal(match[1]):
            examples = "500chunks or 2.5Btokens"
            raise DefragError(f"{flag} must be a size such as {examples}, not {text!r}")
        return cls(int(Decimal(match[1]) * _SCALES[match[2]]), match[3] + "s")


def _sources(shard: Chunks, blended: list[str]) -> list[str]:
    """What --per-source goes by, for each chunk that is not all padding."""
    rows = np.flatnonzero(shard.loads)
    if "within" in shard.table.column_names:
        values = shard.table["within"].take(arrow.from_numbers(shard.starts[rows]))
        return list(map(str, values.to_pylist()))
    if blended:
        return [blended[number] for number in shard.sources(rows)]
    needed = "a blend from 'defrag shuffle', or a folder packed with --within"
    raise DefragError(f"--per-source needs {needed}")


class Selection:
    """What a selection needs to know of every chunk: a few numbers, and no tokens."""

    def __init__(self, folder: StoredFolder, by_source: bool) -> None:
        self.loads, self.source = np.zeros((2, len(folder)), np.int64)
        self.source_names: dict[str, int] = {}
        shared = []
        for shard in folder.shards():
            self.loads[shard.numbers] = shard.loads
            doc, chunk = shard.column("doc"), shard.column("chunk")
            if folder.is_blend:  # which numbers documents by source, and may repeat them
                shared.append(np.stack([shard.column("source"), doc, chunk]))
            else:  # only a cut document is in two chunks
                cut = shard.column("length") < shard.column("doc_length")
                shared.append(np.stack([np.zeros_like(doc), doc, chunk])[:, cut])
            if by_source:
                known, names = self.source_names, _sources(shard, source_names(folder.manifest))
                numbers = [known.setdefault(name, len(known)) for name in names]
                self.source[shard.numbers[shard.loads > 0]] = numbers
        spans = np.hstack(shared)
        source, doc, self._chunk = spans[:, np.lexsort(spans[::-1])]
        self._doc = np.cumsum(changes(source, doc))

    def split(self, budget: Size | None, validation: Size | None, seed: int) -> tuple[Array, Array]:
        """Masks of the training chunks and the validation chunks."""
        held_out = np.zeros(len(self.loads), bool)
        if not budget and not validation:
            return ~held_out, held_out
        rng, free = np.random.default_rng(seed), self.loads > 0  # a removal leaves empty chunks
        if validation:
            held_out = self._pick(validation, free, rng)
            free &= ~held_out
            free[self._chunk[np.isin(self._doc, self._doc[held_out[self._chunk]])]] = False
            if not held_out.any() or not free.any():
                asked = f"{validation.amount} {validation.unit}"
                raise DefragError(f"--validation {asked} leaves one side without a chunk")
        if budget:
            have = int(free.sum() if budget.unit == "chunks" else self.loads[free].sum())
            if have < budget.amount:
                asked = f"{budget.amount:,} {budget.unit}"
                raise DefragError(f"--budget is {asked}, but only {have:,} are there")
            if not (free := self._pick(budget, free, rng)).any():
                raise DefragError("--budget is less than one chunk")
        return free, held_out

    def _pick(self, size: Size, free: Array, rng: np.random.Generator) -> Array:
        """Up to `size`: first whole sets of chunks that share documents, then single chunks."""
        costs = self.loads if size.unit == "tokens" else np.ones_like(self.loads)
        picked, left = np.zeros(len(costs), bool), size.amount
        for sets in (self._linked(), np.arange(len(costs))):
            totals = np.bincount(sets, costs * (free & ~picked), len(costs)).astype(np.int64)
            taken, order = np.zeros(len(costs), bool), rng.permutation(np.flatnonzero(totals))
            while len(order := order[totals[order] <= left]):
                count = np.searchsorted(np.cumsum(totals[order]), left, "right")
                taken[order[:count]] = True
                left = left - totals[order[:count]].sum()
                order = order[count:]
            picked |= taken[sets] & free
        return picked

    def _linked(self) -> Array:
        """For each chunk, the lowest chunk that shared documents connect it to."""
        root, same = np.arange(len(self.loads)), np.diff(self._doc) == 0
        a, b = self._chunk[:-1][same], self._chunk[1:][same]
        while (root[a] != root[b]).any():
            np.minimum.at(root, np.maximum(root[a], root[b]), np.minimum(root[a], root[b]))
            while (root != root[root]).any():
                root = root[root]
        return root
