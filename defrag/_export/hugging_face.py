"""Chunks as rows of a Hugging Face dataset, with the columns that TRL and Trainer read."""

import itertools
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .. import _arrow
from .._arrays import Array, offsets_of
from .._errors import require
from .._files import atomic, digest_of
from .._folder import attention as spans
from .._run.pack import pack
from .._settings import checked
from .batches import Batch, all_batches

log = logging.getLogger("defrag")


def rows_table(batch: Batch, attention: str) -> Any:
    """No padding. `position_ids` repeats `seq_lengths` under a name that Trainer does not strip."""

    def lists(values: Any, offsets: Array) -> Any:
        values = (
            _arrow.from_numbers(values.astype(np.int32))
            if isinstance(values, np.ndarray)
            else values
        )
        return pa.ListArray.from_arrays(_arrow.from_numbers(offsets.astype(np.int32)), values)

    (lengths, by_chunk), rows = batch.attention(attention), offsets_of(batch.loads)
    return pa.table(
        {
            "input_ids": lists(batch.chunks[batch.real], rows),
            "labels": lists(batch.labels(lengths), rows),
            "position_ids": lists(spans.positions(lengths), rows),
            "seq_lengths": lists(lengths, by_chunk),
            "doc_ids": lists(_arrow.whole(batch.table["id"]).cast(pa.string()), batch.starts),
        }
    )


def pack_dataset(
    dataset: Any,
    *,
    tokenizer: Any,
    chunk_size: int,
    attention: str | None = None,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Pack a `datasets.Dataset` or `IterableDataset`, and give a `Dataset` of chunks.

    `attention` is "group", "chunk" or "document"; `options` are as for `pack`. `output` keeps the
    packed folder too. The result is a file in the `datasets` cache.
    """
    datasets = require("datasets", "torch")
    checked("attention", attention or "group", kind=str, choices=spans.ATTENTION)
    cache = Path(datasets.config.HF_DATASETS_CACHE, "defrag")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        folder = pack(
            dataset, output or scratch, tokenizer=tokenizer, chunk_size=chunk_size, **options
        )
        ledger = folder.report()["ledger"]
        if ledger["records_set_aside"] or ledger["tokens_left_out"]:
            log.warning(
                "records set aside: %s; tokens left out: %s; `output` keeps the details",
                ledger["records_set_aside"],
                ledger["tokens_left_out"],
            )
        attention = attention or spans.default_attention(folder._manifest["has_targets"])
        path = cache / f"{digest_of([folder._manifest['files'], attention])}.arrow"
        tables = (rows_table(batch, attention) for batch in all_batches(folder))
        with (
            atomic(path) as file,
            pa.ipc.new_stream(file, (first := next(tables)).schema) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)
    return datasets.Dataset.from_file(str(path))
