"""The one driver of the strategies: `pack`, `compare`, the stream and `defragment` all plan here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from defrag.documents.buffer import READ, TIE, VECTOR, Buffer, Field
from defrag.documents.constraints import Ties, Tying, keys_by
from defrag.options import Settings
from defrag.plan.baselines import BEST_FIT, CHAIN, PAD, PATH, RANDOM
from defrag.plan.groups import grouped
from defrag.plan.links import Clusters, links_in_runs
from defrag.plan.related import RELATED
from defrag.plan.retrieval import Neighbours, as_defrag_errors, make_retriever
from defrag.plan.routing import Router
from defrag.plan.spans import (
    UNBOUNDED_CHUNKS,
    Tally,
    chunk_count,
    concatenated,
    in_training_order,
    joined,
    tally,
    tally_duplicates,
    tally_thresholds,
    total,
    without_partial_chunks,
)
from defrag.plan.strategy import Relations, Strategy, Task
from defrag.support.arrays import Array, changes, offsets_of, random_stream, rows_by_value
from defrag.support.errors import DefragError
from retrievers import Retriever, traits_of

STRATEGIES: dict[str, Strategy] = {
    strategy.name: strategy for strategy in (RELATED, BEST_FIT, RANDOM, PAD, CHAIN, PATH)
}
# Values of --within with fewer documents are planned together, about _POOL documents at a time. A
# larger pool spares fixed costs, but its other values crowd out a document's neighbours.
_SMALL_VALUE, _POOL = 64, 512


class Planned(NamedTuple):
    """A buffer's chunks; apart from them, the partial last ones of a strategy that cuts."""

    plan: Array
    ends: Array
    #: If they were asked for: its near-duplicates and thresholds, and all counts of its random packing.
    counts: Counter[str]
    baseline: Counter[str]


class Packer:
    def __init__(self, settings: Settings, by_source: bool = False) -> None:
        self.settings, self.chunk_size = settings, settings.chunk_size
        self.options = options = settings.options
        self.strategy = strategy = STRATEGIES[options["strategy"]]
        #: Whether every chunk but the last is filled by cutting documents.
        self.cuts = strategy.cuts or options["exact"]
        exactly = f"{'with' if options['exact'] else 'without'} --exact"
        where = f"on the {strategy.name} strategy {exactly if strategy.aims_at_fill else ''}"
        if options["max_spans"] and self.cuts:
            problem = f"--max-spans pads chunks, so it cannot be met {where.rstrip()}"
            raise DefragError(f"{problem}: use related without --exact, best-fit or pad")
        settings.refuse(strategy.lacks(options["exact"]), where.rstrip())
        self.retriever: Retriever | None
        self.retriever, links = make_retriever(settings) if strategy.retrieves else (None, None)
        self.traits = traits = traits_of(self.retriever)
        self.tying = Tying(
            options["keep_together"], links, options["order_by"], options["related_by"],
            options["within"], by_source,
        )  # fmt: skip
        #: The record fields that planning needs beside the tokens.
        self.fields = self.tying.fields + [
            Field(VECTOR if name in traits.vector_fields else READ, name)
            for name in traits.fields
            if Field(TIE, name) not in self.tying.fields
        ]
        #: Is shown the neighbours of each task, and their nodes' documents.
        self.watcher: Callable[[Array, Neighbours], None] | None = None
        extra_bytes = traits.extra_bytes if self.retriever else 0
        self.router = Router(settings, strategy, self.tying, extra_bytes)

    def prepare(self) -> None:
        """Load what the retriever needs, so that a failure comes before hours of reading."""
        with as_defrag_errors():
            self.traits.prepare()

    def plan_all(self, buffer: Buffer, threads: int) -> Array:
        """Route, plan and shuffle documents in memory, as the stages of `pack` do. `doc` is a row."""
        router, roots = self.router, None
        count = router.buffer_count(router.costs(buffer.lengths).sum(), len(buffer))
        if count > 1 and self.tying.clustering:
            roots = self._clusters(buffer).roots
        return self.shuffled_together(
            self.plan_buffer(buffer.take(rows), rows, self.random(number), threads)
            for number, rows in enumerate(router.deal(buffer, count, 0, threads, roots))
        )

    def idle_fields(self, buffer: Buffer) -> list[str]:
        """Warnings about fields that relate none of these documents."""
        links = self._clusters(buffer).links if self.tying.link_field else 0
        return self.tying.idle(self.tying.tally(buffer) | {"links": links})

    def _clusters(self, buffer: Buffer) -> Clusters:
        renumbered = replace(buffer, docs=np.arange(len(buffer)))
        return self.router.clusters([renumbered], len(buffer), None)

    def random(self, buffer_number: int) -> Generator:
        return random_stream(self.options["seed"], "plan", buffer_number)

    def plan_buffer(
        self, buffer: Buffer, docs: Array, rng: Generator, threads: int = 1, counted: bool = False
    ) -> Planned:
        """In the plans, row i of the buffer is document docs[i]."""
        size, plans, ends, baselines = self.chunk_size, [], [], []
        counts = [self.tying.tally(buffer)] if counted else []
        for rows, keys in _parts(buffer, self.tying.parting):
            ties = self.tying.of(own := buffer.take(rows))
            task = Task(own, size, self.options, self.retriever, rng, threads, ties, keys)
            plan, relations = self.strategy.plan(task)
            if most := self.options["max_spans"]:
                counts.append({UNBOUNDED_CHUNKS: chunk_count(plan)})
                if np.bincount(plan["chunk"]).max(initial=0) > most:
                    # A copy leaves the next part's first plan what it is without the option.
                    again = replace(task, max_spans=most, relations=relations, rng=deepcopy(rng))
                    plan, relations = self.strategy.plan(again)
            if relations:
                plan = grouped(plan, relations, self.cuts, relations.bundle_of)
                if self.watcher:
                    self.watcher(docs[rows[relations.nodes["doc"]]], relations.neighbours)
            # Drawn even if unused, so that counting does not change the next part's plan.
            order = None if self.strategy.is_baseline else rng.permutation(len(rows))
            if counted:
                random = plan if order is None else task.in_order(order)
                if relations:
                    random = grouped(random, relations, is_cut=False, bundle_of=None)
                    near = relations.neighbours
                    counts.append(tally_thresholds(near.thresholds, near.by_chance))
                    counts.append(relations.boilerplate.tally(relations.fragments))
                seen = relations or Relations(task, task.pieces()[1])
                families = np.append(seen.duplicates.family, -1)[seen.node_of]
                counts += [tally_duplicates(plan, families), _tally_links(plan, ties, size)]
                baselines += [tally(random, size), tally_duplicates(random, families)]
            plan, end = without_partial_chunks(plan, size) if self.cuts else (plan, plan[:0])
            for table in (plan, end):
                table["doc"] = docs[rows[table["doc"]]]
            plans.append(plan)
            ends.append(end)
        return Planned(joined(plans), joined(ends), total(counts), total(baselines))

    def join_ends(self, ends: list[Array]) -> tuple[Array, Array]:
        """Chunks from the partial last chunks of several plans, and the spans that are left out."""
        plan, drop = joined(ends), self.options["drop_last"]
        if self.tying.parting:
            return (plan[:0], plan) if drop else (plan, plan[:0])
        if chunk_count(plan) > 1:
            plan = concatenated(plan, self.chunk_size)
        return without_partial_chunks(plan, self.chunk_size) if drop else (plan, plan[:0])

    def shuffled_together(self, buffers: Iterable[Planned]) -> Array:
        """All their chunks, in training order."""
        done = list(buffers)
        last, _ = self.join_ends([planned.ends for planned in done])
        return in_training_order(joined([*(p.plan for p in done), last]), self.options["seed"])


def _parts(buffer: Buffer, parting: list[Field]) -> Iterator[tuple[Array, Array | None]]:
    """The rows of each task, and their keys if they differ."""
    if not parting:
        yield np.arange(len(buffer)), None
        return
    counts = np.bincount(keys := keys_by(buffer, parting))
    small = counts < _SMALL_VALUE
    task_of = np.where(small, -1 - offsets_of(counts * small)[:-1] // _POOL, np.arange(len(counts)))
    for _, rows in rows_by_value(task_of[keys]):
        yield rows, keys[rows] if np.ptp(keys[rows]) else None


def _tally_links(plan: Array, ties: Ties, size: int) -> Tally:
    """Also without the partial chunks, whose groups may be lost when they are joined."""
    if (links := ties.links) is None:
        return {}

    def kept(own: Array) -> int:
        groups = np.cumsum(changes(own["chunk"], own["group"]))
        return len(links_in_runs(own["doc"], groups, *links)[0])

    full, _ = without_partial_chunks(plan, size)
    return {"links kept": kept(plan), "links in full chunks": kept(full)}
