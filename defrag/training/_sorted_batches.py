"""A batch sampler that puts examples of like length together."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from .._serve.order import sorted_batches
from .._support.errors import DefragError, checked_argument
from ._passes import Epoch
from ._ranks import Ranks, Share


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
        self._lengths, self._seed, self._epoch = np.array(lengths, np.int64), seed, Epoch()
        self._ranks = Ranks(rank, world_size)
        self._batch_size: int = checked_argument("batch_size", batch_size, kind=int, low=1)
        self._step_count(self._ranks.share())

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def __len__(self) -> int:
        share = self._ranks.share()
        return self._step_count(share) * len(share.ranks)

    def __iter__(self) -> Iterator[list[int]]:
        self._epoch.follow_accelerate()
        share, rng = self._ranks.share(), np.random.default_rng([self._seed, self._epoch.number])
        steps = sorted_batches(self._lengths, self._batch_size * share.world_size, rng)
        if len(steps) > self._step_count(share):  # too few are left to give each rank one
            steps[-2:] = [np.concatenate(steps[-2:])]
        return (step[rank :: share.world_size].tolist() for step in steps for rank in share.ranks)

    def _step_count(self, share: Share) -> int:
        count, ranks = len(self._lengths), share.world_size
        if count < ranks:
            raise DefragError(f"{count} examples are too few for {ranks} ranks")
        steps, rest = divmod(count, self._batch_size * ranks)
        return steps + 1 if rest >= ranks else steps
