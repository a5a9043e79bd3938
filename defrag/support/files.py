"""Files that are either whole or absent, whenever the process or the machine dies.

Those of unfinished work are sealed: each ends in a checksum of its name and content. So they need
no syncing: whatever a crash or a bad disk does to one is found, and it is made again.

One writer for an output, without flock, which cluster file systems lack or keep to each node.

A lock is a file that is created exclusively. It names its holder, who keeps touching it. So the
holder's own machine can ask after the process, and any other can watch the file's time.
"""

import errno
import hashlib
import io
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import numpy as np
import xxhash

from defrag.support.arrays import Array
from defrag.support.errors import DefragError, log
from defrag.support.stores import local_output

PARTIAL = ".partial"
SEAL_BYTES = 16


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            error.filename = error.filename or str(path)
        raise


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    # The name is unique because a cluster may run the same task twice at once.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Checksum(TypedDict):
    bytes: int
    xxh3_128: str


def describe_file(path: Path) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def marks_of(path: Path) -> tuple[int, int, int] | None:
    """A file's size, and what else shows that it has changed. None if it is missing."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


def are_whole(folder: Path, files: Mapping[str, Checksum]) -> bool:
    expected = ((folder / name, checksum) for name, checksum in files.items())
    return all(path.is_file() and describe_file(path) == checksum for path, checksum in expected)


def digest_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def seal(path: Path, *parts: Any) -> None:
    digest = xxhash.xxh3_128(path.name.encode())
    with atomic(path, durable=False) as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def is_sound(path: Path) -> bool:
    digest = xxhash.xxh3_128(path.name.encode())
    try:
        with path.open("rb") as file:
            for left in range(path.stat().st_size - SEAL_BYTES, 0, -(1 << 20)):
                digest.update(file.read(min(left, 1 << 20)))
            return file.read() == digest.digest()
    except FileNotFoundError:
        return False


def save_array(path: Path, values: Array) -> None:
    header, values = io.BytesIO(), np.ascontiguousarray(values)
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    seal(path, header.getvalue(), values.ravel().view(np.uint8))


def load_array(path: Path | str) -> Array:
    """Mapped, and not checked here, since most readers want only a few rows."""
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except SystemError:  # Python 3.11's parser, which reads the header, trips if two threads use it
        return np.asarray(np.load(path, mmap_mode="r"))


def save_value(path: Path, value: Any) -> None:
    seal(path, json.dumps(value).encode())


def load_value(path: Path) -> Any:
    """None if the file is missing or damaged."""
    return json.loads(path.read_bytes()[:-SEAL_BYTES]) if is_sound(path) else None


def refuse_unwritable(paths: Iterable[str | os.PathLike[str]], overwrite: bool) -> None:
    """For single files of results, before the work that leads to them."""
    seen = set()
    for path in map(local_output, paths):
        if path.is_dir() or path.resolve() in seen or (path.exists() and not overwrite):
            hint = ", or pass --overwrite" if path.is_file() and not overwrite else ""
            raise DefragError(f"{path} is taken; choose another name{hint}")
        if not path.parent.is_dir():
            raise DefragError(f"{path.parent}: no such folder")
        seen.add(path.resolve())


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic(Path(path)) as file:
        file.write(text.encode(errors="backslashreplace"))


_BEAT, _SILENCE = 2.0, 60.0  # seconds between touches, and without one until the holder is dead
_CLOCK_SKEW = 600.0  # seconds that two machines' clocks may be apart
_POLL = 0.1


def _machine() -> str:
    """The same for all processes that see each other's ids, which two containers do not."""
    boot, ids = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    linux = [boot.read_text().strip(), os.readlink(ids)] if boot.exists() and ids.exists() else []
    return " ".join([socket.gethostname(), *linux])


def _start_of(pid: int) -> float | None:
    """None unless it is running."""
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except psutil.NoSuchProcess:
        return None


class Lock:
    def __init__(self, path: Path, output: object, waits: bool = False) -> None:
        """Unless it `waits`, a second holder is refused."""
        self._path, self._output, self._waits = path.absolute(), output, waits
        #: The file as it was last seen, and since when.
        self._seen: tuple[object, float] = None, 0.0
        self._record: bytes | None = None
        self._own, self._released = b"", threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, (self._path, self._output, self._waits)

    def is_held(self) -> bool | None:
        """None while that cannot be told. It writes nothing, so a reader may ask."""
        try:
            with self._path.open("rb") as file:  # opening makes NFS forget the time that it knew
                record, touched = file.read(), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            self._record = None
            return False
        self._record = record
        try:
            holder = json.loads(record)
        except ValueError:  # it is being written, or never will be
            holder = None
        # With another start, either the id is used again or the clock was set: the file's time tells.
        is_here = holder and holder["machine"] == _machine()
        if is_here and (start := _start_of(holder["pid"])) in (None, holder["since"]):
            return start is not None
        before, since = self._seen
        if before != (record, touched):
            self._seen = (record, touched), (since := time.monotonic())
            if before and holder:
                return True
        is_silent = time.monotonic() - since > (_SILENCE if holder else _BEAT)
        return False if is_silent or time.time() - touched > _CLOCK_SKEW else None

    def __enter__(self) -> "Lock":
        holder = {"machine": _machine(), "pid": os.getpid(), "since": _start_of(os.getpid())}
        self._own = json.dumps(holder | {"run": uuid.uuid4().hex}).encode()
        polls = 0
        while not self._create():
            if (is_held := self.is_held()) and not self._waits:
                raise DefragError(f"another run is writing to {self._output}")
            if is_held is False:
                with suppress(FileNotFoundError):
                    if self._path.read_bytes() == self._record:  # and not a new holder's by now
                        self._path.unlink()
                continue
            if (polls := polls + 1) == int(2 * _BEAT / _POLL) and not self._waits:
                log.warning(
                    "%s is locked by a run that cannot be seen from here; waiting for a sign of life",
                    self._output,
                )
            time.sleep(_POLL)
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        if self.is_ours():
            self._path.unlink()

    def is_ours(self) -> bool:
        try:
            return self._path.read_bytes() == self._own
        except FileNotFoundError:
            return False

    def refuse_lost(self) -> None:
        """Before a step that cannot be undone: a run that stood still may have been taken for dead."""
        if not self.is_ours():
            raise DefragError(f"another run has taken over {self._output}")

    def _create(self) -> bool:
        try:
            with naming(self._path), self._path.open("xb") as file:
                file.write(self._own)
        except FileExistsError:
            return False
        except OSError:
            self._path.unlink(missing_ok=True)
            raise
        return True

    def _beat(self) -> None:
        while not self._released.wait(_BEAT):
            with suppress(OSError):  # if it costs us the lock, `refuse_lost` says so
                os.utime(self._path)
