"""Find the field that holds a record's document, and pull fields out of a block."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import DefragError
from .._settings import Settings
from .rows import BadRecord, Rows

TOKEN_FIELDS = ("input_ids", "tokens", "token")
# "text" is obvious whatever stands beside it; the others only when they stand alone.
TEXT_FIELDS = ("text", "contents", "content", "body", "document", "raw_content", "code", "article")
ID_FIELDS = ("id", "_id", "doc_id", "docid", "document_id")

MISSING: Any = object()


@dataclass(frozen=True)
class Layout:
    """What kind of document a block holds, and in which fields."""

    kind: str
    fields: tuple[str, ...]
    id_field: str | None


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


def column(rows: Rows, path: str) -> list[Any]:
    """One field of every record. A BadRecord stands in where the field is missing."""
    values = []
    for record in rows.records:
        value = record.get(path, MISSING) if type(record) is dict else MISSING
        if value is MISSING and (value := lookup(record, path)) is MISSING:
            value = _missing(record, f"no field {path!r}")
        values.append(value)
    return values


def find_layout(rows: Rows, settings: Settings) -> Layout:
    """The first record with something in it decides."""
    for row, record in enumerate(rows.records):
        if found := _kind_and_fields(record, settings):
            ids = [settings.id_field] if settings.id_field else _present(record, ID_FIELDS)
            return Layout(*found, ids[0] if ids else None)
        if isinstance(record, Mapping) and not settings.text_field:
            if len(names := _present(record, TEXT_FIELDS)) > 1 and "text" not in names:
                problem = f"both {names[0]!r} and {names[1]!r} could be the text"
                raise DefragError(f"{rows.place(row)}: {problem}; choose with --text-field")
            if not _present(record, TOKEN_FIELDS + TEXT_FIELDS):
                cause = _missing(record, "no text field").cause
                raise DefragError(f"{rows.place(row)}: {cause}; name one with --text-field")
    # Every record is empty or bad.
    empty = [n for r in rows.records[:1] for n in _present(r, TEXT_FIELDS + TOKEN_FIELDS)]
    return Layout("text", (settings.text_field or (*empty, "text")[0],), None)


def _kind_and_fields(record: Any, settings: Settings) -> tuple[str, tuple[str, ...]] | None:
    if named := settings.text_field:
        value = lookup(record, named)
        if value is MISSING or value is None:
            return None
        return "tokens" if isinstance(value, list) else "text", (named,)
    texts = _present(record, TEXT_FIELDS)
    for name in _present(record, TOKEN_FIELDS):
        value = lookup(record, name)
        # Beside a text, "tokens" may also be a count, or the words.
        if value is not None and (not texts or _holds_numbers(value)):
            return "tokens", (name,)
    if (len(texts) == 1 or "text" in texts) and lookup(record, texts[0]) is not None:
        return "text", (texts[0],)
    return None


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], int | float)


def _present(record: Any, names: Sequence[str]) -> list[str]:
    return [name for name in names if lookup(record, name) is not MISSING]


def _missing(record: Any, cause: str) -> BadRecord:
    if isinstance(record, BadRecord):
        return record
    if not isinstance(record, Mapping):
        return BadRecord(f"a record must be a JSON object, not {type(record).__name__}")
    return BadRecord(f"{cause} among {', '.join(map(str, list(record)[:12])) or 'no fields'}")


def field_values(rows: Rows, path: str) -> list[Any]:
    """A field that records may lack: None stands in for it."""
    return [None if isinstance(value, BadRecord) else value for value in column(rows, path)]


def document_ids(rows: Rows, layout: Layout) -> list[str | None]:
    if not layout.id_field:
        return [None] * len(rows.lines)
    return [None if value is None else str(value) for value in field_values(rows, layout.id_field)]


def refuse_absent(wanted: Iterable[str], found: Container[str]) -> None:
    for name in wanted:
        if name not in found:
            raise DefragError(f"no record has a value in the field {name!r}")
