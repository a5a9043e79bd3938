"""This module writes local files so that a crash, at any moment, cannot leave wrong data behind.

- A file appears under its name only when it is complete (`open_atomic`).
- A work file ends in a checksum of its name and content (`write_with_checksum`). It therefore needs
  no syncing: whatever a crash or a bad disk does to it is noticed, and it is made again.
- Only one run at a time writes to an output (`WriterLock`).

It also tells local paths from the URLs of object stores, which `stores.py` handles.
"""

import errno
import hashlib
import io
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypedDict

import numpy as np
import xxhash

from defrag.support.arrays import Array
from defrag.support.errors import DefragError, log, redact_url

if TYPE_CHECKING:
    from defrag.support.stores import Location, Url

#: The name of a file that is still being written ends in this.
PARTIAL_SUFFIX = ".partial"
#: The size of the checksum at the end of a work file.
CHECKSUM_BYTES = 16
_READ_BYTES = 1 << 20

#: The holder of a lock touches its file this often.
_HEARTBEAT_SECONDS = 2.0
#: A holder counts as dead after so many seconds without a touch. Less lets another machine resume
#: sooner, but may take a run that only stands still for a dead one.
_LOCK_TIMEOUT_SECONDS = 60.0
#: The clocks of two machines are assumed to be no further apart than this.
_MAX_CLOCK_SKEW_SECONDS = 600.0
_POLL_SECONDS = 0.1
#: The user is told of the wait for a lock once two heartbeats have failed to come.
_POLLS_BEFORE_WARNING = int(2 * _HEARTBEAT_SECONDS / _POLL_SECONDS)


class Checksum(TypedDict):
    """The size and the hash of a finished file, as the manifest lists them."""

    bytes: int
    xxh3_128: str


# Paths and URLs


def parse_location(name: "str | os.PathLike[str] | Url") -> "Location":
    """Return a `Url` if the name is one of an object store, and a local `Path` otherwise.

    `Path` alone would take "s3://bucket" for a local folder named "s3:".
    """
    from defrag.support.stores import Url

    if isinstance(name, Url):
        return name
    text = os.fspath(name).removeprefix("file://")
    is_url = re.match(r"\w{2,}://", text)
    if not is_url:
        if re.match(r"(s3a?|gc?s|az|abfss?|hf):/[^/]", text):
            raise DefragError(
                f"{text}: A URL needs two slashes after the colon. In Python, pass the URL as a "
                "string, because a Path removes one of them."
            )
        return Path(text)
    if "::" in text or text.startswith(("http://", "https://")):
        raise DefragError(
            f"{redact_url(text)}: A folder must be local or in a store, such as s3://. A web "
            "address or a chained URL cannot be used as a folder."
        )
    return Url(text.rstrip("/"))


def parse_local_output(name: str | os.PathLike[str]) -> Path:
    """Return the path of an output that must be local, and raise an error for a URL."""
    location = parse_location(name)
    if not isinstance(location, Path):
        raise DefragError(
            f"This output must be a local path, not {location}. Write it to a local disk, and "
            "copy it there afterwards."
        )
    return location


def is_same_location(first: "Location", second: "Location") -> bool:
    """Return whether two URLs are equal, or two existing paths lead to the same file or folder."""
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second)
    return first == second


def list_file_sizes(folder: "Location") -> dict[str, int]:
    """Return the size of every file below a folder, by the file's path relative to that folder."""
    if not isinstance(folder, Path):
        return {name: size for name, (size, _) in folder.listing().items()}
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def check_output_files(paths: Iterable[str | os.PathLike[str]], overwrite: bool) -> None:
    """Raise an error unless a result file can be written at each path, and no two are the same.

    Commands call this before their long work, so that a wrong name does not waste it.
    """
    seen = set()
    for name in paths:
        path = parse_local_output(name)
        if path.is_dir():
            raise DefragError(f"{path} is a folder. Choose another name for the file.")
        if path.resolve() in seen:
            raise DefragError(f"{path} is named for two outputs. Choose another name for one.")
        if path.exists() and not overwrite:
            hint = ", or pass --overwrite to replace it" if path.is_file() else ""
            raise DefragError(f"{path} already exists. Choose another name{hint}.")
        if not path.parent.is_dir():
            raise DefragError(
                f"Cannot write {path}, because there is no such folder as {path.parent}. Create that "
                "folder first."
            )
        seen.add(path.resolve())


# Atomic writes


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, and rename it to `path` if the block ends without error.

    A `durable` file is synced to the disk first, so that it also survives a loss of power.
    """
    # The name is unique because a cluster may run the same task twice at once.
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with name_file_in_errors(path), temporary.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    """Add the path to the error of a full or failing disk, which does not name a file itself."""
    try:
        yield
    except OSError as error:
        is_disk_error = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
        if is_disk_error and not error.filename:
            error.filename = str(path)
        raise


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a UTF-8 file atomically. A character that UTF-8 cannot hold is written as an escape."""
    with open_atomic(Path(path)) as file:
        file.write(text.encode(errors="backslashreplace"))


# Checksums and digests


def compute_checksum(path: Path) -> Checksum:
    """Read a whole file, and return its size and its hash."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def files_match_checksums(folder: Path, files: Mapping[str, Checksum]) -> bool:
    """Return whether each of the named files exists in the folder and has the expected checksum."""
    for name, expected in files.items():
        path = folder / name
        if not path.is_file() or compute_checksum(path) != expected:
            return False
    return True


def read_file_stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a file's size, inode and modification time, or None if it is missing.

    Comparing two stamps shows whether the file has changed, without reading it.
    """
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


def compute_digest(value: Any) -> str:
    """Return a 64-bit hash, in hex, of a value that JSON can hold. The order of keys is ignored."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


# Work files, which end in a checksum


def write_with_checksum(path: Path, *parts: Any) -> None:
    """Write the parts, which are bytes or buffers, followed by a checksum.

    The checksum also covers the file's name, so that one work file cannot pass for another.
    """
    digest = xxhash.xxh3_128(path.name.encode())
    with open_atomic(path, durable=False) as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def has_valid_checksum(path: Path) -> bool:
    """Return whether a file exists, and is still as `write_with_checksum` wrote it."""
    digest = xxhash.xxh3_128(path.name.encode())
    try:
        with path.open("rb") as file:
            content_bytes = path.stat().st_size - CHECKSUM_BYTES
            for start in range(0, content_bytes, _READ_BYTES):
                digest.update(file.read(min(content_bytes - start, _READ_BYTES)))
            return file.read() == digest.digest()
    except FileNotFoundError:
        return False


def save_array(path: Path, values: Array) -> None:
    """Write an array as a .npy file that ends in a checksum, which numpy ignores."""
    values = np.ascontiguousarray(values)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    write_with_checksum(path, header.getvalue(), values.ravel().view(np.uint8))


def load_array(path: Path | str) -> Array:
    """Memory-map a .npy file. No checksum is verified, since most readers want only a few rows."""
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except SystemError:
        # numpy reads the header with Python's parser, which in 3.11 may fail if two threads use it.
        return np.asarray(np.load(path, mmap_mode="r"))


def save_json(path: Path, value: Any) -> None:
    """Write a value as JSON, followed by a checksum."""
    write_with_checksum(path, json.dumps(value).encode())


def load_json(path: Path) -> Any:
    """Return the value that `save_json` wrote, or None if the file is missing or damaged."""
    if not has_valid_checksum(path):
        return None
    return json.loads(path.read_bytes()[:-CHECKSUM_BYTES])


# The lock on an output


class WriterLock:
    """A context manager that lets only one run at a time write to an output.

    It does not use flock, which cluster file systems lack or keep to each node. The lock is a file
    that is created exclusively and names its holder, who keeps touching it as a heartbeat. On the
    holder's own machine, others look up its process. On any other, they watch the file's time.

    The closest thing in the `filelock` library (4.7) is `SoftFileLease`. It also recovers after a
    kill, but falls short in three ways:

    - A reader cannot ask whether the holder is alive without trying to take the lock.
    - A second run cannot tell a live holder on another machine from a dead one until the whole
      lease has passed, so it would be refused after a minute and not after one heartbeat.
    - It never takes over an empty lock file, which a crash between creating and writing leaves.

    Args:
        path: The lock file.
        output: What the lock protects, as error messages name it.
        waits: Wait for a live holder to finish. Otherwise a live holder is an error.
    """

    def __init__(self, path: Path, output: object, waits: bool = False) -> None:
        self._path = path.absolute()
        self._output = output
        self._waits = waits
        #: What we write into the file when we take the lock.
        self._our_content = b""
        self._released = threading.Event()
        #: What the file held when `is_held` last looked, or None if it was missing.
        self._last_content: bytes | None = None
        #: The file's content and modification time when it last existed, and when those changed.
        self._last_state: tuple[bytes, float] | None = None
        self._unchanged_since = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that a copy in another process does not hold the lock."""
        return WriterLock, (self._path, self._output, self._waits)

    def __enter__(self) -> "WriterLock":
        """Take the lock, from a dead holder if need be, and start the heartbeat."""
        holder = {
            "machine": _get_machine_id(),
            "pid": os.getpid(),
            "since": _get_process_start_time(os.getpid()),
            "run": uuid.uuid4().hex,
        }
        self._our_content = json.dumps(holder).encode()
        polls = 0
        while not self._try_create():
            is_held = self.is_held()
            if is_held is False:
                self._delete_stale_file()
                continue
            if is_held and not self._waits:
                raise DefragError(
                    f"Cannot start, because another run is writing to {self._output}. Wait for "
                    "that run to finish, or stop it."
                )
            polls += 1
            if polls == _POLLS_BEFORE_WARNING and not self._waits:
                log.warning(
                    "%s is locked by another run, which may be on another machine. Waiting to "
                    "see whether that run is still active.",
                    self._output,
                )
            time.sleep(_POLL_SECONDS)
        threading.Thread(target=self._touch_until_released, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        if self.is_ours():
            self._path.unlink()

    def is_held(self) -> bool | None:
        """Return whether a live run holds the lock, or None while that cannot be told yet.

        A holder on another machine is judged by how the file changes between calls, so ask again
        after None. This writes nothing, so a reader may call it.
        """
        try:
            # Opening the file, unlike stat alone, makes NFS forget the time that it had cached.
            with self._path.open("rb") as file:
                content = file.read()
                modified = os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            self._last_content = None
            return False
        self._last_content = content
        try:
            holder = json.loads(content)
        except ValueError:  # it is still being written, or its writer died before it was
            holder = None

        if holder and holder["machine"] == _get_machine_id():
            start_time = _get_process_start_time(holder["pid"])
            if start_time is None:
                return False
            if start_time == holder["since"]:
                return True
            # Either another process has the same id now, or the clock was set. The heartbeat tells.
        return self._has_heartbeat(content, modified, names_holder=bool(holder))

    def is_ours(self) -> bool:
        """Return whether the lock file is still the one that this object wrote."""
        try:
            return self._path.read_bytes() == self._our_content
        except FileNotFoundError:
            return False

    def check_not_lost(self) -> None:
        """Raise an error if another run has taken the lock. Call it before an irreversible step.

        A run that stood still for long may have been taken for dead.
        """
        if not self.is_ours():
            raise DefragError(
                f"This run has stopped, because another run has taken over {self._output}. That "
                "can happen when a run is paused for a long time. Let the other run finish."
            )

    def _has_heartbeat(self, content: bytes, modified: float, *, names_holder: bool) -> bool | None:
        """Return True if the file changed since the last call, and False if it has long been still.

        Return None in between. A file that names no holder gets only one heartbeat's time.
        """
        previous_state = self._last_state
        if previous_state != (content, modified):
            self._last_state = (content, modified)
            self._unchanged_since = time.monotonic()
            if previous_state is not None and names_holder:
                return True
        patience = _LOCK_TIMEOUT_SECONDS if names_holder else _HEARTBEAT_SECONDS
        is_silent = time.monotonic() - self._unchanged_since > patience
        is_too_old_for_any_clock = time.time() - modified > _MAX_CLOCK_SKEW_SECONDS
        if is_silent or is_too_old_for_any_clock:
            return False
        return None

    def _try_create(self) -> bool:
        """Create the lock file, or return False if it exists."""
        try:
            with name_file_in_errors(self._path), self._path.open("xb") as file:
                file.write(self._our_content)
        except FileExistsError:
            return False
        except OSError:
            self._path.unlink(missing_ok=True)
            raise
        return True

    def _delete_stale_file(self) -> None:
        """Delete a dead holder's file, unless a new holder has replaced it since we looked."""
        with suppress(FileNotFoundError):
            if self._path.read_bytes() == self._last_content:
                self._path.unlink()

    def _touch_until_released(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):  # if this costs us the lock, `check_not_lost` reports it
                os.utime(self._path)


def _get_machine_id() -> str:
    """Return a name that is the same for exactly those processes that see each other's ids.

    The host name is not enough, because two containers may share it.
    """
    parts = [socket.gethostname()]
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    pid_namespace = Path("/proc/self/ns/pid")
    if boot_id.exists() and pid_namespace.exists():
        parts.append(boot_id.read_text().strip())
        parts.append(os.readlink(pid_namespace))
    return " ".join(parts)


def _get_process_start_time(pid: int) -> float | None:
    """Return the time at which a process started, or None if it is not running."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return float(process.create_time())
    except psutil.NoSuchProcess:
        return None
