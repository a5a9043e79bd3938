"""Train one model on one plan, and score it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._documents.buffer import Buffer
from .._plan.plan import chunk_starts
from .._support.arrays import Array
from .._support.errors import checked
from ..training._collator import Collator
from .held_out import AFTER_EOS, CONTEXTS, Probe
from .model import Model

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
