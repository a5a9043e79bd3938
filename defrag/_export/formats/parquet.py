"""Chunks as rows with the columns that TRL and Trainer read."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from retrievers._shared.values import FieldType

from ..._documents.fields import kept_values
from ..._folder.manifest import source_names
from ..._folder.shards import Chunks
from ..._serve.layout import RowLayout, joined
from ..._support import arrow
from ..._support.arrays import Array, offsets_of
from ..part import ExportFormat, Part

_Types = Mapping[str, FieldType | None]  # of the kept fields


def rows_table(batch: Chunks, attention: str, fields: _Types, sources: Sequence[str] = ()) -> Any:
    """No padding. `position_ids` repeats `seq_lengths` under a name that Trainer does not strip."""
    batch = batch if batch.loads.all() else batch.take(np.flatnonzero(batch.loads))

    def lists(values: Any, offsets: Array) -> Any:
        if isinstance(values, np.ndarray):
            values = arrow.from_numbers(values.astype(np.int32))
        return pa.ListArray.from_arrays(arrow.from_numbers(offsets.astype(np.int32)), values)

    layout, rows = RowLayout.of_chunks(batch, attention), offsets_of(batch.loads)
    columns = {
        "input_ids": lists(layout.tokens[layout.real], rows),
        "labels": lists(layout.labels()[layout.real], rows),
        "position_ids": lists(layout.stops.positions()[layout.real], rows),
        "seq_lengths": lists(joined(layout.spans), offsets_of(list(map(len, layout.spans)))),
        "doc_ids": lists(arrow.whole(batch.table["id"]).cast(pa.string()), batch.starts),
        "doc_lengths": lists(batch.column("length"), batch.starts),
    }
    if sources:
        own = arrow.from_numbers(batch.sources(np.arange(len(batch))))
        name = "source_name" if "source" in fields else "source"  # a kept field keeps its name
        names = arrow.from_strings(sources).cast(pa.string())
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
