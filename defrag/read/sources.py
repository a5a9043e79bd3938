"""Defines `Source`, the interface through which the rest of defrag reads any input.

A source yields blocks of records. Each file format subclasses it, and declares itself with an
`InputFormat`. Before tokenizing, `bundle_small_files` merges sources that are too small to deserve
a task, and `distribute_blocks` divides the blocks among tasks so that no byte is decoded twice.
"""

import itertools
import pickle
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from defrag.folder.manifest import InputEntry, SkippedFile
from defrag.options import InputFormatName, Need, ReadOptions
from defrag.read.files import InputFile
from defrag.read.records import (
    BLOCK_BYTES,
    LazyBlock,
    RecordBlock,
    group_into_blocks,
    read_by_columns,
)
from defrag.settings import Settings
from defrag.support.arrays import group_rows_by_value
from defrag.support.errors import DefragError
from defrag.support.files import (
    CHECKSUM_BYTES,
    has_valid_checksum,
    write_with_checksum,
)
from defrag.support.stores import Location
from defrag.support.workers import Workers

#: What messages and the manifest call the records that come from Python.
PYTHON_INPUT_NAME = "<input>"
#: A file below this size is bundled with its neighbours.
SMALL_FILE_BYTES = BLOCK_BYTES // 8
#: In a bundle, a file counts for at least this size, since opening it takes time too. So a great
#: many tiny files still make several tasks.
MIN_FILE_COST_BYTES = BLOCK_BYTES // 2048
# The blocks of a source's n-th part are numbered from n times this, so that they can be numbered
# without reading the parts before it.
_BLOCK_NUMBERS_PER_PART = 1 << 32

#: Some of a source's blocks, for one task to read, each with its number. The numbers ascend through
#: the source, may have gaps, and never depend on how the blocks are distributed.
NumberedBlocks = Iterable[tuple[int, LazyBlock]]


class Source:
    """One input, as a sequence of blocks. They depend only on its content, not on who reads them."""

    name: str
    #: The size in bytes as it is stored, which may be compressed.
    size: int
    #: The files that it reads. A packed folder lists none.
    files: Sequence[InputFile] = ()
    #: The name of its format, as it is shown to the user.
    format = "records"
    #: The kinds of reading option that have an effect on it. Options of other kinds are refused.
    satisfied_needs = Need.FILES | Need.TEXT
    #: Whether a block that `blocks` yields can still be read after later ones have been yielded, and
    #: can be pickled for another process.
    has_detached_blocks = False
    #: Which of the inputs that the user named it belongs to, counted from 0. A bundle has several.
    input_number = 0
    #: The name of the `[[source]]` table that it belongs to, if the run has such tables.
    source_name = ""

    def blocks(self) -> Iterator[LazyBlock]:
        """Yield a function for each block, in order, that reads the block when it is called."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return a short text that changes when the content does."""
        raise NotImplementedError

    def entries(self) -> list[InputEntry]:
        """Return the entries that describe this source in the manifest's list of inputs."""
        return [InputEntry(name=self.name, bytes=self.size, fingerprint=self.fingerprint())]

    def max_readers(self) -> int:
        """Return how many tasks can read it at once, each skipping the others' blocks at no cost."""
        return 1 + self.size // BLOCK_BYTES

    def parts(self) -> Sequence["Source"]:
        """Split it into consecutive sources that can each be read without reading the others."""
        return [self]


@dataclass
class FileSource(Source):
    """The base class of sources that read one file. By default it is read from start to end."""

    file: InputFile
    has_detached_blocks = True

    def __post_init__(self) -> None:
        self.name = self.file.name
        self.size = self.file.size
        self.files = [self.file]

    def max_readers(self) -> int:
        return 1

    def fingerprint(self) -> str:
        return self.file.fingerprint()

    def quick_fingerprint(self) -> str:
        """Return a fingerprint of sizes and versions alone, for which no file is opened."""
        return " ".join(f"{file.size}:{file.version}" for file in self.files)


class MultiFileSource(Source):
    """The base class of sources that read consecutive files of one format, such as text files."""

    def __init__(
        self, name: str, files: list[InputFile], prefix: str, chosen: bool, base: str | None = None
    ) -> None:
        self.name = name
        self.size = sum(file.size for file in files)
        self.files = files
        #: If the input is a folder, its path, with which the files' names start. Otherwise "".
        self.prefix = prefix
        #: Whether the user named the format with --format.
        self.chosen = chosen
        #: The location of the folder from which the files' paths count. If it is None, they count
        #: as they did in release 0.3.
        self.base = base


class SourceWrapper(Source):
    """The base class of sources that stand in for another source, and change only its blocks."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        self.size = source.size
        self.files = source.files
        self.format = source.format
        self.satisfied_needs = source.satisfied_needs
        self.has_detached_blocks = source.has_detached_blocks
        self.input_number = source.input_number
        self.source_name = source.source_name

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def entries(self) -> list[InputEntry]:
        return self.source.entries()

    def max_readers(self) -> int:
        return self.source.max_readers()


@dataclass
class ReadContext:
    """Everything besides the files themselves that is needed to open the inputs."""

    settings: Settings
    #: The tokenizer's EOS and token type, for files of token ids that do not state them.
    eos_id: int
    token_dtype: str
    #: The run's output folder. Nothing in it is taken for input.
    output: Location | None
    #: The tokenizer's name, which is compared with the one that a file of token ids states.
    tokenizer_name: str | None = None
    #: Whether to choose and name the files as release 0.3 did, to verify one of its folders.
    follows_earlier_rules: bool = False
    #: Whether inputs without splits count as training data, as other sources may have splits.
    #: `find_sources` then sets `lacks_splits`, and raises no error.
    may_lack_splits: bool = False
    lacks_splits: bool = False
    #: `find_sources` adds every file that it skips to this list.
    skipped_files: list[SkippedFile] = field(default_factory=list)
    #: For each tar archive, by its path, the members that are not in the split of --split.
    skipped_members: dict[str, set[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.options: ReadOptions = self.settings.options
        if self.options["newline_marker"] == "":
            raise DefragError(
                "--newline-marker must not be empty. Pass the text that stands for a line break."
            )
        try:  # unlike codecs.lookup, this also refuses codecs that give no text, such as "hex"
            b"0000".decode(self.options["encoding"] or "utf-8", "ignore")
        except LookupError as error:
            raise DefragError(
                "--encoding must name a text encoding such as utf-8 or latin-1, not "
                f"{self.options['encoding']!r}."
            ) from error


@dataclass(frozen=True)
class InputFormat:
    """A value of --format, and how it is opened. A format sets exactly one of the three ways."""

    name: InputFormatName
    #: The file name endings that select this format, not counting a compression's suffix.
    suffixes: tuple[str, ...] = ()
    #: The first way: a function that makes a source of each file.
    source_per_file: Callable[[InputFile, ReadContext], Source] | None = None
    #: The second way: a class that makes one source of consecutive files.
    source_of_many_files: type[MultiFileSource] | None = None
    #: The third way: a function that downloads what a name stands for to the given path.
    fetch: Callable[[str, ReadContext, Path], Source] | None = None
    #: Whether remote files are refused.
    local_only: bool = False


def list_entries(source: Source) -> list[InputEntry]:
    """Return a source's entries for the manifest, which name its `[[source]]` table if it has one."""
    if not source.source_name:
        return source.entries()
    return [entry | {"source": source.source_name} for entry in source.entries()]


def describe_sources(sources: Sequence[Source]) -> str:
    """Name some sources for a message: for example, "a.jsonl and 3 more"."""
    if len(sources) > 1:
        return f"{sources[0].name} and {len(sources) - 1} more"
    return sources[0].name


def peek_first_block(source: Source) -> RecordBlock | None:
    """Read a source's first block, if it has one, without parsing any very long line."""
    read = next(iter(source.blocks()), None)
    if read is None:
        return None
    return read_by_columns(read, 2 * BLOCK_BYTES)


def estimate_decoded_size(sources: Sequence[Source]) -> int:
    """Estimate the sources' uncompressed bytes, from the first block of the largest source."""
    stored_size = sum(source.size for source in sources)
    block = peek_first_block(max(sources, key=lambda source: source.size))
    if block is None:
        return stored_size
    stored_block_size = min(block.input_bytes, block.size)  # so that the ratio is at least 1
    return stored_size * block.size // max(stored_block_size, 1)


def bundle_small_files(sources: Sequence[Source]) -> list[Source]:
    """Merge consecutive small files into bundles of about one block each, keeping the order."""
    merged: list[Source] = []
    runs = itertools.groupby(sources, lambda source: (is_small_file(source), source.source_name))
    for (are_small, _), run in runs:
        if not are_small:
            merged.extend(run)
            continue
        small_files = cast(list[FileSource], list(run))
        costs = [max(source.size, MIN_FILE_COST_BYTES) for source in small_files]
        bundle_numbers = np.cumsum(costs) // BLOCK_BYTES
        for _, indices in group_rows_by_value(bundle_numbers):
            members = small_files[indices[0] : indices[-1] + 1]
            merged.append(FileBundle(members) if len(members) > 1 else members[0])
    return merged


def unbundle(source: Source) -> Sequence[Source]:
    """Return the sources that a bundle was made of, or else the source itself."""
    return source.members if isinstance(source, FileBundle) else [source]


def is_small_file(source: Source) -> bool:
    """Return whether a source is bundled if its neighbours are small too."""
    return isinstance(source, FileSource) and source.size < SMALL_FILE_BYTES


class FileBundle(Source):
    """Many small files as one source, so that none costs a block, task or memory map of its own."""

    def __init__(self, members: list[FileSource]) -> None:
        self.members = members
        self.name = describe_sources(members)
        self.source_name = members[0].source_name
        self.size = sum(member.size for member in members)
        self.files = [file for member in members for file in member.files]

    def max_readers(self) -> int:
        return 1

    def entries(self) -> list[InputEntry]:
        """Return an entry for each file. None is opened for it, as that would double the time."""
        return [
            InputEntry(name=member.name, bytes=member.size, fingerprint=member.quick_fingerprint())
            for member in self.members
        ]

    def blocks(self) -> Iterator[LazyBlock]:
        """Yield the files' blocks, concatenated into larger ones.

        The files are read here and not lazily, since a small file may decompress to any size.
        """
        for _, compatible in itertools.groupby(self._read_members(), _compatibility_key):
            sized_blocks = ((block, block.size, len(block.lines)) for block in compatible)
            for blocks, _ in group_into_blocks(sized_blocks):
                yield partial(_concatenate_blocks, blocks)

    def _read_members(self) -> Iterator[RecordBlock]:
        """Yield each file's blocks, with the file's index and with lines counted from its start."""
        for member_index, member in enumerate(self.members):
            lines_before = 0
            for read in member.blocks():
                block = read()
                if lines_before:
                    block.lines = [lines_before + line for line in block.lines]
                block.origins = [member_index] * len(block.lines)
                lines_before += block.line_count
                yield block


def _compatibility_key(block: RecordBlock) -> tuple[object, ...]:
    """Return what must be equal for two blocks to be concatenated."""
    return getattr(block.records, "schema", None), block.verbatim, block.hint


def _concatenate_blocks(blocks: list[RecordBlock]) -> RecordBlock:
    """Join blocks of a bundle, each from one file, into a block that names each record's file."""
    record_batches = [block.records for block in blocks]
    if isinstance(record_batches[0], list):
        records = list(itertools.chain(*record_batches))
    else:
        records = pa.concat_tables(record_batches)

    notices: dict[str, list[int]] = {}
    first_row = 0
    for block in blocks:
        for notice, rows in block.notices.items():
            notices.setdefault(notice, []).extend(first_row + row for row in rows)
        first_row += len(block.lines)

    return replace(
        blocks[0],
        records=records,
        files=[str(block.files) for block in blocks for _ in block.lines],
        lines=[line for block in blocks for line in block.lines],
        origins=[origin for block in blocks for origin in block.origins or ()],
        input_bytes=sum(block.input_bytes for block in blocks),
        size=sum(block.size for block in blocks),
        notices=notices,
        # The lines already count from the start of each file, so none come before: int() is 0.
        line_count=0,
        lines_before=int,
    )


class _StreamToDecode(NamedTuple):
    """A part of a source that one task must decode to disk before several can read it."""

    source_index: int
    blocks: NumberedBlocks
    folder: Path
    reader_count: int


@contextmanager
def distribute_blocks(
    sources: Sequence[Source], workers: Workers, scratch: Path
) -> Iterator[list[tuple[int, NumberedBlocks]]]:
    """Divide the sources' blocks among tasks, and yield (index of a source, blocks) for each task.

    Every block goes to exactly one task. The blocks can be iterated once, within the `with` block.
    """
    assignments, streams = _assign_blocks(sources, workers, scratch)
    try:
        decoding_tasks = [(stream.blocks, stream.folder) for stream in streams]
        numbers_by_stream = workers.run("decoding", _decode_to_disk, decoding_tasks)
        for stream, block_numbers in zip(streams, numbers_by_stream, strict=True):
            for reader in range(stream.reader_count):
                numbers = block_numbers[reader :: stream.reader_count]
                assignments.append((stream.source_index, _DecodedBlocks(stream.folder, numbers)))
        if workers.one_process:
            assignments = [
                (source_index, _interrupt_when_set(workers.stop, blocks))
                for source_index, blocks in assignments
            ]
        yield assignments
    finally:
        for stream in streams:
            # After an error, a task may still be writing to the folder.
            shutil.rmtree(stream.folder, ignore_errors=True)


def _assign_blocks(
    sources: Sequence[Source], workers: Workers, scratch: Path
) -> tuple[list[tuple[int, NumberedBlocks]], list[_StreamToDecode]]:
    """Give each source a number of tasks in proportion to its size, and choose how they share it.

    Returns (index of a source, blocks) for each task that can start at once, and the streams that
    must first be decoded to disk.
    """
    total_size = max(sum(source.size for source in sources), 1)
    # With two tasks for each worker, no last large file keeps the other workers waiting.
    total_tasks = 2 * workers.count
    assignments: list[tuple[int, NumberedBlocks]] = []
    streams = []
    for source_index, source in enumerate(sources):
        wanted_tasks = (total_tasks * source.size + total_size - 1) // total_size
        if workers.count == 1 or wanted_tasks <= 1:
            assignments.append((source_index, _AllBlocks(source)))
            continue
        parts = source.parts()
        likely_block_count = 1 + 4 * source.size // BLOCK_BYTES  # allowing for compression
        tasks_per_part = min(wanted_tasks // len(parts), workers.count, likely_block_count)
        is_worth_decoding_first = tasks_per_part > 1 and wanted_tasks > 2 * len(parts)
        for part_index, part in enumerate(parts):
            whole_part = _EveryNthBlock(part, first_number=part_index * _BLOCK_NUMBERS_PER_PART)
            shares = _share_part(whole_part, tasks_per_part, workers)
            if len(shares) == 1 and is_worth_decoding_first and part.has_detached_blocks:
                folder = scratch / f"{source_index}-{part_index}"
                streams.append(_StreamToDecode(source_index, whole_part, folder, tasks_per_part))
            else:
                assignments.extend((source_index, blocks) for blocks in shares)
    return assignments, streams


def _share_part(
    whole_part: "_EveryNthBlock", task_count: int, workers: Workers
) -> list[NumberedBlocks]:
    """Divide the blocks of a source's part among at most `task_count` tasks, without using a disk.

    Threads can share a queue, and a seekable part can be read by turns. Any other part stays whole.
    """
    if task_count <= 1:
        return [whole_part]
    part = whole_part.source
    if part.has_detached_blocks and workers.one_process:
        return [_BlockQueue(whole_part)] * task_count
    reader_count = min(task_count, part.max_readers())
    if reader_count <= 1:
        return [whole_part]
    return [replace(whole_part, offset=reader, step=reader_count) for reader in range(reader_count)]


def _interrupt_when_set(stop: threading.Event, blocks: NumberedBlocks) -> NumberedBlocks:
    """Yield the blocks, but raise InterruptedError once `stop` is set: threads cannot be killed."""
    for block in blocks:
        if stop.is_set():
            raise InterruptedError
        yield block


@dataclass(frozen=True)
class _AllBlocks:
    """The numbered blocks of all parts of a source, for a task that reads it alone."""

    source: Source

    def __iter__(self) -> Iterator[tuple[int, LazyBlock]]:
        for part_index, part in enumerate(self.source.parts()):
            yield from enumerate(part.blocks(), part_index * _BLOCK_NUMBERS_PER_PART)


@dataclass(frozen=True)
class _EveryNthBlock:
    """The blocks [offset::step] of a source, whose very first block has `first_number`."""

    source: Source
    first_number: int
    offset: int = 0
    step: int = 1

    def __iter__(self) -> Iterator[tuple[int, LazyBlock]]:
        numbered = enumerate(self.source.blocks(), self.first_number)
        return itertools.islice(numbered, self.offset, None, self.step)


class _BlockQueue:
    """An iterator of numbered blocks that threads share. Each takes the next when it is free."""

    def __init__(self, blocks: NumberedBlocks) -> None:
        self._blocks = iter(blocks)
        self._lock = threading.Lock()

    def __iter__(self) -> "_BlockQueue":
        return self

    def __next__(self) -> tuple[int, LazyBlock]:
        with self._lock:
            return next(self._blocks)


def _decode_to_disk(blocks: NumberedBlocks, folder: Path) -> list[int]:
    """Pickle each block to a file in `folder`, with a checksum, and return the blocks' numbers.

    Processes cannot share a stream, so one of them leaves its blocks on disk for the others.
    """
    folder.mkdir(parents=True, exist_ok=True)
    numbers = []
    for number, read in blocks:
        write_with_checksum(folder / str(number), pickle.dumps(read, pickle.HIGHEST_PROTOCOL))
        numbers.append(number)
    return numbers


@dataclass(frozen=True)
class _DecodedBlocks:
    """The blocks with these numbers among those that `_decode_to_disk` left in a folder."""

    folder: Path
    numbers: list[int]

    def __iter__(self) -> Iterator[tuple[int, LazyBlock]]:
        for number in self.numbers:
            path = self.folder / str(number)
            if not has_valid_checksum(path):
                raise DefragError(
                    f"The work file {path} was damaged during the run. To rebuild it, run the "
                    "command again."
                )
            yield number, pickle.loads(path.read_bytes()[:-CHECKSUM_BYTES])
