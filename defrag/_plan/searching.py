"""Search a buffer's nodes by what is their own: without boilerplate, and with copies as one."""

from collections.abc import Callable

import numpy as np

from retrievers import Fragments, Retriever, traits_of
from retrievers._shared import values
from retrievers._shared.asking import CheckedSearch
from retrievers._shared.candidates import LINK_SCORE, FollowedLinks

from .._support.arrays import Array, offsets_of
from .duplicates import Duplicates
from .neighbours import Neighbours
from .retrieval import as_defrag_errors

Content = Callable[[Array], Fragments]  # these nodes, without their boilerplate


class NodeSearch:
    """Copies would fill each other's lists of neighbours, so the retriever is given one of each.

    The nth copy of a text then finds the nth of each neighbour, so that all have company.
    """

    @as_defrag_errors()
    def __init__(
        self, retriever: Retriever, content: Content, text_of: Array, links: FollowedLinks | None
    ) -> None:
        self._text_of, self._links = text_of, links
        self._copies, self._counts = np.argsort(text_of, kind="stable"), np.bincount(text_of)
        self._firsts = offsets_of(self._counts)[:-1]
        self._turn = np.argsort(self._copies) - self._firsts[text_of]
        self._has_copies = len(self._counts) < len(text_of)
        self._search = CheckedSearch(retriever, content(self._copies[self._firsts]))

    @as_defrag_errors()
    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        search = self._among_copies if self._has_copies else self._search
        found = search(queries, k, allowed)
        return self._links.merged(queries, k, allowed, *found) if self._links else found

    def _among_copies(self, queries: Array, k: int, allowed: Array | None) -> tuple[Array, Array]:
        copies, counts, firsts = self._copies, self._counts, self._firsts
        if allowed is not None:
            copies = copies[allowed[copies]]
            counts = np.bincount(self._text_of[copies], minlength=len(counts))
            firsts = offsets_of(counts)[:-1]
        asked, row_of = np.unique(self._text_of[queries], return_inverse=True)
        texts, scores = self._search(asked, k, None if allowed is None else counts > 0)
        texts, scores = texts[row_of], scores[row_of]
        places = firsts[texts] + self._turn[queries, None] % counts[texts].clip(min=1)
        return np.append(copies, -1).astype(np.int32)[np.where(texts < 0, -1, places)], scores

    @as_defrag_errors()
    def neighbours(self, k: int, threshold: float | None) -> Neighbours:
        ids, scores = self(np.arange(len(self._text_of)), k)
        no_links = np.broadcast_to(np.float32(0), ids.shape)
        links = self._links.strengths(ids, scores) if self._links else no_links
        if threshold is not None:
            return Neighbours(ids, scores, links, np.full(len(ids), float(threshold)), False)
        levels, by_chance = self._search.levels()[self._text_of], self._search.by_chance
        if self._links and by_chance:
            levels = levels.clip(max=LINK_SCORE)  # as the scores are
        return Neighbours(ids, scores, links, levels, by_chance)


def text_numbers(content: Content, family: Array, retriever: Retriever, keys: Array) -> Array:
    """Equal for nodes that the retriever need not tell apart; numbered as they first occur."""
    first, members = np.arange(len(family)), np.flatnonzero(family >= 0)
    if len(members):
        own, traits = content(members), traits_of(retriever)
        # Boilerplate alone can make near-duplicates of short texts.
        text = Duplicates(own).family
        read = (name for name in traits.fields if name not in traits.vector_fields)
        marks = [np.where(text < 0, -1 - members, text), keys[members]]
        marks += [values.numbers(own.metadata[name]) for name in read]
        _, firsts, same = np.unique(np.stack(marks, 1), True, True, axis=0)
        first[members] = members[firsts][same.ravel()]
    return np.asarray(np.unique(first, return_inverse=True)[1])
