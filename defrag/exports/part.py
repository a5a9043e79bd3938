"""What an export format declares, and what it is given."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

import numpy as np

from defrag.batches.layout import RowLayout
from defrag.batches.masking import Masking
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import Chunks
from defrag.options import ExportFormatName
from defrag.support.arrays import Array, changes, rows_by_value
from defrag.support.errors import DefragError, log
from defrag.support.stores import Place, sizes_below
from defrag.support.workers import ALONE, Workers

T = TypeVar("T")


@dataclass
class Part:
    """The chunks of one output, or a task's piece of those, and where its files go."""

    folder: StoredFolder
    attention: str
    batch_size: int
    seed: int
    masking: Masking | None
    workers: Workers
    #: Their numbers, ascending, and how many of them are padded.
    numbers: Array
    padded: int
    #: The path that the format names its files after.
    stem: Path
    is_validation: bool
    #: The chunks of the output that come before a piece.
    first: int = 0
    #: Whether other pieces may be written on other machines.
    is_spread: bool = False

    def __post_init__(self) -> None:
        self.size, self.pad_id = self.folder.chunk_size, self.folder.layout["pad_id"]
        self.largest_id = max(self.folder.layout["tokenizer"]["vocab_size"] - 1, self.pad_id)

    def __len__(self) -> int:
        return len(self.numbers)

    def each(
        self, task: Callable[..., T], *given: Any, multiple: int = 0, own: Sequence[Any] = ()
    ) -> Iterator[T]:
        """task(piece, *given) on the workers, in order. A piece is a shard's chunks, or about as many
        that are a `multiple` of this. If there are values of their `own`, each gets its one last."""
        step = self.folder.layout["chunks_per_shard"]
        firsts: Any = np.flatnonzero(changes(self.numbers // step)).tolist()
        firsts = range(0, len(self), step + -step % multiple) if multiple else firsts
        whole = replace(self, workers=ALONE, is_spread=not self.workers.local)
        pieces = (
            replace(whole, numbers=self.numbers[first:stop], first=first)
            for first, stop in pairwise([*firsts, len(self)])
        )
        tasks = [(piece, *given, *own[n : n + 1]) for n, piece in enumerate(pieces)]
        return self.workers.results("writing", task, tasks, "shard")

    def in_one_task(self, task: Callable[["Part"], None]) -> None:
        self.workers.run("writing", task, [(replace(self, workers=ALONE),)])

    def batches(self) -> Iterator[Chunks]:
        shards, rows = np.divmod(self.numbers, self.folder.layout["chunks_per_shard"])
        for number, at in rows_by_value(shards):
            yield from self.folder.checked_shard(number).batches(rows[at])

    def layouts(self, attention: str) -> Iterator[RowLayout]:
        return (RowLayout.of_chunks(batch, attention) for batch in self.batches())

    def open(self, name: str, at: int | None = None) -> BinaryIO:
        """A name that starts with a dot extends the stem; any other is a file below it.

        Tasks write to their own places of one file, `at` these bytes, once it has been created.
        """
        path = Path(f"{self.stem}{name}") if name.startswith(".") else self.stem / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if at is None:
            return path.open("wb")
        # NFS would otherwise write whole pages back, over what another machine has put beside ours.
        flags = (
            os.O_WRONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_DSYNC", 0) * self.is_spread
        )
        (file := os.fdopen(os.open(path, flags), "wb")).seek(at)
        return file

    def warning(self, text: str) -> str:
        """A note on something that the trainer gets wrong in silence."""
        log.warning("%s", text)
        return text

    def refuse_padding(self) -> None:
        """For a trainer that cannot mask it. What a last chunk leaves over may stay."""
        if self.padded > 1:
            problem = f"this format's trainer would train on the padding of {self.padded:,} chunks"
            repack = f"defrag pack {self.folder.path} -o NEW --chunk-size {self.size}"
            raise DefragError(f"{problem}; to have none: {repack} --exact --drop-last")


@dataclass(frozen=True)
class ExportFormat:
    name: ExportFormatName
    #: Streams a part's chunks into files, and says how to train on them.
    write: Callable[[Part], list[str]]
    #: Of its files, which extend the stem. Without any, the stem is its folder.
    suffixes: tuple[str, ...] = ()
    carries: Collection[Literal["labels", "attention", "masking"]] = ()
    #: The default of --batch-size, if it takes one.
    batch_size: int = 0
    #: Matches its numbered files. Those of an earlier, larger export would be read with a new one.
    numbered: str | None = None
    #: A glob, if the validation set lies in the training set's folder.
    validation_files: str | None = None
    #: Refuses a stem at which the trainer would go wrong.
    check: Callable[[Place], None] | None = None
    #: Matches the end of the file without which the trainer reads none. It is the last to arrive.
    opened_first: str = ""

    def validation_stem(self, stem: Place) -> Place:
        return stem if self.validation_files else stem.with_name(f"{stem.name}-valid")

    def refuse_in_the_way(self, stem: Place, overwrite: bool, ours: list[str]) -> None:
        if self.check:
            self.check(stem)
        taken = [
            p for p in self._taken(stem) if not any(f"{own}/".startswith(f"{p}/") for own in ours)
        ]
        if taken and not overwrite:
            raise DefragError(f"{taken[0]} exists; choose another path, or pass --overwrite")

    def refuse_old_validation(self, stem: Place) -> None:
        inside = self.validation_files
        old = [*stem.glob(inside)] if inside else self._taken(self.validation_stem(stem))
        if old and self._taken(stem):
            problem = "is from an earlier split, and would overlap the new training data"
            raise DefragError(f"{old[0]} {problem}: remove it")

    def _taken(self, stem: Place) -> list[Place]:
        if self.suffixes:
            return [
                own for end in self.suffixes if (own := stem.with_name(stem.name + end)).exists()
            ]
        return [stem] if stem.is_file() or any(stem.glob("*")) else []

    def numbered_files(self, stem: Place) -> list[Place]:
        names = sizes_below(stem) if self.numbered else ()
        return [stem / name for name in names if re.fullmatch(self.numbered or "", name)]


def source_labels(names: Iterable[str]) -> dict[str, str]:
    """A different, harmless end of a file name for each source. Without sources, one empty end."""
    labels: dict[str, str] = {}
    for name in sorted(names):
        label = "-" + re.sub(r"\W+", "_", name)[:60]
        while label.lower() in map(str.lower, labels.values()):
            label += "_"
        labels[name] = label
    return labels or {"": ""}
