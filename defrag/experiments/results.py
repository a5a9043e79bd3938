"""This module holds every type in the result of `compare`, and the statistics behind its intervals.

`Comparison` is the whole result, and the other types are its parts. `help(defrag.compare)` shows
the descriptions of their keys.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np

from defrag.folder.report import ContextReport, PackingShape
from defrag.support.arrays import Array

# A 95% interval of a normal distribution reaches so many standard deviations to either side.
NORMAL_95 = 1.96
# The same for Student's t distribution, with 1 to 9 degrees of freedom.
_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)

#: The words that users read for each figure that can rank packings or choose the winner.
FIGURE_LABELS = {
    "link mates": "linked rate",
    "topic mates": "same-topic rate",
    "forecast": "predicted gain",
    "context gain": "context gain",
}


class Estimate(TypedDict):
    """A measured figure with its 95% interval."""

    mean: Annotated[float, "This is the measured value."]
    low: Annotated[float, "The value's 95% interval starts here."]
    high: Annotated[float, "The value's 95% interval ends here."]
    spread: NotRequired[
        Annotated[float, "With several seeds, this is the standard deviation over the seeds."]
    ]


class Relatedness(TypedDict):
    """Three measures of how related the documents within each attention span are."""

    forecast: Annotated[
        Estimate,
        "This is the predicted gain: the bits per token that a simple model saves, compared with "
        "seeing each document alone.",
    ]
    topic_mates: Annotated[
        Estimate | None,
        "This is the same-topic rate: the share of the documents with a topic that are in an "
        "attention span with another of that topic.",
    ]
    link_mates: Annotated[
        Estimate | None,
        "This is the linked rate: the share of the documents with links that are in an attention "
        "span with one that they link to.",
    ]


class NetRelatedness(Relatedness):
    """Measures of relatedness, less what randomly filled attention spans of the same sizes get."""

    cache_gain: Annotated[
        Estimate, "A cache model of the whole attention span saves this many bits per token."
    ]


class AttentionFigures(ContextReport, Relatedness):
    """What tokens see in a packing under one attention mode."""

    related_context: Annotated[
        float, "This share of the tokens follows a related fragment in the same attention span."
    ]
    cache_gain: Annotated[
        Estimate,
        "A cache model saves this many bits per token, compared with random packing and chunk attention.",
    ]
    cache_gain_over_alone: Annotated[
        Estimate,
        "A cache model saves this many bits per token, compared with seeing each document alone.",
    ]
    gain_from_beyond: Annotated[
        dict[str, float],
        "For each distance in tokens, this share of the forecast's gain comes from further back.",
    ]
    net: Annotated[
        NetRelatedness,
        "These are the figures less what randomly filled attention spans of the same sizes get.",
    ]


class MatchedFigures(Relatedness):
    """Measures of relatedness when a packing's groups are a fixed number of its best pairs."""

    threshold: Annotated[
        float | None, "This is the retriever's score for the weakest of the pairs."
    ]
    net: Annotated[
        Relatedness, "These are the figures less what randomly filled groups of the same sizes get."
    ]


class TokenMetrics(TypedDict):
    """Measures of how much the tokens of a packing's chunks repeat."""

    near_duplicate_rate: Annotated[
        float,
        "This share of the tokens is in fragments that follow a near-duplicate in their chunk.",
    ]
    burstiness: Annotated[
        float | None, "This is the mean Zipf coefficient of the token counts in a chunk."
    ]
    diversity_within: Annotated[
        float | None, "This is the mean share of a chunk's bigrams that are distinct."
    ]
    diversity_between: Annotated[
        float | None, "This is 1 less the mean Jaccard similarity of consecutive chunks' bigrams."
    ]


class ComparedPacking(PackingShape, TokenMetrics):
    """All that was measured for one configuration."""

    name: Annotated[str, "The name gives the configuration's strategy and retriever."]
    swept: Annotated[str | None, "In a sweep, the swept option had this value."]
    flags: Annotated[str, "These flags give `defrag pack` the same settings."]
    rank: Annotated[
        int | None,
        "The rank counts from 1 and ignores thresholds. Baselines and packings by links have none.",
    ]
    by_chance: Annotated[
        bool, "This is true if groups form above a calibrated threshold, and not a fixed one."
    ]
    seconds: Annotated[float, "Retrieval and planning took this many seconds."]
    given_the_links: Annotated[
        bool, "This is true if the packing used the same links that it is scored on."
    ]
    attention: Annotated[
        dict[str, AttentionFigures], "These are the figures under each attention mode."
    ]
    matched: Annotated[
        MatchedFigures,
        "These are the figures when each configuration's groups are equally many of its best pairs.",
    ]
    precision_at_10: Annotated[
        Estimate | None, "This share of a document's ten nearest neighbours has one of its topics."
    ]
    recall_at_10: Annotated[
        Estimate | None, "This share of a document's links leads to its ten nearest neighbours."
    ]
    cache_bits: Annotated[
        float, "A cache model that restarts in each chunk needs this many bits per token."
    ]


class ContextGainRow(TypedDict):
    """A pretrained model's loss on one packing under one attention mode."""

    name: Annotated[str, "This is the name of the packing."]
    attention: Annotated[str, "The model read the packing with this attention mode."]
    loss: Annotated[float, "This is the model's loss in nats per token."]
    over_random: Annotated[
        Estimate, "The model saves this many nats per token, compared with random packing."
    ]
    over_alone: Annotated[
        Estimate,
        "The model saves this many nats per token, compared with seeing each document alone.",
    ]
    over_alone_copied: Annotated[
        Estimate, "This part of over_alone is on tokens that end a 4-gram copied from the context."
    ]
    over_alone_not_copied: Annotated[
        Estimate, "This part of over_alone is on tokens that end no 4-gram copied from the context."
    ]


class ContextGain(TypedDict):
    """A pretrained model's losses on the same tokens under several packings."""

    model: Annotated[str, "This is the name of the model."]
    documents: Annotated[int, "The model scored this many documents."]
    tokens: Annotated[int, "This many of the scored tokens count, as every packing predicts them."]
    rows: Annotated[list[ContextGainRow], "There is a row for each packing and attention mode."]


class Comparison(TypedDict):
    """The result of `compare`."""

    verdict: Annotated[
        list[str], "These sentences sum up the comparison. The last has the flags to pack with."
    ]
    default_attention: Annotated[str, "The verdict speaks of this attention mode."]
    winner: Annotated[str, "This is the name of the recommended packing."]
    ranked_by: Annotated[
        str,
        "The packings are ranked by this figure: 'link mates' (the linked rate), 'topic mates' (the "
        "same-topic rate) or 'forecast' (the predicted gain).",
    ]
    sweep: Annotated[str | None, "In a sweep, this is the option that took several values."]
    seeds: Annotated[list[int], "Each figure is the mean over runs with these seeds."]
    version: Annotated[str, "This version of defrag made the comparison."]
    settings: Annotated[dict[str, object], "These are the inputs and the options that were shared."]
    tokenizer: Annotated[str, "This is the name of the tokenizer."]
    chunk_size: Annotated[int, "A chunk holds this many tokens."]
    records: Annotated[int, "The inputs have this many records."]
    documents: Annotated[int, "The sample has this many documents."]
    tokens: Annotated[int, "The sample has this many tokens."]
    sampled: Annotated[bool, "This is true if the sample holds only a part of the records."]
    packings: Annotated[
        list[ComparedPacking],
        "Random packing and best fit come first, and then each configuration.",
    ]
    context_gain: Annotated[
        ContextGain | None, "If a model was given, these are its losses under each packing."
    ]


def format_mean(figure: Estimate) -> str:
    """Return an estimate's mean with three decimals, as both the tables and the verdict show it."""
    # Adding 0.0 turns a negative zero into a plain one, so that "-0.000" is never shown.
    return f"{round(figure['mean'], 3) + 0.0:.3f}"


def estimate_ratio(sums: Array, counts: Array | None = None) -> Estimate:
    """Return sums.sum() / counts.sum(), with a 95% interval from the normal approximation.

    Both arrays have an entry for each document, and the documents are taken to be independent.
    Without `counts`, each document counts 1, which gives the plain mean.
    """
    if counts is None:
        counts = np.ones(len(sums))
    mean = float(sums.sum() / counts.sum())
    residuals = sums - mean * counts
    half_width = float(NORMAL_95 * np.linalg.norm(residuals) / counts.sum())
    return {"mean": mean, "low": mean - half_width, "high": mean + half_width}


def get_student_quantile(sample_size: int) -> float:
    """Return Student's t for a 95% interval of the mean of so few values, which replaces 1.96."""
    degrees_of_freedom = sample_size - 1
    if degrees_of_freedom <= len(_STUDENT_95):
        return _STUDENT_95[degrees_of_freedom - 1]
    # Beyond the table, this approximation is close enough.
    return NORMAL_95 + 2.7 / degrees_of_freedom


def average_over_seeds(runs: Sequence[Any]) -> Any:
    """Return the mean of several seeds' results, which are values or nested dicts of one shape.

    None is skipped, text and flags come from the first run, and integers stay integers. The interval
    of an `Estimate` is widened by the variation between the seeds.
    """
    runs = [run for run in runs if run is not None]
    if not runs:
        return None
    first = runs[0]
    if len(runs) == 1 or isinstance(first, str | bool):
        return first
    if isinstance(first, int):
        return round(np.mean(runs))
    if not isinstance(first, dict):
        return float(np.mean(runs))

    average = {key: average_over_seeds([run.get(key) for run in runs]) for key in first}
    if average.keys() == {"mean", "low", "high"}:
        return _widen_interval(average["mean"], average["high"], [run["mean"] for run in runs])
    return average


def _widen_interval(mean: float, high: float, seed_means: list[float]) -> Estimate:
    """Return an estimate whose interval covers the variation over both documents and seeds.

    `high` is the upper end of the interval over documents. The half-widths add in quadrature.
    """
    seed_count = len(seed_means)
    spread = float(np.std(seed_means, ddof=1))
    half_width_over_seeds = get_student_quantile(seed_count) * spread / seed_count**0.5
    half_width = float(np.hypot(high - mean, half_width_over_seeds))
    return {"mean": mean, "low": mean - half_width, "high": mean + half_width, "spread": spread}
