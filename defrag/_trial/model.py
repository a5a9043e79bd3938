"""A small transformer that takes the collator's `position_ids` as its only word on attention.

A model of this size would hardly learn to use its context in so few tokens. Two things help it to
copy from the start: keys are mixed with the previous token's, and one head of each layer begins with
equal query and key weights.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .._support.arrays import IGNORED

Attend = Callable[[Tensor, Tensor, Tensor], Any]


class Shape(NamedTuple):
    width: int
    layers: int
    vocabulary: int

    @property
    def heads(self) -> int:
        return max(self.width // 64, 2)

    @property
    def inner_parameters(self) -> int:
        return 12 * self.layers * self.width**2

    @property
    def parameters(self) -> int:
        return self.inner_parameters + self.vocabulary * self.width


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.smear = nn.Parameter(torch.linspace(2, -2, heads))
        with torch.no_grad():
            queries, keys, _ = self.qkv.weight.view(3, heads, -1, width)
            keys[0] = queries[0].mul_(2)

    def forward(self, x: Tensor, angles: Tensor, follows: Tensor, attend: Attend) -> Any:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        k = k + (self.smear.sigmoid()[:, None] * follows).to(k.dtype) * (k.roll(1, 1) - k)
        q, k, v = (part.transpose(1, 2) for part in (_rotated(q, angles), _rotated(k, angles), v))
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.relu(self.up(self.before_mlp(x))).square())


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions on half of each head; the other half matches by content alone."""
    (cos, sin), (a, b, *rest) = angles.to(x.dtype), x.chunk(4, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, *rest], -1)


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.embedding.weight, std=shape.width**-0.5 / 2)
        self.layers = nn.ModuleList(Layer(shape.width, shape.heads) for _ in range(shape.layers))
        self.first, self.last = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)
        pairs = shape.width // shape.heads // 4
        self.frequencies = nn.Buffer(10_000 ** -(torch.arange(pairs) / pairs))

    def forward(self, input_ids: Tensor, position_ids: Tensor, labels: Tensor) -> Tensor:
        """The loss at each label, and 0 where there is none."""
        if input_ids.is_cpu:
            x, losses = self._hidden(input_ids, position_ids, _by_span(position_ids)), labels * 0.0
            trained = labels != IGNORED  # never a row's first token
            logits = functional.linear(x.roll(1, 1)[trained], self.embedding.weight)
            with torch.autocast("cpu", enabled=False):  # widening would take a sixth of a step
                found = functional.cross_entropy(logits, labels[trained], reduction="none")
            return losses.masked_scatter(trained, found.float())
        mask = _block_mask(position_ids)
        return torch.as_tensor(
            _compiled(Model._by_flex)(self, input_ids, position_ids, labels, mask)
        )

    def _by_flex(
        self, input_ids: Tensor, position_ids: Tensor, labels: Tensor, mask: Any
    ) -> Tensor:
        x = self._hidden(input_ids, position_ids, partial(flex_attention, block_mask=mask))
        logits = functional.linear(x.roll(1, 1), self.embedding.weight).flatten(0, 1)
        return functional.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)

    def _hidden(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Any:
        angles = position_ids[..., None, None] * self.frequencies
        context = (
            torch.stack([angles.cos(), angles.sin()]),
            position_ids[..., None, None] > 0,
            attend,
        )
        x = self.first(self.embedding(input_ids))
        for layer in self.layers:
            x = layer(x, *context)
        return self.last(x)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def _block_mask(position_ids: Tensor) -> Any:
    (rows, width), device = position_ids.shape, position_ids.device
    firsts = (torch.arange(width, device=device) - position_ids).int()

    def is_seen(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= firsts[row, query])

    return _compiled(create_block_mask)(is_seen, rows, None, width, width, device)


def _by_span(position_ids: Tensor) -> Attend:
    """A span at a time and in float32, which on a CPU takes a third of the time of a mask."""
    lengths = np.diff(np.flatnonzero(position_ids == 0), append=position_ids.numel()).tolist()

    def attend(*qkv: Any) -> Any:
        spans = (x.transpose(0, 1).flatten(1, 2)[None].float().split(lengths, 2) for x in qkv)
        with torch.autocast("cpu", enabled=False):
            causal = partial(functional.scaled_dot_product_attention, is_causal=True)
            whole: Any = torch.cat(list(map(causal, *spans)), 2)[0]
        return whole.unflatten(1, position_ids.shape).transpose(0, 1)

    return attend
