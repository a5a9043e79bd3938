"""`estimate`: what `pack` would give and take, from a few blocks of each input."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, TypedDict, Unpack

import numpy as np

from defrag.documents.buffer import SOURCE
from defrag.documents.store import Block, Store, index_of
from defrag.documents.table import Fate, FateRules
from defrag.options import Name, PackOptions, Settings, described
from defrag.plan.planner import Packer
from defrag.read.inputs import Inputs, as_paths, find_sources, packed_inputs, refuse_unused
from defrag.read.records import BLOCK_BYTES, Rows
from defrag.read.sources import Source, bundled
from defrag.run.inheriting import inherit
from defrag.run.job import Setup
from defrag.select.decontamination import Evaluation
from defrag.select.shares import BY_INPUT
from defrag.support.arrays import arrow_to_numpy
from defrag.support.errors import DefragError
from defrag.support.workers import worker_count
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import TokenizerSource, load_tokenizer

_BLOCKS, _SEEKING = 8, 1.0  # read in all; and the seconds spent on passing over a file's others
_PLANNING = 1.3  # its time with BM25 and that of writing, against tokenizing


class Yield(TypedDict):
    input: Annotated[str, "As it was named."]
    sampled: Annotated[float, "The share of its bytes that was read."]
    records: Annotated[int, "In all of it."]
    tokens: Annotated[int, "Theirs."]
    left_out: Annotated[dict[str, int], "Tokens, by the first rule that would take them."]


class Estimated(TypedDict):
    inputs: Annotated[list[Yield], "Each of them."]
    shares: Annotated[dict[str, int], "The tokens that each share can draw from."]
    tokens: Annotated[int, "That would be placed."]
    folder_bytes: Annotated[int, "The folder's size."]
    work_bytes: Annotated[int, "Needed beside that until the run ends."]
    seconds: Annotated[float, "On this machine."]
    notes: Annotated[list[str], "What is not counted, and what would stop the run."]


@described
def estimate(
    inputs: Inputs,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    workers: int | None = None,
    **options: Unpack[PackOptions],
) -> Estimated:
    """What `defrag pack --dry-run` prints. The arguments are those of `pack`; nothing is written."""
    packed, names = packed_inputs(inputs), as_paths(inputs)
    heritage = inherit(
        Settings.of(chunk_size, options), packed, len(packed) < len(names or [inputs])
    )
    loaded = load_tokenizer(tokenizer, (settings := heritage.settings).options, packed)
    setup = Setup(Packer(settings, bool(heritage.sources)), loaded, heritage)
    sample = _Sample(setup)
    named: list[Inputs] = [[Name(name)] for name in names] if names else [inputs]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in named]
        reading = loaded.reading(settings)
        sources = [
            find_sources(own, reading, folder) for own, folder in zip(named, folders, strict=True)
        ]
        refuse_unused(settings, inputs, [source for own in sources for source in own])
        blocks = max(2, _BLOCKS // len(named))
        yields = [
            sample.add(n, bundled(own), blocks)
            for n, own in zip(names or ["<python>"], sources, strict=True)
        ]
    tokens, shares = sum(own["tokens"] - sum(own["left_out"].values()) for own in yields), {}
    notes = (
        ["Duplicates do not show in a sample, and are not counted."]
        if settings.options["dedupe"]
        else []
    )
    if setup.shares:
        available = np.array([round(sample.by_share[n]) for n in range(len(setup.shares.shares))])
        shares = {s.name: n for s, n in zip(setup.shares.shares, available.tolist(), strict=True)}
        try:
            tokens = int(setup.shares.wanted(available).sum())
        except DefragError as error:
            notes.append(f"By this sample, {error}.")
    if setup.packer.traits.extra_bytes and setup.packer.retriever:
        notes.append("The time is that with BM25; this retriever's own comes on top.")
    read, size = sum(own["tokens"] for own in yields), loaded.dtype.itemsize
    stored = read - sum(n for own in yields for why, n in own["left_out"].items() if why in _UNREAD)
    seconds = sample.seconds * (1 + _PLANNING * tokens / max(stored, 1)) / worker_count(workers)
    return {
        "inputs": yields,
        "shares": shares,
        "tokens": tokens,
        "folder_bytes": round(tokens * size / settings.options["fill"]),
        "work_bytes": stored * size,
        "seconds": seconds,
        "notes": notes,
    }


_UNREAD = (Fate.FILTERED_OUT.reason, Fate.NO_VALUE_TO_FILTER_BY.reason)


class _Sample:
    """Its counts are scaled up to the whole input."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self.by_share, self.seconds = setup, Counter[int](), 0.0
        options = setup.settings.options
        self._evaluation = Evaluation.read(options["decontaminate"], options["question_field"])
        # What a filter would spare is tokenized too, and may well be unreadable.
        self._unfiltered = replace(
            setup.tokenizing, settings=setup.settings.but(where=None, on_error="skip")
        )

    def add(self, name: str, sources: Sequence[Source], most: int) -> Yield:
        tokens, by_share, blocks, seconds = Counter[int](), Counter[int](), [], 0.0
        for rows, reading in _spread(sources, most):
            started = time.perf_counter()
            blocks.append(block := _block(self._setup.tokenizing, rows))
            fates, classes = self._fates(block, name if rows.is_packed else rows.file_of(0))
            seconds += reading + time.perf_counter() - started
            whole = _block(self._unfiltered, rows) if self._setup.tokenizing.where else block
            for fate, share, length in zip(
                fates, classes, np.diff(whole.offsets).tolist(), strict=True
            ):
                tokens[fate] += length
                by_share[share] += length * (fate == Fate.PLACED)
        sampled = sum(b.summary["input_bytes"] for b in blocks) / max(
            sum(s.size for s in sources), 1
        )
        scale = 1 / min(sampled or 1, 1)
        self.by_share.update({share: round(count * scale) for share, count in by_share.items()})
        self.seconds += seconds * scale
        return {
            "input": name,
            "sampled": 1 / scale,
            "records": round(sum(len(block.table) for block in blocks) * scale),
            "tokens": round(tokens.total() * scale),
            "left_out": {
                Fate(f).reason: round(n * scale) for f, n in sorted(tokens.items()) if f and n
            },
        }

    def _fates(self, block: Block, file: str) -> tuple[list[int], list[int]]:
        """With each record's share."""
        setup, shares = self._setup, self._setup.shares
        blended = [SOURCE] if setup.heritage.sources else []
        store = Store(index_of([block.summary]), lambda _: block, setup.tokenizer.vocabulary.pieces)
        documents = store.buffer(
            rows := store.filled([0]), [*shares.fields, *blended] if shares else ()
        )
        fates, classes = np.zeros((2, len(block.table)), int)
        if "filtered" in block.table.column_names:
            fates += arrow_to_numpy(block.table["filtered"])
        fates[rows] = FateRules(setup.settings, {}).fates(documents, rows, rows < 0)
        if self._evaluation and len(rows):
            for match in self._evaluation.questions.matches(documents.whole()):
                fates[rows[match.row]] = fates[rows[match.row]] or Fate.CONTAMINATED
        if shares:
            sources = documents.metadata.get(SOURCE.name, [None] * len(rows))
            others = [source or file if shares.mix == BY_INPUT else None for source in sources]
            labels = shares.labels(
                documents.metadata[shares.mix or ""] if shares.fields else others
            )
            classes[rows] = shares.classes(labels, documents.lengths)
            fates[(classes < 0) & (fates == Fate.PLACED)] = Fate.NOT_IN_THE_MIX
        return fates.tolist(), classes.tolist()


def _block(tokenizing: Tokenizing, rows: Rows) -> Block:
    return tokenizing.with_fallback(lambda: tokenizing.block(lambda: rows))


def _spread(sources: Sequence[Source], most: int) -> Iterator[tuple[Rows, float]]:
    """Blocks from evenly spaced files, and from all over each if that is quick; with their seconds."""
    chosen = sources[:: -(-len(sources) // most)]
    for source in chosen:
        count, spent = -(-most // len(chosen)), 0.0
        blocks = islice(source.blocks(), 0, None, max(1, source.size // BLOCK_BYTES // count))
        while count and spent < _SEEKING:
            started = time.perf_counter()
            if (read := next(blocks, None)) is None:
                break
            count, spent = count - 1, spent + time.perf_counter() - started
            started = time.perf_counter()
            yield read(), time.perf_counter() - started
