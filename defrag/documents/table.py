"""The document table has one row for each record of the input, and every stage works from it.

Tokenizing makes the table. It is stored in blocks of consecutive records, so that a task can work
on a part of it. A row has two kinds of column:

- What the record is: its input, line, id, length, content hash, stored fields and tokens. These lie
  in a `Block`, which never changes.
- What was decided about it: its split, its status, and how many times it is used. Each step of
  selection reads the table and sets one of these, with `DocumentTable.update`.

The ledger is the table's sum. It says where every record and every token went, and it must balance:

    tokens in + tokens repeated + tokens that a layout added = tokens placed + tokens left out

The list of dropped records and the dry run are views of the table too.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Protocol,
    TypedDict,
    TypeVar,
    cast,
    get_type_hints,
)

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import FRAME, ID, Buffer, Field, mark_examples
from defrag.documents.exclusions import Exclusion
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    as_one_array,
    get_text_column,
    group_rows_by_value,
    lengths_to_offsets,
    numbers_to_arrow,
)
from defrag.support.files import (
    CHECKSUM_BYTES,
    load_array,
    load_json,
    save_array,
    save_json,
    write_with_checksum,
)
from defrag.support.workers import Workers
from retrievers.values import FieldType

T = TypeVar("T")

#: The index has a row for each block. `source` and `number` name the block's file. `first_doc` and
#: `first_line` are the numbers of its first record and line, and `input` is its source's first
#: entry among the manifest's inputs.
_INDEX = [(name, np.int64) for name in ("source", "number", "first_doc", "first_line", "input")]
_DECISIONS = [
    ("split", "u1"),
    ("status", "u1"),
    ("uses", "u1"),
    ("exclusion", "u1"),
    ("duplicate_of", "i8"),
]
#: The value of `duplicate_of` for a document that is not a dropped duplicate.
NOT_A_DUPLICATE = -1
#: In a block with frames, the column that estimates how many tokens each document's frame adds.
ESTIMATED_ADDED = "estimated added"


# A record's status, and the ledger that adds the statuses up


class Status(IntEnum):
    """Whether a record is packed and, if it is not, the reason why."""

    SELECTED = 0
    #: The record is empty, or it was set aside because it could not be read.
    NO_TOKENS = 1
    #: `defrag remove` took the document out of an earlier folder, so it stays out.
    REMOVED = 2
    # All further statuses mean that a rule of this run dropped the record.
    FILTERED_OUT = 3
    NO_VALUE_TO_FILTER_BY = 4
    #: A packed input holds a record with the same text and id.
    ALREADY_THERE = 5
    #: An earlier run found an evaluation item in the same text.
    CONTAMINATED_EARLIER = 6
    #: An earlier run held the same text out, and this run has no validation split for it.
    HELD_OUT_EARLIER = 7
    TOO_SHORT = 8
    TOO_LONG = 9
    CONTAMINATED = 10
    DUPLICATE = 11
    NOT_IN_THE_MIX = 12
    NOT_DRAWN = 13

    @property
    def reason(self) -> str:
        """The words under which the ledger counts records that have this status."""
        if self is Status.TOO_LONG:
            return "over --max-tokens"
        return self.name.lower().replace("_", " ")


#: A folder lists the records with these statuses in left-out.parquet. Removed documents are not
#: listed, because the folder must keep no trace of them.
DROPPED_BY_A_RULE = [status for status in Status if status > Status.REMOVED]


class Ledger(TypedDict):
    """The counts of records and tokens that a packed folder answers for."""

    records: Annotated[int, "The number of records that were read."]
    empty_documents: Annotated[int, "The number of records that have no tokens."]
    records_set_aside: Annotated[dict[str, int], "The number of bad records, by reason."]
    records_left_out: NotRequired[
        Annotated[dict[str, int], "The number of records that a rule dropped, by reason."]
    ]
    examples_truncated: Annotated[int, "The number of fine-tuning examples that lost their end."]
    examples_with_control_tokens: Annotated[
        int, "The number of examples whose text spells out a special token."
    ]
    tokens_in: Annotated[int, "The number of tokens in the input."]
    tokens_repeated: Annotated[int, "The number of tokens that a blend or a mix drew again."]
    tokens_added: NotRequired[
        Annotated[int, "The number of tokens that --repo-format and --fim added to the chunks."]
    ]
    tokens_placed: Annotated[int, "The number of tokens in the chunks, without padding."]
    tokens_left_out: Annotated[dict[str, int], "The number of tokens not placed, by reason."]
    spans_left_out: Annotated[
        list[list[int]], "The document, start and length of each span that was removed or dropped."
    ]


_TYPE_OF_ENTRY = get_type_hints(Ledger)
del _TYPE_OF_ENTRY["tokens_added"]  # Readers of format 1 do not know this entry.


def empty_ledger() -> Ledger:
    """Return a ledger in which every count is zero."""
    return cast(Ledger, {key: entry_type() for key, entry_type in _TYPE_OF_ENTRY.items()})


def sum_ledgers(ledgers: Iterable[Ledger]) -> Ledger:
    """Add ledgers up, entry by entry. A reason whose count is zero is not listed in the result."""
    total: Any = empty_ledger()
    for ledger in ledgers:
        for key, value in ledger.items():
            if isinstance(value, dict):
                total[key] = dict(Counter(total[key]) + Counter(value))
            elif key in total:
                total[key] += value
            else:
                total[key] = value
    return cast(Ledger, total)


def is_balanced(ledger: Ledger) -> bool:
    """Return whether every token that came in was either placed or left out for a reason."""
    accounted_for = ledger["tokens_placed"] + sum(ledger["tokens_left_out"].values())
    came_in = ledger["tokens_in"] + ledger["tokens_repeated"] + ledger.get("tokens_added", 0)
    return came_in == accounted_for


def document_count(ledger: Ledger) -> int:
    """Return the number of records that have tokens and that no rule dropped."""
    set_aside = sum(ledger["records_set_aside"].values())
    dropped = sum(ledger.get("records_left_out", {}).values())
    return ledger["records"] - ledger["empty_documents"] - set_aside - dropped


def ledger_of_records(
    lengths: Array, set_aside: Collection[tuple[str, int]], truncated: Array, control_tokens: int
) -> Ledger:
    """Return the ledger of a block of records that has just been tokenized.

    Args:
        lengths: The number of tokens that each record has now.
        set_aside: The reason and the token count of each bad record that was set aside.
        truncated: The number of tokens that were cut off the end of each record.
        control_tokens: The number of records whose text spells out a special token.
    """
    tokens_left_out = Counter(truncated=int(truncated.sum()))
    for reason, tokens in set_aside:
        tokens_left_out[reason] += tokens
    return empty_ledger() | {
        "records": len(lengths),
        "empty_documents": int((lengths == 0).sum()) - len(set_aside),
        "records_set_aside": Counter(reason for reason, _ in set_aside),
        "examples_truncated": int(np.count_nonzero(truncated)),
        "examples_with_control_tokens": control_tokens,
        "tokens_in": int(lengths.sum()) + tokens_left_out.total(),
        "tokens_left_out": {reason: count for reason, count in tokens_left_out.items() if count},
    }


def with_spans_left_out(ledger: Ledger, reason: str, spans: list[list[int]]) -> Ledger:
    """Return the ledger with these spans, each `[doc, start, length]`, counted as left out."""
    addition = empty_ledger()
    addition["tokens_left_out"] = {reason: sum(length for _, _, length in spans)}
    addition["spans_left_out"] = spans
    return sum_ledgers([ledger, addition])


def close_ledger(
    ledger: Ledger, tokens_placed: int, dropped_spans: list[list[int]], added: int | None = None
) -> Ledger:
    """Enter what was planned and written, and check that the ledger balances.

    The first three arguments come from three different stages, so their balance is a real check.

    Args:
        ledger: The sum over the document table, in which no token is placed yet.
        tokens_placed: The number of tokens that were counted in the written shards.
        dropped_spans: `[doc, start, length, repeat]` for each span that --drop-last left out.
        added: How many of the placed tokens a layout added, or None if the folder has no frames.
    """
    of_first_pass = [span[:3] for span in dropped_spans if span[3] == 0]
    closed = with_spans_left_out(ledger, "last partial chunk", of_first_pass)
    closed["tokens_placed"] = tokens_placed
    if added is not None:
        closed["tokens_added"] = added
    # A dropped repeat loses nothing, so it counts as never drawn.
    closed["tokens_repeated"] -= sum(length for _, _, length, repeat in dropped_spans if repeat > 0)
    if not is_balanced(closed):
        raise RuntimeError(
            f"The ledger of tokens does not balance, which is a bug in defrag: {closed}"
        )
    return closed


def ledger_after_removal(
    ledger: Ledger, spans: list[list[int]], repeated: int, is_blend: bool
) -> Ledger:
    """Return a folder's ledger after `remove` has taken some spans out of its chunks.

    Args:
        ledger: The folder's ledger before the removal.
        spans: `[doc, start, length]` for each removed span, without its repeats.
        repeated: The number of tokens in the repeats of those spans.
        is_blend: A blend numbers its documents by source, so its own ledger lists no spans.
    """
    updated = with_spans_left_out(ledger, Status.REMOVED.reason, spans)
    updated["tokens_placed"] -= sum(length for _, _, length in spans) + repeated
    updated["tokens_repeated"] -= repeated
    if is_blend:
        updated["spans_left_out"] = []
    return updated


def ledger_of_blend(sources: Iterable[Ledger], drawn: int, tokens: int) -> Ledger:
    """Return the ledger of a blend of folders, whose input is the tokens that they have placed.

    Args:
        sources: The ledgers of the folders.
        drawn: The number of their tokens that the blend uses at least once.
        tokens: The number of tokens in the blend, with repeats.
    """
    total = sum_ledgers(sources)
    not_drawn = total["tokens_placed"] - drawn
    return total | {
        "tokens_in": total["tokens_placed"] - total.get("tokens_added", 0),
        "tokens_repeated": tokens - drawn,
        "tokens_placed": tokens,
        "tokens_left_out": {"not drawn by the blend": not_drawn} if not_drawn > 0 else {},
        "spans_left_out": [],
    }


# The table


class Split(IntEnum):
    """Whether a document is trained on or held out. Each split is packed into its own folder."""

    TRAINING = 0
    VALIDATION = 1


class BlockSummary(TypedDict):
    """What the driver process learns about a block, since it never reads the block itself."""

    #: The ledger of the block's records, before any is selected or placed.
    ledger: Ledger
    #: The number of tokens that the block holds.
    tokens: int
    #: How many of those tokens belong to fine-tuning examples. The others are plain text.
    example_tokens: int
    #: If the block has targets, the chunk size that its examples were fitted to. Otherwise None.
    fitted_to: int | None
    #: The type of each stored field's column, or None if no record has a value in it.
    fields: dict[str, FieldType | None]
    #: Whether the records came from a packed folder.
    is_repacked: bool
    has_ids: bool
    #: For each warning: how many records it concerns, and the file and line of the first.
    notices: dict[str, tuple[int, str, int]]
    #: If records were set aside or truncated, the options and fields that allowed it.
    allowed_by: list[str]
    first_file: str
    input_bytes: int
    line_count: int
    #: For each file that the records are from: its origin (see `Block.origins`), its name, and how
    #: many of its records show each sign of `defrag.tokenize.signs`. A packed folder counts as one
    #: file. So do files that are one document each, and their name is "".
    tallies: list[tuple[int, str, dict[str, int]]]
    #: With --where, the names of the first record's fields, for an error message.
    field_names: NotRequired[list[str]]
    #: If some documents have frames, the chunk size for which those were checked and measured.
    framed_for: NotRequired[int]


class Block:
    """Consecutive records with their tokens, as an Arrow table with one row for each record."""

    def __init__(self, table: pa.Table, summary: BlockSummary) -> None:
        self.table = table
        self.summary = summary

    @classmethod
    def open(cls, path: Path, prefetch: bool = False) -> "Block":
        """Map a saved block into memory.

        With `prefetch`, the disk reads the whole file at once. Otherwise it reads only the pages
        that are touched, which suits a task that does not need the tokens.
        """
        with pa.memory_map(str(path)) as mapped:
            size = mapped.size() - CHECKSUM_BYTES
            # Arrow prefetches whatever is "read" from a map, so one byte gives the address alone.
            start = mapped.read_buffer(size if prefetch else 1)
        table = pa.ipc.open_file(pa.foreign_buffer(start.address, size, start)).read_all()
        return cls(table, json.loads(table.schema.metadata[b"summary"]))

    def save(self, path: Path) -> None:
        """Write the block and its summary to one file, which ends in a checksum."""
        table = self.table.replace_schema_metadata({"summary": json.dumps(self.summary)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        write_with_checksum(path, sink.getvalue())

    def with_fields(self, columns: Mapping[Field, pa.Array]) -> "Block":
        """Return a copy of the block that also stores these fields."""
        table = self.table
        types = dict(self.summary["fields"])
        for field, column in columns.items():
            table = table.append_column(field.column, column)
            types[field.column] = field.infer_type(column)
        return Block(table, self.summary | {"fields": types})

    def flat(self, column: str) -> Array:
        """Return the "tokens" or the "targets" of all records as one array, without a copy."""
        return arrow_to_numpy(as_one_array(self.table[column]).values)

    @functools.cached_property
    def offsets(self) -> Array:
        """Record i has the tokens `flat("tokens")[offsets[i] : offsets[i + 1]]`."""
        if len(self.table) == 0:
            return lengths_to_offsets([])
        return arrow_to_numpy(as_one_array(self.table["tokens"]).offsets)

    @property
    def targets(self) -> Array | None:
        """Whether each token is trained on, or None if the block was made of plain text alone."""
        return self.flat("targets") if self.summary["fitted_to"] else None

    @property
    def is_example(self) -> Array:
        """Which of the records are fine-tuning examples that have tokens."""
        return mark_examples(self.targets, self.offsets[:-1], np.diff(self.offsets))

    def origins(self) -> Array:
        """Return which of its source's inputs each record came from, counted from 0.

        One source stands for several inputs if it bundles small files or is a packed folder.
        """
        if "origin" not in self.table.column_names:
            return np.zeros(len(self.table), np.int64)
        return arrow_to_numpy(self.table["origin"])

    def values(self, field: Field, rows: Array) -> list[Any]:
        """Return a stored field's values in these rows, as Python objects."""
        return field.decode(self.take(field, rows))

    def take(self, field: Field, rows: Array) -> pa.ChunkedArray:
        """Return these rows of a stored field's column. A block without frames has nulls for them."""
        column = (
            get_text_column(self.table, field.column)
            if field == FRAME
            else self.table[field.column]
        )
        return column.take(numbers_to_arrow(rows))


def build_index(blocks: Sequence[BlockSummary]) -> Array:
    """Return an index of these blocks in which only the column `first_doc` is filled in."""
    index = np.zeros(len(blocks), _INDEX)
    index["first_doc"] = lengths_to_offsets([block["ledger"]["records"] for block in blocks])[:-1]
    return index


@dataclass(frozen=True, eq=False)
class TokenStore:
    """The blocks in input order, on disk or in memory. It finds a document by its number."""

    #: A row for each block. A block's position is its row here.
    index: Array
    #: Returns the block at a position.
    block: Callable[[int], Block]
    #: The bytes that each token id stands for.
    pieces: Sequence[bytes]

    def locate(self, docs: Array) -> Iterator[tuple[int, Array, Array]]:
        """Group document numbers by the block that holds them.

        Yields a block's position, the indices of its documents in `docs`, and their rows in it.
        """
        first_docs = self.index["first_doc"]
        positions = np.searchsorted(first_docs, docs, "right") - 1
        for position, indices in group_rows_by_value(positions):
            yield position, indices, docs[indices] - first_docs[position]

    def list_nonempty_documents(self, positions: Iterable[int]) -> Array:
        """Return the numbers of the documents in these blocks that have at least one token."""
        docs = []
        for position in positions:
            rows = np.flatnonzero(np.diff(self.block(position).offsets))
            docs.append(self.index["first_doc"][position] + rows)
        return np.concatenate(docs)

    def buffer(self, docs: Array, fields: Sequence[Field] = ()) -> Buffer:
        """Return these documents, whose numbers must ascend, without copying their tokens.

        If any `fields` are asked for, the buffer has their values and the documents' ids.
        """
        token_arrays: list[Array] = []
        target_arrays: list[Array | None] = []
        array_of, starts, lengths = np.zeros((3, len(docs)), np.int64)
        values: dict[Field, list[Any]] = {field: [] for field in (*fields, ID)} if fields else {}
        for position, indices, rows in self.locate(docs):
            block = self.block(position)
            array_of[indices] = len(token_arrays)
            token_arrays.append(block.flat("tokens"))
            target_arrays.append(block.targets)
            starts[indices] = block.offsets[rows]
            lengths[indices] = block.offsets[rows + 1] - starts[indices]
            for field, column in values.items():
                column.extend(block.values(field, rows))
        metadata = {field.name: column for field, column in values.items()}
        targets = target_arrays if any(array is not None for array in target_arrays) else None
        return Buffer(token_arrays, array_of, starts, lengths, docs, self.pieces, metadata, targets)


class ItemMatch(NamedTuple):
    """An item of an evaluation set that was found in a document."""

    #: The document's row in its block.
    row: int
    #: The number of the evaluation file, and the item's line in it.
    file: int
    line: int
    #: The words of the document that matched.
    words: str


class DocumentRows:
    """The rows of the document table for one block. Every column is an array over its records.

    A step of selection changes `split`, `status`, `uses`, `exclusion`, `duplicate_of` or `matches`
    in place.
    """

    def __init__(self, store: TokenStore, position: int, decisions: Path | None) -> None:
        """Read what was decided from the folder `decisions`, or start with the defaults if None."""
        self.store = store
        self.position = position
        self.block = store.block(position)
        self.length = np.diff(self.block.offsets)
        self.doc = store.index["first_doc"][position] + np.arange(len(self.length))
        #: Why the contaminated documents were dropped.
        self.matches: list[ItemMatch] = []
        if decisions is None:
            self._decisions = self._default_decisions()
        else:
            self._decisions = np.array(load_array(decisions / f"{position}.npy"))
            if (self._decisions["status"] == Status.CONTAMINATED).any():
                saved_matches = load_json(decisions / f"{position}-matches.json")
                self.matches = [ItemMatch(*match) for match in saved_matches]
        self.split = self._decisions["split"]
        self.status = self._decisions["status"]
        #: How many times each document is packed: 0 if it is dropped, and more than 1 in a mix.
        self.uses = self._decisions["uses"]
        #: The bits of `Exclusion` that earlier runs have set for each record's text.
        self.exclusion = self._decisions["exclusion"]
        #: For a dropped duplicate, the number of the document that was kept in its place.
        self.duplicate_of = self._decisions["duplicate_of"]

    def _default_decisions(self) -> Array:
        """Return the columns before selection: every document with tokens is trained on once."""
        decisions = np.zeros(len(self.length), _DECISIONS)
        decisions["status"][self.length == 0] = Status.NO_TOKENS
        decisions["uses"] = self.length > 0
        decisions["duplicate_of"] = NOT_A_DUPLICATE
        # --where runs before tokenizing, so its verdicts are stored with the block.
        if "filtered" in self.block.table.column_names:
            verdicts = arrow_to_numpy(self.block.table["filtered"])
            is_rejected = verdicts != Status.SELECTED
            decisions["status"][is_rejected] = verdicts[is_rejected]
        return decisions

    @property
    def input(self) -> Array:
        """The position of each record's input among the manifest's inputs."""
        return np.asarray(self.store.index["input"][self.position] + self.block.origins())

    @property
    def line(self) -> Array:
        """Return each record's line or row in its input, counted from 1."""
        first_line = self.store.index["first_line"][self.position]
        return np.asarray(first_line + arrow_to_numpy(self.block.table["line"]))

    @property
    def untruncated_length(self) -> Array:
        """The number of tokens that each record had before --too-long truncated it."""
        if "truncated" not in self.block.table.column_names:
            return self.length
        return np.asarray(self.length + arrow_to_numpy(self.block.table["truncated"]))

    @property
    def placed_length(self) -> Array:
        """About how many tokens each document has in the chunks, with those that its frame adds."""
        if ESTIMATED_ADDED not in self.block.table.column_names:
            return self.length
        return np.asarray(self.length + arrow_to_numpy(self.block.table[ESTIMATED_ADDED]))

    def selected(self) -> Array:
        """Return the rows of the documents that have tokens and that no step has dropped yet."""
        return np.flatnonzero(self.status == Status.SELECTED)

    def in_pass(self, split: Split, repeat: int) -> Array:
        """Return which documents of a split are packed in pass number `repeat`, counted from 0."""
        return np.asarray((self.split == split) & (self.uses > repeat))

    def is_excluded_as(self, reason: Exclusion) -> Array:
        """Return which records have a text that an earlier run excluded for this reason."""
        return np.asarray(self.exclusion & np.uint8(reason) > 0)

    def documents(self, rows: Array, fields: Sequence[Field] = ()) -> Buffer:
        """Return the tokens of these rows, which must ascend, and the values of these fields."""
        return self.store.buffer(self.doc[rows], fields)

    def drop(self, rows: Array | int, status: Status) -> None:
        """Leave these rows out of the packing, for the reason that `status` gives."""
        self.status[rows] = status
        self.uses[rows] = 0

    def save(self, folder: Path) -> None:
        """Write the columns that selection sets."""
        save_array(folder / f"{self.position}.npy", self._decisions)
        if self.matches:
            save_json(folder / f"{self.position}-matches.json", self.matches)


class SplitTotals(NamedTuple):
    """The sums over one split of the document table."""

    ledger: Ledger
    #: The number of documents that are packed at least once.
    documents: int


class OpenStore(Protocol):
    """A function that opens the blocks. Pass `prefetch=True` to read all of a block's tokens."""

    def __call__(self, prefetch: bool) -> TokenStore: ...


@dataclass(frozen=True)
class DocumentTable:
    """A handle to the whole table. It is small, so that every task on a cluster can be sent one."""

    #: Opens the blocks for one task.
    open_store: OpenStore
    #: Loads the manifest's entries for the inputs, to which the column `input` refers.
    load_inputs: Callable[[], Sequence[Mapping[str, Any]]]
    block_count: int
    record_count: int
    #: The size of all the blocks' tokens.
    token_bytes: int
    token_dtype: np.dtype[Any]
    eos_id: int
    #: Whether some documents are fine-tuning examples, which say which tokens are trained on.
    has_targets: bool
    #: Whether there is plain text as well as examples.
    has_text_beside_examples: bool = False
    bos_id: int | None = None
    #: Whether some documents have a frame, from --repo-format or --fim.
    has_frames: bool = False
    #: The folder in which the latest step of selection saved its columns, if any step has run.
    decisions: Path | None = None

    @classmethod
    def in_memory(
        cls,
        blocks: Sequence[Block],
        pieces: Sequence[bytes],
        eos_id: int,
    ) -> "DocumentTable":
        """Return the table of some blocks in memory, for workers that are threads of this process."""
        index = np.zeros(len(blocks), _INDEX)
        first_docs = lengths_to_offsets([len(block.table) for block in blocks])
        index["first_doc"] = first_docs[:-1]
        store = TokenStore(index, blocks.__getitem__, pieces)
        return cls(
            open_store=lambda prefetch: store,
            load_inputs=list,
            block_count=len(blocks),
            record_count=int(first_docs[-1]),
            token_bytes=sum(block.flat("tokens").nbytes for block in blocks),
            token_dtype=blocks[0].flat("tokens").dtype,
            eos_id=eos_id,
            has_targets=any(block.summary["fitted_to"] for block in blocks),
        )

    def read(self, positions: Iterable[int], prefetch: bool = False) -> Iterator[DocumentRows]:
        """Yield the rows of the blocks at these positions."""
        store = self.open_store(prefetch)
        for position in positions:
            yield DocumentRows(store, position, self.decisions)

    def get_source_name(self, rows: DocumentRows) -> str:
        """Return the name of the `[[source]]` table that a block was read for, if there is one."""
        first_input = rows.store.index["input"][rows.position]
        return str(self.load_inputs()[first_input].get("source", ""))

    def map_blocks(
        self,
        stage: str,
        function: Callable[[DocumentRows], T],
        workers: Workers,
        prefetch: bool = False,
    ) -> list[T]:
        """Call `function` on the rows of every block, on the workers, and return its results."""
        arguments = (self, function, prefetch)
        return workers.map_block_ranges(stage, _map_blocks, arguments, self.block_count)

    def update(
        self,
        stage: str,
        set_columns: Callable[[DocumentRows], None],
        folder: Path,
        workers: Workers,
        prefetch: bool = False,
    ) -> "DocumentTable":
        """Let `set_columns` change the rows of every block, and return the changed table.

        The new columns are saved in a new folder below `folder`, so this table stays as it is, and
        a task that a cluster runs twice gives the same result.
        """
        decisions = folder / stage.replace(" ", "-")
        decisions.mkdir(exist_ok=True)
        set_and_save = functools.partial(_set_and_save, set_columns, decisions)
        self.map_blocks(stage, set_and_save, workers, prefetch)
        return replace(self, decisions=decisions)

    def totals(self, main_split: Split, workers: Workers) -> dict[Split, SplitTotals]:
        """Sum the table up for each split.

        `main_split` is the split that the output folder holds. Its ledger also answers for all the
        records that are not packed, whichever split they would have been in.
        """
        blocks = self.map_blocks("counting", functools.partial(_sum_block, main_split), workers)
        return {
            split: SplitTotals(
                ledger=sum_ledgers(block[split].ledger for block in blocks),
                documents=sum(block[split].documents for block in blocks),
            )
            for split in Split
        }


def _map_blocks(
    arguments: tuple[DocumentTable, Callable[[DocumentRows], T], bool], positions: list[int]
) -> list[T]:
    """Run one task of `DocumentTable.map_blocks`, on the blocks at these positions."""
    table, function, prefetch = arguments
    return [function(rows) for rows in table.read(positions, prefetch)]


def _set_and_save(
    set_columns: Callable[[DocumentRows], None], folder: Path, rows: DocumentRows
) -> None:
    set_columns(rows)
    rows.save(folder)


def _sum_block(main_split: Split, rows: DocumentRows) -> dict[Split, SplitTotals]:
    """Return one block's part of `DocumentTable.totals`."""
    other_split = Split.VALIDATION if main_split is Split.TRAINING else Split.TRAINING
    in_main = rows.in_pass(main_split, repeat=0)
    in_other = rows.in_pass(other_split, repeat=0)

    other = empty_ledger()
    other["records"] = int(in_other.sum())
    other["tokens_in"] = int(rows.length[in_other].sum())

    main = sum_ledgers([rows.block.summary["ledger"], _ledger_of_drops(rows)])
    main["records"] -= other["records"]
    main["tokens_in"] -= other["tokens_in"]
    main["tokens_repeated"] = int(rows.length[in_main] @ (rows.uses[in_main] - 1))
    return {
        main_split: SplitTotals(main, int(in_main.sum())),
        other_split: SplitTotals(other, other["records"]),
    }


def _ledger_of_drops(rows: DocumentRows) -> Ledger:
    """Return what a block's removed and dropped records add to the ledger from tokenizing."""
    removed = np.flatnonzero(rows.status == Status.REMOVED)
    removed_spans = [[int(rows.doc[row]), 0, int(rows.length[row])] for row in removed]
    ledger = with_spans_left_out(empty_ledger(), Status.REMOVED.reason, removed_spans)
    for status in DROPPED_BY_A_RULE:
        lengths = rows.length[rows.status == status]
        ledger["records_left_out"][status.reason] = len(lengths)
        ledger["tokens_left_out"][status.reason] = int(lengths.sum())
        # A record that --where rejects is never tokenized, so tokenizing counted it as empty.
        ledger["empty_documents"] -= int((lengths == 0).sum())
    return ledger
