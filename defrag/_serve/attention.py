"""Which fragments of a chunk share an attention span, under each attention mode."""

from collections.abc import Sequence

import numpy as np

from .._folder.chunks import Chunks
from .._options.options import ATTENTION, Attention
from .._support.arrays import Array, changes, offsets_of
from .._support.errors import checked_argument


def default_attention(has_targets: bool) -> Attention:
    return "document" if has_targets else "group"


def chosen_attention(attention: Attention | bool | None, has_targets: bool) -> Attention:
    """True and None stand for the default."""
    if attention is None or isinstance(attention, bool):
        return default_attention(has_targets)
    checked_argument("attention", attention, kind=str, choices=ATTENTION)
    return attention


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
