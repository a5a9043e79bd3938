"""Read a corpus once, and tokenize a uniform sample of it into memory."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import DefragError
from .._plan.buffer import Buffer
from .._read.fields import refuse_absent
from .._read.inputs import find_sources
from .._read.rows import Rows
from .._settings import Settings
from .._tokenize.in_memory import buffer_of
from .._tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class Sample:
    buffer: Buffer
    ids: list[str | None]
    #: How many records the input has, and how many of them were drawn.
    records: int
    drawn: int


def read_sample(
    inputs: Any, settings: Settings, tokenizer: Tokenizer, size: int, fields: Sequence[str]
) -> Sample:
    blocks, records = _draw(inputs, settings, tokenizer, size)
    if not blocks:
        raise DefragError("the input has no documents")
    docs = np.concatenate([docs for _, docs in blocks])
    buffer, ids = buffer_of([rows for rows, _ in blocks], tokenizer, settings, fields, docs)
    if not len(buffer):
        raise DefragError("every document is empty")
    refuse_absent(
        fields, {name for name in fields if any(v is not None for v in buffer.metadata[name])}
    )
    return Sample(buffer, ids, records, len(docs))


def _draw(
    inputs: Any, settings: Settings, tokenizer: Tokenizer, size: int
) -> tuple[list[tuple[Rows, Array]], int]:
    """Give each record a random key, and keep the `size` lowest: their rows and their numbers."""
    rng = np.random.default_rng(settings.seed_for("sample", 0))
    held: list[tuple[Rows, Array, Array]] = []
    records, bar = 0, 1.0

    def below(rows: Rows, docs: Array, keys: Array) -> tuple[Rows, Array, Array]:
        (kept,) = np.nonzero(keys < bar)
        return (
            (rows, docs, keys)
            if len(kept) == len(keys)
            else (rows.take(kept.tolist()), docs[kept], keys[kept])
        )

    def pruned(most: int) -> list[tuple[Rows, Array, Array]]:
        nonlocal bar
        if sum(len(keys) for _, _, keys in held) > most:
            bar = np.partition(np.concatenate([keys for _, _, keys in held]), size)[size]
        return [part for block in held if len((part := below(*block))[1])]

    with tempfile.TemporaryDirectory() as spool:
        for source in find_sources(inputs, settings, tokenizer, Path(spool)):
            for read in source.blocks():
                count = len((rows := read()).lines)
                held.append(below(rows, np.arange(records, records + count), rng.random(count)))
                held, records = pruned(2 * size), records + count
    return [(rows, docs) for rows, docs, _ in pruned(size)], records
