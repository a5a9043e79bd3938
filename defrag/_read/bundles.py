"""Many small files as one source, so that a file costs no block, task or memory map of its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from .._folder.manifest import InputEntry
from .._support.files import digest_of
from .rows import BLOCK_BYTES, BLOCK_RECORDS, LazyRows, Rows, Source
from .streams import File, FileSource

SMALL_BYTES = BLOCK_BYTES // 8
# What opening a file counts for, so that tiny ones make several tasks.
_FILE_BYTES = BLOCK_BYTES // 2048


def bundled(sources: Sequence[Source]) -> list[Source]:
    found: list[Any] = []
    for is_small, run in itertools.groupby(
        sources, lambda s: isinstance(s, FileSource) and s.size < SMALL_BYTES
    ):
        members: list[Any] = list(run)
        sizes = itertools.accumulate(max(member.size, _FILE_BYTES) for member in members)
        for _, pairs in itertools.groupby(
            zip(sizes, members, strict=True), lambda p: p[0] // BLOCK_BYTES
        ):
            some = [member for _, member in pairs]
            found += [Bundle(some)] if is_small and len(some) > 1 else some
    return found


@dataclass(frozen=True)
class Bundle:
    members: Sequence[Any]
    max_readers = 1

    @property
    def name(self) -> str:
        return f"{self.members[0].name} and {len(self.members) - 1} more"

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    @property
    def files(self) -> list[File]:
        return [file for member in self.members for file in member.files]

    @property
    def entries(self) -> list[InputEntry]:
        """By sizes and dates alone: opening every file would double the time."""
        marks = (" ".join(f"{file.size}:{file.version}" for file in m.files) for m in self.members)
        pairs = zip(self.members, marks, strict=True)
        return [InputEntry(name=m.name, bytes=m.size, fingerprint=mark) for m, mark in pairs]

    def fingerprint(self) -> str:
        return digest_of(self.entries)

    def blocks(self) -> Iterator[LazyRows]:
        """Read in turn, since a small file may decode to any size."""
        held: list[Rows] = []
        size = records = 0
        for rows in self._parts():
            if held and (
                size >= BLOCK_BYTES or records >= BLOCK_RECORDS or _kind(rows) != _kind(held[0])
            ):
                yield partial(_joined, held)
                held, size, records = [], 0, 0
            held.append(rows)
            size, records = size + rows.size, records + len(rows.lines)
        if held:
            yield partial(_joined, held)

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
    records = [part.records for part in parts]
    return replace(
        parts[0],
        records=list(itertools.chain(*records))
        if isinstance(records[0], list)
        else pa.concat_tables(records),
        files=[str(part.files) for part in parts for _ in part.lines],
        lines=[line for part in parts for line in part.lines],
        origins=[origin for part in parts for origin in part.origins or ()],
        input_bytes=sum(part.input_bytes for part in parts),
        size=sum(part.size for part in parts),
        line_count=0,
        lines_before=int,
    )
