"""This module decides the order in which chunks and examples are served to a trainer.

Every order is a function of the seed and the epoch, so any rank or worker can work out any part of
it, and resuming needs only a position. The datasets, `defrag shuffle` and the exports use it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypedDict, get_args

import numpy as np

from defrag.batches.layout import find_attention_spans
from defrag.folder.reader import FolderReader
from defrag.folder.shards import Chunks
from defrag.options import Attention, Exhausted
from defrag.support.arrays import (
    Array,
    concatenate_ranges,
    group_rows_by_value,
    lengths_to_offsets,
    permute_within_sections,
)
from defrag.support.errors import DefragError, check_value

#: Balancing sorts the chunks of this many steps at a time. More steps make each of them more even,
#: but move chunks further from their place in the plain order.
STEPS_PER_STRETCH = 64
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2

#: Called with (first, stop, step), it returns the attention costs of the samples at the positions
#: first:stop of the plain order, under the attention window of that step of the whole run.
CostLookup = Callable[[int, int, int], Array]


class BlendShare(TypedDict):
    """What one folder contributes to a blend."""

    folder: Annotated[str, "This is the folder's path."]
    asked: Annotated[float, "The weights ask that this share of the chunks come from the folder."]
    actual: Annotated[float, "This share of the blend's chunks does come from the folder."]
    chunks: Annotated[int, "The folder gives this many chunks in one epoch of the blend."]
    passes: Annotated[float, "One epoch of the blend goes through the folder this many times."]


class Blend:
    """The order in which the chunks of several corpora are interleaved by weight.

    Corpus i takes its n-th turn at the time (n + phase[i]) / weight[i], where the phase is a random
    number between 0 and 1. The order is that of the turns by time, and each turn serves one chunk. So
    in any range of positions, each corpus is within a chunk or two of its share.

    Args:
        sections: For each corpus, the number of chunks in each of its sections. Those are served
            in order, and shuffled only within themselves.
        weights: The corpora's shares of the chunks. Without weights, every chunk comes once.
        exhausted: What happens when a corpus runs out. "stop" ends the epoch, "repeat" starts the
            corpus again until the last one has run out, and "reweigh" goes on without it. With None,
            weights that would leave chunks out are an error.
        seed: It draws the phases, and shuffles each corpus.
    """

    def __init__(
        self,
        sections: Sequence[Sequence[int]],
        weights: Sequence[float] | None,
        exhausted: str | None,
        seed: int,
    ) -> None:
        check_value("exhausted", exhausted or "stop", kind=str, choices=get_args(Exhausted))
        self._sections = sections
        sizes = [sum(of_corpus) for of_corpus in sections]
        self.sizes = np.array(sizes, np.int64)
        self.seed: int = check_value("seed", seed, kind=int, low=0)
        #: The corpora's shares, which add up to 1.
        self.weights = _normalize_weights(weights, sizes)
        self._phases = np.random.default_rng(seed).random(len(sizes))
        #: How many chunks each corpus gives in an epoch.
        self.counts = self.sizes
        if weights is not None:
            self.counts = self._count_turns_per_epoch(exhausted)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def shares(self, names: Sequence[str]) -> list[BlendShare]:
        """Return what each corpus contributes to the blend, given the names of their folders."""
        shares = []
        columns = (names, self.weights.tolist(), self.counts.tolist(), self.sizes.tolist())
        for name, weight, count, size in zip(*columns, strict=True):
            share = BlendShare(
                folder=name,
                asked=weight,
                actual=count / len(self),
                chunks=count,
                passes=count / size,
            )
            shares.append(share)
        return shares

    def chunks_at_positions(
        self, first: int, stop: int, epoch: int, keep_stored_order: bool = True
    ) -> tuple[Array, Array]:
        """Return the corpus, and the chunk's number in it, at each of the positions first:stop.

        Each pass over a corpus is shuffled anew. With `keep_stored_order`, the first pass of epoch 0
        under seed 0 is not: the stored order is already shuffled, and is the fastest to read.
        """
        corpora, turns = self._find_turns(first, stop)
        chunks = turns  # Each turn's number is replaced in place by its chunk's.
        for corpus, corpus_rows in group_rows_by_value(corpora):
            size = int(self.sizes[corpus])
            for pass_number, pass_rows in group_rows_by_value(turns[corpus_rows] // size):
                if keep_stored_order and self.seed == 0 and epoch == 0 and pass_number == 0:
                    continue
                rows = corpus_rows[pass_rows]
                shuffle_seed = (self.seed, epoch, corpus, pass_number)
                chunks[rows] = permute_within_sections(
                    turns[rows] % size, self._sections[corpus], *shuffle_seed
                )
        return corpora, chunks

    def find_positions(self, corpus: int, chunks: Array, passes: range) -> tuple[Array, Array]:
        """Find where in epoch 0 these `chunks` of a corpus are served, during these `passes` over it.

        Returns indices into `chunks`, and a position in the blend for each. A chunk may come once in
        each pass, or not at all. This is the inverse of `chunks_at_positions` without `keep_stored_order`.
        """
        size = int(self.sizes[corpus])
        turns_by_pass = [np.zeros(0, np.int64)]
        for pass_number in passes:
            shuffle_seed = (self.seed, 0, corpus, pass_number)
            turns_in_pass = permute_within_sections(
                chunks, self._sections[corpus], *shuffle_seed, inverse=True
            )
            turns_by_pass.append(pass_number * size + turns_in_pass)
        turns = np.concatenate(turns_by_pass)
        served = np.flatnonzero(turns < self.counts[corpus])
        return served % len(chunks), self._locate_turns(corpus, turns[served])

    def list_sections(self) -> list[int]:
        """Return the sizes of the blend's sections. One ends wherever a corpus begins a later section."""
        edges = [0, len(self)]
        for corpus, sections in enumerate(self._sections):
            if len(sections) > 1:
                pass_count = math.ceil(self.counts[corpus] / self.sizes[corpus])
                turns = np.cumsum(np.tile(sections, pass_count))
                edges += self._locate_turns(corpus, turns[turns < self.counts[corpus]]).tolist()
        return [int(size) for size in np.diff(np.unique(edges))]

    def _locate_turns(self, corpus: int, turns: Array) -> Array:
        """Return the position of each of these turns of a corpus, which is the number of all before it."""
        positions = turns.copy()
        times = (positions + self._phases[corpus]) / self.weights[corpus]
        for other in range(len(self.sizes)):
            if other != corpus:
                positions += self._count_earlier_turns(other, times, wins_ties=other < corpus)
        return positions

    def _count_turns_per_epoch(self, exhausted: str | None) -> Array:
        """Return how many chunks each corpus gives in an epoch, by the rule for exhausted corpora."""
        if exhausted == "reweigh":
            return self.sizes
        last_turn_times = (self.sizes - 1 + self._phases) / self.weights
        end_time = last_turn_times.max() if exhausted == "repeat" else last_turn_times.min()
        # The 1e-6 keeps rounding from losing the very turn that ends the epoch.
        counts: Array = np.floor(end_time * self.weights - self._phases + 1 + 1e-6).astype(np.int64)
        if exhausted is not None:
            return counts

        unused = self.sizes - counts
        if unused.max() > 1:  # One chunk is only rounding.
            raise DefragError(
                f"At these weights, {unused.sum()} of {self.sizes.sum()} chunks would go unused, "
                "because one folder runs out first. Choose what happens then with `exhausted` or "
                "--exhausted: 'repeat' starts that folder again, 'reweigh' goes on with the "
                "others, and 'stop' leaves the remaining chunks out."
            )
        return self.sizes

    def _find_turns(self, first: int, stop: int) -> tuple[Array, Array]:
        """Return whose turn each of the positions first:stop is, and that corpus's count of turns so far."""
        if len(self.sizes) == 1:
            return np.zeros(stop - first, np.int64), np.arange(first, stop)
        turns_done = self._count_turns_before(self._find_time_before(first))
        skipped = first - int(turns_done.sum())
        needed = skipped + stop - first

        # Any one corpus might take all the turns that are needed, so list that many of each.
        upcoming_counts = np.minimum(self.counts - turns_done, needed)
        corpora = np.repeat(np.arange(len(self.sizes)), upcoming_counts)
        turns = concatenate_ranges(turns_done, upcoming_counts)
        times = (turns + self._phases[corpora]) / self.weights[corpora]
        order = np.argsort(times, kind="stable")[skipped:needed]
        return corpora[order], turns[order]

    def _find_time_before(self, position: int) -> float:
        """Find by bisection a time that lies shortly before the turn at `position`."""
        low = 0.0
        high = float((self.counts / self.weights).max()) + 1
        for _ in range(math.ceil(math.log2(high)) + 1):
            middle = (low + high) / 2
            if self._count_turns_before(middle).sum() <= position:
                low = middle
            else:
                high = middle
        return low

    def _count_turns_before(self, time: float) -> Array:
        """Return how many turns each corpus has had before `time`."""
        turn_counts: Array = np.ceil(time * self.weights - self._phases).astype(np.int64)
        return turn_counts.clip(0, self.counts)

    def _count_earlier_turns(self, corpus: int, times: Array, *, wins_ties: bool) -> Array:
        """Return how many turns of one `corpus` come before each of these `times`.

        With `wins_ties`, a turn at exactly that time counts too. The four nearest turns are compared
        one by one, so that rounding and ties fall just as they do in the sort of `_find_turns`.
        """
        phase = self._phases[corpus]
        weight = self.weights[corpus]
        surely_earlier = (times * weight - phase).astype(np.int64) - 1
        nearby_times = (surely_earlier[:, None] + np.arange(4) + phase) / weight
        comes_before = np.less_equal if wins_ties else np.less
        is_earlier = comes_before(nearby_times, times[:, None])
        turn_counts: Array = surely_earlier + is_earlier.sum(axis=1)
        return turn_counts.clip(0, self.counts[corpus])


def _normalize_weights(weights: Sequence[float] | None, sizes: Sequence[int]) -> Array:
    """Check the weights, and return them as shares that add up to 1. By default they are the sizes."""
    raw_weights = np.array(sizes if weights is None else weights, float)
    is_positive = np.isfinite(raw_weights) & (raw_weights > 0)
    if len(sizes) == 0 or raw_weights.shape != (len(sizes),) or not is_positive.all():
        raise DefragError(
            f"There must be one positive weight for each of the {len(sizes)} folders, but the "
            f"weights are {weights}."
        )
    return np.asarray(raw_weights / raw_weights.sum())


class Balancer:
    """A reordering that puts samples of similar attention cost in one step, so that no rank waits.

    The epoch is cut into stretches of `STEPS_PER_STRETCH` steps, and each stretch is sorted by cost.
    Only the size of a step matters, and not how many ranks share it. The plain order has sections
    of these `section_sizes`, and no sample leaves its section for a step of another.
    """

    def __init__(self, samples_per_step: int, section_sizes: Sequence[int]) -> None:
        self._samples_per_step = samples_per_step
        section_edges = lengths_to_offsets(section_sizes)
        self._samples_per_epoch = int(section_edges[-1])
        # A step that holds the border of two sections is a stretch by itself.
        steps = section_edges / samples_per_step
        self._borders = np.union1d(np.floor(steps), np.ceil(steps)).astype(int) * samples_per_step
        # The stretch that was last asked for: its epoch and first position, and its order.
        self._cached_stretch: tuple[int, int] | None = None
        self._cached_order: Array = np.zeros(0, np.int64)

    def find_plain_position(self, epoch: int, position: int, look_up_costs: CostLookup) -> int:
        """Return which position of the plain order is served at this `position` of the balanced one."""
        whole_steps_end = self._samples_per_epoch // self._samples_per_step * self._samples_per_step
        if position >= whole_steps_end:
            # A short last step stays as it is, so that dropping it is fair to all chunks.
            return position
        stretch_size = STEPS_PER_STRETCH * self._samples_per_step
        stretch_start = position - position % stretch_size
        next_border = self._borders.searchsorted(position, "right")
        first = max(stretch_start, int(self._borders[next_border - 1]))
        if self._cached_stretch != (epoch, first):
            stop = min(stretch_start + stretch_size, int(self._borders[next_border]))
            self._cached_order = self._order_stretch(epoch, first, stop, look_up_costs)
            self._cached_stretch = (epoch, first)
        return int(self._cached_order[position - first])

    def _order_stretch(self, epoch: int, first: int, stop: int, look_up_costs: CostLookup) -> Array:
        """Return the positions first:stop in balanced order, judged by the middle step's costs."""
        steps_per_epoch = math.ceil(self._samples_per_epoch / self._samples_per_step)
        middle_step = epoch * steps_per_epoch + (first + stop) // 2 // self._samples_per_step
        costs = look_up_costs(first, stop, middle_step)
        steps_by_cost = np.argsort(costs, kind="stable").reshape(-1, self._samples_per_step)
        # Multiples of the golden ratio spread evenly, so any run of steps has costly and cheap ones.
        sort_keys = (np.arange(len(steps_by_cost)) + epoch + 0.5) * _INVERSE_GOLDEN_RATIO % 1
        return first + steps_by_cost[np.argsort(sort_keys)].ravel()


def compute_attention_costs(
    folder: FolderReader, attention: Attention, sample_size: int, windows: list[int]
) -> Array:
    """Return the attention cost of each sample of a folder: the sum of its squared span lengths.

    Chunks are cut into samples of `sample_size` tokens. The result has a row for each of the `windows`.
    A row lists every chunk's first sample, then every chunk's second, and so on.
    """
    sample_offsets = np.arange(0, folder.chunk_size, sample_size)
    shard_costs = [
        _compute_shard_costs(shard, attention, sample_offsets, sample_size, windows)
        for shard in folder.shards()
    ]
    return np.concatenate(shard_costs, axis=1).swapaxes(1, 2).reshape(len(windows), -1)


def _compute_shard_costs(
    shard: Chunks, attention: Attention, sample_offsets: Array, sample_size: int, windows: list[int]
) -> Array:
    """Return one shard's attention costs, in the shape (windows, chunks, samples in a chunk).

    `sample_offsets` says where in a chunk each sample starts. The shard's tokens are counted end to
    end without padding, and are cut wherever a span or a window starts.
    """
    chunk_starts = lengths_to_offsets(shard.token_counts)[:-1, None]
    token_counts = shard.token_counts[:, None]
    sample_starts = chunk_starts + np.minimum(sample_offsets, token_counts)
    span_lengths, _ = find_attention_spans(shard, attention)
    span_edges = lengths_to_offsets(span_lengths)

    costs = np.empty((len(windows), *sample_starts.shape), np.float32)
    for row, window in enumerate(windows):
        window_offsets = (sample_offsets[:, None] + np.arange(0, sample_size, window)).ravel()
        cuts = np.union1d(chunk_starts + np.minimum(window_offsets, token_counts), span_edges)
        cost_before_cut = lengths_to_offsets(np.diff(cuts) ** 2)
        cost_before_sample = cost_before_cut[np.searchsorted(cuts, sample_starts.ravel())]
        sample_costs = np.diff(cost_before_sample, append=cost_before_cut[-1])
        costs[row] = sample_costs.reshape(sample_starts.shape)
    return costs


def batch_by_length(lengths: Array, batch_size: int, rng: np.random.Generator) -> list[Array]:
    """Return batches of indices into `lengths`, each with examples of similar length, in random order.

    The shortest examples, if they do not fill a batch, form a smaller one that comes last.
    """
    tie_breakers = rng.random(len(lengths))
    longest_first = np.lexsort((tie_breakers, -lengths))
    whole_batches_end = len(lengths) // batch_size * batch_size
    batches = list(rng.permutation(longest_first[:whole_batches_end].reshape(-1, batch_size)))
    if whole_batches_end < len(lengths):
        batches.append(longest_first[whole_batches_end:])
    return batches
