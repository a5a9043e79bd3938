"""List the arms of a trial, and divide an arm's plan into optimizer steps.

An arm is a packing with an attention mode. Related packing changes two things at once: a token gets
related context, and the documents of one step become correlated, which makes its gradient noisier.
The matched control tells the two apart. It has the steps of the user's packing, but within each step
the documents are packed at random.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from defrag.experiments.configurations import make_baseline_settings
from defrag.options import Attention
from defrag.plan.spans import concatenate_and_cut, find_chunk_starts
from defrag.settings import Settings
from defrag.support.arrays import Array, make_rng

#: The attention window grows to the chunk size over this share of the steps, as in SkyLadder.
WINDOW_GROWTH_SHARE = 0.64


@dataclass(frozen=True)
class Arm:
    """One of the things that a trial compares: a packing, and the attention to train on it with."""

    settings: Settings
    attention: Attention
    #: Whether attention is also limited to a window that grows during training.
    has_window: bool
    #: Whether the documents of each step are packed again at random.
    is_matched: bool = False

    @property
    def name(self) -> str:
        packing = "matched random" if self.is_matched else self.settings.options["strategy"]
        name = f"{packing}, {self.attention}"
        return f"{name}, window" if self.has_window else name

    def divide_into_steps(self, plan: Array, chunks_per_step: int, seed: int) -> list[Array]:
        """Return the spans of each optimizer step, given a plan with this arm's settings."""
        first_spans = find_chunk_starts(plan)[:-1:chunks_per_step].tolist()
        steps = [plan[start:stop] for start, stop in pairwise([*first_spans, len(plan)])]
        if not self.is_matched:
            return steps
        rng = make_rng(seed, "matched")
        chunk_size = self.settings.chunk_size
        return [concatenate_and_cut(rng.permutation(spans), chunk_size) for spans in steps]

    def describe_collator(self) -> str:
        """Return the collator, and the window if any, with which a user can train as this arm does."""
        collator = f'Collator(attention="{self.attention}")'
        if not self.has_window:
            return collator
        steps = f"int({WINDOW_GROWTH_SHARE} * total_steps)"
        return f"{collator} under GrowingWindow(end={self.settings.chunk_size}, steps={steps})"


@dataclass(frozen=True)
class Arms:
    """All arms of a trial, by the part that each plays in the verdict."""

    #: Random packing, with attention across the whole chunk.
    random: Arm
    #: Best fit, with masking by document.
    document: Arm
    #: The steps of the user's packing, packed again at random, with attention across the chunk.
    matched: Arm
    #: The random and the document control without the growing window, if the others have it.
    without_window: list[Arm]
    #: The user's packing with each attention mode, unless a control is the same.
    yours: list[Arm]

    @property
    def all(self) -> list[Arm]:
        return [*self.without_window, self.random, self.document, self.matched, *self.yours]


def list_arms(settings: Settings, attention_modes: Sequence[Attention], has_window: bool) -> Arms:
    """Return the controls, and an arm of the user's packing for each attention mode."""
    random_settings = make_baseline_settings(settings, "random")
    best_fit_settings = make_baseline_settings(settings, "best-fit")
    random = Arm(random_settings, "chunk", has_window)
    document = Arm(best_fit_settings, "document", has_window)
    without_window = []
    if has_window:
        without_window = [
            Arm(random_settings, "chunk", has_window=False),
            Arm(best_fit_settings, "document", has_window=False),
        ]

    candidates = [Arm(settings, mode, has_window) for mode in dict.fromkeys(attention_modes)]
    return Arms(
        random=random,
        document=document,
        matched=Arm(settings, "chunk", has_window, is_matched=True),
        without_window=without_window,
        yours=[arm for arm in candidates if arm.name not in (random.name, document.name)],
    )
