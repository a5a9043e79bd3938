"""This module is the external shuffle, which regroups rows that do not fit in memory together.

It takes linear time and makes only large reads. Packing uses it to move tokens from the order of
the input to the order of the shards. It has two rounds of tasks:

1. Each scatter task assigns its rows to partitions, and writes a file in which they are sorted by
   partition. The rows of one partition in one file are a segment.
2. Each partition's task reads its segment from every file.

Segments shrink as partitions multiply. So a task whose rows span more than `_MAX_FAN_OUT`
partitions sorts them only by bucket, a range of consecutive partitions, and an extra round
scatters each bucket again. The files last for one stage of one run.
"""

import math
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    group_rows_by_value,
    lengths_to_offsets,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError
from defrag.support.files import open_atomic
from defrag.support.workers import Workers

T = TypeVar("T")

#: The bytes that a scatter task holds at a time. More makes larger segments, but takes more memory.
SCATTER_BYTES = 128 << 20
#: The most segments in a file. More saves the extra round, but makes the reads smaller.
_MAX_FAN_OUT = 1024
#: The most sections. More leaves less data on the disk twice, but workers idle at the end of each.
_MAX_SECTIONS = 8
#: A file starts with one such entry for each segment: its offset, its size and its checksum.
_INDEX_ENTRY = struct.Struct("<3Q")
#: In a file that is sorted only by bucket, this column has each row's partition.
_PARTITION_COLUMN = "<partition>"


class ScatterFile(NamedTuple):
    """A file that a scatter task wrote."""

    path: Path
    #: The partition of each segment. With a step above 1, the first partition of each bucket.
    partitions: range
    size: int

    @property
    def is_bucketed(self) -> bool:
        return self.partitions.step > 1


@dataclass(frozen=True)
class Partition:
    """The rows that all scatter tasks sent to one partition. They stay on disk until they are read."""

    #: Each segment is given by its file, and by its number within that file.
    segments: list[tuple[Path, int]]

    def tables(self, mapped: bool = False) -> Iterator[pa.Table]:
        """Yield a table for each segment that has rows. With `mapped`, they are memory-mapped."""
        for path, number in self.segments:
            data = _read_segment(path, number, mapped=mapped)
            if len(data):
                yield pa.ipc.open_stream(data).read_all()

    def table(self, mapped: bool = False) -> Any:
        """Return all the rows as one Arrow table, or None if there are none."""
        tables = list(self.tables(mapped))
        if not tables:
            return None
        return pa.concat_tables(tables)


@dataclass(frozen=True)
class ExternalShuffle:
    """A shuffle into `count` partitions. Tasks call `scatter`, and then the driver `map_partitions`.

    Consecutive partitions form a section, whose files have a subfolder of their own. They are
    deleted as soon as the section's partitions have been processed.
    """

    folder: Path
    count: int
    partitions_per_section: int

    def scatter(self, name: object, table: pa.Table, partitions: Array) -> list[ScatterFile]:
        """Write row i of the table to the partition `partitions[i]`, and return the files written.

        `name` names the files, so each call needs a different one. Rows that are already sorted by
        partition are not copied.
        """
        if len(partitions) == 0:
            return []
        if (np.diff(partitions) < 0).any():
            order = np.argsort(partitions, kind="stable")
            table = table.take(numbers_to_arrow(order))
            partitions = partitions[order]

        step = 1  # the partitions in a segment
        bucket_size = math.isqrt(self.count - 1) + 1
        if partitions[-1] - partitions[0] >= max(_MAX_FAN_OUT, bucket_size):
            step = bucket_size
            column = numbers_to_arrow(partitions.astype(np.int64))
            table = table.append_column(_PARTITION_COLUMN, column)

        files = []
        for section, rows in group_rows_by_value(partitions // self.partitions_per_section):
            segment_of_row = partitions[rows] // step
            first = segment_of_row[0]
            stop = segment_of_row[-1] + 1
            row_edges = rows[0] + segment_of_row.searchsorted(np.arange(first, stop + 1))
            segments = [table[start:end] for start, end in pairwise(row_edges.tolist())]
            path = self.folder / f"{section}/{name}"
            size = _write_segments(path, segments)
            files.append(ScatterFile(path, range(first * step, stop * step, step), size))
        return files

    def map_partitions(
        self,
        workers: Workers,
        stage: str,
        task: Callable[..., T],
        scattered: Iterable[list[ScatterFile]],
        arguments: Sequence[tuple[Any, ...] | None],
        unit: str = "task",
    ) -> Iterator[T]:
        """Run `task(*arguments[i], partition_i)` for each partition, and yield the results in order.

        `scattered` has what each call of `scatter` returned. A partition whose arguments are None
        is skipped. `stage` and `unit` label the progress bar.
        """
        files_by_folder: dict[Path, list[ScatterFile]] = {}
        for file in chain.from_iterable(scattered):
            files_by_folder.setdefault(file.path.parent, []).append(file)

        for section, first in enumerate(range(0, self.count, self.partitions_per_section)):
            files = files_by_folder.get(self.folder / str(section), [])
            files = self._split_buckets(files, workers)
            segments = _index_segments(files)
            section_arguments = arguments[first : first + self.partitions_per_section]
            tasks = [
                (*task_arguments, Partition(segments.get(partition, [])))
                for partition, task_arguments in enumerate(section_arguments, first)
                if task_arguments is not None
            ]
            yield from workers.results(stage, task, tasks, unit)
            deletions = [
                (files[part.start : part.stop],) for part in workers.split_range(len(files))
            ]
            workers.run(stage, _delete_files, deletions)

    def _split_buckets(self, files: list[ScatterFile], workers: Workers) -> list[ScatterFile]:
        """Replace the files that are sorted only by bucket with files sorted by partition."""
        bucketed = [file for file in files if file.is_bucketed]
        mean_segment_bytes = {file.path: file.size // len(file.partitions) for file in bucketed}
        tasks = []
        for bucket, segments in _index_segments(bucketed).items():
            sizes = [mean_segment_bytes[path] for path, _ in segments]
            for number, part in enumerate(split_for_scatter(sizes)):
                rows = Partition(segments[part.start : part.stop])
                tasks.append((self, f"bucket-{bucket}-{number}", rows))
        rescattered = []
        if tasks:
            rescattered = workers.run("splitting work files", _scatter_bucket, tasks)
        _delete_files(bucketed)
        return [file for file in chain(files, *rescattered) if not file.is_bucketed]


@contextmanager
def open_external_shuffle(
    folder: Path, count: int, workers: Workers, in_sections: bool = False
) -> Iterator[ExternalShuffle]:
    """Start a shuffle into `count` partitions in an emptied `folder`, and delete that afterwards.

    With `in_sections`, the files are deleted a section at a time, so that the disk holds little
    twice. Workers idle at the end of each section, so this is only for data that becomes output.
    """
    sections = 1
    if in_sections:
        sections_that_keep_workers_busy = max(count // (8 * workers.count), 1)
        sections = min(sections_that_keep_workers_busy, _MAX_SECTIONS)
    if folder.exists():
        shutil.rmtree(folder)
    for section in range(sections):
        (folder / str(section)).mkdir(parents=True)
    try:
        yield ExternalShuffle(folder, count, max(math.ceil(count / sections), 1))
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # after an error, a task may still be writing


def split_for_scatter(sizes: Any, workers: int = 0) -> list[range]:
    """Split items of these sizes in bytes into consecutive ranges, one for each scatter task.

    A range has about `SCATTER_BYTES`. Given the number of `workers`, ranges are made smaller where
    that is needed to keep them all busy, but not below a megabyte.
    """
    offsets = lengths_to_offsets(sizes)
    task_bytes = SCATTER_BYTES
    if workers:
        even_share = offsets[-1] // (4 * workers)
        task_bytes = min(SCATTER_BYTES, max(even_share, 1 << 20))
    task_of_item = offsets[:-1] // task_bytes
    return [range(items[0], items[-1] + 1) for _, items in group_rows_by_value(task_of_item)]


def _scatter_bucket(shuffle: ExternalShuffle, name: str, bucket: Partition) -> list[ScatterFile]:
    """Scatter the rows of a bucket to the partitions that are recorded in their extra column."""
    table = bucket.table()
    if table is None:
        return []
    partitions = arrow_to_numpy(table[_PARTITION_COLUMN])
    return shuffle.scatter(name, table.drop_columns([_PARTITION_COLUMN]), partitions)


def _index_segments(files: list[ScatterFile]) -> dict[int, list[tuple[Path, int]]]:
    """Map each partition, or each bucket's first, to its segments as pairs of file and number."""
    segments: dict[int, list[tuple[Path, int]]] = {}
    for file in files:
        for number, partition in enumerate(file.partitions):
            segments.setdefault(partition, []).append((file.path, number))
    return segments


def _write_segments(path: Path, tables: list[pa.Table]) -> int:
    """Write an index and then each table as an Arrow stream. Return the size of the file."""
    with open_atomic(path, durable=False) as file:
        index = []
        offset = file.seek(_INDEX_ENTRY.size * len(tables))
        for number, table in enumerate(tables):
            sink = pa.BufferOutputStream()
            if len(table):
                with pa.ipc.new_stream(sink, table.schema) as writer:
                    writer.write_table(table)
            data = sink.getvalue()
            checksum = xxhash.xxh3_64_intdigest(data, seed=number)
            index.append(_INDEX_ENTRY.pack(offset, len(data), checksum))
            offset += file.write(data)
        file.seek(0)
        file.writelines(index)
    return offset


def _read_segment(path: Path, number: int, *, mapped: bool) -> pa.Buffer:
    """Return the bytes of one segment of a file, after verifying their checksum."""
    open_file = pa.memory_map if mapped else pa.OSFile
    with open_file(str(path)) as file:
        # A damaged index may be short or point anywhere. The read is kept within the file, so that
        # the damage shows as a wrong checksum.
        entry = file.read_at(_INDEX_ENTRY.size, number * _INDEX_ENTRY.size)
        offset, size, checksum = _INDEX_ENTRY.unpack(entry.ljust(_INDEX_ENTRY.size))
        file.seek(min(offset, file.size()))
        data = file.read_buffer(min(size, file.size() - file.tell()))
    if xxhash.xxh3_64_intdigest(data, seed=number) != checksum:
        raise DefragError(
            f"The work file {path} was damaged during the run. To rebuild it, run the command "
            "again."
        )
    return data


def _delete_files(files: list[ScatterFile]) -> None:
    for file in files:
        file.path.unlink(missing_ok=True)
