"""Route, plan and shuffle documents that are all in memory, as the stages of `pack` would."""

import math

import numpy as np

from .._arrays import Array, shuffled
from .._retriever import make_retriever
from .._settings import Settings
from .buffer import Buffer
from .plan import chunk_count, joined, renumbered
from .planner import ends_joined, planners
from .routing import buffer_count, deal, memory_costs


def plan_in_memory(
    buffer: Buffer, settings: Settings, threads: int, whole_input: bool = True
) -> Array:
    """The plan in training order; `doc` is a row of the buffer."""
    tokens = int(buffer.lengths.sum()) if whole_input else math.inf
    retriever, plans, ends = make_retriever(settings), [], []
    count = buffer_count(memory_costs(buffer.lengths, settings).sum(), len(buffer), settings)
    for number, members in enumerate(deal(buffer, count, settings, 0, threads)):
        part = buffer.take(members)
        for rows, planner in planners(part, settings, retriever, number, threads, tokens):
            plan, end = planner.plan_and_end()
            plans.append(renumbered(plan, members[rows]))
            ends.append(renumbered(end, members[rows]))
    return in_training_order(joined([*plans, ends_joined(ends, settings)[0]]), settings.seed)


def in_training_order(plan: Array, seed: int) -> Array:
    chunks = chunk_count(plan)
    plan["chunk"] = np.argsort(shuffled(np.arange(chunks), chunks, seed))[plan["chunk"]]
    return plan[np.argsort(plan["chunk"], kind="stable")]
