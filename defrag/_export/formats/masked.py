"""Headerless rows for a masked language model."""

import itertools

import numpy as np

from ..._folder.chunks import Chunks
from ..._read.formats.token_files import ID_COLUMNS
from ..._serve.masking import Masking
from ..._support.arrays import Array
from ..._support.errors import DefragError
from ..part import ExportFormat, Part

_BATCHES_PER_FILE = 64


def masked(part: Part) -> list[str]:
    assert part.masking is not None
    if max(part.largest_id, part.masking.mask_id) > 0xFFFF:
        raise DefragError("the masked format holds uint16 ids, which this vocabulary does not fit")
    own_ids, batches = part.folder.manifest["settings"].get("format") == "id-rows", part.batches()
    for number, first in enumerate(batches):
        with part.open(f"{number}.npy") as file:
            for batch in itertools.chain([first], itertools.islice(batches, _BATCHES_PER_FILE - 1)):
                file.write(_rows(batch, part.masking, own_ids).astype("<u2").data)
    return [
        f"The files have no header. A uint16 row is {ID_COLUMNS} ids, then input, target and "
        f"mask of {part.size} each."
    ]


def _rows(batch: Chunks, masking: Masking, own_ids: bool) -> Array:
    ids = batch.numbers[:, None] >> np.array([32, 16, 0]) & 0xFFFF
    if own_ids:
        for row in np.flatnonzero(batch.loads).tolist():
            ids[row] = list(map(int, batch.table["id"][int(batch.starts[row])].as_py().split("-")))
    inputs, chosen = batch.tokens.copy(), np.zeros(batch.tokens.shape, bool)
    for row, load in enumerate(batch.loads):
        inputs[row, :load], chosen[row, :load] = masking._apply(batch.tokens[row, :load], 0)
    return np.hstack([ids, inputs, batch.tokens, chosen])


MASKED = ExportFormat("masked", masked, carries={"masking"}, numbered=r"\d+\.npy")
