"""The plan, which is a table of spans, and the interface of the strategies that make one.

A span says that `length` tokens of document `doc`, from its token `start` on, lie at `offset` in
`chunk`. A plan is a numpy structured array of spans, sorted by chunk and offset. It never holds
tokens: every later step is a view of it. Nor does it count what a document's frame adds: the planner
only leaves room for that, and the write stage fills the room.

This file has three parts: what a strategy is given and returns, the operations that build plans,
and the tallies from which the report is made.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from defrag.documents.buffer import Buffer
from defrag.documents.constraints import BufferConstraints
from defrag.options import Need, PlanOptions, StrategyName
from defrag.plan.retrieval import Graph, Nodes, Retrieval
from defrag.support.arrays import (
    Array,
    concatenate_ranges,
    lengths_to_offsets,
    mark_run_starts,
    permute_within_sections,
)
from retrievers import Retriever

if TYPE_CHECKING:
    from defrag.documents.frames import FrameSizes

SPAN_DTYPE = np.dtype(
    [
        ("chunk", np.int64),
        ("offset", np.int32),
        ("doc", np.int64),
        ("start", np.int64),
        ("length", np.int64),
        # The span's group of related fragments, numbered from 0 in each chunk.
        ("group", np.int32),
        # The best score with an earlier fragment of the group; 0 for a group's first span.
        ("score", np.float32),
        ("doc_length", np.int64),
        # For a group's first span, the best score with the group before, if they hold neighbours.
        ("border", np.float32),
        # The share of the group's other fragments that are related to this one, directly or
        # through one other fragment.
        ("fit", np.float32),
        # The pass over the document in which the span was placed; 0 unless it is repeated.
        ("repeat", np.uint8),
    ]
)

#: The neighbours that are retrieved unless a strategy chooses, as in In-Context Pretraining.
DEFAULT_NEIGHBOURS = 16

#: Named counts over a plan. Tallies add up across buffers and shards.
Tally = dict[str, int]
# A tally holds a histogram as one key for each value: one of these prefixes, and then the value.
CHUNK_FRAGMENTS_PREFIX = "chunks with "
THRESHOLD_PREFIX = "threshold "
#: The tally's key for the number of chunks that the plan needed without --max-spans.
UNBOUNDED_CHUNKS = "unbounded chunks"


# What a strategy is given, and what it returns.


class DocumentPieces(NamedTuple):
    """Documents that are cut into the fewest pieces that fit in chunks."""

    #: A finished plan of the pieces that fill a whole chunk each.
    full: Array
    #: The spans that still need a chunk: short documents, and the last pieces of long ones.
    short: Array


@dataclass(frozen=True)
class PlanningTask:
    """Documents that a strategy plans together. In a plan of them, `doc` is a row of `buffer`."""

    buffer: Buffer
    chunk_size: int
    options: PlanOptions
    retriever: Retriever | None
    rng: np.random.Generator
    threads: int
    constraints: BufferConstraints
    #: Each document's key. Only documents with equal keys may share a chunk. None if all may.
    keys: Array | None = None
    #: The documents' neighbours. The planner fills this in if the strategy requests retrieval.
    retrieval: Retrieval | None = None
    #: The most fragments in a chunk. It is set only after a plan without it has had more.
    max_spans: int | None = None
    #: The room that the documents need for their frames, or None if none of them has a frame.
    frames: "FrameSizes | None" = None
    #: Whether these documents have been packed before, and should now get other neighbours.
    is_later_pass: bool = False

    def get_keys(self, docs: Array) -> Array:
        """Return these documents' keys, which are all 0 if any documents may share a chunk."""
        if self.keys is None:
            return np.zeros(len(docs), np.int64)
        return self.keys[docs]

    def split_documents(self) -> DocumentPieces:
        """Cut each document into pieces that fill a chunk, and at most one shorter, last piece."""
        lengths = self.buffer.lengths
        full_counts = lengths // self.chunk_size if self.frames is None else self.frames.full_counts

        docs = np.repeat(np.arange(len(lengths)), full_counts)
        piece_numbers = concatenate_ranges(np.zeros(len(lengths), np.int64), full_counts)
        starts = self._find_starts(docs, piece_numbers)
        full = make_spans(
            chunk=np.arange(len(docs)),
            doc=docs,
            start=starts,
            length=self._find_starts(docs, piece_numbers + 1) - starts,
            doc_length=lengths[docs],
        )

        last_starts = self._find_starts(np.arange(len(lengths)), full_counts)
        remainders = lengths - last_starts
        docs = np.flatnonzero(remainders)
        short = make_spans(
            doc=docs,
            start=last_starts[docs],
            length=remainders[docs],
            doc_length=lengths[docs],
        )
        return DocumentPieces(full, short)

    def _find_starts(self, docs: Array, piece_numbers: Array) -> Array:
        """Return the token of its document at which each of these pieces starts."""
        if self.frames is None:
            return piece_numbers * self.chunk_size
        return self.frames.find_starts(docs, piece_numbers)

    def measure(self, short: Array) -> Array:
        """Return the room that each short piece needs in a chunk, if it shares no part with others."""
        if self.frames is None:
            return np.asarray(short["length"])
        docs = short["doc"]
        return np.asarray(short["length"] + self.frames.extras[docs] + self.frames.part_sizes[docs])

    def cut_spans(self, spans: Array) -> Array:
        """Put the spans end to end and cut them into chunks, keeping different keys apart."""
        spans = spans[np.argsort(self.get_keys(spans["doc"]), kind="stable")]
        return concatenate_and_cut(spans, self.chunk_size, self.get_keys(spans["doc"]))

    def cut_documents(self, order: Array) -> Array:
        """Put the whole documents end to end in this order, and cut them into chunks."""
        lengths = self.buffer.lengths[order]
        return self.cut_spans(make_spans(doc=order, length=lengths, doc_length=lengths))

    def gather_nodes(self, spans: Array) -> Nodes:
        """Gather the tokens of these spans, at most one for each document, for retrieval."""
        docs = spans["doc"].copy()  # a view would keep the whole table alive
        node_of = np.full(len(self.buffer), -1)
        node_of[docs] = np.arange(len(docs))
        fragments = self.buffer.fragments(docs, spans["start"], spans["length"], self.threads)
        keys = None if self.keys is None else self.keys[docs]
        return Nodes(fragments, docs, node_of, keys, self.constraints.links)


class RetrievalRequest(NamedTuple):
    """What a strategy wants the planner to retrieve before it assigns fragments to chunks."""

    #: The piece of each document that has to find related text.
    spans: Array
    #: How many neighbours to retrieve for each piece.
    neighbours: int = DEFAULT_NEIGHBOURS


class Assignment(NamedTuple):
    """What a strategy returns: a plan, and what the marking of its groups has to know."""

    #: No two documents with different keys share a chunk of this plan.
    plan: Array
    #: The graph of related nodes, if the strategy has built it. Otherwise grouping builds it.
    graph: Graph | None = None
    #: Under --keep-together, each node's bundle. The nodes of a bundle must stay in one group.
    bundle_of: Array | None = None


@dataclass(frozen=True)
class Strategy:
    """A way to assign fragments to chunks, and the options that it can honour."""

    name: StrategyName
    assign: Callable[[PlanningTask], Assignment]
    #: A function that says what to retrieve first, or None if the strategy needs no retriever.
    request_retrieval: Callable[[PlanningTask], RetrievalRequest] | None = None
    #: Whether it fills every chunk but the last by cutting documents.
    cuts: bool = False
    #: Whether it aims at --fill, or with --exact at no padding.
    aims_at_fill: bool = False
    #: Whether it can do what --keep-together asks.
    keeps_sets: bool = False
    #: Whether it keeps to a task's `max_spans`.
    bounds_spans: bool = False
    #: Whether it is the shuffle of the whole input that the others are measured against.
    is_baseline: bool = False

    @property
    def retrieves(self) -> bool:
        """Whether the strategy uses a retriever."""
        return self.request_retrieval is not None

    def unmet_needs(self, exact: bool) -> Need:
        """Return the needs that this strategy does not meet, with or without --exact.

        An option that has one of these needs would have no effect, so it is refused.
        """
        is_met = {
            Need.RETRIEVER: self.retrieves,
            Need.FILL_TARGET: self.aims_at_fill,
            Need.WHOLE_SETS: self.keeps_sets and not exact,
            Need.SLOTS: self.bounds_spans and not exact,
            Need.CUTS: self.cuts or (self.aims_at_fill and exact),
        }
        unmet = Need.NOTHING
        for need in is_met:
            if not is_met[need]:
                unmet |= need
        return unmet


# Operations on plans.


def make_spans(doc: Array, **columns: ArrayLike) -> Array:
    """Return a table with one span for each entry of `doc`. Columns that are not given are 0."""
    table = np.zeros(len(doc), SPAN_DTYPE)
    table["doc"] = doc
    for name, values in columns.items():
        table[name] = values
    return table


def count_chunks(plan: Array) -> int:
    if len(plan) == 0:
        return 0
    return int(plan["chunk"][-1]) + 1


def find_chunk_starts(plan: Array) -> Array:
    """Return `starts`, such that the spans of chunk i are `plan[starts[i]:starts[i + 1]]`."""
    return np.append(np.flatnonzero(mark_run_starts(plan["chunk"])), len(plan))


def sum_earlier_in_chunk(plan: Array, values: Array) -> Array:
    """Return, for each span, the sum of `values` over the earlier spans of its chunk."""
    starts = find_chunk_starts(plan)
    sum_before_span = lengths_to_offsets(values)
    sum_before_chunk = np.repeat(sum_before_span[starts[:-1]], np.diff(starts))
    return np.asarray(sum_before_span[:-1] - sum_before_chunk)


def lay_out(spans: Array) -> Array:
    """Turn spans whose `chunk` is set into a plan.

    The chunks are renumbered from 0, and each chunk's spans lie end to end in their present order.
    Every span is a group of its own.
    """
    plan = spans[np.argsort(spans["chunk"], kind="stable")]
    plan["chunk"] = np.cumsum(mark_run_starts(plan["chunk"])) - 1
    plan["offset"] = sum_earlier_in_chunk(plan, plan["length"])
    plan["group"] = sum_earlier_in_chunk(plan, np.ones(len(plan), np.int64))
    for column in ("score", "border", "fit"):
        plan[column] = 0
    return plan


def join_plans(plans: list[Array]) -> Array:
    """Return one plan with the chunks of all these plans in turn, renumbered from 0."""
    if not plans:
        return np.zeros(0, SPAN_DTYPE)
    plan = np.concatenate(plans)
    starts_chunk = np.concatenate([mark_run_starts(part["chunk"]) for part in plans])
    plan["chunk"] = np.cumsum(starts_chunk) - 1
    return plan


def shuffle_chunks(epoch_plans: list[Array], seed: int) -> Array:
    """Return one plan with these epochs in turn, each with its chunks in training order."""
    plan = join_plans(epoch_plans)
    epoch_chunks = [count_chunks(of_epoch) for of_epoch in epoch_plans]
    plan["chunk"] = permute_within_sections(plan["chunk"], epoch_chunks, seed, inverse=True)
    return plan[np.argsort(plan["chunk"], kind="stable")]


def cut_to_gaps(spans: Array, gaps: Array) -> Array:
    """Put the spans end to end, and cut them so that chunk i receives `gaps[i]` tokens."""
    span_offsets = lengths_to_offsets(spans["length"])
    gap_offsets = lengths_to_offsets(gaps)
    total_tokens = span_offsets[-1]
    # A new piece begins wherever a span begins or a gap begins.
    cuts = np.union1d(span_offsets, gap_offsets[gap_offsets < total_tokens])
    piece_offsets = cuts[:-1]

    source_rows = np.searchsorted(span_offsets, piece_offsets, "right") - 1
    pieces = spans[source_rows]
    pieces["start"] += piece_offsets - span_offsets[source_rows]
    pieces["length"] = np.diff(cuts)
    pieces["chunk"] = np.searchsorted(gap_offsets, piece_offsets, "right") - 1
    return pieces


def concatenate_and_cut(spans: Array, chunk_size: int, keys: Array | None = None) -> Array:
    """Put the spans end to end, and cut them into chunks of `chunk_size` tokens.

    `keys` has a value for each span. Where that value changes, the chunk ends early.
    """
    if keys is None:
        keys = np.zeros(len(spans))
    is_key_border = np.append(mark_run_starts(keys), True)
    tokens_by_key = np.diff(lengths_to_offsets(spans["length"])[is_key_border])
    chunks_by_key = -(-tokens_by_key // chunk_size)  # rounded up

    chunk_lengths = np.full(chunks_by_key.sum(), chunk_size)
    last_chunks = np.cumsum(chunks_by_key) - 1
    chunk_lengths[last_chunks] -= chunks_by_key * chunk_size - tokens_by_key
    return lay_out(cut_to_gaps(spans, chunk_lengths))


def split_off_partial_chunks(plan: Array, chunk_size: int) -> tuple[Array, Array]:
    """Return the spans of the chunks that are completely full, and the spans of the others."""
    tokens_by_chunk = np.bincount(plan["chunk"], plan["length"])
    in_full_chunk = (tokens_by_chunk == chunk_size)[plan["chunk"]]
    return plan[in_full_chunk], plan[~in_full_chunk]


# Tallies for the report.


def tally_plan(plan: Array, chunk_size: int, chunks: int = 0) -> Tally:
    """Count a plan's tokens, chunks, fragments, cuts and related context.

    The plan must hold all spans of each of its chunks. If `chunks` is more than it has, the others
    are counted as empty chunks.
    """
    lengths = plan["length"]
    first_pieces = plan[plan["start"] == 0]
    fewest_pieces = -(-first_pieces["doc_length"] // chunk_size)  # rounded up
    follows_in_group = ~mark_run_starts(plan["chunk"], plan["group"])
    fragments_by_chunk = np.diff(find_chunk_starts(plan))
    empty_chunks = max(chunks - len(fragments_by_chunk), 0)
    fragments_by_chunk = np.pad(fragments_by_chunk, (0, empty_chunks))
    counts = {
        "tokens": int(lengths.sum(dtype=np.int64)),
        "chunks": len(fragments_by_chunk),
        "fragments": len(plan),
        "documents": len(first_pieces),
        "documents_cut": int((first_pieces["length"] < first_pieces["doc_length"]).sum()),
        "fewest_fragments": int(fewest_pieces.sum()),
        "related_tokens": int(lengths[follows_in_group].sum(dtype=np.int64)),
        "fitting_tokens": int((lengths * plan["fit"])[follows_in_group].round().sum()),
        "tokens_with_fit": int(lengths[follows_in_group & (plan["fit"] > 0)].sum(dtype=np.int64)),
    }
    return counts | _tally_histogram(CHUNK_FRAGMENTS_PREFIX, fragments_by_chunk)


def tally_thresholds(thresholds: Array, *, calibrated: bool) -> Tally:
    """Return a histogram of the nodes' relatedness thresholds, and how many were calibrated."""
    if not calibrated:
        return _tally_histogram(THRESHOLD_PREFIX, thresholds) | {"by chance": 0}
    rounded = thresholds.astype(float).round(3)
    return _tally_histogram(THRESHOLD_PREFIX, rounded) | {"by chance": len(thresholds)}


def tally_duplicates(plan: Array, duplicate_clusters: Array) -> Tally:
    """Count the documents that have a near-duplicate, and those that share a chunk with one.

    `duplicate_clusters` holds each document's cluster of near-duplicates, or -1 if it has none.
    """
    spans = plan[duplicate_clusters[plan["doc"]] >= 0]
    clusters = duplicate_clusters[spans["doc"]]
    order = np.lexsort((spans["doc"], clusters, spans["chunk"]))
    # Two pieces of one document in a chunk count once.
    order = order[mark_run_starts(spans["chunk"][order], spans["doc"][order])]

    follows_duplicate = ~mark_run_starts(spans["chunk"][order], clusters[order])
    precedes_duplicate = np.append(follows_duplicate, False)[1:]
    docs_together = np.unique(spans["doc"][order[follows_duplicate | precedes_duplicate]])
    return {
        "near_duplicates": int((duplicate_clusters >= 0).sum()),
        "near_duplicates_together": len(docs_together),
    }


def tally_sets(plan: Array, docs: Array, hashes: Array, oversize: list[int]) -> Tally:
    """Count a buffer's keep-together sets, and those of them that lie in a single group.

    `docs` ascends, and `hashes[i]` identifies the set of `docs[i]`, or is 0 for none. Sets of one
    document are not counted. Nor are the `oversize` ones, which have parts in other buffers too.
    """
    set_hashes, set_of_doc, set_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    set_of_span = set_of_doc[np.searchsorted(docs, plan["doc"])]
    group_of_span = np.cumsum(mark_run_starts(plan["chunk"], plan["group"]))
    set_group_pairs = np.unique(np.column_stack([set_of_span, group_of_span]), axis=0)
    groups_by_set = np.bincount(set_group_pairs[:, 0])

    is_counted = (set_sizes > 1) & ~np.isin(set_hashes, [0, *oversize])
    groups_by_set = groups_by_set[is_counted]
    return {"sets": len(groups_by_set), "sets whole": int((groups_by_set == 1).sum())}


def sum_tallies(tallies: Iterable[Mapping[str, int]]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for counts in tallies:
        summed.update(counts)
    return summed


def read_histogram(counts: Mapping[str, int], name: str) -> tuple[Array, Array]:
    """Return the ascending values of a histogram in a tally, and how often each occurs.

    `name` is the prefix of the histogram's keys.
    """
    bins = sorted(
        (float(key.removeprefix(name)), count)
        for key, count in counts.items()
        if key.startswith(name)
    )
    values = np.array([value for value, _ in bins])
    frequencies = np.array([count for _, count in bins])
    return values, frequencies


def _tally_histogram(prefix: str, values: Array) -> Tally:
    """Count each distinct value, under a key that is the prefix followed by that value."""
    return {f"{prefix}{value}": count for value, count in Counter(values.tolist()).items()}
