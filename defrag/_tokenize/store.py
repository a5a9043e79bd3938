"""The token store: one Arrow file a block of input, mapped into memory when it is read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .._core.arrays import Array, rows_by_value
from .._core.buffer import Buffer
from .block import Block, buffer_of

INDEX_DTYPE = np.dtype(
    [(name, np.int64) for name in ("source", "number", "first_doc", "first_line")]
)


def block_path(folder: Path, source: int, number: int) -> Path:
    return folder / f"{source}-{number}.arrow"


class Store:
    """Finds documents by their numbers. `index` has one row a block, in input order."""

    def __init__(self, folder: Path, index: Array) -> None:
        self.folder, self.index = folder, index

    def block(self, position: int) -> Block:
        entry = self.index[position]
        return Block.open(block_path(self.folder, entry["source"], entry["number"]))

    def locate(self, docs: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that holds some of `docs`: its position, their places in `docs`, their rows."""
        first_docs = self.index["first_doc"]
        for position, places in rows_by_value(np.searchsorted(first_docs, docs, "right") - 1):
            yield position, places, docs[places] - first_docs[position]

    def docs(self, positions: Sequence[int]) -> Array:
        """The numbers of these blocks' documents, without the empty ones."""
        first_docs = self.index["first_doc"]
        return np.concatenate(
            [first_docs[p] + np.flatnonzero(np.diff(self.block(p).offsets)) for p in positions]
        )

    def buffer(self, docs: Array, pieces: Sequence[bytes], fields: Sequence[str]) -> Buffer:
        """`docs` must ascend."""
        parts = ((self.block(position), rows) for position, _, rows in self.locate(docs))
        return buffer_of(parts, docs, pieces, fields)
