"""Retrievers say which fragments are alike. They know nothing of chunks."""

from ._bm25.rank_bm25 import RankBM25Retriever
from ._bm25.retriever import BM25Retriever
from ._dense.retriever import DenseRetriever
from ._fields.links import LinkRetriever
from ._fields.metadata import MetadataRetriever
from ._hybrid import HybridRetriever
from ._protocol import Fragments, Retriever, RetrieverError, Search, traits_of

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
