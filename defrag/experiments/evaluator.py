"""This module plans one sample of documents under each configuration, and measures each plan.

No figure uses a retriever's own scores. Two further things would make retrievers hard to compare,
and each is taken out by measuring a changed plan as well:

- Any large group holds some related documents by luck. So figures are also given net of chance,
  which is what the plan gets once its fragments are shuffled (`_shuffle_fragments`).
- A lenient threshold makes more and larger groups. So figures are also given matched, with each
  configuration's groups replaced by equally many of its best pairs (`_group_best_pairs`).
"""

import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import ID_FIELD_NAME, Buffer
from defrag.experiments.configurations import format_pack_flags
from defrag.experiments.forecast import Forecast
from defrag.experiments.measures import CacheModel, Labels, measure_repetition
from defrag.experiments.results import (
    AttentionFigures,
    ComparedPacking,
    Estimate,
    MatchedFigures,
    NetRelatedness,
    Relatedness,
    TokenMetrics,
    average_over_seeds,
    estimate_ratio,
)
from defrag.folder.report import ContextReport, compute_shape, measure_contexts
from defrag.folder.shards import mark_attention_starts
from defrag.plan.planner import Packer
from defrag.plan.retrieval import Neighbours
from defrag.plan.spans import shuffle_chunks, sum_earlier_in_chunk, tally_plan
from defrag.settings import Settings
from defrag.support.arrays import Array, make_rng, mark_run_starts
from defrag.support.errors import log, with_progress
from retrievers.kernels import kernel

# Fragments are shuffled within bands of so many that have about the same length. Wider bands mix
# more, but change the sizes of groups more.
_SHUFFLE_BAND_SIZE = 64
# A matched plan has this share of the pairs that its chunks have room for.
_MATCHED_PAIR_SHARE = 0.75
# Before a plan is timed, so many documents are planned to compile kernels and load models.
_WARM_UP_DOCUMENTS = 32
# Precision and recall look at so many nearest neighbours.
_JUDGED_NEIGHBOURS = 10
# No strategy asks its retriever for more neighbours than this.
_MAX_NEIGHBOURS = 40
# The share of the forecast's gain from further back than each of these distances is reported.
_DISTANCES = (512, 2048, 8192, 32_768)


class _DocumentScores(NamedTuple):
    """A plan's scores for single documents, so that two plans can be compared document by document."""

    #: The bits that the forecast saves on each document that it scores, against seeing it alone.
    saved_bits: Array
    #: For each document with a topic, 1 if it shares an attention span with one of that topic.
    topic_hits: Array | None
    #: For each document with links, 1 if it shares an attention span with one that it links to.
    link_hits: Array | None
    #: The forecast's total saving, by the bit length of the distance that it came from.
    saved_by_distance: Array


class _NearestNeighbours(NamedTuple):
    """Each document's neighbours as [document, rank], best first. Missing ones have the id -1."""

    ids: Array
    scores: Array


class Evaluator:
    """Compares plans of one sample with shuffled groups, random packing, and each document alone.

    In all its plans, the `doc` column holds rows of the buffer.
    """

    def __init__(
        self,
        buffer: Buffer,
        chunk_size: int,
        *,
        topic_field: str | None,
        link_field: str | None,
        score_all: bool,
        threads: int,
    ) -> None:
        self._buffer = buffer
        self._chunk_size = chunk_size
        self._link_field = link_field
        self._threads = threads
        self._topics = _read_topics(buffer, topic_field)
        self._links = _read_links(buffer, link_field)

        #: The plan that gives every document its own chunks.
        self.alone_plan = Packer(Settings.from_options(chunk_size, {"strategy": "pad"})).plan_all(
            buffer, 1
        )
        every_fragment = np.ones(len(self.alone_plan), bool)
        with ThreadPoolExecutor(threads) as pool:
            forecast = pool.submit(Forecast, buffer)
            cache_model = pool.submit(CacheModel, buffer, score_all=score_all)
        self._forecast = forecast.result()
        self._cache_model = cache_model.result()
        self._forecast_bits_alone = self._forecast.predict(self.alone_plan, every_fragment).bits
        self._cache_bits_alone = self._cache_model.predict(self.alone_plan, every_fragment)
        # `measure` replaces this with the bits of each seed's random packing.
        self._cache_bits_random = self._cache_bits_alone

    def measure(
        self,
        configurations: Mapping[str, Settings],
        seeds: list[int],
        tokenizer_name: str,
        *,
        progress: bool,
    ) -> tuple[list[ComparedPacking], dict[str, Array]]:
        """Return each configuration's figures as means over the seeds, and its first seed's plan.

        Random packing must be the first configuration, since the others are measured against it.
        Only the first seed is timed.
        """
        first_name = next(iter(configurations))
        figures_by_name: dict[str, list[ComparedPacking]] = {name: [] for name in configurations}
        first_plans: dict[str, Array] = {}
        first_seconds: dict[str, float] = {}
        runs = [(seed, name) for seed in seeds for name in configurations]
        for seed, name in with_progress(runs, "comparing", progress):
            packer = Packer(configurations[name].with_options(seed=seed))
            is_first_seed = name not in first_plans
            plan, seconds = self._make_plan(packer, is_timed=is_first_seed)
            if is_first_seed:
                first_plans[name] = plan
                first_seconds[name] = seconds
            if name == first_name and packer.strategy.is_baseline:
                opens_chunk = plan["offset"] == 0
                self._cache_bits_random = self._cache_model.predict(plan, opens_chunk)
            figures = self._measure_plan(name, packer, plan, first_seconds[name], tokenizer_name)
            figures_by_name[name].append(figures)
        packings = [average_over_seeds(seed_figures) for seed_figures in figures_by_name.values()]
        return packings, first_plans

    def _make_plan(self, packer: Packer, *, is_timed: bool) -> tuple[Array, float]:
        """Return the packer's plan of the whole sample, and the seconds that it took."""
        buffer = replace(self._buffer, timed=is_timed)
        rows = np.arange(len(buffer))
        if is_timed:
            # The time should not include compiling kernels and loading models.
            packer.plan_all(self._buffer.take(rows[:_WARM_UP_DOCUMENTS]), 1)
        started = time.perf_counter()
        if packer.strategy.is_baseline:
            # The random baseline is one shuffle of the whole sample. It comes from the legacy
            # generator, whose draws numpy never changes.
            legacy_rng: Any = np.random.RandomState(packer.options["seed"] % 2**32)
            plan = packer.join_buffers([packer.plan_buffer(buffer, rows, legacy_rng)])
            plan = shuffle_chunks([plan], packer.options["seed"])
        else:
            plan = packer.plan_all(buffer, self._threads)
        return plan, time.perf_counter() - started

    def _measure_plan(
        self, name: str, packer: Packer, plan: Array, seconds: float, tokenizer_name: str
    ) -> ComparedPacking:
        """Return all figures of the plan that `packer` made. The rank and swept value stay empty."""
        rng = make_rng(packer.options["seed"], "chance")
        shuffled_plan = _shuffle_fragments(plan, rng)
        # The measures do not depend on each other, and their kernels release the GIL.
        with ThreadPoolExecutor(self._threads) as pool:
            neighbours_and_matched = pool.submit(self._match, packer, plan, rng)
            repetition = pool.submit(self._measure_repetition, plan)
            contexts = measure_contexts([plan], self._chunk_size)
            figures = pool.map(partial(self._measure_attention, plan, shuffled_plan), contexts)
            figures_by_mode = {of_mode["attention"]: of_mode for of_mode in figures}
        neighbour_ids, matched = neighbours_and_matched.result()

        random_bits_a_token = float(self._cache_bits_random.sum() / self._cache_model.lengths.sum())
        return {
            "name": name,
            "swept": None,
            "flags": format_pack_flags(packer.settings, tokenizer_name),
            "rank": None,
            "by_chance": packer.options["threshold"] is None and packer.traits.by_chance,
            "seconds": seconds,
            "given_the_links": any(field.name == self._link_field for field in packer.fields),
            **compute_shape(tally_plan(plan, self._chunk_size), self._chunk_size),
            **repetition.result(),
            "attention": figures_by_mode,
            "matched": matched,
            "precision_at_10": self._estimate_topic_precision(neighbour_ids),
            "recall_at_10": self._estimate_link_recall(neighbour_ids),
            "cache_bits": random_bits_a_token - figures_by_mode["chunk"]["cache_gain"]["mean"],
        }

    def _match(
        self, packer: Packer, plan: Array, rng: np.random.Generator
    ) -> tuple[Array, MatchedFigures]:
        """Return each document's nearest neighbours, and the figures of the matched plan."""
        # A packing without a retriever is judged on random neighbours, and on its plan as it is.
        document_count = len(self._buffer)
        neighbour_ids = rng.integers(document_count, size=(document_count, _JUDGED_NEIGHBOURS))
        threshold = None
        if packer.retriever is not None:
            plan, neighbours = self._plan_without_threshold(packer.settings)
            plan, threshold = _group_best_pairs(plan, neighbours)
            neighbour_ids = neighbours.ids[:, :_JUDGED_NEIGHBOURS]
        return neighbour_ids, self._measure_matched(plan, threshold, rng)

    def _measure_repetition(self, plan: Array) -> TokenMetrics:
        fragments = self._buffer.fragments(plan["doc"], plan["start"], plan["length"])
        return measure_repetition(plan, fragments)

    def _measure_attention(
        self, plan: Array, shuffled_plan: Array, context: ContextReport
    ) -> AttentionFigures:
        """Return the plan's figures under the attention mode of `context`, whose own are included.

        `shuffled_plan` has the same groups with other fragments, and serves as the baseline.
        """
        opens_attention = mark_attention_starts(plan["chunk"], plan["group"], context["attention"])
        scores = self._score_documents(plan, opens_attention)
        cache_bits = self._cache_model.predict(plan, opens_attention)
        if opens_attention.all():
            # Every fragment is alone, so shuffling them changes nothing.
            shuffled_scores = scores
            shuffled_cache_bits = cache_bits
        else:
            shuffled_scores = self._score_documents(shuffled_plan, opens_attention)
            shuffled_cache_bits = self._cache_model.predict(shuffled_plan, opens_attention)

        lengths = self._cache_model.lengths
        opens_group = mark_attention_starts(plan["chunk"], plan["group"], "group")
        sees_its_group = ~opens_attention & ~opens_group
        net: NetRelatedness = {
            **self._estimate_net_relatedness(scores, shuffled_scores),
            "cache_gain": estimate_ratio(shuffled_cache_bits - cache_bits, lengths),
        }
        return {
            **context,
            **self._estimate_relatedness(scores),
            "related_context": float(
                plan["length"][sees_its_group].sum() / self._buffer.lengths.sum()
            ),
            "cache_gain": estimate_ratio(self._cache_bits_random - cache_bits, lengths),
            "cache_gain_over_alone": estimate_ratio(self._cache_bits_alone - cache_bits, lengths),
            "gain_from_beyond": _share_gain_by_distance(scores.saved_by_distance, self._chunk_size),
            "net": net,
        }

    def _plan_without_threshold(self, settings: Settings) -> tuple[Array, _NearestNeighbours]:
        """Plan the sample with a threshold of 0, and record the neighbours that retrieval finds."""
        ids = np.full((len(self._buffer), _MAX_NEIGHBOURS), -1)
        scores = np.zeros(ids.shape, np.float32)

        def record_neighbours(docs: Array, neighbours: Neighbours) -> None:
            # The neighbours' ids are positions in `docs`. The added entry maps -1 to itself.
            doc_of_position = np.append(docs, -1)
            count = neighbours.ids.shape[1]
            ids[docs, :count] = doc_of_position[neighbours.ids]
            scores[docs, :count] = neighbours.scores

        packer = Packer(settings.with_options(threshold=0.0))
        packer.watcher = record_neighbours
        plan = packer.plan_all(self._buffer, self._threads)
        return plan, _NearestNeighbours(ids, scores)

    def _measure_matched(
        self, matched_plan: Array, threshold: float | None, rng: np.random.Generator
    ) -> MatchedFigures:
        """Return the relatedness within the groups of a matched plan, both raw and net of chance."""
        opens_group = mark_attention_starts(matched_plan["chunk"], matched_plan["group"], "group")
        scores = self._score_documents(matched_plan, opens_group)
        shuffled_scores = self._score_documents(_shuffle_fragments(matched_plan, rng), opens_group)
        return {
            **self._estimate_relatedness(scores),
            "threshold": threshold,
            "net": self._estimate_net_relatedness(scores, shuffled_scores),
        }

    def _score_documents(self, plan: Array, opens_attention: Array) -> _DocumentScores:
        """Score a plan. `opens_attention` says which of its fragments begin an attention span."""
        prediction = self._forecast.predict(plan, opens_attention)
        attention_spans = np.cumsum(opens_attention)
        topic_hits = None
        if self._topics is not None:
            topic_hits = self._topics.find_matches(plan["doc"], attention_spans).astype(float)
        link_hits = None
        if self._links is not None:
            link_hits = self._links.find_matches(plan["doc"], attention_spans).astype(float)
        saved_bits = self._forecast_bits_alone - prediction.bits
        return _DocumentScores(saved_bits, topic_hits, link_hits, prediction.saved_by_distance)

    def _estimate_relatedness(self, scores: _DocumentScores) -> Relatedness:
        """Return the means of the documents' scores, with their intervals."""
        return {
            "forecast": estimate_ratio(scores.saved_bits, self._forecast.lengths),
            "topic_mates": None if scores.topic_hits is None else estimate_ratio(scores.topic_hits),
            "link_mates": None if scores.link_hits is None else estimate_ratio(scores.link_hits),
        }

    def _estimate_net_relatedness(
        self, scores: _DocumentScores, shuffled_scores: _DocumentScores
    ) -> Relatedness:
        """Return the means of each document's scores less its scores in a shuffled plan."""
        differences = scores._replace(
            saved_bits=scores.saved_bits - shuffled_scores.saved_bits,
            topic_hits=_subtract_if_measured(scores.topic_hits, shuffled_scores.topic_hits),
            link_hits=_subtract_if_measured(scores.link_hits, shuffled_scores.link_hits),
        )
        return self._estimate_relatedness(differences)

    def _estimate_topic_precision(self, neighbour_ids: Array) -> Estimate | None:
        """Return the share of a document's neighbours that have one of its topics, if any has topics."""
        if self._topics is None:
            return None
        matching = self._topics.count_matching_neighbours(neighbour_ids)
        return estimate_ratio(matching / _JUDGED_NEIGHBOURS)

    def _estimate_link_recall(self, neighbour_ids: Array) -> Estimate | None:
        """Return the share of a document's links that lead to its neighbours, if any has links."""
        if self._links is None:
            return None
        matching = self._links.count_matching_neighbours(neighbour_ids)
        return estimate_ratio(matching / self._links.wanted_counts)


def _read_topics(buffer: Buffer, field: str | None) -> Labels | None:
    """Return the topics in this field, or None if there is no field or no document has a topic."""
    if not field:
        return None
    topics = Labels.from_topics(buffer.metadata[field])
    if len(topics.wanted_counts) == 0:
        return None
    return topics


def _read_links(buffer: Buffer, field: str | None) -> Labels | None:
    """Return the links in this field, or None if there is no field or no link names a document."""
    if not field:
        return None
    links = Labels.from_links(buffer.metadata[field], buffer.metadata[ID_FIELD_NAME])
    if len(links.wanted_counts) == 0:
        log.warning(
            "--link-field %s cannot judge the packings, because no link names another document's "
            "id. Check that --id-field names the field that holds the ids.",
            field,
        )
        return None
    return links


def _subtract_if_measured(values: Array | None, baseline: Array | None) -> Array | None:
    if values is None or baseline is None:
        return None
    return np.asarray(values - baseline)


def _share_gain_by_distance(saved_by_distance: Array, chunk_size: int) -> dict[str, float]:
    """Return the share of the saved bits that comes from at least each distance that a chunk allows.

    Entry i of `saved_by_distance` is for the distances whose bit length is i.
    """
    total = saved_by_distance.sum()
    if total == 0:
        total = 1
    return {
        str(distance): float(saved_by_distance[distance.bit_length() :].sum() / total)
        for distance in _DISTANCES
        if distance < chunk_size
    }


def _shuffle_fragments(plan: Array, rng: np.random.Generator) -> Array:
    """Return a copy of the plan in which fragments of similar length have changed places at random.

    Its groups and chunks keep about their sizes, but hold unrelated documents.
    """
    by_length = np.lexsort((rng.random(len(plan)), plan["length"]))
    band_shift = rng.integers(_SHUFFLE_BAND_SIZE)
    bands = (np.arange(len(plan)) + band_shift) // _SHUFFLE_BAND_SIZE
    shuffled_within_bands = by_length[np.lexsort((rng.random(len(plan)), bands))]

    fragment_columns = ["doc", "start", "length", "doc_length"]
    shuffled_plan = plan.copy()
    shuffled_plan[fragment_columns][by_length] = plan[fragment_columns][shuffled_within_bands]
    return shuffled_plan


def _group_best_pairs(plan: Array, neighbours: _NearestNeighbours) -> tuple[Array, float]:
    """Return the plan with its best disjoint pairs as its only groups, and the weakest pair's score.

    Fragments stay in their chunks. Every retriever thus gets equally many groups of two. Larger
    groups would favour some shapes of neighbour graph.
    """
    pairs, scores = _list_pairs_within_chunks(plan, neighbours)
    room_for_pairs = (np.bincount(plan["chunk"]) // 2).sum()
    wanted_pairs = math.ceil(_MATCHED_PAIR_SHARE * room_for_pairs)
    leader_of_row, pairs_examined = _match_greedily(pairs, len(plan), wanted_pairs)

    # Sorting by leader moves the second fragment of each pair right behind the first.
    order = np.argsort(leader_of_row, kind="stable")
    matched_plan = plan[order]
    opens_group = mark_run_starts(leader_of_row[order]).astype(np.int64)
    matched_plan["group"] = sum_earlier_in_chunk(matched_plan, opens_group) + opens_group - 1
    if pairs_examined == 0:
        return matched_plan, 0.0
    return matched_plan, float(scores[pairs_examined - 1])


def _list_pairs_within_chunks(plan: Array, neighbours: _NearestNeighbours) -> tuple[Array, Array]:
    """Return the pairs of plan rows that are neighbours in one chunk, and their scores, best first.

    The pairs have the shape [count, 2].
    """
    # A key stands for a chunk and a document. Each neighbour is looked up with its fragment's chunk.
    document_count = len(neighbours.ids)
    keys = plan["chunk"] * document_count + plan["doc"]
    neighbour_docs = neighbours.ids[plan["doc"]]
    neighbour_keys = plan["chunk"][:, None] * document_count + neighbour_docs
    by_key = np.argsort(keys)
    neighbour_rows = by_key[keys[by_key].searchsorted(neighbour_keys).clip(max=len(keys) - 1)]
    is_in_chunk = (keys[neighbour_rows] == neighbour_keys) & (neighbour_docs >= 0)

    rows, ranks = np.nonzero(is_in_chunk)
    scores = neighbours.scores[plan["doc"][rows], ranks]
    pairs = np.column_stack([rows, neighbour_rows[rows, ranks]])
    best_first = np.argsort(-scores, kind="stable")
    return pairs[best_first], scores[best_first]


@kernel
def _match_greedily(pairs: Array, row_count: int, wanted_pairs: int) -> tuple[Array, int]:
    """Take pairs of rows in order, skipping any with a row already taken, until there are enough.

    Returns each row's leader, which is the lower row of its pair or else the row itself, and the
    number of pairs that were examined.
    """
    leader_of_row = np.arange(row_count)
    is_free = np.ones(row_count, np.bool_)
    taken = 0
    examined = 0
    while taken < wanted_pairs and examined < len(pairs):
        lower_row = min(pairs[examined, 0], pairs[examined, 1])
        higher_row = max(pairs[examined, 0], pairs[examined, 1])
        examined += 1
        if is_free[lower_row] and is_free[higher_row]:
            is_free[lower_row] = False
            is_free[higher_row] = False
            leader_of_row[higher_row] = lower_row
            taken += 1
    return leader_of_row, examined
