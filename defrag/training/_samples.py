"""What the datasets yield."""

from collections import UserDict
from typing import Any

import numpy as np
import torch

from .._core.arrays import Array


class Sample(UserDict[str, Any]):
    """Not a dict, because Trainer strips a dict's unknown keys before the collator sees them."""


def sample(tokens: Array, lengths: Array, groups: Array, targets: Array | None) -> Sample:
    """Fragments lie end to end from the start of `tokens`; the rest is padding."""
    made = Sample()
    made.data = {
        "input_ids": torch.from_numpy(tokens.astype(np.int64)),
        "fragment_lens": lengths.tolist(),
        "fragment_groups": groups.tolist(),
    }
    if targets is not None:
        made["targets"] = torch.from_numpy(targets.copy())
    return made


def empty_sample(size: int, pad_id: int, has_targets: bool) -> Sample:
    """All padding: fills the last batch."""
    nothing = np.zeros(0, np.int64)
    return sample(
        np.full(size, pad_id), nothing, nothing, np.zeros(size, bool) if has_targets else None
    )
