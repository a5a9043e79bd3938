"""Samples: what a dataset gives the collator. Fragments lie end to end, and the rest is padding."""

from collections import UserDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .._folder.shards import Chunks
from .._support.arrays import Array
from ._bounds import Bounds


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
