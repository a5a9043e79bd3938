"""Turn the scores of a trial's runs into confidence intervals and a verdict in words.

Arms are compared only by their losses on the held-out texts, because their training losses are
measured in different contexts. Losses are in nats per token. The runs of one seed start from the same
weights and score the same texts, so two arms are compared in pairs: seed by seed, and text by text.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple, TypedDict

import numpy as np

from defrag.experiments.configurations import format_pack_flags
from defrag.experiments.results import NORMAL_95, Estimate, estimate_ratio, get_student_quantile
from defrag.experiments.trial.arms import Arm, Arms
from defrag.experiments.trial.held_out import CONTEXTS
from defrag.support.arrays import Array

#: Runs of fewer optimizer steps than this are too short to recommend anything.
_MIN_STEPS = 20
#: In steps of fewer chunks, the matched control leaves many related documents in one chunk.
_MIN_CHUNKS_TO_MATCH = 4


class ArmResult(TypedDict):
    """The held-out losses of one arm of a trial."""

    name: Annotated[
        str, "The name gives the arm's strategy and attention, and 'window' if its window grows."
    ]
    losses: Annotated[
        dict[str, float],
        "This maps each context, and 'mean', to the held-out loss in nats per token.",
    ]
    saved: Annotated[
        dict[str, Estimate],
        "This maps each context, and 'mean', to the nats per token saved against a control: masking "
        "by document for the context 'alone', and random packing for all others.",
    ]
    context_gain: Annotated[
        dict[str, Estimate] | None,
        "For an arm of your packing, this maps each context, and 'mean', to the nats per token saved "
        "against the matched control, which has the same steps. It is None for a control.",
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
        #: A row adds up to the seed's nats per token.
        self._contributions = {
            name: _compute_contributions(arm_runs[: self.seeds]) for name, arm_runs in runs.items()
        }
        any_run = next(iter(runs.values()))[0]
        #: By context, each pair's share of the scored tokens. It is the same in every run.
        self._pair_weights = _compute_contributions([any_run[:, :, [1, 1]]])

    def compute_loss(self, arm: Arm, context: str = "mean") -> float:
        """Return an arm's loss in a context, as the mean over the seeds."""
        return float(self._contributions[arm.name][context].sum(axis=1).mean())

    def estimate_saving(self, arm: Arm, baseline: Arm, context: str = "mean") -> Estimate:
        """Return by how much an arm's loss is lower than the `baseline` arm's, in a context."""
        savings = (
            self._contributions[baseline.name][context] - self._contributions[arm.name][context]
        )
        return estimate_over_seeds_and_pairs(savings, self._pair_weights[context][0])

    def estimate_savings(self, arm: Arm, baseline: Arm) -> dict[str, Estimate]:
        """Return `estimate_saving` for each context, and for their "mean"."""
        return {
            context: self.estimate_saving(arm, baseline, context) for context in self._pair_weights
        }

    def estimate_step_cost(self, arms: Arms) -> dict[str, Estimate]:
        """Return what correlated steps cost in each context. Both arms compared are packed at random."""
        return self.estimate_savings(arms.random, arms.matched)

    def estimate_gain_from_related_text(self, arm: Arm) -> Estimate:
        """Return by how much an arm's loss is lower after a related text than after an unrelated one."""
        contributions = self._contributions[arm.name]
        savings = contributions["stranger"] - contributions["relative"]
        return estimate_over_seeds_and_pairs(savings, self._pair_weights["relative"][0])

    def summarize_arm(self, arm: Arm, arms: Arms) -> ArmResult:
        """Return an arm's loss in each context, and what it saves against the controls."""
        losses = {}
        savings = {}
        for context in self._pair_weights:
            losses[context] = self.compute_loss(arm, context)
            savings[context] = self.estimate_saving(arm, get_control(arms, context), context)
        context_gain = self.estimate_savings(arm, arms.matched) if arm in arms.yours else None
        return {"name": arm.name, "losses": losses, "saved": savings, "context_gain": context_gain}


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


def get_control(arms: Arms, context: str) -> Arm:
    """Return the arm to beat in a context."""
    return arms.document if context == "alone" else arms.random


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


class RunScale(NamedTuple):
    """How large each run of a trial was."""

    tokens: int
    #: The fewest tokens from which its kind of model can learn enough to show anything.
    min_tokens: int
    chunks_per_step: int
    chunk_size: int
    #: Whether the runs ended for lack of data, and not for lack of time.
    used_all_data: bool

    @property
    def step_tokens(self) -> int:
        return self.chunks_per_step * self.chunk_size


class TrialVerdict(NamedTuple):
    """What a trial has shown."""

    #: The arm to recommend, or None if the trial was too small to tell.
    winner: Arm | None
    #: The findings, as sentences for the user.
    lines: list[str]


def judge_arms(
    scores: HeldOutScores, arms: Arms, candidates: list[Arm], scale: RunScale
) -> TrialVerdict:
    """Say what related context gains and what correlated steps cost, and choose a winner if one shows.

    The winner is the arm among `candidates` with the lowest mean loss, if its lead can be trusted.
    """
    lines = _describe_effects(scores, arms, scale)
    problem = _find_lack_of_training(scores, arms, scale)
    if problem is None:
        # A control that wins is measured against the user's best arm, and the other way round. If
        # there is no such arm, the runner-up serves.
        winner, *others = sorted(candidates, key=scores.compute_loss)
        opponents = [arm for arm in others if (arm in arms.yours) != (winner in arms.yours)]
        rival = (opponents or others or [arms.random])[0]
        lead = scores.estimate_saving(winner, rival)
        if lead["low"] > 0:
            comparison = _describe_saving(lead, f"[{rival.name}]")
            lines.append(f"Over all contexts, [{winner.name}] is {comparison}.")
            return TrialVerdict(winner, lines)
        problem = (
            f"the difference between [{winner.name}] and [{rival.name}] is within its interval "
            f"({format_estimate(lead)} nats per token)"
        )

    remedy = "Give it more --minutes or --tokens, more --seeds, or a GPU."
    if scale.used_all_data:
        remedy = "It used all the data that it sampled, so give it more data, --epochs or --seeds."
    lines.append(f"This run was too small to tell, so it recommends nothing: {problem}. {remedy}")
    return TrialVerdict(None, lines)


def _find_lack_of_training(scores: HeldOutScores, arms: Arms, scale: RunScale) -> str | None:
    """Return why the models have been trained too little to be compared, or None if they have not."""
    step_count = scale.tokens // scale.step_tokens
    if scale.tokens < scale.min_tokens:
        return f"each model saw {scale.tokens:,} tokens, and needs at least {scale.min_tokens:,}"
    if step_count < _MIN_STEPS:
        return f"each model took {step_count} full steps, and needs at least {_MIN_STEPS}"
    if scores.estimate_gain_from_related_text(arms.random)["low"] <= 0:
        return "the model has not learned to use a related text"
    return None


def _describe_effects(scores: HeldOutScores, arms: Arms, scale: RunScale) -> list[str]:
    """Return sentences on the two effects of the user's packing, on their sum, and on the window."""
    lines = []
    for arm in arms.yours:
        gain = format_estimate(scores.estimate_saving(arm, arms.matched))
        lines.append(
            f"With {arm.attention} attention, related context gains {gain} nats per token over all "
            "contexts, compared with the same steps packed at random."
        )
    cost = format_estimate(scores.estimate_step_cost(arms)["mean"])
    lines.append(
        "Related packing also makes the documents of one optimizer step alike. At "
        f"{scale.step_tokens:,} tokens per step, such correlated steps cost {cost} nats per token, "
        "compared with the independent steps of random packing."
    )
    if scale.chunks_per_step < _MIN_CHUNKS_TO_MATCH:
        lines.append(
            "A step has so few chunks that related documents often stay together even when it is "
            "packed at random. That blurs the gain and the cost. Raise --step-tokens to separate them."
        )

    for arm in arms.yours:
        savings = scores.summarize_arm(arm, arms)["saved"]
        alone = _describe_saving(savings["alone"], "masking by document")
        related = _describe_saving(savings["relative"], "random packing")
        retrieved = _describe_saving(savings["retrieved"], "random packing")
        lines.append(
            f"For a text alone, [{arm.name}] is {alone}. After a related text, it is {related}. "
            f"After retrieved texts, it is {retrieved}."
        )
    if arms.without_window:
        window_saving = scores.estimate_saving(arms.random, arms.without_window[0])
        window_effect = _describe_saving(window_saving, "random packing without one")
        lines.append(f"With a growing attention window, random packing is {window_effect}.")
    return lines


def _describe_saving(saving: Estimate, baseline: str) -> str:
    """Return a phrase such as "better than random packing (+0.020 ± 0.010 nats saved)"."""
    if saving["low"] > 0:
        relation = "better than"
    elif saving["high"] < 0:
        relation = "worse than"
    else:
        relation = "not clearly different from"
    return f"{relation} {baseline} ({format_estimate(saving)} nats saved)"


def format_estimate(estimate: Estimate) -> str:
    """Return an estimate with its sign and its margin, such as "+0.020 ± 0.010"."""
    return f"{estimate['mean']:+.3f} ± {estimate['high'] - estimate['mean']:.3f}"


def describe_recipe(winner: Arm, tokenizer_name: str) -> list[str]:
    """Return two lines that tell the user how to pack and how to train as the winning arm did."""
    return [
        f"Pack with: {format_pack_flags(winner.settings, tokenizer_name)}",
        f"Train with: {winner.describe_collator()}",
    ]
