"""What becomes of each record. All later stages, and the ledger, go by this alone."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from .._options.settings import Settings
from .._support.arrays import Array
from . import removals
from .buffer import OWN_ID, Buffer, span_digests
from .fields import ID, Field
from .removals import Removals


class Fate(IntEnum):
    #: These two are packed, each into a folder of its own.
    PLACED = 0
    HELD_OUT = 1
    #: It is empty, or was set aside.
    NO_TOKENS = 2
    #: These are left out, and the ledger gives their names as the reasons.
    REMOVED = 3
    FILTERED_OUT = 4
    NO_VALUE_TO_FILTER_BY = 5
    TOO_SHORT = 6
    TOO_LONG = 7
    CONTAMINATED = 8
    DUPLICATE = 9
    NOT_IN_THE_MIX = 10
    NOT_DRAWN = 11

    @property
    def reason(self) -> str:
        return "over --max-tokens" if self is Fate.TOO_LONG else self.name.lower().replace("_", " ")


#: The folder lists the records that have these. Of a removed one it must keep no trace.
LISTED = [fate for fate in Fate if fate > Fate.REMOVED]


@dataclass(frozen=True)
class FateRules:
    settings: Settings
    removed: Removals

    def fields(self) -> list[Field]:
        """Those that `fates` reads, where the run stores them."""
        return [ID] if self.removed else []

    def fates(self, documents: Buffer, inputs: Array, held_out: Array) -> Array:
        """For the documents of one block, which came from the `inputs` of these fingerprints."""
        fates = np.full(len(documents), Fate.PLACED, np.uint8)
        fates[held_out] = Fate.HELD_OUT
        options: Any = self.settings.options
        fates[documents.lengths < (options["min_tokens"] or 0)] = Fate.TOO_SHORT
        fates[documents.lengths > (options["max_tokens"] or np.inf)] = Fate.TOO_LONG
        for row, name in enumerate(documents.metadata[OWN_ID] if self.removed else ()):
            if removals.has_id(self.removed, name):
                own = documents.starts[[row]], np.zeros(1, np.int64), documents.lengths[[row]]
                (digest,) = span_digests(documents.arrays[0], None, *own).tolist()
                if removals.has(self.removed, name, inputs[row], digest):
                    fates[row] = Fate.REMOVED
        return fates
