"""transformers' Trainer, with the weighted loss."""

from typing import Any

import torch
from transformers import Trainer

from defrag.batches.parallelism import Parallelism
from defrag.support.errors import DefragError
from defrag.training.collator import weighted_loss
from defrag.training.isolation import check_in_training


class WeightedLossTrainer(Trainer):  # type: ignore[misc]
    """A step's loss is the mean over all its examples, across accumulation steps and ranks.

    It refuses a model that lets packed examples see each other.
    """

    loss_is_scaled_for_ga = True
    _batches_in_step = 1
    _is_checked = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.model_accepts_loss_kwargs = True  # how older versions learn that the loss is scaled

    def _set_signature_columns_if_needed(self) -> None:
        """Keep the columns by which the collator tells a row's examples apart."""
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = [*{*self._signature_columns, "doc_lengths", "doc_ids"}]

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The examples of a whole step. Each one's weights add up to one."""
        Parallelism.of(self).refuse_parted_rows("the weighted loss")
        if any("loss_weights" not in batch for batch in batch_samples):
            raise DefragError("WeightedLossTrainer needs Collator(loss_weights=True)")
        self._batches_in_step = len(batch_samples)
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
        if not self._is_checked:  # only now is the model on its device, with its kernels and types
            check_in_training(self.model, self.data_collator, inputs)
            self._is_checked = True
        examples = num_items_in_batch or self._get_num_items_in_batch([inputs], self.args.device)
        for_loss = "labels", "loss_weights"
        outputs = model(**{key: value for key, value in inputs.items() if key not in for_loss})
        loss = weighted_loss(outputs.logits, inputs["labels"], inputs["loss_weights"]) / examples
        if (balancing := getattr(outputs, "aux_loss", None)) is not None:
            weighted = self._aux_weight(model) * balancing.to(loss.device)
            loss = loss + weighted / self._batches_in_step
        return (loss, outputs) if return_outputs else loss

    def _aux_weight(self, model: Any) -> float:
        """A mixture of experts adds its `aux_loss` itself only when it is given the labels."""
        model = self.accelerator.unwrap_model(model)
        for holder in (model, model.config.get_text_config()):
            for name in ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"):
                if (weight := getattr(holder, name, None)) is not None:
                    return float(weight)
        problem = "has no router_aux_loss_coef to weigh it by"
        raise DefragError(f"the model gives an aux_loss, but {problem}")
