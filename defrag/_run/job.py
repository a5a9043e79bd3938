"""What every task is given: the settings, and where the work of the stages lies."""

import functools
import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from retrievers import Retriever

from .._arrays import Array
from .._files import atomic
from .._folder.output import STAGED
from .._folder.reader import stored_tokenizer
from .._retriever import make_retriever, stored_fields
from .._settings import Settings
from .._tokenize.store import Store
from .._tokenize.tokenizer import Tokenizer


@dataclass
class Job:
    work: Path
    settings: Settings
    tokenizer: Tokenizer
    #: Set to end the tasks on this process's threads early.
    stop: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes, so other processes read it from the work folder, once.
        identity = json.dumps(self.tokenizer.identity())
        return _revived, (self.work, self.settings, identity)

    @functools.cached_property
    def retriever(self) -> Retriever | None:
        return make_retriever(self.settings)

    @property
    def fields(self) -> tuple[str, ...]:
        return stored_fields(self.settings, self.retriever)

    @property
    def staged(self) -> Path:
        return self.work / STAGED

    @property
    def plans(self) -> Path:
        return self.work / "plans"

    @property
    def fast(self) -> bool:
        """False once the fast tokenizer back end has been caught in a mistake."""
        return not (self.work / "reference-blocks").exists()

    def blocks(self, fast: bool) -> Path:
        return self.work / ("blocks" if fast else "reference-blocks")

    def store(self) -> Store:
        return Store(self.blocks(self.fast), self.load("index"))

    def save(self, name: str, values: Array) -> None:
        with atomic(self.plans / f"{name}.npy") as file:
            np.save(file, values)

    def load(self, name: str) -> Array:
        return np.asarray(np.load(self.plans / f"{name}.npy", mmap_mode="r"))


def _revived(work: Path, settings: Settings, identity: str) -> Job:
    return Job(work, settings, _tokenizer(work, identity))


@functools.lru_cache(maxsize=2)
def _tokenizer(work: Path, identity: str) -> Tokenizer:
    return stored_tokenizer(work / STAGED, json.loads(identity))
