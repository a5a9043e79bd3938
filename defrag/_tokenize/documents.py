"""Turn a block of records into documents: tokens that end in one EOS."""

import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arrays import Array, offsets_of
from .._errors import DefragError
from .._read.fields import Layout, column, find_layout
from .._read.rows import BadRecord, Rows
from .._settings import Settings
from .tokenizer import Tokenizer


@dataclass
class Documents:
    """Row i has tokens[offsets[i]:offsets[i + 1]]; an empty or bad record has none."""

    tokens: Array
    offsets: Array
    bad: dict[int, BadRecord] = field(default_factory=dict)


def tokenize_rows(
    rows: Rows, tokenizer: Tokenizer, settings: Settings, fast: bool = True
) -> tuple[Documents, Layout]:
    layout = find_layout(rows, settings)
    values = column(rows, layout.fields[0])
    if layout.kind == "text":
        documents = _from_texts(values, layout.fields[0], tokenizer, fast)
    else:
        documents = _from_ids(values, layout.fields[0], tokenizer)
    if documents.bad:
        row = min(documents.bad)
        raise DefragError(f"{rows.place(row)}: {documents.bad[row].cause}")
    return _with_markers(documents, tokenizer, pretokenized=layout.kind != "text"), layout


def _from_texts(values: list[Any], name: str, tokenizer: Tokenizer, fast: bool) -> Documents:
    bad = {}
    for row, value in enumerate(values):
        if not isinstance(value, str):
            values[row] = ""
            if value is not None:
                bad[row] = _wrong(value, f"field {name!r} must be text")
    return Documents(*tokenizer.encode(values, fast), bad)


def _from_ids(values: list[Any], name: str, tokenizer: Tokenizer) -> Documents:
    flat, lengths, bad = array.array("q"), np.zeros(len(values), np.int64), {}
    for row, value in enumerate(values):
        if isinstance(value, list):
            try:
                flat.fromlist(
                    _whole_numbers(value) if value and type(value[0]) is not int else value
                )
                lengths[row] = len(value)
            except (TypeError, OverflowError):
                odd = next(v for v in value if type(v) is not int or abs(v) >> 63)
                bad[row] = BadRecord(f"field {name!r} holds {odd!r:.40}, which is not a token id")
        elif value is not None:
            bad[row] = _wrong(value, f"field {name!r} must be a list of token ids")
    return _within_vocabulary(
        Documents(np.frombuffer(flat, np.int64), offsets_of(lengths), bad), tokenizer
    )


def _whole_numbers(values: list[Any]) -> list[Any]:
    """pandas writes 5 as 5.0. Anything else is left for the caller to refuse."""
    if isinstance(values[0], bool):
        raise TypeError
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]


def _within_vocabulary(documents: Documents, tokenizer: Tokenizer) -> Documents:
    tokens, size = documents.tokens, tokenizer.vocab_size
    if len(tokens) and (tokens.min() < 0 or tokens.max() >= size):
        places = np.flatnonzero((tokens < 0) | (tokens >= size))
        rows, first = np.unique(
            np.searchsorted(documents.offsets, places, "right") - 1, return_index=True
        )
        for row, token in zip(rows.tolist(), tokens[places[first]].tolist(), strict=True):
            cause = (
                f"token id {token} is outside the vocabulary of {tokenizer.name} (0 to {size - 1})"
            )
            documents.bad[row] = BadRecord(cause)
    return documents


def _wrong(value: Any, demand: str) -> BadRecord:
    return (
        value
        if isinstance(value, BadRecord)
        else BadRecord(f"{demand}, not {type(value).__name__}")
    )


def _with_markers(documents: Documents, tokenizer: Tokenizer, pretokenized: bool) -> Documents:
    """Add EOS, and BOS if asked, to each document with tokens, unless its ids came with them."""
    tokens, offsets = documents.tokens.astype(tokenizer.dtype), documents.offsets
    for marker, at_end in ((tokenizer.eos_id, True), (tokenizer.bos_id, False)):
        if marker is None:
            continue
        edges, needs = offsets[1:] if at_end else offsets[:-1], np.diff(offsets) > 0
        if pretokenized:
            needs[needs] = tokens[edges[needs] - at_end] != marker
        tokens, offsets = np.insert(tokens, edges[needs], marker), offsets + offsets_of(needs)
    return Documents(tokens, offsets, documents.bad)
