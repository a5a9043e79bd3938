"""The training trial: the same small model, trained on each packing and scored on held-out texts."""
