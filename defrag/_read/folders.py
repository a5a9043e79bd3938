"""List the files below a folder or a URL, in sorted path order."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path, PurePath

from .._core.errors import DefragError
from .._core.options import ReadOptions
from .streams import File

_NEVER_DATA = ("_SUCCESS", "__pycache__", "_metadata", "_common_metadata", "Thumbs.db")


def path_order(path: str) -> tuple[str, ...]:
    return PurePath(path).parts


def walk(folder: str, options: ReadOptions, output: Path | None) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    paths, visited = [], {os.path.realpath(output)} if output else set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(root) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(root))
        below = PurePath(os.path.relpath(root, folder))
        folders[:] = sorted(name for name in folders if not _left_out(below / name, options))
        paths += [os.path.join(root, name) for name in names if _wanted(below / name, options)]
    return sorted(paths, key=path_order)


def matched_files(matches: list[str], options: ReadOptions, output: Path | None) -> list[str]:
    """A glob's files, and those below its folders, each once."""
    paths = set()
    for match in matches:
        if os.path.isdir(match):
            paths.update(walk(match, options, output))
        elif _wanted(PurePath(match), options):
            paths.add(match)
    return sorted(paths, key=path_order)


def remote_files(url: str, options: ReadOptions) -> tuple[list[File], str]:
    """The files that an fsspec URL names and, if it is a folder, what their names start with."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DefragError(f"{url}: {error}") from error
    if is_folder := system.isdir(path):
        root = path.rstrip("/") + "/"
        found = {
            name: info
            for name, info in system.find(path, detail=True).items()
            if _wanted(relative := PurePath(name.removeprefix(root)), options)
            and not any(_left_out(parent, options) for parent in relative.parents[:-1])
        }
    else:
        found = {path: system.info(path)} if system.isfile(path) else system.glob(path, detail=True)
    # The URL's own start may hold a host or credentials, which the file system's names lack.
    start = url.rstrip("/").removesuffix(path.rstrip("/"))
    as_url = (lambda name: start + name) if start != url.rstrip("/") else system.unstrip_protocol
    names = sorted((name for name, info in found.items() if info["type"] == "file"), key=path_order)
    files = [File.remote(as_url(name), found[name]) for name in names]
    return files, File.public_name(as_url(root)) if is_folder else ""


def _wanted(relative: PurePath, options: ReadOptions) -> bool:
    return not _left_out(relative, options) and _matches(relative, options["include"] or ["*"])


def _left_out(relative: PurePath, options: ReadOptions) -> bool:
    hidden = relative.name.startswith(".") or relative.name in _NEVER_DATA
    return hidden or _matches(relative, options["exclude"])


def _matches(relative: PurePath, patterns: Iterable[str]) -> bool:
    """A pattern matches the path below the folder, or just its last part."""
    names = relative.as_posix(), relative.name, f"./{relative.as_posix()}"
    return any(fnmatch.filter(names, pattern.rstrip("/")) for pattern in patterns)
