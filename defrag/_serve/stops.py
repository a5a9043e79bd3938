"""Where attention stops in some rows, the window that adds stops, and what models are told of them."""

from dataclasses import dataclass, replace

import numpy as np

from .._support.arrays import Array, changes, offsets_of
from .._support.errors import DefragError


@dataclass(frozen=True)
class Stops:
    #: The distances between the places where attention stops. They cover all rows, with padding.
    lengths: Array
    shape: tuple[int, ...]
    #: Each token's place in its chunk, if that is not its place in the row. The tokens of an aligned
    #: block all have the place of the first, so that no window ends among them.
    offsets: Array | None = None

    @classmethod
    def of_positions(cls, positions: Array, offsets: Array | None) -> "Stops":
        starts = np.flatnonzero(positions == 0)
        lengths = np.concatenate([starts[1:], [positions.size]]) - starts
        return cls(lengths, positions.shape, offsets)

    def windowed(self, window: int | None) -> "Stops":
        """With a further stop at each multiple of `window` from a chunk's start."""
        if window is None:
            return self
        if self.offsets is None:
            rows, width = self.shape
            cuts = np.arange(rows)[:, None] * width + np.arange(0, width, window)
        else:
            cuts = np.flatnonzero(changes(self.offsets.ravel() // window))
        stops = np.sort(np.concatenate([self.lengths.cumsum(), cuts.ravel()]))
        lengths = stops[1:] - stops[:-1]
        return replace(self, lengths=lengths[lengths > 0])

    def positions(self) -> Array:
        starts = offsets_of(self.lengths)[:-1] % self.shape[1]
        found = starts.repeat(self.lengths).reshape(self.shape)
        return np.asarray(np.subtract(np.arange(self.shape[1]), found, out=found))

    def span_numbers(self) -> Array:
        """Each token's span, counted from its row's start."""
        rows = offsets_of(self.lengths)[:-1] // self.shape[1]
        numbers = np.arange(len(rows)) - rows.searchsorted(rows)
        return np.asarray(numbers.astype(np.int32).repeat(self.lengths).reshape(self.shape))

    def cu_seqlens(self, max_spans: int | None) -> Array:
        """From 0, with empty spans added so that there are `max_spans`."""
        stops = offsets_of(self.lengths).astype(np.int32)
        if max_spans is None:
            return stops
        refuse_too_many(len(stops) - 1, max_spans)
        return np.pad(stops, (0, max_spans + 1 - len(stops)), "edge")

    def by_chunk(self, loads: Array) -> list[Array]:
        """The lengths in each chunk, of which so many tokens, from its start, belong to spans."""
        rows, width = self.shape
        starts = np.arange(rows) * width if rows > 1 else offsets_of(loads)[:-1]
        ends = offsets_of(self.lengths).searchsorted([starts, starts + loads])
        return [self.lengths[first:stop] for first, stop in ends.T]


def refuse_too_many(spans: int, max_spans: int | None) -> None:
    if max_spans is not None and spans > max_spans:
        problem = f"there are {spans} attention spans, but max_spans is {max_spans}"
        raise DefragError(f"{problem}; padding and each cut of a window count too")
