"""Compiled kernels on disk, in place of numba's cache, which trusts an index and times of change.

A file holds one kernel for one signature, and is named by a digest of all that was compiled into it.
It ends in a checksum of its name and content. So it is right or passed over, whoever wrote it, and
whatever happened meanwhile. Any folder is read, and the first that allows it is written.
"""

import functools
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
import xxhash
from numba.core import caching, compiler, config, serialize
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

log = logging.getLogger("defrag")

FOLDER = "defrag-kernels"
#: Its FOLDER holds the kernels that came with the install.
PACKAGE = Path(__file__).parent
#: numba's name for code that runs on every processor of an architecture.
PORTABLE = "generic"
NOT_KEPT = "cannot keep the kernels"
_MOST_FILES = 1000  # in a folder, of some 50 kB each; a pack needs 30
_FORMAT, _SEAL_BYTES = 1, 16


def cache_folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DEFRAG_CACHE") or Path(home, "defrag")) / kind


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """What numba's dispatcher asks of a cache. It calls under its compiler's lock."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def is_empty(self) -> bool:
        patterns = [f"{self._stem(processor)}-*.nbi" for processor in _processors()]
        return not any(glob(own, root_dir=folder) for folder in _readable() for own in patterns)

    def load_overload(self, signature: Any, context: Any) -> Any:
        for name in self._names(signature):
            for folder in _readable():
                if (content := _read(folder / name)) is None:
                    continue
                # A folder that the user has named is kept complete, so that it serves elsewhere.
                if config.CACHE_DIR and folder != (named := Path(config.CACHE_DIR, FOLDER)):
                    _write(named / name, content)
                # Only compiling needs the rest of numba's start, which takes half a second.
                rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # from a large constant array, or NUMBA_OPT=0
            say_once(f"{NOT_KEPT}: some hold an address of this process")
            return
        *parts, scopes = compiled._replace(type_annotation=None)._reduce()
        # Loading imports the module of each scope. This one imports scipy, for half a second, and
        # its scope serves only calls from Python.
        scopes = [own for own in scopes if own.globals["__name__"] != "numba.np.arraymath"]
        name, content = self._names(signature)[0], serialize.dumps((*parts, scopes))
        if not any(_write(folder / name, content) for folder in _writable()):
            say_once(f"{NOT_KEPT}; set NUMBA_CACHE_DIR to a writable folder with room")

    def _names(self, signature: Any) -> list[str]:
        types = _digest(*_parts(signature, {}, set()))
        return [f"{self._stem(processor)}-{types}.nbi" for processor in _processors()]

    def _stem(self, processor: tuple[str, ...]) -> str:
        function = self.dispatcher.py_func
        tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        flags = config.OPT, config.BOUNDSCHECK, config.USING_SVML, np.__version__.split(".")[0]
        digest = _digest(_FORMAT, tools, flags, processor, function.__module__, self._code)
        return f"{function.__module__.rpartition('.')[2]}.{function.__name__}-{digest}"

    @functools.cached_property
    def _code(self) -> str:
        return _digest(*_parts(self.dispatcher, {}, set()))


@functools.cache
def say_once(message: str) -> None:
    log.warning(message)


def _parts(value: Any, scope: dict[str, Any], seen: set[Any]) -> Iterator[object]:
    """Code, with the constants and helpers that it names in any file, as any install spells them.

    This is the code that was imported: the files may have changed since.
    """
    inside: Any = ()
    if isinstance(value, FunctionType):
        yield value.__name__
        if value not in seen:
            seen.add(value)
            scope, inside = value.__globals__, (value.__code__, value.__defaults__)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        named = [scope.get(name) for name in value.co_names]
        modules = [own for own in named if isinstance(own, ModuleType) and is_ours(own.__name__)]
        named += [vars(module).get(name) for module in modules for name in value.co_names]
        inside = *value.co_consts, *named
    elif hasattr(value, "__wrapped__"):  # by numba
        yield sorted(getattr(value, "targetoptions", {}).items())
        inside = [value.__wrapped__]
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, tuple | numba.types.BaseTuple):
        yield len(value), getattr(value, "fields", getattr(value, "_fields", ()))
        inside = value
    else:
        yield getattr(value, "__name__", value), getattr(value, "_fields", ())
    for part in inside:
        yield from _parts(part, scope, seen)


def is_ours(module: str) -> bool:
    return module.startswith(("defrag.", "retrievers."))


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


@functools.cache
def _processors() -> list[tuple[str, ...]]:
    """The one that numba compiles for, and then any other whose code runs here."""
    own = cpu_target.target_context.codegen().magic_tuple()
    return [own, (own[0], PORTABLE, "")]


def _writable() -> list[Path]:
    folders = [Path(config.CACHE_DIR or PACKAGE / "__pycache__", FOLDER)]
    with suppress(RuntimeError):  # a container's user may have no home
        folders.append(cache_folder("kernels"))
    return folders


def _readable() -> list[Path]:
    return [*_writable(), PACKAGE / FOLDER]


def _seal(path: Path, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(path.name.encode() + content)


def _read(path: Path) -> bytes | None:
    try:
        sealed = path.read_bytes()
    except OSError:  # absent or out of reach, which costs only its compiling
        return None
    if _seal(path, content := sealed[:-_SEAL_BYTES]) == sealed[-_SEAL_BYTES:]:
        return content
    log.debug("passing over the damaged kernel %s", path)
    return None


def _write(path: Path, content: bytes) -> bool:
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content + _seal(path, content))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        log.debug("cannot keep %s: %s", path, error)
        return False
    with suppress(OSError):  # another process is pruning too, or the files are another user's
        if len(files := list(path.parent.iterdir())) > _MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[:-_MOST_FILES]:
                old.unlink()
    return True
