"""The one driver of the strategies: `pack`, `compare`, the stream and `defragment` all plan here."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrievers import traits_of
from retrievers._kernels import value_numbers

from .._core.arrays import Array, random_stream, rows_by_value
from .._core.buffer import Buffer
from .._core.errors import DefragError
from .._core.options import PlanOptions, RouteOptions, StrategyName
from .._core.plan import chunk_count, concatenated, in_training_order, joined, without_partial_end
from .._core.report import tally, tally_duplicates, tally_thresholds, total
from .._core.settings import Settings, table_of
from .duplicates import Duplicates
from .groups import grouped
from .retrieval import make_retriever
from .routing import Router, buffer_bytes
from .strategy import Relations, Strategy, Task

STRATEGIES = table_of(f"{__package__}.strategies", Strategy, StrategyName)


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
        if options["related_by"] and not strategy.retrieves:
            raise DefragError(f"--related-by has no effect on the {strategy.name} strategy")
        retriever = make_retriever(options)  # a wrong name is refused even where it is not used
        self.retriever = retriever if strategy.retrieves else None
        self.traits = traits_of(self.retriever)
        #: The record fields that planning needs beside the tokens.
        self.fields = tuple(dict.fromkeys(filter(None, [*self.traits.fields, options["within"]])))
        self.router = Router(
            chunk_size=chunk_size,
            buffer_bytes=buffer_bytes(route["memory"]),
            buffer_size=route["buffer_size"],
            retriever_bytes=self.traits.extra_bytes if self.retriever else 0,
            by_topic=strategy.retrieves and route["routing"] == "similar",
            at_random=strategy.is_baseline,
            fields=tuple(filter(None, [options["within"], options["related_by"]])),
            seed=options["seed"],
        )

    @classmethod
    def of(cls, settings: Settings) -> "Packer":
        return cls(settings.chunk_size, settings.plan, settings.route)

    def plan_all(self, buffer: Buffer, threads: int) -> Array:
        """Route, plan and shuffle documents that are all in memory, as the stages of `pack` do."""
        count = self.router.buffer_count(self.router.costs(buffer.lengths).sum(), len(buffer))
        return self.shuffled_together(
            self.plan_buffer(buffer.take(rows), rows, self.random(number), threads)
            for number, rows in enumerate(self.router.deal(buffer, count, 0, threads))
        )

    def random(self, buffer_number: int) -> Generator:
        return random_stream(self.options["seed"], "plan", buffer_number)

    def plan_buffer(
        self, buffer: Buffer, docs: Array, rng: Generator, threads: int = 1, counted: bool = False
    ) -> Planned:
        """In the plans, row i of the buffer is document docs[i]."""
        within, size = self.options["within"], self.chunk_size
        keys = value_numbers(buffer.metadata[within]) if within else np.zeros(len(buffer))
        plans, ends, counts, baselines = [], [], [], []
        for _, rows in rows_by_value(keys):
            part = buffer.take(rows)
            task = Task(part, size, self.options, self.retriever, rng, threads)
            plan, relations = self.strategy.plan(task)
            random = plan = _with_groups(plan, task, relations, self.cuts)
            # Drawn even if unused, so that counting does not change the next part's plan.
            order = None if self.strategy.is_baseline else rng.permutation(len(rows))
            if counted:
                if order is not None:
                    random = _with_groups(task.in_order(order), task, relations, False)
                seen = relations or Relations(task, task.pieces()[1])
                families = np.append(seen.duplicates.family, -1)[seen.node_of]
                counts.append(tally_duplicates(plan, families))
                counts += [tally_thresholds(*relations.neighbours[2:])] if relations else []
                baselines += [tally(random, size), tally_duplicates(random, families)]
            plan, end = without_partial_end(plan, size) if self.cuts else (plan, plan[:0])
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
        return without_partial_end(plan, self.chunk_size) if drop else (plan, plan[:0])

    def shuffled_together(self, buffers: Iterable[Planned]) -> Array:
        """All their chunks, in training order."""
        done = list(buffers)
        last, _ = self.join_ends([planned.ends for planned in done])
        return in_training_order(joined([*(p.plan for p in done), last]), self.options["seed"])


def _with_groups(plan: Array, task: Task, relations: Relations | None, is_cut: bool) -> Array:
    plan["doc_length"] = task.buffer.lengths[plan["doc"]]
    if relations is None:
        return plan
    nodes = relations.node_of[plan["doc"]]
    split_runs = partial(relations.duplicates.split_runs, nodes)
    if is_cut:  # a cut can leave near-duplicates of documents that are none
        lengths = plan["length"] % task.chunk_size  # a full piece has no company
        pieces = task.buffer.fragments(plan["doc"], plan["start"], lengths, task.threads)
        split_runs = partial(Duplicates(pieces).split_runs, np.arange(len(plan)))
    return grouped(plan, nodes, relations.neighbours, relations.graph, split_runs)
