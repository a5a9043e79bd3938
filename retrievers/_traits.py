"""What a retriever may state about itself, and what is assumed where it does not."""

import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

_MOST_DEPTH = 6  # of attributes within attributes; a model's whole graph would take too long


class Usual(float):
    """A threshold that the user did not choose. It serves only where chance cannot be measured."""


class Traits(NamedTuple):
    #: The record fields that it reads.
    fields: tuple[str, ...]
    #: Changes whenever its answers may, so that unfinished work is not resumed by another retriever.
    fingerprint: str
    #: Bytes a fragment that its index takes beyond BM25's. By default, enough for an embedding.
    extra_bytes: int
    #: Whether the `chance` of its search function, if that has one, outranks its threshold.
    by_chance: bool


def traits_of(retriever: object) -> Traits:
    """A retriever's optional attributes, with their defaults filled in."""
    fields = getattr(retriever, "fields", ())
    return Traits(
        (fields,) if isinstance(fields, str) else tuple(fields),
        str(getattr(retriever, "fingerprint", None) or digest(retriever)),
        getattr(retriever, "extra_bytes", 4000),
        getattr(retriever, "by_chance", isinstance(getattr(retriever, "threshold", 0), Usual)),
    )


def digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(_parameters(values, _MOST_DEPTH)).encode())


def _parameters(value: Any, depth: int) -> object:
    """The value as plain data that is the same in every process. A path stands for its files."""
    if value is None or isinstance(value, str | bytes | numbers.Number | re.Pattern):
        return type(value).__name__, value
    if isinstance(value, os.PathLike):
        files = filter(Path.is_file, [Path(value), *sorted(Path(value).rglob("*"))])
        return os.fspath(value), [(f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.dtype.str, xxhash.xxh3_64_hexdigest(value.tobytes())
    if isinstance(stated := getattr(value, "fingerprint", None), str):
        return stated
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(repr(_parameters(item, depth)) for item in items)
    if isinstance(value, list | tuple | np.ndarray):
        return [_parameters(item, depth) for item in value]
    named = value if hasattr(value, "__qualname__") else type(value)
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    state = {**getattr(value, "__dict__", {}), **slots} if depth and named is not value else {}
    return named.__module__, named.__qualname__, _parameters(state, depth - 1)
