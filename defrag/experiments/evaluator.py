"""Two changes to a plan that make its figures comparable with those of others.

Plan the same documents in several ways, and measure each without its retriever's scores.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from defrag.batches.layout import span_openers
from defrag.documents.buffer import OWN_ID, Buffer
from defrag.experiments import measures as metrics
from defrag.experiments.configurations import flags_of
from defrag.experiments.measures import Forecast, Labels
from defrag.experiments.results import (
    Estimate,
    Matched,
    Net,
    Packing,
    Related,
    Seen,
    estimate,
    over_seeds,
)
from defrag.folder.context import contexts_of
from defrag.folder.report import Context, shape
from defrag.options import Settings
from defrag.plan.planner import Packer
from defrag.plan.retrieval import Neighbours
from defrag.plan.spans import running_in_chunk, tally
from defrag.support.arrays import Array, changes, random_stream
from defrag.support.errors import log, with_progress
from retrievers.kernels import kernel

_ALIKE = 64  # fragments of about one length, which change places
_PAIRED = 0.75  # of the pairs that the chunks have room for


def with_strangers(plan: Array, rng: np.random.Generator) -> Array:
    """Groups and chunks of the same sizes, with whichever fragments chance puts there."""
    by_length = np.lexsort((rng.random(len(plan)), plan["length"]))
    bands = (np.arange(len(plan)) + rng.integers(_ALIKE)) // _ALIKE
    dealt, moved = plan.copy(), ["doc", "start", "length", "doc_length"]
    dealt[moved][by_length] = plan[moved][by_length[np.lexsort((rng.random(len(plan)), bands))]]
    return dealt


def matched(plan: Array, ids: Array, scores: Array) -> tuple[Array, float]:
    """The same chunks, with the best pairs as their groups; and the score of the weakest of those.

    So every retriever has as many groups, of one size. Larger ones would favour some shapes of graph.
    `ids` and `scores` are each document's neighbours.
    """
    keys = plan["chunk"] * len(ids) + plan["doc"]
    order, near = np.argsort(keys), ids[plan["doc"]]
    wanted = plan["chunk"][:, None] * len(ids) + near
    found = order[keys[order].searchsorted(wanted).clip(max=len(keys) - 1)]
    rows, columns = np.nonzero((keys[found] == wanted) & (near >= 0))
    strengths = scores[plan["doc"][rows], columns]
    best_first = np.argsort(-strengths, kind="stable")
    pairs = np.c_[rows, found[rows, columns]][best_first]
    first_of, used = _paired(
        pairs, len(plan), math.ceil(_PAIRED * (np.bincount(plan["chunk"]) // 2).sum())
    )
    plan, opens = plan[np.argsort(first_of, kind="stable")], changes(np.sort(first_of))
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    return plan, float(np.append(0, strengths[best_first])[used])


@kernel
def _paired(pairs: Array, size: int, wanted: int) -> tuple[Array, int]:
    """The first row of each row's pair, and how many of the `pairs` were looked at."""
    first_of, is_free, used = np.arange(size), np.ones(size, np.bool_), 0
    while wanted and used < len(pairs):
        a, b, used = pairs[used, 0], pairs[used, 1], used + 1
        if is_free[a] and is_free[b]:
            is_free[a] = is_free[b] = False
            first_of[max(a, b)], wanted = min(a, b), wanted - 1
    return first_of, used


_WARM_UP_DOCUMENTS = 32
_NEAREST, _KEPT = 10, 40  # neighbours that are judged, and the most that a strategy asks for
_DISTANCES = (512, 2048, 8192, 32_768)


class _Scores(NamedTuple):
    """Of single documents, so that two plans can be compared in pairs."""

    saved: Array
    topic_mates: Array | None
    link_mates: Array | None
    by_distance: Array


class Yardstick:
    """Measures plans of a sample against chance, random packing, and each document alone."""

    def __init__(
        self, buffer: Buffer, size: int, topics: str | None, links: str | None, threads: int
    ) -> None:
        self._buffer, self._size, self._link_field, self._threads = buffer, size, links, threads
        fields = buffer.metadata
        self._labels = [
            labels if labels and len(labels.wanted) else None
            for labels in (
                Labels.of_topics(fields[topics]) if topics else None,
                Labels.of_links(fields[links], fields[OWN_ID]) if links else None,
            )
        ]
        if links and self._labels[1] is None:
            problem = "no link names another document's id; --id-field says where the ids are"
            log.warning("--link-field %s judges nothing: %s", links, problem)
        #: The plan that has each document alone.
        self.alone = alone = Packer(Settings.of(size, {"strategy": "pad"})).plan_all(buffer, 1)
        self._forecast, apart = Forecast(buffer), np.ones(len(alone), bool)
        self._bits_alone = self._forecast.of(alone, apart).bits
        self._cache_alone = self._cache_random = self._cache_bits(alone, apart)

    def measure(
        self, contenders: Mapping[str, Settings], seeds: list[int], tokenizer: str, progress: bool
    ) -> tuple[list[Packing], dict[str, Array]]:
        """With the plans of the first seed, which is the one that is timed. Random comes first."""
        runs, plans = {name: list[Packing]() for name in contenders}, dict[str, Array]()
        rounds = [(seed, name) for seed in seeds for name in contenders]
        for seed, name in with_progress(rounds, "comparing", progress):
            packer = Packer(contenders[name].but(seed=seed))
            plan, seconds = self._plan(packer, is_timed=name not in plans)
            plans.setdefault(name, plan)
            if packer.strategy.is_baseline and name == next(iter(contenders)):
                self._cache_random = self._cache_bits(plan, plan["offset"] == 0)
            seconds = runs[name][0]["seconds"] if runs[name] else seconds
            runs[name].append(self._measured(name, packer, plan, seconds, tokenizer))
        return list(map(over_seeds, runs.values())), plans

    def _plan(self, packer: Packer, is_timed: bool) -> tuple[Array, float]:
        buffer, rows = replace(self._buffer, timed=is_timed), np.arange(len(self._buffer))
        if is_timed:  # compiling kernels and loading models is not what the time should show
            packer.plan_all(self._buffer.take(rows[:_WARM_UP_DOCUMENTS]), 1)
        started = time.perf_counter()
        if packer.strategy.is_baseline:
            # The yardstick is one shuffle of everything, from the generator that numpy never changes.
            rng: Any = np.random.RandomState(packer.options["seed"] % 2**32)
            plan = packer.shuffled_together([packer.plan_buffer(buffer, rows, rng)])
        else:
            plan = packer.plan_all(buffer, self._threads)
        return plan, time.perf_counter() - started

    def _measured(
        self, name: str, packer: Packer, plan: Array, seconds: float, tokenizer: str
    ) -> Packing:
        rng, options = random_stream(packer.options["seed"], "chance"), packer.options
        strangers, contexts = with_strangers(plan, rng), contexts_of([plan], self._size)
        seen = {found["attention"]: self._seen(plan, strangers, found) for found in contexts}
        # Without a retriever, the neighbours are those of chance.
        ids = rng.integers(len(self._buffer), size=(len(self._buffer), _NEAREST))
        regrouped, threshold = plan, None
        if packer.retriever is not None:
            regrouped, ids, scores = self._without_threshold(packer.settings)
            regrouped, threshold = matched(regrouped, ids, scores)
        (topics, links), nearest = self._labels, ids[:, :_NEAREST]
        fragments = self._buffer.fragments(plan["doc"], plan["start"], plan["length"])
        bits_of_random = float(self._cache_random.sum() / len(fragments.tokens))
        return {
            "name": name,
            "swept": None,
            "flags": flags_of(packer.settings, tokenizer),
            "rank": None,
            "by_chance": options["threshold"] is None and packer.traits.by_chance,
            "seconds": seconds,
            "given_the_links": any(field.name == self._link_field for field in packer.fields),
            **shape(tally(plan, self._size), self._size),
            **metrics.token_metrics(plan, fragments),
            "attention": seen,
            "matched": self._matched(regrouped, threshold, rng),
            "precision_at_10": estimate(topics.hits(nearest) / _NEAREST) if topics else None,
            "recall_at_10": estimate(links.hits(nearest) / links.wanted) if links else None,
            "cache_bits": bits_of_random - seen["chunk"]["cache_gain"]["mean"],
        }

    def _without_threshold(self, settings: Settings) -> tuple[Array, Array, Array]:
        """A plan on which the contender's own threshold has no bearing, and the neighbours in it."""
        ids = np.full((len(self._buffer), _KEPT), -1)
        scores = np.zeros(ids.shape, np.float32)

        def keep(docs: Array, near: Neighbours) -> None:
            k = near.ids.shape[1]
            ids[docs, :k], scores[docs, :k] = np.append(docs, -1)[near.ids], near.scores

        packer = Packer(settings.but(threshold=0.0))
        packer.watcher = keep
        return packer.plan_all(self._buffer, self._threads), ids, scores

    def _matched(self, plan: Array, threshold: float | None, rng: np.random.Generator) -> Matched:
        opens = span_openers(plan["chunk"], plan["group"], "group")
        own, chance = (self._scores(p, opens) for p in (plan, with_strangers(plan, rng)))
        return {**self._related(own), "threshold": threshold, "net": self._related(own, chance)}

    def _seen(self, plan: Array, strangers: Array, context: Context) -> Seen:
        opens = span_openers(plan["chunk"], plan["group"], context["attention"])
        own, bits, lengths = (
            self._scores(plan, opens),
            self._cache_bits(plan, opens),
            self._buffer.lengths,
        )
        chance = own if opens.all() else self._scores(strangers, opens)
        by_chance = bits if opens.all() else self._cache_bits(strangers, opens)
        related = ~opens & ~span_openers(plan["chunk"], plan["group"], "group")
        gained, distances = own.by_distance.sum(), (d for d in _DISTANCES if d < self._size)
        beyond = {
            str(d): own.by_distance[d.bit_length() :].sum() / (gained or 1) for d in distances
        }
        net = {**self._related(own, chance), "cache_gain": estimate(by_chance - bits, lengths)}
        return {
            **context,
            **self._related(own),
            "related_context": float(plan["length"][related].sum() / lengths.sum()),
            "cache_gain": estimate(self._cache_random - bits, lengths),
            "cache_gain_over_alone": estimate(self._cache_alone - bits, lengths),
            "gain_from_beyond": {distance: float(share) for distance, share in beyond.items()},
            "net": cast(Net, net),
        }

    def _scores(self, plan: Array, opens: Array) -> _Scores:
        predicted, spans = self._forecast.of(plan, opens), np.cumsum(opens)
        topics, links = (
            own.mated(plan["doc"], spans) * 1.0 if own else None for own in self._labels
        )
        return _Scores(self._bits_alone - predicted.bits, topics, links, predicted.by_distance)

    def _related(self, own: _Scores, chance: _Scores | None = None) -> Related:
        def mates(name: str) -> Estimate | None:
            found = getattr(own, name)
            return None if found is None else estimate(found - getattr(chance, name, 0))

        return {
            "forecast": estimate(own.saved - getattr(chance, "saved", 0), self._forecast.lengths),
            "topic_mates": mates("topic_mates"),
            "link_mates": mates("link_mates"),
        }

    def _cache_bits(self, plan: Array, opens: Array) -> Array:
        fragments = self._buffer.fragments(plan["doc"], plan["start"], plan["length"])
        return metrics.cache_bits(plan, fragments, np.flatnonzero(np.append(opens, True)))
