"""How many attention spans a dataset's batches can have, known before the first of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .._folder.reader import Shards
from .._options.options import Attention
from .._serve.layout import chosen_attention, span_counts
from .._support.errors import DefragError, checked_argument


@dataclass(eq=False)
class Bounds:
    size: int
    #: The most in a sample. None where its chunks are still to be planned or written.
    fragments: int | None
    #: Where the spans can be counted, and whether a batch may hold one sample twice.
    folders: Sequence[Shards] = ()
    repeats: bool = False
    _counted: dict[tuple[object, ...], int] = field(default_factory=dict)

    def enough(self, rows: int, window: int | None) -> int:
        """For any collator: each row's fragments, its padding, and the cuts of a window."""
        if self.fragments is None:
            problem = "the spans of chunks that are still to come are not known"
            raise DefragError(f"{problem}: wait for `pack`, or give a stream max_spans")
        rows = checked_argument("batch_size", rows, kind=int, low=1)
        window = checked_argument(
            "window", self.size if window is None else window, kind=int, low=1
        )
        return int(rows * (self.fragments + 1 + (self.size - 1) // window))

    def refuse(
        self,
        most: int,
        rows: int,
        attention: Attention | None,
        window: int | None,
        align: int | None,
    ) -> None:
        """If some order of the samples gives a batch of more spans. `align` is None for padded rows."""
        if self.fragments is None or most >= self.enough(rows, window):
            return
        if (key := (rows, attention, window, align)) not in self._counted:
            self._counted[key] = self._worst(*key)
        if (worst := self._counted[key]) > most:
            problem = f"a batch of {rows} chunks can have {worst} attention spans"
            advice = f"raise it, or pack with a lower --max-spans than {self.fragments}"
            raise DefragError(
                f"{problem}, with padding and cuts, but max_spans is {most}: {advice}"
            )

    def _worst(
        self, rows: int, attention: Attention | None, window: int | None, align: int | None
    ) -> int:
        window = window or self.size
        if not self.folders:
            spans = 1 if attention == "chunk" else self.fragments or 1
            return rows * (spans + (align is None) + (self.size - 1) // window)
        # Samples of padding fill a batch that the folders cannot.
        most = np.full(rows, 0 if align else -(-self.size // window))
        attention = chosen_attention(attention, self.folders[0].layout["has_targets"])
        for folder in self.folders:
            for shard in folder.shards():
                counts = span_counts(shard, folder.chunk_size, attention, self.size, window, align)
                most = np.sort(np.append(most, counts))[-rows:]
        return int(most[-1] * rows if self.repeats else most.sum())
