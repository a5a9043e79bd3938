"""The shape of a comparison."""

from typing import Annotated, TypedDict

from .._folder.report import Context, Shape


class Estimate(TypedDict):
    mean: Annotated[float, "The figure."]
    low: Annotated[float, "The start of its 95% interval."]
    high: Annotated[float, "The end."]


class Seen(Context):
    related_context: Annotated[float, "Share of tokens that follow a relative in their span."]
    cache_gain: Annotated[Estimate, "Bits a token saved against random with chunk attention."]
    cache_gain_over_alone: Annotated[Estimate, "The same against each document alone."]
    topic_mates: Annotated[Estimate | None, "Share of documents in a span with one of their topic."]
    link_mates: Annotated[Estimate | None, "The same with one that they link to."]


class TokenMetrics(TypedDict):
    near_duplicate_rate: Annotated[float, "Share of tokens after a near-duplicate in their chunk."]
    burstiness: Annotated[float | None, "The Zipf coefficient of a chunk's token counts."]
    diversity_within: Annotated[float | None, "Distinct bigrams / all bigrams of a chunk."]
    diversity_between: Annotated[float | None, "1 - consecutive chunks' Jaccard similarity."]


class Packing(Shape, TokenMetrics):
    name: Annotated[str, "Its strategy and retriever."]
    seconds: Annotated[float, "To retrieve and plan."]
    given_the_links: Annotated[bool, "Whether it was packed by the links that it is scored on."]
    attention: Annotated[dict[str, Seen], "By mode."]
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
    tokenizer: Annotated[str, "Its name."]
    chunk_size: Annotated[int, "Tokens in a chunk."]
    records: Annotated[int, "In the input."]
    documents: Annotated[int, "In the sample."]
    tokens: Annotated[int, "In the sample."]
    sampled: Annotated[bool, "Whether records were left out of it."]
    packings: Annotated[list[Packing], "Random, best fit, and the contenders."]
    context_gain: Annotated[ContextGain | None, "With a model."]
