"""Our strategy: chunks that are related, whole and full."""

import numpy as np

from defrag.plan.assign import Items, assign, budget_for
from defrag.plan.best_fit import Slots
from defrag.plan.groups import related_order
from defrag.plan.sets import bundled
from defrag.plan.spans import cut_to_gaps, joined, laid_out
from defrag.plan.strategy import Relations, Strategy, Task
from defrag.support.arrays import Array, rows_by_value


def _plan(task: Task) -> tuple[Array, Relations]:
    (full, short), size, options = task.pieces(), task.chunk_size, task.options
    if not len(short):
        return full, Relations(task, short)
    budget = budget_for(short["length"], size, options["effort"])
    relations = task.relations or Relations(task, short, budget.neighbours)
    near, family = relations.neighbours, relations.duplicates.family
    slots = Slots.of(len(short), task.max_spans)
    items = Items(short["length"], near, family, size, budget, task.rng, slots)
    item_of = np.arange(len(short))
    allowance = int(task.buffer.lengths.sum() / (options["fill"] * size)) - len(full)
    if task.ties.sets is not None:
        items, item_of = bundled(items, relations, allowance)
    if task.keys is None:
        chunk_of = assign(items, allowance)
    else:
        keys = np.zeros(len(items.sizes), np.int64)
        keys[item_of] = task.keys[short["doc"]]
        chunk_of = items.by_key(keys, lambda rows: assign(items.among(rows)))
    short["chunk"] = chunk_of[item_of]
    graph = relations.graph if task.ties.sets is None else items.neighbours.graph()
    plan = laid_out(short[related_order(chunk_of, relations, graph, item_of)])
    return joined([full, _exact(plan, task) if options["exact"] else plan]), relations


def _exact(plan: Array, task: Task) -> Array:
    keys = np.unique(task.keys_of(plan["doc"]), return_inverse=True)[1]
    several = (np.bincount(keys, plan["offset"] == 0) > 1)[keys]
    rest = plan[several]
    parts = (laid_out(rest[rows]) for _, rows in rows_by_value(keys[several]))
    return joined([plan[~several], *(_gaps_closed(part, task.chunk_size) for part in parts)])


def _gaps_closed(plan: Array, chunk_size: int) -> Array:
    """Cut the emptiest chunks up to close the others' gaps. What is left over comes last."""
    loads = np.bincount(plan["chunk"], plan["length"]).astype(np.int64)
    fullest_first = np.argsort(-loads, kind="stable")
    kept = int(loads.sum()) // chunk_size
    plan["chunk"] = np.argsort(fullest_first)[plan["chunk"]]
    donors = plan["chunk"] >= kept
    gaps = np.append(chunk_size - loads[fullest_first[:kept]], chunk_size)
    return laid_out(np.concatenate([plan[~donors], cut_to_gaps(plan[donors], gaps)]))


RELATED = Strategy(
    "related", _plan, retrieves=True, aims_at_fill=True, keeps_sets=True, bounds_spans=True
)
