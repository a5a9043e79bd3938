"""This module checks that a model keeps apart the attention spans of the batches that it will be given.

It is the work of `defrag.check_isolation`: it has the user's collator make a probe, and runs that.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from defrag.support.errors import DefragError, check_argument
from defrag.training.collator import Collator, observe_collations
from defrag.training.model_inputs import find_local_layers, has_4d_mask
from defrag.training.probe import (
    PROBE_ROW_TOKENS,
    check_spans_are_isolated,
    draw_probe_rows,
    find_embedding_table,
)

CollateFunction = Callable[[list[Any]], Any]

_PROBE_WINDOW = 16  # Any size will do that cuts the probe's rows.
_PROBE_MAX_SPANS = 1 << 10


def check_model_isolates(
    model: Any,
    collator: CollateFunction | None,
    batch_size: int,
    *,
    use_mask: bool = False,
    chunk_size: int | None = None,
) -> None:
    """Raise DefragError if a span's logits in a batch of this `collator` are not those that it has alone.

    Without a collator, the default one is checked, or with `use_mask` the one that makes a 4D mask.
    """
    if not collator:
        dtype = find_embedding_table(model).weight.dtype
        collator = Collator(form="mask" if use_mask else None, dtype=dtype)
    longest_span = getattr(collator, "window", None) or sys.maxsize
    if chunk_size is not None:
        longest_span = min(longest_span, check_argument("chunk_size", chunk_size, kind=int, low=1))
    if isinstance(collator, Collator):
        collator = _adapt_collator_to_probe(collator)

    batch_size = check_argument("batch_size", batch_size, kind=int, low=1)
    rows, borders = draw_probe_rows(model, batch_size)
    with observe_collations() as collations:
        batch = dict(collator(list(map(_make_probe_sample, rows, borders))))
    if collations:  # A user's function calls defrag's collator, whose options then count.
        collator = collations[-1].collator

    if has_4d_mask(batch) and getattr(collator, "model_config", None) is None:
        _check_no_local_layers(model, longest_span)
    check_spans_are_isolated(model, batch, _list_expected_spans(rows, borders, collator))


def _check_no_local_layers(model: Any, longest_span: int) -> None:
    """Raise DefragError if a plain 4D mask would widen a layer's attention, which short rows cannot show."""
    config = getattr(model, "config", None)
    longest_span = min(longest_span, getattr(config, "max_position_embeddings", longest_span))
    for layer_type, size in find_local_layers(config, longest_span).items():
        raise DefragError(
            f"{type(model).__name__} has {layer_type} over {size} tokens, which this 4D mask would "
            "switch off. Give the collator model_config=model.config. If your chunks are no "
            "longer than that, tell check_isolation their chunk_size."
        )


def _adapt_collator_to_probe(collator: Collator) -> Collator:
    """Return a collator that makes the same form of batch, with sizes that suit the probe's rows."""
    if collator.masking:
        raise DefragError(
            "The function check_isolation is for causal models, but this collator masks tokens "
            "for an encoder. Check a collator without `masking`."
        )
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
    window = getattr(collator, "window", None) or PROBE_ROW_TOKENS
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
