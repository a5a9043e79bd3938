"""Check a retriever's answers, and calibrate the score above which two fragments count as related.

The planner searches every retriever through `CheckedSearch`, which is the entry point of this file.

Even a fragment with nothing related to it has a best neighbour. Calibration measures what such a
neighbour scores by chance. Short fragments match by chance far more than long ones, and so do
fragments of one language. So each fragment gets its own threshold, and a pair is related if it
scores above the geometric mean of its two. There are two methods:

- `calibrate_on_shuffled` searches fragments whose words were shuffled among them, so that none are
  related. It suits scores that follow from the words.
- `calibrate_on_random_pairs` assumes that most random pairs are unrelated. It suits other scores.

Both work within domains, such as languages, or prose and code, which `cluster_by_domain` finds. A
stratum is a set of fragments of one domain and of similar length.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from retrievers.kernels import Array, kernel
from retrievers.protocol import (
    Fragments,
    Retriever,
    RetrieverError,
    Search,
    splice_fragments,
    take_fragments,
    traits_of,
)
from retrievers.terms import TermCounts, count_terms

_SCORE_TOLERANCE = 1e-3  # Scores may be off by this much through rounding.
_MIN_FRAGMENTS = 64  # Calibration needs this many fragments, in a buffer and in a stratum.
# This share of unrelated fragments may still pass the threshold. It is the usual significance level.
_FALSE_POSITIVE_RATE = 0.05
# Of the real fragments that find a related one, chance may explain at most this share.
_FALSE_DISCOVERY_RATE = 0.1

# Calibrating on shuffled fragments. More queries give steadier thresholds, and take longer.
_MAX_QUERIES_PER_STRATUM = 256
_TOTAL_QUERIES = 4096
_NEIGHBOURS_PER_QUERY = 16
_CALIBRATION_ROUNDS = 6  # A pair's threshold depends on two strata, so they settle over rounds.
# A shuffled fragment costs as much to index as a real one. With fewer, thresholds are extrapolated
# further.
_MAX_SHUFFLED_FRAGMENTS = 2048
_MAX_WORD_BYTES = 24  # Longer words are cut for shuffling, because some scripts have no spaces.

# Calibrating on random pairs.
_PAIRED_FRAGMENTS = 256  # All pairs among this many fragments of a domain are scored.
_HISTOGRAM_BINS = 20
_MIN_PEAK_SHARE = 0.01  # A bin with a smaller share of the pairs is not a peak of the histogram.
_NORMAL_QUARTILE = 0.6745  # A normal distribution's upper quartile, in standard deviations.

# Clustering by domain. Raising any of these five gives truer domains, and takes longer.
_TOKENS_READ_PER_FRAGMENT = 160
_CLUSTERING_SAMPLE = 4096
_TERM_BUCKETS = 1 << 13
_MAX_CLUSTERS = 16
_CLUSTERING_ROUNDS = 8
# Every cluster is smoothed with this many terms of the whole sample, so that a small one can grow.
_PRIOR_TERMS = 8000
_LOG_SCALE = 256  # Logarithms are scaled by this and made integers, so that all processors agree.
_COMPARED_TERMS = 100  # Two clusters are compared on this many of their commonest terms.
# Clusters that are closer than this are one domain. Samples of one domain have a distance of 0, an
# encyclopedia and a technical dictionary 1/7, prose and code nearly 1/2, and two languages nearly 1.
_MIN_DOMAIN_DISTANCE = 0.09
# A cluster with fewer sampled fragments, or fewer distinct terms, is a topic and not a domain.
_MIN_DOMAIN_FRAGMENTS = 32
_MIN_DOMAIN_TERMS = 500


class CheckedSearch:
    """A retriever's search over some fragments, with its answers validated and tidied.

    A retriever may be the user's own, so nothing that it returns is trusted. The answers of this
    search are in range, sorted best first, and free of repeats and of the query itself.
    """

    def __init__(self, retriever: Retriever, fragments: Fragments) -> None:
        self._retriever = retriever
        self._fragments = fragments
        self._size = len(fragments)
        self._search: Search | None = None
        if self._size > 1:
            try:
                self._search = retriever.index(fragments)
            except RetrieverError as error:
                raise self._make_error(str(error)) from error
            if not callable(self._search):
                raise self._make_error("Its method index() must return a search function.")
        can_calibrate = hasattr(self._search, "chance") or self._size >= _MIN_FRAGMENTS
        #: Whether the thresholds are calibrated. If not, all are the retriever's fixed threshold.
        self.by_chance = traits_of(retriever).by_chance and can_calibrate

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        """Return the ids and scores of each query's k best neighbours, padded with -1 and 0."""
        if self._search is None:
            return np.full((len(queries), k), -1, np.int32), np.zeros((len(queries), k), np.float32)
        # The retriever gets copies, so that it harms only itself if it writes to its arguments.
        allowed_copy = None if allowed is None else allowed.copy()
        answer = self._search(queries.copy(), k, allowed_copy)
        ids, scores = self._check_answer(answer, len(queries), k)

        is_usable = (ids >= 0) & (ids != queries[:, None])
        bad_scores = scores[is_usable & ~(scores <= 1 + _SCORE_TOLERANCE)]  # This includes NaN.
        if len(bad_scores) > 0:
            raise self._make_error(
                f"Its search returned score {bad_scores[0]}, but scores must lie in 0..1."
            )
        if allowed is not None:
            is_usable &= allowed[ids]
        scores = np.where(is_usable, np.minimum(scores, 1), 0).astype(np.float32)
        return _keep_best_distinct(ids, scores, k)

    def get_thresholds(self) -> Array:
        """Return each fragment's threshold. A pair is related above the geometric mean of its two."""
        if not self.by_chance:
            return np.full(self._size, float(traits_of(self._retriever).threshold))
        # A search function may bring its own calibration, as a method named `chance`.
        calibrate = getattr(self._search, "chance", self._calibrate)
        thresholds = np.asarray(calibrate(), np.float32)
        if thresholds.shape != (self._size,) or not (thresholds >= 0).all():
            raise self._make_error(
                "Its method chance() must give a score of 0 or more for each fragment."
            )
        return thresholds

    def _check_answer(
        self, answer: tuple[Array, Array], query_count: int, k: int
    ) -> tuple[Array, Array]:
        """Check the shapes and the ids of an answer, and return it as int32 ids and float32 scores."""
        try:
            ids, scores = answer
            ids = np.asarray(ids)
            scores = np.asarray(scores, np.float32)
        except (TypeError, ValueError) as error:
            raise self._make_error("Its search must return two arrays: ids and scores.") from error
        if ids.ndim != 2 or ids.shape != scores.shape or len(ids) != query_count:
            shapes = f"{ids.shape} and {scores.shape}"
            raise self._make_error(
                f"Its search returned shapes {shapes}, but both arrays must have the shape "
                f"{(query_count, k)}."
            )
        if ids.size > 0 and ids.dtype.kind not in "iu":
            raise self._make_error(f"Its search returned ids of type {ids.dtype}, not integers.")
        bad_ids = ids[(ids < -1) | (ids >= self._size)]
        if len(bad_ids) > 0:
            raise self._make_error(
                f"Its search returned id {bad_ids[0]}, but there are only {self._size} fragments. "
                "Ids count from 0, and -1 marks an unused place."
            )
        return ids.astype(np.int32), scores

    def _calibrate(self) -> Array:
        """Calibrate the thresholds of a retriever that does not, by the method that suits it."""
        if _scores_depend_on_words(self._retriever, self._fragments):
            return calibrate_on_shuffled_words(self._retriever, self._fragments, self)

        def score_all_pairs(rows: Array) -> Array:
            return _score_all_pairs(self._retriever, take_fragments(self._fragments, rows))

        return calibrate_on_random_pairs(self._fragments, score_all_pairs)

    def _make_error(self, problem: str) -> RetrieverError:
        return RetrieverError(f"The retriever {type(self._retriever).__name__} failed. {problem}")


@kernel
def _keep_best_distinct(ids: Array, scores: Array, k: int) -> tuple[Array, Array]:
    """Return each row's k best distinct ids with a positive score, and their scores, best first.

    Of an id that repeats, the first score counts. Unused places hold -1 and 0.
    """
    best_ids = np.full((len(ids), k), -1, np.int32)
    best_scores = np.zeros((len(ids), k), np.float32)
    for row in range(len(ids)):
        for column in range(ids.shape[1]):
            neighbour = ids[row, column]
            score = scores[row, column]
            is_repeat = False
            for rank in range(min(k, column)):
                is_repeat |= best_ids[row, rank] == neighbour
            if is_repeat or score <= best_scores[row, k - 1]:
                continue
            rank = min(column, k - 1)
            while rank > 0 and best_scores[row, rank - 1] < score:
                best_ids[row, rank] = best_ids[row, rank - 1]
                best_scores[row, rank] = best_scores[row, rank - 1]
                rank -= 1
            best_ids[row, rank] = neighbour
            best_scores[row, rank] = score
    return best_ids, best_scores


def _scores_depend_on_words(retriever: Retriever, fragments: Fragments) -> bool:
    """Return whether shuffling the words of a sample of fragments changes most of their scores."""
    rows = np.random.default_rng(0).permutation(len(fragments))[:_MIN_FRAGMENTS]
    real_scores = _score_all_pairs(retriever, take_fragments(fragments, rows))
    # The rows are reversed, so that a retriever that returns noise does not return the same noise.
    shuffled = _shuffle_words(fragments, rows[::-1], stratum_of=np.zeros_like(rows))
    shuffled_scores = _score_all_pairs(retriever, shuffled)[::-1, ::-1]
    is_scored = (real_scores > 0) | (shuffled_scores > 0)
    is_unchanged = np.isclose(real_scores, shuffled_scores, atol=_SCORE_TOLERANCE)[is_scored]
    return bool(2 * is_unchanged.sum() < len(is_unchanged))


def _score_all_pairs(retriever: Retriever, fragments: Fragments) -> Array:
    """Index the fragments, and return the square matrix of their scores, with 0 on the diagonal."""
    size = len(fragments)
    search = CheckedSearch(retriever, fragments)
    ids, scores = search(np.arange(size), size - 1)
    matrix = np.zeros((size, size + 1), np.float32)  # The extra column takes the padding id, -1.
    np.put_along_axis(matrix, ids, scores, axis=1)
    return matrix[:, :-1]


# Searches that bring their own calibration


@dataclass(frozen=True)
class _CalibratedSearch:
    """A search function with a method `chance()`, which computes each fragment's threshold."""

    search: Search
    chance: Callable[[], Array]

    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        return self.search(queries, k, allowed)


def attach_calibration(
    search: Search, fragment_count: int, calibrate: Callable[[], Array]
) -> Search:
    """Return the search with `calibrate` as its `chance()` method, unless fragments are too few."""
    if fragment_count < _MIN_FRAGMENTS:
        return search
    return _CalibratedSearch(search, calibrate)


def attach_weighted_calibration(
    search: Search, weighted_parts: Sequence[tuple[CheckedSearch, float]]
) -> Search:
    """Give a search whose scores are a weighted sum of others' the same sum of their thresholds.

    If none of the parts is calibrated, the search is returned as it is.
    """
    if not any(part.by_chance for part, _ in weighted_parts):
        return search

    def calibrate() -> Array:
        weighted = [weight * part.get_thresholds() for part, weight in weighted_parts]
        return np.asarray(np.sum(weighted, axis=0))

    return _CalibratedSearch(search, calibrate)


# Calibrating on shuffled fragments


def calibrate_on_shuffled(
    fragments: Fragments,
    domains: Array,
    search: Search,
    sample: Array,
    index_shuffled: Callable[[Array], Search],
) -> Array:
    """Return each fragment's threshold: a score that few shuffled fragments like it reach.

    `domains` has each fragment's domain, and `search` searches the real fragments. `sample` has the
    numbers of the fragments to shuffle. `index_shuffled(stratum_of)` must shuffle their contents
    within each stratum, and return a search in which fragment i is the shuffled `sample[i]`.
    """
    lengths = np.diff(fragments.offsets)
    strata = _stratify(domains[sample], lengths[sample])
    stratum_of = np.empty(len(sample), np.int64)
    for number, stratum in enumerate(strata):
        stratum_of[stratum] = number
    queries_by_stratum = _choose_queries(strata)
    queries = np.concatenate(queries_by_stratum)
    query_splits = np.cumsum([len(rows) for rows in queries_by_stratum[:-1]], dtype=int)

    # Each stratum has one threshold, and a fragment's is interpolated between those by its length.
    # Domains lie so far apart on this axis that each is interpolated on its own.
    positions = np.log1p(lengths) + 1e6 * domains
    stratum_positions = [positions[sample[rows]].mean() for rows in queries_by_stratum]
    log_thresholds = np.zeros(len(strata))

    def interpolate_thresholds() -> Array:
        return np.asarray(np.exp(np.interp(positions, stratum_positions, log_thresholds)))

    # Each round scales the thresholds by the ratio to them that few shuffled fragments exceed.
    ids, scores = index_shuffled(stratum_of)(queries, _NEIGHBOURS_PER_QUERY, None)
    for _ in range(_CALIBRATION_ROUNDS):
        ratios = _compute_best_ratios(interpolate_thresholds()[sample], queries, ids, scores)
        tails = [_fit_tail(stratum_ratios) for stratum_ratios in np.split(ratios, query_splits)]
        cutoffs, tail_scales = np.array(tails).T
        # The best of many scores has an exponential tail, which moves out as candidates are added.
        # A real fragment has the whole buffer as candidates, and a shuffled one only the sample.
        cutoffs += np.log(len(fragments) / len(sample)) * tail_scales
        cutoffs = cutoffs.clip(min=0.5)  # A round at most halves a threshold.
        log_thresholds += np.log(cutoffs)

    # Where few real fragments pass, those may be mostly chance, so the threshold is raised.
    ids, scores = search(sample[queries], _NEIGHBOURS_PER_QUERY, None)
    ratios = _compute_best_ratios(interpolate_thresholds(), sample[queries], ids, scores)
    margins = map(_compute_margin, np.split(ratios, query_splits), tail_scales / cutoffs)
    log_thresholds += np.log1p(list(margins))
    return _round_up(interpolate_thresholds())


def _stratify(domains: Array, lengths: Array) -> list[Array]:
    """Split rows into strata of one domain and similar length, and return the rows of each."""
    strata = []
    for rows in _group_by_domain(domains):
        strata += [rows[group] for group in _group_by_length(lengths[rows])]
    return strata


def _group_by_domain(domains: Array) -> list[Array]:
    return [np.flatnonzero(domains == domain) for domain in np.unique(domains)]


def _group_by_length(lengths: Array) -> Iterator[Array]:
    """Yield groups of rows whose lengths span a factor of two, or more where rows are too few."""
    remaining = np.argsort(lengths, kind="stable")
    while len(remaining) > 0:
        max_length = 2 * lengths[remaining[0]]
        count = int(np.searchsorted(lengths[remaining], max_length, side="right"))
        count = max(count, _MIN_FRAGMENTS)
        if len(remaining) - count < _MIN_FRAGMENTS:
            count = len(remaining)
        yield remaining[:count]
        remaining = remaining[count:]


def _choose_queries(strata: list[Array]) -> list[Array]:
    """Return evenly spaced rows of each stratum, as many as its share of the queries allows."""
    share = _TOTAL_QUERIES // len(strata)
    max_queries = min(max(share, _MIN_FRAGMENTS), _MAX_QUERIES_PER_STRATUM)
    return [rows[:: math.ceil(len(rows) / max_queries)] for rows in strata]


def _compute_best_ratios(thresholds: Array, queries: Array, ids: Array, scores: Array) -> Array:
    """Return, for each query, the highest ratio of a neighbour's score to that pair's threshold."""
    pair_thresholds = np.sqrt(thresholds[queries, None] * thresholds[ids])
    return np.asarray((scores / pair_thresholds).max(axis=1))


def _fit_tail(values: Array) -> tuple[float, float]:
    """Return the cutoff that only `_FALSE_POSITIVE_RATE` of the values exceed, and their mean excess."""
    quantiles = np.linspace(0, 1, len(values))
    cutoff = float(np.interp(1 - _FALSE_POSITIVE_RATE, quantiles, np.sort(values)))
    mean_excess = (values - cutoff).clip(min=0).mean() / _FALSE_POSITIVE_RATE
    return cutoff, float(mean_excess)


def _compute_margin(real_ratios: Array, tail_scale: float) -> float:
    """Return the share by which to raise a stratum's threshold, to limit its false discovery rate.

    This is the Benjamini-Hochberg procedure: the fewer real fragments pass, the less often may chance
    do as well. If many pass, the margin is 0. `real_ratios` has their best ratios of score to
    threshold. By chance, such a ratio exceeds 1 by an exponential amount with the mean `tail_scale`.
    """
    ranks = np.arange(1, len(real_ratios) + 1)
    allowed_rates = _FALSE_DISCOVERY_RATE * ranks / len(real_ratios)
    margins = tail_scale * np.log(_FALSE_POSITIVE_RATE / allowed_rates).clip(min=0)
    passes = np.sort(real_ratios)[::-1] > 1 + margins
    return float(margins[passes].min(initial=margins[0]))


def _round_up(thresholds: Array) -> Array:
    """Round thresholds, so that processors whose last bits differ agree. Up, so that ties fail."""
    return np.asarray((thresholds + 1e-4).round(4), np.float32)


def calibrate_on_shuffled_words(
    retriever: Retriever, fragments: Fragments, search: Search
) -> Array:
    """Return the thresholds for any retriever that reads the text, by indexing shuffled text too."""
    sample = np.random.default_rng(0).permutation(len(fragments))[:_MAX_SHUFFLED_FRAGMENTS]

    def index_shuffled(stratum_of: Array) -> Search:
        return CheckedSearch(retriever, _shuffle_words(fragments, sample, stratum_of))

    domains = cluster_by_domain(fragments)
    return calibrate_on_shuffled(fragments, domains, search, sample, index_shuffled)


def _shuffle_words(fragments: Fragments, rows: Array, stratum_of: Array) -> Fragments:
    """Return the fragments in `rows`, with their words shuffled among those of the same stratum.

    `stratum_of[i]` is the stratum of `rows[i]`. Every fragment keeps its number of words.
    """
    sample = take_fragments(fragments, rows)
    word_starts = _find_word_starts(sample)
    word_lengths = np.diff(word_starts, append=len(sample.tokens))
    words_per_fragment = np.diff(word_starts.searchsorted(sample.offsets))
    word_strata = np.repeat(stratum_of, words_per_fragment)

    # The places of each stratum's words are filled with the same words in random order.
    permutation = np.random.default_rng(0).permutation(len(word_starts))
    places_by_stratum = np.argsort(word_strata, kind="stable")
    order = np.empty_like(word_starts)
    order[places_by_stratum] = permutation[np.argsort(word_strata[permutation], kind="stable")]
    return splice_fragments(
        sample, np.arange(len(rows)), word_starts[order], word_lengths[order], words_per_fragment
    )


def _find_word_starts(fragments: Fragments) -> Array:
    """Return the positions of the tokens that start a word. Without a vocabulary, all tokens do."""
    if fragments.pieces is None:
        return np.arange(len(fragments.tokens))
    first_byte_of_piece = np.array([(piece or b" ")[0] for piece in fragments.pieces], np.uint8)
    first_bytes = first_byte_of_piece[fragments.tokens]
    starts_word = first_bytes <= ord(" ")

    # A long word is cut every `_MAX_WORD_BYTES`, but never inside a UTF-8 character.
    piece_lengths = np.array(list(map(len, fragments.pieces)))
    byte_ends = np.cumsum(piece_lengths[fragments.tokens])
    bytes_into_word = byte_ends - np.maximum.accumulate(np.where(starts_word, byte_ends, 0))
    character_starts = np.flatnonzero(first_bytes >> 6 != 0b10)
    cuts_so_far = bytes_into_word[character_starts] // _MAX_WORD_BYTES
    starts_word[character_starts] |= np.diff(cuts_so_far, prepend=0) > 0

    has_tokens = np.diff(fragments.offsets) > 0
    starts_word[fragments.offsets[:-1][has_tokens]] = True
    return np.flatnonzero(starts_word)


# Calibrating on random pairs


def calibrate_on_random_pairs(
    fragments: Fragments, score_all_pairs: Callable[[Array], Array]
) -> Array:
    """Return each fragment's threshold, assuming that most pairs within its domain are unrelated.

    This is for scores that do not follow from the words, so that shuffling words tells nothing.
    `score_all_pairs(rows)` must return the square matrix of the scores among those fragments.
    """
    thresholds = np.zeros(len(fragments))
    for rows in _group_by_domain(cluster_by_domain(fragments)):
        sample = np.random.default_rng(0).permutation(rows)[:_PAIRED_FRAGMENTS]
        matrix = score_all_pairs(sample)
        scores = matrix[~np.eye(len(matrix), dtype=bool)]
        thresholds[rows] = min(_estimate_best_unrelated(scores, len(rows)), _find_valley(scores))
    return _round_up(thresholds)


def _estimate_best_unrelated(scores: Array, candidate_count: int) -> float:
    """Return a score that the best of so many unrelated candidates rarely exceeds.

    Unrelated pairs are modelled as random directions, in as many dimensions as give their cosines
    the spread that `scores` has. The cosines are mapped to the range from the median score to 1.
    """
    median, upper_quartile = np.quantile(scores, [0.5, 0.75])
    headroom = max(1 - median, 1e-6)
    deviation = (upper_quartile - median) / _NORMAL_QUARTILE / headroom
    rate_per_candidate = _FALSE_POSITIVE_RATE / candidate_count
    cosine = np.sqrt(1 - rate_per_candidate ** (2 * deviation**2))
    return float(median + headroom * cosine)


def _find_valley(scores: Array) -> float:
    """Return the score at the lowest point between two peaks of the histogram, or 1 if there is none.

    A second peak of high scores appears when the fragments fall into a few clear topics.
    """
    counts, _ = np.histogram(scores.clip(0, 1), _HISTOGRAM_BINS, range=(0, 1))
    shares = counts / len(scores)
    peak_below = np.maximum.accumulate(shares)
    peak_above = np.maximum.accumulate(shares[::-1])[::-1]
    is_valley = (2 * shares < np.minimum(peak_below, peak_above)) & (peak_above > _MIN_PEAK_SHARE)
    valley_bins = np.flatnonzero(is_valley)
    if len(valley_bins) == 0:
        return 1
    deepest_bins = valley_bins[shares[valley_bins] == shares[valley_bins].min()]
    return float(np.median(deepest_bins) + 0.5) / _HISTOGRAM_BINS


# Clustering by domain


def cluster_by_domain(fragments: Fragments) -> Array:
    """Return each fragment's domain, numbered from 0: a language, say, or code as opposed to prose.

    No labels are needed. A sample is clustered by hard EM with a naive Bayes model, and clusters
    that use their commonest words alike are merged. Then every fragment joins its likeliest cluster.
    Every domain has some dozens of fragments, unless it is the only one.
    """
    cluster_count = min(len(fragments) // (2 * _MIN_DOMAIN_FRAGMENTS), _MAX_CLUSTERS)
    if cluster_count < 2:
        return np.zeros(len(fragments), np.int64)
    all_terms = _count_middle_terms(fragments, np.arange(len(fragments)))
    rng = np.random.default_rng(0)
    sample = np.sort(rng.permutation(len(fragments))[:_CLUSTERING_SAMPLE])
    sample_terms = _count_middle_terms(fragments, sample)

    clusters = rng.integers(cluster_count, size=len(sample))
    for _ in range(_CLUSTERING_ROUNDS):
        term_counts = _count_terms_by_cluster(sample_terms, clusters, cluster_count)
        clusters = _assign_clusters(sample_terms, term_counts, clusters)

    term_counts = _count_terms_by_cluster(sample_terms, clusters, cluster_count)
    merged_into = _merge_clusters(term_counts, np.bincount(clusters, minlength=cluster_count))
    term_counts = _count_terms_by_cluster(sample_terms, merged_into[clusters], cluster_count)
    clusters = _assign_clusters(all_terms, term_counts, np.full(len(fragments), -1))
    _, domains = np.unique(clusters, return_inverse=True)
    return np.asarray(domains)


def _count_middle_terms(fragments: Fragments, rows: Array) -> TermCounts:
    """Count the terms in the middle of each fragment in `rows`, hashed into `_TERM_BUCKETS` buckets.

    The middle is used because openings tend to follow formulas.
    """
    lengths = np.diff(fragments.offsets)[rows]
    read_lengths = lengths.clip(max=_TOKENS_READ_PER_FRAGMENT)
    starts = fragments.offsets[rows] + (lengths - read_lengths) // 2
    middles = splice_fragments(fragments, rows, starts, read_lengths)
    (counted,) = count_terms(replace(middles, threads=1))
    return counted._replace(terms=counted.terms % _TERM_BUCKETS)


def _count_terms_by_cluster(counted: TermCounts, clusters: Array, cluster_count: int) -> Array:
    """Return a [term bucket, cluster] table of how many fragments of the cluster have the term."""
    cells = counted.terms * cluster_count + np.repeat(clusters, np.diff(counted.offsets))
    counts = np.bincount(cells, minlength=_TERM_BUCKETS * cluster_count)
    return counts.reshape(_TERM_BUCKETS, cluster_count)


def _assign_clusters(counted: TermCounts, term_counts: Array, current_clusters: Array) -> Array:
    """Return each fragment's likeliest cluster under naive Bayes. An empty cluster is never chosen.

    `term_counts` is indexed by [term bucket, cluster]. What a fragment itself adds to the counts of
    its current cluster is left out. A current cluster of -1 means that it added nothing.
    """
    overall_counts = term_counts.sum(axis=1, keepdims=True) + 0.5
    prior = (_PRIOR_TERMS * overall_counts / overall_counts.sum()).astype(np.float32)
    cluster_totals = term_counts.sum(axis=0)
    smoothed_totals = (cluster_totals + _PRIOR_TERMS).astype(np.float32)

    def to_log_probabilities(counts: Array) -> Array:
        probabilities = (counts + prior) / smoothed_totals
        return np.asarray(np.log(probabilities) * _LOG_SCALE).astype(np.int32)

    counts = term_counts.astype(np.float32)
    log_probabilities = to_log_probabilities(counts)
    leave_one_out = to_log_probabilities((counts - 1).clip(min=0))
    likelihoods = np.zeros((len(current_clusters), len(cluster_totals)), np.int32)
    _add_log_likelihoods(counted, current_clusters, log_probabilities, leave_one_out, likelihoods)
    likelihoods[:, cluster_totals == 0] = np.iinfo(np.int32).min
    return np.asarray(likelihoods.argmax(axis=1))


@kernel
def _add_log_likelihoods(
    counted: TermCounts,
    current_clusters: Array,
    log_probabilities: Array,
    leave_one_out: Array,
    likelihoods: Array,
) -> None:
    """Add the log probabilities of each fragment's terms to `likelihoods[fragment, cluster]`.

    For the fragment's current cluster, if it has one, they are taken from `leave_one_out`.
    """
    terms = counted.terms
    offsets = counted.offsets
    for fragment, current in enumerate(current_clusters):
        for term in terms[offsets[fragment] : offsets[fragment + 1]]:
            for cluster in range(likelihoods.shape[1]):
                likelihoods[fragment, cluster] += log_probabilities[term, cluster]
            if current >= 0:
                correction = leave_one_out[term, current] - log_probabilities[term, current]
                likelihoods[fragment, current] += correction


def _merge_clusters(term_counts: Array, cluster_sizes: Array) -> Array:
    """Merge clusters into domains, and return the cluster that each one ends up as a part of.

    Two clusters may merge if they are alike, or if one is too small or narrow to be a domain. The
    closest such pair merges first. `term_counts` is indexed by [term bucket, cluster].
    """
    merged_into = np.arange(len(cluster_sizes))
    counts = term_counts.T.copy()
    sizes = cluster_sizes.copy()
    # Rarer terms cannot be among the commonest, and ranking all would take longer than clustering.
    is_common = (counts * _COMPARED_TERMS * 20 > counts.sum(axis=1, keepdims=True)).any(axis=0)

    while np.count_nonzero(sizes) > 1:
        pairs = np.array(list(combinations(np.flatnonzero(sizes).tolist(), 2)))
        distances = _measure_distances(counts[:, is_common], counts.sum(axis=1), pairs)
        distinct_terms = np.count_nonzero(counts, axis=1)
        is_domain = (sizes >= _MIN_DOMAIN_FRAGMENTS) & (distinct_terms >= _MIN_DOMAIN_TERMS)
        may_merge = (distances < _MIN_DOMAIN_DISTANCE) | ~is_domain[pairs].all(axis=1)
        if not may_merge.any():
            break
        kept, absorbed = pairs[may_merge][distances[may_merge].argmin()]
        counts[kept] += counts[absorbed]
        sizes[kept] += sizes[absorbed]
        sizes[absorbed] = 0
        merged_into[merged_into == absorbed] = kept
    return merged_into


def _measure_distances(counts: Array, totals: Array, pairs: Array) -> Array:
    """Return how differently each pair of clusters uses its commonest terms, from about 0 to 1.

    `counts` is indexed by [cluster, term], and `totals` has each cluster's count of all terms. Two
    standard errors are taken off each term's difference, so that noise does not count.
    """
    first, second = pairs.T
    first_rates = counts[first] / totals[first, None].clip(min=1)
    second_rates = counts[second] / totals[second, None].clip(min=1)
    summed_rates = first_rates + second_rates
    highest_rates = np.sort(summed_rates, axis=1)[:, -_COMPARED_TERMS:]
    is_compared = summed_rates >= highest_rates.min(axis=1, keepdims=True, initial=2)

    variances = summed_rates / 2 * (1 / totals[first, None] + 1 / totals[second, None])
    differences = abs(first_rates - second_rates) - 2 * np.sqrt(variances)
    total_difference = differences.sum(axis=1, where=is_compared)
    total_rate = summed_rates.sum(axis=1, where=is_compared)
    return np.asarray(total_difference / total_rate.clip(min=1e-9))
