"""From a plan and the token store to chunks: the one way, for a shard, a stream and a batch alike."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from retrievers._shared import values

from .._documents.fields import KEPT, SOURCE, TIE, Field
from .._folder.pieces import TARGETS, TOKENS, Carried, assembled
from .._folder.shards import BATCH_TOKENS, Chunks, span_table
from .._plan.plan import chunk_starts
from .._support import arrow
from .._support.arrays import Array
from .._tokenize.store import Block, Store
from .inheriting import OTHER_INPUTS
from .job import Setup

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
    docs, starts, lengths = (arrow.to_numbers(spans[name]) for name in ("doc", "start", "length"))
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
    table = pa.concat_tables(parts).take(arrow.from_numbers(np.argsort(np.concatenate(order))))
    for name in table.column_names:
        spans = spans.append_column(name, arrow.whole(table[name]))
    return tokens.added_to(spans)


def described(setup: Setup, block: Block, entry: Array, rows: Array, is_first: Array) -> Any:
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
