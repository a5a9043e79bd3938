"""The small transformer that a trial trains from scratch.

The collator's `position_ids` alone tell the model its attention boundaries: they restart at 0 with
each segment (a document, a group or a whole chunk), and a token attends only to the earlier
tokens of its own segment.

A model of this size would hardly learn to use its context in so few tokens. Two things help it to
copy from the start: each key is mixed with the previous token's, and one head of each layer begins
with equal query and key weights.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from defrag.support.arrays import IGNORED_LABEL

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


class TrialTransformer(nn.Module):
    """A decoder-only transformer with rotary positions, whose output layer is its embedding.

    With `flex_rows`, it is compiled with FlexAttention for batches of at most so many rows.
    """

    def __init__(self, shape: ModelShape, flex_rows: int | None = None) -> None:
        super().__init__()
        self.flex_rows = flex_rows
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

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the loss of predicting each label from the tokens before it, or 0 if it is ignored.

        The `batch` is one of `Collator`. The result has the shape of its labels.
        """
        input_ids = batch["input_ids"]
        position_ids = batch["position_ids"]
        labels = batch["labels"]
        if self.flex_rows is None:
            return self._compute_losses_with_sdpa(input_ids, position_ids, labels)

        # A compiled model takes only one shape, so a smaller batch gets rows without labels.
        row_count = len(labels)
        more_rows = (0, 0, 0, self.flex_rows - row_count)
        input_ids = functional.pad(input_ids, more_rows)
        position_ids = functional.pad(position_ids, more_rows)
        labels = functional.pad(labels, more_rows, value=IGNORED_LABEL)
        mask = _build_block_mask(position_ids)
        compute_losses = _compile(TrialTransformer._compute_losses_with_flex)
        losses: Tensor = compute_losses(self, input_ids, position_ids, labels, mask)
        return losses[:row_count]

    def _compute_losses_with_sdpa(
        self, input_ids: Tensor, position_ids: Tensor, labels: Tensor
    ) -> Tensor:
        """Do the work of `forward` a segment at a time, with logits only where there is a label."""
        hidden = self._run_layers(input_ids, position_ids, _make_segment_attention(position_ids))
        has_label = labels != IGNORED_LABEL
        # Rolling wraps around, which is harmless because a row's first token never has a label.
        logits = functional.linear(hidden.roll(1, dims=1)[has_label], self.embedding.weight)
        # Autocast on a CPU would widen the logits to float32, which takes a sixth of a step.
        with torch.autocast("cpu", enabled=False):
            losses = functional.cross_entropy(logits, labels[has_label], reduction="none")
        return torch.zeros_like(labels, dtype=torch.float32).masked_scatter(
            has_label, losses.float()
        )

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
        # Compiled FlexAttention has given wrong results for values that are a strided view.
        values = values.transpose(1, 2).contiguous()
        attended = attend(queries.transpose(1, 2), keys.transpose(1, 2), values)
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
    segment_starts = np.flatnonzero(position_ids.cpu() == 0)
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
