"""Which reader a file gets."""

import itertools
import os
from collections.abc import Iterator, Sequence

from .._core.errors import DefragError
from .._core.options import InputFormatName, ReadOptions
from .._core.tables import table_of
from .reading import FileRun, InputFormat, Reading
from .rows import Source
from .streams import COMPRESSED_SUFFIXES, File

INPUT_FORMATS = table_of(f"{__package__}.formats", InputFormat, InputFormatName)
_BY_SUFFIX = {suffix: form.name for form in INPUT_FORMATS.values() for suffix in form.suffixes}


def format_by_name(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _BY_SUFFIX.get(suffix, "text")


def format_of(file: File, options: ReadOptions) -> str:
    by_name = format_by_name(file.name)
    lines = by_name == "text" and options["newline_marker"] is not None
    return options["format"] or ("lines" if lines else by_name)


def file_sources(
    name: str, files: Sequence[File], reading: Reading, prefix: str = ""
) -> Iterator[Source]:
    if not files:
        raise DefragError(f"{name}: no files to read")
    paths = {file.path for file in files}
    for chosen, alike in itertools.groupby(files, lambda file: format_of(file, reading.options)):
        form, run = INPUT_FORMATS[chosen], list(alike)
        if form.local_only and run[0].is_remote:
            raise DefragError(f"{run[0].name}: files of token ids must be local")
        if form.together:
            yield form.together(FileRun(name, run, prefix), reading)
        elif form.each:  # the two files of a pair are one source
            yield from (form.each(f, reading) for f in run if first_of_pair(f.path) not in paths)


def first_of_pair(path: str) -> str | None:
    if os.path.basename(path) == "labels.npy":
        return path.removesuffix("labels.npy") + "inputs.npy"
    return path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else None
