"""Numbered .pt files, for the AsyncDataset of Zhao et al."""

import itertools
from collections.abc import Iterator, Sequence

from ..._support.errors import DefragError, require
from ..part import ExportFormat, Part

_FILES_PER_FOLDER = 1024
_MOST_EOS = 65


def _write(part: Part) -> None:
    torch = require("torch", "torch")

    def examples() -> Iterator[dict[str, Sequence[int]]]:
        for layout in part.layouts(part.attention):
            if (layout.tokens == 2).sum(axis=1).max() > _MOST_EOS:
                problem = f"AsyncDataset would skip the chunks with over {_MOST_EOS} tokens of id 2"
                raise DefragError(f"{problem}: pack shorter chunks, or choose another format")
            for ids, labels, own in zip(layout.tokens, layout.labels(), layout.spans, strict=True):
                yield {"input_ids": ids.tolist(), "labels": labels.tolist(), "fragment_lens": own}

    stream = examples()
    for number in (
        n // part.batch_size for n in range(part.first, part.first + len(part), part.batch_size)
    ):
        with part.open(f"1/{number // _FILES_PER_FOLDER:05d}/{number:08d}.pt") as file:
            torch.save(list(itertools.islice(stream, part.batch_size)), file)


def pt_batches(part: Part) -> list[str]:
    part.refuse_padding()
    list(part.each(_write, multiple=part.batch_size))
    return [
        f"Give AsyncDataset chunk_size={part.size}. It drops the labels and fragment_lens "
        "stored here, and finds boundaries by token id 2."
    ]


PT_BATCHES = ExportFormat(
    "pt-batches",
    pt_batches,
    carries={"attention"},
    batch_size=1024,
    numbered=r"1/[^/]+/\d{8}\.pt",
    opened_first=r"/0{8}\.pt",
)
