"""How the values of record fields are stored, compared, hashed and ordered.

Retrievers that read fields use these rules, and so do defrag's filters, splits and mixes.

One value looks different in different file formats: CSV holds everything as text, and pandas writes
5 as 5.0 in a column that has gaps. So values are compared by their canonical key, which is the text
that they would be saved as.
"""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import xxhash

from retrievers.kernels import Array

FieldType = Literal["bool", "int", "float", "string", "json"]

MAX_ID_CHARACTERS = 4096
_MAX_VALUE_BYTES = 4 << 20
_MAX_KEPT_VALUE_BYTES = 32 << 10  # This is lower, because a kept value is stored with every span.

_FIELD_TYPES: dict[type, FieldType] = {bool: "bool", int: "int", float: "float", str: "string"}
_BOOLEAN_KEYS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_JSON_CONSTANTS = {"NaN": None, "Infinity": np.inf, "-Infinity": -np.inf}
# Tables print a space between the date and the time, where JSON has a T.
_DATE_BEFORE_TIME = re.compile(r"^(\d{4}-\d\d-\d\d) (?=\d\d:\d\d)")
_NUMBER = re.compile(r"\s*[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?|Infinity|inf)\s*")
# These match a list as Python or numpy prints it. numpy leaves out the commas, and replaces most of
# a long list by "...".
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST_ITEM = re.compile(rf"{_QUOTED}|-?\d[\d.]*+(?:e[-+]\d+)?|None|\.\.\.")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM.pattern})(?:[,\s]++|(?=\])))*+\]")

# The order in which `rank_values` puts the different sorts of values.
_NUMBERS, _TEXTS, _LISTS, _MISSING = range(4)


class FieldValueError(ValueError):
    """A field's value cannot be stored. The message is worded to follow the field's name."""


# Storing values


def _to_json_type(value: Any) -> Any:
    """Convert a value that JSON has no type for, such as bytes, a numpy value or a date."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


_encode_json = json.JSONEncoder(default=_to_json_type).encode
_encode_sorted_json = json.JSONEncoder(default=_to_json_type, sort_keys=True).encode
_decode_json = json.JSONDecoder(parse_constant=_JSON_CONSTANTS.get).decode


def encode_value(value: Any, max_bytes: int = _MAX_VALUE_BYTES) -> str:
    """Return a value as JSON text, or raise `FieldValueError` if that is too long."""
    text = _encode_json(value)
    if len(text) > max_bytes:
        raise FieldValueError(f"is over the limit of {max_bytes >> 10:,} KB.")
    return text


def encode_constraint_value(value: Any) -> str:
    """Encode the value of a field that groups documents. A list that numpy shortened is an error."""
    if isinstance(value, str) and "..." in value and Ellipsis in to_list(value):
        raise FieldValueError(
            "is a list that was saved with '...' in place of most of its items. Save the list as "
            "JSON."
        )
    return encode_value(value)


def encode_kept_value(value: Any) -> str:
    """Encode the value of a field that is kept in the packed folder, which has a lower size limit."""
    return encode_value(value, _MAX_KEPT_VALUE_BYTES)


def encode_vector(value: Any) -> bytes | None:
    """Return an embedding as float32 bytes, or None if it is missing.

    An embedding may also be given as text, with commas or spaces between its numbers.
    """
    if isinstance(value, str):
        numbers = value.strip().strip("[](){}").replace(",", " ").split()
        value = numbers or None
    is_nan = isinstance(value, float) and value != value
    if value is None or is_nan:
        return None
    try:
        return np.array(to_list(value), np.float32).tobytes()
    except (TypeError, ValueError, OverflowError) as error:
        raise FieldValueError("must be a vector of numbers.") from error


def decode_values(texts: Iterable[str | None]) -> list[Any]:
    """Decode values from their JSON texts. NaN becomes None, because tables mark gaps with NaN."""
    joined = ",".join(text or "null" for text in texts)
    return list(_decode_json(f"[{joined}]"))


def infer_type(values: Iterable[Any]) -> FieldType | None:
    """Return the type of a field that has these decoded values, or None if all are missing."""
    present = [value for value in values if value is not None]
    exceeds_int64 = any(type(value) is int and abs(value) >= 1 << 63 for value in present)
    if exceeds_int64:
        return "json"
    python_types = set(map(type, present))
    return merge_types(_FIELD_TYPES.get(python_type, "json") for python_type in python_types)


def merge_types(types: Iterable[FieldType | None]) -> FieldType | None:
    """Return the narrowest type that holds values of all these types. None stands for no values."""
    distinct = set(types) - {None}
    if not distinct:
        return None
    if len(distinct) == 1:
        return distinct.pop()
    if distinct == {"int", "float"}:
        return "float"
    return "json"


# Comparing values


def canonicalize(value: Any) -> str | None:
    """Return a value's canonical key: text that is the same however the value was saved.

    For example, 5, 5.0 and "5" have one key. A missing or empty value has the key None.
    """
    if not isinstance(value, str | int | float | list | dict | None):
        value = _to_json_type(value)
    value = _parse_printed_list(value)
    if isinstance(value, str):
        if value in _BOOLEAN_KEYS:
            return _BOOLEAN_KEYS[value]
        text = _DATE_BEFORE_TIME.sub(r"\1T", value)
        return canonicalize_id(text) or None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = _encode_sorted_json(value)
    if text in ("null", "[]", "NaN"):
        return None
    return text


def hash_keys(keys: Sequence[str | None]) -> Array:
    """Return a 64-bit hash of each canonical key, or 0 for a missing key.

    Validation splits follow from these hashes, so they must never change.
    """
    hashes = (xxhash.xxh3_64_intdigest(key.encode()) if key else 0 for key in keys)
    return np.fromiter(hashes, np.uint64, len(keys))


def factorize(values: Sequence[Any]) -> Array:
    """Number the distinct values from 1, in order of appearance. A missing or empty one gets -1."""
    code_by_key: dict[str | None, int] = {None: -1}
    codes = [code_by_key.setdefault(canonicalize(value), len(code_by_key)) for value in values]
    return np.array(codes, np.int64)


def rank_values(values: Sequence[Any]) -> Array:
    """Return each value's position in a stable sort: numbers, then texts, lists and missing values."""
    sort_keys: list[tuple[int, Any]] = []
    for value in map(_parse_printed_list, values):
        if isinstance(value, list) and len(value) > 0:
            sort_keys.append((_LISTS, [_make_sort_key(item) for item in value]))
        else:
            sort_keys.append(_make_sort_key(value))
    order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    return np.argsort(order)


def _make_sort_key(value: Any) -> tuple[int, Any]:
    """Return the sort key of a single value. Text that spells a number is sorted as that number."""
    key = canonicalize(value)
    if key is None:
        return _MISSING, 0
    if _NUMBER.fullmatch(key):
        return _NUMBERS, Decimal(key)
    return _TEXTS, key


# Lists


def to_list(value: Any) -> Sequence[Any]:
    """Return the items of a list, also of one that was saved as text. Any other value is one item."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    value = _parse_printed_list(value)
    if isinstance(value, list | tuple):
        return value
    return [value]


def _parse_printed_list(value: Any) -> Any:
    """Return the list that a text spells in the notation of JSON, Python or numpy.

    Any other value is returned as it is. That is no error, since an id may start with a bracket too.
    """
    if not (isinstance(value, str) and value.startswith("[")):
        return value
    try:
        return _decode_json(value)
    except (ValueError, RecursionError):
        pass
    if not _PRINTED_LIST.fullmatch(value):
        return value
    try:
        return [ast.literal_eval(item) for item in _LIST_ITEM.findall(value)]
    except (ValueError, SyntaxError):
        return value


# Ids and links


def to_id(value: Any) -> str | None:
    """Return a document's id as text, exactly as it was written, or None if it is None or NaN."""
    if value is None or value != value:
        return None
    text = str(_to_json_type(value))
    return text.encode(errors="backslashreplace").decode()  # This escapes lone surrogates.


def canonicalize_id(value: Any) -> str | None:
    """Return the text by which a link is matched to an id. A whole number loses a trailing ".0"."""
    is_plain_text = type(value) is str and value.isascii()
    text = value if is_plain_text else to_id(value)
    if text and text.endswith(".0") and text[:-2].lstrip("-").isdecimal():
        return text[:-2]
    return text


def list_linked_ids(links: Any, document_id: str | None) -> list[str]:
    """Return the distinct canonical ids in a document's link field, except the document's own id."""
    document_id = canonicalize_id(document_id)
    distinct_ids = dict.fromkeys(map(canonicalize_id, to_list(links)))
    return [linked_id for linked_id in distinct_ids if linked_id and linked_id != document_id]


def resolve_links(links: Sequence[Any], ids: Sequence[str | None]) -> tuple[Array, Array]:
    """Return the source row and the target row of every link, given each row's link field and id.

    A link to an unknown id is dropped. If several rows have one id, a link leads to the first.
    """
    row_by_id: dict[str | None, int] = {}
    for row, document_id in enumerate(ids):
        row_by_id.setdefault(canonicalize_id(document_id), row)
    pairs = (
        (row, row_by_id[linked_id])
        for row, row_links in enumerate(links)
        for linked_id in list_linked_ids(row_links, ids[row])
        if linked_id in row_by_id
    )
    sources, targets = np.fromiter(pairs, (np.int64, 2)).T
    return sources, targets
