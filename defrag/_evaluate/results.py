"""The shape of a comparison."""

from typing import Annotated, TypedDict

from .._folder.report import Context, Shape
from .estimates import Estimate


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
