"""The tuned encoder against plain SentenceTransformer.encode, and approximate search against exact."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import defrag
from defrag.cli.tables import comparison
from eval.common import corpus_parser, read_texts
from retrievers import DenseRetriever, Fragments
from retrievers.dense import vector_search

parser = corpus_parser(__doc__)
parser.add_argument("--topic-field")
parser.add_argument("--timed", type=int, default=1500, help="how many texts are timed")
parser.add_argument("--plain", type=Path, help="a .npy file that keeps the plain embeddings")
args = parser.parse_args()

texts, threads = read_texts(args.corpus), os.cpu_count() or 1
model, tuned = SentenceTransformer(DenseRetriever.model), DenseRetriever(cache=False)
encoders = {
    "plain": model.encode,
    "tuned": lambda batch: tuned.index(Fragments.from_texts(batch, threads=threads)),
}
rates = {}
for name, encode in encoders.items():
    encode(texts[:32])
    started = time.perf_counter()
    encode(texts[: args.timed])
    rates[name] = len(texts[: args.timed]) / (time.perf_counter() - started)
    print(f"{name}: {rates[name]:.0f} texts a second")
print(f"tuned is {rates['tuned'] / rates['plain']:.2f} times as fast", flush=True)

with tempfile.TemporaryDirectory() as scratch:
    path = args.plain or Path(scratch, "plain.npy")
    if not path.exists():
        np.save(path, model.encode(texts))
    vectors = np.load(path)
    result = defrag.compare(
        args.corpus, tokenizer=args.tokenizer, chunk_size=args.chunk_size, topic_field=args.topic_field,
        retrievers={"plain": DenseRetriever(embeddings=path), "tuned": "dense"},
    )  # fmt: skip
print(comparison(result))

queries = np.arange(len(vectors))
exact, approximate = (
    vector_search(vectors, threads, limit)(queries, 10, None)[0] for limit in (len(vectors), 0)
)
recall = (approximate[:, :, None] == exact[:, None, :]).any(axis=2).mean()
print(f"recall@10 of the approximate index: {recall:.3f}")
