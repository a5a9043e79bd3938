"""`estimate`, the dry run, predicts what `pack` would give and take from a sample of its inputs.

It runs the pipeline's own read, tokenize and select stages in a temporary folder, on sources that
`read/sampling.py` has thinned, and scales the sums of the document table up. No rule is written
here. If the inputs are small enough to be read whole, the figures and refusals are those of `pack`.
"""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict, Unpack

import numpy as np

from defrag.api.pack import load_components, settle_inputs, settle_run
from defrag.documents.table import DocumentTable, Split, Status
from defrag.folder.output import Output, WorkFolders
from defrag.folder.preview import OutputPreview
from defrag.inheritance import RunSettings
from defrag.options import PackOptions, StrPath
from defrag.pipeline import (
    Components,
    check_selection,
    describe_job,
    describe_shortfalls,
    read,
    settle_validation,
)
from defrag.plan.retrieval import check_embeddings
from defrag.read.inputs import Inputs, as_paths
from defrag.read.sampling import Sample, Weights
from defrag.select.mix import Mix
from defrag.select.shortfalls import Shortfall
from defrag.select.stage import Selection, select
from defrag.settings import Settings, document_options_and_result
from defrag.support.arrays import group_rows_by_value
from defrag.support.errors import remove_credentials
from defrag.support.workers import INLINE_WORKERS, Workers, choose_worker_count, start_workers
from defrag.tokenize.blocks import tokenize
from defrag.tokenize.dry_run import DryRunTokenizer, count_unstored_tokens
from defrag.tokenize.tokenizer import TokenizerSource
from retrievers.kernels import start_numba

#: Planning with BM25 and writing take this many times as long as tokenizing.
_PLANNING_PER_TOKENIZING = 1.3
#: A sample has only a few blocks, and cannot keep more threads busy.
_MAX_THREADS = 4


class InputEstimate(TypedDict):
    """The estimate for one input."""

    input: Annotated[str, "The input as it was named, or the name of a source."]
    sampled: Annotated[float, "The share of the input's bytes that was read."]
    records: Annotated[int, "The estimated number of records in the whole input."]
    tokens: Annotated[int, "The estimated number of tokens in the whole input."]
    left_out: Annotated[
        dict[str, int],
        "The estimated number of tokens that would be dropped, for each reason. A record counts "
        "under the first rule that drops it.",
    ]


class DryRun(TypedDict):
    """The result of `estimate`."""

    inputs: Annotated[list[InputEstimate], "The estimate for each input."]
    shares: Annotated[
        dict[str, int],
        "If the run mixes data by shares, the number of tokens that are available for each share.",
    ]
    tokens: Annotated[int, "The number of tokens that would be placed in the output folder."]
    validation_tokens: Annotated[int, "The number of tokens in the validation folder beside it."]
    folder_bytes: Annotated[
        int, "The size in bytes of the packed folder, together with its validation folder."
    ]
    work_bytes: Annotated[int, "The bytes of temporary disk space that the run needs in addition."]
    seconds: Annotated[float, "How long the run would take on this machine."]
    notes: Annotated[list[str], "What the estimate does not count, and what would stop the run."]


@document_options_and_result
def estimate(
    inputs: Inputs | None = None,
    output: StrPath | None = None,
    *,
    sources: Sequence[Mapping[str, Any]] | None = None,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    overwrite: bool = False,
    work: StrPath | None = None,
    workers: int | None = None,
    progress: bool = False,
    **options: Unpack[PackOptions],
) -> DryRun:
    """Predict the tokens, disk space and time of a `pack`, as `defrag pack --dry-run` does.

    It takes the arguments of `pack`, and reads only a sample of the inputs. The `output` is optional:
    it is checked, and never written. Whatever `pack` would refuse raises an error here too, or gives
    a note if the records outside the sample might change the outcome.
    """
    inputs, settings = settle_inputs(inputs, sources, Settings.from_options(chunk_size, options))
    cores = choose_worker_count(workers)
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_workers(min(cores, _MAX_THREADS), progress=progress) as pool,
    ):
        if output is None:
            output = Path(scratch, "output")
            work = None
        folder = OutputPreview(output, overwrite, work, Path(scratch))
        run = settle_run(inputs, tokenizer, settings, folder, pool)
        parts = load_components(run, tokenizer)
        result = _run_stages(inputs, run, parts, folder, pool)
        names = [source.name for source in settings.sources] or as_paths(inputs) or ["<python>"]
        return _scale_up(names, result, run, parts, cores)


class _SampleRun(NamedTuple):
    """What the stages made of the sample."""

    sample: Sample
    selection: Selection
    mix: Mix | None
    weights: Weights
    #: The processor time that tokenizing and selecting took.
    seconds: float
    notes: list[str]


def _run_stages(
    inputs: Inputs, run: RunSettings, parts: Components, output: Output, workers: Workers
) -> _SampleRun:
    """Do what `run_pipeline` does before it routes, on a sample of the sources."""
    # Without workers, a packed input's tokens stay in its shards until a block needs them.
    data = read(inputs, run, parts, output, INLINE_WORKERS)
    work = WorkFolders.of_stages(output.begin(describe_job(data, run, parts)))
    mix = data.mix
    # Under --mix input, the files of every share are sampled, however small a part they are.
    sample = Sample(data.sources, mix.matcher.match if mix and mix.matcher else None)

    start_numba()  # This takes the same time for any input, so it must not be scaled up.
    started = time.process_time()
    block_tokenizer = DryRunTokenizer(parts.block_tokenizer, sample.is_thinned)
    tokenizers = {"": block_tokenizer}
    by_source = parts.by_source
    if by_source:
        tokenizers = {
            name: DryRunTokenizer(original, sample.is_thinned)
            for name, original in by_source.tokenizers.items()
        }
        by_source = replace(by_source, tokenizers=tokenizers)
    table = tokenize(sample.sources, block_tokenizer, False, work, workers, by_source).table
    weights = sample.weigh(_count_bytes_read(table))
    if mix and sample.is_thinned():
        mix = replace(mix, sample_weights=weights.by_entry)
    data = data._replace(mix=mix)
    run = settle_validation(table, run, parts, data, work, workers, weights.by_entry)
    selection = select(table, run, parts.tokenizer, data.evaluation, mix, work, workers)
    seconds = time.process_time() - started

    shortfalls = [error for one in tokenizers.values() for error in one.shortfalls]
    counting_errors = [error for one in tokenizers.values() for error in one.counting_errors]
    if not sample.is_thinned():
        check_embeddings(parts.packer.options, table.record_count)
    totals = selection.table.totals(run.main_split, workers)
    try:
        check_selection(selection, totals, mix, run, work, workers)
    except Shortfall as shortfall:
        if not sample.is_thinned():
            raise
        shortfalls.append(shortfall)

    # The first shortfall is the one that `pack` would report, and often causes the others.
    notes = [
        f"Unless the rest of the input differs from the sample, the run would stop: {shortfall}"
        for shortfall in shortfalls[:1]
    ]
    notes += [
        f"The tokens of some records that are filtered out are not counted: {error}"
        for error in counting_errors[:1]
    ]
    if not sample.is_thinned():
        notes += describe_shortfalls(selection, totals, mix, run, workers)
    return _SampleRun(sample, selection, mix, weights, seconds, notes)


def _count_bytes_read(table: DocumentTable) -> Counter[int]:
    """Return how many stored bytes the table's blocks stand for, by their source's first entry."""
    store = table.open_store(prefetch=False)
    bytes_read = Counter[int]()
    for position, entry in enumerate(store.index["input"].tolist()):
        bytes_read[entry] += store.block(position).summary["input_bytes"]
    return bytes_read


@dataclass
class _Sums:
    """The weighted sums over the table's rows of one input."""

    records: float = 0
    #: The tokens in the blocks, as estimated for the whole input, and as counted in the sample.
    stored_tokens: float = 0
    sampled_tokens: int = 0
    #: The tokens of the documents that are packed, without their repeats.
    kept_tokens: float = 0
    left_out: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    placed_tokens: dict[Split, float] = field(default_factory=lambda: defaultdict(float))


def _sum_by_input(result: _SampleRun, input_count: int) -> list[_Sums]:
    """Add up the table's rows for each input that the user named, each row with its weight."""
    table = result.selection.table
    sums = [_Sums() for _ in range(input_count)]
    for rows in table.read(range(table.block_count)):
        left_out = count_unstored_tokens(rows.block)
        for status in map(Status, np.unique(rows.status[rows.status != Status.SELECTED])):
            dropped_tokens = rows.length * (rows.status == status)
            left_out[status.reason] = left_out.get(status.reason, 0) + dropped_tokens

        entries = rows.input
        for number, wanted in group_rows_by_value(result.sample.input_numbers[entries]):
            of_input = sums[number]
            weights = result.weights.by_entry[entries[wanted]]
            weighted_lengths = weights * rows.length[wanted]
            weighted_placed = weights * rows.placed_length[wanted]
            uses = rows.uses[wanted]
            of_input.records += weights.sum()
            of_input.stored_tokens += weighted_lengths.sum()
            of_input.sampled_tokens += int(rows.length[wanted].sum())
            of_input.kept_tokens += weighted_lengths @ (uses > 0)
            for reason, tokens in left_out.items():
                of_input.left_out[reason] += weights @ tokens[wanted]
            for split in Split:
                is_in_split = rows.split[wanted] == split
                of_input.placed_tokens[split] += weighted_placed @ (uses * is_in_split)
    return sums


def _scale_up(
    names: Sequence[str], result: _SampleRun, run: RunSettings, parts: Components, cores: int
) -> DryRun:
    """Turn the run on a sample of the inputs with these names into the estimate for the whole."""
    sums = _sum_by_input(result, len(names))
    placed = {split: round(sum(one.placed_tokens[split] for one in sums)) for split in Split}
    tokens = placed.pop(run.main_split)
    validation_tokens = sum(placed.values())
    shares = {share["value"]: share["available"] for share in result.selection.drawn or ()}
    if result.mix and result.sample.is_thinned():
        # The real draw meets its quotas far more closely than one of heavily weighted documents.
        drawn_tokens = result.mix.tokens_to_draw(np.array(list(shares.values())))
        tokens = run.settings.epochs * int(drawn_tokens.sum())

    stored_tokens = sum(one.stored_tokens for one in sums)
    scale = stored_tokens / max(sum(one.sampled_tokens for one in sums), 1)
    planning_share = _PLANNING_PER_TOKENIZING * (tokens + validation_tokens) / max(stored_tokens, 1)
    token_bytes = parts.chunk_format.dtype.itemsize
    return {
        "inputs": [
            _estimate_input(name, result.weights.shares_read.get(number, 1.0), sums[number])
            for number, name in enumerate(names)
        ],
        "shares": shares,
        "tokens": tokens,
        "validation_tokens": validation_tokens,
        "folder_bytes": round(
            (tokens + validation_tokens) * token_bytes / run.settings.options["fill"]
        ),
        "work_bytes": round(stored_tokens * token_bytes),
        "seconds": float(result.seconds * scale * (1 + planning_share) / cores),
        "notes": result.notes + _list_blind_spots(run, parts, result.sample.is_thinned()),
    }


def _estimate_input(name: str, share_read: float, sums: _Sums) -> InputEstimate:
    left_out = {reason: round(tokens) for reason, tokens in sums.left_out.items() if tokens > 0}
    return {
        "input": remove_credentials(name),
        "sampled": share_read,
        "records": round(sums.records),
        "tokens": round(sums.kept_tokens) + sum(left_out.values()),
        "left_out": left_out,
    }


def _list_blind_spots(run: RunSettings, parts: Components, is_sample: bool) -> list[str]:
    """Return a note for each thing that the estimate cannot count."""
    options = run.settings.options
    notes = []
    if is_sample and options["dedupe"]:
        notes.append("A sample shows only the duplicates within it, so the run will find more.")
    if is_sample and run.inputs_may_overlap:
        notes.append(
            "A sample shows only some of the records that a packed input already holds, so the "
            "run may find more."
        )
    mixes_by_length = parts.mix and any(share.has_range for share in parts.mix.shares)
    if is_sample and run.set_field and mixes_by_length:
        notes.append(
            "A sample may hold only a part of a --keep-together set, and the estimate then takes "
            "that set to be too short."
        )
    if is_sample and run.set_field and parts.mix and parts.mix.is_of_sources:
        notes.append(
            "Each --keep-together set is drawn whole, so large sets may change the size of the mix."
        )
    if options["drop_last"]:
        notes.append("The token count includes the last chunk, which --drop-last may drop.")
    if parts.packer.retriever and parts.packer.traits.extra_bytes:
        notes.append(
            "The time is estimated for BM25. The time that this retriever takes comes on top of it."
        )
    return notes
