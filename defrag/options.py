"""This module declares every option that shapes a packing.

Each option is declared once, as a key of a TypedDict that is annotated with an `Option`. The
command-line flags, the checks and the text of `help()` are all derived from that declaration.

The options come in small groups, in the order of the flow. The groups are small so that each public
function can advertise exactly the options that it accepts. `settings.py` checks the values
that users give.
"""

import os
from collections.abc import Mapping, Sequence
from enum import Enum, Flag, auto
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    get_args,
)

if TYPE_CHECKING:
    from retrievers import Retriever

# A new strategy or format must add its name to one of these three.
StrategyName = Literal["related", "best-fit", "random", "pad", "chain", "path"]
InputFormatName = Literal[
    "jsonl",
    "json",
    "csv",
    "tsv",
    "parquet",
    "arrow",
    "text",
    "lines",
    "megatron",
    "tokens",
    "id-rows",
    "pt-batches",
    "dataset",
    "separated",
    "wet",
    "wikiextractor",
    "tar",
    "mds",
]
ExportFormatName = Literal[
    "megatron",
    "megatron-bridge",
    "minillm",
    "parquet",
    "nanotron",
    "bin",
    "longalign",
    "sorted",
    "pt-batches",
    "masked",
]
#: How far back a token may attend: within its chunk, its group of related documents, or its document.
Attention = Literal["chunk", "group", "document"]
#: What a blend of corpora does when one of them runs out.
Exhausted = Literal["stop", "repeat", "reweigh"]
TokenType = Literal["uint16", "uint32", "int32", "int64"]
StrPath = str | os.PathLike[str]

ATTENTION: tuple[Attention, ...] = get_args(Attention)
MAX_CHUNK_SIZE = 1 << 24
#: A document is packed at most this many times, over all epochs and all the repeats of a mix.
MAX_PASSES = 250


class PathString(str):
    """A string that the API takes for a path, where it would take a plain string for a text.

    A `Path` cannot serve, because it would rewrite a URL, or turn the file "./-" into "-".
    """

    def __fspath__(self) -> str:
        return str(self)


class Stage(Enum):
    """The stages of `pack` that save their work, so that an interrupted run can resume."""

    TOKENS = 0
    BUFFERS = 1
    PLANS = 2
    SHARDS = 3


class Need(Flag):
    """Something that an option acts on. If a run lacks it, giving that option is an error."""

    NOTHING = 0
    READING = auto()  # a command that reads its input itself, and is not handed a batch
    PATHS = auto()  # inputs that are named by path or URL
    FILES = auto()  # input files other than packed folders
    FOLDERS = auto()  # an input that is a folder or a glob
    TEXT = auto()  # files that have a character encoding: text, JSON or CSV
    LINES = auto()  # text files with one document on each line
    SEPARATED = auto()  # text files with a separator between documents
    TOKEN_FILES = auto()  # flat files of token ids
    RECORDS = auto()  # records that are still to be tokenized
    EXAMPLES = auto()  # fine-tuning examples
    WHOLE_CORPUS = auto()  # a command that sees all documents before it packs any
    PADDING = auto()  # an output that has padding
    RETRIEVER = auto()  # a strategy that uses a retriever
    EMBEDDINGS = auto()  # a retriever that uses embeddings
    ENCODER = auto()  # embeddings that defrag computes itself
    FILL_TARGET = auto()  # a strategy that trades relatedness against padding
    WHOLE_SETS = auto()  # a strategy that can keep a keep-together set in one chunk
    CUTS = auto()  # a strategy that may cut documents to fill chunks
    SLOTS = auto()  # a strategy that can close a chunk by its number of fragments
    ANY_FILES = FILES | FOLDERS | TEXT | LINES | SEPARATED | TOKEN_FILES


_NEEDS_EMBEDDINGS = Need.RETRIEVER | Need.EMBEDDINGS
_NEEDS_ENCODER = _NEEDS_EMBEDDINGS | Need.ENCODER
_NEEDS_LAYOUT = Need.RECORDS | Need.WHOLE_CORPUS


class Option(NamedTuple):
    """Everything about an option other than its name and its Python type."""

    #: What `--help` and `help()` say about it.
    help_text: str
    #: The first stage whose saved work is of no use once the option changes.
    invalidates: Stage
    needs: Need = Need.NOTHING
    default: Any = None
    #: The placeholder for its value in `--help`, unless that is a plain number or a choice.
    metavar: str = "FIELD"
    #: The smallest and the largest value that is allowed.
    minimum: float | None = None
    maximum: float | None = None
    #: What it counts, such as "token", if its value may be written like 500k or 10B.
    counted_unit: str = ""
    #: Whether it may name files. In a recipe, those are relative to the recipe's folder.
    is_path: bool = False

    # `collect_options` fills in the rest from the option's Python type.
    #: The type of one value, or `object` if several types will do.
    value_type: type = object
    choices: tuple[str, ...] = ()
    #: Whether it takes several values, so that its flag may be repeated.
    is_repeatable: bool = False


# Reading the input


class _FileOptions(TypedDict, total=False):
    format: Annotated[
        InputFormatName | None,
        Option(
            "Read the input files in this format. By default, each file's name decides.",
            invalidates=Stage.TOKENS,
            needs=Need.FILES,
        ),
    ]
    include: Annotated[
        Sequence[str],
        Option(
            "In folders and globs, read only the files that match this pattern, such as '*.py'.",
            invalidates=Stage.BUFFERS,
            needs=Need.FOLDERS,
            default=(),
            metavar="GLOB",
        ),
    ]
    exclude: Annotated[
        Sequence[str],
        Option(
            "Skip the files and folders that match this pattern.",
            invalidates=Stage.BUFFERS,
            needs=Need.PATHS,
            default=(),
            metavar="GLOB",
        ),
    ]
    encoding: Annotated[
        str | None,
        Option(
            "Decode text, JSON and CSV files with this character encoding. The default is UTF-8, "
            "unless a byte-order mark names another.",
            invalidates=Stage.TOKENS,
            needs=Need.TEXT,
            metavar="NAME",
        ),
    ]
    newline_marker: Annotated[
        str | None,
        Option(
            "Read text files as one document on each line, in which this text stands for a "
            "newline.",
            invalidates=Stage.TOKENS,
            needs=Need.LINES,
            metavar="TEXT",
        ),
    ]
    separator: Annotated[
        str | None,
        Option(
            "Split text files into documents wherever this line occurs. Pass '' to split at blank "
            "lines.",
            invalidates=Stage.TOKENS,
            needs=Need.SEPARATED,
            metavar="LINE",
        ),
    ]


class _RowsOption(TypedDict, total=False):
    rows: Annotated[
        Literal["in-order", "shuffled", "whole"] | None,
        Option(
            "Say how to read rows of token ids that were already concatenated and cut: 'in-order' "
            "joins documents again across rows, 'shuffled' splits each row after every EOS, and "
            "'whole' keeps each row as it is.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS | Need.READING,
        ),
    ]


class _TokenDtypeOption(TypedDict, total=False):
    token_dtype: Annotated[
        TokenType | None,
        Option(
            "Read flat files of token ids as integers of this type. The default is the smallest "
            "type that holds the tokenizer's vocabulary.",
            invalidates=Stage.TOKENS,
            needs=Need.TOKEN_FILES,
        ),
    ]


class _InputSplitOption(TypedDict, total=False):
    split: Annotated[
        str | None,
        Option(
            "Read only this split of the input, such as 'train', or pass 'all' to read every "
            "split. The names of files and folders say which split a record is in, and so does "
            "its field 'split'.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS,
            metavar="NAME",
        ),
    ]


class _SubsetOption(TypedDict, total=False):
    subset: Annotated[
        str | None,
        Option(
            "Load this configuration of a Hugging Face dataset, such as 'sample-10BT'.",
            invalidates=Stage.TOKENS,
            needs=Need.FILES,
            metavar="NAME",
        ),
    ]


class _LimitOption(TypedDict, total=False):
    limit: Annotated[
        int | None,
        Option(
            "Read only the first N records of the input.",
            invalidates=Stage.BUFFERS,
            needs=Need.READING,
            counted_unit="record",
            metavar="N",
            minimum=1,
        ),
    ]


class ReadOptions(
    _FileOptions, _RowsOption, _TokenDtypeOption, _InputSplitOption, _SubsetOption, _LimitOption
):
    """The options for finding the input files and reading records from them."""


# Turning records into tokens


class _TextFieldOption(TypedDict, total=False):
    text_field: Annotated[
        str | None,
        Option(
            "Take each record's text or token ids from this field. Dots reach a nested field, as "
            "in 'page.body'. By default, usual names such as 'text' are tried.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS,
        ),
    ]


class _RecordOptions(TypedDict, total=False):
    text_template: Annotated[
        str | None,
        Option(
            "Build each document from its record's fields with this template, such as "
            "'{title}\\n{text}'.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS,
            metavar="TEXT",
        ),
    ]
    id_field: Annotated[
        str | None,
        Option(
            "Take each document's id from this field. By default, usual names such as 'id' are "
            "tried.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS,
        ),
    ]
    eos: Annotated[
        str | int | None,
        Option(
            "End each document with this token, given as its text or its id. The default is the "
            "tokenizer's own end-of-text token (EOS).",
            invalidates=Stage.TOKENS,
            metavar="TOKEN",
        ),
    ]
    bos: Annotated[
        bool | None,
        Option(
            "Start each document with the beginning-of-text token (BOS), or do not. By default, "
            "it is added if the tokenizer itself adds it.",
            invalidates=Stage.TOKENS,
        ),
    ]
    # A block of tokens records whether `on_error` or `too_long` shaped it. Most blocks therefore
    # stay valid when those change, and only the later stages are invalidated.
    on_error: Annotated[
        Literal["stop", "skip"],
        Option(
            "Say what to do with a record that cannot be read: 'stop' with an error, or 'skip' it "
            "and list it in set-aside.jsonl.",
            invalidates=Stage.BUFFERS,
            default="stop",
        ),
    ]
    chat_template: Annotated[
        StrPath | None,
        Option(
            "Format conversations with the Jinja template in this file. The default is the "
            "tokenizer's own chat template.",
            invalidates=Stage.TOKENS,
            needs=Need.EXAMPLES,
            metavar="FILE",
            is_path=True,
        ),
    ]
    too_long: Annotated[
        Literal["stop", "truncate", "skip"],
        Option(
            "Say what to do with a fine-tuning example that is longer than a chunk: 'stop' with "
            "an error, 'truncate' it, or 'skip' it.",
            invalidates=Stage.BUFFERS,
            needs=Need.EXAMPLES,
            default="stop",
        ),
    ]
    allow_control_tokens: Annotated[
        bool | None,
        Option(
            "Turn text that spells a special token, such as <|endoftext|>, into that token, or "
            "never do. By default it stays text, and an input that looks as if a template had "
            "made it stops the run.",
            invalidates=Stage.TOKENS,
        ),
    ]
    control_token: Annotated[
        Sequence[str],
        Option(
            "Turn text that spells this special token, such as <file_sep>, into that token. Any "
            "other stays text, except for an EOS that ends its document.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS,
            default=(),
            metavar="TOKEN",
        ),
    ]


class TokenizeOptions(_TextFieldOption, _RecordOptions):
    """The options for turning each record into a document of tokens."""


class LayoutOptions(TypedDict, total=False):
    """The options that lay out code: repository formats and fill-in-the-middle."""

    repo_format: Annotated[
        Literal["starcoder2", "qwen"] | None,
        Option(
            "Lay out each repository of --keep-together as this model was trained: in each chunk "
            "it has a header, a separator and a path before each file, and one EOS.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
        ),
    ]
    repo_header: Annotated[
        str | None,
        Option(
            "Begin each part of a repository with this template, such as '<repo_name>{repo}'. "
            "{repo} is the value of --keep-together, and any other name is a field.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
            metavar="TEXT",
        ),
    ]
    repo_separator: Annotated[
        str | None,
        Option(
            "Put this template before each file of a repository, such as '<file_sep>{path}\\n'.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
            metavar="TEXT",
        ),
    ]
    fim: Annotated[
        float | None,
        Option(
            "Rearrange this share of the files, from 0 to 1, for fill-in-the-middle. A file that "
            "would not fit in one chunk is left as it is.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
            minimum=0,
            maximum=1,
        ),
    ]
    fim_order: Annotated[
        Literal["psm", "spm", "megatron-spm"] | None,
        Option(
            "Put a rearranged file's prefix, suffix and middle in this order. The default is 'psm'.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
        ),
    ]
    fim_tokens: Annotated[
        str | None,
        Option(
            "Mark the prefix, the suffix and the middle with these three tokens, given as texts or "
            "ids. By default, the usual spellings are looked for in the tokenizer.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
            metavar="PRE,SUF,MID",
        ),
    ]


# Selecting documents


class _FilterOptions(TypedDict, total=False):
    where: Annotated[
        str | None,
        Option(
            "Keep only the records for which this SQL expression is true, such as lang = 'en'.",
            invalidates=Stage.TOKENS,
            needs=Need.WHOLE_CORPUS,
            metavar="EXPR",
        ),
    ]
    min_tokens: Annotated[
        int | str | None,
        Option(
            "Drop documents that have fewer than N tokens.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            counted_unit="token",
            metavar="N",
            minimum=1,
        ),
    ]
    max_tokens: Annotated[
        int | str | None,
        Option(
            "Drop documents that have more than N tokens.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            counted_unit="token",
            metavar="N",
            minimum=1,
        ),
    ]
    decontaminate: Annotated[
        Sequence[StrPath],
        Option(
            "Drop documents that contain an item of the evaluation sets in these files. Pass "
            "'none' to let a repack, or an added input, go without the evaluation sets that its "
            "packed inputs were screened against.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            default=(),
            metavar="FILE...",
            is_path=True,
        ),
    ]
    question_field: Annotated[
        Sequence[str],
        Option(
            "Name the field that holds the questions of an evaluation file, if it is not a usual "
            "one such as 'question' or 'prompt'. Write FILE=FIELD to say which file it is for.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            default=(),
        ),
    ]


class _DedupeOption(TypedDict, total=False):
    dedupe: Annotated[
        Literal["exact", "near"] | None,
        Option(
            "Drop documents that duplicate an earlier one: only 'exact' duplicates, which are "
            "equal but for white space, or 'near' ones too. Conversations are compared without "
            "their system prompt and tools.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
        ),
    ]


class _MixOptions(TypedDict, total=False):
    budget: Annotated[
        int | str | None,
        Option(
            "Sample documents at random until they have this many tokens, such as 10B.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            counted_unit="token",
            metavar="N",
            minimum=1,
        ),
    ]
    mix: Annotated[
        str | None,
        Option(
            "Treat each value of this field as a source, whose part of the tokens --share sets. "
            "Pass 'input' to treat each input as a source.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
        ),
    ]
    share: Annotated[
        Sequence[str] | Mapping[str, float],
        Option(
            "Give a source of --mix this share of the tokens, as in books=0.3. books@8k=0.3 takes "
            "only its documents of 8,000 tokens or more, and * stands for all other sources.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            default=(),
            metavar="VALUE=SHARE...",
        ),
    ]
    max_repeats: Annotated[
        float | None,
        Option(
            "Use a source's documents up to N times if it has too few tokens for its share. The "
            "default is 1, which repeats nothing. A repack keeps its input's repeats, unless you "
            "give a mix or --max-repeats 1.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            minimum=1,
            maximum=MAX_PASSES,
        ),
    ]


class ChoiceOptions(_FilterOptions, _DedupeOption, _MixOptions):
    """The options that choose which documents are packed: filters, deduplication and the mix."""


class _ValidationOption(TypedDict, total=False):
    validation: Annotated[
        str | float | None,
        Option(
            "Hold out this share of the documents, such as 1%, or about this many tokens, such as "
            "5M, in a validation folder named DIR-valid. 'none' trains on everything, also on what "
            "a packed input had held out.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            metavar="SHARE|N",
        ),
    ]


class _ValidationRuleOptions(TypedDict, total=False):
    validation_by: Annotated[
        str | None,
        Option(
            "Keep documents that share this field's value in the same split, training or "
            "validation. The default is the field of --keep-together.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
        ),
    ]
    validation_copies: Annotated[
        Literal["near", "exact"] | None,
        Option(
            "Say which duplicates must stay in the same split: only 'exact' ones, or 'near' ones "
            "too, which is the default.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
        ),
    ]


class SplitOptions(_ValidationOption, _ValidationRuleOptions):
    """The options that divide the documents into a training split and a validation split."""


class _EpochsOption(TypedDict, total=False):
    epochs: Annotated[
        int | None,
        Option(
            "Write N passes over the chosen documents, one after the other. A strategy that "
            "retrieves finds other neighbours in each. The default is 1, or in a repack the number "
            "that its input has.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            minimum=1,
            maximum=MAX_PASSES,
        ),
    ]


# Routing documents to buffers


class _MemoryOption(TypedDict, total=False):
    memory: Annotated[
        str | int,
        Option(
            "Let each worker use this much memory. It sets the size of a buffer, the set of "
            "documents that may be packed together.",
            invalidates=Stage.BUFFERS,
            default="2GB",
            metavar="SIZE",
        ),
    ]


class _BufferOptions(TypedDict, total=False):
    buffer_size: Annotated[
        int | None,
        Option(
            "Put at most N documents in a buffer. By default, a buffer takes as many as --memory "
            "allows.",
            invalidates=Stage.BUFFERS,
            counted_unit="document",
            metavar="N",
            minimum=1,
        ),
    ]
    routing: Annotated[
        Literal["similar", "random"],
        Option(
            "How documents are assigned to buffers when one cannot hold them all: 'similar' ones "
            "go together, or they go at 'random'.",
            invalidates=Stage.BUFFERS,
            default="similar",
        ),
    ]


class RouteOptions(_MemoryOption, _BufferOptions):
    """The options that decide which documents share a buffer, and so may share a chunk."""


# Planning the chunks


class _MethodOptions(TypedDict, total=False):
    strategy: Annotated[
        StrategyName,
        Option(
            "Fill chunks with this strategy. 'related' puts related documents together and cuts "
            "only those that are longer than a chunk.",
            invalidates=Stage.PLANS,
            default="related",
        ),
    ]
    retriever: Annotated[
        "str | Retriever",
        Option(
            "Find related documents with this retriever: bm25, dense, hybrid, rank-bm25, the name "
            "of an installed plug-in, or module:Class.",
            invalidates=Stage.PLANS,
            needs=Need.RETRIEVER,
            default="bm25",
            metavar="NAME",
        ),
    ]


class _LinkFieldOption(TypedDict, total=False):
    link_field: Annotated[
        str | None,
        Option(
            "Read from this field the ids of the documents that a document links to. It is packed "
            "with them, and placed after them.",
            invalidates=Stage.BUFFERS,
            needs=Need.RETRIEVER,
        ),
    ]


class _DropLastOption(TypedDict, total=False):
    drop_last: Annotated[
        bool,
        Option(
            "Drop the last, partly filled chunk of a strategy that concatenates and cuts "
            "documents.",
            invalidates=Stage.PLANS,
            needs=Need.CUTS | Need.WHOLE_CORPUS,
            default=False,
        ),
    ]


class _EmbeddingOptions(TypedDict, total=False):
    embedding_model: Annotated[
        StrPath | None,
        Option(
            "Embed documents with this sentence-transformers model, for the dense and hybrid "
            "retrievers. The default is all-MiniLM-L6-v2.",
            invalidates=Stage.PLANS,
            needs=_NEEDS_ENCODER,
            metavar="NAME",
            is_path=True,
        ),
    ]
    embedding_tokens: Annotated[
        int | None,
        Option(
            "Let the embedding model read the first N tokens of each document. The default is 64.",
            invalidates=Stage.PLANS,
            needs=_NEEDS_ENCODER,
            minimum=4,
        ),
    ]
    embedding_device: Annotated[
        str | None,
        Option(
            "Run the embedding model on this device, such as cpu or cuda:1. By default, it uses "
            "the GPUs if there are any.",
            invalidates=Stage.PLANS,
            needs=_NEEDS_ENCODER,
            metavar="DEVICE",
        ),
    ]
    embeddings: Annotated[
        StrPath | None,
        Option(
            "Give the dense and hybrid retrievers your own embeddings, from this field or from a "
            ".npy file with one row for each record.",
            invalidates=Stage.PLANS,
            needs=_NEEDS_EMBEDDINGS,
            metavar="FIELD|FILE",
            is_path=True,
        ),
    ]


class _GroupingOptions(TypedDict, total=False):
    related_by: Annotated[
        str | None,
        Option(
            "Treat documents that share this field's value as related. They may still end up in "
            "different chunks.",
            invalidates=Stage.BUFFERS,
            needs=Need.RETRIEVER,
        ),
    ]
    keep_together: Annotated[
        str | None,
        Option(
            "Put documents that share this field's value, such as a repository's files, side by "
            "side in one chunk if they fit.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_SETS,
        ),
    ]
    order_by: Annotated[
        str | None,
        Option(
            "Sort each group of related documents by this field. Numbers are sorted by value.",
            invalidates=Stage.PLANS,
            needs=Need.RETRIEVER,
        ),
    ]
    within: Annotated[
        str | None,
        Option(
            "Let documents share a chunk only if they have the same value in this field, such as "
            "a language.",
            invalidates=Stage.BUFFERS,
        ),
    ]


class _SeedOption(TypedDict, total=False):
    seed: Annotated[
        int,
        Option(
            "Seed every random choice with this number. The same input, options and seed give the "
            "same chunks.",
            invalidates=Stage.BUFFERS,
            default=0,
            minimum=0,
        ),
    ]


class _FillingOptions(TypedDict, total=False):
    fill: Annotated[
        float,
        Option(
            "Let the 'related' strategy fill this share of the chunks' space with real tokens, "
            "and the rest with padding.",
            invalidates=Stage.PLANS,
            needs=Need.FILL_TARGET,
            default=0.99,
            minimum=0.1,
            maximum=1,
        ),
    ]
    exact: Annotated[
        bool,
        Option(
            "Let the 'related' strategy cut a few documents, so that only the last chunk has "
            "padding.",
            invalidates=Stage.PLANS,
            needs=Need.CUTS,
            default=False,
        ),
    ]
    max_spans: Annotated[
        int | None,
        Option(
            "Put at most N documents, or pieces of documents, in a chunk. The report says how "
            "much extra padding that took.",
            invalidates=Stage.PLANS,
            needs=Need.SLOTS,
            metavar="N",
            minimum=1,
        ),
    ]
    max_group: Annotated[
        int | None,
        Option(
            "Put at most N related documents in a group, and place the groups in chunks without "
            "regard to their subjects. An optimizer step then holds more subjects.",
            invalidates=Stage.PLANS,
            needs=Need.FILL_TARGET,
            metavar="N",
            minimum=2,
        ),
    ]
    threshold: Annotated[
        float | None,
        Option(
            "Count two documents as related if the retriever scores them above this, from 0 to 1. "
            "By default, the threshold is calibrated on shuffled text.",
            invalidates=Stage.PLANS,
            needs=Need.RETRIEVER,
            minimum=0,
            maximum=1,
        ),
    ]
    effort: Annotated[
        float,
        Option(
            "Multiply by this factor the time that the 'related' strategy spends on improving its "
            "chunks.",
            invalidates=Stage.PLANS,
            needs=Need.FILL_TARGET,
            default=1.0,
            minimum=0.1,
            maximum=100,
        ),
    ]


class _TuningOptions(_EmbeddingOptions, _GroupingOptions, _SeedOption, _FillingOptions):
    """The planning options that every command accepts."""


class PlanOptions(_MethodOptions, _LinkFieldOption, _DropLastOption, _TuningOptions):
    """The options that decide which of a buffer's documents share a chunk, and in which order."""


# Writing the folder


class _PadIdOption(TypedDict, total=False):
    pad_id: Annotated[
        int | None,
        Option(
            "Fill the unused space of chunks with this token id. The default is the id of EOS.",
            invalidates=Stage.SHARDS,
            needs=Need.PADDING,
            minimum=0,
        ),
    ]


class _KeepFieldOption(TypedDict, total=False):
    keep_field: Annotated[
        Sequence[str],
        Option(
            "Store this field of each record in the output, so that training samples and traces "
            "can show it.",
            invalidates=Stage.SHARDS,
            default=(),
        ),
    ]


class WriteOptions(_PadIdOption, _KeepFieldOption):
    """The options for what is written beside the tokens of the documents."""


# What a named source may have for itself

#: A `[[source]]` table may give the options of these groups, except for those of `WHOLE_RUN_OPTIONS`.
SOURCE_OPTION_GROUPS: list[type] = [
    ReadOptions,
    TokenizeOptions,
    LayoutOptions,
    _FilterOptions,
    _GroupingOptions,
    _ValidationOption,
]
#: A folder has one tokenizer with one chat template, and is screened as a whole.
WHOLE_RUN_OPTIONS = ("eos", "bos", "chat_template", "decontaminate", "question_field")


# What each public function accepts


class PackOptions(
    PlanOptions,
    RouteOptions,
    ReadOptions,
    TokenizeOptions,
    WriteOptions,
    SplitOptions,
    ChoiceOptions,
    _EpochsOption,
    LayoutOptions,
):
    """All options, as `pack` and `estimate` accept them. Manifests and `help()` keep this order."""


class AdvancedPackOptions(
    _LinkFieldOption,
    _DropLastOption,
    _EmbeddingOptions,
    _GroupingOptions,
    _FillingOptions,
    _BufferOptions,
    ReadOptions,
    _RecordOptions,
    WriteOptions,
    _ValidationRuleOptions,
    _FilterOptions,
    _MixOptions,
    _EpochsOption,
    LayoutOptions,
):
    """The options of `pack` other than the everyday ones, which it takes as named parameters."""


class DatasetPackOptions(
    PlanOptions,
    RouteOptions,
    _RowsOption,
    _InputSplitOption,
    _LimitOption,
    TokenizeOptions,
    WriteOptions,
    SplitOptions,
    ChoiceOptions,
    _EpochsOption,
    LayoutOptions,
):
    """The packing options of `pack_dataset`: all but those for reading files."""


class StreamOptions(
    _MethodOptions,
    _LinkFieldOption,
    _TuningOptions,
    RouteOptions,
    ReadOptions,
    TokenizeOptions,
    WriteOptions,
):
    """The options of `OnTheFlyStream`: all but those that need to see the whole corpus."""


class BatchOptions(
    _MethodOptions,
    _LinkFieldOption,
    _TuningOptions,
    RouteOptions,
    _InputSplitOption,
    TokenizeOptions,
    _KeepFieldOption,
):
    """The options of `pack_batch`: those of a stream, without those for reading and padding."""


class CompareOptions(_TuningOptions, RouteOptions, ReadOptions, TokenizeOptions):
    """The options that `compare` applies to all its configurations.

    It has its own parameters for strategies, retrievers and links. It counts every token, so it
    drops none, and it writes no folder.
    """


class TrialOptions(
    PlanOptions,
    RouteOptions,
    ReadOptions,
    TokenizeOptions,
    WriteOptions,
    SplitOptions,
    _EpochsOption,
):
    """The options of `trial`: all but those that choose among the documents or lay out code."""
