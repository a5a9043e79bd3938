"""This module has the data sets that `pack_dataset` gives, which check the trainer that reads them.

Trainer and TRL may collate, cut or pack the rows without any other code of defrag's, so only the data
set is in a position to notice. The module imports `datasets`, and so is loaded at first use.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from defrag.batches.callers import (
    find_calling_trainer,
    find_calling_trl_preparation,
    keep_dispatched_batches_whole,
)
from defrag.batches.parallelism import Parallelism
from defrag.support.errors import DefragError

if TYPE_CHECKING:
    from defrag.training.loader_check import RowFacts


class _KnowsItsRows:
    """What a data set remembers of its packing, and hands on to each data set that is made from it."""

    #: Whether a row may have more than one attention span.
    may_have_several_spans = False
    #: The most tokens in a row.
    longest_row = 0
    #: The columns that `pack_dataset` made.
    packed_columns: tuple[str, ...] = ()
    column_names: list[str] | None

    def _hand_on(self, derived: Any) -> None:
        """Turn the result of a method into packed rows too, if it is a data set or a dict of them."""
        if isinstance(derived, dict):
            for split in derived.values():
                self._hand_on(split)
        if not isinstance(derived, Dataset | IterableDataset):
            return
        derived.__class__ = PackedRows if isinstance(derived, Dataset) else IterablePackedRows
        derived.may_have_several_spans = self.may_have_several_spans
        derived.longest_row = self.longest_row
        derived.packed_columns = self.packed_columns
        if isinstance(derived, PackedRows) and derived.data is not getattr(self, "data", None):
            derived._measure_rows()

    def _check_trl_preparation(self) -> None:
        """Raise DefragError if TRL is about to cut the rows, or to pack them and forget their spans."""
        preparation = find_calling_trl_preparation()
        if preparation is None:
            return
        advice = (
            "The rows are packed already, so set packing=False and max_length=None in SFTConfig."
        )
        if preparation.max_length is not None and self._has_row_over(preparation.max_length):
            raise DefragError(
                f"TRL would cut rows of up to {self.longest_row} tokens at "
                f"max_length={preparation.max_length}. {advice}"
            )
        # Best-fit decreasing keeps each row whole and as one span. Any other strategy cuts and joins.
        strategy = preparation.packing_strategy
        if strategy and (self.may_have_several_spans or not strategy.startswith("bfd")):
            raise DefragError(
                f"TRL's packing would discard the attention spans of pack_dataset's rows. {advice}"
            )

    def _has_row_over(self, length: int) -> bool:
        return self.longest_row > length

    def _describe_rows(self) -> "RowFacts":
        from defrag.training.loader_check import RowFacts

        added_columns = set(self.column_names or ()) - set(self.packed_columns)
        return RowFacts(self.may_have_several_spans, bool(added_columns))

    def _check_calling_trainer(self) -> None:
        """If a Trainer is reading these rows, have its batches and its model checked."""
        trainer = find_calling_trainer()
        if trainer is None:
            return
        from defrag.training.loader_check import protect_calling_loader

        _check_parallelism(trainer, rows_have_several_spans=self.may_have_several_spans)
        protect_calling_loader(self, self._describe_rows())


class PackedRows(_KnowsItsRows, Dataset):  # type: ignore[misc]
    """A Dataset with a row for each chunk."""

    @classmethod
    def open(cls, path: Path) -> "PackedRows":
        """Open the Arrow file that `pack_dataset` has written."""
        rows: PackedRows = cls.from_file(str(path))
        rows.packed_columns = tuple(rows.features)
        rows._measure_rows()
        return rows

    def __len__(self) -> int:
        """Return the number of rows. A Trainer asks before its loader starts, in its own process."""
        self._check_calling_trainer()
        return int(super().__len__())

    def __getitems__(self, keys: list[int]) -> Any:
        """Return the rows of a batch. A DataLoader calls this, also through a Subset."""
        if find_calling_trainer() is not None:
            from defrag.training.loader_check import protect_calling_fetcher

            protect_calling_fetcher(self._describe_rows())
        return super().__getitems__(keys)

    def _has_row_over(self, length: int) -> bool:
        # After `filter` or `select`, the longest row of the table may be no row of the data set.
        return self.longest_row > length and any(len(row) > length for row in self["input_ids"])

    def _measure_rows(self) -> None:
        """Read the lengths of the rows from the Arrow table, as far as it still has their columns."""
        self.longest_row = self._find_longest_list("input_ids") or self.longest_row
        most_spans = self._find_longest_list("seq_lengths")
        if most_spans:
            self.may_have_several_spans = most_spans > 1

    def _find_longest_list(self, name: str) -> int | None:
        """Return the most values in a row of a column, or None if there is no such column of lists."""
        if not hasattr(self.features.get(name), "feature"):
            return None
        longest: int | None = pc.max(pc.list_value_length(self.data.column(name))).as_py()
        return longest


class IterablePackedRows(_KnowsItsRows, IterableDataset):  # type: ignore[misc]
    """An IterableDataset with a row for each chunk, as `to_iterable_dataset` gives it."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A Trainer's loader does so before it starts, in the Trainer's process."""
        self._check_calling_trainer()
        keep_dispatched_batches_whole()
        super().set_epoch(epoch)


def _check_parallelism(trainer: Any, *, rows_have_several_spans: bool) -> None:
    """Raise DefragError if the trainer spreads its collator's batches over devices in a way that leaks."""
    collator = trainer.data_collator
    # defrag's collator has a `form`, and TRL's has a flag.
    has_padding_free_form = getattr(collator, "form", "") == "padding_free"
    is_padding_free = getattr(collator, "padding_free", has_padding_free_form)
    batch_size = trainer.args.per_device_train_batch_size
    joins_several_rows = is_padding_free and batch_size > 1
    Parallelism.detect(trainer).check_batch_is_supported(
        needs_isolation=rows_have_several_spans or joins_several_rows,
        is_padding_free=is_padding_free,
        rows_per_device=1 if is_padding_free else batch_size,
    )


def _keep_class(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `datasets`, which would return a plain data set, so that it returns packed rows."""

    @functools.wraps(method)
    def derive(self: _KnowsItsRows, *args: Any, **kwargs: Any) -> Any:
        if method.__name__ == "map":  # TRL cuts and packs rows through this method.
            self._check_trl_preparation()
        derived = method(self, *args, **kwargs)
        self._hand_on(derived)
        return derived

    return derive


def _wrap_public_methods(subclass: type, base: type) -> None:
    """Override each of the base's public methods by one that keeps the class."""
    for name, method in vars(base).items():
        if inspect.isfunction(method) and not name.startswith("_") and name not in vars(subclass):
            setattr(subclass, name, _keep_class(method))


_wrap_public_methods(PackedRows, Dataset)
_wrap_public_methods(IterablePackedRows, IterableDataset)
