"""Compare the tuned encoder with plain SentenceTransformer.encode, and approximate search with exact."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import defrag
from defrag.experiments.text import format_comparison
from eval.common import make_corpus_parser, read_texts
from retrievers import DenseRetriever, Fragments
from retrievers.dense import index_vectors

parser = make_corpus_parser(__doc__)
parser.add_argument("--topic-field")
parser.add_argument("--timed", type=int, default=1500, help="how many texts are timed")
parser.add_argument("--plain", type=Path, help="a .npy file that keeps the plain embeddings")
args = parser.parse_args()

texts = read_texts(args.corpus)
threads = os.cpu_count() or 1
plain_model = SentenceTransformer(DenseRetriever.model)
tuned_retriever = DenseRetriever(cache=False)


def encode_tuned(batch: list[str]) -> None:
    tuned_retriever.index(Fragments.from_texts(batch, threads=threads))


def measure_rate(name: str, encode: Callable[[list[str]], object]) -> float:
    """Print and return how many texts an encoder embeds in a second, after warming it up."""
    encode(texts[:32])
    timed_texts = texts[: args.timed]
    started = time.perf_counter()
    encode(timed_texts)
    rate = len(timed_texts) / (time.perf_counter() - started)
    print(f"{name}: {rate:.0f} texts a second")
    return rate


# Compare the two encoders' speed.
plain_rate = measure_rate("plain", plain_model.encode)
tuned_rate = measure_rate("tuned", encode_tuned)
print(f"tuned is {tuned_rate / plain_rate:.2f} times as fast", flush=True)

# Compare the quality of the packings that they lead to.
with tempfile.TemporaryDirectory() as scratch:
    path = args.plain or Path(scratch, "plain.npy")
    if not path.exists():
        np.save(path, plain_model.encode(texts))
    vectors = np.load(path)
    result = defrag.compare(
        args.corpus,
        tokenizer=args.tokenizer,
        chunk_size=args.chunk_size,
        topic_field=args.topic_field,
        retrievers={"plain": DenseRetriever(embeddings=path), "tuned": "dense"},
    )
print(format_comparison(result))

# Measure how many of the exact neighbours the approximate index finds.
queries = np.arange(len(vectors))
exact_ids, _ = index_vectors(vectors, threads, max_exact=len(vectors))(queries, 10, None)
approximate_ids, _ = index_vectors(vectors, threads, max_exact=0)(queries, 10, None)
recall = (approximate_ids[:, :, None] == exact_ids[:, None, :]).any(axis=2).mean()
print(f"recall@10 of the approximate index: {recall:.3f}")
