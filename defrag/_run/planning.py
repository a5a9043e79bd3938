"""Stage 3: plan each buffer, and join the partial chunks that cutting leaves at their ends."""

from collections import Counter
from pathlib import Path
from typing import TypedDict

from .._plan.counts import Tally
from .._plan.packer import Planned
from .._plan.plan import chunk_count, chunk_starts
from .._plan.structure import tally_sets
from .._support.sealed import load_array, load_value, save_array, save_value
from .job import Job
from .regions import TIED
from .workers import Workers


class PlanSummary(TypedDict):
    chunks: int
    spans: int
    counts: Tally
    baseline: Tally
    left_out: list[list[int]]


def plan_buffers(job: Job, buffers: list[str], workers: Workers) -> list[PlanSummary]:
    """One summary a plan: a plan for each buffer, and a last one for their partial chunks."""
    tasks = [(job, n, name, workers.threads_each(len(buffers))) for n, name in enumerate(buffers)]
    plans = workers.run("planning", plan_buffer, tasks, unit="buffer")
    return plans + workers.run("joining", plan_ends, [(job, len(buffers))])


def plan_buffer(job: Job, number: int, name: str, threads: int) -> PlanSummary:
    if done := _finished(job, number):
        return done
    docs, packer = load_array(job.folders.buffers / name), job.packer
    buffer = job.store().buffer(docs, job.tokenizer.vocabulary.pieces, packer.fields)
    planned = packer.plan_buffer(buffer, docs, packer.random(number), threads, True)
    if field := packer.router.set_field:
        oversize = load_value(job.folders.buffers / TIED)["oversize"]
        planned.counts.update(tally_sets(planned.plan, buffer, field, oversize))
    return _finish(job, number, planned, [])


def plan_ends(job: Job, buffers: int) -> PlanSummary:
    if done := _finished(job, buffers):
        return done
    ends = [load_array(job.folders.plans / f"ends-{number}.npy") for number in range(buffers)]
    plan, dropped = job.packer.join_ends(ends)
    left_out = list(map(list, dropped[["doc", "start", "length"]].tolist()))
    return _finish(job, buffers, Planned(plan, plan[:0], Counter(), Counter()), left_out)


def _finished(job: Job, number: int) -> PlanSummary | None:
    paths = (job.folders.plans / f"{name}-{number}.npy" for name in ("plan", "starts", "ends"))
    return (
        load_value(job.folders.plans / f"plan-{number}.json")
        if all(map(Path.exists, paths))
        else None
    )


def _finish(job: Job, number: int, planned: Planned, left_out: list[list[int]]) -> PlanSummary:
    plan, ends, counts, baseline = planned
    save_array(job.folders.plans / f"ends-{number}.npy", ends)
    save_array(job.folders.plans / f"plan-{number}.npy", plan)
    save_array(job.folders.plans / f"starts-{number}.npy", chunk_starts(plan))
    summary = PlanSummary(
        chunks=chunk_count(plan), spans=len(plan), counts=counts, baseline=baseline,
        left_out=left_out,
    )  # fmt: skip
    save_value(job.folders.plans / f"plan-{number}.json", summary)
    return summary
