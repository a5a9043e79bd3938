"""The error and the log that users see, and text that is safe to show them."""

import importlib
import logging
from types import ModuleType

log = logging.getLogger("defrag")


class DefragError(ValueError):
    """The input or the options are at fault; the message says where and why."""


def require(module: str, extra: str) -> ModuleType:
    """Import a heavy dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DefragError(
            f"this needs {error.name}: install defrag with its '{extra}' extra"
        ) from error


def printable(text: object) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
