"""Write the export formats that have one row, with several columns, for each chunk.

- "parquet" has the columns that TRL and Trainer read. `pack_dataset` builds its rows here too.
- "masked" has rows of inputs and targets for a masked language model, in files without a header.
- "pt-batches" has numbered .pt files, for the AsyncDataset of Zhao et al.

A format's `write_` function returns notes on how to train on its files.
"""

import itertools
import json
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.batches.layout import RowLayout, flatten_lengths
from defrag.batches.masking import Masking
from defrag.documents.buffer import KEPT, Field, merge_field_types, read_kept_fields
from defrag.exports.part import ExportPart
from defrag.folder.manifest import list_source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import BATCH_TOKENS, Chunks
from defrag.read.token_files import ID_COLUMNS
from defrag.support.arrays import (
    Array,
    as_one_array,
    get_text_column,
    lengths_to_offsets,
    numbers_to_arrow,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, import_extra
from retrievers.values import FieldType, decode_values

_UINT16_MAX = 0xFFFF
#: A file of the masked format holds this many batches of BATCH_TOKENS tokens.
_BATCHES_PER_MASKED_FILE = 64

_PT_FILES_PER_FOLDER = 1024
#: AsyncDataset takes this id for the EOS, and skips a chunk that has more than so many of them.
_ASYNC_DATASET_EOS_ID = 2
_ASYNC_DATASET_MAX_EOS_COUNT = 65


# Parquet


def write_parquet(part: ExportPart) -> list[str]:
    """Write PATH.parquet, with the rows that `build_rows_table` makes."""
    part.run_in_one_task(_write_parquet_file)  # a Parquet file can have only one writer
    return [
        f"The rows have no padding, and the column seq_lengths gives {part.attention} attention.",
        "With TRL, set packing=False, max_length=None and padding_free=True. With Trainer, pass "
        "data_collator=defrag.training.Collator().",
    ]


def _write_parquet_file(part: ExportPart) -> None:
    source_names = list_source_names(part.folder.manifest)
    tables = (
        build_rows_table(batch, part.attention, part.field_types, source_names)
        for batch in part.iter_batches()
    )
    with part.create_file(".parquet") as file:
        write_tables(tables, partial(pq.ParquetWriter, file, compression="zstd"))


def choose_column_types(folders: Sequence[StoredFolder]) -> dict[str, FieldType | None]:
    """Return a type for each kept field that holds its values in all these folders exactly."""
    field_types = merge_field_types(folder.manifest.get("fields", {}) for folder in folders)
    if "float" in field_types.values():
        for folder in folders:
            for shard in folder.shards():
                field_types = widen_inexact_types(field_types, shard.table)
    return field_types


def widen_inexact_types(
    field_types: Mapping[str, FieldType | None], spans: pa.Table
) -> dict[str, FieldType | None]:
    """Return the types, with "json" for each field of floats in which these spans have a huge integer.

    A field of integers and floats has the type "float", but a float would round such an integer.
    """
    widened = dict(field_types)
    for name, field_type in field_types.items():
        if field_type == "float":
            texts = get_text_column(spans, Field(KEPT, name).column).to_pylist()
            if any(map(_is_rounded_by_float, decode_values(texts))):
                widened[name] = "json"
    return widened


def _is_rounded_by_float(value: Any) -> bool:
    return isinstance(value, int) and float(value) != value


def write_tables(tables: Iterator[pa.Table], open_writer: Callable[[pa.Schema], Any]) -> None:
    """Write one or more tables to the Arrow writer that `open_writer` makes for their schema."""
    first_table = next(tables)
    with open_writer(first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table)


def build_rows_table(
    chunks: Chunks,
    attention: str,
    field_types: Mapping[str, FieldType | None],
    source_names: Sequence[str] = (),
) -> pa.Table:
    """Return a table with a row, without padding, for each chunk that is not empty.

    The column `position_ids` says what `seq_lengths` does, under a name that Trainer does not strip.

    Args:
        field_types: The type of each kept field. Its column has a list with a value for each span.
        source_names: For a blend, the names of its sources.
    """
    chunks, layout = lay_out_nonempty(chunks, attention)
    token_offsets = lengths_to_offsets(chunks.token_counts)
    attention_span_offsets = lengths_to_offsets([len(row) for row in layout.spans])
    columns = {
        "input_ids": split_numbers(layout.tokens[layout.is_text], token_offsets),
        "labels": split_numbers(layout.labels()[layout.is_text], token_offsets),
        "position_ids": split_numbers(layout.boundaries.positions()[layout.is_text], token_offsets),
        "seq_lengths": split_numbers(flatten_lengths(layout.spans), attention_span_offsets),
        "doc_ids": _split_values(as_one_array(chunks.table["id"]).cast(pa.string()), chunks.starts),
        "doc_lengths": split_numbers(chunks.column("length"), chunks.starts),
    }
    if source_names:
        sources = numbers_to_arrow(chunks.sources(np.arange(len(chunks))))
        # A kept field that is called "source" keeps that name.
        name_column = "source_name" if "source" in field_types else "source"
        columns[name_column] = strings_to_arrow(source_names).cast(pa.string()).take(sources)
        columns["corpus_idx"] = sources
    for name, values in read_kept_fields(chunks.table).items():
        columns[name] = _split_values(_field_to_arrow(values, field_types[name]), chunks.starts)
    return pa.table(columns)


def lay_out_nonempty(chunks: Chunks, attention: str) -> tuple[Chunks, RowLayout]:
    """Return the chunks that `remove` has not emptied, and their layout under `attention`."""
    if not chunks.token_counts.all():
        chunks = chunks.take(np.flatnonzero(chunks.token_counts))
    return chunks, RowLayout.from_chunks(chunks, attention)


def split_numbers(values: Array, offsets: Array) -> pa.ListArray:
    """Return what `_split_values` does, for numpy integers, which become int32."""
    return _split_values(numbers_to_arrow(values.astype(np.int32)), offsets)


def _split_values(values: pa.Array, offsets: Array) -> pa.ListArray:
    """Return a column of lists, of which list i is `values[offsets[i] : offsets[i + 1]]`."""
    return pa.ListArray.from_arrays(numbers_to_arrow(offsets.astype(np.int32)), values)


def _field_to_arrow(values: list[Any], field_type: FieldType | None) -> pa.Array:
    """Return a kept field's values as an Arrow array. Lists, objects and mixed types become JSON."""
    if field_type == "bool":
        return pa.array(values, pa.bool_())
    if field_type == "int":
        return pa.array(values, pa.int64())
    if field_type == "float":
        return pa.array(_convert_present(values, float), pa.float64())
    if field_type == "json":
        values = _convert_present(values, json.dumps)
    elif field_type == "string":
        # Half of a surrogate pair, which UTF-8 cannot hold, is written as an escape.
        values = _convert_present(values, lambda text: text.encode(errors="backslashreplace"))
    return pa.array(values, pa.string())


def _convert_present(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Apply `convert` to every value that is not None."""
    return [None if value is None else convert(value) for value in values]


# Rows for a masked language model


def write_masked(part: ExportPart) -> list[str]:
    """Write PATH/0.npy and so on, with the uint16 rows that `_build_masked_rows` makes."""
    assert part.masking is not None
    if max(part.largest_id, part.masking.mask_id) > _UINT16_MAX:
        raise DefragError(
            "The masked format stores token ids as uint16, which this vocabulary does not fit. "
            "Use another format, or mask during training with Collator(masking=...)."
        )
    rows_per_file = max(1, BATCH_TOKENS // part.chunk_size) * _BATCHES_PER_MASKED_FILE
    list(part.map_pieces(_write_masked_piece, rows_per_file, multiple_of=rows_per_file))
    return [
        f"The files have no header, and hold rows of uint16 values. A row has {ID_COLUMNS} ids, "
        f"and then the input, the target and the mask, with {part.chunk_size} values each."
    ]


def _write_masked_piece(piece: ExportPart, rows_per_file: int) -> None:
    assert piece.masking is not None
    has_row_ids = piece.folder.manifest["settings"].get("format") == "id-rows"
    for start in range(0, len(piece), rows_per_file):
        file_number = (piece.first_row + start) // rows_per_file
        of_file = replace(piece, chunk_numbers=piece.chunk_numbers[start : start + rows_per_file])
        with piece.create_file(f"{file_number}.npy") as file:
            for batch in of_file.iter_batches():
                file.write(_build_masked_rows(batch, piece.masking, has_row_ids=has_row_ids).data)


def _build_masked_rows(chunks: Chunks, masking: Masking, *, has_row_ids: bool) -> Array:
    """Return a row for each chunk: three ids, the masked tokens, the original tokens, and the mask.

    The ids are the chunk's number in three 16-bit parts. With `has_row_ids`, the input was in the
    "id-rows" format, and they are the ids of the input row that the chunk starts with.
    """
    ids = (chunks.numbers[:, None] >> np.array([32, 16, 0])) & _UINT16_MAX
    if has_row_ids:
        for row in np.flatnonzero(chunks.token_counts).tolist():
            first_span = int(chunks.starts[row])
            record_id = chunks.table["id"][first_span].as_py()  # such as "7-0-12"
            ids[row] = [int(number) for number in record_id.split("-")]
    layout = RowLayout.from_chunks(chunks, "chunk").with_masking(masking, epochs=[0] * len(chunks))
    return np.hstack([ids, layout.inputs, layout.tokens, layout.is_labelled]).astype("<u2")


# Batches in .pt files


def write_pt_batches(part: ExportPart) -> list[str]:
    """Write PATH/1/00000/00000000.pt and so on. Each file is a list with a dict for each chunk."""
    part.check_no_padding()
    list(part.map_pieces(_write_pt_piece, multiple_of=part.batch_size))
    return [
        f"Give AsyncDataset chunk_size={part.chunk_size}. It ignores the labels and fragment_lens "
        "in these files, and finds the boundaries between documents by token id 2."
    ]


class _PlainPickler:
    """A pickler for `torch.save` that does not ask torch, for each integer, whether it is a tensor."""

    def __init__(self, file: Any, protocol: int) -> None:
        self.dump = partial(pickle.dump, file=file, protocol=protocol)


_PLAIN_PICKLE = SimpleNamespace(__name__="pickle", Pickler=_PlainPickler)


def _write_pt_piece(piece: ExportPart) -> None:
    torch = import_extra("torch", "torch")
    examples = _iter_pt_examples(piece)
    for first_row in range(piece.first_row, piece.first_row + len(piece), piece.batch_size):
        file_number = first_row // piece.batch_size
        folder_number = file_number // _PT_FILES_PER_FOLDER
        with piece.create_file(f"1/{folder_number:05d}/{file_number:08d}.pt") as file:
            torch.save(list(itertools.islice(examples, piece.batch_size)), file, _PLAIN_PICKLE)


def _iter_pt_examples(piece: ExportPart) -> Iterator[dict[str, Sequence[int]]]:
    """Yield each chunk as AsyncDataset reads it, or raise DefragError for one that it would skip."""
    for layout in piece.iter_layouts(piece.attention):
        eos_counts = (layout.tokens == _ASYNC_DATASET_EOS_ID).sum(axis=1)
        if eos_counts.max() > _ASYNC_DATASET_MAX_EOS_COUNT:
            raise DefragError(
                "AsyncDataset would skip the chunks that have more than "
                f"{_ASYNC_DATASET_MAX_EOS_COUNT} tokens with id {_ASYNC_DATASET_EOS_ID}, which it "
                "takes for the EOS. Pack shorter chunks, or choose another format."
            )
        for ids, labels, lengths in zip(layout.tokens, layout.labels(), layout.spans, strict=True):
            yield {"input_ids": ids.tolist(), "labels": labels.tolist(), "fragment_lens": lengths}
