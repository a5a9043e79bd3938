"""Our strategy: chunks that are related, whole and full."""

import numpy as np

from ...._core.arrays import Array
from ...._core.plan import cut_to_gaps, joined, laid_out
from ...groups import related_order
from ...strategy import Relations, Strategy, Task
from .assign import assign, weigh
from .budget import budget_for


def _plan(task: Task) -> tuple[Array, Relations]:
    (full, short), size, options = task.pieces(), task.chunk_size, task.options
    if not len(short):
        return full, Relations(task, short)
    sizes, budget = short["length"], budget_for(short["length"], size, options["effort"])
    relations = Relations(task, short, budget.neighbours)
    neighbours, family = relations.neighbours, relations.duplicates.family
    edges = weigh(sizes, neighbours, family, size)
    allowance = int(task.buffer.lengths.sum() / (options["fill"] * size)) - len(full)
    short["chunk"] = chunk_of = assign(sizes, edges, family, size, allowance, budget, task.rng)
    plan = laid_out(short[related_order(chunk_of, relations.fragments, relations.graph)])
    return joined([full, _gaps_closed(plan, size) if options["exact"] else plan]), relations


def _gaps_closed(plan: Array, chunk_size: int) -> Array:
    """Cut the emptiest chunks up to close the others' gaps. What is left over comes last."""
    loads = np.bincount(plan["chunk"], plan["length"]).astype(np.int64)
    fullest_first = np.argsort(-loads, kind="stable")
    kept = int(loads.sum()) // chunk_size
    plan["chunk"] = np.argsort(fullest_first)[plan["chunk"]]
    donors = plan["chunk"] >= kept
    gaps = np.append(chunk_size - loads[fullest_first[:kept]], chunk_size)
    return laid_out(np.concatenate([plan[~donors], cut_to_gaps(plan[donors], gaps)]))


RELATED = Strategy("related", _plan, retrieves=True, aims_at_fill=True)
