"""What the rest of defrag may ask of an input, and what a format declares to give one.

Many small files as one source, so that a file costs no block, task or memory map of its own.

Share the blocks of the inputs out among tasks, so that no byte is decoded twice.
"""

import itertools
import pickle
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.folder.manifest import InputEntry
from defrag.options import InputFormatName, Need, ReadOptions, Settings
from defrag.read.files import File
from defrag.read.records import BLOCK_BYTES, LazyRows, Rows, by_columns, gathered
from defrag.support.arrays import rows_by_value
from defrag.support.errors import DefragError
from defrag.support.files import SEAL_BYTES, digest_of, is_sound, seal
from defrag.support.workers import Workers


class Source:
    """An input. Its blocks depend on its content alone, never on who reads them."""

    name: str
    size: int
    files: Sequence[File] = ()
    #: For the user.
    format = "records"
    #: What the reader of a report should know.
    notes: Sequence[str] = ()
    #: Which of the options for reading can act on it.
    meets = Need.FILES | Need.TEXT
    #: Whether its blocks may be read after later ones were found, and by another process.
    shares_a_queue = False

    def max_readers(self) -> int:
        """How many tasks can share it, each passing over the blocks of the others at no cost."""
        return 1 + self.size // BLOCK_BYTES

    def parts(self) -> Sequence["Source"]:
        """Its records, as sources that can each be read without the others."""
        return [self]

    def fingerprint(self) -> str:
        """Changes when the content does."""
        raise NotImplementedError

    def blocks(self) -> Iterator[LazyRows]:
        raise NotImplementedError

    def entries(self) -> list[InputEntry]:
        """What the manifest says of it."""
        return [InputEntry(name=self.name, bytes=self.size, fingerprint=self.fingerprint())]


class Wrapper(Source):
    """Another source, with other blocks."""

    def __init__(self, source: Source) -> None:
        shared = "name", "size", "files", "format", "max_readers", "meets", "fingerprint", "notes"
        vars(self).update({name: getattr(source, name) for name in shared}, source=source)
        self.shares_a_queue = source.shares_a_queue

    source: Source

    def entries(self) -> list[InputEntry]:
        return self.source.entries()


def names_of(sources: Sequence[Source]) -> str:
    return sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


def decoded_size(sources: Sequence[Source]) -> int:
    """About, by how far the largest one's first block grows."""
    size, largest = sum(source.size for source in sources), max(sources, key=lambda own: own.size)
    if not (read := next(iter(largest.blocks()), None)):
        return size
    rows = by_columns(read, 2 * BLOCK_BYTES)
    return size * rows.size // max(min(rows.input_bytes, rows.size), 1)


@dataclass
class FileSource(Source):
    """The part of a Source that all one-file formats share."""

    file: File
    shares_a_queue = True

    def __post_init__(self) -> None:
        self.name, self.size, self.files = self.file.name, self.file.size, [self.file]

    def max_readers(self) -> int:
        return 1

    def fingerprint(self) -> str:
        return self.file.fingerprint()

    def stamp(self) -> str:
        """A fingerprint for which no file is opened."""
        return " ".join(f"{file.size}:{file.version}" for file in self.files)


class FileRun(Source):
    """Consecutive files of one format within one input; also the part of a Source that they give."""

    def __init__(self, name: str, files: list[File], prefix: str, chosen: bool) -> None:
        self.name, self.size, self.files = name, sum(file.size for file in files), files
        #: The folder's name, with which the files' names start.
        self.prefix = prefix
        #: Whether the user named their format.
        self.chosen = chosen


@dataclass
class Reading:
    settings: Settings
    #: For files of token ids, which do not say these themselves.
    eos_id: int
    token_dtype: str
    #: Nothing under this folder is read.
    output: Path | None

    def __post_init__(self) -> None:
        self.options: ReadOptions = self.settings.options
        #: Of the options that say which documents a file gives.
        self.digest = digest_of(self.settings.needing(Need.ANY_FILES | Need.RECORDS))
        if self.options["newline_marker"] == "":
            raise DefragError("--newline-marker must not be empty")
        try:
            b"0000".decode(self.options["encoding"] or "utf-8", "ignore")
        except LookupError as error:
            raise DefragError(f"--encoding: {error}") from error


@dataclass(frozen=True)
class InputFormat:
    name: InputFormatName
    #: The file names that choose it, before any compression's suffix.
    suffixes: tuple[str, ...] = ()
    #: One of these three: a source for each file, one for a run of files, or one for a name that is
    #: no file's, with a path for its copy.
    each: Callable[[File, Reading], Source] | None = None
    together: type[FileRun] | None = None
    fetch: Callable[[str, Reading, Path], Source] | None = None
    local_only: bool = False


SMALL_BYTES = BLOCK_BYTES // 8
# What opening a file counts for, so that tiny ones make several tasks.
_FILE_BYTES = BLOCK_BYTES // 2048


def bundled(sources: Sequence[Source]) -> list[Source]:
    found: list[Source] = []
    for are_small, run in itertools.groupby(sources, _is_small):
        members: list[Any] = list(run)
        sizes = np.cumsum([max(member.size, _FILE_BYTES) for member in members])
        for _, rows in rows_by_value(sizes // BLOCK_BYTES):
            some = members[rows[0] : rows[-1] + 1]
            found += [Bundle(some)] if are_small and len(some) > 1 else some
    return found


def _is_small(source: Source) -> bool:
    return isinstance(source, FileSource) and source.size < SMALL_BYTES


class Bundle(Source):
    def __init__(self, members: list[FileSource]) -> None:
        self.members, self.name = members, names_of(members)
        self.size = sum(member.size for member in members)
        self.files = [file for member in members for file in member.files]

    def max_readers(self) -> int:
        return 1

    def entries(self) -> list[InputEntry]:
        """By sizes and dates alone: opening every file would double the time."""
        return [InputEntry(name=m.name, bytes=m.size, fingerprint=m.stamp()) for m in self.members]

    def blocks(self) -> Iterator[LazyRows]:
        """Read in turn, since a small file may decode to any size."""
        for _, alike in itertools.groupby(self._parts(), _kind):
            for parts, _ in gathered((rows, rows.size, len(rows.lines)) for rows in alike):
                yield partial(_joined, parts)

    def _parts(self) -> Iterator[Rows]:
        for number, member in enumerate(self.members):
            before = 0
            for rows in (read() for read in member.blocks()):
                rows.lines = [before + line for line in rows.lines] if before else rows.lines
                rows.origins, before = [number] * len(rows.lines), before + rows.line_count
                yield rows


def _kind(rows: Rows) -> tuple[object, ...]:
    return getattr(rows.records, "schema", None), rows.verbatim, rows.hint


def _joined(parts: list[Rows]) -> Rows:
    own, notices, first = [part.records for part in parts], dict[str, list[int]](), 0
    for part in parts:
        for notice, rows in part.notices.items():
            notices.setdefault(notice, []).extend(first + row for row in rows)
        first += len(part.lines)
    return replace(
        parts[0],
        records=list(itertools.chain(*own)) if isinstance(own[0], list) else pa.concat_tables(own),
        files=[str(part.files) for part in parts for _ in part.lines],
        lines=[line for part in parts for line in part.lines],
        origins=[origin for part in parts for origin in part.origins or ()],
        input_bytes=sum(part.input_bytes for part in parts),
        size=sum(part.size for part in parts),
        line_count=0,
        notices=notices,
        lines_before=int,
    )


# Some of a source's blocks, with numbers that ascend through it and never depend on the sharing.
Share = Iterable[tuple[int, LazyRows]]

_BLOCKS_IN_A_PART = 1 << 32


@contextmanager
def shared_out(
    sources: Sequence[Source], workers: Workers, scratch: Path
) -> Iterator[list[tuple[int, Share]]]:
    """Each share with its source's place among them. They can be read once."""
    size, streams = max(sum(source.size for source in sources), 1), []
    found: list[tuple[int, Share]] = []
    for number, source in enumerate(sources):
        # Twice as many as there are workers, so that no last large file keeps the others waiting.
        if workers.count == 1 or (wanted := -(-2 * workers.count * source.size // size)) <= 1:
            found.append((number, _Whole(source)))
            continue
        parts = source.parts()
        count = min(wanted // len(parts), workers.count, 1 + 4 * source.size // BLOCK_BYTES)
        for place, part in enumerate(parts):
            own = _EveryNth(part, place * _BLOCKS_IN_A_PART, 0, 1)
            if count > 1 and part.shares_a_queue and workers.one_process:
                found += [(number, _Queue(own))] * count
            elif count > 1 and (readers := min(count, part.max_readers())) > 1:
                found += [(number, _EveryNth(part, own.start, i, readers)) for i in range(readers)]
            elif count > 1 and wanted > 2 * len(parts) and part.shares_a_queue:
                streams.append((number, own, scratch / f"{number}-{place}", count))
            else:
                found.append((number, own))
    try:
        numbers = workers.run("decoding", _decode, [(own, to) for _, own, to, _ in streams])
        for (number, _, folder, count), blocks in zip(streams, numbers, strict=True):
            found += [(number, _Decoded(folder, blocks[first::count])) for first in range(count)]
        yield [(n, _until(workers.stop, own)) for n, own in found] if workers.one_process else found
    finally:
        for _, _, folder, _ in streams:
            shutil.rmtree(folder, ignore_errors=True)  # after an error, a task may still be writing


def _until(stop: threading.Event, share: Share) -> Share:
    for block in share:
        if stop.is_set():
            raise InterruptedError
        yield block


@dataclass(frozen=True)
class _EveryNth:
    """Passes over the blocks of the others, which costs nothing in a source with several readers."""

    source: Source
    start: int
    first: int
    step: int

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        return islice(enumerate(self.source.blocks(), self.start), self.first, None, self.step)


@dataclass(frozen=True)
class _Whole:
    source: Source

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        for place, part in enumerate(self.source.parts()):
            yield from enumerate(part.blocks(), place * _BLOCKS_IN_A_PART)


class _Queue:
    """Threads take the next block as they come."""

    def __init__(self, share: Share) -> None:
        self._blocks, self._lock = iter(share), threading.Lock()

    def __iter__(self) -> "_Queue":
        return self

    def __next__(self) -> tuple[int, LazyRows]:
        with self._lock:
            return next(self._blocks)


def _decode(share: Share, folder: Path) -> list[int]:
    """Processes cannot share a stream, so one of them leaves its blocks on the disk for the others."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = []
    for number, read in share:
        seal(folder / str(number), pickle.dumps(read, pickle.HIGHEST_PROTOCOL))
        numbers.append(number)
    return numbers


@dataclass(frozen=True)
class _Decoded:
    folder: Path
    numbers: list[int]

    def __iter__(self) -> Iterator[tuple[int, LazyRows]]:
        for number in self.numbers:
            if not is_sound(path := self.folder / str(number)):
                raise DefragError(f"{path} was damaged during the run; run the command again")
            yield number, pickle.loads(path.read_bytes()[:-SEAL_BYTES])
