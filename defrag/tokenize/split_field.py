"""This module reads the field `split`, with which a record says that it is for training or held out.

--split selects records by that field, as it selects files by their names. Without --split nothing
is left out here: the values are only counted, and input_checks.py stops a run that mixes splits.
"""

from typing import Any

import numpy as np

from defrag.read.records import RecordBlock
from defrag.read.splits import SPLIT_FIELD, TRAIN, infer_split
from defrag.support.arrays import Array
from defrag.tokenize import signs
from defrag.tokenize.signs import Signs
from retrievers.values import canonicalize


def find_other_splits(rows: RecordBlock, wanted: str) -> Array:
    """Return which records name a split other than the `wanted` one. A record may name none."""
    wanted = wanted.strip().lower()
    is_other = np.zeros(len(rows.lines), bool)
    for name, named_rows in _group_rows_by_split(rows).items():
        if _is_same_split(name, wanted):
            continue
        # In a file that --split chose by its path, the field may mean something else, such as a fold.
        is_rival = infer_split(name) not in (None, infer_split(wanted))
        files = {rows.file_of(row) for row in named_rows}
        chosen_files = {file for file in files if not is_rival and _path_names(file, wanted)}
        is_other[named_rows] = [rows.file_of(row) not in chosen_files for row in named_rows]
    return is_other


def note_splits(rows: RecordBlock, has_tokens: Array) -> Signs:
    """Return the signs of the splits that a block's documents name."""
    rows_by_sign: Signs = {}
    for name, named_rows in _group_rows_by_split(rows).items():
        documents = [row for row in named_rows if has_tokens[row]]
        rows_by_sign.setdefault(signs.HAS_SPLIT, []).extend(documents)
        split = infer_split(name)
        if split is not None:
            rows_by_sign.setdefault(signs.USUAL_SPLIT, []).extend(named_rows)
        if split not in (None, TRAIN):
            rows_by_sign.setdefault(signs.HELD_OUT_SPLIT + split, []).extend(documents)
    return rows_by_sign


def _group_rows_by_split(rows: RecordBlock) -> dict[str, list[int]]:
    """Map each value of the field, as lower-case text, to the rows that have it."""
    rows_by_value: dict[Any, list[int]] = {}
    for row, value in enumerate(rows.field_values(SPLIT_FIELD)):
        if isinstance(value, str | bytes | int | float):  # A list or an object names no split.
            rows_by_value.setdefault(value, []).append(row)
    rows_by_name: dict[str, list[int]] = {}
    for value, value_rows in rows_by_value.items():
        text = value.decode(errors="replace") if isinstance(value, bytes) else canonicalize(value)
        if text and text.strip():
            rows_by_name.setdefault(text.strip().lower(), []).extend(value_rows)
    return rows_by_name


def _is_same_split(name: str, wanted: str) -> bool:
    """Return whether --split `wanted` selects `name`. A plain name also selects its synonyms."""
    standard_name = infer_split(wanted) if wanted.isalpha() else None
    return name == wanted or (standard_name is not None and infer_split(name) == standard_name)


def _path_names(file: str, wanted: str) -> bool:
    """Return whether a file's name, or that of its folder, names the `wanted` split."""
    for part in file.lower().replace("\\", "/").split("/")[-2:]:
        stem = part.partition(".")[0]
        if _is_same_split(stem, wanted) or stem.startswith(f"{wanted}-"):
            return True
    return False
