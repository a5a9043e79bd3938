"""Bring tokens from the store to the buffers or shards that want them, reading the store in order.

What they want is first dealt by document, so that one task serves all wishes for a run of blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from defrag.run.gathering import Describe, fetched
from defrag.run.job import Job
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow
from defrag.support.external_shuffle import Dealt, Pile, Piles, loads, piles
from defrag.support.workers import Workers

#: In a table of wishes, beside doc and perhaps start and length: the pile that the tokens go on.
FOR = "<for>"


class Wishes(NamedTuple):
    #: Each gives a table of them.
    parts: Sequence[Callable[[], Any]]
    #: The bytes that they ask of each block.
    weights: Array
    describe: Describe


@contextmanager
def fetching(
    stage: str, job: Job, wishes: Wishes, count: int, workers: Workers, in_sections: bool
) -> Iterator[tuple[Piles, list[list[Dealt]]]]:
    runs = loads(wishes.weights, workers.count)
    first_docs = job.store().index["first_doc"][[run.start for run in runs]]
    with piles(job.shards / "tokens", count, workers, in_sections) as filled:
        with piles(job.shards / "wishes", len(runs), workers) as asked:
            tasks = [(asked, number, part, first_docs) for number, part in enumerate(wishes.parts)]
            wished = workers.run(stage, _wish, tasks)
            tasks_of_runs = [(job, filled, number, wishes.describe) for number in range(len(runs))]
            dealt = list(asked.each(workers, stage, _serve, wished, tasks_of_runs))
        yield filled, dealt


def _wish(asked: Piles, number: int, part: Callable[[], Any], first_docs: Array) -> list[Dealt]:
    docs = arrow_to_numpy((table := part())["doc"])
    return asked.deal(number, table, first_docs.searchsorted(docs, "right") - 1)


def _serve(job: Job, filled: Piles, number: int, describe: Describe, asked: Pile) -> list[Dealt]:
    if (table := asked.table()) is None:
        return []
    store = job.store(prefetch=True)
    wanted, docs = (arrow_to_numpy(table[name]) for name in (FOR, "doc"))
    order = np.lexsort((docs, wanted))
    table = table.drop_columns([FOR]).take(numbers_to_arrow(order))
    if "length" not in table.column_names:  # whole documents
        lengths = np.zeros(len(docs), np.int64)
        for position, at, rows in store.locate(docs[order]):
            lengths[at] = np.diff(store.block(position).offsets)[rows]
        table = table.append_column("start", numbers_to_arrow(0 * lengths))
        table = table.append_column("length", numbers_to_arrow(lengths))
    return filled.deal(number, fetched(job, store, table, describe), wanted[order])
