"""A batch sampler that puts examples of like length together."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from .._serve.order import sorted_batches
from .._support.errors import DefragError, checked_argument
from ._stream import ranks


class LengthSortedSampler(Sampler[list[int]]):
    """Every example comes once an epoch, and all ranks take the same number of steps.

    So the last step's batches may be smaller, or by one larger, than `batch_size`.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._lengths, self._seed, self._epoch = np.array(lengths, np.int64), seed, 0
        self._rank, self._ranks = ranks(rank, world_size)
        size: int = checked_argument("batch_size", batch_size, kind=int, low=1)
        self._global_batch = self._ranks * size
        if len(self._lengths) < self._ranks:
            raise DefragError(f"{len(self._lengths)} examples are too few for {self._ranks} ranks")

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        steps, rest = divmod(len(self._lengths), self._global_batch)
        return steps + 1 if rest >= self._ranks else steps

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self._seed, self._epoch])
        steps = sorted_batches(self._lengths, self._global_batch, rng)
        if len(steps) > len(self):  # too few are left to give each rank one
            steps[-2:] = [np.concatenate(steps[-2:])]
        return (step[self._rank :: self._ranks].tolist() for step in steps)
