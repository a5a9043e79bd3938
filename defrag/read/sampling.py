"""Thin the sources of a run to a sample, for the dry run.

The sample is stratified. Each input is a stratum, and so is each part of one that the caller tells
apart. A stratum gives evenly spaced files, and a large file gives evenly spaced blocks. Every chosen
source has a weight, with which sums over the sample become estimates for the whole input.

Nothing is random, and inputs that are small enough are not thinned at all.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from defrag.read.records import BLOCK_BYTES, LazyBlock, RecordBlock
from defrag.read.sources import (
    MIN_FILE_COST_BYTES,
    Source,
    SourceWrapper,
    bundle_small_files,
    is_small_file,
    unbundle,
)
from defrag.support.arrays import Array, lengths_to_offsets

T = TypeVar("T")

#: About this many blocks are read from all strata together, and at least so many from each.
_SAMPLED_BLOCKS = 8
_LEAST_BLOCKS_PER_STRATUM = 2
#: If many strata give more blocks than this, only every nth record of a block is kept.
_MOST_BLOCKS_TOKENIZED = 32
#: A stream must decode the blocks that it skips, so its sampled blocks are at most so far apart.
_MAX_STREAM_STRIDE = 3


class SampledSource(SourceWrapper):
    """A source that gives at most `block_count` of another's blocks, and every nth record of each."""

    def __init__(self, source: Source, block_count: int, record_stride: int) -> None:
        super().__init__(source)
        self._block_count = block_count
        self._record_stride = record_stride
        #: Whether some records were left out. For a stream, that is only known once it is read.
        self.is_thinned = record_stride > 1

    def max_readers(self) -> int:
        return 1

    def blocks(self) -> Iterator[LazyBlock]:
        parts = self._space_evenly(self.source.parts(), self._block_count)
        for part in parts:
            for read in self._choose_blocks(part, len(parts)):
                yield read if self._record_stride == 1 else partial(self._read_thinned, read)

    def _choose_blocks(self, part: Source, part_count: int) -> Iterator[LazyBlock]:
        wanted = math.ceil(self._block_count / part_count)
        can_skip_at_no_cost = part.max_readers() > 1
        if can_skip_at_no_cost:
            yield from self._space_evenly(list(part.blocks()), wanted)
            return
        stride = min(max(self.size // BLOCK_BYTES // self._block_count, 1), _MAX_STREAM_STRIDE)
        for number, read in enumerate(part.blocks()):
            if number % stride == 0 and number < wanted * stride:
                yield read
                continue
            self.is_thinned = True
            if number >= (wanted - 1) * stride:
                return

    def _space_evenly(self, items: Sequence[T], count: int) -> Sequence[T]:
        """Return the middle item of each of `count` equal stretches, or all if there are no more."""
        if len(items) <= count:
            return items
        self.is_thinned = True
        return [items[(2 * stretch + 1) * len(items) // (2 * count)] for stretch in range(count)]

    def _read_thinned(self, read: LazyBlock) -> RecordBlock:
        block = read()
        rows = range(0, len(block.lines), self._record_stride)
        input_bytes = round(block.input_bytes * len(rows) / max(len(block.lines), 1))
        return replace(block.take(rows), input_bytes=input_bytes)


class Sample:
    """A sample of a run's sources, and how it relates to the whole.

    Attributes:
        sources: The sources to read in place of the run's own, bundled in the same way.
        input_numbers: For each of their entries, the input that the user named it by.
    """

    def __init__(
        self, sources: Sequence[Source], part_of: Callable[[str], Hashable] | None
    ) -> None:
        """Within an input, `part_of` may tell strata apart by the names of the sources."""
        members = [member for source in sources for member in unbundle(source)]
        strata: dict[Hashable, list[int]] = defaultdict(list)
        self._bytes_by_input = Counter[int]()
        for number, source in enumerate(members):
            strata[source.input_number, part_of and part_of(source.name)].append(number)
            self._bytes_by_input[source.input_number] += source.size
        chosen = _choose_sample(members, strata.values())
        self._skips_sources = len(chosen) < len(members)
        self._chosen = chosen
        self.sources = bundle_small_files([source for source, _ in chosen])

        # A packed folder has several entries, and each file of a bundle has one.
        self._entry_counts = [
            len(source.entries()) if isinstance(source, SampledSource) else 1
            for source, _ in chosen
        ]
        input_numbers = [source.input_number for source, _ in chosen]
        self.input_numbers = np.repeat(input_numbers, self._entry_counts)

    def is_thinned(self) -> bool:
        """Return, once the sources have been read, whether any record was left out."""
        return self._skips_sources or any(_is_thinned(source) for source, _ in self._chosen)

    def weigh(self, bytes_by_first_entry: Mapping[int, int]) -> "Weights":
        """Return the weights, given how many stored bytes were read from each of the `sources`."""
        first_entries = lengths_to_offsets(self._entry_counts)[:-1].tolist()
        weights = []
        bytes_read_by_input = Counter[int]()
        for (source, weight), first_entry in zip(self._chosen, first_entries, strict=True):
            bytes_read = source.size
            if _is_thinned(source) and 0 < bytes_by_first_entry.get(first_entry, 0) < source.size:
                bytes_read = bytes_by_first_entry[first_entry]
                weight *= source.size / bytes_read
            weights.append(weight)
            bytes_read_by_input[source.input_number] += bytes_read
        shares_read = {
            number: bytes_read_by_input[number] / size
            for number, size in self._bytes_by_input.items()
            if size > 0
        }
        return Weights(np.repeat(weights, self._entry_counts), shares_read)


class Weights(NamedTuple):
    """How much of the whole a sample turned out to be."""

    #: For each entry of the sample's sources, how many records one of its records stands for.
    by_entry: Array
    #: The share of its bytes that was read, by the number of each input that has any.
    shares_read: dict[int, float]


def _is_thinned(source: Source) -> bool:
    return isinstance(source, SampledSource) and source.is_thinned


def _choose_sample(
    sources: Sequence[Source], strata: Iterable[list[int]]
) -> list[tuple[Source, float]]:
    """Return some sources of each stratum, in order, each with how many of its size it stands for."""
    sizes = np.array([max(source.size, 1) for source in sources], float)
    costs = sizes.clip(min=MIN_FILE_COST_BYTES)
    overall_rate = _SAMPLED_BLOCKS * BLOCK_BYTES / costs.sum()
    rates = np.zeros(len(sources))
    weights = np.zeros(len(sources))
    for numbers in strata:
        least_rate = _LEAST_BLOCKS_PER_STRATUM * BLOCK_BYTES / costs[numbers].sum()
        rates[numbers] = max(overall_rate, least_rate)
        # A source gives at least one block, so a small one is read less often, but then whole.
        chances = rates[numbers] * np.maximum(sizes[numbers] / BLOCK_BYTES, 1)
        weights[numbers] = _choose_sources(sizes[numbers], chances)

    chosen = np.flatnonzero(weights).tolist()
    block_counts = np.ceil(rates * sizes / BLOCK_BYTES)
    blocks_read = np.minimum(block_counts, sizes / BLOCK_BYTES)[chosen].sum()
    record_stride = math.ceil(blocks_read / _MOST_BLOCKS_TOKENIZED)
    sample = []
    for number in chosen:
        source = sources[number]
        if record_stride > 1 or not is_small_file(source):
            source = SampledSource(source, int(block_counts[number]), record_stride)
        sample.append((source, float(weights[number])))
    return sample


def _choose_sources(sizes: Array, chances: Array) -> Array:
    """Choose sources by systematic sampling, and return their weights, or 0 if they are not chosen.

    A source with a chance of 1 or more stands for itself. The weights of the others make up for
    exactly the bytes of those that are not chosen.
    """
    weights = np.ones(len(sizes))
    uncertain = np.flatnonzero(chances < 1)
    if len(uncertain) == 0:
        return weights
    running_chances = np.cumsum(chances[uncertain])
    count = math.ceil(running_chances[-1])
    points = (np.arange(count) + 0.5) * running_chances[-1] / count
    chosen = uncertain[np.unique(running_chances.searchsorted(points))]
    if len(chosen) < len(uncertain):
        weights[uncertain] = 0
        weights[chosen] = 1 / chances[chosen]
        weights[chosen] *= sizes[uncertain].sum() / (sizes[chosen] @ weights[chosen])
    return weights
