"""What users are told: the error, the log, progress, and the check of the values that they pass."""

import importlib
import logging
import numbers
import os
import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("defrag")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class DefragError(ValueError):
    """The input or the options are at fault; the message says where and why."""


def require(module: str, extra: str) -> ModuleType:
    """Import a heavy dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f"install defrag with its '{extra}' extra"
        raise DefragError(f"this needs {error.name}: {advice}") from error


def printable(text: object) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def with_progress(items: Iterable[T], label: str, wanted: bool, unit: str = "it") -> Iterator[T]:
    """The bar shows only on a terminal."""
    from tqdm import tqdm

    yield from tqdm(items, label, leave=False, unit=unit, disable=None if wanted else True)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def checked(
    name: str,
    value: Any,
    *,
    kind: type,
    low: float | None = None,
    high: float | None = None,
    choices: Collection[str] = (),
    has_flag: bool = True,
) -> Any:
    """The value as a plain `kind`, or an error that names the option as its flag does."""
    flag = flag_of(name) if has_flag else name
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    accepted: Any = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind in (int, float)):
        raise DefragError(f"{flag} must be of type {kind.__name__}, not {value!r}")
    if choices and value not in choices:
        raise DefragError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
    if low is not None and not value >= low:
        raise DefragError(f"{flag} must be at least {low}, not {value}")
    if high is not None and not value <= high:
        raise DefragError(f"{flag} must be at most {high}, not {value}")
    return kind(value) if kind in (int, float) else value


checked_argument = partial(checked, has_flag=False)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def count_of(name: str, value: object, unit: str = "") -> int:
    """A whole number, also as people write it: 1_000, 500k or 2.5B, perhaps with its `unit`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return int(checked(name, value, kind=int))
    pattern = rf"(\d[\d_]*\.?\d*(?:e\d\d?)?) ?([kmbgt]?)[ -]?(?:{unit}s?)?"
    match = re.fullmatch(pattern, value.strip().lower())
    if not match or (count := Fraction(Decimal(match[1])) * _SCALES[match[2]]).denominator > 1:
        raise DefragError(f"{flag_of(name)} must be a count such as 500k or 2.5B, not {value!r}")
    return int(count)


def bytes_of(name: str, size: object) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])i?)?B?", str(size), re.IGNORECASE)):
        raise DefragError(f"{name} must be a size such as 4GB, not {size!r}")
    return int(float(match[1]) * 1024 ** "BKMGT".index((match[2] or "B").upper()))
