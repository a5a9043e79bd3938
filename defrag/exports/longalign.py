"""LongAlign's arrays: packed rows with loss weights, and length-sorted examples."""

from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from defrag.batches.layout import joined
from defrag.batches.order import sorted_batches
from defrag.exports.part import ExportFormat, Part
from defrag.support.arrays import IGNORED, Array, offsets_of
from defrag.support.errors import DefragError

_FIRST_ROWS_END = 32_768
_PACKED = {"inputs_pack.npy": "<i8", "labels_pack.npy": "<i8", "weights_pack.npy": "<f4"}
_SORTED = ("inputs_sort.npy", "labels_sort.npy")


def _create(part: Part, name: str, dtype: str, shape: tuple[int, int]) -> int:
    """Gives where its rows start. Not numpy's open_memmap: on a full disk, a mapped file kills the
    process without a message."""
    with part.open(name) as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype, "shape": shape, "fortran_order": False}
        )
        return file.tell()


def _put_packed(piece: Part, starts: list[int]) -> str:
    """Gives the rows of the masks' file."""
    with ExitStack() as stack:
        inputs, labels, weights = (
            stack.enter_context(
                piece.open(name, start + piece.first * piece.size * np.dtype(kind).itemsize)
            )
            for (name, kind), start in zip(_PACKED.items(), starts, strict=True)
        )
        masks = []
        for layout in piece.layouts(piece.attention):
            inputs.write(np.where(layout.real, layout.tokens, 0).astype("<i8").data)
            labels.write(layout.labels().data)
            weights.write(layout.loss_weights().data)
            # The last entry closes the padding, also where there is none: the trainer counts on it.
            masks += [str([*offsets_of(row).tolist(), piece.size]) for row in layout.spans]
    return ",\n".join(masks)


def longalign(part: Part) -> list[str]:
    starts = [_create(part, name, kind, (len(part), part.size)) for name, kind in _PACKED.items()]
    with part.open("attention_masks_pack.json") as masks:
        for number, rows in enumerate(part.each(_put_packed, starts)):
            masks.write(((",\n" if number else "[") + rows).encode())
        masks.write(b"]\n")
    notes = [
        f"Train with --batch_method pack and a batch of one row of {part.size} tokens; the "
        "weights count each example alike.",
        "Its loader doubles the first 32 rows' weights, and drops the rows beyond a multiple of the GPUs.",
    ]
    if part.size == _FIRST_ROWS_END:
        return notes
    is_longer = part.size > _FIRST_ROWS_END
    effect = "cuts them off there" if is_longer else "so ends them beyond their tokens"
    misread = (
        f"LongAlign's LMPackDataset takes the first 32 rows to be {_FIRST_ROWS_END} tokens long, and {effect}. "
        f"Pack with --chunk-size {_FIRST_ROWS_END}, or set its max_length_tmp to {part.size}."
    )
    return [part.warning(misread), *notes]


def _lengths(piece: Part) -> Array:
    return np.concatenate([batch.column("length") for batch in piece.batches()])


def _put_sorted(piece: Part, start: int, width: int, places: Array) -> None:
    """`places` are the rows of its examples."""
    with ExitStack() as stack:
        files, rows = (
            [stack.enter_context(piece.open(name, 0)) for name in _SORTED],
            map(int, places),
        )
        for layout in piece.layouts("document"):
            ids, labels = layout.tokens[layout.real].astype("<i8"), layout.labels()[layout.real]
            for first, stop in pairwise(offsets_of(joined(layout.examples)).tolist()):
                place, padding = start + next(rows) * width * 8, width - (stop - first)
                for file, values, fill in zip(files, (ids, labels), (0, IGNORED), strict=True):
                    file.seek(place)
                    file.write(np.append(values[first:stop], np.full(padding, fill)).data)
                from_first_zero = np.logical_or.accumulate(ids[first:stop] == 0)
                if (labels[first:stop][from_first_zero] != IGNORED).any():
                    raise DefragError(
                        "LongAlign's collator ends a row at its first id 0, which is a real token here, "
                        "so targets would be lost: use --format longalign or parquet"
                    )


def length_sorted(part: Part) -> list[str]:
    lengths = np.concatenate(by_piece := list(part.each(_lengths)))
    groups = sorted_batches(lengths, part.batch_size, np.random.default_rng(part.seed))
    rows = np.split(np.argsort(np.concatenate(groups)), np.cumsum(list(map(len, by_piece))))
    # The loader ends a row at its first smallest id, so even the longest needs a 0 after it.
    width = int(lengths.max()) + 1
    start, _ = (_create(part, name, "<i8", (len(lengths), width)) for name in _SORTED)
    list(part.each(_put_sorted, start, width, own=rows))
    order = f"Read the rows in order, {part.batch_size} to a global batch"
    return [f"Each row is one example. {order}; the last batch may be short."]


LONGALIGN = ExportFormat(
    "longalign", longalign, carries={"labels", "attention"}, opened_first=r"/inputs_pack\.npy"
)
SORTED = ExportFormat(
    "sorted", length_sorted, carries={"labels"}, batch_size=8, opened_first=r"/inputs_sort\.npy"
)
