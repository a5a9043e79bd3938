"""Chunks as rows with the columns that TRL and Trainer read.

Headerless rows for a masked language model.

Numbered .pt files, for the AsyncDataset of Zhao et al.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.batches.layout import RowLayout, joined
from defrag.batches.masking import Masking
from defrag.documents.buffer import kept_values
from defrag.exports.part import ExportFormat, Part
from defrag.folder.manifest import source_names
from defrag.folder.shards import BATCH_TOKENS, Chunks
from defrag.read.token_files import ID_COLUMNS
from defrag.support.arrays import (
    Array,
    as_one_array,
    numbers_to_arrow,
    offsets_of,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, require
from retrievers.values import FieldType

_Types = Mapping[str, FieldType | None]  # of the kept fields


def rows_table(batch: Chunks, attention: str, fields: _Types, sources: Sequence[str] = ()) -> Any:
    """No padding. `position_ids` repeats `seq_lengths` under a name that Trainer does not strip."""
    batch = batch if batch.loads.all() else batch.take(np.flatnonzero(batch.loads))

    def lists(values: Any, offsets: Array) -> Any:
        if isinstance(values, np.ndarray):
            values = numbers_to_arrow(values.astype(np.int32))
        return pa.ListArray.from_arrays(numbers_to_arrow(offsets.astype(np.int32)), values)

    layout, rows = RowLayout.of_chunks(batch, attention), offsets_of(batch.loads)
    columns = {
        "input_ids": lists(layout.tokens[layout.real], rows),
        "labels": lists(layout.labels()[layout.real], rows),
        "position_ids": lists(layout.stops.positions()[layout.real], rows),
        "seq_lengths": lists(joined(layout.spans), offsets_of(list(map(len, layout.spans)))),
        "doc_ids": lists(as_one_array(batch.table["id"]).cast(pa.string()), batch.starts),
        "doc_lengths": lists(batch.column("length"), batch.starts),
    }
    if sources:
        own = numbers_to_arrow(batch.sources(np.arange(len(batch))))
        name = "source_name" if "source" in fields else "source"  # a kept field keeps its name
        names = strings_to_arrow(sources).cast(pa.string())
        columns |= {name: names.take(own), "corpus_idx": own}
    for name, values in kept_values(batch.table).items():
        columns[name] = lists(_typed(values, fields[name]), batch.starts)
    return pa.table(columns)


def _typed(values: list[Any], kind: FieldType | None) -> Any:
    """As an Arrow array. Lists, objects and mixed types are JSON text."""
    if kind == "json":
        values = [None if value is None else json.dumps(value) for value in values]
    elif kind == "float":
        values = [None if value is None else float(value) for value in values]
    elif kind == "string":
        values = [value and value.encode(errors="backslashreplace") for value in values]
    plain = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64()}
    return pa.array(values, plain.get(kind or "", pa.string()))


def write_tables(tables: Iterator[Any], open_writer: Callable[[Any], Any]) -> None:
    """`open_writer` is given the first table's schema."""
    with open_writer((first := next(tables)).schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write(part: Part) -> None:
    fields, sources = part.folder.manifest.get("fields", {}), source_names(part.folder.manifest)
    tables = (rows_table(batch, part.attention, fields, sources) for batch in part.batches())
    with part.open(".parquet") as file:
        write_tables(tables, partial(pq.ParquetWriter, file, compression="zstd"))


def parquet(part: Part) -> list[str]:
    part.in_one_task(_write)  # a Parquet file has one writer
    return [
        f"Rows have no padding, and seq_lengths gives {part.attention} attention.",
        "With TRL set packing=False, max_length=None and padding_free=True; with Trainer use our Collator.",
    ]


PARQUET = ExportFormat("parquet", parquet, (".parquet",), carries={"labels", "attention"})


_BATCHES_PER_FILE = 64


def masked(part: Part) -> list[str]:
    assert part.masking is not None
    if max(part.largest_id, part.masking.mask_id) > 0xFFFF:
        raise DefragError("the masked format holds uint16 ids, which this vocabulary does not fit")
    rows = max(1, BATCH_TOKENS // part.size) * _BATCHES_PER_FILE
    list(part.each(_write_masked, rows, multiple=rows))
    row = f"{ID_COLUMNS} ids, then input, target and mask of {part.size} each"
    return [f"The files have no header. A uint16 row is {row}."]


def _write_masked(piece: Part, rows: int) -> None:
    assert piece.masking is not None
    own_ids = piece.folder.manifest["settings"].get("format") == "id-rows"
    for first in range(0, len(piece), rows):
        with piece.open(f"{(piece.first + first) // rows}.npy") as file:
            for batch in replace(piece, numbers=piece.numbers[first : first + rows]).batches():
                file.write(_rows(batch, piece.masking, own_ids).astype("<u2").data)


def _rows(batch: Chunks, masking: Masking, own_ids: bool) -> Array:
    ids = batch.numbers[:, None] >> np.array([32, 16, 0]) & 0xFFFF
    if own_ids:
        for row in np.flatnonzero(batch.loads).tolist():
            ids[row] = list(map(int, batch.table["id"][int(batch.starts[row])].as_py().split("-")))
    layout = RowLayout.of_chunks(batch, "chunk").masked(masking, epochs=[0] * len(batch))
    return np.hstack([ids, layout.inputs, layout.tokens, layout.labelled])


MASKED = ExportFormat(
    "masked", masked, carries={"masking"}, numbered=r"\d+\.npy", opened_first=r"/0\.npy"
)


_FILES_PER_FOLDER = 1024
_MOST_EOS = 65


def _write_pt_batches(part: Part) -> None:
    torch = require("torch", "torch")

    def examples() -> Iterator[dict[str, Sequence[int]]]:
        for layout in part.layouts(part.attention):
            if (layout.tokens == 2).sum(axis=1).max() > _MOST_EOS:
                problem = f"AsyncDataset would skip the chunks with over {_MOST_EOS} tokens of id 2"
                raise DefragError(f"{problem}: pack shorter chunks, or choose another format")
            for ids, labels, own in zip(layout.tokens, layout.labels(), layout.spans, strict=True):
                yield {"input_ids": ids.tolist(), "labels": labels.tolist(), "fragment_lens": own}

    stream = examples()
    for number in (
        n // part.batch_size for n in range(part.first, part.first + len(part), part.batch_size)
    ):
        with part.open(f"1/{number // _FILES_PER_FOLDER:05d}/{number:08d}.pt") as file:
            torch.save(list(itertools.islice(stream, part.batch_size)), file)


def pt_batches(part: Part) -> list[str]:
    part.refuse_padding()
    list(part.each(_write_pt_batches, multiple=part.batch_size))
    return [
        f"Give AsyncDataset chunk_size={part.size}. It drops the labels and fragment_lens "
        "stored here, and finds boundaries by token id 2."
    ]


PT_BATCHES = ExportFormat(
    "pt-batches",
    pt_batches,
    carries={"attention"},
    batch_size=1024,
    numbered=r"1/[^/]+/\d{8}\.pt",
    opened_first=r"/0{8}\.pt",
)
