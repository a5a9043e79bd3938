"""Steps in which no rank waits: within a window of steps, chunks of like attention cost go together."""

from collections.abc import Callable, Iterator

import numpy as np

from .._folder.reader import Shards
from .._options.options import ATTENTION, Attention
from .._support.arrays import Array, offsets_of, ranges
from .._support.errors import checked_argument
from .attention import attention_spans, default_attention

WINDOW = 64  # steps; more makes each more even, and moves chunks further
_GOLDEN = (5**0.5 - 1) / 2


def chosen_attention(folder: Shards, attention: Attention | bool | None) -> Attention:
    """True and None stand for the default."""
    if attention is None or isinstance(attention, bool):
        return default_attention(folder.layout["has_targets"])
    checked_argument("attention", attention, kind=str, choices=ATTENTION)
    return attention


def spans_by_shard(folder: Shards, attention: Attention) -> Iterator[tuple[Array, Array]]:
    """The lengths of each shard's attention spans, and their offsets by chunk."""
    return (attention_spans(shard, attention) for shard in folder.shards())


def attention_costs(folder: Shards, attention: Attention, size: int) -> Array:
    """The sum of the squared span lengths in each piece of `size` tokens: [piece of its chunk, chunk]."""
    found, pieces = [], folder.chunk_size // size
    for lengths, by_chunk in spans_by_shard(folder, attention):
        counts, before = np.diff(by_chunk), offsets_of(lengths)
        starts = before[:-1] - np.repeat(before[by_chunk[:-1]], counts)
        touched = (starts + lengths - 1) // size - starts // size + 1
        piece, span = ranges(starts // size, touched), np.repeat(np.arange(len(starts)), touched)
        inside = np.minimum((starts + lengths)[span], (piece + 1) * size) - np.maximum(
            starts[span], piece * size
        )
        places = np.repeat(np.arange(len(counts)), counts)[span] * pieces + piece
        found.append(np.bincount(places, inside**2, len(counts) * pieces).reshape(-1, pieces))
    return np.concatenate(found).T.astype(np.float32)


class Balancer:
    """Reorders `length` positions. It knows the size of a step, but not the ranks that share it."""

    def __init__(self, step: int, length: int) -> None:
        self._step, self._length = step, length
        self._held: tuple[tuple[int, int], Array] | None = None

    def source(self, epoch: int, position: int, costs: Callable[[int, int], Array]) -> int:
        """Whose chunk is served at this position. costs(first, stop) gives those of the plain order."""
        first = position - position % (WINDOW * self._step)
        whole = self._length // self._step * self._step
        if position >= whole:  # a short last step stays as it is, so that dropping it is fair
            return position
        if self._held is None or self._held[0] != (epoch, first):
            window = costs(first, min(first + WINDOW * self._step, whole))
            steps = np.argsort(window, kind="stable").reshape(-1, self._step)
            # Costly and cheap steps alternate alike in every window, so any run of steps has its share.
            turns = np.argsort((np.arange(len(steps)) + epoch + 0.5) * _GOLDEN % 1)
            self._held = (epoch, first), first + steps[turns].ravel()
        return int(self._held[1][position - first])
