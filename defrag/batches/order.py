"""The orders in which chunks and examples are served: functions of the seed and the epoch.

In a blend, corpus i gives its n-th chunk at time (n + phase) / weight, and the order is by time.
In any stretch of it, each corpus is then within a chunk or two of its share.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypedDict, get_args

import numpy as np

from defrag.batches.layout import attention_spans
from defrag.folder.reader import Shards
from defrag.options import Attention, Exhausted
from defrag.support.arrays import Array, offsets_of, ranges, rows_by_value, shuffled
from defrag.support.errors import DefragError, checked

STRETCH = 64  # steps; more makes each more even, and moves chunks further
_GOLDEN = (5**0.5 - 1) / 2


class BlendShare(TypedDict):
    folder: Annotated[str, "Its path."]
    asked: Annotated[float, "The share of chunks asked for."]
    actual: Annotated[float, "The share that it gets."]
    chunks: Annotated[int, "How many it gives in an epoch."]
    passes: Annotated[float, "How many times all its chunks that is."]


class Blend:
    """When a corpus runs out: `stop` ends there, `repeat` starts it again until the last has run
    out, and `reweigh` goes on without it. Without weights, every chunk comes once. With none of
    the three chosen, weights that would leave chunks out are refused."""

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float] | None,
        exhausted: str | None,
        seed: int,
    ) -> None:
        checked("exhausted", exhausted or "stop", kind=str, choices=get_args(Exhausted))
        self.sizes, self.seed = np.array(sizes, np.int64), checked("seed", seed, kind=int, low=0)
        asked = np.array(sizes if weights is None else weights, float)
        positive = np.isfinite(asked) & (asked > 0)
        if not len(sizes) or asked.shape != self.sizes.shape or not positive.all():
            wanted = f"one positive weight for each of the {len(sizes)} folders"
            raise DefragError(f"give {wanted}, not {weights}")
        self.weights = asked / asked.sum()
        self._phases = np.random.default_rng(seed).random(len(sizes))
        last_times = (self.sizes - 1 + self._phases) / self.weights
        #: How many chunks each corpus gives.
        self.counts = self.sizes
        if weights is not None and exhausted != "reweigh":
            end = last_times.max() if exhausted == "repeat" else last_times.min()
            self.counts = np.floor(end * self.weights - self._phases + 1 + 1e-6).astype(np.int64)
        if exhausted is None:
            if (unused := self.sizes - self.counts).max() > 1:  # more than rounding
                problem = f"at these weights, {unused.sum()} of {sum(sizes)} chunks would go unused"
                choices = "'repeat' a corpus that runs out, 'reweigh' the others, or 'stop'"
                raise DefragError(f"{problem}; choose with `exhausted` or --exhausted: {choices}")
            self.counts = self.sizes

    def __len__(self) -> int:
        return int(self.counts.sum())

    def shares(self, names: Sequence[str]) -> list[BlendShare]:
        columns = self.weights.tolist(), self.counts.tolist(), self.sizes.tolist()
        return [
            BlendShare(folder=name, asked=weight, actual=n / len(self), chunks=n, passes=n / size)
            for name, weight, n, size in zip(names, *columns, strict=True)
        ]

    def stretch(
        self, first: int, stop: int, epoch: int, stored_first: bool = True
    ) -> tuple[Array, Array]:
        """The corpus and the chunk at each position from `first` to `stop`.

        With seed 0, epoch 0 keeps the stored order, which is already shuffled and reads fastest.
        """
        corpora, numbers = self._turns(first, stop)
        for corpus, at in rows_by_value(corpora):
            size = int(self.sizes[corpus])
            for lap, places in rows_by_value(numbers[at] // size):
                if self.seed or epoch or lap or not stored_first:
                    own, key = at[places], (self.seed, epoch, corpus, lap)
                    numbers[own] = shuffled(numbers[own] % size, size, *key)
        return corpora, numbers

    def places(self, corpus: int, chunks: Array, laps: range) -> tuple[Array, Array]:
        """The reverse of a shuffled `stretch` in epoch 0: which of a corpus's `chunks` come in these
        passes over it, and at what positions."""
        size, found = int(self.sizes[corpus]), [np.zeros(0, np.int64)]
        for lap in laps:
            found.append(
                lap * size + shuffled(chunks, size, self.seed, 0, corpus, lap, undone=True)
            )
        (taken,) = np.nonzero((turns := np.concatenate(found)) < self.counts[corpus])
        times, places = (turns[taken] + self._phases[corpus]) / self.weights[corpus], turns[taken]
        for other in np.delete(np.arange(len(self.sizes)), corpus):
            phase, weight = self._phases[other], self.weights[other]
            # The turns near the time are tried, so that rounding and ties fall as they do in `_turns`.
            before = (times * weight - phase).astype(np.int64) - 1
            near = (before[:, None] + np.arange(4) + phase) / weight
            is_earlier = near <= times[:, None] if other < corpus else near < times[:, None]
            places += (before + is_earlier.sum(axis=1)).clip(0, self.counts[other])
        return taken % len(chunks), places

    def _turns(self, first: int, stop: int) -> tuple[Array, Array]:
        """Whose turn each position is, and how many turns that corpus had before."""
        if len(self.sizes) == 1:
            return np.zeros(stop - first, np.int64), np.arange(first, stop)
        early, late = 0.0, float((self.counts / self.weights).max()) + 1
        for _ in range(math.ceil(math.log2(late)) + 1):
            middle = (early + late) / 2
            too_early = self._given_before(middle).sum() <= first
            early, late = (middle, late) if too_early else (early, middle)
        given = self._given_before(early)
        skipped = first - int(given.sum())
        coming = np.minimum(self.counts - given, skipped + stop - first)
        corpora, numbers = np.repeat(np.arange(len(given)), coming), ranges(given, coming)
        order = np.argsort((numbers + self._phases[corpora]) / self.weights[corpora], kind="stable")
        return corpora[order][skipped:][: stop - first], numbers[order][skipped:][: stop - first]

    def _given_before(self, time: float) -> Array:
        given: Array = np.ceil(time * self.weights - self._phases).astype(np.int64)
        return given.clip(0, self.counts)


def sorted_batches(lengths: Array, batch_size: int, rng: np.random.Generator) -> list[Array]:
    """Sort by length, group, and shuffle the groups. A short group holds the rest, and comes last."""
    order = np.lexsort((rng.random(len(lengths)), -lengths))
    whole = len(order) // batch_size * batch_size
    batches = list(rng.permutation(order[:whole].reshape(-1, batch_size)))
    return [*batches, order[whole:]] if whole < len(order) else batches


def attention_costs(folder: Shards, attention: Attention, size: int, windows: list[int]) -> Array:
    """Under each of the `windows`, the sum of the squared span lengths in each sample of `size`
    tokens: first in every chunk's first sample, then in every chunk's second, and so on."""
    found = []
    for shard in folder.shards():
        # Count real tokens through the shard, and cut them where a span or a window starts.
        firsts, loads = offsets_of(shard.loads)[:-1, None], shard.loads[:, None]
        samples = np.arange(0, folder.chunk_size, size)
        starts, edges = (
            firsts + np.minimum(samples, loads),
            offsets_of(attention_spans(shard, attention)[0]),
        )
        costs = []
        for window in windows:
            grid = (samples[:, None] + np.arange(0, size, window)).ravel()
            cuts = np.union1d(firsts + np.minimum(grid, loads), edges)
            before = offsets_of(np.diff(cuts) ** 2)
            costs.append(np.diff(before[np.searchsorted(cuts, starts.ravel())], append=before[-1]))
        found.append(np.reshape(costs, (-1, *starts.shape)).astype(np.float32))
    return np.concatenate(found, axis=1).swapaxes(1, 2).reshape(len(windows), -1)


class Balancer:
    """Steps in which no rank waits: within a stretch of steps, chunks of like attention cost go together.

    Reorders `length` positions. It knows the size of a step, but not the ranks that share it.
    """

    def __init__(self, step: int, length: int) -> None:
        self._step, self._length = step, length
        self._held: tuple[tuple[int, int], Array] | None = None

    def source(self, epoch: int, position: int, costs: Callable[[int, int, int], Array]) -> int:
        """The position in the plain order to serve here.

        costs(first, stop, step) gives that order's costs, at that step of the whole run.
        """
        first = position - position % (STRETCH * self._step)
        whole = self._length // self._step * self._step
        if position >= whole:  # a short last step stays as it is, so that dropping it is fair
            return position
        if self._held is None or self._held[0] != (epoch, first):
            stop = min(first + STRETCH * self._step, whole)
            middle = epoch * -(-self._length // self._step) + (first + stop) // 2 // self._step
            steps = np.argsort(costs(first, stop, middle), kind="stable").reshape(-1, self._step)
            # Multiples of the golden ratio spread evenly, so any run of steps has costly and cheap ones.
            turns = np.argsort((np.arange(len(steps)) + epoch + 0.5) * _GOLDEN % 1)
            self._held = (epoch, first), first + steps[turns].ravel()
        return int(self._held[1][position - first])
