"""Turn the scores of a trial's runs into confidence intervals, a verdict in words and a plot.

An arm is a packing with an attention mode. Arms are compared only by their losses on the held-out
texts, because their training losses are measured in different contexts. Losses are in nats a token.
"""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypedDict

import jinja2
import numpy as np

from defrag.experiments.configurations import format_pack_flags
from defrag.experiments.results import NORMAL_95, Estimate, estimate_ratio, get_student_quantile
from defrag.experiments.trial.data import CONTEXTS
from defrag.support.arrays import Array
from defrag.support.files import open_atomic

if TYPE_CHECKING:  # runs.py imports torch, which the result types must not need
    from defrag.experiments.trial.runs import Arm

# The names of the control arms that the others are measured against.
_DOCUMENT_CONTROL = "best-fit, document, window"
_RANDOM_CONTROL = "random, chunk, window"
_RANDOM_WITHOUT_WINDOW = "random, chunk"


class ArmResult(TypedDict):
    """The held-out losses of one arm of a trial."""

    name: Annotated[
        str, "The name gives the arm's strategy and attention, and 'window' if its window grows."
    ]
    losses: Annotated[
        dict[str, float],
        "This maps each context, and 'mean', to the held-out loss in nats a token.",
    ]
    saved: Annotated[
        dict[str, Estimate],
        "This maps each context, and 'mean', to the nats a token saved against a control: masking "
        "by document for the context 'alone', and random packing for all others.",
    ]


class HeldOutScores:
    """The held-out losses of all arms, from which any two can be compared.

    `runs` maps each arm's name to an array for each seed. That array has the shape [contexts, pairs,
    2], and holds the summed loss and the number of tokens of each pair of held-out texts. Its
    contexts are `CONTEXTS` and one more, in which a text is alone after an EOS.
    """

    def __init__(self, runs: Mapping[str, list[Array]]) -> None:
        #: The number of seeds that every arm has finished.
        self.seeds = min(len(arm_runs) for arm_runs in runs.values())
        #: By arm and context, what each pair contributes to each seed's loss, as [seeds, pairs].
        #: A row adds up to the seed's nats a token.
        self._contributions = {
            name: _compute_contributions(arm_runs[: self.seeds]) for name, arm_runs in runs.items()
        }
        any_run = next(iter(runs.values()))[0]
        pair_tokens = any_run[0, :, 1]
        #: Each pair's share of the tokens that are scored alone. It is the same in every run.
        self._pair_weights = pair_tokens / pair_tokens.sum()

    def compute_loss(self, arm: str, context: str = "mean") -> float:
        """Return an arm's loss in a context, as the mean over the seeds."""
        return float(self._contributions[arm][context].sum(axis=1).mean())

    def estimate_saving(self, arm: str, baseline: str, context: str = "mean") -> Estimate:
        """Return by how much an arm's loss is lower than the `baseline` arm's, in a context."""
        savings = self._contributions[baseline][context] - self._contributions[arm][context]
        return estimate_over_seeds_and_pairs(savings, self._pair_weights)

    def estimate_gain_from_related_text(self, arm: str) -> Estimate:
        """Return by how much an arm's loss is lower after a related text than after an unrelated one."""
        savings = self._contributions[arm]["stranger"] - self._contributions[arm]["relative"]
        return estimate_over_seeds_and_pairs(savings, self._pair_weights)

    def summarize_arm(self, arm: str) -> ArmResult:
        """Return an arm's loss in each context, and what it saves against that context's control."""
        losses = {}
        savings = {}
        for context in self._contributions[arm]:
            losses[context] = self.compute_loss(arm, context)
            savings[context] = self.estimate_saving(arm, _get_control(context), context)
        return {"name": arm, "losses": losses, "saved": savings}


def _compute_contributions(runs: list[Array]) -> dict[str, Array]:
    """Return what each pair contributes to each seed's loss, for each context and for their "mean".

    `runs` has one arm's scores for each seed. Each array of the result has the shape [seeds, pairs].
    """
    # Both arrays have the shape [contexts, seeds, pairs].
    loss_sums, token_counts = np.array(runs).transpose(3, 1, 0, 2)
    *in_contexts, after_eos = loss_sums / token_counts.sum(axis=-1, keepdims=True)
    contributions = dict(zip(CONTEXTS, in_contexts, strict=True))
    # A text alone is scored at position 0 and after an EOS, and the way that suits the arm counts.
    if after_eos.sum() < contributions["alone"].sum():
        contributions["alone"] = after_eos
    contributions["mean"] = np.mean(list(contributions.values()), axis=0)
    return contributions


def _get_control(context: str) -> str:
    """Return the name of the arm to beat in a context."""
    return _DOCUMENT_CONTROL if context == "alone" else _RANDOM_CONTROL


def estimate_over_seeds_and_pairs(contributions: Array, pair_weights: Array) -> Estimate:
    """Return the mean of the seeds' totals, with a 95% interval over both seeds and texts.

    `contributions` has the shape [seeds, pairs], and a seed's total is the sum of its row.
    `pair_weights` holds each pair's share of the tokens.
    """
    over_pairs = estimate_ratio(contributions.mean(axis=0), pair_weights)
    mean = over_pairs["mean"]
    # That interval is a normal one, which is too narrow for few pairs. Student's t widens it.
    pair_margin = (over_pairs["high"] - mean) * get_student_quantile(len(pair_weights)) / NORMAL_95
    seed_totals = contributions.sum(axis=1)
    seed_count = len(seed_totals)
    seed_margin = get_student_quantile(seed_count) * seed_totals.std(ddof=1) / seed_count**0.5
    margin = float(np.hypot(seed_margin, pair_margin))
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


# The verdict in words


class TrialVerdict(NamedTuple):
    """What a trial has shown."""

    winner: "Arm"
    #: Whether the trial was too small to tell the user's arms from the controls.
    too_small: bool
    #: The findings, as sentences for the user.
    lines: list[str]


def judge_arms(scores: HeldOutScores, arms: list["Arm"], remedy: str) -> TrialVerdict:
    """Choose the arm with the lowest mean loss among `arms`, and say whether its lead can be trusted.

    `remedy` is the sentence that tells the user how to enlarge a trial that was too small.
    """
    lines = [_describe_arm(scores.summarize_arm(arm.name)) for arm in arms if not arm.is_control]
    window_saving = scores.estimate_saving(_RANDOM_CONTROL, _RANDOM_WITHOUT_WINDOW)
    window_effect = _describe_saving(window_saving, "without it")
    lines.append(f"With the window, random packing is {window_effect}.")

    # A control that wins is measured against the user's best arm, and the other way round. If there
    # is no such arm, the runner-up serves.
    ranked = sorted(arms, key=lambda arm: scores.compute_loss(arm.name))
    winner = ranked[0]
    opponents = [arm for arm in ranked if arm.is_control != winner.is_control]
    rival = opponents[0] if opponents else ranked[1]
    lead = scores.estimate_saving(winner.name, rival.name)
    comparison = _describe_saving(lead, f"[{rival.name}]")
    lines.append(f"Over all six contexts, [{winner.name}] is {comparison}.")

    if scores.estimate_gain_from_related_text(_RANDOM_CONTROL)["low"] <= 0:
        problem = "the model has not learned to use a relative"
    elif lead["low"] <= 0:
        problem = "that lead is within its interval"
    else:
        return TrialVerdict(winner, too_small=False, lines=lines)
    lines.append(f"This run was too small to tell: {problem}. {remedy}")
    return TrialVerdict(winner, too_small=True, lines=lines)


def _describe_arm(result: ArmResult) -> str:
    """Return a sentence that compares one of the user's arms with the controls, in three contexts."""
    savings = result["saved"]
    alone = _describe_saving(savings["alone"], "masking by document")
    after_related = _describe_saving(savings["relative"], "random packing")
    far_after_related = _describe_saving(savings["far relative"], "it")
    return (
        f"{result['name']}: for a text alone, {alone}; after a relative, {after_related}; "
        f"with the relative far back, {far_after_related}."
    )


def _describe_saving(saving: Estimate, baseline: str) -> str:
    """Return a phrase such as "better than random packing (+0.020 ± 0.010 nats saved)"."""
    if saving["low"] > 0:
        relation = "better than"
    elif saving["high"] < 0:
        relation = "worse than"
    else:
        relation = "hard to tell from"
    margin = saving["high"] - saving["mean"]
    return f"{relation} {baseline} ({saving['mean']:+.3f} ± {margin:.3f} nats saved)"


def describe_recipe(winner: "Arm", tokenizer_name: str, too_small: bool) -> list[str]:
    """Return two lines that tell the user how to pack and how to train as the winning arm did."""
    opening = "The best so far packs" if too_small else "Pack"
    return [
        f"{opening} with: {format_pack_flags(winner.settings, tokenizer_name)}",
        f"Train with: {winner.describe_collator()}",
    ]


# The plot


def write_plot(path: Path, arms: list[ArmResult]) -> None:
    """Write an SVG file with a panel for each context, which shows each arm's saving and interval."""
    panels = [
        {
            "context": context,
            "control": _get_control(context),
            "axis_limit": _choose_axis_limit(arms, context),
        }
        for context in CONTEXTS
    ]
    source = resources.files(__package__).joinpath("plot.svg").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    with open_atomic(path) as file:
        file.write(template.render(panels=panels, arms=arms).encode())


def _choose_axis_limit(arms: list[ArmResult], context: str) -> float:
    """Return how far a context's axis must reach, to either side of 0, to show the arms' intervals."""
    limit = 0.001
    for arm in arms:
        # A model that was masked by document does badly after any other text. Making room for it
        # would squeeze the other arms together.
        if context != "alone" and ", document" in arm["name"]:
            continue
        saving = arm["saved"][context]
        limit = max(limit, abs(saving["low"]), abs(saving["high"]))
    return limit
