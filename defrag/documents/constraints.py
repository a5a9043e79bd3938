"""The ties between documents: sets, links, order, and who may share a chunk.

`Tying` knows which fields say so. The planner gets arrays of numbers from it, and reads no field.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import OWN_ID, SOURCE, TIE, Buffer, Field
from defrag.support.arrays import Array
from defrag.support.errors import flag_of
from retrievers import values

# The options that name such a field. A folder stores its values, and a repack inherits the option.
TIE_OPTIONS = ("keep_together", "link_field", "order_by", "related_by", "within")


class Ties(NamedTuple):
    """Of a buffer's documents, by their rows."""

    #: Each one's set, or -1; None if no sets are asked for.
    sets: Array | None
    #: Each one's place in the order that is asked for, if any.
    ranks: Array | None
    #: The documents that link and those that they link to, if links are followed.
    links: tuple[Array, Array] | None


class HashedTies(NamedTuple):
    """For following ties from one buffer to another. Hash 0 stands for none."""

    ids: Array
    sets: Array
    #: The row that each link comes from, and the id that it names.
    sources: Array
    targets: Array


@dataclass
class Tying:
    """Its attributes are the options of these names."""

    keep_together: str | None = None
    link_field: str | None = None
    order_by: str | None = None
    related_by: str | None = None
    within: str | None = None
    #: Whether the sources of a blend stay in chunks of their own.
    by_source: bool = False

    def __post_init__(self) -> None:
        #: The fields that join documents into clusters, which a buffer takes whole.
        self.clustering = _fields(self.keep_together, self.link_field)
        #: The fields in which the documents of a chunk agree.
        self.parting = ([SOURCE] if self.by_source else []) + _fields(self.within)
        #: The fields by which documents are sorted before they are dealt to buffers.
        self.sorting = self.parting + _fields(self.related_by)
        self.fields = self.clustering + self.sorting + _fields(self.order_by)

    def of(self, buffer: Buffer) -> Ties:
        found, links = buffer.metadata, self.link_field
        return Ties(
            sets=values.numbers(found[self.keep_together]) if self.keep_together else None,
            ranks=values.ranks(found[self.order_by]) if self.order_by else None,
            links=values.link_pairs(found[links], found[OWN_ID]) if links else None,
        )

    def set_hashes(self, buffer: Buffer) -> Array:
        found = buffer.metadata.get(self.keep_together or "", [None] * len(buffer))
        return values.hashes(list(map(values.key, found))).view(np.int64)

    def hashed(self, buffer: Buffer) -> HashedTies:
        ids, links = buffer.metadata[OWN_ID], buffer.metadata.get(self.link_field or "", ())
        linked = list(map(values.linked_ids, links, ids))
        return HashedTies(
            ids=values.hashes(list(map(values.id_key, ids))).view(np.int64),
            sets=self.set_hashes(buffer),
            sources=np.repeat(np.arange(len(linked)), np.array(list(map(len, linked)), np.int64)),
            targets=values.hashes([name for own in linked for name in own]).view(np.int64),
        )

    def tally(self, buffer: Buffer) -> dict[str, int]:
        """What `idle` needs to know of this buffer."""
        counts = {}
        for option, name in self._of_equal_values().items():
            numbers = values.numbers(found := buffer.metadata[name])
            counts[f"{option} shared"] = int((np.bincount(numbers[numbers >= 0]) > 1).sum())
            counts[f"{option} lists"] = sum(len(values.listed(value)) > 1 for value in found)
        return counts

    def idle(self, counts: Mapping[str, int]) -> list[str]:
        """A sentence for each field that does not do what it was given for."""
        found = []
        for option, name in self._of_equal_values().items():
            if counts[f"{option} lists"]:
                problem = "a list is one value, equal only to the same list"
                advice = "for lists of ids, use --link-field"
                found.append(f"{flag_of(option)} {name}: {problem}; {advice}.")
            elif not counts[f"{option} shared"]:
                problem = "no two documents share a value"
                found.append(f"{flag_of(option)} {name} relates nothing: {problem}.")
        if self.link_field and not counts["links"]:
            problem = "no link names another document's id; --id-field says where the ids are"
            found.append(f"--link-field {self.link_field} relates nothing: {problem}.")
        return found

    def _of_equal_values(self) -> dict[str, str]:
        options = ("keep_together", "related_by", "within")
        return {option: name for option in options if (name := getattr(self, option))}


def keys_by(buffer: Buffer, fields: list[Field]) -> Array:
    """Numbers that are equal where all these fields are, and sort by the first field first."""
    keys = np.zeros(len(buffer), np.int64)
    for field in fields:
        combined = keys * (len(buffer) + 2) + values.numbers(buffer.metadata[field.name])
        keys = np.unique(combined, return_inverse=True)[1]
    return keys


def _fields(*names: str | None) -> list[Field]:
    return [Field(TIE, name) for name in names if name]
