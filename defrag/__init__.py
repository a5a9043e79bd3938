"""Pack language-model training data into chunks that are related, whole and full."""

import importlib
from typing import TYPE_CHECKING, Any

from ._support.errors import DefragError
from ._version import __version__

if TYPE_CHECKING:
    from ._api.check_isolation import check_isolation
    from ._api.compare import compare
    from ._api.datasets import pack_batch, pack_dataset
    from ._api.defragment import DefragmentConfig, defragment, flush_fragments
    from ._api.estimate import estimate
    from ._api.export import export
    from ._api.pack import pack
    from ._api.remove import remove
    from ._api.shuffle import shuffle
    from ._api.trial import trial
    from ._api.warm import warm
    from ._folder.recipes import read_recipe
    from ._folder.shards import Chunk
    from ._packed_folder import PackedFolder, verify

__all__ = [
    "Chunk", "DefragError", "DefragmentConfig", "PackedFolder", "__version__", "check_isolation",
    "compare", "defragment", "estimate", "export", "flush_fragments", "pack", "pack_batch", "pack_dataset",
    "read_recipe", "remove", "shuffle", "trial", "verify", "warm",
]  # fmt: skip

# Imported at first use, so that `defrag --help` does not wait for numba and Arrow. The other names
# have a module of their own in `_api`.
_HOMES = {
    "Chunk": "._folder.shards",
    "DefragmentConfig": "._api.defragment",
    "PackedFolder": "._packed_folder",
    "flush_fragments": "._api.defragment",
    "pack_batch": "._api.datasets",
    "pack_dataset": "._api.datasets",
    "read_recipe": "._folder.recipes",
    "verify": "._packed_folder",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, f"._api.{name}"), __name__), name)


def __dir__() -> list[str]:
    return __all__
