"""What a dataset and its DataLoader workers tell each other: the epoch, and where a pass starts."""

import json
from typing import Any

import numpy as np
import torch

from .._support.arrays import Array
from .._support.errors import checked_argument
from ._ranks import accelerate_callers, in_worker, worker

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
