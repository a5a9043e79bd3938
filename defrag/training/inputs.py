"""This module reads the raw records that are packed during training.

`BufferReader` shares an `OnTheFlyStream`'s input out among loader workers, and cuts it into buffers.
The input is either files or an `IterableInput`, which wraps a user's iterable and checks that each of
its items comes just once. `JsonlRecords` gives random access to JSONL files, for a dataset of one's own.
"""

import codecs
import copy
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch.utils.data import IterableDataset

from defrag.options import StrPath
from defrag.read.files import InputFile
from defrag.read.json_files import parse_json
from defrag.read.records import (
    BadRecord,
    LazyBlock,
    RecordBlock,
    check_no_absent_fields,
    find_absent_fields,
)
from defrag.read.sources import Source
from defrag.read.spool import (
    check_is_record_iterable,
    is_hugging_face_dataset,
    make_block_from_items,
)
from defrag.settings import Settings
from defrag.support.arrays import Array, lengths_to_offsets, make_rng
from defrag.support.errors import DefragError, log
from defrag.support.files import compute_digest, load_array, open_atomic
from defrag.training.positions import StreamPosition, compute_records_digest
from defrag.training.ranks import MAX_PROCESSES, SharedArray, SharedEpoch, get_worker, in_worker
from retrievers import values
from retrievers.kernels import get_cache_folder

#: A larger buffer finds more related documents, but takes more memory, and longer to plan.
DEFAULT_BUFFER_RECORDS = 16_384
# A buffer is also full at this many bytes of input, so that long documents cannot fill the memory.
_MAX_BUFFER_BYTES = 128 << 20
_ITEMS_PER_BLOCK = 256
# An input without a length must give each required field a value within this many blocks.
_BLOCKS_SEARCHED_FOR_FIELDS = 64
# The size of a typical block is judged by this many blocks from the input's start.
_BLOCKS_SAMPLED_FOR_SIZE = 4
# The warning about split keep-together sets remembers this many sets, which bounds its memory.
_MAX_SETS_REMEMBERED = 1 << 19


@dataclass
class RecordBuffer:
    """The records that are planned together, before they are tokenized."""

    #: The buffer starts in this one of the blocks that the worker reads, at this row.
    first_block: int
    first_row: int
    #: The records, with a part for each run that was taken from a block.
    parts: list[RecordBlock] = field(default_factory=list)
    record_count: int = 0
    byte_count: int = 0
    #: The key of the last record's keep-together set, if it has one.
    last_set: str | None = None


class WarningLog:
    """A log that gives each distinct warning only once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("%s", message)


class BufferReader:
    """A stream's input, cut into the buffers of records that this loader worker packs.

    Args:
        settings: The stream's settings.
        sources: The input's files. There are none if it is an iterable.
        iterable: The input, if it is not files.
        epoch: The stream's epoch, which tells whether the user has ever set one.
        workers_take_whole_buffers: Let every worker read all blocks, and take turns by buffers.
            Otherwise, the workers take turns by blocks, and each fills buffers from its own.
    """

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[Source],
        iterable: "IterableInput | None",
        epoch: SharedEpoch,
        *,
        workers_take_whole_buffers: bool,
    ) -> None:
        self._seed = settings.options["seed"]
        self._max_records = settings.options["buffer_size"] or DEFAULT_BUFFER_RECORDS
        self._keep_together_field = settings.options["keep_together"]
        self._sources = sources
        self._iterable = iterable
        self._epoch = epoch
        self._workers_take_whole_buffers = workers_take_whole_buffers
        self._warnings = WarningLog()

    def read_buffers(
        self, epoch: int, resume_at: StreamPosition | None = None
    ) -> Iterator[RecordBuffer]:
        """Return this worker's buffers of an epoch: all of them, or those from a saved position on."""
        start = resume_at or StreamPosition()
        buffers = self._cut_into_buffers(epoch, start.block, start.row)
        if self._keep_together_field:
            buffers = self._warn_of_split_sets(buffers)
        if not self._workers_take_whole_buffers:
            return buffers
        worker = get_worker()
        # A saved position already lies at one of this worker's own buffers.
        first_turn = worker.number if resume_at is None else 0
        return itertools.islice(buffers, first_turn, None, worker.worker_count)

    def read_blocks(self, epoch: int) -> Iterator[LazyBlock]:
        """Return the blocks that this worker reads in an epoch, each as a function that reads it."""
        if self._iterable is None:
            blocks = self._list_file_blocks(epoch)
        else:
            # Unless the user has set the stream's epoch, the input keeps whichever epoch it has.
            passes_epoch_on = epoch > 0 or self._epoch.was_set
            blocks = self._iterable.read_blocks(epoch if passes_epoch_on else None)
            if self._iterable.splits_among_workers:
                return blocks
        if self._workers_take_whole_buffers:
            return blocks
        worker = get_worker()
        return itertools.islice(blocks, worker.number, None, worker.worker_count)

    def estimate_records_through(self, epoch: int, position: StreamPosition) -> int:
        """Estimate how many records lie between the epoch's start and the end of a position's buffer."""
        records_per_block = _ITEMS_PER_BLOCK
        if self._iterable is None:
            first_blocks = itertools.islice(self.read_blocks(epoch), _BLOCKS_SAMPLED_FOR_SIZE)
            block_sizes = [len(read_block().lines) for read_block in first_blocks]
            records_per_block = max(block_sizes, default=_ITEMS_PER_BLOCK)
        return position.block * records_per_block + position.row + self._max_records

    def _list_file_blocks(self, epoch: int) -> Iterator[LazyBlock]:
        """Return the blocks of all input files, with the files in this epoch's random order."""
        order = make_rng(self._seed, "files", epoch).permutation(len(self._sources))
        if self._keep_together_field:  # A set may go on in the next file, so keep their order.
            order.sort()
        return itertools.chain.from_iterable(self._sources[number].blocks() for number in order)

    def _cut_into_buffers(
        self, epoch: int, first_block: int, first_row: int
    ) -> Iterator[RecordBuffer]:
        """Yield consecutive buffers, starting at this row of this block.

        A buffer ends when it is full, unless it must grow to finish a keep-together set.
        """
        buffer = RecordBuffer(first_block, first_row)
        row = first_row
        numbered_blocks = itertools.islice(enumerate(self.read_blocks(epoch)), first_block, None)
        for block_number, read_block in numbered_blocks:
            block = read_block()
            set_keys = self._read_set_keys(block)
            row_count = len(block.lines)
            while row < row_count:
                stop = self._find_end_of_run(buffer, set_keys, row)
                took_records = stop > row
                if took_records:
                    buffer.parts.append(block.take(range(row, stop)))
                    buffer.record_count += stop - row
                    buffer.byte_count += block.size * (stop - row) // row_count
                    buffer.last_set = set_keys[stop - 1]
                row = stop
                set_may_go_on = took_records and bool(buffer.last_set)
                if self._is_full(buffer) and not set_may_go_on:
                    yield buffer
                    buffer = RecordBuffer(block_number, row)
            row = 0
        if buffer.parts:
            yield buffer

    def _is_full(self, buffer: RecordBuffer) -> bool:
        return buffer.record_count >= self._max_records or buffer.byte_count >= _MAX_BUFFER_BYTES

    def _find_end_of_run(self, buffer: RecordBuffer, set_keys: list[str | None], row: int) -> int:
        """Return the end of the run of a block's records, from `row` on, that the buffer takes next.

        `set_keys` has each record's keep-together set. A full buffer takes only more records of its last
        set, until it has twice its usual size.
        """
        row_count = len(set_keys)
        if not self._is_full(buffer):
            return min(row + self._max_records - buffer.record_count, row_count)
        if buffer.byte_count >= 2 * _MAX_BUFFER_BYTES:
            return row
        limit = min(row + 2 * self._max_records - buffer.record_count, row_count)
        stop = row
        while stop < limit and set_keys[stop] == buffer.last_set:
            stop += 1
        return stop

    def _read_set_keys(self, block: RecordBlock) -> list[str | None]:
        """Return the key of each record's keep-together set, or None for a record that has none."""
        if not self._keep_together_field:
            return [None] * len(block.lines)
        return [
            values.canonicalize(value) for value in block.field_values(self._keep_together_field)
        ]

    def _warn_of_split_sets(self, buffers: Iterator[RecordBuffer]) -> Iterator[RecordBuffer]:
        """Pass the buffers through, and warn if a keep-together set turns up in more than one."""
        if get_worker().worker_count > 1 and not self._workers_take_whole_buffers:
            self._warnings.warn_once(
                "With keep_together, a set of records is split up if the input gives its records "
                "to several loader workers."
            )
        earlier_sets: set[int] = set()
        for buffer in buffers:
            current_sets: set[int] = set()
            for part in buffer.parts:
                current_sets.update(hash(key) for key in self._read_set_keys(part) if key)
            if not earlier_sets.isdisjoint(current_sets):
                self._warnings.warn_once(
                    "A set of keep_together lies in several buffers, and so is split up. Sort the "
                    "input by that field, raise buffer_size, or use `pack`."
                )
            if len(earlier_sets) > _MAX_SETS_REMEMBERED:
                earlier_sets.clear()
            earlier_sets |= current_sets
            yield buffer


class IterableInput:
    """A user's iterable as a stream's input, with checks that no item is lost or served twice.

    Args:
        items: The records or texts, as a list, a generator, a dataset or any other iterable.
        limit: Read at most this many items.
        required_fields: The fields in which some record must have a value.
    """

    def __init__(self, items: Any, limit: int | None, required_fields: Sequence[str]) -> None:
        check_is_record_iterable(items)
        self._items = items
        self._limit = limit
        self._required_fields = required_fields
        self._was_read = False
        # Each worker notes two numbers here: which pass it is making, and a digest of its first block.
        self._first_block_by_worker = SharedArray(MAX_PROCESSES, 2)
        #: By torch's convention, an IterableDataset itself gives each loader worker its own items.
        self.splits_among_workers = isinstance(items, IterableDataset)
        self.has_epochs = hasattr(items, "set_epoch")
        self.has_length = isinstance(items, Sized)
        # Hugging Face's split_dataset_by_node leaves this attribute on its result.
        node_split = getattr(items, "_distributed", None)
        self.is_split_by_rank = getattr(node_split, "world_size", 1) > 1

    def identify(self) -> tuple[int, str] | None:
        """Return the length and a digest of the first block, or None unless the input is a fixed sequence."""
        is_sequence = self.has_length and hasattr(self._items, "__getitem__")
        if not is_sequence or self.has_epochs or self.splits_among_workers:
            return None
        return len(self._items), self.compute_first_block_digest()

    def compute_first_block_digest(self) -> str:
        """Return a digest of the first block of items, without using up an iterator."""
        items = self._items
        if isinstance(items, Iterator):
            self._items, items = itertools.tee(items)
        first_blocks = itertools.islice(self._cut_into_blocks(items), 1)
        return compute_records_digest(
            [read_block() for read_block in first_blocks], by_content=True
        )

    def read_blocks(self, epoch: int | None) -> Iterator[LazyBlock]:
        """Start a pass, and return its blocks. Unless `epoch` is None, the input's `set_epoch` gets it."""
        items = self._items
        if isinstance(items, Iterator):
            if self._was_read:
                raise DefragError(
                    "The input is an iterator, and was used up in an earlier epoch. Pass a list, "
                    "or another iterable that can be read again."
                )
            if get_worker().worker_count > 1:
                # Forked copies of a generator may share a file, and would each miss a part of it.
                raise DefragError(
                    "The input is an iterator, and cannot be shared by several loader workers. "
                    "Pass a list or files, or set num_workers=0."
                )
        self._was_read = True

        if self.has_epochs and epoch is not None:
            if in_worker() and is_hugging_face_dataset(items):
                # A Hugging Face dataset sets its epoch by adding to shared memory, so workers would race.
                items = copy.deepcopy(items)
            items.set_epoch(epoch)

        blocks, lookahead = itertools.tee(self._cut_into_blocks(items))
        read_first_block = next(lookahead, None)
        if read_first_block is None:
            return blocks
        self._check_against_other_workers(epoch, read_first_block())
        if not self.has_length:  # An input with a length was searched when the stream was made.
            later_blocks = itertools.islice(lookahead, _BLOCKS_SEARCHED_FOR_FIELDS - 1)
            searched_blocks = itertools.chain([read_first_block], later_blocks)
            records = (read_block() for read_block in searched_blocks)
            check_no_absent_fields(find_absent_fields(self._required_fields, records))
        return blocks

    def _check_against_other_workers(self, epoch: int | None, first_block: RecordBlock) -> None:
        """Raise DefragError if the workers' first blocks show that items would be repeated or lost.

        If the input splits itself among the workers, their blocks must all differ. Otherwise they must
        all be the same. Only the workers that have already begun this pass are compared.
        """
        worker = get_worker()
        pass_id = _hash_to_int64([epoch, worker.worker_count])
        block_id = _hash_to_int64(str(first_block.records))
        table = self._first_block_by_worker.values
        # The pass is cleared first and written last, so that no worker reads a half-written row.
        table[worker.number] = 0
        table[worker.number, 1] = block_id
        table[worker.number, 0] = pass_id

        block_ids_in_pass = table[table[:, 0] == pass_id, 1]
        is_same_block = block_ids_in_pass == block_id
        if self.splits_among_workers and is_same_block.sum() > 1:
            raise DefragError(
                "The IterableDataset gives each worker the same items, so they would be trained "
                "on several times. Divide them among the workers with get_worker_info(), or pass "
                "a plain iterable."
            )
        if not self.splits_among_workers and not is_same_block.all():
            raise DefragError(
                "The input gives each worker other items, so some would be lost or repeated. Seed "
                "its shuffle or, if it divides its items among the workers itself, make it an "
                "IterableDataset."
            )

    def _cut_into_blocks(self, items: Iterable[Any]) -> Iterator[LazyBlock]:
        """Yield for each block of items a function that converts them to records."""
        remaining_items = itertools.islice(items, self._limit)
        first_line = 1
        while block := list(itertools.islice(remaining_items, _ITEMS_PER_BLOCK)):
            yield partial(make_block_from_items, block, first_line, is_hugging_face_dataset(items))
            first_line += len(block)


def _hash_to_int64(value: object) -> int:
    """Return 60 bits of the value's digest, which fit in a signed 64-bit integer."""
    return int(compute_digest(value)[:15], 16)


class JsonlRecords:
    """The records of uncompressed JSONL files, as one sequence with random access.

    Blank lines are not records. Each file gets an index of its records' offsets, which is cached, and
    is rebuilt when the file has changed.

    Args:
        paths: One local file, or a list of them.
        cache: The folder for the indexes. By default it lies in defrag's own cache.
    """

    def __init__(self, paths: StrPath | Sequence[StrPath], *, cache: StrPath | None = None) -> None:
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        self._files = [InputFile.local(os.fspath(path)) for path in paths]
        index_folder = Path(cache or get_cache_folder("offsets"))
        self._offsets_by_file = [_load_record_offsets(file, index_folder) for file in self._files]
        # This has the number of each file's first record, and then the number of all records.
        self._first_records = lengths_to_offsets(
            [len(offsets) for offsets in self._offsets_by_file]
        )

    def __len__(self) -> int:
        return int(self._first_records[-1])

    def __getitem__(self, index: int) -> Any:
        """Read and parse one record."""
        # Indexing a range checks the index, and allows negative ones.
        index = range(len(self))[operator.index(index)]
        file_number = int(np.searchsorted(self._first_records, index, "right")) - 1
        file = self._files[file_number]
        row = index - self._first_records[file_number]
        with file.open_raw() as raw:
            status = os.fstat(raw.fileno())
            if status.st_size != file.size or str(status.st_mtime_ns) != file.version:
                raise DefragError(
                    f"{file.name} has changed since it was opened. Create the JsonlRecords again."
                )
            raw.seek(self._offsets_by_file[file_number][row])
            record = parse_json(raw.readline().removeprefix(codecs.BOM_UTF8))
        if isinstance(record, BadRecord):
            raise DefragError(f"{file.name}, record {row + 1}: {record.cause}")
        return record


def _load_record_offsets(file: InputFile, index_folder: Path) -> Array:
    """Return the byte offset of each record of a JSONL file, building its cached index if need be."""
    prefix = compute_digest(file.path)
    index_path = index_folder / f"{prefix}-{file.fingerprint()}.npy"
    if not index_path.exists():
        with file.open() as (decoded, raw):
            if decoded is not raw:
                raise DefragError(
                    f"{file.name}: Random access needs an uncompressed UTF-8 file. Decompress or "
                    "convert it first."
                )
            offsets = np.fromiter(_scan_record_offsets(raw), np.int64)
        index_folder.mkdir(parents=True, exist_ok=True)
        for other_index in list(index_folder.glob(f"{prefix}-*.npy")):
            if other_index != index_path:  # It belongs to an earlier version of the file.
                other_index.unlink(missing_ok=True)
        with open_atomic(index_path) as index_file:
            np.save(index_file, offsets)
    return load_array(index_path)


def _scan_record_offsets(raw: BinaryIO) -> Iterator[int]:
    """Yield the byte offset of each line that is not blank."""
    for line in raw:
        if line.removeprefix(codecs.BOM_UTF8).strip():
            yield raw.tell() - len(line)
