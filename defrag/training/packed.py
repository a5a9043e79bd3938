"""Datasets over one packed folder, or a weighted blend of several.

A batch sampler that puts examples of like length together.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import Dataset, Sampler

from defrag.batches.layout import chosen_attention
from defrag.batches.order import STRETCH, Balancer, Blend, BlendShare, sorted_batches
from defrag.folder.following import FollowedFolder
from defrag.folder.manifest import source_names
from defrag.folder.output import job_folder
from defrag.folder.reader import Shards, StoredFolder, refuse_unlike
from defrag.folder.report import most_fragments
from defrag.options import Attention, Exhausted
from defrag.packed_folder import Folder, PackedFolder, stored
from defrag.support.arrays import Array, rows_by_value
from defrag.support.errors import DefragError, checked_argument, log
from defrag.support.files import digest_of
from defrag.support.stores import Url, place_of
from defrag.training.ranks import Epoch, Ranks, Share, State, worker
from defrag.training.samples import Bounds, Sample, fragments_in, padding_sample, sample_of
from defrag.training.stream import Step, Stream
from defrag.training.window import GrowingWindow, WindowCosts, smallest

_WHOLE_ORDER = 1 << 20  # positions; a longer order is worked out a stretch at a time
_AT_A_TIME = 512
_WATCHED = 32  # samples


def _opened(folder: Folder, follow: float | None) -> Shards:
    if follow is None or isinstance(folder, PackedFolder):
        return stored(folder)
    if isinstance(path := place_of(folder), Url):
        raise DefragError(f"follow needs a disk: nothing arrives in {path} before all is packed")
    followed = FollowedFolder(path, checked_argument("follow", follow, kind=float, low=0))
    # A finished folder says more of itself: its side, its sources and its fields.
    return followed if job_folder(followed.path) else stored(folder)


def _sample_count(folder: Shards, size: int) -> int:
    """How many samples of `size` tokens its chunks are cut into."""
    if folder.chunk_size % size:
        raise DefragError(f"{size} does not divide {folder.path}'s chunk size, {folder.chunk_size}")
    if folder.layout["has_targets"] and folder.chunk_size != size:
        raise DefragError(f"{folder.path} holds fine-tuning examples, which re-cutting would split")
    return len(folder) * folder.chunk_size // size


class PackedDataset(Dataset[Sample]):
    """A map-style dataset, whose order changes with `set_epoch`.

    Args:
        folders, weights, exhausted, seed: One packed folder or a blend, as for `defrag.shuffle`.
        pad_to: Samples of padding make its length a multiple of this global batch size, so that a
            distributed sampler need neither repeat nor drop a chunk.
        chunk_size: Re-cut the chunks to this divisor of their length.
        follow: Seconds to wait for each shard of a `pack` that is still writing.
        balance: Give the chunks of each step a like attention cost, under the default attention or
            the one named. A step is `pad_to` samples, which must then be read in order.
        balance_window: The window that training will apply, so that `balance` allows for it.
    """

    def __init__(
        self,
        folders: Folder | Sequence[Folder],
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
        self._blended = isinstance(folders, list | tuple)
        given: Any = folders if self._blended else [folders]
        self._folders = [_opened(folder, follow) for folder in given]
        refuse_unlike(self._folders, same_size=not chunk_size)
        first = self._folders[0].layout
        size = first["chunk_size"] if chunk_size is None else chunk_size
        self._size: int = checked_argument("chunk_size", size, kind=int, low=2)
        self._has_targets, self._pad_id = first["has_targets"], first["pad_id"]
        sizes = [_sample_count(folder, self._size) for folder in self._folders]
        manifests = [f.manifest for f in self._folders if isinstance(f, StoredFolder)]
        self._fields = [name for manifest in manifests for name in manifest.get("fields", ())]
        self._has_sources = any(map(source_names, manifests))
        is_finished = len(manifests) == len(self._folders)
        most = max(most_fragments(own["report"]) for own in manifests) if is_finished else None
        self._bounds = Bounds(self._size, most, self._folders, exhausted == "repeat")

        self._blend, self._epoch = Blend(sizes, weights, exhausted, seed), Epoch()
        #: How many samples are not padding.
        self._count = len(self._blend)
        self._stretch = self._count if self._count <= _WHOLE_ORDER else _AT_A_TIME
        self._held: tuple[tuple[int, int], Array, Array] | None = None
        jobs = [folder.layout["job"] for folder in self._folders]
        self._digest = digest_of([jobs, sizes, self._blend.weights.tolist(), self._count, seed])

        self._pad_to: int = checked_argument("pad_to", pad_to, kind=int, low=1)
        self._length: int = self._count + -self._count % self._pad_to
        self._asked: list[int] = []
        if balance and pad_to == 1:
            raise DefragError("balance needs pad_to: the samples that all ranks take in one step")
        self._costs = self._attention_costs(balance, balance_window)
        self._balancer = self._balancer_for(self._pad_to)

    def __len__(self) -> int:
        self._epoch.follow_accelerate()  # a sampler asks for the length as it starts an epoch
        return self._length

    def __getitem__(self, index: int) -> Sample:
        if self._balancer and len(self._asked) < _WATCHED:
            self._watch_order(index)
        return self._at(
            self._epoch.number, range(self._length)[operator.index(index)], self._balancer
        )

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def max_spans(self, batch_size: int, window: GrowingWindow | int | None = None) -> int:
        """A `max_spans` for the collator that no batch of this size exceeds, under this window."""
        return self._bounds.enough(batch_size, smallest(window))

    def shares(self) -> list[BlendShare]:
        """For each folder: the share asked for, the actual one, its chunks, and its passes."""
        return self._blend.shares([str(folder.path) for folder in self._folders])

    def state_dict(self) -> dict[str, Any]:
        """The position belongs to the loader's sampler."""
        return {"data": self._identity(self._pad_to), "epoch": self._epoch.number}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("data") != self._identity(self._pad_to):
            raise DefragError("this state was saved with other data or settings")
        self.set_epoch(state["epoch"])

    def _attention_costs(
        self, attention: Attention | bool, window: GrowingWindow | int | None
    ) -> list[WindowCosts]:
        if not attention:
            if window:
                raise DefragError("balance_window has no effect without balance")
            return []
        if not all(isinstance(folder, StoredFolder) for folder in self._folders):
            problem = "needs every chunk's spans beforehand, so it cannot follow a run"
            raise DefragError(f"balance {problem}")
        chosen = chosen_attention(attention, self._has_targets)
        costs = [WindowCosts(folder, chosen, self._size, window) for folder in self._folders]
        self._cost_digests = [xxhash.xxh3_64_hexdigest(own.table.tobytes()) for own in costs]
        return costs

    def _balancer_for(self, step: int) -> Balancer | None:
        return Balancer(step, self._count) if self._costs else None

    def _identity(self, step: int) -> str:
        if not self._costs:
            return self._digest
        return digest_of([self._digest, self._cost_digests, step, STRETCH])

    def _costs_at(self, epoch: int, first: int, stop: int, step: int) -> Array:
        corpora, numbers = self._blend.stretch(first, stop, epoch)
        found = np.empty(len(numbers))
        for corpus, at in rows_by_value(corpora):
            found[at] = self._costs[corpus].at(step)[numbers[at]]
        return found

    def _watch_order(self, index: int) -> None:
        """A sampler that shuffles would undo the balance."""
        self._asked.append(index)
        if len(self._asked) == _WATCHED and (np.diff(self._asked) < 0).mean() > 0.25:
            advice = 'with Trainer, set train_sampling_strategy="sequential"'
            log.warning("balance has no effect unless samples are read in order; %s", advice)

    def _at(self, epoch: int, position: int, balancer: Balancer | None) -> Sample:
        """The sample at any position of any epoch. Beyond the end, it is padding."""
        if position < self._count:
            if balancer:
                position = balancer.source(epoch, position, partial(self._costs_at, epoch))
            found = self._read(*self._source(epoch, position))
        else:
            found = padding_sample(self._size, self._pad_id, self._has_targets, self._fields)
            found.update(chunk=-1, docs=[])
            if self._blended or self._has_sources:
                found["corpus_idx"] = -1
        found["epoch"], found.bounds = epoch, self._bounds
        return found

    def _source(self, epoch: int, position: int) -> tuple[int, int]:
        """The folder that is served at this position, and the number of its sample."""
        first = position - position % self._stretch
        if self._held is None or self._held[0] != (epoch, first):
            stop = min(first + self._stretch, self._count)
            self._held = (epoch, first), *self._blend.stretch(first, stop, epoch)
        _, corpora, numbers = self._held
        return int(corpora[position - first]), int(numbers[position - first])

    def _read(self, corpus: int, number: int) -> Sample:
        folder, cut = self._folders[corpus], slice(None)
        # Parts of one chunk lie a whole pass apart, so that the stored order stays shuffled.
        part, index = divmod(number, len(folder))
        if self._size < folder.chunk_size:
            cut = slice(part * self._size, (part + 1) * self._size)
        shard, row = folder.locate(index)
        spans = shard.spans[shard.starts[row] : shard.starts[row + 1]]
        docs = spans["doc"][fragments_in(spans, cut)].tolist()
        found = sample_of(shard, row, cut)
        found.data |= {"chunk": index, "docs": docs}
        for name in self._fields:  # another folder of the blend may keep more
            found.setdefault(name, [None] * len(docs))
        if self._blended:
            found["corpus_idx"] = corpus
        elif self._has_sources:
            found["corpus_idx"] = int(shard.sources(np.array(row))) if shard.loads[row] else -1
        return found


class PackedStream(Stream):
    """A streaming dataset that shares the chunks out among ranks and DataLoader workers.

    `batch_size` must be the loader's. The last global batch is filled with samples of padding, or
    with `drop_last` left out. The other options are those of PackedDataset.
    """

    def __init__(
        self,
        folders: Folder | Sequence[Folder],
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
        options: dict[str, Any] = {"chunk_size": chunk_size, "seed": seed, "follow": follow}
        self._dataset = PackedDataset(folders, weights=weights, exhausted=exhausted, **options)
        super().__init__(batch_size, rank, world_size)
        self._dataset._costs = self._dataset._attention_costs(balance, balance_window)
        self._drop_last, self._bounds = drop_last, self._dataset._bounds

    def __len__(self) -> int:
        share = self._ranks.share()
        return self._step_count(share) * len(share.places(self._batch_size))

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """`step` skips so many batches of the next pass: a way to resume with other workers."""
        super().set_epoch(epoch)
        if step is not None:
            step = checked_argument("step", step, kind=int, low=0)
            self._resumption.ask(self._ranks.share().rank, step)
            self._end_pass()

    def shares(self) -> list[BlendShare]:
        return self._dataset.shares()

    def _step_count(self, share: Share) -> int:
        steps, rest = divmod(self._dataset._count, self._batch_size * share.world_size)
        return steps + 1 if rest and not self._drop_last else steps

    def _identity(self, share: Share) -> str:
        return self._dataset._identity(self._batch_size * share.world_size)

    def _start(self, step: int) -> int:
        return step + worker()[0]

    def _for_worker(self, state: State) -> int:
        return self._start(state["position"])

    def _steps(self, state: State, share: Share) -> Iterator[Step]:
        (number, workers), size, chunks = worker(), state["global_batch"], self._dataset._count
        if self._drop_last and chunks % size and not number:
            log.warning("drop_last leaves %d of %d chunks out of this epoch", chunks % size, chunks)
        balancer = self._dataset._balancer_for(size)
        for step in range(state["position"], self._step_count(share), workers):
            places = (step * size + place for place in share.places(self._batch_size))
            samples = [self._dataset._at(state["epoch"], place, balancer) for place in places]
            yield samples, partial(int, step + workers)


class LengthSortedSampler(Sampler[list[int]]):
    """Every example comes once an epoch, and all ranks take the same number of steps.

    So the last step's batches may be smaller, or by one larger, than `batch_size`.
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
        self._lengths, self._seed, self._epoch = np.array(lengths, np.int64), seed, Epoch()
        self._ranks = Ranks(rank, world_size)
        self._batch_size: int = checked_argument("batch_size", batch_size, kind=int, low=1)
        self._step_count(self._ranks.share())

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def __len__(self) -> int:
        share = self._ranks.share()
        return self._step_count(share) * len(share.ranks)

    def __iter__(self) -> Iterator[list[int]]:
        self._epoch.follow_accelerate()
        share, rng = self._ranks.share(), np.random.default_rng([self._seed, self._epoch.number])
        steps = sorted_batches(self._lengths, self._batch_size * share.world_size, rng)
        if len(steps) > self._step_count(share):  # too few are left to give each rank one
            steps[-2:] = [np.concatenate(steps[-2:])]
        return (step[rank :: share.world_size].tolist() for step in steps for rank in share.ranks)

    def _step_count(self, share: Share) -> int:
        count, ranks = len(self._lengths), share.world_size
        if count < ranks:
            raise DefragError(f"{count} examples are too few for {ranks} ranks")
        steps, rest = divmod(count, self._batch_size * ranks)
        return steps + 1 if rest >= ranks else steps
