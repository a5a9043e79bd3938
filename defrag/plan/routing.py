"""Deal documents out to buffers that fit in a worker's memory."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.documents.constraints import Tying, keys_by
from defrag.options import Settings
from defrag.plan.links import Clusters, clusters
from defrag.plan.strategy import Strategy
from defrag.plan.topics import MOST_TOPICS, topic_of
from defrag.support.arrays import Array, changes, offsets_of, random_stream
from defrag.support.errors import DefragError, bytes_of

_BASE_BYTES = 350 << 20  # the interpreter, the libraries and a tokenizer
_BUFFER_SHARE = 0.4  # of the rest; the margin is for the allocator and for larger vocabularies
# What planning with BM25 holds for a document, an indexed token, a signature's term, a full piece.
_DOCUMENT_BYTES, _TOKEN_BYTES, _TERM_BYTES, _PIECE_BYTES = 700, 7, 28, 400
_TERMS = 128
_LINK_BYTES = 4000  # a document's links as Python strings, if it has some fifty


def _buffer_bytes(memory: str | int) -> int:
    if (size := bytes_of("--memory", memory)) < 512 << 20:
        raise DefragError(f"--memory must be at least 512MB, not {memory}")
    return int((size - _BASE_BYTES) * _BUFFER_SHARE)


class Router:
    """Its attributes are all that the buffers depend on, beside the tokens."""

    def __init__(self, settings: Settings, strategy: Strategy, tying: Tying, extra: int) -> None:
        """`extra` is the bytes that the retriever takes for a document, beyond BM25's."""
        self.chunk_size, options = settings.chunk_size, settings.options
        self.tying, self.seed = replace(tying, order_by=None), options["seed"]
        self.buffer_size, self.retriever_bytes = options["buffer_size"], extra
        self.buffer_bytes = most = _buffer_bytes(options["memory"])
        #: The most that a buffer's documents may cost.
        self.capacity = most - most % min(self.buffer_size or 1, most)
        self.by_topic = strategy.retrieves and options["routing"] == "similar"
        #: Whether a buffer must be a sample of the whole input.
        self.at_random = strategy.is_baseline

    def clusters(self, buffers: Iterable[Buffer], records: int, scratch: Path | None) -> Clusters:
        parts = ((own.docs, self.costs(own.lengths), self.tying.hashed(own)) for own in buffers)
        return clusters(parts, records, self.capacity, scratch)

    def costs(self, lengths: Array) -> Array:
        """About how many bytes each document takes while its buffer is planned."""
        indexed = np.minimum(lengths, self.chunk_size)
        costs: Array = _TOKEN_BYTES * indexed + _TERM_BYTES * np.minimum(indexed, _TERMS)
        costs += _DOCUMENT_BYTES + self.retriever_bytes + lengths // self.chunk_size * _PIECE_BYTES
        costs += _LINK_BYTES if self.tying.link_field else 0
        if self.buffer_size:  # so that a buffer within its memory is within its size too
            costs = np.maximum(costs, self.buffer_bytes // self.buffer_size)
        return costs * (lengths > 0)

    def buffer_count(self, cost: int, docs: int) -> int:
        count = math.ceil(cost / self.buffer_bytes)
        if self.buffer_size:
            return max(count, math.ceil(docs / self.buffer_size))
        return count + count % 2 if count > 1 else count  # an even number shares out among workers

    def deal(
        self, region: Buffer, buffers: int, number: int, threads: int, roots: Array | None = None
    ) -> list[Array]:
        """Each buffer's rows of the region, ascending. Rows with one root stay together, which may
        take a few more buffers."""
        if buffers == 1:
            return [np.arange(len(region))]
        rng, costs = random_stream(self.seed, "route", number), self.costs(region.lengths)
        order = rng.permutation(len(region))
        if self.by_topic:
            topic = topic_of(region, costs, min(buffers, MOST_TOPICS), rng, threads)
            order = order[np.argsort(topic[order], kind="stable")]
        order = order[np.argsort(keys_by(region, self.tying.sorting)[order], kind="stable")]
        if roots is None:
            edges = np.searchsorted(even_parts(costs[order], buffers), range(1, buffers))
        else:
            # A cluster goes where its middle document would, which tends to be its main topic.
            by_root = order[np.argsort(roots[order], kind="stable")]
            firsts = np.flatnonzero(changes(roots[by_root]))
            counts = np.diff(firsts, append=len(roots))
            places = np.repeat(np.argsort(order)[by_root[firsts + counts // 2]], counts)
            order = by_root[np.argsort(places, kind="stable")]
            borders = np.flatnonzero(np.append(changes(roots[order]), True))
            edges = borders[_cuts(offsets_of(costs[order])[borders], buffers, self.capacity)]
        return [np.sort(rows) for rows in np.split(order, edges)]


def _cuts(before: Array, parts: int, capacity: int) -> list[int]:
    """Where to cut items with these running costs, into at least `parts` even runs within capacity."""
    cuts = [0]
    while left := int(before[-1] - before[start := cuts[-1]]):
        share = left / max(parts + 1 - len(cuts), math.ceil(left / capacity))
        most = np.searchsorted(before, before[start] + capacity, "right") - 1
        cuts.append(int(max(min(np.searchsorted(before, before[start] + share), most), start + 1)))
    return cuts[1:-1]


def even_parts(costs: Array, parts: int) -> Array:
    """Cut a sequence into runs of about equal cost; each item's run."""
    before = offsets_of(costs)
    return np.array((before[:-1] + 0.5) / before[-1] * parts, np.int64)
