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

    #: What `--help` and `help()` say about it. The first sentence must hold for every command that has
    #: a flag of this name, because `cli/flags.py` reuses it.
    help_text: str
    #: The first stage whose saved work is of no use once the option changes.
    invalidates: Stage
    needs: Need = Need.NOTHING
    default: Any = None
    #: The placeholder for its value in `--help`. By default it is N for a number, and otherwise FIELD.
    metavar: str = ""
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
            "Read the input files in this format. By default, the format is recognised from each "
            "file's name.",
            invalidates=Stage.TOKENS,
            needs=Need.FILES,
        ),
    ]
    include: Annotated[
        Sequence[str],
        Option(
            "When an input is a folder or a glob, read only the files that match this pattern, "
            "such as '*.py'.",
            invalidates=Stage.BUFFERS,
            needs=Need.FOLDERS,
            default=(),
            metavar="GLOB",
        ),
    ]
    exclude: Annotated[
        Sequence[str],
        Option(
            "Skip the input files and folders that match this pattern.",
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
            "unless a file starts with the byte-order mark of another encoding.",
            invalidates=Stage.TOKENS,
            needs=Need.TEXT,
            metavar="NAME",
        ),
    ]
    newline_marker: Annotated[
        str | None,
        Option(
            "Read each line of a text file as one document, and replace this text by a newline "
            "wherever it occurs.",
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
            "Say how to read rows of token ids that another tool has already concatenated and "
            "cut. 'in-order' joins the documents again across rows, 'shuffled' splits each row "
            "after every end-of-sequence token (EOS), and 'whole' keeps each row as it is.",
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
            "split. A record's split is taken from the names of its file and folders, or from its "
            "field 'split'.",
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
            "Read only the first N records of the input. A record is one item, such as a line of "
            "JSON or a row of Parquet.",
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
            "Take each record's text or token ids from this field. Use dots for a nested field, "
            "as in 'page.body'. By default, common names such as 'text' are tried.",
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
            "Take each document's id from this field. By default, common names such as 'id' are "
            "tried.",
            invalidates=Stage.TOKENS,
            needs=Need.RECORDS,
        ),
    ]
    eos: Annotated[
        str | int | None,
        Option(
            "End each document with this token, given as its text or its id. The default is the "
            "tokenizer's own end-of-sequence token (EOS).",
            invalidates=Stage.TOKENS,
            metavar="TOKEN",
        ),
    ]
    bos: Annotated[
        bool | None,
        Option(
            "Choose whether each document starts with the beginning-of-sequence token (BOS). By "
            "default, it does if the tokenizer itself adds that token.",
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
            "Choose whether text that spells out a special token, such as <|endoftext|>, is "
            "turned into that token. By default it stays ordinary text, and the run stops if an "
            "input looks as if a template had already formatted it.",
            invalidates=Stage.TOKENS,
        ),
    ]
    control_token: Annotated[
        Sequence[str],
        Option(
            "Turn text that spells out this special token, such as <file_sep>, into that token. "
            "Other special tokens stay ordinary text, except for an EOS at the very end of a "
            "document.",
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
            "Lay out each code repository in the format that this model was trained on. "
            "--keep-together names the field that identifies a repository. In each chunk, a "
            "repository gets a header, a separator and a path before each file, and one EOS.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
        ),
    ]
    repo_header: Annotated[
        str | None,
        Option(
            "Begin a repository with this template in each chunk that holds a part of it. An "
            "example is '<repo_name>{repo}', where {repo} is the value of the --keep-together "
            "field. Any other name in braces is a field of the record.",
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
            "Rearrange this share of the files, from 0 to 1, for fill-in-the-middle (FIM) "
            "training. A file that would not fit in one chunk is left as it is.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
            minimum=0,
            maximum=1,
            metavar="SHARE",
        ),
    ]
    fim_order: Annotated[
        Literal["psm", "spm", "megatron-spm"] | None,
        Option(
            "With --fim, put a file's prefix (p), suffix (s) and middle (m) in this order. The "
            "default is 'psm'.",
            invalidates=Stage.TOKENS,
            needs=_NEEDS_LAYOUT,
        ),
    ]
    fim_tokens: Annotated[
        str | None,
        Option(
            "With --fim, mark the prefix, the suffix and the middle with these three tokens, "
            "given as texts or ids. By default, the tokenizer is searched for the markers of "
            "well-known code models.",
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
            "Keep only the records for which this SQL expression is true, such as \"lang = 'en'\".",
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
            "Drop the documents that contain an item of the evaluation sets in these files. If an "
            "input is a packed folder that was decontaminated, pass 'none' to repack it or add "
            "data to it without its evaluation sets.",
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
            "Read the questions for --decontaminate from this field of the evaluation files. "
            "Common names such as 'question' and 'prompt' are found without it. Write FILE=FIELD "
            "to name the field for one file only.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            default=(),
        ),
    ]


class _DedupeOption(TypedDict, total=False):
    dedupe: Annotated[
        Literal["exact", "near"] | None,
        Option(
            "Drop documents that duplicate an earlier one. 'exact' drops those that differ at "
            "most in white space, and 'near' also drops near-duplicates. Conversations are "
            "compared without their system prompt and tools.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
        ),
    ]


class _MixOptions(TypedDict, total=False):
    budget: Annotated[
        int | str | None,
        Option(
            "Take only this much training data, chosen at random. Give a number of tokens, such "
            "as 10B for ten billion.",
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
            "Mix the data by this field: each of its values is a source, and --share sets each "
            "source's share of the tokens. Pass 'input' to treat each input as a source.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
        ),
    ]
    share: Annotated[
        Sequence[str] | Mapping[str, float],
        Option(
            "Give a source of --mix this share of the tokens, as in 'books=0.3'. 'books@8k=0.3' "
            "takes only its documents of 8,000 tokens or more, and '*=0.4' covers all other "
            "sources.",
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
            "default is 1, which repeats nothing. If the input is a packed folder, its repeats "
            "are kept, unless you give a mix or --max-repeats 1.",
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
            "Hold out validation data, in a second folder that has the output's name with "
            "'-valid' added. Give a share of the documents, such as 1%, or an approximate number "
            "of tokens, such as 5M. If an input is a packed folder, 'none' also trains on the "
            "documents that it had held out.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_CORPUS,
            metavar="SHARE|N",
        ),
    ]


class _ValidationRuleOptions(TypedDict, total=False):
    validation_by: Annotated[
        str | None,
        Option(
            "Keep documents that have the same value in this field in the same split, training or "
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
            "Write N epochs of the chosen documents, one after the other. A strategy that uses a "
            "retriever gives the documents different neighbours in each epoch. The default is 1 "
            "or, if the input is a packed folder, the number that it has.",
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
            "Let each worker use this much memory, such as 8GB. This sets the size of a buffer, "
            "which is the set of documents that are searched and packed together.",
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
            "Say how to divide the documents among buffers when one buffer cannot hold them all: "
            "'similar' puts similar documents in the same buffer, and 'random' divides them at "
            "random.",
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
            "Choose the strategy that assigns documents to chunks. 'related' puts related "
            "documents together, and cuts only those that are longer than a chunk. The others are "
            "baselines: 'best-fit' goes by length alone, 'random' shuffles, concatenates and "
            "cuts, 'pad' puts one document in each chunk, and 'chain' and 'path' are published "
            "methods that order documents by similarity and then cut them.",
            invalidates=Stage.PLANS,
            default="related",
        ),
    ]
    retriever: Annotated[
        "str | Retriever",
        Option(
            "Choose the retriever that finds related documents. 'bm25' compares their words, "
            "'dense' compares their embeddings, 'hybrid' combines the two, and 'rank-bm25' is an "
            "exact but very slow BM25. For your own retriever, give 'module:Class' or the name of "
            "an installed plug-in.",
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
            "Read links from this field, which lists the ids of the documents that each document "
            "links to. A document is packed with the documents that it links to, and placed after "
            "them.",
            invalidates=Stage.BUFFERS,
            needs=Need.RETRIEVER,
        ),
    ]


class _DropLastOption(TypedDict, total=False):
    drop_last: Annotated[
        bool,
        Option(
            "Drop the last, partly filled chunk. This applies only to --exact and to the "
            "strategies that concatenate and cut documents.",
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
            "Give the dense and hybrid retrievers your own embeddings. Name the field that holds "
            "them, or a .npy file with one row for each record.",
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
            "Treat documents that have the same value in this field as related. They may still "
            "end up in different chunks.",
            invalidates=Stage.BUFFERS,
            needs=Need.RETRIEVER,
        ),
    ]
    keep_together: Annotated[
        str | None,
        Option(
            "Put documents that have the same value in this field, such as the files of one "
            "repository, next to each other in one chunk if they fit.",
            invalidates=Stage.BUFFERS,
            needs=Need.WHOLE_SETS,
        ),
    ]
    order_by: Annotated[
        str | None,
        Option(
            "Sort the documents within each group of related documents by this field. Numbers are "
            "sorted numerically.",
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
            "Aim for this share of real tokens in the chunks of the 'related' strategy. The rest "
            "is padding.",
            invalidates=Stage.PLANS,
            needs=Need.FILL_TARGET,
            default=0.99,
            minimum=0.1,
            maximum=1,
            metavar="SHARE",
        ),
    ]
    exact: Annotated[
        bool,
        Option(
            "Fill every chunk exactly, so that only the last one has padding. The 'related' "
            "strategy cuts a few documents to achieve that.",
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
            "Put at most N related documents in a group, and place the groups in chunks "
            "regardless of their topics. Each optimizer step then covers more topics.",
            invalidates=Stage.PLANS,
            needs=Need.FILL_TARGET,
            metavar="N",
            minimum=2,
        ),
    ]
    threshold: Annotated[
        float | None,
        Option(
            "Count two documents as related if the retriever's score for them, from 0 to 1, is "
            "above this value. By default, the threshold is calibrated on shuffled text.",
            invalidates=Stage.PLANS,
            needs=Need.RETRIEVER,
            minimum=0,
            maximum=1,
            metavar="SCORE",
        ),
    ]
    effort: Annotated[
        float,
        Option(
            "Spend this many times the usual work on improving the chunks of the 'related' "
            "strategy.",
            invalidates=Stage.PLANS,
            needs=Need.FILL_TARGET,
            default=1.0,
            minimum=0.1,
            maximum=100,
            metavar="FACTOR",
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
            "Pad the chunks with this token id. The default is the id of the end-of-sequence "
            "token (EOS).",
            invalidates=Stage.SHARDS,
            needs=Need.PADDING,
            minimum=0,
            metavar="ID",
        ),
    ]


class _KeepFieldOption(TypedDict, total=False):
    keep_field: Annotated[
        Sequence[str],
        Option(
            "Store this field of each record in the output, so that it is available in training "
            "samples and in `defrag trace`.",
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
    """All the packing options. `pack` and `estimate` accept each of them as a keyword argument."""

    # Manifests and `help()` list the options in the order of the base classes.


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
    """The options that `pack` takes through `**options`. The everyday ones are named parameters."""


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

    `compare` has its own parameters for strategies, retrievers and links. It drops no documents and
    writes no folder, so it does not take the options for those steps.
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
    """The options of `trial`: all but those that filter, deduplicate, mix or lay out code."""
