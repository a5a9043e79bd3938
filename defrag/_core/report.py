"""Counts over a plan that add up across buffers and shards, and the figures that follow from them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, NotRequired, TypedDict

import numpy as np

from .arrays import Array, changes
from .ledger import Ledger

Tally = dict[str, int]

_CHUNKS_WITH = "chunks with "  # followed by a number of fragments


class FragmentCounts(TypedDict):
    mean: Annotated[float, "Over all chunks."]
    p95: Annotated[int, "The 95th percentile."]
    max: Annotated[int, "The most."]


class Shape(TypedDict):
    chunks: Annotated[int, "How many there are."]
    fill: Annotated[float, "Real tokens / (chunks x chunk size)."]
    padding: Annotated[int, "Tokens of padding."]
    fragments_per_chunk: Annotated[FragmentCounts, "Documents, or pieces of them, in a chunk."]
    fragments_per_document: Annotated[float, "1 if nothing is cut."]
    documents_cut: Annotated[int, "Those in more than one fragment."]
    needless_cuts: Annotated[int | None, "Fragments beyond the fewest that the lengths force."]


class Figures(Shape):
    related_context: Annotated[float | None, "Share of tokens that follow a relative in a group."]
    near_duplicates: Annotated[int | None, "Documents with a near-duplicate in their buffer."]
    near_duplicates_kept_apart: Annotated[int | None, "Those that share no chunk with one."]


class StoredReport(TypedDict):
    strategy: Annotated[str, "Its name, or 'blend'."]
    retriever: Annotated[str | None, "Its name, or its class and parameters."]
    chunk_size: Annotated[int, "Tokens in a chunk."]
    buffers: NotRequired[Annotated[int, "How many the corpus needed. A blend has none."]]
    packed: Annotated[Figures, "This packing."]
    random: Annotated[Figures | None, "Random packing of the same documents."]
    notes: Annotated[list[str], "What the reader should know."]


class Report(StoredReport):
    ledger: Annotated[Ledger, "Every record and token."]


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


def figures(counts: Mapping[str, int], chunk_size: int, retrieved: bool) -> Figures:
    duplicates = counts["near_duplicates"]
    return {
        **shape(counts, chunk_size),
        "related_context": counts["related_tokens"] / counts["tokens"] if retrieved else None,
        "near_duplicates": duplicates,
        "near_duplicates_kept_apart": duplicates - counts["near_duplicates_together"],
    }


def shape(counts: Mapping[str, int], chunk_size: int) -> Shape:
    histogram = sorted(
        (int(name.removeprefix(_CHUNKS_WITH)), chunks)
        for name, chunks in counts.items()
        if name.startswith(_CHUNKS_WITH)
    )
    sizes, frequencies = np.array(histogram).T
    space, tokens = counts["chunks"] * chunk_size, counts["tokens"]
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
    }
