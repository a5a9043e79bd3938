"""Spans that carry their tokens, as they travel from the token store or a folder to a shard."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from retrievers._shared.stretches import copy_spans

from .._support import arrow
from .._support.arrays import Array, offsets_of
from .manifest import Layout
from .shards import Chunks

TOKENS, TARGETS = "<tokens>", "<targets>"


class Carried:
    """The tokens of spans with these `lengths`, and perhaps their targets, copied in bit by bit."""

    def __init__(self, lengths: Array, dtype: Any, has_targets: bool) -> None:
        self._lengths, self._offsets = lengths, offsets_of(lengths)
        kinds = {TOKENS: dtype, TARGETS: np.uint8} if has_targets else {TOKENS: dtype}
        self._flat = {name: np.empty(self._offsets[-1], kind) for name, kind in kinds.items()}

    def copy(self, name: str, rows: Array, source: Array, origins: Array) -> None:
        copy_spans(source, origins, self._flat[name], self._offsets[rows], self._lengths[rows])

    def added_to(self, table: Any) -> Any:
        for name, flat in self._flat.items():
            table = table.append_column(name, arrow.from_lists(flat, self._offsets))
        return table


def carried(column: Any) -> Iterator[tuple[Array, Array]]:
    """For each part of such a column: its values, and where each row starts in them."""
    for part in filter(len, column.chunks):
        yield arrow.to_numbers(part.values), arrow.to_numbers(part.offsets)[:-1]


def assembled(table: Any, numbers: Array, size: int, pad_id: int) -> Chunks:
    """The chunks with these `numbers`, from their spans in any order."""
    chunk, offset, lengths = (arrow.to_numbers(table[n]) for n in ("chunk", "offset", "length"))
    places, rows = numbers.searchsorted(chunk) * size + offset, {}
    for name in {TOKENS, TARGETS} & set(table.column_names):
        dtype = np.dtype(str(table[name].type.value_type))
        rows[name], first = np.full((len(numbers), size), pad_id * (name == TOKENS), dtype), 0
        for values, origins in carried(table[name]):
            own = slice(first, first := first + len(origins))
            copy_spans(values, origins, rows[name].ravel(), places[own], lengths[own])
    order = np.argsort(places)
    spans = table.drop_columns(list(rows)).take(arrow.from_numbers(order))
    spans = pa.table({name: arrow.whole(spans[name]) for name in spans.column_names})
    bits = np.packbits(rows[TARGETS], axis=1) if TARGETS in rows else None
    starts = np.append(chunk[order].searchsorted(numbers), len(order))
    return Chunks(rows[TOKENS], bits, spans, starts, numbers)


def assembled_shard(table: Any, layout: Layout, shard: int) -> Chunks:
    step = layout["chunks_per_shard"]
    numbers = np.arange(shard * step, min((shard + 1) * step, layout["chunks"]))
    return assembled(table, numbers, layout["chunk_size"], layout["pad_id"])
