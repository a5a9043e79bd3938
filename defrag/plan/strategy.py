"""What a strategy declares, what it is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.documents.constraints import Ties
from defrag.options import Need, PlanOptions, StrategyName
from defrag.plan.repetition import Boilerplate, Duplicates
from defrag.plan.retrieval import Graph, Neighbours, NodeSearch, text_numbers
from defrag.plan.spans import concatenated, spans, split_long
from defrag.support.arrays import Array, lazy
from retrievers import Fragments, Retriever, traits_of
from retrievers.combined import FollowedLinks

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
    ties: Ties
    #: Only documents with equal keys may share a chunk. None if all may.
    keys: Array | None = None
    #: The most fragments in a chunk, once a plan without that bound has broken it; and what was
    #: retrieved for that plan.
    max_spans: int | None = None
    relations: "Relations | None" = None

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
        lengths = self.buffer.lengths[order]
        return self.cut(spans(doc=order, length=lengths, doc_length=lengths))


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
    def boilerplate(self) -> Boilerplate:
        return Boilerplate.of(self.fragments, self.duplicates.family)

    def search(self) -> NodeSearch:
        """A new one. Its index is the largest thing that a worker holds, so it is not kept."""
        task, links = self.task, None
        assert task.retriever is not None
        if (pairs := task.ties.links) is not None:
            ends = self.node_of[np.stack(pairs)]
            sources, targets = ends[:, (ends >= 0).all(axis=0)]
            links = FollowedLinks(sources, targets, len(self.nodes))
        content = partial(self.boilerplate.cut_from, self.fragments)
        keys = task.keys_of(self.nodes["doc"])
        text_of = text_numbers(content, self.duplicates.family, task.retriever, keys)
        return NodeSearch(task.retriever, content, text_of, links)

    @lazy
    def neighbours(self) -> Neighbours:
        task, threshold = self.task, self.task.options["threshold"]
        if task.keys is None:
            return self.search().neighbours(self.k, threshold)
        # Each of these values has too few fragments to tell what chance gives within it.
        threshold = traits_of(task.retriever).threshold if threshold is None else threshold
        found, keys = self.search().neighbours(self.k, threshold), task.keys[self.nodes["doc"]]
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
    #: Whether it keeps to a task's `max_spans`.
    bounds_spans: bool = False
    #: Whether it is the shuffle of the whole input that the others are measured against.
    is_baseline: bool = False

    def lacks(self, exact: bool) -> Need:
        """What options cannot act on under it."""
        has = {
            Need.RETRIEVER: self.retrieves,
            Need.FILL_TARGET: self.aims_at_fill,
            Need.WHOLE_SETS: self.keeps_sets and not exact,
            Need.SLOTS: self.bounds_spans and not exact,
            Need.CUTS: self.cuts or (self.aims_at_fill and exact),
        }
        return Need(sum(need.value for need in has if not has[need]))
