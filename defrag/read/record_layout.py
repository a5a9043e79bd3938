"""Works out what each record holds (a text, token ids, a conversation...) and in which fields.

The tokenize step calls `group_rows_by_layout` on each block, and tokenizes each group in its own
way. A record's layout depends on that record alone, never on the others in its block. This module
also recognises the flags with which fine-tuning data says "do not train on this".
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from defrag.read.records import TEXT_FIELD_HINT, RecordBlock, pick_fields

TOKEN_FIELDS = ("input_ids", "tokens", "token")
#: Fields that say which of a record's token ids are trained on.
TARGET_FIELDS = ("labels", "completion_mask", "assistant_masks", "loss_mask", "label_mask")
CHAT_FIELDS = ("messages", "conversations", "conversation")
#: "text" wins over the others. Each of those is used only if it is the only one that has a text.
TEXT_FIELDS = ("text", "contents", "content", "body", "document", "raw_content", "code", "article")
_COMPLETION_FIELDS = ("prompt", "completion")
_ALPACA_FIELDS = ("instruction", "output")
_MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio")
_PREFERENCE_FIELDS = ("chosen", "rejected", "rejected_response")

# The flags of OpenAI, axolotl, ms-swift, xtuner, slime, torchtune and KTO data.
_NO_TRAINING_IF_FALSE = (
    "weight", "loss_weight", "loss_weights", "sample_weight", "loss_scale", "loss_mask",
    "step_loss_mask", "train", "training", "trainable", "output_with_loss", "kto_tag", "label",
    "labels", "loss",
)  # fmt: skip
_NO_TRAINING_IF_TRUE = ("do_not_train", "no_loss", "masked", "ignore", "skip")
#: When this flag is true, some tools train on the turn and others do not. Both values are reported.
AMBIGUOUS_FLAG = "mask"
_FLAGS = (*_NO_TRAINING_IF_FALSE, *_NO_TRAINING_IF_TRUE, AMBIGUOUS_FLAG)
_FLAG_BY_BARE_NAME = {name.replace("_", ""): name for name in _FLAGS}
# Beside a plain text, these names mean a class, a measurement, or the flag of some other tool.
_FLAGS_OF_EXAMPLES_ONLY = ("label", "labels", "loss", "masked", "ignore", "skip", AMBIGUOUS_FLAG)
_METADATA_FIELDS = ("meta", "metadata")

# The ways in which a flag's value is written. Zero and negative numbers count as false.
_FALSE = re.compile(r"false|f|no|n|off|rejected|undesirable|0+([.,]0*)?(e.\d+)?|-\d\S*")
_TRUE = re.compile(r"true|t|yes|y|on|1([.,]0*)?(e.0+)?")

# The fields of one record that its layout depends on, spelled as in the tables above.
_Fields = dict[str, Any]

LayoutKind = Literal[
    "text",  # a plain document
    "tokens",  # a plain document as token ids
    "labelled",  # token ids, with fields that say which of them are trained on
    "completion",  # a prompt and its completion, as texts
    "conversation",  # a list of messages, or an Alpaca record
    "empty",  # the record has a field for a document, but no value in it
    "refused",  # the record must not be packed
    "unclear",  # two fields could be the text, so the run must stop
]


@dataclass(frozen=True)
class RecordLayout:
    """The kind of document that a record holds, and the fields that hold it."""

    kind: LayoutKind
    fields: tuple[str, ...]
    #: Why such a record is refused.
    remark: str = ""
    #: The other documents that the record holds, which are not packed.
    rivals: tuple["RecordLayout", ...] = ()


def group_rows_by_layout(
    block: RecordBlock, text_field: str | None
) -> dict[RecordLayout, list[int]]:
    """Map each layout that occurs in a block to the rows that have it.

    `text_field` is the value of --text-field. Without it, the usual field names are tried.
    """
    companion_fields = (*TARGET_FIELDS, *_ALPACA_FIELDS, *_MEDIA_FIELDS, *_PREFERENCE_FIELDS)
    if text_field:
        names = [text_field, *block.find_present_fields(companion_fields)]
    else:
        document_fields = (*TOKEN_FIELDS, *CHAT_FIELDS, *_COMPLETION_FIELDS, *TEXT_FIELDS)
        names = block.find_present_fields((*document_fields, *companion_fields))

    rows_by_layout: dict[RecordLayout, list[int]] = {}
    # Records of one shape have one layout, so only the first of them needs to be examined.
    for rows in _group_rows_by_shape(block, names):
        record = pick_fields(block.record_at(rows[0], names), names)
        layout = _detect_layout(record, text_field)
        rows_by_layout.setdefault(layout, []).extend(rows)
    return rows_by_layout


def find_flagged_records(
    block: RecordBlock, are_examples: bool, document_fields: tuple[str, ...]
) -> dict[int, str]:
    """Map each row that is flagged "do not train on this" to a message that says so.

    `are_examples` says whether the records are fine-tuning examples. The `document_fields` hold
    the documents themselves, and so are no flags.
    """
    ignored = document_fields if are_examples else (*document_fields, *_FLAGS_OF_EXAMPLES_ONLY)
    names = [name for name in _FLAGS if name not in ignored]
    camel_case_names = [_to_camel_case(name) for name in names if "_" in name]
    advice = (
        "Pass --on-error skip to leave such records out. If the field means something else, "
        "rename it."
    )
    messages = {}
    for name in block.find_present_fields([*names, *camel_case_names]):
        flag = _FLAG_BY_BARE_NAME.get(name.lower(), name)
        for row, value in enumerate(block.field_values(name)):
            if _forbids_training(flag, value):
                messages[row] = (
                    f"The record's {name!r} is {value!r:.40}, which is a mark not to train on it. "
                    f"{advice}"
                )
    return messages


def find_no_training_flag(turn: Mapping[str, Any]) -> str | None:
    """Return the name of the first flag that says not to train on a chat turn, or None.

    A flag counts in any spelling ("train", "shouldTrain"), and also within the turn's metadata.
    """
    for key, value in turn.items():
        bare_name = re.sub(r"^(is|should)(?=.)|[-_ ]", "", str(key).lower())
        flag = _FLAG_BY_BARE_NAME.get(bare_name)
        if flag and _forbids_training(flag, value):
            return flag
        if key in _METADATA_FIELDS and isinstance(value, dict):
            nested_flag = find_no_training_flag(value)
            if nested_flag:
                return nested_flag
    return None


def _forbids_training(flag: str, value: Any) -> bool:
    """Return whether this value of a flag (or any item, if it is a list) says "do not train"."""
    if isinstance(value, list):
        return any(_forbids_training(flag, item) for item in value)
    text = str(value).strip().lower()
    if flag in _NO_TRAINING_IF_FALSE:
        return bool(_FALSE.fullmatch(text))
    if flag in _NO_TRAINING_IF_TRUE:
        return bool(_TRUE.fullmatch(text))
    return bool(_FALSE.fullmatch(text) or _TRUE.fullmatch(text))


def _to_camel_case(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _group_rows_by_shape(block: RecordBlock, names: Sequence[str]) -> list[list[int]]:
    """Group the rows whose values have the same shape (see `_read_shapes`) in all these fields."""
    shape_columns = [_read_shapes(block, name) for name in names]
    if not shape_columns:  # then all rows are alike
        shape_columns = [[None] * len(block.lines)]
    rows_by_shape: dict[tuple[object, ...], list[int]] = {}
    for row, shape in enumerate(zip(*shape_columns, strict=True)):
        rows_by_shape.setdefault(shape, []).append(row)
    return list(rows_by_shape.values())


def _read_shapes(block: RecordBlock, name: str) -> list[object]:
    """Summarise each record's value of a field by all that a layout may depend on.

    That is the value's type, whether it is empty, and the type of a list's first item.
    """
    # An Arrow column has one type, so token ids and texts need not become Python objects.
    column = block.arrow_column(name)
    if column is not None and hasattr(column, "value_lengths"):  # a column of lists
        lengths = column.value_lengths().to_pylist()
        return [None if length is None else length > 0 for length in lengths]
    is_json_text = hasattr(column, "storage")  # an extension type, whose values may be of any type
    if column is not None and name in TEXT_FIELDS and not is_json_text:
        if not column.null_count:
            return [False] * len(column)
        return list(column.is_null().to_pylist())

    shapes: list[object] = []
    for value in block.column(name):
        if type(value) is list and value:
            shapes.append((list, type(value[0])))
        else:
            shapes.append((type(value), not value))
    return shapes


def _detect_layout(record: _Fields, text_field: str | None) -> RecordLayout:
    if text_field:
        layout = _detect_layout_in_field(record, text_field)
    else:
        layout = _detect_layout_by_field_names(record)
    problem = _find_reason_to_refuse(record, layout, text_field)
    if problem:
        return RecordLayout("refused", (), problem)
    if text_field or layout.kind in ("empty", "refused", "unclear"):
        return layout
    return replace(layout, rivals=_find_rivals(record, layout))


def _find_rivals(record: _Fields, layout: RecordLayout) -> tuple[RecordLayout, ...]:
    """Return the documents that a record holds beside the one of this layout."""
    text_fields = [name for name in TEXT_FIELDS if isinstance(record.get(name), str | bytes)]
    # Beside an example or a "text", a field such as "code" is rather a part or a label.
    is_example = layout.kind in ("conversation", "completion")
    if is_example or (layout.kind != "text" and "text" in text_fields):
        text_fields = [name for name in text_fields if name == "text"]
    documents = [RecordLayout("text", (name,)) for name in text_fields]
    for name in CHAT_FIELDS:
        if _is_list_of(record.get(name), dict):
            documents.append(RecordLayout("conversation", (name,)))
    if len(_filled_fields(record, _COMPLETION_FIELDS)) == 2:
        documents.append(RecordLayout("completion", _COMPLETION_FIELDS))
    if _is_alpaca(record):
        documents.append(RecordLayout("conversation", _ALPACA_FIELDS))
    return tuple(other for other in documents if other.fields[0] not in layout.fields)


def _detect_layout_in_field(record: _Fields, name: str) -> RecordLayout:
    """Return the layout of a record whose document is in the field that the user named."""
    value = record.get(name)
    if (name == "instruction" and _is_alpaca(record)) or _is_list_of(value, dict):
        return RecordLayout("conversation", (name,))
    if name not in record:  # tokenizing it as a text reports that the field is missing
        return RecordLayout("text", (name,))
    if value in (None, []):
        return RecordLayout("empty", (name,))
    if isinstance(value, list):
        return _detect_token_layout(record, name)
    return RecordLayout("text", (name,))


def _detect_token_layout(record: _Fields, name: str) -> RecordLayout:
    """Return the layout of a record that has token ids in this field, with or without labels."""
    targets = [target for target in TARGET_FIELDS if _is_list_of(record.get(target), int | float)]
    if targets:
        return RecordLayout("labelled", (name, *targets))
    return RecordLayout("tokens", (name,))


def _detect_layout_by_field_names(record: _Fields) -> RecordLayout:
    """Look for token ids, a conversation, a prompt with its completion, and a text, in that order."""
    text_fields = [name for name in TEXT_FIELDS if name in record]
    has_text = bool(_filled_fields(record, text_fields))

    example_fields = _filled_fields(record, (*CHAT_FIELDS, *_COMPLETION_FIELDS, *_ALPACA_FIELDS))
    has_other_document = bool(text_fields or example_fields)
    for name in _filled_fields(record, TOKEN_FIELDS):
        # Beside a text, "tokens" may also be a count, or a list of words.
        if not has_other_document or _is_list_of(record[name], int | float):
            return _detect_token_layout(record, name)

    for name in _filled_fields(record, CHAT_FIELDS):
        if not has_text or _is_list_of(record[name], dict):
            return RecordLayout("conversation", (name,))

    filled_halves = _filled_fields(record, _COMPLETION_FIELDS)
    has_one_half_only = len(filled_halves) == 1 and _has_completion_fields(record) and not has_text
    if len(filled_halves) == 2 or has_one_half_only:
        if isinstance(record[filled_halves[0]], list):  # of messages
            return RecordLayout("conversation", _COMPLETION_FIELDS)
        return RecordLayout("completion", _COMPLETION_FIELDS)

    return _detect_text_layout(record, text_fields) or _detect_layout_without_text(record)


def _detect_text_layout(record: _Fields, text_fields: list[str]) -> RecordLayout | None:
    """Choose which of a record's `text_fields` is its text. Return None if all of them are null."""
    string_fields = [name for name in text_fields if isinstance(record[name], str | bytes)]
    if "text" in text_fields:
        if record["text"] is None and string_fields:
            problem = f"The field 'text' is null, but {string_fields[0]!r} has a text."
            return RecordLayout("refused", (), problem + TEXT_FIELD_HINT)
        candidates = ["text"]
    elif len(string_fields) > 1:
        return RecordLayout("unclear", tuple(string_fields[:2]))
    else:
        candidates = string_fields or text_fields

    for name in candidates:
        if record[name] is not None:
            return RecordLayout("text", (name,))
    return None


def _detect_layout_without_text(record: _Fields) -> RecordLayout:
    """Return the layout of a record that has no value in any of the usual fields for a document."""
    if _is_alpaca(record):
        return RecordLayout("conversation", ("instruction",))
    has_document_field = any(name in record for name in (*TEXT_FIELDS, *TOKEN_FIELDS, *CHAT_FIELDS))
    if has_document_field or _has_completion_fields(record):
        return RecordLayout("empty", ("text",))
    return RecordLayout("text", ("text",))  # tokenizing it reports that the field is missing


def _find_reason_to_refuse(
    record: _Fields, layout: RecordLayout, text_field: str | None
) -> str | None:
    """Say why packing a record would teach the wrong thing: it is preference data, or has media."""
    record = {name: value for name, value in record.items() if value != ""}
    is_example = layout.kind in ("conversation", "completion")
    has_no_text = layout.kind in ("text", "empty") and not _filled_fields(record, layout.fields)

    preference_fields = _filled_fields(record, _PREFERENCE_FIELDS)
    if preference_fields and not text_field and (is_example or has_no_text):
        names = " and ".join(map(repr, preference_fields))
        return f"The record is preference data, with {names}, which defrag does not pack."
    media_fields = _filled_fields(record, _MEDIA_FIELDS)
    if media_fields and is_example:
        return f"The record has media in the field {media_fields[0]!r}, but defrag packs only text."
    return None


def _filled_fields(record: _Fields, names: Sequence[str]) -> list[str]:
    """Return those of these fields that the record has with a value other than null or []."""
    return [name for name in names if record.get(name) not in (None, [])]


def _has_completion_fields(record: _Fields) -> bool:
    """Return whether the record has both a "prompt" and a "completion", even if they are null."""
    return all(name in record for name in _COMPLETION_FIELDS)


def _is_alpaca(record: _Fields) -> bool:
    """Return whether the record has both an "instruction" and an "output"."""
    return len(_filled_fields(record, _ALPACA_FIELDS)) == len(_ALPACA_FIELDS)


def _is_list_of(value: Any, item_type: Any) -> bool:
    """Return whether a value is a non-empty list whose first item has this type."""
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], item_type)
