"""A real model's loss with group attention against each document alone, and how it follows the score.

Even-numbered documents are for tuning and odd-numbered ones for reporting. A fragment that opens its
group sees the same as it would alone, so only the others are run; all count in the mean.
"""

import tempfile
from itertools import pairwise

import numpy as np
import torch
from common import corpus_parser

import defrag
from defrag.experiments.context_gain import copied_ngrams, load_model, token_losses

parser = corpus_parser(__doc__, chunk_size=1024)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--documents", type=int, default=300)
parser.add_argument("--threshold", type=float)
parser.add_argument("--tuning", action="store_true")
parser.add_argument("--bfloat16", action="store_true", help="for all but the logits, to save time")
args = parser.parse_args()

rng, rows = np.random.default_rng(0), []
with tempfile.TemporaryDirectory() as scratch:
    folder = defrag.pack(
        args.corpus,
        scratch,
        tokenizer=args.tokenizer,
        chunk_size=args.chunk_size,
        threshold=args.threshold,
    )
    model = load_model(args.model, folder._tokenizer, args.chunk_size).eval()
    if args.bfloat16:
        body = model.base_model
        body.forward = torch.autocast(model.device.type, torch.bfloat16)(body.forward)
    half = np.arange(0 if args.tuning else 1, folder.report()["ledger"]["records"], 2)
    # For each document: nats saved, those on copied n-grams, and tokens.
    sums = {doc: np.zeros(3) for doc in rng.permutation(half)[: args.documents].tolist()}
    for number, chunk in enumerate(folder):
        for place, (offset, doc, _, length, group) in enumerate(chunk.spans.tolist()):
            if doc not in sums:
                continue
            sums[doc][2] += length - 1
            first = chunk.spans["offset"][chunk.spans["group"] == group][0]
            if first < offset:
                alone = token_losses(model, chunk.tokens[offset : offset + length], length)
                seen = chunk.tokens[first : offset + length]
                grouped, copied = token_losses(model, seen, length), copied_ngrams(seen, length)
                saved = (alone - grouped)[1:]
                sums[doc][:2] += saved.sum(), saved[copied[1:]].sum()
                rows.append((folder.trace(chunk=number)[place]["score"], saved.sum(), length - 1))
    print(
        f"{len(sums)} documents; {folder.report()['packed']['related_context']:.1%} of tokens "
        "have related context"
    )

saved, copied, tokens = np.array(list(sums.values())).T
draws = rng.integers(len(sums), size=(10_000, len(sums)))
for name, values in (("all tokens", saved), ("without copied n-grams", saved - copied)):
    low, high = np.percentile(values[draws].sum(1) / tokens[draws].sum(1), [2.5, 97.5])
    print(f"{name}: {values.sum() / tokens.sum():+.4f} nats a token [{low:+.4f}, {high:+.4f}]")
scores, saved, tokens = np.array(rows).T
edges = [0, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.45, 1]
for low, high in pairwise(edges):
    if (among := (scores > low) & (scores <= high)).any():
        print(
            f"  score {low} to {high}: {among.sum()} fragments, {saved[among].sum() / tokens[among].sum():+.3f}"
        )
