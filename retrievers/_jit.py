"""The decorator for every numba kernel: compiled on first use, cached on disk, free of the GIL.

numba keeps its cache beside the source, or in the user's cache folder when the install is
read-only. It does not notice changes in other files, so kernels call only their own file's.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("defrag")
_uncached: list[str] = []

# In a kernel, unsigned and signed integers mix to a float; this makes a plain signed one.
signed = cast(Callable[[Any], int], np.int64)
# An index of this type spares numba its check for a negative one.
unsigned = cast(Callable[[Any], int], np.uint64)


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


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, values: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        read, keep_close, is_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(hint, [address, read, keep_close, is_data])
        return context.get_dummy_value()

    return numba.void(values, numba.int64), emit


# prefetch(values, i) asks the processor for the memory of values.flat[i]. Any i is harmless.
prefetch = cast(Callable[[Any, Any], None], _prefetch)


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
