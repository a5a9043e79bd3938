"""What becomes of each record. All later stages, and the ledger, go by this alone."""

from enum import IntEnum

import numpy as np

from .._support.arrays import Array
from . import removals
from .buffer import OWN_ID, Buffer, span_digests
from .removals import Removals
from .sides import Sides


class Fate(IntEnum):
    #: These two are packed, each into a folder of its own.
    PLACED = 0
    HELD_OUT = 1
    #: It is empty, or was set aside.
    NO_TOKENS = 2
    REMOVED = 3


def fates_of(
    documents: Buffer,
    rows: Array,
    inputs: Array,
    sides: Sides | None,
    removed: Removals,
    eos_id: int,
) -> Array:
    """For a block's records, which came from these `inputs`. Those `rows` have the `documents`."""
    fates = np.full(len(inputs), Fate.NO_TOKENS, np.uint8)
    fates[rows] = Fate.PLACED
    if sides:
        fates[rows[sides.held_out(documents, eos_id)]] = Fate.HELD_OUT
    for place, name in enumerate(documents.metadata[OWN_ID] if removed else ()):
        if removals.has_id(removed, name):
            own = documents.starts[[place]], np.zeros(1, np.int64), documents.lengths[[place]]
            (digest,) = span_digests(documents.arrays[0], None, *own).tolist()
            if removals.has(removed, name, inputs[rows[place]], digest):
                fates[rows[place]] = Fate.REMOVED
    return fates
