"""What the rest of defrag may ask of an input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._folder.manifest import InputEntry
from .._options.options import Need
from .rows import BLOCK_BYTES, LazyRows
from .streams import File

_MAX_STREAM_READERS = 8  # each decompresses the whole file, so more of them only waste time


class Source:
    """An input. Its blocks depend on its content alone, never on who reads them."""

    #: Which of the options for reading can act on it.
    meets = Need.FILES | Need.TEXT
    #: Whether its blocks may be read after later ones were found, so that threads can take turns.
    shares_a_queue = False

    if TYPE_CHECKING:  # each is a field of some sources, and a property of others

        @property
        def name(self) -> str: ...

        @property
        def size(self) -> int: ...

        @property
        def files(self) -> Sequence[File]: ...

        @property
        def max_readers(self) -> int:
            """How many tasks can usefully share it: each passes over the blocks of the others."""

    def fingerprint(self) -> str:
        """Changes when the content does."""
        raise NotImplementedError

    def blocks(self) -> Iterator[LazyRows]:
        raise NotImplementedError

    def entries(self) -> list[InputEntry]:
        """What the manifest says of it."""
        return [InputEntry(name=self.name, bytes=self.size, fingerprint=self.fingerprint())]

    def notes(self) -> list[str]:
        """What the reader of a report should know."""
        return []


@dataclass(frozen=True)
class FileSource(Source):
    """The part of a Source that all one-file formats share."""

    file: File

    @property
    def files(self) -> list[File]:
        return [self.file]

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def max_readers(self) -> int:
        return min(_MAX_STREAM_READERS, 1 + 4 * self.size // BLOCK_BYTES)

    def fingerprint(self) -> str:
        return self.file.fingerprint()

    def stamp(self) -> str:
        """A fingerprint for which no file is opened."""
        return " ".join(f"{file.size}:{file.version}" for file in self.files)
