"""This module finds out by experiment whether a model keeps the attention spans of a batch apart.

A probe is a batch of a few short rows of random tokens. Each span's logits in it are compared with
its logits when it is run alone. The model, its gradients and the random state are left as they were.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from defrag.batches.layout import AttentionBoundaries
from defrag.support.errors import DefragError, first_line
from defrag.training.model_inputs import (
    build_attention_mask,
    build_varlen_inputs,
    find_model_config,
    has_4d_mask,
    is_causal_mask,
    keep_local_attention,
)

PROBE_ROW_TOKENS = 24

# Batches may have these keys, which serve the loss or the user and not the model's layers.
_KEYS_NOT_FOR_THE_MODEL = ("labels", "loss_weights", "fragment_lens", "fragment_nums")
# A span's logits may move by this share of the change that full attention to its neighbours would
# make. Being relative, the tolerance suits any model and any precision.
_TOLERANCE = 0.1
# They may also move by this share of their size, for a model in which context has no effect yet.
_ROUNDING_ERROR = 1e-5
_ERRORS_OF_A_FORWARD_PASS = (TypeError, ValueError, RuntimeError, LookupError, AttributeError)


class CannotProbeError(DefragError):
    """The model does not turn token ids into logits, so its isolation cannot be told."""


def draw_probe_rows(model: Any, row_count: int) -> tuple[list[list[int]], list[int]]:
    """Return rows of random tokens, and for each the index at which its second document starts."""
    vocabulary_size = find_embedding_table(model).num_embeddings
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(vocabulary_size, (row_count, PROBE_ROW_TOKENS), generator=generator)
    borders = [PROBE_ROW_TOKENS // 2 - number % 4 for number in range(row_count)]
    return rows.tolist(), borders


def probe_like(model: Any, batch: Mapping[str, Any], row_count: int) -> None:
    """Raise DefragError unless the model isolates spans that are marked as a real `batch` marks them."""
    rows, borders = draw_probe_rows(model, row_count)
    spans = []
    for row, border in zip(rows, borders, strict=True):
        spans += [row[:border], row[border:]]
    boundaries = AttentionBoundaries(np.array([*map(len, spans)]), (row_count, PROBE_ROW_TOKENS))

    tokens = torch.tensor(rows)
    positions = torch.from_numpy(boundaries.positions())
    inputs: dict[str, Any] = {
        "input_ids": tokens,
        "position_ids": positions,
        "seq_idx": torch.from_numpy(boundaries.span_numbers()),
        "attention_mask": torch.ones_like(tokens),
        "use_cache": batch.get("use_cache"),
        **build_varlen_inputs(boundaries, max_spans=None),
    }
    if has_4d_mask(batch):
        real_mask = batch["attention_mask"]
        if isinstance(real_mask, dict):
            real_mask = next(iter(real_mask.values()))
        dtype = find_embedding_table(model).weight.dtype
        mask = build_attention_mask(boundaries, dtype, is_causal=is_causal_mask(real_mask))
        if real_mask.dtype == torch.bool:
            mask = mask == 0
        config = find_model_config(model)
        inputs["attention_mask"] = keep_local_attention(mask, positions, config)

    other_keys = set(batch) - {*inputs, *_KEYS_NOT_FOR_THE_MODEL}
    if not hasattr(model, "config") and any(torch.is_tensor(batch[key]) for key in other_keys):
        raise CannotProbeError(
            f"{_name(model)} cannot be checked, because it takes inputs of its own, which may mark "
            "the spans."
        )
    probe = {key: value for key, value in inputs.items() if batch.get(key) is not None}
    # Only the last row is compared, so that ranks whose batches differ make as many forward passes.
    check_spans_are_isolated(model, probe, spans[-2:])


def check_spans_are_isolated(model: Any, batch: Mapping[str, Any], spans: list[list[int]]) -> None:
    """Raise DefragError unless the tokens of each of the `spans` have in `batch` the logits they have alone."""
    device = find_embedding_table(model).weight.device
    with _leave_training_undisturbed(model, device):
        logits_alone = [_run_alone(model, span, batch, device) for span in spans]
        # To see how large a full leak is, let the last span attend to other tokens before it.
        all_tokens = spans[0][::-1] + spans[-1]
        logits_leaking = _run_alone(model, all_tokens, batch, device)[-len(spans[-1]) :]
        try:
            logits_packed = _run(model, batch, device)
        except _ERRORS_OF_A_FORWARD_PASS as error:
            raise DefragError(
                f"{_name(model)} does not take these batches: {first_line(error).rstrip('.')}. {_advise(batch)}"
            ) from error

    allowed_change = torch.maximum(
        _TOLERANCE * (logits_leaking - logits_alone[-1]).abs().max(),
        _ROUNDING_ERROR * logits_alone[-1].abs().median(),
    )
    batch_tokens = batch["input_ids"].flatten().tolist()
    for span, expected in zip(spans, logits_alone, strict=True):
        start = _find_span(batch_tokens, span)
        change = (logits_packed[start : start + len(span)] - expected).abs().max()
        if not change <= allowed_change:  # Written thus, NaN fails too.
            raise DefragError(
                f"{_name(model)} does not isolate attention spans in these batches: a span's "
                f"logits depend on the tokens of the span beside it. {_advise(batch)}"
            )


def find_embedding_table(model: Any) -> Any:
    """Return the model's input embeddings, which show its vocabulary size, device and dtype."""
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    if hasattr(model, "get_input_embeddings"):
        table = model.get_input_embeddings()
        if hasattr(table, "num_embeddings"):  # An adapter that wraps the table may hide this.
            return table
    table = next(tables, None)
    if table is None:
        raise CannotProbeError(f"{_name(model)} has no embedding table, so it cannot be checked.")
    return table


def _advise(batch: Mapping[str, Any]) -> str:
    """Return what the user can do about a model that leaks in this batch."""
    last_resort = 'pack with strategy="pad", or ask for no isolation with attention="chunk".'
    if has_4d_mask(batch):
        return f"Either {last_resort}"
    if "attention_mask" in batch or "position_ids" not in batch:
        return (
            "The batches have a 2D attention_mask or no position_ids, so the model cannot tell "
            "where their spans are. Use the batches of defrag.training.Collator unchanged. For an "
            "encoder, also give it `masking`."
        )
    return f'Try Collator(form="mask"). If that leaks too, {last_resort}'


def _name(model: Any) -> str:
    return type(model).__name__


@contextmanager
def _leave_training_undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """Run without dropout, gradients or compiling, and then restore the modes and the random state."""
    modes = [(module, module.training) for module in model.modules()]
    devices = [device] if device.type == "cuda" else []
    model.eval()
    try:
        # A compiled model would otherwise be compiled again for each of the probe's shapes.
        with (
            torch.random.fork_rng(devices),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def _run_alone(
    model: Any, tokens: list[int], batch: Mapping[str, Any], device: torch.device
) -> torch.Tensor:
    """Return the logits of one plain sequence, which has positions if the `batch` has them."""
    inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens])}
    if "position_ids" in batch:
        inputs["position_ids"] = torch.arange(len(tokens))[None]
    if "use_cache" in batch:
        inputs["use_cache"] = False
    try:
        return _run(model, inputs, device)
    except _ERRORS_OF_A_FORWARD_PASS as error:
        raise CannotProbeError(
            f"{_name(model)} gives no logits for plain token ids, so it cannot be checked: "
            f"{first_line(error).rstrip('.')}."
        ) from error


def _run(model: Any, batch: Mapping[str, Any], device: torch.device) -> torch.Tensor:
    """Return the logits of all the batch's rows end to end, in the shape (tokens, vocabulary)."""
    inputs = {key: value for key, value in batch.items() if key not in _KEYS_NOT_FOR_THE_MODEL}
    outputs = model(**_move(inputs, device))
    if isinstance(outputs, tuple):
        logits: torch.Tensor = outputs[0]
    else:
        logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs.logits
    if logits.ndim != 3:
        raise ValueError(f"its logits have the shape {tuple(logits.shape)}")
    return logits.float().flatten(0, 1)


def _move(value: Any, device: torch.device) -> Any:
    """Return a tensor, or a dict with all the tensors in it, on a device."""
    if isinstance(value, dict):
        return {key: _move(item, device) for key, item in value.items()}
    return value.to(device) if torch.is_tensor(value) else value


def _find_span(batch_tokens: list[int], span: list[int]) -> int:
    """Return the index at which the tokens of `span` first occur in `batch_tokens`."""
    for start in range(len(batch_tokens)):
        if batch_tokens[start : start + len(span)] == span:
            return start
    raise DefragError(
        "The collator lost or changed tokens of the test batch, so the model cannot be checked. "
        "Use a collator that keeps input_ids as they are."
    )
