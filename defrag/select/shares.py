"""Parse the values of --share, and decide which share gets a document that several cover.

A document has a *label*, a number that stands for the shares which name its value or its input.
`list_coverage` applies the rules of precedence once for each label and each range of lengths. After
that, finding a document's share is one look-up, however many shares there are.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from defrag.support.arrays import Array
from defrag.support.errors import DefragError, parse_count

ANY_VALUE = "*"
#: This stands in for a label, a share's number or a count of uses, where there is no share.
NO_SHARE = -1
#: A share without an upper bound has this as its `most_tokens`.
UNBOUNDED = np.iinfo(np.int64).max
#: Matches VALUE[@LEAST[-MOST]]=SHARE[%], as in `books=0.3` or `books@8k-32k=10%`.
_SHARE_PATTERN = re.compile(
    r"(?P<value>.*?)"
    r"(?:@(?P<least>\d[\d.]*[kKmM]?)(?:-(?P<most>\d[\d.]*[kKmM]?))?)?"
    r" *= *(?P<number>\d*\.?\d+(?:e-\d+)?)(?P<percent>%?)"
)
_COVERAGE = [("label", "i4"), ("least_tokens", "i8"), ("most_tokens", "i8"), ("share", "i4")]


class Share(NamedTuple):
    """One value of --share."""

    #: What the user wrote before the equals sign, such as `books@8k`.
    name: str
    value: str
    #: The share covers documents of at least `least_tokens` and fewer than `most_tokens`.
    least_tokens: int
    most_tokens: int
    fraction: float

    @property
    def has_range(self) -> bool:
        """Whether the user wrote a range of lengths."""
        return self.name != self.value

    def has_range_within(self, other: "Share") -> bool:
        """Return whether the other share covers all lengths that this one does."""
        return other.least_tokens <= self.least_tokens and self.most_tokens <= other.most_tokens


def parse_share(text: str) -> Share:
    """Parse one value of --share, such as `books=0.3`, `books@8k=10%` or `*=0.5`."""
    match = _SHARE_PATTERN.fullmatch(text.strip())
    if not match or not match["value"] or float(match["number"]) == 0:
        raise DefragError(
            f"--share must be a value and a share above 0, such as books=0.3, not {text!r}."
        )
    fraction = float(match["number"])
    if match["percent"]:
        fraction /= 100
    least_tokens = parse_count("share", match["least"] or 0)
    most_tokens = parse_count("share", match["most"] or UNBOUNDED)
    return Share(
        name=text.rpartition("=")[0].strip(),
        value=match["value"],
        least_tokens=min(least_tokens, UNBOUNDED),
        most_tokens=min(most_tokens, UNBOUNDED),
        fraction=fraction,
    )


def list_coverage(shares: Sequence[Share], shares_by_label: Mapping[int, Sequence[int]]) -> Array:
    """Return a table that gives the share, or NO_SHARE, of every label at every length.

    `shares_by_label` has the numbers of the shares that name each label. Of those that also cover
    the length, the most specific one wins: the one whose value names only a part of what the
    other's names, or else the one whose range is a part of the other's, or else the first. The
    share `*` wins only if there is none, or if it has a range and the other share has not.
    """
    labels_by_share = defaultdict(set)
    for label, numbers in shares_by_label.items():
        for number in numbers:
            labels_by_share[number].add(label)

    @cache
    def is_more_specific(number: int, other: int) -> bool:
        if labels_by_share[number] == labels_by_share[other]:
            is_within = shares[number].has_range_within(shares[other])
            return is_within and not shares[other].has_range_within(shares[number])
        return labels_by_share[number] < labels_by_share[other]

    def choose_most_specific(numbers: Sequence[int], length: int) -> int:
        best = NO_SHARE
        for number in numbers:
            covers = shares[number].least_tokens <= length < shares[number].most_tokens
            if covers and (best == NO_SHARE or is_more_specific(number, best)):
                best = number
        return best

    wildcards = [number for number, share in enumerate(shares) if share.value == ANY_VALUE]
    rows = []
    for label, named in {NO_SHARE: (), **shares_by_label}.items():
        bounds = {0, UNBOUNDED}
        for number in (*named, *wildcards):
            bounds |= {shares[number].least_tokens, shares[number].most_tokens}
        for least, most in pairwise(sorted(bounds)):
            candidates = [
                choose_most_specific(named, least),
                choose_most_specific(wildcards, least),
            ]
            covering = [number for number in candidates if number != NO_SHARE]
            winner = max(covering, key=lambda number: shares[number].has_range, default=NO_SHARE)
            rows.append((label, least, most, winner))
    return np.array(rows, _COVERAGE)
