"""Pre-tokenized input: lists of whole numbers, checked against the vocabulary."""

import array
from typing import Any

import numpy as np
import pyarrow as pa

from .._read.rows import BadRecord, Rows
from .._support import arrow
from .._support.arrays import offsets_of
from .documents import Documents, wrong_type
from .tokenizer import Tokenizer

_MASK = "attention_mask"


def id_lists(rows: Rows, name: str, is_mask: bool = False) -> Documents:
    lists = rows.arrow_column(name)
    if lists is not None and (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
        # A slice shares its parent's values, so its own offsets say where it begins.
        offsets = arrow.to_numbers(lists.offsets).astype(np.int64)
        values = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
        if pa.types.is_integer(values.type) and not (values.null_count or lists.null_count):
            return Documents(arrow.to_numbers(values), offsets - offsets[0])
    return _from_python(rows.column(name), name, {int, bool} if is_mask else {int})


def with_ids_checked(documents: Documents, tokenizer: Tokenizer) -> Documents:
    tokens, size = documents.tokens, tokenizer.vocab_size
    if len(tokens) and (int(tokens.min()) < 0 or int(tokens.max()) >= size):
        for row in documents.rows_at((tokens < 0) | (tokens >= size)):
            own = tokens[documents.offsets[row] : documents.offsets[row + 1]]
            token = own[(own < 0) | (own >= size)][0]
            vocabulary = f"the vocabulary of {tokenizer.name} (0 to {size - 1})"
            documents.bad[row] = BadRecord(f"token id {token} is outside {vocabulary}")
    return documents


def without_padding(documents: Documents, rows: Rows) -> Documents:
    """Leave out what a record's attention mask, if it has one, marks as padding."""
    if not rows.present([_MASK]):
        return documents
    mask = id_lists(rows, _MASK, is_mask=True)
    if mask.bad:
        given = rows.field_values(_MASK)
        unreadable = {row: why for row, why in mask.bad.items() if given[row] is not None}
        documents.bad = unreadable | documents.bad
    if np.array_equal(mask.offsets, documents.offsets):
        return documents if mask.tokens.all() else documents.only(mask.tokens != 0)
    agree = mask.lengths == documents.lengths
    problem = BadRecord("attention_mask has another length than the token ids")
    for row in np.flatnonzero(~agree & (mask.lengths > 0)).tolist():
        documents.bad.setdefault(row, problem)
    kept = np.ones(len(documents.tokens), bool)
    kept[np.repeat(agree, documents.lengths)] = mask.tokens[np.repeat(agree, mask.lengths)]
    return documents.only(kept)


def _from_python(values: list[Any], name: str, allowed: set[type]) -> Documents:
    flat, lengths, bad = array.array("q"), np.zeros(len(values), np.int64), {}
    for row, value in enumerate(values):
        if isinstance(value, list):
            try:
                if not allowed.issuperset(map(type, value)):  # pandas writes 5 as 5.0
                    value = [int(v) if type(v) is float and v.is_integer() else v for v in value]
                    if not allowed.issuperset(map(type, value)):
                        raise TypeError
                flat.fromlist(value)
                lengths[row] = len(value)
            except (TypeError, OverflowError):
                odd = next(v for v in value if type(v) not in allowed or abs(v) >> 63)
                bad[row] = BadRecord(f"field {name!r} holds {odd!r:.40}, which is not a token id")
        elif value is not None:
            bad[row] = wrong_type(value, f"field {name!r} must be a list of token ids")
    return Documents(np.frombuffer(flat, np.int64), offsets_of(lengths), bad)
