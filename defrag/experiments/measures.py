"""Measures of a packing that need only its tokens.

What a model would gain by its context, forecast without one.

A document is predicted by a bigram model of the corpus and by a cache of its own tokens. Each block
of what it has in view is a further expert, whose weight grows as it predicts well. Like a trained
model, and unlike a single cache, this finds one relative among many strangers, and ignores the rest.

The user's own topics and links, as a judge of who belongs with whom.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.experiments.results import TokenMetrics
from defrag.plan.repetition import Duplicates
from defrag.plan.spans import chunk_starts
from defrag.support.arrays import Array, offsets_of, random_stream, ranges
from retrievers import Fragments, values
from retrievers.kernels import Arrays, kernel, signed, step

_UNIGRAM_PRIOR = 2000.0
_BIGRAM_PRIOR = 4.0
_CHUNKS_SAMPLED = 2000  # for burstiness and diversity, whose means settle long before that


def token_metrics(plan: Array, fragments: Fragments) -> TokenMetrics:
    """`plan` must be in training order."""
    starts = chunk_starts(plan)
    tokens, edges = fragments.tokens, fragments.offsets[starts]
    copies = Duplicates(fragments).copies(starts)
    chunks = [tokens[a:b].astype(np.int64) for a, b in pairwise(edges[: _CHUNKS_SAMPLED + 1])]
    chunks = [chunk for chunk in chunks if len(chunk) > 1]
    bigrams = [np.unique(chunk[:-1] << 32 | chunk[1:]) for chunk in chunks]
    both = [len(np.intersect1d(a, b, assume_unique=True)) for a, b in pairwise(bigrams)]
    jaccard = [n / (len(a) + len(b) - n) for n, (a, b) in zip(both, pairwise(bigrams), strict=True)]
    return {
        "near_duplicate_rate": float(plan["length"][copies].sum(dtype=np.int64) / len(tokens)),
        "burstiness": _mean([a for a in map(zipf_coefficient, chunks) if a is not None]),
        "diversity_within": _mean([len(b) / (len(chunks[i]) - 1) for i, b in enumerate(bigrams)]),
        "diversity_between": _mean([1 - similarity for similarity in jaccard]),
    }


def zipf_coefficient(tokens: Array) -> float | None:
    """The a in count ~ rank ** -a, by least squares on the logarithms."""
    counts = np.sort(np.unique(tokens, return_counts=True)[1])[::-1]
    if len(counts) < 2:
        return None
    ranks = np.log(np.arange(1, len(counts) + 1))
    ranks -= ranks.mean()
    return float(-(ranks @ np.log(counts)) / (ranks @ ranks))


def _mean(found: list[float]) -> float | None:
    return float(np.mean(found)) if found else None


def cache_bits(plan: Array, fragments: Fragments, starts: Array) -> Array:
    """Each document's cost under a unigram and bigram cache that restarts in each span."""
    background = np.bincount(fragments.tokens) / len(fragments.tokens)
    bits = _cache_bits(fragments.tokens, fragments.offsets, starts, background)
    return np.bincount(plan["doc"], bits)


@kernel
def _cache_bits(tokens: Array, offsets: Array, starts: Array, background: Array) -> Array:
    vocabulary, bits = len(background), np.zeros(len(offsets) - 1)
    seen = np.zeros(vocabulary + 1, np.int32)
    for span in range(len(starts) - 1):
        row, first = starts[span], offsets[starts[span]]
        ids, previous, slots = tokens[first : offsets[starts[span + 1]]], vocabulary, 16
        while slots < 3 * len(ids):
            slots *= 2
        pairs, pair_counts = np.empty(slots, np.int64), np.zeros(slots, np.int32)
        for place in range(len(ids)):
            row += first + place == offsets[row + 1]
            token = signed(ids[place])
            pair = previous * vocabulary + token
            slot = (pair * 0x9E3779B1 >> 13) & (slots - 1)
            while pair_counts[slot] and pairs[slot] != pair:
                slot = (slot + 1) & (slots - 1)
            unigram = (seen[token] + _UNIGRAM_PRIOR * background[token]) / (place + _UNIGRAM_PRIOR)
            contexts = max(seen[previous] - 1, 0) + _BIGRAM_PRIOR
            bits[row] -= np.log2((pair_counts[slot] + _BIGRAM_PRIOR * unigram) / contexts)
            pairs[slot], previous = pair, token
            pair_counts[slot] += 1
            seen[token] += 1
        for place in range(len(ids)):
            seen[ids[place]] = 0
    return bits


# Documents are drawn up to so many tokens, within these bounds. More gives narrower intervals.
_SCORED_TOKENS, _FEWEST, _MOST = 1 << 21, 256, 4096
_FITTED_TOKENS, _OPENING = 1 << 22, 4096  # for the bigram model: in all, and of one document
_DISCOUNT = 0.9  # of each pair's count there
_OWN_SHARE, _OWN_AFTER = 0.1, 100  # of a document's own unigrams, and the tokens for half of that
_OWN_BACKOFF = 3.0  # for each distinct token that has followed the last one, and one more
_BLOCK, _MOST_BLOCKS = 64, 64  # tokens of an expert; they grow with the view
_PRIOR_OWN, _PRIOR_VIEW = 16.0, 2.0  # the weights to start with, in tokens
_POWERS = 26  # of two, by which distances are counted


class Predicted(NamedTuple):
    #: For each scored document.
    bits: Array
    #: The bits that the context saved, by the bit length of its distance.
    by_distance: Array


class Forecast:
    """Scores the same documents of a buffer under any plan."""

    def __init__(self, buffer: Buffer, docs: Array | None = None) -> None:
        """By default the documents are drawn."""
        order = random_stream(0, "forecast").permutation(len(buffer))
        if docs is None:
            count = np.searchsorted(np.cumsum(buffer.lengths[order]), _SCORED_TOKENS)
            docs = order[: np.clip(count, _FEWEST, _MOST)]
        order = np.r_[docs, order[~np.isin(order, docs)]]
        self._buffer, self.lengths = buffer, buffer.lengths[docs]
        self._place = np.full(len(buffer), -1)
        self._place[docs] = np.arange(len(docs))
        tokens, self._offsets = (
            buffer.gather(docs, 0 * docs, self.lengths),
            offsets_of(self.lengths),
        )
        self._background = np.empty(len(tokens))
        for half in (0, 1):  # each is predicted by the other, so that no document predicts itself
            others = order[1 - half :: 2]
            lengths = buffer.lengths[others].clip(max=_OPENING)
            lengths = lengths * (np.cumsum(lengths) <= _FITTED_TOKENS)
            at = ranges(self._offsets[:-1][half::2], self.lengths[half::2])
            self._background[at] = _bigram(buffer.gather(others, 0 * others, lengths), tokens[at])

    def of(self, plan: Array, opens: Array) -> Predicted:
        """`opens` says which of the plan's fragments begin an attention span."""
        rows = np.flatnonzero(self._place[plan["doc"]] >= 0)
        places = self._place[plan["doc"][rows]]
        tokens = self._buffer.gather(plan["doc"], plan["start"], plan["length"])
        offsets = offsets_of(plan["length"])
        firsts = np.maximum.accumulate(np.where(opens, offsets[:-1], 0))[rows]
        origins = self._offsets[places] + plan["start"][rows]
        bits, by_distance = np.zeros(len(self.lengths)), np.zeros(_POWERS)
        for place, first, row, origin in zip(places, firsts, rows, origins, strict=True):
            view, own = tokens[first : offsets[row]], tokens[offsets[row] : offsets[row + 1]]
            bits[place] += _bits(view, own, self._background[origin:], by_distance)
        return Predicted(bits, by_distance)


def _bigram(fitted: Array, tokens: Array) -> Array:
    """The probability of each of the `tokens` after the one before, by absolute discounting."""
    size = int(max(fitted.max(initial=0), tokens.max(initial=0))) + 1
    fitted, before = fitted.astype(np.int64), np.roll(tokens, 1).astype(np.int64)
    unigram = (np.bincount(fitted, minlength=size) + 0.5) / (len(fitted) + size / 2)
    pairs, counts = np.unique(np.r_[fitted[:-1] * size + fitted[1:], size**2], return_counts=True)
    places = pairs.searchsorted(wanted := before * size + tokens)
    seen = (pairs[places] == wanted) * (counts[places] - _DISCOUNT)
    followers, totals = (np.bincount(pairs // size, own)[before] for own in (None, counts))
    return np.asarray((seen + (_DISCOUNT * followers + 1) * unigram[tokens]) / (totals + 1))


@step
def _slot(keys: Array, previous: int, token: int) -> tuple[int, int]:
    """Where this pair is or belongs, and its key. A single token follows -1."""
    key = (previous + 2) << 32 | token
    slot = signed(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(36)) & (len(keys) - 1)
    while keys[slot] and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot, key


@kernel
def _counted(view: Array, own: Array, block: int) -> Arrays:
    """Numbers for each of its `own` tokens and for its pair with the one before, and how often each
    block of the `view` has each number. 0 stands for the missing first pair."""
    size = 16
    while size < 6 * len(own):
        size *= 2
    keys, number_at = np.zeros(size, np.int64), np.zeros(size, np.int64)
    numbers, count = np.zeros((len(own), 2), np.int64), 1
    for i in range(len(own)):
        for paired in range(1 + (i > 0)):
            slot, key = _slot(keys, signed(own[i - 1]) if paired else -1, signed(own[i]))
            if not keys[slot]:
                keys[slot], number_at[slot], count = key, count, count + 1
            numbers[i, paired] = number_at[slot]
    counts = np.zeros((count, -(-len(view) // block)), np.float32)
    for i in range(len(view)):
        for paired in range(1 + (i > 0)):
            slot, _ = _slot(keys, signed(view[i - 1]) if paired else -1, signed(view[i]))
            if not keys[slot]:
                break
            counts[number_at[slot], (len(view) - 1 - i) // block] += 1
    return numbers, counts


@kernel
def _bits(view: Array, own: Array, background: Array, by_distance: Array) -> float:
    """What its `own` tokens cost. The part that the `view` saves is added to `by_distance`."""
    block = max(_BLOCK, -(-len(view) // _MOST_BLOCKS))
    numbers, counts = _counted(view, own, block)
    blocks, seen, followers = counts.shape[1], np.zeros(len(counts)), np.zeros(len(counts))
    sizes = np.minimum(len(view) - block * np.arange(blocks), block)
    weights, shares = _PRIOR_VIEW * sizes / max(len(view), 1), np.zeros(blocks)
    helped, where = np.zeros(blocks), np.zeros(blocks)
    own_weight, alone, saved, last = _PRIOR_OWN, 0.0, 0.0, 0
    for i, (token, pair) in enumerate(numbers):
        cached = _OWN_SHARE / (i + _OWN_AFTER)
        backoff = _OWN_BACKOFF * (1 + followers[last])
        plain = (1 - cached * i) * background[i] + cached * seen[token]
        plain = (seen[pair] + backoff * plain) / (max(seen[last] - 1, 0) + backoff)
        alone -= np.log2(plain)
        followers[last] += seen[pair] == 0
        seen[token], seen[pair] = seen[token] + 1, seen[pair] + 1
        if blocks:
            mixed = own_weight * plain
            for j in range(blocks):
                expert = counts[pair, j] + (counts[token, j] / sizes[j] + plain) / 2
                shares[j] = weights[j] * expert / (counts[last, j] + 1)
                mixed += shares[j]
            saved += np.log2(mixed / (_PRIOR_OWN + _PRIOR_VIEW + i) / plain)
            for j in range(blocks):
                beyond = max(shares[j] - weights[j] * plain, 0) / mixed
                helped[j], where[j] = helped[j] + beyond, where[j] + beyond * i
                weights[j] += shares[j] / mixed
            own_weight += own_weight * plain / mixed
        last = token
    # An even bet on ignoring the view altogether bounds its harm at one bit.
    saved = np.logaddexp2(saved, 0) - 1
    for j in range(blocks):
        if saved > 0 and helped[j]:
            distance = block * j + sizes[j] / 2 + where[j] / helped[j]
            by_distance[int(np.log2(distance + 1)) + 1] += saved * helped[j] / helped.sum()
    return float(alone - saved)


class Labels:
    """Another document is a mate if it offers a label that this one wants."""

    def __init__(self, wanted: Sequence[set[Any]], offered: Sequence[set[Any]]) -> None:
        number = {label: i for i, label in enumerate(set().union(*offered))}
        self._size = len(number)
        self._wants, self._offers = (
            (offsets_of(list(map(len, sets))), np.array([number[x] for s in sets for x in s], int))
            for sets in (wanted, offered)
        )
        self._documents, counts = len(wanted), np.diff(self._wants[0])
        self._judged = np.flatnonzero(counts)
        #: How many labels each judged document wants. Those that want none are not judged.
        self.wanted = counts[self._judged]

    @classmethod
    def of_topics(cls, topics: Sequence[Any]) -> "Labels":
        labels = list(map(_keys, topics))
        return cls(labels, labels)

    @classmethod
    def of_links(cls, links: Sequence[Any], ids: Sequence[str | None]) -> "Labels":
        row_of = {values.key(name): row for row, name in reversed(list(enumerate(ids)))}
        targets = [{row_of[name] for name in _keys(value) if name in row_of} for value in links]
        return cls(targets, [{row} for row in range(len(ids))])

    def mated(self, docs: Array, spans: Array) -> Array:
        """For each judged document, whether it has a mate. docs[i] is in spans[i]."""
        spans, docs = np.divmod(np.unique(spans * self._documents + docs), self._documents)
        offers, wants = (self._in(spans, docs, side) for side in (self._offers, self._wants))
        offers = offers[:, np.argsort(offers[0], kind="stable")]
        first, stop = offers[0].searchsorted(wants[0]), offers[0].searchsorted(wants[0], "right")
        offerers = np.append(offers[1], -1)
        is_met = (stop > first) & ((stop - first > 1) | (offerers[first] != wants[1]))
        return np.isin(self._judged, wants[1, is_met])

    def hits(self, ids: Array) -> Array:
        """For each judged document, how many of its neighbours `ids` are mates."""
        rows, hits = np.arange(len(ids)), np.zeros(len(ids))
        wants = self._in(rows, rows, self._wants)[0]
        for column in ids.T:
            asking = np.flatnonzero((column >= 0) & (column != rows))
            offers = self._in(asking, column[asking], self._offers)[0]
            hits[np.unique(offers[np.isin(offers, wants)] // self._size)] += 1
        return np.asarray(hits[self._judged])

    def _in(self, spans: Array, docs: Array, side: tuple[Array, Array]) -> Array:
        """For each label of each of the documents: a key of span and label, and the document."""
        offsets, labels = side
        counts = np.diff(offsets)[docs]
        keys = spans.repeat(counts) * self._size + labels[ranges(offsets[docs], counts)]
        return np.stack([keys, docs.repeat(counts)])


def _keys(value: Any) -> set[str]:
    return set(filter(None, map(values.key, values.listed(value))))
