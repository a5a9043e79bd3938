"""Files that are either whole or absent, whenever the process or the machine dies."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import xxhash

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    # The name is unique because a cluster may run the same task twice at once.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


class Checksum(TypedDict):
    bytes: int
    xxh3_128: str


def describe_file(path: Path) -> Checksum:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def digest_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
