"""Files that are either whole or absent, whenever the process or the machine dies.

Those of unfinished work are sealed: each ends in a checksum of its name and content. So they need
no syncing: whatever a crash or a bad disk does to one is found, and it is made again.
"""

import errno
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import numpy as np
import xxhash

from .arrays import Array
from .errors import DefragError
from .stores import local_output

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
