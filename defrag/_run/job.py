"""What every task is given: the options, and where the work of each stage lies."""

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._documents.sides import Sides
from .._folder.manifest import Recipe
from .._folder.output import STAGED, VALID
from .._options.settings import Settings
from .._plan.packer import Packer
from .._plan.retrieval import describe_settings
from .._read.rows import Source, entries_of
from .._support.arrays import Array
from .._support.files import digest_of
from .._support.sealed import load_array
from .._tokenize.block import Store
from .._tokenize.load import stored_tokenizer
from .._tokenize.tokenizer import Tokenizer
from .._tokenize.tokenizing import Tokenizing
from .._version import __version__

_OF_SINGLE_BLOCKS = ("include", "exclude", "limit", "on_error", "too_long")


class Folders(NamedTuple):
    tokens: Path
    buffers: Path
    plans: Path
    shards: Path


def recipe_of(
    settings: Settings, packer: Packer, tokenizer: Tokenizer, sources: Sequence[Source]
) -> Recipe:
    """A stage's folder is named by a digest of the stage before and of what else it depends on."""
    identity, inputs = tokenizer.identity(), [e for source in sources for e in entries_of(source)]
    # A block is named after its source. It knows itself which fields it holds, and whether it depends
    # on the chunk size, or on what is done with bad records.
    stated = {**settings.read, **settings.tokenize}
    tokens = digest_of(
        [__version__, identity, {k: v for k, v in stated.items() if k not in _OF_SINGLE_BLOCKS}]
    )
    buffers = digest_of([tokens, inputs, stated, asdict(packer.router), settings.split])
    plans = digest_of([buffers, {**settings.plan, "retriever": packer.traits.fingerprint}])
    return {
        "defrag_version": __version__,
        "settings": describe_settings(settings),
        "tokenizer": identity,
        "inputs": inputs,
        "stages": [f"tokens-{tokens}", f"buffers-{buffers}", f"plans-{plans}"],
    }


@dataclass
class Job:
    folders: Folders
    settings: Settings
    tokenizer: Tokenizer
    packer: Packer
    #: The kept fields of the packed folders among the inputs.
    carried: tuple[str, ...] = ()
    is_validation: bool = False
    #: Set to end the tasks on this process's threads early.
    stop: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes, so other processes read it from the work folder, once.
        identity = json.dumps(self.tokenizer.identity())
        return _revived, (self.folders, self.settings, identity, self.carried, self.is_validation)

    def for_validation(self) -> "Job":
        """It shares the tokens, and has folders of its own for the later stages."""
        tokens, *later = self.folders
        folders = Folders(tokens, *(folder / VALID for folder in later))
        for folder in (*folders, folders.shards / STAGED):
            folder.mkdir(exist_ok=True)
        return replace(self, folders=folders, is_validation=True)

    @property
    def name(self) -> str:
        shards = self.folders.shards
        return f"{shards.parent.name}-{VALID}" if self.is_validation else shards.name

    @property
    def sides(self) -> Sides | None:
        return Sides.of(self.settings)

    @property
    def kept(self) -> list[str]:
        return list(dict.fromkeys([*self.carried, *self.settings.write["keep_field"]]))

    def docs(self, store: Store, positions: Sequence[int]) -> Array:
        """The numbers of these blocks' documents that have tokens, and are on this job's side."""
        found = [store.docs([position]) for position in positions]
        if sides := self.sides:
            pieces = self.tokenizer.vocabulary.pieces
            held = (sides.held_out(store.buffer(docs, pieces, sides.fields)) for docs in found)
            found = [docs[own == self.is_validation] for docs, own in zip(found, held, strict=True)]
        return np.concatenate(found)

    @property
    def tokenizing(self) -> Tokenizing:
        options, packer = self.settings.tokenize, self.packer
        own = (
            packer.fields,
            self.settings.write["keep_field"],
            [self.settings.split["validation_by"]],
        )
        in_spans = [*self.kept, packer.options["within"] or ""]
        fields = [name for names in own for name in names if name]
        return Tokenizing(
            self.tokenizer, options, packer.chunk_size, fields, packer.cuts, self.carried, in_spans
        )

    @property
    def staged(self) -> Path:
        return self.folders.shards / STAGED

    @property
    def fast(self) -> bool:
        """False once the fast tokenizer back end has been caught in a mistake."""
        return not self.blocks(False).exists()

    def blocks(self, fast: bool) -> Path:
        return self.folders.tokens / ("fast" if fast else "reference")

    def store(self) -> Store:
        return Store(self.blocks(self.fast), load_array(self.folders.tokens / "index.npy"))


def _revived(folders: Folders, settings: Settings, identity: str, *others: Any) -> Job:
    return Job(
        folders, settings, _tokenizer(folders.shards, identity), Packer.of(settings), *others
    )


@functools.lru_cache(maxsize=2)
def _tokenizer(work: Path, identity: str) -> Tokenizer:
    return stored_tokenizer(work / STAGED, json.loads(identity))
