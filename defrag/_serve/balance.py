"""Steps in which no rank waits: within a window of steps, chunks of like attention cost go together."""

from collections.abc import Callable

import numpy as np

from .._folder.reader import Shards
from .._options.options import Attention
from .._support.arrays import Array, offsets_of
from .attention import attention_spans

WINDOW = 64  # steps; more makes each more even, and moves chunks further
_GOLDEN = (5**0.5 - 1) / 2


def attention_costs(folder: Shards, attention: Attention, size: int) -> Array:
    """The sum of the squared span lengths in each sample of `size` tokens: first in every chunk's
    first sample, then in every chunk's second, and so on."""
    found = []
    for shard in folder.shards():
        # Count real tokens through the shard, and cut them where a span or a sample starts.
        in_chunk = np.minimum(np.arange(0, folder.chunk_size, size), shard.loads[:, None])
        starts = (offsets_of(shard.loads)[:-1, None] + in_chunk).ravel()
        cuts = np.union1d(starts, offsets_of(attention_spans(shard, attention)[0]))
        before = offsets_of(np.diff(cuts) ** 2)
        costs = np.diff(before[np.searchsorted(cuts, starts)], append=before[-1])
        found.append(costs.reshape(in_chunk.shape))
    return np.concatenate(found).T.astype(np.float32).ravel()


class Balancer:
    """Reorders `length` positions. It knows the size of a step, but not the ranks that share it."""

    def __init__(self, step: int, length: int) -> None:
        self._step, self._length = step, length
        self._held: tuple[tuple[int, int], Array] | None = None

    def source(self, epoch: int, position: int, costs: Callable[[int, int], Array]) -> int:
        """The position in the plain order to serve here. costs(first, stop) gives that order's costs."""
        first = position - position % (WINDOW * self._step)
        whole = self._length // self._step * self._step
        if position >= whole:  # a short last step stays as it is, so that dropping it is fair
            return position
        if self._held is None or self._held[0] != (epoch, first):
            window = costs(first, min(first + WINDOW * self._step, whole))
            steps = np.argsort(window, kind="stable").reshape(-1, self._step)
            # Multiples of the golden ratio spread evenly, so any run of steps has costly and cheap ones.
            turns = np.argsort((np.arange(len(steps)) + epoch + 0.5) * _GOLDEN % 1)
            self._held = (epoch, first), first + steps[turns].ravel()
        return int(self._held[1][position - first])
