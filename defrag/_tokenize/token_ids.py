"""Pre-tokenized input: lists of whole numbers, checked against the vocabulary."""

import array
from typing import Any

import numpy as np
import pyarrow as pa

from .._core import arrow
from .._core.arrays import offsets_of
from .._read.fields import arrow_column, column
from .._read.rows import BadRecord, Rows
from .documents import Documents, wrong_type
from .tokenizer import Tokenizer


def id_lists(rows: Rows, name: str) -> Documents:
    lists = arrow_column(rows, name)
    if lists is not None and (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
        # A slice shares its parent's values, so its own offsets say where it begins.
        offsets = arrow.to_numbers(lists.offsets).astype(np.int64)
        values = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
        if pa.types.is_integer(values.type) and not (values.null_count or lists.null_count):
            return Documents(arrow.to_numbers(values), offsets - offsets[0])
    return _from_python(column(rows, name), name)


def with_ids_checked(documents: Documents, tokenizer: Tokenizer) -> Documents:
    tokens, size = documents.tokens, tokenizer.vocab_size
    if len(tokens) and (int(tokens.min()) < 0 or int(tokens.max()) >= size):
        for row in documents.rows_at((tokens < 0) | (tokens >= size)):
            own = tokens[documents.offsets[row] : documents.offsets[row + 1]]
            token = own[(own < 0) | (own >= size)][0]
            vocabulary = f"the vocabulary of {tokenizer.name} (0 to {size - 1})"
            documents.bad[row] = BadRecord(f"token id {token} is outside {vocabulary}")
    return documents


def without_padding(documents: Documents, mask: Documents) -> Documents:
    """Leave out what an attention mask marks as padding."""
    if np.array_equal(mask.offsets, documents.offsets):
        return documents if mask.tokens.all() else documents.only(mask.tokens != 0)
    kept, agree = np.ones(len(documents.tokens), bool), mask.lengths == documents.lengths
    for row in np.flatnonzero(mask.lengths).tolist():
        if agree[row]:
            own = mask.tokens[mask.offsets[row] : mask.offsets[row + 1]]
            kept[documents.offsets[row] : documents.offsets[row + 1]] = own
        else:
            problem = BadRecord("attention_mask has another length than the token ids")
            documents.bad.setdefault(row, problem)
    return documents.only(kept)


def _from_python(values: list[Any], name: str) -> Documents:
    flat, lengths, bad = array.array("q"), np.zeros(len(values), np.int64), {}
    for row, value in enumerate(values):
        if isinstance(value, list):
            try:
                is_plain = not value or type(value[0]) is int
                flat.fromlist(value if is_plain else _whole_numbers(value))
                lengths[row] = len(value)
            except (TypeError, OverflowError):
                odd = next(v for v in value if type(v) is not int or abs(v) >> 63)
                bad[row] = BadRecord(f"field {name!r} holds {odd!r:.40}, which is not a token id")
        elif value is not None:
            bad[row] = wrong_type(value, f"field {name!r} must be a list of token ids")
    return Documents(np.frombuffer(flat, np.int64), offsets_of(lengths), bad)


def _whole_numbers(values: list[Any]) -> list[Any]:
    """pandas writes 5 as 5.0. Anything else is left for the caller to refuse."""
    if isinstance(values[0], bool):
        raise TypeError
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
