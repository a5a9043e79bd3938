"""Time retrieval and planning on one core, against bm25s indexing and querying every document."""

import statistics
import time
from collections.abc import Callable

import bm25s
import numpy as np

from defrag.plan.planner import Packer
from defrag.settings import Settings
from eval.common import make_corpus_parser, read_texts, tokenize_corpus

QUERY_TERMS = 300
NEIGHBOURS = 16
WARM_UP_DOCUMENTS = 500

parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()
texts = read_texts(args.corpus)
buffer = tokenize_corpus(args.corpus, args.tokenizer)


def run_defrag(document_count: int) -> None:
    packer = Packer(Settings.from_options(args.chunk_size, {}))
    rows = np.arange(min(document_count, len(buffer)))
    packer.plan_all(buffer.take(rows), threads=1)


def run_bm25s(document_count: int) -> None:
    terms = bm25s.tokenize(texts[:document_count], show_progress=False)
    index = bm25s.BM25(backend="numba")
    index.index(terms, show_progress=False)
    queries = bm25s.tokenization.Tokenized([ids[:QUERY_TERMS] for ids in terms.ids], terms.vocab)
    index.retrieve(queries, k=NEIGHBOURS, n_threads=1, show_progress=False)


def time_whole_corpus(run: Callable[[int], None]) -> float:
    started = time.perf_counter()
    run(len(texts))
    return time.perf_counter() - started


# A small first run compiles the kernels of both.
run_defrag(WARM_UP_DOCUMENTS)
run_bm25s(WARM_UP_DOCUMENTS)

defrag_seconds = []
bm25s_seconds = []
for _ in range(args.runs):
    defrag_seconds.append(time_whole_corpus(run_defrag))
    bm25s_seconds.append(time_whole_corpus(run_bm25s))
defrag_median = statistics.median(defrag_seconds)
bm25s_median = statistics.median(bm25s_seconds)
times = f"defrag {defrag_median:.2f} s, bm25s {bm25s_median:.2f} s"
print(f"median of {args.runs}: {times}: {bm25s_median / defrag_median:.1f} times as fast")
