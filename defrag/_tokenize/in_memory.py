"""Tokenize blocks of records straight into a buffer, for callers that need no token store."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._arrays import Array, offsets_of
from .._errors import DefragError
from .._plan.buffer import Buffer
from .._read.fields import document_ids, field_values
from .._read.rows import Rows
from .._settings import Settings
from .records import tokenize_rows
from .tokenizer import MISMATCH_WARNING, BackendMismatch, Tokenizer

log = logging.getLogger("defrag")


def buffer_of(
    blocks: Sequence[Rows],
    tokenizer: Tokenizer,
    settings: Settings,
    fields: Sequence[str],
    docs: Array | None = None,
) -> tuple[Buffer, list[str | None]]:
    """The documents that have tokens, and their ids. `docs` numbers the records."""
    try:
        tokenized = [tokenize_rows(rows, tokenizer, settings) for rows in blocks]
    except BackendMismatch:
        log.warning(MISMATCH_WARNING)
        tokenizer.distrust_fast()
        tokenized = [tokenize_rows(rows, tokenizer, settings) for rows in blocks]
    lengths = np.concatenate([np.diff(documents.offsets) for documents, _ in tokenized])
    ids = [
        i
        for rows, (_, layout) in zip(blocks, tokenized, strict=True)
        for i in document_ids(rows, layout)
    ]
    buffer = Buffer(
        [np.concatenate([documents.tokens for documents, _ in tokenized])],
        np.zeros(len(lengths), np.int64),
        offsets_of(lengths)[:-1],
        lengths,
        np.arange(len(lengths)) if docs is None else docs,
        tokenizer.vocabulary.pieces,
        {name: [value for rows in blocks for value in field_values(rows, name)] for name in fields},
    )
    if bad := [problem for documents, _ in tokenized for problem in documents.bad.values()]:
        log.warning("%d records were skipped; the first: %s", len(bad), bad[0].cause)
    filled = [documents for documents, _ in tokenized if len(documents.tokens)]
    if targets := [documents.targets for documents in filled if documents.targets is not None]:
        if len(targets) < len(filled):
            raise DefragError("the input mixes fine-tuning examples with plain documents")
        buffer = replace(buffer, targets=np.concatenate(targets))
    (kept,) = np.nonzero(lengths)
    return buffer.take(kept), [ids[row] for row in kept]
