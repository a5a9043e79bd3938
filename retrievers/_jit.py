"""The decorator for every numba kernel: compiled on first use, cached on disk, free of the GIL.

numba keeps its cache beside the source, or in the user's cache folder when the install is
read-only. It does not notice changes in other files, so kernels call only their own file's.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("defrag")
_uncached: list[str] = []

# In a kernel, unsigned and signed integers mix to a float; this makes a plain signed one.
signed = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # numba found no folder that it may write to
        _uncached.append(function.__name__)
        return cast(F, numba.njit(**options)(function))


def inline(function: F) -> F:
    """A helper of kernels, merged into its callers so that its arrays cost no reference counts."""
    return cast(F, numba.njit(inline="always")(function))


def start_numba() -> None:
    """The half second that precedes the first kernel, for a caller who is waiting anyway."""
    with global_compiler_lock:
        cpu_target.target_context.refresh()


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the pause of a first run, once."""

    said = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if self.said or not module.startswith(("defrag.", "retrievers.")):
            return
        self.said = True
        if _uncached:
            log.warning("compiling kernels; set NUMBA_CACHE_DIR to a writable folder to keep them")
        else:
            log.warning("compiling kernels, which takes up to a minute; later runs load them")

    def on_end(self, ended: Any) -> None:
        """Nothing to add."""


event.register("numba:compile", _CompileNotice())
