"""What the values of record fields say: which are equal, and which documents they link to."""

import ast
import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._protocol import Array

_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


def value_key(value: Any) -> str | None:
    """The same for equal values; None for a missing or empty one."""
    key = _as_json(_whole(value))
    return None if key in ("null", '""', "[]", "NaN") else key


def value_numbers(values: Sequence[Any]) -> Array:
    """Equal values get equal numbers; a missing or empty one gets -1."""
    numbers: dict[str | None, int] = {None: -1}
    return np.array([numbers.setdefault(value_key(v), len(numbers)) for v in values], np.int64)


def linked_ids(value: Any, own: str | None) -> list[str]:
    """The other documents that a value names: one id, a list, or a list as text."""
    if isinstance(value, str) and value.startswith("["):
        value = _as_list(value)
    names = value if isinstance(value, list | tuple | np.ndarray) else [value]
    found = dict.fromkeys(plain_id(name) for name in names if name == name)  # NaN is a gap
    return [name for name in found if name and name != plain_id(own)]


def plain_id(name: Any) -> str | None:
    if name is None:
        return None
    text = str(name)
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def _as_list(text: str) -> Any:
    """JSON, or as pandas writes a list into CSV. An id may start with a bracket too."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return parse(text)
    return text


def link_pairs(links: Sequence[Any], ids: Sequence[str | None]) -> tuple[Array, Array]:
    """The rows that link, and the rows that they link to. Of equal ids, the first is meant."""
    row_of = {plain_id(name): row for row, name in reversed(list(enumerate(ids)))}
    pairs = (
        (row, row_of[name])
        for row, value in enumerate(links)
        for name in linked_ids(value, ids[row])
        if name in row_of
    )
    sources, targets = np.fromiter(pairs, (np.int64, 2)).T
    return sources, targets


def _whole(value: Any) -> Any:
    """pandas writes 5 as 5.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
