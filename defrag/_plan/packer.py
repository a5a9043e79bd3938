"""The one driver of the strategies: `pack`, `compare`, the stream and `defragment` all plan here."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrievers import RetrieverError, traits_of
from retrievers._shared.values import value_numbers

from .._documents.buffer import Buffer
from .._options.options import PlanOptions, RouteOptions, StrategyName
from .._options.settings import Settings, table_of
from .._support.arrays import Array, offsets_of, random_stream, rows_by_value
from .._support.errors import DefragError, flag_of
from .clusters import Clusters, clusters
from .counts import tally, tally_duplicates, tally_thresholds, total
from .groups import grouped
from .plan import chunk_count, concatenated, in_training_order, joined, without_partial_chunks
from .retrieval import make_retriever
from .routing import Router, buffer_bytes
from .strategy import Relations, Strategy, Task
from .structure import idle_fields, tally_links, tally_values

STRATEGIES = table_of(f"{__package__}.strategies", Strategy, StrategyName)
GROUPING = ("related_by", "link_field", "keep_together", "order_by")  # the options that need groups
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
    def __init__(self, chunk_size: int, options: PlanOptions, route: RouteOptions) -> None:
        self.chunk_size, self.options = chunk_size, options
        self.strategy = strategy = STRATEGIES[options["strategy"]]
        #: Whether every chunk but the last is filled by cutting documents.
        self.cuts = strategy.cuts or options["exact"]
        if options["exact"] and not (strategy.cuts or strategy.aims_at_fill):
            never = f"the {strategy.name} strategy never does"
            raise DefragError(f"--exact cuts documents, which {never}")
        if options["drop_last"] and not self.cuts:
            cutting = ", ".join(name for name, other in STRATEGIES.items() if other.cuts)
            raise DefragError(f"--drop-last needs --exact, or a strategy that cuts: {cutting}")
        for name in filter(options.get, GROUPING if not strategy.retrieves else ()):
            raise DefragError(f"{flag_of(name)} has no effect on the {strategy.name} strategy")
        if options["keep_together"] and (self.cuts or not strategy.keeps_sets):
            cause = "--exact" if strategy.keeps_sets else f"the {strategy.name} strategy"
            raise DefragError(f"--keep-together keeps sets whole, and {cause} would cut them")
        retriever = make_retriever(options)  # a wrong name is refused even where it is not used
        self.retriever = retriever if strategy.retrieves else None
        self.traits = traits_of(self.retriever)
        #: The record fields that planning needs beside the tokens.
        links = self.traits.link_field
        own = options["within"], options["keep_together"], options["order_by"], links
        self.fields = tuple(dict.fromkeys(filter(None, [*self.traits.fields, *own])))
        self.router = Router(
            chunk_size=chunk_size,
            buffer_bytes=buffer_bytes(route["memory"]),
            buffer_size=route["buffer_size"],
            retriever_bytes=self.traits.extra_bytes if self.retriever else 0,
            by_topic=strategy.retrieves and route["routing"] == "similar",
            at_random=strategy.is_baseline,
            fields=tuple(filter(None, [options["within"], options["related_by"]])),
            seed=options["seed"],
            set_field=options["keep_together"],
            link_field=links,
        )

    @classmethod
    def of(cls, settings: Settings) -> "Packer":
        return cls(settings.chunk_size, settings.plan, settings.route)

    def prepare(self) -> None:
        """Load what the retriever needs, so that a failure comes before hours of reading."""
        try:
            self.traits.prepare()
        except RetrieverError as error:
            raise DefragError(str(error)) from error

    def plan_all(self, buffer: Buffer, threads: int) -> Array:
        """Route, plan and shuffle documents that are all in memory, as the stages of `pack` do."""
        router, roots = self.router, None
        count = router.buffer_count(router.costs(buffer.lengths).sum(), len(buffer))
        if count > 1 and router.tie_fields:
            roots = self._clusters(buffer).roots
        return self.shuffled_together(
            self.plan_buffer(buffer.take(rows), rows, self.random(number), threads)
            for number, rows in enumerate(router.deal(buffer, count, 0, threads, roots))
        )

    def idle_fields(self, buffer: Buffer) -> list[str]:
        """Warnings about fields that relate none of these documents."""
        links = self._clusters(buffer).links if self.traits.link_field else 0
        counts = tally_values(buffer, self.options) | {"links": links}
        return idle_fields(counts, self.options, self.traits.link_field)

    def _clusters(self, buffer: Buffer) -> Clusters:
        ties = self.router.ties(buffer, np.arange(len(buffer)))
        return clusters([ties], len(buffer), self.router.capacity, None)

    def random(self, buffer_number: int) -> Generator:
        return random_stream(self.options["seed"], "plan", buffer_number)

    def plan_buffer(
        self, buffer: Buffer, docs: Array, rng: Generator, threads: int = 1, counted: bool = False
    ) -> Planned:
        """In the plans, row i of the buffer is document docs[i]."""
        size, plans, ends, baselines = self.chunk_size, [], [], []
        counts = [tally_values(buffer, self.options)] if counted else []
        for rows, keys in _parts(buffer, self.options["within"]):
            task = Task(buffer.take(rows), size, self.options, self.retriever, rng, threads, keys)
            plan, relations = self.strategy.plan(task)
            bundle_of = relations.bundle_of if relations else None
            random = plan = _with_groups(plan, task, relations, self.cuts, bundle_of)
            # Drawn even if unused, so that counting does not change the next part's plan.
            order = None if self.strategy.is_baseline else rng.permutation(len(rows))
            if counted:
                if order is not None:
                    random = _with_groups(task.in_order(order), task, relations, False)
                seen = relations or Relations(task, task.pieces()[1])
                families = np.append(seen.duplicates.family, -1)[seen.node_of]
                counts += [tally_duplicates(plan, families), tally_links(plan, task)]
                counts += [tally_thresholds(*relations.neighbours[2:])] if relations else []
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
        if self.options["within"]:
            return (plan[:0], plan) if drop else (plan, plan[:0])
        if chunk_count(plan) > 1:
            plan = concatenated(plan, self.chunk_size)
        return without_partial_chunks(plan, self.chunk_size) if drop else (plan, plan[:0])

    def shuffled_together(self, buffers: Iterable[Planned]) -> Array:
        """All their chunks, in training order."""
        done = list(buffers)
        last, _ = self.join_ends([planned.ends for planned in done])
        return in_training_order(joined([*(p.plan for p in done), last]), self.options["seed"])


def _parts(buffer: Buffer, within: str | None) -> Iterator[tuple[Array, Array | None]]:
    """The rows of each task, and their keys if they differ."""
    if not within:
        yield np.arange(len(buffer)), None
        return
    keys = np.unique(value_numbers(buffer.metadata[within]), return_inverse=True)[1]
    counts = np.bincount(keys)
    small = counts < _SMALL_VALUE
    task_of = np.where(small, -1 - offsets_of(counts * small)[:-1] // _POOL, np.arange(len(counts)))
    for _, rows in rows_by_value(task_of[keys]):
        yield rows, keys[rows] if np.ptp(keys[rows]) else None


def _with_groups(
    plan: Array,
    task: Task,
    relations: Relations | None,
    is_cut: bool,
    bundle_of: Array | None = None,
) -> Array:
    plan["doc_length"] = task.buffer.lengths[plan["doc"]]
    return plan if relations is None else grouped(plan, relations, is_cut, bundle_of)
