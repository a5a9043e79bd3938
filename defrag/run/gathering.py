"""From a plan and the token store to chunks: the one way, for a shard, a stream and a batch alike."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import KEPT, SOURCE, TIE, Field
from defrag.documents.store import Block, Store
from defrag.folder.pieces import TARGETS, TOKENS, Carried, assembled
from defrag.folder.shards import BATCH_TOKENS, Chunks, span_table
from defrag.plan.spans import chunk_starts
from defrag.run.inheriting import OTHER_INPUTS
from defrag.run.job import Setup
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    as_one_array,
    numbers_to_arrow,
    strings_to_arrow,
)
from retrievers import values

# Of a block, its entry in the index, some of its rows, and whether each is for a first span.
Describe = Callable[[Setup, Block, Array, Array, Array], Any]


def gather_batches(setup: Setup, store: Store, plan: Array, first: int) -> Iterator[Chunks]:
    """The plan's chunks from the `first` on, a few megabytes at a time."""
    starts, step = chunk_starts(plan), max(1, BATCH_TOKENS // setup.settings.chunk_size)
    for start, stop in pairwise([*starts[first:-1:step], len(plan)]):
        yield gather(setup, store, plan[start:stop])


def gather(setup: Setup, store: Store, spans: Array) -> Chunks:
    """`spans` are those of consecutive chunks."""
    table = fetched(setup, store, span_table(spans), described)
    return assembled(table, np.unique(spans["chunk"]), setup.settings.chunk_size, setup.pad_id)


def fetched(setup: Setup, store: Store, spans: Any, describe: Describe) -> Any:
    """A table with doc, start and length, with the columns that `describe` adds, and the tokens."""
    docs, starts, lengths = (arrow_to_numpy(spans[name]) for name in ("doc", "start", "length"))
    tokens, parts, order = None, [], []
    for position, at, own in store.locate(docs) if len(docs) else [(0, docs, docs)]:
        block, entry = store.block(position), store.index[position]
        has_targets = bool(block.summary["fitted_to"])
        tokens = tokens or Carried(lengths, setup.tokenizer.dtype, has_targets)
        tokens.copy(TOKENS, at, block.flat("tokens"), origins := block.offsets[own] + starts[at])
        if has_targets:
            tokens.copy(TARGETS, at, block.flat("targets"), origins)
        parts.append(describe(setup, block, entry, own, starts[at] == 0))
        order.append(at)
    assert tokens is not None
    table = pa.concat_tables(parts).take(numbers_to_arrow(np.argsort(np.concatenate(order))))
    for name in table.column_names:
        spans = spans.append_column(name, as_one_array(table[name]))
    return tokens.added_to(spans)


def described(setup: Setup, block: Block, entry: Array, rows: Array, is_first: Array) -> Any:
    """The columns of the spans file that say whose the spans are."""
    # A tie may be large, and only a repack reads it, so a document's first span alone has it.
    taken = {KEPT: numbers_to_arrow(rows), TIE: numbers_to_arrow(rows, is_first)}
    lines = arrow_to_numpy(block.table["line"])
    found = {
        "id": block.table["id"].take(taken[KEPT]),
        "input": numbers_to_arrow(entry["input"] + block.origins()[rows]),
        "line": numbers_to_arrow(entry["first_line"] + lines[rows]),
    }
    for field in setup.tokenizing.fields:
        if field.use in taken:
            found[field.column] = block.table[field.column].take(taken[field.use])
    if within := setup.packer.tying.within:
        keys = map(values.key, block.values(Field(TIE, within), rows))
        found["within"] = strings_to_arrow(list(map(str, keys)))
    if sources := setup.heritage.sources:
        known = {folder: number for number, folder in enumerate(sources)}
        numbers = [known[folder or OTHER_INPUTS] for folder in block.values(SOURCE, rows)]
        found["source"] = numbers_to_arrow(np.array(numbers, np.int64))
    return pa.table(found)
