"""This module serves packed folders to Megatron-Core, with attention spans that .bin and .idx cannot carry.

It imports Megatron, so `defrag.training` loads it only when `MegatronPackedDataset` is asked for.
"""

import math
import sys
from typing import Any

import numpy as np
import torch
from megatron.core import package_info, parallel_state
from megatron.core.datasets.megatron_dataset import MegatronDataset

from defrag.batches.layout import (
    RowLayout,
    check_span_count,
    find_attention_spans,
    resolve_attention,
    round_up,
)
from defrag.batches.order import Balancer
from defrag.folder.manifest import list_section_chunks
from defrag.folder.reader import StoredFolder
from defrag.folder.report import get_max_fragments
from defrag.options import Attention
from defrag.packed_folder import PackedFolder, open_complete_folder
from defrag.recognition import check_once_that_they_can_be_combined
from defrag.support.arrays import (
    Array,
    group_rows_by_value,
    lengths_to_offsets,
    permute_within_sections,
)
from defrag.support.errors import DefragError, check_argument
from defrag.training.window import AttentionCosts, GrowingWindow


class MegatronPackedDataset(MegatronDataset):  # type: ignore[misc]
    """A dataset that serves packed folders to Megatron-Core, in place of its GPTDataset.

    Give this class to BlendedMegatronDatasetBuilder, with packed folders as the data paths. Samples
    have the same keys and shapes as GPTDataset's have under `inter_document_masking`. The builder
    passes no options to the constructor, so set the attributes below in a subclass.

    Attributes:
        attention: What a token attends to: its "group" of related documents, its whole "chunk", or its
            own "document". With None, it is "group", or "document" for fine-tuning examples.
        align: Pad each attention span to a multiple of this many tokens. The sequence length must
            leave room for that padding.
        max_spans: Give `cu_seqlens` a length of `max_spans + 1`. The default is the sequence length.
        balance: Give the chunks of each step a similar attention cost, so that no rank waits.
        window: An attention window that grows with the step. It applies only to the training split.
        global_batch: The number of samples in one step, which `balance` and `window` need to know.
    """

    attention: Attention | None = None
    align: int = 1
    max_spans: int | None = None
    balance: bool = False
    window: GrowingWindow | None = None
    global_batch: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        folder = open_complete_folder(self.dataset)
        self._sequence_length: int = self.config.sequence_length
        self._attention = resolve_attention(self.attention, folder.layout)
        self._check_split(folder)
        if self.index_split.name == "train":
            self._check_no_excluded_text()
        if self.indices is None:  # The builder passes none under fast_cache_load.
            self.indices: Array = np.arange(len(folder))
        section_ends = np.cumsum(list_section_chunks(folder.layout))
        self._section_chunks = np.diff(
            np.searchsorted(self.indices, section_ends), prepend=0
        ).tolist()

        if self.index_split.name != "train":
            self.window = None
        if self.window or self.balance:
            self._samples_per_step: int = check_argument(
                "global_batch", self.global_batch, kind=int, low=1
            )
        if self.window:
            self._check_not_blended()

        check_argument("align", self.align, kind=int, low=1)
        self._check_context_parallel_alignment(folder)
        self._has_cu_seqlens = self._megatron_passes_cu_seqlens()
        if not self._has_cu_seqlens and not self._has_one_span_per_chunk(folder):
            raise DefragError(
                f"Megatron would not pass the attention spans of {folder.path} to every part of "
                "the model, so unrelated documents would see each other. Pass "
                "--dataloader-inter-document-masking (Megatron-LM 0.19 or later), which sets "
                'inter_document_masking in the dataset\'s config. Or set attention = "chunk" in a '
                "subclass, with no window."
            )
        if self.align > 1 or self.max_spans is not None:
            self._check_all_chunks_fit(folder)
        if self.align == 1 and folder.chunk_size != self._sequence_length:
            raise DefragError(
                f"{folder.path} has chunks of {folder.chunk_size} tokens, not "
                f"{self._sequence_length}, which is Megatron's sequence length. Change the "
                "sequence length, or repack the folder."
            )
        if self.balance:
            self._balancer = Balancer(self._samples_per_step, self._list_sections())
            self._costs = AttentionCosts(folder, self._attention, folder.chunk_size, self.window)

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> PackedFolder:
        """Open a data path for Megatron's builder, which passes it back as `self.dataset`."""
        return PackedFolder(dataset_path)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: PackedFolder) -> int:
        """Return the number of chunks in a folder, for Megatron's builder."""
        return len(low_level_dataset)

    def __len__(self) -> int:
        """Return the number of samples in as many whole epochs as hold those that Megatron asked for."""
        chunk_count = len(self.indices)
        epochs = math.ceil((self.num_samples or 0) / max(chunk_count, 1))
        return max(epochs, 1) * chunk_count

    def __getitem__(self, index: int | None) -> dict[str, torch.Tensor]:
        """Return a sample, with shifted labels. Megatron pads a batch with None, which gives no loss."""
        position = range(len(self))[index or 0]  # This checks the index, and allows negative ones.
        window = None
        if self.window:
            window = self.window.at(position // self._samples_per_step)
        if self.balance:
            # Positions run through all epochs, so the balancer sees them as a single one.
            position = self._balancer.find_plain_position(0, position, self._look_up_costs)

        chunk_number = self._find_chunks(position, position + 1)[0]
        layout = RowLayout.from_chunk(self.dataset[chunk_number], self._attention)
        layout = layout.to_padding_free(self.align, self._sequence_length)
        boundaries = layout.boundaries.with_window(window)

        tokens = torch.from_numpy(layout.tokens[0].astype(np.int64))
        loss_mask = torch.from_numpy(layout.is_labelled[0]).float().roll(-1)
        if index is None:
            loss_mask.zero_()
        sample = {
            "tokens": tokens,
            "labels": tokens.roll(-1),
            "loss_mask": loss_mask,
            "position_ids": torch.from_numpy(boundaries.positions()[0]),
        }
        if self._has_cu_seqlens:
            cu_seqlens = boundaries.cu_seqlens(self.max_spans or self._sequence_length)
            sample["cu_seqlens"] = torch.from_numpy(cu_seqlens)
            sample["max_seqlen"] = torch.tensor(boundaries.lengths.max(), dtype=torch.int32)
        return sample

    def _find_chunks(self, first: int, stop: int) -> Array:
        """Return the chunk at each of the positions first:stop, with each epoch shuffled anew."""
        chunk_count = len(self.indices)
        epochs, order = np.divmod(np.arange(first, stop), chunk_count)
        for epoch, rows in group_rows_by_value(epochs):
            order[rows] = permute_within_sections(
                order[rows], self._section_chunks, self.config.random_seed, epoch
            )
        return np.asarray(self.indices[order])

    def _list_sections(self) -> list[int]:
        """Return the sizes of the runs of samples that each come from one of the folder's epochs."""
        if len(self._section_chunks) == 1:
            return [len(self)]
        rounds = len(self) // len(self.indices) + 1
        ends = np.cumsum(self._section_chunks * rounds).clip(max=len(self))
        return list(np.diff(ends, prepend=0).tolist())

    def _look_up_costs(self, first: int, stop: int, step: int) -> Array:
        """Return the attention costs of the chunks at the positions first:stop, at this training step."""
        return np.asarray(self._costs.at_step(step)[self._find_chunks(first, stop)])

    def _check_split(self, folder: StoredFolder) -> None:
        """Raise DefragError if the configuration would train on held-out text.

        Megatron's own `split` goes by chunk. It would put pieces of one document, duplicates, and
        members of one keep-together set in different splits.
        """
        used_splits = [bounds for bounds in self.config.split_matrix or () if bounds is not None]
        if len(used_splits) > 1:
            raise DefragError(
                f"Megatron's split={self.config.split!r} divides the data by chunk, so it would "
                "train on text that it holds out. Pack with --validation, and give DIR and "
                "DIR-valid as blend_per_split."
            )
        if folder.is_validation and self.index_split.name == "train":
            raise DefragError(
                f"{folder.path} is held out for validation, but was given as training data. Give "
                "it as the second entry of blend_per_split."
            )

    def _check_no_excluded_text(self) -> None:
        """Raise DefragError if a training folder has a text that another configured folder excludes."""
        blends = self.config.blend_per_split or [self.config.blend]
        training_paths = blends[0][0]
        if self.dataset_path != training_paths[0]:
            return  # Megatron builds a dataset for each path, and the first one checks them all.
        folders = [open_complete_folder(path) for path in training_paths]
        others = [open_complete_folder(path) for blend in blends[1:] if blend for path in blend[0]]
        folders += [folder for folder in others if folder.is_validation]
        check_once_that_they_can_be_combined(folders)

    def _check_not_blended(self) -> None:
        """Raise DefragError if Megatron blends several datasets, since an index then tells no step."""
        blend = self.config.blend or self.config.blend_per_split[self.index_split.value]
        paths = blend[0]
        if len(paths) > 1:
            raise DefragError(
                "A growing window needs to know the training step, which a dataset cannot tell "
                "when Megatron blends several paths. Blend the folders with `defrag shuffle` "
                "instead."
            )

    def _megatron_passes_cu_seqlens(self) -> bool:
        """Return whether Megatron-LM's `get_batch` hands `cu_seqlens` to every rank of the model.

        Without --sft or `inter_document_masking`, it sends none to the other tensor-parallel ranks or
        to the middle pipeline stages. Releases before 0.19 lack the second switch. Those from 0.16 on
        pass `cu_seqlens` to a model that is not split, and earlier ones never read it.
        """
        is_masking = getattr(self.config, "inter_document_masking", None)
        if is_masking:
            return True
        if (package_info.MAJOR, package_info.MINOR) < (0, 16):
            return False
        # --sft is not in the dataset's config. Megatron-LM keeps its arguments here, if it is in use.
        arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
        if getattr(arguments, "sft", False):
            return True
        model_ranks = parallel_state.get_model_parallel_group(check_initialized=False)
        return is_masking is None and (model_ranks is None or model_ranks.size() == 1)

    def _has_one_span_per_chunk(self, folder: StoredFolder) -> bool:
        """Return whether no sample has an attention boundary."""
        if self.window:
            return False
        return self._attention == "chunk" or get_max_fragments(folder.manifest["report"]) == 1

    def _check_context_parallel_alignment(self, folder: StoredFolder) -> None:
        """Raise DefragError unless each span can be cut into two equal pieces per context-parallel rank."""
        rank_count = self._count_context_parallel_ranks()
        span_multiple = self.align
        if self._has_one_span_per_chunk(folder):
            span_multiple = self._sequence_length
        required_multiple = 2 * rank_count
        if rank_count > 1 and span_multiple % required_multiple != 0:
            raise DefragError(
                "With context parallelism, each attention span must be a multiple of "
                f"{required_multiple} tokens. In a subclass, set align = {required_multiple}."
            )

    def _count_context_parallel_ranks(self) -> int:
        """Return the largest number of ranks among which context parallelism may split one span."""
        config = vars(self.config)
        rank_count: int = config.get("context_parallel_size") or 1
        group = parallel_state.get_context_parallel_group(check_initialized=False)
        if group:
            rank_count = max(rank_count, group.size())
        if config.get("hybrid_context_parallel"):  # A span may then go to any number of ranks.
            rank_count *= config["data_parallel_size"] * (config["sequence_parallel_size"] or 1)
        return rank_count

    def _check_all_chunks_fit(self, folder: StoredFolder) -> None:
        """Raise DefragError if a chunk has too many spans, or is too long once they are aligned.

        All spans are read for this, so that the error comes now and not hours into a run.
        """
        window_cuts = 0
        if self.window:
            window_cuts = (folder.chunk_size - 1) // self.window.start
        longest_chunk = 0
        for shard in folder.shards():
            span_lengths, span_offsets = find_attention_spans(shard, self._attention)
            check_span_count(np.diff(span_offsets).max() + window_cuts, self.max_spans)
            aligned_chunk_edges = lengths_to_offsets(round_up(span_lengths, self.align))[
                span_offsets
            ]
            longest_chunk = max(longest_chunk, np.diff(aligned_chunk_edges).max())
        if longest_chunk > self._sequence_length or self._sequence_length % self.align != 0:
            raise DefragError(
                f"To align the attention spans of {self.dataset_path}, the sequence length must be "
                f"a multiple of {self.align}, and at least {longest_chunk}."
            )
