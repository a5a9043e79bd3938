"""This module serves the chunks of a packed folder, or of a weighted blend of several, to a DataLoader.

`PackedDataset` is map-style and `PackedStream` is iterable. Both read through `BlendReader`, which
gives the sample at any position of any epoch. `LengthSortedSampler` batches unpacked examples.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import xxhash
from torch.utils.data import Dataset, Sampler

from defrag.batches.callers import is_called_by_stateful_loader, is_trainer_evaluating
from defrag.batches.layout import resolve_attention
from defrag.batches.order import STEPS_PER_STRETCH, Balancer, Blend, BlendShare, batch_by_length
from defrag.folder.caching import FollowedFolder
from defrag.folder.manifest import list_section_chunks, list_source_names
from defrag.folder.output import find_job_folder
from defrag.folder.reader import FolderReader, StoredFolder, any_has_targets, check_blendable
from defrag.folder.report import get_max_fragments
from defrag.options import Attention, Exhausted
from defrag.packed_folder import FolderLike, PackedFolder, open_complete_folder
from defrag.recognition import check_once_that_they_can_be_combined
from defrag.support.arrays import Array, group_rows_by_value, lengths_to_offsets
from defrag.support.errors import DefragError, check_argument, log
from defrag.support.files import compute_digest, parse_location
from defrag.support.stores import Url
from defrag.training.loader_check import protect_calling_fetcher, protect_calling_loader
from defrag.training.ranks import (
    LoaderState,
    RankResolver,
    RankShare,
    SharedArray,
    SharedEpoch,
    get_worker,
)
from defrag.training.samples import (
    WHOLE_CHUNK,
    Sample,
    SpanLimits,
    find_fragments_in_range,
    make_padding_sample,
    make_sample,
)
from defrag.training.stream import ResumableStream, StreamStep, warn_of_superseded_state
from defrag.training.window import AttentionCosts, GrowingWindow, get_smallest_window

# An epoch of up to this many samples has its whole order in memory, which makes random access fast.
# The order of a longer one is worked out a page at a time.
_MAX_SAMPLES_IN_WHOLE_ORDER = 1 << 20
_SAMPLES_PER_ORDER_PAGE = 512
# A dataset whose order matters watches its first few indices. If more than this share of them go backwards, its
# sampler shuffles.
_WATCHED_INDICES = 32
_MAX_BACKWARD_SHARE = 0.25


class PackedDataset(Dataset[Sample]):
    """A map-style dataset over packed folders, whose order changes with `set_epoch`.

    Args:
        folders: One packed folder, or a list of them to blend.
        pad_to: Add samples of padding until the dataset's length is a multiple of this. Give the global
            batch size, so that a distributed sampler does not have to repeat or drop a chunk.
        weights: Each folder's share of the chunks. By default, every chunk comes once an epoch.
        exhausted: What happens when a weighted folder runs out. "stop" ends the epoch, "repeat" starts
            the folder again, and "reweigh" goes on without it. By default, weights that would leave
            chunks out are an error.
        chunk_size: Cut the stored chunks into shorter samples of this many tokens. It must divide the
            folder's chunk size.
        seed: The seed of the order. With seed 0, epoch 0 has the stored order, which is shuffled too.
        follow: Read a folder that `pack` is still writing, and wait up to this many seconds for each
            shard.
        balance: Give the chunks of each step a similar attention cost, so that no rank waits for
            another. Pass True if you train with the default attention, or else "chunk", "group" or
            "document". A step is `pad_to` samples, and the sampler must not shuffle them.
        balance_window: The attention window that training will apply, so that `balance` allows for it.
    """

    def __init__(
        self,
        folders: FolderLike | Sequence[FolderLike],
        *,
        pad_to: int = 1,
        weights: Sequence[float] | None = None,
        exhausted: Exhausted | None = None,
        chunk_size: int | None = None,
        seed: int = 0,
        follow: float | None = None,
        balance: bool | Attention = False,
        balance_window: GrowingWindow | int | None = None,
    ) -> None:
        self._reader = BlendReader(
            folders,
            weights=weights,
            exhausted=exhausted,
            chunk_size=chunk_size,
            seed=seed,
            follow=follow,
        )
        self._span_limits = self._reader.span_limits
        self._epoch = SharedEpoch()
        # This flag is set from `set_epoch` until a loader, or one of its workers, reads a batch.
        self._epoch_is_unread = SharedArray(1)
        self._pad_to: int = check_argument("pad_to", pad_to, kind=int, low=1)
        self._length: int = math.ceil(self._reader.sample_count / self._pad_to) * self._pad_to

        if balance and pad_to == 1:
            raise DefragError(
                "The option balance needs pad_to. Set it to the number of samples that all ranks "
                "take in one step."
            )
        self._reader.prepare_balancing(balance, balance_window)
        self._balancer = self._reader.make_balancer(samples_per_step=self._pad_to)
        self._first_indices: list[int] = []

    def __len__(self) -> int:
        protect_calling_loader(self)  # A Trainer asks for the length before its loader starts.
        if not is_trainer_evaluating():
            self._epoch.follow_accelerate()  # A sampler asks for the length as it starts an epoch.
        return self._length

    def __getitem__(self, index: int) -> Sample:
        return self._read_sample(index, self._epoch.number)

    def _read_sample(self, index: int, epoch: int) -> Sample:
        needs_order = self._balancer is not None or self._reader.has_sections
        if needs_order and len(self._first_indices) < _WATCHED_INDICES:
            self._warn_if_shuffled(index)
        # Indexing a range checks the index, and allows negative ones.
        position = range(self._length)[operator.index(index)]
        return self._reader.read_sample(epoch, position, self._balancer)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Return the samples of a batch. A DataLoader calls this, also through a Subset."""
        protect_calling_fetcher()
        if is_trainer_evaluating() and self._epoch.number != 0:
            # Every evaluation sees the same samples, even of a dataset that is also being trained on.
            return [self._read_sample(index, epoch=0) for index in indices]
        self._epoch_is_unread.values[0] = False
        return [self[index] for index in indices]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Each epoch has its own order.

        Args:
            epoch: The epoch's number, from 0.
        """
        if is_trainer_evaluating():  # Its loader would move a training run back to epoch 0.
            return
        self._epoch.set(epoch)
        self._epoch_is_unread.values[0] = True

    def max_spans(self, batch_size: int, window: GrowingWindow | int | None = None) -> int:
        """Return a `max_spans` for the collator that no batch of this dataset exceeds.

        Args:
            batch_size: The number of samples that are collated together.
            window: The attention window that training will apply, whose cuts add spans.
        """
        return self._span_limits.compute_safe_max_spans(batch_size, get_smallest_window(window))

    def shares(self) -> list[BlendShare]:
        """Return each folder's requested and actual share of an epoch, and its chunks and passes."""
        return self._reader.list_shares()

    def state_dict(self) -> LoaderState:
        """Return the epoch and a digest of the data. The loader's sampler saves the position."""
        return {"data": self._reader.compute_digest(self._pad_to), "epoch": self._epoch.number}

    def load_state_dict(self, state: LoaderState) -> None:
        """Go back to the epoch of a saved state.

        A StatefulDataLoader calls this only when it starts to iterate. If you have set a later epoch
        with `set_epoch` by then, that epoch is kept.

        Args:
            state: A result of `state_dict`, for the same data and settings.
        """
        if state.get("data") != self._reader.compute_digest(self._pad_to):
            raise DefragError(
                "This state was saved with other data or settings. Create the dataset with the "
                "same folders and options as when it was saved."
            )
        is_later_epoch_set = self._epoch_is_unread.values[0] and self._epoch.number > state["epoch"]
        if is_later_epoch_set and is_called_by_stateful_loader():
            warn_of_superseded_state(self._epoch.number, state["epoch"])
        else:
            self._epoch.set(state["epoch"])

    def _warn_if_shuffled(self, index: int) -> None:
        """Note an index, and warn once if the first few show a shuffling sampler, which undoes the order."""
        self._first_indices.append(index)
        if len(self._first_indices) < _WATCHED_INDICES:
            return
        backward_share = (np.diff(self._first_indices) < 0).mean()
        if backward_share <= _MAX_BACKWARD_SHARE:
            return
        problem = "the epochs of --epochs are mixed"
        if self._balancer:
            problem = "balance has no effect"
        log.warning(
            "The sampler shuffles this dataset, but %s unless samples are read in order. With "
            'Trainer, set train_sampling_strategy="sequential".',
            problem,
        )


class PackedStream(ResumableStream):
    """A streaming dataset that divides the chunks of packed folders among ranks and loader workers.

    Args:
        folders: One packed folder, or a list of them to blend.
        batch_size: The loader's batch size, on one rank.
        drop_last: Leave out a last global batch that is not full. By default, samples of padding fill it.
        rank: The data-parallel rank of this process. By default it comes from torch.distributed, or
            else from the launcher's RANK.
        world_size: The number of data-parallel ranks. Give it together with `rank`, or give neither.
        weights: Each folder's share of the chunks. By default, every chunk comes once an epoch.
        exhausted: What happens when a weighted folder runs out. "stop" ends the epoch, "repeat" starts
            the folder again, and "reweigh" goes on without it. By default, weights that would leave
            chunks out are an error.
        chunk_size: Cut the stored chunks into shorter samples of this many tokens. It must divide the
            folder's chunk size.
        seed: The seed of the order. With seed 0, epoch 0 has the stored order, which is shuffled too.
        follow: Read a folder that `pack` is still writing, and wait up to this many seconds for each
            shard.
        balance: Give the chunks of each step a similar attention cost, so that no rank waits for
            another. Pass True if you train with the default attention, or else "chunk", "group" or
            "document".
        balance_window: The attention window that training will apply, so that `balance` allows for it.
    """

    # A worker's position is the number of its next step. The workers take the steps in turn.

    def __init__(
        self,
        folders: FolderLike | Sequence[FolderLike],
        *,
        batch_size: int,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Sequence[float] | None = None,
        exhausted: Exhausted | None = None,
        chunk_size: int | None = None,
        seed: int = 0,
        follow: float | None = None,
        balance: bool | Attention = False,
        balance_window: GrowingWindow | int | None = None,
    ) -> None:
        self._reader = BlendReader(
            folders,
            weights=weights,
            exhausted=exhausted,
            chunk_size=chunk_size,
            seed=seed,
            follow=follow,
        )
        super().__init__(batch_size, rank, world_size)
        self._reader.prepare_balancing(balance, balance_window)
        self._span_limits = self._reader.span_limits
        self._drop_last = drop_last

    def __len__(self) -> int:
        """Return the number of samples that this rank's loader gets in a whole epoch."""
        share = self._ranks.resolve()
        return self._count_steps(share) * self._batch_size * len(share.served_ranks)

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Choose the epoch of the next pass. Each epoch has its own order.

        Args:
            epoch: The epoch's number, from 0.
            step: Skip this many batches of the next pass. Unlike a saved state, this resumes with any
                number of loader workers.
        """
        super().set_epoch(epoch)
        if step is not None:
            step = check_argument("step", step, kind=int, low=0)
            self._resume_request.submit(self._ranks.resolve().rank, step)
            self._end_pass()

    def shares(self) -> list[BlendShare]:
        """Return each folder's requested and actual share of an epoch, and its chunks and passes."""
        return self._reader.list_shares()

    def _count_steps(self, share: RankShare) -> int:
        """Return the number of global batches in an epoch."""
        global_batch = self._batch_size * share.world_size
        full_steps, leftover = divmod(self._reader.sample_count, global_batch)
        if leftover > 0 and not self._drop_last:
            return full_steps + 1
        return full_steps

    def _compute_data_digest(self, share: RankShare) -> str:
        return self._reader.compute_digest(samples_per_step=self._batch_size * share.world_size)

    def _make_start_position(self, step: int) -> int:
        return step + get_worker().number

    def _split_position_among_workers(self, state: LoaderState) -> int:
        return self._make_start_position(step=state["position"])

    def _generate_steps(self, state: LoaderState, share: RankShare) -> Iterator[StreamStep]:
        """Yield this worker's steps: the one at the state's position, and then one in each round."""
        worker = get_worker()
        global_batch = state["global_batch"]
        sample_count = self._reader.sample_count
        leftover = sample_count % global_batch
        if self._drop_last and leftover > 0 and worker.number == 0:
            log.warning(
                "The option drop_last leaves %d of %d chunks out of this epoch.",
                leftover,
                sample_count,
            )

        balancer = self._reader.make_balancer(samples_per_step=global_batch)
        indices = share.list_sample_indices(self._batch_size)
        for step in range(state["position"], self._count_steps(share), worker.worker_count):
            samples = [
                self._reader.read_sample(state["epoch"], step * global_batch + index, balancer)
                for index in indices
            ]
            next_step = step + worker.worker_count
            # Unlike a lambda, a partial can be pickled with the stream for a spawned worker.
            yield StreamStep(samples, compute_next_position=partial(int, next_step))


class LengthSortedSampler(Sampler[list[int]]):
    """A batch sampler that puts examples of similar length together, so that batches need little padding.

    Every example comes once an epoch, and all ranks take the same number of steps. So the batches of
    the last step may be smaller than `batch_size`, or larger by one.

    Args:
        lengths: The length of each example of the dataset.
        batch_size: The number of examples in a batch, on one rank.
        seed: The seed of the order of the batches.
        rank: The data-parallel rank of this process. By default it comes from torch.distributed, or
            else from the launcher's RANK.
        world_size: The number of data-parallel ranks. Give it together with `rank`, or give neither.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._seed = seed
        self._epoch = SharedEpoch()
        self._ranks = RankResolver(rank, world_size)
        self._batch_size: int = check_argument("batch_size", batch_size, kind=int, low=1)
        self._count_steps(self._ranks.resolve())  # Too few examples fail now, and not later.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Each epoch has its own order.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._epoch.set(epoch)

    def __len__(self) -> int:
        share = self._ranks.resolve()
        return self._count_steps(share) * len(share.served_ranks)

    def __iter__(self) -> Iterator[list[int]]:
        self._epoch.follow_accelerate()
        share = self._ranks.resolve()
        rng = np.random.default_rng([self._seed, self._epoch.number])
        global_batches = batch_by_length(self._lengths, self._batch_size * share.world_size, rng)
        if len(global_batches) > self._count_steps(share):
            # The last has too few examples to give each rank one, so it joins the one before it.
            global_batches[-2:] = [np.concatenate(global_batches[-2:])]
        return (
            global_batch[rank :: share.world_size].tolist()
            for global_batch in global_batches
            for rank in share.served_ranks
        )

    def _count_steps(self, share: RankShare) -> int:
        """Return the steps of an epoch. Leftover examples get a step only if each rank can have one."""
        example_count = len(self._lengths)
        if example_count < share.world_size:
            raise DefragError(
                f"{example_count} examples are too few for {share.world_size} ranks. Each rank "
                "needs at least one."
            )
        full_steps, leftover = divmod(example_count, self._batch_size * share.world_size)
        if leftover >= share.world_size:
            return full_steps + 1
        return full_steps


class BlendReader:
    """Random access to the samples of one or more packed folders, in the order of any epoch.

    Its arguments are those of `PackedDataset`. A corpus is the number of a folder in `folders`.
    """

    def __init__(
        self,
        folders: FolderLike | Sequence[FolderLike],
        *,
        weights: Sequence[float] | None,
        exhausted: Exhausted | None,
        chunk_size: int | None,
        seed: int,
        follow: float | None,
    ) -> None:
        self._is_blend = isinstance(folders, list | tuple)
        folder_list = cast(Sequence[FolderLike], folders if self._is_blend else [folders])
        self._folders = [_open_folder(folder, follow) for folder in folder_list]
        check_blendable(self._folders, same_size=not chunk_size)
        check_once_that_they_can_be_combined(
            [folder for folder in self._folders if isinstance(folder, StoredFolder)]
        )

        layout = self._folders[0].layout
        if chunk_size is None:
            chunk_size = layout["chunk_size"]
        self._sample_size: int = check_argument("chunk_size", chunk_size, kind=int, low=2)
        self._has_targets = any_has_targets(self._folders)
        self._pad_id = layout["pad_id"]
        sample_counts = [_count_samples(folder, self._sample_size) for folder in self._folders]

        # A folder that is still being written has no manifest yet.
        manifests = [
            folder.manifest for folder in self._folders if isinstance(folder, StoredFolder)
        ]
        self._is_finished = len(manifests) == len(self._folders)
        self._kept_fields = [name for manifest in manifests for name in manifest.get("fields", ())]
        # A folder may itself be a stored blend, whose chunks say which source they came from.
        self._has_sources = any(list_source_names(manifest) for manifest in manifests)
        max_fragments = None
        if self._is_finished:
            max_fragments = max(get_max_fragments(manifest["report"]) for manifest in manifests)
        self.span_limits = SpanLimits(
            self._sample_size, max_fragments, self._folders, may_repeat=exhausted == "repeat"
        )

        sections = [
            [
                chunks * folder.chunk_size // self._sample_size
                for chunks in list_section_chunks(folder.layout)
            ]
            for folder in self._folders
        ]
        #: Whether a folder has several epochs, which a sampler that shuffles would mix.
        self.has_sections = any(len(of_folder) > 1 for of_folder in sections)
        self._blend = Blend(sections, weights, exhausted, seed)
        #: The number of samples in an epoch, not counting samples of padding.
        self.sample_count = len(self._blend)
        jobs = [folder.layout["job"] for folder in self._folders]
        self._order_digest = compute_digest(
            [jobs, sample_counts, self._blend.weights.tolist(), self.sample_count, seed]
        )
        # The page of the order that was last asked for: its epoch and first position, and its content.
        self._cached_page: tuple[int, int] | None = None
        self._cached_order: tuple[Array, Array] = (np.zeros(0), np.zeros(0))
        # With balancing, these have an entry for each folder.
        self._costs: list[AttentionCosts] = []
        self._cost_digests: list[str] = []

    def prepare_balancing(
        self, balance: Attention | bool, window: GrowingWindow | int | None
    ) -> None:
        """Read the attention cost of every sample, if `balance` is True or names an attention mode."""
        if not balance:
            if window:
                raise DefragError(
                    "The option balance_window has no effect without balance. Set balance too, or "
                    "leave it out."
                )
            return
        if not self._is_finished:
            raise DefragError(
                "The option balance needs every chunk's spans beforehand, so it cannot follow a "
                "run that is still writing. Wait for `pack` to finish, or leave balance out."
            )
        for folder in self._folders:
            attention = resolve_attention(balance, folder.layout)
            costs = AttentionCosts(folder, attention, self._sample_size, window)
            self._costs.append(costs)
            self._cost_digests.append(xxhash.xxh3_64_hexdigest(costs.table.tobytes()))

    def make_balancer(self, samples_per_step: int) -> Balancer | None:
        """Return a balancer for `read_sample`, or None if balancing is off."""
        if not self._costs:
            return None
        return Balancer(samples_per_step, self._blend.list_sections())

    def compute_digest(self, samples_per_step: int) -> str:
        """Return a digest of all that decides the order. Only a balanced order depends on the step size."""
        if not self._costs:
            return self._order_digest
        return compute_digest(
            [self._order_digest, self._cost_digests, samples_per_step, STEPS_PER_STRETCH]
        )

    def list_shares(self) -> list[BlendShare]:
        """Return what each folder contributes to an epoch."""
        return self._blend.shares([str(folder.path) for folder in self._folders])

    def read_sample(self, epoch: int, position: int, balancer: Balancer | None) -> Sample:
        """Return the sample at a position of an epoch. Beyond the epoch's end, it is all padding."""
        if position < self.sample_count:
            if balancer is not None:
                look_up_costs = partial(self._look_up_costs, epoch)
                position = balancer.find_plain_position(epoch, position, look_up_costs)
            corpus, sample_number = self._find_sample(epoch, position)
            sample = self._read_from_folder(corpus, sample_number)
        else:
            sample = self._make_padding()
        sample["epoch"] = epoch
        sample.span_limits = self.span_limits
        return sample

    def _look_up_costs(self, epoch: int, first: int, stop: int, step: int) -> Array:
        """Return the attention costs at the positions first:stop of an epoch, at this training step."""
        corpora, sample_numbers = self._list_samples(first, stop, epoch)
        costs = np.empty(len(sample_numbers))
        for corpus, rows in group_rows_by_value(corpora):
            costs[rows] = self._costs[corpus].at_step(step)[sample_numbers[rows]]
        return costs

    def _list_samples(self, first: int, stop: int, epoch: int) -> tuple[Array, Array]:
        """Return the corpus at each of the positions first:stop, and the sample's number within it.

        The blend counts a folder's samples section by section. They are renumbered as
        `_read_from_folder` counts them, which differs if a chunk is cut into several samples.
        """
        corpora, numbers = self._blend.chunks_at_positions(first, stop, epoch)
        for corpus, rows in group_rows_by_value(corpora):
            folder = self._folders[corpus]
            samples_per_chunk = folder.chunk_size // self._sample_size
            section_chunks = np.array(list_section_chunks(folder.layout))
            first_chunks = lengths_to_offsets(section_chunks)
            sections = first_chunks.searchsorted(numbers[rows] // samples_per_chunk, "right") - 1
            in_section = numbers[rows] - first_chunks[sections] * samples_per_chunk
            parts, chunks = np.divmod(in_section, section_chunks[sections])
            numbers[rows] = parts * len(folder) + first_chunks[sections] + chunks
        return corpora, numbers

    def _find_sample(self, epoch: int, position: int) -> tuple[int, int]:
        """Return the corpus that is served at this position, and the sample's number within it."""
        page_size = _SAMPLES_PER_ORDER_PAGE
        if self.sample_count <= _MAX_SAMPLES_IN_WHOLE_ORDER:
            page_size = self.sample_count
        first = position - position % page_size
        if self._cached_page != (epoch, first):
            stop = min(first + page_size, self.sample_count)
            self._cached_order = self._list_samples(first, stop, epoch)
            self._cached_page = (epoch, first)
        corpora, sample_numbers = self._cached_order
        return int(corpora[position - first]), int(sample_numbers[position - first])

    def _read_from_folder(self, corpus: int, sample_number: int) -> Sample:
        """Read one sample of a folder, and note in it where it came from.

        If chunks are cut into several samples, the first parts of all chunks are numbered before all
        the second parts. The parts of one chunk thus lie far apart, and the stored order stays shuffled.
        """
        folder = self._folders[corpus]
        part, chunk_number = divmod(sample_number, len(folder))
        token_range = WHOLE_CHUNK
        if self._sample_size < folder.chunk_size:
            token_range = slice(part * self._sample_size, (part + 1) * self._sample_size)

        shard, row = folder.locate(chunk_number)
        spans = shard.spans[shard.starts[row] : shard.starts[row + 1]]
        docs = spans["doc"][find_fragments_in_range(spans, token_range)].tolist()
        sample = make_sample(shard, row, token_range)
        sample["chunk"] = chunk_number
        sample["docs"] = docs
        for (
            name
        ) in self._kept_fields:  # Another folder of the blend may keep fields that this lacks.
            sample.setdefault(name, [None] * len(docs))

        if self._is_blend:
            sample["corpus_idx"] = corpus
        elif self._has_sources:
            has_tokens = shard.token_counts[row] > 0  # Removals may have emptied the chunk.
            sample["corpus_idx"] = int(shard.sources(np.array(row))) if has_tokens else -1
        return sample

    def _make_padding(self) -> Sample:
        """Return a sample of padding that has the same keys as the real samples."""
        sample = make_padding_sample(
            self._sample_size,
            self._pad_id,
            has_targets=self._has_targets,
            kept_fields=self._kept_fields,
        )
        sample["chunk"] = -1
        sample["docs"] = []
        if self._is_blend or self._has_sources:
            sample["corpus_idx"] = -1
        return sample


def _open_folder(folder: FolderLike, follow: float | None) -> FolderReader:
    """Open a packed folder. With `follow`, a number of seconds to wait, it may still be being written."""
    if follow is None or isinstance(folder, PackedFolder):
        return open_complete_folder(folder)
    path = parse_location(folder)
    if isinstance(path, Url):
        raise DefragError(
            f"The option follow needs a disk, because nothing arrives in {path} until all of it is "
            "packed. Wait for `pack` to finish, and leave follow out."
        )
    followed = FollowedFolder(path, check_argument("follow", follow, kind=float, low=0))
    if find_job_folder(followed.path):
        return followed
    # The folder is finished, and so its manifest tells more: its split, its sources and its fields.
    return open_complete_folder(folder)


def _count_samples(folder: FolderReader, sample_size: int) -> int:
    """Return how many samples of this size a folder's chunks give, if they can be cut to that size."""
    if folder.chunk_size % sample_size != 0:
        raise DefragError(
            f"The chunk_size {sample_size} does not divide {folder.path}'s chunk size, "
            f"{folder.chunk_size}. Choose one that does, or repack the folder to that length with "
            "`defrag pack`."
        )
    if folder.layout["has_targets"] and folder.chunk_size != sample_size:
        raise DefragError(
            f"{folder.path} holds fine-tuning examples, which re-cutting would split. Leave "
            "chunk_size out, or repack the folder to that length with `defrag pack`."
        )
    if folder.layout.get("has_frames") and folder.chunk_size != sample_size:
        raise DefragError(
            f"{folder.path} has the layout of --repo-format or --fim, which re-cutting would break. "
            "Repack it to that length with `defrag pack`."
        )
    return len(folder) * folder.chunk_size // sample_size
