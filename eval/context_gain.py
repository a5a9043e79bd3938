"""Measure what a pretrained model saves with group attention, and how that follows the score.

The saving is against seeing each document alone. Even-numbered documents are for tuning, and
odd-numbered ones for reporting. A fragment that opens its group sees the same as it would alone, so
only the others are run through the model. All of them count in the mean.
"""

import argparse
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from common import make_corpus_parser

import defrag
from defrag.experiments.context_gain import (
    LanguageModel,
    compute_token_losses,
    find_copied_tokens,
    load_model,
)

BOOTSTRAP_DRAWS = 10_000
SCORE_EDGES = [0, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.45, 1]


@dataclass
class DocumentSaving:
    """The nats that group attention saves on one document, and the document's predicted tokens."""

    nats: float = 0.0
    nats_on_copied_tokens: float = 0.0
    tokens: int = 0


class FragmentSaving(NamedTuple):
    """The nats saved on a fragment that follows another of its group, and its retriever's score."""

    score: float
    nats: float
    tokens: int


def main() -> None:
    args = parse_arguments()
    rng = np.random.default_rng(0)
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

        report = folder.report()
        first_doc = 0 if args.tuning else 1
        candidates = np.arange(first_doc, report["ledger"]["records"], 2)
        docs = rng.permutation(candidates)[: args.documents].tolist()
        documents, fragments = measure_savings(model, folder, docs)

    related_share = report["packed"]["related_context"]
    print(f"{len(documents)} documents; {related_share:.1%} of tokens have related context")
    print_mean_savings(documents, rng)
    print_savings_by_score(fragments)


def parse_arguments() -> argparse.Namespace:
    parser = make_corpus_parser(__doc__, chunk_size=1024)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--documents", type=int, default=300)
    parser.add_argument("--threshold", type=float)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument(
        "--bfloat16", action="store_true", help="for all but the logits, to save time"
    )
    return parser.parse_args()


def measure_savings(
    model: LanguageModel, folder: defrag.PackedFolder, docs: list[int]
) -> tuple[list[DocumentSaving], list[FragmentSaving]]:
    """Return the savings on each of these documents, and on those of their fragments with context."""
    documents = {doc: DocumentSaving() for doc in docs}
    fragments = []
    for chunk_number, chunk in enumerate(folder):
        for row, (offset, doc, _, length, group) in enumerate(chunk.spans.tolist()):
            if doc not in documents:
                continue
            # A fragment's first token cannot be predicted alone, so it never counts.
            documents[doc].tokens += length - 1
            group_offset = chunk.spans["offset"][chunk.spans["group"] == group][0]
            if offset == group_offset:
                continue
            with_context = chunk.tokens[group_offset : offset + length]
            losses_alone = compute_token_losses(model, with_context[-length:], length)
            losses_in_group = compute_token_losses(model, with_context, length)
            saved = (losses_alone - losses_in_group)[1:]
            is_copied = find_copied_tokens(with_context, length)[1:]
            documents[doc].nats += saved.sum()
            documents[doc].nats_on_copied_tokens += saved[is_copied].sum()
            score = folder.trace(chunk=chunk_number)[row]["score"]
            fragments.append(FragmentSaving(score, saved.sum(), length - 1))
    return list(documents.values()), fragments


def print_mean_savings(documents: list[DocumentSaving], rng: np.random.Generator) -> None:
    """Print the nats saved a token, with and without copied n-grams, and bootstrap 95% intervals."""
    all_nats = np.array([document.nats for document in documents])
    copied_nats = np.array([document.nats_on_copied_tokens for document in documents])
    tokens = np.array([document.tokens for document in documents])
    draws = rng.integers(len(documents), size=(BOOTSTRAP_DRAWS, len(documents)))
    nats_by_label = {"all tokens": all_nats, "without copied n-grams": all_nats - copied_nats}
    for label, nats in nats_by_label.items():
        resampled_means = nats[draws].sum(axis=1) / tokens[draws].sum(axis=1)
        low, high = np.percentile(resampled_means, [2.5, 97.5])
        print(f"{label}: {nats.sum() / tokens.sum():+.4f} nats a token [{low:+.4f}, {high:+.4f}]")


def print_savings_by_score(fragments: list[FragmentSaving]) -> None:
    """Print the nats saved a token for the fragments in each range of scores."""
    for low, high in pairwise(SCORE_EDGES):
        in_range = [fragment for fragment in fragments if low < fragment.score <= high]
        if in_range:
            nats = sum(fragment.nats for fragment in in_range)
            tokens = sum(fragment.tokens for fragment in in_range)
            print(f"  score {low} to {high}: {len(in_range)} fragments, {nats / tokens:+.3f}")


if __name__ == "__main__":
    main()
