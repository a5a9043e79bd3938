"""The data set of `pack_dataset`. TRL collates it itself, so only the data set can refuse a trainer
that would take its isolation away."""

from typing import Any

from datasets import Dataset

from defrag.batches.parallelism import Parallelism, calling_trainer


class PackedRows(Dataset):  # type: ignore[misc]
    #: Whether a row may have several attention spans.
    is_parted = False

    def __len__(self) -> int:
        """A Trainer asks before its first step, and in its own process."""
        if trainer := calling_trainer():
            collator, rows = trainer.data_collator, trainer.args.per_device_train_batch_size
            is_flat = getattr(
                collator, "padding_free", getattr(collator, "form", "") == "padding_free"
            )
            has_spans = self.is_parted and bool({"seq_lengths", "position_ids"} & {*self.features})
            is_parted = has_spans or (is_flat and rows > 1)
            Parallelism.of(trainer).refuse(is_parted, is_flat, 1 if is_flat else rows)
        return int(super().__len__())

    # Shuffling, sorting, splitting and sharding go through these two, which give a plain Dataset.
    def select(self, *arguments: Any, **options: Any) -> Any:
        return self._alike(super().select(*arguments, **options))

    def map(self, *arguments: Any, **options: Any) -> Any:
        return self._alike(super().map(*arguments, **options))

    def _alike(self, derived: Any) -> Any:
        derived.__class__, derived.is_parted = PackedRows, self.is_parted
        return derived
