"""Retrievers say which fragments of text are alike. They know nothing of chunks, or of defrag.

The names in `__all__` are the public interface. Start reading at `protocol.py`. The other modules are:

- `bm25.py`, `rank_bm25.py`, `dense.py` and `combined.py`: the built-in retrievers.
- `terms.py`: counts the words of fragments, straight from their token ids.
- `calibration.py`: checks a retriever's answers, and finds the score above which a pair is related.
- `kernels.py` and `values.py`: numba helpers and rules for field values, which defrag uses too.
"""

from retrievers.bm25 import BM25Retriever
from retrievers.dense import DenseRetriever
from retrievers.protocol import Fragments, Retriever, RetrieverError, Search, traits_of
from retrievers.rank_bm25 import RankBM25Retriever

# isort: split
# defrag's messages list retrievers in the order of these imports, so the combined ones come last.
from retrievers.combined import HybridRetriever, LinkRetriever, MetadataRetriever

__all__ = [
    "BM25Retriever",
    "DenseRetriever",
    "Fragments",
    "HybridRetriever",
    "LinkRetriever",
    "MetadataRetriever",
    "RankBM25Retriever",
    "Retriever",
    "RetrieverError",
    "Search",
    "traits_of",
]
