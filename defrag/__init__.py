"""Pack language-model training data into chunks that are related, whole and full."""

import importlib
from typing import TYPE_CHECKING, Any

from defrag._version import __version__
from defrag.support.errors import DefragError

if TYPE_CHECKING:
    from defrag.api.datasets import check_isolation, pack_batch, pack_dataset
    from defrag.api.defragment import DefragmentConfig, defragment, flush_fragments
    from defrag.api.estimate import estimate
    from defrag.api.export import export
    from defrag.api.pack import pack
    from defrag.api.remove import remove
    from defrag.api.shuffle import shuffle
    from defrag.api.warm import warm
    from defrag.experiments.compare import compare
    from defrag.experiments.trial.api import trial
    from defrag.folder.manifest import read_recipe
    from defrag.folder.shards import Chunk
    from defrag.packed_folder import PackedFolder, verify

__all__ = [
    "Chunk", "DefragError", "DefragmentConfig", "PackedFolder", "__version__", "check_isolation",
    "compare", "defragment", "estimate", "export", "flush_fragments", "pack", "pack_batch", "pack_dataset",
    "read_recipe", "remove", "shuffle", "trial", "verify", "warm",
]  # fmt: skip

# Imported at first use, so that `defrag --help` does not wait for numba and Arrow. The other names
# have a module of their own in `defrag.api`.
_LAZY_MODULES = {
    "Chunk": ".folder.shards",
    "check_isolation": ".api.datasets",
    "DefragmentConfig": ".api.defragment",
    "PackedFolder": ".packed_folder",
    "compare": ".experiments.compare",
    "trial": ".experiments.trial.api",
    "flush_fragments": ".api.defragment",
    "pack_batch": ".api.datasets",
    "pack_dataset": ".api.datasets",
    "read_recipe": ".folder.manifest",
    "verify": ".packed_folder",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES.get(name, f".api.{name}"), __name__), name)


def __dir__() -> list[str]:
    return __all__
