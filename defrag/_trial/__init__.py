"""The training trial: the same small model, trained on each packing and scored on held-out texts."""

from .._support.errors import require

require("torch", "torch")
