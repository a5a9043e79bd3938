"""What every task is given: the options, and where the work of each stage lies."""

import functools
import json
import os
import threading
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from .._documents.fates import Fate
from .._documents.fields import KEPT, TIE, Field
from .._documents.kept import refuse_taken
from .._documents.removals import Removals
from .._documents.ties import TIE_OPTIONS
from .._folder.manifest import InputEntry, Recipe
from .._folder.output import JOB, STAGED, VALID
from .._options.options import Stage
from .._options.settings import Settings
from .._plan.packer import Packer
from .._plan.retrieval import describe_retriever
from .._read.streams import File
from .._support.arrays import Array
from .._support.files import digest_of
from .._support.lazy import lazy
from .._support.sealed import load_array, load_value
from .._tokenize.block import Block
from .._tokenize.load import stored_tokenizer
from .._tokenize.store import Store
from .._tokenize.tokenizer import Tokenizer
from .._tokenize.tokenizing import Tokenizing
from .._version import __version__
from .inheriting import Heritage


class Folders(NamedTuple):
    tokens: Path
    buffers: Path
    plans: Path
    shards: Path


class Destination(NamedTuple):
    """A packed folder to be made: the fate of its documents, and the folders of its own work."""

    fate: Fate
    name: str
    buffers: Path
    plans: Path
    shards: Path

    @property
    def staged(self) -> Path:
        return self.shards / STAGED


@dataclass
class Job:
    folders: Folders
    settings: Settings
    heritage: Heritage
    tokenizer: Tokenizer
    packer: Packer
    #: Set to end the tasks on this process's threads early.
    stop: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes, so other processes read it from the work folder, once.
        identity = json.dumps(self.tokenizer.identity())
        return _revived, (self.folders, self.settings, self.heritage, identity)

    @property
    def tokenizing(self) -> Tokenizing:
        return tokenizing_for(self.settings, self.heritage, self.tokenizer, self.packer)

    @property
    def fast(self) -> bool:
        """False once the fast tokenizer back end has been caught in a mistake."""
        return not self.blocks(False).exists()

    def blocks(self, fast: bool) -> Path:
        return self.folders.tokens / ("fast" if fast else "reference")

    def block_path(self, fast: bool, source: int, number: int) -> Path:
        return self.blocks(fast) / f"{source}-{number}.arrow"

    @lazy
    def recipe(self) -> Recipe:
        """Read where it is needed, since it grows with the inputs."""
        return cast(Recipe, load_value(self.folders.shards.with_name(JOB)))

    def store(self) -> Store:
        index, fast = load_array(self.folders.tokens / "index.npy"), self.fast

        def block(position: int) -> Block:
            return Block.open(self.block_path(fast, *index[["source", "number"]][position]))

        return Store(index, block, self.tokenizer.vocabulary.pieces)

    def fates_path(self, position: int) -> Path:
        return self.folders.buffers / f"fates-{position}.npy"

    def docs(self, store: Store, positions: Sequence[int], fate: Fate) -> Array:
        """The numbers of these blocks' documents that have this fate."""
        rows = ((p, np.flatnonzero(load_array(self.fates_path(p)) == fate)) for p in positions)
        return np.concatenate([store.index["first_doc"][p] + own for p, own in rows])

    def destination(self, fate: Fate, is_beside: bool) -> Destination:
        """The output itself, or the validation folder beside it."""
        name, (_, *own) = self.folders.shards.name, self.folders
        if is_beside:
            name, own = f"{name}-{VALID}", [folder / VALID for folder in own]
        for folder in own:
            folder.mkdir(exist_ok=True)
        return Destination(fate, name, *own)


def ties_of(heritage: Heritage, packer: Packer) -> dict[str, str]:
    """What the manifest says under that name."""
    found = {option: vars(packer.tying)[option] for option in TIE_OPTIONS}
    found["validation_by"] = heritage.sides and heritage.sides.field
    return heritage.ties | {option: name for option, name in found.items() if name}


def tokenizing_for(
    settings: Settings, heritage: Heritage, tokenizer: Tokenizer, packer: Packer
) -> Tokenizing:
    refuse_taken(settings.write["keep_field"])
    kept = (Field(KEPT, name) for name in settings.write["keep_field"])
    ties = (Field(TIE, name) for name in ties_of(heritage, packer).values())
    fields = list(dict.fromkeys([*heritage.fields, *kept, *ties, *packer.fields]))
    size = settings.chunk_size
    return Tokenizing(tokenizer, settings.tokenize, size, fields, packer.cuts, heritage.fields)


def describe_settings(settings: Settings) -> dict[str, object]:
    found = {"chunk_size": settings.chunk_size, **settings.options()}
    if os.path.isfile(path := os.fspath(settings.plan["embeddings"] or "")):
        found["embeddings"] = f"{path} ({File.local(path).fingerprint()})"
    return found | {"retriever": describe_retriever(settings.plan["retriever"])}


def recipe_of(
    packer: Packer, tokenizing: Tokenizing, inputs: list[InputEntry], removed: Removals
) -> Recipe:
    """A stage's folder is named by a digest of the stage before and of what else it depends on."""
    settings, identity = packer.settings, tokenizing.tokenizer.identity()
    tokens = digest_of([__version__, identity, settings.spoiling(Stage.TOKENS)])
    # A field decides which documents there are only where a bad value sets its record aside.
    checked = tokenizing.fields if settings.tokenize["on_error"] == "skip" else ()
    routing = settings.spoiling(Stage.BUFFERS), asdict(packer.router)
    buffers = digest_of([tokens, inputs, checked, removed, *routing])
    retriever = packer.traits.fingerprint or uuid.uuid4().hex
    plans = digest_of([buffers, settings.spoiling(Stage.PLANS) | {"retriever": retriever}])
    return {
        "defrag_version": __version__,
        "settings": describe_settings(settings),
        "tokenizer": identity,
        "inputs": inputs,
        "removed": removed,
        "stages": [f"tokens-{tokens}", f"buffers-{buffers}", f"plans-{plans}"],
    }


def _revived(folders: Folders, settings: Settings, heritage: Heritage, identity: str) -> Job:
    packer = Packer(settings, by_source=bool(heritage.sources))
    return Job(folders, settings, heritage, _tokenizer(folders.shards, identity), packer)


@functools.lru_cache(maxsize=2)
def _tokenizer(work: Path, identity: str) -> Tokenizer:
    return stored_tokenizer(work / STAGED, json.loads(identity))
