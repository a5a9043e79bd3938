"""Turn what the user named (files, globs, folders, URLs, data sets, iterables) into sources."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import DefragError
from .._files import read_json
from .._folder.manifest import MANIFEST
from .._settings import Settings
from .._tokenize.tokenizer import Tokenizer
from . import spool
from .folders import matched_files, remote_files, walk
from .formats import Formats, first_of_pair, format_by_name
from .rows import LazyRows, Source
from .streams import File, FileSource
from .texts import TextFiles

log = logging.getLogger("defrag")

_NOTES = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def find_sources(
    inputs: Any, settings: Settings, tokenizer: Tokenizer, scratch: Path, output: Path | None = None
) -> list[Source]:
    """What can be read only once is copied to `scratch`. Nothing under `output` is read."""
    names, formats = as_paths(inputs), Formats(settings, tokenizer)
    if names is None:
        sources = [spool.from_python(inputs, scratch / "input", settings.limit)]
    else:
        given = set(map(os.path.normpath, names))
        sources = [
            source
            for number, name in enumerate(names)
            if first_of_pair(os.path.normpath(name)) not in given
            for source in _sources_of(name, formats, scratch / str(number), output)
        ]
        _warn_of_repeats(sources)
    return sources if settings.limit is None else list(_limited(sources, settings.limit))


def _warn_of_repeats(sources: Sequence[Source]) -> None:
    files = [s.file for s in sources if isinstance(s, FileSource)]
    files += [file for s in sources if isinstance(s, TextFiles) for file in s.files]
    if repeats := [path for path, n in Counter(file.path for file in files).items() if n > 1]:
        more = f" and {len(repeats) - 1} more are" if len(repeats) > 1 else " is"
        name = File.public_name(repeats[0])
        log.warning("%s%s named more than once, and packed each time", name, more)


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
    return format_by_name(text) != "text" or ("." in text.strip(".") and os.path.isfile(text))


def _sources_of(
    name: str, formats: Formats, scratch: Path, output: Path | None
) -> Iterator[Source]:
    settings = formats.settings
    if settings.format == "dataset":
        yield spool.from_hub(name, settings, scratch)
    elif (
        any(os.path.isfile(os.path.join(name, n)) for n in ("state.json", "dataset_dict.json"))
        and not settings.format
    ):
        yield from formats.sources(name, _saved_dataset(Path(name), settings.split))
    elif settings.split or settings.subset:
        raise DefragError(
            f"{name}: --split and --subset need --format dataset, or a save_to_disk folder"
        )
    elif name == "-":
        yield from formats.sources(
            name, [spool.from_stdin(scratch, settings.format or settings.newline_marker)]
        )
    elif name.startswith(("http://", "https://")):
        yield from formats.sources(name, [spool.download(name, scratch)])
    elif "://" in name:
        files, prefix = remote_files(name, settings)
        yield from _folder(name, files, formats, prefix) if prefix else formats.sources(name, files)
    elif os.path.isdir(name):
        files = [File.local(path) for path in walk(name, settings, output)]
        yield from _folder(name, files, formats, os.path.join(name, ""))
    elif os.path.exists(name):
        yield from formats.sources(
            name, [File.local(name) if os.path.isfile(name) else spool.from_pipe(name, scratch)]
        )
    elif os.path.isfile(name + ".idx"):
        yield from formats.sources(name, [File.local(name + ".idx")])
    elif matches := glob.glob(name, recursive=True):
        paths = matched_files(matches, settings, output)
        yield from formats.sources(name, [File.local(path) for path in paths])
    else:
        raise DefragError(
            f"{name}: no such file or folder; for a data set on the hub, pass --format dataset"
        )


def _saved_dataset(folder: Path, split: str | None) -> list[File]:
    """The files of a `save_to_disk` folder. Others beside them may be caches of `map`."""
    try:
        if (folder / "dataset_dict.json").exists():
            folder /= spool.chosen_split(
                str(folder), read_json(folder / "dataset_dict.json")["splits"], split
            )
        names = [
            Path(entry["filename"]).name
            for entry in read_json(folder / "state.json")["_data_files"]
        ]
    except DefragError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DefragError(
            f"{folder}: its state.json is not from save_to_disk; name a --format"
        ) from error
    return [File.local(str(folder / name)) for name in names]


def _folder(name: str, files: Sequence[File], formats: Formats, prefix: str) -> Iterator[Source]:
    """A folder holds either data files, perhaps with a README, or one document a file."""
    settings, names = formats.settings, {file.name.removeprefix(prefix) for file in files}
    if {MANIFEST, "chunks-00000.npy"} <= names:
        raise DefragError(f"{name} is already packed; 'defrag shuffle' and 'defrag export' take it")
    notes = {
        f
        for f in files
        if os.path.basename(f.name).lower().split(".")[0] in _NOTES
        or f.name.endswith((".ds.index", ".ds.metadata"))
    }
    content = [file for file in files if file not in notes]
    data = [file for file in content if formats.of(file) != "text"]
    if not data:
        yield from formats.sources(name, files, prefix)
    elif settings.include or len(data) == len(content):
        if notes:
            log.warning(
                "%s: not data, so not read: %s", name, ", ".join(sorted(f.name for f in notes)[:5])
            )
        yield from formats.sources(name, content, prefix)
    else:
        other = next(file for file in content if formats.of(file) == "text")
        raise DefragError(
            f"{name} mixes data files ({data[0].name}) with others ({other.name}): choose with "
            "--include or --exclude, or read every file as one document with --format text"
        )


@dataclass(frozen=True)
class _Head:
    """A source up to a row of one of its blocks."""

    source: Source
    last_block: int
    rows: int

    def __getattr__(self, name: str) -> Any:
        if name == "source":  # not there yet while it is being unpickled
            raise AttributeError(name)
        return getattr(self.source, name)

    def blocks(self) -> Iterator[LazyRows]:
        for number, read in enumerate(self.source.blocks()):
            if number == self.last_block:
                yield lambda: read().take(range(self.rows))  # noqa: B023 - the loop ends here
                return
            yield read


def _limited(sources: Sequence[Source], left: int) -> Iterator[Any]:
    for source in sources:
        for number, read in enumerate(source.blocks()):
            if (count := len(read().lines)) >= left:
                yield _Head(source, number, left)
                return
            left -= count
        yield source
