"""How corpora are published, as tables: a new layout is a row.

They say what in a folder is no data, which files are held out, and what a text file really is.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple
from urllib.parse import unquote

from .._support.errors import DefragError, first_line, log, require
from .streams import File

ALL_SPLITS = "all"


class NoData(NamedTuple):
    #: Of its path below the input.
    pattern: str
    what: str
    #: Whether data may be missing without it, so that the user is warned.
    matters: bool = False
    #: If it must have a companion: that one's path, as a replacement of the pattern.
    beside: str | None = None


_NAME = "(?:^|/)"
NO_DATA = (
    NoData(rf"{_NAME}dataset_infos?\.json$|{_NAME}croissant\.json$", "a description"),
    NoData(
        rf"\.(sha1|sha256|sha512|md5|crc|lock)$|{_NAME}(SHA\d+|MD5)SUMS(\.txt)?$",
        "a checksum or a lock",
    ),
    NoData(
        rf"{_NAME}_(started|committed)_\w+$|{_NAME}_(delta_log|spark_metadata|change_data)/",
        "a log",
    ),
    NoData(r"\.ds\.(index|metadata|loss)$", "datatrove's side file"),
    NoData(r"\.csv\.gz$", "Dolma's side file", beside=".npy"),
    NoData(r"index\.json$", "the index of MDS shards", beside="shard.00000.mds"),
    NoData(r"index\.json$", "the index of MDS shards", beside="shard.00000.mds.zstd"),
    NoData(r"_stats\.json$", "WebDataset's side file", beside=".tar"),
    NoData(r"\.(gz|zst|zstd|bz2|xz)$", "compressed beside its own content", True, beside=""),
    NoData(rf"{_NAME}cache-[0-9a-f]{{16}}[^/]*\.arrow$", "a cache of `datasets`", True),
    NoData(
        rf"{_NAME}(_temporary|[^/]*\.incomplete)/|{_NAME}tmp[a-z0-9_]{{8}}$", "half written", True
    ),
    NoData(
        r"\.(incomplete|tmp|part|partial|crdownload|inprogress|_COPYING_|aria2)$",
        "half written",
        True,
    ),
)
# Folders whose files do not say which of them count, by a path that they have.
UNREADABLE = {
    r"metadata/[^/]*\.metadata\.json$": "an Iceberg table, whose old versions lie among its files",
    r"\.hoodie/": "a Hudi table, whose old versions lie among its files",
    r"_versions/[^/]*\.manifest$": "a Lance table",
    r"chunk-\d+-\d+(\.\w+)?\.bin$": "a LitData folder",
}
_THROUGH_PYTHON = "open it with its own library, and pass its records to defrag.pack"
# The words of the Hub's own rule.
SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_ANY_SPLIT = re.compile("|".join(SPLITS.values()))
# What a file that would be one document holds, by its start; and the flag that reads it.
MANY_IN_ONE = (
    (rb'\A(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:', "JSON", "--format jsonl"),
    (rb"\AWARC/\d", "a WARC or WET archive", "--format wet"),
    (rb"(?s)\A.{257}ustar(\0| )", "a tar archive", "--format tar"),
    (rb'\A\s*<doc id="', "WikiExtractor's output", "--format wikiextractor"),
    (
        rb"(?m)^<\|endoftext\|>\r?$|[.!?]<\|endoftext\|>[A-Z]",
        "several documents",
        "--separator '<|endoftext|>'",
    ),
)
SNIFFED = 1 << 16


def refuse_many_in_one(name: str, head: bytes) -> None:
    for pattern, what, flag in MANY_IN_ONE:
        if re.search(pattern, head):
            raise DefragError(
                f"{name} holds {what}: pass {flag}, or --format text for one document"
            )


def is_no_data(paths: Sequence[str]) -> list[NoData | None]:
    """For the paths below one input."""
    known, found = set(paths), list[NoData | None]()
    any_rule = re.compile("|".join(f"(?:{rule.pattern})" for rule in NO_DATA))
    for path in paths:
        rules = (
            (rule for rule in NO_DATA if re.search(rule.pattern, path))
            if any_rule.search(path)
            else ()
        )
        fitting = (
            r for r in rules if r.beside is None or re.sub(r.pattern, r.beside, path) in known
        )
        found.append(next(fitting, None))
    return found


def refuse_unreadable(name: str, paths: Sequence[str], folder: str) -> None:
    if os.path.isdir(os.path.join(folder, ".hoodie")):  # which no listing shows
        paths = [".hoodie/"]
    for pattern, what in UNREADABLE.items():
        if any(map(re.compile(_NAME + pattern).search, paths)):
            raise DefragError(f"{name} is {what}: {_THROUGH_PYTHON}")
    if {"blobs", "snapshots"} <= set(os.listdir(folder) if os.path.isdir(folder) else ()):
        raise DefragError(f"{name} is a cache of the Hub: name one folder of its snapshots")


def split_of(path: str) -> str | None:
    """By the innermost part of the path that is a split's name, or else that holds one as a word.

    A partition's value counts only under `split`.
    """
    if not _ANY_SPLIT.search(path.lower()):  # most paths, of which there may be millions
        return None
    parts = [part.removeprefix("split=") for part in path.lower().split("/")[::-1]]
    for form in (r"^({})([-._]?\d|\.|$)", r"(^|[-._ \d])({})([-._ \d]|$)"):
        for part, (split, words) in product(parts, SPLITS.items()):
            if "=" not in part and re.search(form.format(words), part):
                return split
    return None


def in_split(name: str, paths: Sequence[str], wanted: str | None) -> list[bool]:
    """By default all but the held-out files, if some are for training."""
    splits = list(map(split_of, paths))
    if wanted == ALL_SPLITS:
        return [True] * len(paths)
    if wanted:
        own = next((split for split, words in SPLITS.items() if wanted in words.split("|")), None)
        named = re.compile(rf"(^|[-./=]){re.escape(wanted)}([-./]|_?\d)")
        found = (
            [split == own for split in splits] if own else [bool(named.search(p)) for p in paths]
        )
        if not any(found):
            there = ", ".join(dict.fromkeys(filter(None, splits)))
            raise DefragError(
                f"{name} has {f'the splits {there}' if there else 'no splits'}, not {wanted!r}"
            )
        return found
    is_held = [split not in (None, "train") for split in splits]
    if "train" not in splits:
        warn_of_held_out(paths if not all(is_held) else ())
        return [True] * len(paths)
    for split in dict.fromkeys(split for split in splits if split not in (None, "train")):
        count, example = splits.count(split), paths[splits.index(split)]
        log.warning(
            "%s: the %s split is not read (%d files, such as %s); --split chooses",
            name,
            split,
            count,
            example,
        )
    return [not held for held in is_held]


def warn_of_held_out(paths: Sequence[str]) -> None:
    """For files that are read all the same."""
    if held := [path for path in paths if split_of(path) not in (None, "train")]:
        advice = "if it is one, leave it out with --exclude"
        log.warning("%s is named like a held-out split, and is packed; %s", held[0], advice)


def without_subsets(name: str, paths: Sequence[str]) -> list[bool]:
    """FineWeb and its like repeat some of `data/` under `sample/`."""
    tops = Counter(path.partition("/")[0] for path in paths if "/" in path)
    if not (tops["data"] and tops["sample"]):
        return [True] * len(paths)
    log.warning("%s: sample/ is taken for a part of data/, and not read", name)
    return [not path.startswith("sample/") for path in paths]


def live_files(files: list[File]) -> list[File]:
    """Without those that are only in old versions of a Delta table."""
    table_of: Callable[[str], str | None] = cache(
        lambda folder: (
            folder
            if os.path.isdir(os.path.join(folder, "_delta_log"))
            else None
            if folder == os.path.dirname(folder)
            else table_of(os.path.dirname(folder))
        )
    )
    live, found = cache(lambda table: set(_live_in(table))), []
    for file in files:
        is_local = not file.is_remote and file.name.endswith(".parquet")
        table = table_of(os.path.dirname(file.path)) if is_local else None
        found += [file] if table is None or os.path.realpath(file.path) in live(table) else []
    if len(found) < len(files):
        log.info(
            "%d files are only in old versions of a Delta table, and not read",
            len(files) - len(found),
        )
    return found


def _live_in(table: str) -> Iterator[str]:
    try:
        deltalake = require("deltalake", "delta")
    except DefragError as error:
        raise DefragError(f"{table} is a Delta table, and {error}") from error
    try:
        opened = deltalake.DeltaTable(table)
        settings, uris = opened.metadata().configuration, opened.file_uris()
    except deltalake.exceptions.DeltaError as error:
        raise DefragError(
            f"{table} is a Delta table that cannot be read: {first_line(error)}"
        ) from error
    is_mapped = settings.get("delta.columnMapping.mode", "none") != "none"
    if is_mapped or "deletionVectors" in (opened.protocol().reader_features or ()):
        problem = "is a Delta table whose files may hold deleted rows, or other names of columns"
        raise DefragError(f"{table} {problem}: {_THROUGH_PYTHON}")
    for uri in uris:
        yield os.path.realpath(uri if os.path.exists(uri) else unquote(uri.removeprefix("file://")))
