"""Where attention stops in some rows, the window that adds stops, and what models are told of them.

The layout of rows: where attention stops, the positions, and which tokens have labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from defrag.batches.masking import Masking
from defrag.folder.shards import Chunk, Chunks
from defrag.options import ATTENTION, Attention
from defrag.support.arrays import IGNORED, Array, changes, offsets_of, ranges
from defrag.support.errors import DefragError, checked_argument


@dataclass(frozen=True)
class Stops:
    #: The distances between the places where attention stops. They cover all rows, with padding.
    lengths: Array
    shape: tuple[int, ...]
    #: Each token's place in its chunk, if that is not its place in the row. The tokens of an aligned
    #: block all have the place of the first, so that no window ends among them.
    offsets: Array | None = None

    @classmethod
    def of_positions(cls, positions: Array, offsets: Array | None) -> "Stops":
        starts = np.flatnonzero(positions == 0)
        lengths = np.concatenate([starts[1:], [positions.size]]) - starts
        return cls(lengths, positions.shape, offsets)

    def windowed(self, window: int | None) -> "Stops":
        """With a further stop at each multiple of `window` from a chunk's start."""
        if window is None:
            return self
        if self.offsets is None:
            rows, width = self.shape
            cuts = np.arange(rows)[:, None] * width + np.arange(0, width, window)
        else:
            cuts = np.flatnonzero(changes(self.offsets.ravel() // window))
        stops = np.sort(np.concatenate([self.lengths.cumsum(), cuts.ravel()]))
        lengths = stops[1:] - stops[:-1]
        return replace(self, lengths=lengths[lengths > 0])

    def positions(self) -> Array:
        starts = offsets_of(self.lengths)[:-1] % self.shape[1]
        found = starts.repeat(self.lengths).reshape(self.shape)
        return np.asarray(np.subtract(np.arange(self.shape[1]), found, out=found))

    def span_numbers(self) -> Array:
        """Each token's span, counted from its row's start."""
        rows = offsets_of(self.lengths)[:-1] // self.shape[1]
        numbers = np.arange(len(rows)) - rows.searchsorted(rows)
        return np.asarray(numbers.astype(np.int32).repeat(self.lengths).reshape(self.shape))

    def cu_seqlens(self, max_spans: int | None) -> Array:
        """From 0, with empty spans added so that there are `max_spans`."""
        stops = offsets_of(self.lengths).astype(np.int32)
        if max_spans is None:
            return stops
        refuse_too_many(len(stops) - 1, max_spans)
        return np.pad(stops, (0, max_spans + 1 - len(stops)), "edge")

    def by_chunk(self, loads: Array) -> list[Array]:
        """The lengths in each chunk, of which so many tokens, from its start, belong to spans."""
        rows, width = self.shape
        starts = np.arange(rows) * width if rows > 1 else offsets_of(loads)[:-1]
        ends = offsets_of(self.lengths).searchsorted([starts, starts + loads])
        return [self.lengths[first:stop] for first, stop in ends.T]


def refuse_too_many(spans: int, max_spans: int | None) -> None:
    if max_spans is not None and spans > max_spans:
        problem = f"there are {spans} attention spans, but max_spans is {max_spans}"
        raise DefragError(f"{problem}; padding and each cut of a window count too")


Lengths = Sequence[Sequence[int]]  # a list for each row


def default_attention(has_targets: bool) -> Attention:
    return "document" if has_targets else "group"


def chosen_attention(attention: Attention | bool | None, has_targets: bool) -> Attention:
    """True and None stand for the default."""
    if attention is None or isinstance(attention, bool):
        return default_attention(has_targets)
    checked_argument("attention", attention, kind=str, choices=ATTENTION)
    return attention


def span_openers(chunks: Array, groups: Array, attention: str) -> Array:
    """Which fragments begin an attention span."""
    if attention == "document":
        return np.ones(len(groups), bool)
    return changes(chunks, groups) if attention == "group" else changes(chunks)


def attention_lengths(lengths: Sequence[int], groups: Sequence[int], attention: str) -> list[int]:
    """For the fragments of one chunk, where plain Python is faster than numpy."""
    if attention == "document" or not lengths:
        return list(lengths)
    totals = [0] * (groups[-1] + 1)
    for length, group in zip(lengths, groups, strict=True):
        totals[group] += length
    return totals if attention == "group" else [sum(totals)]


def attention_spans(chunks: Chunks, attention: str) -> tuple[Array, Array]:
    """The lengths of all attention spans, and their offsets by chunk."""
    opens = span_openers(chunks.column("chunk"), chunks.column("group"), attention)
    edges = offsets_of(chunks.column("length"))[np.append(opens, True)]
    return np.diff(edges), offsets_of(opens)[chunks.starts]


def span_counts(
    chunks: Chunks, width: int, attention: str, size: int, window: int, align: int | None
) -> Array:
    """How many entries of `cu_seq_lens` each sample of `size` tokens takes, in chunks of `width`: in a
    padding-free batch with this `align`, or for None in a padded row."""
    lengths, by_chunk = attention_spans(chunks, attention)
    padding = offsets_of(width - chunks.loads)[:-1].repeat(np.diff(by_chunk))
    edges = np.union1d(offsets_of(lengths)[1:] + padding, range(0, len(chunks) * width + 1, size))
    starts, lengths, step = edges[:-1], np.diff(edges), align or 1
    first, blocks = starts % size, -(-lengths // step)
    windows = (first + (blocks - 1) * step) // window - first // window + 1
    is_counted = (starts % width < chunks.loads[starts // width]) | (align is None)
    return np.bincount(starts // size, np.minimum(windows, blocks) * is_counted).astype(np.int64)


@dataclass(frozen=True)
class RowLayout:
    """Rows of one width. Attention and positions follow from `stops` alone, and labels
    from `labelled` alone, so a further stop costs no label."""

    #: The text, and what the model reads of it, which differs only after `masked`.
    tokens: Array
    inputs: Array
    #: True where a token is not padding, and where it is trained on.
    real: Array
    labelled: Array
    stops: Stops
    #: Each row's examples and attention spans, without padding.
    examples: Lengths
    spans: Lengths

    @classmethod
    def of_rows(
        cls, tokens: Array, targets: Array | None, examples: Lengths, spans: Lengths
    ) -> "RowLayout":
        """Each row starts with its spans. Attention also stops before its padding."""
        width = tokens.shape[1]
        lengths = np.array([n for row in spans for n in (*row, width - sum(row)) if n], np.int64)
        real = np.ones(tokens.shape, bool)
        for row, own in enumerate(spans):
            real[row, sum(own) :] = False
        labelled = real.copy() if targets is None else real & targets
        # A span's first token has no label, or a stranger would be trained to predict it.
        labelled.put(lengths.cumsum() - lengths, False)
        return cls(tokens, tokens, real, labelled, Stops(lengths, tokens.shape), examples, spans)

    @classmethod
    def of_chunks(cls, chunks: Chunks, attention: str) -> "RowLayout":
        lengths, groups = chunks.column("length").tolist(), chunks.column("group").tolist()
        rows = [slice(*ends) for ends in pairwise(chunks.starts.tolist())]
        spans = [attention_lengths(lengths[row], groups[row], attention) for row in rows]
        return cls.of_rows(chunks.tokens, chunks.targets(), [lengths[row] for row in rows], spans)

    @classmethod
    def of_chunk(cls, chunk: Chunk, attention: str) -> "RowLayout":
        lengths, groups = chunk.spans["length"].tolist(), chunk.spans["group"].tolist()
        targets = None if chunk.targets is None else chunk.targets[None]
        spans = attention_lengths(lengths, groups, attention)
        return cls.of_rows(chunk.tokens[None], targets, [lengths], [spans])

    def masked(self, masking: Masking, epochs: Sequence[int]) -> "RowLayout":
        """For a masked language model, which has labels on the tokens that `masking` chooses."""
        inputs, chosen = self.tokens.copy(), np.zeros_like(self.real)
        for row, (real, epoch) in enumerate(zip(self.real, epochs, strict=True)):
            inputs[row][real], chosen[row][real] = masking._apply(self.tokens[row][real], epoch)
        return replace(self, inputs=inputs, labelled=chosen)

    def in_one_row(self, align: int, width: int | None = None) -> "RowLayout":
        """The spans end to end, each padded to a multiple of `align`, and the last up to `width`.

        This padding joins the span before it, where no real token sees it. It is 0, since the pad
        id may lie outside the embedding table.
        """
        spans, examples = joined(self.spans), [joined(self.examples).tolist()]
        # A rank that got only padding must still take its step, so it gets two tokens of it.
        lengths = aligned(spans if len(spans) else np.array([2]), align)
        if width is not None:
            lengths[-1] += width - lengths.sum()
        real = np.zeros((1, lengths.sum()), bool)
        real[0, ranges(offsets_of(lengths)[: len(spans)], spans)] = True
        moved = (self.tokens, self.inputs, self.labelled)
        tokens, inputs, labelled = (_placed(values[self.real], real) for values in moved)
        stops = Stops(lengths, real.shape, _chunk_offsets(self.spans, lengths, align)[None])
        return RowLayout(tokens, inputs, real, labelled, stops, examples, [spans.tolist()])

    def labels(self) -> Array:
        """Not shifted."""
        return np.where(self.labelled, self.tokens.astype(np.int64, copy=False), IGNORED)

    def loss_weights(self) -> Array:
        """On each example's labels, one over their number."""
        labelled, lengths = self.labelled[self.real], joined(self.examples)
        counts = np.diff(np.flatnonzero(labelled).searchsorted(offsets_of(lengths)))
        weights = (1 / np.maximum(counts, 1)).astype(np.float32)
        return _placed(weights.repeat(counts), self.labelled)


def aligned(lengths: Array, align: int) -> Array:
    """Each rounded up to a multiple of `align`."""
    return np.asarray(lengths + -lengths % align)


def _chunk_offsets(spans: Lengths, lengths: Array, align: int) -> Array:
    """For the `spans` in one row, where they have these `lengths` with their padding."""
    starts = joined([[0, *accumulate(row)][:-1] for row in spans])
    if not len(starts):
        return np.zeros(lengths.sum(), np.int32)
    sizes = aligned(joined(spans), align)
    offsets = ranges(starts, sizes).astype(np.int32)[::align].repeat(align)
    return np.append(offsets, offsets[-1:].repeat(lengths.sum() - len(offsets)))


def joined(rows: Lengths) -> Array:
    return np.array([length for row in rows for length in row], np.int64)


def _placed(values: Array, where: Array) -> Array:
    rows = np.zeros(where.shape, values.dtype)
    rows[where] = values
    return rows
