"""A Megatron-Core dataset over packed folders, for attention spans that .bin and .idx cannot carry."""

import math
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.datasets.megatron_dataset import MegatronDataset

from defrag.batches.layout import (
    RowLayout,
    aligned,
    attention_spans,
    chosen_attention,
    refuse_too_many,
)
from defrag.batches.order import Balancer
from defrag.folder.reader import StoredFolder
from defrag.folder.report import most_fragments
from defrag.options import Attention
from defrag.packed_folder import PackedFolder, stored
from defrag.support.arrays import Array, offsets_of, rows_by_value, shuffled
from defrag.support.errors import DefragError, checked_argument
from defrag.training.window import GrowingWindow, WindowCosts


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
    #: A window for the training split. Both this and `balance` need the size of a step.
    window: GrowingWindow | None = None
    global_batch: int | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        folder, self._size = stored(self.dataset), self.config.sequence_length
        self._attention = chosen_attention(self.attention, folder.layout["has_targets"])
        self._refuse_split(folder)
        if self.indices is None:  # as under fast_cache_load
            self.indices: Array = np.arange(len(folder))
        if self.window and self.index_split.name != "train":
            self.window = None
        if self.window or self.balance:
            self._step = checked_argument("global_batch", self.global_batch, kind=int, low=1)
        blend = self.config.blend or self.config.blend_per_split[self.index_split.value]
        if self.window and len(blend[0]) > 1:
            problem = "in a blend of Megatron's, a dataset cannot tell the step that a window needs"
            raise DefragError(f"{problem}: blend the folders with 'defrag shuffle'")
        checked_argument("align", self.align, kind=int, low=1)
        self._check_alignment(folder)
        if self.align > 1 or self.max_spans is not None:
            self._check_room()
        if self.align == 1 and folder.chunk_size != self._size:
            problem = f"has chunks of {folder.chunk_size} tokens, not {self._size}"
            raise DefragError(f"{folder.path} {problem}")
        if self.balance:
            self._balancer = Balancer(self._step, len(self))
            self._costs = WindowCosts(folder, self._attention, folder.chunk_size, self.window)

    def _refuse_split(self, folder: StoredFolder) -> None:
        """Megatron splits by row, which would part documents, copies and sets."""
        if sum(part is not None for part in self.config.split_matrix or ()) > 1:
            problem = f"split={self.config.split!r} would train on text that it holds out"
            advice = "pack with --validation, and give DIR and DIR-valid as blend_per_split"
            raise DefragError(f"{problem}: {advice}")
        if folder.is_validation and self.index_split.name == "train":
            raise DefragError(f"{folder.path} is held out: give it as blend_per_split's second")

    def _check_alignment(self, folder: StoredFolder) -> None:
        """Context parallelism cuts each span into two equal pieces for each of its ranks."""
        config, group = vars(self.config), parallel_state.get_context_parallel_group(False)
        ranks = max(config.get("context_parallel_size") or 1, group.size() if group else 1)
        if config.get("hybrid_context_parallel"):  # a span may then go to any number of ranks
            ranks *= config["data_parallel_size"] * (config["sequence_parallel_size"] or 1)
        is_whole = self._attention == "chunk" or most_fragments(folder.manifest["report"]) == 1
        unit = self._size if is_whole and not self.window else self.align
        if ranks > 1 and unit % (2 * ranks):
            problem = f"context parallelism needs each span to be a multiple of {2 * ranks} tokens"
            raise DefragError(f"{problem}: set align = {2 * ranks} in a subclass")

    def _check_room(self) -> None:
        """Now, and not hours into a run."""
        needed = 0
        for shard in stored(self.dataset).shards():
            spans, by_chunk = attention_spans(shard, self._attention)
            cuts = (shard.tokens.shape[1] - 1) // self.window.start if self.window else 0
            refuse_too_many(np.diff(by_chunk).max() + cuts, self.max_spans)
            needed = max(needed, np.diff(offsets_of(aligned(spans, self.align))[by_chunk]).max())
        if needed > self._size or self._size % self.align:
            wanted = f"must be a multiple of {self.align}, and at least {needed}"
            raise DefragError(f"to align {self.dataset_path}'s spans, the sequence length {wanted}")

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> PackedFolder:
        return PackedFolder(dataset_path)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: PackedFolder) -> int:
        return len(low_level_dataset)

    def __len__(self) -> int:
        """Whole epochs, as many as hold the samples asked for."""
        epochs = math.ceil((self.num_samples or 0) / max(len(self.indices), 1))
        return max(epochs, 1) * len(self.indices)

    def _chunks_at(self, first: int, stop: int) -> Array:
        epochs, rows = np.divmod(np.arange(first, stop), len(self.indices))
        for epoch, at in rows_by_value(epochs):
            rows[at] = shuffled(rows[at], len(self.indices), self.config.random_seed, epoch)
        return np.asarray(self.indices[rows])

    def _costs_at(self, first: int, stop: int, step: int) -> Array:
        return np.asarray(self._costs.at(step)[self._chunks_at(first, stop)])

    def __getitem__(self, index: int | None) -> dict[str, torch.Tensor]:
        """Megatron asks for index None to pad a batch."""
        place = range(len(self))[index or 0]
        window = self.window.at(place // self._step) if self.window else None
        if self.balance:
            place = self._balancer.source(0, place, self._costs_at)
        chunk = self.dataset[self._chunks_at(place, place + 1)[0]]
        layout = RowLayout.of_chunk(chunk, self._attention).in_one_row(self.align, self._size)
        stops = layout.stops.windowed(window)
        tokens = torch.from_numpy(layout.tokens[0].astype(np.int64))
        trained = torch.from_numpy(layout.labelled[0]).float()
        return {
            "tokens": tokens,
            "labels": tokens.roll(-1),
            "loss_mask": torch.zeros_like(trained) if index is None else trained.roll(-1),
            "position_ids": torch.from_numpy(stops.positions()[0]),
            "cu_seqlens": torch.from_numpy(stops.cu_seqlens(self.max_spans or self._size)),
            "max_seqlen": torch.tensor(stops.lengths.max(), dtype=torch.int32),
        }
