"""Score a trained model on the probes, which are the held-out texts in each of their contexts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from defrag.experiments.trial.held_out import AFTER_EOS, CONTEXTS, Probe
from defrag.experiments.trial.training import ChunkSample, compute_losses, make_sample
from defrag.support.arrays import Array
from defrag.training.collator import Collator


def score_probes(
    model: nn.Module, probes: Sequence[Probe], batch_size: int, chunk_size: int, device: str
) -> Array:
    """Return the summed loss and the number of scored tokens, for each context and held-out pair.

    The result has the shape [contexts, pairs, 2], and its contexts are `CONTEXTS` and then
    `AFTER_EOS`. A text's first token is never scored, since an arm that masks by document never
    learns to predict it.
    """
    contexts = [*CONTEXTS, AFTER_EOS]
    scores = np.zeros((len(contexts), count_pairs(probes), 2))
    # Each probe is passed as one document, so the probes in a chunk cannot see each other.
    collator = Collator(attention="document")
    chunks = _pack_probes(probes, chunk_size)
    for first_chunk in range(0, len(chunks), batch_size):
        batch_chunks = chunks[first_chunk : first_chunk + batch_size]
        samples = [_make_probe_sample(chunk, chunk_size) for chunk in batch_chunks]
        batch = collator(samples)
        # Switching gradients off would compile a compiled model a second time.
        with torch.set_grad_enabled(getattr(model, "flex_rows", None) is not None):
            losses = compute_losses(model, batch, device).detach().cpu().numpy()
        for row, chunk in enumerate(batch_chunks):
            end = 0
            for probe in chunk:
                end += probe.length
                text_losses = losses[row, end - len(probe.scored) + 1 : end]
                context = contexts.index(probe.context)
                scores[context, probe.pair] += (text_losses.sum(), len(text_losses))
    return scores


def count_pairs(probes: Sequence[Probe]) -> int:
    """Return the number of held-out pairs, given their probes in the order of the pairs."""
    return probes[-1].pair + 1


def _pack_probes(probes: Sequence[Probe], chunk_size: int) -> list[list[Probe]]:
    """Put the probes into chunks, shortest first, and start a new chunk when one does not fit."""
    chunks: list[list[Probe]] = []
    free_space = 0
    for probe in sorted(probes, key=lambda probe: probe.length):
        if probe.length > free_space:
            chunks.append([])
            free_space = chunk_size
        chunks[-1].append(probe)
        free_space -= probe.length
    return chunks


def _make_probe_sample(probes: list[Probe], chunk_size: int) -> ChunkSample:
    """Return a chunk with one fragment for each probe, in which only the scored tokens are targets."""
    tokens = []
    is_target = []
    for probe in probes:
        tokens += [probe.before, probe.scored]
        is_target.append(np.arange(probe.length) >= len(probe.before))
    lengths = [probe.length for probe in probes]
    sample = make_sample(np.concatenate(tokens), lengths, [], chunk_size)
    sample["targets"] = np.concatenate(is_target)
    return sample
