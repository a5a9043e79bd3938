"""Grouping constraints: what the records' own fields say about which documents belong together.

The constraints are keep-together sets, links, an order within groups, and who may share a chunk.
`GroupingConstraints` knows which fields hold them, and turns their values into arrays of numbers.
Routing and planning use those arrays, and never read a field themselves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import CONSTRAINT, ID_FIELD_NAME, SOURCE, Buffer, Field
from defrag.options import PlanOptions
from defrag.support.arrays import Array
from defrag.support.errors import format_flag
from retrievers import values

#: The options that name such a field. A folder stores its values, and a repack inherits the option.
CONSTRAINT_OPTIONS = ("keep_together", "link_field", "order_by", "related_by", "within")


class DocumentLinks(NamedTuple):
    """Links within a buffer: the document in row `sources[i]` links to that in row `targets[i]`."""

    sources: Array
    targets: Array


class BufferConstraints(NamedTuple):
    """The constraints on one buffer's documents, by their rows. None means that one is not used."""

    #: Each document's keep-together set, or -1.
    sets: Array | None = None
    #: Each document's place in the order of --order-by.
    ranks: Array | None = None
    links: DocumentLinks | None = None


class HashedConstraints(NamedTuple):
    """Some documents' sets and links as 64-bit hashes, which can be matched across buffers."""

    #: The hashes of each document's id and of its keep-together set. Hash 0 stands for none.
    ids: Array
    sets: Array
    #: For each link, the row that it comes from, and the hash of the id that it names.
    sources: Array
    targets: Array


@dataclass(frozen=True)
class GroupingConstraints:
    """The names of the record fields that constrain a plan. By default there are none."""

    # Each of these holds the option of the same name.
    keep_together: str | None = None
    link_field: str | None = None
    order_by: str | None = None
    related_by: str | None = None
    within: str | None = None
    #: Whether the sources of a blend stay in chunks of their own.
    by_source: bool = False

    # `from_options` derives these lists from the names above.
    #: The fields that join documents into clusters, each of which is routed to a single buffer.
    clustering_fields: list[Field] = field(default_factory=list, repr=False, compare=False)
    #: The fields in which all documents of a chunk must agree.
    separating_fields: list[Field] = field(default_factory=list, repr=False, compare=False)
    #: The fields by which documents are sorted before they are divided among buffers.
    sorting_fields: list[Field] = field(default_factory=list, repr=False, compare=False)
    #: All fields that the constraints read. The list is empty if no constraint is switched on.
    fields: list[Field] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def from_options(
        cls, options: PlanOptions, link_field: str | None, *, by_source: bool
    ) -> "GroupingConstraints":
        """Collect the constraints. `link_field` is separate, since a retriever may name it too."""
        clustering_fields = _make_fields(options["keep_together"], link_field)
        separating_fields = _make_fields(options["within"])
        if by_source:
            separating_fields.insert(0, SOURCE)
        sorting_fields = separating_fields + _make_fields(options["related_by"])
        return cls(
            keep_together=options["keep_together"],
            link_field=link_field,
            order_by=options["order_by"],
            related_by=options["related_by"],
            within=options["within"],
            by_source=by_source,
            clustering_fields=clustering_fields,
            separating_fields=separating_fields,
            sorting_fields=sorting_fields,
            fields=clustering_fields + sorting_fields + _make_fields(options["order_by"]),
        )

    def resolve(self, buffer: Buffer) -> BufferConstraints:
        """Read the sets, ranks and links of a buffer's documents from their fields."""
        metadata = buffer.metadata
        sets = None
        ranks = None
        links = None
        if self.keep_together:
            sets = values.factorize(metadata[self.keep_together])
        if self.order_by:
            ranks = values.rank_values(metadata[self.order_by])
        if self.link_field:
            sources, targets = values.resolve_links(
                metadata[self.link_field], metadata[ID_FIELD_NAME]
            )
            links = DocumentLinks(sources, targets)
        return BufferConstraints(sets, ranks, links)

    def hash_sets(self, buffer: Buffer) -> Array:
        """Return a hash of each document's keep-together set, or 0 if it is in none."""
        set_values = buffer.metadata.get(self.keep_together or "", [None] * len(buffer))
        return values.hash_keys([values.canonicalize(value) for value in set_values]).view(np.int64)

    def hash_constraints(self, buffer: Buffer) -> HashedConstraints:
        """Hash the documents' ids, sets and links, so that the whole corpus can be clustered."""
        ids = buffer.metadata[ID_FIELD_NAME]
        link_values = buffer.metadata.get(self.link_field or "", ())
        targets_by_row = list(map(values.list_linked_ids, link_values, ids))
        link_counts = np.array([len(targets) for targets in targets_by_row], np.int64)
        all_targets = [target for targets in targets_by_row for target in targets]
        return HashedConstraints(
            ids=values.hash_keys([values.canonicalize_id(doc_id) for doc_id in ids]).view(np.int64),
            sets=self.hash_sets(buffer),
            sources=np.repeat(np.arange(len(link_counts)), link_counts),
            targets=values.hash_keys(all_targets).view(np.int64),
        )

    def count_field_values(self, buffer: Buffer) -> dict[str, int]:
        """Count each field's shared values and list values, from which warnings are made later."""
        counts = {}
        for option, name in self._get_equality_fields().items():
            field_values = buffer.metadata[name]
            numbers = values.factorize(field_values)
            documents_by_value = np.bincount(numbers[numbers >= 0])
            counts[f"{option} shared"] = int((documents_by_value > 1).sum())
            counts[f"{option} lists"] = sum(
                len(values.to_list(value)) > 1 for value in field_values
            )
        return counts

    def describe_ineffective_fields(self, counts: Mapping[str, int]) -> list[str]:
        """Return a warning for each field that does not do what it was given for.

        `counts` is the sum of every buffer's `count_field_values`, with the number of resolved "links" added.
        """
        warnings = []
        for option, name in self._get_equality_fields().items():
            if counts[f"{option} lists"]:
                warnings.append(
                    f"{describe_constraint(option, name)}: This field holds lists, and a list "
                    "matches only an identical list. If they are lists of ids, use --link-field."
                )
            elif not counts[f"{option} shared"]:
                warnings.append(
                    f"{describe_constraint(option, name)} relates nothing, because no two "
                    "documents share a value in that field."
                )
        if self.link_field and not counts["links"]:
            warnings.append(
                f"--link-field {self.link_field} relates nothing, because no link names another "
                "document's id. Name the field that holds the ids with --id-field."
            )
        return warnings

    def _get_equality_fields(self) -> dict[str, str]:
        """Return the field of each option in use that relates documents by their equal values."""
        names = {
            "keep_together": self.keep_together,
            "related_by": self.related_by,
            "within": self.within,
        }
        return {option: name for option, name in names.items() if name}


def compute_keys(buffer: Buffer, fields: list[Field]) -> Array:
    """Return a number for each document that is equal for those that agree in all these fields.

    Sorting by the numbers sorts by the first field, then by the second, and so on.
    """
    keys = np.zeros(len(buffer), np.int64)
    for key_field in fields:
        value_numbers = values.factorize(buffer.metadata[key_field.name])
        # The factor exceeds the range of the value numbers, so that no two combinations collide.
        combined = keys * (len(buffer) + 2) + value_numbers
        keys = np.unique(combined, return_inverse=True)[1]
    return keys


def _make_fields(*names: str | None) -> list[Field]:
    """Return a constraint field for each name that is given."""
    return [Field(CONSTRAINT, name) for name in names if name]


def describe_constraint(option: str, field_name: str) -> str:
    """Spell a constraint for a message. A merged field of named sources is not the user's to see."""
    return (
        format_flag(option) if field_name.startswith("<") else f"{format_flag(option)} {field_name}"
    )
