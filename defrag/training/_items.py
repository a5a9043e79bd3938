"""An iterable as a stream's input: its blocks, and the checks that each item comes just once."""

import copy
import itertools
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from .._read.rows import LazyRows, absent_fields, refuse_absent
from .._read.spool import is_from_table, record_rows, refuse_unless_records
from .._support.errors import DefragError
from .._support.files import digest_of
from ._passes import SLOTS, Shared
from ._positions import records_digest
from ._ranks import in_worker, worker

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
