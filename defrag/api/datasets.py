"""Packing for Hugging Face `datasets`: a whole data set, or one batch of its `map`."""

import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
import pyarrow as pa

from defrag.api.pack import pack
from defrag.batches.layout import default_attention
from defrag.documents.buffer import KEPT, Field
from defrag.exports.rows import rows_table, write_tables
from defrag.folder.lineage import twin_of
from defrag.folder.manifest import source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.report import most_fragments
from defrag.options import (
    ATTENTION,
    Attention,
    Need,
    PackOptions,
    Settings,
    StrPath,
    TokenizeOptions,
    described,
)
from defrag.packed_folder import stored
from defrag.plan.planner import Packer
from defrag.plan.spans import joined
from defrag.read.records import Rows, is_among, refuse_absent
from defrag.read.spool import record_rows
from defrag.run.gathering import gather
from defrag.run.inheriting import Heritage
from defrag.run.job import Setup
from defrag.support.errors import DefragError, checked, log, require
from defrag.support.files import atomic, digest_of
from defrag.tokenize.load import TokenizerSource, load_tokenizer
from defrag.tokenize.tokenizer import Tokenizer
from retrievers import values
from retrievers.values import FieldType

if TYPE_CHECKING:
    import datasets

_TYPES: dict[FieldType, Any] = {
    "bool": pa.types.is_boolean,
    "int": pa.types.is_integer,
    "float": pa.types.is_floating,
    "json": pa.types.is_nested,
}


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
        one = partial(pack_dataset, tokenizer=tokenizer, chunk_size=chunk_size, attention=attention)
        places = {name: output and Path(output, str(name)) for name in dataset}
        splits = {name: one(dataset[name], output=places[name], **options) for name in dataset}
        return library.DatasetDict(splits)
    if options.get("pad_id") is not None and not output:
        raise DefragError("pad_id has no effect without an `output`: rows have no padding")
    cache = Path(library.config.HF_DATASETS_CACHE, "defrag")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        place = Path(output or Path(scratch, "packed"))
        folder = stored(pack(dataset, place, tokenizer=tokenizer, chunk_size=chunk_size, **options))
        rows = _as_dataset(folder, attention, cache)
        if not (twin := twin_of(folder)):
            return rows
        return library.DatasetDict(train=rows, validation=_as_dataset(twin, attention, cache))


def _as_dataset(folder: StoredFolder, attention: Attention | None, cache: Path) -> Any:
    from defrag.api.packed_rows import PackedRows

    ledger = folder.manifest["ledger"]
    if any(lost := (ledger["records_set_aside"], ledger["tokens_left_out"])):
        log.warning("records set aside: %s; tokens left out: %s; `output` keeps the details", *lost)
    attention = attention or default_attention(folder.layout["has_targets"])
    path = cache / f"{digest_of([folder.manifest['files'], attention])}.arrow"
    batches = (b for shard in folder.shards() for b in shard.batches(np.arange(len(shard))))
    fields, sources = folder.manifest["fields"], source_names(folder.manifest)
    tables = (rows_table(batch, attention, fields, sources) for batch in batches)
    with atomic(path) as file:
        write_tables(tables, partial(pa.ipc.new_stream, file))
    rows = PackedRows.from_file(str(path))
    rows.is_parted = attention != "chunk" and most_fragments(folder.manifest["report"]) > 1
    return rows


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
    settings.refuse(Need.READING | Need.PATHS | Need.ANY_FILES | Need.PADDING, "in pack_batch")
    columns = batch.to_pydict() if isinstance(batch, pa.Table) else {n: batch[n] for n in batch}
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    key = tokenizer if isinstance(tokenizer, str | Path) else id(tokenizer)
    own = repr([settings.options.get(name) for name in TokenizeOptions.__annotations__])
    packer, loaded = Packer(settings), _loaded(_Asked((key, own), tokenizer, settings.options))
    setup = Setup(packer, loaded, Heritage(settings))
    refuse_absent(name for name in setup.tokenizing.required if not is_among(name, columns))
    store, buffer = setup.tokenizing.in_memory([record_rows(records, 1, from_table=True)], None)
    plan = packer.plan_all(buffer, 1) if len(buffer) else joined([])
    plan["doc"], found = buffer.docs[plan["doc"]], store.block(0).summary["fields"]
    kept = {name: found[Field(KEPT, name).column] for name in settings.options["keep_field"]}
    types = {name: values.common_type([kept[name], _declared_type(batch, name)]) for name in kept}
    chunks = gather(setup, store, plan)
    table = rows_table(chunks, attention or default_attention(buffer.targets is not None), types)
    return {name: _Column(table[name]) for name in table.column_names}


class _Column(list[Any]):
    """A list that tells Arrow its type, which `map` would else guess from the first batch's values."""

    def __init__(self, column: Any) -> None:
        super().__init__(column.to_pylist())
        self._type = column.type

    def __arrow_array__(self, type: Any = None) -> Any:
        if self._type != pa.list_(pa.string()):
            return pa.array(list(self), type or self._type)
        # `map` keeps the type of the input's column if the first batch can be cast to it, as nulls
        # always can. It casts the whole buffer, so text beyond the last row makes it take ours.
        return pa.array([*self, ["text"]], type or self._type)[:-1]


def _declared_type(batch: Any, name: str) -> FieldType | None:
    """That of the data set's column, which also holds where this batch has only nulls."""
    table = getattr(batch, "pa_table", batch)
    column = Rows(table, "", [], 0, 0).arrow_column(name) if isinstance(table, pa.Table) else None
    if column is None:
        return None
    return next((kind for kind, matches in _TYPES.items() if matches(column.type)), None)


@dataclass(frozen=True)
class _Asked:
    """It holds the source, so that no other object can take its id while this is cached."""

    key: object
    source: TokenizerSource = field(compare=False)
    options: TokenizeOptions = field(compare=False)


@lru_cache(maxsize=4)
def _loaded(asked: _Asked) -> Tokenizer:
    return load_tokenizer(asked.source, asked.options)
