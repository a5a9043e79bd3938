"""Inputs that can be read only once are first copied to disk; from there on they are files."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import orjson

from .._errors import DefragError
from .._files import atomic, describe_file
from .lines import JsonLines, parse_json
from .rows import Rows, Source
from .streams import File


def spool_records(records: Any, folder: Path) -> Source:
    if not isinstance(records, Iterable) or isinstance(records, Mapping | bytes):
        raise DefragError(
            "the input must be a path, or an iterable of texts, records or token lists, "
            f"not {type(records).__name__}"
        )
    path = folder / "records.jsonl"
    with atomic(path) as file:
        for record in records:
            file.write(_json_line(_as_record(record)))
    return JsonLines(spooled_file(path, "<input>"))


def record_rows(items: list[Any], first: int) -> Rows:
    """The block that spooling these items would give."""
    lines = [_json_line(_as_record(item)) for item in items]
    numbers = range(first, first + len(lines))
    return Rows(list(map(parse_json, lines)), "<input>", numbers, 0, sum(map(len, lines)))


def _as_record(item: Any) -> Any:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, str) or item is None:
        return {"text": item}
    if isinstance(item, Path):
        raise DefragError(f"{item}: give paths as a list of their own, not among records")
    return {"input_ids": item}


def spooled_file(path: Path, name: str) -> File:
    # The copy is new at each run, so its content stands in for its date.
    found = describe_file(path)
    return File(str(path), name, found["bytes"], found["xxh3_128"])


def _json_line(record: Any) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
    try:
        return orjson.dumps(record, default=_plain, option=options)
    except orjson.JSONEncodeError:  # half an emoji, or a very large number
        return json.dumps(record, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    return {"python object": type(value).__name__}
