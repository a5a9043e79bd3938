"""An attention window that grows during training. Only the mask changes, so it suits any folder."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from defrag.batches.layout import Stops
from defrag.batches.order import attention_costs
from defrag.batches.parallelism import Parallelism
from defrag.folder.reader import Shards
from defrag.options import Attention
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, checked_argument
from defrag.training.collator import Collator, fragments_of, varlen_inputs
from defrag.training.isolation import check_in_training

AnyTrainer = TypeVar("AnyTrainer")
_RUNGS = 8


@dataclass(frozen=True)
class GrowingWindow:
    """Grows evenly from `start` tokens to `end`, usually the chunk size, over `steps` of the optimizer.

    Args:
        steps: About two thirds of the run's. From then on, the window stays at `end`.
        kernel_inputs: As the collator's. A batch that had one span a row gets them now, as it has several.
    """

    start: int = 32
    _: KW_ONLY
    end: int
    steps: int
    kernel_inputs: bool = True

    def __post_init__(self) -> None:
        checked_argument("start", self.start, kind=int, low=1)
        checked_argument("end", self.end, kind=int, low=self.start)
        checked_argument("steps", self.steps, kind=int, low=1)

    def at(self, step: int) -> int:
        """The window once the optimizer has made so many steps."""
        done = min(checked_argument("step", step, kind=int, low=0), self.steps)
        return int(self.start + (self.end - self.start) * done // self.steps)

    def apply(self, batch: Mapping[str, Any], step: int) -> dict[str, Any]:
        """A collated `batch`, on any device, under the window of this `step`. It is not changed itself."""
        Parallelism.of(None).refuse_parted_rows("a growing window")
        stops, mask = (
            _stops_of(batch).windowed(window := self.at(step)),
            batch.get("attention_mask"),
        )
        found: dict[str, Any] = {"position_ids": torch.from_numpy(stops.positions())}
        if mask is not None:
            found["attention_mask"] = mask = mask.clone()
            for cut in range(window, mask.shape[-1], window):
                own = slice(cut, cut + window)
                mask[..., own, :cut] = mask[..., :cut, own] = torch.finfo(mask.dtype).min
        if (ends := batch.get("cu_seq_lens_q")) is not None:
            is_padded = len({*ends[-2:].tolist()}) == 1  # to the length that max_spans asks for
            found |= varlen_inputs(stops, len(ends) - 1 if is_padded else None)
        elif mask is None and self.kernel_inputs:
            found |= varlen_inputs(stops, None)
        if "seq_idx" in batch or (ends is None and self.kernel_inputs):
            found["seq_idx"] = torch.from_numpy(stops.span_numbers())
        if "fragment_lens" in batch:
            found |= fragments_of(stops, batch["fragment_lens"].clip(min=0).sum(1).cpu().numpy())
        if not (positions := batch["position_ids"]).is_cpu:
            found |= {k: v.to(positions.device) for k, v in found.items() if torch.is_tensor(v)}
        return {**batch, **found}

    def attach(self, trainer: AnyTrainer) -> AnyTrainer:
        """Make a transformers or TRL trainer train under this window. It evaluates without."""
        own: Any = trainer
        collator, train_on, is_checked = own.data_collator, own.training_step, False
        if not isinstance(collator, Collator):
            advice = "pass data_collator=Collator(), and to TRL no padding_free"
            raise DefragError(f"a growing window needs defrag's batches: {advice}")

        def training_step(model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
            nonlocal is_checked
            step, parallelism = own.state.global_step, Parallelism.of(own)
            if not is_checked:  # only now is the model on its device, with its kernels and types
                parallelism.refuse_parted_rows("a growing window")
                windowed = replace(collator, window=self.at(step))
                if bounds := getattr(own.train_dataset, "_bounds", None):
                    windowed._refuse_small_max_spans(bounds, own.args.train_batch_size)
                check_in_training(own.model, windowed, inputs)
                is_checked = True
            inputs = parallelism.fitted(self.apply(inputs, step), True, is_padding_free=False)
            return train_on(model, inputs, *others, **options)

        own.training_step = training_step
        return trainer


def smallest(window: GrowingWindow | int | None) -> int | None:
    return window.start if isinstance(window, GrowingWindow) else window


class WindowCosts:
    """Each sample's attention cost in a folder, at a few of the windows that a run passes through."""

    def __init__(
        self, folder: Shards, attention: Attention, size: int, window: GrowingWindow | int | None
    ) -> None:
        if not isinstance(window, GrowingWindow):
            window = GrowingWindow(window or size, end=window or size, steps=1)
        self._window = window
        self._sizes = sorted(
            {window.at(-(-window.steps * n // _RUNGS)) for n in range(1, _RUNGS + 1)}
        )
        self.table = attention_costs(folder, attention, size, self._sizes)

    def at(self, step: int) -> Array:
        nearest = np.abs(np.subtract(self._sizes, self._window.at(step))).argmin()
        return np.asarray(self.table[nearest])


def _stops_of(batch: Mapping[str, Any]) -> Stops:
    mask, offsets = batch.get("attention_mask"), batch.get("chunk_offsets")
    if "position_ids" not in batch or (mask is not None and mask.ndim != 4):
        raise DefragError("a window needs a batch of defrag's Collator: positions, and no 2D mask")
    if "cu_seq_lens_q" in batch and "seq_idx" not in batch:
        problem = "this padding-free batch does not say where its chunks start"
        raise DefragError(f"{problem}: keep kernel_inputs, or use Collator(window=...)")
    positions = batch["position_ids"].cpu().numpy()
    return Stops.of_positions(positions, None if offsets is None else offsets.cpu().numpy())
