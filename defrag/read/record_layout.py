"""Marks that say "do not train on this", on a record, a turn or a part of one, in any spelling.

Which fields hold a record's document. Each record decides for itself alone.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from defrag.read.records import Rows, picked
from defrag.support.errors import DefragError

# OpenAI's, axolotl's, ms-swift's, xtuner's, slime's, torchtune's, and those of KTO data.
_OFF_IF_FALSE = (
    "weight", "loss_weight", "loss_weights", "sample_weight", "loss_scale", "loss_mask",
    "step_loss_mask", "train", "training", "trainable", "output_with_loss", "kto_tag", "label", "labels",
    "loss",
)  # fmt: skip
_OFF_IF_TRUE = ("do_not_train", "no_loss", "masked", "ignore", "skip")
#: A true one hides a turn in some tools, and trains on it in others.
EITHER_WAY = "mask"
_MARKS = (*_OFF_IF_FALSE, *_OFF_IF_TRUE, EITHER_WAY)
_SPELLINGS = {name.replace("_", ""): name for name in _MARKS}
_NESTS = ("meta", "metadata")
# Beside a plain text these are a class, a measurement, or another step's flag.
_ONLY_OF_EXAMPLES = ("label", "labels", "loss", "masked", "ignore", "skip", EITHER_WAY)

_FALSE = re.compile(r"false|f|no|n|off|rejected|undesirable|0+([.,]0*)?(e.\d+)?|-\d\S*")
_TRUE = re.compile(r"true|t|yes|y|on|1([.,]0*)?(e.0+)?")


def turn_mark(turn: Mapping[str, Any]) -> str | None:
    """The name of its first mark that is against training on it."""
    for key, value in turn.items():
        name = _SPELLINGS.get(re.sub(r"^(is|should)(?=.)|[-_ ]", "", str(key).lower()), "")
        if name and _is_off(name, value):
            return name
        if key in _NESTS and isinstance(value, dict) and (found := turn_mark(value)):
            return found
    return None


def marked_records(rows: Rows, are_examples: bool, used: tuple[str, ...]) -> dict[int, str]:
    """What is against training on some of these rows. The `used` fields hold their documents."""
    ignored, found = used if are_examples else (*used, *_ONLY_OF_EXAMPLES), {}
    names = [name for name in _MARKS if name not in ignored]
    camel = [re.sub("_(.)", lambda letter: letter[1].upper(), n) for n in names if "_" in n]
    for name in rows.present([*names, *camel]):
        for row, value in enumerate(rows.field_values(name)):
            if _is_off(_SPELLINGS.get(name.lower(), name), value):
                advice = "--on-error skip leaves such out; if it means something else, rename it"
                found[row] = f"its {name!r} is {value!r:.40}, a mark not to train on it: {advice}"
    return found


def _is_off(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_off(name, one) for one in value)
    text = str(value).strip().lower()
    is_off_as_false = name not in _OFF_IF_TRUE and _FALSE.fullmatch(text)
    return bool(is_off_as_false or (name not in _OFF_IF_FALSE and _TRUE.fullmatch(text)))


TOKEN_FIELDS = ("input_ids", "tokens", "token")
TARGET_FIELDS = ("labels", "completion_mask", "assistant_masks", "loss_mask", "label_mask")
CHAT_FIELDS = ("messages", "conversations", "conversation")
# "text" is obvious whatever stands beside it; the others only when they stand alone.
TEXT_FIELDS = ("text", "contents", "content", "body", "document", "raw_content", "code", "article")
_PAIR, _ALPACA = ("prompt", "completion"), ("instruction", "output")
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_PREFERENCE = ("chosen", "rejected", "rejected_response")

# The fields of a record that its layout depends on, under the names above.
Record = dict[str, Any]


@dataclass(frozen=True)
class RecordLayout:
    """What records hold, and in which fields.

    The kinds are text, tokens, labelled, completion and conversation; empty; refused; and unclear.
    """

    kind: str
    fields: tuple[str, ...]
    #: Why it is refused, or else unfit to be packed.
    remark: str = ""


def layouts_of(rows: Rows, named: str | None) -> dict[RecordLayout, list[int]]:
    """The rows of each layout. Records whose fields have the same types share one."""
    usual = (*TOKEN_FIELDS, *CHAT_FIELDS, *_PAIR, *TEXT_FIELDS)
    others = (*TARGET_FIELDS, *_ALPACA, *_MEDIA, *_PREFERENCE)
    names = [named, *rows.present(others)] if named else rows.present((*usual, *others))
    shapes = zip([None] * len(rows.lines), *(_shapes(rows, name) for name in names), strict=True)
    alike: dict[Hashable, list[int]] = {}
    for row, shape in enumerate(shapes):
        alike.setdefault(shape, []).append(row)
    found: dict[RecordLayout, list[int]] = {}
    for own in alike.values():
        record = picked(rows.record_at(own[0], names), names)
        layout = _named_layout(record, named) if named else _usual_layout(record)
        layout = _refusal(record, named, layout) or layout
        if layout.kind == "unclear":
            problem = "both {!r} and {!r} could be the text".format(*layout.fields)
            raise DefragError(f"{rows.place(own[0])}: {problem}; choose with --text-field")
        found.setdefault(layout, []).extend(own)
    return found


def _shapes(rows: Rows, name: str) -> list[Any]:
    """All that a layout may depend on."""
    values = rows.arrow_column(name)
    if values is not None and hasattr(values, "value_lengths"):  # without making lists of token ids
        return [length and 1 for length in values.value_lengths().to_pylist()]
    if values is not None and name in TEXT_FIELDS and not hasattr(values, "storage"):
        return list(values.is_null().to_pylist()) if values.null_count else [False] * len(values)
    found = rows.column(name)
    return [(list, *map(type, v[:1])) if type(v) is list else (type(v), not v) for v in found]


def _named_layout(record: Record, name: str) -> RecordLayout:
    value = record.get(name)
    if (name == "instruction" and _is_alpaca(record)) or _is_list_of(value, dict):
        return RecordLayout("conversation", (name,))
    if value in (None, []):
        return RecordLayout("empty" if name in record else "text", (name,))
    return _token_layout(record, name) if isinstance(value, list) else RecordLayout("text", (name,))


def _token_layout(record: Record, name: str) -> RecordLayout:
    marks = [mark for mark in TARGET_FIELDS if _is_list_of(record.get(mark), int | float)]
    return RecordLayout("labelled", (name, *marks)) if marks else RecordLayout("tokens", (name,))


def _usual_layout(record: Record) -> RecordLayout:
    texts = [name for name in TEXT_FIELDS if name in record]
    # Beside a text, "tokens" may also be a count, or the words.
    beside = texts or _filled(record, (*CHAT_FIELDS, *_PAIR, *_ALPACA))
    for name in _filled(record, TOKEN_FIELDS):
        if not beside or _is_list_of(record[name], int | float):
            return _token_layout(record, name)
    for name in _filled(record, CHAT_FIELDS):
        if not _filled(record, texts) or _is_list_of(record[name], dict):
            return RecordLayout("conversation", (name,))
    halves, has_pair = _filled(record, _PAIR), record.keys() >= set(_PAIR)
    if len(halves) == 2 or (halves and has_pair and not _filled(record, texts)):
        are_messages = isinstance(record[halves[0]], list)
        return RecordLayout("conversation" if are_messages else "completion", _PAIR)
    others = [name for name in texts if isinstance(record[name], str | bytes)]
    if "text" in texts and record["text"] is None and others:
        problem = f"'text' is null, but {others[0]!r} has a text; choose with --text-field"
        return RecordLayout("refused", (), problem)
    if "text" not in texts and len(others) > 1:
        return RecordLayout("unclear", tuple(others[:2]))
    hint = "choose --text-field instruction to train only on 'output', or name the text's field"
    for name in ["text"] if "text" in texts else others or texts:
        if record[name] is not None:
            return RecordLayout("text", (name,), hint if _is_alpaca(record) else "")
    if _is_alpaca(record):
        return RecordLayout("conversation", ("instruction",))
    is_empty = texts or record.keys() & {*TOKEN_FIELDS, *CHAT_FIELDS} or has_pair
    return RecordLayout("empty" if is_empty else "text", ("text",))


def _refusal(record: Record, named: str | None, layout: RecordLayout) -> RecordLayout | None:
    """Examples that would teach the wrong thing."""
    record = {name: value for name, value in record.items() if value != ""}
    is_example = layout.kind in ("conversation", "completion")
    has_no_text = layout.kind in ("text", "empty") and not _filled(record, layout.fields)
    if (is_example or has_no_text) and not named and (sides := _filled(record, _PREFERENCE)):
        problem = f"it is preference data, with {' and '.join(map(repr, sides))}, which defrag does not pack"
    elif is_example and (media := _filled(record, _MEDIA)):
        problem = f"it has {media[0]!r}, and defrag packs only text"
    else:
        return None
    return RecordLayout("refused", (), problem)


def _filled(record: Record, names: Sequence[str]) -> list[str]:
    return [name for name in names if record.get(name) not in (None, [])]


def _is_alpaca(record: Record) -> bool:
    return len(_filled(record, _ALPACA)) == 2


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], kind)
