"""Helpers for numba kernels.

A kernel is compiled on first use, kept on disk by `kernel_cache.py`, and free of the GIL.

Copy stretches of tokens, and make new fragments of them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from retrievers.kernel_cache import KernelCache, is_ours, say_once
from retrievers.kernel_cache import cache_folder as cache_folder
from retrievers.protocol import Array, Fragments

P = TypeVar("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Arrays = tuple[Array, ...]

_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # which halves compiling

# In a kernel, unsigned and signed integers mix to a float; this makes a plain signed one.
signed = cast(Callable[[Any], int], np.int64)
# An index of this type spares numba its check for a negative one.
unsigned = cast(Callable[[Any], int], np.uint64)


def kernel(function: F) -> F:
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    compiled._cache = KernelCache(compiled)
    # It would import every installed extension of numba, which only compiling needs, and does itself.
    compiled._compilation_chain_init_hook = lambda: None
    return cast(F, compiled)


def inner(function: F) -> F:
    """A helper that only kernels call. It is compiled once, and without a way in from Python."""
    return cast(F, numba.njit(function, error_model="numpy", **_INTERNAL))


def inline(function: F) -> F:
    """A helper of kernels, merged into its callers so that its arrays cost no reference counts."""
    return cast(F, numba.njit(inline="always")(function))


def step(function: F) -> F:
    """A helper of kernels that allocates nothing, and may call other steps and take tuples of arrays.

    numba would count references to each of those arrays in each call, unless its runtime is off.
    """
    compiled = numba.njit(function, forceinline=True, error_model="numpy", _nrt=False, **_INTERNAL)
    return cast(F, compiled)


@inline
def root_of(parent: Array, node: int) -> int:
    """In a union-find forest. The path is halved on the way."""
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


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


def read_only(values: Array) -> Array:
    """A view that is frozen as mapped files are, so that one compiled kernel serves both."""
    view = values.view()
    view.flags.writeable = False
    return view


def each(work: Callable[[P], T], parts: Sequence[P]) -> list[T]:
    """Call work on each part, one thread a part."""
    if len(parts) == 1:
        return [work(parts[0])]
    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(work, parts))


def over_rows(work: Callable[[int, int], T], offsets: Array, threads: int) -> list[T]:
    """Call work(first, stop) on ranges of about equal weight; row i weighs diff(offsets)[i]."""
    rows = len(offsets) - 1
    if threads <= 1 or rows < 256:
        return [work(0, rows)]
    cuts = np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], threads + 1)[1:-1])
    return each(lambda bounds: work(*bounds), list(pairwise([0, *cuts.tolist(), rows])))


def awaits_caching(function: Any) -> bool:
    """Whether this kernel is neither in memory nor, for any signature, on disk."""
    return not function.signatures and bool(function._cache.is_empty())


def start_numba() -> None:
    """What precedes the first kernel, for a caller who is waiting anyway."""
    rtsys.initialize(cpu_target.target_context)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the pause of a first run."""

    def on_start(self, started: Any) -> None:
        if is_ours(started.data["dispatcher"].py_func.__module__ or ""):
            say_once("compiling kernels, which takes some ten seconds; later runs load them")

    def on_end(self, ended: Any) -> None:
        """Nothing to add."""


event.register("numba:compile", _CompileNotice())


def made_of(
    fragments: Fragments, rows: Array, starts: Array, lengths: Array, counts: Array | None = None
) -> Fragments:
    """With the fields of these `rows`, and these stretches of all tokens: one each, or `counts`."""
    places = np.r_[0, np.cumsum(lengths)]
    tokens, chosen = np.empty(places[-1], fragments.tokens.dtype), rows.tolist()
    copy_spans(fragments.tokens, starts, tokens, places[:-1], lengths)
    return replace(
        fragments,
        tokens=tokens,
        offsets=places if counts is None else places[np.r_[0, np.cumsum(counts)]],
        metadata={name: [own[i] for i in chosen] for name, own in fragments.metadata.items()},
        docs=None if fragments.docs is None else fragments.docs[rows],
        ids=None if fragments.ids is None else [fragments.ids[i] for i in chosen],
    )


def taken(fragments: Fragments, rows: Array) -> Fragments:
    return made_of(fragments, rows, fragments.offsets[rows], np.diff(fragments.offsets)[rows])


def copy_spans(source: Array, origins: Array, target: Array, places: Array, lengths: Array) -> None:
    """target[places[i]:][:lengths[i]] = source[origins[i]:][:lengths[i]], for each i."""
    for starts, size in ((origins, len(source)), (places, len(target))):
        if len(starts) and (starts.min() < 0 or (starts + lengths).max() > size):
            raise IndexError("a span lies outside its array")
    origins, places, lengths = (values.astype(np.int64) for values in (origins, places, lengths))
    _copy(read_only(source), origins, target, places, lengths)


@kernel
def _copy(source: Array, origins: Array, target: Array, places: Array, lengths: Array) -> None:
    for span in range(len(lengths)):
        read, written = source[origins[span] :], target[places[span] :]
        for i in range(lengths[span]):
            written[i] = read[i]
