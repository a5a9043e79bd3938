"""This module has an attention window that grows during training, and the attention costs under it.

A window of N tokens adds an attention boundary at each multiple of N from a chunk's start. It is
applied to batches after the collator. Only the mask changes, so it suits any packed folder.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from defrag.batches.layout import AttentionBoundaries
from defrag.batches.order import compute_attention_costs
from defrag.batches.parallelism import Parallelism
from defrag.folder.reader import FolderReader
from defrag.options import Attention
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, check_argument
from defrag.training.collator import Collator, build_fragment_inputs, check_max_spans
from defrag.training.guard import guard_trainer
from defrag.training.model_inputs import LayerMasks, build_varlen_inputs, has_4d_mask

TrainerT = TypeVar("TrainerT")

# Attention costs are worked out at this many sizes of a growing window. More sizes balance the steps
# better, but each takes 4 bytes for every sample.
_COSTED_WINDOW_SIZES = 8


@dataclass(frozen=True)
class GrowingWindow:
    """An attention window that grows linearly with the optimizer's steps.

    A window of N tokens stops attention at each multiple of N tokens from a chunk's start. Use `attach`
    with a Trainer, or `apply` in your own training loop.

    Args:
        start: The window at step 0, in tokens.
        end: The final window, which is usually the chunk size.
        steps: The step at which the window reaches `end`, where it then stays. About two thirds of the
            run's steps is a good value.
        kernel_inputs: Add cu_seq_lens and `seq_idx`, by which fused kernels keep attention spans
            apart, to a batch that lacks them. The collator leaves them out if each row is one span,
            but a window cuts a row into several.
    """

    start: int = 32
    _: KW_ONLY
    end: int
    steps: int
    kernel_inputs: bool = True

    def __post_init__(self) -> None:
        check_argument("start", self.start, kind=int, low=1)
        check_argument("end", self.end, kind=int, low=self.start)
        check_argument("steps", self.steps, kind=int, low=1)

    def at(self, step: int) -> int:
        """Return the window's size in tokens at a step.

        Args:
            step: The number of steps that the optimizer has made.
        """
        step = check_argument("step", step, kind=int, low=0)
        growth = (self.end - self.start) * min(step, self.steps) // self.steps
        return int(self.start + growth)

    def apply(self, batch: Mapping[str, Any], step: int) -> dict[str, Any]:
        """Return a copy of a batch in which attention also stays within the window of this step.

        Args:
            batch: A batch of `Collator`, on any device. It is not changed.
            step: The number of steps that the optimizer has made.
        """
        Parallelism.detect(trainer=None).check_rows_stay_whole("A growing window")
        window = self.at(step)
        boundaries = _read_boundaries(batch).with_window(window)

        updates: dict[str, Any] = {"position_ids": torch.from_numpy(boundaries.positions())}
        if batch.get("attention_mask") is not None:
            updates["attention_mask"] = _apply_window_to_mask(batch["attention_mask"], window)
        updates |= self._rebuild_kernel_inputs(batch, boundaries)
        if "fragment_lens" in batch:
            token_counts = batch["fragment_lens"].clip(min=0).sum(1).cpu().numpy()
            updates |= build_fragment_inputs(boundaries, token_counts)

        positions = batch["position_ids"]
        if not positions.is_cpu:
            for key, value in updates.items():
                if torch.is_tensor(value):
                    updates[key] = value.to(positions.device)
        return {**batch, **updates}

    def attach(self, trainer: TrainerT) -> TrainerT:
        """Make a trainer train under this window, and return it. Evaluation runs without the window.

        Args:
            trainer: A transformers or TRL trainer whose `data_collator` is defrag's `Collator`.
        """
        _wrap_training_step(trainer, self)
        return trainer

    def _rebuild_kernel_inputs(
        self, batch: Mapping[str, Any], boundaries: AttentionBoundaries
    ) -> dict[str, Any]:
        """Return cu_seq_lens and `seq_idx` for the new boundaries, as far as this batch needs them."""
        inputs: dict[str, Any] = {}
        cu_seqlens = batch.get("cu_seq_lens_q")
        if cu_seqlens is not None:
            # An empty last span shows that the collator's max_spans fixed the length, so keep it.
            last_start, last_end = cu_seqlens[-2:].tolist()
            max_spans = len(cu_seqlens) - 1 if last_start == last_end else None
            inputs |= build_varlen_inputs(boundaries, max_spans)
        elif self.kernel_inputs and batch.get("attention_mask") is None:
            inputs |= build_varlen_inputs(boundaries, max_spans=None)
        if "seq_idx" in batch or (cu_seqlens is None and self.kernel_inputs):
            inputs["seq_idx"] = torch.from_numpy(boundaries.span_numbers())
        return inputs


def get_smallest_window(window: GrowingWindow | int | None) -> int | None:
    """Return the size at which a growing window starts. A fixed size, or None, is returned as it is."""
    if isinstance(window, GrowingWindow):
        return window.start
    return window


class AttentionCosts:
    """The attention cost of each sample of a folder, at a few of the window sizes that a run goes through."""

    def __init__(
        self,
        folder: FolderReader,
        attention: Attention,
        sample_size: int,
        window: GrowingWindow | int | None,
    ) -> None:
        if not isinstance(window, GrowingWindow):
            fixed_size = window or sample_size
            window = GrowingWindow(fixed_size, end=fixed_size, steps=1)
        self._window = window
        sizes = set()
        for stage in range(1, _COSTED_WINDOW_SIZES + 1):
            step = math.ceil(window.steps * stage / _COSTED_WINDOW_SIZES)
            sizes.add(window.at(step))
        self._window_sizes = sorted(sizes)
        #: The costs, with a row for each window size and a column for each sample.
        self.table = compute_attention_costs(folder, attention, sample_size, self._window_sizes)

    def at_step(self, step: int) -> Array:
        """Return each sample's cost under the window size that is nearest to the one of this step."""
        distances = np.abs(np.subtract(self._window_sizes, self._window.at(step)))
        return np.asarray(self.table[distances.argmin()])


def _wrap_training_step(trainer: Any, window: GrowingWindow) -> None:
    """Replace a trainer's `training_step` by one that first applies the window to its batch."""
    collator = trainer.data_collator
    if not isinstance(collator, Collator):
        raise DefragError(
            "A growing window needs defrag's batches. Pass data_collator=Collator() to the "
            "trainer. With TRL, also leave padding_free off."
        )
    # The guard is installed first, so that it sees the batches under the window.
    guard_trainer(trainer).training_needs_isolation = True
    original_training_step = trainer.training_step
    is_checked = False

    def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_checked
        step = trainer.state.global_step
        parallelism = Parallelism.detect(trainer)
        if not is_checked:
            parallelism.check_rows_stay_whole("A growing window")
            windowed_collator = replace(collator, window=window.at(step))
            span_limits = getattr(trainer.train_dataset, "_span_limits", None)
            check_max_spans(windowed_collator, span_limits, trainer.args.train_batch_size)
            is_checked = True
        inputs = window.apply(inputs, step)
        inputs = parallelism.adapt_batch(inputs, needs_isolation=True, is_padding_free=False)
        return original_training_step(model, inputs, *args, **kwargs)

    trainer.training_step = training_step


def _read_boundaries(batch: Mapping[str, Any]) -> AttentionBoundaries:
    """Recover the attention boundaries of a collated batch, or raise DefragError if it lacks them."""
    mask = batch.get("attention_mask")
    if "position_ids" not in batch or (mask is not None and not has_4d_mask(batch)):
        raise DefragError(
            "A window needs a batch of defrag's Collator, which has position_ids and no 2D "
            "attention_mask. Pass such a batch unchanged."
        )
    if "cu_seq_lens_q" in batch and "seq_idx" not in batch:
        raise DefragError(
            "This padding-free batch does not say where its chunks start, so the window cannot be "
            "applied. Leave the collator's kernel_inputs on, or use Collator(window=...)."
        )
    chunk_offsets = batch.get("chunk_offsets")
    if chunk_offsets is not None:
        chunk_offsets = chunk_offsets.cpu().numpy()
    return AttentionBoundaries.from_positions(batch["position_ids"].cpu().numpy(), chunk_offsets)


def _apply_window_to_mask(mask: LayerMasks, window: int) -> Any:
    """Return a copy of an additive 4D mask in which tokens of different windows do not see each other."""
    if isinstance(mask, dict):
        return {
            name: _apply_window_to_mask(layer_mask, window) for name, layer_mask in mask.items()
        }
    mask = mask.clone()
    for start in range(window, mask.shape[-1], window):
        hidden = torch.finfo(mask.dtype).min
        in_window = slice(start, start + window)
        mask[..., in_window, :start] = hidden
        mask[..., :start, in_window] = hidden
    return mask
