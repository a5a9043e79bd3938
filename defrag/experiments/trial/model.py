"""A small transformer that takes the collator's `position_ids` as its only word on attention.

A model of this size would hardly learn to use its context in so few tokens. Two things help it to
copy from the start: keys are mixed with the previous token's, and one head of each layer begins with
equal query and key weights.

Train one model on one plan, and score it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from defrag.documents.buffer import Buffer
from defrag.experiments.trial.data import AFTER_EOS, CONTEXTS, Probe
from defrag.plan.spans import chunk_starts
from defrag.support.arrays import IGNORED, Array
from defrag.support.errors import checked
from defrag.training.collator import Collator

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


Sample = dict[str, Any]
_WARM_UP, _DECAY = 0.05, 0.5  # shares of the steps
_RATE = 0.05  # over the root of the width


def chosen_device(name: str | None) -> str:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    choices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    return str(checked("device", name or choices[0], kind=str, choices=choices))


def autocast(device: str) -> torch.autocast:
    """bfloat16, where the hardware has it: emulated, it is slower than float32."""
    if device == "cpu":
        return torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported())
    has_it = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda", torch.bfloat16, has_it)


def optimizer_of(model: Model) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)


def _losses(model: Model, batch: Mapping[str, Tensor], device: str) -> Tensor:
    names = "input_ids", "position_ids", "labels"
    given = (batch[name].as_subclass(Tensor) for name in names)
    if device != "cpu":  # so that the next batch is made while the device works
        given = (own.pin_memory().to(device, non_blocking=True) for own in given)
    with autocast(device):
        return torch.as_tensor(model(*given))


def learn(model: Model, optimizer: Any, batch: Mapping[str, Tensor], device: str) -> None:
    _losses(model, batch, device).mean().backward()  # type: ignore[no-untyped-call]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(model: Model, batches: Iterable[Mapping[str, Tensor]], steps: int, device: str) -> None:
    optimizer, peak = optimizer_of(model), _RATE / model.embedding.embedding_dim**0.5
    for step, batch in enumerate(batches):
        done = (step + 0.5) / steps
        optimizer.param_groups[0]["lr"] = peak * min(done / _WARM_UP, 1, (1 - done) / _DECAY)
        learn(model, optimizer, batch, device)


def steps_of(plan: Array, corpus: Buffer, rows: int, size: int) -> Iterator[list[Sample]]:
    """The samples of each step, as a packed folder of this plan would give them."""
    starts = chunk_starts(plan)
    for first in range(0, len(starts) - 1, rows):
        chunks = (plan[a:b] for a, b in pairwise(starts[first : first + rows + 1]))
        samples = []
        for own in chunks:
            tokens = corpus.gather(own["doc"], own["start"], own["length"])
            samples.append(_sample(tokens, own["length"].tolist(), own["group"].tolist(), size))
        yield _filled(samples, rows, size)


def _sample(tokens: Array, lengths: list[int], groups: list[int], size: int) -> Sample:
    padded = np.pad(tokens, (0, size - len(tokens)))
    return {"input_ids": padded, "fragment_lens": lengths, "fragment_groups": groups}


def _filled(samples: list[Sample], rows: int, size: int) -> list[Sample]:
    """A compiled model takes one shape."""
    return samples + [_sample(np.zeros(0, int), [], [], size)] * (rows - len(samples))


def score(model: Model, probes: Sequence[Probe], rows: int, size: int, device: str) -> Array:
    """For each context and pair, the summed loss and the tokens.

    A text's first token is never scored, since an arm that masks by document never predicts it.
    """
    names, chunks = [*CONTEXTS, AFTER_EOS], _in_chunks(probes, size)
    found, collator = np.zeros((len(names), probes[-1].pair + 1, 2)), Collator(attention="document")
    for some in (chunks[first : first + rows] for first in range(0, len(chunks), rows)):
        batch = collator(_filled([_sample_of(chunk, size) for chunk in some], rows, size))
        with torch.set_grad_enabled(device != "cpu"):  # or it would be compiled a second time
            losses = _losses(model, batch, device).detach().cpu().numpy()
        for row, chunk in zip(losses, some, strict=False):
            ends = np.cumsum([len(probe.before) + len(probe.scored) for probe in chunk])
            for probe, end in zip(chunk, ends, strict=True):
                own = row[end - len(probe.scored) + 1 : end]
                found[names.index(probe.context), probe.pair] += own.sum(), len(own)
    return found


def _in_chunks(probes: Sequence[Probe], size: int) -> list[list[Probe]]:
    chunks, room = list[list[Probe]](), 0
    for probe in sorted(probes, key=lambda own: len(own.before) + len(own.scored)):
        if (length := len(probe.before) + len(probe.scored)) > room:
            chunks.append([])
            room = size
        chunks[-1].append(probe)
        room -= length
    return chunks


def _sample_of(probes: list[Probe], size: int) -> Sample:
    parts = [part for probe in probes for part in (probe.before, probe.scored)]
    lengths = [len(probe.before) + len(probe.scored) for probe in probes]
    targets = (np.arange(len(parts)) % 2 == 1).repeat(list(map(len, parts)))
    return _sample(np.concatenate(parts), lengths, [], size) | {"targets": targets}
