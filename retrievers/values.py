"""A field's value: how it is stored, limited, compared, hashed and ordered.

CSV holds everything as text, and pandas writes 5 as 5.0 in a column that has gaps. So values are
compared as the texts that they would be saved as.
"""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import xxhash

from retrievers.protocol import Array

MAX_ID = 4096  # characters
MAX_BYTES, MAX_KEPT_BYTES = 4 << 20, 32 << 10  # a kept value is stored again with each span
FieldType = Literal["bool", "int", "float", "string", "json"]

_TYPES: dict[type, FieldType] = {bool: "bool", int: "int", float: "float", str: "string"}
_TRUTHS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_TIME = re.compile(r"^(\d{4}-\d\d-\d\d) (?=\d\d:\d\d)")  # as tables print it; JSON has a T there
_NUMBER = re.compile(r"\s*[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?|Infinity|inf)\s*")
# A list as Python prints it, or as numpy does: without commas, and with ... for most of a long one.
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(rf"{_QUOTED}|-?\d[\d.]*+(?:e[-+]\d+)?|None|\.\.\.")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:[,\s]++|(?=\])))*+\]")


class BadValue(ValueError):
    """The message goes on from the name of the field."""


def _plain(value: Any) -> Any:
    """What stands for a value of a table that JSON lacks."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = json.JSONEncoder(default=_plain).encode
_encode_sorted = json.JSONEncoder(default=_plain, sort_keys=True).encode
_CONSTANTS = {"NaN": None, "Infinity": np.inf, "-Infinity": -np.inf}
_decode = json.JSONDecoder(parse_constant=_CONSTANTS.get).decode


def stored(value: Any, limit: int = MAX_BYTES) -> str:
    """As JSON text."""
    if len(text := _encode(value)) > limit:
        raise BadValue(f"is over the limit of {limit >> 10:,} KB")
    return text


def stored_tie(value: Any) -> str:
    if isinstance(value, str) and "..." in value and ... in listed(value):
        raise BadValue("is a list that was saved with '...' for most of it; save it as JSON")
    return stored(value)


def stored_kept(value: Any) -> str:
    return stored(value, MAX_KEPT_BYTES)


def stored_vector(value: Any) -> bytes | None:
    """An embedding, as float32. As text, it is its numbers with commas or spaces between them."""
    if isinstance(value, str):
        value = value.strip().strip("[](){}").replace(",", " ").split() or None
    try:
        is_absent = value is None or (isinstance(value, float) and value != value)
        return None if is_absent else np.array(listed(value), np.float32).tobytes()
    except (TypeError, ValueError, OverflowError) as error:
        raise BadValue("must be a vector of numbers") from error


def restored(texts: Iterable[str | None]) -> list[Any]:
    """NaN comes back as None, since it is how a table spells a gap."""
    return list(_decode(f"[{','.join(text or 'null' for text in texts)}]"))


def type_of(values: Iterable[Any]) -> FieldType | None:
    """Of a field with these restored values. None if there is no value."""
    given = [value for value in values if value is not None]
    if any(type(value) is int and abs(value) >> 63 for value in given):
        return "json"
    return common_type(_TYPES.get(kind, "json") for kind in set(map(type, given)))


def common_type(types: Iterable[FieldType | None]) -> FieldType | None:
    found = set(types) - {None}
    if len(found) > 1:
        return "float" if found == {"int", "float"} else "json"
    return next(iter(found), None)


def as_id(value: Any) -> str | None:
    """An id is text, exactly as it was written."""
    if value is None or value != value:
        return None
    return str(_plain(value)).encode(errors="backslashreplace").decode()


def id_key(name: Any) -> str | None:
    """What a link and the id that it names have in common."""
    text = name if type(name) is str and name.isascii() else as_id(name)
    return text[:-2] if text and text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def key(value: Any) -> str | None:
    """The same for equal values, and None for a missing or empty one."""
    if not isinstance(value, str | int | float | list | dict | None):
        value = _plain(value)
    if isinstance(value := _unprinted(value), str):
        return _TRUTHS.get(value) or id_key(_TIME.sub(r"\1T", value)) or None
    text = _encode_sorted(int(value) if isinstance(value, float) and value.is_integer() else value)
    return None if text in ("null", "[]", "NaN") else text


def hashes(keys: Sequence[str | None]) -> Array:
    """0 stands for no key. Validation sets follow from these, so they must never change."""
    found = (xxhash.xxh3_64_intdigest(key.encode()) if key else 0 for key in keys)
    return np.fromiter(found, np.uint64, len(keys))


def numbers(values: Sequence[Any]) -> Array:
    """Equal values get equal numbers; a missing or empty one gets -1."""
    known: dict[str | None, int] = {None: -1}
    return np.array([known.setdefault(key(value), len(known)) for value in values], np.int64)


def ranks(values: Sequence[Any]) -> Array:
    """Each one's place: numbers by value, then text, lists, and no value. Equal ones stay in order."""

    def place(value: Any) -> tuple[int, Any]:
        if (text := key(value)) is None:
            return 3, 0
        return (0, Decimal(text)) if _NUMBER.fullmatch(text) else (1, text)

    places = [
        (2, list(map(place, value))) if value and isinstance(value, list) else place(value)
        for value in map(_unprinted, values)
    ]
    return np.argsort(sorted(range(len(places)), key=places.__getitem__))


def listed(value: Any) -> Sequence[Any]:
    """The items of a list, also of one that is text. Any other value is one item."""
    value = _unprinted(value.tolist() if isinstance(value, np.ndarray) else value)
    return value if isinstance(value, list | tuple) else [value]


def linked_ids(links: Any, own: str | None) -> list[str]:
    """The other documents that a value names."""
    own = id_key(own)
    return [name for name in dict.fromkeys(map(id_key, listed(links))) if name and name != own]


def link_pairs(links: Sequence[Any], ids: Sequence[str | None]) -> tuple[Array, Array]:
    """The rows that link, and the rows that they link to. Of equal ids, the first is meant."""
    row_of = {id_key(name): row for row, name in reversed(list(enumerate(ids)))}
    pairs = (
        (row, row_of[name])
        for row, value in enumerate(links)
        for name in linked_ids(value, ids[row])
        if name in row_of
    )
    sources, targets = np.fromiter(pairs, (np.int64, 2)).T
    return sources, targets


def _unprinted(value: Any) -> Any:
    """The list that a text spells, or else the value itself: an id may start with a bracket too."""
    if not (isinstance(value, str) and value.startswith("[")):
        return value
    try:
        return _decode(value)
    except (ValueError, RecursionError):
        items = _ITEM.findall(value) if _PRINTED_LIST.fullmatch(value) else None
    try:
        return value if items is None else list(map(ast.literal_eval, items))
    except (ValueError, SyntaxError):
        return value
