"""Decorators and helpers for numba kernels, and the cache that keeps compiled kernels on disk.

A kernel is an inner loop that numba compiles on first use. Both `retrievers` and `defrag` declare
theirs with `@kernel`.

We cache kernels ourselves, because numba's cache (`cache=True`) can give wrong results silently.
With numba 0.68:

- It has no checksums. A flipped bit changes a kernel's results, and an empty index file makes
  every later run fail.
- Two first runs can give one file number to two signatures. Later runs then load the wrong code.
- It watches only the kernel's own source file, so it misses edits to helpers in other files.
- It does not read from a folder that it cannot write to, as in a read-only container image.

Mending those means replacing how it names, writes and finds files, which is all that `KernelCache`
does. numba has no public way to plug a cache in. So every use of its private attributes is in this
file, and pyproject.toml caps numba at the newest release that has been tested.
"""

import functools
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from glob import glob
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite
import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba.core import caching, cgutils, compiler, config, event, serialize
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from numpy.typing import NDArray

log = logging.getLogger("defrag")

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = tuple[Array, ...]
Item = TypeVar("Item")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

#: The name of the subfolder that holds compiled kernels.
KERNEL_FOLDER_NAME = "defrag-kernels"
#: `defrag warm` creates its kernel folder in here, unless NUMBA_CACHE_DIR is set.
PACKAGE_FOLDER = Path(__file__).parent
#: numba's name for a target whose code runs on every processor of an architecture.
PORTABLE_CPU = "generic"
#: Every warning that a compiled kernel could not be saved contains these words.
NOT_SAVED_WARNING = "cannot keep the kernels"

_CACHE_FORMAT = 1  # Raise it when the content of a cache file changes.
_CHECKSUM_BYTES = 16
_MAX_FILES_PER_FOLDER = 1000  # A file takes about 50 kB, and a pack needs about 30.
_MIN_ROWS_FOR_THREADS = 256  # With fewer rows, starting threads costs more than it saves.
# A helper needs no entry points for Python and C, and leaving them out halves its compile time.
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


# Declaring kernels


def kernel(function: Function) -> Function:
    """Make a function a kernel: compiled on first use, cached on disk, and run without the GIL."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    dispatcher._cache = KernelCache(dispatcher)
    # This hook imports every installed extension of numba. Only compiling needs them, and the
    # compiler imports them itself.
    dispatcher._compilation_chain_init_hook = lambda: None
    return cast(Function, dispatcher)


def kernel_helper(function: Function) -> Function:
    """Declare a helper that only kernels can call. It is compiled once, however many call it."""
    return cast(Function, numba.njit(function, error_model="numpy", **_NO_WRAPPERS))


def inline(function: Function) -> Function:
    """Declare a helper that is copied into its callers, so its arrays cost no reference counts."""
    return cast(Function, numba.njit(inline="always")(function))


def no_alloc_helper(function: Function) -> Function:
    """Declare a helper of kernels that allocates nothing, and so can take tuples of arrays cheaply.

    numba counts references to every array of a tuple in every call, unless its memory runtime is
    switched off, as it is here. Such helpers may call one another.
    """
    options = {"forceinline": True, "error_model": "numpy", "_nrt": False, **_NO_WRAPPERS}
    return cast(Function, numba.njit(function, **options))


def needs_compiling(function: Any) -> bool:
    """Return whether a `@kernel` has no compiled code for any signature, in memory or on disk.

    This only lists folders. It loads and compiles nothing.
    """
    return not function.signatures and bool(function._cache.is_empty())


def start_numba() -> None:
    """Start numba's runtime early, while the caller is waiting anyway, to spare the first kernel."""
    rtsys.initialize(cpu_target.target_context)


# Helpers to call inside kernels

# numba gives a float when signed and unsigned 64-bit integers are mixed. `signed(x)` avoids that.
signed = cast(Callable[[Any], int], np.int64)
# Indexing with `unsigned(i)` spares numba its check for a negative index.
unsigned = cast(Callable[[Any], int], np.uint64)


@inline
def find_root(parent: Array, node: int) -> int:
    """Return the root of a node in a union-find forest, and halve the path on the way there."""
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing_context: Any, values: Any, index: Any) -> Any:
    """Define `prefetch` for numba: return its signature, and the function that emits its code."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        element = builder.gep(array.data, [arguments[1]])
        address = builder.bitcast(element, cgutils.voidptr_t)
        int32 = cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        for_reading = int32(0)
        keep_in_nearest_cache = int32(3)
        is_data = int32(1)
        builder.call(function, [address, for_reading, keep_in_nearest_cache, is_data])
        return context.get_dummy_value()

    return numba.void(values, numba.int64), emit


# `prefetch(values, i)` asks the processor to start loading `values.flat[i]`. Any i is harmless.
prefetch = cast(Callable[[Any, Any], None], _prefetch)


# Helpers to call kernels with


def read_only(values: Array) -> Array:
    """Return a read-only view, so that one compiled kernel serves arrays and mapped files alike."""
    view = values.view()
    view.flags.writeable = False
    return view


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call `work` on every item, with one thread for each, and return the results in order."""
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def map_over_row_ranges(
    work: Callable[[int, int], Result], offsets: Array, threads: int
) -> list[Result]:
    """Split rows into one range for each thread, and return `work(first, stop)` for every range.

    Row i has the size `offsets[i + 1] - offsets[i]`, and the ranges have about equal total sizes.
    """
    row_count = len(offsets) - 1
    if threads <= 1 or row_count < _MIN_ROWS_FOR_THREADS:
        return [work(0, row_count)]
    even_offsets = np.linspace(offsets[0], offsets[-1], threads + 1)[1:-1]
    cuts = np.searchsorted(offsets, even_offsets).tolist()
    row_ranges = list(pairwise([0, *cuts, row_count]))
    return map_in_threads(lambda row_range: work(*row_range), row_ranges)


def join_parts(parts: Sequence[Array]) -> Array:
    """Concatenate the results of `map_over_row_ranges`. The result of a lone thread is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def copy_spans(
    source: Array, source_starts: Array, target: Array, target_starts: Array, lengths: Array
) -> None:
    """Copy `lengths[i]` values from `source_starts[i]` in `source` to `target_starts[i]` in `target`."""
    for starts, array in ((source_starts, source), (target_starts, target)):
        if len(starts) and (starts.min() < 0 or (starts + lengths).max() > len(array)):
            raise IndexError("A span lies outside its array.")
    _copy_spans(
        read_only(source),
        source_starts.astype(np.int64),
        target,
        target_starts.astype(np.int64),
        lengths.astype(np.int64),
    )


# The cache


def get_cache_folder(name: str) -> Path:
    """Return the path of a subfolder of the user's cache: DEFRAG_CACHE, or ~/.cache/defrag."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = os.environ.get("DEFRAG_CACHE") or Path(cache_home, "defrag")
    return Path(root, name)


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """The disk cache of one kernel, with the methods that numba's dispatcher calls.

    A file holds the kernel for one signature. It is named by a digest of everything that was
    compiled into it, and ends in a checksum of its name and content. So a file is either right or
    ignored, whoever wrote it and whatever has happened to it since. All cache folders are read, and
    the first that allows it is written. numba holds its compiler lock during each call.
    """

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def is_empty(self) -> bool:
        """Return whether no cache folder has a usable file of this kernel, for any signature."""
        patterns = [f"{self._make_prefix(target)}-*.nbi" for target in _list_cpu_targets()]
        folders = _list_readable_folders()
        return not any(glob(pattern, root_dir=folder) for folder in folders for pattern in patterns)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the compiled kernel for a signature, or None if numba has to compile it."""
        for name in self._list_file_names(signature):
            for folder in _list_readable_folders():
                content = _read_checked(folder / name)
                if content is None:
                    continue
                _copy_to_named_folder(folder / name, content)
                # Only compiling needs the rest of numba's start-up, which takes half a second.
                rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Save a newly compiled kernel. If that is not possible, warn and carry on."""
        # A large constant array causes this, and so does NUMBA_OPT=0.
        if compiled.library.has_dynamic_globals:
            _warn_once(
                f"This run {NOT_SAVED_WARNING} that it compiled, because some contain a memory "
                "address of this process. The next run will compile those again."
            )
            return
        name = self._list_file_names(signature)[0]
        content = _serialize(compiled)
        for folder in _list_writable_folders():
            if _write_checked(folder / name, content):
                return
        _warn_once(
            f"This run {NOT_SAVED_WARNING} that it compiled, so the next run will compile them "
            "again. Set NUMBA_CACHE_DIR to a writable folder with free space."
        )

    def _list_file_names(self, signature: Any) -> list[str]:
        """Return the names of the files that can serve a signature, this processor's first."""
        signature_digest = _digest(*_describe(signature, {}, set()))
        prefixes = map(self._make_prefix, _list_cpu_targets())
        return [f"{prefix}-{signature_digest}.nbi" for prefix in prefixes]

    def _make_prefix(self, target: tuple[str, ...]) -> str:
        """Return the start of a file's name, which covers everything but the signature."""
        function = self.dispatcher.py_func
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        numpy_major = np.__version__.split(".")[0]
        flags = config.OPT, config.BOUNDSCHECK, config.USING_SVML, numpy_major
        module = function.__module__
        digest = _digest(_CACHE_FORMAT, versions, flags, target, module, self._code_digest)
        return f"{module.rpartition('.')[2]}.{function.__name__}-{digest}"

    @functools.cached_property
    def _code_digest(self) -> str:
        return _digest(*_describe(self.dispatcher, {}, set()))


def _serialize(compiled: Any) -> bytes:
    """Pickle numba's `CompileResult` as the arguments of `CompileResult._rebuild`."""
    *arguments, environments = compiled._replace(type_annotation=None)._reduce()
    # Loading imports the module of each environment. numba.np.arraymath imports scipy, which takes
    # half a second, and its environment serves only calls from Python.
    environments = [
        environment
        for environment in environments
        if environment.globals["__name__"] != "numba.np.arraymath"
    ]
    return cast(bytes, serialize.dumps((*arguments, environments)))


def _describe(value: Any, namespace: dict[str, Any], seen: set[FunctionType]) -> Iterator[object]:
    """Yield all that determines how a kernel or a signature compiles, to be hashed into a file name.

    That is its bytecode, and recursively the constants and helpers that it names, in any file. Paths
    and line numbers are left out, so all installs agree. The imported objects are read, and not the
    source files, which may have changed since. `namespace` holds the globals of the function that
    is being described, and `seen` the functions that were described already.
    """
    children: Sequence[Any] = ()
    if isinstance(value, FunctionType):
        yield value.__name__
        if value not in seen:
            seen.add(value)
            namespace = value.__globals__
            children = [value.__code__, value.__defaults__]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        children = [*value.co_consts, *_look_up_names(value.co_names, namespace)]
    elif hasattr(value, "__wrapped__"):  # A function that numba has decorated.
        yield sorted(getattr(value, "targetoptions", {}).items())
        children = [value.__wrapped__]
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, numba.types.BaseNamedTuple):
        # A cache file refers to the class by name, so it cannot be loaded once the class has moved.
        yield value.instance_class.__module__, value.instance_class.__qualname__, value.fields
        children = list(value)
    elif isinstance(value, tuple | numba.types.BaseTuple):
        yield len(value), getattr(value, "_fields", ())
        children = list(value)
    else:
        yield getattr(value, "__name__", value), getattr(value, "_fields", ())
    for child in children:
        yield from _describe(child, namespace, seen)


def _look_up_names(names: Sequence[str], namespace: dict[str, Any]) -> list[Any]:
    """Return what the names in bytecode may refer to: globals, and attributes of our own modules."""
    global_values = [namespace.get(name) for name in names]
    attributes = []
    for value in global_values:
        if isinstance(value, ModuleType) and _is_our_module(value.__name__):
            attributes += [vars(value).get(name) for name in names]
    return global_values + attributes


def _is_our_module(name: str) -> bool:
    return name.startswith(("defrag.", "retrievers."))


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


@functools.cache
def _list_cpu_targets() -> list[tuple[str, ...]]:
    """Return the targets whose code runs here: the one numba compiles for, then the portable one.

    A target is LLVM's triple, the processor's name, and its features.
    """
    native = cpu_target.target_context.codegen().magic_tuple()
    triple = native[0]
    return [native, (triple, PORTABLE_CPU, "")]


def _list_writable_folders() -> list[Path]:
    """Return the folders that a run tries to save a kernel in, in order of preference."""
    folders = [Path(config.CACHE_DIR or PACKAGE_FOLDER / "__pycache__", KERNEL_FOLDER_NAME)]
    with suppress(RuntimeError):  # A container's user may have no home folder.
        folders.append(get_cache_folder("kernels"))
    return folders


def _list_readable_folders() -> list[Path]:
    return [*_list_writable_folders(), PACKAGE_FOLDER / KERNEL_FOLDER_NAME]


def _copy_to_named_folder(path: Path, content: bytes) -> None:
    """Copy a kernel into NUMBA_CACHE_DIR, if that is set, so the folder also works on its own."""
    if not config.CACHE_DIR:
        return
    named_folder = Path(config.CACHE_DIR, KERNEL_FOLDER_NAME)
    if path.parent != named_folder:
        _write_checked(named_folder / path.name, content)


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Return a checksum that covers the file's name too, so that a misplaced file is invalid."""
    return xxhash.xxh3_128_digest(path.name.encode() + content)


def _read_checked(path: Path) -> bytes | None:
    """Return a cache file's content without its checksum, or None if it is unreadable or damaged."""
    try:
        data = path.read_bytes()
    except OSError:  # The only cost is that the kernel is compiled again.
        return None
    content = data[:-_CHECKSUM_BYTES]
    if _compute_checksum(path, content) != data[-_CHECKSUM_BYTES:]:
        log.debug("The cached kernel %s is damaged, and is ignored.", path)
        return None
    return content


def _write_checked(path: Path, content: bytes) -> bool:
    """Write a cache file and its checksum atomically, and return whether that succeeded."""
    partial_path = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path.write_bytes(content + _compute_checksum(path, content))
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    except OSError as error:
        log.debug("The kernel %s cannot be saved (%s).", path, error)
        return False
    _delete_oldest_files(path.parent)
    return True


def _delete_oldest_files(folder: Path) -> None:
    """Delete the oldest files of a cache folder that holds too many."""
    with suppress(OSError):  # Another process may be deleting too, or another user owns the files.
        files = list(folder.iterdir())
        if len(files) > _MAX_FILES_PER_FOLDER:
            files.sort(key=os.path.getmtime)
            for file in files[:-_MAX_FILES_PER_FOLDER]:
                file.unlink()


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """A listener to numba's compile events that explains the pause of a first run to the user."""

    def on_start(self, compile_event: Any) -> None:
        function = compile_event.data["dispatcher"].py_func
        if _is_our_module(function.__module__ or ""):
            _warn_once(
                "This run is compiling kernels (defrag's inner loops), which takes about ten "
                "seconds. Later runs load them from a cache."
            )

    def on_end(self, compile_event: Any) -> None:
        """Do nothing. numba requires this method."""


event.register("numba:compile", _CompileNotice())


# This kernel comes last because `@kernel` needs `KernelCache` to be defined.
@kernel
def _copy_spans(
    source: Array, source_starts: Array, target: Array, target_starts: Array, lengths: Array
) -> None:
    """Do the copying of `copy_spans`, which has checked the bounds."""
    for span in range(len(lengths)):
        source_span = source[source_starts[span] :]
        target_span = target[target_starts[span] :]
        for i in range(lengths[span]):
            target_span[i] = source_span[i]
