"""Stage 4: plan each buffer, and join the partial chunks that cutting leaves at their ends."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TypedDict

import numpy as np

from .._plan.counts import Tally, tally_sets
from .._plan.packer import Planned
from .._plan.plan import chunk_count, chunk_starts, joined
from .._support.files import load_array, load_value, save_array, save_value
from .job import Destination, Job
from .regions import TIED
from .._support.workers import Workers


class PlanSummary(TypedDict):
    chunks: int
    spans: int
    counts: Tally
    random: Tally
    #: The spans that --drop-last leaves out.
    dropped: list[list[int]]


def plan_buffers(
    job: Job, buffers: list[tuple[Destination, str]], workers: Workers
) -> list[PlanSummary]:
    """One summary a plan: a plan for each buffer, and a last one for their partial chunks."""
    threads = workers.threads_each(len(buffers))
    tasks = [(job, place, number, name, threads) for number, (place, name) in enumerate(buffers)]
    plans = workers.run("planning", plan_buffer, tasks, unit="buffer")
    return plans + workers.run("joining", plan_ends, [(job, buffers[0][0], len(buffers))])


def plan_buffer(job: Job, place: Destination, number: int, name: str, threads: int) -> PlanSummary:
    if done := _finished(place.plans, number):
        return done
    docs, packer = load_array(place.buffers / name), job.packer
    buffer = job.store().buffer(docs, packer.fields)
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
    paths = (folder / f"{name}-{number}.npy" for name in ("plan", "starts", "ends"))
    return load_value(folder / f"plan-{number}.json") if all(map(Path.exists, paths)) else None


def _finish(folder: Path, number: int, planned: Planned, left_out: list[list[int]]) -> PlanSummary:
    plan, ends, counts, baseline = planned
    for name, array in {"ends": ends, "plan": plan, "starts": chunk_starts(plan)}.items():
        save_array(folder / f"{name}-{number}.npy", array)
    summary = PlanSummary(
        chunks=chunk_count(plan), spans=len(plan), counts=counts, random=baseline, dropped=left_out
    )
    save_value(folder / f"plan-{number}.json", summary)
    return summary
