"""Pack while training: raw records in, chunks out, one buffer at a time."""

import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Unpack

from defrag.documents.buffer import KEPT, Buffer
from defrag.folder.reader import refuse_mixed_sides
from defrag.folder.shards import Chunks
from defrag.options import PackOptions, Settings, described
from defrag.plan.planner import Packer
from defrag.plan.spans import joined
from defrag.read.inputs import Inputs, as_paths, find_sources, packed_inputs, refuse_unused
from defrag.read.records import LazyRows, Rows, absent_fields, refuse_absent
from defrag.run.gathering import gather_batches
from defrag.run.inheriting import inherit_ties
from defrag.run.job import Setup
from defrag.support.arrays import Array, random_stream
from defrag.support.errors import DefragError, log
from defrag.support.files import digest_of
from defrag.tokenize.load import TokenizerSource, load_tokenizer
from defrag.training.inputs import ITEMS_PER_BLOCK, Items
from defrag.training.positions import (
    Position,
    Served,
    corpus_digest,
    earlier_position,
    is_tokenized_as_before,
    records_digest,
    tokens_digest,
    unserved,
)
from defrag.training.ranks import Share, State, first_given, has_group, worker
from defrag.training.samples import Bounds, padding_sample, sample_of
from defrag.training.stream import Step, Stream
from retrievers import values

_BUFFER_DOCUMENTS = 16_384
_BUFFER_BYTES = 128 << 20  # of input, so that long documents cannot fill the memory
_SETS_REMEMBERED = 1 << 19
# The options that say which documents a buffer has. A saved state outlasts a change of any other.
_OF_POSITION = (
    "format encoding newline_marker token_dtype limit text_field text_template seed buffer_size "
    "keep_together"
)
_made = Counter[str]()  # streams of each setting

# A buffer's first block and row, and its records.
_Records = tuple[tuple[int, int], list[Rows]]


class OnTheFlyStream(Stream):
    """A streaming dataset over files or any iterable.

    DataLoader workers share the input out. Every rank plans the same buffers and takes its part of
    each batch, which keeps the ranks in step; with many ranks, run `pack` beforehand instead.
    """

    @described
    def __init__(
        self,
        inputs: Inputs,
        *,
        tokenizer: TokenizerSource | None = None,
        chunk_size: int,
        batch_size: int,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[PackOptions],
    ) -> None:
        """`batch_size`, `rank` and `world_size` are as for PackedStream; the rest as for `pack`."""
        settings = Settings.of(chunk_size, {"buffer_size": _BUFFER_DOCUMENTS, **options})
        settings.refuse_those_of_pack("a stream")
        packed, paths = packed_inputs(inputs), as_paths(inputs)
        refuse_mixed_sides(packed, has_others=len(packed) < len(paths or ()))
        # Saved states depend on ties, so what a folder from before `ties` had stays uninherited.
        runs = [run for folder in packed for run in folder.runs if "ties" in run]
        heritage = inherit_ties(settings, packed, runs)
        self._settings = settings = heritage.settings
        packer, loaded = Packer(settings), load_tokenizer(tokenizer, settings.options, packed)
        self._setup = Setup(packer, loaded, heritage)
        required, chosen = self._setup.tokenizing.required, dict[str, Any](settings.options)
        self._items = items = Items(inputs, chosen["limit"], required) if paths is None else None
        # Sets and links reach across blocks, so workers then take turns by whole buffers.
        self._shares_buffers = packer.tying.clustering and not (items and items.shares_itself)
        self._bounds = Bounds(chunk_size, settings.options["max_spans"])
        self._said: set[str] = set()
        self._sources, self._is_compared, self._folders = [], False, packed
        super().__init__(batch_size, rank, world_size)
        if paths is not None:
            scratch = tempfile.mkdtemp(prefix="defrag-")
            Finalize(self, shutil.rmtree, [scratch], exitpriority=0)  # never in a forked worker
            self._sources = find_sources(inputs, loaded.reading(settings), Path(scratch))
        refuse_unused(settings, inputs, self._sources)
        if required and (items is None or items.is_sized):
            refuse_absent(
                absent_fields(required, (read() for read in self._blocks(0))), bool(packed)
            )
        given = {name: chosen[name] for name in _OF_POSITION.split() if chosen[name]}
        self._shape = digest_of([given, chunk_size, loaded.vocabulary.digest, self._shares_buffers])
        _made[self._shape] += 1
        self._name = f"defrag/{self._shape}/{_made[self._shape]}"  # the same on every rank
        self._corpus = items.digest() if items else corpus_digest(self._sources)
        self._refuse_split_input(self._ranks.share())

    def set_epoch(self, epoch: int) -> None:
        self._refuse_split_input(self._ranks.share())
        super().set_epoch(epoch)

    def _refuse_split_input(self, share: Share) -> None:
        """Each rank takes a part of what it plans, so unlike inputs lose the other parts."""
        is_split = bool(self._items and self._items.is_split_by_rank)
        if share.world_size > 1 and has_group() and not self._is_compared:
            self._is_compared = True
            # Read twice, to notice an input that is used up or shuffled anew by being read.
            own, again = (self._items.head() if self._items else self._corpus for _ in range(2))
            is_split |= not first_given(f"{self._name}/{worker()}", own) == own == again
        if is_split and share.world_size > 1:
            problem = "the stream shares its input out itself, so it must be the same on every rank"
            advice = "do not split it by rank, and seed any shuffle; or pass rank=0, world_size=1"
            raise DefragError(f"{problem}: {advice}")

    def _identity(self, share: Share) -> str:
        return digest_of([self._corpus, self._shape])

    def _identity_for(self, state: State, share: Share) -> str:
        # An earlier release's cannot tell a copy of the corpus from another, so it always goes on.
        is_earlier = isinstance(state.get("position"), list | tuple)
        return state["data"] if is_earlier else self._identity(share)

    def _start(self, step: int) -> dict[str, Any]:
        return Position()._asdict()

    def _for_worker(self, state: State) -> dict[str, Any] | None:
        return self._start(0) if state["position"] == self._start(0) else None

    def _steps(self, state: State, share: Share) -> Iterator[Step]:
        self._refuse_split_input(share)
        chunks, size = self._chunks(state), self._settings.chunk_size
        kept = [field.name for field in self._setup.tokenizing.fields if field.use == KEPT]
        while step := list(itertools.islice(chunks, state["global_batch"])):
            for folder in self._folders:
                folder.refuse_replaced()
            shape = size, self._setup.pad_id, step[0][0].target_bits is not None
            samples = (
                sample_of(*step[place][:2]) if place < len(step) else padding_sample(*shape, kept)
                for place in share.places(self._batch_size)
            )
            yield [sample | {"epoch": state["epoch"]} for sample in samples], step[-1][2]

    def _chunks(self, state: State) -> Iterator[tuple[Chunks, int, Callable[[], Any]]]:
        """Each chunk, as a row of some, and what gives the position after it."""
        saved, buffers = self._resumed(state)
        for start, parts in buffers:
            store, buffer = self._setup.tokenizing.in_memory(parts, None)
            records = records_digest(parts, in_full=bool(self._items))
            here = Position(*start, records=records, tokens=tokens_digest(buffer))
            if saved and saved.chunks and not saved.tokens and is_tokenized_as_before(store):
                saved = saved._replace(tokens=here.tokens)
            if len(buffer):
                key = [self._settings.options["seed"], state["epoch"], worker(), *start]
                settings = self._settings.but(seed=int(digest_of(key)[:8], 16), buffer_size=None)
                plan, skipped = self._plan(Packer(settings), buffer, here, saved)
                served = Served(buffer.lengths, settings.chunk_size, plan)
                plan["doc"] = buffer.docs[plan["doc"]]
                for some in gather_batches(self._setup, store, plan, skipped):
                    for at, chunk in enumerate(some.numbers.tolist()):
                        yield some, at, partial(_after, here, served, chunk + 1)
            saved = None

    def _resumed(self, state: State) -> tuple[Position | None, Iterator[_Records]]:
        """The buffers that are left of the epoch, and the position within the first."""
        epoch, stored = state["epoch"], state["position"]
        if stored in (self._start(0), [0, 0, 0], (0, 0, 0)):
            return None, self._own_buffers(epoch, None)
        if isinstance(stored, list | tuple):
            place, saved = Position(*stored), earlier_position(state, self._setup, self._sources)
            # Those releases did not pass the epoch on, so the input may now have another order.
            if saved and not (epoch and self._items and self._items.has_epochs):
                return saved, self._own_buffers(epoch, saved)
        else:
            buffers = self._own_buffers(epoch, place := Position(**stored))
            start, parts = next(buffers, (place[:2], []))
            if records_digest(parts, in_full=bool(self._items)) == place.records:
                return place, itertools.chain([(start, parts)], buffers)
            if self._items:  # files were known by content, so it is their reader that has changed
                problem = "this state was saved with other data: the items differ, or their order"
                raise DefragError(f"{problem}; to start the epoch again, load no state")
        problem = "a saved state's place in the input cannot be told, so its epoch starts again"
        count = self._reach(epoch, place)
        log.warning("%s: up to about %d documents may come twice", problem, count)
        return None, self._own_buffers(epoch, None)

    def _reach(self, epoch: int, place: Position) -> int:
        """How many records lie before the end of its buffer, judging blocks by the first few."""
        blocks = [] if self._items else itertools.islice(self._blocks(epoch), 4)
        each = max((len(read().lines) for read in blocks), default=ITEMS_PER_BLOCK)
        most = self._settings.options["buffer_size"] or _BUFFER_DOCUMENTS
        return place.block * each + place.row + most

    def _plan(
        self, packer: Packer, buffer: Buffer, here: Position, saved: Position | None
    ) -> tuple[Array, int]:
        """A plan that holds all that is still to be served, and how many of its chunks to skip."""
        plan, size = packer.plan_all(buffer, 1), packer.chunk_size
        for note in packer.idle_fields(buffer):
            self._warn_once(f"in a buffer, {note}")
        if saved is None:
            return plan, 0
        if saved.tokens == here.tokens:
            if saved.served in ("", Served(buffer.lengths, size, plan).name(saved.chunks)):
                return plan, saved.chunks
            return _plan_of(packer, buffer, *unserved(buffer.lengths, size, saved.served)), 0
        problem = "a saved state's chunks cannot be made again, so its buffer starts again"
        log.warning("%s: up to %d documents may come twice", problem, len(buffer))
        return plan, 0

    def _own_buffers(self, epoch: int, first: Position | None) -> Iterator[_Records]:
        buffers, (number, workers) = self._buffers(epoch, *(first or Position())[:2]), worker()
        if self._settings.options["keep_together"]:
            buffers = self._watching_sets(buffers)
        if self._shares_buffers:
            buffers = itertools.islice(buffers, 0 if first else number, None, workers)
        return buffers

    def _warn_once(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.warning("%s", note)

    def _watching_sets(self, buffers: Iterator[_Records]) -> Iterator[_Records]:
        """Says so if a set is not within one buffer. It remembers only so many."""
        if worker()[1] > 1 and not self._shares_buffers:
            problem = "a set is parted if the input gives it to several workers"
            self._warn_once(f"keep_together: {problem}")
        seen: set[int] = set()
        for start, parts in buffers:
            sets = {hash(key) for rows in parts for key in self._sets(rows) if key}
            if not seen.isdisjoint(sets):
                problem = "a set lies in several buffers, and is parted"
                advice = "sort the input by that field, raise buffer_size, or use `pack`"
                self._warn_once(f"keep_together: {problem}: {advice}")
            seen = sets if len(seen) > _SETS_REMEMBERED else seen | sets
            yield start, parts

    def _sets(self, rows: Rows) -> list[str | None]:
        """The set that each record belongs to."""
        if field := self._settings.options["keep_together"]:
            return list(map(values.key, rows.field_values(field)))
        return [None] * len(rows.lines)

    def _buffers(self, epoch: int, first_block: int, row: int) -> Iterator[_Records]:
        """The records of each buffer, and where it starts. To finish a set, one may grow to double."""
        most = self._settings.options["buffer_size"] or _BUFFER_DOCUMENTS
        parts: list[Rows] = []
        start, count, size, last_set = (first_block, row), 0, 0, None
        for number, read in itertools.islice(enumerate(self._blocks(epoch)), first_block, None):
            rows = read()
            sets, end = self._sets(rows), len(rows.lines)
            while row < end:
                stop = min(row + most - count, end)
                if count >= most or size >= _BUFFER_BYTES:  # full, so only the last set may go on
                    bound = min(row + 2 * most - count, end) if size < 2 * _BUFFER_BYTES else row
                    stop = next((i for i in range(row, bound) if sets[i] != last_set), bound)
                if stop > row:
                    parts.append(rows.take(range(row, stop)))
                    size += rows.size * (stop - row) // end
                    count, last_set = count + stop - row, sets[stop - 1]
                has_set_ended = stop == row or not last_set
                row = stop
                if has_set_ended and (count >= most or size >= _BUFFER_BYTES):
                    yield start, parts
                    parts, start, count, size = [], (number, row), 0, 0
            row = 0
        if parts:
            yield start, parts

    def _blocks(self, epoch: int) -> Iterator[LazyRows]:
        """This worker's blocks of input."""
        number, workers = (0, 1) if self._shares_buffers else worker()
        if self._items is None:
            rng = random_stream(self._settings.options["seed"], "files", epoch)
            order = rng.permutation(len(self._sources))
            if self._settings.options["keep_together"]:  # a set may go on in the next file
                order.sort()
            blocks = (read for i in order for read in self._sources[i].blocks())
            return itertools.islice(blocks, number, None, workers)
        item_blocks = self._items.blocks(epoch if epoch or self._epoch.was_set else None)
        if self._items.shares_itself:
            return item_blocks
        return itertools.islice(item_blocks, number, None, workers)


def _plan_of(packer: Packer, buffer: Buffer, docs: Array, starts: Array, lengths: Array) -> Array:
    """A plan of these stretches of its documents, each taken as a document."""
    left = replace(buffer.take(docs), starts=buffer.starts[docs] + starts, lengths=lengths)
    plan = packer.plan_all(left, 1) if len(left) else joined([])
    plan["start"] += starts[plan["doc"]]
    plan["doc"] = docs[plan["doc"]]
    return plan


def _after(buffer: Position, served: Served, chunks: int) -> dict[str, Any]:
    return buffer._replace(chunks=chunks, served=served.name(chunks))._asdict()
