"""What every task is given: the options, and where the work of each stage lies."""

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import Array
from .._core.files import atomic, digest_of
from .._core.manifest import InputEntry, Recipe
from .._core.settings import Settings
from .._folder.output import STAGED
from .._plan.packer import Packer
from .._plan.retrieval import describe_settings
from .._read.rows import Source
from .._tokenize.block import Store
from .._tokenize.load import stored_tokenizer
from .._tokenize.tokenizer import Tokenizer
from .._tokenize.tokenizing import Tokenizing
from .._version import __version__


class Folders(NamedTuple):
    tokens: Path
    buffers: Path
    plans: Path
    shards: Path


def recipe_of(
    settings: Settings, packer: Packer, tokenizer: Tokenizer, sources: Sequence[Source]
) -> Recipe:
    """A stage's folder is named by a digest of the stage before and of what else it depends on."""
    identity, inputs = tokenizer.identity(), list(map(_entry, sources))
    tokens = digest_of([__version__, inputs, identity, settings.read, settings.tokenize])
    # A block knows itself whether it depends on the chunk size, and which fields it holds.
    buffers = digest_of([tokens, asdict(packer.router)])
    plans = digest_of([buffers, {**settings.plan, "retriever": packer.traits.fingerprint}])
    return {
        "defrag_version": __version__,
        "settings": describe_settings(settings),
        "tokenizer": identity,
        "inputs": inputs,
        "stages": [f"tokens-{tokens}", f"buffers-{buffers}", f"plans-{plans}"],
    }


def _entry(source: Source) -> InputEntry:
    entry = InputEntry(name=source.name, bytes=source.size, fingerprint=source.fingerprint())
    return entry | {"id_prefix": source.id_prefix} if hasattr(source, "id_prefix") else entry


@dataclass
class Job:
    folders: Folders
    settings: Settings
    tokenizer: Tokenizer
    packer: Packer
    #: Set to end the tasks on this process's threads early.
    stop: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes, so other processes read it from the work folder, once.
        return _revived, (self.folders, self.settings, json.dumps(self.tokenizer.identity()))

    @property
    def tokenizing(self) -> Tokenizing:
        options, packer = self.settings.tokenize, self.packer
        return Tokenizing(self.tokenizer, options, packer.chunk_size, packer.fields, packer.cuts)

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


def _revived(folders: Folders, settings: Settings, identity: str) -> Job:
    return Job(folders, settings, _tokenizer(folders.shards, identity), Packer.of(settings))


@functools.lru_cache(maxsize=2)
def _tokenizer(work: Path, identity: str) -> Tokenizer:
    return stored_tokenizer(work / STAGED, json.loads(identity))


def save_array(path: Path, values: Array) -> None:
    with atomic(path) as file:
        np.save(file, values)


def load_array(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r"))
