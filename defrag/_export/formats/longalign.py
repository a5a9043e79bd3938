"""LongAlign's arrays: packed rows with loss weights, and length-sorted examples."""

from contextlib import ExitStack
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from ..._serve.layout import joined
from ..._serve.order import sorted_batches
from ..._support.arrays import IGNORED, offsets_of
from ..._support.errors import DefragError
from ..part import ExportFormat, Part

_FIRST_ROWS_END = 32_768


def _npy(stack: ExitStack, part: Part, name: str, dtype: str, shape: tuple[int, int]) -> BinaryIO:
    """Not numpy's open_memmap: on a full disk, a mapped file kills the process without a message."""
    file, header = stack.enter_context(part.open(name)), {"descr": dtype, "shape": shape}
    np.lib.format.write_array_header_1_0(file, {**header, "fortran_order": False})
    return file


def longalign(part: Part) -> list[str]:
    with ExitStack() as stack:
        inputs, labels, weights = (
            _npy(stack, part, f"{name}_pack.npy", dtype, (len(part), part.size))
            for name, dtype in (("inputs", "<i8"), ("labels", "<i8"), ("weights", "<f4"))
        )
        masks, separator = stack.enter_context(part.open("attention_masks_pack.json")), "["
        for layout in part.layouts(part.attention):
            inputs.write(np.where(layout.real, layout.tokens, 0).astype("<i8").data)
            labels.write(layout.labels().data)
            weights.write(layout.loss_weights().data)
            for row in layout.spans:
                # The last entry closes the padding, also where there is none: the trainer counts on it.
                masks.write(f"{separator}{[*offsets_of(row).tolist(), part.size]}".encode())
                separator = ",\n"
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


def length_sorted(part: Part) -> list[str]:
    lengths = np.concatenate([batch.column("length") for batch in part.batches()])
    groups = sorted_batches(lengths, part.batch_size, np.random.default_rng(part.seed))
    rows = map(int, np.argsort(np.concatenate(groups)))  # each example's row, in the stored order
    # The loader ends a row at its first smallest id, so even the longest needs a 0 after it.
    width = int(lengths.max()) + 1
    with ExitStack() as stack:
        names = ("inputs_sort.npy", "labels_sort.npy")
        files = [_npy(stack, part, name, "<i8", (len(lengths), width)) for name in names]
        start = files[0].tell()
        for layout in part.layouts("document"):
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
    order = f"Read the rows in order, {part.batch_size} to a global batch"
    return [f"Each row is one example. {order}; the last batch may be short."]


LONGALIGN = ExportFormat("longalign", longalign, carries={"labels", "attention"})
SORTED = ExportFormat("sorted", length_sorted, carries={"labels"}, batch_size=8)
