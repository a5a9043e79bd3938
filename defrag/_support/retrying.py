"""Which failures of a network may pass, and so are worth another try."""

from collections.abc import Callable
from typing import Any, TypeVar

from .errors import DefragError, first_line, log

T = TypeVar("T")

_FIRST_WAIT = 0.5  # seconds
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError)
# In httpx, botocore and aiohttp, a lost connection is no OSError.
_LOST = {
    "TransportError", "ConnectionError", "HTTPClientError", "IncompleteReadError",
    "ClientConnectionError", "ClientPayloadError",
}  # fmt: skip


def retried(work: Callable[[], T], name: str, is_passing: Callable[[Any], bool]) -> T:
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

    def say(state: Any) -> None:
        cause = type(state.outcome.exception()).__name__
        log.warning("%s: %s; trying again in %g s", name, cause, state.next_action.sleep)

    stop, wait = stop_after_attempt(4), wait_exponential(_FIRST_WAIT, exp_base=4)
    retry = retry_if_exception(is_passing)
    return Retrying(stop=stop, wait=wait, retry=retry, before_sleep=say, reraise=True)(work)


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, as urllib, requests and httpx each have it."""
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", getattr(error, "status", None))
        if isinstance(status, int):
            return status
        error = error.__cause__
    return None


def _is_lost_connection(error: Exception) -> bool:
    return any(kind.__name__ in _LOST for kind in type(error).__mro__)


def _is_of_a_store(error: Exception) -> bool:
    """Such as missing credentials."""
    return any(kind.__module__.startswith("botocore") for kind in type(error).__mro__)


def is_network_trouble(error: Exception) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    if _is_lost_connection(error):
        return True
    of_own_file = getattr(error, "filename", None) is not None
    return isinstance(error, OSError) and not isinstance(error, _LASTING) and not of_own_file


def over_network(work: Callable[[], T], name: str, failure: str = "cannot be read") -> T:
    try:
        return retried(work, name, is_network_trouble)
    except Exception as error:
        is_remote = isinstance(error, OSError) and not (error.errno and error.filename)
        is_remote = is_remote or _is_lost_connection(error) or _is_of_a_store(error)
        if isinstance(error, FileNotFoundError) or not is_remote:
            raise
        cause = first_line(error) or type(error).__name__
        raise DefragError(f"{name}: {failure} ({cause})") from error
