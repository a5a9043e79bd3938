"""Bring rows into another order that is too large for memory, with large reads and in linear time.

Each dealer writes a file in which its rows lie by pile, and a pile's task reads its stretch of each
file. Those stretches shrink as piles multiply, so beyond `_FAN` piles a dealer sorts only by group
of piles, and a further round sorts each group. Piles last for one stage of one run.
"""

import math
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow, offsets_of, rows_by_value
from defrag.support.errors import DefragError
from defrag.support.files import atomic
from defrag.support.workers import Workers

T = TypeVar("T")

#: What a dealer holds at a time. A stretch then has at least 1/_FAN of it.
LOAD_BYTES = 128 << 20
_FAN = 1024
_SECTIONS = 8  # each is deleted when its piles are done, so that the disk holds little twice
_ENTRY = struct.Struct("<3Q")  # a stretch's place, size and checksum
_PILE = "<pile>"


class Dealt(NamedTuple):
    """A dealer's file. It has a stretch for each of these piles or, with a step, groups of piles."""

    path: Path
    piles: range
    size: int


@dataclass(frozen=True)
class Pile:
    #: The files, each with the number of this pile's stretch there.
    stretches: list[tuple[Path, int]]

    def tables(self, mapped: bool = False) -> Iterator[Any]:
        for path, number in self.stretches:
            with (pa.memory_map if mapped else pa.OSFile)(str(path)) as file:
                entry = file.read_at(_ENTRY.size, number * _ENTRY.size).ljust(_ENTRY.size)
                place, size, checksum = _ENTRY.unpack(entry)
                file.seek(min(place, file.size()))
                data = file.read_buffer(min(size, file.size() - file.tell()))
            if xxhash.xxh3_64_intdigest(data, number) != checksum:
                raise DefragError(f"{path} was damaged during the run; run the command again")
            if size:
                yield pa.ipc.open_stream(data).read_all()

    def table(self, mapped: bool = False) -> Any:
        """None if it is empty."""
        return pa.concat_tables(tables) if (tables := list(self.tables(mapped))) else None


@dataclass(frozen=True)
class Piles:
    folder: Path
    count: int
    #: Piles in a section.
    section: int

    def deal(self, dealer: object, table: Any, piles: Array) -> list[Dealt]:
        """Row i goes on piles[i]. Rows that are in that order already are not copied."""
        if not len(piles):
            return []
        if (np.diff(piles) < 0).any():
            order = np.argsort(piles, kind="stable")
            table, piles = table.take(numbers_to_arrow(order)), piles[order]
        step = self._group if piles[-1] - piles[0] >= max(_FAN, self._group) else 1
        if step > 1:
            table = table.append_column(_PILE, numbers_to_arrow(piles.astype(np.int64)))
        found = []
        for section, rows in rows_by_value(piles // self.section):
            own, path = piles[rows] // step, self.folder / f"{section}/{dealer}"
            edges = rows[0] + own.searchsorted(np.arange(own[0], own[-1] + 2))
            size = _write(path, [table[first:stop] for first, stop in pairwise(edges.tolist())])
            found.append(Dealt(path, range(own[0] * step, (own[-1] + 1) * step, step), size))
        return found

    @property
    def _group(self) -> int:
        return math.isqrt(self.count - 1) + 1

    def each(
        self,
        workers: Workers,
        stage: str,
        task: Callable[..., T],
        dealt: Iterable[list[Dealt]],
        arguments: Sequence[tuple[Any, ...] | None],
        unit: str = "task",
    ) -> Iterator[T]:
        """task(*arguments[i], pile i), in order, for those that have arguments."""
        sections: dict[Path, list[Dealt]] = {}
        for file in (file for own in dealt for file in own):
            sections.setdefault(file.path.parent, []).append(file)
        for number, first in enumerate(range(0, self.count, self.section)):
            files = sections.get(self.folder / str(number), [])
            stretches = _stretches(files := self._regrouped(files, workers))
            own = enumerate(arguments[first : first + self.section], first)
            tasks = [(*given, Pile(stretches.get(i, []))) for i, given in own if given is not None]
            yield from workers.results(stage, task, tasks, unit)
            workers.run(
                stage,
                _delete,
                [(files[run.start : run.stop],) for run in workers.runs_of(len(files))],
            )

    def _regrouped(self, files: list[Dealt], workers: Workers) -> list[Dealt]:
        coarse = [file for file in files if file.piles.step > 1]
        sizes, tasks = {file.path: file.size // len(file.piles) for file in coarse}, []
        for group, own in _stretches(coarse).items():
            for number, load in enumerate(loads([sizes[path] for path, _ in own])):
                tasks.append((self, f"group-{group}-{number}", Pile(own[load.start : load.stop])))
        fine = workers.run("regrouping", _regroup, tasks) if tasks else []
        _delete(coarse)
        return [file for own in (files, *fine) for file in own if file.piles.step == 1]


@contextmanager
def piles(folder: Path, count: int, workers: Workers, in_sections: bool = False) -> Iterator[Piles]:
    """Workers idle at the end of each section, so those are only for piles that become output."""
    sections = min(max(count // (8 * workers.count), 1), _SECTIONS) if in_sections else 1
    if folder.exists():
        shutil.rmtree(folder)
    for number in range(sections):
        (folder / str(number)).mkdir(parents=True)
    try:
        yield Piles(folder, count, max(-(-count // sections), 1))
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # after an error, a task may still be writing


def loads(sizes: Any, workers: int = 0) -> list[range]:
    """Runs of things with these sizes, one for each dealer; smaller, if `workers` would idle."""
    before = offsets_of(sizes)
    most = min(LOAD_BYTES, max(before[-1] // (4 * workers), 1 << 20)) if workers else LOAD_BYTES
    return [range(own[0], own[-1] + 1) for _, own in rows_by_value(before[:-1] // most)]


def _write(path: Path, tables: list[Any]) -> int:
    with atomic(path, durable=False) as file:
        entries, place = [], file.seek(_ENTRY.size * len(tables))
        for number, table in enumerate(tables):
            sink = pa.BufferOutputStream()
            if len(table):
                with pa.ipc.new_stream(sink, table.schema) as writer:
                    writer.write_table(table)
            data = sink.getvalue()
            entries.append(_ENTRY.pack(place, len(data), xxhash.xxh3_64_intdigest(data, number)))
            place += file.write(data)
        file.seek(0)
        file.writelines(entries)
    return place


def _delete(files: list[Dealt]) -> None:
    for file in files:
        file.path.unlink(missing_ok=True)


def _stretches(files: list[Dealt]) -> dict[int, list[tuple[Path, int]]]:
    found: dict[int, list[tuple[Path, int]]] = {}
    for file in files:
        for number, pile in enumerate(file.piles):
            found.setdefault(pile, []).append((file.path, number))
    return found


def _regroup(piles: Piles, name: str, group: Pile) -> list[Dealt]:
    if (table := group.table()) is None:
        return []
    return piles.deal(name, table.drop_columns([_PILE]), arrow_to_numpy(table[_PILE]))
