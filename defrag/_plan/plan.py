"""The plan: a table of spans, sorted by chunk and offset. It never holds tokens."""

from typing import Any

import numpy as np

from .._support.arrays import Array, changes, offsets_of, ranges, shuffled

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
