"""The token store: blocks in input order, on disk or in memory. It finds documents by their numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._documents.buffer import Buffer
from .._documents.fields import ID, Field
from .._support.arrays import Array, offsets_of, rows_by_value
from .block import Block, BlockSummary

_INDEX_COLUMNS = ("source", "number", "first_doc", "first_line", "input")


def index_of(blocks: Sequence[BlockSummary]) -> Array:
    index = np.zeros(len(blocks), [(name, np.int64) for name in _INDEX_COLUMNS])
    index["first_doc"] = offsets_of([block["ledger"]["records"] for block in blocks])[:-1]
    return index


@dataclass(frozen=True, eq=False)
class Store:
    #: A row for each block.
    index: Array
    #: Gives the block at a position.
    block: Callable[[int], Block]
    pieces: Sequence[bytes]

    def locate(self, docs: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that holds some of `docs`: its position, their places in `docs`, their rows."""
        first_docs = self.index["first_doc"]
        for position, places in rows_by_value(np.searchsorted(first_docs, docs, "right") - 1):
            yield position, places, docs[places] - first_docs[position]

    def filled(self, positions: Iterable[int]) -> Array:
        """The numbers of these blocks' documents that have tokens."""
        rows = ((p, np.flatnonzero(np.diff(self.block(p).offsets))) for p in positions)
        return np.concatenate([self.index["first_doc"][p] + own for p, own in rows])

    def buffer(self, docs: Array, fields: Sequence[Field] = ()) -> Buffer:
        """`docs` must ascend. With any fields come their ids."""
        arrays, targets = list[Array](), list[Array]()
        array_of, starts, sizes = np.zeros((3, len(docs)), np.int64)
        found: dict[Field, list[Any]] = {field: [] for field in (*fields, ID) if fields}
        for position, at, rows in self.locate(docs):
            block, array_of[at] = self.block(position), len(arrays)
            arrays.append(block.flat("tokens"))
            if block.summary["fitted_to"]:
                targets.append(block.flat("targets"))
            starts[at] = block.offsets[rows]
            sizes[at] = block.offsets[rows + 1] - starts[at]
            for field, own in found.items():
                own += block.values(field, rows)
        metadata = {field.name: own for field, own in found.items()}
        return Buffer(arrays, array_of, starts, sizes, docs, self.pieces, metadata, targets or None)
