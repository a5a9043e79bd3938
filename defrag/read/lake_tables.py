"""Recognises Delta, Iceberg, Hudi and other tables, whose files alone do not say which rows count.

Such a table keeps deleted rows and old versions among its files, and lists the live ones in a log at
its root. The log is looked for above the files, so it is found whether the user named the root, a
partition, a glob or single files. A local Delta table is read by its log. The others are refused.
"""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

from defrag.read.base_folders import find_common_folder
from defrag.read.files import InputFile
from defrag.read.listing import Listing
from defrag.support.errors import DefragError, first_line, import_extra
from defrag.support.stores import call_over_network, fetch_file_info, open_file_system

_DELTA = "a Delta table"
_ICEBERG = "an Iceberg table, which keeps old versions among its files"
_HUDI = "a Hudi table, which keeps old versions among its files"
# Each of these kinds of folder is recognised by the pattern of a path that a listing of it has.
_KIND_BY_LISTED_PATH = {
    r"/metadata/[^/]*\.metadata\.json$": _ICEBERG,
    r"/_versions/[^/]*\.manifest$": "a Lance table",
    r"/chunk-\d+-\d+(\.\w+)?\.bin$": "a LitData folder",
}
_USE_PYTHON_ADVICE = (
    "It cannot be read directly. Open it with its own library, and pass its records to "
    "defrag.pack in Python."
)


def check_folder_is_readable(listing: Listing) -> None:
    """Refuse a folder or a glob whose files show that reading them all would give wrong data."""
    for pattern, kind in _KIND_BY_LISTED_PATH.items():
        sign = re.compile(pattern)
        if any(sign.search(file.location) for file in listing.files):
            raise DefragError(f"{listing.name} is {kind}. {_USE_PYTHON_ADVICE}")
    folder = find_common_folder(listing.matches)
    if not os.path.isdir(folder):
        return
    if os.path.isdir(folder + ".hoodie"):  # it is hidden, so no listing shows it
        raise DefragError(f"{listing.name} is {_HUDI}. {_USE_PYTHON_ADVICE}")
    if os.path.isdir(folder + "blobs") and os.path.isdir(folder + "snapshots"):
        raise DefragError(
            f"{listing.name} is a download cache of the Hugging Face Hub. Name one of the folders "
            "inside its 'snapshots' folder instead."
        )


class TableLogs:
    """The logs of the tables that a run's Parquet files belong to. Each is looked for only once."""

    def __init__(self, listed_locations: Collection[str], excluded_patterns: Sequence[str]) -> None:
        self._listed_locations = listed_locations
        self._excluded_patterns = excluded_patterns
        self._find_local_table = functools.cache(_find_local_table)
        self._list_live_files = functools.cache(_list_live_delta_files)
        self._checked_remote_folders: set[str] = set()
        self._checked_scopes: set[tuple[str, str]] = set()

    def check_listed_tables(self, listing: Listing) -> None:
        """Raise an error if a local table whose log is listed lacks a live file, or all of them."""
        for file in listing.files:
            root, is_in_log, _ = file.location.partition("/_delta_log/")
            if is_in_log and not file.is_remote:
                self._check_no_live_file_missing(root, listing)

    def find_stale_files(self, listing: Listing, files: Sequence[InputFile]) -> list[InputFile]:
        """Return those of an input's Parquet files that only old versions of a Delta table have.

        Raises an error for any other kind of table, and for a table that lacks a live file.
        """
        if files[0].is_remote:
            self._check_no_remote_table(listing, files)
            return []
        stale_files = []
        for file in files:
            table = self._find_local_table(os.path.dirname(file.path))
            if table is None:  # A link may lead into a table.
                table = self._find_local_table(os.path.dirname(os.path.realpath(file.path)))
            if table is None:
                continue
            root, kind = table
            if kind != _DELTA:
                raise DefragError(f"{file.name} belongs to {kind}. {_USE_PYTHON_ADVICE}")
            self._check_no_live_file_missing(root, listing)
            if os.path.realpath(file.path) not in self._list_live_files(root):
                stale_files.append(file)
        return stale_files

    def _check_no_live_file_missing(self, root: str, listing: Listing) -> None:
        """Raise an error if a live file is missing from the table, or from its named partition."""
        is_partition = bool(listing.prefix) and listing.matches[0].startswith(root + "/")
        # A shell expands "table/*" to the log and the partitions, which stand for the whole table.
        is_log_named = f"{root}/_delta_log/" in self._listed_locations
        scope = listing.matches[0] if is_partition and not is_log_named else ""
        if (root, scope) in self._checked_scopes:
            return
        self._checked_scopes.add((root, scope))
        real_scope = os.path.join(os.path.realpath(scope), "") if scope else ""
        for path in sorted(self._list_live_files(root)):
            if not path.startswith(real_scope) or os.path.exists(path):
                continue
            parts = os.path.relpath(path, os.path.realpath(root)).split(os.sep)
            if not any(fnmatch.filter(parts, pattern) for pattern in self._excluded_patterns):
                raise DefragError(
                    f"The Delta table {root} lacks {'/'.join(parts)}, which its log lists. Restore "
                    "that file, or pass its name to --exclude to pack the table without its rows."
                )

    def _check_no_remote_table(self, listing: Listing, files: Sequence[InputFile]) -> None:
        """Raise an error if these files in a store belong to a table.

        Each look costs a request, so a log is looked for only where a writer would put it.
        """
        if any("/_delta_log/" in file.location for file in listing.files):
            raise _make_remote_table_error(listing.name, _DELTA)
        one_file_by_folder = {file.location.rpartition("/")[0]: file for file in files}
        for file in one_file_by_folder.values():
            system, path = open_file_system(file.path)
            for root in _list_possible_roots(path):
                location = file.location.removesuffix(path[len(root) :].lstrip("/"))
                if location in self._checked_remote_folders:
                    continue
                self._checked_remote_folders.add(location)
                is_below_listed_folder = listing.prefix and len(location) > len(listing.matches[0])
                if is_below_listed_folder:  # the listing would have shown a log
                    continue
                look = functools.partial(_identify_remote_table, system, root, path)
                kind = call_over_network(look, file.name)
                if kind:
                    raise _make_remote_table_error(file.name, kind)


def _make_remote_table_error(name: str, kind: str) -> DefragError:
    if kind == _DELTA:
        problem = f"{name} belongs to a Delta table, whose log defrag reads only on a local disk"
        return DefragError(f"{problem}. Download the whole table, and name the local copy.")
    return DefragError(f"{name} belongs to {kind}. {_USE_PYTHON_ADVICE}")


def _list_possible_roots(path: str) -> list[str]:
    """Return the folders that may be the root of a file's table, each with its slash.

    Between a root and a file lie only partitions, Iceberg's "data", and the numbers of a date or the
    two random characters that writers put there.
    """
    *folders, _ = path.split("/")
    roots = []
    while True:
        roots.append("".join(f"{folder}/" for folder in folders))
        is_top = len([folder for folder in folders if folder]) <= 1  # such as a bucket
        if is_top or not re.fullmatch(r".*=.*|data|\w\w|\d+", folders.pop()):
            return roots


def _identify_remote_table(system: Any, root: str, path: str) -> str | None:
    """Return the kind of the table at `root` in a store, if the file `path` belongs to one."""
    try:
        if fetch_file_info(system, root + "_delta_log"):
            return _DELTA
        if fetch_file_info(system, root + ".hoodie"):
            return _HUDI
        if path.startswith(root + "data/") and fetch_file_info(system, root + "metadata"):
            names = system.ls(root + "metadata", detail=False)
            if any(name.endswith(".metadata.json") for name in names):
                return _ICEBERG
    except PermissionError:
        # A user may be allowed to read some files and not to look around them.
        return None
    return None


def _find_local_table(folder: str) -> tuple[str, str] | None:
    """Return the root and the kind of the nearest table at or above this absolute folder, if any."""
    while True:
        parent, name = os.path.split(folder)
        if os.path.isdir(os.path.join(folder, "_delta_log")):
            return folder, _DELTA
        if os.path.isdir(os.path.join(folder, ".hoodie")):
            return folder, _HUDI
        if name == "data" and glob.glob("metadata/*.metadata.json", root_dir=parent):
            return parent, _ICEBERG
        if parent == folder:
            return None
        folder = parent


def _list_live_delta_files(root: str) -> set[str]:
    """Return the real paths of the files that make up the newest version of a Delta table."""
    try:
        deltalake = import_extra("deltalake", "delta")
    except DefragError as error:
        raise DefragError(f"{root} is a Delta table. {error}") from error
    try:
        table = deltalake.DeltaTable(root)
        configuration = table.metadata().configuration
        uris = table.file_uris()
    except deltalake.exceptions.DeltaError as error:
        problem = f"{root} is a Delta table that cannot be read"
        raise DefragError(f"{problem} ({first_line(error)}).") from error

    renames_columns = configuration.get("delta.columnMapping.mode", "none") != "none"
    if renames_columns or "deletionVectors" in (table.protocol().reader_features or ()):
        raise DefragError(
            f"{root} is a Delta table with deletion vectors or column mapping, so its files may "
            f"hold deleted rows or use other column names. {_USE_PYTHON_ADVICE}"
        )

    paths = set()
    for uri in uris:
        path = uri if os.path.exists(uri) else unquote(uri.removeprefix("file://"))
        paths.add(os.path.realpath(path))
    return paths
