"""The user's own topics and links, as a judge of who belongs with whom."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from retrievers._shared import values

from .._support.arrays import Array, offsets_of, ranges


class Labels:
    """Another document is a mate if it offers a label that this one wants."""

    def __init__(self, wanted: Sequence[set[Any]], offered: Sequence[set[Any]]) -> None:
        number = {label: i for i, label in enumerate(set().union(*offered))}
        self._size = len(number)
        self._wants, self._offers = (
            (offsets_of(list(map(len, sets))), np.array([number[x] for s in sets for x in s], int))
            for sets in (wanted, offered)
        )
        self._documents, counts = len(wanted), np.diff(self._wants[0])
        self._judged = np.flatnonzero(counts)
        #: How many labels each judged document wants. Those that want none are not judged.
        self.wanted = counts[self._judged]

    @classmethod
    def of_topics(cls, topics: Sequence[Any]) -> "Labels":
        labels = list(map(_keys, topics))
        return cls(labels, labels)

    @classmethod
    def of_links(cls, links: Sequence[Any], ids: Sequence[str | None]) -> "Labels":
        row_of = {values.key(name): row for row, name in reversed(list(enumerate(ids)))}
        targets = [{row_of[name] for name in _keys(value) if name in row_of} for value in links]
        return cls(targets, [{row} for row in range(len(ids))])

    def mated(self, docs: Array, spans: Array) -> Array:
        """For each judged document, whether it has a mate. docs[i] is in spans[i]."""
        spans, docs = np.divmod(np.unique(spans * self._documents + docs), self._documents)
        offers, wants = (self._in(spans, docs, side) for side in (self._offers, self._wants))
        offers = offers[:, np.argsort(offers[0], kind="stable")]
        first, stop = offers[0].searchsorted(wants[0]), offers[0].searchsorted(wants[0], "right")
        offerers = np.append(offers[1], -1)
        is_met = (stop > first) & ((stop - first > 1) | (offerers[first] != wants[1]))
        return np.isin(self._judged, wants[1, is_met])

    def hits(self, ids: Array) -> Array:
        """For each judged document, how many of its neighbours `ids` are mates."""
        rows, hits = np.arange(len(ids)), np.zeros(len(ids))
        wants = self._in(rows, rows, self._wants)[0]
        for column in ids.T:
            asking = np.flatnonzero((column >= 0) & (column != rows))
            offers = self._in(asking, column[asking], self._offers)[0]
            hits[np.unique(offers[np.isin(offers, wants)] // self._size)] += 1
        return np.asarray(hits[self._judged])

    def _in(self, spans: Array, docs: Array, side: tuple[Array, Array]) -> Array:
        """For each label of each of the documents: a key of span and label, and the document."""
        offsets, labels = side
        counts = np.diff(offsets)[docs]
        keys = spans.repeat(counts) * self._size + labels[ranges(offsets[docs], counts)]
        return np.stack([keys, docs.repeat(counts)])


def _keys(value: Any) -> set[str]:
    return set(filter(None, map(values.key, values.listed(value))))
