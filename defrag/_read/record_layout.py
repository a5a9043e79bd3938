"""Which fields hold a record's document. Each record decides for itself alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .._support.errors import DefragError
from .columns import arrow_column, column, lookup, present, present_in, record_at
from .rows import Rows

TOKEN_FIELDS = ("input_ids", "tokens", "token")
TARGET_FIELDS = ("labels", "completion_mask", "assistant_masks")  # the masks are TRL's
CHAT_FIELDS = ("messages", "conversations", "conversation")
# "text" is obvious whatever stands beside it; the others only when they stand alone.
TEXT_FIELDS = ("text", "contents", "content", "body", "document", "raw_content", "code", "article")
_PAIR, _ALPACA = ("prompt", "completion"), ("instruction", "output")
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_PREFERENCE, _VERDICTS = ("chosen", "rejected", "rejected_response"), ("label", "kto_tag")


@dataclass(frozen=True)
class RecordLayout:
    """What records hold, and in which fields.

    The kinds are text, tokens, labelled, completion and conversation; empty; refused; and unclear.
    """

    kind: str
    fields: tuple[str, ...]
    #: Why it is refused, or else what the user should know.
    remark: str = ""


def layouts_of(rows: Rows, named: str | None) -> dict[RecordLayout, list[int]]:
    """The rows of each layout. Records whose fields have the same types share one."""
    usual = (*TOKEN_FIELDS, *CHAT_FIELDS, *_PAIR, *TEXT_FIELDS)
    names = [
        *([named] if named else present(rows, usual)),
        *present(rows, (*TARGET_FIELDS, *_ALPACA, *_MEDIA, *_PREFERENCE, *_VERDICTS)),
    ]
    shapes = zip([None] * len(rows.lines), *(_shapes(rows, name) for name in names), strict=True)
    alike: dict[Hashable, list[int]] = {}
    for row, shape in enumerate(shapes):
        alike.setdefault(shape, []).append(row)
    found: dict[RecordLayout, list[int]] = {}
    for own in alike.values():
        layout = _layout(record := record_at(rows, own[0], names), named)
        layout = _refusal(record, named, layout) or layout
        if layout.kind == "unclear":
            problem = "both {!r} and {!r} could be the text".format(*layout.fields)
            raise DefragError(f"{rows.place(own[0])}: {problem}; choose with --text-field")
        found.setdefault(layout, []).extend(own)
    return found


def _shapes(rows: Rows, name: str) -> list[Any]:
    """All that a layout may depend on."""
    values = arrow_column(rows, name)
    if values is not None and hasattr(values, "value_lengths"):  # without making lists of token ids
        return [length and 1 for length in values.value_lengths().to_pylist()]
    if values is not None and name in TEXT_FIELDS and not hasattr(values, "storage"):
        return list(values.is_null().to_pylist()) if values.null_count else [False] * len(values)
    return [
        (list, *map(type, v[:1])) if type(v) is list else (type(v), not v)
        for v in column(rows, name)
    ]


def _layout(record: Any, named: str | None) -> RecordLayout:
    def filled(names: Sequence[str]) -> list[str]:
        return [
            name for name in present_in(record, names) if lookup(record, name) not in (None, [])
        ]

    is_alpaca = len(filled(_ALPACA)) == 2
    if is_alpaca and named == "instruction":
        return RecordLayout("conversation", _ALPACA[:1])
    texts = [] if named else present_in(record, TEXT_FIELDS)
    for name in filled([named] if named else TOKEN_FIELDS):
        value = lookup(record, name)
        if named and _is_list_of(value, dict):
            return RecordLayout("conversation", (name,))
        if named and not isinstance(value, list):
            return RecordLayout("text", (name,))
        # Beside a text, "tokens" may also be a count, or the words.
        beside = texts or filled((*CHAT_FIELDS, *_PAIR, *_ALPACA))
        if named or not beside or _is_list_of(value, int | float):
            marks = [m for m in TARGET_FIELDS if _is_list_of(lookup(record, m), int | float)]
            return (
                RecordLayout("labelled", (name, marks[0]))
                if marks
                else RecordLayout("tokens", (name,))
            )
    if named:
        return RecordLayout("empty" if present_in(record, [named]) else "text", (named,))
    chats = [
        name
        for name in filled(CHAT_FIELDS)
        if not filled(texts) or _is_list_of(lookup(record, name), dict)
    ]
    if chats:
        return RecordLayout("conversation", (chats[0],))
    halves, has_pair = filled(_PAIR), len(present_in(record, _PAIR)) == 2
    if len(halves) == 2 or (halves and has_pair and not filled(texts)):
        return RecordLayout(
            "conversation" if isinstance(lookup(record, halves[0]), list) else "completion", _PAIR
        )
    others = [name for name in texts if isinstance(lookup(record, name), str | bytes)]
    if "text" in texts and lookup(record, "text") is None and others:
        problem = f"'text' is null, but {others[0]!r} has a text; choose with --text-field"
        return RecordLayout("refused", (), problem)
    if "text" not in texts and len(others) > 1:
        return RecordLayout("unclear", tuple(others[:2]))
    if chosen := [
        name
        for name in (["text"] if "text" in texts else others or texts)
        if lookup(record, name) is not None
    ]:
        remark = (
            "'text' is packed as plain text; --text-field instruction would train only on 'output'"
        )
        return RecordLayout("text", (chosen[0],), remark if is_alpaca else "")
    if is_alpaca:
        return RecordLayout("conversation", _ALPACA[:1])
    is_empty = texts or present_in(record, (*TOKEN_FIELDS, *CHAT_FIELDS)) or has_pair
    return RecordLayout("empty" if is_empty else "text", ("text",))


def _refusal(record: Any, named: str | None, layout: RecordLayout) -> RecordLayout | None:
    """Examples that would teach the wrong thing."""

    def filled(names: Sequence[str]) -> list[str]:
        return [
            name for name in present_in(record, names) if lookup(record, name) not in (None, [], "")
        ]

    is_example = layout.kind in ("conversation", "completion")
    has_no_text = layout.kind in ("text", "empty") and not filled(layout.fields)
    if (is_example or has_no_text) and not named and (sides := filled(_PREFERENCE)):
        problem = f"it is preference data, with {' and '.join(map(repr, sides))}, which defrag does not pack"
    elif is_example and (false := [name for name in _VERDICTS if lookup(record, name) is False]):
        problem = f"its {false[0]!r} is false: it is an answer to avoid, which defrag does not pack"
    elif is_example and (media := filled(_MEDIA)):
        problem = f"it has {media[0]!r}, and defrag packs only text"
    else:
        return None
    return RecordLayout("refused", (), problem)


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], kind)
