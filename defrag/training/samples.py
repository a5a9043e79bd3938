"""This module defines a sample, which is what a dataset gives the collator for one chunk.

A sample also carries its dataset's `SpanLimits`. By those, the collator knows at the first batch how
many attention spans any later batch can have.
"""

import math
from collections import UserDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from defrag.batches.layout import count_spans_per_sample, resolve_attention
from defrag.folder.reader import FolderReader
from defrag.folder.shards import Chunks, mark_text_chunks
from defrag.options import Attention
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, check_argument

WHOLE_CHUNK = slice(None)


class Sample(UserDict[str, Any]):
    """One chunk as a dataset serves it: its fragments end to end, followed by any padding.

    A fragment is a document, or a piece of one. A sample is a mapping but not a dict, because Trainer
    strips a dict's unknown keys before the collator sees them. It has these keys:

        input_ids: The token ids, as a tensor.
        fragment_lens: The length of each fragment.
        fragment_groups: The group of each fragment, counted from 0. Related fragments share a group.
        targets: For fine-tuning examples only, a tensor that is True for the tokens to train on.
        epoch: The epoch in which the sample is served.
        chunk: From a packed folder only, the chunk's number there, or -1 for a sample of padding.
        docs: From a packed folder only, the number of each fragment's document.
        corpus_idx: From a blend only, the number of the chunk's source folder, or -1 for padding.

    Each field that `keep_field` kept is a further key, with a value for each fragment.
    """

    #: The limits of the dataset that the sample came from.
    span_limits: "SpanLimits | None" = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the keys alone, since the limits hold whole folders."""
        return {"data": self.data}


def make_sample(chunks: Chunks, row: int, token_range: slice = WHOLE_CHUNK) -> Sample:
    """Return the sample for one of the `chunks`, or for only the part of it in `token_range`."""
    chunk = chunks[row]
    fragments = find_fragments_in_range(chunk.spans, token_range)
    lengths = chunk.spans["length"][fragments]
    groups = chunk.spans["group"][fragments]
    if token_range != WHOLE_CHUNK:
        # Trim the fragments at the range's ends, and count the groups from 0 again.
        starts = chunk.spans["offset"][fragments]
        ends = starts + lengths
        lengths = np.minimum(ends, token_range.stop) - np.maximum(starts, token_range.start)
        groups = groups - groups[:1]

    sample = Sample()
    sample["input_ids"] = torch.from_numpy(chunk.tokens[token_range].astype(np.int64))
    sample["fragment_lens"] = lengths.tolist()
    sample["fragment_groups"] = groups.tolist()
    # Plain text gives the same sample beside examples as it does alone. By the key "targets", the
    # collator knows the samples in which each document sees only itself.
    if chunks.target_bits is not None and not mark_text_chunks(chunks.target_bits[row]):
        assert chunk.targets is not None
        sample["targets"] = torch.from_numpy(chunk.targets[token_range].copy())
    if chunks.has_fields:
        for name, values in chunk.fields.items():
            sample[name] = values[fragments]
    return sample


def make_padding_sample(
    size: int, pad_id: int, *, has_targets: bool, kept_fields: Iterable[str]
) -> Sample:
    """Return a sample of `size` padding tokens and no fragments, with which a last batch is filled."""
    sample = Sample(fragment_lens=[], fragment_groups=[])
    for name in kept_fields:
        sample[name] = []
    sample["input_ids"] = torch.full((size,), pad_id)
    if has_targets:
        sample["targets"] = torch.zeros(size, dtype=torch.bool)
    return sample


def find_fragments_in_range(spans: Array, token_range: slice) -> slice:
    """Return which of a chunk's `spans`, one for each fragment, have a token in `token_range`."""
    if token_range == WHOLE_CHUNK:
        return slice(None)
    starts = spans["offset"]
    ends = starts + spans["length"]
    first = ends.searchsorted(token_range.start, "right")
    stop = starts.searchsorted(token_range.stop)
    return slice(first, stop)


@dataclass(eq=False)
class SpanLimits:
    """What a dataset knows, before its first batch, of how many attention spans a batch can have."""

    #: The number of tokens in a sample.
    sample_size: int
    #: The most fragments in any sample, or None if chunks are still to be planned or written.
    max_fragments: int | None
    #: The folders in which the spans can be counted exactly. A stream that packs on the fly has none.
    folders: Sequence[FolderReader] = ()
    #: Whether one batch may hold the same sample several times, as in a blend that repeats a corpus.
    may_repeat: bool = False
    _worst_case_cache: dict[tuple[object, ...], int] = field(default_factory=dict)

    def compute_safe_max_spans(self, batch_size: int, window: int | None) -> int:
        """Return a number of spans that no batch exceeds, whatever the collator's other options are."""
        if self.max_fragments is None:
            raise DefragError(
                "The number of attention spans is not known for chunks that are still to be "
                "packed. Wait for `pack` to finish or, for an OnTheFlyStream, give the stream "
                "max_spans."
            )
        batch_size = check_argument("batch_size", batch_size, kind=int, low=1)
        if window is None:
            window = self.sample_size
        window = check_argument("window", window, kind=int, low=1)
        padding_spans = 1
        window_cuts = (self.sample_size - 1) // window
        return int(batch_size * (self.max_fragments + padding_spans + window_cuts))

    def check_max_spans(
        self,
        max_spans: int,
        *,
        batch_size: int,
        attention: Attention | None,
        window: int | None,
        align: int | None,
    ) -> None:
        """Raise DefragError if some order of the samples gives a batch of more than `max_spans` spans.

        `align` is the alignment of padding-free batches, or None for batches of padded rows.
        """
        if self.max_fragments is None:
            return
        if max_spans >= self.compute_safe_max_spans(batch_size, window):
            return
        key = (batch_size, attention, window, align)
        if key not in self._worst_case_cache:
            find_worst_case = self._count_worst_case if self.folders else self._bound_worst_case
            self._worst_case_cache[key] = find_worst_case(
                batch_size, attention, window or self.sample_size, align
            )
        worst_case = self._worst_case_cache[key]
        if worst_case > max_spans:
            raise DefragError(
                f"A batch of {batch_size} chunks can have {worst_case} attention spans, counting "
                f"padding and the cuts of a window, but max_spans is {max_spans}. Raise it, or "
                f"pack with a lower --max-spans than {self.max_fragments}."
            )

    def _bound_worst_case(
        self, batch_size: int, attention: Attention | None, window: int, align: int | None
    ) -> int:
        """Return the most spans that a batch could have, judging only by `max_fragments`."""
        spans_per_sample = self.max_fragments or 1
        if attention == "chunk":
            spans_per_sample = 1
        if align is None:  # The padding of a row is a span too.
            spans_per_sample += 1
        window_cuts = (self.sample_size - 1) // window
        return batch_size * (spans_per_sample + window_cuts)

    def _count_worst_case(
        self, batch_size: int, attention: Attention | None, window: int, align: int | None
    ) -> int:
        """Read all the folders' spans, and count those in a batch of the samples that have most."""
        # Samples of padding fill a batch that the folders cannot. A padding-free batch drops them.
        spans_in_padding = math.ceil(self.sample_size / window) if align is None else 0
        highest_counts = np.full(batch_size, spans_in_padding)
        for folder in self.folders:
            for shard in folder.shards():
                counts = count_spans_per_sample(
                    shard,
                    chunk_size=folder.chunk_size,
                    sample_size=self.sample_size,
                    attention=resolve_attention(attention, folder.layout),
                    window=window,
                    align=align,
                )
                highest_counts = np.sort(np.append(highest_counts, counts))[-batch_size:]
        if self.may_repeat:
            return int(highest_counts[-1] * batch_size)
        return int(highest_counts.sum())
