"""How many attention spans a dataset's batches can have, known before the first of them.

Samples: what a dataset gives the collator. Fragments lie end to end, and the rest is padding.
"""

from collections import UserDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from defrag.batches.layout import chosen_attention, span_counts
from defrag.folder.reader import Shards
from defrag.folder.shards import Chunks
from defrag.options import Attention
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, checked_argument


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


class Sample(UserDict[str, Any]):
    """Not a dict, because Trainer strips a dict's unknown keys before the collator sees them."""

    #: Those of its dataset, by which a collator knows of the batches to come.
    bounds: Bounds | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self.data}


def sample_of(chunks: Chunks, row: int, cut: slice = slice(None)) -> Sample:
    """A chunk with its kept fields, or only the tokens in `cut`."""
    chunk = chunks[row]
    own = fragments_in(chunk.spans, cut)
    starts, lengths, groups = (chunk.spans[name][own] for name in ("offset", "length", "group"))
    if cut != slice(None):
        lengths = np.minimum(starts + lengths, cut.stop) - np.maximum(starts, cut.start)
        groups = groups - groups[:1]
    found = Sample()
    found["input_ids"] = torch.from_numpy(chunk.tokens[cut].astype(np.int64))
    found["fragment_lens"], found["fragment_groups"] = lengths.tolist(), groups.tolist()
    if chunk.targets is not None:
        found["targets"] = torch.from_numpy(chunk.targets[cut].copy())
    if chunks.has_fields:
        found.data |= {name: values[own] for name, values in chunk.fields.items()}
    return found


def fragments_in(spans: Array, cut: slice) -> slice:
    """Those of a chunk's fragments that have a token in `cut`."""
    if cut == slice(None):
        return cut
    starts, ends = spans["offset"], spans["offset"] + spans["length"]
    return slice(ends.searchsorted(cut.start, "right"), starts.searchsorted(cut.stop))


def padding_sample(size: int, pad_id: int, has_targets: bool, fields: Iterable[str]) -> Sample:
    """All padding: fills the last batch."""
    found = Sample({name: [] for name in ("fragment_lens", "fragment_groups", *fields)})
    found["input_ids"] = torch.full((size,), pad_id)
    if has_targets:
        found["targets"] = torch.zeros(size, dtype=torch.bool)
    return found
