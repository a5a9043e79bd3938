"""A small transformer that takes the collator's `position_ids` as its only word on attention.

A model of this size would hardly learn to use its context in so few tokens. Two things help it to
copy from the start: keys are mixed with the previous token's, and one head of each layer begins with
equal query and key weights.
"""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .presets import Preset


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

    def forward(self, x, rotation, follows, attend):
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        k = k + (self.smear.sigmoid()[:, None] * follows).to(k.dtype) * (k.roll(1, 1) - k)
        q, k, v = (
            part.transpose(1, 2) for part in (_rotated(q, rotation), _rotated(k, rotation), v)
        )
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.relu(self.up(self.before_mlp(x))).square())


def _rotated(x, rotation):
    """Rotary positions on half of each head; the other half matches by content alone."""
    (cos, sin), (a, b, *rest) = (part.to(x.dtype) for part in rotation), x.chunk(4, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, *rest], -1)


def by_mask(position_ids):
    places = torch.arange(position_ids.shape[1], device=position_ids.device)
    mask = (places <= places[:, None]) & (places >= (places - position_ids)[:, None, :, None])
    return partial(functional.scaled_dot_product_attention, attn_mask=mask)


def by_span(position_ids):
    """The same a span at a time and in float32, which on a CPU takes a third of the time."""
    lengths = np.diff(np.flatnonzero(position_ids == 0), append=position_ids.numel()).tolist()

    @torch.autocast("cpu", enabled=False)
    def attend(*qkv):
        spans = (x.transpose(0, 1).flatten(1, 2)[None].float().split(lengths, 2) for x in qkv)
        causal = partial(functional.scaled_dot_product_attention, is_causal=True)
        return (
            torch.cat(list(map(causal, *spans)), 2)[0]
            .unflatten(1, position_ids.shape)
            .transpose(0, 1)
        )

    return attend


class Model(nn.Module):
    def __init__(self, preset: Preset) -> None:
        super().__init__()
        self.embedding = nn.Embedding(preset.vocabulary, preset.width)
        nn.init.normal_(self.embedding.weight, std=preset.width**-0.5 / 2)
        self.layers = nn.ModuleList(Layer(preset.width, preset.heads) for _ in range(preset.layers))
        self.first, self.last = nn.LayerNorm(preset.width), nn.LayerNorm(preset.width)
        pairs = preset.width // preset.heads // 4
        self.register_buffer("frequencies", 1000 ** -(torch.arange(pairs) / pairs))

    def forward(self, input_ids, position_ids, labels):
        """The loss of each token whose label is not -100, in the order of the rows."""
        attend = (by_span if input_ids.is_cpu else by_mask)(position_ids)
        angles = position_ids[..., None, None] * self.frequencies
        context = (angles.cos(), angles.sin()), position_ids[..., None, None] > 0, attend
        x, trained = self.first(self.embedding(input_ids)), labels[:, 1:] != -100
        for layer in self.layers:
            x = layer(x, *context)
        logits = functional.linear(self.last(x[:, :-1][trained]), self.embedding.weight)
        # On a CPU, widening the logits would take a sixth of a step.
        with torch.autocast("cpu", enabled=False):
            return functional.cross_entropy(
                logits, labels[:, 1:][trained], reduction="none"
            ).float()
