"""Retrieval, the first step of planning a buffer: find each fragment's nearest neighbours.

Retrieval sees one fragment of each document, which is called its node. `retrieve` removes the
nodes' boilerplate, indexes one of each set of duplicates, searches, and returns the neighbours with
the thresholds above which they count as related. The strategies and the grouping use that result.

The end of the file turns the --retriever option into an object, and that object into a name for
the report.
"""

import dataclasses
import inspect
import numbers
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any, NamedTuple, cast

import numpy as np

import retrievers
from defrag.documents.constraints import DocumentLinks
from defrag.options import Need, PlanOptions
from defrag.plan.repetition import Boilerplate, NearDuplicateFinder, find_boilerplate
from defrag.settings import Settings
from defrag.support.arrays import Array, lengths_to_offsets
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

#: The group of entry points under which other packages register retrievers.
ENTRY_POINTS = "defrag.retrievers"
#: The retrievers that --retriever knows by name.
BUILT_IN_RETRIEVERS: dict[str, Any] = {
    "bm25": retrievers.BM25Retriever,
    "dense": retrievers.DenseRetriever,
    "hybrid": retrievers.HybridRetriever,
    "rank-bm25": retrievers.RankBM25Retriever,
}
# Each embedding option, and the parameter of a retriever's `with_embeddings` that receives it.
_EMBEDDING_PARAMETERS = {
    "embedding_model": "model",
    "embedding_tokens": "max_tokens",
    "embedding_device": "device",
    "embeddings": "embeddings",
}
#: In a later pass, this multiplies the weight of a pair that is not favoured. Less gives fewer
#: recurring pairs, and less related context.
_UNFAVOURED_FACTOR = 0.1


class Nodes(NamedTuple):
    """The fragments that retrieval sees: at most one for each document of a planning task."""

    fragments: Fragments
    #: Each node's document, as a row of the task's buffer.
    docs: Array
    #: Each document's node, or -1 if it has none.
    node_of: Array
    #: Each node's key. Only nodes with equal keys may be neighbours. None if all may.
    keys: Array | None
    #: The links between the documents, under --link-field.
    links: DocumentLinks | None


class Graph(NamedTuple):
    """An undirected graph. Node i's edges lead to `targets[offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    targets: Array
    weights: Array


class Neighbours(NamedTuple):
    """Each node's nearest neighbours, best first, in arrays of shape [nodes, k]."""

    #: The neighbours' node numbers. Unused places hold -1.
    ids: Array
    scores: Array
    #: For a pair that is linked, the link's strength, up to 1; otherwise 0.
    links: Array
    #: One threshold for each node. A pair is related above the geometric mean of its two.
    thresholds: Array
    #: Whether the thresholds were calibrated on shuffled text, rather than fixed.
    calibrated: bool

    def is_related(self) -> Array:
        """Return a mask of the pairs that are linked, or that score above their threshold."""
        pair_thresholds = np.sqrt(self.thresholds[:, None] * self.thresholds[self.ids])
        return np.asarray((self.scores > pair_thresholds) | (self.links > 0))

    def build_graph(self) -> Graph:
        """Return the undirected graph of the related pairs, weighted by their scores."""
        related_ids = np.where(self.is_related(), self.ids, np.int32(-1))
        return build_undirected_graph(related_ids, self.scores)

    def favour_random_halves(self, rng: np.random.Generator) -> Array:
        """Return a factor for each pair's weight, by which a later pass finds other neighbours.

        The nodes are divided into two random halves, and only the related pairs within a half keep
        their weight. The others are weakened, but not forbidden, so a node still joins a related one
        in the other half if it has none in its own.
        """
        half_of = rng.integers(2, size=len(self.ids))
        is_favoured = (half_of[:, None] == half_of[self.ids]) & self.is_related()
        return np.where(is_favoured, np.float32(1), np.float32(_UNFAVOURED_FACTOR))

    def keep_pairs(self, is_kept: Array) -> "Neighbours":
        """Return only the pairs that the mask keeps, moved to the front of their rows."""
        kept_first = np.argsort(~is_kept, axis=1, kind="stable")
        return self._replace(
            ids=np.take_along_axis(np.where(is_kept, self.ids, -1), kept_first, 1),
            scores=np.take_along_axis(np.where(is_kept, self.scores, 0), kept_first, 1),
            links=np.take_along_axis(np.where(is_kept, self.links, 0), kept_first, 1),
        )

    def select(self, rows: Array) -> "Neighbours":
        """Return the neighbours among these nodes alone, renumbered from 0. `rows` must ascend."""
        old_ids = self.ids[rows]
        new_ids = np.searchsorted(rows, old_ids).clip(max=len(rows) - 1).astype(np.int32)
        renumbered = Neighbours(
            new_ids, self.scores[rows], self.links[rows], self.thresholds[rows], self.calibrated
        )
        return renumbered.keep_pairs(rows[new_ids] == old_ids)


class Retrieval(NamedTuple):
    """What retrieval has learnt about the nodes. The search index is no part of it."""

    nodes: Nodes
    neighbours: Neighbours
    duplicate_finder: NearDuplicateFinder
    #: Each node's cluster of near-duplicates, or -1 if it has no near-duplicate.
    duplicate_clusters: Array
    boilerplate: Boilerplate


def retrieve(nodes: Nodes, retriever: Retriever, *, k: int, threshold: float | None) -> Retrieval:
    """Find each node's `k` nearest neighbours.

    Pairs count as related above `threshold`. If that is None, the retriever's own threshold holds,
    or one is calibrated for each node.
    """
    duplicate_finder = NearDuplicateFinder(nodes.fragments)
    duplicate_clusters = duplicate_finder.find_clusters()
    boilerplate = find_boilerplate(nodes.fragments, duplicate_clusters)

    if nodes.keys is not None and threshold is None:
        # Keys share a task only if they are small: too small to calibrate a threshold within each.
        threshold = traits_of(retriever).threshold

    search = NodeSearch(nodes, retriever, duplicate_clusters, boilerplate)
    neighbours = search.find_neighbours(k, threshold)
    del search  # its index is the largest thing that a worker holds

    if nodes.keys is not None:
        neighbours = neighbours.keep_pairs(nodes.keys[neighbours.ids] == nodes.keys[:, None])
    return Retrieval(nodes, neighbours, duplicate_finder, duplicate_clusters, boilerplate)


@contextmanager
def as_defrag_errors() -> Iterator[None]:
    """Raise a retriever's errors as `DefragError`, which users see without a traceback."""
    try:
        yield
    except RetrieverError as error:
        raise DefragError(str(error)) from error


class NodeSearch:
    """A search index over nodes, which ignores their boilerplate and follows their links.

    Duplicates would fill each other's lists of neighbours, so the retriever indexes each distinct
    text once. The nth copy of a text is then given the nth copy of each neighbouring text, so that
    every copy has neighbours of its own.
    """

    @as_defrag_errors()
    def __init__(
        self,
        nodes: Nodes,
        retriever: Retriever,
        duplicate_clusters: Array,
        boilerplate: Boilerplate,
    ) -> None:
        self._links = _follow_links(nodes)
        #: Each node's distinct text, which is the retriever's number for it.
        self._text_of = _number_texts(nodes, retriever, duplicate_clusters, boilerplate)
        # The copies of text t are _nodes_by_text[_text_starts[t]:][:_copy_counts[t]].
        self._nodes_by_text = np.argsort(self._text_of, kind="stable")
        self._copy_counts = np.bincount(self._text_of)
        self._text_starts = lengths_to_offsets(self._copy_counts)[:-1]
        #: For each node, how many copies of its text come before it.
        self._copy_number = np.argsort(self._nodes_by_text) - self._text_starts[self._text_of]

        first_copies = self._nodes_by_text[self._text_starts]
        distinct_texts = boilerplate.remove_from(nodes.fragments, first_copies)
        self._search_texts = CheckedSearch(retriever, distinct_texts)

    @as_defrag_errors()
    def __call__(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        """Return the ids and scores of the query nodes' `k` best neighbours, best first.

        `allowed` is a mask of the nodes that may be returned, or None for all.
        """
        has_copies = len(self._copy_counts) < len(self._text_of)
        if has_copies:
            ids, scores = self._search_among_copies(queries, k, allowed)
        else:
            ids, scores = self._search_texts(queries, k, allowed)
        if self._links is None:
            return ids, scores
        return self._links.merge_with_neighbours(queries, k, allowed, ids, scores)

    @as_defrag_errors()
    def find_neighbours(self, k: int, threshold: float | None) -> Neighbours:
        """Search for every node, and add the thresholds: a fixed one, or else the retriever's."""
        ids, scores = self(np.arange(len(self._text_of)), k)
        if self._links is None:
            links = np.broadcast_to(np.float32(0), ids.shape)
        else:
            links = self._links.strengths(ids, scores)

        if threshold is not None:
            thresholds = np.full(len(ids), float(threshold))
            return Neighbours(ids, scores, links, thresholds, calibrated=False)

        thresholds = self._search_texts.get_thresholds()[self._text_of]
        calibrated = self._search_texts.by_chance
        if self._links is not None and calibrated:
            # Where links are followed, the scores of unlinked pairs are capped in the same way.
            thresholds = thresholds.clip(max=LINK_SCORE)
        return Neighbours(ids, scores, links, thresholds, calibrated)

    def _search_among_copies(
        self, queries: Array, k: int, allowed: Array | None
    ) -> tuple[Array, Array]:
        """Search the distinct texts, and give each query node one copy of each text found."""
        nodes_by_text = self._nodes_by_text
        copy_counts = self._copy_counts
        text_starts = self._text_starts
        allowed_texts = None
        if allowed is not None:
            nodes_by_text = nodes_by_text[allowed[nodes_by_text]]
            copy_counts = np.bincount(self._text_of[nodes_by_text], minlength=len(copy_counts))
            text_starts = lengths_to_offsets(copy_counts)[:-1]
            allowed_texts = copy_counts > 0

        query_texts, row_of_query = np.unique(self._text_of[queries], return_inverse=True)
        texts, scores = self._search_texts(query_texts, k, allowed_texts)
        texts = texts[row_of_query]
        scores = scores[row_of_query]

        places = self._copy_number[queries, None] % copy_counts[texts].clip(min=1)
        places += text_starts[texts]
        places[texts < 0] = -1  # which picks the -1 that is appended next
        return np.append(nodes_by_text, -1).astype(np.int32)[places], scores


def _follow_links(nodes: Nodes) -> FollowedLinks | None:
    """Return the links whose two documents both have nodes, or None if links are not followed."""
    if nodes.links is None:
        return None
    sources = nodes.node_of[nodes.links.sources]
    targets = nodes.node_of[nodes.links.targets]
    has_nodes = (sources >= 0) & (targets >= 0)
    return FollowedLinks(sources[has_nodes], targets[has_nodes], len(nodes.docs))


def _number_texts(
    nodes: Nodes, retriever: Retriever, duplicate_clusters: Array, boilerplate: Boilerplate
) -> Array:
    """Number the distinct texts in order of first occurrence, and return each node's number.

    Nodes share a number if the retriever need not tell them apart: they are near-duplicates without
    their boilerplate, and agree in their keys and in the fields that the retriever reads.
    """
    first_copy = np.arange(len(duplicate_clusters))
    candidates = np.flatnonzero(duplicate_clusters >= 0)
    if len(candidates) > 0:
        # Boilerplate alone can make near-duplicates of short texts, so compare them without it.
        fragments = boilerplate.remove_from(nodes.fragments, candidates)
        clusters = NearDuplicateFinder(fragments).find_clusters()

        # A candidate that is no duplicate after all gets a negative number of its own.
        columns = [np.where(clusters < 0, -1 - candidates, clusters)]
        if nodes.keys is not None:
            columns.append(nodes.keys[candidates])
        traits = traits_of(retriever)
        for name in traits.fields:
            if name not in traits.vector_fields:
                columns.append(values.factorize(fragments.metadata[name]))

        _, first_rows, text_of_row = np.unique(
            np.stack(columns, 1), return_index=True, return_inverse=True, axis=0
        )
        first_copy[candidates] = candidates[first_rows][text_of_row.ravel()]
    return np.asarray(np.unique(first_copy, return_inverse=True)[1])


def build_undirected_graph(ids: Array, weights: Array) -> Graph:
    """Turn lists of neighbours, of shape [nodes, k] and padded with -1, into an undirected graph.

    Each edge appears once in each direction. If both nodes list it, it has the larger weight.
    """
    reverse_columns = np.full(ids.shape, -1, np.int16)
    degrees = np.zeros(len(ids), np.int64)
    _find_reverse_edges(ids, reverse_columns, degrees)

    offsets = lengths_to_offsets(degrees)
    graph = Graph(
        offsets=offsets.astype(np.uint32),
        targets=np.empty(offsets[-1], np.uint32),
        weights=np.empty(offsets[-1], np.float32),
    )
    _fill_edges(ids, weights.astype(np.float32), reverse_columns, offsets, graph)
    return graph


@kernel
def _find_reverse_edges(ids: Array, reverse_columns: Array, degrees: Array) -> None:
    """Count each node's undirected edges into `degrees`, and fill in `reverse_columns`.

    If the neighbour `ids[node, column]` lists `node` in turn, `reverse_columns[node, column]`
    becomes the column in which it does.
    """
    node_count, k = ids.shape
    for node in range(node_count):
        for column in range(k):
            target = ids[node, column]
            if target < 0:
                continue
            for target_column in range(k):
                if ids[target, target_column] == node:
                    reverse_columns[node, column] = target_column
            degrees[node] += 1
            if reverse_columns[node, column] < 0:
                degrees[target] += 1


@kernel
def _fill_edges(
    ids: Array, weights: Array, reverse_columns: Array, next_edge: Array, graph: Graph
) -> None:
    """Write each node's edges into the graph: first those that it lists, then those listing it.

    `reverse_columns` is -1 for an edge that only one of its nodes lists. `next_edge` starts as the
    graph's offsets, and is advanced past each edge that is written.
    """
    node_count, k = ids.shape
    for node in range(node_count):
        for column in range(k):
            target = ids[node, column]
            if target < 0:
                continue
            weight = weights[node, column]
            if reverse_columns[node, column] >= 0:
                weight = max(weight, weights[target, reverse_columns[node, column]])
            graph.targets[next_edge[node]] = target
            graph.weights[next_edge[node]] = weight
            next_edge[node] += 1

    for node in range(node_count):
        for column in range(k):
            target = ids[node, column]
            if target >= 0 and reverse_columns[node, column] < 0:
                graph.targets[next_edge[target]] = node
                graph.weights[next_edge[target]] = weights[node, column]
                next_edge[target] += 1


# From the options to a retriever, and from a retriever to its name.


def make_retriever(settings: Settings) -> tuple[Retriever, str | None]:
    """Return the retriever that the options ask for, and the field of links to follow, if any."""
    options = settings.options
    requested = options["retriever"]
    if not uses_embeddings(requested):
        alternatives = " or ".join(filter(uses_embeddings, BUILT_IN_RETRIEVERS))
        settings.reject_options_that_need(Need.EMBEDDINGS, f"without --retriever {alternatives}")
    if options["embeddings"]:
        settings.reject_options_that_need(Need.ENCODER, "on your own --embeddings")

    with as_defrag_errors():
        if isinstance(requested, str):
            retriever = check_retriever(_load_retriever(requested, options))
        else:
            retriever = check_retriever(requested)

    link_field = options["link_field"] or traits_of(retriever).link_field
    # The planner follows the links itself, so it needs only the text retriever inside. A subclass
    # may do more than follow links, and so is left in place.
    if type(retriever) is LinkRetriever and retriever.link_field == link_field:
        retriever = retriever.text
    if options["related_by"]:
        retriever = MetadataRetriever(options["related_by"], retriever)
    return retriever, link_field


def uses_embeddings(retriever: object) -> bool:
    """Return whether this is the name of a built-in retriever that takes the embedding options."""
    if not isinstance(retriever, str):
        return False
    return hasattr(BUILT_IN_RETRIEVERS.get(retriever), "with_embeddings")


def check_embeddings(options: PlanOptions, records: int) -> None:
    """Raise an error unless a .npy file of --embeddings has one row for each record.

    A file with another number of rows belongs to another corpus.
    """
    path = os.fspath(options["embeddings"] or "")
    if not path.lower().endswith(".npy"):
        return
    try:
        rows = len(load_array(path))
    except (ValueError, TypeError, EOFError) as error:
        raise DefragError(
            f"{path} is not a .npy file of numbers. Save the --embeddings with numpy.save, with "
            "one row for each record."
        ) from error
    if rows != records:
        raise DefragError(
            f"{path} has {rows} rows, but the input has {records} records. --embeddings needs one "
            "row for each record, in input order."
        )


def check_retriever(retriever: object) -> Retriever:
    """Return the object, or raise an error if it has no `index` method or an invalid threshold."""
    threshold = traits_of(retriever).threshold
    if isinstance(retriever, type) or not callable(getattr(retriever, "index", None)):
        problem = "is not an object with an index(fragments) method"
        raise DefragError(f"The retriever {retriever!r} {problem}.")
    if not isinstance(threshold, numbers.Real) or not 0 <= float(threshold) <= 1:
        raise DefragError(
            f"The retriever {type(retriever).__name__} has an invalid `threshold`. It must be a "
            "number from 0 to 1."
        )
    return cast(Retriever, retriever)


def _load_retriever(name: str, options: Mapping[str, object]) -> object:
    """Create the retriever that a built-in name, an entry point or `module:Class` stands for."""
    if name in BUILT_IN_RETRIEVERS:
        embedding_arguments = {
            parameter: options[option]
            for option, parameter in _EMBEDDING_PARAMETERS.items()
            if options.get(option)
        }
        if embedding_arguments:
            return BUILT_IN_RETRIEVERS[name].with_embeddings(**embedding_arguments)
        return BUILT_IN_RETRIEVERS[name]()

    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    import_path = installed.get(name, name)
    if ":" not in import_path:
        known = ", ".join([*BUILT_IN_RETRIEVERS, *installed])
        raise DefragError(f"--retriever must be one of {known} or module:Class, not {name!r}.")

    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file there shadows no library
    try:
        imported = pkgutil.resolve_name(import_path)
        is_factory = isinstance(imported, type) or not hasattr(imported, "index")
        if is_factory:
            inspect.signature(imported).bind()  # raises TypeError if it needs arguments
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise DefragError(
            f"The retriever {name!r} cannot be loaded ({error}). It must be an importable "
            "retriever object, or a class that needs no arguments."
        ) from error
    return imported() if is_factory else imported


def describe_retriever(retriever: object, briefly: bool = False) -> str:
    """Return a retriever's name, or its class and plain attributes, the same in every run.

    With `briefly`, dataclass fields that have their default values are left out.
    """
    if isinstance(retriever, str):
        return retriever
    arguments = []
    for name, value in _list_attributes(retriever, without_defaults=briefly).items():
        if name.startswith("_"):
            continue
        # Strings and sequences also have an `index` method, but are no inner retrievers.
        if hasattr(value, "index") and not isinstance(value, str | Sequence):
            arguments.append(f"{name}={describe_retriever(value, briefly)}")
        elif isinstance(value, str | int | float):
            arguments.append(f"{name}={value!r}")
    return f"{type(retriever).__name__}({', '.join(arguments)})"


def _list_attributes(retriever: object, *, without_defaults: bool) -> dict[str, object]:
    """Return a dataclass's fields, or any other object's instance attributes, by name."""
    if not dataclasses.is_dataclass(retriever):
        return getattr(retriever, "__dict__", {})
    attributes = {}
    for field in dataclasses.fields(retriever):
        value = getattr(retriever, field.name)
        if not (without_defaults and repr(value) == repr(field.default)):
            attributes[field.name] = value
    return attributes
