"""Hugging Face data sets: whatever `datasets.load_dataset` opens, and `save_to_disk` folders."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from ..._support.errors import DefragError, first_line, require
from .. import spool
from ..layouts import ALL_SPLITS
from ..source import InputFormat, Reading, Source
from ..streams import File


def _from_hub(name: str, reading: Reading, path: Path) -> Source:
    datasets, options = require("datasets", "torch"), reading.options
    try:
        splits = datasets.load_dataset(name, options["subset"], streaming=True)
    except (OSError, ValueError) as error:
        raise DefragError(f"{name}: datasets cannot open it ({first_line(error)})") from error
    records = splits[_chosen_split(name, list(splits), options["split"])]
    faults = pa.ArrowException, datasets.exceptions.DatasetsError, datasets.table.CastError
    try:
        return spool.from_python(records, path, options["limit"], name)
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
