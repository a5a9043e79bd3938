"""A block's documents as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._read.rows import MAX_RECORD_BYTES, TOO_LARGE, BadRecord
from .._support.arrays import Array, offsets_of, ranges


@dataclass
class Documents:
    """Row i has tokens[offsets[i]:offsets[i + 1]]."""

    tokens: Array
    offsets: Array
    bad: dict[int, BadRecord] = field(default_factory=dict)
    #: For fine-tuning: which tokens are trained on, and how many each row lost to truncation.
    targets: Array | None = None
    truncated: Array | None = None
    #: How many conversations spell a control token.
    control_tokens: int = 0
    #: What the user should know, and of which rows.
    notices: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def merged(
        cls, parts: Sequence[tuple[Sequence[int], "Documents"]], count: int, dtype: Any
    ) -> "Documents":
        """Each part has tokens for some of the `count` rows, a lone one for all. They go end to end."""
        if len(parts) == 1:
            return parts[0][1]
        lengths = np.zeros(count, np.int64)
        for rows, part in parts:
            lengths[rows] += part.lengths
        found = cls(np.empty(lengths.sum(), dtype), offsets_of(lengths))
        filled_to = found.offsets[:-1].copy()
        if any(part.targets is not None and len(part.tokens) for _, part in parts):
            found.targets = np.zeros(len(found.tokens), bool)
        for rows, part in parts:
            places = ranges(filled_to[rows], part.lengths)
            filled_to[rows] += part.lengths
            found.tokens[places] = part.tokens
            if found.targets is not None and part.targets is not None:
                found.targets[places] = part.targets
            found.bad |= {rows[row]: problem for row, problem in part.bad.items()}
            found.control_tokens += part.control_tokens
            for notice, own in part.notices.items():
                found.notices.setdefault(notice, []).extend(rows[row] for row in own)
        return found

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def rows_at(self, where: Array) -> list[int]:
        """The rows in which a mask over the tokens is true somewhere."""
        rows = np.searchsorted(self.offsets, np.flatnonzero(where), "right") - 1
        return list(np.unique(rows).tolist())

    def without_bad(self) -> "Documents":
        """Bad rows keep their numbers, and lose their tokens."""
        if not self.lengths[list(self.bad)].any():
            return self
        good = np.ones(len(self.offsets) - 1, bool)
        good[list(self.bad)] = False
        truncated = None if self.truncated is None else self.truncated * good
        return replace(self.only(np.repeat(good, self.lengths)), truncated=truncated)

    def only(self, kept: Array) -> "Documents":
        targets = None if self.targets is None else self.targets[kept]
        offsets = offsets_of(kept)[self.offsets]
        return replace(self, tokens=self.tokens[kept], offsets=offsets, targets=targets)

    def with_marker(self, marker: int, at_end: bool, unless_there: bool) -> "Documents":
        """Add a token to each document that has any. An end marker is trained on after a target."""
        edges, needs = self.offsets[1:] if at_end else self.offsets[:-1], self.lengths > 0
        if unless_there:
            outermost = edges[needs] - 1 if at_end else edges[needs]
            needs[needs] = self.tokens[outermost] != marker
        if not needs.any():
            return self
        edges, targets = edges[needs], self.targets
        if targets is not None:
            targets = np.insert(targets, edges, targets[edges - 1] if at_end else False)
        tokens, offsets = np.insert(self.tokens, edges, marker), self.offsets + offsets_of(needs)
        return replace(self, tokens=tokens, offsets=offsets, targets=targets)


def checked_text(value: Any, name: str) -> str | BadRecord:
    """Of the field with this name. A null is empty."""
    if isinstance(value, str):
        return value if len(value) <= MAX_RECORD_BYTES else BadRecord(TOO_LARGE)
    if not isinstance(value, bytes):
        return "" if value is None else wrong_type(value, f"field {name!r} must be text")
    try:  # it comes from a binary column
        return checked_text(value.decode(), name)
    except UnicodeDecodeError:
        return BadRecord(f"field {name!r} is not valid UTF-8")


def wrong_type(value: Any, demand: str) -> BadRecord:
    known = isinstance(value, BadRecord)
    return value if known else BadRecord(f"{demand}, not {type(value).__name__}")
