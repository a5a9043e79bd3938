"""What every task is given: the options, and where the work of each stage lies."""

import copy
import functools
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from defrag._version import __version__
from defrag.documents.buffer import KEPT, TIE, Field, refuse_taken
from defrag.documents.constraints import TIE_OPTIONS
from defrag.documents.removals import Removals
from defrag.documents.store import Block, Store
from defrag.documents.table import Fate
from defrag.folder.manifest import InputEntry, Recipe
from defrag.folder.output import JOB, STAGED, VALID
from defrag.options import Settings, Stage
from defrag.plan.planner import Packer
from defrag.plan.retrieval import describe_retriever
from defrag.read.files import File
from defrag.run.inheriting import Heritage
from defrag.select.shares import Shares
from defrag.support.arrays import Array, lazy
from defrag.support.files import digest_of, load_array, load_value
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import stored_tokenizer
from defrag.tokenize.tokenizer import Tokenizer


class Setup:
    """The parts of one packing, whether it runs on disk or in memory."""

    def __init__(self, packer: Packer, tokenizer: Tokenizer, heritage: Heritage) -> None:
        self.packer, self.tokenizer, self.heritage = packer, tokenizer, heritage
        self.settings = settings = packer.settings
        pad_id, kept = settings.options["pad_id"], settings.options["keep_field"]
        self.pad_id = tokenizer.eos_id if pad_id is None else pad_id
        named = {option: vars(packer.tying)[option] for option in TIE_OPTIONS}
        named["validation_by"] = heritage.sides and heritage.sides.field
        #: What the manifest says under that name.
        self.ties = heritage.ties | {option: name for option, name in named.items() if name}
        refuse_taken(kept)
        fields = heritage.fields + [Field(KEPT, name) for name in kept]
        fields += [Field(TIE, name) for name in self.ties.values()] + packer.fields
        self.shares = Shares.of(settings.options)
        fields += self.shares.fields if self.shares else []
        self.tokenizing = Tokenizing(tokenizer, settings, fields, packer.cuts, heritage.fields)


class Job(Setup):
    """A packing on disk. `folders` hold the work of each `Stage`."""

    def __init__(self, setup: Setup, folders: list[Path]) -> None:
        super().__init__(setup.packer, setup.tokenizer, setup.heritage)
        self.tokens, self.buffers, _, self.shards = self.folders = folders

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes, so other processes read it from the work folder, once.
        return _revived, (self.folders, self.heritage, json.dumps(self.tokenizer.identity()))

    @property
    def fast(self) -> bool:
        """False once the fast tokenizer back end has been caught in a mistake."""
        return not self.blocks(False).exists()

    def blocks(self, fast: bool) -> Path:
        return self.tokens / ("fast" if fast else "reference")

    def block_path(self, fast: bool, source: int, number: int) -> Path:
        return self.blocks(fast) / f"{source}-{number}.arrow"

    @lazy
    def recipe(self) -> Recipe:
        """Read where it is needed, since it grows with the inputs."""
        return cast(Recipe, load_value(self.shards.with_name(JOB)))

    def store(self, prefetch: bool = False) -> Store:
        """`prefetch` is for a task that goes through all tokens of the blocks that it opens."""
        index, fast = load_array(self.tokens / "index.npy"), self.fast

        @functools.lru_cache(maxsize=1)  # a task asks for one block several times in a row
        def block(position: int) -> Block:
            path = self.block_path(fast, *index[["source", "number"]][position])
            return Block.open(path, prefetch)

        return Store(index, block, self.tokenizer.vocabulary.pieces)

    def fates_path(self, position: int) -> Path:
        return self.buffers / f"fates-{position}.npy"

    def screened_path(self, position: int) -> Path:
        return self.buffers / f"screened-{position}.npy"

    def docs(self, store: Store, positions: Sequence[int], fate: Fate, repeat: int = 0) -> Array:
        """The numbers of these blocks' documents that have this fate, and are placed that often again."""
        found = []
        for position in positions:
            fates, passes = load_array(self.fates_path(position))
            rows = np.flatnonzero((fates == fate) & (passes > repeat))
            found.append(store.index["first_doc"][position] + rows)
        return np.concatenate(found)


class Destination:
    """A packed folder for the documents of one fate: the output, or the validation folder beside it."""

    def __init__(self, job: Job, fate: Fate, is_beside: bool = False) -> None:
        self.fate, self.name = fate, f"{job.shards.name}-{VALID}" if is_beside else job.shards.name
        own = [folder / VALID if is_beside else folder for folder in job.folders[1:]]
        self.buffers, self.plans, self.shards = own
        self.staged, self.repeat = self.shards / STAGED, 0
        for folder in own:
            folder.mkdir(exist_ok=True)

    def in_pass(self, repeat: int) -> "Destination":
        """Each pass has buffers of its own, so that no document meets its repeat."""
        own = copy.copy(self)
        own.repeat, own.buffers = (
            repeat,
            self.buffers / f"pass-{repeat}" if repeat else self.buffers,
        )
        own.buffers.mkdir(exist_ok=True)
        return own


def describe_settings(settings: Settings) -> dict[str, object]:
    found = {"chunk_size": settings.chunk_size, **settings.options}
    if os.path.isfile(path := os.fspath(settings.options["embeddings"] or "")):
        found["embeddings"] = f"{path} ({File.local(path).fingerprint()})"
    return found | {"retriever": describe_retriever(settings.options["retriever"])}


def recipe_of(setup: Setup, inputs: list[InputEntry], removed: Removals, items: str) -> Recipe:
    """A stage's folder is named by a digest of the stage before and of what else it depends on.

    `items` is a digest of those of --decontaminate.
    """
    packer, settings, identity = setup.packer, setup.settings, setup.tokenizer.identity()
    tokens = digest_of([__version__, identity, settings.spoiling(Stage.TOKENS)])
    # A field decides which documents there are only where a bad value sets its record aside.
    checked = setup.tokenizing.fields if settings.options["on_error"] == "skip" else ()
    routing = settings.spoiling(Stage.BUFFERS), repr(vars(packer.router))
    buffers = digest_of([tokens, inputs, checked, removed, items, *routing])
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


def _revived(folders: list[Path], heritage: Heritage, identity: str) -> Job:
    packer = Packer(heritage.settings, by_source=bool(heritage.sources))
    setup = Setup(packer, _tokenizer(folders[-1], identity), heritage)
    return Job(setup, folders)


@functools.lru_cache(maxsize=2)
def _tokenizer(work: Path, identity: str) -> Tokenizer:
    return stored_tokenizer(work / STAGED, json.loads(identity))
