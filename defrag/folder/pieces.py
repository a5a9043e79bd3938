"""Spans that carry their tokens, as they travel from the token store or a folder to a shard."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.folder.manifest import Layout
from defrag.folder.reader import Shards
from defrag.folder.shards import Chunks
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    as_one_array,
    lists_to_arrow,
    numbers_to_arrow,
    offsets_of,
    rows_by_value,
)
from retrievers.kernels import copy_spans

TOKENS, TARGETS = "<tokens>", "<targets>"


class Carried:
    """The tokens of spans with these `lengths`, and perhaps their targets, copied in bit by bit."""

    def __init__(self, lengths: Array, dtype: Any, has_targets: bool) -> None:
        self._lengths, self._offsets = lengths, offsets_of(lengths)
        kinds = {TOKENS: dtype, TARGETS: np.uint8} if has_targets else {TOKENS: dtype}
        self.flat = {name: np.empty(self._offsets[-1], kind) for name, kind in kinds.items()}

    def copy(self, name: str, rows: Array, source: Array, origins: Array) -> None:
        copy_spans(source, origins, self.flat[name], self._offsets[rows], self._lengths[rows])

    def copy_from(self, folder: Shards, rows: Array, chunks: Array, offsets: Array) -> None:
        """These rows lie at those places of a folder."""
        shards, own = np.divmod(chunks, folder.layout["chunks_per_shard"])
        for number, at in rows_by_value(shards):
            origins = own[at] * folder.chunk_size + offsets[at]
            self.copy(TOKENS, rows[at], folder.rows(number, "chunks").ravel(), origins)
            if (bits := folder.rows(number, "targets")) is not None:
                used, place = np.unique(own[at], return_inverse=True)
                targets = np.unpackbits(bits[used], 1, folder.chunk_size).ravel()
                self.copy(TARGETS, rows[at], targets, place * folder.chunk_size + offsets[at])

    def added_to(self, table: Any) -> Any:
        for name, flat in self.flat.items():
            table = table.append_column(name, lists_to_arrow(flat, self._offsets))
        return table


def with_tokens(table: Any, folder: Shards, chunks: Array) -> Any:
    """Spans that lie in these `chunks` of a folder, with their tokens."""
    lengths, offsets = (arrow_to_numpy(table[name]) for name in ("length", "offset"))
    found = Carried(lengths, folder.layout["dtype"], folder.layout["has_targets"])
    found.copy_from(folder, np.arange(len(table)), chunks, offsets)
    return found.added_to(table)


def taken(table: Any, rows: Array) -> Any:
    """In one piece. Arrow itself would take the tokens one by one."""
    names = [name for name in (TOKENS, TARGETS) if name in table.column_names]
    spans = table.drop_columns(names).take(numbers_to_arrow(rows)).combine_chunks()
    if not names:
        return spans
    dtype = str(table[TOKENS].type.value_type)
    found = Carried(arrow_to_numpy(spans["length"]), dtype, TARGETS in names)
    for name in names:
        values, origins = zip(*carried(table[name]), strict=True)
        firsts = offsets_of(list(map(len, origins)))
        for part, at in rows_by_value(firsts.searchsorted(rows, "right") - 1):
            found.copy(name, at, values[part], origins[part][rows[at] - firsts[part]])
    return found.added_to(spans)


def carried(column: Any) -> Iterator[tuple[Array, Array]]:
    """For each part of such a column: its values, and where each row starts in them."""
    for part in filter(len, column.chunks):
        yield arrow_to_numpy(part.values), arrow_to_numpy(part.offsets)[:-1]


def assembled(table: Any, numbers: Array, size: int, pad_id: int) -> Chunks:
    """The chunks with these `numbers`, from their spans in any order."""
    chunk, offset, lengths = (arrow_to_numpy(table[n]) for n in ("chunk", "offset", "length"))
    places, rows = numbers.searchsorted(chunk) * size + offset, {}
    for name in {TOKENS, TARGETS} & set(table.column_names):
        dtype = np.dtype(str(table[name].type.value_type))
        rows[name], first = np.full((len(numbers), size), pad_id * (name == TOKENS), dtype), 0
        for values, origins in carried(table[name]):
            own = slice(first, first := first + len(origins))
            copy_spans(values, origins, rows[name].ravel(), places[own], lengths[own])
    order = np.argsort(places)
    spans = table.drop_columns(list(rows)).take(numbers_to_arrow(order))
    spans = pa.table({name: as_one_array(spans[name]) for name in spans.column_names})
    bits = np.packbits(rows[TARGETS], axis=1) if TARGETS in rows else None
    starts = np.append(chunk[order].searchsorted(numbers), len(order))
    return Chunks(rows[TOKENS], bits, spans, starts, numbers)


def assembled_shard(table: Any, layout: Layout, shard: int) -> Chunks:
    step = layout["chunks_per_shard"]
    numbers = np.arange(shard * step, min((shard + 1) * step, layout["chunks"]))
    return assembled(table, numbers, layout["chunk_size"], layout["pad_id"])
