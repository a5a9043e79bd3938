"""Wraps sources whose records are not, one for one, the documents to pack.

`inputs.py` applies these wrappers only when an option asks for one: --limit keeps the first records,
a --text-field such as "files.content" makes a record of each item of a list, and --rows recovers
documents from token ids that were already concatenated and cut into rows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from defrag.folder.manifest import InputEntry
from defrag.read.record_layout import TARGET_FIELDS, TOKEN_FIELDS
from defrag.read.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    UNFINISHED_NOTICE,
    BadRecord,
    LazyBlock,
    RecordBlock,
)
from defrag.read.sources import Source, SourceWrapper
from defrag.support.arrays import Array, arrow_to_numpy, lists_to_arrow
from defrag.support.errors import DefragError
from defrag.support.files import compute_digest


def limit_records(sources: list[Source], limit: int) -> list[Source]:
    """Return sources that give only the first `limit` records. It reads that far to count them."""
    remaining = limit
    for source_index, source in enumerate(sources):
        bytes_before = 0
        for block_number, read in enumerate(source.blocks()):
            block = read()
            if len(block.lines) >= remaining:
                size = bytes_before + _count_bytes_of_first(remaining, block)
                truncated = TruncatedSource(source, block_number, remaining, size)
                return [*sources[:source_index], truncated]
            remaining -= len(block.lines)
            bytes_before += block.input_bytes
    return sources


def _count_bytes_of_first(row_count: int, block: RecordBlock) -> int:
    """Return about how many bytes of the stored input the first rows of a block stand for."""
    return block.input_bytes * row_count // max(len(block.lines), 1)


class TruncatedSource(SourceWrapper):
    """A source that ends after the first `last_block_rows` rows of block number `last_block`."""

    def __init__(self, source: Source, last_block: int, last_block_rows: int, size: int) -> None:
        super().__init__(source)
        self.size = size
        self._last_block = last_block
        self._last_block_rows = last_block_rows

    def entries(self) -> list[InputEntry]:
        return [
            entry | {"until": [self._last_block, self._last_block_rows]}
            for entry in self.source.entries()
        ]

    def blocks(self) -> Iterator[LazyBlock]:
        for number, read in enumerate(self.source.blocks()):
            if number == self._last_block:
                yield partial(self._read_last_block, read)
                return
            yield read

    def _read_last_block(self, read: LazyBlock) -> RecordBlock:
        block = read()
        input_bytes = _count_bytes_of_first(self._last_block_rows, block)
        return replace(block.take(range(self._last_block_rows)), input_bytes=input_bytes)


def explode_if_list(sources: list[Source], text_field: str) -> list[Source]:
    """Wrap one input's sources in ExplodedSource if `text_field` is "a.b" and "a" holds lists.

    The input's first block decides. Otherwise the sources are returned as they are.
    """
    list_field, _, item_field = text_field.partition(".")
    if not item_field:
        return sources
    read_first = next((read for source in sources for read in source.blocks()), None)
    if read_first is None or not _holds_lists(read_first(), list_field):
        return sources
    return [ExplodedSource(source, list_field, item_field) for source in sources]


def _holds_lists(block: RecordBlock, field: str) -> bool:
    """Return whether any record of the block has a list in this field."""
    if block.is_packed:
        return False
    column = block.arrow_column(field)
    if column is not None:
        return _is_list_type(column.type)
    return any(isinstance(value, list) for value in block.field_values(field))


class ExplodedSource(SourceWrapper):
    """A source with a record for each item of a list field, such as each file of a repository.

    A new record has the item in place of the list, the original record's other fields, and a field
    "row" whose value is the same for all items of one original record.
    """

    def __init__(self, source: Source, list_field: str, item_field: str) -> None:
        super().__init__(source)
        self._list_field = list_field
        #: The field of an item that holds its text.
        self._item_field = item_field

    def blocks(self) -> Iterator[LazyBlock]:
        numbered_blocks = enumerate(self.source.blocks())
        return (partial(self._read_exploded, read, number) for number, read in numbered_blocks)

    def _read_exploded(self, read: LazyBlock, block_number: int) -> RecordBlock:
        block = read()
        block_id = compute_digest([self.name, block_number])
        records = []
        original_rows = []
        for row, items in enumerate(block.field_values(self._list_field)):
            item_records = self._explode(block.record_at(row), items, row_id=f"{block_id}-{row}")
            records += item_records
            original_rows += [row] * len(item_records)
        return _replace_records(block, records, original_rows)

    def _explode(self, record: Any, items: Any, row_id: str) -> list[Any]:
        """Return a record for each of `items`, the record's list, or one BadRecord if it is none."""
        if isinstance(record, BadRecord):
            return [record]
        if isinstance(record, Mapping) and items in (None, []):
            items = [{self._item_field: None}]  # an empty document, so that the record is counted
        if not isinstance(items, list):
            cause = (
                f"The field {self._list_field!r} is not a list, although --text-field reads each "
                "of its items."
            )
            return [BadRecord(cause)]
        other_fields = {
            name: value
            for name, value in record.items()
            if str(name).lower() != self._list_field.lower()
        }
        return [{"row": row_id, **other_fields, self._list_field: item} for item in items]


class RecutSource(SourceWrapper):
    """A source of the documents in rows of token ids that were concatenated and cut (--rows).

    Such a row holds several documents, and may begin and end in the middle of one. In the mode
    "in-order", the rows are joined again and cut after each EOS. In the mode "shuffled", each row is
    cut after each EOS by itself. In the mode "whole", each row is kept as a finished chunk.
    """

    def __init__(
        self,
        source: Source,
        mode: Literal["in-order", "shuffled", "whole"],
        text_field: str | None,
        eos_id: int,
    ) -> None:
        super().__init__(source)
        self._mode = mode
        self._text_field = text_field
        self._eos_id = eos_id

    def max_readers(self) -> int:
        if self._mode == "in-order":  # each block depends on the end of the one before
            return 1
        return self.source.max_readers()

    def blocks(self) -> Iterator[LazyBlock]:
        if self._mode == "in-order":
            yield from self._join_and_cut_blocks()
        elif self._mode == "shuffled":
            yield from (partial(self._read_and_cut_rows, read) for read in self.source.blocks())
        else:
            yield from (partial(self._read_whole_rows, read) for read in self.source.blocks())

    def _read_whole_rows(self, read: LazyBlock) -> RecordBlock:
        return replace(read(), verbatim=True)

    def _read_and_cut_rows(self, read: LazyBlock) -> RecordBlock:
        """Read a block and cut it after each EOS and at the end of each row. No EOS is added."""
        block = read()
        tokens, row_offsets = self._read_tokens(block)
        document_offsets = np.union1d(row_offsets, self._find_document_ends(tokens))
        documents = self._build_documents(block, tokens, document_offsets, row_offsets)
        return replace(documents, verbatim=True)

    def _join_and_cut_blocks(self) -> Iterator[LazyBlock]:
        """Yield the documents that end in each block. Tokens after its last EOS go to the next."""
        leftover = np.zeros(0, np.int64)
        last_block = None  # the last one that had rows
        for read in self.source.blocks():
            block = read()
            tokens, row_offsets = self._read_tokens(block)
            tokens = np.r_[leftover, tokens]
            row_offsets = row_offsets + len(leftover)
            document_offsets = np.r_[0, self._find_document_ends(tokens)]
            yield partial(self._build_documents, block, tokens, document_offsets, row_offsets)

            leftover = tokens[document_offsets[-1] :]
            if len(leftover) > MAX_RECORD_BYTES // 4:
                raise DefragError(
                    f"{block.describe_location(0)}: {TOO_LARGE} No EOS token (id {self._eos_id}) "
                    "ends it. Check that --eos names the token that ends these documents."
                )
            if len(block.lines):
                last_block = block
        if len(leftover) and last_block is not None:
            yield self._make_unfinished_block(leftover, last_block)

    def _make_unfinished_block(self, tokens: Array, last_block: RecordBlock) -> LazyBlock:
        """Make a block whose one document is the tokens after the source's last EOS."""
        # Where lines count from the start of each block, line 0 is the last of the block before.
        line = 0 if last_block.line_count else last_block.lines[-1]
        column = lists_to_arrow(tokens, np.array([0, len(tokens)]))
        return partial(
            RecordBlock,
            records=pa.table({self._text_field or "input_ids": column}),
            files=self.name,
            lines=[line],
            input_bytes=0,
            size=0,
            verbatim=True,
            notices={UNFINISHED_NOTICE: [0]},
        )

    def _find_document_ends(self, tokens: Array) -> Array:
        """Return the offset just after each EOS."""
        return 1 + np.flatnonzero(tokens == self._eos_id)

    def _build_documents(
        self, block: RecordBlock, tokens: Array, document_offsets: Array, row_offsets: Array
    ) -> RecordBlock:
        """Return a block with a record for each document, in place of the rows of `block`.

        Both kinds of offsets point into `tokens`. A document gets the line of the row in which it
        ends, and those fields of that row that are not lists.
        """
        ending_rows = (row_offsets.searchsorted(document_offsets[1:]) - 1).tolist()
        token_field = self._find_token_field(block)
        token_lists = lists_to_arrow(tokens[: document_offsets[-1]], document_offsets)

        if isinstance(block.records, list):
            row_fields = list(map(_drop_list_fields, block.records))
            records = [
                row_fields[row] | {token_field: token_ids}
                for row, token_ids in zip(ending_rows, token_lists.to_pylist(), strict=True)
            ]
            return _replace_records(block, records, ending_rows)

        columns = {}
        names = [field.name for field in block.records.schema if not _is_list_type(field.type)]
        if names:
            without_lists = replace(block, records=block.records.select(names))
            table = without_lists.take(ending_rows).records
            columns = {name: table[name] for name in names}
        columns[token_field] = token_lists
        return _replace_records(block, pa.table(columns), ending_rows)

    def _find_token_field(self, block: RecordBlock) -> str:
        if self._text_field:
            return self._text_field
        return next(iter(block.find_present_fields(TOKEN_FIELDS)), "input_ids")

    def _read_tokens(self, block: RecordBlock) -> tuple[Array, Array]:
        """Return a block's token ids end to end, and the offsets of its rows among them.

        Cutting discards labels and masks, so rows in which those hide any token are refused.
        """
        tokens, row_offsets = _read_integer_lists(block, self._find_token_field(block))
        for name in block.find_present_fields(("attention_mask", *TARGET_FIELDS)):
            mask, _ = _read_integer_lists(block, name)
            hides_nothing = np.array_equal(mask, tokens) if name == "labels" else mask.all()
            if not hides_nothing:
                raise DefragError(
                    f"{block.describe_location(0)} or later: Cutting the rows with --rows "
                    f"{self._mode} would lose what {name!r} masks. To keep each row as it is, "
                    "pass --rows whole."
                )
        return tokens, row_offsets


def _read_integer_lists(block: RecordBlock, name: str) -> tuple[Array, Array]:
    """Return a field's lists of integers end to end, and each row's offset followed by the total."""
    try:
        column = block.arrow_column(name)
        if column is None:
            column = pa.array(block.column(name))
        lists = column.cast(pa.large_list(pa.int64()))
        is_valid = lists.null_count == 0 and lists.flatten().null_count == 0
    except (pa.ArrowException, OverflowError):
        is_valid = False
    if not is_valid:
        raise DefragError(
            f"{block.describe_location(0)} or later: The option --rows needs token ids in the "
            f"field {name!r}, but a record has no list of integers there."
        )
    offsets = arrow_to_numpy(lists.offsets)
    return arrow_to_numpy(lists.flatten()), offsets - offsets[0]


def _is_list_type(arrow_type: Any) -> bool:
    return hasattr(arrow_type, "value_field")


def _drop_list_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if not isinstance(value, list)}


def _replace_records(block: RecordBlock, records: Any, original_rows: list[int]) -> RecordBlock:
    """Return a block of new `records`, each with the file and line of its row in `block`."""
    locations_only = replace(block, records=[None] * len(block.lines))  # taking records is slow
    return replace(locations_only.take(original_rows), records=records)
