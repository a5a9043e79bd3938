"""This package feeds packed chunks to a torch training loop. It needs the `torch` extra.

A dataset serves samples: `PackedDataset` and `PackedStream` from packed folders, and `OnTheFlyStream`
from raw records. `Collator` turns samples into batches in which attention does not cross from one
span to the next. `__all__` lists the public interface, including the types of options and results.
"""

# The check for torch comes before the other imports, so that a missing extra gets a clear error.
# ruff: noqa: E402

from typing import TYPE_CHECKING, Any

from defrag.support.errors import import_extra

import_extra("torch", "torch")

from defrag.batches.masking import Masking, MaskingOptions
from defrag.batches.order import BlendShare
from defrag.options import Attention, Exhausted, StreamOptions
from defrag.training.collator import BatchForm, Collator, weighted_loss
from defrag.training.inputs import JsonlRecords
from defrag.training.on_the_fly import OnTheFlyStream
from defrag.training.packed import LengthSortedSampler, PackedDataset, PackedStream
from defrag.training.ranks import LoaderState
from defrag.training.samples import Sample
from defrag.training.window import GrowingWindow

if TYPE_CHECKING:
    from defrag.training.megatron import MegatronPackedDataset as MegatronPackedDataset
    from defrag.training.trainer import WeightedLossTrainer

# MegatronPackedDataset is public too. Listing it would make `import *` fail without Megatron-Core,
# which no extra installs.
__all__ = [
    "Attention",
    "BatchForm",
    "BlendShare",
    "Collator",
    "Exhausted",
    "GrowingWindow",
    "JsonlRecords",
    "LengthSortedSampler",
    "LoaderState",
    "Masking",
    "MaskingOptions",
    "OnTheFlyStream",
    "PackedDataset",
    "PackedStream",
    "Sample",
    "StreamOptions",
    "WeightedLossTrainer",
    "weighted_loss",
]

# These classes derive from those of heavy libraries, so their modules are imported at first use.
_LAZY_MODULES = {
    "MegatronPackedDataset": "defrag.training.megatron",
    "WeightedLossTrainer": "defrag.training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_extra(_LAZY_MODULES[name], "torch")
    return getattr(module, name)
