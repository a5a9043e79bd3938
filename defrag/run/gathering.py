# Temporary, until the callers use `defrag.folder.write`.
from collections.abc import Iterator

from defrag.documents.table import TokenStore
from defrag.folder.shards import Chunks
from defrag.folder.write import gather_chunks, gather_in_batches
from defrag.run.job import Setup
from defrag.support.arrays import Array


def gather_batches(setup: Setup, store: TokenStore, plan: Array, first: int) -> Iterator[Chunks]:
    return gather_in_batches(store, plan, first, setup.chunk_format)


def gather(setup: Setup, store: TokenStore, spans: Array) -> Chunks:
    return gather_chunks(store, spans, setup.chunk_format)
