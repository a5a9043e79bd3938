"""An iterable as a stream's input: its blocks, and the checks that each item comes just once.

Random access to the records of JSONL files, through an index of their offsets.
"""

import codecs
import copy
import itertools
import operator
import os
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from defrag.options import StrPath
from defrag.read.files import File
from defrag.read.json_files import parse_json
from defrag.read.records import BadRecord, LazyRows, absent_fields, refuse_absent
from defrag.read.spool import is_from_table, record_rows, refuse_unless_records
from defrag.support.arrays import Array, offsets_of
from defrag.support.errors import DefragError
from defrag.support.files import atomic, digest_of, load_array
from defrag.training.positions import records_digest
from defrag.training.ranks import SLOTS, Shared, in_worker, worker
from retrievers.kernels import cache_folder

ITEMS_PER_BLOCK = 256
_BLOCKS_AHEAD = 64  # of an input without a length, in which each field must have a value


class Items:
    def __init__(self, items: Any, limit: int | None, fields: Sequence[str]) -> None:
        refuse_unless_records(items)
        self._items, self._limit, self._fields = items, limit, fields
        self._is_used, self._first_blocks = False, Shared(SLOTS, 2)
        #: By torch's convention, such an input gives each worker its own items.
        self.shares_itself = isinstance(items, IterableDataset)
        self.has_epochs, self.is_sized = hasattr(items, "set_epoch"), isinstance(items, Sized)
        split = getattr(items, "_distributed", None)  # the mark of datasets' split_dataset_by_node
        self.is_split_by_rank = getattr(split, "world_size", 1) > 1

    def digest(self) -> Any:
        """Of what can be told before a pass."""
        is_fixed = hasattr(self._items, "__getitem__") and not (
            self.has_epochs or self.shares_itself
        )
        return (len(self._items), self.head()) if is_fixed and self.is_sized else None

    def head(self) -> str:
        """A digest of the first items."""
        if isinstance(ahead := self._items, Iterator):
            self._items, ahead = itertools.tee(ahead)
        return records_digest([read() for read in itertools.islice(self._blocks(ahead), 1)], True)

    def blocks(self, epoch: int | None) -> Iterator[LazyRows]:
        items = self._items
        if isinstance(items, Iterator) and self._is_used:
            raise DefragError("the input is an iterator, and was used up in an earlier epoch")
        if isinstance(items, Iterator) and worker()[1] > 1:
            # Forked copies of a generator may share a file, and would each miss a part of it.
            raise DefragError("the input is an iterator, and cannot be shared by workers")
        self._is_used = True
        if self.has_epochs and epoch is not None:
            # Workers would race: Hugging Face's sets its epoch by adding to shared memory.
            items = copy.deepcopy(items) if in_worker() and is_from_table(items) else items
            items.set_epoch(epoch)
        blocks, ahead = itertools.tee(self._blocks(items))
        if read := next(ahead, None):
            self._compare_workers(digest_of([epoch, worker()[1]]), digest_of(str(read().records)))
        if read and not self.is_sized:
            reads = itertools.chain([read], itertools.islice(ahead, _BLOCKS_AHEAD - 1))
            refuse_absent(absent_fields(self._fields, (read() for read in reads)))
        return blocks

    def _compare_workers(self, which_pass: str, first_block: str) -> None:
        """Their items must all differ if the input shares itself out, and else be the same."""
        seen, own = self._first_blocks.values, [int(d[:15], 16) for d in (which_pass, first_block)]
        seen[worker()[0]] = 0  # so that no other worker reads a half-written row
        seen[worker()[0], 1], seen[worker()[0], 0] = own[1], own[0]
        is_same = seen[seen[:, 0] == own[0], 1] == own[1]
        if self.shares_itself and is_same.sum() > 1:
            advice = "share them out by get_worker_info(), or give a plain iterable"
            raise DefragError(f"the IterableDataset gives each worker the same items: {advice}")
        if not self.shares_itself and not is_same.all():
            advice = "seed its shuffle, or make it an IterableDataset if it shares itself out"
            raise DefragError(f"the input gives each worker other items: {advice}")

    def _blocks(self, source: Any) -> Iterator[LazyRows]:
        items, first = itertools.islice(source, self._limit), 1
        while block := list(itertools.islice(items, ITEMS_PER_BLOCK)):
            yield partial(record_rows, block, first, is_from_table(source))
            first += len(block)


class JsonlRecords:
    """The records of plain JSONL files as one sequence. Blank lines are not records.

    Indexes are kept in `cache`, by default defrag's own folder, and rebuilt for a changed file.
    """

    def __init__(self, paths: StrPath | Sequence[StrPath], *, cache: StrPath | None = None) -> None:
        names = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._files = [File.local(os.fspath(name)) for name in names]
        folder = Path(cache or cache_folder("offsets"))
        self._offsets = [_offsets(file, folder) for file in self._files]
        self._firsts = offsets_of([len(offsets) for offsets in self._offsets])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[operator.index(index)]
        number = int(np.searchsorted(self._firsts, index, "right")) - 1
        file, row = self._files[number], index - self._firsts[number]
        with file.open_raw() as raw:
            status = os.fstat(raw.fileno())
            if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version):
                raise DefragError(f"{file.name} has changed since it was opened")
            raw.seek(self._offsets[number][row])
            record = parse_json(raw.readline().removeprefix(codecs.BOM_UTF8))
        if isinstance(record, BadRecord):
            raise DefragError(f"{file.name}, record {row + 1}: {record.cause}")
        return record


def _offsets(file: File, cache: Path) -> Array:
    path = cache / f"{digest_of(file.path)}-{file.fingerprint()}.npy"
    if not path.exists():
        with file.open() as (stream, raw):
            if stream is not raw:
                raise DefragError(f"{file.name}: random access needs an uncompressed UTF-8 file")
            filled = (line for line in raw if line.removeprefix(codecs.BOM_UTF8).strip())
            offsets = np.fromiter((raw.tell() - len(line) for line in filled), np.int64)
        cache.mkdir(parents=True, exist_ok=True)
        for stale in set(cache.glob(f"{digest_of(file.path)}-*.npy")) - {path}:
            stale.unlink(missing_ok=True)
        with atomic(path) as saved:
            np.save(saved, offsets)
    return load_array(path)
