"""Which part of each step this process serves. It is looked up when needed, since a dataset may be
made before the process group, and be handed to accelerate afterwards.

What a dataset and its DataLoader workers tell each other: the epoch, and where a pass starts.
"""

import inspect
import json
import os
import traceback
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from defrag.support.arrays import Array
from defrag.support.errors import DefragError, checked_argument


class Share(NamedTuple):
    rank: int
    world_size: int
    #: Whether the loader deals batches to the ranks itself, and so must be given those of all.
    is_dealt: bool = False

    @property
    def ranks(self) -> range:
        return range(self.world_size) if self.is_dealt else range(self.rank, self.rank + 1)

    def places(self, batch_size: int) -> list[int]:
        """Within a global batch, of which rank r takes every world_size-th sample from r."""
        return [rank + i * self.world_size for rank in self.ranks for i in range(batch_size)]


class Ranks:
    """As given, or else as the process group has them, or else the launcher."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None):
            raise DefragError("give both rank and world_size, or neither")
        self._given: Share | None = None
        self._inherited: dict[int, Share] = {}
        if world_size is not None:
            size = checked_argument("world_size", world_size, kind=int, low=1)
            self._given = Share(
                checked_argument("rank", rank, kind=int, low=0, high=size - 1), size
            )

    def __getstate__(self) -> tuple[Share | None, Share]:
        return self._given, self.share()

    def __setstate__(self, state: tuple[Share | None, Share]) -> None:
        # A spawned worker has no process group. A process forked from this one must look anew.
        self._given, self._inherited = state[0], {os.getpid(): state[1]}

    def known(self) -> Share | None:
        if in_worker() and os.getpid() in self._inherited:
            return self._inherited[os.getpid()]
        if self._given is None and has_group():
            return Share(dist.get_rank(), dist.get_world_size())
        if self._given is None and {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            return Share(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        return self._given

    def share(self) -> Share:
        own = self.known() or Share(0, 1)
        for caller in accelerate_callers():
            # A dispatcher has its count in `state`, and the wrappers that shard have their own.
            if getattr(caller.get("state"), "num_processes", caller.get("num_processes", 1)) > 1:
                count = caller.get("num_processes") or caller["state"].num_processes
                return Share(own.rank, 1 if caller["split_batches"] else count, is_dealt=True)
            if caller.get("torch_device_mesh") and self._given is None:  # one model on all ranks
                return Share(own.rank, 1, is_dealt=True)
        return own


def accelerate_callers() -> list[dict[str, Any]]:
    """The attributes of the loaders and wrappers of accelerate that this call comes through.

    accelerate, and so Trainer, tells a dataset neither that it shares its samples among the ranks
    nor, on several ranks, the epoch. The stack shows both, also in a worker that was forked there.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = (f.f_locals for f in frames if f.f_globals.get("__name__") == "accelerate.data_loader")
    return [vars(names["self"]) for names in inside if "self" in names]


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def first_given(key: str, value: str) -> str:
    """The value of whichever rank came first. The group's store keeps it, so that none waits."""
    store = dist.distributed_c10d._get_default_store()
    if in_worker():  # a forked process must not share its parent's connection
        if not hasattr(store, "clone"):
            raise DefragError("with this torch, call set_epoch once the process group has started")
        store = store.clone()
    return str(store.compare_set(key, "", value).decode())


def in_worker() -> bool:
    return get_worker_info() is not None


def worker() -> tuple[int, int]:
    """This DataLoader worker's number, and how many there are."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


State = dict[str, Any]
SLOTS = 128  # more than a machine has ranks, or a loader workers
_STATE_BYTES = 1 << 20


class Shared:
    """Numbers that loader workers see change, also persistent ones. A copy has its own."""

    def __init__(self, *shape: int) -> None:
        self.__setstate__({"_tensor": torch.zeros(shape, dtype=torch.int64)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._tensor: torch.Tensor = state["_tensor"].share_memory_()

    @property
    def values(self) -> Array:
        return self._tensor.numpy()


class Epoch:
    def __init__(self) -> None:
        self._shared = Shared(2)  # its number, and whether that was ever set
        self._followed: int | None = None
        #: Whether it has been set since this process last began to iterate.
        self.is_new = False

    def set(self, number: int) -> None:
        self._shared.values[:] = checked_argument("epoch", number, kind=int, low=0), True
        self.is_new = True

    def follow_accelerate(self) -> None:
        """Take the epoch of the loader that is calling, unless the user sets it."""
        for caller in [] if in_worker() else accelerate_callers():
            if "iteration" in caller and (number := caller["iteration"]) != self._followed:
                if not self.is_new:
                    self.set(number)
                self._followed, self.is_new = number, False

    @property
    def number(self) -> int:
        return int(self._shared.values[0])

    @property
    def was_set(self) -> bool:
        return bool(self._shared.values[1])


class Resumption:
    """A step or a saved state at which one pass starts, whichever processes make that pass."""

    def __init__(self) -> None:
        self.step, self._state = Shared(1), Shared(_STATE_BYTES // 8)
        # By rank too, since ranks that were forked from one process share this memory.
        self._is_used = Shared(SLOTS, SLOTS)

    def ask(self, rank: int, step: int = 0, state: State | None = None) -> None:
        text = json.dumps(state).encode().ljust(_STATE_BYTES, b"\0")
        self.step.values[0], self._state.values[:] = step, np.frombuffer(text, np.int64)
        self._is_used.values[rank % SLOTS] = False

    def pending(self, rank: int) -> tuple[int, State | None]:
        if self._is_used.values[rank % SLOTS, worker()[0]]:
            return 0, None
        text = self._state.values.tobytes().rstrip(b"\0")
        return int(self.step.values[0]), json.loads(text or "null")

    def use(self, rank: int) -> None:
        number, workers = worker()
        self._is_used.values[rank % SLOTS, number::workers] = True
