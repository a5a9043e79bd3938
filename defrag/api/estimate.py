"""`estimate`, the dry run, predicts what `pack` would give and take from a few blocks of each input.

It builds a small document table from the sampled blocks, runs the select stage's own steps on it,
and scales the sums up to the whole input.
"""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict, Unpack

import numpy as np

from defrag.documents.table import DROPPED_BY_A_RULE, Block, DocumentTable, Split, Status
from defrag.inheritance import RunSettings, inherit
from defrag.options import PackOptions
from defrag.pipeline import Components, build_components
from defrag.plan.planner import Packer
from defrag.read.inputs import (
    Inputs,
    as_paths,
    check_no_overlap,
    check_options_apply,
    find_sources,
    open_each_input,
    open_packed_inputs,
)
from defrag.read.records import BLOCK_BYTES, RecordBlock
from defrag.read.reshaping import limit_records
from defrag.read.sources import ReadContext, Source, bundle_small_files
from defrag.select.decontamination.evaluation import Evaluation
from defrag.select.mix import NO_SHARE, Sampling, count_tokens_by_share
from defrag.select.queries import QueryResources
from defrag.select.stage import apply_filters, drop_contaminated
from defrag.settings import Settings, document_options_and_result
from defrag.support.errors import DefragError, parse_size
from defrag.support.workers import INLINE_WORKERS, choose_worker_count
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import TokenizerSource, load_tokenizer

#: About this many blocks are read from all inputs together, and at least two from each.
_SAMPLED_BLOCKS = 8
#: The most seconds to spend on skipping ahead in one file, which a compressed one makes slow.
_SEEKING_SECONDS = 1.0
#: Planning with BM25 and writing take this many times as long as tokenizing.
_PLANNING_PER_TOKENIZING = 1.3
#: Records with these statuses are never tokenized, so they take no space in the work folder.
_NEVER_TOKENIZED = (Status.FILTERED_OUT, Status.NO_VALUE_TO_FILTER_BY)


class InputEstimate(TypedDict):
    """The estimate for one input."""

    input: Annotated[str, "The input as it was named."]
    sampled: Annotated[float, "The share of the input's bytes that was read."]
    records: Annotated[int, "The estimated number of records in the whole input."]
    tokens: Annotated[int, "The estimated number of tokens in the whole input."]
    left_out: Annotated[dict[str, int], "The tokens that would be dropped, by the first rule."]


class DryRun(TypedDict):
    """The result of `estimate`."""

    inputs: Annotated[list[InputEstimate], "The estimate for each input."]
    shares: Annotated[dict[str, int], "The number of tokens that each share can draw from."]
    tokens: Annotated[int, "The number of tokens that would be placed."]
    folder_bytes: Annotated[int, "The size of the packed folder."]
    work_bytes: Annotated[int, "The further disk space that is needed until the run ends."]
    seconds: Annotated[float, "How long the run would take on this machine."]
    notes: Annotated[list[str], "What the estimate does not count, and what would stop the run."]


@document_options_and_result
def estimate(
    inputs: Inputs,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    workers: int | None = None,
    **options: Unpack[PackOptions],
) -> DryRun:
    """Predict the tokens, disk space and time of a `pack`, as `defrag pack --dry-run` does.

    The arguments are those of `pack`. Nothing is written.
    """
    packed = open_packed_inputs(inputs)
    paths = as_paths(inputs)
    has_other_inputs = len(packed) < len(paths or [inputs])
    run = inherit(Settings.from_options(chunk_size, options), packed, has_other_inputs)
    settings = run.settings
    loaded = load_tokenizer(tokenizer, settings.options, packed)
    parts = build_components(run, Packer(settings, bool(run.blend_sources)), loaded)
    if parts.mix:
        parts = replace(parts, mix=parts.mix.with_inputs(paths or [], run.blend_sources))
    evaluation = Evaluation.read(
        settings.options["decontaminate"], settings.options["question_field"]
    )

    with tempfile.TemporaryDirectory() as scratch:

        def new_folder() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        reading = loaded.make_read_context(settings)
        by_input = _open_inputs(inputs, reading, new_folder())
        check_options_apply(
            settings, inputs, [source for sources in by_input for source in sources]
        )
        block_count = max(2, _SAMPLED_BLOCKS // len(by_input))
        samples = [
            _sample_input(
                bundle_small_files(sources), block_count, run, parts, evaluation, new_folder()
            )
            for sources in by_input
        ]
    dry_run = _scale_up(paths or ["<python>"], samples, parts, choose_worker_count(workers))
    if packed:
        dry_run["notes"].append(
            "Each document of a packed input is counted once, without its repeats. Records of other "
            "inputs are counted even if a packed input already holds or excludes them."
        )
    return dry_run


def _open_inputs(inputs: Inputs, reading: ReadContext, scratch: Path) -> list[list[Source]]:
    """Return the sources that `pack` would read from each input."""
    paths = as_paths(inputs)
    if paths is None:
        return [find_sources(inputs, reading, scratch)]
    by_input = open_each_input(paths, reading, scratch)
    all_sources = [source for sources in by_input for source in sources]
    check_no_overlap(all_sources, reading.settings.options)
    limit = reading.options["limit"]
    if limit is None:
        return by_input
    # The limit is for all inputs together, and keeps their first sources.
    kept = iter(limit_records(all_sources, limit))
    return [list(islice(kept, len(sources))) for sources in by_input]


@dataclass
class _Sample:
    """The sums over the sampled blocks of one input."""

    #: The share of the input's bytes that these blocks stand for.
    fraction: float = 1.0
    records: int = 0
    #: The seconds that reading, tokenizing and selecting them took on one core.
    seconds: float = 0.0
    tokens_by_status: Counter[Status] = field(default_factory=Counter)
    #: The selected tokens, by the number of their share of the mix.
    tokens_by_share: dict[int, int] = field(default_factory=dict)

    def scaled(self, count: float) -> int:
        """Return what a count in the sample would be in the whole input."""
        return round(count / self.fraction)


def _sample_input(
    sources: Sequence[Source],
    block_count: int,
    run: RunSettings,
    parts: Components,
    evaluation: Evaluation | None,
    folder: Path,
) -> _Sample:
    """Tokenize about `block_count` blocks of one input, and apply the selection rules to them."""
    sample = _Sample()
    block_tokenizer = parts.block_tokenizer
    # To count what --where drops, those records are tokenized too. They may well be unreadable.
    unfiltered = replace(
        block_tokenizer, settings=run.settings.with_options(where=None, on_error="skip")
    )
    blocks = []
    unfiltered_lengths = []
    inputs = []
    for source, records, reading_seconds in _read_sample(sources, block_count):
        started = time.perf_counter()
        blocks.append(_tokenize_block(block_tokenizer, records))
        sample.seconds += reading_seconds + time.perf_counter() - started
        whole_block = _tokenize_block(unfiltered, records) if block_tokenizer.where else blocks[-1]
        unfiltered_lengths.append(np.diff(whole_block.offsets))
        inputs.append(source.entries())
    if not blocks:
        return sample

    started = time.perf_counter()
    tokenizer = block_tokenizer.tokenizer
    table = DocumentTable.in_memory(blocks, tokenizer.vocabulary.pieces, tokenizer.eos_id, inputs)
    table = apply_filters(table, run.settings, folder, INLINE_WORKERS)
    if evaluation:
        table = drop_contaminated(table, evaluation, folder, INLINE_WORKERS)
    sample.seconds += time.perf_counter() - started

    for rows, lengths in zip(table.read(range(len(blocks))), unfiltered_lengths, strict=True):
        for status in Status:
            sample.tokens_by_status[status] += int(lengths[rows.status == status].sum())
    if parts.mix:
        options = run.settings.options
        sampling = Sampling(options["seed"], run.set_field, Split.TRAINING)
        resources = QueryResources(folder, parse_size("--memory", options["memory"]), threads=1)
        sample.tokens_by_share = count_tokens_by_share(
            table, parts.mix, sampling, resources, INLINE_WORKERS
        )
        uncovered_tokens = sample.tokens_by_share.pop(NO_SHARE, 0)
        sample.tokens_by_status[Status.SELECTED] -= uncovered_tokens
        sample.tokens_by_status[Status.NOT_IN_THE_MIX] += uncovered_tokens

    sample.records = table.record_count
    sampled_bytes = sum(block.summary["input_bytes"] for block in blocks)
    all_bytes = sum(source.size for source in sources)
    if 0 < sampled_bytes < all_bytes:
        sample.fraction = sampled_bytes / all_bytes
    return sample


def _tokenize_block(block_tokenizer: BlockTokenizer, records: RecordBlock) -> Block:
    return block_tokenizer.with_fallback(lambda: block_tokenizer.tokenize_block(lambda: records))


class _SampledBlock(NamedTuple):
    source: Source
    records: RecordBlock
    reading_seconds: float


def _read_sample(sources: Sequence[Source], block_count: int) -> Iterator[_SampledBlock]:
    """Read blocks from evenly spaced sources, and from all over each source if that is quick."""
    if not sources:  # The input is excluded, or lies beyond --limit.
        return
    sampled_sources = sources[:: math.ceil(len(sources) / block_count)]
    blocks_per_source = math.ceil(block_count / len(sampled_sources))
    for source in sampled_sources:
        stride = max(1, source.size // BLOCK_BYTES // blocks_per_source)
        spaced_blocks = islice(source.blocks(), 0, None, stride)
        seeking_seconds = 0.0
        for _ in range(blocks_per_source):
            started = time.perf_counter()
            read_records = next(spaced_blocks, None)
            if read_records is None:
                break
            seeking_seconds += time.perf_counter() - started
            started = time.perf_counter()
            records = read_records()
            yield _SampledBlock(source, records, time.perf_counter() - started)
            if seeking_seconds >= _SEEKING_SECONDS:
                break


def _scale_up(
    names: Sequence[str], samples: list[_Sample], parts: Components, cores: int
) -> DryRun:
    """Turn the samples of the inputs with these names into the estimate for the whole run."""

    def total_tokens(statuses: Sequence[Status]) -> int:
        return sum(s.scaled(s.tokens_by_status[status]) for s in samples for status in statuses)

    options = parts.packer.options
    notes = []
    if options["dedupe"]:
        notes.append("Duplicates do not show in a sample, and are not counted.")
    placed_tokens = total_tokens([Status.SELECTED])
    available = {}
    if parts.mix:
        for number, share in enumerate(parts.mix.shares):
            available[share.name] = sum(s.scaled(s.tokens_by_share.get(number, 0)) for s in samples)
        try:
            placed_tokens = int(parts.mix.tokens_wanted(np.array(list(available.values()))).sum())
        except DefragError as error:
            notes.append(f"By this sample, {error}.")
    if parts.packer.retriever and parts.packer.traits.extra_bytes:
        notes.append("The time is that with BM25; this retriever's own comes on top.")

    stored_tokens = total_tokens([status for status in Status if status not in _NEVER_TOKENIZED])
    tokenizing_seconds = sum(sample.seconds / sample.fraction for sample in samples)
    planning_share = _PLANNING_PER_TOKENIZING * placed_tokens / max(stored_tokens, 1)
    token_bytes = parts.chunk_format.dtype.itemsize
    return {
        "inputs": [_estimate_input(*pair) for pair in zip(names, samples, strict=True)],
        "shares": available,
        "tokens": placed_tokens,
        "folder_bytes": round(placed_tokens * token_bytes / options["fill"]),
        "work_bytes": stored_tokens * token_bytes,
        "seconds": tokenizing_seconds * (1 + planning_share) / cores,
        "notes": notes,
    }


def _estimate_input(name: str, sample: _Sample) -> InputEstimate:
    tokens = sample.tokens_by_status
    return {
        "input": name,
        "sampled": sample.fraction,
        "records": sample.scaled(sample.records),
        "tokens": sample.scaled(tokens.total()),
        "left_out": {
            status.reason: sample.scaled(tokens[status])
            for status in DROPPED_BY_A_RULE
            if tokens[status] > 0
        },
    }
