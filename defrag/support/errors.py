"""This module holds what users are told: defrag's error, its log and its progress bars.

It also checks and parses the values that users pass, so that every command words a wrong value in
the same way.
"""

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

_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_SUFFIXES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
#: With these, numpy's numbers count as `int` or `float`, and an integer counts as a `float`.
_ABSTRACT_NUMBER_TYPES: dict[type, type] = {int: numbers.Integral, float: numbers.Real}


class DefragError(ValueError):
    """The input or the options are at fault; the message says where and why."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DefragError(
            f"This needs the Python module {error.name}, which is not installed. Install defrag "
            f"with its '{extra}' extra: in a clone of defrag, run pip install '.[{extra}]'."
        ) from error


def with_progress(items: Iterable[T], label: str, wanted: bool, unit: str = "it") -> Iterator[T]:
    """Yield the items, and show a progress bar if it is `wanted` and the output is a terminal."""
    from tqdm import tqdm

    disable = None if wanted else True  # for tqdm, None means "unless on a terminal"
    yield from tqdm(items, label, leave=False, unit=unit, disable=disable)


def escape_unprintable(text: object) -> str:
    """Return a user's text on one line, with every character that a terminal would obey escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def first_line(error: Exception) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def redact_url(url: str) -> str:
    """Return a URL without its password or signed query, as messages and the manifest show it.

    fsspec chains a member of an archive to the archive's URL, as in `zip://a.jsonl::s3://b/c.zip`.
    Such a chain is reversed, so that the result ends in the member's own suffix.
    """
    parts = [re.sub(r"(?<=://)[^/]*@|\?.*", "", part) for part in url.split("::")]
    # The "::" in an IPv6 address or in a web address does not make a chain.
    may_be_chain = re.match(r"\w+://(?!\[)", url) and not url.startswith("http")
    if may_be_chain:
        parts.reverse()
    return "::".join(parts)


def remove_credentials(name: str) -> str:
    """Return an input's name without passwords or signed queries, in a form that can still be read.

    Unlike `redact_url`, this keeps the order of a chain of URLs, and a glob's wildcard "?".
    """
    without_passwords = re.sub(r"(?<=://)[^/]*@", "", name)
    return re.sub(r"(https?://[^?]*)\?.*", r"\1", without_passwords)


def format_flag(name: str) -> str:
    """Return the command-line flag of an option: `chunk_size` gives `--chunk-size`."""
    return "--" + name.replace("_", "-")


def check_value(
    name: str,
    value: Any,
    *,
    kind: type,
    low: float | None = None,
    high: float | None = None,
    choices: Collection[str] = (),
    has_flag: bool = True,
) -> Any:
    """Return an option's value if it is of the type `kind`, within the bounds and among the choices.

    A number is converted to a plain `int` or `float`, and a path to a `str` if that is the kind.
    The error for a wrong value calls the option by its flag, or by `name` if it has no flag.
    """
    label = format_flag(name) if has_flag else name
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    wants_number = kind in _ABSTRACT_NUMBER_TYPES
    has_right_type = isinstance(value, _ABSTRACT_NUMBER_TYPES.get(kind, kind))
    if not has_right_type or (wants_number and isinstance(value, bool)):
        raise DefragError(f"{label} must be of type {kind.__name__}, not {value!r}.")
    if choices and value not in choices:
        raise DefragError(f"{label} must be one of {', '.join(choices)}, not {value!r}.")
    # The comparisons are negated so that NaN fails them.
    if low is not None and not value >= low:
        raise DefragError(f"{label} must be at least {low}, not {value}.")
    if high is not None and not value <= high:
        raise DefragError(f"{label} must be at most {high}, not {value}.")
    if wants_number:
        return kind(value)
    return value


#: This is `check_value` for an argument of a Python function that has no command-line flag.
check_argument = partial(check_value, has_flag=False)


def parse_count(name: str, value: object, unit: str = "") -> int:
    """Return the option `name` as a whole number. It may be written like 1_000, 500k or 2.5B.

    The `unit` may follow the number, as in "10B tokens" for the unit "token".
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return int(check_value(name, value, kind=int))
    pattern = rf"(?P<number>\d[\d_]*\.?\d*(?:e\d\d?)?) ?(?P<suffix>[kmbgt]?)[ -]?(?:{unit}s?)?"
    match = re.fullmatch(pattern, value.strip().lower())
    if match:
        count = Fraction(Decimal(match["number"])) * _COUNT_SUFFIXES[match["suffix"]]
        if count.denominator == 1:
            return int(count)
    raise DefragError(f"{format_flag(name)} must be a count such as 500k or 2.5B, not {value!r}.")


def parse_size(name: str, size: object) -> int:
    """Return the bytes in a size such as "4GB", in powers of 1,024. An error calls it `name`."""
    pattern = r"(?P<number>\d+\.?\d*) ?(?:(?P<suffix>[KMGT])i?)?B?"
    match = re.fullmatch(pattern, str(size), re.IGNORECASE)
    if not match:
        raise DefragError(f"{name} must be a size such as 4GB, not {size!r}.")
    suffix = match["suffix"] or ""
    return int(float(match["number"]) * _SIZE_SUFFIXES[suffix.upper()])
