"""Deal documents out to buffers that fit in a worker's memory."""

import math

import numpy as np

from retrievers._metadata import value_numbers

from .._arrays import Array, offsets_of
from .._settings import Settings
from .buffer import Buffer
from .topics import MOST_TOPICS, topic_of

_BASE_BYTES = 350 << 20  # the interpreter, the libraries and a tokenizer
_BUFFER_SHARE = 0.4  # of the rest; the margin is for the allocator and for larger vocabularies
_EMBEDDING_BYTES = 4000  # a document, for any retriever but BM25


def memory_costs(lengths: Array, settings: Settings) -> Array:
    """About how many bytes each document takes while its buffer is planned."""
    indexed = np.minimum(lengths, settings.chunk_size)
    each = 700 if settings.retriever == "bm25" else 700 + _EMBEDDING_BYTES
    signatures = 28 * np.minimum(indexed, 128)
    costs: Array = each + 7 * indexed + signatures + 400 * (lengths // settings.chunk_size)
    if settings.buffer_size:  # so that a buffer within its memory is within its size too
        costs = np.maximum(costs, _buffer_bytes(settings) // settings.buffer_size)
    return costs * (lengths > 0)


def _buffer_bytes(settings: Settings) -> int:
    return int((settings.memory_bytes - _BASE_BYTES) * _BUFFER_SHARE)


def buffer_count(cost: int, docs: int, settings: Settings) -> int:
    count = math.ceil(cost / _buffer_bytes(settings))
    if settings.buffer_size:
        return max(count, math.ceil(docs / settings.buffer_size))
    return count + (count > 1 and count % 2)  # an even number shares out better among workers


def routing_fields(settings: Settings) -> list[str]:
    """Documents with one value in these fields belong in one buffer."""
    return [name for name in (settings.within, settings.related_by) if name]


def deal(
    region: Buffer, buffers: int, settings: Settings, number: int, threads: int
) -> list[Array]:
    """Each buffer's rows of the region, ascending."""
    if buffers == 1:
        return [np.arange(len(region))]
    rng = np.random.default_rng(settings.seed_for("route", number))
    costs = memory_costs(region.lengths, settings)
    order = rng.permutation(len(region))
    if settings.retrieves and settings.routing == "similar":
        topic = topic_of(region, costs, min(buffers, MOST_TOPICS), rng, threads)
        order = order[np.argsort(topic[order], kind="stable")]
    for name in reversed(routing_fields(settings)):
        order = order[np.argsort(value_numbers(region.metadata[name])[order], kind="stable")]
    parts = even_parts(costs[order], buffers)
    return [np.sort(rows) for rows in np.split(order, np.searchsorted(parts, range(1, buffers)))]


def even_parts(costs: Array, parts: int) -> Array:
    """Cut a sequence into runs of about equal cost; each item's run."""
    before = offsets_of(costs)
    return np.array((before[:-1] + 0.5) / before[-1] * parts, np.int64)
