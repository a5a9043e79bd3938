"""Datasets over one packed folder, or a weighted blend of several."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import Dataset

from .._folder.following import FollowedFolder
from .._folder.manifest import source_names
from .._folder.output import job_folder
from .._folder.reader import Shards, StoredFolder, refuse_unlike
from .._options.options import Attention, Exhausted
from .._packed_folder import Folder, PackedFolder, stored
from .._serve.layout import chosen_attention
from .._serve.order import WINDOW, Balancer, Blend, BlendShare, attention_costs
from .._support.arrays import Array, rows_by_value
from .._support.errors import DefragError, checked_argument, log
from .._support.files import digest_of
from ._samples import Sample, fragments_in, padding_sample, sample_of
from ._stream import Epoch, Stream, worker

_WHOLE_ORDER = 1 << 20  # positions; a longer order is worked out a stretch at a time
_STRETCH = 512
_WATCHED = 32  # samples


def _opened(folder: Folder, follow: float | None) -> Shards:
    if follow is None or isinstance(folder, PackedFolder):
        return stored(folder)
    followed = FollowedFolder(Path(folder), checked_argument("follow", follow, kind=float, low=0))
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
    """

    def __init__(
        self,
        folders: Folder | Sequence[Folder],
        *,
        pad_to: int = 1,
        weights: Sequence[float] | None = None,
        exhausted: Exhausted = "stop",
        chunk_size: int | None = None,
        seed: int = 0,
        follow: float | None = None,
        balance: bool | Attention = False,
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

        self._blend, self._epoch = Blend(sizes, weights, exhausted, seed), Epoch()
        #: How many samples are not padding.
        self._count = len(self._blend)
        self._stretch = self._count if self._count <= _WHOLE_ORDER else _STRETCH
        self._held: tuple[tuple[int, int], Array, Array] | None = None
        jobs = [folder.layout["job"] for folder in self._folders]
        self._identity = digest_of([jobs, sizes, self._blend.weights.tolist(), self._count, seed])
        if weights is not None and (self._blend.counts < sizes).any():
            used = ", ".join(f"{s['passes']:.0%} of {s['folder']}" for s in self.shares())
            log.warning("an epoch stops when one corpus runs out, and so uses %s", used)

        self._pad_to: int = checked_argument("pad_to", pad_to, kind=int, low=1)
        self._balancer: Balancer | None = None
        self._asked: list[int] = []
        if balance and pad_to == 1:
            raise DefragError("balance needs pad_to: the samples that all ranks take in one step")
        if balance:
            self._balance(balance, self._pad_to)

    def __len__(self) -> int:
        return self._count + -self._count % self._pad_to

    def __getitem__(self, index: int) -> Sample:
        if self._balancer and len(self._asked) < _WATCHED:
            self._watch_order(index)
        return self._at(self._epoch.number, range(len(self))[operator.index(index)])

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def shares(self) -> list[BlendShare]:
        """For each folder: the share asked for, the actual one, its chunks, and its passes."""
        return self._blend.shares([str(folder.path) for folder in self._folders])

    def state_dict(self) -> dict[str, Any]:
        """The position belongs to the loader's sampler."""
        return {"data": self._identity, "epoch": self._epoch.number}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("data") != self._identity:
            raise DefragError("this state was saved with other data or settings")
        self.set_epoch(state["epoch"])

    def _balance(self, attention: Attention | bool, step: int) -> None:
        if not all(isinstance(folder, StoredFolder) for folder in self._folders):
            problem = "needs every chunk's spans beforehand, so it cannot follow a run"
            raise DefragError(f"balance {problem}")
        chosen = chosen_attention(attention, self._has_targets)
        self._costs = [attention_costs(folder, chosen, self._size) for folder in self._folders]
        self._balancer = Balancer(step, self._count)
        digests = [xxhash.xxh3_64_hexdigest(costs.tobytes()) for costs in self._costs]
        self._identity = digest_of([self._identity, digests, step, WINDOW])

    def _costs_at(self, epoch: int, first: int, stop: int) -> Array:
        corpora, numbers = self._blend.stretch(first, stop, epoch)
        found = np.empty(len(numbers))
        for corpus, at in rows_by_value(corpora):
            found[at] = self._costs[corpus][numbers[at]]
        return found

    def _watch_order(self, index: int) -> None:
        """A sampler that shuffles would undo the balance."""
        self._asked.append(index)
        if len(self._asked) == _WATCHED and (np.diff(self._asked) < 0).mean() > 0.25:
            advice = 'with Trainer, set train_sampling_strategy="sequential"'
            log.warning("balance has no effect unless samples are read in order; %s", advice)

    def _at(self, epoch: int, position: int) -> Sample:
        """The sample at any position of any epoch. Beyond the end, it is padding."""
        if position < self._count:
            found = self._read(*self._source(epoch, position))
        else:
            found = padding_sample(self._size, self._pad_id, self._has_targets, self._fields)
            found.update(chunk=-1, docs=[])
            if self._blended or self._has_sources:
                found["corpus_idx"] = -1
        found["epoch"] = epoch
        return found

    def _source(self, epoch: int, position: int) -> tuple[int, int]:
        """The folder that is served at this position, and the number of its sample."""
        if self._balancer:
            position = self._balancer.source(epoch, position, partial(self._costs_at, epoch))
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
        exhausted: Exhausted = "stop",
        chunk_size: int | None = None,
        seed: int = 0,
        follow: float | None = None,
        balance: bool | Attention = False,
    ) -> None:
        options: dict[str, Any] = {"chunk_size": chunk_size, "seed": seed, "follow": follow}
        self._dataset = PackedDataset(folders, weights=weights, exhausted=exhausted, **options)
        super().__init__(batch_size, rank, world_size)
        if balance:
            self._dataset._balance(balance, self._global_batch)
        self._identity, chunks = self._dataset._identity, len(self._dataset)
        self._steps, rest = divmod(chunks, self._global_batch)
        if rest and drop_last:
            log.warning("drop_last leaves %d of %d chunks out of each epoch", rest, chunks)
        elif rest:
            self._steps += 1

    def __len__(self) -> int:
        return int(self._steps * self._batch_size)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """`step` skips so many batches: a way to resume with another number of loader workers."""
        self._epoch.set(epoch, step)

    def shares(self) -> list[BlendShare]:
        return self._dataset.shares()

    def _start(self) -> int:
        return self._epoch.first_step + worker()[0]

    def _batches(self, epoch: int, position: int) -> Iterator[tuple[list[Sample], int]]:
        workers, size = worker()[1], self._global_batch
        for step in range(position, self._steps, workers):
            places = range(step * size + self._rank, (step + 1) * size, self._ranks)
            yield [self._dataset._at(epoch, place) for place in places], step + workers
