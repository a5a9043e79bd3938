"""Fetch the tokens of spans from the token store, and bring them to the tasks that need them.

Planning needs the tokens of a buffer's documents, and writing needs those of a shard's spans. Both
are spread over the whole store, and reading them at random would be slow on a large corpus. So
`shuffle_tokens` moves them with an external shuffle, in which the store is read once and in order.
A store that fits in the operating system's file cache is faster to read in place.

Throughout, spans are an Arrow table with the columns `doc`, `start` and `length`. Their tokens
travel with them, in a column of lists.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.documents.table import Block, DocumentTable, TokenStore
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    as_one_array,
    group_rows_by_value,
    lengths_to_offsets,
    lists_to_arrow,
    numbers_to_arrow,
)
from defrag.support.external_shuffle import (
    ExternalShuffle,
    Partition,
    ScatterFile,
    open_external_shuffle,
    split_for_scatter,
)
from defrag.support.workers import Workers, usable_memory
from retrievers.kernels import copy_spans

#: The columns that hold each span's tokens and, for fine-tuning data, which are trained on.
TOKENS = "<tokens>"
TARGETS = "<targets>"
#: In a table of read requests, the column that says which buffer or shard asks for the span.
DESTINATION = "<for>"

#: When tokens are read in place, every task visits every block. Beyond this size, those visits cost
#: more than the external shuffle does.
_MAX_BYTES_IN_PLACE = 1 << 30

#: Returns further columns for some spans of one block. Its arguments are the block, its row of the
#: store's index, the row of each span's document, and whether each span begins its document.
DescribeSpans = Callable[[Block, Array, Array, Array], pa.Table]


class SpanTokens:
    """Room for the tokens of some spans, end to end, which is filled from several sources."""

    def __init__(self, lengths: Array, dtype: Any, has_targets: bool) -> None:
        self._lengths = lengths
        self.offsets = lengths_to_offsets(lengths)
        #: The values of the column TOKENS, and perhaps of TARGETS.
        self.flat = {TOKENS: np.empty(self.offsets[-1], dtype)}
        if has_targets:
            # Plain text has no targets to copy in, and all of it is trained on.
            self.flat[TARGETS] = np.ones(self.offsets[-1], np.uint8)

    def copy(self, column: str, spans: Array, source: Array, starts: Array) -> None:
        """Fill in the spans with these indices, whose values begin at `starts` in `source`."""
        copy_spans(source, starts, self.flat[column], self.offsets[spans], self._lengths[spans])

    def append_to(self, spans: pa.Table) -> pa.Table:
        """Return the table of the spans with their tokens and targets as further columns."""
        for column, values in self.flat.items():
            spans = spans.append_column(column, lists_to_arrow(values, self.offsets))
        return spans


def list_column_parts(column: pa.ChunkedArray) -> Iterator[tuple[Array, Array]]:
    """Yield the flat values of each part of a column of lists, and where each list starts."""
    for part in column.chunks:
        if len(part) > 0:
            yield arrow_to_numpy(part.values), arrow_to_numpy(part.offsets)[:-1]


def take_spans(spans: pa.Table, rows: Array) -> pa.Table:
    """Return `spans.take(rows)` in one piece. Arrow itself would copy the tokens one by one."""
    list_columns = [name for name in (TOKENS, TARGETS) if name in spans.column_names]
    taken = spans.drop_columns(list_columns).take(numbers_to_arrow(rows)).combine_chunks()
    if not list_columns:
        return taken
    dtype = str(spans[TOKENS].type.value_type)
    tokens = SpanTokens(arrow_to_numpy(taken["length"]), dtype, TARGETS in list_columns)
    for name in list_columns:
        parts = list(list_column_parts(spans[name]))
        first_rows = lengths_to_offsets([len(starts) for _, starts in parts])
        for part, indices in group_rows_by_value(first_rows.searchsorted(rows, "right") - 1):
            values, starts = parts[part]
            tokens.copy(name, indices, values, starts[rows[indices] - first_rows[part]])
    return tokens.append_to(taken)


def copy_from_store(
    store: TokenStore, spans: pa.Table, column: str, target: Array, places: Array
) -> None:
    """Copy the TOKENS or the TARGETS of span i from the store to position `places[i]` in `target`."""
    starts = arrow_to_numpy(spans["start"])
    lengths = arrow_to_numpy(spans["length"])
    for position, indices, rows in store.locate(arrow_to_numpy(spans["doc"])):
        block = store.block(position)
        values = block.flat("tokens") if column == TOKENS else block.targets
        origins = block.offsets[rows] + starts[indices]
        if values is None:  # Plain text stores no targets, and all of it is trained on.
            values = np.ones(lengths[indices].max(), np.uint8)
            origins = np.zeros_like(origins)
        copy_spans(values, origins, target, places[indices], lengths[indices])


def add_descriptions(store: TokenStore, spans: pa.Table, describe: DescribeSpans) -> pa.Table:
    """Return the spans with the further columns that `describe` gives."""
    docs = arrow_to_numpy(spans["doc"])
    starts = arrow_to_numpy(spans["start"])
    # Without any span, the first block still supplies the names and types of the columns.
    located = store.locate(docs) if len(docs) else [(0, docs, docs)]
    descriptions = []
    described_spans = []
    for position, indices, rows in located:
        block = store.block(position)
        descriptions.append(describe(block, store.index[position], rows, starts[indices] == 0))
        described_spans.append(indices)
    original_order = np.argsort(np.concatenate(described_spans))
    description = pa.concat_tables(descriptions).take(numbers_to_arrow(original_order))
    for name in description.column_names:
        spans = spans.append_column(name, as_one_array(description[name]))
    return spans


def can_read_in_place(table: DocumentTable, workers: Workers) -> bool:
    """Return whether tasks should read scattered tokens from the store, rather than be sent them."""
    return workers.local and table.token_bytes <= min(_MAX_BYTES_IN_PLACE, usable_memory() // 8)


class ReadRequests(NamedTuple):
    """Which spans a number of destinations (buffers or shards) need from the token store."""

    #: Each function runs in its own task, and returns a part of the requests as a table with the
    #: columns `doc` and DESTINATION. A table without `start` and `length` asks for whole documents.
    parts: Sequence[Callable[[], pa.Table]]
    destination_count: int
    #: About how many bytes are requested from each block, so that tasks can be sized.
    bytes_by_block: Array
    describe: DescribeSpans
    #: If this is False, only the spans' rows are sent, and the tokens are left in the store.
    with_tokens: bool = True


@contextmanager
def shuffle_tokens(
    stage: str,
    table: DocumentTable,
    requests: ReadRequests,
    scratch: Path,
    workers: Workers,
    in_sections: bool,
) -> Iterator[tuple[ExternalShuffle, list[list[ScatterFile]]]]:
    """Copy the requested spans, with their tokens, into one partition for each destination.

    The requests are first scattered by document, so that one task serves all requests for a run of
    blocks. This yields the partitions and the files that hold them, and deletes both afterwards.
    With `in_sections`, files are deleted as soon as they have been read, to spare the disk.
    """
    block_runs = split_for_scatter(requests.bytes_by_block, workers.count)
    block_index = table.open_store(prefetch=False).index
    first_docs = block_index["first_doc"][[run.start for run in block_runs]]
    destinations = requests.destination_count
    with open_external_shuffle(
        scratch / "tokens", destinations, workers, in_sections
    ) as by_destination:
        with open_external_shuffle(scratch / "requests", len(block_runs), workers) as by_document:
            scatter_tasks = [
                (by_document, number, part, first_docs)
                for number, part in enumerate(requests.parts)
            ]
            request_files = workers.run(stage, _scatter_requests, scatter_tasks)
            serve_tasks = [
                (table, by_destination, number, requests.describe, requests.with_tokens)
                for number in range(len(block_runs))
            ]
            token_files = list(
                by_document.map_partitions(
                    workers, stage, _serve_requests, request_files, serve_tasks
                )
            )
        yield by_destination, token_files


def _scatter_requests(
    by_document: ExternalShuffle,
    task_number: int,
    make_requests: Callable[[], pa.Table],
    first_docs: Array,
) -> list[ScatterFile]:
    """Send each request to the partition of the run of blocks that holds its document."""
    requests = make_requests()
    block_runs = first_docs.searchsorted(arrow_to_numpy(requests["doc"]), "right") - 1
    return by_document.scatter(task_number, requests, block_runs)


def _serve_requests(
    table: DocumentTable,
    by_destination: ExternalShuffle,
    task_number: int,
    describe: DescribeSpans,
    with_tokens: bool,
    partition: Partition,
) -> list[ScatterFile]:
    """Fetch the spans that are requested from one run of blocks, and send each to its destination."""
    requests = partition.table()
    if requests is None:
        return []
    store = table.open_store(prefetch=with_tokens)
    destinations = arrow_to_numpy(requests[DESTINATION])
    order = np.lexsort((arrow_to_numpy(requests["doc"]), destinations))
    requests = requests.drop_columns([DESTINATION]).take(numbers_to_arrow(order))
    if "length" not in requests.column_names:
        requests = _as_whole_documents(requests, store)
    spans = add_descriptions(store, requests, describe)
    if with_tokens:
        tokens = SpanTokens(arrow_to_numpy(spans["length"]), table.token_dtype, table.has_targets)
        for column, values in tokens.flat.items():
            copy_from_store(store, spans, column, values, tokens.offsets[:-1])
        spans = tokens.append_to(spans)
    return by_destination.scatter(task_number, spans, destinations[order])


def _as_whole_documents(requests: pa.Table, store: TokenStore) -> pa.Table:
    """Add the `start` and `length` of a span that covers each requested document."""
    lengths = np.zeros(len(requests), np.int64)
    for position, indices, rows in store.locate(arrow_to_numpy(requests["doc"])):
        lengths[indices] = np.diff(store.block(position).offsets)[rows]
    requests = requests.append_column("start", numbers_to_arrow(np.zeros_like(lengths)))
    return requests.append_column("length", numbers_to_arrow(lengths))
