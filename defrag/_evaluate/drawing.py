"""Read a corpus once, and tokenize a uniform sample of it into memory."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .._documents.buffer import OWN_ID, Buffer
from .._options.settings import Settings
from .._read.bundles import bundled
from .._read.inputs import Inputs, find_sources, names_of, refuse_unused
from .._read.rows import Rows
from .._read.source import Source
from .._support.arrays import Array, random_stream
from .._tokenize.tokenizing import Tokenizing


@dataclass(frozen=True)
class Drawn:
    buffer: Buffer
    ids: Sequence[str | None]
    #: How many records the input has, and how many of them were drawn.
    records: int
    drawn: int


def read_sample(inputs: Inputs, settings: Settings, tokenizing: Tokenizing, size: int) -> Drawn:
    reading = tokenizing.tokenizer.reading(settings)
    with tempfile.TemporaryDirectory() as scratch:
        sources = find_sources(inputs, reading, Path(scratch))
        refuse_unused(settings, inputs, sources)
        parts, records = _draw(
            bundled(sources), size, random_stream(settings.plan["seed"], "sample")
        )
    docs = np.concatenate([np.zeros(0, np.int64), *(docs for _, docs, _ in parts)])
    _, buffer = tokenizing.in_memory([rows for rows, _, _ in parts], names_of(sources))
    return Drawn(
        replace(buffer, docs=docs[buffer.docs]), buffer.metadata[OWN_ID], records, len(docs)
    )


# Some rows, their numbers in the input, and their random keys.
_Part = tuple[Rows, Array, Array]


def _draw(sources: list[Source], size: int, rng: np.random.Generator) -> tuple[list[_Part], int]:
    """Give each record a random key, and keep the `size` lowest. Also counts the records."""
    held: list[_Part] = []
    records, bar = 0, 1.0

    def below(rows: Rows, docs: Array, keys: Array) -> _Part:
        (kept,) = np.nonzero(keys < bar)
        return rows if len(kept) == len(keys) else rows.take(kept.tolist()), docs[kept], keys[kept]

    def pruned(most: int) -> list[_Part]:
        nonlocal bar
        if sum(len(keys) for _, _, keys in held) > most:
            bar = np.partition(np.concatenate([keys for _, _, keys in held]), size)[size]
        return [part for block in held if len((part := below(*block))[1])]

    for rows in (read() for source in sources for read in source.blocks()):
        count = len(rows.lines)
        held.append(below(rows, np.arange(records, records + count), rng.random(count)))
        held, records = pruned(2 * size), records + count
    return pruned(size), records
