"""Turns what the user named (files, globs, folders, URLs, data sets, iterables) into sources.

`find_sources` is the entry point of the read step. It lists the files of each input (`listing.py`),
leaves out those that are not training data (`choosing.py`), chooses each file's format from
`INPUT_FORMATS`, and refuses inputs that overlap. The sources that it returns yield the blocks that
the tokenize step consumes.
"""

import glob
import itertools
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from defrag.folder.lineage import pair_with_validation
from defrag.folder.manifest import MANIFEST, has_notice, is_packed
from defrag.folder.reader import StoredFolder
from defrag.options import Need, PackOptions, ReadOptions, StrPath
from defrag.read import choosing, listing, packed, reshaping, spool
from defrag.read.files import COMPRESSED_SUFFIXES, InputFile
from defrag.read.json_files import JSON, JSONL, LINES
from defrag.read.listing import Listing
from defrag.read.record_layout import group_rows_by_layout
from defrag.read.sources import InputFormat, MultiFileSource, ReadContext, Source, peek_first_block
from defrag.read.splits import ALL_SPLITS, TRAIN
from defrag.read.table_files import ARROW, CSV, PARQUET, TSV
from defrag.read.text_files import (
    MDS,
    SEPARATED,
    TAR,
    TEXT,
    WET,
    WIKIEXTRACTOR,
    check_separator_occurs,
)
from defrag.read.token_files import ID_ROWS, MEGATRON, PT_BATCHES, TOKENS, link_cut_shards
from defrag.settings import Settings
from defrag.support.errors import DefragError, log, redact_url, remove_credentials
from defrag.support.files import parse_location
from defrag.support.stores import Location, call_over_network
from defrag.support.workers import INLINE_WORKERS, Workers

#: A path, glob or URL; a list of `Path`s and stores' URLs; or any iterable of texts, records or token lists.
Inputs = StrPath | Iterable[Any]

#: Every value of --format. To add a format, declare its `InputFormat` and list it here.
INPUT_FORMATS: dict[str, InputFormat] = {
    "jsonl": JSONL,
    "json": JSON,
    "csv": CSV,
    "tsv": TSV,
    "parquet": PARQUET,
    "arrow": ARROW,
    "text": TEXT,
    "lines": LINES,
    "megatron": MEGATRON,
    "tokens": TOKENS,
    "id-rows": ID_ROWS,
    "pt-batches": PT_BATCHES,
    "dataset": spool.DATASET,
    "separated": SEPARATED,
    "wet": WET,
    "wikiextractor": WIKIEXTRACTOR,
    "tar": TAR,
    "mds": MDS,
}
_FORMAT_BY_SUFFIX = {
    suffix: name for name, input_format in INPUT_FORMATS.items() for suffix in input_format.suffixes
}
# In these formats the data names its own fields, so the user is told which field is being read.
_FORMATS_WITH_FIELDS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "mds", "records")
_NO_FILES = "There are no files to read. Check the path, and that not every file is skipped."


def find_sources(
    inputs: Inputs,
    reading: ReadContext,
    scratch: Path,
    *,
    is_repack: bool = False,
    allows_overlap: bool = False,
    workers: Workers = INLINE_WORKERS,
) -> list[Source]:
    """Return the sources that these inputs consist of, in the order in which they are read.

    Args:
        inputs: What the user asked to read.
        reading: The options for reading, and what else the formats need to know. Every file that is
            skipped is added to its `skipped_files`.
        scratch: A folder for copies of inputs that can be read only once, and for other work files.
        is_repack: Read a packed folder together with its validation folder. The other inputs may
            overlap it, because selection finds the records that it holds already.
        allows_overlap: Accept inputs that overlap, since an existing folder that is being verified
            may well have been packed from such inputs.
        workers: The workers that sort a packed folder's spans by document.
    """
    limit = reading.options["limit"]
    names = as_paths(inputs)
    if names is None:
        sources = _reshape_if_asked(
            [spool.spool_records(inputs, scratch / "input", limit)], reading
        )
    else:
        by_input = open_each_input(names, reading, scratch, workers, with_validation=is_repack)
        sources = list(itertools.chain.from_iterable(by_input))
        if not allows_overlap:
            check_no_overlap(sources, reading.settings.options)
        if not is_repack and not allows_overlap and _has_packed_source(sources):
            packed.check_no_input_comes_twice(sources)
    if limit is not None:
        sources = reshaping.limit_records(sources, limit)
    return sources


def as_paths(inputs: Any) -> list[str] | None:
    """Return the paths, globs or URLs that the inputs name, or None if they are records or texts."""
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if not isinstance(inputs, list | tuple) or not inputs:
        return None
    if all(isinstance(item, os.PathLike) or _is_bare_url(item) for item in inputs):
        return [os.fspath(item) for item in inputs]
    if all(isinstance(item, str | os.PathLike) and _looks_like_path(item) for item in inputs):
        raise DefragError(
            "A list of strings is read as a list of texts, but these strings look like file "
            "names. To read the files, pass pathlib.Path objects. To pack the strings "
            "themselves, pass {'text': ...} records."
        )
    return None


def open_packed_inputs(inputs: Inputs) -> list[StoredFolder]:
    """Open those of the inputs that are packed folders."""
    names = as_paths(inputs) or []
    return [StoredFolder(location) for location in map(_locate_packed_folder, names) if location]


def _locate_packed_folder(name: str) -> Location | None:
    """Return the location of the packed folder that an input names, or None if it names none.

    An unfinished folder in a store counts, so that opening it says how to finish it.
    """
    if not _is_store_url(name) or name.startswith("file://"):
        path = name.removeprefix("file://")
        return Path(path) if is_packed(path) else None
    if "*" in name or "?" in name:
        return None
    url = parse_location(name)
    # Asking for a folder first settles each of many files with one request.
    if url.is_dir() and (is_packed(url) or has_notice(url)):
        return url
    return None


def _is_store_url(name: str) -> bool:
    """Return whether this is a URL in a store, and neither a web address nor a chain of URLs."""
    is_web_address = name.startswith(("http://", "https://"))
    return bool(re.match(r"\w{2,}://", name)) and not is_web_address and "::" not in name


def _is_bare_url(item: object) -> bool:
    """Return whether an item of a list is a store's URL, and not a text that begins with one."""
    return isinstance(item, str) and _is_store_url(item) and not re.search(r"\s", item)


def check_options_apply(settings: Settings, inputs: Inputs, sources: Sequence[Source]) -> None:
    """Raise an error if the user set a reading option that has no effect on any of these inputs."""
    names = as_paths(inputs)
    if names is None:
        if settings.options["split"] and _can_choose_split(settings.options["split"], sources):
            settings = settings.with_options(split=None)
        settings.reject_options_that_need(
            Need.PATHS | Need.ANY_FILES, "on records that come from Python"
        )
        return
    if all(map(_locate_packed_folder, names)):
        settings.reject_options_that_need(
            Need.RECORDS | Need.ANY_FILES, "on a packed folder's documents"
        )
        return
    file_sources = [source for source in sources if source.files]
    if not file_sources:
        return
    applicable = Need.NOTHING
    for source in file_sources:
        applicable |= source.satisfied_needs
    if not all(map(os.path.isfile, names)):
        applicable |= Need.FOLDERS
    settings.reject_options_that_need(Need.ANY_FILES & ~applicable, "on these files")


def _can_choose_split(wanted: str, sources: Sequence[Source]) -> bool:
    """Return whether --split can act on records from Python, through their field `split`."""
    if not sources:  # a stream cannot look ahead, and these values are right without the field too
        return wanted in (TRAIN, ALL_SPLITS)
    return any(map(choosing.has_split_field, sources))


def announce_sources(sources: Sequence[Source], options: Mapping[str, Any]) -> None:
    """Log a line for each format that is about to be read, so that a mistake shows at once."""
    if not log.isEnabledFor(logging.INFO):
        return
    for format_name in dict.fromkeys(source.format for source in sources):
        same_format = [source for source in sources if source.format == format_name]
        count = sum(len(source.files) for source in same_format) or len(same_format)
        noun = "file" if same_format[0].files else "input"
        if count > 1:
            noun += "s"
        megabytes = sum(source.size for source in same_format) / 1e6
        description = f"Reading {count:,} {noun} as {format_name} ({megabytes:,.1f} MB)."
        if format_name in _FORMATS_WITH_FIELDS and not options["text_template"]:
            fields = _sample_document_fields(same_format[0], options["text_field"])
            if fields:
                label = "field" if len(fields) == 1 else "fields"
                names = ", ".join(map(repr, fields))
                description += f" The documents come from the {label} {names}."
        log.info("%s", description)
    if options["limit"] is not None:
        log.info("Because of --limit, no more than %s records are read.", f"{options['limit']:,}")


def _sample_document_fields(source: Source, text_field: str | None) -> list[str]:
    """Return the names of the fields that hold the documents of a source's first 64 records."""
    block = peek_first_block(source)
    if block is None:
        return []
    sample = block.take(range(min(len(block.lines), 64)))
    layouts = group_rows_by_layout(sample, text_field)
    return list(dict.fromkeys(name for layout in layouts for name in layout.fields))


def _looks_like_path(text: StrPath) -> bool:
    """Return whether this is a Path or a URL, has a data format's suffix, or names a file or folder."""
    if not isinstance(text, str) or _format_by_suffix(text) != "text" or _is_bare_url(text):
        return True
    if not text.strip("./"):  # Such texts happen to name folders too.
        return False
    return os.path.isdir(text) or ("." in text.strip(".") and os.path.isfile(text))


def open_each_input(
    names: list[str],
    context: ReadContext,
    scratch: Path,
    workers: Workers = INLINE_WORKERS,
    *,
    with_validation: bool = False,
) -> list[list[Source]]:
    """Return the sources of each of these paths, globs and URLs. An input that is skipped has none.

    If `with_validation` is set, a packed folder and its validation folder become one source.
    """
    named_format = context.options["format"]
    fetch = INPUT_FORMATS[named_format].fetch if named_format else None
    excluded = {}
    if context.options["exclude"]:
        excluded = listing.list_excluded_inputs(names, context.options)
    kept_names = [name for name in names if name not in excluded]
    normalized_names = set(map(os.path.normpath, kept_names))
    packed_locations = {name: _locate_packed_folder(name) for name in kept_names}
    folders = [StoredFolder(found) for found in map(packed_locations.get, kept_names) if found]
    if folders and with_validation:
        folder_groups = iter(pair_with_validation(folders))
    else:
        folder_groups = iter([[folder] for folder in folders])

    by_input: list[list[Source]] = [[] for _ in names]
    listings: dict[int, Listing] = {}
    for number, name in enumerate(names):
        input_scratch = scratch / str(number)
        if name in excluded:
            listings[number] = excluded[name]
        elif packed_locations[name]:
            group = next(folder_groups)
            if group:  # it is empty for a validation folder that is read with its training folder
                shown_name = remove_credentials(name)
                by_input[number] = [
                    packed.open_packed_source(shown_name, group, input_scratch, workers)
                ]
        elif fetch:
            source = fetch(name.removeprefix("file://"), context, input_scratch)
            by_input[number] = _reshape_if_asked([source], context)
        elif _main_file_of_pair(os.path.normpath(name)) not in normalized_names:
            listings[number] = _list_input(name, context, input_scratch)

    _choose_files(list(listings.values()), context, has_packed_input=bool(folders))
    file_sources = []
    for number, listed in listings.items():
        sources = list(_make_file_sources(listed, context))
        file_sources += sources
        by_input[number] = _reshape_if_asked(sources, context)
    if not any(by_input):
        raise DefragError(f"{names[0]}: {_NO_FILES}")
    if context.options["separator"] is not None and not context.follows_earlier_rules:
        check_separator_occurs(file_sources)
    if any(source.format == TOKENS.name for source in file_sources):
        link_cut_shards(list(itertools.chain.from_iterable(by_input)))
    for number, sources in enumerate(by_input):
        for source in sources:
            source.input_number = number
    return by_input


def _choose_files(listings: list[Listing], context: ReadContext, has_packed_input: bool) -> None:
    """Leave in each listing only the files that are read, and record and log all others."""
    options = context.options

    def open_file(file: InputFile) -> Source:
        input_format = INPUT_FORMATS[_choose_format(file, options)]
        return _open_files([file], input_format, Listing(file.name, [file], []), context)[0]

    if options["split"] or has_packed_input or not _is_lone_file_of_records(listings, options):
        choose_format = partial(_choose_format, options=options)
        lookup = choosing.FormatLookup(choose_format, _format_by_suffix, open_file)
        choosing.choose_files(listings, context, lookup, has_packed_input)
    for listed in listings:
        context.skipped_files += listed.skipped
    if context.skipped_files:
        choosing.log_skipped_files(context.skipped_files)


def _is_lone_file_of_records(listings: list[Listing], options: ReadOptions) -> bool:
    """Return whether the only input is one file that needs no base folder, and is in no table."""
    if len(listings) != 1 or listings[0].prefix or len(listings[0].files) != 1:
        return False
    return _choose_format(listings[0].files[0], options) not in ("text", "parquet")


def _reshape_if_asked(sources: list[Source], context: ReadContext) -> list[Source]:
    """Wrap the sources of one input if the options say that its records are not its documents."""
    text_field = context.settings.options["text_field"]
    rows_mode = context.options["rows"]
    if rows_mode:
        return [
            reshaping.RecutSource(source, rows_mode, text_field, context.eos_id)
            for source in sources
        ]
    if text_field and "." in text_field:
        return reshaping.explode_if_list(sources, text_field)
    return sources


def _list_input(name: str, context: ReadContext, scratch: Path) -> Listing:
    """List the files of one input that is not a packed folder."""
    options = context.options
    if "::" not in name:  # a local path follows links, which a URL's listing does not
        name = name.removeprefix("file://")
    if not options["format"] and _is_saved_dataset(name):
        listed = spool.list_saved_dataset(name, options["split"])
        listed.is_split_chosen |= context.follows_earlier_rules
        return listed
    if options["subset"]:
        raise DefragError(
            f"{name}: The option --subset needs --format dataset. Pass that too, or leave out "
            "--subset and name the subset's folder as the input."
        )

    listed = _list_files(name, context, scratch)
    listed.name = remove_credentials(listed.name)  # Errors and the manifest show this name.
    _check_no_packed_folder_among(listed.files)
    if not listed.files:
        raise DefragError(f"{listed.name}: {_NO_FILES}")
    return listed


def _is_saved_dataset(name: str) -> bool:
    """Return whether this is a folder that `datasets` wrote with `save_to_disk`."""
    markers = ("state.json", "dataset_dict.json")
    return any(os.path.isfile(os.path.join(name, marker)) for marker in markers)


def _list_files(name: str, context: ReadContext, scratch: Path) -> Listing:
    """List the files that one input names. Standard input, pipes and downloads go to `scratch`."""
    options = context.options

    def list_one(file: InputFile) -> Listing:
        return Listing(name, [file], [file.location])

    if name == "-":
        # Without a format, the suffix makes the copy be read as JSON lines.
        has_format = options["format"] or options["newline_marker"]
        shown_name = "<stdin>" if has_format else "<stdin>.jsonl"
        return list_one(spool.spool_stream(sys.stdin.buffer, scratch, shown_name))
    if name.startswith(("http://", "https://")):
        return list_one(spool.download(name, scratch))
    if "://" in name:
        list_remote = partial(listing.list_remote_files, name, options, context.output)
        return call_over_network(list_remote, redact_url(name))
    if os.path.isdir(name):
        return listing.list_folder(name, options, context.output)
    if os.path.isfile(name):
        return list_one(InputFile.local(name))
    if os.path.exists(name):  # a named pipe, such as the shell makes for <(command)
        shown_name = name if Path(name).suffix else f"{name}.jsonl"
        with open(name, "rb") as pipe:
            return list_one(spool.spool_stream(pipe, scratch, shown_name))
    if os.path.isfile(name + ".idx"):  # Megatron names a .bin and .idx pair without a suffix
        return list_one(InputFile.local(name + ".idx"))
    matches = glob.glob(name, recursive=True)
    if not matches:
        raise DefragError(
            f"{name}: There is no such file or folder. If this is the name of a dataset on the "
            "Hugging Face Hub, pass --format dataset."
        )
    return listing.list_glob_matches(name, matches, options, context.output)


def _check_no_packed_folder_among(files: list[InputFile]) -> None:
    """Refuse a listing that includes a packed folder, whose files would be taken for raw data."""
    names = {file.name for file in files}
    for name in names:
        if not name.endswith(MANIFEST):
            continue
        folder = name.removesuffix(MANIFEST)
        if f"{folder}chunks-00000.npy" in names:
            raise DefragError(
                f"{folder} is a packed folder, so it cannot be read as part of another folder or "
                "a glob. To read it, name it by itself, by its path or URL."
            )


def _make_file_sources(listed: Listing, context: ReadContext) -> Iterator[Source]:
    """Yield the sources that read the files of one input, each file in its own format."""
    options = context.options
    all_paths = {file.path for file in listed.files}
    runs = itertools.groupby(listed.files, lambda file: _choose_format(file, options))
    for format_name, run in runs:
        input_format = INPUT_FORMATS[format_name]
        files = list(run)
        if input_format.source_per_file:
            files = [file for file in files if _main_file_of_pair(file.path) not in all_paths]
        if files:
            yield from _open_files(files, input_format, listed, context)


def _open_files(
    files: list[InputFile], input_format: InputFormat, listed: Listing, context: ReadContext
) -> list[Source]:
    """Return the sources of consecutive files of one input, which all have this format."""
    options = context.options
    if input_format.local_only and files[0].is_remote:
        raise files[0].make_error(
            "Files of token ids must be local. Download them, and name the local copies."
        )
    if options["encoding"]:
        files = [replace(file, encoding=options["encoding"]) for file in files]
    sources: list[Source] = []
    if input_format.source_of_many_files:
        name = files[0].name if files[0].is_copy else listed.name
        is_format_named = bool(options["format"])
        sources.append(
            input_format.source_of_many_files(
                name, files, listed.prefix, is_format_named, listed.base
            )
        )
    elif input_format.source_per_file:
        sources += [input_format.source_per_file(file, context) for file in files]
    for source in sources:
        source.format = input_format.name
    return sources


def _choose_format(file: InputFile, options: ReadOptions) -> str:
    """Return the name of a file's format: by --format, by its suffix, or by the options for text."""
    if options["format"]:
        return options["format"]
    format_name = _format_by_suffix(file.name)
    if format_name != "text":
        return format_name
    if options["separator"] is not None:
        return "separated"
    if options["newline_marker"] is not None:
        return "lines"
    return "text"


def _format_by_suffix(name: str) -> str:
    """Return the format that a file's suffix implies, past any compression's. The default is text."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _FORMAT_BY_SUFFIX.get(suffix, "text")


def _main_file_of_pair(path: str) -> str | None:
    """Return the path of the token file that this index or labels file belongs to, or else None.

    The source of the main file reads both, so the other file gets no source if both are listed.
    """
    if os.path.basename(path) == "labels.npy":  # LongAlign
        return path.removesuffix("labels.npy") + "inputs.npy"
    if path.endswith(".csv.gz"):  # Dolma
        return path.removesuffix(".csv.gz") + ".npy"
    if path.endswith(".ds.index"):  # datatrove
        return path.removesuffix(".index")
    if path.endswith(".idx"):  # Megatron
        return path.removesuffix(".idx") + ".bin"
    return None


def _has_packed_source(sources: Sequence[Source]) -> bool:
    return any(isinstance(source, packed.PackedSource) for source in sources)


def check_no_overlap(sources: Sequence[Source], options: PackOptions) -> None:
    """Refuse inputs that would give a document twice, or whose folders would be confused."""
    files = [file for source in sources for file in source.files]
    if len(files) > 1:
        _check_files_are_distinct(files)

    input_folders = {source.base for source in sources if isinstance(source, MultiFileSource)}
    input_folders.discard(None)
    grouping_fields = (options["keep_together"], options["related_by"])
    groups_by_path = "root" in grouping_fields or "folder" in grouping_fields
    if groups_by_path and len(input_folders) > 1:
        raise DefragError(
            "Documents from several input folders cannot be grouped by 'folder' or 'root'. Paths "
            "are relative to each input folder, so subfolders with the same name would be "
            "treated as one. Instead, name the folder above them as the input, and choose the "
            "files with --include."
        )


def _check_files_are_distinct(files: list[InputFile]) -> None:
    local_paths = listing.resolve_links([file.path for file in files if not file.is_remote])
    urls = [file.path for file in files if file.is_remote]
    for path, count in Counter(local_paths + urls).items():
        if count > 1:
            raise DefragError(
                f"{redact_url(path)} is named more than once, perhaps through a link. Name each "
                "file only once. To repeat data, blend packed folders with "
                "'defrag shuffle --weights'."
            )
