"""On one core: retrieval and planning, against bm25s indexing and answering a query a document."""

import statistics
import time

import bm25s
import numpy as np

from defrag.options import Settings
from defrag.plan.planner import Packer
from eval.common import corpus_parser, read_texts, tokenized

QUERY_TERMS, NEIGHBOURS = 300, 16

parser = corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()
texts, buffer = read_texts(args.corpus), tokenized(args.corpus, args.tokenizer)


def ours(count: int) -> None:
    packer = Packer(Settings.of(args.chunk_size, {}))
    packer.plan_all(buffer.take(np.arange(min(count, len(buffer)))), threads=1)


def theirs(count: int) -> None:
    terms = bm25s.tokenize(texts[:count], show_progress=False)
    index = bm25s.BM25(backend="numba")
    index.index(terms, show_progress=False)
    queries = bm25s.tokenization.Tokenized([ids[:QUERY_TERMS] for ids in terms.ids], terms.vocab)
    index.retrieve(queries, k=NEIGHBOURS, n_threads=1, show_progress=False)


seconds: dict[str, list[float]] = {"defrag": [], "bm25s": []}
for count in (500, *[len(texts)] * args.runs):
    for name, run in zip(seconds, (ours, theirs), strict=True):
        started = time.perf_counter()
        run(count)
        seconds[name].append(time.perf_counter() - started)
# The first, small run only compiles both sides' kernels.
defrag, peer = (statistics.median(found[1:]) for found in seconds.values())
print(
    f"median of {args.runs}: defrag {defrag:.2f} s, bm25s {peer:.2f} s: {peer / defrag:.1f} times as fast"
)
