"""Every option that shapes a packing, by stage. Flags, checks and `help()` all follow from these."""

import os
from collections.abc import Mapping, Sequence
from enum import Enum, Flag, auto
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, get_args

if TYPE_CHECKING:
    from retrievers import Retriever

# A name here is all that a new strategy or format needs beside its own file.
StrategyName = Literal["related", "best-fit", "random", "pad", "chain", "path"]
InputFormatName = Literal[
    "jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "lines", "megatron", "tokens", "id-rows",
    "pt-batches", "dataset", "separated", "wet", "wikiextractor", "tar", "mds",
]  # fmt: skip
ExportFormatName = Literal[
    "megatron", "minillm", "parquet", "nanotron", "bin", "longalign", "sorted", "pt-batches", "masked",
]  # fmt: skip
Attention = Literal["chunk", "group", "document"]
Exhausted = Literal["stop", "repeat", "reweigh"]
TokenType = Literal["uint16", "uint32", "int32", "int64"]
StrPath = str | os.PathLike[str]

ATTENTION: tuple[Attention, ...] = get_args(Attention)


class Name(str):
    """One that the API takes for a path. pathlib would rewrite a URL, or `./-`."""

    def __fspath__(self) -> str:
        return str(self)


class Stage(Enum):
    TOKENS, BUFFERS, PLANS, SHARDS = range(4)


class Need(Flag):
    """What an option acts on. Where a command, an input or a strategy lacks it, it is refused."""

    NOTHING = 0
    READING = auto()  # the command reads an input itself, and is not handed a batch
    PATHS = auto()
    FILES = auto()  # other than packed folders
    FOLDERS = auto()
    TEXT = auto()
    LINES = auto()
    SEPARATED = auto()
    TOKEN_FILES = auto()
    RECORDS = auto()  # that are still to be tokenized
    EXAMPLES = auto()  # for fine-tuning
    WHOLE_CORPUS = auto()
    PADDING = auto()
    RETRIEVER = auto()
    EMBEDDINGS = auto()
    ENCODER = auto()
    FILL_TARGET = auto()
    WHOLE_SETS = auto()
    CUTS = auto()
    SLOTS = auto()  # a strategy that can close a chunk by its count of fragments
    ANY_FILES = FILES | FOLDERS | TEXT | LINES | SEPARATED | TOKEN_FILES


class Option(NamedTuple):
    #: The first stage whose saved work is of no use once the option changes.
    spoils: Stage
    needs: Need
    text: str
    default: Any = None
    metavar: str = "FIELD"
    low: float | None = None
    high: float | None = None
    #: What it counts, if it may be written as 10B is.
    counts: str = ""
    #: Whether it may name files, which a recipe then counts from its own folder.
    is_path: bool = False
    #: `declared` fills these in from its type. The kind is `object` where several types will do.
    kind: type = object
    choices: tuple[str, ...] = ()
    repeats: bool = False


_of_tokens, _of_buffers, _of_plans, _of_shards = (partial(Option, stage) for stage in Stage)
_count = partial(_of_buffers, default=None, metavar="N", low=1)
_ANY = Need.NOTHING
_EMBEDDINGS = Need.RETRIEVER | Need.EMBEDDINGS
_ENCODER = _EMBEDDINGS | Need.ENCODER


# fmt: off
class ReadOptions(TypedDict, total=False):
    format: Annotated[InputFormatName | None, _of_tokens(
        Need.FILES, "Of the inputs. Default: by their names.")]
    include: Annotated[Sequence[str], _of_buffers(
        Need.FOLDERS, "In folders, read only files that match.", (), "GLOB")]
    exclude: Annotated[Sequence[str], _of_buffers(
        Need.PATHS, "Skip files and folders that match.", (), "GLOB")]
    encoding: Annotated[str | None, _of_tokens(
        Need.TEXT, "Of text, JSON and CSV. Default: UTF-8, or as a byte-order mark says.", None, "NAME")]
    newline_marker: Annotated[str | None, _of_tokens(
        Need.LINES, "Text has one document a line, and this stands for a newline.", None, "TEXT")]
    separator: Annotated[str | None, _of_tokens(
        Need.SEPARATED, "Text files hold many documents, with this line between them; '' for a blank one.",
        None, "LINE")]
    rows: Annotated[Literal["in-order", "shuffled", "whole"] | None, _of_tokens(
        Need.RECORDS | Need.READING, "Rows of token ids were concatenated and cut: "
        "join them again, split each, or keep them.")]
    token_dtype: Annotated[TokenType | None, _of_tokens(
        Need.TOKEN_FILES, "Of flat token files. Default: the smallest that fits.")]
    split: Annotated[str | None, _of_tokens(
        Need.FILES, "Of a data set. In a folder, the default is train, and 'all' reads every one.",
        None, "NAME")]
    subset: Annotated[str | None, _of_tokens(Need.FILES, "Its configuration.", None, "NAME")]
    limit: Annotated[int | None, _count(Need.READING, "Read only the first so many records.", counts="record")]


class TokenizeOptions(TypedDict, total=False):
    text_field: Annotated[str | None, _of_tokens(
        Need.RECORDS, "Has the text or token ids; dots reach nested ones.")]
    text_template: Annotated[str | None, _of_tokens(
        Need.RECORDS, "Build each document from its fields, as in '{title}\\n{text}'.", None, "TEXT")]
    id_field: Annotated[str | None, _of_tokens(Need.RECORDS, "Field with the document's id.")]
    eos: Annotated[str | int | None, _of_tokens(
        _ANY, "End-of-document token or id. Default: the tokenizer's own.", None, "TOKEN")]
    bos: Annotated[bool | None, _of_tokens(
        _ANY, "Start each document with BOS. Default: if the tokenizer itself does.")]
    # A block of tokens knows whether on_error or too_long shaped it, so most blocks outlast a change.
    on_error: Annotated[Literal["stop", "skip"], _of_buffers(
        _ANY, "'skip' sets bad records aside in a file.", "stop")]
    chat_template: Annotated[StrPath | None, _of_tokens(
        Need.EXAMPLES, "Jinja. Default: the tokenizer's.", None, "FILE", is_path=True)]
    too_long: Annotated[Literal["stop", "truncate", "skip"], _of_buffers(
        Need.EXAMPLES, "For a fine-tuning example longer than a chunk.", "stop")]
    allow_control_tokens: Annotated[bool | None, _of_tokens(
        _ANY, "A spelled special token is that token. Default: only in text that a template made.")]


class RouteOptions(TypedDict, total=False):
    memory: Annotated[str | int, _of_buffers(_ANY, "For each worker; sizes the buffer.", "2GB", "SIZE")]
    buffer_size: Annotated[int | None, _count(
        _ANY, "Most documents in a buffer. Default: what the memory holds.", counts="document")]
    routing: Annotated[Literal["similar", "random"], _of_buffers(
        _ANY, "How documents are dealt to several buffers.", "similar")]


class ChoiceOptions(TypedDict, total=False):
    where: Annotated[str | None, _of_tokens(
        Need.WHOLE_CORPUS, "Keep the records for which this SQL is true, as lang = 'en'.", None, "EXPR")]
    min_tokens: Annotated[int | str | None, _count(
        Need.WHOLE_CORPUS, "Leave shorter documents out.", counts="token")]
    max_tokens: Annotated[int | str | None, _count(
        Need.WHOLE_CORPUS, "Leave longer documents out.", counts="token")]
    decontaminate: Annotated[Sequence[StrPath], _of_buffers(
        Need.WHOLE_CORPUS, "Leave out documents that hold an item of these evaluation sets.",
        (), "FILE...", is_path=True)]
    question_field: Annotated[Sequence[str], _of_buffers(
        Need.WHOLE_CORPUS, "Has the question of such an item. Default: the usual names.", ())]
    dedupe: Annotated[Literal["exact", "near"] | None, _of_buffers(
        Need.WHOLE_CORPUS, "Leave out documents that match an earlier one which is kept.")]
    budget: Annotated[int | str | None, _count(
        Need.WHOLE_CORPUS, "Draw documents for so many tokens, as 10B.", counts="token")]
    mix: Annotated[str | None, _of_buffers(
        Need.WHOLE_CORPUS, "The field whose values have shares; or 'input', for the inputs.")]
    share: Annotated[Sequence[str] | Mapping[str, float], _of_buffers(
        Need.WHOLE_CORPUS, "A value's share of the tokens, as books=0.3. books@8k is those of so many "
        "tokens or more, and * is any value.", (), "VALUE=SHARE...")]
    max_repeats: Annotated[float | None, _of_buffers(
        Need.WHOLE_CORPUS, "Passes over a value that has too few tokens. Default: 1.", low=1, high=250)]


class SplitOptions(TypedDict, total=False):
    validation: Annotated[str | float | None, _of_buffers(
        Need.WHOLE_CORPUS, "Hold out this share of documents, such as 1%, as the folder DIR-valid. "
        "'none' trains on all, also on what a packed folder held out.", None, "SHARE")]
    validation_by: Annotated[str | None, _of_buffers(
        Need.WHOLE_CORPUS, "Hold out whole values of this field. Default: that of --keep-together.")]
    validation_copies: Annotated[Literal["near", "exact"] | None, _of_buffers(
        Need.WHOLE_CORPUS, "The copies that must share a side. Default: near-duplicates too.")]


class WriteOptions(TypedDict, total=False):
    pad_id: Annotated[int | None, _of_shards(Need.PADDING, "Token id of padding. Default: EOS.", low=0)]
    keep_field: Annotated[Sequence[str], _of_shards(
        _ANY, "Store this field with the spans, for samples and traces.", ())]


class _Contender(TypedDict, total=False):
    """What `compare` does not hand on, because it tries several ways or counts every token."""

    strategy: Annotated[StrategyName, _of_plans(_ANY, "How chunks are filled.", "related")]
    retriever: Annotated["str | Retriever", _of_plans(
        Need.RETRIEVER, "bm25, dense, hybrid, rank-bm25, an entry point, or module:Class.", "bm25", "NAME")]
    link_field: Annotated[str | None, _of_buffers(
        Need.RETRIEVER, "Lists the ids that a document refers to. It is put with them, and after them.")]
    drop_last: Annotated[bool, _of_plans(
        Need.CUTS | Need.WHOLE_CORPUS, "Where documents are cut, leave out the last, partial chunk.", False)]


class _Tuning(TypedDict, total=False):
    embedding_model: Annotated[StrPath | None, _of_plans(
        _ENCODER, "For dense and hybrid. Default: all-MiniLM-L6-v2.", None, "NAME", is_path=True)]
    embedding_tokens: Annotated[int | None, _of_plans(
        _ENCODER, "Tokens it reads of each document. Default: 64.", low=4)]
    embedding_device: Annotated[str | None, _of_plans(
        _ENCODER, "Where it runs, as cpu or cuda:1. Default: the GPUs, if any.", None, "DEVICE")]
    embeddings: Annotated[StrPath | None, _of_plans(
        _EMBEDDINGS, "Your own for dense and hybrid: a field, or a .npy file.", None, "FIELD|FILE",
        is_path=True)]
    related_by: Annotated[str | None, _of_buffers(
        Need.RETRIEVER, "Documents that share its value are related.")]
    keep_together: Annotated[str | None, _of_buffers(
        Need.WHOLE_SETS, "Documents that share its value form one group, in one chunk if they fit.")]
    order_by: Annotated[str | None, _of_plans(Need.RETRIEVER, "Orders each group; numbers by value.")]
    within: Annotated[str | None, _of_buffers(_ANY, "A chunk holds only one of this field's values.")]
    seed: Annotated[int, _of_buffers(_ANY, "Seed of every random choice.", 0, low=0)]
    fill: Annotated[float, _of_plans(
        Need.FILL_TARGET, "Share of chunk space that 'related' fills with real tokens.", 0.99, low=0.1, high=1)]
    exact: Annotated[bool, _of_plans(Need.CUTS, "Let 'related' cut documents to leave no padding.", False)]
    max_spans: Annotated[int | None, _of_plans(
        Need.SLOTS, "Most fragments in a chunk. The report says what that cost in fill.", None, "N", low=1)]
    threshold: Annotated[float | None, _of_plans(
        Need.RETRIEVER, "Score above which documents are related. Default: what chance gives.", low=0, high=1)]
    effort: Annotated[float, _of_plans(
        Need.FILL_TARGET, "Time spent on relatedness, against the default.", 1.0, low=0.1, high=100)]
# fmt: on


class PlanOptions(_Contender, _Tuning, total=False):
    pass


class CompareOptions(_Tuning, RouteOptions, ReadOptions, TokenizeOptions):
    pass


class PackOptions(_Contender, CompareOptions, WriteOptions, SplitOptions, ChoiceOptions):
    pass
