"""What an export format declares, and what it is given."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from .._folder.reader import StoredFolder
from .._folder.shards import Chunks
from .._options.options import ExportFormatName
from .._serve.layout import RowLayout
from .._serve.masking import Masking
from .._support.arrays import Array
from .._support.errors import log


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

    def padding_note(self) -> str:
        if self.folder.manifest["report"]["packed"]["padding"] <= 0:
            return "There is no padding."
        advice = "pack with --exact --drop-last to have none"
        return f"Padding (id {self.pad_id}) is trained on unless the trainer masks it; {advice}."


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
