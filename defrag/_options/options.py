"""Every option that shapes a packing, by stage. Flags, checks and `help()` all follow from these."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, get_args

if TYPE_CHECKING:
    from retrievers import Retriever

# A name here is all that a new strategy or format needs beside its own file.
StrategyName = Literal["related", "best-fit", "random", "pad", "chain", "path"]
InputFormatName = Literal[
    "jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "lines", "megatron", "tokens", "id-rows",
    "pt-batches", "dataset",
]  # fmt: skip
ExportFormatName = Literal[
    "megatron", "minillm", "parquet", "nanotron", "bin", "longalign", "sorted", "pt-batches", "masked",
]  # fmt: skip
Attention = Literal["chunk", "group", "document"]
Exhausted = Literal["stop", "repeat", "reweigh"]
TokenType = Literal["uint16", "uint32", "int32", "int64"]
StrPath = str | os.PathLike[str]

ATTENTION: tuple[Attention, ...] = get_args(Attention)


class Option(NamedTuple):
    text: str
    default: Any = None
    metavar: str | None = None
    low: float | None = None
    high: float | None = None


def _named(text: str, metavar: str = "FIELD") -> Option:
    return Option(text, metavar=metavar)


# fmt: off
class ReadOptions(TypedDict, total=False):
    format: Annotated[InputFormatName | None, Option("Of the inputs. Default: by their names.")]
    include: Annotated[Sequence[str], Option("In folders, read only files that match.", (), "GLOB")]
    exclude: Annotated[Sequence[str], Option("Skip files and folders that match.", (), "GLOB")]
    encoding: Annotated[str | None, _named(
        "Of text, JSON and CSV files. Default: UTF-8, or as a byte-order mark says.", "NAME")]
    newline_marker: Annotated[str | None, _named(
        "Text has one document a line, and this stands for a newline.", "TEXT")]
    token_dtype: Annotated[TokenType | None, Option(
        "Of flat token files. Default: the smallest that fits.")]
    split: Annotated[str | None, _named("The split of a Hugging Face data set.", "NAME")]
    subset: Annotated[str | None, _named("Its configuration.", "NAME")]
    limit: Annotated[int | None, Option("Read only the first so many records.", low=1)]


class TokenizeOptions(TypedDict, total=False):
    text_field: Annotated[str | None, _named("Has the text or token ids; dots reach nested ones.")]
    text_template: Annotated[str | None, _named(
        "Build each document from its fields, as in '{title}\\n{text}'.", "TEXT")]
    id_field: Annotated[str | None, _named("Field with the document's id.")]
    eos: Annotated[str | int | None, _named(
        "End-of-document token or id. Default: the tokenizer's own.", "TOKEN")]
    bos: Annotated[bool, Option("Start each document with the tokenizer's BOS token.", False)]
    on_error: Annotated[Literal["stop", "skip"], Option(
        "'skip' sets bad records aside in a file.", "stop")]
    chat_template: Annotated[StrPath | None, _named("Jinja. Default: the tokenizer's.", "FILE")]
    too_long: Annotated[Literal["stop", "truncate", "skip"], Option(
        "For a fine-tuning example longer than a chunk.", "stop")]
    allow_control_tokens: Annotated[bool, Option(
        "Count messages that spell a special token, instead of refusing them.", False)]


class RouteOptions(TypedDict, total=False):
    memory: Annotated[str | int, Option("Memory for each worker; sizes the buffer.", "2GB", "SIZE")]
    buffer_size: Annotated[int | None, Option(
        "Most documents in a buffer. Default: what the memory holds.", low=1)]
    routing: Annotated[Literal["similar", "random"], Option(
        "How documents are dealt to several buffers.", "similar")]


class SplitOptions(TypedDict, total=False):
    validation: Annotated[str | float | None, _named(
        "Hold out this share of documents, such as 1%, as the folder DIR-valid.", "SHARE")]
    validation_by: Annotated[str | None, _named(
        "Hold out whole values of this field. Default: that of --keep-together.")]


class _Contender(TypedDict, total=False):
    """What `compare` does not hand on, because it tries several ways or counts every token."""

    strategy: Annotated[StrategyName, Option("How chunks are filled.", "related")]
    retriever: Annotated["str | Retriever", Option(
        "bm25, dense, hybrid, rank-bm25, an entry point, or module:Class.", "bm25", "NAME")]
    link_field: Annotated[str | None, _named(
        "Lists the ids that a document refers to. It is put with them, and after them.")]
    drop_last: Annotated[bool, Option(
        "With --exact or a strategy that cuts, leave out the last, partial chunk.", False)]


class _Tuning(TypedDict, total=False):
    embedding_model: Annotated[StrPath | None, _named(
        "For dense and hybrid. Default: all-MiniLM-L6-v2.", "NAME")]
    embedding_tokens: Annotated[int | None, Option(
        "Tokens it reads of each document. Default: 64.", low=4)]
    embedding_device: Annotated[str | None, _named(
        "Where it runs, as cpu or cuda:1. Default: the GPUs, if any.", "DEVICE")]
    embeddings: Annotated[StrPath | None, _named(
        "Your own for dense and hybrid: a field, or a .npy file.", "FIELD|FILE")]
    related_by: Annotated[str | None, _named("Documents that share its value are related.")]
    keep_together: Annotated[str | None, _named(
        "Documents that share its value form one group, in one chunk if they fit.")]
    order_by: Annotated[str | None, _named("Orders each group; numbers by value.")]
    within: Annotated[str | None, _named("A chunk holds only one of this field's values.")]
    seed: Annotated[int, Option("Seed of every random choice.", 0, low=0)]
    fill: Annotated[float, Option(
        "Share of chunk space that 'related' fills with real tokens.", 0.99, low=0.1, high=1)]
    exact: Annotated[bool, Option("Let 'related' cut documents to leave no padding.", False)]
    threshold: Annotated[float | None, Option(
        "Score above which documents share a group. Default: what chance gives.", low=0, high=1)]
    effort: Annotated[float, Option(
        "Time spent on relatedness, against the default.", 1.0, low=0.1, high=100)]
# fmt: on


class PlanOptions(_Contender, _Tuning, total=False):
    pass


class WriteOptions(TypedDict, total=False):
    pad_id: Annotated[int | None, Option("Token id of padding. Default: EOS.", low=0)]
    keep_field: Annotated[
        Sequence[str],
        Option("Store this field with the spans, for samples and traces.", (), "FIELD"),
    ]


class CompareOptions(_Tuning, RouteOptions, ReadOptions, TokenizeOptions, WriteOptions):
    pass


class PackOptions(_Contender, CompareOptions, SplitOptions):
    pass
