"""List the files below a folder, a glob or a URL, in sorted path order."""

import fnmatch
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from .._folder.manifest import validation_folder
from .._options.options import ReadOptions
from .._support.errors import DefragError, log
from .._support.stores import details_of, file_system, public_name, strict
from .streams import File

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
