"""From samples to a batch in which attention and labels stop at span boundaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch

from .._options.options import ATTENTION, Attention
from .._serve.attention import (
    attention_lengths,
    default_attention,
    fixed_length,
    loss_weights,
    positions,
)
from .._serve.masking import Masking
from .._support.arrays import IGNORED, Array, offsets_of, ranges
from .._support.errors import DefragError, checked_argument

Form = Literal["position_ids", "padding_free", "mask"]


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Makes the inputs of a transformers causal model: `model(**batch)` isolates the spans.

    Args:
        attention: What a token sees. By default "group", or "document" for fine-tuning data.
        form: "position_ids", "padding_free" (one row, with cu_seq_lens) or "mask" (4D, additive).
            By default the first, or with `masking` the last.
        fragments: Add `fragment_lens` (the attention spans, padded with -1) and `fragment_nums`.
        loss_weights: Add `loss_weights`: on an example's target tokens, one over their number.
        masking: Make masked-LM data; attention then goes both ways within a span.
        dtype: The type of the 4D mask, which must be the model's.
        align: With "padding_free", pad each attention span to a multiple of this, without labels.
        max_spans: Give cu_seq_lens this many entries and one more. More spans are an error.
        kernel_inputs: Add cu_seq_lens and `seq_idx`, without which flash attention leaks in a batch of
            several rows, and linear-attention and convolution layers always do.
        extras: Keys of the samples to add, as a list with one entry a row: "chunk", "docs" or a kept
            field. Take them out before the batch goes to a model.
    """

    attention: Attention | None = None
    form: Form | None = None
    fragments: bool = False
    loss_weights: bool = False
    masking: Masking | None = None
    dtype: torch.dtype = torch.float32
    align: int = 1
    max_spans: int | None = None
    kernel_inputs: bool = True
    extras: Sequence[str] = ()

    def __post_init__(self) -> None:
        checked_argument("attention", self.attention or "group", kind=str, choices=ATTENTION)
        form = self.form or ("mask" if self.masking else "position_ids")
        checked_argument("form", form, kind=str, choices=get_args(Form))
        object.__setattr__(self, "form", form)
        if self.masking and form == "position_ids":
            problem = "an encoder does not isolate spans by position_ids"
            raise DefragError(f"{problem}: use the mask form")
        if checked_argument("align", self.align, kind=int, low=1) > 1 and (
            form != "padding_free" or self.masking
        ):
            raise DefragError('align needs form="padding_free", and a causal model')
        if self.max_spans is not None:
            checked_argument("max_spans", self.max_spans, kind=int, low=1)
            if form != "padding_free" and (form == "mask" or not self.kernel_inputs):
                raise DefragError(
                    "max_spans is the length of cu_seq_lens, which these batches lack"
                )

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        spans, examples = zip(*map(self._boundaries, samples), strict=True)
        rows = [np.asarray(sample["input_ids"]) for sample in samples]
        input_ids = _stacked(rows, 0)
        labels, width = input_ids.copy(), input_ids.shape[1]
        for row, (sample, real) in enumerate(zip(samples, map(sum, spans), strict=True)):
            labels[row, real:] = IGNORED
            if self.masking:
                epoch = sample.get("epoch", 0)
                input_ids[row, :real], trained = self.masking._apply(rows[row][:real], epoch)
            elif "labels" in sample:
                trained = np.asarray(sample["labels"]) != IGNORED
            elif "targets" in sample:
                trained = np.asarray(sample["targets"], bool)
            else:
                continue
            labels[row, : len(trained)][~trained] = IGNORED
        position_ids = positions(_with_padding(spans, width)).reshape(input_ids.shape)
        if not self.masking:
            labels[position_ids == 0] = IGNORED  # or a stranger would be trained to predict it

        arrays = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
        if self.loss_weights:
            weights = loss_weights(labels.ravel() != IGNORED, _with_padding(examples, width))
            arrays["loss_weights"] = weights.reshape(labels.shape)
        if self.form == "padding_free":
            arrays = _in_one_row(arrays, spans, self.align)
        batch: dict[str, Any] = {name: torch.from_numpy(values) for name, values in arrays.items()}
        batch |= self._isolating(batch["position_ids"])
        if self.fragments:
            aligned = [[length + -length % self.align for length in row] for row in spans]
            batch["fragment_lens"] = torch.from_numpy(_stacked(aligned, -1))
            batch["fragment_nums"] = torch.tensor(list(map(len, spans)), dtype=torch.int32)
        if "corpus_idx" in samples[0]:
            batch["corpus_idx"] = torch.tensor([sample["corpus_idx"] for sample in samples])
        for name in [self.extras] if isinstance(self.extras, str) else self.extras:
            if not any(name in sample for sample in samples):
                raise DefragError(f"extras: samples have no {name!r}, only {', '.join(samples[0])}")
            batch[name] = [sample.get(name) for sample in samples]
        # With a cache, transformers takes no notice of restarting positions.
        return batch if self.masking else batch | {"use_cache": False}

    def _boundaries(self, sample: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The lengths of a sample's attention spans, and of its examples."""
        if "fragment_groups" in sample:
            lengths = sample["fragment_lens"]
            attention = self.attention or default_attention("targets" in sample)
            return attention_lengths(lengths, sample["fragment_groups"], attention), lengths
        # Rows from `pack_dataset` or an export, whose attention was chosen when they were made.
        size = len(sample["input_ids"])
        if "seq_lengths" in sample:
            lengths = np.asarray(sample["seq_lengths"]).tolist()
        elif "position_ids" in sample:
            starts = np.flatnonzero(np.asarray(sample["position_ids"]) == 0)
            lengths = np.diff(starts, append=size).tolist()
        else:
            raise DefragError(
                f"a sample has only {', '.join(sample)}, and so no boundaries; if Trainer stripped "
                "them, set remove_unused_columns=False"
            )
        given = "a sample has seq_lengths or position_ids"
        if self.attention:
            raise DefragError(f"{given}, but its attention is already chosen")
        if sum(lengths) != size:
            raise DefragError(f"{given}, but they do not cover it")
        return lengths, lengths

    def _isolating(self, position_ids: torch.Tensor) -> dict[str, Any]:
        """What keeps spans apart where restarting positions do not."""
        found: dict[str, Any] = (
            {"attention_mask": self._mask(position_ids)} if self.form == "mask" else {}
        )
        in_one_row, opens = self.form == "padding_free", position_ids == 0
        # Where a row is one span, only its padding follows it.
        is_needed = in_one_row or self.attention != "chunk" or self.max_spans
        if is_needed and self.kernel_inputs and not self.masking:
            found["seq_idx"] = (opens.cumsum(1) - 1).int()
        if in_one_row or (self.form == "position_ids" and "seq_idx" in found):
            edges = np.append(np.flatnonzero(opens), opens.numel())
            cumulative = torch.from_numpy(fixed_length(edges, self.max_spans).astype(np.int32))
            found |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), cumulative)
            found |= dict.fromkeys(("max_length_q", "max_length_k"), int(np.diff(edges).max()))
        return found

    def _mask(self, position_ids: torch.Tensor) -> torch.Tensor:
        """Additive, because eager attention would add a boolean mask, and so leak."""
        span, width = (position_ids == 0).cumsum(1), position_ids.shape[1]
        hidden = span[:, None, :, None] != span[:, None, None, :]
        if not self.masking:
            hidden |= torch.ones(width, width, dtype=torch.bool).triu(1)
        mask = torch.zeros(hidden.shape, dtype=self.dtype)
        return mask.masked_fill_(hidden, torch.finfo(self.dtype).min)


def _with_padding(rows: Sequence[list[int]], width: int) -> Array:
    """All rows' lengths end to end, with each row's padding as one more."""
    return np.array([length for row in rows for length in (*row, width - sum(row))])


def _in_one_row(
    arrays: dict[str, Array], spans: Sequence[list[int]], align: int
) -> dict[str, Array]:
    """Without the rows' padding, but with each span's own, which its real tokens never see."""
    if not any(spans):  # a rank that got only padding must still take its step
        spans = [[2], *spans[1:]]
    real = np.arange(arrays["labels"].shape[1]) < np.array(list(map(sum, spans)))[:, None]
    lengths = np.array([length for row in spans for length in row])
    padded = lengths + -lengths % align
    places, found = ranges(offsets_of(padded)[:-1], lengths), {}
    for name, values in arrays.items():
        found[name] = np.full((1, padded.sum()), IGNORED * (name == "labels"), values.dtype)
        found[name][0, places] = values[real]
    return found | {"position_ids": positions(padded)[None]}


def _stacked(rows: Sequence[Any], fill: int) -> Array:
    stack = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for number, row in enumerate(rows):
        stack[number, : len(row)] = row
    return stack
