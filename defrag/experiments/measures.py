"""This module holds the simple measures by which `compare` judges a plan.

They are how much the tokens in chunks repeat, the cost of the tokens under a cache model, and how
often documents meet others with the user's own topics or links. The more elaborate forecast is in
`defrag.experiments.forecast`.
"""

from collections.abc import Hashable, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.experiments.results import TokenMetrics
from defrag.plan.repetition import NearDuplicateFinder
from defrag.plan.spans import find_chunk_starts
from defrag.support.arrays import (
    Array,
    concatenate_ranges,
    lengths_to_offsets,
    make_rng,
    mark_run_starts,
)
from retrievers import Fragments, values
from retrievers.kernels import kernel, kernel_helper, signed

# Burstiness and diversity are measured on at most so many chunks, and so many tokens. Their means
# settle long before that.
_SAMPLED_CHUNKS = 2000
_SAMPLED_TOKENS = 1 << 22
# The cache model scores random documents until they have so many tokens, but at least so many.
_SCORED_TOKENS = 1 << 21
_MIN_SCORED_DOCUMENTS = 256
# The cache model's unigram counts start from the corpus's frequencies, weighted as so many tokens.
_UNIGRAM_PRIOR = 2000.0
# Its bigram counts start from its unigram probabilities, weighted as so many tokens.
_BIGRAM_PRIOR = 4.0


def measure_repetition(plan: Array, fragments: Fragments) -> TokenMetrics:
    """Return the near-duplicate rate, the burstiness and the diversity of a plan's chunks.

    The plan must be in training order, and `fragments` holds the tokens of its rows.
    """
    first_rows = find_chunk_starts(plan)
    follows_duplicate = NearDuplicateFinder(fragments).mark_repeats(first_rows)
    duplicate_tokens = plan["length"][follows_duplicate].sum(dtype=np.int64)

    chunk_offsets = fragments.offsets[first_rows[: _SAMPLED_CHUNKS + 1]]
    chunk_offsets = chunk_offsets[: chunk_offsets.searchsorted(_SAMPLED_TOKENS) + 1]
    chunks = [
        fragments.tokens[first:stop].astype(np.int64)
        for first, stop in pairwise(chunk_offsets)
        if stop - first > 1
    ]
    coefficients = [fit_zipf_coefficient(chunk) for chunk in chunks]
    # Each bigram is packed into one integer.
    bigram_sets = [_list_distinct(chunk[:-1] << 32 | chunk[1:]) for chunk in chunks]
    distinct_shares = [
        len(bigrams) / (len(chunk) - 1) for chunk, bigrams in zip(chunks, bigram_sets, strict=True)
    ]
    distances = [1 - _compute_jaccard(earlier, later) for earlier, later in pairwise(bigram_sets)]
    return {
        "near_duplicate_rate": float(duplicate_tokens / len(fragments.tokens)),
        "burstiness": _average([value for value in coefficients if value is not None]),
        "diversity_within": _average(distinct_shares),
        "diversity_between": _average(distances),
    }


def fit_zipf_coefficient(tokens: Array) -> float | None:
    """Return the exponent a for which the tokens' counts fall like rank ** -a.

    It is fitted by least squares on the logarithms. Fewer than two distinct tokens give None.
    """
    _, counts = np.unique(tokens, return_counts=True)
    if len(counts) < 2:
        return None
    descending_counts = np.sort(counts)[::-1]
    log_ranks = np.log(np.arange(1, len(counts) + 1))
    log_ranks -= log_ranks.mean()
    slope = (log_ranks @ np.log(descending_counts)) / (log_ranks @ log_ranks)
    return float(-slope)


def _list_distinct(values: Array) -> Array:
    """Return the distinct values. `np.unique` uses a hash table, which is far slower than sorting."""
    ascending = np.sort(values)
    return np.asarray(ascending[mark_run_starts(ascending)])


def _compute_jaccard(first_set: Array, second_set: Array) -> float:
    """Return the Jaccard similarity of two arrays that each hold distinct values."""
    shared = len(np.intersect1d(first_set, second_set, assume_unique=True))
    return shared / (len(first_set) + len(second_set) - shared)


def _average(numbers: list[float]) -> float | None:
    """Return the mean, or None if there are no numbers."""
    if not numbers:
        return None
    return float(np.mean(numbers))


def keep_scored_rows(plan: Array, opens_attention: Array, is_scored: Array) -> tuple[Array, Array]:
    """Return only the rows of the scored documents and those that they see, with their mask.

    `opens_attention` says which rows begin an attention span. `is_scored` has an entry a document.
    """
    span_of_row = np.cumsum(opens_attention) - 1
    scored_rows = np.flatnonzero(is_scored[plan["doc"]])
    last_scored_row = np.full(len(plan), -1)
    np.maximum.at(last_scored_row, span_of_row[scored_rows], scored_rows)
    is_kept = np.arange(len(plan)) <= last_scored_row[span_of_row]
    return plan[is_kept], opens_attention[is_kept]


class CacheModel:
    """A unigram and bigram cache model, which scores the same documents under any plan of a buffer.

    It counts the tokens that it has seen, and forgets them when an attention span begins.
    """

    def __init__(self, buffer: Buffer, *, score_all: bool) -> None:
        shuffled_docs = make_rng(0, "cache model").permutation(len(buffer))
        count = np.searchsorted(np.cumsum(buffer.lengths[shuffled_docs]), _SCORED_TOKENS) + 1
        self._is_scored = np.full(len(buffer), score_all)
        self._is_scored[shuffled_docs[: max(int(count), _MIN_SCORED_DOCUMENTS)]] = True
        self._buffer = buffer
        #: The length of each scored document.
        self.lengths = buffer.lengths[self._is_scored]

        tokens = buffer.to_fragments().tokens
        counts = np.zeros(int(tokens.max()) + 1, np.int64)
        _count_tokens(tokens, counts)
        self._frequencies = counts / len(tokens)

    def predict(self, plan: Array, opens_attention: Array) -> Array:
        """Return each scored document's cost in bits. The mask says which rows begin a span."""
        plan, opens_attention = keep_scored_rows(plan, opens_attention, self._is_scored)
        tokens = self._buffer.gather(plan["doc"], plan["start"], plan["length"])
        boundaries = np.append(np.flatnonzero(opens_attention), len(plan))
        offsets = lengths_to_offsets(plan["length"])
        bits = _compute_fragment_bits(tokens, offsets, boundaries, self._frequencies)
        return np.asarray(np.bincount(plan["doc"], bits, len(self._buffer))[self._is_scored])


@kernel
def _count_tokens(tokens: Array, counts: Array) -> None:
    """Do what `np.bincount` does, without its copy of the tokens in 64 bits."""
    for token in tokens:
        counts[token] += 1


@kernel
def _compute_fragment_bits(
    tokens: Array, offsets: Array, attention_boundaries: Array, frequencies: Array
) -> Array:
    """Return each fragment's cost in bits. Fragment i is tokens[offsets[i]:offsets[i + 1]]."""
    bits = np.zeros(len(offsets) - 1)
    # The extra entry is for the id that stands for "no previous token".
    token_counts = np.zeros(len(frequencies) + 1, np.int32)
    for span in range(len(attention_boundaries) - 1):
        first_row = attention_boundaries[span]
        stop_row = attention_boundaries[span + 1]
        span_offsets = offsets[first_row : stop_row + 1]
        _add_span_bits(tokens, span_offsets, frequencies, token_counts, bits[first_row:stop_row])
        # Only the entries that were used are cleared, since the vocabulary is large.
        for position in range(offsets[first_row], offsets[stop_row]):
            token_counts[tokens[position]] = 0
    return bits


@kernel_helper
def _add_span_bits(
    tokens: Array, offsets: Array, frequencies: Array, token_counts: Array, bits: Array
) -> None:
    """Run the cache model over one attention span, and add each fragment's cost to `bits`.

    The span's fragment i is tokens[offsets[i]:offsets[i + 1]]. `frequencies` has each token's share
    of the corpus. `token_counts` must be all zeros, and is left with the span's counts.
    """
    # Bigrams are counted in a hash table with linear probing, which stays at most a third full.
    table_size = 16
    while table_size < 3 * (offsets[-1] - offsets[0]):
        table_size *= 2
    bigram_keys = np.empty(table_size, np.int64)
    bigram_counts = np.zeros(table_size, np.int32)

    vocab_size = len(frequencies)
    previous_token = vocab_size
    tokens_seen = 0
    for row in range(len(bits)):
        for position in range(offsets[row], offsets[row + 1]):
            token = signed(tokens[position])
            bigram = previous_token * vocab_size + token
            slot = (bigram * 0x9E3779B1 >> 13) & (table_size - 1)
            while bigram_counts[slot] > 0 and bigram_keys[slot] != bigram:
                slot = (slot + 1) & (table_size - 1)

            smoothed_count = token_counts[token] + _UNIGRAM_PRIOR * frequencies[token]
            unigram_probability = smoothed_count / (tokens_seen + _UNIGRAM_PRIOR)
            # The previous token's latest occurrence has not been followed by anything yet.
            times_followed = max(token_counts[previous_token] - 1, 0)
            smoothed_bigram_count = bigram_counts[slot] + _BIGRAM_PRIOR * unigram_probability
            bits[row] -= np.log2(smoothed_bigram_count / (times_followed + _BIGRAM_PRIOR))

            bigram_keys[slot] = bigram
            bigram_counts[slot] += 1
            token_counts[token] += 1
            tokens_seen += 1
            previous_token = token


class _LabelLists(NamedTuple):
    """Document i has the label numbers labels[offsets[i]:offsets[i + 1]]."""

    offsets: Array
    labels: Array


class Labels:
    """The user's own topics or links, as a judge of which documents belong together.

    Each document wants some labels and offers some. Another document matches it if that one offers
    a label which it wants. Documents that want no label are not judged.
    """

    def __init__(self, wanted: Sequence[Set[Hashable]], offered: Sequence[Set[Hashable]]) -> None:
        """Both arguments have a set for each document. Some document must offer each wanted label."""
        all_labels = set[Hashable]().union(*offered)
        number_of_label = {label: number for number, label in enumerate(all_labels)}
        self._label_count = len(all_labels)
        self._document_count = len(wanted)
        self._wanted = _number_labels(wanted, number_of_label)
        self._offered = _number_labels(offered, number_of_label)
        counts = np.diff(self._wanted.offsets)
        self._judged_docs = np.flatnonzero(counts)
        #: How many labels each judged document wants.
        self.wanted_counts = counts[self._judged_docs]

    @classmethod
    def from_topics(cls, topics: Sequence[object]) -> "Labels":
        """Return labels by which documents match if they share a topic. Each may have several."""
        topic_sets = [_to_keys(value) for value in topics]
        return cls(wanted=topic_sets, offered=topic_sets)

    @classmethod
    def from_links(cls, links: Sequence[object], ids: Sequence[str | None]) -> "Labels":
        """Return labels by which a document is matched by those that it links to.

        Links to unknown ids are ignored. If documents share an id, a link leads to the first.
        """
        row_of_id: dict[str | None, int] = {}
        for row, document_id in enumerate(ids):
            row_of_id.setdefault(values.canonicalize(document_id), row)
        linked_rows = [
            {row_of_id[key] for key in _to_keys(value) if key in row_of_id} for value in links
        ]
        return cls(wanted=linked_rows, offered=[{row} for row in range(len(ids))])

    def find_matches(self, docs: Array, attention_spans: Array) -> Array:
        """Return for each judged document whether another one in its attention span matches it.

        The arrays have an entry for each fragment: its document, and its attention span's number.
        """
        # A document counts once in each span, however many of its fragments are there.
        memberships = np.unique(attention_spans * self._document_count + docs)
        attention_spans, docs = np.divmod(memberships, self._document_count)
        offer_keys, offering_docs = self._make_keys(attention_spans, docs, self._offered)
        want_keys, wanting_docs = self._make_keys(attention_spans, docs, self._wanted)

        by_key = np.argsort(offer_keys, kind="stable")
        offer_keys = offer_keys[by_key]
        # The added entry is for wants that sort after every offer.
        offering_docs = np.append(offering_docs[by_key], -1)
        first_offer = offer_keys.searchsorted(want_keys)
        offer_counts = offer_keys.searchsorted(want_keys, "right") - first_offer
        # A single offer is no match if it is the document's own.
        is_from_another = offering_docs[first_offer] != wanting_docs
        is_matched = (offer_counts > 1) | ((offer_counts == 1) & is_from_another)
        return np.isin(self._judged_docs, wanting_docs[is_matched])

    def count_matching_neighbours(self, neighbour_ids: Array) -> Array:
        """Return for each judged document how many of its neighbours match it.

        `neighbour_ids` is [document, rank]. Entries of -1, and the document itself, do not count.
        """
        docs = np.arange(len(neighbour_ids))
        want_keys, _ = self._make_keys(docs, docs, self._wanted)
        counts = np.zeros(len(docs))
        for neighbours in neighbour_ids.T:
            asking_docs = np.flatnonzero((neighbours >= 0) & (neighbours != docs))
            offer_keys, _ = self._make_keys(asking_docs, neighbours[asking_docs], self._offered)
            matching_keys = offer_keys[np.isin(offer_keys, want_keys)]
            counts[np.unique(matching_keys // self._label_count)] += 1
        return np.asarray(counts[self._judged_docs])

    def _make_keys(self, scopes: Array, docs: Array, lists: _LabelLists) -> tuple[Array, Array]:
        """Return a key for each label that each of `docs` has in `lists`, and each key's document.

        A key is scope * label count + label, with docs[i] in scopes[i]. So two keys are equal only
        for the same label in the same scope, such as an attention span.
        """
        counts = np.diff(lists.offsets)[docs]
        labels = lists.labels[concatenate_ranges(lists.offsets[docs], counts)]
        return scopes.repeat(counts) * self._label_count + labels, docs.repeat(counts)


def _number_labels(
    label_sets: Sequence[Set[Hashable]], number_of_label: dict[Hashable, int]
) -> _LabelLists:
    """Turn a set of labels for each document into flat arrays of the labels' numbers."""
    offsets = lengths_to_offsets([len(labels) for labels in label_sets])
    numbers = [number_of_label[label] for labels in label_sets for label in labels]
    return _LabelLists(offsets, np.array(numbers, int))


def _to_keys(field_value: object) -> set[str]:
    """Return the non-empty items of a field, which holds one value or a list, as comparable text."""
    keys = [values.canonicalize(item) for item in values.to_list(field_value)]
    return {key for key in keys if key}
