"""Numbered .pt files, for the AsyncDataset of Zhao et al."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..._support.errors import require
from ..part import ExportFormat, Part

_FILES_PER_FOLDER = 1024
_MOST_EOS = 65


def pt_batches(part: Part) -> list[str]:
    torch, crowded = require("torch", "torch"), 0

    def examples() -> Iterator[dict[str, Sequence[int]]]:
        nonlocal crowded
        for layout in part.layouts(part.attention):
            crowded += int(((layout.tokens == 2).sum(axis=1) > _MOST_EOS).sum())
            for ids, labels, own in zip(layout.tokens, layout.labels(), layout.spans, strict=True):
                yield {"input_ids": ids.tolist(), "labels": labels.tolist(), "fragment_lens": own}

    stream = examples()
    for number in range(math.ceil(len(part) / part.batch_size)):
        with part.open(f"1/{number // _FILES_PER_FOLDER:05d}/{number:08d}.pt") as file:
            torch.save(list(itertools.islice(stream, part.batch_size)), file)
    skipped = f"It will skip {crowded:,} chunks, which have more than {_MOST_EOS} tokens of id 2."
    notes = [
        f"Give AsyncDataset chunk_size={part.size}. It drops the labels and fragment_lens "
        "stored here, and finds boundaries by token id 2.",
        part.padding_note(),
    ]
    return [*notes, skipped] if crowded else notes


PT_BATCHES = ExportFormat(
    "pt-batches", pt_batches, carries={"attention"}, batch_size=1024, numbered=r"1/[^/]+/\d{8}\.pt"
)
