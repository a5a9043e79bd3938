"""A batch without labels has a loss of 0, where torch and Trainer would divide 0 by 0.

No key of the batch can do that: Trainer replaces `num_items_in_batch` with its own count, and an
added label would be false. So the labels' class does. Importing this loads torch's compiler.

From samples to a batch in which attention and labels stop at span boundaries; and the loss in
which each of its fine-tuning examples counts the same, however long its answer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.overrides import get_default_nowrap_functions

from defrag.batches.layout import RowLayout, Stops, aligned, attention_lengths, default_attention
from defrag.batches.masking import Masking
from defrag.batches.parallelism import Parallelism, calling_trainer
from defrag.options import ATTENTION, Attention
from defrag.support.arrays import IGNORED, Array
from defrag.support.errors import DefragError, checked_argument
from defrag.training.ranks import in_worker
from defrag.training.samples import Bounds


class NoLabels(torch.Tensor):
    """It stays with the labels as a model shifts and moves them, and ends with their summed loss."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled graph takes no subclass
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.Tensor.__format__, torch.Tensor.__deepcopy__):  # for plain ones only
                return func(args[0].as_subclass(torch.Tensor), *args[1:])
            if func in (torch.Tensor.div, torch.Tensor.__truediv__) and len(args) == 2:
                total, count = args
                return func(total, count + ((total == 0) & (count == 0)), **kwargs)
            result = func(*args, **kwargs)
            if func is cross_entropy:
                if kwargs["reduction"] == "sum":
                    return result.as_subclass(cls)
                return result.where((args[1] != kwargs["ignore_index"]).any(), 0)
            if type(result) is not torch.Tensor or func in get_default_nowrap_functions():
                return result
            is_labels = result.dtype == torch.int64 and result.ndim > 0
            return result.as_subclass(cls) if is_labels else result


Form = Literal["position_ids", "padding_free", "mask"]
_IF_STRIPPED = "if Trainer stripped them, set remove_unused_columns=False"


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Makes the inputs of a transformers causal model: `model(**batch)` isolates the spans.

    Args:
        attention: What a token sees. By default "group", or "document" for fine-tuning data.
        form: "position_ids", "padding_free" (one row, with cu_seq_lens) or "mask" (4D, additive).
            By default the first, or with `masking` the last.
        window: Attention also stops, and positions restart, at each multiple of this from a chunk's
            start. No label is lost there. `GrowingWindow` does the same by the step.
        fragments: Add `fragment_lens` (the attention spans, padded with -1) and `fragment_nums`.
        loss_weights: Add `loss_weights`: on an example's target tokens, one over their number.
        masking: Make masked-LM data; attention then goes both ways within a span.
        dtype: The type of the 4D mask, which must be the model's.
        align: With "padding_free", pad each attention span to a multiple of this, without labels.
        max_spans: Give cu_seq_lens this many entries and one more. If a dataset's batches could
            have more spans, the first one is an error. Its `max_spans` gives a safe value.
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
    window: int | None = None

    def __post_init__(self) -> None:
        checked_argument("attention", self.attention or "group", kind=str, choices=ATTENTION)
        form = self.form or ("mask" if self.masking else "position_ids")
        checked_argument("form", form, kind=str, choices=get_args(Form))
        object.__setattr__(self, "form", form)
        if self.masking and form == "position_ids":
            problem = "an encoder does not isolate spans by position_ids"
            raise DefragError(f"{problem}: use the mask form")
        checked_argument("align", self.align, kind=int, low=1)
        if self.align > 1 and (form != "padding_free" or self.masking):
            raise DefragError('align needs form="padding_free", and a causal model')
        if self.window is not None:
            checked_argument("window", self.window, kind=int, low=1)
        if self.max_spans is not None:
            checked_argument("max_spans", self.max_spans, kind=int, low=1)
            if form == "mask" or (form == "position_ids" and not self.kernel_inputs):
                problem = "is the length of cu_seq_lens, which these batches lack"
                raise DefragError(f"max_spans {problem}")

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        spans, examples = zip(*map(self._boundaries, samples), strict=True)
        for bounds in {getattr(sample, "bounds", None) for sample in samples}:
            self._refuse_small_max_spans(bounds, len(samples))
        tokens = _stacked([sample["input_ids"] for sample in samples], 0)
        layout = RowLayout.of_rows(tokens, _targets(samples, tokens.shape), examples, spans)
        if self.masking:
            layout = layout.masked(self.masking, [sample.get("epoch", 0) for sample in samples])
        if self.form == "padding_free":
            layout = layout.in_one_row(self.align)
        stops = layout.stops.windowed(self.window)
        batch = self._model_inputs(layout, stops)
        if self.loss_weights:
            batch["loss_weights"] = torch.from_numpy(layout.loss_weights())
        if self.fragments:
            loads = [aligned(np.array(row, int), self.align).sum() for row in spans]
            batch |= fragments_of(stops, np.array(loads))
        if "corpus_idx" in samples[0]:
            batch["corpus_idx"] = torch.tensor([sample["corpus_idx"] for sample in samples])
        for name in [self.extras] if isinstance(self.extras, str) else self.extras:
            if not any(name in sample for sample in samples):
                raise DefragError(f"extras: samples have no {name!r}, only {', '.join(samples[0])}")
            batch[name] = [sample.get(name) for sample in samples]
        is_parted = self._is_parted(samples, spans, tokens.shape[1])
        batch = self._parallelism().fitted(batch, is_parted, self.form == "padding_free")
        # With a cache, transformers takes no notice of restarting positions.
        return batch if self.masking else batch | {"use_cache": False}

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker sees neither the Trainer nor accelerate's state."""
        return vars(self) | {"_inherited": self._parallelism()}

    def _parallelism(self) -> Parallelism:
        trainer = calling_trainer()
        inherited = vars(self).get("_inherited") if in_worker() and trainer is None else None
        return inherited or Parallelism.of(trainer)

    def _refuse_small_max_spans(self, bounds: Bounds | None, rows: int) -> None:
        if bounds and self.max_spans:
            align = self.align if self.form == "padding_free" else None
            bounds.refuse(self.max_spans, rows, self.attention, self.window, align)

    def _is_parted(self, samples: Sequence[Any], spans: Sequence[list[int]], width: int) -> bool:
        """Whether attention stops among a row's real tokens, in this batch or a later one."""
        if (self.window or width) < width or (self.form == "padding_free" and len(samples) > 1):
            return True
        if "fragment_groups" not in samples[0]:
            return any(len(own) > 1 for own in spans)
        fragments = (getattr(getattr(one, "bounds", None), "fragments", None) for one in samples)
        return self.attention != "chunk" and any(most != 1 for most in fragments)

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
            keys = ", ".join(sample)
            raise DefragError(f"a sample has only {keys}, and so no boundaries; {_IF_STRIPPED}")
        if self.attention:
            problem = "its attention is already chosen"
            raise DefragError(f"a sample has seq_lengths or position_ids, but {problem}")
        examples = lengths
        if "doc_lengths" in sample:
            examples = np.asarray(sample["doc_lengths"]).tolist()
        elif self.loss_weights and len(sample.get("doc_ids", ())) != len(lengths):
            why = "since an attention span may hold several examples"
            raise DefragError(f"loss_weights needs a row's doc_lengths, {why}; {_IF_STRIPPED}")
        if sum(lengths) != size or (self.loss_weights and sum(examples) != size):
            raise DefragError("a sample's seq_lengths, position_ids or doc_lengths do not cover it")
        return lengths, examples

    def _model_inputs(self, layout: RowLayout, stops: Stops) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "input_ids": torch.from_numpy(layout.inputs),
            "labels": torch.from_numpy(layout.labels()),
            "position_ids": torch.from_numpy(stops.positions()),
        }
        # max_spans is for whole compiled graphs, which take only plain tensors.
        if not layout.labelled.any() and self.max_spans is None:
            batch["labels"] = batch["labels"].as_subclass(NoLabels)
        if self.form == "mask":
            batch["attention_mask"] = self._mask(stops)
        # With chunk attention, only padding follows a row's span, so kernels have nothing to part.
        is_parted = self.attention != "chunk" or self.max_spans or self.window
        if (is_parted or self.form == "padding_free") and self.kernel_inputs and not self.masking:
            batch["seq_idx"] = torch.from_numpy(stops.span_numbers())
            if stops.offsets is not None:
                batch["chunk_offsets"] = torch.from_numpy(stops.offsets)
        if self.form == "padding_free" or (self.form == "position_ids" and "seq_idx" in batch):
            batch |= varlen_inputs(stops, self.max_spans)
        return batch

    def _mask(self, stops: Stops) -> torch.Tensor:
        """Additive, because eager attention would add a boolean mask, and so leak."""
        span = torch.from_numpy(stops.span_numbers())
        hidden = span[:, None, :, None] != span[:, None, None, :]
        if not self.masking:
            hidden |= torch.ones(hidden.shape[2:], dtype=torch.bool).triu(1)
        mask = torch.zeros(hidden.shape, dtype=self.dtype)
        return mask.masked_fill_(hidden, torch.finfo(self.dtype).min)


def varlen_inputs(stops: Stops, max_spans: int | None) -> dict[str, Any]:
    """What flash attention goes by."""
    ends, longest = torch.from_numpy(stops.cu_seqlens(max_spans)), int(stops.lengths.max())
    lengths = {"max_length_q": longest, "max_length_k": longest}
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, **lengths}


def fragments_of(stops: Stops, loads: Array) -> dict[str, torch.Tensor]:
    lengths = stops.by_chunk(loads)
    counts = torch.tensor(list(map(len, lengths)), dtype=torch.int32)
    return {"fragment_lens": torch.from_numpy(_stacked(lengths, -1)), "fragment_nums": counts}


def _targets(samples: Sequence[Mapping[str, Any]], shape: tuple[int, ...]) -> Array:
    """The tokens that the samples allow to be trained on."""
    targets = np.ones(shape, bool)
    for row, sample in zip(targets, samples, strict=True):
        if "labels" in sample:
            row[: len(sample["labels"])] = np.asarray(sample["labels"]) != IGNORED
        elif "targets" in sample:
            row[: len(sample["targets"])] = np.asarray(sample["targets"])
    return targets


def _stacked(rows: Sequence[Any], fill: int) -> Array:
    stack = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for number, row in enumerate(rows):
        stack[number, : len(row)] = np.asarray(row)
    return stack


def weighted_loss(
    logits: torch.Tensor, labels: torch.Tensor, loss_weights: torch.Tensor
) -> torch.Tensor:
    """The sum of the examples' mean losses. Labels and weights are as the collator gives them."""
    labels, weights = labels[:, 1:].to(logits.device), loss_weights[:, 1:].to(logits.device)
    trained = labels != IGNORED
    predictions = logits[:, :-1][trained].float()
    losses = torch.nn.functional.cross_entropy(predictions, labels[trained], reduction="none")
    return (losses * weights[trained]).sum()
