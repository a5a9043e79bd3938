"""The layout of rows: where attention stops, the positions, and which tokens have labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._folder.chunks import Chunks
from .._support.arrays import IGNORED, Array, offsets_of, ranges
from .._support.errors import DefragError
from .attention import attention_spans
from .masking import Masking

Lengths = Sequence[Sequence[int]]  # a list for each row


@dataclass(frozen=True)
class RowLayout:
    """Rows of one width. Attention and positions follow from `stops` alone, and labels from
    `labelled` alone, so a further stop costs no label. Lengths run through all rows, in order."""

    #: The text, and what the model reads of it, which differs only after `masked`.
    tokens: Array
    inputs: Array
    #: True where a token is not padding, and where it is trained on.
    real: Array
    labelled: Array
    #: Where attention stops, from 0 to the last row's end. These are the kernels' `cu_seqlens`.
    stops: Array
    #: The lengths of the examples and of the attention spans, without padding.
    examples: Array
    spans: Array
    #: Row i has spans[by_row[i] : by_row[i + 1]].
    by_row: Array

    @classmethod
    def of_chunks(cls, chunks: Chunks, attention: str) -> "RowLayout":
        spans, by_row = attention_spans(chunks, attention)
        return cls._of(chunks.tokens, chunks.targets(), chunks.column("length"), spans, by_row)

    @classmethod
    def of_rows(
        cls, tokens: Array, targets: Array | None, examples: Lengths, spans: Lengths
    ) -> "RowLayout":
        by_row = offsets_of(list(map(len, spans)))
        return cls._of(tokens, targets, _joined(examples), _joined(spans), by_row)

    @classmethod
    def _of(
        cls, tokens: Array, targets: Array | None, examples: Array, spans: Array, by_row: Array
    ) -> "RowLayout":
        """Each row starts with its spans. Attention also stops before its padding."""
        loads, width = np.diff(offsets_of(spans)[by_row]), tokens.shape[1]
        lengths = np.insert(spans, by_row[1:], width - loads)
        stops, real = offsets_of(lengths[lengths > 0]), np.arange(width) < loads[:, None]
        labelled = real.copy() if targets is None else real & targets
        # A span's first token has no label, or a stranger would be trained to predict it.
        labelled.put(stops[:-1], False)
        return cls(tokens, tokens, real, labelled, stops, examples, spans, by_row)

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
        # A rank that got only padding must still take its step, so it gets two tokens of it.
        lengths = aligned(self.spans if len(self.spans) else np.array([2]), align)
        if width is not None:
            lengths[-1] += width - lengths.sum()
        stops = offsets_of(lengths)
        real = np.zeros((1, stops[-1]), bool)
        real[0, ranges(stops[: len(self.spans)], self.spans)] = True
        moved = (self.tokens, self.inputs, self.labelled)
        tokens, inputs, labelled = (_placed(values[self.real], real) for values in moved)
        by_row = self.by_row[[0, -1]]
        return RowLayout(tokens, inputs, real, labelled, stops, self.examples, self.spans, by_row)

    def labels(self) -> Array:
        """Not shifted."""
        return np.where(self.labelled, self.tokens.astype(np.int64, copy=False), IGNORED)

    def positions(self) -> Array:
        lengths = np.diff(self.stops)
        return ranges(np.zeros_like(lengths), lengths).reshape(self.real.shape)

    def span_numbers(self) -> Array:
        """Each token's span, counted from its row's start."""
        lengths = np.diff(self.stops)
        numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(self.real.shape)
        return numbers - numbers[:, :1]

    def loss_weights(self) -> Array:
        """On each example's labels, one over their number."""
        labelled = self.labelled[self.real]
        counts = np.diff(offsets_of(labelled)[offsets_of(self.examples)])
        weights = labelled / np.repeat(np.maximum(counts, 1), self.examples)
        return _placed(weights.astype(np.float32), self.real)

    def cu_seqlens(self, max_spans: int | None) -> Array:
        """The stops, with empty spans added so that there are `max_spans`."""
        if max_spans is None:
            return self.stops.astype(np.int32)
        refuse_too_many(len(self.stops) - 1, max_spans)
        return np.pad(self.stops, (0, max_spans + 1 - len(self.stops)), "edge").astype(np.int32)


def aligned(lengths: Array, align: int) -> Array:
    """Each rounded up to a multiple of `align`."""
    rounded: Array = lengths + -lengths % align
    return rounded


def refuse_too_many(spans: int, max_spans: int | None) -> None:
    if max_spans is not None and spans > max_spans:
        raise DefragError(f"there are {spans} attention spans, but max_spans is {max_spans}")


def _joined(rows: Lengths) -> Array:
    return np.array([length for row in rows for length in row], np.int64)


def _placed(values: Array, real: Array) -> Array:
    rows = np.zeros(real.shape, values.dtype)
    rows[real] = values
    return rows
