"""List the files below a folder, a glob or a URL, in sorted path order.

How corpora are published, as tables: a new layout is a row.

They say what in a folder is no data, which files are held out, and what a text file really is.
"""

import fnmatch
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import unquote

from defrag.folder.manifest import validation_folder
from defrag.options import ReadOptions
from defrag.read.files import File
from defrag.support.errors import DefragError, first_line, log, require
from defrag.support.stores import details_of, file_system, public_name, strict

_NEVER_DATA = ("_SUCCESS", "__pycache__", "_metadata", "_common_metadata", "Thumbs.db")


def path_order(path: str) -> list[str]:
    return path.split(os.sep)


def glob_base(pattern: str) -> str:
    """The folder before the first wildcard."""
    fixed, *wild = re.split(r"[*?[]", pattern, maxsplit=1)
    return re.sub(r"[^/\\]*$", "", fixed) if wild else ""


def below(base: str, name: str) -> str:
    """With forward slashes. pathlib is too slow for every file of a large tree."""
    if name.startswith(base) and not re.search(r"//|\./|\\|^/", rest := name[len(base) :]):
        return rest
    path = PurePath(name)
    return (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()


class Choice:
    """--include and --exclude. A pattern matches a last part, or a path from one of the `bases` on."""

    def __init__(self, options: ReadOptions, *bases: str, hidden_too: bool = False) -> None:
        self._options, self._bases, self._hidden_too = options, bases, hidden_too
        self.takes_folder = functools.cache(self._is_kept)

    def takes_file(self, name: str) -> bool:
        include = self._options["include"]
        return self._is_kept(name) and (not include or self._matches(name, include))

    def _is_kept(self, name: str) -> bool:
        """Neither it, nor a folder that it lies in below the first base, is left out."""
        outer, _, last = below(self._bases[0], name := name.rstrip("/")).rpartition("/")
        is_hidden = (last.startswith(".") and last not in (".", "..")) or last in _NEVER_DATA
        if (is_hidden and not self._hidden_too) or self._matches(name, self._options["exclude"]):
            return False
        return not outer or self.takes_folder(os.path.dirname(name))

    def _matches(self, name: str, patterns: Sequence[str]) -> bool:
        for pattern in (pattern.rstrip("/") for pattern in patterns):
            names = [f"{start}{below(base, name)}" for base in self._bases for start in ("", "./")]
            names.append(os.path.basename(name))
            if "/" in pattern and not pattern.startswith("*"):  # it may spell the whole path
                names += [os.path.normpath(name), os.path.abspath(name)]
            if fnmatch.filter(names, pattern):
                return True
        return False


def _glob_choice(pattern: str, options: ReadOptions, *bases: str) -> Choice:
    base = glob_base(pattern)
    names_hidden = bool(re.search(r"(^|/)\.\w.*/", pattern[len(base) :]))
    return Choice(options, base, *bases, hidden_too=names_hidden)


def walk(folder: str, choice: Choice, output: Path | None) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    paths, visited, tops = list[str](), set(_written(output)), [folder]
    for top in tops:  # links come last, so that a folder is known by its own path if it can be
        for root, folders, names in os.walk(top, onerror=refuse):
            if os.path.realpath(root) in visited:
                folders.clear()
                continue
            visited.add(os.path.realpath(root))
            folders[:] = [f for f in sorted(folders) if choice.takes_folder(os.path.join(root, f))]
            tops += filter(os.path.islink, (os.path.join(root, name) for name in folders))
            paths += filter(choice.takes_file, (os.path.join(root, name) for name in names))
    return sorted(paths, key=path_order)


def each_once(paths: list[str]) -> list[str]:
    """Of the names of one file, its own if that is among them, and else the first."""
    real, own = real_paths(paths), dict[str, str]()
    if len(set(real)) == len(paths):
        return paths
    for place, path in sorted(
        zip(real, paths, strict=True), key=lambda p: p[0] != os.path.abspath(p[1])
    ):
        own.setdefault(place, path)
    links = [path for place, path in zip(real, paths, strict=True) if own[place] != path]
    log.warning("%d links lead to files that are read already, such as %s", len(links), links[0])
    return sorted(own.values(), key=path_order)


def real_paths(paths: Sequence[str]) -> list[str]:
    """Faster than realpath, which would look at every folder of every file."""
    folder = functools.cache(os.path.realpath)
    return [
        os.path.realpath(path)
        if os.path.islink(path)
        else os.path.join(folder(os.path.dirname(path)), os.path.basename(path))
        for path in paths
    ]


def _written(output: Path | None) -> list[str]:
    folders = (output, validation_folder(output)) if output else ()
    return [os.path.realpath(str(folder)) for folder in folders]


def matched_files(
    pattern: str, matches: list[str], options: ReadOptions, output: Path | None
) -> list[str]:
    """A glob's files, and those below its folders, each once."""
    paths = set[str]()
    real = functools.cache(os.path.realpath)
    choice = _glob_choice(pattern, options, "")
    written = tuple(path + os.sep for path in _written(output))
    for match in matches:
        if (real(os.path.dirname(match)) + os.sep).startswith(written):
            continue
        if not os.path.isdir(match):
            paths.update(filter(choice.takes_file, [match]))
        elif choice.takes_folder(match):
            within = _glob_choice(pattern, options, os.path.join(match, ""))
            paths.update(walk(match, within, output))
    return sorted(paths, key=path_order)


def excluded_inputs(names: list[str], options: ReadOptions) -> list[str]:
    """A shell has expanded its globs before we see them, so --exclude holds for named files too."""
    paths = [public_name(name).rstrip("/") for name in names]
    base = re.sub(r"[^/\\]*$", "", os.path.commonprefix(paths))
    choice = Choice(options | {"include": ()}, base, hidden_too=True)
    excluded = []
    for name, path in zip(names, paths, strict=True):
        is_file = os.path.isfile(name) or ("://" in name and not glob_base(path))
        # Of a folder or a glob only the last part counts, since the pattern is meant for what lies in it.
        matched = path if is_file else base + os.path.basename(path)
        if "*" not in matched and not choice.takes_file(matched):
            excluded.append(name)
    return excluded


def remote_files(url: str, options: ReadOptions) -> tuple[list[File], str]:
    """The files that an fsspec URL names and, if it is a folder, what their names start with."""
    system, path = file_system(url)
    system.invalidate_cache()  # an earlier call's listing would lack the files added since
    root = path.rstrip("/") + "/" if path else ""
    kind = (details_of(system, path) or {}).get("type") if path else "directory"
    system = strict(system)
    if is_folder := kind == "directory":
        found, choice = system.find(path, detail=True), Choice(options, root)
    elif kind == "file":
        found, choice = {path: system.info(path)}, Choice(options, root)
    else:
        found, choice = system.glob(path, detail=True), _glob_choice(path, options)
        for name, info in list(found.items()):
            if info["type"] == "directory" and "**" not in path:
                found |= system.find(name, detail=True)
    for name, info in found.items():
        if info["type"] not in ("file", "directory") and choice.takes_file(name):
            problem = (
                "a link, which a URL's listing does not follow: name its target, or a local path"
            )
            raise DefragError(f"{public_name(system.unstrip_protocol(name))} is {problem}")
    # The URL may hold a host, credentials or an archive's own URL, which the file system's names lack.
    inner, chained, outer = url.partition("::")
    start = inner.rstrip("/").removesuffix(path.rstrip("/")) if path else inner

    def as_url(name: str) -> str:
        has_path = inner.rstrip("/").endswith(path.rstrip("/"))
        return f"{start + name if has_path else system.unstrip_protocol(name)}{chained}{outer}"

    names = [name for name, info in found.items() if info["type"] == "file"]
    names = sorted(names if names == [path] else filter(choice.takes_file, names), key=path_order)
    files = [File.remote(as_url(name), found[name]) for name in names]
    return files, public_name(as_url(root)) if is_folder else ""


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
