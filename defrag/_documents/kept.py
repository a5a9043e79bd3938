"""Kept fields. They are stored as JSON text, and each has one type over a whole folder."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from retrievers._shared.values import FieldType as FieldType
from retrievers._shared.values import common_type, restored

from .._support.errors import DefragError
from .fields import KEPT

PREFIX = f"{KEPT}:"  # of their columns
# What samples and rows hold already, or what a trainer would take for something else.
_TAKEN = (
    "input_ids labels targets position_ids attention_mask seq_lengths doc_ids doc_lengths docs chunk "
    "fragment_lens fragment_groups epoch corpus_idx source_name completion_mask assistant_masks"
)


def refuse_taken(names: Iterable[str]) -> None:
    for name in set(names) & set(_TAKEN.split()):
        raise DefragError(f"--keep-field {name}: samples use that name; rename the field")


def merged(several: Iterable[Mapping[str, FieldType | None]]) -> dict[str, FieldType | None]:
    found: dict[str, FieldType | None] = {}
    for types in several:
        found |= {name: common_type([found.get(name), kind]) for name, kind in types.items()}
    return found


def decoded(table: Any) -> dict[str, list[Any]]:
    """The kept fields of some rows of a spans file."""
    return {
        name.removeprefix(PREFIX): restored(table[name].to_pylist())
        for name in table.column_names
        if name.startswith(PREFIX)
    }


def typed(values: list[Any], kind: FieldType | None) -> Any:
    """As an Arrow array. Lists, objects and mixed types are JSON text."""
    if kind == "json":
        values = [None if value is None else json.dumps(value) for value in values]
    elif kind == "float":
        values = [None if value is None else float(value) for value in values]
    elif kind == "string":
        values = [value and value.encode(errors="backslashreplace") for value in values]
    plain = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64()}
    return pa.array(values, plain.get(kind or "", pa.string()))
