"""What an input format declares, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._options.options import InputFormatName, Need, ReadOptions
from .._options.settings import Settings
from .._support.errors import DefragError
from .._support.files import digest_of
from .folders import below, glob_base
from .source import Source
from .streams import File


@dataclass(frozen=True)
class Reading:
    settings: Settings
    #: For files of token ids, which do not say these themselves.
    eos_id: int
    token_dtype: str

    @property
    def options(self) -> ReadOptions:
        return self.settings.read

    @property
    def digest(self) -> str:
        """Of the options that say which documents a file gives."""
        names = self.settings.needing(Need.ANY_FILES | Need.RECORDS)
        return digest_of({name: self.settings.options()[name] for name in names})

    def __post_init__(self) -> None:
        if self.options["newline_marker"] == "":
            raise DefragError("--newline-marker must not be empty")
        try:
            b"0000".decode(self.options["encoding"] or "utf-8", "ignore")
        except LookupError as error:
            raise DefragError(f"--encoding: {error}") from error


@dataclass(frozen=True)
class FileRun(Source):
    """Consecutive files of one format within one input; also the part of a Source that they give."""

    name: str
    files: Sequence[File]
    #: The folder's name, with which the files' names start.
    prefix: str
    #: Whether the user named their format.
    chosen: bool

    def path_of(self, file: File) -> str:
        """Below the folder that was named, or that precedes a glob's first wildcard."""
        return below(self.prefix or glob_base(self.name), file.name)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class InputFormat:
    name: InputFormatName
    #: The file names that choose it, before any compression's suffix.
    suffixes: tuple[str, ...] = ()
    #: One of these three: a source for each file, one for a run of files, or one for a name that is
    #: no file's, with a path for its copy.
    each: Callable[[File, Reading], Source] | None = None
    together: type[FileRun] | None = None
    fetch: Callable[[str, Reading, Path], Source] | None = None
    local_only: bool = False
