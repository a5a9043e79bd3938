"""`PackedFolder` and `verify`: a finished folder as users see it."""

import copy
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack, cast, get_args

import numpy as np

from defrag.folder.context import with_context
from defrag.folder.manifest import recipe_text
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Report
from defrag.folder.shards import Chunk
from defrag.folder.trace import LeftOut, Span, chunk_spans, document_spans, left_out_among
from defrag.options import StrPath, described
from defrag.read.inputs import Inputs
from defrag.report.audit import Verified, audit
from defrag.report.card import card
from defrag.report.explain import ExplainedSpan, Notable, explain, notable
from defrag.report.pages import folder_page
from defrag.support.errors import DefragError, checked, checked_argument
from defrag.support.files import refuse_unwritable, write_text
from defrag.support.stores import Url, place_of
from defrag.support.workers import ALONE, Running, start_workers
from defrag.tokenize.load import stored_tokenizer
from defrag.tokenize.tokenizer import Tokenizer


class PackedFolder:
    """A finished packed folder: a sequence of chunks in training order."""

    def __init__(self, path: StrPath) -> None:
        self._stored = stored(place := place_of(path))
        #: A Path or, for a folder in a store, its URL.
        self.path: Any = place.text if isinstance(place, Url) else place

    def __repr__(self) -> str:
        return f"<PackedFolder {self.path}: {len(self)} chunks of {self.chunk_size} tokens>"

    def __fspath__(self) -> str:
        return self.path if isinstance(self.path, str) else str(self._stored.location)

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> Chunk:
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"{self.path} has chunks 0 to {count - 1}, not {index}")
        return self._stored[index % count]

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.__getitem__, range(len(self)))

    @property
    def chunk_size(self) -> int:
        return self._stored.chunk_size

    @property
    def pad_id(self) -> int:
        return self._stored.layout["pad_id"]

    @described
    def report(self) -> Report:
        """The figures that `defrag report --json` prints."""
        manifest = self._stored.manifest
        if "context" not in (found := manifest["report"]):  # as in the first release's folders
            found = with_context(manifest, self._stored.checked_file, ALONE)
        unmeasured = dict.fromkeys(
            ("threshold", "boilerplate", "links", "sets", "validation", "mix", "contamination")
        )
        return cast(Report, copy.deepcopy({**unmeasured, **found, "ledger": manifest["ledger"]}))

    def write_page(self, path: StrPath, *, overwrite: bool = False) -> None:
        """What `defrag report --html` writes: one page about the folder. It holds some of its text."""
        refuse_unwritable([path], overwrite)
        write_text(path, folder_page(self._stored, self._tokenizer, self.report()))

    def find(self, by: Notable, count: int = 3, seed: int = 0) -> list[int]:
        """The numbers of `count` chunks worth a look: with the largest groups, with those whose
        scores and fits are lowest, or drawn by `seed`."""
        checked_argument("by", by, kind=str, choices=get_args(Notable))
        count = min(checked(by, count, kind=int, low=1), len(self))
        if by != "random":
            return notable((shard.plan() for shard in self._stored.shards()), by, count)
        rng = np.random.default_rng(checked("seed", seed, kind=int, low=0))
        return list(rng.choice(len(self), count, replace=False).tolist())

    @described
    def explain(self, index: int) -> list[ExplainedSpan]:
        """What `defrag show --json` prints: a chunk's documents, and why they are together."""
        return explain(self._stored, self._tokenizer, [index])[0]

    @described
    def trace(
        self,
        *,
        chunk: int | Sequence[int] | None = None,
        doc: int | Sequence[int] | None = None,
        id: str | Sequence[str] | None = None,
    ) -> list[Span]:
        """The spans of chunks, or of documents by number (`doc`) or `id`, with their origins.

        A document that `left_out` knows has none.
        """
        if len(given := [one for one in (chunk, doc, id) if one is not None]) != 1:
            raise DefragError("name one of --id, --doc and --chunk")
        wanted: list[Any] = list(given[0]) if np.ndim(given[0]) else given  # type: ignore[arg-type]
        if chunk is not None:
            return [span for number in wanted for span in chunk_spans(self._stored, number)]
        if doc is None:
            return document_spans(self._stored, "id", list(map(str, wanted)))
        docs = [checked("doc", one, kind=int, low=0, high=(1 << 63) - 1) for one in wanted]
        return document_spans(self._stored, "doc", docs)

    @described
    def left_out(self, *, doc: Sequence[int] = (), id: Sequence[str] = ()) -> list[LeftOut]:
        """Those of these records that `pack` did not choose, with the reasons."""
        ids = {id} if isinstance(id, str) else set(map(str, id))
        wanted: dict[str, set[Any]] = {"doc": set(np.ravel(doc).tolist()), "id": ids}
        return [
            row
            for by in wanted
            if wanted[by]
            for row in left_out_among(self._stored, by, wanted[by])
        ]

    def recipe(self) -> str:
        """What `defrag report --recipe` prints: the TOML for `pack --config` that makes it again."""
        return recipe_text(self._stored.manifest)

    def card(self) -> str:
        """What `defrag report --card` prints: a data card in Markdown."""
        return card(self._stored, self.report())

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return stored_tokenizer(self._stored.location, self._stored.layout["tokenizer"])


Folder = StrPath | PackedFolder


def stored(folder: Folder | Url) -> StoredFolder:
    """With all its files there, at their sizes."""
    (found := _as_it_is(folder)).refuse_incomplete()
    return found


def _as_it_is(folder: Folder | Url) -> StoredFolder:
    return folder._stored if isinstance(folder, PackedFolder) else StoredFolder(place_of(folder))


@described
def verify(
    folder: Folder,
    inputs: Inputs | None = None,
    *,
    work: StrPath | None = None,
    **options: Unpack[Running],
) -> Verified:
    """Raise DefragError, naming the fault, unless the `folder` is sound; else say what was checked.

    With `inputs`, as `pack` was given them, every source token is accounted for too. `work` is a
    folder for scratch files, which all workers must see: by default a temporary one, or for a
    cluster one beside the `folder`.
    """
    with start_workers(**options) as workers:
        return audit(_as_it_is(folder), inputs, work, workers)
