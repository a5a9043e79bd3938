"""This module has the entry points for users of Hugging Face's `datasets` and `transformers`.

`pack_dataset` packs a whole data set, and `pack_batch` packs one batch of its `map`. `check_isolation`
checks that a model keeps packed documents apart. Importing this module loads neither `datasets` nor
torch: each function imports what it needs when it is called.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
import pyarrow as pa

from defrag.api.pack import pack
from defrag.documents.buffer import KEPT, Field
from defrag.exports.rows import (
    build_rows_table,
    choose_column_types,
    widen_inexact_types,
    write_tables,
)
from defrag.folder.lineage import find_own_validation_folder
from defrag.folder.manifest import list_source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import default_attention, get_folder_attention
from defrag.folder.write import gather_chunks
from defrag.inheritance import RunSettings
from defrag.options import (
    ATTENTION,
    Attention,
    BatchOptions,
    DatasetPackOptions,
    Need,
    StrPath,
    TokenizeOptions,
)
from defrag.packed_folder import open_complete_folder
from defrag.pipeline import build_components
from defrag.plan.planner import Packer
from defrag.plan.spans import join_plans
from defrag.read.records import RecordBlock, check_no_absent_fields, is_field_among
from defrag.read.spool import make_block_from_items
from defrag.settings import Settings, document_options_and_result
from defrag.support.errors import DefragError, check_value, import_extra, log
from defrag.support.files import compute_digest, open_atomic
from defrag.tokenize.tokenizer import Tokenizer, TokenizerSource, load_tokenizer
from retrievers import values
from retrievers.values import FieldType

if TYPE_CHECKING:
    import datasets
    import torch

# Each type of kept field, with the test that recognises an Arrow column of that type.
_ARROW_TYPE_TESTS: dict[FieldType, Callable[[Any], bool]] = {
    "bool": pa.types.is_boolean,
    "int": pa.types.is_integer,
    "float": pa.types.is_floating,
    "json": pa.types.is_nested,
}


class DatasetOptions(DatasetPackOptions, total=False):
    """The keyword options of `pack_dataset`. They mean the same as those of `pack`."""

    overwrite: Annotated[bool, "Replace the output folder if it already exists."]
    workers: Annotated[int | None, "Use this many cores. By default, all of them are used."]
    executor: Annotated[
        Executor | None, "Run the packing tasks on this `concurrent.futures` executor."
    ]
    scheduler: Annotated[str | None, "Run the tasks on the Dask or Ray cluster at this address."]
    progress: Annotated[bool, "Show progress bars when running in a terminal."]


@document_options_and_result
def pack_dataset(
    dataset: "datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict",
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    attention: Attention | None = None,
    output: StrPath | None = None,
    **options: Unpack[DatasetOptions],
) -> "datasets.Dataset | datasets.DatasetDict":
    """Pack a Hugging Face data set as `pack` does, and return a data set with a row for each chunk.

    The result is stored in the `datasets` cache. With the option `validation`, it is a DatasetDict
    with the splits "train" and "validation".

    Args:
        dataset: The records to pack. A DatasetDict gives a DatasetDict with the same splits. Each
            split is packed separately, and is kept in a folder of its name under `output`.
        tokenizer: The tokenizer's name or path, or the tokenizer itself.
        chunk_size: The maximum number of tokens in a row. Rows have no padding.
        attention: What a token attends to: its whole "chunk", its "group" of related documents, or
            only its own "document". The default is "group" for plain text, and "document" for
            fine-tuning examples.
        output: Also keep the packed folder, at this path.
    """
    library = import_extra("datasets", "torch")
    check_value("attention", attention or "group", kind=str, choices=ATTENTION)
    if isinstance(dataset, Mapping):
        if options.get("validation"):
            raise DefragError(
                "The option `validation` holds out a part of one split, but the data set has "
                'several splits. Pass only the split to divide, such as dataset["train"].'
            )
        splits = library.DatasetDict()
        for name, split in dataset.items():
            splits[name] = pack_dataset(
                split,
                tokenizer=tokenizer,
                chunk_size=chunk_size,
                attention=attention,
                output=Path(output, str(name)) if output else None,
                **options,
            )
        return splits

    if options.get("pad_id") is not None and not output:
        raise DefragError(
            "The option pad_id has no effect without an `output`, because the rows have no "
            "padding. Leave it out."
        )
    cache_folder = Path(library.config.HF_DATASETS_CACHE, "defrag")
    cache_folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder) as scratch:
        path = Path(output or Path(scratch, "packed"))
        folder = open_complete_folder(
            pack(dataset, path, tokenizer=tokenizer, chunk_size=chunk_size, **options)
        )
        folders = {"train": folder}
        validation_folder = find_own_validation_folder(folder)
        if validation_folder is not None:
            folders["validation"] = validation_folder
        field_types = choose_column_types(list(folders.values()))
        rows = {
            name: _convert_to_dataset(split, attention, field_types, cache_folder)
            for name, split in folders.items()
        }
        return rows["train"] if len(rows) == 1 else library.DatasetDict(rows)


@document_options_and_result
def pack_batch(
    batch: Mapping[str, Any],
    *,
    tokenizer: TokenizerSource,
    chunk_size: int,
    attention: Attention | None = None,
    **options: Unpack[BatchOptions],
) -> dict[str, list[Any]]:
    """Pack one batch of a data set in memory, and return the columns that `pack_dataset` would give.

    Use it as `dataset.map(pack_batch, batched=True, remove_columns=..., fn_kwargs=...)`. No token is
    lost, but a document can only share a chunk with other documents of the same batch.

    Args:
        batch: The records, as a mapping from each column's name to its values, or as an Arrow table.
        tokenizer: The tokenizer's name or path, or the tokenizer itself.
        chunk_size: The maximum number of tokens in a row. Rows have no padding.
        attention: What a token attends to: its whole "chunk", its "group" of related documents, or
            only its own "document". The default is "group" for plain text, and "document" for
            fine-tuning examples.
    """
    settings = Settings.from_options(chunk_size, options)
    check_value("attention", attention or "group", kind=str, choices=ATTENTION)
    settings.reject_whole_corpus_options("pack_batch")
    settings.reject_options_that_need(
        Need.READING | Need.PATHS | Need.ANY_FILES | Need.PADDING, "in pack_batch"
    )
    columns = _read_columns(batch)
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    packer = Packer(settings)
    parts = build_components(
        RunSettings(settings), packer, _load_tokenizer_once(tokenizer, settings)
    )
    check_no_absent_fields(
        name for name in parts.block_tokenizer.required_fields if not is_field_among(name, columns)
    )
    store, buffer = parts.block_tokenizer.tokenize_in_memory(
        [make_block_from_items(records, 1, from_table=True)], None
    )
    plan = packer.plan_all(buffer, 1) if len(buffer) > 0 else join_plans([])
    plan["doc"] = buffer.docs[plan["doc"]]  # Rows of the buffer become documents of the store.

    observed_types = store.block(0).summary["fields"]
    field_types = {}
    for name in settings.options["keep_field"]:
        observed_type = observed_types[Field(KEPT, name).column]
        field_types[name] = values.merge_types([observed_type, _find_declared_type(batch, name)])
    attention = attention or default_attention(bool(buffer.is_example.all()))
    chunks = gather_chunks(store, plan, parts.chunk_format)
    if buffer.has_text_beside_examples:
        chunks.separate_examples()
    table = build_rows_table(chunks, attention, widen_inexact_types(field_types, chunks.table))
    return {name: _TypedColumn(table[name]) for name in table.column_names}


def check_isolation(
    model: "torch.nn.Module",
    collator: Callable[[list[Any]], Any] | None = None,
    batch_size: int = 2,
    *,
    mask: bool = False,
    chunk_size: int | None = None,
) -> None:
    """Check that a model keeps the attention spans of packed batches apart, or raise DefragError.

    An attention span is a run of tokens that may attend to each other, such as a group of related
    documents. The check collates a batch of short random chunks, and requires each span to have the
    same logits in that batch as it has alone. Call it before your own training loop. With Trainer or
    TRL, defrag runs such a check by itself.

    Args:
        model: A transformers causal language model, on the device on which it will be trained.
        collator: The collate function that training will use. The default is `Collator()`.
        batch_size: The number of chunks in the batch. Some attention kernels keep spans apart in a
            batch of one row, but not in a batch of several.
        mask: If no `collator` is given, check `Collator(form="mask")` instead of the default.
        chunk_size: The length of the chunks that you will train on. The check fails if a 4D mask
            would switch off a sliding window that is shorter than this. The default is the longest
            sequence that the model takes.
    """
    from defrag.training.isolation import check_model_isolates

    check_model_isolates(model, collator, batch_size, use_mask=mask, chunk_size=chunk_size)


# The data set that `pack_dataset` returns


def _convert_to_dataset(
    folder: StoredFolder,
    attention: Attention | None,
    field_types: Mapping[str, FieldType | None],
    cache_folder: Path,
) -> "datasets.Dataset":
    """Write a packed folder's chunks to an Arrow file in `cache_folder`, and open that as a data set."""
    ledger = folder.manifest["ledger"]
    if ledger["records_set_aside"] or ledger["tokens_left_out"]:
        log.warning(
            "Some of the input is not in the packed rows (records set aside: %s; tokens left out: "
            "%s). Pass `output` to keep the packed folder, which has the details.",
            ledger["records_set_aside"],
            ledger["tokens_left_out"],
        )
    attention = attention or get_folder_attention(folder.layout)
    digest = compute_digest([folder.manifest["files"], attention, field_types])
    path = cache_folder / f"{digest}.arrow"
    with open_atomic(path) as file:
        tables = _generate_row_tables(folder, attention, field_types)
        write_tables(tables, partial(pa.ipc.new_stream, file))
    from defrag.api.packed_rows import PackedRows

    return PackedRows.open(path)


def _generate_row_tables(
    folder: StoredFolder, attention: Attention, field_types: Mapping[str, FieldType | None]
) -> Iterator[Any]:
    """Yield the folder's chunks as Arrow tables of rows, a few megabytes at a time."""
    sources = list_source_names(folder.manifest)
    for shard in folder.shards():
        for chunks in shard.batches(np.arange(len(shard))):
            yield build_rows_table(chunks, attention, field_types, sources)


def __getattr__(name: str) -> Any:
    """Give `PackedRows` to pickles of earlier releases, which look for the class in this module."""
    if name == "PackedRows":
        from defrag.api.packed_rows import PackedRows

        return PackedRows
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# The input and the result of `pack_batch`


def _read_columns(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return a batch of `map` as a plain dict of columns."""
    if isinstance(batch, pa.Table):
        return dict(batch.to_pydict())
    return {name: batch[name] for name in batch}


def _find_declared_type(batch: Mapping[str, Any], name: str) -> FieldType | None:
    """Return the type that the data set declares for a field, which holds even if this batch has only nulls.

    The result is None for text, and for a batch that carries no Arrow schema.
    """
    table = getattr(batch, "pa_table", batch)
    if not isinstance(table, pa.Table):
        return None
    column = RecordBlock(table, "", [], 0, 0).arrow_column(name)
    if column is None:
        return None
    for field_type, matches in _ARROW_TYPE_TESTS.items():
        if matches(column.type):
            return field_type
    return None


class _TypedColumn(list[Any]):
    """A list that tells Arrow its type, which `map` would otherwise guess from the first batch's values."""

    def __init__(self, arrow_column: Any) -> None:
        super().__init__(arrow_column.to_pylist())
        self._arrow_type = arrow_column.type

    def __arrow_array__(self, type: Any = None) -> Any:
        """Convert the list to an Arrow array of the given `type`, or by default of its own."""
        target_type = type or self._arrow_type
        if self._arrow_type != pa.list_(pa.string()):
            return pa.array(list(self), target_type)
        # `map` keeps the type of the input's column if the first batch can be cast to it, as nulls
        # always can. It casts the whole buffer, so text beyond the last row makes it take our type.
        return pa.array([*self, ["text"]], target_type)[:-1]


def _load_tokenizer_once(source: TokenizerSource, settings: Settings) -> Tokenizer:
    """Load a tokenizer, or reuse the one that an earlier batch loaded with the same source and options."""
    source_key = source if isinstance(source, str | Path) else id(source)
    options_key = repr([settings.options.get(name) for name in TokenizeOptions.__annotations__])
    request = _TokenizerRequest((source_key, options_key), source, settings.options)
    return _load_requested_tokenizer(request)


@dataclass(frozen=True)
class _TokenizerRequest:
    """The arguments of `load_tokenizer`, which may be unhashable, under a hashable `key` for the cache.

    The request holds on to the source, so that no other object can take its id while it is cached.
    """

    key: object
    source: TokenizerSource = field(compare=False)
    options: TokenizeOptions = field(compare=False)


@lru_cache(maxsize=4)
def _load_requested_tokenizer(request: _TokenizerRequest) -> Tokenizer:
    return load_tokenizer(request.source, request.options)
