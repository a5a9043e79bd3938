"""Which reader a file gets."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .._errors import DefragError
from .._settings import Settings
from .._tokenize.tokenizer import Tokenizer
from .delimited import Delimited
from .json_array import JsonValues, is_json_lines
from .lines import JsonLines, TextLines
from .rows import Source
from .streams import COMPRESSED_SUFFIXES, File
from .tables import Arrow, Parquet
from .texts import TextFiles
from .token_files import (
    FlatTokens,
    IdRows,
    LabelledArrays,
    Megatron,
    TorchBatches,
    refuse_wider_tokens,
)

log = logging.getLogger("defrag")

_FORMAT_OF_SUFFIX = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv",
    ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow",
    ".idx": "megatron", ".bin": "tokens", ".ds": "tokens", ".npy": "tokens", ".pt": "pt-batches",
}  # fmt: skip


_TABLES: dict[str, Callable[[File], Source]] = {
    "csv": Delimited,
    "parquet": Parquet,
    "arrow": Arrow,
}


def format_by_name(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _FORMAT_OF_SUFFIX.get(suffix, "text")


@dataclass(frozen=True)
class Formats:
    settings: Settings
    tokenizer: Tokenizer

    def of(self, file: File) -> str:
        by_name = format_by_name(file.name)
        lines = by_name == "text" and self.settings.newline_marker is not None
        return self.settings.format or ("lines" if lines else by_name)

    def sources(self, name: str, files: Sequence[File], prefix: str = "") -> Iterator[Source]:
        if not files:
            raise DefragError(f"{name}: no files to read")
        paths = {file.path for file in files}
        for form, run in itertools.groupby(files, self.of):
            if form == "text":
                texts = list(run)
                if not self.settings.format:
                    _warn_if_records(texts[0])
                yield TextFiles(name, texts, prefix)
            elif form == "pt-batches":
                yield TorchBatches(name, list(run))
            else:  # the two files of a pair are one source
                yield from (
                    self._source(f, form) for f in run if first_of_pair(f.path) not in paths
                )

    def _source(self, file: File, form: str) -> Source:
        if form in ("json", "jsonl"):
            return JsonLines(file) if is_json_lines(file) else JsonValues(file)
        if form == "lines":
            return TextLines(file, self.settings.newline_marker)
        if form in _TABLES:
            return _TABLES[form](file)
        if file.is_remote:
            raise DefragError(f"{file.name}: files of token ids must be local")
        if form == "id-rows":
            return IdRows(file, self.settings.chunk_size)
        return self._token_source(file, form)

    def _token_source(self, file: File, form: str) -> Source:
        stem, suffix = os.path.splitext(file.name)
        if form == "megatron" or (not self.settings.format and os.path.exists(stem + ".idx")):
            return Megatron(File.local(stem + ".bin"), File.local(stem + ".idx"))
        folder, name = os.path.split(file.name)
        if name == "inputs.npy" and os.path.exists(labels := os.path.join(folder, "labels.npy")):
            return LabelledArrays(file, File.local(labels))
        with file.open_raw() as raw:
            has_header = raw.read(6) == b"\x93NUMPY"
        dtype = self.settings.token_dtype
        if has_header or (suffix == ".npy" and not dtype):
            return FlatTokens(file, None, self.tokenizer.eos_id)
        if not dtype:
            refuse_wider_tokens(file, dtype := self.tokenizer.dtype.name)
        return FlatTokens(file, dtype, self.tokenizer.eos_id)


def _warn_if_records(file: File) -> None:
    """Spark and Hadoop give their JSONL no suffix."""
    if "." not in os.path.basename(file.name):
        with file.open() as (stream, _):
            if stream.read(2) == b'{"':
                log.warning("%s is read as one text; for records, pass --format jsonl", file.name)


def first_of_pair(path: str) -> str | None:
    if path.endswith(".idx"):
        return path.removesuffix(".idx") + ".bin"
    return (
        path.removesuffix("labels.npy") + "inputs.npy"
        if os.path.basename(path) == "labels.npy"
        else None
    )
