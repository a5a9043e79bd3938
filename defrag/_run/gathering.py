"""From a plan and the token store to chunks: the one way, for a shard, a stream and a batch alike."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from retrievers._shared import values
from retrievers._shared.stretches import copy_spans

from .._documents.fields import KEPT, SOURCE, TIE, Field
from .._folder.shards import BATCH_TOKENS, Chunks, span_table
from .._plan.plan import chunk_starts
from .._support import arrow
from .._support.arrays import Array
from .._tokenize.store import Block, Store
from .inheriting import OTHER_INPUTS
from .job import Setup


def gather_batches(setup: Setup, store: Store, plan: Array, first: int) -> Iterator[Chunks]:
    """The plan's chunks from the `first` on, a few megabytes at a time."""
    starts, step = chunk_starts(plan), max(1, BATCH_TOKENS // setup.settings.chunk_size)
    for start, stop in pairwise([*starts[first:-1:step], len(plan)]):
        yield gather(setup, store, plan[start:stop])


def gather(setup: Setup, store: Store, spans: Array) -> Chunks:
    """`spans` are those of consecutive chunks."""
    numbers, size = np.unique(spans["chunk"]), setup.settings.chunk_size
    rows = {"tokens": np.full((len(numbers), size), setup.pad_id, setup.tokenizer.dtype)}
    places = np.searchsorted(numbers, spans["chunk"]) * size + spans["offset"]
    parts, order, nothing = [], [], (0, places, places)
    for position, at, own in store.locate(spans["doc"]) if len(spans) else [nothing]:
        block, entry = store.block(position), store.index[position]
        if block.summary["fitted_to"] and "targets" not in rows:
            rows["targets"] = np.zeros(rows["tokens"].shape, np.uint8)
        origins, lengths = block.offsets[own] + spans["start"][at], spans["length"][at]
        for name, filled in rows.items():
            copy_spans(block.flat(name), origins, filled.ravel(), places[at], lengths)
        parts.append(_described(setup, block, entry, own, spans["start"][at] == 0))
        order.append(at)
    table = pa.concat_tables(parts).take(arrow.from_numbers(np.argsort(np.concatenate(order))))
    table = span_table(spans, **{name: arrow.whole(table[name]) for name in table.column_names})
    bits = np.packbits(rows["targets"], axis=1) if "targets" in rows else None
    return Chunks(rows["tokens"], bits, table, chunk_starts(spans), numbers)


def _described(setup: Setup, block: Block, entry: Array, rows: Array, is_first: Array) -> Any:
    """The columns of the spans file that say whose the spans are."""
    # A tie may be large, and only a repack reads it, so a document's first span alone has it.
    taken = {KEPT: arrow.from_numbers(rows), TIE: arrow.from_numbers(rows, is_first)}
    lines = arrow.to_numbers(block.table["line"])
    found = {
        "id": block.table["id"].take(taken[KEPT]),
        "input": arrow.from_numbers(entry["input"] + block.origins()[rows]),
        "line": arrow.from_numbers(entry["first_line"] + lines[rows]),
    }
    for field in setup.tokenizing.fields:
        if field.use in taken:
            found[field.column] = block.table[field.column].take(taken[field.use])
    if within := setup.packer.tying.within:
        keys = map(values.key, block.values(Field(TIE, within), rows))
        found["within"] = arrow.from_strings(list(map(str, keys)))
    if sources := setup.heritage.sources:
        known = {folder: number for number, folder in enumerate(sources)}
        numbers = [known[folder or OTHER_INPUTS] for folder in block.values(SOURCE, rows)]
        found["source"] = arrow.from_numbers(np.array(numbers, np.int64))
    return pa.table(found)
