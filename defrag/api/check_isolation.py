"""`check_isolation`, which imports torch only when it is called."""

from collections.abc import Callable
from typing import Any


def check_isolation(
    model: Any,
    collator: Callable[[list[Any]], Any] | None = None,
    batch_size: int = 2,
    *,
    mask: bool = False,
) -> None:
    """Raise DefragError unless a transformers causal model isolates packed attention spans.

    The `collator` makes a batch of `batch_size` short chunks, and each span's logits must then be
    those that it has alone. By default it is `Collator()`, or with `mask` that of the 4D mask.
    """
    from defrag.training.isolation import check

    check(model, collator, batch_size, mask)
