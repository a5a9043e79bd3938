"""Copies inputs that can be read only once to disk ("spools" them), where they are ordinary files.

Such inputs are Python iterables, standard input, pipes, HTTP downloads, and whatever Hugging Face's
`datasets.load_dataset` opens. This module also lists the files of a `save_to_disk` folder.
"""

import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from defrag.folder.manifest import SkippedFile
from defrag.read.files import InputFile
from defrag.read.json_files import MAX_DEPTH, JsonLines, is_too_deep, parse_json
from defrag.read.listing import Listing, locate
from defrag.read.record_layout import CHAT_FIELDS
from defrag.read.records import RecordBlock
from defrag.read.sources import PYTHON_INPUT_NAME, InputFormat, ReadContext, Source
from defrag.read.splits import ALL_SPLITS, choose_declared_split, describe_other_split
from defrag.read.table_files import Arrow
from defrag.support.errors import DefragError, first_line, import_extra, redact_url
from defrag.support.files import compute_checksum, open_atomic
from defrag.support.stores import call_over_network

# A `Dataset` is copied in batches of this many rows. Larger batches need more memory.
_DATASET_BATCH_ROWS = 1000
# A chat template would take a null within these fields for a value.
_CONVERSATION_FIELDS = {*CHAT_FIELDS, "prompt", "completion", "tools", "chat_template_kwargs"}
_ORJSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE


def spool_records(
    records: Any, path: Path, limit: int | None, name: str = PYTHON_INPUT_NAME
) -> Source:
    """Write at most `limit` texts, records or token lists to `path`, and return a source of them.

    A `datasets.Dataset` is written as Arrow where possible, and anything else as JSON lines.
    """
    check_is_record_iterable(records)
    if _can_copy_as_arrow(records):
        with open_atomic(path) as file:
            _write_dataset(records, file, limit)
        return Arrow(_describe_copy(path, name))
    from_table = is_hugging_face_dataset(records)
    with open_atomic(path) as file:
        for item in itertools.islice(records, limit):
            file.write(_to_json_line(_to_record(item, from_table)))
    return JsonLines(_describe_copy(path, name))


def spool_stream(stream: BinaryIO, path: Path, name: str) -> InputFile:
    """Copy a stream to `path`, and return the copy as a file that messages call `name`."""
    with open_atomic(path) as file:
        shutil.copyfileobj(stream, file, 1 << 20)
    return _describe_copy(path, name)


def download(url: str, path: Path) -> InputFile:
    """Copy a whole HTTP resource to `path`, since many servers cannot send from an offset."""
    import http.client
    import urllib.request

    def attempt_download() -> None:
        try:  # urlretrieve has no time-out, and would wait for ever
            with urllib.request.urlopen(url, timeout=120) as response, open_atomic(path) as file:
                shutil.copyfileobj(response, file)
                if response.length:  # the bytes that were promised and have not come
                    raise ConnectionError("the download was cut off")
        except http.client.HTTPException as error:
            raise ConnectionError(type(error).__name__) from error

    call_over_network(attempt_download, redact_url(url))
    return _describe_copy(path, redact_url(url))


def make_block_from_items(
    items: list[Any], first_line_number: int, from_table: bool = False
) -> RecordBlock:
    """Return the block that spooling these items and reading them back would give, without a file.

    The items are numbered from `first_line_number`. `from_table` says that they are rows of a
    table, which has padded their conversations with nulls.
    """
    json_lines = [_to_json_line(_to_record(item, from_table)) for item in items]
    return RecordBlock(
        records=list(map(parse_json, json_lines)),
        files=PYTHON_INPUT_NAME,
        lines=range(first_line_number, first_line_number + len(json_lines)),
        input_bytes=0,
        size=sum(map(len, json_lines)),
    )


def list_saved_dataset(folder: str, wanted_split: str | None) -> Listing:
    """List the data files of a `save_to_disk` folder. Of several splits, only one is listed."""
    listing = Listing(folder, [], [locate(folder)])
    dictionary_path = Path(folder, "dataset_dict.json")
    try:
        if not dictionary_path.exists():
            own_split = _add_saved_files(listing, Path(folder))
            listing.is_split_chosen = wanted_split is not None and wanted_split == own_split
            return listing
        splits = json.loads(dictionary_path.read_bytes())["splits"]
        chosen = splits
        if wanted_split != ALL_SPLITS or ALL_SPLITS in splits:
            chosen = [choose_declared_split(folder, splits, wanted_split)]
        for split in splits:
            if split in chosen:
                _add_saved_files(listing, Path(folder, split))
            else:
                name = os.path.join(folder, split)
                listing.skipped.append(SkippedFile(name=name, reason=describe_other_split(split)))
    except DefragError:  # it is a ValueError too, and already has its message
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DefragError(
            f"{folder}: The folder has a state.json or a dataset_dict.json, but not one that the "
            "datasets library wrote with save_to_disk. To read its files as they are, name their "
            "format with --format."
        ) from error
    listing.is_split_chosen = True
    return listing


def _add_saved_files(listing: Listing, folder: Path) -> object:
    """Add the files that a folder's state.json lists, and return the split that it states, if any.

    Other files beside them may be caches of `map`.
    """
    state = json.loads((folder / "state.json").read_bytes())
    data_names = [Path(entry["filename"]).name for entry in state["_data_files"]]
    listing.files += [InputFile.local(str(folder / name)) for name in data_names]
    for name in sorted(set(os.listdir(folder)).difference(data_names)):
        reason = "not a data file of the saved data set"
        listing.skipped.append(SkippedFile(name=str(folder / name), reason=reason))
    return state.get("_split")


def check_is_record_iterable(records: Any) -> None:
    """Refuse an input that is not iterable, or that would yield its keys or bytes and not records."""
    is_data_frame = hasattr(records, "iloc")
    if is_data_frame or isinstance(records, Mapping | bytes) or not isinstance(records, Iterable):
        expected = "a path, or an iterable of texts, records or token lists"
        raise DefragError(f"The input must be {expected}, not {type(records).__name__}.")


def is_hugging_face_dataset(records: Any) -> bool:
    """Return whether this object is from the `datasets` library, without importing that."""
    return type(records).__module__.startswith("datasets.")


def _spool_hub_dataset(name: str, context: ReadContext, path: Path) -> Source:
    """Stream one split of a data set through `datasets.load_dataset` into a copy at `path`."""
    datasets = import_extra("datasets", "torch")
    options = context.options
    try:
        splits = datasets.load_dataset(name, options["subset"], streaming=True)
    except (OSError, ValueError) as error:
        raise DefragError(
            f"{name}: The library datasets cannot open it ({first_line(error)}). Check the "
            "dataset's name and --subset, and that you have access to it."
        ) from error
    chosen = choose_declared_split(name, list(splits), options["split"])
    for split in splits:
        if split != chosen:
            reason = describe_other_split(split)
            context.skipped_files.append(SkippedFile(name=f"{name}::{split}", reason=reason))
    records = splits[chosen]
    try:
        return spool_records(records, path, options["limit"], name)
    except (
        pa.ArrowException,
        datasets.exceptions.DatasetsError,
        datasets.table.CastError,
    ) as error:
        raise DefragError(
            f"{name}: The library datasets cannot read it ({first_line(error)})."
        ) from error


DATASET = InputFormat("dataset", fetch=_spool_hub_dataset)


def _can_copy_as_arrow(records: Any) -> bool:
    """Return whether this is a `Dataset` without a transform, which runs only as rows are read."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(records, datasets.Dataset):
        return False
    return bool(records.format["type"] != "custom")


def _write_dataset(dataset: Any, file: Any, limit: int | None) -> None:
    """Write a `Dataset` as an Arrow stream. Its own batches follow any slicing or shuffling."""
    if limit is not None and limit < len(dataset):
        dataset = dataset.select(range(limit))
    if not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns(dataset.format["columns"])
    with pa.ipc.new_stream(file, dataset.data.schema) as writer:
        for table in dataset.with_format("arrow").iter(_DATASET_BATCH_ROWS):
            writer.write_table(table)


def _describe_copy(path: Path, name: str) -> InputFile:
    """Describe a spooled file. It is new in each run, so its checksum is its version."""
    details = compute_checksum(path)
    return InputFile(
        path=str(path.absolute()),
        name=name,
        size=details["bytes"],
        version=details["xxh3_128"],
        is_copy=True,
    )


def _to_record(item: Any, from_table: bool) -> dict[Any, Any]:
    """Turn a mapping, a text or a list of token ids into a record.

    A table gives every message of a conversation every key, and fills the gaps with nulls. If the
    item is `from_table`, those nulls are removed.
    """
    if isinstance(item, Mapping):
        record = dict(item.items())
        if from_table:
            for name in _CONVERSATION_FIELDS.intersection(record):
                record[name] = _drop_nulls(record[name])
        return record
    if isinstance(item, str) or item is None:
        return {"text": item}
    if isinstance(item, Path):
        raise DefragError(
            f"{item}: This path is among records or texts. To read files, pass a list that holds "
            "only paths."
        )
    return {"input_ids": item}


def _drop_nulls(value: Any) -> Any:
    """Return a copy of a value without the keys that map to None, at any depth."""
    if isinstance(value, dict):
        return {key: _drop_nulls(member) for key, member in value.items() if member is not None}
    if isinstance(value, list):
        return list(map(_drop_nulls, value))
    return value


def _to_json_line(record: Any) -> bytes:
    """Serialise a record with orjson, or with the slower standard library where orjson cannot."""
    try:
        return orjson.dumps(record, default=_to_json_value, option=_ORJSON_OPTIONS)
    except orjson.JSONEncodeError:  # a lone surrogate, a very large integer, or deep nesting
        if is_too_deep(record):
            # The reader refuses this stand-in as too deep, as it would the record itself.
            return b"[" * 2 * MAX_DEPTH + b"]" * 2 * MAX_DEPTH + b"\n"
    try:
        return json.dumps(record, default=_to_json_value).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise DefragError(
            f"A record cannot be written as JSON ({error}). Convert its keys and values to types "
            "that JSON has."
        ) from error


def _to_json_value(value: Any) -> Any:
    """Convert a value that JSON has no type for. An unknown object becomes a note of its type."""
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        is_valid_utf8 = text.encode() == value
        if is_valid_utf8:
            return text
    return {"python object": type(value).__name__}
