"""Our strategy: chunks that are related, whole and full."""

import numpy as np

from retrievers import traits_of

from ...._core.arrays import Array
from ...._core.plan import cut_to_gaps, joined, laid_out, split_long
from ...groups import related_order
from ...strategy import Relations, Strategy, Task
from .assign import assign, weigh
from .budget import budget_for
from .cuts import short_piece_places
from .regroup import regroup


def _plan(task: Task) -> tuple[Array, Relations]:
    buffer, size, options = task.buffer, task.chunk_size, task.options
    if options["exact"]:
        full, short = task.pieces()
    else:
        places = short_piece_places(buffer, size, task.threads)
        full, short = split_long(buffer.lengths, size, places)
    if not len(short):
        return full, Relations(task, short)
    sizes, tokens = short["length"], int(buffer.lengths.sum())
    budget = budget_for(sizes, size, task.input_tokens, options["effort"])
    relations = Relations(task, short, budget.neighbours)
    family, fragments = relations.duplicates.family, relations.fragments

    allowance = int(tokens / (options["fill"] * size)) - len(full)
    edges = weigh(sizes, *relations.neighbours, family, size)
    chunk_of = assign(sizes, edges, family, size, allowance, budget, task.rng)
    lexical = traits_of(task.retriever).lexical
    regroup(chunk_of, fragments, edges, family, size, budget.spare_work * tokens, lexical, task.rng)
    short["chunk"] = chunk_of

    unfinished = short["start"] + sizes < buffer.lengths[short["doc"]]
    order = related_order(chunk_of, fragments, unfinished, relations.graph, relations.threshold)
    plan = laid_out(short[order])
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
