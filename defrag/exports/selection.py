"""Choose the chunks of a budget, and of a validation set that has no kin on the training side."""

from typing import NamedTuple

import numpy as np

from defrag.documents.sides import families
from defrag.folder.manifest import record_count, shard_count, source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import Chunks
from defrag.support.arrays import Array, numbers_to_arrow, offsets_of
from defrag.support.errors import DefragError, checked, count_of
from defrag.support.workers import Workers


class Size(NamedTuple):
    amount: int
    unit: str

    @classmethod
    def parse(cls, name: str, text: str | int) -> "Size":
        """Tokens, unless it says chunks."""
        unit = "chunk" if "chunk" in str(text) else "token"
        return cls(checked(name, count_of(name, text, unit), kind=int, low=1), f"{unit}s")


def _sources(shard: Chunks, blended: list[str]) -> list[str]:
    """What --per-source goes by, for each chunk that is not all padding."""
    rows = np.flatnonzero(shard.loads)
    if "within" in shard.table.column_names:
        values = shard.table["within"].take(numbers_to_arrow(shard.starts[rows]))
        return list(map(str, values.to_pylist()))
    if blended:
        return [blended[number] for number in shard.sources(rows)]
    needed = "a blend from 'defrag shuffle', or a folder packed with --within"
    raise DefragError(f"--per-source needs {needed}")


def _looked_at(
    folder: StoredFolder, shards: range, by_source: bool, with_kin: Array | None
) -> tuple[Array, list[str], Array]:
    """The chunks' loads, the sources of those that have any, and pairs of a document and a chunk."""
    loads, names, shared = [], [], [np.zeros((2, 0), np.int64)]
    firsts = offsets_of(list(map(record_count, folder.runs)))
    for shard in map(folder.shard, shards):
        loads.append(shard.loads.astype(np.int32))
        names += _sources(shard, source_names(folder.manifest)) if by_source else []
        if with_kin is not None:
            doc = shard.column("doc") + firsts[shard.column("source") if folder.is_blend else 0]
            is_cut = shard.column("length") < shard.column("doc_length")
            ties = is_cut | np.isin(doc, with_kin) | folder.is_blend  # which may repeat a document
            shared.append(np.stack([doc, shard.column("chunk")])[:, ties])
    return np.concatenate(loads), names, np.hstack(shared)


class Selection:
    """What a selection needs to know of every chunk: a few numbers, and no tokens."""

    def __init__(
        self, folder: StoredFolder, by_source: bool, kin: Array | None, workers: Workers
    ) -> None:
        """`kin` are pairs of documents that must share a side, numbered across a blend's sources.
        Without them, it can only take all chunks."""
        self.loads, self.source = np.zeros((2, len(folder)), np.int32)
        self.source_names: dict[str, int] = {}
        self._folder, shared, first = folder, [], 0
        given = by_source, None if kin is None else np.unique(kin)
        tasks = [(folder, run, *given) for run in workers.runs_of(shard_count(folder.layout))]
        for loads, names, pairs in workers.results("measuring", _looked_at, tasks):
            own, known = slice(first, first := first + len(loads)), self.source_names
            self.loads[own] = loads
            shared.append(pairs)
            if by_source:
                self.source[own][loads > 0] = [known.setdefault(name, len(known)) for name in names]
        if kin is not None:
            doc, chunk = np.hstack(shared)
            _, one, family = np.unique(families(kin, doc), return_index=True, return_inverse=True)
            #: For each chunk, the lowest one that shared documents or kin connect it to.
            self._linked = families(
                np.stack([chunk[one[family]], chunk], 1), np.arange(len(folder))
            )

    def split(self, budget: Size | None, validation: Size | None, seed: int) -> tuple[Array, Array]:
        """Masks of the training chunks and the validation chunks."""
        held_out = np.zeros(len(self.loads), bool)
        if not budget and not validation:
            return ~held_out, held_out
        rng, free = np.random.default_rng(seed), self.loads > 0  # a removal leaves empty chunks
        if validation:
            held_out = self._pick(validation, free, rng, self._linked)
            free &= ~held_out
            self._refuse_lopsided(validation, held_out, free)
        if budget:
            if (have := int(self._costs(budget)[free].sum())) < budget.amount:
                asked = f"{budget.amount:,} {budget.unit}"
                raise DefragError(f"--budget is {asked}, but only {have:,} are there")
            singly = np.arange(len(free))
            if not (free := self._pick(budget, free, rng, self._linked, singly)).any():
                raise DefragError("--budget is less than one chunk")
        return free, held_out

    def _costs(self, size: Size) -> Array:
        return self.loads if size.unit == "tokens" else np.ones_like(self.loads)

    def _refuse_lopsided(self, size: Size, held_out: Array, rest: Array) -> None:
        costs, asked = self._costs(size), f"--validation {size.amount} {size.unit}"
        if not rest.any() or size.amount < costs[held_out | rest].min():
            raise DefragError(f"{asked} leaves one side without a chunk")
        if costs[held_out].sum() < size.amount / 2:
            problem = "cut documents, copies or sets tie too many chunks together"
            share, folder = size.amount / costs.sum(), self._folder
            again = f"defrag pack {folder.path} -o NEW --chunk-size {folder.chunk_size}"
            if folder.manifest["report"]["packed"]["padding"] == 0:
                again += " --exact --drop-last --on-error skip"
            advice = f"run '{again} --validation {share:.2g}', and export NEW and NEW-valid"
            raise DefragError(f"{asked} cannot be set apart, since {problem}: {advice}")

    def _pick(self, size: Size, free: Array, rng: np.random.Generator, *groupings: Array) -> Array:
        """Up to `size`, in whole sets of the first grouping, and then of the next."""
        costs = self._costs(size)
        picked, left = np.zeros(len(costs), bool), size.amount
        for sets in groupings:
            totals = np.bincount(sets, costs * (free & ~picked), len(costs)).astype(np.int64)
            taken, order = np.zeros(len(costs), bool), rng.permutation(np.flatnonzero(totals))
            while len(order := order[totals[order] <= left]):
                count = np.searchsorted(np.cumsum(totals[order]), left, "right")
                taken[order[:count]] = True
                left = left - totals[order[:count]].sum()
                order = order[count:]
            picked |= taken[sets] & free
        return picked
