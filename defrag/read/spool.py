"""Inputs that can be read only once are first copied to disk; from there on they are files.

Hugging Face data sets: whatever `datasets.load_dataset` opens, and `save_to_disk` folders.
"""

import itertools
import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from defrag.read.files import File
from defrag.read.json_files import MAX_DEPTH, JsonLines, is_too_deep, parse_json
from defrag.read.listing import ALL_SPLITS
from defrag.read.record_layout import CHAT_FIELDS
from defrag.read.records import Rows
from defrag.read.sources import InputFormat, Reading, Source
from defrag.read.table_files import Arrow
from defrag.support.errors import DefragError, first_line, require
from defrag.support.files import atomic, describe_file
from defrag.support.stores import over_network, public_name

_BATCH_ROWS = 1000
_CONVERSATION = {*CHAT_FIELDS, "prompt", "completion", "tools", "chat_template_kwargs"}


def refuse_unless_records(records: Any) -> None:
    """A mapping or a data frame would give its keys."""
    keyed = isinstance(records, Mapping) or hasattr(records, "iloc")
    if keyed or isinstance(records, bytes) or not isinstance(records, Iterable):
        wanted = "a path, or an iterable of texts, records or token lists"
        raise DefragError(f"the input must be {wanted}, not {type(records).__name__}")


def from_python(records: Any, path: Path, limit: int | None, name: str = "<input>") -> Source:
    refuse_unless_records(records)
    datasets = sys.modules.get("datasets")
    with atomic(path) as file:
        is_dataset = datasets and isinstance(records, datasets.Dataset)
        # A transform runs only as rows are asked for.
        if as_table := is_dataset and records.format["type"] != "custom":
            _write_dataset(records, file, limit)
        else:
            for record in itertools.islice(records, limit):
                file.write(_json_line(_as_record(record, is_from_table(records))))
    return (Arrow if as_table else JsonLines)(_spooled(path, name))


def from_stream(stream: BinaryIO, path: Path, name: str) -> File:
    with atomic(path) as file:
        shutil.copyfileobj(stream, file, 1 << 20)
    return _spooled(path, name)


def download(url: str, path: Path) -> File:
    """Many servers cannot read from an offset, so the file is fetched whole."""
    import http.client
    import urllib.request

    def fetch() -> None:
        try:  # urlretrieve has no time-out, and would wait for ever
            with urllib.request.urlopen(url, timeout=120) as response, atomic(path) as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise ConnectionError("the download was cut off")
        except http.client.HTTPException as error:
            raise ConnectionError(type(error).__name__) from error

    over_network(fetch, public_name(url))
    return _spooled(path, public_name(url))


def _write_dataset(dataset: Any, file: Any, limit: int | None) -> None:
    """Through its own batches, which follow any slicing or shuffling."""
    if limit is not None and limit < len(dataset):
        dataset = dataset.select(range(limit))
    if not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns(dataset.format["columns"])
    with pa.ipc.new_stream(file, dataset.data.schema) as writer:
        for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(table)


def record_rows(items: list[Any], first: int, from_table: bool = False) -> Rows:
    """The block that spooling these items would give."""
    lines = [_json_line(_as_record(item, from_table)) for item in items]
    numbers = range(first, first + len(lines))
    return Rows(list(map(parse_json, lines)), "<input>", numbers, 0, sum(map(len, lines)))


def is_from_table(records: Any) -> bool:
    return type(records).__module__.startswith("datasets.")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_record(item: Any, from_table: bool) -> Any:
    """A table has given every object of a conversation every key, with nulls."""
    if isinstance(item, Mapping):
        padded = _CONVERSATION if from_table else ()
        return {k: _without_nulls(v) if k in padded else v for k, v in item.items()}
    if isinstance(item, str) or item is None:
        return {"text": item}
    if isinstance(item, Path):
        raise DefragError(f"{item}: give paths as a list of their own, not among records")
    return {"input_ids": item}


def _spooled(path: Path, name: str) -> File:
    # The copy is new at each run, so its content stands in for its date.
    found = describe_file(path)
    return File(str(path.absolute()), name, found["bytes"], found["xxh3_128"], is_copy=True)


def _json_line(record: Any) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
    try:
        return orjson.dumps(record, default=_plain, option=options)
    except orjson.JSONEncodeError:  # half an emoji, or a very large number
        if is_too_deep(record):  # a stand-in, which is then refused as such
            return b"[" * 2 * MAX_DEPTH + b"]" * 2 * MAX_DEPTH + b"\n"
    try:
        return json.dumps(record, default=_plain).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise DefragError(f"a record cannot be written as JSON ({error})") from error


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes) and (text := value.decode(errors="replace")).encode() == value:
        return text
    if isinstance(value, range | Decimal):
        return list(value) if isinstance(value, range) else str(value)
    return {"python object": type(value).__name__}


def _from_hub(name: str, reading: Reading, path: Path) -> Source:
    datasets, options = require("datasets", "torch"), reading.options
    try:
        splits = datasets.load_dataset(name, options["subset"], streaming=True)
    except (OSError, ValueError) as error:
        raise DefragError(f"{name}: datasets cannot open it ({first_line(error)})") from error
    records = splits[_chosen_split(name, list(splits), options["split"])]
    faults = pa.ArrowException, datasets.exceptions.DatasetsError, datasets.table.CastError
    try:
        return from_python(records, path, options["limit"], name)
    except faults as error:
        raise DefragError(f"{name}: datasets cannot read it ({first_line(error)})") from error


def saved_dataset(folder: Path, split: str | None) -> list[File]:
    """The files of a `save_to_disk` folder. Others beside them may be caches of `map`."""
    try:
        if (listing := folder / "dataset_dict.json").exists():
            splits = json.loads(listing.read_bytes())["splits"]
            if split == ALL_SPLITS and split not in splits:
                return [file for own in splits for file in saved_dataset(folder / own, None)]
            folder /= _chosen_split(str(folder), splits, split)
        entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
        names = [Path(entry["filename"]).name for entry in entries]
    except DefragError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        problem = "its state.json is not from save_to_disk; name a --format"
        raise DefragError(f"{folder}: {problem}") from error
    return [File.local(str(folder / name)) for name in names]


def _chosen_split(name: str, splits: Sequence[str], split: str | None) -> str:
    if split not in splits and (split or len(splits) != 1):
        raise DefragError(f"{name} has the splits {', '.join(splits)}; choose one with --split")
    return split or splits[0]


DATASET = InputFormat("dataset", fetch=_from_hub)
