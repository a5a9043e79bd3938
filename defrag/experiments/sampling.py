"""Read a corpus once, and tokenize a uniform sample of it into memory."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.read.inputs import Inputs, find_sources, refuse_unused
from defrag.read.records import Rows
from defrag.read.sources import Source, bundled, names_of
from defrag.support.arrays import Array, random_stream
from defrag.tokenize.blocks import Tokenizing

# Some rows, their numbers in the input, and their random keys.
_Part = tuple[Rows, Array, Array]


def read_sample(inputs: Inputs, tokenizing: Tokenizing, size: int) -> tuple[Buffer, int]:
    """The documents of at most `size` records, and how many records the input has.

    The seed has no say in it, so that runs with several seeds are on the same documents.
    """
    settings, rng = tokenizing.settings, random_stream(0, "sample")
    with tempfile.TemporaryDirectory() as scratch:
        sources = find_sources(inputs, tokenizing.tokenizer.reading(settings), Path(scratch))
        refuse_unused(settings, inputs, sources)
        parts, records = _draw(bundled(sources), size, rng)
        _, buffer = tokenizing.in_memory([rows for rows, _, _ in parts], names_of(sources))
    docs = np.concatenate([docs for _, docs, _ in parts])
    return replace(buffer, docs=docs[buffer.docs]), records


def _draw(sources: list[Source], size: int, rng: np.random.Generator) -> tuple[list[_Part], int]:
    """Give each record a random key, and keep the `size` lowest. Also counts the records."""
    held: list[_Part] = []
    records, bar = 0, 1.0
    for rows in (read() for source in sources for read in source.blocks()):
        count = len(rows.lines)
        held += _below(bar, [(rows, np.arange(records, records + count), rng.random(count))])
        records += count
        if sum(len(keys) for _, _, keys in held) > 2 * size:
            bar = _bar(held, size)
            held = list(_below(bar, held))
    return list(_below(_bar(held, size), held)), records


def _bar(parts: list[_Part], size: int) -> float:
    """The key that has `size` others below it, or else one above all."""
    keys = np.concatenate([[1.0], *(keys for _, _, keys in parts)])
    return float(np.partition(keys, size)[size]) if len(keys) > size else 1.0


def _below(bar: float, parts: list[_Part]) -> Iterator[_Part]:
    for rows, docs, keys in parts:
        if len(kept := np.flatnonzero(keys < bar)):
            own = rows if len(kept) == len(keys) else rows.take(kept.tolist())
            yield own, docs[kept], keys[kept]
