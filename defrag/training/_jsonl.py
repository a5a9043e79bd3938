"""Random access to the records of JSONL files, through an index of their offsets."""

import codecs
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from retrievers._shared.kernels import cache_folder

from .._options.options import StrPath
from .._read.formats.lines import parse_json
from .._read.rows import BadRecord
from .._read.streams import File
from .._support.arrays import Array, offsets_of
from .._support.errors import DefragError
from .._support.files import atomic, digest_of, load_array


class JsonlRecords:
    """The records of plain JSONL files as one sequence. Blank lines are not records.

    Indexes are kept in `cache`, by default defrag's own folder, and rebuilt for a changed file.
    """

    def __init__(self, paths: StrPath | Sequence[StrPath], *, cache: StrPath | None = None) -> None:
        names = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._files = [File.local(os.fspath(name)) for name in names]
        folder = Path(cache or cache_folder("offsets"))
        self._offsets = [_offsets(file, folder) for file in self._files]
        self._firsts = offsets_of([len(offsets) for offsets in self._offsets])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[operator.index(index)]
        number = int(np.searchsorted(self._firsts, index, "right")) - 1
        file, row = self._files[number], index - self._firsts[number]
        with file.open_raw() as raw:
            status = os.fstat(raw.fileno())
            if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version):
                raise DefragError(f"{file.name} has changed since it was opened")
            raw.seek(self._offsets[number][row])
            record = parse_json(raw.readline().removeprefix(codecs.BOM_UTF8))
        if isinstance(record, BadRecord):
            raise DefragError(f"{file.name}, record {row + 1}: {record.cause}")
        return record


def _offsets(file: File, cache: Path) -> Array:
    path = cache / f"{digest_of(file.path)}-{file.fingerprint()}.npy"
    if not path.exists():
        with file.open() as (stream, raw):
            if stream is not raw:
                raise DefragError(f"{file.name}: random access needs an uncompressed UTF-8 file")
            filled = (line for line in raw if line.removeprefix(codecs.BOM_UTF8).strip())
            offsets = np.fromiter((raw.tell() - len(line) for line in filled), np.int64)
        cache.mkdir(parents=True, exist_ok=True)
        for stale in set(cache.glob(f"{digest_of(file.path)}-*.npy")) - {path}:
            stale.unlink(missing_ok=True)
        with atomic(path) as saved:
            np.save(saved, offsets)
    return load_array(path)
