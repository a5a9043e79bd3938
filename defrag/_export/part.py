"""What an export format declares, what it is given, and how its files move in once all are whole."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import filelock
import numpy as np

from .._folder.reader import StoredFolder
from .._folder.shards import Chunks
from .._options.options import ExportFormatName
from .._serve.layout import RowLayout
from .._serve.masking import Masking
from .._support.arrays import Array
from .._support.errors import DefragError, log
from .._support.files import digest_of, naming


@dataclass
class Part:
    """The chunks of one output, and where its files go."""

    folder: StoredFolder
    attention: str
    batch_size: int
    seed: int
    masking: Masking | None
    chosen: Array
    #: The path that the format names its files after.
    stem: Path
    is_validation: bool

    def __post_init__(self) -> None:
        self.size, self.pad_id = self.folder.chunk_size, self.folder.layout["pad_id"]
        self.largest_id = max(self.folder.layout["tokenizer"]["vocab_size"] - 1, self.pad_id)

    def __len__(self) -> int:
        return int(self.chosen.sum())

    def batches(self) -> Iterator[Chunks]:
        step = self.folder.layout["chunks_per_shard"]
        for number in np.unique(np.flatnonzero(self.chosen) // step).tolist():
            rows = np.flatnonzero(self.chosen[number * step :][:step])
            yield from self.folder.checked_shard(number).batches(rows)

    def layouts(self, attention: str) -> Iterator[RowLayout]:
        return (RowLayout.of_chunks(batch, attention) for batch in self.batches())

    def open(self, name: str) -> BinaryIO:
        """A name that starts with a dot extends the stem; any other is a file below it."""
        path = Path(f"{self.stem}{name}") if name.startswith(".") else self.stem / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")

    def warning(self, text: str) -> str:
        """A note on something that the trainer gets wrong in silence."""
        log.warning("%s", text)
        return text

    def refuse_padding(self) -> None:
        """For a trainer that cannot mask it. What a last chunk leaves over may stay."""
        padded = (shard.numbers[shard.loads < self.size] for shard in self.folder.shards())
        if (count := sum(self.chosen[numbers].sum() for numbers in padded)) > 1:
            problem = f"this format's trainer would train on the padding of {count:,} chunks"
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
    check: Callable[[Path], None] | None = None

    def validation_stem(self, stem: Path) -> Path:
        return stem if self.validation_files else Path(f"{stem}-valid")

    def refuse_in_the_way(self, stem: Path, overwrite: bool) -> None:
        if self.check:
            self.check(stem)
        if (taken := self._taken(stem)) and not overwrite:
            raise DefragError(f"{taken[0]} exists; choose another path, or pass --overwrite")

    def refuse_old_validation(self, stem: Path) -> None:
        inside = self.validation_files
        old = list(stem.glob(inside)) if inside else self._taken(self.validation_stem(stem))
        if old and self._taken(stem):
            problem = "is from an earlier split, and would overlap the new training data"
            raise DefragError(f"{old[0]} {problem}: remove it")

    def _taken(self, stem: Path) -> list[Path]:
        if self.suffixes:
            return [path for suffix in self.suffixes if (path := Path(f"{stem}{suffix}")).exists()]
        return [stem] if stem.is_file() or any(stem.glob("*")) else []

    def move_in(self, staging: Path, stems: list[Path]) -> None:
        if self.numbered:
            for stem in stems:
                for old in list(stem.rglob("*")):
                    if re.fullmatch(self.numbered, old.relative_to(stem).as_posix()):
                        old.unlink()
        for file in sorted(path for path in staging.rglob("*") if path.is_file()):
            target = stems[0].parent / file.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


@contextmanager
def staging(stem: Path) -> Iterator[Path]:
    """A folder beside the output. Its name is always the same, so a killed export's is cleared."""
    folder = stem.with_name(f".defrag-export-{digest_of(stem.name)}")
    folder.mkdir(exist_ok=True)
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise DefragError(f"another export is writing to {stem}") from error
    try:
        if (files := folder / "files").exists():
            shutil.rmtree(files)
        files.mkdir()
        with naming(stem):
            yield files
    finally:
        lock.release()
        shutil.rmtree(folder)


def source_labels(names: Iterable[str]) -> dict[str, str]:
    """A different, harmless end of a file name for each source. Without sources, one empty end."""
    labels: dict[str, str] = {}
    for name in sorted(names):
        label = "-" + re.sub(r"\W+", "_", name)[:60]
        while label.lower() in map(str.lower, labels.values()):
            label += "_"
        labels[name] = label
    return labels or {"": ""}
