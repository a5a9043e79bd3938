"""Headerless rows for a masked language model."""

from dataclasses import replace

import numpy as np

from ..._folder.shards import BATCH_TOKENS, Chunks
from ..._read.formats.token_files import ID_COLUMNS
from ..._serve.layout import RowLayout
from ..._serve.masking import Masking
from ..._support.arrays import Array
from ..._support.errors import DefragError
from ..part import ExportFormat, Part

_BATCHES_PER_FILE = 64


def masked(part: Part) -> list[str]:
    assert part.masking is not None
    if max(part.largest_id, part.masking.mask_id) > 0xFFFF:
        raise DefragError("the masked format holds uint16 ids, which this vocabulary does not fit")
    rows = max(1, BATCH_TOKENS // part.size) * _BATCHES_PER_FILE
    list(part.each(_write, rows, multiple=rows))
    row = f"{ID_COLUMNS} ids, then input, target and mask of {part.size} each"
    return [f"The files have no header. A uint16 row is {row}."]


def _write(piece: Part, rows: int) -> None:
    assert piece.masking is not None
    own_ids = piece.folder.manifest["settings"].get("format") == "id-rows"
    for first in range(0, len(piece), rows):
        with piece.open(f"{(piece.first + first) // rows}.npy") as file:
            for batch in replace(piece, numbers=piece.numbers[first : first + rows]).batches():
                file.write(_rows(batch, piece.masking, own_ids).astype("<u2").data)


def _rows(batch: Chunks, masking: Masking, own_ids: bool) -> Array:
    ids = batch.numbers[:, None] >> np.array([32, 16, 0]) & 0xFFFF
    if own_ids:
        for row in np.flatnonzero(batch.loads).tolist():
            ids[row] = list(map(int, batch.table["id"][int(batch.starts[row])].as_py().split("-")))
    layout = RowLayout.of_chunks(batch, "chunk").masked(masking, epochs=[0] * len(batch))
    return np.hstack([ids, layout.inputs, layout.tokens, layout.labelled])


MASKED = ExportFormat(
    "masked", masked, carries={"masking"}, numbered=r"\d+\.npy", opened_first=r"/0\.npy"
)
