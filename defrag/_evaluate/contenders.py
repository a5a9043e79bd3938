"""Plan the same documents in several ways, and measure each without its retriever."""

import shlex
import time
from dataclasses import replace
from typing import Any

import numpy as np

from retrievers import Fragments

from .._documents.buffer import OWN_ID, Buffer
from .._folder.report import Context, shape
from .._options.options import Need
from .._options.settings import OPTIONS, Settings
from .._plan.counts import tally
from .._plan.packer import STRATEGIES, Packer
from .._plan.plan import chunk_starts
from .._plan.retrieval import describe_retriever, embeds
from .._serve.context import contexts_of
from .._serve.layout import span_openers
from .._support.arrays import Array
from .._support.errors import DefragError, flag_of
from . import metrics
from .results import Packing, Seen

BASELINES = ("random", "best-fit")
_WARM_UP_DOCUMENTS = 128


def contenders_of(
    base: Settings, strategies: list[str], retrievers: list[Any], link_field: str | None
) -> dict[str, Settings]:
    if not any(map(embeds, retrievers)):
        base.refuse(Need.EMBEDDINGS, "without --retriever dense or hybrid")
    found = {}
    for strategy in [*BASELINES, *strategies]:
        own = base.but(strategy=strategy)
        kind = STRATEGIES[strategy]
        if not kind.retrieves:
            found[strategy] = own.but(exact=False).without(kind.lacks(exact=False))
            continue
        own = own.without(kind.lacks(base.options["exact"]) & Need.FILL_TARGET)
        for retriever in retrievers:
            name = f"{strategy} ({describe_retriever(retriever)})"
            while name in found and found[name].options["retriever"] != retriever:
                name += "'"
            settings = own if embeds(retriever) else own.without(Need.EMBEDDINGS)
            found[name] = settings.but(retriever=retriever)
    for name, given in base.needing(~Need.NOTHING).items():
        if all(own.options.get(name) != given for own in found.values()):
            raise DefragError(f"{flag_of(name)} has no effect on any of these strategies")
    for name, settings in list(found.items()) if link_field else ():
        if STRATEGIES[settings.options["strategy"]].retrieves:
            found[f"{name} with links"] = settings.but(link_field=link_field)
    return found


def timed_plan(packer: Packer, buffer: Buffer, threads: int) -> tuple[Array, float]:
    # Compiling kernels and loading models is not what the time should show.
    packer.plan_all(buffer.take(np.arange(min(len(buffer), _WARM_UP_DOCUMENTS))), 1)
    buffer, started = replace(buffer, timed=True), time.perf_counter()
    if packer.strategy.is_baseline:
        # The yardstick is one shuffle of everything, from the generator that numpy never changes.
        rng: Any = np.random.RandomState(packer.options["seed"] % 2**32)
        plan = packer.shuffled_together([packer.plan_buffer(buffer, np.arange(len(buffer)), rng)])
    else:
        plan = packer.plan_all(buffer, threads)
    return plan, time.perf_counter() - started


class Yardstick:
    """Measures plans of a sample against its random packing, and against each document alone."""

    def __init__(
        self, buffer: Buffer, size: int, random: Array, topics: str | None, links: str | None
    ) -> None:
        self._buffer, self._size, self._link_field = buffer, size, links
        fields = buffer.metadata
        self._topics = metrics.Mates.by_topic(fields[topics]) if topics else None
        self._links = metrics.Mates.by_link(fields[links], fields[OWN_ID]) if links else None
        #: The plan that has each document alone.
        self.alone = alone = Packer(Settings.of(size, {"strategy": "pad"})).plan_all(buffer, 1)
        self._random = metrics.cache_bits(random, self._fragments(random), chunk_starts(random))
        self._alone = metrics.cache_bits(alone, self._fragments(alone), chunk_starts(alone))

    def measure(self, name: str, packer: Packer, plan: Array, seconds: float) -> Packing:
        fragments = self._fragments(plan)
        contexts = contexts_of([plan], self._size)
        seen = {context["attention"]: self._seen(plan, fragments, context) for context in contexts}
        bits_of_random = float(self._random.sum() / len(fragments.tokens))
        return {
            "name": name,
            "seconds": seconds,
            "given_the_links": any(field.name == self._link_field for field in packer.fields),
            **shape(tally(plan, self._size), self._size),
            **metrics.token_metrics(plan, fragments),
            "cache_bits": bits_of_random - seen["chunk"]["cache_gain"]["mean"],
            "attention": seen,
        }

    def _seen(self, plan: Array, fragments: Fragments, context: Context) -> Seen:
        opens = span_openers(plan["chunk"], plan["group"], context["attention"])
        starts, lengths = np.flatnonzero(np.append(opens, True)), self._buffer.lengths
        bits = metrics.cache_bits(plan, fragments, starts)
        related = ~opens & ~span_openers(plan["chunk"], plan["group"], "group")
        return {
            **context,
            "related_context": float(plan["length"][related].sum() / lengths.sum()),
            "cache_gain": metrics.estimate(self._random - bits, lengths),
            "cache_gain_over_alone": metrics.estimate(self._alone - bits, lengths),
            "topic_mates": self._topics.share(plan, starts) if self._topics else None,
            "link_mates": self._links.share(plan, starts) if self._links else None,
        }

    def _fragments(self, plan: Array) -> Fragments:
        return self._buffer.fragments(plan["doc"], plan["start"], plan["length"])


def flags_of(settings: Settings, tokenizer: str) -> str:
    """What gives `pack` these settings, quoted for a shell."""
    words = ["--tokenizer", tokenizer, "--chunk-size", str(settings.chunk_size)]
    for name, value in settings.options.items():
        if name == "retriever" and not isinstance(value, str):  # an object has no flag
            continue
        if name == "strategy" or value != OPTIONS[name].default:
            for one in value if isinstance(value, tuple) else [value]:
                flag = flag_of(f"no_{name}" if one is False else name)
                words += [flag] if isinstance(one, bool) else [flag, str(one)]
    if isinstance(chosen := settings.options["retriever"], str):
        return shlex.join(words)
    return f"{shlex.join(words)}  # in Python, with {describe_retriever(chosen)}"
