"""Turn what the user named (files, globs, folders, URLs, data sets, iterables) into sources."""

import functools
import glob
import itertools
import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._folder.lineage import paired
from .._folder.manifest import MANIFEST, InputEntry, is_packed
from .._folder.reader import StoredFolder
from .._options.options import InputFormatName, Need, ReadOptions, StrPath
from .._options.settings import Settings, table_of
from .._support.errors import DefragError, log
from .._support.retrying import over_network
from . import spool
from .decoding import COMPRESSED_SUFFIXES
from .doubles import refuse_doubles, without_held
from .folders import Choice, excluded_inputs, matched_files, remote_files, walk
from .formats.dataset import saved_dataset
from .packed import packed_source
from .rows import LazyRows
from .source import InputFormat, Reading, Source
from .streams import File

# A path, glob or URL; a list of `Path`s; or any iterable of texts, records or token lists.
Inputs = StrPath | Iterable[Any]

_NOTE = re.compile(r"(^|[/\\])(readme|licen[sc]e)(\.[^/\\]*)?$", re.IGNORECASE)
_SIDE_FILES = ("dataset_info.json", "dataset_infos.json", ".ds.index", ".ds.metadata")

INPUT_FORMATS = table_of(f"{__package__}.formats", InputFormat, InputFormatName)
_BY_SUFFIX = {suffix: form.name for form in INPUT_FORMATS.values() for suffix in form.suffixes}


def find_sources(
    inputs: Inputs, reading: Reading, scratch: Path, repacks: bool = False, audits: bool = False
) -> list[Source]:
    """What can be read only once is copied to `scratch`.

    If it `repacks`, a packed folder brings its validation folder, and stands for the files that it holds.
    """
    limit = reading.options["limit"]
    if (names := as_paths(inputs)) is None:
        return _limited([spool.from_python(inputs, scratch / "input", limit)], limit)
    names, sources = _not_excluded(names, reading.options), list[Source]()
    given, folders = set(map(os.path.normpath, names)), packed_inputs(list(map(Path, names)))
    groups = iter(paired(folders) if repacks else ([folder] for folder in folders))
    for number, name in enumerate(names):
        if is_packed(name):
            if sides := next(groups):  # none, if it came with its other side
                sources.append(packed_source(name, sides, scratch / str(number)))
        elif _first_of_pair(os.path.normpath(name)) not in given:
            sources += _sources_of(name, reading, scratch / str(number))
    sources = without_held(sources, reading.digest) if repacks else sources
    if not audits:  # a folder that exists may well hold doubles
        refuse_doubles(sources, reading.settings.options)
    return _limited(sources, limit)


def refuse_unused(settings: Settings, inputs: Inputs, sources: Sequence[Source]) -> None:
    """The options that none of these inputs has a use for."""
    if (names := as_paths(inputs)) is None:
        settings.refuse(Need.PATHS | Need.ANY_FILES, "on records that come from Python")
    elif all(map(is_packed, names)):
        settings.refuse(Need.RECORDS | Need.ANY_FILES, "on a packed folder's documents")
    elif meets := [source.meets for source in sources if source.files]:
        meets += [] if all(map(os.path.isfile, names)) else [Need.FOLDERS]
        settings.refuse(Need.ANY_FILES & ~functools.reduce(operator.or_, meets), "on these files")


def _not_excluded(names: list[str], options: ReadOptions) -> list[str]:
    if out := excluded_inputs(names, options) if options["exclude"] else []:
        example = f"such as {File.public_name(out[0])}"
        if len(out) == len(names):
            raise DefragError(f"--exclude leaves out every input, {example}")
        log.warning("--exclude leaves out %d of the inputs that are named, %s", len(out), example)
    gone = set(out)
    return [name for name in names if name not in gone]


def packed_inputs(inputs: Inputs) -> list[StoredFolder]:
    return [StoredFolder(Path(name)) for name in as_paths(inputs) or () if is_packed(name)]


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
    return _format_by_name(text) != "text" or ("." in text.strip(".") and os.path.isfile(text))


def _sources_of(name: str, reading: Reading, scratch: Path) -> Iterable[Source]:
    options, chosen = reading.options, reading.options["format"]
    if chosen and (fetch := INPUT_FORMATS[chosen].fetch):
        return [fetch(name, reading, scratch)]
    marks = (os.path.join(name, mark) for mark in ("state.json", "dataset_dict.json"))
    prefix = ""
    if not chosen and any(map(os.path.isfile, marks)):
        files = saved_dataset(Path(name), options["split"])
    elif options["split"] or options["subset"]:
        needs = "need --format dataset, or a save_to_disk folder"
        raise DefragError(f"{name}: --split and --subset {needs}")
    elif name == "-":
        shown = "<stdin>" if chosen or options["newline_marker"] else "<stdin>.jsonl"
        files = [spool.from_stream(sys.stdin.buffer, scratch, shown)]
    elif name.startswith(("http://", "https://")):
        files = [spool.download(name, scratch)]
    elif "://" in name:
        files, prefix = over_network(lambda: remote_files(name, options), File.public_name(name))
    elif os.path.isdir(name):
        prefix = os.path.join(name, "")
        files = list(map(File.local, walk(name, Choice(options, prefix), reading.output)))
    elif os.path.isfile(name):
        files = [File.local(name)]
    elif os.path.exists(name):
        shown = name if Path(name).suffix else f"{name}.jsonl"
        with open(name, "rb") as pipe:
            files = [spool.from_stream(pipe, scratch, shown)]
    elif os.path.isfile(name + ".idx"):
        files = [File.local(name + ".idx")]
    elif matches := glob.glob(name, recursive=True):
        files = list(map(File.local, matched_files(name, matches, options, reading.output)))
    else:
        hint = "for a data set on the hub, pass --format dataset"
        raise DefragError(f"{name}: no such file or folder; {hint}")
    names = {file.name for file in files}
    for place in (name.removesuffix(MANIFEST) for name in names if name.endswith(MANIFEST)):
        if f"{place}chunks-00000.npy" in names:
            raise DefragError(f"{place} is a packed folder: name it by itself, as a local path")
    if not files:
        raise DefragError(f"{name}: no files to read")
    return _file_sources(name, _content(name, files, options) if prefix else files, reading, prefix)


def _content(name: str, files: list[File], options: ReadOptions) -> list[File]:
    """A folder holds either data files, perhaps with a README, or one document a file."""
    suffixes = {os.path.splitext(file.name)[1] for file in files if not _NOTE.search(file.name)}
    content = [file for file in files if not _is_note(file, suffixes)]
    data = [file for file in content if _format_of(file, options) != "text"]
    if not data:
        return files
    if not options["include"] and len(data) < len(content):
        other = next(file for file in content if _format_of(file, options) == "text")
        raise DefragError(
            f"{name} mixes data files ({data[0].name}) with others ({other.name}): choose with "
            "--include or --exclude, or read every file as one document with --format text"
        )
    if notes := sorted(file.name for file in files if _is_note(file, suffixes)):
        log.warning("%s: not data, so not read: %s", name, ", ".join(notes[:5]))
    return content


def _is_note(file: File, suffixes: set[str]) -> bool:
    """A `license.jsonl` is data, and so is a `license.txt` among data with those `suffixes`."""
    name = os.path.basename(file.name)
    is_like_data = name.islower() and os.path.splitext(name)[1] in suffixes
    is_prose = bool(_NOTE.search(name)) and _format_by_name(name) == "text" and not is_like_data
    return is_prose or name.endswith(_SIDE_FILES)


class Head(Source):
    """A source up to a row of one of its blocks."""

    def __init__(self, source: Source, last_block: int, rows: int) -> None:
        self.source, self.last_block, self.rows = source, last_block, rows
        shared = "name", "size", "files", "max_readers", "meets", "fingerprint", "notes"
        vars(self).update({name: getattr(source, name) for name in shared})

    def entries(self) -> list[InputEntry]:
        return [entry | {"until": [self.last_block, self.rows]} for entry in self.source.entries()]

    def blocks(self) -> Iterator[LazyRows]:
        for number, read in enumerate(self.source.blocks()):
            if number == self.last_block:
                yield lambda: read().take(range(self.rows))  # noqa: B023 - the loop ends here
                return
            yield read


def _limited(sources: list[Source], left: int | None) -> list[Source]:
    if left is None:
        return sources
    for position, source in enumerate(sources):
        for number, read in enumerate(source.blocks()):
            if (count := len(read().lines)) >= left:
                return [*sources[:position], Head(source, number, left)]
            left -= count
    return sources


def _format_by_name(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _BY_SUFFIX.get(suffix, "text")


def _format_of(file: File, options: ReadOptions) -> str:
    by_name = _format_by_name(file.name)
    lines = by_name == "text" and options["newline_marker"] is not None
    return options["format"] or ("lines" if lines else by_name)


def _file_sources(name: str, files: list[File], reading: Reading, prefix: str) -> Iterator[Source]:
    paths = {file.path for file in files}
    if encoding := reading.options["encoding"]:
        files = [replace(file, encoding=encoding) for file in files]
    for chosen, alike in itertools.groupby(files, lambda file: _format_of(file, reading.options)):
        form, run = INPUT_FORMATS[chosen], list(alike)
        if form.local_only and run[0].is_remote:
            raise run[0].fault("files of token ids must be local")
        if form.together:
            yield form.together(name, run, prefix, chosen=bool(reading.options["format"]))
        elif form.each:  # the two files of a pair are one source
            yield from (form.each(f, reading) for f in run if _first_of_pair(f.path) not in paths)


def _first_of_pair(path: str) -> str | None:
    if os.path.basename(path) == "labels.npy":
        return path.removesuffix("labels.npy") + "inputs.npy"
    return path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else None
