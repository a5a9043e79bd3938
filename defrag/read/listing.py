"""Lists the files below a folder, a glob or a URL, and recognises those that are not training data.

`inputs.py` calls this module for any input that is more than one local file. Files are listed in
sorted path order, which fixes the documents' numbers. The tables at the top describe how corpora
are published: which files are side files, which belong to a held-out split, and which hold many
documents though they look like one. Supporting a new convention should take only a new row.
"""

import fnmatch
import functools
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from defrag.folder.manifest import locate_validation_folder
from defrag.options import ReadOptions
from defrag.read.files import InputFile
from defrag.support.errors import DefragError, first_line, import_extra, log, redact_url
from defrag.support.stores import fetch_file_info, open_file_system, with_strict_listing

#: The value of --split that reads every split.
ALL_SPLITS = "all"
# The words that name each split in a path, as in the Hugging Face Hub's own rule.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_ANY_SPLIT_WORD = re.compile("|".join(_SPLIT_WORDS.values()))

# Files and folders with these names are skipped in silence, like hidden ones.
_NEVER_DATA = ("_SUCCESS", "__pycache__", "_metadata", "_common_metadata", "Thumbs.db")


class SkipRule(NamedTuple):
    """A kind of file that lies among data files but is not data."""

    #: A regular expression that is searched for in a file's path below the input.
    pattern: str
    #: What such a file is, for the message.
    description: str
    #: Whether skipping it may lose data, so that the user gets a warning.
    warns: bool = False
    #: If set, the rule applies only where a companion file exists, whose path is this file's with
    #: the matched part replaced by this text.
    companion: str | None = None


_NAME_START = "(?:^|/)"
_SKIP_RULES = (
    SkipRule(rf"{_NAME_START}dataset_infos?\.json$|{_NAME_START}croissant\.json$", "a description"),
    SkipRule(
        rf"\.(sha1|sha256|sha512|md5|crc|lock)$|{_NAME_START}(SHA\d+|MD5)SUMS(\.txt)?$",
        "a checksum or a lock",
    ),
    SkipRule(
        rf"{_NAME_START}_(started|committed)_\w+$"
        rf"|{_NAME_START}_(delta_log|spark_metadata|change_data)/",
        "a log",
    ),
    SkipRule(r"\.ds\.(index|metadata|loss)$", "datatrove's side file"),
    SkipRule(r"\.csv\.gz$", "Dolma's side file", companion=".npy"),
    SkipRule(r"index\.json$", "the index of MDS shards", companion="shard.00000.mds"),
    SkipRule(r"index\.json$", "the index of MDS shards", companion="shard.00000.mds.zstd"),
    SkipRule(r"_stats\.json$", "WebDataset's side file", companion=".tar"),
    SkipRule(
        r"\.(gz|zst|zstd|bz2|xz)$", "compressed beside its own content", warns=True, companion=""
    ),
    SkipRule(
        rf"{_NAME_START}cache-[0-9a-f]{{16}}[^/]*\.arrow$", "a cache of `datasets`", warns=True
    ),
    SkipRule(
        rf"{_NAME_START}(_temporary|[^/]*\.incomplete)/|{_NAME_START}tmp[a-z0-9_]{{8}}$",
        "half written",
        warns=True,
    ),
    SkipRule(
        r"\.(incomplete|tmp|part|partial|crdownload|inprogress|_COPYING_|aria2)$",
        "half written",
        warns=True,
    ),
)

# In these kinds of folder, the files alone do not say which of them count. Each kind is recognised
# by the pattern of a path that it contains.
_UNREADABLE_FOLDERS = {
    r"metadata/[^/]*\.metadata\.json$": "an Iceberg table, whose old versions lie among its files",
    r"\.hoodie/": "a Hudi table, whose old versions lie among its files",
    r"_versions/[^/]*\.manifest$": "a Lance table",
    r"chunk-\d+-\d+(\.\w+)?\.bin$": "a LitData folder",
}
_USE_PYTHON_ADVICE = "open it with its own library, and pass its records to defrag.pack"

#: How much of the start of a text file `check_is_single_document` should be given.
SNIFF_BYTES = 1 << 16
# Each row has a pattern in the start of a file, what the file then holds, and the flag to read it.
_MULTI_DOCUMENT_SIGNS = (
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


# Listing files


def list_folder(folder: str, options: ReadOptions, output: Path | None) -> list[InputFile]:
    """List the files below a local folder, each once, except those in the run's `output`."""
    path_filter = _PathFilter(options, [os.path.join(folder, "")])
    paths = _drop_duplicate_links(_walk(folder, path_filter, output))
    return list(map(InputFile.local, paths))


def list_glob_matches(
    pattern: str, matches: list[str], options: ReadOptions, output: Path | None
) -> list[InputFile]:
    """List the files that a local glob matched, and those below matched folders, each once."""
    real_path = functools.cache(os.path.realpath)
    output_prefixes = tuple(folder + os.sep for folder in _output_folders(output))
    path_filter = _make_glob_filter(pattern, options, extra_base="")
    paths: set[str] = set()
    for match in matches:
        parent = real_path(os.path.dirname(match)) + os.sep
        if parent.startswith(output_prefixes):
            continue
        if os.path.isdir(match):
            if path_filter.accepts_folder(match):
                folder_filter = _make_glob_filter(pattern, options, os.path.join(match, ""))
                paths.update(_walk(match, folder_filter, output))
        elif path_filter.accepts_file(match):
            paths.add(match)
    distinct_paths = _drop_duplicate_links(sorted(paths, key=_path_sort_key))
    return list(map(InputFile.local, distinct_paths))


def list_remote_files(url: str, options: ReadOptions) -> tuple[list[InputFile], str]:
    """List the files that an fsspec URL names, which may be a file, a folder or a glob.

    Also returns the prefix of their names if the URL is a folder, and otherwise "".
    """
    system, path = open_file_system(url)
    system.invalidate_cache()  # an earlier call's listing would lack the files added since
    if path:
        root = path.rstrip("/") + "/"
        details = fetch_file_info(system, path) or {}
        entry_type = details.get("type")
    else:  # the top of an archive or a store
        root = ""
        entry_type = "directory"
    system = with_strict_listing(system)

    path_filter = _PathFilter(options, [root])
    if entry_type == "directory":
        entries = system.find(path, detail=True)
    elif entry_type == "file":
        entries = {path: system.info(path)}
    else:
        entries = _expand_remote_glob(system, path)
        path_filter = _make_glob_filter(path, options)

    for name, info in entries.items():
        if info["type"] not in ("file", "directory") and path_filter.accepts_file(name):
            link = redact_url(system.unstrip_protocol(name))
            problem = f"{link} is a link, which a URL's listing does not follow"
            raise DefragError(f"{problem}: name its target, or a local path")

    names = [name for name, info in entries.items() if info["type"] == "file"]
    if names != [path]:  # a file that is named by itself is read even if it is hidden
        names = sorted(filter(path_filter.accepts_file, names), key=_path_sort_key)
    files = [InputFile.remote(_build_url(name, url, system, path), entries[name]) for name in names]
    if entry_type != "directory":
        return files, ""
    return files, redact_url(_build_url(root, url, system, path))


def drop_excluded_inputs(names: list[str], options: ReadOptions) -> list[str]:
    """Return the named inputs that --exclude does not match, and warn about those that it does.

    A shell expands globs before defrag sees them, so --exclude must apply to named files too.
    """
    paths = [redact_url(name).rstrip("/") for name in names]
    base = _strip_last_part(os.path.commonprefix(paths))
    path_filter = _PathFilter(options | {"include": ()}, [base], allows_hidden=True)
    kept = []
    excluded = []
    for name, path in zip(names, paths, strict=True):
        is_file = os.path.isfile(name) or ("://" in name and not glob_base(path))
        if not is_file:
            # Only the last part of a folder or a glob counts: the patterns are for what lies in it.
            path = base + os.path.basename(path)
        if "*" in path or path_filter.accepts_file(path):
            kept.append(name)
        else:
            excluded.append(name)
    if excluded:
        example = f"such as {redact_url(excluded[0])}"
        if not kept:
            raise DefragError(f"--exclude leaves out every input, {example}")
        message = "--exclude leaves out %d of the inputs that are named, %s"
        log.warning(message, len(excluded), example)
    return kept


def glob_base(pattern: str) -> str:
    """Return the folder before a glob's first wildcard, with its slash; "" if there is no wildcard."""
    wildcard = re.search(r"[*?[]", pattern)
    if not wildcard:
        return ""
    return _strip_last_part(pattern[: wildcard.start()])


def relative_path(base: str, name: str) -> str:
    """Return the path `name` relative to `base`, or whole if it lies outside, with forward slashes."""
    # pathlib is too slow for every file of a large tree, so it gets only paths that need tidying.
    if name.startswith(base):
        rest = name[len(base) :]
        if not re.search(r"//|\./|\\|^/", rest):
            return rest
    path = PurePath(name)
    if path.is_relative_to(base):
        path = path.relative_to(base)
    return path.as_posix()


def resolve_links(paths: Sequence[str]) -> list[str]:
    """Return the `os.path.realpath` of each file, but resolve each folder only once, for speed."""
    resolve_folder = functools.cache(os.path.realpath)
    real_paths = []
    for path in paths:
        if os.path.islink(path):
            real_paths.append(os.path.realpath(path))
        else:
            folder, name = os.path.split(path)
            real_paths.append(os.path.join(resolve_folder(folder), name))
    return real_paths


class _PathFilter:
    """Applies --include and --exclude to paths, and leaves out hidden files and folders.

    A pattern may match a path's last part, or the path relative to any of the `bases`. The first
    base is the top of the listing: the folders above it are never tested.
    """

    def __init__(
        self, options: ReadOptions, bases: Sequence[str], *, allows_hidden: bool = False
    ) -> None:
        self._include = options["include"]
        self._exclude = options["exclude"]
        self._bases = bases
        self._allows_hidden = allows_hidden
        self._folder_verdicts: dict[str, bool] = {}

    def accepts_file(self, name: str) -> bool:
        if self._is_left_out(name):
            return False
        return not self._include or self._matches_any(name, self._include)

    def accepts_folder(self, name: str) -> bool:
        if name not in self._folder_verdicts:
            self._folder_verdicts[name] = not self._is_left_out(name)
        return self._folder_verdicts[name]

    def _is_left_out(self, name: str) -> bool:
        """Return whether this path, or a folder between it and the top, is hidden or excluded."""
        name = name.rstrip("/")
        parent, _, last_part = relative_path(self._bases[0], name).rpartition("/")
        is_dot_file = last_part.startswith(".") and last_part not in (".", "..")
        if (is_dot_file or last_part in _NEVER_DATA) and not self._allows_hidden:
            return True
        if self._matches_any(name, self._exclude):
            return True
        return bool(parent) and not self.accepts_folder(os.path.dirname(name))

    def _matches_any(self, name: str, patterns: Sequence[str]) -> bool:
        """Return whether any of the glob patterns matches any way of spelling this path."""
        for pattern in patterns:
            pattern = pattern.rstrip("/")
            spellings = [os.path.basename(name)]
            for base in self._bases:
                relative = relative_path(base, name)
                spellings += [relative, f"./{relative}"]
            may_be_whole_path = "/" in pattern and not pattern.startswith("*")
            if may_be_whole_path:
                spellings += [os.path.normpath(name), os.path.abspath(name)]
            if fnmatch.filter(spellings, pattern):
                return True
        return False


def _make_glob_filter(
    pattern: str, options: ReadOptions, extra_base: str | None = None
) -> _PathFilter:
    """Make the filter for a glob's matches. It allows hidden paths if the glob spells out one.

    --include and --exclude count from the folder before the first wildcard, and from `extra_base`.
    """
    base = glob_base(pattern)
    bases = [base] if extra_base is None else [base, extra_base]
    names_hidden_folder = bool(re.search(r"(^|/)\.\w.*/", pattern[len(base) :]))
    return _PathFilter(options, bases, allows_hidden=names_hidden_folder)


def _walk(folder: str, path_filter: _PathFilter, output: Path | None) -> list[str]:
    """Return the sorted paths of the accepted files below a folder, following links to folders."""

    def raise_error(error: OSError) -> None:  # by default, os.walk skips what it cannot list
        raise error

    paths: list[str] = []
    visited = set(_output_folders(output))
    # Links join the end of this list, so that a folder is found under its own path if it can be.
    tops = [folder]
    for top in tops:
        for parent, folder_names, file_names in os.walk(top, onerror=raise_error):
            real_parent = os.path.realpath(parent)
            if real_parent in visited:
                folder_names.clear()
                continue
            visited.add(real_parent)
            # os.walk descends only into the folders that stay in this list.
            folder_names[:] = [
                name
                for name in sorted(folder_names)
                if path_filter.accepts_folder(os.path.join(parent, name))
            ]
            subfolders = [os.path.join(parent, name) for name in folder_names]
            tops.extend(filter(os.path.islink, subfolders))
            files = [os.path.join(parent, name) for name in file_names]
            paths.extend(filter(path_filter.accepts_file, files))
    return sorted(paths, key=_path_sort_key)


def _drop_duplicate_links(paths: list[str]) -> list[str]:
    """Keep one path for each file: its real path if that is listed, and otherwise the first link."""
    real_paths = resolve_links(paths)
    if len(set(real_paths)) == len(paths):
        return paths
    pairs = list(zip(real_paths, paths, strict=True))
    kept_paths: dict[str, str] = {}
    for real_path, path in pairs:
        if real_path == os.path.abspath(path):
            kept_paths.setdefault(real_path, path)
    for real_path, path in pairs:
        kept_paths.setdefault(real_path, path)
    links = [path for real_path, path in pairs if kept_paths[real_path] != path]
    log.warning("%d links lead to files that are read already, such as %s", len(links), links[0])
    return sorted(kept_paths.values(), key=_path_sort_key)


def _output_folders(output: Path | None) -> list[str]:
    """Return the real paths of the output folder and of its validation folder."""
    if output is None:
        return []
    return [os.path.realpath(str(folder)) for folder in (output, locate_validation_folder(output))]


def _path_sort_key(path: str) -> list[str]:
    return path.split(os.sep)


def _strip_last_part(path: str) -> str:
    """Remove what follows a path's last slash or backslash."""
    return re.sub(r"[^/\\]*$", "", path)


def _expand_remote_glob(system: Any, pattern: str) -> dict[str, dict[str, Any]]:
    """Return fsspec's details of a glob's matches and of all below matched folders, by path."""
    entries: dict[str, dict[str, Any]] = system.glob(pattern, detail=True)
    if "**" not in pattern:
        for name, info in list(entries.items()):
            if info["type"] == "directory":
                entries |= system.find(name, detail=True)
    return entries


def _build_url(name: str, input_url: str, system: Any, input_path: str) -> str:
    """Return the URL of the path `name` in a file system, where `input_url` leads to `input_path`.

    The user's URL may hold a host, credentials, or the URL of an archive after "::". The file
    system's own paths lack those, so they are copied from it.
    """
    inner_url, separator, archive_url = input_url.partition("::")
    trimmed_url = inner_url.rstrip("/")
    trimmed_path = input_path.rstrip("/")
    if not input_path:
        url = inner_url + name
    elif trimmed_url.endswith(trimmed_path):
        url = trimmed_url.removesuffix(trimmed_path) + name
    else:
        url = system.unstrip_protocol(name)
    return f"{url}{separator}{archive_url}"


# Files that are not data


def match_skip_rules(paths: Sequence[str]) -> list[SkipRule | None]:
    """Return the first rule that says to skip each of one input's relative paths, or None."""
    all_paths = set(paths)
    # One combined search settles most paths, of which there may be millions.
    any_rule = re.compile("|".join(f"(?:{rule.pattern})" for rule in _SKIP_RULES))
    return [_find_skip_rule(path, all_paths) if any_rule.search(path) else None for path in paths]


def _find_skip_rule(path: str, all_paths: set[str]) -> SkipRule | None:
    for rule in _SKIP_RULES:
        if not re.search(rule.pattern, path):
            continue
        if rule.companion is None or re.sub(rule.pattern, rule.companion, path) in all_paths:
            return rule
    return None


def log_skipped_files(name: str, paths: Sequence[str], rules: Sequence[SkipRule | None]) -> None:
    """Log how many files of an input each rule skips. `rules` has the rule, if any, of each path."""
    for rule, count in Counter(filter(None, rules)).items():
        example = paths[rules.index(rule)]
        level = logging.WARNING if rule.warns else logging.INFO
        message = "%s: %d files are not read, such as %s, which is %s"
        log.log(level, message, name, count, example, rule.description)


def exclude_samples(name: str, paths: Sequence[str]) -> list[bool]:
    """Return whether to read each path: those in sample/ are not read if there is also a data/.

    FineWeb and corpora like it repeat a part of data/ under sample/.
    """
    top_folders = {path.partition("/")[0] for path in paths if "/" in path}
    if not {"data", "sample"} <= top_folders:
        return [True] * len(paths)
    log.warning("%s: sample/ is taken for a part of data/, and not read", name)
    return [not path.startswith("sample/") for path in paths]


def check_folder_is_readable(name: str, paths: Sequence[str], folder: str) -> None:
    """Refuse a table or a cache that would give wrong data if all its files were simply read.

    `name` is the input as the user gave it, and `paths` are its files relative to `folder`.
    """
    if os.path.isdir(os.path.join(folder, ".hoodie")):  # it is hidden, so no listing shows it
        paths = [".hoodie/"]
    for pattern, description in _UNREADABLE_FOLDERS.items():
        sign = re.compile(_NAME_START + pattern)
        if any(map(sign.search, paths)):
            raise DefragError(f"{name} is {description}: {_USE_PYTHON_ADVICE}")
    if os.path.isdir(folder) and {"blobs", "snapshots"} <= set(os.listdir(folder)):
        raise DefragError(f"{name} is a cache of the Hub: name one folder of its snapshots")


def check_is_single_document(name: str, head: bytes) -> None:
    """Refuse to read a file as one document if its first bytes show that it holds many."""
    for pattern, content, flag in _MULTI_DOCUMENT_SIGNS:
        if re.search(pattern, head):
            advice = f"pass {flag}, or --format text for one document"
            raise DefragError(f"{name} holds {content}: {advice}")


# Splits


def infer_split(path: str) -> str | None:
    """Return "train", "validation" or "test" if a path names that split, and otherwise None.

    The innermost part that is a split's name ("test", "test-0.jsonl") decides. Failing that, the
    innermost that has one as a word ("c4_test.jsonl") does. A Hive partition counts only if its key
    is "split".
    """
    path = path.lower()
    if not _ANY_SPLIT_WORD.search(path):  # this settles most paths, of which there may be millions
        return None
    parts = [part.removeprefix("split=") for part in reversed(path.split("/"))]
    parts = [part for part in parts if "=" not in part]
    as_whole_name = r"^({})([-._]?\d|\.|$)"
    as_word = r"(^|[-._ \d])({})([-._ \d]|$)"
    for template, part in itertools.product((as_whole_name, as_word), parts):
        for split, words in _SPLIT_WORDS.items():
            if re.search(template.format(words), part):
                return split
    return None


def select_split(name: str, paths: Sequence[str], wanted: str | None) -> list[bool]:
    """Return whether to read each path of the input called `name`. `wanted` is the value of --split.

    Without --split, the validation and test files are left out if there are also training files.
    """
    if wanted == ALL_SPLITS:
        return [True] * len(paths)
    splits = list(map(infer_split, paths))
    if wanted:
        return _select_named_split(name, paths, splits, wanted)

    is_held_out = list(map(_is_held_out, splits))
    if "train" not in splits:
        if not all(is_held_out):  # a user who names only held-out files means to pack them
            warn_of_held_out_paths(paths)
        return [True] * len(paths)
    for split, count in Counter(filter(_is_held_out, splits)).items():
        message = "%s: the %s split is not read (%d files, such as %s); --split chooses"
        log.warning(message, name, split, count, paths[splits.index(split)])
    return [not held_out for held_out in is_held_out]


def _select_named_split(
    name: str, paths: Sequence[str], splits: Sequence[str | None], wanted: str
) -> list[bool]:
    """Return whether each path is in the `wanted` split, and raise an error if none is.

    A standard name also selects its synonyms, by the paths' inferred `splits`. Any other name, such
    as "train_sft", must occur in the path.
    """
    standard_names = [split for split, words in _SPLIT_WORDS.items() if wanted in words.split("|")]
    if standard_names:
        is_wanted = [split in standard_names for split in splits]
    else:
        pattern = re.compile(rf"(^|[-./=]){re.escape(wanted)}([-./]|_?\d)")
        is_wanted = [bool(pattern.search(path)) for path in paths]
    if not any(is_wanted):
        available = ", ".join(dict.fromkeys(filter(None, splits)))
        description = f"the splits {available}" if available else "no splits"
        raise DefragError(f"{name} has {description}, not {wanted!r}")
    return is_wanted


def warn_of_held_out_inputs(names: Sequence[str]) -> None:
    """Warn if some, but not all, of the files that the user named look like a held-out split."""
    files = list(filter(os.path.isfile, names))
    base = os.path.dirname(os.path.commonprefix(files))
    paths = [relative_path(base, file) for file in files]
    if not all(_is_held_out(infer_split(path)) for path in paths):
        warn_of_held_out_paths(paths)


def warn_of_held_out_paths(paths: Sequence[str]) -> None:
    """Warn about the first of these paths, all of which are read, that looks like a held-out split."""
    for path in paths:
        if _is_held_out(infer_split(path)):
            advice = "if it is one, leave it out with --exclude"
            log.warning("%s is named like a held-out split, and is packed; %s", path, advice)
            return


def _is_held_out(split: str | None) -> bool:
    return split in ("validation", "test")


# Delta tables


def drop_stale_delta_files(files: list[InputFile]) -> list[InputFile]:
    """Leave out the local Parquet files that belong only to old versions of a Delta table."""
    find_table = functools.cache(_find_delta_table)
    list_current_files = functools.cache(_list_current_delta_files)
    kept = []
    for file in files:
        table = None
        if file.name.endswith(".parquet") and not file.is_remote:
            table = find_table(os.path.dirname(file.path))
        if table is None or os.path.realpath(file.path) in list_current_files(table):
            kept.append(file)
    if len(kept) < len(files):
        message = "%d files are only in old versions of a Delta table, and not read"
        log.info(message, len(files) - len(kept))
    return kept


def _find_delta_table(folder: str) -> str | None:
    """Return this absolute folder, or the nearest above it, that is a Delta table, or else None."""
    while not os.path.isdir(os.path.join(folder, "_delta_log")):
        parent = os.path.dirname(folder)
        if parent == folder:
            return None
        folder = parent
    return folder


def _list_current_delta_files(folder: str) -> set[str]:
    """Return the real paths of the files that make up the newest version of a Delta table."""
    try:
        deltalake = import_extra("deltalake", "delta")
    except DefragError as error:
        raise DefragError(f"{folder} is a Delta table, and {error}") from error
    try:
        table = deltalake.DeltaTable(folder)
        configuration = table.metadata().configuration
        uris = table.file_uris()
    except deltalake.exceptions.DeltaError as error:
        problem = f"{folder} is a Delta table that cannot be read"
        raise DefragError(f"{problem}: {first_line(error)}") from error

    renames_columns = configuration.get("delta.columnMapping.mode", "none") != "none"
    if renames_columns or "deletionVectors" in (table.protocol().reader_features or ()):
        problem = "is a Delta table whose files may hold deleted rows, or other names of columns"
        raise DefragError(f"{folder} {problem}: {_USE_PYTHON_ADVICE}")

    paths = set()
    for uri in uris:
        path = uri if os.path.exists(uri) else unquote(uri.removeprefix("file://"))
        paths.add(os.path.realpath(path))
    return paths
