"""Plan the same documents in several ways, and measure each without its retriever."""

import time
from typing import Any

import numpy as np

from .._core.arrays import Array
from .._core.buffer import Buffer
from .._core.report import shape, tally
from .._core.settings import Settings
from .._plan.packer import Packer
from .._plan.retrieval import EMBEDDING_OPTIONS, describe_retriever, embedding_parameters, embeds
from . import metrics
from .results import Packing
from .sample import Sample
from .verdict import BASELINES

_WARM_UP_DOCUMENTS = 64


def contenders_of(
    base: Settings, strategies: list[str], retrievers: list[Any]
) -> dict[str, Packer]:
    embedding_parameters(base.plan, retrievers)
    without_dense = base.but(**dict.fromkeys(EMBEDDING_OPTIONS))
    found = {}
    for strategy in [*BASELINES, *strategies]:
        plain = Packer.of(without_dense.but(strategy=strategy, exact=False, related_by=None))
        if not plain.strategy.retrieves:
            found[strategy] = plain
            continue
        for retriever in retrievers:
            name = f"{strategy} ({describe_retriever(retriever)})"
            while name in found and found[name].options["retriever"] != retriever:
                name += "'"
            settings = base if embeds(retriever) else without_dense
            found[name] = Packer.of(settings.but(strategy=strategy, retriever=retriever))
    return found


def timed_plan(packer: Packer, buffer: Buffer, threads: int) -> tuple[Array, float]:
    # Compiling kernels and loading models is not what the time should show.
    packer.plan_all(buffer.take(np.arange(min(len(buffer), _WARM_UP_DOCUMENTS))), 1)
    started = time.perf_counter()
    if packer.strategy.is_baseline:
        # The yardstick is one shuffle of everything, from the generator that numpy never changes.
        rng: Any = np.random.RandomState(packer.options["seed"] % 2**32)
        plan = packer.shuffled_together([packer.plan_buffer(buffer, np.arange(len(buffer)), rng)])
    else:
        plan = packer.plan_all(buffer, threads)
    return plan, time.perf_counter() - started


def measured(
    name: str,
    plan: Array,
    seconds: float,
    drawn: Sample,
    size: int,
    topics: str | None,
    links: str | None,
) -> Packing:
    labels = drawn.buffer.metadata
    return {
        "name": name,
        "seconds": seconds,
        **shape(tally(plan, size), size),
        **metrics.token_metrics(plan, drawn.buffer),
        "topic_mates": metrics.topic_mates(plan, labels[topics]) if topics else None,
        "link_mates": metrics.link_mates(plan, labels[links], drawn.ids) if links else None,
        "cache_gain": 0,
    }
