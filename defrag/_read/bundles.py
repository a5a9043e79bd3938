"""Many small files as one source, so that a file costs no block, task or memory map of its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from .._folder.manifest import InputEntry
from .._support.arrays import rows_by_value
from .rows import BLOCK_BYTES, LazyRows, Rows, gathered
from .source import FileSource, Source, names_of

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
