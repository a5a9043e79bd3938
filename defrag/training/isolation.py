"""This module checks that a model keeps apart the attention spans of the batches that it will be given.

It collates a few short rows of random tokens, and compares each span's logits in that batch with its
logits when it is run alone. `defrag.check_isolation` calls it, and so do `WeightedLossTrainer` and
`GrowingWindow.attach` before the first step.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from defrag.support.errors import DefragError, check_argument, first_line
from defrag.training.collator import Collator

CollateFunction = Callable[[list[Any]], Any]

_PROBE_ROW_TOKENS = 24
_PROBE_WINDOW = 16  # Any size will do that cuts the probe's rows.
_PROBE_MAX_SPANS = 1 << 10
# A span's logits may move by this share of the change that full attention to its neighbours would
# make. Being relative, the tolerance suits any model and any precision.
_TOLERANCE = 0.1
_KEYS_NOT_FOR_THE_MODEL = ("labels", "loss_weights", "fragment_lens", "fragment_nums")


def check_model_isolates(
    model: Any, collator: CollateFunction | None, batch_size: int, *, use_mask: bool = False
) -> None:
    """Raise DefragError if a span's logits depend on its neighbours in a batch of this `collator`.

    Without a collator, the default one is checked, or with `use_mask` the one that makes a 4D mask.
    """
    embeddings = _find_embedding_table(model)
    model_name = type(model).__name__
    if not collator:
        collator = Collator(form="mask" if use_mask else None, dtype=embeddings.weight.dtype)
    if isinstance(collator, Collator):
        collator = _adapt_collator_to_probe(collator)

    # Each row holds two unrelated documents. The border between them varies from row to row.
    batch_size = check_argument("batch_size", batch_size, kind=int, low=1)
    generator = torch.Generator().manual_seed(0)
    shape = (batch_size, _PROBE_ROW_TOKENS)
    rows = torch.randint(embeddings.num_embeddings, shape, generator=generator).tolist()
    borders = [_PROBE_ROW_TOKENS // 2 - number % 4 for number in range(batch_size)]
    batch = dict(collator(list(map(_make_probe_sample, rows, borders))))
    spans = _list_expected_spans(rows, borders, collator)

    device = embeddings.weight.device
    was_training = model.training
    model.eval()
    try:
        logits_alone = [_run_on_tokens(model, span, device) for span in spans]
        # To see how large a full leak is, let the last span attend to a whole row before it.
        logits_leaking = _run_on_tokens(model, rows[0] + spans[-1], device)[_PROBE_ROW_TOKENS:]
        logits_packed = _run_on_batch(model, batch, device)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise DefragError(
            f"{model_name} does not take these batches: {first_line(error)}"
        ) from error
    finally:
        model.train(was_training)

    allowed_change = _TOLERANCE * (logits_leaking - logits_alone[-1]).abs().max()
    batch_tokens = batch["input_ids"].flatten().tolist()
    for span, expected in zip(spans, logits_alone, strict=True):
        start = _find_span(batch_tokens, span)
        change = (logits_packed[start : start + len(span)] - expected).abs().max()
        if not change <= allowed_change:  # Written thus, NaN fails too.
            raise DefragError(
                f"{model_name} does not isolate attention spans in these batches: "
                "a span's logits depend on its neighbour. "
                "Try Collator(form='mask'), or ask for no isolation with attention='chunk'."
            )


def check_isolation_in_training(model: Any, collator: object, batch: Mapping[str, Any]) -> None:
    """Check the model's isolation on batches of the same form as a real training `batch`.

    A collator that is not defrag's is not run. Its `batch` shows which form of ours to check instead.
    """
    has_4d_mask = getattr(batch.get("attention_mask"), "ndim", 0) == 4
    defrag_collator = collator if isinstance(collator, Collator) else None
    is_padding_free = defrag_collator is not None and defrag_collator.form == "padding_free"
    # Flash attention may isolate in a single row and leak in several, so match the real batch.
    holds_one_chunk = len(batch["input_ids"]) == 1 and not is_padding_free
    batch_size = 1 if holds_one_chunk else 2
    check_model_isolates(model, defrag_collator, batch_size, use_mask=has_4d_mask)


def _find_embedding_table(model: Any) -> Any:
    """Return the model's input embeddings, which show its vocabulary size, device and dtype."""
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            return module
    raise DefragError(f"{type(model).__name__} has no embedding table, so it cannot be checked")


def _adapt_collator_to_probe(collator: Collator) -> Collator:
    """Return a collator that makes the same form of batch, with sizes that suit the probe's rows."""
    if collator.masking:
        raise DefragError("check_isolation is for causal models; this collator masks tokens")
    collator = replace(collator, extras=())
    if collator.window is not None:
        collator = replace(collator, window=_PROBE_WINDOW)
    if collator.max_spans is not None:
        collator = replace(collator, max_spans=_PROBE_MAX_SPANS)
    return collator


def _make_probe_sample(row: list[int], border: int) -> dict[str, list[int]]:
    """Return a sample of two unrelated documents, the second of which starts at `border`."""
    lengths = [border, len(row) - border]
    return {
        "input_ids": row,
        "fragment_lens": lengths,
        "fragment_groups": [0, 1],
        "seq_lengths": lengths,  # Collators other than defrag's read this.
    }


def _list_expected_spans(
    rows: list[list[int]], borders: list[int], collator: CollateFunction
) -> list[list[int]]:
    """Return the tokens of each piece of the rows that this collator should keep apart from the rest."""
    attends_across_documents = getattr(collator, "attention", None) == "chunk"
    window = getattr(collator, "window", None) or _PROBE_ROW_TOKENS
    align = getattr(collator, "align", 1)
    spans = []
    for row, border in zip(rows, borders, strict=True):
        token_ranges = [(0, border), (border, len(row))]
        if attends_across_documents:
            token_ranges = [(0, len(row))]
        for first, stop in token_ranges:
            # A window cuts only between units of `align` tokens, by where each unit starts.
            for _, units in groupby(range(first, stop, align), key=lambda start: start // window):
                unit_starts = list(units)
                span_end = min(unit_starts[-1] + align, stop)
                spans.append(row[unit_starts[0] : span_end])
    return spans


def _run_on_tokens(model: Any, tokens: list[int], device: torch.device) -> Any:
    """Return the logits of one plain sequence, in the shape (tokens, vocabulary)."""
    return _run_on_batch(model, {"input_ids": torch.tensor([tokens])}, device)


def _run_on_batch(model: Any, batch: Mapping[str, Any], device: torch.device) -> Any:
    """Return the logits of all the batch's rows end to end, in the shape (tokens, vocabulary)."""
    inputs: dict[str, Any] = {"use_cache": False}
    for key, value in batch.items():
        if key not in _KEYS_NOT_FOR_THE_MODEL:
            inputs[key] = value.to(device) if torch.is_tensor(value) else value
    with torch.no_grad():
        return model(**inputs).logits.float().flatten(0, 1)


def _find_span(batch_tokens: list[int], span: list[int]) -> int:
    """Return the index at which the tokens of `span` first occur in `batch_tokens`."""
    for start in range(len(batch_tokens)):
        if batch_tokens[start : start + len(span)] == span:
            return start
    raise DefragError("the collator lost or changed tokens")
