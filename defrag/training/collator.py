"""This module turns a dataset's samples into a batch in which attention stays within each span.

It is the last step before the model. `defrag.batches.layout` works out the boundaries, positions and
labels, and `Collator` gives them the forms that transformers' models take. The module also has the
loss in which every fine-tuning example counts the same.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from defrag.batches.callers import find_calling_trainer, keep_dispatched_batches_whole
from defrag.batches.layout import AttentionBoundaries, RowLayout, merge_into_spans, round_up
from defrag.batches.masking import Masking
from defrag.batches.parallelism import Parallelism
from defrag.folder.shards import default_attention
from defrag.options import ATTENTION, Attention
from defrag.support.arrays import IGNORED_LABEL, Array
from defrag.support.errors import DefragError, check_argument
from defrag.training.guard import guard_calling_trainer
from defrag.training.model_inputs import (
    build_attention_mask,
    build_varlen_inputs,
    keep_local_attention,
)
from defrag.training.ranks import in_worker
from defrag.training.samples import SpanLimits

#: The ways in which a batch can tell a model where its attention spans are.
BatchForm = Literal["position_ids", "padding_free", "mask"]

_STRIPPED_COLUMNS_ADVICE = "If Trainer stripped those columns, set remove_unused_columns=False."


class Collation(NamedTuple):
    """How a collator has laid some samples out, with a row for each."""

    collator: "Collator"
    layout: RowLayout
    #: Whether this batch, or a later one, may have an attention boundary among its real tokens.
    needs_isolation: bool


class _Observer(NamedTuple):
    """The state of `observe_collations`."""

    collations: list[Collation]
    rows_are_single_spans: bool


_observer: ContextVar[_Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observe_collations(*, rows_are_single_spans: bool = False) -> Iterator[list[Collation]]:
    """Yield a list that gets an entry for each call of a `Collator`, even inside a user's function.

    With `rows_are_single_spans`, a row that has lost its boundaries is taken to be one span.
    """
    observer = _Observer([], rows_are_single_spans)
    token = _observer.set(observer)
    try:
        yield observer.collations
    finally:
        _observer.reset(token)


@dataclass(frozen=True, kw_only=True)
class Collator:
    """A collate function that makes batches in which attention stays within each attention span.

    An attention span is a run of tokens that may attend to each other, such as a group of related
    documents. Pass a batch to a transformers model as `model(**batch)`.

    Args:
        attention: What a token attends to: its whole "chunk", its "group" of related documents, or
            only its own "document". The default is "group" for plain text, and "document" for
            fine-tuning examples.
        form: How the batch describes its spans. "position_ids" has a row for each chunk, with
            positions that restart at each span. "padding_free" joins all chunks into a single row,
            with cu_seq_lens (the cumulative span lengths that flash attention takes). "mask" adds a
            4D additive attention mask. The default is "position_ids", or "mask" if `masking` is given.
        fragments: Add `fragment_lens`, the lengths of each chunk's attention spans padded with -1, and
            `fragment_nums`, the number of spans in each chunk.
        loss_weights: Add `loss_weights`, which add up to 1 over each example's target tokens.
        masking: Make data for a masked language model. Attention then goes both ways within a span.
        dtype: The dtype of the 4D mask, which must be the model's.
        model_config: The model's `config`. With it, the 4D mask keeps the model's sliding windows and
            chunked attention, with a mask for each layer type if they differ. Trainer does not need it.
        align: With "padding_free", pad each attention span to a multiple of this many tokens. The
            padding has no labels.
        max_spans: Give cu_seq_lens a fixed length of `max_spans + 1`, as a compiled model needs. If
            any batch of the dataset could have more spans, the very first batch raises an error. The
            dataset's `max_spans` method gives a safe value.
        kernel_inputs: Add cu_seq_lens and `seq_idx` (the number of each token's span). Without them,
            attention crosses spans under flash attention in a batch of several rows, and
            linear-attention and convolution layers always mix the spans.
        extras: Keys of the samples to copy into the batch, each as a list with an entry for each
            sample: "chunk", "docs" or a field that `keep_field` kept. Take them out before you pass
            the batch to a model.
        window: Add an attention boundary, where positions restart, at each multiple of this many tokens
            from a chunk's start. No label is lost there. `GrowingWindow` varies this with the step.
    """

    attention: Attention | None = None
    form: BatchForm | None = None
    fragments: bool = False
    loss_weights: bool = False
    masking: Masking | None = None
    dtype: torch.dtype = torch.float32
    align: int = 1
    max_spans: int | None = None
    kernel_inputs: bool = True
    extras: Sequence[str] = ()
    window: int | None = None
    model_config: Any = field(default=None, hash=False, repr=False)

    def __post_init__(self) -> None:
        check_argument("attention", self.attention or "group", kind=str, choices=ATTENTION)
        if not self.form:
            default_form = "mask" if self.masking else "position_ids"
            object.__setattr__(self, "form", default_form)  # The dataclass is frozen.
        check_argument("form", self.form, kind=str, choices=get_args(BatchForm))
        if self.masking and self.form == "position_ids":
            raise DefragError(
                "An encoder does not isolate attention spans by position_ids. With `masking`, use "
                'the mask form: form="mask".'
            )
        check_argument("align", self.align, kind=int, low=1)
        if self.align > 1 and (self.form != "padding_free" or self.masking):
            raise DefragError(
                'The option align needs form="padding_free" and a causal model, so no `masking`.'
            )
        if self.window is not None:
            check_argument("window", self.window, kind=int, low=1)
        if self.max_spans is not None:
            check_argument("max_spans", self.max_spans, kind=int, low=1)
            if self.form == "mask" or (self.form == "position_ids" and not self.kernel_inputs):
                raise DefragError(
                    "The option max_spans is the length of cu_seq_lens, which these batches lack. "
                    'Leave it out, or use form="padding_free", or form="position_ids" with '
                    "kernel_inputs=True."
                )

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the keyword arguments of a model's forward pass for these samples.

        Args:
            samples: Samples of one of defrag's datasets, or rows of `pack_dataset` or of an export.
        """
        guard_calling_trainer()
        keep_dispatched_batches_whole()
        for span_limits in {_get_span_limits(sample) for sample in samples}:
            check_max_spans(self, span_limits, batch_size=len(samples))
        collation = self.lay_out(samples)
        observer = _observer.get()
        if observer is not None:
            observer.collations.append(collation)

        layout = collation.layout
        spans = layout.spans
        if self.form == "padding_free":
            layout = layout.to_padding_free(self.align)
        boundaries = layout.boundaries.with_window(self.window)

        batch = self._build_model_inputs(layout, boundaries)
        if self.loss_weights:
            batch["loss_weights"] = torch.from_numpy(layout.loss_weights())
        if self.fragments:
            token_counts = [round_up(np.array(row, int), self.align).sum() for row in spans]
            batch |= build_fragment_inputs(boundaries, np.array(token_counts))
        if "corpus_idx" in samples[0]:
            batch["corpus_idx"] = torch.tensor([sample["corpus_idx"] for sample in samples])
        batch |= self._collect_extras(samples)

        batch = self._detect_parallelism().adapt_batch(
            batch,
            needs_isolation=collation.needs_isolation,
            is_padding_free=self.form == "padding_free",
        )
        if not self.masking:
            # With a cache, transformers takes no notice of restarting positions.
            batch["use_cache"] = False
        return batch

    def lay_out(self, samples: Sequence[Mapping[str, Any]]) -> Collation:
        """Return the spans and labels that a batch of these samples has, before they become tensors.

        Args:
            samples: The same samples that you would pass to the collator.
        """
        spans, examples = zip(*map(self._read_lengths, samples), strict=True)
        tokens = _stack_padded([sample["input_ids"] for sample in samples], fill=0)
        layout = RowLayout.from_rows(tokens, _read_targets(samples, tokens.shape), examples, spans)
        if self.masking:
            epochs = [sample.get("epoch", 0) for sample in samples]
            layout = layout.with_masking(self.masking, epochs)
        return Collation(self, layout, self._needs_isolation(samples, spans, width=tokens.shape[1]))

    def __getstate__(self) -> dict[str, Any]:
        """Send the parallelism along, since a spawned worker sees neither Trainer nor accelerate."""
        guard_calling_trainer()
        return vars(self) | {"_parent_parallelism": self._detect_parallelism()}

    def _detect_parallelism(self) -> Parallelism:
        """Return the calling Trainer's parallelism, or in a spawned worker that of its parent."""
        trainer = find_calling_trainer()
        parent_parallelism: Parallelism | None = vars(self).get("_parent_parallelism")
        if trainer is None and parent_parallelism is not None and in_worker():
            return parent_parallelism
        return Parallelism.detect(trainer)

    def _read_lengths(self, sample: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """Return the lengths of a sample's attention spans, and the lengths of its examples."""
        if "fragment_groups" not in sample:
            return self._read_exported_lengths(sample)
        fragment_lengths = sample["fragment_lens"]
        attention = self.attention or default_attention("targets" in sample)
        span_lengths = merge_into_spans(fragment_lengths, sample["fragment_groups"], attention)
        return span_lengths, fragment_lengths

    def _read_exported_lengths(self, row: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """Return the span and example lengths of a row from `pack_dataset` or an export.

        The attention mode of such a row was fixed when the row was made.
        """
        token_count = len(row["input_ids"])
        observer = _observer.get()
        if "seq_lengths" in row:
            span_lengths = np.asarray(row["seq_lengths"]).tolist()
        elif "position_ids" in row:
            span_starts = np.flatnonzero(np.asarray(row["position_ids"]) == 0)
            span_lengths = np.diff(span_starts, append=token_count).tolist()
        elif observer is not None and observer.rows_are_single_spans:
            span_lengths = [token_count]
        else:
            raise DefragError(
                f"A sample has only {', '.join(row)}, and so no boundaries between its attention "
                f"spans. It needs seq_lengths or position_ids. {_STRIPPED_COLUMNS_ADVICE}"
            )
        if self.attention:
            raise DefragError(
                "A sample has seq_lengths or position_ids, so its attention is already chosen. "
                "Leave `attention` out of the Collator, and pass it to `pack_dataset` or `export` "
                "instead."
            )

        example_lengths = span_lengths
        if "doc_lengths" in row:
            example_lengths = np.asarray(row["doc_lengths"]).tolist()
        elif self.loss_weights and len(row.get("doc_ids", ())) != len(span_lengths):
            raise DefragError(
                "The option loss_weights needs a row's doc_lengths, because an attention span may "
                f"hold several examples. {_STRIPPED_COLUMNS_ADVICE}"
            )

        spans_cover_row = sum(span_lengths) == token_count
        examples_cover_row = sum(example_lengths) == token_count
        if not spans_cover_row or (self.loss_weights and not examples_cover_row):
            raise DefragError(
                "A sample's seq_lengths, position_ids or doc_lengths do not cover it: the lengths "
                "must add up to its number of input_ids. Check that nothing truncates or pads the "
                "rows before the collator."
            )
        return span_lengths, example_lengths

    def _build_model_inputs(
        self, layout: RowLayout, boundaries: AttentionBoundaries
    ) -> dict[str, Any]:
        """Return the token ids, labels and positions, and what this form of batch says of its spans."""
        batch: dict[str, Any] = {
            "input_ids": torch.from_numpy(layout.inputs),
            "labels": torch.from_numpy(layout.labels()),
            "position_ids": torch.from_numpy(boundaries.positions()),
        }
        if self.form == "mask":
            mask = build_attention_mask(boundaries, self.dtype, is_causal=not self.masking)
            batch["attention_mask"] = keep_local_attention(
                mask, batch["position_ids"], self.model_config
            )
        # A compiled graph, which max_spans is for, wants the same keys in every batch.
        may_add_key = self.kernel_inputs and self.max_spans is None
        if may_add_key and not layout.is_labelled.any():
            # transformers then divides a sum of 0 by this, where the mean over no labels is NaN.
            batch["num_items_in_batch"] = 1

        adds_kernel_inputs = self._adds_kernel_inputs()
        if adds_kernel_inputs:
            batch["seq_idx"] = torch.from_numpy(boundaries.span_numbers())
            if boundaries.chunk_offsets is not None:
                batch["chunk_offsets"] = torch.from_numpy(boundaries.chunk_offsets)
        if self.form == "padding_free" or (self.form == "position_ids" and adds_kernel_inputs):
            batch |= build_varlen_inputs(boundaries, self.max_spans)
        return batch

    def _adds_kernel_inputs(self) -> bool:
        """Return whether batches get the inputs by which fused kernels keep spans apart."""
        if not self.kernel_inputs or self.masking:
            return False
        if self.form == "padding_free" or self.max_spans or self.window:
            return True
        # With chunk attention, only padding follows a row's one span, so there is nothing to separate.
        return self.attention != "chunk"

    def _collect_extras(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        """Return each key named in `extras` with a list of its values, None where a sample lacks it."""
        names = [self.extras] if isinstance(self.extras, str) else self.extras
        extras = {}
        for name in names:
            if not any(name in sample for sample in samples):
                raise DefragError(
                    f"The option extras names {name!r}, but the samples have only "
                    f"{', '.join(samples[0])}. To carry a record's field along, pack with "
                    "--keep-field."
                )
            extras[name] = [sample.get(name) for sample in samples]
        return extras

    def _needs_isolation(
        self, samples: Sequence[Mapping[str, Any]], spans: Sequence[list[int]], width: int
    ) -> bool:
        """Return whether a row may have an attention boundary among its real tokens.

        Where the dataset says what it holds, the answer covers its later batches too, so that an
        unsupported setup fails at the first step.
        """
        if self.window is not None and self.window < width:
            return True
        if self.form == "padding_free" and len(samples) > 1:
            return True
        if "fragment_groups" not in samples[0]:
            return any(len(row_spans) > 1 for row_spans in spans)
        if self.attention == "chunk":
            return False
        for sample in samples:
            span_limits = _get_span_limits(sample)
            if span_limits is None or span_limits.max_fragments != 1:
                return True
        return False


def weighted_loss(
    logits: torch.Tensor, labels: torch.Tensor, loss_weights: torch.Tensor
) -> torch.Tensor:
    """Return the sum of each example's mean loss, so that a long answer counts as much as a short one.

    Args:
        logits: The model's output, of shape (rows, tokens, vocabulary).
        labels: The batch's `labels`, not shifted.
        loss_weights: The batch's `loss_weights`, from `Collator(loss_weights=True)`.
    """
    next_labels = labels[:, 1:].to(logits.device)
    next_weights = loss_weights[:, 1:].to(logits.device)
    is_trained = next_labels != IGNORED_LABEL
    predictions = logits[:, :-1][is_trained].float()
    token_losses = cross_entropy(predictions, next_labels[is_trained], reduction="none")
    return (token_losses * next_weights[is_trained]).sum()


def check_max_spans(collator: Collator, span_limits: SpanLimits | None, batch_size: int) -> None:
    """Raise DefragError if a batch of the dataset could have more spans than `collator.max_spans`."""
    if span_limits is None or collator.max_spans is None:
        return
    span_limits.check_max_spans(
        collator.max_spans,
        batch_size=batch_size,
        attention=collator.attention,
        window=collator.window,
        align=collator.align if collator.form == "padding_free" else None,
    )


def build_fragment_inputs(
    boundaries: AttentionBoundaries, token_counts: Array
) -> dict[str, torch.Tensor]:
    """Return `fragment_lens` and `fragment_nums`: each chunk's span lengths, and how many it has.

    `token_counts` says how many tokens of each chunk come before the padding at its end.
    """
    lengths_by_chunk = boundaries.split_by_chunk(token_counts)
    span_counts = [len(lengths) for lengths in lengths_by_chunk]
    return {
        "fragment_lens": torch.from_numpy(_stack_padded(lengths_by_chunk, fill=-1)),
        "fragment_nums": torch.tensor(span_counts, dtype=torch.int32),
    }


def _get_span_limits(sample: Mapping[str, Any]) -> SpanLimits | None:
    """Return the limits that defrag's datasets attach to a sample. A plain dict has none."""
    return getattr(sample, "span_limits", None)


def _read_targets(samples: Sequence[Mapping[str, Any]], shape: tuple[int, ...]) -> Array:
    """Return a boolean array that is False where a sample's `labels` or `targets` forbid training."""
    targets = np.ones(shape, bool)
    for row, sample in zip(targets, samples, strict=True):
        if "labels" in sample:
            row[: len(sample["labels"])] = np.asarray(sample["labels"]) != IGNORED_LABEL
        elif "targets" in sample:
            row[: len(sample["targets"])] = np.asarray(sample["targets"])
    return targets


def _stack_padded(rows: Sequence[Any], fill: int) -> Array:
    """Stack rows of integers into one array, padding the shorter ones at their end with `fill`."""
    width = max(len(row) for row in rows)
    stacked = np.full((len(rows), width), fill, np.int64)
    for number, row in enumerate(rows):
        stacked[number, : len(row)] = np.asarray(row)
    return stacked


def _guard_trainer_before_fork() -> None:
    """Guard a Trainer that is forking loader workers, since its `Collator` will run only in those."""
    trainer = find_calling_trainer()
    if trainer is not None and isinstance(trainer.data_collator, Collator):
        guard_calling_trainer()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_guard_trainer_before_fork)
