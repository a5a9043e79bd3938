"""Pack language-model training data into chunks that are related, whole and full."""

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import DefragError
from ._version import __version__

if TYPE_CHECKING:
    from ._defragment import DefragmentConfig, defragment
    from ._evaluate.compare import compare
    from ._evaluate.isolation import check_isolation
    from ._export.export import export
    from ._export.hugging_face import pack_dataset
    from ._export.shuffle import shuffle
    from ._folder.reader import Chunk, PackedFolder
    from ._folder.verify import verify
    from ._run.pack import pack

__all__ = [
    "Chunk",
    "DefragError",
    "DefragmentConfig",
    "PackedFolder",
    "__version__",
    "check_isolation",
    "compare",
    "defragment",
    "export",
    "pack",
    "pack_dataset",
    "shuffle",
    "verify",
]

# Imported at first use, so that `defrag --help` does not wait for numba and Arrow.
_HOMES = {
    "Chunk": "._folder.reader",
    "DefragmentConfig": "._defragment",
    "PackedFolder": "._folder.reader",
    "check_isolation": "._evaluate.isolation",
    "compare": "._evaluate.compare",
    "defragment": "._defragment",
    "export": "._export.export",
    "pack": "._run.pack",
    "pack_dataset": "._export.hugging_face",
    "shuffle": "._export.shuffle",
    "verify": "._folder.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
