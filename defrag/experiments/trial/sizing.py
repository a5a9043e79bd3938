"""Choose the size of a trial's runs: the model, the optimizer step and the number of tokens."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from defrag.experiments.trial.trainees import FromScratch, Pretrained, Trainee, choose_attention
from defrag.experiments.trial.training import (
    autocast,
    make_optimizer,
    make_random_batch,
    take_step,
)
from defrag.experiments.trial.transformer import MODEL_SHAPES, ModelShape

#: Training reaches about this share of the FLOPS of a bare matrix product.
_TRAINING_EFFICIENCY = 0.2
#: A run has at least this many chunks, however little time is left.
_MIN_CHUNKS = 4
#: This share of the remaining time is planned for training.
_TRAINING_SHARE = 0.6
#: Scoring may take this share of the time of training.
SCORING_SHARE = 0.25
#: On a CPU, a batch's activations may take this much memory. Larger batches are no faster there.
_CPU_ACTIVATION_BYTES = 1 << 29
#: A parameter needs so many bytes for itself, its gradient and the optimizer's two moments.
_BYTES_PER_PARAMETER = 16
#: The step that is timed has at most this many batches, which is enough to outweigh the optimizer.
_MAX_TIMED_BATCHES = 4


class Clock:
    """The time that is left of a trial's minutes."""

    def __init__(self, minutes: float) -> None:
        self._deadline = time.monotonic() + 60 * minutes

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time of work that is done only once, such as downloading or compiling."""
        started = time.monotonic()
        yield
        self._deadline += time.monotonic() - started


@dataclass(frozen=True)
class SizeRequest:
    """What the size of the runs follows from, beside the time."""

    chunk_size: int
    device: str
    #: The number of runs that must share the time.
    run_count: int
    #: The tokens that the sample of the corpus has, counted once for each epoch.
    available_tokens: int
    #: The user's --tokens and --step-tokens, each None if it is left to the trial.
    tokens: int | None
    step_tokens: int | None


class RunSize(NamedTuple):
    """The model and the amount of training that every run of a trial gets."""

    shape: ModelShape
    chunks_per_step: int
    chunks_per_batch: int
    #: The tokens that one run is to train on, over all its epochs. The corpus may have fewer.
    tokens: int
    #: The measured speed of training.
    tokens_per_second: float


def choose_run_size(request: SizeRequest, pretrained: Pretrained | None, clock: Clock) -> RunSize:
    """Return a size at which all runs can end in time.

    Unless the model is `pretrained`, it is the largest that gets enough tokens, by a speed that is
    estimated from a matrix product. Its real speed is then measured, and gives the number of tokens.
    """
    chunk_size = request.chunk_size
    flops = _TRAINING_EFFICIENCY * _measure_flops(request.device)

    def count_tokens(tokens_per_second: float) -> int:
        seconds_per_run = _TRAINING_SHARE * clock.seconds_left / request.run_count
        tokens = request.tokens or int(seconds_per_run * tokens_per_second)
        return max(tokens, _MIN_CHUNKS * chunk_size)

    def estimate_tokens(shape: ModelShape) -> int:
        attention_operations = 6 * shape.layers * shape.width * chunk_size
        operations_per_token = 6 * shape.parameters + attention_operations
        return min(request.available_tokens, count_tokens(flops / operations_per_token))

    if pretrained:
        shape = pretrained.shape
    else:
        shape = MODEL_SHAPES[0]
        for larger in MODEL_SHAPES[1:]:
            if estimate_tokens(larger) >= FromScratch(larger).min_tokens:
                shape = larger

    # Related chunks need large steps, to have many subjects in each; a short run needs many steps.
    step_tokens = request.step_tokens or 5 * math.sqrt(estimate_tokens(shape))
    chunks_per_step = max(round(step_tokens / chunk_size), 1)
    batches_per_step = math.ceil(chunks_per_step / _count_chunks_in_memory(shape, request))
    chunks_per_batch = math.ceil(chunks_per_step / batches_per_step)

    with clock.paused():
        trainee = pretrained or choose_attention(
            shape, chunks_per_batch, chunk_size, request.device
        )
    speed = _measure_tokens_per_second(trainee, chunks_per_batch, batches_per_step, request, clock)
    return RunSize(shape, chunks_per_step, chunks_per_batch, count_tokens(speed), speed)


def count_scored_chunks(size: RunSize, chunk_size: int) -> float:
    """Return how many chunks of probes can be scored in the time that a run has for that."""
    # Scoring needs no gradients, which take two thirds of the time, and few of the logits.
    speedup = 3 * size.shape.parameters / size.shape.layer_parameters
    return SCORING_SHARE * speedup * size.tokens / chunk_size


def _count_chunks_in_memory(shape: ModelShape, request: SizeRequest) -> int:
    """Return how many chunks a batch may have, so that its activations fit in the device's memory."""
    free_bytes = _CPU_ACTIVATION_BYTES
    if request.device != "cpu":
        free_bytes, _ = torch.cuda.mem_get_info(request.device)
        free_bytes -= _BYTES_PER_PARAMETER * shape.parameters
    bytes_per_token = 64 * shape.layers * shape.width + 16 * shape.vocabulary
    return max(free_bytes // (bytes_per_token * request.chunk_size), 1)


def _measure_flops(device: str) -> float:
    """Return the floating-point operations per second that the device reaches in a matrix product."""
    size = 512 if device == "cpu" else 4096
    matrix = torch.randn(size, size, device=device)
    with autocast(device):
        torch.matmul(matrix, matrix)  # The first call is slower than the others.
        return 2 * size**3 / _measure_seconds(lambda: matrix @ matrix, device)


def _measure_tokens_per_second(
    trainee: Trainee, rows: int, batches_per_step: int, request: SizeRequest, clock: Clock
) -> float:
    """Time training on random tokens, with attention across whole chunks, which is the slowest."""
    model = trainee.build_model(0).to(request.device)
    optimizer = make_optimizer(model)
    batch = make_random_batch(trainee.shape.vocabulary, rows, request.chunk_size, spans_per_row=1)
    batches = [batch] * min(batches_per_step, _MAX_TIMED_BATCHES)
    tokens = len(batches) * rows * request.chunk_size

    def take_one_step() -> None:
        take_step(model, optimizer, batches, tokens, request.device)

    with clock.paused():  # The first step compiles the computation of the gradients.
        take_one_step()
    return tokens / _measure_seconds(take_one_step, request.device)


def _measure_seconds(work: Callable[[], object], device: str) -> float:
    """Return the mean time of a call, over about a second."""
    started = time.monotonic()
    calls = 0
    while calls == 0 or time.monotonic() < started + 1:
        work()
        calls += 1
        torch.zeros(1, device=device).item()  # waits until the device has finished
    return (time.monotonic() - started) / calls
