"""Each node's nearest neighbours, and the graph of those that are related.

From the options to a retriever object, and from that to its name in reports.

Search a buffer's nodes by what is their own: without boilerplate, and with copies as one.
"""

import dataclasses
import inspect
import numbers
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any, NamedTuple, cast

import numpy as np

import retrievers
from defrag.options import Need, PlanOptions, Settings
from defrag.plan.repetition import Duplicates
from defrag.support.arrays import Array, offsets_of
from defrag.support.errors import DefragError
from defrag.support.files import load_array
from retrievers import (
    Fragments,
    LinkRetriever,
    MetadataRetriever,
    Retriever,
    RetrieverError,
    traits_of,
    values,
)
from retrievers.calibration import CheckedSearch
from retrievers.combined import LINK_SCORE, FollowedLinks
from retrievers.kernels import kernel


class Graph(NamedTuple):
    """Undirected. Node i's edges lead to targets[offsets[i]:offsets[i + 1]]."""

    offsets: Array
    targets: Array
    values: Array


class Neighbours(NamedTuple):
    ids: Array
    scores: Array
    #: For a pair that is linked, the link's strength, up to 1; otherwise 0.
    links: Array
    #: For each node. A pair is related above the geometric mean of its two.
    thresholds: Array
    by_chance: bool

    def related(self) -> Array:
        bar = np.sqrt(self.thresholds[:, None] * self.thresholds[self.ids])
        return np.asarray((self.scores > bar) | (self.links > 0))

    def graph(self) -> Graph:
        """Of the pairs that are related."""
        return undirected(np.where(self.related(), self.ids, np.int32(-1)), self.scores)

    def only(self, kept: Array) -> "Neighbours":
        """The `kept` pairs, still best first."""
        order = np.argsort(~kept, axis=1, kind="stable")
        columns = np.where(kept, self.ids, -1), self.scores * kept, self.links * kept
        ids, scores, links = (np.take_along_axis(column, order, 1) for column in columns)
        return self._replace(ids=ids, scores=scores, links=links)

    def among(self, rows: Array) -> "Neighbours":
        """Of these nodes alone, which ascend and are numbered anew."""
        ids, scores, links, thresholds = (column[rows] for column in self[:4])
        places = np.searchsorted(rows, ids).clip(max=len(rows) - 1).astype(np.int32)
        renumbered = Neighbours(places, scores, links, thresholds, self.by_chance)
        return renumbered.only(rows[places] == ids)


def undirected(ids: Array, values: Array) -> Graph:
    """Every edge in both directions, once, with the larger of its two values."""
    return Graph(*_undirected(ids, values.astype(np.float32)))


@kernel
def _undirected(ids: Array, values: Array) -> tuple[Array, Array, Array]:
    nodes, k = ids.shape
    back = np.full((nodes, k), -1, np.int16)  # the edge's column in its target's own list
    offsets = np.zeros(nodes + 1, np.int64)
    for node in range(nodes):
        for column in range(k):
            target = ids[node, column]
            if target >= 0:
                for other in range(k):
                    if ids[target, other] == node:
                        back[node, column] = other
                offsets[node + 1] += 1
                offsets[target + 1] += back[node, column] < 0
    offsets = np.cumsum(offsets)
    filled = offsets.copy()
    targets, weights = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.float32)
    for node in range(nodes):
        for column in range(k):
            target = ids[node, column]
            if target >= 0:
                value = values[node, column]
                if back[node, column] >= 0:
                    value = max(value, values[target, back[node, column]])
                targets[filled[node]], weights[filled[node]] = target, value
                filled[node] += 1
    for node in range(nodes):
        for column in range(k):
            target = ids[node, column]
            if target >= 0 and back[node, column] < 0:
                targets[filled[target]], weights[filled[target]] = node, values[node, column]
                filled[target] += 1
    return offsets.astype(np.uint32), targets, weights


ENTRY_POINTS = "defrag.retrievers"
# Those that `retrievers` imports, by the names that they give themselves.
BUILT_IN: dict[str, Any] = {c.name: c for c in vars(retrievers).values() if hasattr(c, "name")}
# Each option's parameter of `with_embeddings`.
_PARAMETERS = {
    "embedding_model": "model", "embedding_tokens": "max_tokens", "embedding_device": "device",
    "embeddings": "embeddings",
}  # fmt: skip


@contextmanager
def as_defrag_errors() -> Iterator[None]:
    try:
        yield
    except RetrieverError as error:
        raise DefragError(str(error)) from error


def make_retriever(settings: Settings) -> tuple[Retriever, str | None]:
    """With the field of links that the planner is to follow."""
    options = settings.options
    if not embeds(chosen := options["retriever"]):
        those_that_do = " or ".join(filter(embeds, BUILT_IN))
        settings.refuse(Need.EMBEDDINGS, f"without --retriever {those_that_do}")
    if options["embeddings"]:
        settings.refuse(Need.ENCODER, "on your own --embeddings")
    embedding = {to: given for name, to in _PARAMETERS.items() if (given := options.get(name))}
    with as_defrag_errors():
        found = checked_retriever(_named(chosen, embedding) if isinstance(chosen, str) else chosen)
    links = options["link_field"] or traits_of(found).link_field
    # The planner does its work. A subclass may do more, and so is left in place.
    if type(found) is LinkRetriever and found.link_field == links:
        found = found.text
    return MetadataRetriever(field, found) if (field := options["related_by"]) else found, links


def embeds(retriever: object) -> bool:
    return isinstance(retriever, str) and hasattr(BUILT_IN.get(retriever), "with_embeddings")


def check_embeddings(options: PlanOptions, records: int) -> None:
    """A file of embeddings with another number of rows belongs to another corpus."""
    if (path := os.fspath(options["embeddings"] or "")).lower().endswith(".npy"):
        try:
            rows = len(load_array(path))
        except (ValueError, TypeError, EOFError) as error:
            raise DefragError(f"{path} is not a .npy file of numbers") from error
        if rows != records:
            raise DefragError(f"{path} has {rows} rows, but the input has {records} records")


def _named(name: str, embedding: Mapping[str, object]) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name].with_embeddings(**embedding) if embedding else BUILT_IN[name]()
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if ":" not in (target := installed.get(name, name)):
        known = ", ".join([*BUILT_IN, *installed])
        raise DefragError(f"--retriever must be one of {known} or module:Class, not {name!r}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file there shadows no library
    try:
        found = pkgutil.resolve_name(target)
        if is_factory := isinstance(found, type) or not hasattr(found, "index"):
            inspect.signature(found).bind()  # it must need no arguments
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise DefragError(f"retriever {name!r} cannot be loaded: {error}") from error
    return found() if is_factory else found


def checked_retriever(retriever: Any) -> Retriever:
    threshold = traits_of(retriever).threshold
    if isinstance(retriever, type) or not callable(getattr(retriever, "index", None)):
        problem = "is not an object with an index(fragments) method"
        raise DefragError(f"retriever {retriever!r} {problem}")
    if not isinstance(threshold, numbers.Real) or not 0 <= float(threshold) <= 1:
        raise DefragError(f"retriever {type(retriever).__name__}: a `threshold` lies from 0 to 1")
    return cast(Retriever, retriever)


def describe_retriever(retriever: Any, briefly: bool = False) -> str:
    """Its name, or its class and plain attributes: the same from one run to the next.

    `briefly` leaves out the fields that have their defaults.
    """
    if isinstance(retriever, str):
        return retriever
    if dataclasses.is_dataclass(retriever):
        fields = ((f, getattr(retriever, f.name)) for f in dataclasses.fields(retriever))
        values = {f.name: v for f, v in fields if not (briefly and repr(v) == repr(f.default))}
    else:
        values = getattr(retriever, "__dict__", {})
    shown = []
    for name, value in values.items():
        is_inner = hasattr(value, "index") and not isinstance(value, str | Sequence)
        if not name.startswith("_") and (is_inner or isinstance(value, str | int | float)):
            shown.append(
                f"{name}={describe_retriever(value, briefly) if is_inner else repr(value)}"
            )
    return f"{type(retriever).__name__}({', '.join(shown)})"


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
