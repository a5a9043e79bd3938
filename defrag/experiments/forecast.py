"""This module forecasts how much a language model would gain from its context, without running one.

`compare` uses the forecast to judge plans. A fragment is first predicted alone, by a bigram model of
the corpus and a cache of the fragment's own earlier tokens. Its context, which is all that precedes
it in its attention span, is then cut into windows. Each window is a further expert in a mixture,
and an expert's weight grows as it predicts well. Like a trained model, and unlike a single cache,
this finds one related document among many unrelated ones, and ignores the rest.
"""

from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.experiments.measures import keep_scored_rows
from defrag.support.arrays import Array, concatenate_ranges, lengths_to_offsets, make_rng
from retrievers.kernels import kernel, kernel_helper, no_alloc_helper, signed

# Documents are drawn for scoring until they have so many tokens, within the two bounds on their
# number. More give narrower intervals, and take longer.
_SCORED_TOKENS = 1 << 21
_MIN_SCORED_DOCUMENTS = 256
_MAX_SCORED_DOCUMENTS = 4096

# The corpus's bigram model is fitted on at most so many tokens in all, and so many of one document.
_FITTED_TOKENS = 1 << 22
_FITTED_TOKENS_PER_DOCUMENT = 4096
# Absolute discounting takes this much from each bigram's count, and gives it to the unigrams.
_DISCOUNT = 0.9

# The weight of a fragment's own unigram counts grows towards this share, and reaches half of it
# after so many tokens.
_CACHE_MAX_SHARE = 0.1
_CACHE_HALF_SHARE_TOKENS = 100
# A fragment's own bigram counts are smoothed with this weight for each distinct token that has
# followed the previous token, and once more (Witten-Bell smoothing).
_CACHE_BACKOFF = 3.0

# A window of the context has at least so many tokens. Windows grow so that there are at most so many.
_MIN_WINDOW_SIZE = 64
_MAX_WINDOWS = 64
# These are the mixture's first weights, in tokens: of the fragment alone, and of all windows together.
_ALONE_PRIOR = 16.0
_CONTEXT_PRIOR = 2.0

# Savings are added up by the bit length of their distance, for which this many bins are enough.
_DISTANCE_BINS = 26
# In the hash table of n-grams, a single token is stored as a bigram that follows this.
_NO_TOKEN = -1


class Prediction(NamedTuple):
    """What the forecast gives for one plan."""

    #: The cost in bits of each scored document.
    bits: Array
    #: The bits that contexts saved in total, by the bit length of the distance that they came from.
    saved_by_distance: Array


class Forecast:
    """Scores the same documents of a buffer under any plan of that buffer."""

    def __init__(self, buffer: Buffer, docs: Array | None = None) -> None:
        """`docs` are the rows of the buffer to score. By default, some are drawn at random."""
        shuffled_docs = make_rng(0, "forecast").permutation(len(buffer))
        if docs is None:
            count = np.searchsorted(np.cumsum(buffer.lengths[shuffled_docs]), _SCORED_TOKENS)
            docs = shuffled_docs[: np.clip(count, _MIN_SCORED_DOCUMENTS, _MAX_SCORED_DOCUMENTS)]
        unscored_docs = shuffled_docs[~np.isin(shuffled_docs, docs)]

        self._buffer = buffer
        #: The length of each scored document.
        self.lengths = buffer.lengths[docs]
        self._offsets = lengths_to_offsets(self.lengths)
        #: For each row of the buffer, its number among the scored documents, or -1.
        self._scored_number = np.full(len(buffer), -1)
        self._scored_number[docs] = np.arange(len(docs))
        #: The corpus model's probability of each token of the scored documents, end to end.
        self._corpus_probabilities = self._predict_from_corpus(docs, unscored_docs)

    def predict(self, plan: Array, opens_attention: Array) -> Prediction:
        """Score a plan. `opens_attention` says which of its fragments begin an attention span."""
        plan, opens_attention = keep_scored_rows(plan, opens_attention, self._scored_number >= 0)
        tokens = self._buffer.gather(plan["doc"], plan["start"], plan["length"])
        offsets = lengths_to_offsets(plan["length"])
        context_starts = np.maximum.accumulate(np.where(opens_attention, offsets[:-1], 0))

        rows = np.flatnonzero(self._scored_number[plan["doc"]] >= 0)
        numbers = self._scored_number[plan["doc"][rows]]
        probability_starts = self._offsets[numbers] + plan["start"][rows]
        bits = np.zeros(len(self.lengths))
        saved_by_distance = np.zeros(_DISTANCE_BINS)
        for row, number, probability_start in zip(rows, numbers, probability_starts, strict=True):
            context = tokens[context_starts[row] : offsets[row]]
            fragment = tokens[offsets[row] : offsets[row + 1]]
            probabilities = self._corpus_probabilities[probability_start:]
            bits[number] += _score_fragment(context, fragment, probabilities, saved_by_distance)
        return Prediction(bits, saved_by_distance)

    def _predict_from_corpus(self, scored_docs: Array, unscored_docs: Array) -> Array:
        """Return the probability of each token of the scored documents under a bigram model.

        The documents are split into two halves, and each half is predicted by a model of the other,
        so that no document predicts itself.
        """
        buffer = self._buffer
        all_docs = np.concatenate([scored_docs, unscored_docs])
        tokens = buffer.gather(scored_docs, np.zeros_like(scored_docs), self.lengths)
        probabilities = np.empty(len(tokens))
        for half in (0, 1):
            other_half = all_docs[1 - half :: 2]
            lengths = buffer.lengths[other_half].clip(max=_FITTED_TOKENS_PER_DOCUMENT)
            lengths[np.cumsum(lengths) > _FITTED_TOKENS] = 0
            training_tokens = buffer.gather(other_half, np.zeros_like(other_half), lengths)
            positions = concatenate_ranges(self._offsets[:-1][half::2], self.lengths[half::2])
            probabilities[positions] = _predict_by_bigrams(training_tokens, tokens[positions])
        return probabilities


def _predict_by_bigrams(training_tokens: Array, tokens: Array) -> Array:
    """Return the probability of each of `tokens` after the one before it.

    The model is a bigram model of `training_tokens`, with absolute discounting.
    """
    vocab_size = int(max(training_tokens.max(initial=0), tokens.max(initial=0))) + 1
    training_tokens = training_tokens.astype(np.int64)
    token_counts = np.bincount(training_tokens, minlength=vocab_size)
    unigram_probabilities = (token_counts + 0.5) / (len(training_tokens) + vocab_size / 2)

    # Each bigram is one integer. A sentinel above them all keeps every search within the array.
    sentinel = vocab_size**2
    known_bigrams, known_counts = np.unique(
        np.append(training_tokens[:-1] * vocab_size + training_tokens[1:], sentinel),
        return_counts=True,
    )
    previous_tokens = np.roll(tokens, 1).astype(np.int64)
    bigrams = previous_tokens * vocab_size + tokens
    # A search for ascending values stays within the processor's cache.
    ascending = np.argsort(bigrams)
    places = np.empty_like(ascending)
    places[ascending] = known_bigrams.searchsorted(bigrams[ascending])
    is_known = known_bigrams[places] == bigrams
    discounted_counts = np.where(is_known, known_counts[places] - _DISCOUNT, 0.0)

    first_tokens = known_bigrams // vocab_size
    distinct_followers = np.bincount(first_tokens)[previous_tokens]
    times_followed = np.bincount(first_tokens, known_counts)[previous_tokens]
    backoff_counts = (_DISCOUNT * distinct_followers + 1) * unigram_probabilities[tokens]
    return np.asarray((discounted_counts + backoff_counts) / (times_followed + 1))


@kernel
def _score_fragment(
    context: Array, fragment: Array, corpus_probabilities: Array, saved_by_distance: Array
) -> float:
    """Return the cost in bits of a fragment's tokens after the tokens of its context.

    `corpus_probabilities` begins with the corpus model's probability of each token of the fragment.
    The bits that the context saves are also added to `saved_by_distance`.
    """
    window_size = max(_MIN_WINDOW_SIZE, (len(context) + _MAX_WINDOWS - 1) // _MAX_WINDOWS)
    ngram_ids, window_counts = _count_ngrams(context, fragment, window_size)
    window_count = window_counts.shape[1]
    # Windows are counted back from the fragment, so only the furthest one can be short.
    window_sizes = np.minimum(len(context) - window_size * np.arange(window_count), window_size)

    alone_probabilities = _predict_alone(ngram_ids, len(window_counts), corpus_probabilities)
    alone_bits = 0.0
    for probability in alone_probabilities:
        alone_bits -= np.log2(probability)
    if window_count == 0:
        return alone_bits

    saved_bits, credits, credited_positions = _mix_experts(
        ngram_ids, window_counts, window_sizes, alone_probabilities
    )
    # An even bet on ignoring the context altogether bounds the context's harm at one bit.
    saved_bits = np.logaddexp2(saved_bits, 0) - 1

    # The saving is shared out among the windows by their credits, each at its mean distance.
    for window in range(window_count):
        if saved_bits > 0 and credits[window] > 0:
            window_middle = window_size * window + window_sizes[window] / 2
            distance = window_middle + credited_positions[window] / credits[window]
            bit_length = int(np.log2(distance + 1)) + 1
            saved_by_distance[bit_length] += saved_bits * credits[window] / credits.sum()
    return float(alone_bits - saved_bits)


@kernel_helper
def _count_ngrams(context: Array, fragment: Array, window_size: int) -> tuple[Array, Array]:
    """Give ids to the fragment's distinct unigrams and bigrams, and count them in the context.

    Returns:
        ngram_ids: Row i has the id of the fragment's token i, and that of the bigram which ends
            there. Ids count from 1, and 0 stands for the bigram that the first token lacks.
        window_counts: How often each n-gram occurs in each window of the context, as [id, window].
            Window 0 is the nearest to the fragment.
    """
    # The hash table holds two n-grams for each token, and stays at most a third full.
    table_size = 16
    while table_size < 6 * len(fragment):
        table_size *= 2
    keys = np.zeros(table_size, np.int64)
    id_in_slot = np.zeros(table_size, np.int64)

    ngram_ids = np.zeros((len(fragment), 2), np.int64)
    id_count = 1
    for position in range(len(fragment)):
        token = signed(fragment[position])
        # Column 0 is for the unigram, and column 1 for the bigram.
        for column in range(min(position + 1, 2)):
            previous_token = _NO_TOKEN if column == 0 else signed(fragment[position - 1])
            slot, key = _find_slot(keys, previous_token, token)
            if keys[slot] == 0:
                keys[slot] = key
                id_in_slot[slot] = id_count
                id_count += 1
            ngram_ids[position, column] = id_in_slot[slot]

    window_count = (len(context) + window_size - 1) // window_size
    window_counts = np.zeros((id_count, window_count), np.float32)
    for position in range(len(context)):
        token = signed(context[position])
        slot, _ = _find_slot(keys, _NO_TOKEN, token)
        if keys[slot] == 0:
            # The fragment lacks this token, so it also lacks any bigram that ends in it.
            continue
        window = (len(context) - 1 - position) // window_size
        window_counts[id_in_slot[slot], window] += 1
        if position > 0:
            slot, _ = _find_slot(keys, signed(context[position - 1]), token)
            if keys[slot] != 0:
                window_counts[id_in_slot[slot], window] += 1
    return ngram_ids, window_counts


@no_alloc_helper
def _find_slot(keys: Array, previous_token: int, token: int) -> tuple[int, int]:
    """Return the slot of a hash table that holds this bigram or is free for it, and its key.

    The table uses linear probing. Its size is a power of two, and a key of 0 marks a free slot.
    """
    # Adding 2 keeps every key above 0, even after _NO_TOKEN.
    key = (previous_token + 2) << 32 | token
    hashed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(36)
    slot = signed(hashed) & (len(keys) - 1)
    while keys[slot] != 0 and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot, key


@kernel_helper
def _predict_alone(ngram_ids: Array, id_count: int, corpus_probabilities: Array) -> Array:
    """Return the probability of each token of a fragment without its context.

    The corpus model's probability is mixed with the counts of the fragment's earlier unigrams, and
    the result smooths the counts of its earlier bigrams. `ngram_ids` is as `_count_ngrams` gives it.
    """
    probabilities = np.empty(len(ngram_ids))
    counts = np.zeros(id_count)
    distinct_followers = np.zeros(id_count)
    previous = 0
    for position in range(len(ngram_ids)):
        unigram = ngram_ids[position, 0]
        bigram = ngram_ids[position, 1]
        weight_per_token = _CACHE_MAX_SHARE / (position + _CACHE_HALF_SHARE_TOKENS)
        corpus_part = (1 - weight_per_token * position) * corpus_probabilities[position]
        backoff_probability = corpus_part + weight_per_token * counts[unigram]
        backoff_weight = _CACHE_BACKOFF * (1 + distinct_followers[previous])
        # The previous token's latest occurrence has not been followed by anything yet.
        times_followed = max(counts[previous] - 1, 0)
        smoothed_count = counts[bigram] + backoff_weight * backoff_probability
        probabilities[position] = smoothed_count / (times_followed + backoff_weight)

        if counts[bigram] == 0:
            distinct_followers[previous] += 1
        counts[unigram] += 1
        counts[bigram] += 1
        previous = unigram
    return probabilities


@kernel_helper
def _mix_experts(
    ngram_ids: Array, window_counts: Array, window_sizes: Array, alone_probabilities: Array
) -> tuple[float, Array, Array]:
    """Predict a fragment by a mixture of one expert without context, and one for each window.

    After each token, every expert's weight grows by its share in predicting that token, so the
    weights' total grows by 1. `ngram_ids` and `window_counts` are as `_count_ngrams` gives them.

    Returns:
        saved_bits: The bits that the mixture saves against `alone_probabilities`. It may be negative.
        credits: For each window, how much it added to the predictions beyond the fragment alone.
        credited_positions: For each window, the sum of each token's credit times its position.
    """
    window_count = len(window_sizes)
    alone_weight = _ALONE_PRIOR
    window_weights = _CONTEXT_PRIOR * window_sizes / window_sizes.sum()
    weighted_probabilities = np.zeros(window_count)
    credits = np.zeros(window_count)
    credited_positions = np.zeros(window_count)
    saved_bits = 0.0
    previous = 0
    for position in range(len(ngram_ids)):
        unigram = ngram_ids[position, 0]
        bigram = ngram_ids[position, 1]
        alone_probability = alone_probabilities[position]

        # A window's expert is its bigram model, smoothed by its unigrams and the fragment alone.
        weighted_sum = alone_weight * alone_probability
        for window in range(window_count):
            unigram_probability = window_counts[unigram, window] / window_sizes[window]
            count = window_counts[bigram, window] + (unigram_probability + alone_probability) / 2
            times_followed = window_counts[previous, window]
            weighted_probabilities[window] = window_weights[window] * count / (times_followed + 1)
            weighted_sum += weighted_probabilities[window]
        total_weight = _ALONE_PRIOR + _CONTEXT_PRIOR + position
        saved_bits += np.log2(weighted_sum / total_weight / alone_probability)

        for window in range(window_count):
            advantage = weighted_probabilities[window] - window_weights[window] * alone_probability
            credit = max(advantage, 0) / weighted_sum
            credits[window] += credit
            credited_positions[window] += credit * position
            window_weights[window] += weighted_probabilities[window] / weighted_sum
        alone_weight += alone_weight * alone_probability / weighted_sum
        previous = unigram
    return saved_bits, credits, credited_positions
