"""`pack`: the stages in order. The driver sees summaries of blocks, plans and shards, no more."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from .._errors import DefragError
from .._evaluate.tally import figures, total
from .._files import atomic, describe_file
from .._folder.manifest import FORMAT_VERSION, SET_ASIDE, TOKENIZER
from .._folder.output import output_folder
from .._folder.reader import PackedFolder
from .._read.inputs import find_sources
from .._read.rows import Source
from .._retriever import check_embeddings, describe_retriever, describe_settings, make_retriever
from .._settings import Settings
from .._tokenize.load import load_tokenizer
from .._version import __version__
from .job import Job
from .planning import plan_buffers
from .routing import route
from .tokenizing import collect_set_aside, tokenize_inputs
from .workers import Workers, cluster, start_workers
from .writing import write_shards

log = logging.getLogger("defrag")


def pack(
    inputs: Any,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any,
    chunk_size: int,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> PackedFolder:
    """Pack documents into the folder `output`, and open it.

    `inputs` is a file, glob or folder, a list of `Path`s, or any iterable of texts, records or
    token lists. `tokenizer` is a Hugging Face name, a path, a tokenizer object, or "bytes".
    `options` are the flags of `defrag pack`, with underscores. The tasks run on local
    `workers`, on any `executor`, or on the Dask cluster at `scheduler`.
    """
    settings = Settings.of(chunk_size, options)
    make_retriever(settings)  # a bad name should fail before any work is done
    with (
        cluster(scheduler, executor, workers) as (executor, count),
        output_folder(Path(output), overwrite) as folder,
    ):
        loaded = load_tokenizer(tokenizer, settings)
        if (settings.pad_id or 0) >= 1 << 8 * loaded.dtype.itemsize:
            raise DefragError(
                f"--pad-id {settings.pad_id} does not fit the tokens' type, {loaded.dtype}"
            )
        sources = find_sources(inputs, settings, loaded, folder.spool, folder.path)
        description = {
            "defrag_version": __version__,
            "settings": describe_settings(settings),
            "tokenizer": loaded.identity(),
            "inputs": [_describe_source(source) for source in sources],
        }
        if work := folder.begin(description):
            job = Job(work, settings, loaded)
            size = sum(source.size for source in sources)
            with start_workers(count, executor, size, job.stop, progress) as pool:
                result = _run_stages(job, sources, pool)
            folder.publish({"format_version": FORMAT_VERSION, **description, **result})
    return PackedFolder(output)


def _run_stages(job: Job, sources: Sequence[Source], workers: Workers) -> dict[str, Any]:
    files = prepare_work(job)
    blocks = tokenize_inputs(job, sources, workers)
    check_embeddings(job.settings, sum(block["records"] for block in blocks))
    buffers = route(job, blocks, workers)
    plans = plan_buffers(job, buffers, sum(block["tokens"] for block in blocks), workers)
    layout, shards = write_shards(
        job, plans, any(b["has_targets"] and b["tokens"] for b in blocks), workers
    )
    if with_bad := [position for position, block in enumerate(blocks) if block["set_aside"]]:
        files |= workers.run("setting aside", collect_set_aside, [(job, with_bad)], unit="file")[0]

    settings = job.settings
    packed = total([*(shard["tally"] for shard in shards), *(plan["duplicates"] for plan in plans)])
    baseline = total(plan["baseline"] for plan in plans)
    baseline["chunks"] = -(-baseline["tokens"] // settings.chunk_size)  # as if it were one buffer
    report: dict[str, Any] = {
        "strategy": settings.strategy,
        "retriever": describe_retriever(settings.retriever) if settings.retrieves else None,
        "chunk_size": settings.chunk_size,
        "buffers": buffers,
        "packed": figures(packed, settings.chunk_size, settings.retrieves),
        "random": figures(baseline, settings.chunk_size, settings.retrieves),
        "notes": [],
    }
    if (
        settings.strategy == "related"
        and not settings.exact
        and report["packed"]["fill"] < settings.fill
    ):
        report["notes"].append(
            f"The fill target of {settings.fill:g} is out of reach with whole documents, so chunks "
            "are padded" + ("." if layout["has_targets"] else "; --exact cuts documents instead.")
        )
    if with_bad:
        report["notes"].append(f"The records that were set aside are in {SET_ASIDE}.")
    for shard in shards:
        files |= shard["files"]
    return {
        **layout,
        "ledger": _ledger(blocks, plans, packed["tokens"]),
        "report": report,
        "files": files,
    }


def prepare_work(job: Job) -> dict[str, Any]:
    """Make the job's folders and store its tokenizer; gives that file's entry for the manifest."""
    job.plans.mkdir(exist_ok=True)
    if job.tokenizer.definition is None:
        return {}
    with atomic(job.staged / TOKENIZER) as file:
        file.write(job.tokenizer.definition.encode())
    return {TOKENIZER: describe_file(job.staged / TOKENIZER)}


def _ledger(
    blocks: list[dict[str, Any]], plans: list[dict[str, Any]], placed: int
) -> dict[str, Any]:
    """Its three token counts come from three different stages, so their balance is a real check."""
    left_out = total(block["left_out"] for block in blocks)
    tokens_in = sum(block["tokens"] for block in blocks) + left_out.total()
    left_out += Counter({"last partial chunk": plans[-1]["left_out"]})
    if tokens_in != placed + left_out.total():
        raise RuntimeError(
            f"{tokens_in} tokens came in, {placed} were placed, and {left_out} left out"
        )
    set_aside = total(block["set_aside"] for block in blocks)
    return {
        "records": sum(block["records"] for block in blocks),
        "empty_documents": sum(b["records"] - b["documents"] for b in blocks) - set_aside.total(),
        "records_set_aside": dict(set_aside),
        "examples_truncated": sum(block["truncated"] for block in blocks),
        "examples_with_control_tokens": sum(block["control_tokens"] for block in blocks),
        "tokens_in": tokens_in,
        "tokens_repeated": 0,
        "tokens_placed": placed,
        "tokens_left_out": dict(left_out),
        "spans_left_out": plans[-1]["left_out_spans"],
    }


def _describe_source(source: Source) -> dict[str, Any]:
    entry = {"name": source.name, "bytes": source.size, "fingerprint": source.fingerprint()}
    return entry | {"id_prefix": source.id_prefix} if hasattr(source, "id_prefix") else entry
