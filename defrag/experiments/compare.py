"""This module holds `compare`, which measures what strategies and retrievers would gain on a corpus.

It works on a sample in memory, and writes no packed folder. The steps are in this package:
`configurations` parses the arguments, `sampling` reads the sample, `evaluator` plans and measures
each configuration, `context_gain` asks a pretrained model, and `verdict` chooses the winner.
`text` and `pages` present the result, whose types are all in `results`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

from defrag._version import __version__
from defrag.api.datasets import check_isolation
from defrag.documents.buffer import CONSTRAINT, Buffer, Field
from defrag.experiments.configurations import (
    PER_CONFIGURATION_OPTIONS,
    SHARED_OPTIONS,
    RetrieverSpecs,
    Sweep,
    as_list,
    build_configurations,
    parse_retrievers,
    parse_sweep,
)
from defrag.experiments.context_gain import (
    ALONE_VIEW,
    RANDOM_VIEW,
    LanguageModel,
    PackingView,
    load_model,
    measure_context_gain,
)
from defrag.experiments.evaluator import Evaluator
from defrag.experiments.pages import render_comparison_page, render_comparison_plot
from defrag.experiments.results import Comparison
from defrag.experiments.sampling import CorpusSample, read_sample
from defrag.experiments.text import format_comparison_csv
from defrag.experiments.verdict import add_verdict, merge_rounds, rank_packings
from defrag.folder.shards import default_attention
from defrag.options import ATTENTION, Attention, CompareOptions, StrategyName, StrPath
from defrag.pipeline import describe_settings
from defrag.plan.planner import STRATEGIES, Packer
from defrag.plan.retrieval import check_embeddings
from defrag.read.inputs import Inputs, open_packed_inputs
from defrag.settings import OPTIONS, Settings, document_options_and_result
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, check_value, log, parse_count
from defrag.support.files import check_output_files, write_text
from defrag.support.workers import choose_worker_count
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import TokenizerSource, load_tokenizer


class _Measuring(NamedTuple):
    """The checked arguments of `compare` that say how to measure. They hold for every round."""

    input_paths: list[str]
    sample_size: int
    seed_count: int
    topic_field: str | None
    link_field: str | None
    model_documents: int
    attention_modes: list[str]
    score_all: bool
    threads: int
    progress: bool


class _Round(NamedTuple):
    """The outcome of one round: of one value of the swept option, or of a comparison without one."""

    result: Comparison
    #: Each configuration's plan under the first seed. Its `doc` column holds rows of `buffer`.
    plans: dict[str, Array]
    buffer: Buffer


@document_options_and_result
def compare(
    inputs: Inputs,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int | None = None,
    strategies: Sequence[StrategyName] = ("related",),
    retrievers: RetrieverSpecs = ("bm25",),
    seeds: int = 1,
    sweep: Mapping[str, Sequence[object]] | None = None,
    sample: int | str = 100_000,
    score_all: bool = False,
    topic_field: str | None = None,
    link_field: str | None = None,
    with_links: bool = False,
    model: StrPath | LanguageModel | None = None,
    model_documents: int = 100,
    attention: Sequence[Attention] = ATTENTION,
    html: StrPath | None = None,
    csv: StrPath | None = None,
    plot: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: bool = True,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Measure each strategy with each retriever on a sample, beside random packing and best fit.

    Args:
        inputs: The corpus, in any form that `pack` takes, such as files, folders or records.
        tokenizer: The tokenizer: a Hugging Face name, a path, an object, or "bytes". A packed input
            brings its own.
        chunk_size: The number of tokens in a chunk. It is required unless it is swept.
        strategies: The strategies to run beside the baselines "random" and "best-fit".
        retrievers: The retrievers to run with each strategy that uses one, as a list or as a dict
            by names of your own. Each is a retriever as `pack` takes it, or a dict with a
            "retriever" and the options that only this one has.
        seeds: The number of runs of each configuration. Their seeds count up from the option
            `seed`, and all of them use the same sample.
        sweep: One option and its values, such as {"buffer_size": [256, 1024]}. All configurations
            run once for each value.
        sample: The largest number of records to use, such as 5000 or "100k". They are drawn
            uniformly and held in memory.
        score_all: Whether the cache gain is measured on all those documents. By default, it is
            estimated from about two million tokens of them.
        topic_field: A field with each record's topics, by which the packings are judged.
        link_field: A field with the ids that each record links to, by which the packings are judged.
        with_links: Whether to run each configuration a second time, packed by those links. Such a
            run is marked, since it is scored on what it was given.
        model: A pretrained causal language model, or its name or path. Its loss under each packing
            gives the context gain, which then decides the winner.
        model_documents: The number of documents that the model scores.
        attention: The attention modes under which the model reads each packing. The default mode
            for the data is always added.
        html: A file to write the comparison to, as a web page. The page quotes the corpus.
        csv: A file to write the figures to as CSV, with their intervals and the settings.
        plot: An SVG file to write a plot of the deciding figure to.
        overwrite: Whether `html`, `csv` and `plot` may replace existing files.
        workers: The number of cores to use. By default all are used.
        progress: Whether to show progress bars on a terminal.
        **options: Options of `pack`. Each goes to the configurations that can use it, and is
            refused if none can.
    """
    # Check the arguments, and work out the configurations of each round.
    _check_options(options)
    check_output_files([path for path in (html, csv, plot) if path], overwrite)
    if with_links and not link_field:
        raise DefragError(
            "--with-links needs a --link-field. Name the field that lists each record's links."
        )
    if plot and Path(plot).suffix.lower() != ".svg":
        raise DefragError(
            f"--plot writes an SVG file, so name it {Path(plot).with_suffix('.svg')}."
        )
    measuring = _Measuring(
        input_paths=_list_input_paths(inputs),
        sample_size=check_value("sample", parse_count("sample", sample), kind=int, low=1),
        seed_count=check_value("seeds", seeds, kind=int, low=1),
        topic_field=topic_field,
        link_field=link_field,
        model_documents=check_value("model_documents", model_documents, kind=int, low=2),
        attention_modes=[
            check_value("attention", mode, kind=str, choices=ATTENTION)
            for mode in as_list(attention)
        ],
        score_all=score_all,
        threads=choose_worker_count(workers),
        progress=progress,
    )
    retriever_options = parse_retrievers(retrievers)
    parsed_sweep = parse_sweep(
        sweep or {}, {"chunk_size": chunk_size, **options}, retriever_options
    )
    links_to_pack_by = link_field if with_links else None
    configurations_by_round = [
        build_configurations(base, as_list(strategies), retriever_options, links_to_pack_by)
        for base in parsed_sweep.base_settings
    ]

    rounds = _run_rounds(inputs, tokenizer, model, parsed_sweep, configurations_by_round, measuring)
    best_number, result = merge_rounds(parsed_sweep, [outcome.result for outcome in rounds])

    if html:
        best_round = rounds[best_number]
        write_text(html, render_comparison_page(result, best_round.plans, best_round.buffer))
    if plot:
        write_text(plot, render_comparison_plot(result))
    if csv:
        write_text(csv, format_comparison_csv(result))
    return result


def _check_options(options: Mapping[str, object]) -> None:
    """Refuse the options that `pack` has and `compare` lacks. Unknown names are refused later."""
    for name in options:
        if name in OPTIONS and name not in CompareOptions.__annotations__:
            raise DefragError(
                f"The command compare has no option {name!r}, because it tries several packings and "
                "writes no folder. Leave the option out here, and pass it to `pack`."
            )


def _list_input_paths(inputs: Inputs) -> list[str]:
    """Return the paths among the inputs, for the result. Strings in a list are texts, not paths."""
    if isinstance(inputs, str):
        return [inputs]
    return [os.fspath(item) for item in as_list(inputs) if isinstance(item, os.PathLike)]


def _run_rounds(
    inputs: Inputs,
    tokenizer_source: TokenizerSource | None,
    model: StrPath | LanguageModel | None,
    sweep: Sweep,
    configurations_by_round: list[dict[str, Settings]],
    measuring: _Measuring,
) -> list[_Round]:
    """Load the tokenizer, model and retrievers, read the sample, and run each round to its verdict."""
    packers: list[Packer] = []
    for configurations in configurations_by_round:
        packers += [Packer(settings) for settings in configurations.values()]
    fields = [field for packer in packers for field in packer.fields]
    fields += [
        Field(CONSTRAINT, name) for name in (measuring.topic_field, measuring.link_field) if name
    ]

    # Whatever may fail to load is loaded before the corpus is read.
    first_settings = sweep.base_settings[0]
    tokenizer = load_tokenizer(tokenizer_source, first_settings.options, open_packed_inputs(inputs))
    if model is not None:
        largest_chunk_size = max(base.chunk_size for base in sweep.base_settings)
        model = load_model(model, tokenizer, largest_chunk_size)
        check_isolation(model)
    for packer in packers:
        packer.prepare()

    tokenizing = BlockTokenizer(tokenizer, first_settings, fields)
    sample = _read_checked_sample(inputs, tokenizing, measuring, packers)
    rounds: list[_Round] = []
    for base, configurations in zip(sweep.base_settings, configurations_by_round, strict=True):
        if rounds and _needs_new_sample(sweep, sample.buffer):
            tokenizer = load_tokenizer(tokenizer_source, base.options, open_packed_inputs(inputs))
            tokenizing = BlockTokenizer(tokenizer, base, fields)
            sample = _read_checked_sample(inputs, tokenizing, measuring, packers)
        outcome = _measure_round(sample, base, configurations, tokenizer.name, model, measuring)
        add_verdict(outcome.result, configurations, sweep, sample.buffer)
        rounds.append(outcome)
    return rounds


def _needs_new_sample(sweep: Sweep, buffer: Buffer) -> bool:
    """Return whether the swept option may change the documents, which must then be read again."""
    # Fine-tuning examples are checked against the chunk size while they are tokenized.
    if buffer.targets is not None:
        return True
    return sweep.option != "chunk_size" and sweep.option not in PER_CONFIGURATION_OPTIONS


def _read_checked_sample(
    inputs: Inputs, tokenizing: BlockTokenizer, measuring: _Measuring, packers: list[Packer]
) -> CorpusSample:
    """Read the sample, check files of embeddings against it, and warn of fields that relate nothing."""
    sample = read_sample(inputs, tokenizing, measuring.sample_size, measuring.threads)
    for packer in packers:
        check_embeddings(packer.options, sample.record_count)
    warnings = [
        warning
        for packer in packers
        for warning in packer.describe_ineffective_constraints(sample.buffer)
    ]
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    return sample


def _measure_round(
    sample: CorpusSample,
    base: Settings,
    configurations: dict[str, Settings],
    tokenizer_name: str,
    model: LanguageModel | None,
    measuring: _Measuring,
) -> _Round:
    """Measure and rank all configurations on the sample. The winner and the verdict stay empty."""
    buffer = sample.buffer
    evaluator = Evaluator(
        buffer,
        base.chunk_size,
        topic_field=measuring.topic_field,
        link_field=measuring.link_field,
        score_all=measuring.score_all,
        threads=measuring.threads,
    )
    seeds = [base.options["seed"] + number for number in range(measuring.seed_count)]
    packings, plans = evaluator.measure(
        configurations, seeds, tokenizer_name, progress=measuring.progress
    )
    default_mode = default_attention(bool(buffer.is_example.any()))

    context_gain = None
    if model is not None:
        # The verdict speaks of the default mode, so that is always measured.
        modes = [*measuring.attention_modes, default_mode]
        views = _choose_views(plans, evaluator.alone_plan, configurations, modes)
        context_gain = measure_context_gain(
            model, buffer, views, base, measuring.model_documents, progress=measuring.progress
        )

    result: Comparison = {
        "verdict": [],
        "default_attention": default_mode,
        "winner": "",
        "ranked_by": rank_packings(packings),
        "sweep": None,
        "seeds": seeds,
        "version": __version__,
        "settings": _record_settings(base, measuring),
        "tokenizer": tokenizer_name,
        "chunk_size": base.chunk_size,
        "records": sample.record_count,
        "documents": len(buffer),
        "tokens": int(buffer.lengths.sum()),
        "sampled": sample.record_count > measuring.sample_size,
        "packings": packings,
        "context_gain": context_gain,
    }
    return _Round(result, plans, buffer)


def _choose_views(
    plans: Mapping[str, Array],
    alone_plan: Array,
    configurations: Mapping[str, Settings],
    attention_modes: list[str],
) -> dict[PackingView, Array]:
    """Return the plan for each packing and attention mode that the model is to read."""
    views = {RANDOM_VIEW: plans["random"], ALONE_VIEW: alone_plan}
    for name, plan in plans.items():
        has_groups = STRATEGIES[configurations[name].options["strategy"]].retrieves
        for mode in attention_modes:
            # Without a retriever, group attention is the same as document attention.
            if has_groups or mode != "group":
                views[PackingView(name, mode)] = plan
    return views


def _record_settings(base: Settings, measuring: _Measuring) -> dict[str, object]:
    """Return the "settings" of a result: the inputs, the judging fields, and every shared option."""
    recorded: dict[str, object] = {
        "inputs": measuring.input_paths,
        "sample": measuring.sample_size,
        "topic_field": measuring.topic_field,
        "link_field": measuring.link_field,
    }
    for name, value in describe_settings(base).items():
        if name in SHARED_OPTIONS:
            recorded[name] = value
    return recorded
