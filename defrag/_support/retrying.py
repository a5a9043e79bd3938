"""Try again what may fail only for a moment."""

import time
from collections.abc import Callable
from typing import TypeVar

from .errors import log

T = TypeVar("T")

_WAITS = (0.5, 2, 8)  # seconds
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError)


def retried(work: Callable[[], T], name: str, is_passing: Callable[[Exception], bool]) -> T:
    for wait in _WAITS:
        try:
            return work()
        except Exception as error:
            if not is_passing(error):
                raise
            log.warning("%s: %s; trying again in %g s", name, type(error).__name__, wait)
            time.sleep(wait)
    return work()


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, as urllib, requests and httpx each have it."""
    while error is not None:
        status = getattr(
            getattr(error, "response", None), "status_code", getattr(error, "status", None)
        )
        if isinstance(status, int):
            return status
        error = error.__cause__
    return None


def is_network_trouble(error: Exception) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    of_own_file = getattr(error, "filename", None) is not None
    return isinstance(error, OSError) and not isinstance(error, _LASTING) and not of_own_file
