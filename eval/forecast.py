"""Check whether the forecast ranks packings as a pretrained model does.

The model has to read every packing whole, so it gets a small corpus in which documents still have
related ones: the documents of some chunks of a related packing. The forecast scores the same.
"""

import argparse
from itertools import permutations

import numpy as np
from common import make_corpus_parser, print_table, tokenize_corpus

from defrag.batches.layout import mark_attention_starts
from defrag.documents.buffer import Buffer
from defrag.experiments.context_gain import (
    ALONE_VIEW,
    PackingView,
    load_model,
    measure_context_gain,
)
from defrag.experiments.forecast import Forecast
from defrag.experiments.results import Estimate
from defrag.plan.planner import Packer
from defrag.settings import Settings
from defrag.tokenize.tokenizer import load_tokenizer


def main() -> None:
    args = parse_arguments()
    settings = Settings.from_options(args.chunk_size, {})
    corpus = tokenize_corpus(args.corpus, args.tokenizer)
    tokenizer = load_tokenizer(args.tokenizer, settings.options)
    model = load_model(args.tokenizer, tokenizer, args.chunk_size)

    docs = choose_related_documents(corpus, args.tokens)
    buffer = corpus.take(docs)
    views = plan_views(buffer, settings, args.strategies)
    context_gain = measure_context_gain(model, buffer, views, settings, len(docs), progress=True)
    model_gains = [row["over_alone"] for row in context_gain["rows"]]
    forecast_gains = forecast_savings(corpus, docs, views)

    print(f"{len(docs)} documents, {buffer.lengths.sum():,} tokens; saved a token over each alone")
    rows = []
    for view, model_gain, forecast_gain in zip(views, model_gains, forecast_gains, strict=True):
        interval = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format_map(model_gain)
        rows.append([f"{view.name}, {view.attention}", interval, f"{forecast_gain:+.3f}"])
    print_table(["packing, attention", "the model's nats", "the forecast's bits"], rows)
    print_agreement(model_gains, forecast_gains)


def parse_arguments() -> argparse.Namespace:
    parser = make_corpus_parser(__doc__, chunk_size=1024)
    parser.set_defaults(tokenizer="distilbert/distilgpt2")
    parser.add_argument(
        "--tokens",
        type=int,
        default=20_000,
        help="How many tokens the model reads of each packing.",
    )
    parser.add_argument(
        "--strategies",
        nargs="*",
        default=["best-fit", "path"],
        help="Strategies to run beside random and related.",
    )
    return parser.parse_args()


def choose_related_documents(corpus: Buffer, max_tokens: int) -> np.ndarray:
    """Return the rows of uncut documents from related chunks that hold at least three fragments."""
    plan = Packer(Settings.from_options(2048, {})).plan_all(corpus, 1)
    fragments_in_chunk = np.bincount(plan["chunk"])[plan["chunk"]]
    plan = plan[(fragments_in_chunk > 2) & (plan["length"] == plan["doc_length"])]
    return np.sort(plan["doc"][np.cumsum(plan["length"]) <= max_tokens])


def plan_views(
    buffer: Buffer, settings: Settings, more_strategies: list[str]
) -> dict[PackingView, np.ndarray]:
    """Return plans of each document alone, of each strategy as whole chunks, and of related groups."""
    views = {ALONE_VIEW: Packer(settings.with_options(strategy="pad")).plan_all(buffer, 1)}
    for strategy in ("random", "related", *more_strategies):
        packer = Packer(settings.with_options(strategy=strategy))
        views[PackingView(strategy, "chunk")] = packer.plan_all(buffer, 1)
    views[PackingView("related", "group")] = views[PackingView("related", "chunk")]
    return views


def forecast_savings(
    corpus: Buffer, docs: np.ndarray, views: dict[PackingView, np.ndarray]
) -> list[float]:
    """Return the bits a token that the forecast saves under each view, against each document alone.

    The plans number the documents by their positions in `docs`, which are rows of the corpus.
    """
    forecast = Forecast(corpus, docs)
    bits_a_token = {}
    for view, plan in views.items():
        corpus_plan = plan.copy()
        corpus_plan["doc"] = docs[plan["doc"]]
        opens_attention = mark_attention_starts(plan["chunk"], plan["group"], view.attention)
        bits = forecast.predict(corpus_plan, opens_attention).bits
        bits_a_token[view] = bits.sum() / forecast.lengths.sum()
    return [bits_a_token[ALONE_VIEW] - bits_a_token[view] for view in views]


def print_agreement(model_gains: list[Estimate], forecast_gains: list[float]) -> None:
    """Print how many pairs of views the model tells apart, and on how many the forecast agrees."""
    separated_count = 0
    agreed_count = 0
    for worse, better in permutations(range(len(model_gains)), 2):
        if model_gains[worse]["high"] < model_gains[better]["low"]:
            separated_count += 1
            if forecast_gains[worse] < forecast_gains[better]:
                agreed_count += 1
    print(
        f"The model's intervals part {separated_count} pairs, and the forecast agrees on "
        f"{agreed_count}."
    )


if __name__ == "__main__":
    main()
