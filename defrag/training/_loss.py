"""The loss in which each fine-tuning example counts the same, however long its answer."""

import torch

from .._support.arrays import IGNORED


def weighted_loss(
    logits: torch.Tensor, labels: torch.Tensor, loss_weights: torch.Tensor
) -> torch.Tensor:
    """The sum of the examples' mean losses. Labels and weights are as the collator gives them."""
    labels, weights = labels[:, 1:].to(logits.device), loss_weights[:, 1:].to(logits.device)
    trained = labels != IGNORED
    predictions = logits[:, :-1][trained].float()
    losses = torch.nn.functional.cross_entropy(predictions, labels[trained], reduction="none")
    return (losses * weights[trained]).sum()
