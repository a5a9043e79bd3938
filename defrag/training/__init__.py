"""Datasets and a collator for torch. Needs the `torch` extra."""

# The check for torch comes first, so that a missing extra gets a clear error.
# ruff: noqa: E402

from typing import TYPE_CHECKING, Any

from defrag.support.errors import require

require("torch", "torch")

from defrag.batches.masking import Masking
from defrag.training.collator import (
    Collator,
    weighted_loss,
)
from defrag.training.inputs import JsonlRecords
from defrag.training.on_the_fly import OnTheFlyStream
from defrag.training.packed import (
    LengthSortedSampler,
    PackedDataset,
    PackedStream,
)
from defrag.training.window import GrowingWindow

if TYPE_CHECKING:
    from defrag.training.megatron import MegatronPackedDataset as MegatronPackedDataset
    from defrag.training.trainer import WeightedLossTrainer as WeightedLossTrainer

__all__ = [
    "Collator",
    "GrowingWindow",
    "JsonlRecords",
    "LengthSortedSampler",
    "Masking",
    "OnTheFlyStream",
    "PackedDataset",
    "PackedStream",
    "weighted_loss",
]

# Public too, but they import their trainers.
_HOMES = {"MegatronPackedDataset": ".megatron", "WeightedLossTrainer": ".trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(require(__name__ + _HOMES[name], "torch"), name)
