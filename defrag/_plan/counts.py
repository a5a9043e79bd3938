"""Counts over a plan. They add up across buffers and shards."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from .._support.arrays import Array, changes
from .plan import chunk_starts

Tally = dict[str, int]

CHUNKS_WITH, THRESHOLD = "chunks with ", "threshold "  # histograms: each is followed by a value
UNBOUNDED_CHUNKS = "unbounded chunks"  # what the plan needed without --max-spans


def tally(plan: Array, chunk_size: int, chunks: int = 0) -> Tally:
    """`plan` must hold whole chunks. If it stands for more `chunks`, the others are empty."""
    heads = plan[plan["start"] == 0]
    follows = ~changes(plan["chunk"], plan["group"])
    per_chunk = np.diff(chunk_starts(plan))
    per_chunk = np.pad(per_chunk, (0, max(chunks - len(per_chunk), 0)))
    counts = {
        "tokens": plan["length"].sum(dtype=np.int64),
        "chunks": len(per_chunk),
        "fragments": len(plan),
        "documents": len(heads),
        "documents_cut": (heads["length"] < heads["doc_length"]).sum(),
        "fewest_fragments": (-(-heads["doc_length"] // chunk_size)).sum(),
        "related_tokens": plan["length"][follows].sum(dtype=np.int64),
        "fitting_tokens": (plan["length"] * plan["fit"])[follows].round().sum(),
        "tokens_with_fit": plan["length"][follows & (plan["fit"] > 0)].sum(dtype=np.int64),
    }
    return {name: int(count) for name, count in counts.items()} | _binned(CHUNKS_WITH, per_chunk)


def tally_thresholds(thresholds: Array, by_chance: bool) -> Tally:
    values = thresholds.astype(float).round(3) if by_chance else thresholds
    return _binned(THRESHOLD, values) | {"by chance": len(values) if by_chance else 0}


def _binned(name: str, values: Array) -> Tally:
    return {f"{name}{value}": count for value, count in Counter(values.tolist()).items()}


def histogram(counts: Mapping[str, int], name: str) -> tuple[Array, Array]:
    bins = (key for key in counts if key.startswith(name))
    found = sorted((float(key.removeprefix(name)), counts[key]) for key in bins)
    return np.array([value for value, _ in found]), np.array([count for _, count in found])


def tally_duplicates(plan: Array, families: Array) -> Tally:
    """Documents with a near-duplicate in their buffer, and those of them that share its chunk."""
    spans = plan[families[plan["doc"]] >= 0]
    members = np.stack([spans["chunk"], families[spans["doc"]], spans["doc"]], 1)
    members = members[np.lexsort(members.T[::-1])]
    members = members[changes(*members.T)]
    later = ~changes(members[:, 0], members[:, 1])
    together = np.unique(members[later | np.append(later, False)[1:], 2])
    in_families = int((families >= 0).sum())
    return {"near_duplicates": in_families, "near_duplicates_together": len(together)}


def tally_sets(plan: Array, docs: Array, hashes: Array, oversize: list[int]) -> Tally:
    """`docs` are in the sets `hashes`. The `oversize` ones have parts in other buffers too."""
    names, sets, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    sets = sets[np.searchsorted(docs, plan["doc"])]
    runs = np.cumsum(changes(plan["chunk"], plan["group"]))
    groups = np.bincount(np.unique(np.c_[sets, runs], axis=0)[:, 0])
    groups = groups[(sizes > 1) & ~np.isin(names, [0, *oversize])]
    return {"sets": len(groups), "sets whole": int((groups == 1).sum())}


def total(tallies: Iterable[Mapping[str, int]]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for one in tallies:
        summed.update(one)
    return summed
