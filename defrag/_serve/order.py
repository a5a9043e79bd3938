"""The orders in which chunks and examples are served: functions of the seed, with no state.

In a blend, corpus i gives its n-th chunk at time (n + phase) / weight, and the order is by time.
In any stretch of it, each corpus is then within a chunk or two of its share.
"""

import math
from collections.abc import Sequence
from typing import Annotated, TypedDict, get_args

import numpy as np

from .._options.options import Exhausted
from .._support.arrays import Array, ranges, rows_by_value, shuffled
from .._support.errors import DefragError, checked


class BlendShare(TypedDict):
    folder: Annotated[str, "Its path."]
    asked: Annotated[float, "The share of chunks asked for."]
    actual: Annotated[float, "The share that it gets."]
    chunks: Annotated[int, "How many it gives in an epoch."]
    passes: Annotated[float, "How many times all its chunks that is."]


class Blend:
    """When a corpus runs out: `stop` ends there, `repeat` starts it again until the last has run
    out, and `reweigh` goes on without it. Without weights, every chunk comes once."""

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float] | None, exhausted: str, seed: int
    ) -> None:
        checked("exhausted", exhausted, kind=str, choices=get_args(Exhausted))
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
            end = last_times.min() if exhausted == "stop" else last_times.max()
            self.counts = np.floor(end * self.weights - self._phases + 1 + 1e-6).astype(np.int64)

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
