"""--text-template: a document from several fields. Only the template itself spells special tokens."""

import json
import re
import string
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._read.columns import NAME_THE_FIELD, column
from .._read.rows import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Rows
from .._support.arrays import Array, offsets_of, ranges
from .._support.errors import DefragError
from .documents import Documents
from .tokenizer import Tokenizer

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}  # a shell's quotes hand these on as two characters
_LIKE_A_TOKEN = re.compile(r"<[\w|]*[|_][\w|]*>")


class TextTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._special = tokenizer, tokenizer.vocabulary.special_pattern
        #: The stretches between its special tokens, each as (text, the field after it) pairs.
        self._stretches: list[list[tuple[str, str | None]]] = [[]]
        self._tokens: list[str] = []
        for text, name in _parsed(source):
            *closed, last = re.split(f"({self._special.pattern})", text)
            for before, token in zip(closed[::2], closed[1::2], strict=True):
                self._stretches[-1].append((before, None))
                self._stretches.append([])
                self._tokens.append(token)
            self._stretches[-1].append((last, name))
        self.fields = list(dict.fromkeys(n for own in self._stretches for _, n in own if n))
        if not self.fields:
            raise DefragError("--text-template names no field; write one as {text}")

    def unknown_tokens(self) -> list[str]:
        """What it spells like a special token, though the tokenizer has none such."""
        texts = (text for stretch in self._stretches for text, _ in stretch)
        found = (token for text in texts for token in _LIKE_A_TOKEN.findall(text))
        return [token for token in found if token not in self._tokenizer.vocabulary.added]

    def documents(self, rows: Rows, fast: bool) -> Documents:
        """A record with nothing in any of its fields is an empty document."""
        bad, rendered = {}, {}
        for row, own in enumerate(zip(*(column(rows, n) for n in self.fields), strict=True)):
            values = dict(zip(self.fields, map(_as_text, own, self.fields), strict=True))
            if faults := [value for value in values.values() if isinstance(value, BadRecord)]:
                bad[row] = faults[0]
            elif any(values.values()):
                rendered[row] = [
                    "".join(f"{text}{values[name] if name else ''}" for text, name in stretch)
                    for stretch in self._stretches
                ]
        # A whole text is tokenized as the model's users will: some tokenizers treat its start apart.
        able = self._tokenizer.definition is not None
        whole = {
            row: "".join(map(str.__add__, texts, [*self._tokens, ""]))
            for row, texts in rendered.items()
            if able and not any(map(self._special.search, texts))
        }
        apart = [row for row in rendered if row not in whole]
        parts = [(list(whole), *self._tokenizer.encode([*whole.values()], fast, not self._tokens))]
        for number, token in enumerate([*self._tokens, None] if apart else []):
            parts.append(
                (apart, *self._tokenizer.encode([rendered[r][number] for r in apart], fast))
            )
            if token:
                ids = np.full(len(apart), self._tokenizer.vocabulary.special[token])
                parts.append((apart, ids, np.arange(len(apart) + 1)))
        return Documents(*_interleaved(parts, len(rows.lines)), bad)


def _parsed(source: str) -> list[tuple[str, str | None]]:
    unescaped = re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], source)
    try:
        parts = list(string.Formatter().parse(unescaped))
    except ValueError as error:
        raise DefragError(f"--text-template: {error}; write a brace itself twice") from error
    if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
        raise DefragError("--text-template: braces hold a field's name; write a brace itself twice")
    return [(text, name) for text, name, _, _ in parts]


def _as_text(value: Any, name: str) -> str | BadRecord:
    if isinstance(value, BadRecord):
        return replace(value, cause=value.cause.removesuffix(NAME_THE_FIELD))
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return BadRecord(f"field {name!r} is not valid UTF-8")
    if isinstance(value, list | dict | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return text if len(text) <= MAX_RECORD_BYTES else BadRecord(TOO_LARGE)


def _interleaved(
    parts: Iterable[tuple[list[int], Array, Array]], count: int
) -> tuple[Array, Array]:
    """Each part has rows, their ids and offsets. A row's ids from all parts go end to end."""
    rows, ids, offsets = zip(*parts, strict=True)
    owners = np.concatenate([np.array(own, np.int64) for own in rows])
    lengths, order = np.concatenate(list(map(np.diff, offsets))), np.argsort(owners, kind="stable")
    tokens = np.concatenate(ids)
    if len(rows) > 1:
        tokens = tokens[ranges(offsets_of(lengths)[order], lengths[order])]
    return tokens, offsets_of(np.bincount(owners, lengths, count).astype(np.int64))
