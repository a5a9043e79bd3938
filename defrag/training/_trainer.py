"""transformers' Trainer, with the weighted loss."""

from typing import Any

import torch
from transformers import Trainer

from .._core.errors import DefragError
from ._loss import weighted_loss


class WeightedLossTrainer(Trainer):  # type: ignore[misc]
    """A step's loss is the mean over all its examples, across accumulation steps and ranks."""

    loss_is_scaled_for_ga = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.model_accepts_loss_kwargs = True  # how older versions learn that the loss is scaled

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The examples of a whole step. Each one's weights add up to one."""
        if any("loss_weights" not in batch for batch in batch_samples):
            raise DefragError("WeightedLossTrainer needs Collator(loss_weights=True)")
        own = sum(float(batch["loss_weights"].sum()) for batch in batch_samples)
        total = self.accelerator.gather(torch.tensor([own], device=device)).sum()
        # Gradients are averaged over the ranks, so each divides by its share of the examples.
        return float(total.round().clamp(min=1)) / self.accelerator.num_processes

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        examples = num_items_in_batch or self._get_num_items_in_batch([inputs], self.args.device)
        for_loss = "labels", "loss_weights"
        outputs = model(**{key: value for key, value in inputs.items() if key not in for_loss})
        loss = weighted_loss(outputs.logits, inputs["labels"], inputs["loss_weights"]) / examples
        return (loss, outputs) if return_outputs else loss
