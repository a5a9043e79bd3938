"""Lists the files below a folder, a glob or a URL, and applies --include and --exclude to them.

`inputs.py` calls this module for any input that is more than one local file. Files are listed in
sorted path order, which fixes the documents' numbers. Every file that is left out is recorded.
"""

import fnmatch
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from defrag.folder.manifest import SkippedFile, locate_validation_folder
from defrag.options import ReadOptions
from defrag.read.files import InputFile, locate_url
from defrag.support.errors import DefragError, redact_url
from defrag.support.stores import (
    Location,
    Url,
    fetch_file_info,
    is_folder_marker,
    open_file_system,
    with_strict_listing,
)

# Files and folders with these names are skipped, like hidden ones.
_NEVER_DATA = ("_SUCCESS", "__pycache__", "_metadata", "_common_metadata", "Thumbs.db")
_EXCLUDED = "matched by --exclude"
_DUPLICATE_LINK = "a link to what is read under another name"


@dataclass
class Listing:
    """The files of one input."""

    #: The input as the user named it.
    name: str
    #: The files to read, in order.
    files: list[InputFile]
    #: The locations of what the name stands for: a file, a folder, or a glob's matches. A location
    #: does not depend on how the name was spelled, and a folder's ends in a slash.
    matches: list[str]
    #: If the input is a folder, its path, with which the files' names start. Otherwise "".
    prefix: str = ""
    skipped: list[SkippedFile] = field(default_factory=list)
    #: Whether --exclude leaves out the whole input.
    is_excluded: bool = False
    #: Whether the input declares its splits, and only the wanted one is listed.
    is_split_chosen: bool = False
    #: The location of the folder from which the paths of text files count, once it is chosen.
    base: str | None = None

    def skip(self, reasons: Mapping[InputFile, str]) -> None:
        """Move the files that have one of these reasons from `files` to `skipped`."""
        if not reasons:
            return
        for file in self.files:
            if file in reasons:
                self.skipped.append(SkippedFile(name=file.name, reason=reasons[file]))
        self.files = [file for file in self.files if file not in reasons]


def list_folder(folder: str, options: ReadOptions, output: Location | None) -> Listing:
    """List the files below a local folder, each once, except those in the run's `output`."""
    prefix = os.path.join(folder, "")
    reasons: dict[str, str] = {}
    path_filter = _PathFilter(options, [prefix], reasons)
    paths = _drop_duplicate_links(_walk(folder, path_filter, output), reasons)
    files = list(map(InputFile.local, paths))
    return Listing(folder, files, [locate(folder)], prefix, _list_skipped(reasons))


def list_glob_matches(
    pattern: str, matches: list[str], options: ReadOptions, output: Location | None
) -> Listing:
    """List the files that a local glob matched, and those below matched folders, each once."""
    real_path = functools.cache(os.path.realpath)
    output_prefixes = tuple(folder + os.sep for folder in _output_folders(output))
    reasons: dict[str, str] = {}
    path_filter = _make_glob_filter(pattern, options, reasons, extra_base="")
    paths: set[str] = set()
    locations = []
    for match in matches:
        is_folder = os.path.isdir(match)
        folder = match if is_folder else os.path.dirname(match)
        if (real_path(folder) + os.sep).startswith(output_prefixes):
            continue
        locations.append(locate(match))
        if is_folder:
            if path_filter.accepts_folder(match):
                folder_prefix = os.path.join(match, "")
                folder_filter = _make_glob_filter(pattern, options, reasons, folder_prefix)
                paths.update(_walk(match, folder_filter, output))
        elif path_filter.accepts_file(match):
            paths.add(match)
    # With "**", a file is met again below each matched folder, and one acceptance is enough.
    reasons = {name: reason for name, reason in reasons.items() if name not in paths}
    distinct_paths = _drop_duplicate_links(sorted(paths, key=_path_sort_key), reasons)
    files = list(map(InputFile.local, distinct_paths))
    return Listing(pattern, files, locations, skipped=_list_skipped(reasons))


def list_remote_files(url: str, options: ReadOptions, output: Location | None) -> Listing:
    """List the files that a URL of a file, a folder or a glob names, except those in `output`."""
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

    def spell(name: str) -> str:
        return redact_url(_build_url(name, url, system, path))

    def is_in_output(name: str) -> bool:
        return spell(name).startswith(output_prefixes)

    output_prefixes: tuple[str, ...] = ()
    if isinstance(output, Url):
        output_prefixes = (f"{output}/", f"{locate_validation_folder(output)}/")
    reasons: dict[str, str] = {}
    path_filter = _PathFilter(options, [root], reasons)
    if entry_type == "directory":
        matches = [root]
        entries = system.find(path, detail=True)
    elif entry_type == "file":
        matches = [path]
        entries = {path: system.info(path)}
    else:
        matches, entries = _expand_remote_glob(system, path)
        matches = [match for match in matches if not is_in_output(match)]
        path_filter = _make_glob_filter(path, options, reasons)
    if entry_type != "file":
        entries = {
            name: info
            for name, info in entries.items()
            if not is_folder_marker(name, info) and not is_in_output(name)
        }

    for name, info in entries.items():
        if info["type"] not in ("file", "directory") and path_filter.accepts_file(name):
            link = redact_url(system.unstrip_protocol(name))
            raise DefragError(
                f"{link} is a link, and links are not followed when the input is a URL. Name the "
                "link's target instead, or use a local path."
            )

    names = [name for name, info in entries.items() if info["type"] == "file"]
    if names != [path]:  # a file that is named by itself is read even if it is hidden
        names = sorted(filter(path_filter.accepts_file, names), key=_path_sort_key)
    files = [InputFile.remote(_build_url(name, url, system, path), entries[name]) for name in names]
    locations = [locate_url(spell(match)) for match in matches]
    prefix = spell(root) if entry_type == "directory" else ""
    skipped = _list_skipped({spell(name): reason for name, reason in reasons.items()})
    return Listing(url, files, locations, prefix, skipped)


def list_excluded_inputs(names: list[str], options: ReadOptions) -> dict[str, Listing]:
    """Return an empty listing for each of the named inputs that --exclude matches.

    A shell expands globs before defrag sees them, so --exclude must apply to named files too.
    """
    paths = [redact_url(name).rstrip("/") for name in names]
    base = _strip_last_part(os.path.commonprefix(paths))
    path_filter = _PathFilter(options | {"include": ()}, [base], {}, allows_hidden=True)
    excluded = {}
    for name, path in zip(names, paths, strict=True):
        is_file = os.path.isfile(name) or ("://" in name and not glob_base(path))
        if not is_file:
            # Only the last part of a folder or a glob counts: the patterns are for what lies in it.
            path = base + os.path.basename(path)
        if "*" not in path and not path_filter.accepts_file(path):
            location = locate_url(redact_url(name)) if "://" in name else locate(name)
            skipped = _list_skipped({redact_url(name): _EXCLUDED})
            excluded[name] = Listing(name, [], [location], skipped=skipped, is_excluded=True)
    if excluded.keys() == set(names):
        raise DefragError(
            f"--exclude leaves out every input, such as {redact_url(names[0])}. Use a narrower "
            "pattern, or name other inputs."
        )
    return excluded


def locate(path: str) -> str:
    """Return the location of a local file, or that of a local folder, which ends in a slash."""
    location = os.path.abspath(path).replace(os.sep, "/")
    return location.rstrip("/") + "/" if os.path.isdir(path) else location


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
    base is the top of the listing: the folders above it are never tested. Each path that is left
    out is added to `reasons`, unless a folder above it is left out too.
    """

    def __init__(
        self,
        options: ReadOptions,
        bases: Sequence[str],
        reasons: dict[str, str],
        *,
        allows_hidden: bool = False,
    ) -> None:
        self.reasons = reasons
        self._include = options["include"]
        self._exclude = options["exclude"]
        self._bases = bases
        self._allows_hidden = allows_hidden
        self._folder_verdicts: dict[str, bool] = {}

    def accepts_file(self, name: str) -> bool:
        if not self._accepts_path(name):
            return False
        if self._include and not self._matches_any(name, self._include):
            self.reasons[name] = "not matched by --include"
            return False
        return True

    def accepts_folder(self, name: str) -> bool:
        if name not in self._folder_verdicts:
            self._folder_verdicts[name] = self._accepts_path(name)
        return self._folder_verdicts[name]

    def _accepts_path(self, name: str) -> bool:
        """Return whether neither this path nor a folder above it is hidden or excluded."""
        name = name.rstrip("/")
        parent, _, last_part = relative_path(self._bases[0], name).rpartition("/")
        if parent and not self.accepts_folder(os.path.dirname(name)):
            return False
        is_dot_file = last_part.startswith(".") and last_part not in (".", "..")
        if is_dot_file and not self._allows_hidden:
            self.reasons[name] = "hidden"
        elif last_part in _NEVER_DATA and not self._allows_hidden:
            self.reasons[name] = "a marker or a cache"
        elif self._matches_any(name, self._exclude):
            self.reasons[name] = _EXCLUDED
        else:
            return True
        return False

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
    pattern: str, options: ReadOptions, reasons: dict[str, str], extra_base: str | None = None
) -> _PathFilter:
    """Make the filter for a glob's matches. It allows hidden paths if the glob spells out one.

    --include and --exclude count from the folder before the first wildcard, and from `extra_base`.
    """
    base = glob_base(pattern)
    bases = [base] if extra_base is None else [base, extra_base]
    names_hidden_folder = bool(re.search(r"(^|/)\.\w.*/", pattern[len(base) :]))
    return _PathFilter(options, bases, reasons, allows_hidden=names_hidden_folder)


def _walk(folder: str, path_filter: _PathFilter, output: Location | None) -> list[str]:
    """Return the sorted paths of the accepted files below a folder, following links to folders."""

    def raise_error(error: OSError) -> None:  # by default, os.walk skips what it cannot list
        raise error

    paths: list[str] = []
    output_folders = _output_folders(output)
    visited = set(output_folders)
    # Links join the end of this list, so that a folder is found under its own path if it can be.
    tops = [folder]
    for top in tops:
        for parent, folder_names, file_names in os.walk(top, onerror=raise_error):
            real_parent = os.path.realpath(parent)
            if real_parent in visited:
                if real_parent not in output_folders:
                    path_filter.reasons[parent] = _DUPLICATE_LINK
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


def _drop_duplicate_links(paths: list[str], reasons: dict[str, str]) -> list[str]:
    """Keep one path for each file: its real path if that is listed, and otherwise the first link.

    The other paths are added to `reasons`.
    """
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
    for real_path, path in pairs:
        if kept_paths[real_path] != path:
            reasons[path] = _DUPLICATE_LINK
    return sorted(kept_paths.values(), key=_path_sort_key)


def _list_skipped(reasons: Mapping[str, str]) -> list[SkippedFile]:
    names = sorted(reasons, key=_path_sort_key)
    return [SkippedFile(name=name, reason=reasons[name]) for name in names]


def _output_folders(output: Location | None) -> list[str]:
    """Return the real paths of a local output folder and of its validation folder."""
    if not isinstance(output, Path):
        return []
    return [os.path.realpath(str(folder)) for folder in (output, locate_validation_folder(output))]


def _path_sort_key(path: str) -> list[str]:
    return path.split(os.sep)


def _strip_last_part(path: str) -> str:
    """Remove what follows a path's last slash or backslash."""
    return re.sub(r"[^/\\]*$", "", path)


def _expand_remote_glob(system: Any, pattern: str) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """Return a glob's matches, and fsspec's details of them and of all below them, by path.

    A match that is a folder ends in a slash.
    """
    entries: dict[str, dict[str, Any]] = system.glob(pattern, detail=True)
    matches = []
    for name, info in list(entries.items()):
        if is_folder_marker(name, info):
            continue
        is_folder = info["type"] == "directory"
        matches.append(name.rstrip("/") + "/" if is_folder else name)
        if is_folder and "**" not in pattern:
            entries |= system.find(name, detail=True)
    return matches, entries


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
