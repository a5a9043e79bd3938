"""The arms of a trial, and their runs, each of which is stored as soon as it ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash

from defrag._version import __version__
from defrag.documents.buffer import Buffer
from defrag.experiments.trial.data import Probe
from defrag.experiments.trial.model import Model, Sample, score, steps_of, train
from defrag.experiments.trial.sizing import Size
from defrag.options import Attention, Settings
from defrag.plan.planner import STRATEGIES, Packer
from defrag.plan.spans import chunk_count
from defrag.support.arrays import Array
from defrag.support.errors import with_progress
from defrag.support.files import digest_of, is_sound, load_array, save_array
from defrag.training.collator import Collator
from defrag.training.window import GrowingWindow

RAMP = 0.64  # of the steps, as in SkyLadder
_START = 32


@dataclass(frozen=True)
class Arm:
    settings: Settings
    attention: Attention
    window: bool
    is_control: bool = False

    @property
    def name(self) -> str:
        name = f"{self.settings.options['strategy']}, {self.attention}"
        return f"{name}, window" if self.window else name

    def batches(self, steps: Iterator[list[Sample]], count: int) -> Iterator[dict[str, Any]]:
        size = self.settings.chunk_size
        window = GrowingWindow(min(_START, size), end=size, steps=max(int(RAMP * count), 1))
        for step, samples in enumerate(steps):
            now = window.at(step) if self.window else None
            yield Collator(attention=self.attention, kernel_inputs=False, window=now)(samples)


def arms_of(settings: Settings, attention: Sequence[Attention]) -> list[Arm]:
    """The controls, each without and with the window, and then the user's packing with it."""

    def control(strategy: str) -> Settings:
        lacking = STRATEGIES[strategy].lacks(exact=False)
        return settings.but(strategy=strategy, exact=False).without(lacking)

    controls: dict[str, Attention] = {"random": "chunk", "best-fit": "document"}
    found = [Arm(control(s), a, on, True) for s, a in controls.items() for on in (False, True)]
    own = (Arm(settings, mode, True) for mode in dict.fromkeys(attention))
    return found + [arm for arm in own if all(arm.name != other.name for other in found)]


@dataclass
class Bench:
    """What all runs share."""

    corpus: Buffer
    probes: list[Probe]
    size: Size
    device: str
    folder: Path
    threads: int
    #: Runs that were not found in the folder.
    trained: int = 0
    _plans: dict[str, Array] = field(default_factory=dict)

    def run(self, arm: Arm, seed: int, progress: bool) -> Array:
        """Its scores, from the folder if the same tokens have been trained on in the same way."""
        settings = arm.settings.but(seed=arm.settings.options["seed"] + seed)
        if (key := repr(settings)) not in self._plans:
            self._plans[key] = Packer(settings).plan_all(self.corpus, self.threads)
        plan, rows = self._plans[key], self.size.chunks_a_step
        content = xxhash.xxh3_128(plan.tobytes())
        for tokens in (
            self.corpus.arrays[0],
            *(part for probe in self.probes for part in probe[2:]),
        ):
            content.update(tokens.tobytes())
        what = [__version__, arm.name, settings.options["seed"], self.size.shape, rows]
        if not is_sound(path := self.folder / f"{digest_of([*what, content.hexdigest()])}.npy"):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(settings.options["seed"])
                model = Model(self.size.shape).to(self.device)
            count, width = -(-chunk_count(plan) // rows), settings.chunk_size
            batches = arm.batches(steps_of(plan, self.corpus, rows, width), count)
            label = f"seed {seed + 1}: {arm.name}"
            shown = zip(with_progress(range(count), label, progress, "step"), batches, strict=True)
            train(model, (batch for _, batch in shown), count, self.device)
            self.trained += 1
            save_array(path, score(model, self.probes, rows, width, self.device))
        return load_array(path).copy()
