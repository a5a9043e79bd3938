"""The buffer, which is a set of tokenized documents, and the record fields that travel with them.

A `Buffer` holds the documents that may meet in a chunk. It only points into the arrays that hold
their tokens, so selecting documents copies no tokens.

A document is plain text or a fine-tuning example. `mark_examples` tells them apart.

A `Field` is a record field that a run stores beside the tokens, in one column for each use of it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.support.arrays import (
    ARROW_TEXT,
    Array,
    count_string_bytes,
    group_rows_by_value,
    lengths_to_offsets,
    strings_to_arrow,
)
from defrag.support.errors import DefragError
from retrievers import Fragments, values
from retrievers.kernels import copy_spans, kernel
from retrievers.values import FieldType

#: The name of the column that holds each document's 128-bit content hash, as 16 bytes.
CONTENT_HASH = "<hash>"
#: The field name that stands for the document's id, whichever field of the record that came from.
ID_FIELD_NAME = "<id>"

# The uses of a field. Columns of the first two go on into the spans files, under the same names.
KEPT = "field"  # named by --keep-field; stored as JSON text, with one type over a whole folder
CONSTRAINT = "tie"  # named by a grouping constraint, such as --keep-together
READ = "read"  # needed only while packing, for example by a retriever or a mix
VECTOR = "vector"  # an embedding that a retriever reads
#: The prefix of the kept fields' column names.
KEPT_PREFIX = f"{KEPT}:"

_ENCODERS: dict[str, Callable[[Any], str | bytes | None]] = {
    KEPT: values.encode_kept_value,
    CONSTRAINT: values.encode_constraint_value,
    READ: values.encode_value,
    VECTOR: values.encode_vector,
}
# Samples and rows hold these names already, or a trainer would take them for something else.
_RESERVED_NAMES = {
    "assistant_masks",
    "attention_mask",
    "chunk",
    "completion_mask",
    "corpus_idx",
    "doc_ids",
    "doc_lengths",
    "docs",
    "epoch",
    "fragment_groups",
    "fragment_lens",
    "input_ids",
    "labels",
    "position_ids",
    "seq_lengths",
    "source_name",
    "targets",
}


def mark_examples(targets: Array | None, starts: Array, lengths: Array) -> Array:
    """Return which documents are fine-tuning examples, given where they lie among flat `targets`.

    The first token of an example is never a target. Plain text has no targets or, where it is stored
    beside examples, nothing but targets. So the first token tells, also for a piece of a text.
    """
    is_example = np.zeros(len(lengths), bool)
    if targets is not None:
        has_tokens = lengths > 0
        is_example[has_tokens] = targets[starts[has_tokens]] == 0
    return is_example


@dataclass(frozen=True)
class Buffer:
    """Tokenized documents, none of which is empty.

    The document in row i has the tokens `arrays[array_of[i]][starts[i]:][:lengths[i]]`.
    """

    arrays: Sequence[Array]
    array_numbers: Array
    starts: Array
    lengths: Array
    #: The documents' numbers in the input.
    docs: Array
    #: The UTF-8 bytes that each token id stands for, or None if the ids' meaning is unknown.
    pieces: Sequence[bytes] | None
    #: The values of record fields by field name, one for each document.
    metadata: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: For fine-tuning examples, a mask for each of the `arrays` of the tokens that are trained on.
    #: An array that holds only plain text may have None.
    targets: Sequence[Array | None] | None = None
    #: Whether retrieval on this buffer is being timed, and so must use no cache of results.
    timed: bool = False

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def is_example(self) -> Array:
        """Which of the documents are fine-tuning examples, and not plain text."""
        is_example = np.zeros(len(self), bool)
        if self.targets is not None:
            for number, rows in group_rows_by_value(self.array_numbers):
                targets = self.targets[number]
                is_example[rows] = mark_examples(targets, self.starts[rows], self.lengths[rows])
        return is_example

    @property
    def has_text_beside_examples(self) -> bool:
        """Whether some of the documents are plain text and others are fine-tuning examples."""
        return self.targets is not None and 0 < int(self.is_example.sum()) < len(self)

    def take(self, rows: Array) -> "Buffer":
        """Return a buffer of the documents in these rows. It shares this buffer's token arrays."""
        row_list = rows.tolist()
        metadata = {
            name: [column[row] for row in row_list] for name, column in self.metadata.items()
        }
        return replace(
            self,
            array_numbers=self.array_numbers[rows],
            starts=self.starts[rows],
            lengths=self.lengths[rows],
            docs=self.docs[rows],
            metadata=metadata,
        )

    def gather(self, rows: Array, starts: Array, lengths: Array) -> Array:
        """Copy `lengths[i]` tokens of document `rows[i]`, from `starts[i]` on, into one array."""
        offsets = lengths_to_offsets(lengths)
        tokens = np.empty(offsets[-1], self.arrays[0].dtype)
        origins = self.starts[rows] + starts
        for number, spans in group_rows_by_value(self.array_numbers[rows]):
            copy_spans(self.arrays[number], origins[spans], tokens, offsets[spans], lengths[spans])
        return tokens

    def fragments(self, rows: Array, starts: Array, lengths: Array, threads: int = 1) -> Fragments:
        """Gather these pieces of documents with their fields, in the form that a retriever takes."""
        documents = self.take(rows)
        metadata = dict(documents.metadata)
        ids = metadata.pop(ID_FIELD_NAME, None)
        return Fragments(
            tokens=self.gather(rows, starts, lengths),
            offsets=lengths_to_offsets(lengths),
            pieces=self.pieces,
            metadata=metadata,
            docs=documents.docs,
            threads=threads,
            timed=self.timed,
            ids=ids,
        )

    def to_fragments(self, threads: int = 1) -> Fragments:
        """Gather each whole document as one fragment."""
        rows = np.arange(len(self))
        return self.fragments(rows, np.zeros_like(rows), self.lengths, threads)


@kernel
def hash_spans(
    tokens: Array, targets: Array | None, origins: Array, starts: Array, lengths: Array
) -> Array:
    """Return a hash of each span, such that a document's spans have the same sum however it is cut.

    Span i is `tokens[origins[i]:][:lengths[i]]`, and begins at token `starts[i]` of its document.
    Its hash is the sum of a hash of each token with its position and its entry in `targets`.
    """
    hashes = np.zeros(len(lengths), np.uint64)
    for span in range(len(lengths)):
        for i in range(lengths[span]):
            position = np.uint64(starts[span] + i + 1)
            value = np.uint64(tokens[origins[span] + i]) | (position << np.uint64(33))
            if targets is not None:
                value |= np.uint64(targets[origins[span] + i]) << np.uint64(32)
            # This is the SplitMix64 finalizer.
            value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            hashes[span] += value ^ (value >> np.uint64(31))
    return hashes


class Field(NamedTuple):
    """A record field, and the use for which it is stored: KEPT, CONSTRAINT, READ or VECTOR."""

    use: str
    name: str

    @property
    def column(self) -> str:
        """The name of the column that stores this field."""
        if self == ID:
            return "id"
        return f"{self.use}:{self.name}"

    def encode(self, field_values: Sequence[Any]) -> tuple[pa.Array, dict[int, str]]:
        """Encode the values as an Arrow column.

        A value that cannot be stored becomes null. The second result says why, by its row.
        """
        encode = _ENCODERS[self.use]
        cells = []
        problems = {}
        for row, value in enumerate(field_values):
            try:
                cells.append(encode(value))
            except values.FieldValueError as error:
                cells.append(None)
                problems[row] = f"The field {self.name!r} {error}"
        arrow_type = pa.large_binary() if self.use == VECTOR else ARROW_TEXT
        return strings_to_arrow(cells, arrow_type), problems

    def decode(self, column: pa.Array) -> list[Any]:
        """Decode this field's Arrow column into Python values."""
        cells = column.to_pylist()
        if self.use == VECTOR:
            return [np.frombuffer(cell or b"", np.float32) for cell in cells]
        if self == ID:
            return list(cells)
        return values.decode_values(cells)

    def infer_type(self, column: pa.Array) -> FieldType | None:
        """Return the type of the column's values, or None if it has no value at all.

        Only a kept field is worth parsing for its exact type. Any other field has the type "json".
        """
        if self.use == KEPT:
            return values.infer_type(self.decode(column))
        for part in (column[:64], column):  # the first rows nearly always settle it
            if set(part.to_pylist()) - {None, "null", "NaN"}:
                return "json"
        return None


#: The document's id.
ID = Field(READ, ID_FIELD_NAME)
#: For a document that is read from a packed folder: which folder of a blend it comes from.
SOURCE = Field(READ, "<source>")
#: For a document that is read from a packed folder: whether it was in the validation split.
WAS_HELD_OUT = Field(READ, "<held out>")
#: For a document that is read from a packed folder with repeats: how often the folder holds it.
TIMES_HELD = Field(READ, "<times held>")
#: What --repo-format and --fim make of a document (see frames.py). Most blocks lack this column.
FRAME = Field(READ, "<frame>")


def count_field_bytes(table: pa.Table) -> Array:
    """Return the bytes of kept fields, constraints and frames in each row of a block or a spans file."""
    sizes = np.zeros(len(table), np.int64)
    if len(table) == 0:
        return sizes
    for name in table.column_names:
        use = name.partition(":")[0]
        if use in (KEPT, CONSTRAINT) or name == FRAME.column:
            sizes += count_string_bytes(table[name])
    return sizes


def check_kept_field_names(names: Iterable[str]) -> None:
    """Raise an error if --keep-field names a field whose name the training samples use."""
    for name in names:
        if name in _RESERVED_NAMES:
            raise DefragError(
                f"--keep-field {name}: This field cannot be kept, because training samples use "
                "that name. Rename the field in the input."
            )


def merge_field_types(
    types_by_part: Iterable[Mapping[str, FieldType | None]],
) -> dict[str, FieldType | None]:
    """Return, for each field, the one type that holds its values in all parts of a corpus."""
    merged: dict[str, FieldType | None] = {}
    for types in types_by_part:
        for name, field_type in types.items():
            merged[name] = values.merge_types([merged.get(name), field_type])
    return merged


def read_kept_fields(table: pa.Table) -> dict[str, list[Any]]:
    """Return the values of the kept fields in some rows of a spans file, by field name."""
    return {
        name.removeprefix(KEPT_PREFIX): values.decode_values(table[name].to_pylist())
        for name in table.column_names
        if name.startswith(KEPT_PREFIX)
    }
