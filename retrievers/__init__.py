"""Retrievers say which fragments are alike. They know nothing of chunks."""

from retrievers.bm25 import BM25Retriever
from retrievers.combined import HybridRetriever, LinkRetriever, MetadataRetriever
from retrievers.dense import DenseRetriever
from retrievers.protocol import Fragments, Retriever, RetrieverError, Search, traits_of
from retrievers.rank_bm25 import RankBM25Retriever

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
