"""--budget, --mix and --share: which documents are drawn, and how often.

Each document, or set, draws a lot. A share takes its documents by their lots until it has its tokens,
so a larger budget keeps those of a smaller one.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import READ, Field
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, count_of
from retrievers import values

BY_INPUT, _ANY = "input", "*"
_SHARE = re.compile(
    r"(.*?)(?:@(\d[\d.]*[kKmM]?)(?:-(\d[\d.]*[kKmM]?))?)? *= *(\d*\.?\d+(?:e-\d+)?)(%?)"
)


class Share(NamedTuple):
    name: str
    value: str
    #: Of a document's length. The second is not included.
    least: int
    most: float
    share: float


@dataclass(frozen=True)
class Shares:
    shares: list[Share]
    budget: int | None
    mix: str | None
    max_repeats: float

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Shares | None":
        budget, mix, shares = (
            options["budget"],
            options["mix"],
            list(map(_parsed, options["share"])),
        )
        if mix and not shares:
            raise DefragError("--mix needs a --share for each value, such as books=0.3")
        if not mix and any(share.value != _ANY for share in shares):
            raise DefragError("--share needs --mix, to name the field of its values")
        if not shares and not budget:
            if options["max_repeats"]:
                raise DefragError("--max-repeats needs --budget or --share")
            return None
        if len({(values.key(s.value), s.least, s.most) for s in shares}) < len(shares):
            raise DefragError("--share gives one value twice")
        shares = shares or [Share(_ANY, _ANY, 0, np.inf, 1.0)]
        if abs((whole := sum(share.share for share in shares)) - 1) > 0.0101:
            raise DefragError(f"the shares add up to {whole:g}, not 1; *=SHARE stands for the rest")
        shares = [share._replace(share=share.share / whole) for share in shares]
        return cls(shares, budget, mix, options["max_repeats"] or 1)

    @property
    def fields(self) -> list[Field]:
        return [Field(READ, self.mix)] if self.mix and self.mix != BY_INPUT else []

    def labels(self, found: Sequence[object]) -> Array:
        """For values of the field, or names of inputs: the first share with that value, or -1."""
        keys = list(map(values.key, found))
        matches = _names if self.mix == BY_INPUT else lambda value, key: values.key(value) == key
        named = [(i, share.value) for i, share in enumerate(self.shares) if share.value != _ANY]
        label = {
            key: next((i for i, v in named if key and matches(v, key)), -1) for key in set(keys)
        }
        return np.array([label[key] for key in keys], np.int32)

    def classes(self, labels: Array, lengths: Array) -> Array:
        """Each one's share, or -1. One by length goes before one without, and a value before `*`."""
        found, own_values = (
            np.full(len(labels), -1),
            np.array([*(s.value for s in self.shares), ""]),
        )
        ranks = ((s.name != s.value, s.value != _ANY, -i) for i, s in enumerate(self.shares))
        for *_, place in sorted(ranks):
            _, value, least, most, _ = self.shares[-place]
            has_value = (own_values[labels] == value) | (value == _ANY)
            found[has_value & (lengths >= least) & (lengths < most)] = -place
        return found

    def wanted(self, available: Array, seen: Sequence[str] = ()) -> Array:
        """Each share's tokens. Without a budget, the most that they all allow."""
        shares = np.array([share.share for share in self.shares])
        most = np.floor(available * self.max_repeats)
        wanted = np.floor(shares * (self.budget or (most / shares).min()))
        for share, has, needs, allowed in zip(self.shares, available, wanted, most, strict=True):
            name = "the input" if len(shares) == 1 else f"--share {share.name}"
            if not has:
                others = f"; {self.mix} has values such as {', '.join(seen)}" if seen else ""
                raise DefragError(f"{name} has no tokens{others}")
            if needs > allowed:
                problem = f"{name} has {has:,} tokens, and {needs:,.0f} are needed"
                advice = f"lower --budget, or pass --max-repeats {-(-needs // has):.0f}"
                raise DefragError(f"{problem}: {advice}")
        return np.asarray(wanted, np.int64)


def _parsed(text: str) -> Share:
    match = _SHARE.fullmatch(text.strip())
    if not match or not match[1] or not (share := float(match[4]) / (100 if match[5] else 1)):
        raise DefragError(
            f"--share must be a value and a share above 0, as books=0.3, not {text!r}"
        )
    least, most = (count_of("share", own) if own else None for own in (match[2], match[3]))
    return Share(text.rpartition("=")[0].strip(), match[1], least or 0, most or np.inf, share)


def _names(value: str, file: str) -> bool:
    """Whether it is this file or a folder that holds it: by its path, by a glob, or by its name."""
    path = PurePath(os.path.normpath(file))
    tails = (
        PurePath(*own.parts[i:]) for own in (path, *path.parents) for i in range(len(own.parts))
    )
    spellings = [*map(str, tails), path.name.partition(".")[0]]
    wanted = os.path.normpath(value)
    return any(own == wanted or fnmatchcase(own, wanted) for own in spellings)
