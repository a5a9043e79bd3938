"""This module checks records that hold a document in more than one field, such as text and ids.

record_layout.py chooses one of them by a fixed order, and lists the others as its rivals. That choice
may stand only if it provably changes nothing. Otherwise the run stops, whatever --on-error says.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from defrag.read.record_layout import RecordLayout
from defrag.read.records import RecordBlock
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.tokenize.documents import TokenizedRecords, to_text
from defrag.tokenize.tokenizer import Tokenizer

# The keys under which a message, or a part of one, has what is said.
_CONTENT_KEYS = ("content", "value", "text", "input", "output")


def check_rival_fields(
    rows: RecordBlock, layout: RecordLayout, records: TokenizedRecords, tokenizer: Tokenizer
) -> None:
    """Raise unless each of the layout's rivals agrees with the `records` that were made by it."""
    for rival in layout.rivals:
        if layout.kind in ("tokens", "labelled"):
            row = _find_row_with_other_ids(rows, rival, records, tokenizer)
            problem = (
                f"the ids may differ from those that the tokenizer {tokenizer.name} gives the text"
            )
        elif layout.kind != "text":
            row = _find_row_with_other_words(rows, layout.fields, rival.fields)
            problem = "their contents differ"
        elif rival.kind == "text":
            row = _find_row_with_empty_text(rows, rival.fields[0], records)
            problem = "the first is empty"
        else:
            row = 0
            problem = (
                "the choice matters: all of a plain text is trained on, but only the answer of an "
                "example is"
            )
        if row is not None:
            raise DefragError(
                f"{rows.describe_location(row)}: Both {layout.fields[0]!r} and {rival.fields[0]!r} "
                f"could be the document, and {problem}. To choose, either "
                f"{_explain_choice(layout)}, or {_explain_choice(rival)}."
            )


def _explain_choice(layout: RecordLayout) -> str:
    if layout.fields == ("prompt", "completion"):  # --text-field cannot name a pair of fields.
        return "remove the other field to pack the prompt with its completion"
    return f"pass --text-field {layout.fields[0]}"


def _find_row_with_other_ids(
    rows: RecordBlock, rival: RecordLayout, records: TokenizedRecords, tokenizer: Tokenizer
) -> int | None:
    """Return the first row whose ids are not the encoding of its text, BOS and EOS aside."""
    if rival.kind != "text":
        return 0
    name = rival.fields[0]
    texts = [to_text(value, name) for value in rows.column(name)]
    unproven = {row: text for row, text in enumerate(texts) if isinstance(text, str) and text}
    # Whoever made the ids may have encoded a spelled special token in either way.
    for special_as_text in (True, False):
        if not unproven:
            break
        ids, offsets = tokenizer.encode(list(unproven.values()), special_as_text=special_as_text)
        for index, row in enumerate(list(unproven)):
            expected = _strip_ends(ids[offsets[index] : offsets[index + 1]], tokenizer)
            given = records.tokens[records.offsets[row] : records.offsets[row + 1]]
            if np.array_equal(expected, _strip_ends(given, tokenizer)):
                del unproven[row]
    return min(unproven, default=None)


def _strip_ends(ids: Array, tokenizer: Tokenizer) -> Array:
    """Return a document's ids without a leading BOS and a trailing EOS."""
    if len(ids) > 0 and ids[0] in (tokenizer.bos_id, *tokenizer.vocabulary.opening_ids):
        ids = ids[1:]
    if len(ids) > 0 and ids[-1] == tokenizer.eos_id:
        ids = ids[:-1]
    return ids


def _find_row_with_empty_text(
    rows: RecordBlock, rival: str, records: TokenizedRecords
) -> int | None:
    """Return the first row that has no tokens, although its `rival` field has a text."""
    empty_rows = [row for row in np.flatnonzero(records.lengths == 0) if row not in records.bad]
    if not empty_rows:
        return None
    values = rows.field_values(rival)
    return next((int(row) for row in empty_rows if values[row]), None)


def _find_row_with_other_words(
    rows: RecordBlock, fields: tuple[str, ...], rival_fields: tuple[str, ...]
) -> int | None:
    """Return the first row in which neither of two documents contains all that the other says."""
    pairs = zip(_read_passages(rows, fields), _read_passages(rows, rival_fields), strict=True)
    for row, (passages, rival_passages) in enumerate(pairs):
        is_lost = bool(rival_passages) and not passages
        is_alike = _contains(passages, rival_passages) or _contains(rival_passages, passages)
        if is_lost or not is_alike:
            return row
    return None


def _read_passages(rows: RecordBlock, fields: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield, for each record, the texts in these fields or in their messages."""
    for values in zip(*(rows.field_values(name) for name in fields), strict=True):
        yield list(_list_texts(list(values)))


def _list_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict):
        yield from _list_texts([value.get(key) for key in _CONTENT_KEYS])
    elif isinstance(value, list):
        for item in value:
            yield from _list_texts(item)


def _contains(passages: list[str], wanted: list[str]) -> bool:
    whole = "\n".join(passages)
    return all(passage in whole for passage in wanted)
