"""Pack while training: raw records in, chunks out, one buffer at a time."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Unpack

from torch.utils.data import IterableDataset

from retrievers._shared import values

from .._documents.fields import KEPT
from .._folder.reader import refuse_mixed_sides
from .._folder.shards import Chunks
from .._options.options import PackOptions
from .._options.settings import Settings, described
from .._plan.packer import Packer
from .._read.decoding import COMPRESSED_SUFFIXES
from .._read.formats.tables import Arrow, Parquet
from .._read.formats.texts import TextFiles
from .._read.inputs import Head, Inputs, as_paths, find_sources, packed_inputs, refuse_unused
from .._read.rows import LazyRows, Rows, absent_fields, refuse_absent
from .._read.source import Source
from .._read.spool import is_from_table, record_rows, refuse_unless_records
from .._run.gathering import gather_batches
from .._run.inheriting import inherit_ties
from .._run.job import Setup, describe_settings
from .._support.arrays import random_stream
from .._support.errors import DefragError, log
from .._support.files import digest_of
from .._tokenize.load import TokenizerSource, load_tokenizer
from ._samples import Sample, padding_sample, sample_of
from ._stream import Stream, worker

_BUFFER_DOCUMENTS = 16_384
_BUFFER_BYTES = 128 << 20  # of input, so that long documents cannot fill the memory
_ITEMS_PER_BLOCK = 256
_SETS_REMEMBERED = 1 << 19
_PLANNER_REVISION = 2
_READER_REVISION = 2
# The options that a state's identity covers even when unset. A new one must not change old identities.
_ALWAYS_STATED = (
    "format include exclude newline_marker token_dtype split subset limit text_field id_field eos "
    "bos chat_template allow_control_tokens buffer_size drop_last embedding_model embedding_tokens "
    "embeddings related_by within seed exact threshold pad_id"
)

# A buffer's first block among this worker's, its first row there, and the next chunk of the buffer.
Position = tuple[int, int, int]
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
        # Saved states name the settings, so what a folder from before `ties` had stays uninherited.
        runs = [run for folder in packed for run in folder.runs if "ties" in run]
        heritage = inherit_ties(settings, packed, runs)
        self._settings = settings = heritage.settings
        packer, loaded = Packer(settings), load_tokenizer(tokenizer, settings.options, packed)
        self._setup = Setup(packer, loaded, heritage)
        self._items: Any = inputs if paths is None else None
        # Sets and links reach across blocks, so workers then take turns by whole buffers.
        self._shares_buffers = packer.tying.clustering and not isinstance(inputs, IterableDataset)
        self._said: set[str] = set()
        self._sources, self._used = [], False
        if paths is None:
            refuse_unless_records(inputs)
        else:
            scratch = tempfile.mkdtemp(prefix="defrag-")
            Finalize(self, shutil.rmtree, [scratch], exitpriority=0)  # never in a forked worker
            self._sources = find_sources(inputs, loaded.reading(settings), Path(scratch))
        refuse_unused(settings, inputs, self._sources)
        # An input that may be read only once has its fields checked while it is served.
        self._unchecked: Sequence[str] = self._setup.tokenizing.required
        if self._unchecked and (paths is not None or isinstance(inputs, Sized)):
            blocks = (read() for read in self._blocks(0))
            refuse_absent(absent_fields(self._unchecked, blocks), bool(packed))
            self._unchecked = []
        files = [source.fingerprint() for source in self._sources]
        # A position counts the chunks of a plan, so it holds only while the plans stay the same.
        is_revised = settings.options["within"] or packer.strategy.retrieves
        revisions = [_PLANNER_REVISION] if is_revised else []
        revisions += [_READER_REVISION] if any(map(_has_new_blocks, self._sources)) else []
        chosen, always = describe_settings(settings), _ALWAYS_STATED.split()
        stated = {name: value for name, value in chosen.items() if value or name in always}
        self._identity = digest_of([files, stated, loaded.identity(), *revisions])
        super().__init__(batch_size, rank, world_size)

    def _start(self) -> Position:
        return 0, 0, 0

    def _batches(self, epoch: int, position: Position) -> Iterator[tuple[list[Sample], Position]]:
        chunks, size = self._chunks(epoch, position), self._settings.chunk_size
        while step := list(itertools.islice(chunks, self._global_batch)):
            batch = [sample_of(own, row) for own, row, _ in step[self._rank :: self._ranks]]
            kept = [field.name for field in self._setup.tokenizing.fields if field.use == KEPT]
            shape = size, self._setup.pad_id, step[0][0].target_bits is not None
            batch += [padding_sample(*shape, kept) for _ in range(self._batch_size - len(batch))]
            yield [sample | {"epoch": epoch} for sample in batch], step[-1][2]

    def _chunks(self, epoch: int, position: Position) -> Iterator[tuple[Chunks, int, Position]]:
        """Each chunk, as a row of some, and the position after it."""
        *start, skipped = position
        unseen = [] if any(position) else self._unchecked
        buffers, (number, workers) = self._buffers(epoch, *start), worker()
        if self._settings.options["keep_together"]:
            buffers = self._watching_sets(buffers)
        if self._shares_buffers:
            buffers = itertools.islice(buffers, 0 if any(position) else number, None, workers)
        for (block, row), parts in buffers:
            if unseen := absent_fields(unseen, parts):
                log.warning("no record so far has a value in the field %r", unseen[0])
            store, buffer = self._setup.tokenizing.in_memory(parts, None)
            if len(buffer):
                key = [self._settings.options["seed"], epoch, worker(), block, row]
                settings = self._settings.but(seed=int(digest_of(key)[:8], 16), buffer_size=None)
                plan = (packer := Packer(settings)).plan_all(buffer, 1)
                for note in packer.idle_fields(buffer):
                    self._warn_once(f"in a buffer, {note}")
                plan["doc"] = buffer.docs[plan["doc"]]
                for some in gather_batches(self._setup, store, plan, skipped):
                    for at, chunk in enumerate(some.numbers.tolist()):
                        yield some, at, (block, row, chunk + 1)
            skipped = 0
        if workers == 1:  # which has then seen the whole input
            refuse_absent(unseen)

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
        if isinstance(self._items, Iterator) and self._used:
            raise DefragError("the input is an iterator, and was used up in an earlier epoch")
        if isinstance(self._items, Iterator) and worker()[1] > 1:
            # Forked copies of a generator may share a file, and would each miss a part of it.
            raise DefragError("the input is an iterator, and cannot be shared by workers")
        self._used = True
        if isinstance(self._items, IterableDataset):
            number, workers = 0, 1  # by torch's convention it gives each worker its own items
        items = itertools.islice(self._items, self._settings.options["limit"])
        item_blocks = _item_blocks(items, is_from_table(self._items))
        return itertools.islice(item_blocks, number, None, workers)


def _has_new_blocks(source: Source) -> bool:
    """A position counts blocks too, and the first release cut these kinds of input elsewhere."""
    inner = source.source if isinstance(source, Head) else source
    if isinstance(inner, TextFiles):
        return any(file.name.lower().endswith(COMPRESSED_SUFFIXES) for file in inner.files)
    return isinstance(inner, Parquet | Arrow)


def _item_blocks(items: Iterator[Any], from_table: bool) -> Iterator[LazyRows]:
    first = 1
    while block := list(itertools.islice(items, _ITEMS_PER_BLOCK)):
        yield partial(record_rows, block, first, from_table)
        first += len(block)
