"""The plan: a table of spans, sorted by chunk and offset. It never holds tokens.

Counts over a plan. They add up across buffers and shards.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from defrag.support.arrays import Array, changes, offsets_of, ranges, shuffled

_COLUMNS = [
    ("chunk", np.int64),
    ("offset", np.int32),
    ("doc", np.int64),
    ("start", np.int64),
    ("length", np.int64),
    ("group", np.int32),
    # The best score with an earlier fragment of its group; 0 for a group's first.
    ("score", np.float32),
    ("doc_length", np.int64),
    # For a group's first: the best score with the group before, if they hold neighbours.
    ("border", np.float32),
    # The share of its group's other fragments that are its relatives, or have one in common with it.
    ("fit", np.float32),
    # In which further pass over its document it was placed; 0 for the first.
    ("repeat", np.uint8),
]
SPAN_DTYPE = np.dtype(_COLUMNS)


def spans(**columns: Any) -> Array:
    table = np.zeros(len(columns["doc"]), SPAN_DTYPE)
    for name, values in columns.items():
        table[name] = values
    return table


def chunk_count(plan: Array) -> int:
    return int(plan["chunk"][-1]) + 1 if len(plan) else 0


def chunk_starts(plan: Array) -> Array:
    """Chunk i is plan[starts[i]:starts[i + 1]]."""
    return np.append(np.flatnonzero(changes(plan["chunk"])), len(plan))


def running_in_chunk(plan: Array, values: Array) -> Array:
    """For each span, the sum of `values` over the earlier spans of its chunk."""
    starts, before = chunk_starts(plan), offsets_of(values)
    return np.asarray(before[:-1] - np.repeat(before[starts[:-1]], np.diff(starts)))


def laid_out(table: Array) -> Array:
    """Sort by chunk, number the chunks from 0, and put each one's spans end to end, ungrouped."""
    plan = table[np.argsort(table["chunk"], kind="stable")]
    plan["chunk"] = np.cumsum(changes(plan["chunk"])) - 1
    plan["offset"] = running_in_chunk(plan, plan["length"])
    plan["group"] = running_in_chunk(plan, np.ones(len(plan), np.int64))
    plan["score"] = plan["border"] = plan["fit"] = 0
    return plan


def joined(plans: list[Array]) -> Array:
    """One plan's chunks after another's."""
    plan = np.concatenate([np.zeros(0, SPAN_DTYPE), *plans])
    opens = np.concatenate([np.zeros(0, bool), *(changes(part["chunk"]) for part in plans)])
    plan["chunk"] = np.cumsum(opens) - 1
    return plan


def in_training_order(plan: Array, seed: int) -> Array:
    chunks = chunk_count(plan)
    plan["chunk"] = np.argsort(shuffled(np.arange(chunks), chunks, seed))[plan["chunk"]]
    return plan[np.argsort(plan["chunk"], kind="stable")]


def cut_to_gaps(stream: Array, gaps: Array) -> Array:
    """Concatenate the spans, and cut them so that gaps[i] tokens go to chunk i."""
    span_offsets, gap_offsets = offsets_of(stream["length"]), offsets_of(gaps)
    cuts = np.union1d(span_offsets, gap_offsets[gap_offsets < span_offsets[-1]])
    rows = np.searchsorted(span_offsets, cuts[:-1], "right") - 1
    table = stream[rows]
    table["start"] += cuts[:-1] - span_offsets[rows]
    table["length"] = np.diff(cuts)
    table["chunk"] = np.searchsorted(gap_offsets, cuts[:-1], "right") - 1
    return table


def concatenated(stream: Array, chunk_size: int, keys: Array | None = None) -> Array:
    """Concatenate the spans, and cut every chunk_size tokens, and where their key changes."""
    opens = changes(np.zeros(len(stream)) if keys is None else keys)
    totals = np.diff(offsets_of(stream["length"])[np.append(opens, True)])
    counts = -(-totals // chunk_size)
    gaps = np.full(counts.sum(), chunk_size)
    gaps[np.cumsum(counts) - 1] -= counts * chunk_size - totals
    return laid_out(cut_to_gaps(stream, gaps))


def split_long(lengths: Array, chunk_size: int) -> tuple[Array, Array]:
    """The fewest pieces: a plan of those that fill a chunk, and each document's short, last one."""
    counts, rests = np.divmod(lengths, chunk_size)
    docs = np.repeat(np.arange(len(lengths)), counts)
    starts = ranges(np.zeros(len(lengths), np.int64), counts) * chunk_size
    full = spans(chunk=np.arange(len(docs)), doc=docs, start=starts, length=chunk_size)
    (rows,) = np.nonzero(rests)
    short = spans(doc=rows, start=counts[rows] * chunk_size, length=rests[rows])
    full["doc_length"], short["doc_length"] = lengths[docs], lengths[rows]
    return full, short


def without_partial_chunks(plan: Array, chunk_size: int) -> tuple[Array, Array]:
    """The spans of the full chunks, and those of the others."""
    is_full = (np.bincount(plan["chunk"], plan["length"]) == chunk_size)[plan["chunk"]]
    return plan[is_full], plan[~is_full]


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
