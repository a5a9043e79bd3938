"""Inputs that overlap: a file named twice or beside a packing of it, and folders with equal paths.

Turn what the user named (files, globs, folders, URLs, data sets, iterables) into sources.
"""

import functools
import glob
import itertools
import logging
import operator
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from defrag.folder.lineage import paired
from defrag.folder.manifest import MANIFEST, InputEntry, is_packed
from defrag.folder.reader import StoredFolder
from defrag.options import Need, PackOptions, ReadOptions, Settings, StrPath
from defrag.read import listing as layouts
from defrag.read import spool, token_files
from defrag.read.files import COMPRESSED_SUFFIXES, File
from defrag.read.json_files import JSON, JSONL, LINES
from defrag.read.listing import (
    Choice,
    below,
    each_once,
    excluded_inputs,
    glob_base,
    matched_files,
    real_paths,
    remote_files,
    walk,
)
from defrag.read.packed import PackedSource, packed_source
from defrag.read.record_layout import layouts_of
from defrag.read.records import BLOCK_BYTES, LazyRows, Rows, by_columns
from defrag.read.reshaping import reshaped
from defrag.read.sources import FileRun, FileSource, InputFormat, Reading, Source, Wrapper
from defrag.read.spool import DATASET, saved_dataset
from defrag.read.table_files import ARROW, CSV, PARQUET, TSV
from defrag.read.text_files import MDS, SEPARATED, TAR, TEXT, WET, WIKIEXTRACTOR
from defrag.read.token_files import ID_ROWS, MEGATRON, PT_BATCHES, join_shards
from defrag.support.errors import DefragError, log
from defrag.support.stores import over_network, public_name
from defrag.support.workers import ALONE, Workers


def entries_of(sources: Sequence[Source], reading: str | None) -> list[InputEntry]:
    """For the manifest. `reading` is the digest by which `without_held` knows a file again."""
    entries = ((entry, source.files) for source in sources for entry in source.entries())
    return [
        entry | {"reading": reading} if files and reading else entry for entry, files in entries
    ]


def without_held(sources: Sequence[Source], reading: str) -> list[Source]:
    """Without the inputs that a packed folder among them has read already, in the same way."""
    held = {
        (os.path.normpath(entry["name"]), entry["fingerprint"]): source
        for source in sources
        if isinstance(source, PackedSource) and not source.folders[0].is_blend
        for entry in source.folders[0].manifest["inputs"]
        if ("packed" in entry or entry.get("reading") == reading) and "until" not in entry
    }
    found, names = [], {name for name, _ in held}
    for source in sources:
        name = os.path.normpath(source.name)
        marks = _marks(source) if name in names else []
        holder = next((held[name, own] for own in marks if (name, own) in held), None)
        if holder is None or holder is source:
            found.append(source)
        elif len(holder.folders) == 1 and "split" in holder.folders[0].manifest:
            raise DefragError(f"{holder.name} holds one side of {name}: name the other side too")
        else:
            log.warning("%s is in %s already, and is not added more than once", name, holder.name)
    return found


def refuse_doubles(sources: Sequence[Source], options: PackOptions) -> None:
    files = [file for source in sources for file in source.files]
    paths = Counter(real_paths([file.path for file in files if not file.is_remote]))
    paths.update(file.path for file in files if file.is_remote)
    for name in (public_name(path) for path, count in paths.items() if count > 1):
        advice = "to repeat data, blend packed folders with 'defrag shuffle --weights'"
        raise DefragError(f"{name} is named more than once, perhaps through a link; {advice}")
    folders = {source.prefix for source in sources if isinstance(source, FileRun)} - {""}
    if len(folders) > 1 and {options["keep_together"], options["related_by"]} & {"root", "folder"}:
        problem = "paths count from each input folder, so equal ones in two would be taken for one"
        raise DefragError(f"{problem}: name the folder above them, and choose with --include")
    if packed := [source for source in sources if isinstance(source, PackedSource)]:
        added = [source for source in sources if source.files]
        _refuse_packed_twice(packed, added, bool(options["dedupe"]))


def _refuse_packed_twice(packed: list[PackedSource], added: list[Source], dedupes: bool) -> None:
    origins = [(e["name"], e["fingerprint"]) for own in packed for e in own.folders[0].origins]
    known = origins + [(source.name, mark) for source in added for mark in _marks(source)]
    uses = Counter(mark for source in packed for used in source.used for mark in used)
    uses.update({mark for _, mark in known[len(origins) :]})
    # Small files of other names may have the same size and time.
    files = Counter(mark for _, mark in {(os.path.basename(name), mark) for name, mark in known})
    for name in (name for name, mark in known if uses[mark] > files[mark] and not dedupes):
        advice = "name only one packing of it, or pass --dedupe exact"
        raise DefragError(f"the inputs hold {name} more than once: {advice}")
    earlier = {os.path.normpath(name) for name, _ in origins}
    for source in added:
        is_piped = source.files[0].is_copy and "://" not in source.name
        if os.path.normpath(source.name) in earlier and not is_piped:
            advice = "pack from the files alone or, if all in it is new, give it another name"
            raise DefragError(f"{source.name} was packed before, and has changed: {advice}")


def _marks(source: Source) -> list[str]:
    """A manifest has one or the other, by whether the file was bundled."""
    stamps = [source.stamp()] if isinstance(source, FileSource) else []
    return [source.fingerprint(), *stamps]


# A path, glob or URL; a list of `Path`s; or any iterable of texts, records or token lists.
Inputs = StrPath | Iterable[Any]

_NOTE = re.compile(r"(^|[/\\])(readme|licen[sc]e)(\.[^/\\]*)?$", re.IGNORECASE)
_FEW = 16  # entries of a folder of text files; among more, `test` is a name like any other
_WITH_FIELDS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "mds", "records")

INPUT_FORMATS: dict[str, InputFormat] = {
    form.name: form
    for form in (
        JSONL,
        JSON,
        CSV,
        TSV,
        PARQUET,
        ARROW,
        TEXT,
        LINES,
        MEGATRON,
        token_files.TOKENS,
        ID_ROWS,
        PT_BATCHES,
        DATASET,
        SEPARATED,
        WET,
        WIKIEXTRACTOR,
        TAR,
        MDS,
    )
}
_BY_SUFFIX = {suffix: form.name for form in INPUT_FORMATS.values() for suffix in form.suffixes}


def find_sources(
    inputs: Inputs,
    reading: Reading,
    scratch: Path,
    repacks: bool = False,
    audits: bool = False,
    workers: Workers = ALONE,
) -> list[Source]:
    """What can be read only once is copied to `scratch`.

    If it `repacks`, a packed folder brings its validation folder, and stands for the files that it holds.
    """
    limit = reading.options["limit"]
    if (names := as_paths(inputs)) is None:
        return _limited(
            reshaped([spool.from_python(inputs, scratch / "input", limit)], reading), limit
        )
    names, sources = _not_excluded(names, reading.options), list[Source]()
    given, folders = set(map(os.path.normpath, names)), packed_inputs(list(map(Path, names)))
    groups = iter(paired(folders) if repacks else ([folder] for folder in folders))
    for number, name in enumerate(names):
        if is_packed(name):
            if sides := next(groups):  # none, if it came with its other side
                sources.append(packed_source(name, sides, scratch / str(number), workers))
        elif _first_of_pair(os.path.normpath(name)) not in given:
            sources += reshaped(list(_sources_of(name, reading, scratch / str(number))), reading)
    if not reading.options["split"] and len(files := list(filter(os.path.isfile, names))) > 1:
        base = os.path.dirname(os.path.commonprefix(files))
        if any(layouts.split_of(below(base, file)) in (None, "train") for file in files):
            layouts.warn_of_held_out([below(base, file) for file in files])
    if not sources:
        raise DefragError(f"{names[0]}: no files to read")
    join_shards(sources)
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


def announce(sources: Sequence[Source], text_field: str | None, has_template: bool) -> None:
    """Say what is about to be read, so that a mistake shows before the long work."""
    if not log.isEnabledFor(logging.INFO):
        return
    for form in dict.fromkeys(source.format for source in sources):
        own = [source for source in sources if source.format == form]
        count, fields = sum(len(source.files) for source in own) or len(own), ""
        if (
            form in _WITH_FIELDS
            and not has_template
            and (read := next(iter(own[0].blocks()), None))
        ):
            rows = by_columns(read, 2 * BLOCK_BYTES)
            found = layouts_of(rows.take(range(min(len(rows.lines), 64))), text_field)
            fields = ", ".join(dict.fromkeys(name for layout in found for name in layout.fields))
        size = sum(source.size for source in own) / 1e6
        what = f"{count:,} {'file' if own[0].files else 'input'}{'s' * (count > 1)} as {form}"
        log.info(
            "reading %s, %s MB%s", what, f"{size:,.1f}", fields and f", from the field {fields}"
        )


def _not_excluded(names: list[str], options: ReadOptions) -> list[str]:
    if out := excluded_inputs(names, options) if options["exclude"] else []:
        example = f"such as {public_name(out[0])}"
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
    name = name if "::" in name else name.removeprefix("file://")  # so that links are followed
    if chosen and (fetch := INPUT_FORMATS[chosen].fetch):
        return [fetch(name, reading, scratch)]
    marks = (os.path.join(name, mark) for mark in ("state.json", "dataset_dict.json"))
    prefix = ""
    if not chosen and any(map(os.path.isfile, marks)):
        files = saved_dataset(Path(name), options["split"])
        return _file_sources(name, files, reading, "")
    if options["subset"]:
        raise DefragError(f"{name}: --subset needs --format dataset; else name the subset's folder")
    if name == "-":
        shown = "<stdin>" if chosen or options["newline_marker"] else "<stdin>.jsonl"
        files = [spool.from_stream(sys.stdin.buffer, scratch, shown)]
    elif name.startswith(("http://", "https://")):
        files = [spool.download(name, scratch)]
    elif "://" in name:
        files, prefix = over_network(lambda: remote_files(name, options), public_name(name))
    elif os.path.isdir(name):
        prefix = os.path.join(name, "")
        files = list(
            map(File.local, each_once(walk(name, Choice(options, prefix), reading.output)))
        )
    elif os.path.isfile(name):
        files = [File.local(name)]
    elif os.path.exists(name):
        shown = name if Path(name).suffix else f"{name}.jsonl"
        with open(name, "rb") as pipe:
            files = [spool.from_stream(pipe, scratch, shown)]
    elif os.path.isfile(name + ".idx"):
        files = [File.local(name + ".idx")]
    elif matches := glob.glob(name, recursive=True):
        files = list(
            map(File.local, each_once(matched_files(name, matches, options, reading.output)))
        )
    else:
        hint = "for a data set on the hub, pass --format dataset"
        raise DefragError(f"{name}: no such file or folder; {hint}")
    names = {file.name for file in files}
    for place in (name.removesuffix(MANIFEST) for name in names if name.endswith(MANIFEST)):
        if f"{place}chunks-00000.npy" in names:
            raise DefragError(f"{place} is a packed folder: name it by itself, as a local path")
    if not files:
        raise DefragError(f"{name}: no files to read")
    if prefix or len(files) > 1:
        files = _content(name, files, options, prefix)
    elif options["split"] not in (None, layouts.ALL_SPLITS):
        layouts.in_split(name, [os.path.basename(files[0].name)], options["split"])
    return _file_sources(
        name, files if chosen == "text" else layouts.live_files(files), reading, prefix
    )


def _content(name: str, files: list[File], options: ReadOptions, prefix: str) -> list[File]:
    """A folder holds either data files, with what their writers leave beside them, or one document a file."""
    base = prefix or glob_base(name)
    paths = {file: below(base, file.name) for file in files}
    rules = dict(zip(files, layouts.is_no_data(list(paths.values())), strict=True))
    suffixes = {os.path.splitext(file.name)[1] for file in files if not _NOTE.search(file.name)}
    notes = {file for file in files if prefix and _is_note(file, suffixes)}
    content = [file for file in files if file not in notes and not rules[file]]
    if not (data := [file for file in content if _format_of(file, options) != "text"]):
        if (
            len(tops := {path.partition("/")[0] for path in paths.values()}) < _FEW
            and not options["format"]
        ):
            layouts.warn_of_held_out(sorted(tops) if "train" in map(layouts.split_of, tops) else ())
        if options["split"]:
            return list(
                compress(files, layouts.in_split(name, list(paths.values()), options["split"]))
            )
        return files
    layouts.refuse_unreadable(name, list(paths.values()), base or ".")
    if data[0].is_remote and any("_delta_log/" in path for path in paths.values()):
        raise DefragError(f"{name} is a Delta table, which must be local")
    if prefix and not options["include"] and len(data) < len(content):
        other = next(file for file in content if _format_of(file, options) == "text")
        raise DefragError(
            f"{name} mixes data files ({data[0].name}) with others ({other.name}): choose with "
            "--include or --exclude, or read every file as one document with --format text"
        )
    if notes:
        log.warning(
            "%s: not data, so not read: %s", name, ", ".join(sorted(f.name for f in notes)[:5])
        )
    for rule, count in Counter(filter(None, rules.values())).items():
        example = next(paths[file] for file in files if rules[file] == rule)
        say = log.warning if rule.matters else log.info
        say("%s: %d files are not read, such as %s, which is %s", name, count, example, rule.what)
    content = list(compress(content, layouts.without_subsets(name, [paths[f] for f in content])))
    return list(
        compress(content, layouts.in_split(name, [paths[f] for f in content], options["split"]))
    )


def _is_note(file: File, suffixes: set[str]) -> bool:
    """A `license.jsonl` is data, and so is a `license.txt` among data with those `suffixes`."""
    name = os.path.basename(file.name)
    is_like_data = name.islower() and os.path.splitext(name)[1] in suffixes
    return bool(_NOTE.search(name)) and _format_by_name(name) == "text" and not is_like_data


class Head(Wrapper):
    """A source up to a row of one of its blocks."""

    def __init__(self, source: Source, last_block: int, rows: int) -> None:
        super().__init__(source)
        self.last_block, self.rows = last_block, rows

    def entries(self) -> list[InputEntry]:
        return [entry | {"until": [self.last_block, self.rows]} for entry in self.source.entries()]

    def blocks(self) -> Iterator[LazyRows]:
        for number, read in enumerate(self.source.blocks()):
            if number == self.last_block:
                yield functools.partial(self._first_rows, read)
                return
            yield read

    def _first_rows(self, read: LazyRows) -> Rows:
        return read().take(range(self.rows))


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
    if by_name == "text" and options["separator"] is not None:
        by_name = "separated"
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
        found: list[Source] = []
        if form.together:
            found = [form.together(name, run, prefix, chosen=bool(reading.options["format"]))]
        elif form.each:  # the two files of a pair are one source
            found = [form.each(f, reading) for f in run if _first_of_pair(f.path) not in paths]
        for source in found:
            source.format = chosen
        yield from found


def _first_of_pair(path: str) -> str | None:
    if os.path.basename(path) == "labels.npy":
        return path.removesuffix("labels.npy") + "inputs.npy"
    if path.endswith((".csv.gz", ".ds.index")):
        return path.removesuffix(".index").replace(".csv.gz", ".npy")
    return path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else None
