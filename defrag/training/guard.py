"""This module watches the steps of a transformers Trainer that trains or evaluates on defrag's batches.

A dataset or a collator installs the guard when it finds a Trainer on the call stack. The guard works
inside the Trainer's steps, because only there is the model on its device, with its kernels and types,
and only there are all ranks sure to run it together, as FSDP and DeepSpeed require. It does three things:

- It refuses a model, or a `compute_loss`, that lets attention spans see each other.
- It keeps sliding windows and chunked attention under a 4D mask.
- It gives a batch without labels a loss of 0 in training, and leaves it out of `eval_loss`.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from defrag.batches.callers import find_calling_trainer, is_loading_for_other_ranks
from defrag.batches.parallelism import Parallelism
from defrag.support.arrays import IGNORED_LABEL
from defrag.support.errors import DefragError, log
from defrag.training.model_inputs import (
    find_model_config,
    has_4d_mask,
    is_masked_language_model,
    keep_local_attention,
)
from defrag.training.probe import CannotProbeError, probe_like
from defrag.training.ranks import in_worker

# Masking leaves a tenth of the labelled tokens as they are, but hardly ever so many in a row.
_LABELS_THAT_SHOW_NO_MASKING = 12


def guard_trainer(trainer: Any) -> "TrainerGuard":
    """Return a trainer's guard, which is installed at the first call."""
    if not is_guarded(trainer):
        trainer._defrag_guard = TrainerGuard(trainer)
    guard: TrainerGuard = trainer._defrag_guard
    return guard


def is_guarded(trainer: Any) -> bool:
    """Return whether a trainer has its guard."""
    return hasattr(trainer, "_defrag_guard")


def guard_calling_trainer() -> None:
    """Guard the Trainer on the call stack, unless this would reach only a worker's copy or one rank."""
    trainer = find_calling_trainer()
    if trainer is None or is_guarded(trainer):
        return
    if not in_worker() and not is_loading_for_other_ranks():
        guard_trainer(trainer)


class TrainerGuard:
    """A wrapper around one Trainer's `training_step` and `prediction_step`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_trl = any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)
        # For each setup that was probed, this has the error that the probe gave, or None.
        self._verdicts: dict[tuple[object, ...], DefragError | None] = {}
        self._has_checked_a_batch = False
        # A subclass that computes the loss itself may pass only some of a batch's keys on.
        loss_library = trainer.compute_loss.__module__.partition(".")[0]
        self._must_watch_forward_pass = loss_library not in ("transformers", "trl", "defrag")
        self._original_training_step = trainer.training_step
        self._original_prediction_step = trainer.prediction_step
        trainer.training_step = self._training_step
        trainer.prediction_step = self._prediction_step
        #: Whether every training batch counts as having several spans in a row, as under a window.
        self.training_needs_isolation = False

    def _training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._adapt_inputs(inputs)
        self._check_first_batch(inputs)
        self._check_isolation(inputs, is_training=True)
        has_labels = _has_labels(inputs)
        # Trainer passes one more argument, the step's number of labels, by which the loss is divided.
        args = tuple(_at_least_one(count) for count in args)
        with self._watch_first_forward_pass(inputs):
            loss = self._original_training_step(model, inputs, *args, **kwargs)
        # A mean over no labels is NaN, though its gradient is 0.
        return loss.where(has_labels.to(loss.device) | ~loss.isnan(), 0)

    def _prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._adapt_inputs(inputs)
        self._check_isolation(inputs, is_training=False)
        has_labels = _has_labels(inputs)
        loss, *outputs = self._original_prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            loss = self._leave_out_if_unlabelled(loss, has_labels.to(loss.device))
        return (loss, *outputs)

    def _leave_out_if_unlabelled(
        self, loss: torch.Tensor, has_labels: torch.Tensor
    ) -> torch.Tensor | None:
        """Return what this rank adds to `eval_loss`, which is None if no rank's batch has a label.

        Trainer averages the losses of all ranks, so a rank that has none reports the others' mean.
        """
        report = torch.stack([loss.float().mean(), has_labels.float()])
        losses, labelled = self._trainer.accelerator.gather(report[None]).T
        if not labelled.any():
            return None
        # Where each rank divides by the labels of all ranks, 0 is the right share. TRL never does so.
        if has_labels or not (loss.isnan().any() or self._is_trl):
            return loss
        return torch.full_like(loss, float(losses[labelled.bool()].mean()))

    def _adapt_inputs(self, inputs: Any) -> Any:
        """Return the batch with what only the model's configuration can tell."""
        if not isinstance(inputs, Mapping):
            return inputs
        inputs = dict(inputs)
        inputs.pop("num_items_in_batch", None)  # Trainer counts the labels of the whole step.
        if has_4d_mask(inputs) and torch.is_tensor(inputs["attention_mask"]):
            config = find_model_config(self._trainer.model)
            inputs["attention_mask"] = keep_local_attention(
                inputs["attention_mask"], inputs.get("position_ids"), config
            )
        if self._is_trl:
            inputs["use_cache"] = False  # TRL sets this later, and the probe must know of it.
            # TRL takes no mask for each layer type, but the model can build those from positions.
            if isinstance(inputs.get("attention_mask"), dict):
                del inputs["attention_mask"]
        return inputs

    def _check_first_batch(self, inputs: Any) -> None:
        """Raise DefragError if the first training batch was cut up, or shows an encoder its labels."""
        if (
            self._has_checked_a_batch
            or not isinstance(inputs, Mapping)
            or "input_ids" not in inputs
        ):
            return
        tokens = inputs["input_ids"]
        span_ends = inputs.get("cu_seq_lens_q")
        if span_ends is not None and span_ends.max() < tokens.numel():
            raise DefragError(
                "The batch's cu_seq_lens does not cover its tokens, which happens when accelerate "
                'splits a batch among ranks. Set accelerator_config={"dispatch_batches": False}.'
            )
        labels = inputs.get("labels")
        if getattr(labels, "shape", None) == tokens.shape and is_masked_language_model(
            self._trainer.model
        ):
            is_labelled = inputs["labels"] != IGNORED_LABEL
            is_visible = inputs["labels"] == tokens
            if is_labelled.sum() >= _LABELS_THAT_SHOW_NO_MASKING and is_visible[is_labelled].all():
                raise DefragError(
                    "The model is a masked language model, but no token of the batch is masked. "
                    "Pass data_collator=Collator(masking=...)."
                )
        self._has_checked_a_batch = True

    @contextmanager
    def _watch_first_forward_pass(self, inputs: Any) -> Iterator[None]:
        """Raise DefragError if the first batch with several spans reaches the model without them."""
        is_watched = self._must_watch_forward_pass and isinstance(inputs, Mapping)
        if not is_watched or not _has_labels_after_a_boundary(inputs):
            yield
            return

        def check(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            has_spans = kwargs.get("position_ids") is not None or has_4d_mask(kwargs)
            if len(args) <= 1 and not has_spans:
                raise DefragError(
                    f"{type(self._trainer).__name__}.compute_loss calls the model without position_ids, "
                    "so unrelated documents would see each other. Call it as model(**inputs)."
                )
            hook.remove()

        self._must_watch_forward_pass = False
        with self._trainer.model.register_forward_pre_hook(check, with_kwargs=True) as hook:
            yield

    def _check_isolation(self, inputs: Any, *, is_training: bool) -> None:
        """Raise DefragError if the batches need isolation and the model leaks. A setup is probed once."""
        trainer = self._trainer
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
            return
        setup = (is_training, id(trainer.model), id(trainer.data_collator))
        if setup not in self._verdicts:
            # Ranks may differ in what they need, but a sharded model must be run by all or by none.
            if trainer.args.world_size == 1 and not self._needs_isolation(inputs, is_training):
                return
            self._verdicts[setup] = self._probe(inputs)

        error = self._verdicts[setup]
        if error is None or not self._needs_isolation(inputs, is_training):
            return
        if not isinstance(error, CannotProbeError):
            raise error
        log.warning("%s Make sure yourself that it keeps attention spans apart.", error)
        self._verdicts[setup] = None

    def _needs_isolation(self, inputs: Mapping[str, Any], is_training: bool) -> bool:
        """Return whether this batch has several spans in a row, or a later one is known to have."""
        if is_training and self.training_needs_isolation:
            return True
        callbacks = self._trainer.callback_handler
        loader = callbacks.train_dataloader if is_training else callbacks.eval_dataloader
        collate = getattr(loader, "collate_fn", None)
        return getattr(collate, "needs_isolation", False) or _has_labels_after_a_boundary(inputs)

    def _probe(self, inputs: Mapping[str, Any]) -> DefragError | None:
        """Return the error that a probe in the form of this batch gives, or None if it gives none."""
        parallelism = Parallelism.detect(self._trainer)
        if parallelism.is_context_parallel or parallelism.is_sequence_parallel:
            # Such a model runs only on parts of rows. The collator has checked for them.
            return None
        # Flash attention may isolate in a single row and leak in several, so match the real batch.
        rows_per_device = math.ceil(len(inputs["input_ids"]) / parallelism.data_parallel_gpus)
        try:
            probe_like(self._trainer.model, inputs, row_count=min(rows_per_device, 2))
        except DefragError as error:
            return error
        return None


def _at_least_one(label_count: Any) -> Any:
    """Return a count of labels with 1 in place of 0. Anything but a tensor is returned as it is."""
    if not torch.is_tensor(label_count):
        return label_count
    return label_count.masked_fill(label_count == 0, 1)


def _has_labels(inputs: Any) -> torch.Tensor:
    """Return False if all of a batch's labels are -100, as a tensor, so that no device has to wait."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    if not torch.is_tensor(labels):
        return torch.tensor(True)
    return (labels != IGNORED_LABEL).any()


def _has_labels_after_a_boundary(inputs: Mapping[str, Any]) -> bool:
    """Return whether a token is trained on in a span that is not the first of its row."""
    positions = inputs.get("position_ids")
    labels = inputs.get("labels")
    if not torch.is_tensor(positions) or getattr(labels, "shape", None) != positions.shape:
        return False
    follows_boundary = (positions.diff() != 1).cumsum(-1) > 0
    return bool((follows_boundary & (inputs["labels"][..., 1:] != IGNORED_LABEL)).any())
