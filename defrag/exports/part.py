"""Choose the chunks of each part of an export, and serve them to a format's writer.

A part is what becomes one output: the chunks of one split and, with --per-source, of one source.
`survey_chunks` and `sample_budget` choose them from the spans alone, without reading any tokens.
`ExportPart` then gives the writer their tokens, and spreads its work over the workers.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar

import numpy as np

from defrag.batches.layout import RowLayout
from defrag.batches.masking import Masking
from defrag.exports.separators import GroupSeparator
from defrag.folder.manifest import count_shards
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import Chunks
from defrag.select.duplicates import connected_components
from defrag.support.arrays import (
    Array,
    group_rows_by_value,
    mark_run_starts,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError, check_value, log, parse_count
from defrag.support.workers import INLINE_WORKERS, Workers
from retrievers.values import FieldType

T = TypeVar("T")

#: The source of the chunks whose documents have no value of --within. No value is spelled like this.
NO_VALUE = ""


@dataclass(frozen=True)
class ExportPart:
    """The chunks of one output, and how and where to write them.

    `map_pieces` cuts a part into pieces for the workers. Each piece is an `ExportPart` too.
    """

    folder: StoredFolder
    #: For Parquet, the type of each kept field's column. It is the same in all outputs of an export.
    field_types: Mapping[str, FieldType | None]
    #: The numbers of the chunks in the folder, in ascending order.
    chunk_numbers: Array
    #: How many of the output's chunks have padding.
    padded_chunks: int
    #: The path that the format names its files after.
    stem: Path
    attention: str
    #: The token that replaces each EOS inside a group, or None if no token is replaced.
    separator: GroupSeparator | None
    batch_size: int
    seed: int
    masking: Masking | None
    #: The length that LongAlign's loader takes its first rows to have.
    longalign_length: int
    workers: Workers
    #: For a piece, the number of the output's chunks that come before it.
    first_row: int = 0
    #: For a piece, whether the other pieces may be written on other machines.
    is_distributed: bool = False

    def __len__(self) -> int:
        return len(self.chunk_numbers)

    @property
    def chunk_size(self) -> int:
        return self.folder.chunk_size

    @property
    def largest_id(self) -> int:
        """The largest token id that can occur. The pad id may lie outside the vocabulary."""
        layout = self.folder.layout
        return max(layout["tokenizer"]["vocab_size"] - 1, layout["pad_id"])

    def map_pieces(
        self,
        task: Callable[..., T],
        *arguments: Any,
        multiple_of: int | None = None,
        per_piece: Sequence[Any] | None = None,
    ) -> Iterator[T]:
        """Call `task(piece, *arguments)` on the workers, and yield the results in order.

        Nothing runs until the results are consumed. By default a piece holds one shard's chunks.

        Args:
            multiple_of: Cut pieces of about a shard's size whose length is a multiple of this.
            per_piece: One more argument for each piece, which is passed last.
        """
        shard_size = self.folder.layout["chunks_per_shard"]
        if multiple_of is None:
            shard_numbers = self.chunk_numbers // shard_size
            starts = np.flatnonzero(mark_run_starts(shard_numbers)).tolist()
        else:
            piece_size = (shard_size + multiple_of - 1) // multiple_of * multiple_of
            starts = list(range(0, len(self), piece_size))

        tasks = []
        for index, (start, stop) in enumerate(pairwise([*starts, len(self)])):
            piece = replace(
                self,
                chunk_numbers=self.chunk_numbers[start:stop],
                first_row=start,
                workers=INLINE_WORKERS,
                is_distributed=not self.workers.local,
            )
            if per_piece is None:
                tasks.append((piece, *arguments))
            else:
                tasks.append((piece, *arguments, per_piece[index]))
        return self.workers.results("writing", task, tasks, "shard")

    def run_in_one_task(self, task: Callable[["ExportPart"], None]) -> None:
        """Call `task` with the whole part, on one of the workers."""
        self.workers.run("writing", task, [(replace(self, workers=INLINE_WORKERS),)])

    def iter_batches(self) -> Iterator[Chunks]:
        """Yield the chunks in order, in batches, after checking their shards' checksums."""
        shard_numbers, rows = np.divmod(self.chunk_numbers, self.folder.layout["chunks_per_shard"])
        for shard_number, positions in group_rows_by_value(shard_numbers):
            shard = self.folder.read_checked_shard(shard_number, with_hashes=False)
            yield from shard.batches(rows[positions])
            del shard  # so that two shards are never in memory at once

    def iter_layouts(self, attention: str) -> Iterator[RowLayout]:
        """Yield each batch with the attention boundaries and labels that it has under `attention`."""
        return (RowLayout.from_chunks(batch, attention) for batch in self.iter_batches())

    def create_file(self, name: str) -> BinaryIO:
        """Create one of the output's files, and open it for writing.

        A name that starts with a dot is a suffix of the stem. Any other is a file below the stem.
        """
        path = self._locate_file(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")

    def open_file_at(self, name: str, byte_offset: int) -> BinaryIO:
        """Open a file that `create_file` has made, so that a piece can write its own stretch."""
        flags = os.O_WRONLY | getattr(os, "O_BINARY", 0)
        if self.is_distributed:
            # NFS would otherwise write whole pages back, over what another machine has put there.
            flags |= getattr(os, "O_DSYNC", 0)
        file = os.fdopen(os.open(self._locate_file(name), flags), "wb")
        file.seek(byte_offset)
        return file

    def _locate_file(self, name: str) -> Path:
        if name.startswith("."):
            return Path(f"{self.stem}{name}")
        return self.stem / name

    def check_no_padding(self, *, needs_extra_token: bool = False) -> None:
        """Raise DefragError if the chunks have padding, for a trainer that cannot mask it.

        One padded chunk is allowed, since even exact packing leaves a last, partial one. With
        `needs_extra_token`, the trainer's chunks are one token longer than its sequences.
        """
        if self.padded_chunks <= 1:
            return
        problem = (
            f"This format's trainer would train on the padding of {self.padded_chunks:,} chunks."
        )
        if self.folder.layout.get("has_frames"):
            raise DefragError(
                f"{problem} Padding cannot be avoided with --repo-format or --fim, so use a format "
                "that masks padding, such as megatron, megatron-bridge or parquet."
            )
        chunk_size = self.chunk_size
        remark = ""
        # Sequence lengths are even, so an odd chunk size has the extra token already.
        if needs_extra_token and chunk_size % 2 == 0:
            chunk_size += 1
            remark = f" A sequence length of {self.chunk_size} needs chunks of one token more."

        options = f"--chunk-size {chunk_size} --exact --drop-last"
        advice = f"run `defrag pack {self.folder.path} -o NEW {options}`"
        if not self.folder.is_blend and self.folder.manifest["settings"].get("exact"):
            # Its padding is in the last chunks of passes or of --within values.
            advice = f"run the command that packed {self.folder.path} again, with {options}"
        raise DefragError(f"{problem} To get chunks without padding, {advice}.{remark}")


def log_as_warning(note: str) -> str:
    """Log a note about something that would otherwise go wrong in silence, and return it."""
    log.warning("%s", note)
    return note


# Choosing the chunks


@dataclass(frozen=True)
class ChunkSurvey:
    """What choosing needs to know about a folder. Each array has one entry for each chunk."""

    #: The number of tokens that are not padding. It is 0 if `remove` has emptied the chunk.
    token_counts: Array
    #: A number for each source's name. It is empty unless sources were asked for.
    source_numbers: dict[str, int]
    #: The number of the chunk's source. An emptied chunk has 0.
    sources: Array
    #: If asked for, the lowest number among the chunks that shared documents connect it to.
    components: Array | None

    def mark_source(self, name: str | None) -> Array:
        """Return a mask of the chunks of this source, or of all chunks if the name is None."""
        if name is None:
            return np.ones(len(self.sources), bool)
        return np.asarray(self.sources == self.source_numbers.get(name, -1))


class _ShardsSurvey(NamedTuple):
    """What one task of `survey_chunks` learned about its shards."""

    token_counts: Array
    #: The name of the source of each chunk that is not empty.
    source_names: list[str]
    #: The document and the chunk of each span whose document may be in other chunks too. The shape
    #: is [2, spans].
    shared_spans: Array


def survey_chunks(
    folder: StoredFolder,
    blend_names: list[str],
    workers: Workers,
    *,
    with_sources: bool,
    with_components: bool,
) -> ChunkSurvey:
    """Read the folder's spans, and return a few numbers about each chunk.

    `blend_names` are the names of the folder's sources, if it is a blend.
    """
    tasks = [
        (folder, shard_numbers, blend_names, with_sources, with_components)
        for shard_numbers in workers.split_range(count_shards(folder.layout))
    ]
    token_counts = np.zeros(len(folder), np.int32)
    sources = np.zeros(len(folder), np.int32)
    source_numbers: dict[str, int] = {}
    shared_spans = []
    first_chunk = 0
    for result in workers.results("measuring", _survey_shards, tasks):
        chunks = slice(first_chunk, first_chunk + len(result.token_counts))
        first_chunk = chunks.stop
        token_counts[chunks] = result.token_counts
        shared_spans.append(result.shared_spans)
        if with_sources:
            for name in dict.fromkeys(result.source_names):
                source_numbers.setdefault(name, len(source_numbers))
            has_tokens = result.token_counts > 0
            sources[chunks][has_tokens] = [source_numbers[name] for name in result.source_names]

    components = None
    if with_components:
        components = _connect_chunks(np.hstack(shared_spans), len(folder))
    return ChunkSurvey(token_counts, source_numbers, sources, components)


def _survey_shards(
    folder: StoredFolder,
    shard_numbers: range,
    blend_names: list[str],
    with_sources: bool,
    with_components: bool,
) -> _ShardsSurvey:
    """Run one task of `survey_chunks`."""
    token_counts = []
    source_names = []
    shared_spans = [np.zeros((2, 0), np.int64)]
    for shard_number in shard_numbers:
        shard = folder.shard(shard_number)
        token_counts.append(shard.token_counts.astype(np.int32))
        if with_sources:
            source_names += _name_sources(shard, blend_names)
        if with_components:
            shared_spans.append(_find_shared_spans(folder, shard))
    return _ShardsSurvey(np.concatenate(token_counts), source_names, np.hstack(shared_spans))


def _name_sources(shard: Chunks, blend_names: list[str]) -> list[str]:
    """Return the source of each chunk that is not empty: its --within value, or its folder's name."""
    rows = np.flatnonzero(shard.token_counts)
    if "within" in shard.table.column_names:
        values = shard.table["within"].take(numbers_to_arrow(shard.starts[rows]))
        return [value or NO_VALUE for value in values.to_pylist()]
    if blend_names:
        return [blend_names[number] for number in shard.sources(rows)]
    raise DefragError(
        "--per-source needs a blend from `defrag shuffle`, or a folder that was packed with "
        "--within. This folder is neither, so leave the flag out."
    )


def _find_shared_spans(folder: StoredFolder, shard: Chunks) -> Array:
    """Return the documents and the chunks of the spans whose document may be in other chunks too."""
    docs = folder.number_documents(shard)
    chunks = shard.column("chunk")
    if folder.is_blend:  # A blend may repeat any document.
        return np.stack([docs, chunks])
    is_cut = shard.own_lengths < shard.column("doc_length")
    return np.stack([docs[is_cut], chunks[is_cut]])


def _connect_chunks(shared_spans: Array, chunk_count: int) -> Array:
    """Return, for each chunk, the lowest chunk number that shared documents connect it to.

    `shared_spans` has a row of documents and a row of the chunks that hold them.
    """
    docs, chunks = shared_spans
    _, first_span_of_doc, doc_of_span = np.unique(docs, return_index=True, return_inverse=True)
    first_chunks = chunks[first_span_of_doc[doc_of_span]]
    return connected_components(np.stack([first_chunks, chunks], axis=1), np.arange(chunk_count))


class ExportBudget(NamedTuple):
    """The most that an export may write."""

    amount: int
    unit: Literal["token", "chunk"]

    @classmethod
    def parse(cls, text: str | int) -> "ExportBudget":
        """Parse a value such as "2B" or "500chunks". It counts tokens unless it says chunks."""
        unit: Literal["token", "chunk"] = "chunk" if "chunk" in str(text) else "token"
        amount = check_value("budget", parse_count("budget", text, unit), kind=int, low=1)
        return cls(amount, unit)


def sample_budget(
    survey: ChunkSurvey, budget: ExportBudget, seed: int, section_chunks: list[int]
) -> Array:
    """Return a mask of random chunks that fill the budget as far as they can. None is empty.

    Chunks that share a document are taken together while they fit, and single ones fill the rest.
    Of a folder with several epochs, whose sizes are `section_chunks`, whole ones are taken from the
    start, and the rest is drawn from the next. So no document is repeated while another is missing.
    """
    assert survey.components is not None
    has_tokens = survey.token_counts > 0
    costs = survey.token_counts if budget.unit == "token" else has_tokens.astype(np.int32)
    available = int(costs.sum())
    if available < budget.amount:
        asked = f"{budget.amount:,} {budget.unit}s"
        raise DefragError(
            f"--budget is {asked}, but the folder has only {available:,}. Lower the budget, or "
            "leave it out to export everything."
        )

    rng = np.random.default_rng(seed)
    chunk_count = len(costs)
    sections = np.repeat(np.arange(len(section_chunks)), section_chunks)
    whole_sections = np.cumsum(np.bincount(sections, costs)).searchsorted(budget.amount, "right")
    is_taken = (sections < whole_sections) & has_tokens
    is_candidate = (sections == whole_sections) & has_tokens

    remaining_budget = budget.amount - int(costs[is_taken].sum())
    component_costs = np.bincount(survey.components, costs * is_candidate, chunk_count)
    is_component_taken = _take_at_random(component_costs.astype(np.int64), remaining_budget, rng)
    is_taken |= is_component_taken[survey.components] & is_candidate

    remaining_budget = budget.amount - int(costs[is_taken].sum())
    remaining_costs = np.where(is_candidate & ~is_taken, costs, 0).astype(np.int64)
    is_taken |= _take_at_random(remaining_costs, remaining_budget, rng)
    if not is_taken.any():
        raise DefragError(
            "--budget is less than one chunk, so nothing would be exported. Raise it."
        )
    return np.asarray(is_taken)


def _take_at_random(costs: Array, budget: int, rng: np.random.Generator) -> Array:
    """Go through the items in random order, take each that still fits, and return their mask.

    Items that cost nothing are never taken.
    """
    is_taken = np.zeros(len(costs), bool)
    candidates = rng.permutation(np.flatnonzero(costs))
    while True:
        candidates = candidates[costs[candidates] <= budget]
        if len(candidates) == 0:
            return is_taken
        fitting_count = np.searchsorted(np.cumsum(costs[candidates]), budget, "right")
        fitting = candidates[:fitting_count]
        is_taken[fitting] = True
        budget -= int(costs[fitting].sum())
        candidates = candidates[fitting_count:]
