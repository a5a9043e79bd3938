"""What a strategy declares, what it is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrievers import Fragments, Retriever

from .._core.arrays import Array
from .._core.buffer import Buffer
from .._core.options import PlanOptions, StrategyName
from .._core.plan import concatenated, spans, split_long
from .duplicates import Duplicates
from .neighbours import CheckedSearch, Graph, Neighbours, undirected

USUAL_NEIGHBOURS = 16  # In-Context Pretraining's


@dataclass(frozen=True)
class Task:
    """Documents that may share chunks. In a plan of them, `doc` is a row of the buffer."""

    buffer: Buffer
    chunk_size: int
    options: PlanOptions
    retriever: Retriever | None
    rng: np.random.Generator
    threads: int

    def pieces(self) -> tuple[Array, Array]:
        return split_long(self.buffer.lengths, self.chunk_size)

    def in_order(self, order: Array) -> Array:
        """The documents end to end, cut into chunks."""
        return concatenated(spans(doc=order, length=self.buffer.lengths[order]), self.chunk_size)


@dataclass
class Relations:
    """How a task's documents relate, worked out when it is asked for.

    Retrieval sees one fragment of each document, its node: the piece that has to find company.
    """

    task: Task
    nodes: Array
    k: int = USUAL_NEIGHBOURS

    @cached_property
    def node_of(self) -> Array:
        """Each document's node, or -1."""
        found = np.full(len(self.task.buffer), -1)
        found[self.nodes["doc"]] = np.arange(len(self.nodes))
        return found

    @cached_property
    def fragments(self) -> Fragments:
        docs, starts, lengths = (self.nodes[name] for name in ("doc", "start", "length"))
        return self.task.buffer.fragments(docs, starts, lengths, self.task.threads)

    @cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates(self.fragments)

    @cached_property
    def search(self) -> CheckedSearch:
        assert self.task.retriever is not None
        return CheckedSearch(self.task.retriever, self.fragments)

    @cached_property
    def neighbours(self) -> Neighbours:
        return self.search.neighbours(self.k, self.task.options["threshold"])

    @cached_property
    def graph(self) -> Graph:
        """Of the pairs that are related."""
        ids, scores, *_ = self.neighbours
        return undirected(np.where(self.neighbours.related(), ids, np.int32(-1)), scores)


@dataclass(frozen=True)
class Strategy:
    name: StrategyName
    #: Gives a plan in which a partial chunk comes last; and the relations, if it `retrieves`.
    plan: Callable[[Task], tuple[Array, Relations | None]]
    #: Whether it fills every chunk but the last by cutting documents.
    cuts: bool = False
    retrieves: bool = False
    #: Whether it aims at --fill, or with --exact at no padding.
    aims_at_fill: bool = False
    #: Whether it is the shuffle of the whole input that the others are measured against.
    is_baseline: bool = False
