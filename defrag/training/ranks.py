"""This module tells a dataset which rank and loader worker it is in, and lets those share state.

A rank is one training process, and a worker is one of the processes of that rank's DataLoader. The
rank is looked up each time that it is needed, because a dataset may be made before the process group,
and be handed to accelerate afterwards. Workers hold copies of the dataset, so the epoch and the point
at which to resume reach them through shared memory.
"""

import json
import os
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from defrag.batches.callers import find_calling_accelerate_loaders
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, check_argument

#: What a dataset's `state_dict` returns and its `load_state_dict` takes. It can be saved as JSON.
LoaderState = dict[str, Any]

#: Shared tables have this many rows: more than a machine has ranks, or a loader has workers.
MAX_PROCESSES = 128
# The shared memory that is set aside for the JSON of a saved state.
_MAX_STATE_BYTES = 1 << 20


class LoaderWorker(NamedTuple):
    """One of the workers of a DataLoader."""

    number: int
    worker_count: int


def get_worker() -> LoaderWorker:
    """Return the DataLoader worker that this process is. The main process counts as worker 0 of 1."""
    info = get_worker_info()
    if info is None:
        return LoaderWorker(0, 1)
    return LoaderWorker(info.id, info.num_workers)


def in_worker() -> bool:
    """Return whether this process is a DataLoader worker."""
    return get_worker_info() is not None


def has_process_group() -> bool:
    """Return whether torch.distributed has been started."""
    return dist.is_available() and dist.is_initialized()


def agree_on_value(key: str, value: str) -> str:
    """Offer a `value` for `key`, and return the value of whichever rank offered one first.

    The process group's store keeps that value, so no rank has to wait for another.
    """
    store = dist.distributed_c10d._get_default_store()
    if in_worker():  # A forked process must not share its parent's connection.
        if not hasattr(store, "clone"):
            raise DefragError(
                "With this version of torch, a loader worker cannot compare its input with that "
                "of the other ranks. Call set_epoch once the process group has started, before "
                "you iterate."
            )
        store = store.clone()
    return str(store.compare_set(key, "", value).decode())


class RankShare(NamedTuple):
    """The part of each global batch that this process serves."""

    rank: int
    world_size: int
    #: Whether the loader hands batches out to the ranks itself, and so must be given those of all.
    serves_all_ranks: bool = False

    @property
    def served_ranks(self) -> range:
        """The ranks whose batches this process yields."""
        if self.serves_all_ranks:
            return range(self.world_size)
        return range(self.rank, self.rank + 1)

    def list_sample_indices(self, batch_size: int) -> list[int]:
        """Return the indices in a global batch of the samples to yield, one rank's after another's.

        Rank r takes the samples r, r + world_size, r + 2 * world_size, and so on.
        """
        indices: list[int] = []
        for rank in self.served_ranks:
            indices.extend(range(rank, batch_size * self.world_size, self.world_size))
        return indices


class RankResolver:
    """The source of a dataset's rank: the user's arguments, else the process group, else the launcher."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None):
            raise DefragError(
                "Only one of rank and world_size was given. Pass both rank and world_size, or "
                "neither."
            )
        self._explicit_share: RankShare | None = None
        if world_size is not None:
            size = check_argument("world_size", world_size, kind=int, low=1)
            number = check_argument("rank", rank, kind=int, low=0, high=size - 1)
            self._explicit_share = RankShare(number, size)
        # After unpickling, these hold the sender's share and the id of the process that received it.
        self._parent_share: RankShare | None = None
        self._unpickled_in: int | None = None

    def __getstate__(self) -> tuple[RankShare | None, RankShare]:
        """Send the current share along, because a spawned worker has no process group to ask."""
        return self._explicit_share, self.resolve()

    def __setstate__(self, state: tuple[RankShare | None, RankShare]) -> None:
        self._explicit_share, self._parent_share = state
        # A process that is forked from this one has another id, and so looks its rank up anew.
        self._unpickled_in = os.getpid()

    def find_configured_share(self) -> RankShare | None:
        """Return the rank and world size that this process was given, or None if it has none yet."""
        if in_worker() and self._unpickled_in == os.getpid():
            return self._parent_share
        if self._explicit_share is not None:
            return self._explicit_share
        if has_process_group():
            return RankShare(dist.get_rank(), dist.get_world_size())
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return RankShare(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        return None

    def resolve(self) -> RankShare:
        """Return what this process must serve now, allowing for a calling loader of accelerate."""
        share = self.find_configured_share() or RankShare(rank=0, world_size=1)
        for loader in find_calling_accelerate_loaders():
            # A dispatcher has the count in its `state`, and the wrappers that shard have their own.
            wrapper_count = loader.get("num_processes", 1)
            process_count = getattr(loader.get("state"), "num_processes", wrapper_count)
            if process_count > 1:
                # With split_batches, accelerate cuts each batch up, so one batch is a global one.
                world_size = 1 if loader["split_batches"] else process_count
                return RankShare(share.rank, world_size, serves_all_ranks=True)
            if loader.get("torch_device_mesh") and self._explicit_share is None:
                # One model is spread over all ranks, so they all need the same batches.
                return RankShare(share.rank, world_size=1, serves_all_ranks=True)
        return share


class SharedArray:
    """An int64 array in shared memory, whose changes reach loader workers, even persistent ones.

    A copy that is made with `copy.deepcopy` or plain `pickle` gets shared memory of its own.
    """

    def __init__(self, *shape: int) -> None:
        self._move_to_shared_memory(torch.zeros(shape, dtype=torch.int64))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._move_to_shared_memory(state["_tensor"])

    def _move_to_shared_memory(self, tensor: Any) -> None:
        self._tensor: torch.Tensor = tensor.share_memory_()

    @property
    def values(self) -> Array:
        """A writable view of the shared memory."""
        return self._tensor.numpy()


class SharedEpoch:
    """A dataset's current epoch, which its loader workers see change."""

    def __init__(self) -> None:
        self._number_and_was_set = SharedArray(2)
        self._last_accelerate_epoch: int | None = None
        #: Whether the epoch has been set since this process last began to iterate.
        self.is_newly_set = False

    @property
    def number(self) -> int:
        return int(self._number_and_was_set.values[0])

    @property
    def was_set(self) -> bool:
        """Whether the epoch was ever set, and is not just 0 by default."""
        return bool(self._number_and_was_set.values[1])

    def set(self, number: int) -> None:
        number = check_argument("epoch", number, kind=int, low=0)
        self._number_and_was_set.values[:] = (number, 1)
        self.is_newly_set = True

    def follow_accelerate(self) -> None:
        """Take over the epoch of a calling accelerate loader, unless the user has just set one."""
        if in_worker():
            return
        for loader in find_calling_accelerate_loaders():
            if "iteration" not in loader or loader["iteration"] == self._last_accelerate_epoch:
                continue
            if not self.is_newly_set:
                self.set(loader["iteration"])
            self._last_accelerate_epoch = loader["iteration"]
            self.is_newly_set = False


class ResumeRequest:
    """A step or a saved state from which the next pass over a stream starts, and only that pass.

    It lies in shared memory, because that pass may be made by loader workers.
    """

    def __init__(self) -> None:
        self._step = SharedArray(1)
        self._state_json = SharedArray(_MAX_STATE_BYTES // 8)
        # This has a flag for each rank and worker. Ranks that were forked from one process share it.
        self._is_consumed = SharedArray(MAX_PROCESSES, MAX_PROCESSES)

    def submit(self, rank: int, step: int = 0, state: LoaderState | None = None) -> None:
        """Ask that this rank's next pass start at `step`, or else from a saved `state`."""
        padded_json = json.dumps(state).encode().ljust(_MAX_STATE_BYTES, b"\0")
        self._step.values[0] = step
        self._state_json.values[:] = np.frombuffer(padded_json, np.int64)
        self._is_consumed.values[rank % MAX_PROCESSES] = False

    def clear_step(self) -> None:
        """Forget a requested step. A requested state stays, since it names its own epoch."""
        self._step.values[0] = 0

    def peek(self, rank: int) -> tuple[int, LoaderState | None]:
        """Return the step and the state that this worker is still to start from, or (0, None)."""
        if self._is_consumed.values[rank % MAX_PROCESSES, get_worker().number]:
            return 0, None
        state_json = self._state_json.values.tobytes().rstrip(b"\0")
        return int(self._step.values[0]), json.loads(state_json or "null")

    def consume(self, rank: int) -> None:
        """Mark the request as carried out by this worker.

        Together, the workers mark the whole row, so that a later pass with more workers starts afresh.
        """
        worker = get_worker()
        self._is_consumed.values[rank % MAX_PROCESSES, worker.number :: worker.worker_count] = True
