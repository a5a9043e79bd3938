"""What the datasets share: epochs, each rank's part of a step, and resumable state."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from .._support.errors import DefragError, checked_argument, log
from ._samples import Sample


class Epoch:
    """Kept in shared memory, so that persistent DataLoader workers see it change."""

    def __init__(self) -> None:
        self._shared = torch.zeros(2, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        #: Whether it has been set since this process last began to iterate.
        self.is_new = False

    def set(self, number: int, step: int = 0) -> None:
        self._shared[0] = checked_argument("epoch", number, kind=int, low=0)
        self._shared[1] = checked_argument("step", step, kind=int, low=0)
        self.is_new = True

    @property
    def number(self) -> int:
        return int(self._shared[0])

    @property
    def first_step(self) -> int:
        return int(self._shared[1])


class Stream(IterableDataset[Sample]):
    """Each step has one global batch, of which rank r takes every world_size-th sample from r.

    A worker yields whole batches, and its state names the next. Nothing in it depends on the rank,
    so any rank's state resumes any number of ranks at the same global batch size.
    """

    #: A digest of the data and the settings, which a saved state must share.
    _identity: str

    def __init__(self, batch_size: int, rank: int | None, world_size: int | None) -> None:
        self._rank, self._ranks = ranks(rank, world_size)
        self._batch_size: int = checked_argument("batch_size", batch_size, kind=int, low=1)
        self._global_batch = self._batch_size * self._ranks
        self._epoch = Epoch()
        self._state: dict[str, Any] | None = None
        self._resuming = False

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def state_dict(self) -> dict[str, Any]:
        state = self._state or self._fresh_state()
        if state["taken"]:
            advice = f"the loader's batch_size must be {self._batch_size}"
            raise DefragError(f"state is saved between batches: {advice}")
        return dict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fresh = self._fresh_state()
        names = "data or settings", "global batch size", "number of loader workers"
        for key, what in zip(("data", "global_batch", "workers"), names, strict=True):
            if state.get(key) != fresh[key]:
                values = f"{state.get(key)}, not {fresh[key]}"
                raise DefragError(f"this state was saved with another {what}: {values}")
        self._state, self._resuming = dict(state), True

    def __iter__(self) -> Iterator[Sample]:
        # Not a generator itself: the state must be settled before the first sample is asked for.
        state = self._state if self._resuming and self._state else self._fresh_state()
        asked, saved = self._epoch.number, state["epoch"]
        if self._epoch.is_new and asked > saved:
            log.warning(f"set_epoch({asked}) takes the place of a saved state from epoch {saved}")
            state = self._fresh_state()
        self._state, self._resuming, self._epoch.is_new = state, False, False
        return self._samples(state)

    def _samples(self, state: dict[str, Any]) -> Iterator[Sample]:
        for batch, after in self._batches(state["epoch"], state["position"]):
            for sample in batch:
                state["taken"] = (state["taken"] + 1) % self._batch_size
                if not state["taken"]:
                    state["position"] = after
                yield sample

    def _fresh_state(self) -> dict[str, Any]:
        return {
            "data": self._identity,
            "global_batch": self._global_batch,
            "workers": worker()[1],
            "epoch": self._epoch.number,
            "position": self._start(),
            "taken": 0,
        }

    def _start(self) -> Any:
        """This worker's position at the start of an epoch."""
        raise NotImplementedError

    def _batches(self, epoch: int, position: Any) -> Iterator[tuple[list[Sample], Any]]:
        """This rank's batches from `position` on, each with the position after it."""
        raise NotImplementedError


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """As given, or else as torch.distributed has them."""
    if (rank is None) != (world_size is None):
        raise DefragError("give both rank and world_size, or neither")
    if rank is None or world_size is None:
        joined = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
    world_size = checked_argument("world_size", world_size, kind=int, low=1)
    return checked_argument("rank", rank, kind=int, low=0, high=world_size - 1), world_size


def worker() -> tuple[int, int]:
    """This DataLoader worker's number, and how many there are."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
