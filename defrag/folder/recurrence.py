"""Measure how often two documents that share a group in one pass share a group in another one too.

A pair is a document and another one in its group. In a large folder, only the pairs of a random
sample of the documents are listed, which bounds the memory.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from defrag.folder.manifest import Manifest, count_shards, shard_file_name
from defrag.folder.shards import read_spans
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    concatenate_ranges,
    hash_integers,
    mark_run_starts,
)
from defrag.support.workers import Workers

#: The sample of documents is chosen so that it has about this many pairs at most.
_MAX_PAIRS = 2_000_000


class Recurrence(NamedTuple):
    """Two shares of the pairs. The report's `RecurrenceReport` says what each means."""

    between_two_passes: float
    in_any_earlier_pass: float


def measure_recurrence(
    manifest: Manifest, locate_file: Callable[[str], Path], workers: Workers
) -> Recurrence | None:
    """Return how many pairs recur between a folder's passes, or None if later passes have no pairs."""
    fragments = manifest["report"]["packed"]["fragments_per_chunk"]
    most_pairs = manifest["chunks"] * fragments["mean"] * fragments["p95"]
    one_in = max(math.ceil(most_pairs / _MAX_PAIRS), 1)
    tasks = [(locate_file, number, one_in) for number in range(count_shards(manifest))]
    listed = np.concatenate(workers.run("measuring", _list_pairs, tasks, unit="shard"), axis=1)

    # A document that is cut can meet the same partner twice in one pass, which counts once.
    docs, partners, passes = listed[:, np.lexsort(listed[::-1])]
    is_distinct = mark_run_starts(docs, partners, passes)
    starts_pair = mark_run_starts(docs, partners)[is_distinct]
    passes = passes[is_distinct]
    if not passes.any():
        return None

    meetings = np.diff(np.flatnonzero(starts_pair), append=len(starts_pair))
    # A pair of pass n could have met in each of the n passes before it.
    chances_to_recur = int(passes.sum())
    recurrences = int((meetings * (meetings - 1) // 2).sum())
    return Recurrence(
        between_two_passes=recurrences / chances_to_recur,
        in_any_earlier_pass=int((meetings - 1).sum()) / int(np.count_nonzero(passes)),
    )


def _list_pairs(locate_file: Callable[[str], Path], shard_number: int, one_in: int) -> Array:
    """Return three rows for a shard's sampled pairs: the document, its partner, and their pass."""
    columns = ["chunk", "group", "doc", "repeat"]
    spans = read_spans(locate_file(shard_file_name("spans", shard_number)), columns)
    chunks, groups, docs, passes = (arrow_to_numpy(spans[name]) for name in columns)

    starts_group = mark_run_starts(chunks, groups)
    first_rows = np.flatnonzero(starts_group)
    sizes = np.diff(first_rows, append=len(docs))
    sampled_rows = np.flatnonzero(hash_integers(docs) % np.uint64(one_in) == 0)
    sampled_groups = np.cumsum(starts_group)[sampled_rows] - 1

    rows = np.repeat(sampled_rows, sizes[sampled_groups])
    partner_rows = concatenate_ranges(first_rows[sampled_groups], sizes[sampled_groups])
    is_other = docs[rows] != docs[partner_rows]
    return np.asarray(np.stack([docs[rows], docs[partner_rows], passes[rows]])[:, is_other])
