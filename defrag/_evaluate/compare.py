"""`compare`: plan the same documents in several ways, and measure each without its retriever."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .._arrays import Array
from .._errors import DefragError
from .._folder.attention import ATTENTION
from .._plan.buffer import Buffer
from .._plan.in_memory import in_training_order, plan_in_memory
from .._plan.plan import concatenated, whole_documents
from .._retriever import (
    DENSE_NAMES,
    NEEDS_DENSE,
    check_embeddings,
    describe_retriever,
    make_retriever,
    stored_fields,
)
from .._run.workers import worker_count
from .._settings import Settings, checked
from .._tokenize.load import load_tokenizer
from . import metrics
from .context_gain import ALONE, context_gain, load_model
from .page import write_page
from .sample import Sample, read_sample
from .tally import figures, tally, total
from .verdict import verdict

_WARM_UP_DOCUMENTS = 64


def compare(
    inputs: Any,
    *,
    tokenizer: Any,
    chunk_size: int,
    strategies: Sequence[str] = ("related",),
    retrievers: Sequence[Any] = ("bm25",),
    sample: int = 100_000,
    topic_field: str | None = None,
    link_field: str | None = None,
    model: Any = None,
    model_documents: int = 100,
    attention: Sequence[str] = ATTENTION,
    html: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Run each strategy with each retriever beside random and best-fit; gives what --json prints.

    `inputs`, `tokenizer` and `options` are as for `pack`. `model` is a causal language model, or
    its name or path, for the context gain. `html` names a page to write.
    """
    if wrong := {"strategy", "retriever", "drop_last"} & options.keys():
        raise DefragError(
            f"compare has no option {min(wrong)!r}; it takes strategies and retrievers"
        )
    if html and os.path.exists(html) and not overwrite:
        raise DefragError(f"{html} exists; choose another name, or pass --overwrite")
    if html and not Path(html).parent.is_dir():
        raise DefragError(f"{Path(html).parent}: no such folder")
    base, threads = Settings.of(chunk_size, options), worker_count(workers)
    size = checked("sample", sample, kind=int, low=1)
    scored = checked("model_documents", model_documents, kind=int, low=2)
    modes = [checked("attention", mode, kind=str, choices=ATTENTION) for mode in _listed(attention)]
    contenders = _contenders(base, _listed(strategies), _listed(retrievers))
    fields = [f for s in contenders.values() for f in stored_fields(s, make_retriever(s))]
    loaded = load_tokenizer(tokenizer, base)
    language_model = None if model is None else load_model(model, loaded, base.chunk_size)
    drawn = read_sample(
        inputs,
        base,
        loaded,
        size,
        list(dict.fromkeys(filter(None, [*fields, topic_field, link_field]))),
    )
    check_embeddings(base, drawn.records)
    buffer = drawn.buffer

    plans, rows = {}, []
    for name, settings in tqdm(
        contenders.items(), "comparing", leave=False, disable=None if progress else True
    ):
        # Compiling kernels and loading models is not what the time should show.
        _plan(buffer.take(np.arange(min(len(buffer), _WARM_UP_DOCUMENTS))), settings, 1)
        started = time.perf_counter()
        plans[name] = _plan(buffer, settings, threads)
        seconds = time.perf_counter() - started
        rows.append(
            {"name": name, "seconds": seconds}
            | _measured(plans[name], settings, drawn, topic_field, link_field)
        )
    for row in rows:
        row["cache_gain"] = rows[0]["cache_bits"] - row["cache_bits"]

    gain = None
    if language_model is not None:
        alone = plan_in_memory(buffer, replace(contenders["best-fit"], strategy="pad"), threads)
        views = {("random", "chunk"): plans["random"], (ALONE, "document"): alone} | {
            (name, mode): plan
            for name, plan in plans.items()
            for mode in modes
            if mode != "group" or contenders[name].retrieves  # otherwise a group is a document
        }
        rng = np.random.default_rng(base.seed_for("context gain", 0))
        gain = context_gain(language_model, buffer, views, base.chunk_size, scored, rng, progress)
    result = {
        "tokenizer": loaded.name,
        "chunk_size": base.chunk_size,
        "records": drawn.records,
        "documents": len(buffer),
        "tokens": int(buffer.lengths.sum()),
        "sampled": drawn.drawn < drawn.records,
        "packings": rows,
        "context_gain": gain,
    }
    result = {"verdict": verdict(result), **result}
    if html:
        write_page(Path(html), result, plans, drawn)
    return result


def _plan(buffer: Buffer, settings: Settings, threads: int) -> Array:
    if settings.strategy != "random":
        return plan_in_memory(buffer, settings, threads)
    # The yardstick is one shuffle of everything, from the generator that numpy never changes.
    order = np.random.RandomState(settings.seed % 2**32).permutation(len(buffer))
    plan = concatenated(whole_documents(buffer.lengths, order), settings.chunk_size)
    plan["doc_length"] = buffer.lengths[plan["doc"]]
    return in_training_order(plan, settings.seed)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _contenders(
    base: Settings, strategies: list[str], retrievers: list[Any]
) -> dict[str, Settings]:
    if base.tunes_dense and not any(r in DENSE_NAMES for r in retrievers):
        raise DefragError(NEEDS_DENSE)
    without_dense = replace(base, embedding_model=None, embedding_tokens=None, embeddings=None)
    found = {}
    for strategy in ["random", "best-fit", *strategies]:
        if not (
            plain := replace(without_dense, strategy=strategy, exact=False, related_by=None)
        ).retrieves:
            found[strategy] = plain
            continue
        for retriever in retrievers:
            name = f"{strategy} ({describe_retriever(retriever)})"
            while name in found and found[name].retriever != retriever:
                name += "'"
            found[name] = replace(
                base if retriever in DENSE_NAMES else without_dense,
                strategy=strategy,
                retriever=retriever,
            )
    return found


def _measured(
    plan: Array, settings: Settings, drawn: Sample, topic_field: str | None, link_field: str | None
) -> dict[str, Any]:
    shape = figures(total([tally(plan, settings.chunk_size)]), settings.chunk_size, False)
    labels = drawn.buffer.metadata
    return {
        **{key: value for key, value in shape.items() if not key.startswith(("related", "near"))},
        **metrics.token_metrics(plan, drawn.buffer),
        "topic_mates": metrics.topic_mates(plan, labels[topic_field]) if topic_field else None,
        "link_mates": metrics.link_mates(plan, labels[link_field], drawn.ids)
        if link_field
        else None,
    }
