"""From a chunk's fragments to its attention spans, positions, labels and loss weights."""

from collections.abc import Sequence

import numpy as np

from .._folder.chunks import Chunks
from .._options.options import Attention
from .._support.arrays import IGNORED, Array, changes, offsets_of, ranges
from .._support.errors import DefragError


def default_attention(has_targets: bool) -> Attention:
    return "document" if has_targets else "group"


def span_openers(chunks: Array, groups: Array, attention: str) -> Array:
    """Which fragments begin an attention span."""
    if attention == "document":
        return np.ones(len(groups), bool)
    return changes(chunks, groups) if attention == "group" else changes(chunks)


def attention_lengths(lengths: Sequence[int], groups: Sequence[int], attention: str) -> list[int]:
    """For the fragments of one chunk, where plain Python is faster than numpy."""
    if attention == "document" or not lengths:
        return list(lengths)
    totals = [0] * (groups[-1] + 1)
    for length, group in zip(lengths, groups, strict=True):
        totals[group] += length
    return totals if attention == "group" else [sum(totals)]


def attention_spans(chunks: Chunks, attention: str) -> tuple[Array, Array]:
    """The lengths of all attention spans, and their offsets by chunk."""
    opens = span_openers(chunks.column("chunk"), chunks.column("group"), attention)
    edges = offsets_of(chunks.column("length"))[np.append(opens, True)]
    return np.diff(edges), offsets_of(opens)[chunks.starts]


def real_labels(chunks: Chunks, lengths: Array) -> Array:
    """Of the real tokens, end to end."""
    targets, real = chunks.targets(), chunks.real
    return labels_of(chunks.tokens[real], lengths, None if targets is None else targets[real])


def positions(lengths: Array) -> Array:
    return ranges(np.zeros_like(lengths), lengths)


def fixed_length(edges: Array, spans: int | None) -> Array:
    """Cumulative lengths, with empty spans added so that there are this many."""
    if spans is not None and len(edges) - 1 > spans:
        raise DefragError(f"there are {len(edges) - 1} attention spans, but max_spans is {spans}")
    return edges if spans is None else np.pad(edges, (0, spans + 1 - len(edges)), "edge")


def labels_of(tokens: Array, lengths: Array, targets: Array | None) -> Array:
    """Not shifted. A span's first token is ignored, or a stranger would be trained to predict it."""
    found = tokens.astype(np.int64)
    found[offsets_of(lengths)[:-1]] = IGNORED
    if targets is not None:
        found[~targets] = IGNORED
    return found


def loss_weights(labelled: Array, lengths: Array) -> Array:
    """On each example's target tokens, one over their number."""
    counts = np.diff(offsets_of(labelled)[offsets_of(lengths)])
    return np.array(labelled / np.repeat(np.maximum(counts, 1), lengths), np.float32)
