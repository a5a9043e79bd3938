"""Counts over a plan that add up across buffers and shards, and the figures that follow from them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._arrays import Array, changes

Tally = dict[str, int]

_CHUNKS_WITH = "chunks with "  # followed by a number of fragments


def tally(plan: Array, chunk_size: int) -> Tally:
    """`plan` must hold whole chunks."""
    heads = plan[plan["start"] == 0]
    follows = ~changes(plan["chunk"], plan["group"])
    per_chunk = np.diff(np.flatnonzero(np.append(changes(plan["chunk"]), True)))
    counts = {
        "tokens": plan["length"].sum(dtype=np.int64),
        "chunks": len(per_chunk),
        "fragments": len(plan),
        "documents": len(heads),
        "documents_cut": (heads["length"] < heads["doc_length"]).sum(),
        "fewest_fragments": (-(-heads["doc_length"] // chunk_size)).sum(),
        "related_tokens": plan["length"][follows].sum(dtype=np.int64),
    }
    for size, chunks in zip(*np.unique(per_chunk, return_counts=True), strict=True):
        counts[f"{_CHUNKS_WITH}{size}"] = chunks
    return {name: int(count) for name, count in counts.items()}


def tally_duplicates(plan: Array, families: Array) -> Tally:
    """Documents with a near-duplicate in their buffer, and those of them that share its chunk."""
    spans = plan[families[plan["doc"]] >= 0]
    members = np.stack([spans["chunk"], families[spans["doc"]], spans["doc"]], 1)
    members = members[np.lexsort(members.T[::-1])]
    members = members[changes(*members.T)]
    later = ~changes(members[:, 0], members[:, 1])
    together = np.unique(members[later | np.append(later, False)[1:], 2])
    return {
        "near_duplicates": int((families >= 0).sum()),
        "near_duplicates_together": len(together),
    }


def total(tallies: Iterable[Mapping[str, int]]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for one in tallies:
        summed.update(one)
    return summed


def figures(counts: Mapping[str, int], chunk_size: int, retrieved: bool) -> dict[str, Any]:
    histogram = sorted(
        (int(name.removeprefix(_CHUNKS_WITH)), chunks)
        for name, chunks in counts.items()
        if name.startswith(_CHUNKS_WITH)
    )
    sizes, frequencies = np.array(histogram).T
    space = counts["chunks"] * chunk_size
    tokens = counts["tokens"]
    duplicates = counts["near_duplicates"]
    return {
        "chunks": counts["chunks"],
        "fill": tokens / space,
        "padding": space - tokens,
        "fragments_per_chunk": {
            "mean": float(np.average(sizes, weights=frequencies)),
            "p95": int(sizes[np.searchsorted(np.cumsum(frequencies), 0.95 * frequencies.sum())]),
            "max": int(sizes[-1]),
        },
        "fragments_per_document": counts["fragments"] / max(counts["documents"], 1),
        "documents_cut": counts["documents_cut"],
        "needless_cuts": max(counts["fragments"] - counts["fewest_fragments"], 0),
        "related_context": counts["related_tokens"] / tokens if retrieved else None,
        "near_duplicates": duplicates,
        "near_duplicates_kept_apart": duplicates - counts["near_duplicates_together"],
    }
