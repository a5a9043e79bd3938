"""What the runs show. Only held-out losses are compared: training losses are on other contexts.

A trial's intervals as a picture.
"""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np

from defrag.experiments.configurations import flags_of
from defrag.experiments.results import Estimate, estimate, student
from defrag.experiments.trial.api import ArmResult
from defrag.experiments.trial.arms import RAMP, Arm
from defrag.experiments.trial.data import CONTEXTS
from defrag.support.arrays import Array
from defrag.support.files import atomic

BY_DOCUMENT, RANDOM = "best-fit, document, window", "random, chunk, window"


class Scores:
    """Of runs[arm][seed], as `score` gives them."""

    def __init__(self, runs: Mapping[str, list[Array]]) -> None:
        self.seeds = min(map(len, runs.values()))
        #: For each arm and context, [seed, pair]: these add up to the seed's nats a token.
        self._parts: dict[str, dict[str, Array]] = {}
        for name, own in runs.items():
            sums, tokens = np.array(own[: self.seeds]).transpose(3, 1, 0, 2)
            *parts, after_eos = sums / tokens.sum(-1, keepdims=True)
            parts[0] = min(parts[0], after_eos, key=np.sum)
            self._parts[name] = dict(zip(CONTEXTS, parts, strict=True)) | {
                "mean": np.mean(parts, 0)
            }
        self._weights = tokens[0, 0] / tokens[0, 0].sum()

    def loss(self, arm: str, context: str = "mean") -> float:
        return float(self._parts[arm][context].sum(1).mean())

    def saved(self, arm: str, other: str, context: str = "mean") -> Estimate:
        return interval(self._parts[other][context] - self._parts[arm][context], self._weights)

    def worth_of_a_relative(self, arm: str) -> Estimate:
        return interval(self._parts[arm]["stranger"] - self._parts[arm]["relative"], self._weights)

    def result(self, arm: str) -> ArmResult:
        losses = {context: self.loss(arm, context) for context in self._parts[arm]}
        saved = {c: self.saved(arm, BY_DOCUMENT if c == "alone" else RANDOM, c) for c in losses}
        return {"name": arm, "losses": losses, "saved": saved}


def interval(parts: Array, weights: Array) -> Estimate:
    """The mean of parts[seed].sum(), with a 95% interval over both seeds and pairs."""
    by_pairs, by_seed = estimate(parts.mean(0), weights), parts.sum(1)
    mean, seeds = by_pairs["mean"], len(by_seed)
    over_seeds = student(seeds) * by_seed.std(ddof=1) / seeds**0.5
    half = float(np.hypot(over_seeds, (by_pairs["high"] - mean) * student(len(weights)) / 1.96))
    return {"mean": mean, "low": mean - half, "high": mean + half}


def judged(scores: Scores, arms: list[Arm], remedy: str) -> tuple[Arm, bool, list[str]]:
    """The winner, whether the run was too small to tell, and all that in words.

    The winner is one of these `arms`, and `remedy` says how to make the run larger.
    """
    ranked = sorted(arms, key=lambda arm: scores.loss(arm.name))
    winner, lines = ranked[0], []
    for arm in (arm for arm in arms if not arm.is_control):
        saved = scores.result(arm.name)["saved"]
        lines.append(
            f"{arm.name}: for a text alone, {_against(saved['alone'], 'masking by document')}; "
            f"after a relative, {_against(saved['relative'], 'random packing')}; with the relative "
            f"far back, {_against(saved['far relative'], 'it')}."
        )
    window = scores.saved(RANDOM, RANDOM.removesuffix(", window"))
    lines.append(f"With the window, random packing is {_against(window, 'without it')}.")
    rival = next((arm for arm in ranked if arm.is_control != winner.is_control), ranked[1])
    lead = scores.saved(winner.name, rival.name)
    doubts = {
        "the model has not learned to use a relative": scores.worth_of_a_relative(RANDOM)["low"]
        <= 0,
        "that lead is within its interval": lead["low"] <= 0,
    }
    lines.append(f"Over all six contexts, [{winner.name}] is {_against(lead, f'[{rival.name}]')}.")
    if doubt := next(filter(doubts.get, doubts), None):
        lines.append(f"This run was too small to tell: {doubt}. {remedy}")
    return winner, bool(doubt), lines


def _against(saved: Estimate, other: str) -> str:
    how = (
        "better than"
        if saved["low"] > 0
        else "worse than"
        if saved["high"] < 0
        else "hard to tell from"
    )
    return f"{how} {other} ({saved['mean']:+.3f} ± {saved['high'] - saved['mean']:.3f} nats saved)"


def recipe(arm: Arm, tokenizer: str, too_small: bool) -> list[str]:
    size, best = arm.settings.chunk_size, "The best so far packs" if too_small else "Pack"
    window = f" under GrowingWindow(end={size}, steps=int({RAMP} * total_steps))"
    return [
        f"{best} with: {flags_of(arm.settings, tokenizer)}",
        f'Train with: Collator(attention="{arm.attention}"){window if arm.window else ""}',
    ]


def write_plot(path: Path, arms: list[ArmResult]) -> None:
    panels = []
    for context in CONTEXTS:
        # A model masked by document is lost in any context, and would squeeze the others together.
        scaled = [a for a in arms if context == "alone" or ", document" not in a["name"]]
        ends = [abs(arm["saved"][context][end]) for arm in scaled for end in ("low", "high")]
        control = BY_DOCUMENT if context == "alone" else RANDOM
        panels.append({"context": context, "control": control, "reach": max(*ends, 0.001)})
    text = resources.files(__package__).joinpath("plot.svg").read_text("utf-8")
    template = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined)
    with atomic(path) as file:
        file.write(template.render(panels=panels, arms=arms).encode())
