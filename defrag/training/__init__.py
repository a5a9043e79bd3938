"""Datasets and a collator for torch. Needs the `torch` extra."""

from typing import TYPE_CHECKING, Any

from .._support.errors import require

require("torch", "torch")

from .._serve.masking import Masking  # noqa: E402
from ._collator import Collator, weighted_loss  # noqa: E402
from ._jsonl import JsonlRecords  # noqa: E402
from ._on_the_fly import OnTheFlyStream  # noqa: E402
from ._packed import PackedDataset, PackedStream  # noqa: E402
from ._sorted_batches import LengthSortedSampler  # noqa: E402
from ._window import GrowingWindow  # noqa: E402

if TYPE_CHECKING:
    from ._megatron import MegatronPackedDataset as MegatronPackedDataset
    from ._trainer import WeightedLossTrainer as WeightedLossTrainer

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
_HOMES = {"MegatronPackedDataset": "._megatron", "WeightedLossTrainer": "._trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(require(__name__ + _HOMES[name], "torch"), name)
