"""The files of unfinished work. Each ends in a checksum of its name and content.

So they need no syncing: whatever a crash or a bad disk does to one is found, and it is made again.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .arrays import Array
from .files import atomic

SEAL_BYTES = 16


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


def load_array(path: Path) -> Array:
    """Not checked here, since most readers want only a few rows."""
    return np.asarray(np.load(path, mmap_mode="r"))


def save_value(path: Path, value: Any) -> None:
    seal(path, json.dumps(value).encode())


def load_value(path: Path) -> Any:
    """None if the file is missing or damaged."""
    return json.loads(path.read_bytes()[:-SEAL_BYTES]) if is_sound(path) else None
