"""The training loop of a trial, which accumulates the gradients of several batches for each step."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from defrag.documents.buffer import Buffer
from defrag.experiments.trial.arms import WINDOW_GROWTH_SHARE, Arm
from defrag.plan.spans import find_chunk_starts
from defrag.support.arrays import Array
from defrag.support.errors import check_value, with_progress
from defrag.training.collator import Collator
from defrag.training.window import GrowingWindow

#: One chunk, as `Collator` takes it.
ChunkSample = dict[str, Any]
#: The keyword arguments of a model's forward pass, as `Collator` gives them.
Batch = Mapping[str, Any]

# The learning rate rises over the first share of the tokens, and falls to 0 over the last share.
_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.5
#: A growing attention window starts with this many tokens.
_WINDOW_START = 32


@dataclass(frozen=True)
class TrainingSetup:
    """How every run of a trial is trained."""

    chunks_per_step: int
    #: A step with more chunks than this accumulates the gradients of several batches.
    chunks_per_batch: int
    #: The peak of the learning rate.
    learning_rate: float
    device: str


def choose_device(name: str | None) -> str:
    """Check that the named device exists. Without a name, return "cuda" if possible, or "cpu"."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    choices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    return str(check_value("device", name or choices[0], kind=str, choices=choices))


def train(
    model: nn.Module,
    arm: Arm,
    steps: list[Array],
    corpus: Buffer,
    setup: TrainingSetup,
    progress_label: str | None = None,
) -> None:
    """Take an optimizer step on each table of spans in `steps`, with a trapezoidal learning rate."""
    chunk_size = arm.settings.chunk_size
    growth_steps = max(int(WINDOW_GROWTH_SHARE * len(steps)), 1)
    schedule = GrowingWindow(min(_WINDOW_START, chunk_size), end=chunk_size, steps=growth_steps)
    # The schedule follows the tokens, so that it is the same for arms whose step counts differ.
    step_tokens = np.array([spans["length"].sum() for spans in steps])
    shares_done = (np.cumsum(step_tokens) - step_tokens / 2) / step_tokens.sum()

    optimizer = make_optimizer(model)
    shows_progress = progress_label is not None
    for step in with_progress(range(len(steps)), progress_label or "", shows_progress, "step"):
        share_done = float(shares_done[step])
        share_of_peak = min(share_done / _WARM_UP_SHARE, 1, (1 - share_done) / _DECAY_SHARE)
        optimizer.param_groups[0]["lr"] = setup.learning_rate * share_of_peak

        window = schedule.at(step) if arm.has_window else None
        collator = Collator(attention=arm.attention, window=window)
        batches = map(
            collator, iter_batches(steps[step], corpus, setup.chunks_per_batch, chunk_size)
        )
        take_step(model, optimizer, batches, setup.chunks_per_step * chunk_size, setup.device)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)


def take_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    step_tokens: int,
    device: str,
) -> None:
    """Update the model once, with the clipped gradient of its loss on all the batches.

    The summed loss is divided by `step_tokens`, so that a token counts the same in any batch.
    """
    for batch in batches:
        loss = compute_losses(model, batch, device).sum() / step_tokens
        loss.backward()  # type: ignore[no-untyped-call]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def compute_losses(model: nn.Module, batch: Batch, device: str) -> Tensor:
    """Move a collated batch to the device, and return the model's loss at each of its positions."""
    on_device = dict(batch)
    for name, value in batch.items():
        if device != "cpu" and torch.is_tensor(value):
            # The copy does not block, so that the next batch is made while the device works.
            on_device[name] = value.pin_memory().to(device, non_blocking=True)
    with autocast(device):
        return torch.as_tensor(model(on_device))


def autocast(device: str) -> torch.autocast:
    """Return a context that uses bfloat16 if the hardware has it. Emulated, it is slower than float32."""
    if device == "cpu":
        return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16)


def iter_batches(
    spans: Array, corpus: Buffer, chunks_per_batch: int, chunk_size: int
) -> Iterator[list[ChunkSample]]:
    """Yield the chunks that these spans describe, as a packed folder would give them, in batches."""
    span_offsets = find_chunk_starts(spans)
    for first_chunk in range(0, len(span_offsets) - 1, chunks_per_batch):
        samples = []
        for start, end in pairwise(span_offsets[first_chunk : first_chunk + chunks_per_batch + 1]):
            of_chunk = spans[start:end]
            tokens = corpus.gather(of_chunk["doc"], of_chunk["start"], of_chunk["length"])
            lengths = of_chunk["length"].tolist()
            samples.append(make_sample(tokens, lengths, of_chunk["group"].tolist(), chunk_size))
        yield samples


def make_sample(
    tokens: Array, lengths: list[int], groups: list[int], chunk_size: int
) -> ChunkSample:
    """Return the tokens padded to a chunk, with the length and the group of each fragment in them."""
    padded = np.pad(tokens, (0, chunk_size - len(tokens)))
    return {"input_ids": padded, "fragment_lens": lengths, "fragment_groups": groups}


def make_random_batch(vocabulary: int, rows: int, chunk_size: int, spans_per_row: int) -> Batch:
    """Return a batch of random tokens, in which each row has so many attention spans."""
    tokens = np.random.default_rng(0).integers(vocabulary, size=(rows, chunk_size))
    lengths = [len(span) for span in np.array_split(tokens[0], spans_per_row)]
    groups = list(range(spans_per_row))
    return Collator()([make_sample(row, lengths, groups, chunk_size) for row in tokens])
