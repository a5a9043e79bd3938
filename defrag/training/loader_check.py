"""This module makes sure that a Trainer's loader turns defrag's samples into the right batches.

A dataset of defrag's calls `protect_calling_loader` before the loader starts. transformers' stock
collators know nothing of packed rows, so defrag's `Collator` takes their place where it can. Any other
collate function is run as it is, and its first batches are compared with their samples.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from defrag.batches.callers import (
    find_calling_data_loader,
    find_calling_fetcher,
    find_calling_trainer,
)
from defrag.batches.layout import RowLayout
from defrag.batches.parallelism import VARLEN_KEYS, Parallelism
from defrag.support.arrays import IGNORED_LABEL, Array, lengths_to_offsets
from defrag.support.errors import DefragError, first_line, log
from defrag.training.collator import Collation, Collator, observe_collations
from defrag.training.guard import guard_calling_trainer, guard_trainer
from defrag.training.model_inputs import has_4d_mask, is_masked_language_model
from defrag.training.ranks import SharedArray, in_worker

# For a causal model, these collators of transformers only pad or join rows, as `Collator` does.
_REPLACEABLE_COLLATORS = {
    "default_data_collator": Collator(),
    "DefaultDataCollator": Collator(),
    "DataCollatorWithPadding": Collator(),
    "DataCollatorForSeq2Seq": Collator(),
    "DataCollatorForLanguageModeling": Collator(),
    "DataCollatorWithFlattening": Collator(form="padding_free"),
}
# Each process compares so many batches with their samples.
_COMPARED_BATCHES = 8
_ADVICE = "Pass data_collator=defrag.training.Collator(). For an encoder, also give it `masking`."
_BOUNDARY_KEYS = ("fragment_groups", "seq_lengths", "position_ids")
_LOST_BOUNDARIES = (
    "The rows of pack_dataset have lost seq_lengths and position_ids, so unrelated documents "
    "would see each other. Keep one of those columns. Trainer strips both if the model takes no "
    "position_ids. For such a model, set remove_unused_columns=False with Collator(form='mask'), "
    'pack with strategy="pad", or ask for no isolation with attention="chunk".'
)


class RowFacts(NamedTuple):
    """What a data set of `pack_dataset` knows of its rows, even once Trainer has stripped columns."""

    may_have_several_spans: bool
    #: Whether the user has added columns, which only the user's own collator would pass on.
    has_added_columns: bool


def protect_calling_loader(dataset: object, row_facts: RowFacts | None = None) -> None:
    """If a Trainer's loader is about to read `dataset`, guard the Trainer and check the collation.

    `row_facts` is for rows of `pack_dataset`. The samples of other datasets speak for themselves.
    """
    trainer = find_calling_trainer()
    if trainer is None or in_worker():
        return
    guard_trainer(trainer)
    loader = find_calling_data_loader()
    if loader is None or isinstance(loader.collate_fn, CheckedCollate):
        return
    # On several ranks, accelerate wraps an iterable dataset.
    is_wrapped = type(loader.dataset).__module__.startswith("accelerate.")
    if dataset is (loader.dataset.dataset if is_wrapped else loader.dataset):
        loader.collate_fn = CheckedCollate(loader.collate_fn, trainer, row_facts)


def protect_calling_fetcher(row_facts: RowFacts | None = None) -> None:
    """Check the collation of a Trainer's loader that has started without `protect_calling_loader`.

    Such a loader reads the dataset through a Subset, or is one that the user has made.
    """
    fetcher = find_calling_fetcher()
    if fetcher is None or isinstance(fetcher.collate_fn, CheckedCollate):
        return
    trainer = find_calling_trainer()
    if trainer is not None:
        guard_calling_trainer()
        fetcher.collate_fn = CheckedCollate(fetcher.collate_fn, trainer, row_facts)


class CheckedCollate:
    """The collate function that a Trainer's loader gets in place of its own. It may run in workers."""

    def __init__(
        self, collate: Callable[[Any], Any], trainer: Any, row_facts: RowFacts | None
    ) -> None:
        self._collate = collate
        self._row_facts = row_facts
        # Trainer may have wrapped the user's collator in one that removes columns.
        collator = getattr(collate, "data_collator", collate)
        self._collator_name = _name(collator)
        self._is_stock = _is_stock(collator)
        self._is_encoder = is_masked_language_model(trainer.model)
        self._is_hybrid_model = Parallelism.detect(trainer).is_hybrid_model
        self._batches_to_compare = _COMPARED_BATCHES
        self._needs_isolation = SharedArray(1)

        replacement = _find_replacement(collator, trainer.model)
        if replacement is not None and not (row_facts and row_facts.has_added_columns):
            log.warning(
                "%s cannot handle packed rows, so defrag's Collator takes its place. Pass "
                "data_collator=defrag.training.Collator() to choose its options.",
                self._collator_name,
            )
            self._collate = replacement
            self._is_stock = False

    @property
    def needs_isolation(self) -> bool:
        """Whether a batch, now or later, may have an attention boundary among its real tokens."""
        return bool(self._needs_isolation.values[0])

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not _is_packed_sample(samples[0]):
            return self._collate(samples)  # The user has turned the samples into something else.
        facts = self._row_facts
        has_boundaries = any(key in samples[0] for key in _BOUNDARY_KEYS)
        if not has_boundaries and facts is None:
            return self._collate(samples)
        if not has_boundaries and facts and facts.may_have_several_spans:
            raise DefragError(_LOST_BOUNDARIES)

        expected = None
        with observe_collations(rows_are_single_spans=not has_boundaries) as collations:
            if self._batches_to_compare > 0:
                self._batches_to_compare -= 1
                # This comes first, because a collate function may change its samples.
                expected = Collator().lay_out(samples)
            batch = self._run_collate(samples)

        if expected is not None:
            if collations:  # The function uses defrag's collator, whose options say what is right.
                expected = collations[-1]
            if expected.needs_isolation or (facts and facts.may_have_several_spans):
                self._needs_isolation.values[0] = True
            self._compare(batch, expected)

        has_whole_rows = bool(collations) and not collations[-1].needs_isolation
        if self._is_hybrid_model and has_whole_rows and not self.needs_isolation:
            # Only padding follows a row's one span. Without their fast kernels, convolution and
            # linear-attention layers would refuse these inputs all the same.
            for key in ("seq_idx", *VARLEN_KEYS):
                batch.pop(key, None)
        return batch

    def _run_collate(self, samples: Sequence[Any]) -> Any:
        try:
            return self._collate(samples)
        except (ValueError, TypeError, RuntimeError) as error:
            if not self._is_stock:
                raise
            raise DefragError(
                f"{self._collator_name} cannot collate packed rows. {_ADVICE} "
                f"It said: {first_line(error)}"
            ) from error

    def _compare(self, batch: Any, expected: Collation) -> None:
        """Raise DefragError if a batch trains on tokens that have no label, or joins two spans."""
        if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("input_ids")):
            return
        layout = expected.layout
        tokens = batch["input_ids"].cpu().numpy().astype(np.int64)
        labels = _read_like(batch, "labels", tokens)
        if labels is not None:
            # Labels restore masked tokens. Shifted ones give other rows, which are then not found.
            tokens = np.where(labels == IGNORED_LABEL, tokens, labels)
        row_starts = _find_rows(tokens, layout)
        if row_starts is None:
            return  # The function changes the tokens, so nothing can be compared.

        may_have_label = np.zeros(tokens.size, bool)
        span_starts = []
        for row, start in enumerate(row_starts):
            is_labelled = layout.is_labelled[row][layout.is_text[row]]
            may_have_label[start : start + len(is_labelled)] = is_labelled
            span_starts += (start + lengths_to_offsets(layout.spans[row])[:-1]).tolist()
        # A causal model is not trained on the first token of a row, whatever its label is.
        may_have_label[:: tokens.shape[-1]] = True

        visible = _read_like(batch, "attention_mask", tokens)
        if self._is_encoder and visible is not None and visible.sum() > layout.is_text.sum():
            raise DefragError(f"{self._collator_name} would let an encoder see padding. {_ADVICE}")
        positions = _read_like(batch, "position_ids", tokens)
        if positions is not None and not has_4d_mask(batch):
            continues_span = np.diff(positions, prepend=positions[..., :1]).ravel() == 1
            if continues_span[span_starts].any():
                raise DefragError(
                    f"{self._collator_name} gives position_ids that run across attention spans, "
                    f"so unrelated documents would see each other. {_ADVICE}"
                )
        if has_4d_mask(batch):  # An encoder is trained on the first token of a span too.
            may_have_label[span_starts] = True
        if labels is not None and (labels.ravel()[~may_have_label] != IGNORED_LABEL).any():
            raise DefragError(
                f"{self._collator_name} would train on tokens that have no label: prompts, padding, "
                f"or the first token after an unrelated document. {_ADVICE}"
            )


def _find_replacement(collator: object, model: Any) -> Collator | None:
    """Return the `Collator` that does the job of a stock collator, or None if none does."""
    if not _is_stock(collator) or getattr(collator, "mlm", False):
        return None
    if not hasattr(model, "can_generate") or not model.can_generate():
        return None
    if model.config.is_encoder_decoder:
        return None
    return _REPLACEABLE_COLLATORS.get(_name(collator))


def _is_packed_sample(sample: object) -> bool:
    """Return whether a sample still has token ids, and a label for each of them if it has labels."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        return False
    labels = sample.get("labels", sample["input_ids"])
    is_scalar = isinstance(labels, int | float) or getattr(labels, "ndim", 1) == 0
    return not is_scalar and len(labels) == len(sample["input_ids"])


def _is_stock(collator: object) -> bool:
    """Return whether a collator is one of transformers' own. A user's subclass is not."""
    return getattr(collator, "__module__", None) == "transformers.data.data_collator"


def _name(collator: object) -> str:
    return getattr(collator, "__name__", type(collator).__name__)


def _read_like(batch: Mapping[str, Any], key: str, tokens: Array) -> Array | None:
    """Return a tensor of the batch as an array, or None unless it has a value for each token."""
    values = batch.get(key)
    if not torch.is_tensor(values) or values.shape != tokens.shape:
        return None
    return values.cpu().numpy().astype(np.int64)


def _find_rows(tokens: Array, layout: RowLayout) -> list[int] | None:
    """Return where each row of `layout` starts in the flattened `tokens`, or None if one is not there."""
    all_bytes = tokens.tobytes()
    starts: list[int] = []
    end = 0
    for row_tokens, is_text in zip(layout.tokens, layout.is_text, strict=True):
        # If each row has one of its own in the batch, skip the last one's padding.
        if len(tokens) == len(layout.tokens):
            end = len(starts) * tokens.shape[-1] * tokens.itemsize
        row_bytes = row_tokens[is_text].astype(tokens.dtype).tobytes()
        start = all_bytes.find(row_bytes, end)
        if start < 0 or start % tokens.itemsize != 0:
            return None
        starts.append(start // tokens.itemsize)
        end = start + len(row_bytes)
    return starts
