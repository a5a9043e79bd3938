"""What a strategy declares, what it is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retrievers import Fragments, LinkRetriever, Retriever, traits_of
from retrievers._shared.values import link_pairs

from .._documents.buffer import OWN_ID, Buffer
from .._options.options import PlanOptions, StrategyName
from .._support.arrays import Array
from .._support.lazy import lazy
from .duplicates import Duplicates
from .neighbours import CheckedSearch, Graph, Neighbours
from .plan import concatenated, spans, split_long

USUAL_NEIGHBOURS = 16  # In-Context Pretraining's


@dataclass(frozen=True)
class Task:
    """Documents that are planned together. In a plan of them, `doc` is a row of the buffer."""

    buffer: Buffer
    chunk_size: int
    options: PlanOptions
    retriever: Retriever | None
    rng: np.random.Generator
    threads: int
    #: Each document's value of --within, if they have several. Only equal ones may share a chunk.
    keys: Array | None = None

    @lazy
    def links(self) -> tuple[Array, Array]:
        """The documents that link, and those that they link to."""
        field, fields = traits_of(self.retriever).link_field, self.buffer.metadata
        return link_pairs(fields[field], fields[OWN_ID]) if field else link_pairs([], [])

    def keys_of(self, docs: Array) -> Array:
        return np.zeros(len(docs), np.int64) if self.keys is None else self.keys[docs]

    def cut(self, stream: Array) -> Array:
        """The spans end to end, cut into chunks."""
        stream = stream[np.argsort(self.keys_of(stream["doc"]), kind="stable")]
        return concatenated(stream, self.chunk_size, self.keys_of(stream["doc"]))

    def pieces(self) -> tuple[Array, Array]:
        return split_long(self.buffer.lengths, self.chunk_size)

    def in_order(self, order: Array) -> Array:
        """The documents end to end, cut into chunks."""
        return self.cut(spans(doc=order, length=self.buffer.lengths[order]))


@dataclass
class Relations:
    """How a task's documents relate, worked out when it is asked for.

    Retrieval sees one fragment of each document, its node: the piece that has to find company.
    """

    task: Task
    nodes: Array
    k: int = USUAL_NEIGHBOURS
    #: Each node's bundle, if some must stay together.
    bundle_of: Array | None = None

    @lazy
    def node_of(self) -> Array:
        """Each document's node, or -1."""
        found = np.full(len(self.task.buffer), -1)
        found[self.nodes["doc"]] = np.arange(len(self.nodes))
        return found

    @lazy
    def fragments(self) -> Fragments:
        docs, starts, lengths = (self.nodes[name] for name in ("doc", "start", "length"))
        return self.task.buffer.fragments(docs, starts, lengths, self.task.threads)

    @lazy
    def duplicates(self) -> Duplicates:
        return Duplicates(self.fragments)

    @lazy
    def search(self) -> CheckedSearch:
        assert self.task.retriever is not None
        return CheckedSearch(self.task.retriever, self.fragments)

    @lazy
    def neighbours(self) -> Neighbours:
        task, threshold = self.task, self.task.options["threshold"]
        if threshold and traits_of(task.retriever).link_field:  # a link always relates
            threshold = min(threshold, LinkRetriever.least_score)
        if task.keys is None:
            return self.search.neighbours(self.k, threshold)
        # Each of these values has too few fragments to tell what chance gives within it.
        assert task.retriever is not None
        threshold = task.retriever.threshold if threshold is None else threshold
        found, keys = self.search.neighbours(self.k, threshold), task.keys[self.nodes["doc"]]
        return found.only(keys[found.ids] == keys[:, None])

    @lazy
    def graph(self) -> Graph:
        return self.neighbours.graph()


@dataclass(frozen=True)
class Strategy:
    name: StrategyName
    #: Gives a plan in which no two keys share a chunk; and the relations, if it `retrieves`.
    plan: Callable[[Task], tuple[Array, Relations | None]]
    #: Whether it fills every chunk but the last by cutting documents.
    cuts: bool = False
    retrieves: bool = False
    #: Whether it aims at --fill, or with --exact at no padding.
    aims_at_fill: bool = False
    #: Whether it can do what --keep-together asks.
    keeps_sets: bool = False
    #: Whether it is the shuffle of the whole input that the others are measured against.
    is_baseline: bool = False
