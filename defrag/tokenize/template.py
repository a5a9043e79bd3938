"""This module implements --text-template, which builds each document from several fields.

A template such as "<|title|>{title}\\n{text}" may spell special tokens, which are always encoded as
those tokens. A special token that a field's value spells stays ordinary text, unless the
`ControlTokenPolicy` allows it.
"""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from defrag.read.record_layout import CHAT_FIELDS, TEXT_FIELDS
from defrag.read.records import TEXT_FIELD_HINT, BadRecord, RecordBlock
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.tokenize.backends import DIGEST
from defrag.tokenize.content_hash import hash_fields, hash_text
from defrag.tokenize.documents import (
    ControlTokenPolicy,
    Part,
    TokenizedRecords,
    merge_parts,
    to_text,
)

# A shell's quotes pass an escape such as \n on as two characters.
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
LOOKS_LIKE_A_TOKEN = re.compile(r"<[\w|]*[|_][\w|]*>")


class _TemplatePiece(NamedTuple):
    """Some literal text of a template, and the field that follows it, if one does."""

    literal: str
    field_name: str | None


class TextTemplate:
    """A parsed --text-template.

    The template's special tokens divide it into segments: token i stands between segment i and
    segment i + 1. Each segment is a list of pieces.
    """

    def __init__(self, source: str, policy: ControlTokenPolicy) -> None:
        self._tokenizer = policy.tokenizer
        self._policy = policy
        self._special_pattern = policy.tokenizer.vocabulary.special_pattern
        self._segments: list[list[_TemplatePiece]] = [[]]
        self._special_tokens: list[str] = []

        unescaped = unescape(source)
        if policy.allowed is not False:
            unescaped = policy.trim_ending(unescaped)
        pieces = parse_template(unescaped, "--text-template")
        for literal, field_name in pieces:
            # With a group in the pattern, the result alternates between texts and tokens.
            *alternating, last_text = re.split(f"({self._special_pattern.pattern})", literal)
            for text, token in zip(alternating[::2], alternating[1::2], strict=True):
                self._segments[-1].append(_TemplatePiece(text, None))
                self._special_tokens.append(token)
                self._segments.append([])
            self._segments[-1].append(_TemplatePiece(last_text, field_name))

        #: The fields that the template names, each once.
        self.fields = list(dict.fromkeys(name for _, name in pieces if name))
        if not self.fields:
            raise DefragError(
                "--text-template names no field. Write a field's name in braces, as in {text}."
            )

    def check(self) -> None:
        """Raise if the template would train on prompts, or spells a token that does not exist."""
        names = {name.lower() for name in self.fields}
        if names >= {"prompt", "completion"} or names & set(CHAT_FIELDS):
            raise DefragError(
                "--text-template makes plain text, so it would have prompts trained on too. Leave "
                "it out to train only on the answers, or rename the fields to train on everything."
            )
        if self._policy.allowed is False:
            return
        literals = [piece.literal for segment in self._segments for piece in segment]
        for literal in literals:
            for token in LOOKS_LIKE_A_TOKEN.findall(literal):
                if token not in self._tokenizer.vocabulary.added:
                    raise DefragError(
                        f"--text-template: The tokenizer {self._tokenizer.name} has no token "
                        f"{token}. To encode it as ordinary text, pass --no-allow-control-tokens."
                    )

    def tokenize(self, rows: RecordBlock) -> TokenizedRecords:
        """Fill in the template for each record and tokenize it. No BOS or EOS is added yet.

        A record with nothing in any of the template's fields is an empty document.
        """
        row_count = len(rows.lines)
        # A document is normally encoded whole, as the model's users will encode it: some tokenizers
        # treat the start of a text apart. It is encoded segment by segment if a value spells a
        # special token that must stay text, or if the tokenizer is `bytes`, which finds none.
        whole_texts = [""] * row_count
        segments_by_row: dict[int, list[str]] = {}
        # This gathers all but the tokens, which are made of all texts at once at the end.
        records = TokenizedRecords.empty(row_count)
        records.hashes = np.zeros(row_count, DIGEST)

        usual_fields = self._find_usual_text_fields(rows)
        columns = [rows.column(name) for name in self.fields]
        for row, raw_values in enumerate(zip(*columns, strict=True)):
            values = self._format_values(raw_values)
            if isinstance(values, BadRecord):
                records.bad[row] = values
                continue
            if not any(values.values()):
                continue
            records.hashes[row] = _hash_values(values, usual_fields[row])

            segments = [fill_in(segment, values) for segment in self._segments]
            has_control_tokens = False
            is_whole = self._tokenizer.definition is not None
            if any(map(self._special_pattern.search, segments)):
                texts = [str(value) for value in raw_values]
                noted = (sign for text in texts for sign in self._policy.find_signs(text))
                records.add_signs(row, dict.fromkeys(noted))
                has_control_tokens = any(map(self._policy.has_control_tokens, texts))
                is_whole = False
            if has_control_tokens:
                segments[-1] = self._policy.trim_ending(segments[-1])
                if any(map(self._policy.spells_control_token, segments)):
                    records.control_token_records += 1
                is_whole = self._has_only_control_tokens(segments)
            if is_whole:
                whole_texts[row] = self._join_segments(segments)
            else:
                segments_by_row[row] = segments

        special_as_text = not self._special_tokens and records.control_token_records == 0
        ids, offsets = self._tokenizer.encode(whole_texts, special_as_text=special_as_text)
        records = replace(records, tokens=ids, offsets=offsets)
        if not segments_by_row:
            return records
        parts = [(list(range(row_count)), records), *self._tokenize_segments(segments_by_row)]
        return merge_parts(parts, row_count, self._tokenizer.dtype)

    def compute_hashes(self, rows: RecordBlock) -> Array:
        """Return the content hashes that `tokenize` would give these records."""
        hashes = np.zeros(len(rows.lines), DIGEST)
        usual_fields = self._find_usual_text_fields(rows)
        columns = [rows.column(name) for name in self.fields]
        for row, raw_values in enumerate(zip(*columns, strict=True)):
            values = self._format_values(raw_values)
            if not isinstance(values, BadRecord) and any(values.values()):
                hashes[row] = _hash_values(values, usual_fields[row])
        return hashes

    def _format_values(self, raw_values: Sequence[Any]) -> dict[str, str] | BadRecord:
        """Return one record's values of `self.fields` as text by name, or their first fault."""
        values = {}
        for name, raw_value in zip(self.fields, raw_values, strict=True):
            text = format_value(raw_value, name)
            if isinstance(text, BadRecord):
                return text
            values[name] = text
        return values

    def _has_only_control_tokens(self, segments: list[str]) -> bool:
        """Return whether all special tokens in a record that has control tokens become tokens."""
        if self._tokenizer.definition is None:
            return False
        spelled = (token for text in segments for token in self._special_pattern.findall(text))
        return not self._policy.named or all(map(self._policy.allows, spelled))

    def _join_segments(self, segments: list[str]) -> str:
        """Return a whole document: the filled-in segments, with the special tokens between them."""
        parts = [segments[0]]
        for token, segment in zip(self._special_tokens, segments[1:], strict=True):
            parts += [token, segment]
        return "".join(parts)

    def _tokenize_segments(self, segments_by_row: Mapping[int, list[str]]) -> list[Part]:
        """Return a part for each segment and for each special token between two, in their order.

        Every part covers all the given rows, so merging the parts joins each row's tokens.
        """
        rows = list(segments_by_row)
        encoder, _ = self._policy.choose_encoder(with_control_tokens=False)
        parts: list[Part] = []
        for index in range(len(self._segments)):
            if index > 0:
                token_id = self._tokenizer.vocabulary.special[self._special_tokens[index - 1]]
                one_per_row = np.full(len(rows), token_id)
                parts.append((rows, TokenizedRecords(one_per_row, np.arange(len(rows) + 1))))
            texts = [segments[index] for segments in segments_by_row.values()]
            ids, offsets = encoder.encode(texts)
            parts.append((rows, TokenizedRecords(ids, offsets)))
        return parts

    def _find_usual_text_fields(self, rows: RecordBlock) -> list[str]:
        """Return, for each record, the template's name for the record's usual text field.

        That field is "text" if it holds a string, or else the only one of TEXT_FIELDS that does. The
        name is "" if the record has no such field, or if the template does not use it.
        """
        used = {name.lower(): name for name in self.fields if name.lower() in TEXT_FIELDS}
        if not used:
            return [""] * len(rows.lines)
        # No other field can take the place of "text", so for it alone no other need be read.
        candidates = ["text"] if list(used) == ["text"] else rows.find_present_fields(TEXT_FIELDS)
        string_fields_by_row: list[list[str]] = [[] for _ in rows.lines]
        for name in candidates:
            for row, value in enumerate(rows.column(name)):
                if isinstance(value, str | bytes):
                    string_fields_by_row[row].append(name)

        usual_fields = []
        for names in string_fields_by_row:
            if "text" in names:
                usual_fields.append(used.get("text", ""))
            elif len(names) == 1:
                usual_fields.append(used.get(names[0], ""))
            else:
                usual_fields.append("")
        return usual_fields


def _hash_values(values: Mapping[str, str], usual_field: str) -> bytes:
    """Return the content hash of a record, from its values of the template's fields."""
    usual_text = values.get(usual_field)
    return hash_text(usual_text) if usual_text else hash_fields(values)


def unescape(source: str) -> str:
    """Replace the escapes for a newline, a tab and a backslash by those characters."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], source)


def parse_template(source: str, flag: str) -> list[_TemplatePiece]:
    """Split a template at its {fields}. Each pair of braces must hold a name and nothing else."""
    try:
        parts = list(string.Formatter().parse(source))
    except ValueError as error:
        raise DefragError(
            f"{flag}: The template cannot be parsed ({error}). To get a literal brace, write the "
            "brace twice."
        ) from error
    if any(name == "" or format_spec or conversion for _, name, format_spec, conversion in parts):
        raise DefragError(
            f"{flag}: Each pair of braces must hold a field's name and nothing else. To get a "
            "literal brace, write the brace twice."
        )
    return [_TemplatePiece(literal, name) for literal, name, _, _ in parts]


def fill_in(segment: list[_TemplatePiece], values: Mapping[str, str]) -> str:
    """Return a segment's text, with each field replaced by its value."""
    parts = []
    for literal, field_name in segment:
        parts.append(literal)
        if field_name:
            parts.append(values[field_name])
    return "".join(parts)


def format_value(value: Any, field_name: str) -> str | BadRecord:
    """Return a field's value as text, or its fault. Lists, objects and booleans become JSON."""
    if isinstance(value, BadRecord):
        # The advice to name the field with --text-field does not apply under a template.
        return replace(value, cause=value.cause.removesuffix(TEXT_FIELD_HINT))
    if isinstance(value, list | dict | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif value is not None and not isinstance(value, bytes):
        value = str(value)
    return to_text(value, field_name)
