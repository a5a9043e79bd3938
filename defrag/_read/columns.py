"""Pull fields out of a block of records."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from retrievers._shared.values import as_id

from .._documents.buffer import OWN_ID
from .._support import arrow
from .._support.errors import DefragError
from .rows import BadRecord, Rows

ID_FIELDS = ("id", "_id", "doc_id", "docid", "document_id")

NAME_THE_FIELD = "; --text-field names the one to pack"
MISSING: Any = object()


def lookup(record: Any, path: str) -> Any:
    """A field's value, in any letter case, with dots for nesting; MISSING if there is none."""
    if not isinstance(record, Mapping):
        return MISSING
    if path in record:
        return record[path]
    for name in record:
        if str(name).strip().lower() == path.lower():
            return record[name]
    outer, dot, inner = path.partition(".")
    return lookup(lookup(record, outer), inner) if dot else MISSING


def arrow_column(rows: Rows, path: str) -> Any:
    """A column of a table, or a member of one; otherwise None."""
    if isinstance(rows.records, list):
        return None
    found = lookup(dict(zip(rows.records.column_names, rows.records.columns, strict=True)), path)
    outer, _, member = path.rpartition(".")
    struct = arrow_column(rows, outer) if found is MISSING and outer else None
    if isinstance(struct, pa.StructArray):
        found = lookup(dict(zip(struct.type.names, struct.flatten(), strict=True)), member)
    return None if found is MISSING else arrow.whole(found)


def column(rows: Rows, path: str) -> list[Any]:
    """One field of every record. A BadRecord stands in where the field is missing."""
    records = rows.records
    if not isinstance(records, list):
        outer, _, inner = path.partition(".")
        if (found := arrow_column(rows, path)) is not None:
            return _to_python(found, rows)
        if (found := arrow_column(rows, outer)) is None:
            return [_missing(dict.fromkeys(records.column_names), path)] * len(records)
        records, path = [{} if value is None else value for value in _to_python(found, rows)], inner
    values = []
    for record in records:
        value = record.get(path, MISSING) if type(record) is dict else MISSING
        if value is MISSING and (value := lookup(record, path)) is MISSING:
            value = _missing(record, path)
        values.append(value)
    return values


def field_values(rows: Rows, path: str) -> list[Any]:
    """A field that records may lack: None stands in for it."""
    return [None if isinstance(value, BadRecord) else value for value in column(rows, path)]


def nested_values(rows: Rows, path: str) -> list[Any]:
    """As `field_values`, without the nulls by which a table gives every object every key."""
    if (found := arrow_column(rows, path)) is None:
        return field_values(rows, path)
    return _to_python(found, rows, without_nulls=True)


def present(rows: Rows, names: Sequence[str]) -> list[str]:
    """Those of these fields that some record has."""
    if isinstance(records := rows.records, list):
        keys = set[str]().union(*(record for record in records if isinstance(record, dict)))
    else:
        keys = records.column_names
    return list(picked(dict.fromkeys(keys), names))


def document_ids(rows: Rows, id_field: str | None) -> list[str | None]:
    """Each record's first id, of the usual fields unless one is named."""
    if rows.is_packed:
        return column(rows, OWN_ID)
    ids: list[str | None] = [None] * len(rows.lines)
    for name in reversed([id_field] if id_field else present(rows, ID_FIELDS)):
        pairs = zip(field_values(rows, name), ids, strict=True)
        ids = [other if (own := as_id(value)) is None else own for value, other in pairs]
    return ids


def absent_fields(wanted: Sequence[str], blocks: Iterable[Rows]) -> Sequence[str]:
    """Those in which no record has a value. Reads no further than it must."""
    for rows in blocks:
        if not (wanted := [n for n in wanted if all(v is None for v in field_values(rows, n))]):
            break
    return wanted


def refuse_absent(names: Iterable[str], packed: bool = False) -> None:
    for name in names:
        hint = "; a packed folder has only those of --keep-field" if packed else ""
        raise DefragError(f"no record has a value in the field {name!r}{hint}")


def record_at(rows: Rows, row: int, names: Sequence[str] | None = None) -> Any:
    """Of a table, only these fields."""
    if isinstance(rows.records, list):
        return rows.records[row]
    one, found = replace(rows, records=rows.records.slice(row, 1), lines=[rows.lines[row]]), {}
    for name in one.records.column_names if names is None else names:
        try:
            found[name] = column(one, name)[0]
        except DefragError as error:
            if names is not None:
                raise
            found[name] = str(error)  # it is only for the record of what was set aside
    return {name: value for name, value in found.items() if not isinstance(value, BadRecord)}


def is_among(path: str, names: Iterable[object]) -> bool:
    """Whether it names one of these fields, or something within one."""
    own_and_outer = path.lower(), path.lower().partition(".")[0]
    return any(str(name).lower() in own_and_outer for name in names)


def picked(record: Any, names: Sequence[str]) -> dict[str, Any]:
    """Those of these fields that a record has, under these names however it spells them."""
    return {name: value for name in names if (value := lookup(record, name)) is not MISSING}


def _to_python(values: Any, rows: Rows, without_nulls: bool = False) -> list[Any]:
    try:
        if without_nulls or "arrow.json" in str(values.type):
            return list(map(_converter(values.type, without_nulls), values.to_pylist()))
        return list(values.to_pylist())
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise DefragError(f"{rows.place(0)} or later: a value cannot be read ({error})") from error


def _converter(kind: Any, without_nulls: bool) -> Callable[[Any], Any]:
    """For values of this Arrow type: JSON text is parsed, at any depth."""
    if isinstance(kind, pa.JsonType):
        return lambda text: json.loads(text or "null")
    if pa.types.is_struct(kind):
        inner = {field.name: _converter(field.type, without_nulls) for field in kind}
        return lambda own: (
            own and {k: inner[k](v) for k, v in own.items() if v is not None or not without_nulls}
        )
    if pa.types.is_map(kind):
        item = _converter(kind.item_type, without_nulls)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if hasattr(kind, "value_field"):
        element = _converter(kind.value_type, without_nulls)
        return lambda values: values and list(map(element, values))
    return lambda value: value


def _missing(record: Any, path: str) -> BadRecord:
    if isinstance(record, BadRecord):
        return record
    if not isinstance(record, Mapping):
        return BadRecord(f"a record must be a JSON object, not {type(record).__name__}")
    names = ", ".join(f"{name!s:.40}" for name in list(record)[:12]) or "no fields"
    return BadRecord(f"no field {path!r} among {names}{NAME_THE_FIELD}")
