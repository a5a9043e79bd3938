"""Files that are either whole or absent, whenever the process or the machine dies."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import xxhash

PARTIAL = ".partial"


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


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


class Checksum(TypedDict):
    bytes: int
    xxh3_128: str


def describe_file(path: Path) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def are_whole(folder: Path, files: Mapping[str, Checksum]) -> bool:
    expected = ((folder / name, checksum) for name, checksum in files.items())
    return all(path.is_file() and describe_file(path) == checksum for path, checksum in expected)


def digest_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
