"""A Megatron-Core dataset over packed folders, for attention spans that .bin and .idx cannot carry."""

from typing import Any

import numpy as np
import torch
from megatron.core.datasets.megatron_dataset import MegatronDataset

from .._api.folder import PackedFolder, stored
from .._options.options import Attention
from .._serve.attention import attention_lengths, fixed_length, labels_of, positions
from .._serve.balance import Balancer, attention_costs, chosen_attention, spans_by_shard
from .._support.arrays import IGNORED, Array, offsets_of, ranges, rows_by_value, shuffled
from .._support.errors import DefragError, checked_argument


class MegatronPackedDataset(MegatronDataset):  # type: ignore[misc]
    """Give this to BlendedMegatronDatasetBuilder in GPTDataset's place, with folders as the paths.

    Samples have the keys and shapes of GPTDataset's under `inter_document_masking`. The builder
    passes no options, so set these in a subclass.
    """

    #: "group", "chunk" or "document". None is the collator's default.
    attention: Attention | None = None
    #: Pad each span to a multiple of this. The sequence length must leave room for that.
    align: int = 1
    #: `cu_seqlens` has this many entries and one more. By default, the sequence length.
    max_spans: int | None = None
    #: Give the chunks of each step, of `global_batch` samples, a like attention cost.
    balance: bool = False
    global_batch: int | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        folder, self._size = stored(self.dataset), self.config.sequence_length
        self._attention = chosen_attention(folder, self.attention)
        # Under fast_cache_load, the builder leaves the split to its datasets.
        if self.indices is None:
            matrix, count = self.config.split_matrix, len(folder)
            low, high = matrix[self.index_split.value] if matrix else (0, 1)
            self.indices: Array = np.arange(round(low * count), round(high * count))
        if checked_argument("align", self.align, kind=int, low=1) > 1 or self.max_spans is not None:
            self._check_room()
        if self.align == 1 and folder.chunk_size != self._size:
            raise DefragError(
                f"{folder.path} has chunks of {folder.chunk_size} tokens, not {self._size}"
            )
        if self.balance:
            step = checked_argument("global_batch", self.global_batch, kind=int, low=1)
            self._balancer = Balancer(step, len(self))
            self._costs = attention_costs(folder, self._attention, folder.chunk_size).ravel()

    def _check_room(self) -> None:
        """Now, and not hours into a run."""
        needed = 0
        for lengths, by_chunk in spans_by_shard(stored(self.dataset), self._attention):
            fixed_length(np.arange(np.diff(by_chunk).max() + 1), self.max_spans)
            needed = max(
                needed, np.diff(offsets_of(lengths + -lengths % self.align)[by_chunk]).max()
            )
        if needed > self._size or self._size % self.align:
            wanted = f"a multiple of {self.align}, and at least {needed}"
            raise DefragError(
                f"to align {self.dataset_path}'s spans, the sequence length must be {wanted}"
            )

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> PackedFolder:
        return PackedFolder(dataset_path)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: PackedFolder) -> int:
        return len(low_level_dataset)

    def __len__(self) -> int:
        """Whole epochs, as many as hold the samples asked for."""
        size = len(self.indices)
        return size and size * max(1, -(-int(self.num_samples or 0) // size))

    def _chunks_at(self, first: int, stop: int) -> Array:
        epochs, rows = np.divmod(np.arange(first, stop), len(self.indices))
        for epoch, at in rows_by_value(epochs):
            rows[at] = shuffled(rows[at], len(self.indices), self.config.random_seed, epoch)
        chunks: Array = self.indices[rows]
        return chunks

    def __getitem__(self, index: int | None) -> dict[str, torch.Tensor]:
        """Megatron asks for index None to pad a batch."""
        place = range(len(self))[index or 0]
        if self.balance:
            place = self._balancer.source(0, place, lambda *at: self._costs[self._chunks_at(*at)])
        chunk = self.dataset[self._chunks_at(place, place + 1)[0]]
        fragments, groups = chunk.spans["length"].tolist(), chunk.spans["group"].tolist()
        lengths = np.array(attention_lengths(fragments, groups, self._attention) or [0])
        padded = lengths + -lengths % self.align
        # As in GPTDataset, padding joins the span before it, where nothing real sees it.
        padded[-1] += self._size - padded.sum()
        real = ranges(offsets_of(padded)[:-1], lengths)
        # Padding is 0, since the pad id may lie outside the embedding table.
        tokens, trained = np.zeros(self._size, np.int64), np.zeros(self._size, np.float32)
        tokens[real] = chunk.tokens[: len(real)]
        if index is not None:
            trained[real] = labels_of(chunk.tokens, lengths, chunk.targets)[: len(real)] != IGNORED
        edges = fixed_length(offsets_of(padded), self.max_spans or self._size)
        return {
            "tokens": torch.from_numpy(tokens),
            "labels": torch.from_numpy(tokens).roll(-1),
            "loss_mask": torch.from_numpy(trained).roll(-1),
            "position_ids": torch.from_numpy(positions(padded)),
            "cu_seqlens": torch.from_numpy(edges).int(),
            "max_seqlen": torch.tensor(padded.max(), dtype=torch.int32),
        }
