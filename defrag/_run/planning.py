"""Stage 3: plan each buffer, and join the partial chunks that cutting leaves at their ends."""

from typing import Any

import numpy as np

from .._arrays import Array
from .._evaluate.tally import tally, tally_duplicates, total
from .._files import read_json, write_json
from .._plan.plan import SPAN_DTYPE, chunk_count, chunk_starts, concatenated, without_partial_end
from .._plan.planner import Planner
from .job import Job
from .workers import Workers

Summary = dict[str, Any]


def plan_buffers(job: Job, buffers: int, workers: Workers) -> list[Summary]:
    """One summary a plan: a plan for each buffer, and a last one for their partial chunks."""
    tasks = [(job, number, workers.threads_each(buffers)) for number in range(buffers)]
    plans = workers.run("planning", plan_buffer, tasks, unit="buffer")
    return plans + workers.run("joining", plan_ends, [(job, buffers)], unit="task")


def plan_buffer(job: Job, number: int, threads: int) -> Summary:
    if done := _finished(job, number):
        return done
    docs, size = job.load(f"buffer-{number}"), job.settings.chunk_size
    plan = end = np.zeros(0, SPAN_DTYPE)
    duplicates: dict[str, int] = {}
    baseline: dict[str, int] = {}
    if len(docs):
        buffer = job.store().buffer(docs, job.tokenizer.vocabulary.pieces, job.fields)
        planner = Planner(buffer, job.settings, job.retriever, job.rng("plan", number), threads)
        plan, families = planner.plan(), planner.families()
        random = plan if job.settings.strategy == "random" else planner.baseline()
        duplicates = tally_duplicates(plan, families)
        baseline = dict(total([tally(random, size), tally_duplicates(random, families)]))
        plan["doc"] = docs[plan["doc"]]
    if job.settings.cuts:
        plan, end = without_partial_end(plan, size)
    job.save(f"end-{number}", end)
    return _finish(job, number, plan, duplicates=duplicates, baseline=baseline, left_out=0)


def plan_ends(job: Job, buffers: int) -> Summary:
    if done := _finished(job, buffers):
        return done
    ends = [end for number in range(buffers) if len(end := np.array(job.load(f"end-{number}")))]
    plan, size = np.concatenate([np.zeros(0, SPAN_DTYPE), *ends]), job.settings.chunk_size
    plan["chunk"] = 0
    if len(ends) > 1:
        plan = concatenated(plan, size)
    plan, dropped = without_partial_end(plan, size) if job.settings.drop_last else (plan, plan[:0])
    left_out = [[int(span[key]) for key in ("doc", "start", "length")] for span in dropped]
    tokens = int(dropped["length"].sum())
    return _finish(
        job, buffers, plan, duplicates={}, baseline={}, left_out=tokens, left_out_spans=left_out
    )


def _finished(job: Job, number: int) -> Summary | None:
    path = job.plans / f"plan-{number}.json"
    return dict(read_json(path)) if path.exists() else None


def _finish(job: Job, number: int, plan: Array, **counts: Any) -> Summary:
    job.save(f"plan-{number}", plan)
    job.save(f"starts-{number}", chunk_starts(plan))
    summary = {"chunks": chunk_count(plan), "spans": len(plan), **counts}
    write_json(job.plans / f"plan-{number}.json", summary)
    return summary
