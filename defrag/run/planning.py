"""Stage 4: plan each buffer, and join the partial chunks that cutting leaves at their ends."""

from collections import Counter
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import ID, Buffer
from defrag.documents.store import Block
from defrag.folder.pieces import TARGETS, TOKENS, carried
from defrag.plan.planner import Planned
from defrag.plan.spans import Tally, chunk_count, joined, tally_sets
from defrag.run.fetching import FOR, Wishes, fetching
from defrag.run.job import Destination, Job, Setup
from defrag.run.regions import TIED
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow
from defrag.support.errors import bytes_of
from defrag.support.external_shuffle import Pile, loads
from defrag.support.files import load_array, load_value, save_array, save_value
from defrag.support.workers import Workers


class PlanSummary(TypedDict):
    chunks: int
    spans: int
    counts: Tally
    random: Tally
    #: The spans that --drop-last leaves out.
    dropped: list[list[int]]


def plan_buffers(
    job: Job, buffers: list[tuple[Destination, str]], weights: Array, workers: Workers
) -> list[PlanSummary]:
    """One summary a plan: a plan for each buffer, and a last one for their partial chunks.

    `weights` are the bytes that they ask of each block.
    """
    plans = buffers[0][0].plans
    done = {n: own for n in range(len(buffers)) if (own := _finished(plans, n))}
    left = [number for number in range(len(buffers)) if number not in done]
    threads = workers.threads_each(len(left))
    tasks = [None if n in done else (job, *own, n, threads) for n, own in enumerate(buffers)]
    if len(buffers) > 1 and left:
        paths = [(number, buffers[number][0].buffers / buffers[number][1]) for number in left]
        runs = loads([8 * path.stat().st_size for _, path in paths], workers.count)
        wishes = Wishes([partial(_wishes, paths[r.start : r.stop]) for r in runs], weights, _fields)
        with fetching(
            "dealing to buffers", job, wishes, len(buffers), workers, in_sections=False
        ) as (piles, dealt):
            pool = workers.within_memory(
                bytes_of("--memory", job.settings.options["memory"]), len(left)
            )
            done |= zip(
                left, piles.each(pool, "planning", plan_buffer, dealt, tasks, "buffer"), strict=True
            )
    elif left:  # it is the whole store, which it reads in order
        (done[0],) = workers.run("planning", plan_buffer, [(job, *buffers[0], 0, threads, None)])
    ends = workers.run("joining", plan_ends, [(job, buffers[0][0], len(buffers))])
    return [done[number] for number in range(len(buffers))] + ends


def _wishes(buffers: list[tuple[int, Path]]) -> Any:
    docs = [np.array(load_array(path), np.int64) for _, path in buffers]
    numbers = np.repeat([number for number, _ in buffers], list(map(len, docs)))
    return pa.table({"doc": numbers_to_arrow(np.concatenate(docs)), FOR: numbers_to_arrow(numbers)})


def _fields(setup: Setup, block: Block, _: Array, rows: Array, __: Array) -> Any:
    columns = dict.fromkeys(field.column for field in (*setup.packer.fields, ID))
    return block.table.select(list(columns)).take(numbers_to_arrow(rows))


def _buffer_of(job: Job, table: Any) -> Buffer:
    arrays, starts = zip(*carried(table[TOKENS]), strict=True)
    array_of = np.repeat(np.arange(len(arrays)), list(map(len, starts)))
    docs, lengths = (arrow_to_numpy(table[name]) for name in ("doc", "length"))
    fields = (*job.packer.fields, ID) if job.packer.fields else ()
    values = {field.name: field.restored(table[field.column]) for field in fields}
    targets = [own for own, _ in carried(table[TARGETS])] if TARGETS in table.column_names else None
    places, pieces = (array_of, np.concatenate(starts), lengths), job.tokenizer.vocabulary.pieces
    return Buffer(arrays, *places, docs, pieces, values, targets).take(np.argsort(docs))


def plan_buffer(
    job: Job, place: Destination, name: str, number: int, threads: int, pile: Pile | None
) -> PlanSummary:
    docs, packer = load_array(place.buffers / name), job.packer
    table = pile and pile.table(mapped=True)
    buffer = (
        _buffer_of(job, table) if table else job.store(prefetch=True).buffer(docs, packer.fields)
    )
    planned = packer.plan_buffer(buffer, docs, packer.random(number), threads, True)
    planned.plan["repeat"] = planned.ends["repeat"] = place.repeat
    if packer.tying.keep_together:
        oversize = load_value(place.buffers / TIED)["oversize"]
        sets = packer.tying.set_hashes(buffer)
        planned.counts.update(tally_sets(planned.plan, docs, sets, oversize))
    return _finish(place.plans, number, planned, [])


def plan_ends(job: Job, place: Destination, buffers: int) -> PlanSummary:
    if done := _finished(place.plans, buffers):
        return done
    ends = [load_array(place.plans / f"ends-{number}.npy") for number in range(buffers)]
    passes = groupby((own for own in ends if len(own)), lambda own: own["repeat"][0])
    parts = [job.packer.join_ends(list(own)) for _, own in passes]
    plan, dropped = (joined([own[side] for own in parts]) for side in (0, 1))
    counts = Counter({"ends regrouped": int(not np.array_equal(plan, joined(ends)))})
    left_out = list(map(list, dropped[["doc", "start", "length", "repeat"]].tolist()))
    return _finish(place.plans, buffers, Planned(plan, plan[:0], counts, Counter()), left_out)


def _finished(folder: Path, number: int) -> PlanSummary | None:
    paths = (folder / f"{name}-{number}.npy" for name in ("plan", "ends"))
    return load_value(folder / f"plan-{number}.json") if all(map(Path.exists, paths)) else None


def _finish(folder: Path, number: int, planned: Planned, left_out: list[list[int]]) -> PlanSummary:
    plan, ends, counts, baseline = planned
    for name, array in {"ends": ends, "plan": plan}.items():
        save_array(folder / f"{name}-{number}.npy", array)
    summary = PlanSummary(
        chunks=chunk_count(plan), spans=len(plan), counts=counts, random=baseline, dropped=left_out
    )
    save_value(folder / f"plan-{number}.json", summary)
    return summary
