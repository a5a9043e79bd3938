"""Figures with their 95% intervals, over documents and over seeds.

The shape of a comparison.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np

from defrag.folder.report import Context, Shape
from defrag.support.arrays import Array

_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # at 95%, by degrees of freedom


class Estimate(TypedDict):
    mean: Annotated[float, "The figure."]
    low: Annotated[float, "The start of its 95% interval."]
    high: Annotated[float, "The end."]
    spread: NotRequired[Annotated[float, "With several seeds: the standard deviation over them."]]


def estimate(sums: Array, counts: Array | None = None) -> Estimate:
    """sums.sum() / counts.sum(), if the rows are independent documents. By default each counts 1."""
    counts = np.ones(len(sums)) if counts is None else counts
    mean = float(sums.sum() / counts.sum())
    half = float(1.96 * np.linalg.norm(sums - mean * counts) / counts.sum())
    return {"mean": mean, "low": mean - half, "high": mean + half}


def student(count: int) -> float:
    """What takes the place of 1.96 for the mean of so few."""
    return _STUDENT[count - 2] if count - 2 < len(_STUDENT) else 1.96 + 2.7 / (count - 1)


def over_seeds(runs: Sequence[Any]) -> Any:
    """The mean of results of one shape. Counts stay whole, and intervals widen by the seeds' luck."""
    first, *others = runs = [run for run in runs if run is not None] or [None]
    if not others or isinstance(first, str | bool):
        return first
    if not isinstance(first, dict):
        return round(np.mean(runs)) if isinstance(first, int) else float(np.mean(runs))
    found = {key: over_seeds([run.get(key) for run in runs]) for key in first}
    if found.keys() == {"mean", "low", "high"}:
        mean, spread = found["mean"], float(np.std([run["mean"] for run in runs], ddof=1))
        half = float(np.hypot(found["high"] - mean, student(len(runs)) * spread / len(runs) ** 0.5))
        found |= {"low": mean - half, "high": mean + half, "spread": spread}
    return found


class Related(TypedDict):
    forecast: Annotated[
        Estimate, "Bits a token that a model would save, against each document alone."
    ]
    topic_mates: Annotated[Estimate | None, "Share of documents in a span with one of their topic."]
    link_mates: Annotated[Estimate | None, "The same with one that they link to."]


class Net(Related):
    cache_gain: Annotated[Estimate, "Bits a token that one cache for the whole span saves."]


class Seen(Context, Related):
    related_context: Annotated[float, "Share of tokens that follow a relative in their span."]
    cache_gain: Annotated[Estimate, "Bits a token saved against random with chunk attention."]
    cache_gain_over_alone: Annotated[Estimate, "The same against each document alone."]
    gain_from_beyond: Annotated[dict[str, float], "Shares of the forecast gain, by tokens back."]
    net: Annotated[Net, "The figures less what spans of the same sizes get by chance."]


class Matched(Related):
    threshold: Annotated[float | None, "The score of its weakest pair."]
    net: Annotated[Related, "The figures less what groups of the same sizes get by chance."]


class TokenMetrics(TypedDict):
    near_duplicate_rate: Annotated[float, "Share of tokens after a near-duplicate in their chunk."]
    burstiness: Annotated[float | None, "The Zipf coefficient of a chunk's token counts."]
    diversity_within: Annotated[float | None, "Distinct bigrams / all bigrams of a chunk."]
    diversity_between: Annotated[float | None, "1 - consecutive chunks' Jaccard similarity."]


class Packing(Shape, TokenMetrics):
    name: Annotated[str, "Its strategy and retriever."]
    swept: Annotated[str | None, "Its value of the option that is swept."]
    flags: Annotated[str, "What gives `pack` its settings."]
    rank: Annotated[int | None, "Among the contenders, from 1, whatever their thresholds."]
    by_chance: Annotated[bool, "Whether chance, and no fixed threshold, decides its groups."]
    seconds: Annotated[float, "To retrieve and plan."]
    given_the_links: Annotated[bool, "Whether it was packed by the links that it is scored on."]
    attention: Annotated[dict[str, Seen], "By mode."]
    matched: Annotated[Matched, "With as many of its best pairs as groups as any other has."]
    precision_at_10: Annotated[Estimate | None, "Share of the nearest ten with a topic in common."]
    recall_at_10: Annotated[Estimate | None, "Share of a document's links among its nearest ten."]
    cache_bits: Annotated[float, "Bits a token of a cache model that restarts in each chunk."]


class Gain(TypedDict):
    name: Annotated[str, "The packing."]
    attention: Annotated[str, "What a token sees."]
    loss: Annotated[float, "Nats a token."]
    over_random: Annotated[Estimate, "Nats a token saved against random packing."]
    over_alone: Annotated[Estimate, "The same against each document alone."]
    over_alone_copied: Annotated[Estimate, "The part of that on copied n-grams."]
    over_alone_not_copied: Annotated[Estimate, "The rest."]


class ContextGain(TypedDict):
    model: Annotated[str, "Its name."]
    documents: Annotated[int, "Documents scored."]
    tokens: Annotated[int, "Their tokens that every packing predicts."]
    rows: Annotated[list[Gain], "For each packing and attention."]


class Comparison(TypedDict):
    verdict: Annotated[list[str], "What it all means. The last line has the flags to use."]
    default_attention: Annotated[str, "The mode that the verdict speaks of."]
    winner: Annotated[str, "The packing to use."]
    ranked_by: Annotated[str, "The figure that gives the ranks."]
    sweep: Annotated[str | None, "The option that is swept."]
    seeds: Annotated[list[int], "Each figure is the mean over these."]
    version: Annotated[str, "Of defrag."]
    settings: Annotated[dict[str, object], "The inputs, and every option."]
    tokenizer: Annotated[str, "Its name."]
    chunk_size: Annotated[int, "Tokens in a chunk."]
    records: Annotated[int, "In the input."]
    documents: Annotated[int, "In the sample."]
    tokens: Annotated[int, "In the sample."]
    sampled: Annotated[bool, "Whether records were left out of it."]
    packings: Annotated[list[Packing], "Random, best fit, and the contenders."]
    context_gain: Annotated[ContextGain | None, "With a model."]
