"""This module reaches object stores such as S3 through fsspec, and retries failed requests.

`Url` stands in for a `Path` where a folder is in a store. The rest decides which network failures
are transient, and so are worth another try. A run on local files calls nothing here.
"""

import errno
import fnmatch
import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias, TypeVar

from defrag.support.errors import DefragError, first_line, log, redact_url

T = TypeVar("T")
#: What fsspec's `info` says about a file: its "size", its "type", and keys that differ by store.
FileInfo = dict[str, Any]

#: The keys of a `FileInfo` whose values change when the file does. The most reliable come first.
VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified")

#: The bytes in one request of a download. More is faster, but a failed request then costs more.
_DOWNLOAD_BYTES = 16 << 20
_MAX_ATTEMPTS = 4
#: The seconds before the first retry. Each further wait is four times as long.
_FIRST_WAIT = 0.5
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError)
#: In httpx, botocore and aiohttp, a lost connection is not an OSError. Their classes are recognised
#: by name, since those libraries may not be installed.
_LOST_CONNECTION_CLASSES = {
    "TransportError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ClientConnectionError",
    "ClientPayloadError",
}


@dataclass(frozen=True, order=True)
class Url:
    """A file or folder in an object store, with those methods of a `Path` that defrag needs.

    Unlike fsspec's own methods, these never take a failed request for an absent file.
    """

    #: The whole URL, which may hold a password. `str()` gives it without.
    text: str

    def __str__(self) -> str:
        return redact_url(self.text)

    def __truediv__(self, name: str | Path) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def absolute(self) -> "Url":
        return self

    def exists(self) -> bool:
        return self._request(fetch_file_info) is not None

    def is_file(self) -> bool:
        return self.read_stamp() is not None

    def is_dir(self) -> bool:
        info = self._request(fetch_file_info)
        return info is not None and info.get("type") == "directory"

    def read_stamp(self) -> tuple[int, str] | None:
        """Return the file's size and version, which show whether it changed. None if it is no file."""
        info = self._request(fetch_file_info)
        if info and info["type"] == "file":
            return _extract_stamp(info)
        return None

    def listing(self) -> dict[str, tuple[int, str]]:
        """Return the size and version of every file below this folder, by its relative path."""
        return self._request(_list_stamps)

    def glob(self, pattern: str) -> list["Url"]:
        """Return the files and folders directly in this folder whose names match the pattern."""
        names = {path.partition("/")[0] for path in self.listing()}
        return [self / name for name in fnmatch.filter(names, pattern)]

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Return the file's content, or only the bytes from `start` up to `stop`."""
        data = self._request(lambda system, path: system.cat_file(path, start=start, end=stop))
        return bytes(data)

    def copy_to(self, file: BinaryIO, size: int) -> None:
        """Download the file, which has `size` bytes, in pieces that are retried one by one."""
        for piece in self._read_pieces(size):
            file.write(piece)

    def has_content_of(self, local: Path) -> bool:
        """Return whether this file exists, and has the same bytes as a local one.

        On S3 the version of most files is their MD5. Any other file is read to compare it.
        """
        stamp = self.read_stamp()
        if stamp is None or stamp[0] != local.stat().st_size:
            return False
        size, version = stamp
        with local.open("rb") as file:
            md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
            if version.strip('"') == md5.hexdigest():
                return True
            file.seek(0)
            return all(piece == file.read(len(piece)) for piece in self._read_pieces(size))

    def write_bytes(self, data: bytes) -> None:
        self._upload(lambda system, path: system.pipe_file(path, data))

    def copy_from(self, local: Path) -> None:
        """Upload a local file to this URL."""
        self._upload(lambda system, path: system.put_file(str(local), path))

    def copy_within_store(self, source: "Url") -> None:
        """Copy another file of the same store to this URL."""

        def copy(system: Any, path: str) -> None:
            _, source_path = open_file_system(source.text)
            try:
                system.cp_file(source_path, path)
            except NotImplementedError:  # SFTP, for one, can copy only by way of the client
                with tempfile.TemporaryDirectory() as folder:
                    local = str(Path(folder, source.name))
                    system.get_file(source_path, local)
                    system.put_file(local, path)

        self._upload(copy)

    def unlink(self, missing_ok: Literal[True] = True) -> None:
        """Delete the file if it exists."""

        def delete(system: Any, path: str) -> None:
            # An earlier attempt, whose answer was lost, may have deleted it already.
            if fetch_file_info(system, path):
                system.rm_file(path)

        self._request(delete, "cannot be deleted")

    def remove_empty_folders(self) -> None:
        """Delete this folder, whose files are deleted already, if the store has real folders."""

        def delete(system: Any, path: str) -> None:
            if not system.async_impl and fetch_file_info(system, path):
                system.rm(path, recursive=True)

        self._request(delete, "cannot be deleted")

    def _read_pieces(self, size: int) -> Iterator[bytes]:
        """Yield the content of the file, which has `size` bytes, with one request for each piece."""
        for start in range(0, size, _DOWNLOAD_BYTES):
            yield self.read_bytes(start, min(start + _DOWNLOAD_BYTES, size))

    def _upload(self, write: Callable[[Any, str], None]) -> None:
        """Call `write(file_system, path)` with retries, after making any folders that it needs."""

        def make_folder_and_write(system: Any, path: str) -> None:
            # Object stores, which fsspec implements asynchronously, have no folders. There,
            # `makedirs` would create a bucket.
            if not system.async_impl:
                system.makedirs(system._parent(path), exist_ok=True)
            write(system, path)

        try:
            self._request(make_folder_and_write, "cannot be written")
        except FileNotFoundError as error:
            raise DefragError(
                f"{self} cannot be written ({error.__cause__}). Check that its bucket or folder "
                "exists."
            ) from error

    def _request(self, request: Callable[[Any, str], T], failure: str = "cannot be read") -> T:
        """Return `request(file_system, path)` for this URL, with retries and no cached listings.

        `failure` is what the error says about this URL if the request keeps failing.
        """

        def attempt() -> T:
            # The file system is looked up each time, because it does not survive a fork.
            system, path = open_file_system(self.text)
            system.invalidate_cache()
            return request(system, path)

        try:
            return call_over_network(attempt, str(self), failure)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such file or bucket", str(self)) from error


#: Where a packed folder or one of its files is: on a disk or in an object store.
Location: TypeAlias = Path | Url


def open_file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the URL's path within it."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DefragError(
            f"{redact_url(url)} cannot be opened ({error}). Check the URL, and that the package "
            "for this kind of store is installed."
        ) from error
    return system, path


def fetch_file_info(system: Any, path: str) -> FileInfo | None:
    """Return what an fsspec file system says about a path, or None if nothing is there."""
    try:
        return dict(system.info(path))
    except FileNotFoundError:
        return None


def is_folder_marker(path: str, info: FileInfo) -> bool:
    """Return whether an object only stands for a folder, which an object store does not have.

    S3's console makes one named "corpus/", and Hadoop and EMR make an empty "corpus_$folder$".
    """
    if info["type"] != "file":
        return False
    return path.endswith("/") or (path.endswith("_$folder$") and info["size"] == 0)


def with_strict_listing(system: Any) -> Any:
    """Return an fsspec file system whose `find` raises an error for a folder that it cannot list.

    fsspec's generic `find` silently leaves such a folder out, and its `on_error` holds only for the
    top folder. So `walk` is patched, on a private copy. A store with its own `find` needs no patch.
    """
    from fsspec import AbstractFileSystem

    system_class = type(system)
    if system_class.find is not AbstractFileSystem.find:
        return system
    options = system.storage_options | {"skip_instance_cache": True}
    private_copy = system_class(*system.storage_args, **options)
    private_copy.walk = functools.partial(private_copy.walk, on_error="raise")
    return private_copy


def _list_stamps(system: Any, folder: str) -> dict[str, tuple[int, str]]:
    """Return the size and version of every file below a folder, by its relative path."""
    if not fetch_file_info(system, folder):
        return {}
    prefix = folder.strip("/") + "/"
    stamps = {}
    for path, info in with_strict_listing(system).find(folder, detail=True).items():
        path = path.lstrip("/")
        if info["type"] == "file" and path.startswith(prefix) and not is_folder_marker(path, info):
            stamps[path.removeprefix(prefix)] = _extract_stamp(info)
    return stamps


def _extract_stamp(info: FileInfo) -> tuple[int, str]:
    """Return a file's size and its version, which is empty if the store gives none."""
    for key in VERSION_KEYS:
        if key in info:
            return info["size"], str(info[key])
    return info["size"], ""


def call_over_network(work: Callable[[], T], name: str, failure: str = "cannot be read") -> T:
    """Return `work()`, retrying it after transient network errors.

    If the network or the store is at fault in the end, the error becomes a DefragError that says
    "`name` `failure`". FileNotFoundError and all other errors are raised as they are.
    """
    try:
        return call_with_retries(work, name, is_transient_network_error)
    except Exception as error:
        if isinstance(error, FileNotFoundError) or not _is_remote_error(error):
            raise
        cause = first_line(error) or type(error).__name__
        raise DefragError(
            f"{name} {failure} ({cause}). Check the address, your access rights and the network "
            "connection."
        ) from error


def call_with_retries(work: Callable[[], T], name: str, is_transient: Callable[[Any], bool]) -> T:
    """Return `work()`, retrying it with exponential backoff after each error that `is_transient`.

    Each retry is logged under `name`. The error of the last attempt is raised.
    """
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

    def log_retry(state: Any) -> None:
        cause = type(state.outcome.exception()).__name__
        log.warning(
            "A request for %s failed with %s, so defrag is trying again in %g s.",
            name,
            cause,
            state.next_action.sleep,
        )

    retrying = Retrying(
        stop=stop_after_attempt(_MAX_ATTEMPTS),
        wait=wait_exponential(_FIRST_WAIT, exp_base=4),
        retry=retry_if_exception(is_transient),
        before_sleep=log_retry,
        reraise=True,
    )
    return retrying(work)


def is_transient_network_error(error: Exception) -> bool:
    """Return whether an error may pass: a time-out, a rate limit, a 5xx or a lost connection."""
    status = find_http_status(error)
    if status is not None:
        return status in (408, 429) or status >= 500
    if _is_lost_connection(error):
        return True
    if not isinstance(error, OSError) or isinstance(error, _PERMANENT_ERRORS):
        return False
    return error.filename is None  # an error that names a file comes from the local disk


def find_http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status in an error of urllib, requests or httpx, or in one of its causes."""
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", getattr(error, "status", None))
        if isinstance(status, int):
            return status
        error = error.__cause__
    return None


def _is_remote_error(error: Exception) -> bool:
    """Return whether an error comes from the network or a store, and not from a local file or a bug."""
    if isinstance(error, OSError) and not (error.errno and error.filename):
        return True
    if _is_lost_connection(error):
        return True
    # botocore has classes of its own, for missing credentials among other things.
    return any(base.__module__.startswith("botocore") for base in type(error).__mro__)


def _is_lost_connection(error: Exception) -> bool:
    return any(base.__name__ in _LOST_CONNECTION_CLASSES for base in type(error).__mro__)
