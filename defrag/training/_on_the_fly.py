"""Pack while training: raw records in, chunks out, one buffer at a time."""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from .._arrays import Array, ranges
from .._errors import DefragError
from .._files import digest_of
from .._plan.buffer import Buffer
from .._plan.in_memory import plan_in_memory
from .._plan.plan import chunk_starts
from .._read.inputs import as_paths, find_sources
from .._read.rows import LazyRows, Rows
from .._read.spool import record_rows, refuse_unless_records
from .._retriever import describe_settings, make_retriever, stored_fields
from .._settings import Settings
from .._tokenize.in_memory import buffer_of
from .._tokenize.load import load_tokenizer
from .._tokenize.records import refuse_cutting_examples
from ._samples import Sample, empty_sample, sample
from ._stream import Stream, worker

_BUFFER_DOCUMENTS = 16_384
_BUFFER_BYTES = 128 << 20  # of input, so that long documents cannot fill the memory
_ITEMS_PER_BLOCK = 256

# A buffer's first block among this worker's, its first row there, and the next chunk of the buffer.
Position = tuple[int, int, int]


class OnTheFlyStream(Stream):
    """A streaming dataset over files or any iterable. `inputs` and `options` are as for `pack`.

    DataLoader workers share the input out. Every rank plans the same buffers and takes its part of
    each batch, which keeps the ranks in step; with many ranks, run `pack` beforehand instead.
    """

    def __init__(
        self,
        inputs: Any,
        *,
        tokenizer: Any,
        chunk_size: int,
        batch_size: int,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        self._settings = settings = Settings.of(
            chunk_size, {"buffer_size": _BUFFER_DOCUMENTS, **options}
        )
        if settings.drop_last or (settings.embeddings or "").endswith(".npy"):
            raise DefragError("drop_last and a file of embeddings need `pack`")
        self._fields = stored_fields(settings, make_retriever(settings))
        self._tokenizer = load_tokenizer(tokenizer, settings)
        self._items, self._sources = inputs, []
        if as_paths(inputs) is None:
            refuse_unless_records(inputs)
        else:
            scratch = tempfile.mkdtemp(prefix="defrag-")
            weakref.finalize(self, _remove_if_owner, scratch, os.getpid())
            self._items = None
            self._sources = find_sources(inputs, settings, self._tokenizer, Path(scratch))
        self._used = False
        files = [source.fingerprint() for source in self._sources]
        super().__init__(
            batch_size,
            rank,
            world_size,
            digest_of([files, describe_settings(settings), self._tokenizer.identity()]),
        )

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def _start(self) -> Position:
        return 0, 0, 0

    def _batches(self, epoch: int, position: Position) -> Iterator[tuple[list[Sample], Position]]:
        chunks = self._chunks(epoch, position)
        while step := list(itertools.islice(chunks, self._global_batch)):
            batch = [make() | {"epoch": epoch} for make, _ in step[self._rank :: self._ranks]]
            pad_id = self._settings.padding(self._tokenizer.eos_id)
            has_targets = "targets" in step[0][0]()
            batch += [
                empty_sample(self._settings.chunk_size, pad_id, has_targets)
                for _ in range(self._batch_size - len(batch))
            ]
            yield batch, step[-1][1]

    def _chunks(
        self, epoch: int, position: Position
    ) -> Iterator[tuple["partial[Sample]", Position]]:
        """Each chunk, to be made only by the rank that takes it, and the position after it."""
        *start, skipped = position
        for (block, row), parts in self._buffers(epoch, *start):
            buffer, _ = buffer_of(parts, self._tokenizer, self._settings, self._fields)
            refuse_cutting_examples(buffer.targets is not None, self._settings)
            if len(buffer):
                seed = int(digest_of([self._settings.seed, epoch, worker(), block, row])[:8], 16)
                settings = replace(self._settings, seed=seed, buffer_size=None)
                plan = plan_in_memory(buffer, settings, 1, whole_input=False)
                starts = chunk_starts(plan)
                for chunk in range(skipped, len(starts) - 1):
                    yield (
                        partial(self._sample, buffer, plan[starts[chunk] : starts[chunk + 1]]),
                        (block, row, chunk + 1),
                    )
            skipped = 0

    def _sample(self, buffer: Buffer, spans: Array) -> Sample:
        real = buffer.gather(spans["doc"], spans["start"], spans["length"])
        tokens = np.full(self._settings.chunk_size, self._settings.padding(self._tokenizer.eos_id))
        tokens[: len(real)] = real
        targets = None
        if buffer.targets is not None:
            targets = np.pad(
                buffer.targets[ranges(buffer.starts[spans["doc"]], spans["length"])],
                (0, len(tokens) - len(real)),
            )
        return sample(tokens, spans["length"], spans["group"], targets)

    def _buffers(
        self, epoch: int, first_block: int, row: int
    ) -> Iterator[tuple[tuple[int, int], list[Rows]]]:
        """The records of each buffer, and where it starts."""
        most = self._settings.buffer_size or _BUFFER_DOCUMENTS
        parts: list[Rows] = []
        start, count, size = (first_block, row), 0, 0
        for number, read in itertools.islice(enumerate(self._blocks(epoch)), first_block, None):
            rows = read()
            while row < len(rows.lines):
                stop = min(row + most - count, len(rows.lines))
                parts.append(rows.take(range(row, stop)))
                size += rows.size * (stop - row) // len(rows.lines)
                count, row = count + stop - row, stop
                if count == most or size >= _BUFFER_BYTES:
                    yield start, parts
                    parts, start, count, size = [], (number, row), 0, 0
            row = 0
        if parts:
            yield start, parts

    def _blocks(self, epoch: int) -> Iterator[LazyRows]:
        """This worker's blocks of input."""
        number, workers = worker()
        if self._items is None:
            order = np.random.default_rng(self._settings.seed_for("files", epoch)).permutation(
                len(self._sources)
            )
            blocks = (read for i in order for read in self._sources[i].blocks())
            return itertools.islice(blocks, number, None, workers)
        if isinstance(self._items, Iterator) and (self._used or workers > 1):
            # Forked copies of a generator may share a file, and would each miss a part of it.
            cause = (
                "was used up in an earlier epoch" if self._used else "cannot be shared by workers"
            )
            raise DefragError(f"the input is an iterator, and {cause}")
        self._used = True
        if isinstance(self._items, IterableDataset):
            number, workers = 0, 1  # by torch's convention it gives each worker its own items
        return itertools.islice(
            _item_blocks(itertools.islice(self._items, self._settings.limit)), number, None, workers
        )


def _remove_if_owner(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not a forked worker
        shutil.rmtree(folder)


def _item_blocks(items: Iterator[Any]) -> Iterator[LazyRows]:
    first = 1
    while block := list(itertools.islice(items, _ITEMS_PER_BLOCK)):
        yield partial(record_rows, block, first)
        first += len(block)
