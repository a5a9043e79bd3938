"""Pack, train and score one arm with one seed."""

import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import defrag
from defrag._evaluate.context_gain import copied_ngrams
from defrag._support.files import atomic
from defrag.training import PackedDataset

from .arms import Arm
from .data import CONTEXTS, EOS, Data
from .model import Model
from .presets import Preset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Only where the hardware has it: emulated, it is slower than float32.
BFLOAT16 = (
    torch.cuda.is_bf16_supported(including_emulation=False)
    if DEVICE == "cuda"
    else torch.cpu._is_avx512_bf16_supported()
)
_WARM_UP, _DECAY = 0.02, 0.5  # shares of the steps


def result(name: str, seed: int, data: Data, preset: Preset, folder: Path) -> dict[str, np.ndarray]:
    """From `folder`, if these chunks were trained on in this way before."""
    torch.set_num_threads(1)
    arm, size = Arm(name), preset.chunk_size
    with tempfile.TemporaryDirectory() as scratch:
        given = {"tokenizer": data.tokenizer, "eos": EOS, "seed": seed, "workers": 1}
        packed = defrag.pack(data.training, scratch, chunk_size=size, **given, **arm.options)
        files = json.loads((packed.path / "manifest.json").read_text())["files"]
        code = [
            Path(__file__).with_name(f"{part}.py").read_text() for part in ("arms", "model", "run")
        ]
        key = json.dumps(
            [name, seed, preset, code, files, data.held_out, data.contexts], sort_keys=True
        )
        path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.npz"
        if not path.exists():
            started = time.process_time()
            model, positions = train(arm, PackedDataset(packed), preset, seed)
            found = score(model, data) | {"positions": positions, "chunks": len(packed)}
            with atomic(path) as file:
                np.savez(file, **found, tokens=packed.report()["ledger"]["tokens_placed"])
            print(
                f"{name}, seed {seed}: trained in {time.process_time() - started:.0f} s",
                file=sys.stderr,
            )
    with np.load(path) as stored:
        return dict(stored)


def train(arm: Arm, chunks: PackedDataset, preset: Preset, seed: int) -> tuple[Model, np.ndarray]:
    """One pass, so every arm gets the same tokens. Also counts how often each position was trained."""
    torch.manual_seed(seed)
    model, rng = Model(preset).to(DEVICE), np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    loader = DataLoader(chunks, preset.chunks_a_step, collate_fn=list)
    positions = np.zeros(preset.chunk_size)
    for step, samples in enumerate(loader):
        progress = (step + 0.5) / len(loader)
        rate = preset.learning_rate * min(progress / _WARM_UP, 1, (1 - progress) / _DECAY)
        optimizer.param_groups[0]["lr"] = rate
        batch = arm.collate(samples, progress, rng)
        positions += np.bincount(
            batch["position_ids"][batch["labels"] >= 0], minlength=len(positions)
        )
        with torch.autocast(DEVICE, torch.bfloat16, BFLOAT16):
            losses = model(**{name: values.to(DEVICE) for name, values in batch.items()})
        (losses.sum() / (preset.chunks_a_step * preset.chunk_size)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, positions


@torch.no_grad()
def score(model: Model, data: Data) -> dict[str, np.ndarray]:
    """For each context and document: the loss in all, and on tokens that end a copied n-gram.

    A document's first token is never scored, since an arm that masks by document never predicts it.
    """
    found = {}
    for name in CONTEXTS:
        sums = []
        for before, own in zip(data.contexts[name], data.held_out, strict=True):
            ids = torch.tensor([before + own], device=DEVICE)
            places = torch.arange(ids.shape[1], device=DEVICE)[None]
            losses = model(ids, places, ids.masked_fill(places <= len(before), -100)).cpu().numpy()
            copied = copied_ngrams(np.array(before + own), len(own))[1:]
            sums.append((losses.sum(), losses[copied].sum()))
        found[name] = np.array(sums, float)
    return found
