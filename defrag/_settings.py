"""Every option that shapes a packing. The command line builds its flags from this table."""

import difflib
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any

from ._errors import DefragError

STRATEGIES = ("related", "best-fit", "random", "pad", "chain", "path")
FORMATS = (
    "jsonl", "json", "csv", "parquet", "arrow", "text", "lines", "megatron", "tokens", "id-rows",
    "pt-batches", "dataset",
)  # fmt: skip
EXPORT_FORMATS = (
    "megatron", "minillm", "parquet", "nanotron", "bin", "longalign", "sorted", "pt-batches", "masked",
)  # fmt: skip
MAX_CHUNK_SIZE = 1 << 24


def option(default: Any, kind: type, text: str, **rules: Any) -> Any:
    """A setting with its help text. Rules: choices, low, high, many, metavar."""
    return field(default=default, metadata={"kind": kind, "help": text, **rules})


@dataclass(frozen=True, kw_only=True)
class Settings:
    chunk_size: int
    strategy: str = option("related", str, "How chunks are filled.", choices=STRATEGIES)
    retriever: Any = option(
        "bm25",
        object,
        "bm25, dense, hybrid, rank-bm25, an entry point, or module:Class.",
        metavar="NAME",
    )
    embedding_model: str | None = option(
        None, str, "For dense and hybrid. Default: all-MiniLM-L6-v2.", metavar="NAME"
    )
    embedding_tokens: int | None = option(
        None, int, "Tokens it reads of each document. Default: 64.", low=4
    )
    embeddings: str | None = option(
        None, str, "Your own for dense and hybrid: a field, or a .npy file.", metavar="FIELD|FILE"
    )
    related_by: str | None = option(
        None, str, "Documents that share this field's value are related.", metavar="FIELD"
    )
    within: str | None = option(
        None, str, "A chunk holds only one of this field's values.", metavar="FIELD"
    )
    seed: int = option(0, int, "Seed of every random choice.", low=0)
    fill: float = option(
        0.99, float, "Share of chunk space that 'related' fills with real tokens.", low=0.1, high=1
    )
    exact: bool = option(False, bool, "Let 'related' cut documents to leave no padding.")
    drop_last: bool = option(
        False, bool, "With --exact or a strategy that cuts, leave out the last, partial chunk."
    )
    threshold: float | None = option(
        None, float, "Score above which documents share a group. Default: the retriever's own.",
        low=0, high=1,
    )  # fmt: skip
    effort: float = option(
        1.0, float, "Time spent on relatedness, against the default.", low=0.1, high=100
    )
    memory: str | int = option(
        "2GB", object, "Memory for each worker; sizes the buffer.", metavar="SIZE"
    )

    buffer_size: int | None = option(
        None, int, "Most documents in a buffer. Default: what the memory holds.", low=1
    )

    routing: str = option(
        "similar", str, "How documents are dealt to several buffers.", choices=("similar", "random")
    )

    eos: str | int | None = option(
        None, object, "End-of-document token or id. Default: the tokenizer's own.", metavar="TOKEN"
    )
    bos: bool = option(False, bool, "Start each document with the tokenizer's BOS token.")
    pad_id: int | None = option(None, int, "Token id of padding. Default: EOS.", low=0)

    format: str | None = option(
        None, str, "Format of the input files. Default: by their names.", choices=FORMATS
    )
    text_field: str | None = option(
        None, str, "Field with the text or token ids; dots reach nested ones.", metavar="FIELD"
    )
    id_field: str | None = option(None, str, "Field with the document's id.", metavar="FIELD")
    include: Sequence[str] = option(
        (), str, "In folders, read only files that match.", many=True, metavar="GLOB"
    )
    exclude: Sequence[str] = option(
        (), str, "In folders, skip files that match.", many=True, metavar="GLOB"
    )

    newline_marker: str | None = option(
        None, str, "Text has one document a line, and this stands for a newline.", metavar="TEXT"
    )
    token_dtype: str | None = option(
        None,
        str,
        "Of flat token files. Default: the smallest that fits.",
        choices=("uint16", "uint32", "int32", "int64"),
    )
    split: str | None = option(None, str, "The split of a Hugging Face data set.", metavar="NAME")
    subset: str | None = option(None, str, "Its configuration.", metavar="NAME")
    limit: int | None = option(None, int, "Read only the first so many records.", low=1)
    on_error: str = option(
        "stop", str, "'skip' sets bad records aside in a file.", choices=("stop", "skip")
    )

    chat_template: str | None = option(
        None, str, "A Jinja file. Default: the tokenizer's.", metavar="FILE"
    )
    too_long: str = option(
        "stop",
        str,
        "For a fine-tuning example longer than a chunk.",
        choices=("stop", "truncate", "skip"),
    )
    allow_control_tokens: bool = option(
        False, bool, "Count messages that spell a special token, instead of refusing them."
    )

    @classmethod
    def of(cls, chunk_size: int, options: Mapping[str, Any]) -> "Settings":
        known = [setting.name for setting in fields(cls)]
        for name in options:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise DefragError(f"there is no option {name!r}{hint}")
        return cls(chunk_size=chunk_size, **options)

    def __post_init__(self) -> None:
        size = checked("chunk_size", self.chunk_size, kind=int, low=2, high=MAX_CHUNK_SIZE)
        object.__setattr__(self, "chunk_size", size)
        for setting in self.options():
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                object.__setattr__(
                    self, setting.name, checked(setting.name, value, **setting.metadata)
                )
        if self.exact and self.strategy in ("best-fit", "pad"):
            raise DefragError(
                f"--exact cuts documents, which the {self.strategy} strategy never does"
            )
        if self.drop_last and not self.cuts:
            raise DefragError("--drop-last needs --exact, or the random, chain or path strategy")
        if self.newline_marker == "":
            raise DefragError("--newline-marker must not be empty")
        if self.memory_bytes < 1 << 29:
            raise DefragError(f"--memory must be at least 512MB, not {self.memory}")

    @classmethod
    def options(cls) -> list[Field[Any]]:
        return [setting for setting in fields(cls) if setting.metadata]

    def padding(self, eos_id: int) -> int:
        return eos_id if self.pad_id is None else self.pad_id

    def seed_for(self, stage: str, number: int) -> list[int]:
        """Each task has its own random stream, so the order in which tasks run cannot matter."""
        return [self.seed, number, *stage.encode()]

    @property
    def tunes_dense(self) -> bool:
        return bool(self.embedding_model or self.embedding_tokens or self.embeddings)

    @property
    def cuts(self) -> bool:
        """Whether every chunk but the last is filled by cutting documents."""
        return self.exact or self.strategy in ("random", "chain", "path")

    @property
    def retrieves(self) -> bool:
        return self.strategy in ("related", "chain", "path")

    @property
    def memory_bytes(self) -> int:
        match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])i?)?B?", str(self.memory), re.IGNORECASE)
        if not match:
            raise DefragError(f"--memory must be a size such as 4GB, not {self.memory!r}")
        return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def checked(name: str, value: Any, *, kind: type, **rules: Any) -> Any:
    """The value as a plain `kind`, or an error that names the option as its flag does."""
    flag = name if rules.get("python_only") else "--" + name.replace("_", "-")
    if rules.get("many"):
        values = [value] if isinstance(value, str) else value
        return tuple(checked(name, one, kind=kind) for one in values)
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    accepted: Any = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind in (int, float)):
        raise DefragError(f"{flag} must be of type {kind.__name__}, not {value!r}")
    if "choices" in rules and value not in rules["choices"]:
        raise DefragError(f"{flag} must be one of {', '.join(rules['choices'])}, not {value!r}")
    if "low" in rules and not value >= rules["low"]:
        raise DefragError(f"{flag} must be at least {rules['low']}, not {value}")
    if "high" in rules and not value <= rules["high"]:
        raise DefragError(f"{flag} must be at most {rules['high']}, not {value}")
    return kind(value) if kind in (int, float) else value


def checked_argument(name: str, value: Any, *, kind: type, **rules: Any) -> Any:
    """The same for an argument that has no flag."""
    return checked(name, value, kind=kind, python_only=True, **rules)
