"""Turn what the user named (files, globs, folders, Python iterables) into sources."""

import fnmatch
import glob
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

from .._errors import DefragError
from .._settings import Settings
from .lines import JsonLines
from .rows import Source
from .spool import spool_records
from .streams import COMPRESSED_SUFFIXES, File
from .texts import TextFiles

log = logging.getLogger("defrag")

_FORMAT_OF_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_NEVER_DATA = ("_SUCCESS", "__pycache__", "_metadata", "_common_metadata", "Thumbs.db")
_NOTES = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def find_sources(
    inputs: Any, settings: Settings, spool: Path | None, output: Path | None = None
) -> list[Source]:
    """A path or a list of paths names files; anything else is copied to `spool` as records."""
    names = as_paths(inputs)
    if names is None:
        assert spool is not None
        return [spool_records(inputs, spool)]
    return [source for name in names for source in _sources_of(name, settings, output)]


def as_paths(inputs: Any) -> list[str] | None:
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if not isinstance(inputs, list | tuple) or not inputs:
        return None
    if all(isinstance(item, os.PathLike) for item in inputs):
        return [os.fspath(item) for item in inputs]
    if all(isinstance(item, str) and _looks_like_path(item) for item in inputs):
        raise DefragError(
            "a list of strings is a list of texts, but these look like file names: pass "
            "pathlib.Path objects to read the files, or {'text': ...} records to pack the names"
        )
    return None


def _looks_like_path(text: str) -> bool:
    return _format_of(text) != "text" or ("." in text.strip(".") and os.path.isfile(text))


def _sources_of(name: str, settings: Settings, output: Path | None) -> Iterator[Source]:
    if os.path.isdir(name):
        files = [File.local(path) for path in _walk(name, settings, output)]
        yield from _collection(name, files, settings, os.path.join(name, ""))
    elif os.path.exists(name):
        yield from _by_format(name, [File.local(name)], settings)
    elif matches := sorted(glob.glob(name, recursive=True), key=_path_order):
        paths = [path for path in matches if os.path.isfile(path)]
        if not paths:  # the glob names folders
            paths = [path for folder in matches for path in _walk(folder, settings, output)]
        yield from _by_format(name, [File.local(path) for path in paths], settings)
    else:
        raise DefragError(f"{name}: no such file or folder")


def _path_order(path: str) -> tuple[str, ...]:
    return PurePath(path).parts


def _walk(folder: str, settings: Settings, output: Path | None) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    def wanted(root: str, name: str) -> bool:
        relative = os.path.relpath(os.path.join(root, name), folder)
        hidden = name.startswith(".") or name in _NEVER_DATA
        return not hidden and not _matches(relative, settings.exclude)

    paths, visited = [], {os.path.realpath(output)} if output else set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(root) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(root))
        folders[:] = sorted(name for name in folders if wanted(root, name))
        paths += [os.path.join(root, name) for name in names if wanted(root, name)]
    if settings.include:
        paths = [
            path for path in paths if _matches(os.path.relpath(path, folder), settings.include)
        ]
    return sorted(paths, key=_path_order)


def _matches(relative: str, patterns: Iterable[str]) -> bool:
    """A pattern matches the path below the folder, or just its last part."""
    path = PurePath(relative)
    return any(
        fnmatch.fnmatch(candidate, pattern.rstrip("/"))
        for pattern in patterns
        for candidate in (path.as_posix(), path.name, f"./{path.as_posix()}")
    )


def _format_of(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _FORMAT_OF_SUFFIX.get(suffix, "text")


def _collection(
    name: str, files: Sequence[File], settings: Settings, prefix: str
) -> Iterator[Source]:
    """A folder holds either data files, perhaps with a README, or one document a file."""
    notes = [f for f in files if os.path.basename(f.name).lower().split(".")[0] in _NOTES]
    content = [file for file in files if file not in notes]
    data = [file for file in content if _format_of(file.name) != "text"]
    if settings.format == "text" or not data:
        yield from _by_format(name, files, settings, prefix)
    elif settings.format or settings.include or len(data) == len(content):
        if notes:
            log.warning("%s: not data, so not read: %s", name, ", ".join(f.name for f in notes[:5]))
        yield from _by_format(name, content, settings, prefix)
    else:
        other = next(file for file in content if _format_of(file.name) == "text")
        raise DefragError(
            f"{name} mixes data files ({data[0].name}) with others ({other.name}): choose with "
            "--include or --exclude, or read every file as one document with --format text"
        )


def _by_format(
    name: str, files: Sequence[File], settings: Settings, prefix: str = ""
) -> Iterator[Source]:
    if not files:
        raise DefragError(f"{name}: no files to read")
    for form, run in itertools.groupby(files, lambda f: settings.format or _format_of(f.name)):
        if form == "text":
            yield TextFiles(name, list(run), prefix)
        else:
            yield from (JsonLines(file) for file in run)
