"""Holds the rules by which release 0.3 chose an input's files and named its text files.

`verify` reads a folder's inputs again, and must find the same records with the same fields. So for
a folder of that release it follows these rules in place of today's. They must never change.
"""

import itertools
import re
from collections.abc import Sequence

from defrag.read.files import InputFile
from defrag.read.listing import Listing, glob_base, relative_path
from defrag.read.splits import ALL_SPLITS

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def get_earlier_path(file: InputFile, input_name: str, folder_prefix: str) -> str:
    """Return a file's path below the named folder or a glob's first wildcard, or else as named."""
    return relative_path(folder_prefix or glob_base(input_name), file.name)


def select_earlier_split(listing: Listing, wanted: str | None, is_text: bool) -> list[InputFile]:
    """Return the files of one input that were read with this value of --split."""
    files = listing.files
    if wanted == ALL_SPLITS or listing.is_split_chosen or len(files) == 1:
        return files
    paths = [get_earlier_path(file, listing.name, listing.prefix) for file in files]
    splits = list(map(_infer_split, paths))
    if wanted:
        return list(itertools.compress(files, _match_named_split(paths, splits, wanted)))
    if is_text or "train" not in splits:
        return files
    return [file for file, split in zip(files, splits, strict=True) if split in (None, "train")]


def _match_named_split(
    paths: Sequence[str], splits: Sequence[str | None], wanted: str
) -> list[bool]:
    standard_names = [split for split, words in _SPLIT_WORDS.items() if wanted in words.split("|")]
    if standard_names:
        return [split in standard_names for split in splits]
    pattern = re.compile(rf"(^|[-./=]){re.escape(wanted)}([-./]|_?\d)")
    return [bool(pattern.search(path)) for path in paths]


def _infer_split(path: str) -> str | None:
    """Return the split of the innermost part that is a split's name, or else has one as a word."""
    parts = [part.removeprefix("split=") for part in reversed(path.lower().split("/"))]
    parts = [part for part in parts if "=" not in part]
    as_whole_name = r"^({})([-._]?\d|\.|$)"
    as_word = r"(^|[-._ \d])({})([-._ \d]|$)"
    for template, part in itertools.product((as_whole_name, as_word), parts):
        for split, words in _SPLIT_WORDS.items():
            if re.search(template.format(words), part):
                return split
    return None
