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
from .._read.fields import document_ids, field_values, refuse_absent
from .._read.inputs import find_sources
from .._read.rows import Rows
from .._settings import Settings
from .._tokenize.documents import tokenize_rows
from .._tokenize.tokenizer import BackendMismatch, Tokenizer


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
    blocks, records = _draw(inputs, settings, size)
    try:
        tokenized = [tokenize_rows(rows, tokenizer, settings) for rows, _ in blocks]
    except BackendMismatch:
        tokenized = [tokenize_rows(rows, tokenizer, settings, fast=False) for rows, _ in blocks]
    if not any(len(documents.tokens) for documents, _ in tokenized):
        raise DefragError("the input has no documents with tokens")
    lengths = np.concatenate([np.diff(documents.offsets) for documents, _ in tokenized])
    metadata = {
        name: [v for rows, _ in blocks for v in field_values(rows, name)] for name in fields
    }
    refuse_absent(fields, {name for name in fields if any(v is not None for v in metadata[name])})
    ids = [
        i
        for (rows, _), (_, layout) in zip(blocks, tokenized, strict=True)
        for i in document_ids(rows, layout)
    ]
    buffer = Buffer(
        [np.concatenate([documents.tokens for documents, _ in tokenized])],
        np.zeros(len(lengths), np.int64),
        lengths.cumsum() - lengths,
        lengths,
        np.concatenate([docs for _, docs in blocks]),
        tokenizer.vocabulary.pieces,
        metadata,
    )
    (kept,) = np.nonzero(lengths)
    return Sample(buffer.take(kept), [ids[row] for row in kept], records, len(lengths))


def _draw(inputs: Any, settings: Settings, size: int) -> tuple[list[tuple[Rows, Array]], int]:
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
        for source in find_sources(inputs, settings, Path(spool)):
            for read in source.blocks():
                count = len((rows := read()).lines)
                held.append(below(rows, np.arange(records, records + count), rng.random(count)))
                held, records = pruned(2 * size), records + count
    return [(rows, docs) for rows, docs, _ in pruned(size)], records
