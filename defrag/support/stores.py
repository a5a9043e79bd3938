"""Which failures of a network may pass, and so are worth another try.

A place in an object store. It has those of a Path's methods that defrag needs, and unlike
fsspec's own, they never take a failed request for an absent file.
"""

import fnmatch
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias, TypeVar

from defrag.support.errors import DefragError, first_line, log

T = TypeVar("T")

_FIRST_WAIT = 0.5  # seconds
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError)
# In httpx, botocore and aiohttp, a lost connection is no OSError.
_LOST = {
    "TransportError", "ConnectionError", "HTTPClientError", "IncompleteReadError",
    "ClientConnectionError", "ClientPayloadError",
}  # fmt: skip


def retried(work: Callable[[], T], name: str, is_passing: Callable[[Any], bool]) -> T:
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

    def say(state: Any) -> None:
        cause = type(state.outcome.exception()).__name__
        log.warning("%s: %s; trying again in %g s", name, cause, state.next_action.sleep)

    stop, wait = stop_after_attempt(4), wait_exponential(_FIRST_WAIT, exp_base=4)
    retry = retry_if_exception(is_passing)
    return Retrying(stop=stop, wait=wait, retry=retry, before_sleep=say, reraise=True)(work)


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, as urllib, requests and httpx each have it."""
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", getattr(error, "status", None))
        if isinstance(status, int):
            return status
        error = error.__cause__
    return None


def _is_lost_connection(error: Exception) -> bool:
    return any(kind.__name__ in _LOST for kind in type(error).__mro__)


def _is_of_a_store(error: Exception) -> bool:
    """Such as missing credentials."""
    return any(kind.__module__.startswith("botocore") for kind in type(error).__mro__)


def is_network_trouble(error: Exception) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    if _is_lost_connection(error):
        return True
    of_own_file = getattr(error, "filename", None) is not None
    return isinstance(error, OSError) and not isinstance(error, _LASTING) and not of_own_file


def over_network(work: Callable[[], T], name: str, failure: str = "cannot be read") -> T:
    try:
        return retried(work, name, is_network_trouble)
    except Exception as error:
        is_remote = isinstance(error, OSError) and not (error.errno and error.filename)
        is_remote = is_remote or _is_lost_connection(error) or _is_of_a_store(error)
        if isinstance(error, FileNotFoundError) or not is_remote:
            raise
        cause = first_line(error) or type(error).__name__
        raise DefragError(f"{name}: {failure} ({cause})") from error


Details = dict[str, Any]

VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified")
_PIECE = 16 << 20


def public_name(url: str) -> str:
    """Without a password or a signed query, since names go into messages and the manifest."""
    inner, *outer = (re.sub(r"(?<=://)[^/]*@|\?.*", "", part) for part in url.split("::"))
    # An archive's URL comes before its member's, so that a name ends in the file's own suffix.
    is_chain = re.match(r"\w+://(?!\[)", url) and not url.startswith("http")
    return "::".join([*outer[::-1], inner] if is_chain else [inner, *outer])


def file_system(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DefragError(f"{public_name(url)}: {error}") from error
    return system, path


def details_of(system: Any, path: str) -> Details | None:
    try:
        return dict(system.info(path))
    except FileNotFoundError:
        return None


def strict(system: Any) -> Any:
    """fsspec's own `find` leaves out a folder that it cannot list, and `on_error` holds only for the
    first. So this is a private copy of the file system, in which it holds for all."""
    from fsspec import AbstractFileSystem

    if (kind := type(system)).find is not AbstractFileSystem.find:
        return system
    own = kind(*system.storage_args, **system.storage_options | {"skip_instance_cache": True})
    own.walk = functools.partial(own.walk, on_error="raise")
    return own


def marks_in(details: Details) -> tuple[int, str]:
    """A file's size, and what else shows that it has changed."""
    return details["size"], str(next((details[key] for key in VERSION_KEYS if key in details), ""))


@dataclass(frozen=True, order=True)
class Url:
    text: str

    def __str__(self) -> str:
        return public_name(self.text)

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

    def _ask(self, request: Callable[[Any, str], T], failure: str = "cannot be read") -> T:
        def fresh() -> T:
            system, path = file_system(self.text)  # each time, since one does not outlast a fork
            system.invalidate_cache()
            return request(system, path)

        try:
            return over_network(fresh, str(self), failure)
        except FileNotFoundError as error:
            raise FileNotFoundError(2, "No such file or bucket", str(self)) from error

    def marks(self) -> tuple[int, str] | None:
        """None unless it is a file."""
        found = self._ask(details_of)
        return marks_in(found) if found and found["type"] == "file" else None

    def is_file(self) -> bool:
        return self.marks() is not None

    def is_dir(self) -> bool:
        return (self._ask(details_of) or {}).get("type") == "directory"

    def exists(self) -> bool:
        return self._ask(details_of) is not None

    def listing(self) -> dict[str, tuple[int, str]]:
        """The marks of all files below it, by their paths from there."""

        def below(system: Any, path: str) -> dict[str, tuple[int, str]]:
            found = strict(system).find(path, detail=True) if details_of(system, path) else {}
            own = {name.lstrip("/"): found[name] for name in found if found[name]["type"] == "file"}
            root = path.strip("/") + "/"
            return {
                n[len(root) :]: marks_in(own[n]) for n in own if n.startswith(root) and n != root
            }

        return self._ask(below)

    def glob(self, pattern: str) -> list["Url"]:
        names = {name.partition("/")[0] for name in self.listing()}
        return [self / name for name in fnmatch.filter(names, pattern)]

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self._ask(lambda system, path: system.cat_file(path, start=start, end=stop)))

    def copy_to(self, file: BinaryIO, size: int) -> None:
        """In pieces, so that a failed request costs only its own."""
        for start in range(0, size, _PIECE):
            file.write(self.read_bytes(start, min(start + _PIECE, size)))

    def write_bytes(self, data: bytes) -> None:
        self._put(lambda system, path: system.pipe_file(path, data))

    def copy_from(self, local: Path) -> None:
        self._put(lambda system, path: system.put_file(str(local), path))

    def _put(self, request: Callable[[Any, str], None]) -> None:
        def put(system: Any, path: str) -> None:
            if not system.async_impl:  # object stores have no folders, and would make a bucket
                system.makedirs(system._parent(path), exist_ok=True)
            request(system, path)

        try:
            self._ask(put, "cannot be written")
        except FileNotFoundError as error:
            raise DefragError(f"{self}: cannot be written ({error.__cause__})") from error

    def unlink(self, missing_ok: Literal[True] = True) -> None:
        def delete(system: Any, path: str) -> None:
            if details_of(system, path):  # a try whose answer was lost may have done it
                system.rm_file(path)

        self._ask(delete, "cannot be deleted")


Place: TypeAlias = Path | Url


def place_of(name: "str | os.PathLike[str] | Url") -> Place:
    """pathlib would make a URL a folder named `s3:`."""
    if isinstance(name, Url):
        return name
    if not re.match(r"\w{2,}://", text := os.fspath(name).removeprefix("file://")):
        if re.match(r"(s3a?|gc?s|az|abfss?|hf):/[^/]", text):
            raise DefragError(f"{text}: a URL has two slashes; pass it as a string, not as a Path")
        return Path(text)
    if "::" in text or text.startswith(("http://", "https://")):
        raise DefragError(
            f"{public_name(text)}: a folder must be local or in a store, such as s3://"
        )
    return Url(text.rstrip("/"))


def sizes_below(folder: Place) -> dict[str, int]:
    """Of its files, by their paths from there."""
    if isinstance(folder, Url):
        return {name: size for name, (size, _) in folder.listing().items()}
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def is_same(one: Place, other: Place) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return one.samefile(other)
    return one == other


def local_output(name: str | os.PathLike[str]) -> Path:
    if isinstance(place := place_of(name), Url):
        raise DefragError(
            f"this output must be a local path, not {place}; copy it there afterwards"
        )
    return place
