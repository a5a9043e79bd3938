"""Stage 3: plan each buffer, and join the partial chunks that cutting leaves at their ends."""

from typing import Any

from .._arrays import Array
from .._evaluate.tally import tally, tally_duplicates, total
from .._files import read_json, write_json
from .._plan.plan import chunk_count, chunk_starts, joined, renumbered
from .._plan.planner import ends_joined, planners
from .job import Job
from .workers import Workers

Summary = dict[str, Any]


def plan_buffers(job: Job, buffers: int, input_tokens: int, workers: Workers) -> list[Summary]:
    """One summary a plan: a plan for each buffer, and a last one for their partial chunks."""
    tasks = [
        (job, number, workers.threads_each(buffers), input_tokens) for number in range(buffers)
    ]
    plans = workers.run("planning", plan_buffer, tasks, unit="buffer")
    return plans + workers.run("joining", plan_ends, [(job, buffers)], unit="task")


def plan_buffer(job: Job, number: int, threads: int, input_tokens: int) -> Summary:
    if done := _finished(job, number):
        return done
    buffer = job.store().buffer(
        job.load(f"buffer-{number}"), job.tokenizer.vocabulary.pieces, job.fields
    )
    plans, ends, duplicates, baselines = [], [], [], []
    for rows, planner in planners(
        buffer, job.settings, job.retriever, number, threads, input_tokens
    ):
        (plan, end), families = planner.plan_and_end(), planner.families()
        both = joined([plan, end])
        random = both if job.settings.strategy == "random" else planner.baseline()
        duplicates.append(tally_duplicates(both, families))
        baselines += [tally(random, job.settings.chunk_size), tally_duplicates(random, families)]
        plans.append(renumbered(plan, buffer.docs[rows]))
        ends.append(renumbered(end, buffer.docs[rows]))
    job.save(f"end-{number}", joined(ends))
    return _finish(
        job, number, joined(plans), duplicates=total(duplicates), baseline=total(baselines)
    )


def plan_ends(job: Job, buffers: int) -> Summary:
    if done := _finished(job, buffers):
        return done
    plan, dropped = ends_joined(
        [job.load(f"end-{number}") for number in range(buffers)], job.settings
    )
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
