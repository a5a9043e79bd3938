"""Texts as UTF-8 bytes, end to end. Work on those needs no Python strings, and so no GIL."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from .._support.arrays import Array, offsets_of


@dataclass(frozen=True)
class Texts:
    """Text i is data[offsets[i]:offsets[i + 1]]."""

    data: Array
    offsets: Array

    @classmethod
    def of(cls, texts: list[str]) -> "Texts":
        try:
            encoded = [text.encode() for text in texts]
        except UnicodeEncodeError:
            encoded = [whole_characters(text).encode() for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    @classmethod
    def of_column(cls, column: Any) -> "Texts | None":
        """Not copied. None unless it is an Arrow array with a sound string in every row."""
        if not isinstance(column, pa.StringArray | pa.LargeStringArray):
            return None
        if column.null_count or not len(column):
            return None
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:  # whoever reads its values says what is wrong
            return None
        _, edges, data = column.buffers()
        offsets = np.frombuffer(edges, np.int32 if column.type == pa.string() else np.int64)
        whole = cls(np.frombuffer(data or b"", np.uint8), offsets)
        return whole.part(column.offset, column.offset + len(column))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def part(self, first: int, stop: int) -> "Texts":
        offsets = self.offsets[first : stop + 1].astype(np.int64)
        return Texts(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])

    def batches(self, size: int) -> Iterator["Texts"]:
        """Of under twice this many bytes, but for a longer text, which comes alone."""
        long = np.flatnonzero(np.diff(self.offsets) > size)
        regular = self.offsets.searchsorted(np.arange(size, len(self.data), size))
        for first, stop in pairwise(sorted({0, *regular, *long, *(long + 1), len(self)})):
            yield self.part(first, stop)

    def text(self, row: int, most: int | None = None) -> str:
        """Or as much of it as the first `most` bytes hold."""
        own = self.data[self.offsets[row] : self.offsets[row + 1]][:most]
        return str(own.data, "utf-8", "strict" if most is None else "ignore")

    def strings(self) -> list[str]:
        return list(map(self.text, range(len(self))))

    def rows_at(self, places: Array) -> Array:
        return self.offsets.searchsorted(places, "right") - 1

    def wide_characters(self) -> tuple[Array, Array, Array]:
        """Of those beyond ASCII: their places, their counts of bytes, and their code points."""
        places = np.flatnonzero(self.data >= 0xC0)
        lead = self.data[places]
        sizes = np.uint8(2) + (lead >= 0xE0) + (lead >= 0xF0)
        points = (lead & np.uint8(0x7F) >> sizes).astype(np.int32)
        for byte in (1, 2, 3):  # as if each had four
            points = points << 6 | self.data.take(places + byte, mode="clip") & 63
        return places, sizes, points >> 6 * (4 - sizes)


def whole_characters(text: str) -> str:
    """Half of a surrogate pair has no UTF-8 form, and becomes U+FFFD."""
    return text.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")
