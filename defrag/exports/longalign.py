"""Write the two export formats of LongAlign, a recipe for long-context fine-tuning.

"longalign" has one packed chunk in each row, with loss weights. "sorted" has one example in each
row, in batches of similar length. Both are .npy files, into which the workers write their rows at
once. Each `write_` function returns notes on how to train on its files.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from defrag.batches.layout import flatten_lengths
from defrag.batches.order import batch_by_length
from defrag.exports.part import ExportPart
from defrag.support.arrays import IGNORED_LABEL, Array, lengths_to_offsets
from defrag.support.errors import DefragError

#: Unless it is edited, LongAlign's loader assumes that its first 32 packed rows have this many tokens.
STOCK_ROW_LENGTH = 32_768
#: The arrays of the packed format, each with its dtype.
_PACKED_DTYPES = {"inputs_pack.npy": "<i8", "labels_pack.npy": "<i8", "weights_pack.npy": "<f4"}
_SORTED_INPUTS = "inputs_sort.npy"
_SORTED_LABELS = "labels_sort.npy"
_SORTED_DTYPE = "<i8"


def write_packed(part: ExportPart) -> list[str]:
    """Write the chunks' inputs, labels and loss weights, and their attention boundaries as JSON."""
    _check_row_length(part)
    header_sizes = {
        name: _create_npy(part, name, dtype, shape=(len(part), part.chunk_size))
        for name, dtype in _PACKED_DTYPES.items()
    }
    with part.create_file("attention_masks_pack.json") as file:
        separator = "["
        for json_rows in part.map_pieces(_write_packed_piece, header_sizes):
            file.write((separator + json_rows).encode())
            separator = ",\n"
        file.write(b"]\n")

    return [
        f"Train with --batch_method pack, and a batch of one row of {part.chunk_size} tokens. The "
        "loss weights make every example count the same.",
        "LongAlign's loader doubles the weights of the first 32 rows. It also drops the last "
        "rows, so that their number is a multiple of the number of GPUs.",
    ]


def _check_row_length(part: ExportPart) -> None:
    """Raise DefragError if LongAlign's loader would give the first rows another length."""
    if part.chunk_size == part.longalign_length:
        return
    is_longer = part.chunk_size > part.longalign_length
    effect = "cut off their tokens" if is_longer else "attend beyond their ends"
    raise DefragError(
        f"LongAlign's LMPackDataset assumes that the first 32 rows are {part.longalign_length} "
        f"tokens long, so with chunks of {part.chunk_size} it would {effect}. Pack with "
        f"--chunk-size {part.longalign_length}, or set its max_length_tmp to {part.chunk_size} and "
        f"export with --longalign-length {part.chunk_size}."
    )


def _write_packed_piece(piece: ExportPart, header_sizes: dict[str, int]) -> str:
    """Write a piece's rows of the three arrays, and return its rows of the JSON file."""

    def open_at_first_row(name: str) -> BinaryIO:
        row_bytes = piece.chunk_size * np.dtype(_PACKED_DTYPES[name]).itemsize
        return piece.open_file_at(name, header_sizes[name] + piece.first_row * row_bytes)

    json_rows = []
    with (
        open_at_first_row("inputs_pack.npy") as inputs_file,
        open_at_first_row("labels_pack.npy") as labels_file,
        open_at_first_row("weights_pack.npy") as weights_file,
    ):
        for layout in piece.iter_layouts(piece.attention):
            inputs_file.write(np.where(layout.is_text, layout.tokens, 0).astype("<i8").data)
            labels_file.write(layout.labels().data)
            weights_file.write(layout.loss_weights().data)
            for span_lengths in layout.spans:
                # The trainer counts on a last entry that closes the padding, even if there is none.
                boundaries = [*lengths_to_offsets(span_lengths).tolist(), piece.chunk_size]
                json_rows.append(str(boundaries))
    return ",\n".join(json_rows)


def write_sorted(part: ExportPart) -> list[str]:
    """Write each example on a row of its own, in shuffled batches of examples of similar length."""
    lengths_by_piece = list(part.map_pieces(_read_example_lengths))
    lengths = np.concatenate(lengths_by_piece)
    batches = batch_by_length(lengths, part.batch_size, np.random.default_rng(part.seed))
    row_of_example = np.argsort(np.concatenate(batches))
    piece_ends = np.cumsum([len(piece_lengths) for piece_lengths in lengths_by_piece])
    rows_by_piece = np.split(row_of_example, piece_ends[:-1])

    # The loader ends a row at its first smallest id, so even the longest needs a 0 after it.
    width = int(lengths.max()) + 1
    shape = (len(lengths), width)
    header_size = _create_npy(part, _SORTED_INPUTS, _SORTED_DTYPE, shape)
    _create_npy(part, _SORTED_LABELS, _SORTED_DTYPE, shape)
    list(part.map_pieces(_write_sorted_piece, header_size, width, per_piece=rows_by_piece))
    return [
        f"Each row is one example. Read the rows in order, {part.batch_size} to a global batch. "
        "The last batch may be smaller."
    ]


def _read_example_lengths(piece: ExportPart) -> Array:
    return np.concatenate([batch.column("length") for batch in piece.iter_batches()])


def _write_sorted_piece(piece: ExportPart, header_size: int, width: int, rows: Array) -> None:
    """Write each of a piece's examples to its entry of `rows` in both files, padded to `width`."""
    row_bytes = width * np.dtype(_SORTED_DTYPE).itemsize
    with (
        piece.open_file_at(_SORTED_INPUTS, 0) as inputs_file,
        piece.open_file_at(_SORTED_LABELS, 0) as labels_file,
    ):
        for row, (ids, labels) in zip(rows.tolist(), _iter_examples(piece), strict=True):
            _check_no_target_after_zero(ids, labels)
            padding = width - len(ids)
            inputs_file.seek(header_size + row * row_bytes)
            inputs_file.write(np.append(ids, np.full(padding, 0)).data)
            labels_file.seek(header_size + row * row_bytes)
            labels_file.write(np.append(labels, np.full(padding, IGNORED_LABEL)).data)


def _iter_examples(piece: ExportPart) -> Iterator[tuple[Array, Array]]:
    """Yield the token ids and the labels of each example in a piece."""
    for layout in piece.iter_layouts("document"):
        ids = layout.tokens[layout.is_text].astype(_SORTED_DTYPE)
        labels = layout.labels()[layout.is_text]
        offsets = lengths_to_offsets(flatten_lengths(layout.examples))
        for start, stop in pairwise(offsets.tolist()):
            yield ids[start:stop], labels[start:stop]


def _check_no_target_after_zero(ids: Array, labels: Array) -> None:
    """Raise DefragError if an example has a label on or after its first token with id 0."""
    is_cut_off = np.logical_or.accumulate(ids == 0)
    if (labels[is_cut_off] != IGNORED_LABEL).any():
        raise DefragError(
            "LongAlign's collator ends a row at the first token with id 0. That is a real token "
            "in this data, so targets would be lost. Use --format longalign or parquet."
        )


def _create_npy(part: ExportPart, name: str, dtype: str, shape: tuple[int, int]) -> int:
    """Create a .npy file that has only its header, and return the header's size in bytes.

    numpy's open_memmap is avoided, because on a full disk a mapped file kills the process without a
    message.
    """
    with part.create_file(name) as file:
        header = {"descr": dtype, "shape": shape, "fortran_order": False}
        np.lib.format.write_array_header_1_0(file, header)
        return file.tell()
