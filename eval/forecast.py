"""Does the forecast rank packings as a pretrained model does?

The model has to read every packing whole, so it gets a small corpus in which documents still have
relatives: those of some chunks of a related packing. The forecast scores the same documents.
"""

from itertools import combinations

import numpy as np
from common import corpus_parser, tokenized

from defrag.batches.layout import span_openers
from defrag.experiments.context_gain import ALONE, context_gain, load_model
from defrag.experiments.measures import Forecast
from defrag.options import Settings
from defrag.plan.planner import Packer
from defrag.tokenize.load import load_tokenizer

parser = corpus_parser(__doc__, chunk_size=1024)
parser.set_defaults(tokenizer="distilbert/distilgpt2")
parser.add_argument(
    "--tokens", type=int, default=20_000, help="that the model reads of each packing"
)
parser.add_argument("--strategies", nargs="*", default=["best-fit", "path"], help="further ones")
args = parser.parse_args()

settings, corpus = Settings.of(args.chunk_size, {}), tokenized(args.corpus, args.tokenizer)
model = load_model(
    args.tokenizer, load_tokenizer(args.tokenizer, settings.options), args.chunk_size
)
plan = Packer(Settings.of(2048, {})).plan_all(corpus, 1)
plan = plan[
    (np.bincount(plan["chunk"])[plan["chunk"]] > 2) & (plan["length"] == plan["doc_length"])
]
docs = np.sort(plan["doc"][np.cumsum(plan["length"]) <= args.tokens])
buffer, forecast = corpus.take(docs), Forecast(corpus, docs)

names = {ALONE: "pad", **{name: name for name in ("random", "related", *args.strategies)}}
plans = {name: Packer(settings.but(strategy=names[name])).plan_all(buffer, 1) for name in names}
views = {(name, "document" if name == ALONE else "chunk"): plans[name] for name in plans}
views["related", "group"] = plans["related"]
rows = context_gain(model, buffer, views, settings, len(docs), True)["rows"]

print(f"{len(docs)} documents, {buffer.lengths.sum():,} tokens; saved a token over each alone")
print("| packing, attention | the model's nats | the forecast's bits |\n|---|---|---|")
bits = {}
for row, ((name, attention), own) in zip(rows, views.items(), strict=True):
    numbered = own.copy()
    numbered["doc"] = docs[own["doc"]]
    opens = span_openers(own["chunk"], own["group"], attention)
    bits[name, attention] = forecast.of(numbered, opens).bits.sum() / buffer.lengths.sum()
    row["forecast"] = bits[ALONE, "document"] - bits[name, attention]
    gain = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format_map(row["over_alone"])
    print(f"| {name}, {attention} | {gain} | {row['forecast']:+.3f} |")
pairs = (sorted(pair, key=lambda row: row["over_alone"]["mean"]) for pair in combinations(rows, 2))
parted = [(a, b) for a, b in pairs if a["over_alone"]["high"] < b["over_alone"]["low"]]
agreed = sum(worse["forecast"] < better["forecast"] for worse, better in parted)
print(f"The model's intervals part {len(parted)} pairs, and the forecast agrees on {agreed}.")
