"""What the rest of defrag may ask of an input, and what a format declares to give one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._folder.manifest import InputEntry
from .._options.options import InputFormatName, Need, ReadOptions
from .._options.settings import Settings
from .._support.errors import DefragError
from .._support.files import digest_of
from .rows import BLOCK_BYTES, LazyRows, by_columns
from .streams import File


class Source:
    """An input. Its blocks depend on its content alone, never on who reads them."""

    name: str
    size: int
    files: Sequence[File] = ()
    #: For the user.
    format = "records"
    #: What the reader of a report should know.
    notes: Sequence[str] = ()
    #: Which of the options for reading can act on it.
    meets = Need.FILES | Need.TEXT
    #: Whether its blocks may be read after later ones were found, and by another process.
    shares_a_queue = False

    def max_readers(self) -> int:
        """How many tasks can share it, each passing over the blocks of the others at no cost."""
        return 1 + self.size // BLOCK_BYTES

    def parts(self) -> Sequence["Source"]:
        """Its records, as sources that can each be read without the others."""
        return [self]

    def fingerprint(self) -> str:
        """Changes when the content does."""
        raise NotImplementedError

    def blocks(self) -> Iterator[LazyRows]:
        raise NotImplementedError

    def entries(self) -> list[InputEntry]:
        """What the manifest says of it."""
        return [InputEntry(name=self.name, bytes=self.size, fingerprint=self.fingerprint())]


class Wrapper(Source):
    """Another source, with other blocks."""

    def __init__(self, source: Source) -> None:
        shared = "name", "size", "files", "format", "max_readers", "meets", "fingerprint", "notes"
        vars(self).update({name: getattr(source, name) for name in shared}, source=source)
        self.shares_a_queue = source.shares_a_queue

    source: Source

    def entries(self) -> list[InputEntry]:
        return self.source.entries()


def names_of(sources: Sequence[Source]) -> str:
    return sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


def decoded_size(sources: Sequence[Source]) -> int:
    """About, by how far the largest one's first block grows."""
    size, largest = sum(source.size for source in sources), max(sources, key=lambda own: own.size)
    if not (read := next(iter(largest.blocks()), None)):
        return size
    rows = by_columns(read, 2 * BLOCK_BYTES)
    return size * rows.size // max(min(rows.input_bytes, rows.size), 1)


@dataclass
class FileSource(Source):
    """The part of a Source that all one-file formats share."""

    file: File
    shares_a_queue = True

    def __post_init__(self) -> None:
        self.name, self.size, self.files = self.file.name, self.file.size, [self.file]

    def max_readers(self) -> int:
        return 1

    def fingerprint(self) -> str:
        return self.file.fingerprint()

    def stamp(self) -> str:
        """A fingerprint for which no file is opened."""
        return " ".join(f"{file.size}:{file.version}" for file in self.files)


class FileRun(Source):
    """Consecutive files of one format within one input; also the part of a Source that they give."""

    def __init__(self, name: str, files: list[File], prefix: str, chosen: bool) -> None:
        self.name, self.size, self.files = name, sum(file.size for file in files), files
        #: The folder's name, with which the files' names start.
        self.prefix = prefix
        #: Whether the user named their format.
        self.chosen = chosen


@dataclass
class Reading:
    settings: Settings
    #: For files of token ids, which do not say these themselves.
    eos_id: int
    token_dtype: str
    #: Nothing under this folder is read.
    output: Path | None

    def __post_init__(self) -> None:
        self.options: ReadOptions = self.settings.options
        #: Of the options that say which documents a file gives.
        self.digest = digest_of(self.settings.needing(Need.ANY_FILES | Need.RECORDS))
        if self.options["newline_marker"] == "":
            raise DefragError("--newline-marker must not be empty")
        try:
            b"0000".decode(self.options["encoding"] or "utf-8", "ignore")
        except LookupError as error:
            raise DefragError(f"--encoding: {error}") from error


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
