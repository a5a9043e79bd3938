"""Check that a model keeps apart the attention spans of the batches that it will be given."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from defrag.support.errors import DefragError, checked_argument, first_line
from defrag.training.collator import Collator

_ROW, _WINDOW = 24, 16
_TOLERANCE = 0.1  # of the change that full attention to the neighbours would make
_NOT_FOR_THE_MODEL = ("labels", "loss_weights", "fragment_lens", "fragment_nums")


def check(
    model: Any, collator: Callable[[list[Any]], Any] | None, batch_size: int, mask: bool = False
) -> None:
    """See `defrag.check_isolation`."""
    table, name = _embedding_table(model), type(model).__name__
    collate = collator or Collator(form="mask" if mask else None, dtype=table.weight.dtype)
    if isinstance(collate, Collator):
        if collate.masking:
            raise DefragError("check_isolation is for causal models; this collator masks tokens")
        window = collate.window and _WINDOW  # any size will do that cuts these rows
        collate = replace(
            collate, extras=(), window=window, max_spans=collate.max_spans and 1 << 10
        )
    shape = checked_argument("batch_size", batch_size, kind=int, low=1), _ROW
    seeded = torch.Generator().manual_seed(0)
    rows = torch.randint(table.num_embeddings, shape, generator=seeded).tolist()
    cuts = [_ROW // 2 - number % 4 for number in range(len(rows))]
    batch = dict(collate(list(map(_sample, rows, cuts))))
    spans = _spans(rows, cuts, collate)

    def logits(**inputs: Any) -> Any:
        given = {
            k: v.to(table.weight.device) if torch.is_tensor(v) else v for k, v in inputs.items()
        }
        return model(**{"use_cache": False, **given}).logits.float().flatten(0, 1)

    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            alone = [logits(input_ids=torch.tensor([span])) for span in spans]
            exposed = logits(input_ids=torch.tensor([rows[0] + spans[-1]]))[_ROW:]
            packed = logits(**{k: v for k, v in batch.items() if k not in _NOT_FOR_THE_MODEL})
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise DefragError(f"{name} does not take these batches: {first_line(error)}") from error
    finally:
        model.train(was_training)
    ids, bar = batch["input_ids"].flatten().tolist(), _TOLERANCE * (exposed - alone[-1]).abs().max()
    for span, expected in zip(spans, alone, strict=True):
        start = next((i for i in range(len(ids)) if ids[i : i + len(span)] == span), None)
        if start is None:
            raise DefragError("the collator lost or changed tokens")
        if not (packed[start : start + len(span)] - expected).abs().max() <= bar:
            raise DefragError(
                f"{name} does not isolate attention spans in these batches: a span's logits depend on "
                "its neighbour. Try Collator(form='mask'), or ask for no isolation with attention='chunk'."
            )


def check_in_training(model: Any, collator: Any, batch: Mapping[str, Any]) -> None:
    """With a real `batch` at hand, which shows the form that another collator than ours makes."""
    is_masked = getattr(batch.get("attention_mask"), "ndim", 0) == 4
    own = collator if isinstance(collator, Collator) else None
    is_one_row = len(batch["input_ids"]) == 1 and getattr(own, "form", "") != "padding_free"
    check(model, own, 1 if is_one_row else 2, is_masked)


def _embedding_table(model: Any) -> Any:
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            return module
    raise DefragError(f"{type(model).__name__} has no embedding table, so it cannot be checked")


def _spans(rows: list[list[int]], cuts: list[int], collator: Any) -> list[list[int]]:
    """The pieces of the rows that the collator must keep apart."""
    is_whole, found = getattr(collator, "attention", None) == "chunk", []
    window, align = getattr(collator, "window", None) or _ROW, getattr(collator, "align", 1)
    for row, cut in zip(rows, cuts, strict=True):
        for first, stop in [(0, _ROW)] if is_whole else [(0, cut), (cut, _ROW)]:
            for _, blocks in groupby(range(first, stop, align), lambda start: start // window):
                found.append([token for at in blocks for token in row[at : min(at + align, stop)]])
    return found


def _sample(row: list[int], cut: int) -> dict[str, list[int]]:
    """Of two groups. `seq_lengths` is for collators other than ours."""
    lengths = [cut, len(row) - cut]
    ours = {"input_ids": row, "fragment_lens": lengths, "fragment_groups": [0, 1]}
    return ours | {"seq_lengths": lengths}
