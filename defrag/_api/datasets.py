"""Packing for Hugging Face `datasets`: a whole data set, or one batch of its `map`."""

import json
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
import pyarrow as pa

from .._documents.buffer import Buffer
from .._documents.kept import PREFIX, refuse_taken, type_of
from .._export.formats.parquet import rows_table, write_rows
from .._folder.chunks import Chunks
from .._folder.manifest import validation_folder
from .._folder.reader import StoredFolder
from .._folder.shards import span_table
from .._options.described import described
from .._options.options import ATTENTION, Attention, PackOptions, StrPath, TokenizeOptions
from .._options.settings import Settings
from .._plan.packer import Packer
from .._plan.plan import chunk_count, joined
from .._read.columns import refuse_absent
from .._read.spool import record_rows
from .._serve.attention import default_attention
from .._support import arrow
from .._support.arrays import Array, offsets_of
from .._support.errors import DefragError, checked, log, require
from .._support.files import atomic, digest_of
from .._tokenize.load import TokenizerSource, load_tokenizer
from .._tokenize.tokenizer import Tokenizer
from .._tokenize.tokenizing import Tokenizing
from .folder import stored
from .pack import pack

if TYPE_CHECKING:
    import datasets


class DatasetOptions(PackOptions, total=False):
    overwrite: Annotated[bool, "Replace an existing output."]
    workers: Annotated[int | None, "Cores to use. By default all."]
    executor: Annotated[Executor | None, "Runs the tasks."]
    scheduler: Annotated[str | None, "The address of a Dask cluster that runs them."]
    progress: Annotated[bool, "Show progress on a terminal."]


@described
def pack_dataset(
    dataset: "datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict",
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    attention: Attention | None = None,
    output: StrPath | None = None,
    **options: Unpack[DatasetOptions],
) -> "datasets.Dataset | datasets.DatasetDict":
    """Pack a `dataset` as `pack` does, and give one of chunks, which lies in the `datasets` cache.

    Args:
        tokenizer, chunk_size: As for `pack`.
        attention: What a token sees. By default "group", or "document" for fine-tuning data.
        output: A place to keep the packed folder too.

    A DatasetDict gives one of the same splits, each packed alone, and kept in a folder of its name.
    With `validation`, a single data set gives a DatasetDict of "train" and "validation".
    """
    library = require("datasets", "torch")
    checked("attention", attention or "group", kind=str, choices=ATTENTION)
    if isinstance(dataset, Mapping):
        if options.get("validation"):
            raise DefragError("validation holds out a part of one split: pass that split alone")
        how: Any = {
            "tokenizer": tokenizer,
            "chunk_size": chunk_size,
            "attention": attention,
            **options,
        }
        places = {name: output and Path(output, str(name)) for name in dataset}
        return library.DatasetDict(
            {n: pack_dataset(dataset[n], output=p, **how) for n, p in places.items()}
        )
    cache = Path(library.config.HF_DATASETS_CACHE, "defrag")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        place = Path(output or Path(scratch, "packed"))
        folder = stored(pack(dataset, place, tokenizer=tokenizer, chunk_size=chunk_size, **options))
        rows = _as_dataset(folder, attention, cache)
        if "split" not in folder.manifest:
            return rows
        held_out = _as_dataset(stored(validation_folder(place)), attention, cache)
    return library.DatasetDict(train=rows, validation=held_out)


def _as_dataset(
    folder: StoredFolder, attention: Attention | None, cache: Path
) -> "datasets.Dataset":
    ledger = folder.manifest["ledger"]
    if any(lost := (ledger["records_set_aside"], ledger["tokens_left_out"])):
        log.warning("records set aside: %s; tokens left out: %s; `output` keeps the details", *lost)
    attention = attention or default_attention(folder.layout["has_targets"])
    path = cache / f"{digest_of([folder.manifest['files'], attention])}.arrow"
    batches = (b for shard in folder.shards() for b in shard.batches(np.arange(len(shard))))
    with atomic(path) as file:
        write_rows(batches, attention, folder.manifest["fields"], partial(pa.ipc.new_stream, file))
    return require("datasets", "torch").Dataset.from_file(str(path))


@described
def pack_batch(
    batch: Mapping[str, Any],
    *,
    tokenizer: TokenizerSource,
    chunk_size: int,
    attention: Attention | None = None,
    **options: Unpack[PackOptions],
) -> dict[str, list[Any]]:
    """For `dataset.map(pack_batch, batched=True, remove_columns=..., fn_kwargs=...)`.

    It gives the rows of `pack_dataset`, and every token of the `batch`, whose documents meet only
    one another. `tokenizer`, `chunk_size` and `attention` are as there.
    """
    settings = Settings.of(chunk_size, options)
    checked("attention", attention or "group", kind=str, choices=ATTENTION)
    settings.refuse_those_of_pack("pack_batch")
    refuse_taken(kept := settings.write["keep_field"])
    columns = (
        batch.to_pydict() if isinstance(batch, pa.Table) else {name: batch[name] for name in batch}
    )
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    packer = Packer.of(settings)
    loaded = _loaded(_Asked(_identity(tokenizer), tokenizer, settings.tokenize))
    fields = [*packer.fields, *kept, *filter(None, [settings.tokenize["id_field"]])]
    known = {str(name).lower() for name in columns}
    refuse_absent(
        name for name in fields if not {name.lower(), name.lower().partition(".")[0]} & known
    )
    tokenizing = Tokenizing(loaded, settings.tokenize, settings.chunk_size, fields, packer.cuts)
    buffer, ids = tokenizing.in_memory([record_rows(records, 1, from_table=True)], None)
    plan = packer.plan_all(buffer, 1) if len(buffer) else joined([])
    values = {name: [buffer.metadata[name][doc] for doc in plan["doc"]] for name in kept}
    chunks = _in_memory(plan, buffer, settings.chunk_size, ids, values)
    types = {name: type_of(own) for name, own in values.items()}
    attention = attention or default_attention(buffer.targets is not None)
    return dict(rows_table(chunks, attention, types).to_pydict())


@dataclass(frozen=True)
class _Asked:
    """It holds the source, so that no other object can take its id while this is cached."""

    key: object
    source: TokenizerSource = field(compare=False)
    options: TokenizeOptions = field(hash=False)


def _identity(source: TokenizerSource) -> object:
    return source if isinstance(source, str | Path) else id(source)


@lru_cache(maxsize=4)
def _loaded(asked: _Asked) -> Tokenizer:
    return load_tokenizer(asked.source, asked.options)


def _in_memory(
    plan: Array, buffer: Buffer, size: int, ids: list[str | None], fields: Mapping[str, list[Any]]
) -> Chunks:
    count, texts = chunk_count(plan), {"id": [ids[doc] for doc in plan["doc"]]}
    texts |= {
        PREFIX + n: [json.dumps(v, default=np.ndarray.tolist) for v in own]
        for n, own in fields.items()
    }
    table = span_table(plan, **{name: arrow.from_strings(own) for name, own in texts.items()})
    starts = offsets_of(np.bincount(plan["chunk"]))
    chunks = Chunks(np.zeros((count, size), np.uint32), None, table, starts, np.arange(count))
    if not count:
        return chunks
    spans = plan["doc"], plan["start"], plan["length"]
    chunks.tokens[chunks.real] = buffer.gather(*spans)
    if buffer.targets is None:
        return chunks
    targets = chunks.padded(replace(buffer, arrays=buffer.targets).gather(*spans), 0)
    return replace(chunks, target_bits=np.packbits(targets, axis=1))
