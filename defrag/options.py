"""Every option that shapes a packing, by stage. Flags, checks and `help()` all follow from these.

What follows from the declarations in `options.py`: the checked settings of a run, the text of
`help()`, and the strategy or format that a name stands for, in the file that implements it.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum, Flag, auto
from functools import partial
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    TypedDict,
    TypeVar,
    Union,
    get_args,
    get_origin,
    is_typeddict,
)

from defrag.support.errors import DefragError, checked, count_of, flag_of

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


MAX_CHUNK_SIZE = 1 << 24
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _checked(name: str, option: Option, given: Mapping[str, Any]) -> Any:
    value, kind = given.get(name, option.default), option.kind
    if value is None and option.default is None:
        return None
    if option.repeats:
        if isinstance(value, Mapping):
            value = _assignments(value)
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(checked(name, one, kind=kind) for one in (value if is_several else [value]))
    value = count_of(name, value, option.counts) if option.counts else value
    return checked(name, value, kind=kind, choices=option.choices, low=option.low, high=option.high)


def _assignments(given: Mapping[str, Any]) -> list[str]:
    """TOML takes a key with a dot for a table."""
    found = []
    for key, own in given.items():
        found += (
            [f"{key}.{one}" for one in _assignments(own)]
            if isinstance(own, Mapping)
            else [f"{key}={own}"]
        )
    return found


def declared(options: type) -> dict[str, Option]:
    found = {}
    for name, annotated in options.__annotations__.items():
        hint, option = get_args(annotated)
        first, *others = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        form = get_origin(first)
        is_plain = isinstance(first, type) and not {int, float} & {*others}
        kind = str if form else first if is_plain else object
        choices = get_args(first) if form is Literal else ()
        found[name] = option._replace(kind=kind, choices=choices, repeats=form is Sequence)
    return found


OPTIONS = declared(PackOptions)


def refuse_unknown(name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = "".join(f"; did you mean {n!r}?" for n in get_close_matches(name, known, 1))
        raise DefragError(f"there is no option {name!r}{hint}")


def typed(name: str, value: object) -> object:
    """An option's value, from text where its flag would take that."""
    kind = OPTIONS[name].kind if name in OPTIONS else int
    if name in OPTIONS and OPTIONS[name].counts:
        return count_of(name, value, OPTIONS[name].counts)
    if not isinstance(value, str) or kind not in (int, float, bool):
        return value
    try:
        return {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError) as error:
        problem = f"must be of type {kind.__name__}, not {value!r}"
        raise DefragError(f"{flag_of(name)} {problem}") from error


@dataclass(frozen=True)
class Settings:
    """Every option has a value. A stage asks for its own part of them by its type."""

    chunk_size: int
    options: PackOptions

    @classmethod
    def of(cls, chunk_size: int, given: Mapping[str, object]) -> "Settings":
        for name in given:
            refuse_unknown(name, OPTIONS)
        found: Any = {name: _checked(name, option, given) for name, option in OPTIONS.items()}
        return cls(checked("chunk_size", chunk_size, kind=int, low=2, high=MAX_CHUNK_SIZE), found)

    @property
    def chooses(self) -> list[str]:
        """The options that are given to choose among the documents."""
        return [name for name in ChoiceOptions.__annotations__ if self.options.get(name)]

    def but(self, **changes: object) -> "Settings":
        return self.of(self.chunk_size, {**self.options, **changes})

    def spoiling(self, stage: Stage) -> dict[str, object]:
        return {n: v for n, v in self.options.items() if OPTIONS[n].spoils is stage}

    def needing(self, needs: Need) -> dict[str, object]:
        """The options that were given, and act on any of these."""
        given = {n: v for n, v in self.options.items() if v != OPTIONS[n].default}
        given = {
            n: v for n, v in given.items() if v != "" or n == "separator"
        }  # '' switches others off
        return {name: given[name] for name in given if OPTIONS[name].needs & needs}

    def refuse(self, lacking: Need, where: str) -> None:
        for name in self.needing(lacking):
            raise DefragError(f"{flag_of(name)} has no effect {where}")

    def without(self, lacking: Need) -> "Settings":
        return self.but(**{name: OPTIONS[name].default for name in self.needing(lacking)})

    def refuse_those_of_pack(self, caller: str) -> None:
        """For a caller that sees its input a part at a time."""
        self.refuse(Need.WHOLE_CORPUS, f"in {caller}; it needs `pack`")
        if str(self.options["embeddings"]).lower().endswith(".npy"):
            raise DefragError(f"a file of embeddings needs `pack`, not {caller}")


def described(function: F) -> F:
    """Let `help()` show what the types of its options and result declare."""
    hints, parts = function.__annotations__, [inspect.cleandoc(function.__doc__ or "")]
    for title, name in (("Options", "options"), ("Result", "return")):
        if lines := list(_keys(hints.get(name), "    ")):
            parts.append("\n".join([f"{title}:", *lines]))
    function.__doc__ = "\n\n".join(parts)
    return function


def _keys(hint: Any, indent: str) -> Iterator[str]:
    """The described keys of each TypedDict within the hint."""
    for inner in get_args(hint):
        yield from _keys(inner, indent)
    for name, value in hint.__annotations__.items() if is_typeddict(hint) else ():
        kind, text = get_args(get_args(value)[0] if get_origin(value) is NotRequired else value)
        shown = re.sub(r"\b(\w+\.)+|ForwardRef\('|'\)", "", inspect.formatannotation(kind))
        if isinstance(text, Option):
            shown, text = f"{shown} = {text.default!r}", text.text
        yield f"{indent}{name} ({shown}): {text}"
        yield from _keys(kind, indent + "    ")
