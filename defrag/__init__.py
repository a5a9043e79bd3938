"""Pack language-model training data into chunks that are related, whole and full.

`pack` writes a packed folder, `PackedFolder` reads one, and `defrag.training` feeds one to a training
loop. `__all__` lists the public interface, including the types of options and results.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Editors and type checkers read these imports. At run time, `__getattr__` below does their work.
if TYPE_CHECKING:
    from defrag._version import __version__
    from defrag.api.datasets import DatasetOptions, check_isolation, pack_batch, pack_dataset
    from defrag.api.defragment import DefragmentConfig, defragment, flush_fragments
    from defrag.api.estimate import DryRun, InputEstimate, estimate
    from defrag.api.export import Exported, ExportedOutput, export
    from defrag.api.pack import pack
    from defrag.api.remove import Removed, RemovedCopy, remove
    from defrag.api.shuffle import shuffle
    from defrag.api.warm import warm
    from defrag.documents.table import Ledger
    from defrag.experiments.compare import compare
    from defrag.experiments.results import ComparedPacking, Comparison
    from defrag.experiments.trial.api import Trial, trial
    from defrag.experiments.trial.verdict import ArmResult
    from defrag.folder.manifest import read_recipe
    from defrag.folder.report import Report
    from defrag.folder.shards import Chunk
    from defrag.folder.trace import LeftOut, Span
    from defrag.options import (
        AdvancedPackOptions,
        BatchOptions,
        CompareOptions,
        PackOptions,
        TrialOptions,
    )
    from defrag.packed_folder import PackedFolder, verify
    from defrag.report.audit import Verified
    from defrag.report.explain import ExplainedSpan
    from defrag.support.errors import DefragError
    from defrag.support.workers import WorkerOptions

__all__ = [
    "AdvancedPackOptions",
    "ArmResult",
    "BatchOptions",
    "Chunk",
    "CompareOptions",
    "ComparedPacking",
    "Comparison",
    "DatasetOptions",
    "DefragError",
    "DefragmentConfig",
    "DryRun",
    "ExplainedSpan",
    "Exported",
    "ExportedOutput",
    "InputEstimate",
    "Ledger",
    "LeftOut",
    "PackOptions",
    "PackedFolder",
    "Removed",
    "RemovedCopy",
    "Report",
    "Span",
    "Trial",
    "TrialOptions",
    "Verified",
    "WorkerOptions",
    "__version__",
    "check_isolation",
    "compare",
    "defragment",
    "estimate",
    "export",
    "flush_fragments",
    "pack",
    "pack_batch",
    "pack_dataset",
    "read_recipe",
    "remove",
    "shuffle",
    "trial",
    "verify",
    "warm",
]

#: Each public name is imported from its module at first use, so that `import defrag` and
#: `defrag --help` do not wait for numba and Arrow.
_LAZY_MODULES = {
    # Packing
    "pack": "defrag.api.pack",
    "estimate": "defrag.api.estimate",
    "read_recipe": "defrag.folder.manifest",
    "warm": "defrag.api.warm",
    # Working with a packed folder
    "PackedFolder": "defrag.packed_folder",
    "verify": "defrag.packed_folder",
    "export": "defrag.api.export",
    "shuffle": "defrag.api.shuffle",
    "remove": "defrag.api.remove",
    # Packing inside your own data pipeline
    "pack_dataset": "defrag.api.datasets",
    "pack_batch": "defrag.api.datasets",
    "check_isolation": "defrag.api.datasets",
    "defragment": "defrag.api.defragment",
    "flush_fragments": "defrag.api.defragment",
    "DefragmentConfig": "defrag.api.defragment",
    # Experiments
    "compare": "defrag.experiments.compare",
    "trial": "defrag.experiments.trial.api",
    # The types of results
    "ArmResult": "defrag.experiments.trial.verdict",
    "Chunk": "defrag.folder.shards",
    "ComparedPacking": "defrag.experiments.results",
    "Comparison": "defrag.experiments.results",
    "DryRun": "defrag.api.estimate",
    "ExplainedSpan": "defrag.report.explain",
    "Exported": "defrag.api.export",
    "ExportedOutput": "defrag.api.export",
    "InputEstimate": "defrag.api.estimate",
    "Ledger": "defrag.documents.table",
    "LeftOut": "defrag.folder.trace",
    "Removed": "defrag.api.remove",
    "RemovedCopy": "defrag.api.remove",
    "Report": "defrag.folder.report",
    "Span": "defrag.folder.trace",
    "Trial": "defrag.experiments.trial.api",
    "Verified": "defrag.report.audit",
    # The types of keyword options
    "AdvancedPackOptions": "defrag.options",
    "BatchOptions": "defrag.options",
    "CompareOptions": "defrag.options",
    "DatasetOptions": "defrag.api.datasets",
    "PackOptions": "defrag.options",
    "TrialOptions": "defrag.options",
    "WorkerOptions": "defrag.support.workers",
    # The error and the version
    "DefragError": "defrag.support.errors",
    "__version__": "defrag._version",
}


def __getattr__(name: str) -> Any:
    """Import a public name from its module. Python calls this for any name that it does not find."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(_LAZY_MODULES[name])
    return getattr(module, name)


def __dir__() -> list[str]:
    """List the public names for `help()` and tab completion, whether or not they are imported yet."""
    return __all__
