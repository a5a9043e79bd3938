"""The small transformer of a trial, its training loop, and the choice of a size that fits the time.

The collator's `position_ids` alone tell the model its attention boundaries: they restart at 0 with
each segment (a document, a group or a whole chunk), and a token attends only to the earlier
tokens of its own segment.

A model of this size would hardly learn to use its context in so few tokens. Two things help it to
copy from the start: each key is mixed with the previous token's, and one head of each layer begins
with equal query and key weights.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from defrag.support.arrays import IGNORED_LABEL
from defrag.support.errors import check_value

#: A function from queries, keys and values to the attention's output. All four have the shape
#: [rows, heads, positions, head size].
AttentionFunction = Callable[[Tensor, Tensor, Tensor], Any]


class ModelShape(NamedTuple):
    """The dimensions of a transformer."""

    width: int
    layers: int
    vocabulary: int

    @property
    def heads(self) -> int:
        return max(self.width // 64, 2)

    @property
    def layer_parameters(self) -> int:
        """The number of parameters in all layers together, without the embedding."""
        return 12 * self.layers * self.width**2

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.vocabulary * self.width


#: The models that a trial chooses from, smallest first.
MODEL_SHAPES = [
    ModelShape(width=64, layers=2, vocabulary=2048),
    ModelShape(width=128, layers=3, vocabulary=4096),
    ModelShape(width=256, layers=4, vocabulary=8192),
    ModelShape(width=384, layers=6, vocabulary=8192),
    ModelShape(width=512, layers=8, vocabulary=16_384),
    ModelShape(width=768, layers=12, vocabulary=16_384),
]

# The learning rate rises over the first share of the steps, and falls to 0 over the last share.
_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.5
#: The peak learning rate is this number divided by the square root of the model's width.
_BASE_LEARNING_RATE = 0.05

#: A model is chosen only if it gets this many tokens for each parameter of its layers. A larger
#: one would be too undertrained to show anything.
_MIN_TOKENS_PER_PARAMETER = 3
#: Training reaches about this share of the FLOPS of a bare matrix product.
_TRAINING_EFFICIENCY = 0.2
#: A run has at least this many chunks, however little time is left.
_MIN_CHUNKS = 4
#: This share of the remaining time is planned for training.
_TRAINING_SHARE = 0.6
#: Scoring may take this share of the time of training.
SCORING_SHARE = 0.25


# The model


class TrialTransformer(nn.Module):
    """A decoder-only transformer with rotary positions, whose output layer is its embedding."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.embedding.weight, std=shape.width**-0.5 / 2)
        self.layers = nn.ModuleList(
            TransformerLayer(shape.width, shape.heads) for _ in range(shape.layers)
        )
        self.input_norm = nn.LayerNorm(shape.width)
        self.output_norm = nn.LayerNorm(shape.width)
        # Half of each head's dimensions are rotated, in pairs.
        rotary_pairs = shape.width // shape.heads // 4
        self.frequencies = nn.Buffer(10_000 ** -(torch.arange(rotary_pairs) / rotary_pairs))

    def forward(self, input_ids: Tensor, position_ids: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of predicting each label from the tokens before it, or 0 if it is ignored.

        All four tensors have the shape [rows, positions]. The labels are not shifted.
        """
        if input_ids.is_cpu:
            return self._compute_losses_on_cpu(input_ids, position_ids, labels)
        mask = _build_block_mask(position_ids)
        compute_losses = _compile(TrialTransformer._compute_losses_with_flex)
        return torch.as_tensor(compute_losses(self, input_ids, position_ids, labels, mask))

    def _compute_losses_on_cpu(
        self, input_ids: Tensor, position_ids: Tensor, labels: Tensor
    ) -> Tensor:
        """Do the work of `forward` a segment at a time, with logits only where there is a label."""
        hidden = self._run_layers(input_ids, position_ids, _make_segment_attention(position_ids))
        has_label = labels != IGNORED_LABEL
        # Rolling wraps around, which is harmless because a row's first token never has a label.
        logits = functional.linear(hidden.roll(1, dims=1)[has_label], self.embedding.weight)
        # Autocast would widen the logits to float32, which takes a sixth of a step.
        with torch.autocast("cpu", enabled=False):
            losses = functional.cross_entropy(logits, labels[has_label], reduction="none")
        return torch.zeros(labels.shape).masked_scatter(has_label, losses.float())

    def _compute_losses_with_flex(
        self, input_ids: Tensor, position_ids: Tensor, labels: Tensor, mask: BlockMask
    ) -> Tensor:
        """Do the work of `forward` with FlexAttention and fixed shapes, so that it can be compiled."""
        hidden = self._run_layers(input_ids, position_ids, partial(flex_attention, block_mask=mask))
        logits = functional.linear(hidden.roll(1, dims=1), self.embedding.weight)
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels)

    def _run_layers(
        self, input_ids: Tensor, position_ids: Tensor, attend: AttentionFunction
    ) -> Any:
        """Return the final hidden states, in a tensor of shape [rows, positions, width]."""
        positions = position_ids[..., None, None]  # to broadcast over heads and their dimensions
        angles = positions * self.frequencies
        cos_and_sin = torch.stack([angles.cos(), angles.sin()])
        has_previous = positions > 0
        hidden = self.input_norm(self.embedding(input_ids))
        for layer in self.layers:
            hidden = layer(hidden, cos_and_sin, has_previous, attend)
        return self.output_norm(hidden)


class TransformerLayer(nn.Module):
    """A pre-norm block of attention with smeared keys, and an MLP with a squared ReLU."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width, bias=False)
        self.mlp_up = nn.Linear(width, 4 * width, bias=False)
        self.mlp_down = nn.Linear(4 * width, width, bias=False)
        #: For each head, the logit of the share that a key takes from the previous token's key.
        self.smear = nn.Parameter(torch.linspace(2, -2, heads))
        # With equal query and key weights and mostly the previous token's key, the first head starts
        # as an induction head: it looks at what followed earlier occurrences of the current token.
        with torch.no_grad():
            query_weights, key_weights, _ = self.qkv.weight.view(3, heads, -1, width)
            query_weights[0].mul_(2)
            key_weights[0] = query_weights[0]

    def forward(
        self, hidden: Tensor, cos_and_sin: Tensor, has_previous: Tensor, attend: AttentionFunction
    ) -> Any:
        """Return the next hidden states, which have the shape [rows, positions, width].

        `cos_and_sin` holds the rotary angles' cosines and sines. `has_previous` is false at the first
        token of a segment, whose key must not be mixed with one from another segment.
        """
        projected = self.qkv(self.attention_norm(hidden))
        queries, keys, values = projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        previous_share = (self.smear.sigmoid()[:, None] * has_previous).to(keys.dtype)
        keys = keys + previous_share * (keys.roll(1, dims=1) - keys)
        queries = _rotate(queries, cos_and_sin)
        keys = _rotate(keys, cos_and_sin)
        attended = attend(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2))
        hidden = hidden + self.attention_output(attended.transpose(1, 2).flatten(2))

        activations = functional.relu(self.mlp_up(self.mlp_norm(hidden))).square()
        return hidden + self.mlp_down(activations)


def _rotate(vectors: Tensor, cos_and_sin: Tensor) -> Tensor:
    """Apply rotary positions to half of each head. The other half matches by content alone."""
    cos, sin = cos_and_sin.to(vectors.dtype)
    first, second, *unrotated = vectors.chunk(4, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos, *unrotated], dim=-1)


def _make_segment_attention(position_ids: Tensor) -> AttentionFunction:
    """Return a causal attention that handles one segment at a time, in float32.

    On a CPU, that takes a third of the time of attending over whole rows with a mask.
    """
    segment_starts = np.flatnonzero(position_ids == 0)
    segment_lengths = np.diff(segment_starts, append=position_ids.numel()).tolist()

    def split_into_segments(tensor: Any) -> Any:
        """Return a tensor of shape [1, heads, its length, head size] for each segment."""
        rows_end_to_end = tensor.transpose(0, 1).flatten(1, 2)[None]
        return rows_end_to_end.float().split(segment_lengths, dim=2)

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Any:
        with torch.autocast("cpu", enabled=False):
            segments = [split_into_segments(tensor) for tensor in (queries, keys, values)]
            outputs = [
                functional.scaled_dot_product_attention(query, key, value, is_causal=True)
                for query, key, value in zip(*segments, strict=True)
            ]
            rows_end_to_end: Any = torch.cat(outputs, dim=2)[0]
        return rows_end_to_end.unflatten(1, position_ids.shape).transpose(0, 1)

    return attend


def _build_block_mask(position_ids: Tensor) -> Any:
    """Return the FlexAttention mask that lets each token see its own segment, up to itself."""
    rows, length = position_ids.shape
    device = position_ids.device
    segment_starts = (torch.arange(length, device=device) - position_ids).int()

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= segment_starts[row, query])

    return _compile(create_block_mask)(is_visible, rows, None, length, length, device)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


# Training


def choose_device(name: str | None) -> str:
    """Check that the named device exists. Without a name, return "cuda" if possible, or "cpu"."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    choices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    return str(check_value("device", name or choices[0], kind=str, choices=choices))


def train(
    model: TrialTransformer, batches: Iterable[Mapping[str, Tensor]], step_count: int, device: str
) -> None:
    """Take one step on each of the `step_count` batches, with a trapezoidal learning rate."""
    optimizer = _make_optimizer(model)
    peak_rate = _BASE_LEARNING_RATE / model.embedding.embedding_dim**0.5
    for step, batch in enumerate(batches):
        share_done = (step + 0.5) / step_count
        share_of_peak = min(share_done / _WARM_UP_SHARE, 1, (1 - share_done) / _DECAY_SHARE)
        optimizer.param_groups[0]["lr"] = peak_rate * share_of_peak
        _take_step(model, optimizer, batch, device)


def compute_losses(model: TrialTransformer, batch: Mapping[str, Tensor], device: str) -> Tensor:
    """Move a collated batch to the device, and return the model's loss at each of its positions."""
    names = ("input_ids", "position_ids", "labels")
    tensors = [batch[name].as_subclass(Tensor) for name in names]
    if device != "cpu":
        # The copy does not block, so that the next batch is made while the device works.
        tensors = [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
    with _autocast(device):
        return torch.as_tensor(model(*tensors))


def _make_optimizer(model: TrialTransformer) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)


def _take_step(
    model: TrialTransformer,
    optimizer: torch.optim.Optimizer,
    batch: Mapping[str, Tensor],
    device: str,
) -> None:
    """Update the model once, with the clipped gradient of its mean loss on the batch."""
    compute_losses(model, batch, device).mean().backward()  # type: ignore[no-untyped-call]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _autocast(device: str) -> torch.autocast:
    """Return a context that uses bfloat16 if the hardware has it. Emulated, it is slower than float32."""
    if device == "cpu":
        return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16)


# Choosing the size of a run


class RunSize(NamedTuple):
    """The model and the amount of training that every run of a trial gets."""

    shape: ModelShape
    chunks_per_step: int
    #: The tokens that one run has the time to train on. The corpus may have fewer.
    tokens: int
    #: The measured speed of training.
    tokens_per_second: float


def choose_run_size(
    device: str, chunk_size: int, available_tokens: int, run_count: int, deadline: float
) -> RunSize:
    """Choose the largest model that gets enough tokens if `run_count` runs must end by the deadline.

    The model is chosen by a speed that is estimated from a matrix product. Its real speed is then
    measured, and gives the number of tokens. The `deadline` is a value of `time.monotonic()`.
    """
    flops = _TRAINING_EFFICIENCY * _measure_flops(device)

    def count_affordable_tokens(tokens_per_second: float) -> int:
        seconds_per_run = _TRAINING_SHARE * (deadline - time.monotonic()) / run_count
        return max(int(seconds_per_run * tokens_per_second), _MIN_CHUNKS * chunk_size)

    def estimate_tokens(shape: ModelShape) -> int:
        attention_operations = 6 * shape.layers * shape.width * chunk_size
        operations_per_token = 6 * shape.parameters + attention_operations
        return min(available_tokens, count_affordable_tokens(flops / operations_per_token))

    shape = MODEL_SHAPES[0]
    for larger in MODEL_SHAPES[1:]:
        if estimate_tokens(larger) >= _MIN_TOKENS_PER_PARAMETER * larger.layer_parameters:
            shape = larger

    # Related chunks need large steps, to have many subjects in each; a short run needs many steps.
    tokens_per_step = 5 * math.sqrt(estimate_tokens(shape))
    if device != "cpu":
        activation_bytes_per_token = 64 * shape.layers * shape.width + 16 * shape.vocabulary
        free_bytes, _ = torch.cuda.mem_get_info(device)
        tokens_per_step = min(tokens_per_step, free_bytes / activation_bytes_per_token)
    chunks_per_step = max(round(tokens_per_step / chunk_size), 1)
    speed = _measure_tokens_per_second(shape, chunks_per_step, chunk_size, device)
    return RunSize(shape, chunks_per_step, count_affordable_tokens(speed), speed)


def _measure_flops(device: str) -> float:
    """Return the floating-point operations per second that the device reaches in a matrix product."""
    size = 512 if device == "cpu" else 4096
    matrix = torch.randn(size, size, device=device)
    with _autocast(device):
        return 2 * size**3 / _measure_seconds(lambda: matrix @ matrix, device)


def _measure_tokens_per_second(
    shape: ModelShape, chunks_per_step: int, chunk_size: int, device: str
) -> float:
    """Time training on random tokens, with attention across whole chunks, which is the slowest."""
    model = TrialTransformer(shape).to(device)
    optimizer = _make_optimizer(model)
    input_ids = torch.randint(shape.vocabulary, (chunks_per_step, chunk_size))
    position_ids = torch.arange(chunk_size).repeat(chunks_per_step, 1)
    batch = {"input_ids": input_ids, "position_ids": position_ids, "labels": input_ids.clone()}
    seconds = _measure_seconds(lambda: _take_step(model, optimizer, batch, device), device)
    return input_ids.numel() / seconds


def _measure_seconds(work: Callable[[], object], device: str) -> float:
    """Return the mean time of a call, over about a second. A first call, which may compile, is not timed."""
    work()
    started = time.monotonic()
    calls = 0
    while calls == 0 or time.monotonic() < started + 1:
        work()
        calls += 1
        torch.zeros(1, device=device).item()  # waits until the device has finished
    return (time.monotonic() - started) / calls
