"""A finished packed folder as users see it: the class `PackedFolder`, and the function `verify`.

This is the public face of the package `defrag.folder`, which reads the files, and of
`defrag.report`, which audits and presents them.
"""

import copy
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack, cast, get_args

import numpy as np

from defrag.folder.manifest import format_recipe
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Report, StoredReport, add_context_to_report
from defrag.folder.shards import Chunk
from defrag.folder.trace import LeftOut, Span, find_left_out, trace_chunk, trace_documents
from defrag.options import StrPath
from defrag.read.inputs import Inputs
from defrag.report.audit import Verified, audit_folder
from defrag.report.card import build_data_card
from defrag.report.explain import ChunkCriterion, ExplainedSpan, explain_chunks, find_notable_chunks
from defrag.report.pages import render_folder_page
from defrag.settings import document_options_and_result
from defrag.support.errors import DefragError, check_argument, check_value
from defrag.support.files import check_output_files, parse_location, write_text
from defrag.support.stores import Url
from defrag.support.workers import INLINE_WORKERS, WorkerOptions, start_workers
from defrag.tokenize.tokenizer import Tokenizer, load_stored_tokenizer

# Users get None for these sections if the stored report lacks them, as that of a blend does.
_OPTIONAL_REPORT_SECTIONS = (
    "threshold",
    "boilerplate",
    "links",
    "sets",
    "validation",
    "mix",
    "contamination",
)
_MAX_DOC_NUMBER = (1 << 63) - 1


class PackedFolder:
    """A finished packed folder, which is a sequence of chunks in training order.

    Open one with `PackedFolder(path)`, where the path may be a URL in an object store. `len(folder)`
    is the number of chunks, and `folder[i]` reads one as a `Chunk`.

    Attributes:
        path: The folder as a Path or, if it is in an object store, its URL as a string.
    """

    def __init__(self, path: StrPath) -> None:
        place = parse_location(path)
        self._stored = open_complete_folder(place)
        self.path: Any = place.text if isinstance(place, Url) else place

    def __repr__(self) -> str:
        return f"<PackedFolder {self.path}: {len(self)} chunks of {self.chunk_size} tokens>"

    def __fspath__(self) -> str:
        """Return the folder's URL or path, so that it can be passed as any path can.

        The path stays as it was typed, because a manifest may record it. It is made absolute only if
        the working folder has changed since this folder was opened.
        """
        if isinstance(self.path, str) or self.path.absolute() == self._stored.location:
            return str(self.path)
        return str(self._stored.location)

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> Chunk:
        """Read and check one chunk. A negative index counts from the end."""
        index = operator.index(index)
        chunk_count = len(self)
        if not -chunk_count <= index < chunk_count:
            raise IndexError(f"{self.path} has chunks 0 to {chunk_count - 1}, not {index}.")
        return self._stored[index % chunk_count]

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.__getitem__, range(len(self)))

    @property
    def chunk_size(self) -> int:
        """The number of tokens in each chunk, with its padding."""
        return self._stored.chunk_size

    @property
    def pad_id(self) -> int:
        """The token id with which chunks are padded."""
        return self._stored.layout["pad_id"]

    @document_options_and_result
    def report(self) -> Report:
        """Return the figures that `defrag report --json` prints."""
        report: dict[str, Any] = dict.fromkeys(_OPTIONAL_REPORT_SECTIONS)
        report.update(_get_report_with_context(self._stored))
        eos_id = self._tokenizer.eos_id
        report["eos"] = {"id": eos_id, "token": self._tokenizer.decode([eos_id])}
        report["is_repack"] = any("packed" in entry for entry in self._stored.manifest["inputs"])
        report["ledger"] = self._stored.manifest["ledger"]
        return cast(Report, copy.deepcopy(report))

    def write_page(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the HTML page of `defrag report --html`. It quotes some of the folder's text."""
        check_output_files([path], overwrite)
        write_text(path, render_folder_page(self._stored, self._tokenizer, self.report()))

    def find(self, by: ChunkCriterion, count: int = 3, seed: int = 0) -> list[int]:
        """Return the numbers of some chunks that are worth a look, to pass to `explain`.

        Args:
            by: "largest" finds the chunks with the largest groups of related documents, "weakest"
                those whose groups are the least related, and "random" draws chunks at random.
            count: The number of chunks to find.
            seed: The seed of the random draw.
        """
        check_argument("by", by, kind=str, choices=get_args(ChunkCriterion))
        count = min(check_value(by, count, kind=int, low=1), len(self))
        if by == "random":
            rng = np.random.default_rng(check_value("seed", seed, kind=int, low=0))
            return list(rng.choice(len(self), count, replace=False).tolist())
        plans = (shard.plan() for shard in self._stored.shards())
        return find_notable_chunks(plans, by, count)

    @document_options_and_result
    def explain(self, index: int) -> list[ExplainedSpan]:
        """Return the documents of chunk `index` and why they are together, as `defrag show --json` does."""
        return explain_chunks(self._stored, self._tokenizer, [index])[0]

    @document_options_and_result
    def trace(
        self,
        *,
        chunk: int | Sequence[int] | None = None,
        doc: int | Sequence[int] | None = None,
        id: str | Sequence[str] | None = None,
    ) -> list[Span]:
        """Return where some documents lie, or what some chunks hold, with the input files and lines.

        The result has a span for each fragment, which is a document or a piece of one. Pass exactly
        one argument, with one value or several. A document that was dropped has no spans, and
        `left_out` tells why.

        Args:
            chunk: The numbers of chunks.
            doc: The positions of records in the input, counted from 0.
            id: The ids that the input gave its records.
        """
        arguments: list[Any] = [value for value in (chunk, doc, id) if value is not None]
        if len(arguments) != 1:
            raise DefragError("Name exactly one of --id, --doc and --chunk.")
        (argument,) = arguments
        wanted = [argument] if np.ndim(argument) == 0 else list(argument)

        if chunk is not None:
            return [span for number in wanted for span in trace_chunk(self._stored, number)]
        if doc is not None:
            docs = [check_value("doc", n, kind=int, low=0, high=_MAX_DOC_NUMBER) for n in wanted]
            return trace_documents(self._stored, "doc", docs)
        return trace_documents(self._stored, "id", [str(value) for value in wanted])

    @document_options_and_result
    def left_out(self, *, doc: Sequence[int] = (), id: Sequence[str] = ()) -> list[LeftOut]:
        """Return those of the named records that `pack` dropped, each with the reason.

        Args:
            doc: The positions of records in the input, counted from 0.
            id: The ids that the input gave its records.
        """
        docs = set(np.ravel(doc).tolist())
        ids = {id} if isinstance(id, str) else {str(value) for value in id}
        records = []
        if docs:
            records += find_left_out(self._stored, "doc", docs)
        if ids:
            records += find_left_out(self._stored, "id", ids)
        return records

    def recipe(self) -> str:
        """Return the TOML text with which `pack --config` makes this folder again.

        `defrag report --recipe` prints the same. Its paths are absolute. If `pack` was given
        relative paths and wrote outside its working folder, call this from that working folder.
        """
        return format_recipe(self._stored.manifest, self._stored.location)

    def card(self) -> str:
        """Return a data card in Markdown, as `defrag report --card` prints it."""
        return build_data_card(self._stored, self.report())

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_stored_tokenizer(self._stored.location, self._stored.layout["tokenizer"])


#: What the public functions accept as a packed folder: its path, its URL, or the opened folder.
FolderLike = StrPath | PackedFolder


@document_options_and_result
def verify(
    folder: FolderLike,
    inputs: Inputs | None = None,
    *,
    independent: bool = False,
    work: StrPath | None = None,
    **options: Unpack[WorkerOptions],
) -> Verified:
    """Check a packed folder, and return what was checked. Raise DefragError if it has a fault.

    Args:
        folder: The packed folder, as a path, a URL or a `PackedFolder`.
        inputs: The inputs as `pack` was given them. With these, the check also confirms that every
            token of the inputs is either in a chunk or recorded as left out.
        independent: Tokenize all inputs with the `tokenizers` library, and not only a sample. This
            also audits the fast tokenizer that `pack` uses, and can take ten times as long.
        work: A folder for scratch files, which all workers must be able to see. The default is a
            temporary folder or, on a cluster, one beside `folder`.
    """
    with start_workers(**options) as workers:
        return audit_folder(_open_unchecked(folder), inputs, work, workers, independent)


def open_complete_folder(folder: FolderLike | Url) -> StoredFolder:
    """Open a folder for reading, and raise DefragError if a file is missing or has a wrong size."""
    stored_folder = _open_unchecked(folder)
    stored_folder.check_complete()
    return stored_folder


def _open_unchecked(folder: FolderLike | Url) -> StoredFolder:
    """Open a folder without looking at any file but its manifest."""
    if isinstance(folder, PackedFolder):
        return folder._stored
    return StoredFolder(parse_location(folder))


def _get_report_with_context(folder: StoredFolder) -> StoredReport:
    """Return the stored report, and measure its context statistics if it has none."""
    if folder.traits.lacks_context_statistics:
        return add_context_to_report(folder.manifest, folder.get_checked_path, INLINE_WORKERS)
    return folder.manifest["report"]
