"""This module has a transformers Trainer for packed fine-tuning data, in which all examples weigh the same.

It imports transformers, so `defrag.training` loads it only when `WeightedLossTrainer` is asked for.
"""

from typing import Any

import torch
from transformers import Trainer

from defrag.batches.parallelism import Parallelism
from defrag.support.errors import DefragError
from defrag.training.collator import weighted_loss
from defrag.training.guard import guard_trainer

# Mixture-of-experts models keep the weight of their load-balancing loss under one of these names.
_AUX_LOSS_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


class WeightedLossTrainer(Trainer):  # type: ignore[misc]
    """A Trainer in which every example of a step counts the same in the loss, whatever its length.

    The loss is the mean over the step's examples, across gradient accumulation and all ranks.

    It takes the arguments of `transformers.Trainer`, and needs `Collator(loss_weights=True)` as its
    `data_collator`. Before the first step, it refuses a model that lets packed examples see each other.
    """

    # This tells Trainer not to divide the loss by the number of accumulation steps.
    loss_is_scaled_for_ga = True
    _batches_in_step = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # This is how older versions of transformers learn that the loss is scaled.
        self.model_accepts_loss_kwargs = True
        guard_trainer(self)

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: float | None = None,
    ) -> Any:
        """Return this batch's part of the step's mean loss per example.

        Args:
            model: The model, as Trainer has wrapped it.
            inputs: A batch of `Collator(loss_weights=True)`.
            return_outputs: Return a pair of the loss and the model's outputs.
            num_items_in_batch: The number of examples in the whole step, divided by the number of
                ranks. By default, this batch is taken for the whole step.
        """
        example_count = num_items_in_batch
        if not example_count:
            example_count = self._get_num_items_in_batch([inputs], self.args.device)

        model_inputs = dict(inputs)
        labels = model_inputs.pop("labels")
        loss_weights = model_inputs.pop("loss_weights")
        outputs = model(**model_inputs)
        loss = weighted_loss(outputs.logits, labels, loss_weights) / example_count

        # A mixture of experts adds its load-balancing loss itself only when it is given the labels.
        aux_loss = getattr(outputs, "aux_loss", None)
        if aux_loss is not None:
            weighted_aux_loss = self._find_aux_loss_weight(model) * aux_loss.to(loss.device)
            loss = loss + weighted_aux_loss / self._batches_in_step
        if return_outputs:
            return loss, outputs
        return loss

    def _set_signature_columns_if_needed(self) -> None:
        """Keep Trainer from removing the columns by which the collator tells a row's examples apart."""
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = [*{*self._signature_columns, "doc_lengths", "doc_ids"}]

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> float:
        """Return the number of examples in a whole step, on all ranks, divided by the number of ranks.

        Trainer calls this with the batches that it accumulates into the step.
        """
        Parallelism.detect(self).check_rows_stay_whole("The weighted loss")
        if any("loss_weights" not in batch for batch in batch_samples):
            raise DefragError(
                "The batches have no loss_weights. WeightedLossTrainer needs "
                "Collator(loss_weights=True) as its data_collator."
            )
        self._batches_in_step = len(batch_samples)
        # Each example's weights add up to 1, so the sum of all weights counts the examples.
        local_count = sum(float(batch["loss_weights"].sum()) for batch in batch_samples)
        global_count = self.accelerator.gather(torch.tensor([local_count], device=device)).sum()
        # Gradients are averaged over the ranks, so each rank divides by its share of the examples.
        return float(global_count.round().clamp(min=1)) / int(self.accelerator.num_processes)

    def _find_aux_loss_weight(self, model: Any) -> float:
        """Return the weight of a mixture of experts' load-balancing loss, from the model or its config."""
        model = self.accelerator.unwrap_model(model)
        for holder in (model, model.config.get_text_config()):
            for name in _AUX_LOSS_WEIGHT_NAMES:
                weight = getattr(holder, name, None)
                if weight is not None:
                    return float(weight)
        raise DefragError(
            "The model returns an aux_loss, but has no router_aux_loss_coef to weigh it by. Set "
            "that attribute in the model's config."
        )
