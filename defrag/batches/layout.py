"""This module lays chunks out as the rows of a batch: attention boundaries, positions and labels.

An attention span is a run of tokens that may attend to each other. Depending on the `attention` mode,
it is a whole chunk, a group of related fragments, or one fragment. Positions restart at 0 in each
span. The collator, the Megatron dataset and the exports all build their rows here, so they agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from defrag.batches.masking import Masking, mask_tokens
from defrag.folder.manifest import FolderLayout
from defrag.folder.shards import Chunk, Chunks, get_folder_attention, mark_attention_starts
from defrag.options import ATTENTION, Attention
from defrag.support.arrays import (
    IGNORED_LABEL,
    Array,
    concatenate_ranges,
    lengths_to_offsets,
    mark_run_starts,
)
from defrag.support.errors import DefragError, check_argument

#: A list of lengths for each row of a batch.
LengthsByRow = Sequence[Sequence[int]]

# A rank whose batch is all padding must still take its step, so its row keeps this many tokens.
_EMPTY_ROW_TOKENS = 2


@dataclass(frozen=True)
class AttentionBoundaries:
    """The places in a batch that attention does not cross, held as the lengths of the spans."""

    #: The length of every attention span, row after row. Padding counts, so they cover the batch.
    lengths: Array
    #: The batch's number of rows and its width. No span continues into the next row.
    shape: tuple[int, ...]
    #: For a padding-free batch, each token's offset in the chunk that it came from. With alignment,
    #: all tokens of an aligned unit have the offset of the first, so that no window ends among them.
    #: None means that each row is one chunk.
    chunk_offsets: Array | None = None

    @classmethod
    def from_positions(cls, positions: Array, chunk_offsets: Array | None) -> "AttentionBoundaries":
        """Read the boundaries from a batch's position ids, which are 0 where a span starts."""
        starts = np.flatnonzero(positions == 0)
        ends = np.concatenate([starts[1:], [positions.size]])
        return cls(ends - starts, positions.shape, chunk_offsets)

    def with_window(self, window: int | None) -> "AttentionBoundaries":
        """Return these boundaries plus one at each multiple of `window` from a chunk's start."""
        if window is None:
            return self
        if self.chunk_offsets is None:
            row_count, width = self.shape
            row_starts = np.arange(row_count)[:, None] * width
            window_starts = (row_starts + np.arange(0, width, window)).ravel()
        else:
            window_numbers = self.chunk_offsets.ravel() // window
            window_starts = np.flatnonzero(mark_run_starts(window_numbers))
        edges = np.sort(np.concatenate([self.lengths.cumsum(), window_starts]))
        lengths = edges[1:] - edges[:-1]
        return replace(self, lengths=lengths[lengths > 0])

    def positions(self) -> Array:
        """Return each token's position within its span, in the batch's shape."""
        width = self.shape[1]
        start_columns = lengths_to_offsets(self.lengths)[:-1] % width
        # Each token gets its span's first column, which is then subtracted from its own in place.
        positions = start_columns.repeat(self.lengths).reshape(self.shape)
        np.subtract(np.arange(width), positions, out=positions)
        return np.asarray(positions)

    def span_numbers(self) -> Array:
        """Return the number of each token's span, counted from 0 in each row, in the batch's shape."""
        span_rows = lengths_to_offsets(self.lengths)[:-1] // self.shape[1]
        first_span_in_row = span_rows.searchsorted(span_rows)
        numbers = np.arange(len(span_rows)) - first_span_in_row
        return np.asarray(numbers.astype(np.int32).repeat(self.lengths).reshape(self.shape))

    def cu_seqlens(self, max_spans: int | None) -> Array:
        """Return the cumulative span lengths from 0, as flash attention takes them.

        With `max_spans`, empty spans are added at the end, so the result has `max_spans + 1` entries.
        """
        edges = lengths_to_offsets(self.lengths).astype(np.int32)
        if max_spans is None:
            return edges
        span_count = len(self.lengths)
        check_span_count(span_count, max_spans)
        return np.pad(edges, (0, max_spans - span_count), "edge")

    def split_by_chunk(self, token_counts: Array) -> list[Array]:
        """Return the span lengths of each chunk, without the padding at the end of its row.

        `token_counts` says how many tokens of each chunk come before that padding.
        """
        row_count, width = self.shape
        chunk_starts = np.arange(row_count) * width
        if row_count == 1:  # A padding-free batch has all its chunks end to end in one row.
            chunk_starts = lengths_to_offsets(token_counts)[:-1]
        chunk_ends = chunk_starts + token_counts
        span_ranges = lengths_to_offsets(self.lengths).searchsorted([chunk_starts, chunk_ends])
        return [self.lengths[first:stop] for first, stop in span_ranges.T]


@dataclass(frozen=True)
class RowLayout:
    """A batch of rows of one width, with its attention boundaries and the tokens that have labels.

    Attention and positions follow from the boundaries alone, and labels from `is_labelled` alone. So
    adding a boundary, as a window does, costs no label. The four arrays have the shape (rows, width).
    """

    #: The token ids of the text, from which the labels are taken.
    tokens: Array
    #: The token ids that the model reads. They differ from `tokens` only after masking.
    inputs: Array
    #: True where a token is not padding.
    is_text: Array
    #: True where a token is trained on.
    is_labelled: Array
    boundaries: AttentionBoundaries
    #: The lengths of each row's examples (its fragments), without padding.
    examples: LengthsByRow
    #: The lengths of each row's attention spans, without padding. A span may hold several examples.
    spans: LengthsByRow

    @classmethod
    def from_rows(
        cls, tokens: Array, targets: Array | None, examples: LengthsByRow, spans: LengthsByRow
    ) -> "RowLayout":
        """Lay out padded rows. Each starts with its spans, and its padding is one more span.

        `targets` is True for the tokens that may be trained on. None allows all of them.
        """
        width = tokens.shape[1]
        real = np.ones(tokens.shape, bool)
        padded_spans = []
        for row, row_spans in enumerate(spans):
            token_count = sum(row_spans)
            real[row, token_count:] = False
            padded_spans.append([*row_spans, width - token_count])
        lengths = flatten_lengths(padded_spans)
        lengths = lengths[lengths != 0]

        labelled = real.copy()
        if targets is not None:
            labelled &= targets
        # A span's first token has no label, or an unrelated document would be trained to predict it.
        span_starts = lengths.cumsum() - lengths
        labelled.put(span_starts, False)
        boundaries = AttentionBoundaries(lengths, tokens.shape)
        return cls(tokens, tokens, real, labelled, boundaries, examples, spans)

    @classmethod
    def from_chunks(cls, chunks: Chunks, attention: str) -> "RowLayout":
        """Lay out stored chunks, one to a row."""
        lengths = chunks.column("length").tolist()
        groups = chunks.column("group").tolist()
        examples = []
        spans = []
        for first, stop in pairwise(chunks.starts.tolist()):
            examples.append(lengths[first:stop])
            spans.append(merge_into_spans(lengths[first:stop], groups[first:stop], attention))
        return cls.from_rows(chunks.tokens, chunks.targets(), examples, spans)

    @classmethod
    def from_chunk(cls, chunk: Chunk, attention: str) -> "RowLayout":
        """Lay out one stored chunk as a batch of one row."""
        lengths = chunk.spans["length"].tolist()
        groups = chunk.spans["group"].tolist()
        spans = merge_into_spans(lengths, groups, attention)
        targets = None if chunk.targets is None else chunk.targets[None]
        return cls.from_rows(chunk.tokens[None], targets, [lengths], [spans])

    def with_masking(self, masking: Masking, epochs: Sequence[int]) -> "RowLayout":
        """Return the layout for a masked language model, with labels where `masking` chooses.

        `epochs` has each row's epoch, so that a chunk gets other masks in each epoch.
        """
        inputs = self.tokens.copy()
        labelled = np.zeros_like(self.is_text)
        for row, (is_real, epoch) in enumerate(zip(self.is_text, epochs, strict=True)):
            corrupted, is_chosen = mask_tokens(masking, self.tokens[row][is_real], epoch)
            inputs[row][is_real] = corrupted
            labelled[row][is_real] = is_chosen
        return replace(self, inputs=inputs, is_labelled=labelled)

    def to_padding_free(self, align: int, width: int | None = None) -> "RowLayout":
        """Return a layout with the spans of all rows end to end in a single row.

        Each span is padded to a multiple of `align`, and the last further, until the row has `width`
        tokens. This padding joins the span before it, where no real token attends to it. Its token id
        is 0, because the pad id may lie outside the embedding table.
        """
        span_lengths = flatten_lengths(self.spans)
        if len(span_lengths) > 0:
            padded_lengths = round_up(span_lengths, align)
        else:
            padded_lengths = round_up(np.array([_EMPTY_ROW_TOKENS]), align)
        if width is not None:
            padded_lengths[-1] += width - padded_lengths.sum()

        row_width = int(padded_lengths.sum())
        span_starts = lengths_to_offsets(padded_lengths)[: len(span_lengths)]
        real = np.zeros((1, row_width), bool)
        real[0, concatenate_ranges(span_starts, span_lengths)] = True

        tokens = _place_values(self.tokens[self.is_text], real)
        inputs = _place_values(self.inputs[self.is_text], real)
        labelled = _place_values(self.is_labelled[self.is_text], real)
        chunk_offsets = _compute_chunk_offsets(self.spans, align, row_width)
        boundaries = AttentionBoundaries(padded_lengths, real.shape, chunk_offsets[None])
        examples = [flatten_lengths(self.examples).tolist()]
        spans = [span_lengths.tolist()]
        return RowLayout(tokens, inputs, real, labelled, boundaries, examples, spans)

    def labels(self) -> Array:
        """Return the labels, not shifted: the token id where it is trained on, and -100 elsewhere."""
        return np.where(self.is_labelled, self.tokens.astype(np.int64, copy=False), IGNORED_LABEL)

    def loss_weights(self) -> Array:
        """Return weights that add up to 1 over each example's labels, and are 0 on other tokens."""
        label_offsets = np.flatnonzero(self.is_labelled[self.is_text])
        example_edges = lengths_to_offsets(flatten_lengths(self.examples))
        label_counts = np.diff(label_offsets.searchsorted(example_edges))
        example_weights = (1 / np.maximum(label_counts, 1)).astype(np.float32)
        return _place_values(example_weights.repeat(label_counts), self.is_labelled)


def resolve_attention(attention: Attention | bool | None, layout: FolderLayout) -> Attention:
    """Check the name of an attention mode and return it. None and True stand for the folder's default."""
    if attention is None or isinstance(attention, bool):
        return get_folder_attention(layout)
    check_argument("attention", attention, kind=str, choices=ATTENTION)
    return attention


def merge_into_spans(lengths: Sequence[int], groups: Sequence[int], attention: str) -> list[int]:
    """Return the lengths of one chunk's attention spans, given its fragments' lengths and groups.

    Groups are numbered from 0 in the order in which they come. For so few numbers, plain Python is
    faster than numpy.
    """
    if attention == "document" or not lengths:
        return list(lengths)
    group_lengths = [0] * (groups[-1] + 1)
    for length, group in zip(lengths, groups, strict=True):
        group_lengths[group] += length
    if attention == "group":
        return group_lengths
    return [sum(group_lengths)]


def find_attention_spans(chunks: Chunks, attention: str) -> tuple[Array, Array]:
    """Return the lengths of the attention spans of all `chunks`, and offsets into those lengths.

    Chunk i has the spans `lengths[offsets[i]:offsets[i + 1]]`. Padding is not a span here.
    """
    starts_span = mark_attention_starts(chunks.column("chunk"), chunks.column("group"), attention)
    fragment_edges = lengths_to_offsets(chunks.column("length"))
    span_edges = fragment_edges[np.append(starts_span, True)]
    return np.diff(span_edges), lengths_to_offsets(starts_span)[chunks.starts]


def count_spans_per_sample(
    chunks: Chunks,
    *,
    chunk_size: int,
    sample_size: int,
    attention: str,
    window: int,
    align: int | None,
) -> Array:
    """Return how many entries of `cu_seq_lens` each sample takes once `window` has cut its spans.

    Each chunk is cut into samples of `sample_size` tokens. `align` is the alignment of a padding-free
    batch. None stands for padded rows, in which the padding takes entries too.
    """
    # Lay the padded chunks end to end, and cut them into pieces wherever a span or a sample ends.
    span_lengths, span_offsets = find_attention_spans(chunks, attention)
    padding_before_chunk = lengths_to_offsets(chunk_size - chunks.token_counts)[:-1]
    span_ends = lengths_to_offsets(span_lengths)[1:] + padding_before_chunk.repeat(
        np.diff(span_offsets)
    )
    sample_edges = range(0, len(chunks) * chunk_size + 1, sample_size)
    piece_edges = np.union1d(span_ends, sample_edges)
    piece_starts = piece_edges[:-1]

    # A piece takes an entry for each window that it touches, but is cut only between aligned units.
    unit_size = align or 1
    unit_counts = round_up(np.diff(piece_edges), unit_size) // unit_size
    first_unit_starts = piece_starts % sample_size
    last_unit_starts = first_unit_starts + (unit_counts - 1) * unit_size
    window_counts = last_unit_starts // window - first_unit_starts // window + 1
    entry_counts = np.minimum(window_counts, unit_counts)

    if align is not None:
        is_padding = piece_starts % chunk_size >= chunks.token_counts[piece_starts // chunk_size]
        entry_counts[is_padding] = 0
    return np.bincount(piece_starts // sample_size, weights=entry_counts).astype(np.int64)


def check_span_count(span_count: int, max_spans: int | None) -> None:
    """Raise DefragError if there are more attention spans than `max_spans` allows."""
    if max_spans is not None and span_count > max_spans:
        raise DefragError(
            f"There are {span_count} attention spans, but max_spans is {max_spans}. Padding counts "
            "as a span, and each cut by a window adds one. Raise max_spans."
        )


def round_up(lengths: Array, multiple: int) -> Array:
    """Return each length rounded up to a multiple of `multiple`."""
    return np.asarray((lengths + multiple - 1) // multiple * multiple)


def flatten_lengths(rows: LengthsByRow) -> Array:
    """Return the lengths of all rows as one array."""
    return np.array([length for row in rows for length in row], np.int64)


def _compute_chunk_offsets(spans: LengthsByRow, align: int, row_width: int) -> Array:
    """Return, for each token of a padding-free row, its offset in the chunk that it came from.

    `spans` has each chunk's span lengths before alignment. All `align` tokens of a unit get the offset
    of the unit's first, and any padding after the last span repeats the last offset.
    """
    starts_in_chunk = flatten_lengths([[0, *accumulate(row)][:-1] for row in spans])
    if len(starts_in_chunk) == 0:
        return np.zeros(row_width, np.int32)
    aligned_lengths = round_up(flatten_lengths(spans), align)
    offsets = concatenate_ranges(starts_in_chunk, aligned_lengths).astype(np.int32)
    offsets = offsets[::align].repeat(align)
    trailing_padding = offsets[-1:].repeat(row_width - len(offsets))
    return np.append(offsets, trailing_padding)


def _place_values(values: Array, mask: Array) -> Array:
    """Return an array of `mask`'s shape, with `values` in order where it is True, and 0 elsewhere."""
    placed = np.zeros(mask.shape, values.dtype)
    placed[mask] = values
    return placed
