"""How large a model and how many tokens a run can have, on this device and in this time."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from defrag.experiments.trial.model import Model, Shape, autocast, learn, optimizer_of

SHAPES = [
    Shape(64, 2, 2048), Shape(128, 3, 4096), Shape(256, 4, 8192), Shape(384, 6, 8192),
    Shape(512, 8, 16_384), Shape(768, 12, 16_384),
]  # fmt: skip
_TOKENS_A_PARAMETER = 3  # so that no model is chosen that its data cannot feed
_EFFICIENCY = 0.2  # of training, against a bare matrix product
_FEWEST_STEPS = 4
# Of the time left, this much is planned for training, and a quarter of that for scoring.
_TRAINING_SHARE, SCORING_SHARE = 0.6, 0.25


class Size(NamedTuple):
    shape: Shape
    chunks_a_step: int
    #: For each run. The corpus may have fewer.
    tokens: int
    tokens_a_second: float


def choose_size(device: str, chunk_size: int, available: int, runs: int, deadline: float) -> Size:
    def affordable(tokens_a_second: float) -> int:
        seconds = _TRAINING_SHARE * (deadline - time.monotonic()) / runs
        return max(int(seconds * tokens_a_second), _FEWEST_STEPS * chunk_size)

    def guess(shape: Shape) -> int:
        attending = 6 * shape.layers * shape.width * chunk_size
        return min(available, affordable(operations / (6 * shape.parameters + attending)))

    operations = _EFFICIENCY * _operations_a_second(device)
    fed = [own for own in SHAPES if guess(own) >= _TOKENS_A_PARAMETER * own.inner_parameters]
    shape = fed[-1] if fed else SHAPES[0]
    # Related chunks need large steps, to have many subjects in each; a short run needs many steps.
    step = 5 * math.sqrt(guess(shape))
    if device != "cpu":
        activations = 64 * shape.layers * shape.width + 16 * shape.vocabulary  # bytes a token
        step = min(step, torch.cuda.mem_get_info(device)[0] / activations)
    rows = max(round(step / chunk_size), 1)
    speed = _tokens_a_second(shape, (rows, chunk_size), device)
    return Size(shape, rows, affordable(speed), speed)


def _operations_a_second(device: str) -> float:
    side = 512 if device == "cpu" else 4096
    matrix = torch.randn(side, side, device=device)
    with autocast(device):
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, device)


def _tokens_a_second(shape: Shape, batch_shape: tuple[int, int], device: str) -> float:
    """With attention across whole chunks, which is the slowest."""
    optimizer = optimizer_of(model := Model(shape).to(device))
    ids = torch.randint(shape.vocabulary, batch_shape)
    places = torch.arange(batch_shape[1]).repeat(batch_shape[0], 1)
    batch = {"input_ids": ids, "position_ids": places, "labels": ids.clone()}
    return ids.numel() / _seconds(lambda: learn(model, optimizer, batch, device), device)


def _seconds(work: Callable[[], object], device: str) -> float:
    """The mean over about a second, after a first call that may compile."""
    work()
    started, calls = time.monotonic(), 0
    while not calls or time.monotonic() < started + 1:
        work()
        calls += 1
        torch.zeros(1, device=device).item()  # waits for the device
    return (time.monotonic() - started) / calls
