"""What a model would gain by its context, forecast without one.

A document is predicted by a bigram model of the corpus and by a cache of its own tokens. Each block
of what it has in view is a further expert, whose weight grows as it predicts well. Like a trained
model, and unlike a single cache, this finds one relative among many strangers, and ignores the rest.
"""

from typing import NamedTuple

import numpy as np

from retrievers._shared.kernels import Arrays, kernel, signed, step

from .._documents.buffer import Buffer
from .._support.arrays import Array, offsets_of, random_stream, ranges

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
