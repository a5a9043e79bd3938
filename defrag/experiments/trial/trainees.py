"""The two kinds of model that a trial can train: a small one from scratch, and a pretrained one.

A `Trainee` builds the model with which each run starts. That model takes a batch of `Collator`, and
returns the loss at each position, which is 0 where there is no label.
"""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from defrag.documents.buffer import Buffer
from defrag.experiments.trial.corpus import restore_eos, retokenize
from defrag.experiments.trial.training import compute_losses, make_random_batch
from defrag.experiments.trial.transformer import ModelShape, TrialTransformer
from defrag.support.arrays import IGNORED_LABEL
from defrag.support.errors import DefragError, first_line, log
from defrag.tokenize.tokenizer import Tokenizer
from defrag.training.collator import Collator
from defrag.training.isolation import check_model_isolates

#: From scratch, the peak learning rate is this number divided by the root of the model's width.
_BASE_LEARNING_RATE = 0.05
_PRETRAINED_LEARNING_RATE = 1e-4
#: From scratch, a model needs this many tokens for each parameter of its layers to show anything.
_MIN_TOKENS_PER_PARAMETER = 3
#: A pretrained model that has been continued on fewer tokens is mostly still what it was.
_MIN_TOKENS_TO_CONTINUE = 50_000
#: FlexAttention and SDPA must agree on a token's loss within this many nats. Rounding to bfloat16
#: stays far below it, and a wrong mask or a misread tensor goes far above it.
_LOSS_TOLERANCE = 0.25


class Trainee(Protocol):
    """A kind of model, and what a trial needs to know about it."""

    #: Its dimensions, from which the time and the memory for training are estimated.
    @property
    def shape(self) -> ModelShape: ...

    #: What it is, as the subject of a sentence.
    @property
    def description(self) -> str: ...

    @property
    def default_learning_rate(self) -> float: ...

    #: A run on fewer tokens than this is too small to recommend anything.
    @property
    def min_tokens(self) -> int: ...

    def tokenize(self, training: Buffer, held_out: Buffer) -> tuple[Buffer, Buffer]:
        """Return both sets of documents in the model's tokens, each in one array of its own."""

    def build_model(self, seed: int) -> nn.Module:
        """Return the model with which the runs of this seed start, on the CPU."""


@dataclass(frozen=True)
class FromScratch:
    """A small transformer with random weights, and a BPE that is learned from the corpus."""

    shape: ModelShape
    #: If FlexAttention is used, the number of rows that the model is compiled for.
    flex_rows: int | None = None

    @property
    def description(self) -> str:
        return f"a new model of {self.shape.parameters / 1e6:.2g} M parameters"

    @property
    def default_learning_rate(self) -> float:
        return float(_BASE_LEARNING_RATE / self.shape.width**0.5)

    @property
    def min_tokens(self) -> int:
        return _MIN_TOKENS_PER_PARAMETER * self.shape.layer_parameters

    def tokenize(self, training: Buffer, held_out: Buffer) -> tuple[Buffer, Buffer]:
        return retokenize(training, held_out, self.shape.vocabulary)

    def build_model(self, seed: int) -> nn.Module:
        # Forking keeps the seeding from changing the caller's random state.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return TrialTransformer(self.shape, self.flex_rows)


@cache
def choose_attention(shape: ModelShape, rows: int, chunk_size: int, device: str) -> FromScratch:
    """Return the trainee with FlexAttention if that works on the device, and otherwise with SDPA."""
    with_sdpa = FromScratch(shape)
    if device == "cpu":  # FlexAttention cannot compute gradients there.
        return with_sdpa
    if find_spec("triton") is None:
        log.warning("Triton is not installed, so the trial uses SDPA, which is slower than flex.")
        return with_sdpa
    with_flex = FromScratch(shape, flex_rows=rows)
    difference = compare_losses(with_flex, with_sdpa, rows, chunk_size, device)
    if difference <= _LOSS_TOLERANCE:
        return with_flex
    log.warning(
        "On this device, flex attention's loss for a token differs from SDPA's by %.2f nats. "
        "The trial therefore uses SDPA, which is slower.",
        difference,
    )
    return with_sdpa


def compare_losses(
    first: Trainee, second: Trainee, rows: int, chunk_size: int, device: str
) -> float:
    """Return the largest difference between two trainees' losses on a batch with several spans."""
    batch = make_random_batch(first.shape.vocabulary, rows, chunk_size, spans_per_row=3)
    first_losses = compute_losses(first.build_model(0).to(device), batch, device)
    second_losses = compute_losses(second.build_model(0).to(device), batch, device)
    return float((first_losses - second_losses).detach().abs().max())


class Pretrained:
    """A causal language model of Hugging Face, whose training is continued with its own tokenizer.

    Dropout stays off, so that two runs differ only in their data.
    """

    default_learning_rate = _PRETRAINED_LEARNING_RATE
    min_tokens = _MIN_TOKENS_TO_CONTINUE

    def __init__(self, name: str, tokenizer: Tokenizer, chunk_size: int) -> None:
        """Load the model, and raise DefragError unless it can be trained on such chunks."""
        import transformers

        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise DefragError(
                f"The model {name!r} cannot be loaded: {first_line(error)}"
            ) from error
        config = model.config.get_text_config()
        max_length = getattr(config, "max_position_embeddings", None)
        if max_length and chunk_size > max_length:
            raise DefragError(
                f"{name} reads at most {max_length:,} tokens, so pass a --chunk-size of no more."
            )
        check_model_isolates(model, Collator(), batch_size=2, chunk_size=chunk_size)

        self._model = model.eval()
        self._eos_id = tokenizer.eos_id
        self.shape = ModelShape(config.hidden_size, config.num_hidden_layers, config.vocab_size)
        self.description = f"the pretrained {name}"

    def tokenize(self, training: Buffer, held_out: Buffer) -> tuple[Buffer, Buffer]:
        return restore_eos(training, self._eos_id), restore_eos(held_out, self._eos_id)

    def build_model(self, seed: int) -> nn.Module:
        return _TokenLosses(deepcopy(self._model))


class _TokenLosses(nn.Module):
    """A wrapper that gives a transformers model's loss at each position of a batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        inputs = dict(batch)
        labels = inputs.pop("labels")
        # Most positions of a scored chunk have no label, and their logits would take half the time.
        label_columns = (labels != IGNORED_LABEL).any(dim=0).nonzero().flatten()
        if self._selects_logits:
            logits = self.model(**inputs, logits_to_keep=label_columns - 1).logits
        else:
            logits = self.model(**inputs).logits[:, label_columns - 1]

        kept_labels = labels[:, label_columns]
        kept_losses = functional.cross_entropy(
            logits.flatten(0, 1).float(), kept_labels.flatten(), reduction="none"
        )
        losses = torch.zeros_like(labels, dtype=torch.float32)
        return losses.index_copy(1, label_columns, kept_losses.view_as(kept_labels))
