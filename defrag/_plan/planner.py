"""The packing core: every caller turns a buffer into a plan through `Planner`."""

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from retrievers import BM25Retriever, Fragments, RankBM25Retriever, Retriever
from retrievers._metadata import value_numbers

from .._arrays import Array, rows_by_value
from .._settings import Settings
from . import related, walks
from .best_fit import best_fit
from .budget import Budget, budget_for
from .buffer import Buffer
from .cuts import short_piece_places
from .duplicates import Duplicates
from .groups import grouped, related_order
from .neighbours import CheckedSearch, Graph, undirected
from .plan import (
    chunk_count,
    concatenated,
    joined,
    laid_out,
    poured,
    spans,
    split_long,
    whole_documents,
    without_partial_end,
)
from .regroup import regroup


def planners(
    buffer: Buffer,
    settings: Settings,
    retriever: Retriever | None,
    number: int,
    threads: int,
    input_tokens: float,
) -> Iterator[tuple[Array, "Planner"]]:
    """A planner, and its rows, for each part of buffer `number` whose documents may share chunks."""
    rng = np.random.default_rng(settings.seed_for("plan", number))
    keys = (
        value_numbers(buffer.metadata[settings.within])
        if settings.within
        else np.zeros(len(buffer))
    )
    for _, rows in rows_by_value(keys):
        yield rows, Planner(buffer.take(rows), settings, retriever, rng, threads, input_tokens)


def ends_joined(ends: list[Array], settings: Settings) -> tuple[Array, Array]:
    """Chunks from the partial last chunks of several plans, and the spans that are left out."""
    plan = joined(ends)
    if not settings.within:
        if chunk_count(plan) > 1:
            plan = concatenated(plan, settings.chunk_size)
        return (
            without_partial_end(plan, settings.chunk_size)
            if settings.drop_last
            else (plan, plan[:0])
        )
    return (plan[:0], plan) if settings.drop_last else (plan, plan[:0])


class Planner:
    """Plans one buffer. In its plans `doc` is a row of the buffer, and a partial chunk comes last.

    Retrieval sees one fragment of each document, its node: the piece that has to find company.
    `input_tokens` counts the tokens of all buffers; a stream has no end.
    """

    def __init__(
        self,
        buffer: Buffer,
        settings: Settings,
        retriever: Retriever | None,
        rng: np.random.Generator,
        threads: int = 1,
        input_tokens: float = math.inf,
    ) -> None:
        self._buffer, self._settings, self._rng = buffer, settings, rng
        self._input_tokens = input_tokens
        self._retriever, self._threads, self._size = retriever, threads, settings.chunk_size
        places = buffer.lengths // self._size
        if settings.strategy == "related" and not settings.exact:
            places = short_piece_places(buffer, self._size, threads)
        self._full, self._loose = split_long(buffer.lengths, self._size, places)
        self._nodes = self._loose
        if settings.strategy == "path":
            self._nodes = spans(
                doc=np.arange(len(buffer)), length=buffer.lengths.clip(max=self._size)
            )
        self._node_of = np.full(len(buffer), -1)
        self._node_of[self._nodes["doc"]] = np.arange(len(self._nodes))

    def plan_and_end(self) -> tuple[Array, Array]:
        """The plan; apart from it, the partial last chunk of a strategy that cuts."""
        plan = self.plan()
        return without_partial_end(plan, self._size) if self._settings.cuts else (plan, plan[:0])

    def plan(self) -> Array:
        strategies = {
            "related": self._related, "best-fit": self._best_fit, "random": self._random,
            "pad": self._pad, "chain": self._chain, "path": self._path,
        }  # fmt: skip
        return self._finished(strategies[self._settings.strategy](), self._settings.cuts)

    def baseline(self) -> Array:
        """Random packing of the same documents, grouped by the same neighbours."""
        return self._finished(self._random(), check_pieces=False)

    def families(self) -> Array:
        """Each document's family of near-duplicates, or -1."""
        families: Array = np.append(self._duplicates.family, -1)[self._node_of]
        return families

    def _related(self) -> Array:
        loose = self._loose.copy()
        if not len(loose):
            return self._full
        loose["chunk"] = chunk_of = self._assigned(loose["length"])
        unfinished = loose["start"] + loose["length"] < self._buffer.lengths[loose["doc"]]
        order = related_order(chunk_of, self._fragments, unfinished, self._graph, self._threshold)
        plan = laid_out(loose[order])
        return joined(
            [self._full, _gaps_closed(plan, self._size) if self._settings.exact else plan]
        )

    def _assigned(self, sizes: Array) -> Array:
        size, budget, family = self._size, self._budget, self._duplicates.family
        tokens = int(self._buffer.lengths.sum())
        allowance = int(tokens / (self._settings.fill * size)) - len(self._full)
        edges = related.weigh(sizes, *self._neighbours, family, size)
        chunk_of = related.assign(sizes, edges, family, size, allowance, budget, self._rng)
        work = budget.spare_work * tokens
        by_words = isinstance(self._retriever, BM25Retriever | RankBM25Retriever)
        regroup(chunk_of, self._fragments, edges, family, size, work, by_words, self._rng)
        return chunk_of

    def _best_fit(self) -> Array:
        loose = self._rng.permutation(self._loose)
        loose["chunk"] = best_fit(loose["length"], self._size)
        return joined([self._full, laid_out(loose)])

    def _random(self) -> Array:
        order = self._rng.permutation(len(self._buffer))
        return concatenated(whole_documents(self._buffer.lengths, order), self._size)

    def _pad(self) -> Array:
        loose = self._loose.copy()
        loose["chunk"] = np.arange(len(loose))
        return joined([self._full, loose])

    def _chain(self) -> Array:
        stream = walks.chain(self._loose, self._search, self._size, self._rng)
        return joined([self._full, concatenated(stream, self._size)])

    def _path(self) -> Array:
        return concatenated(
            whole_documents(self._buffer.lengths, walks.path(self._graph)), self._size
        )

    def _finished(self, plan: Array, check_pieces: bool) -> Array:
        plan["doc_length"] = self._buffer.lengths[plan["doc"]]
        if not self._settings.retrieves:
            return plan
        nodes = self._node_of[plan["doc"]]
        split_runs = partial(self._duplicates.split_runs, nodes)
        if check_pieces:  # a cut can leave near-duplicates of documents that are none
            lengths = plan["length"] % self._size  # a full piece has no company
            pieces = self._buffer.fragments(plan["doc"], plan["start"], lengths, self._threads)
            split_runs = partial(Duplicates(pieces).split_runs, np.arange(len(plan)))
        return grouped(plan, nodes, self._graph, self._threshold, split_runs)

    @cached_property
    def _budget(self) -> Budget:
        return budget_for(
            self._loose["length"], self._size, self._input_tokens, self._settings.effort
        )

    @cached_property
    def _fragments(self) -> Fragments:
        nodes = self._nodes
        return self._buffer.fragments(nodes["doc"], nodes["start"], nodes["length"], self._threads)

    @cached_property
    def _duplicates(self) -> Duplicates:
        return Duplicates(self._fragments)

    @cached_property
    def _search(self) -> CheckedSearch:
        assert self._retriever is not None
        return CheckedSearch(self._retriever, self._fragments)

    @cached_property
    def _neighbours(self) -> tuple[Array, Array]:
        k = walks.PATH_NEIGHBOURS
        if self._settings.strategy == "related" and len(self._nodes):
            k = self._budget.neighbours
        found = self._search(np.arange(len(self._nodes)), k)
        del self._search  # the index is the largest thing a worker holds
        return found

    @cached_property
    def _graph(self) -> Graph:
        return undirected(*self._neighbours)

    @property
    def _threshold(self) -> float:
        assert self._retriever is not None
        chosen = self._settings.threshold
        return float(self._retriever.threshold if chosen is None else chosen)


def _gaps_closed(plan: Array, chunk_size: int) -> Array:
    """Cut the emptiest chunks up to close the others' gaps. What is left over comes last."""
    loads = np.bincount(plan["chunk"], plan["length"]).astype(np.int64)
    fullest_first = np.argsort(-loads, kind="stable")
    kept = int(loads.sum()) // chunk_size
    plan["chunk"] = np.argsort(fullest_first)[plan["chunk"]]
    donors = plan["chunk"] >= kept
    gaps = np.append(chunk_size - loads[fullest_first[:kept]], chunk_size)
    return laid_out(np.concatenate([plan[~donors], poured(plan[donors], gaps)]))
