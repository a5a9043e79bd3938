"""--text-template: a document from several fields. The template itself may spell special tokens."""

import json
import re
import string
from dataclasses import replace
from typing import Any

import numpy as np

from defrag.read.record_layout import CHAT_FIELDS, TEXT_FIELDS
from defrag.read.records import NAME_THE_FIELD, BadRecord, Rows
from defrag.support.errors import DefragError
from defrag.tokenize.backends import DIGEST
from defrag.tokenize.content_hash import hash_fields, hash_text
from defrag.tokenize.documents import Documents, Spelling, checked_text

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}  # a shell's quotes hand these on as two characters
_LIKE_A_TOKEN = re.compile(r"<[\w|]*[|_][\w|]*>")


class TextTemplate:
    def __init__(self, source: str, spelling: Spelling) -> None:
        self._spelling, self._tokenizer = spelling, spelling.tokenizer
        self._special = self._tokenizer.vocabulary.special_pattern
        #: The stretches between its special tokens, each as (text, the field after it) pairs.
        self._stretches: list[list[tuple[str, str | None]]] = [[]]
        self._tokens: list[str] = []
        unescaped = re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], source)
        for text, name in _parsed(spelling.trimmed(unescaped)):
            *closed, last = re.split(f"({self._special.pattern})", text)
            for before, token in zip(closed[::2], closed[1::2], strict=True):
                self._stretches[-1].append((before, None))
                self._stretches.append([])
                self._tokens.append(token)
            self._stretches[-1].append((last, name))
        self.fields = list(dict.fromkeys(n for own in self._stretches for _, n in own if n))
        if not self.fields:
            raise DefragError("--text-template names no field; write one as {text}")

    def check(self) -> None:
        """Refuse a template that would train on the wrong thing."""
        names = {name.lower() for name in self.fields}
        if names >= {"prompt", "completion"} or names & set(CHAT_FIELDS):
            advice = "leave it out to train on the answers, or rename the fields to train on all"
            raise DefragError(f"--text-template would have prompts trained on too: {advice}")
        texts = (text for stretch in self._stretches for text, _ in stretch)
        found = (token for text in texts for token in _LIKE_A_TOKEN.findall(text))
        for token in found if self._spelling.allowed is not False else ():
            if token not in self._tokenizer.vocabulary.added:
                problem = f"--text-template: {self._tokenizer.name} has no token {token}"
                raise DefragError(f"{problem}; to have it as text, pass --no-allow-control-tokens")

    def _usual_text_fields(self, rows: Rows) -> list[str]:
        """Return the template's name for each record's usual text field, or "" if it has none."""
        used = {name.lower(): name for name in self.fields if name.lower() in TEXT_FIELDS}
        if not used:
            return [""] * len(rows.lines)
        candidates = ["text"] if list(used) == ["text"] else rows.present(TEXT_FIELDS)
        with_text: list[list[str]] = [[] for _ in rows.lines]
        for name in candidates:
            for row, value in enumerate(rows.column(name)):
                if isinstance(value, str | bytes):
                    with_text[row].append(name)
        return [
            used.get(names[0], "") if len(names) == 1 or "text" in names else ""
            for names in with_text
        ]

    def documents(self, rows: Rows) -> Documents:
        """A record with nothing in any of its fields is an empty document."""
        whole, apart, bad, meant = [""] * len(rows.lines), {}, {}, 0
        hashes, usual = np.zeros(len(whole), DIGEST), self._usual_text_fields(rows)
        for row, own in enumerate(zip(*(rows.column(n) for n in self.fields), strict=True)):
            values = dict(zip(self.fields, map(_as_text, own, self.fields), strict=True))
            if faults := [value for value in values.values() if isinstance(value, BadRecord)]:
                bad[row] = faults[0]
            elif any(values.values()):
                strings = {name: str(value) for name, value in values.items()}
                text = strings.get(usual[row])
                hashes[row] = hash_text(text) if text else hash_fields(strings)
                texts = [_filled_in(stretch, values) for stretch in self._stretches]
                spells = any(map(self._special.search, texts))
                is_meant = spells and any(self._spelling.means_tokens(str(value)) for value in own)
                if self._tokenizer.definition is None or (spells and not is_meant):
                    apart[row] = texts
                else:  # as the model's users will tokenize it: some tokenizers treat a start apart
                    joined = "".join(map(str.__add__, texts, [*self._tokens, ""]))
                    whole[row] = self._spelling.trimmed(joined) if is_meant else joined
                    meant += is_meant
        encoded = self._tokenizer.encode(whole, as_text=not (self._tokens or meant))
        parts = [
            (list(range(len(whole))), Documents(*encoded, bad, control_tokens=meant, hashes=hashes))
        ]
        for number, texts_there in enumerate(zip(*apart.values(), strict=True)):
            if number:
                token = self._tokenizer.vocabulary.special[self._tokens[number - 1]]
                one_each = Documents(np.full(len(apart), token), np.arange(len(apart) + 1))
                parts.append((list(apart), one_each))
            parts.append((list(apart), Documents(*self._tokenizer.encode(list(texts_there)))))
        return Documents.merged(parts, len(whole), self._tokenizer.dtype)


def _filled_in(stretch: list[tuple[str, str | None]], values: dict[str, Any]) -> str:
    return "".join(text + values[name] if name else text for text, name in stretch)


def _parsed(source: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(string.Formatter().parse(source))
    except ValueError as error:
        raise DefragError(f"--text-template: {error}; write a brace itself twice") from error
    if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
        raise DefragError("--text-template: braces hold a field's name; write a brace itself twice")
    return [(text, name) for text, name, _, _ in parts]


def _as_text(value: Any, name: str) -> str | BadRecord:
    if isinstance(value, BadRecord):
        return replace(value, cause=value.cause.removesuffix(NAME_THE_FIELD))
    if isinstance(value, list | dict | bool):
        return checked_text(json.dumps(value, ensure_ascii=False, default=str), name)
    return checked_text(value if isinstance(value, bytes | None) else str(value), name)
