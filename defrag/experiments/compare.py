"""`compare`: what strategies and retrievers would buy on a corpus."""

import csv as csv_module
import io
import os
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from defrag._version import __version__
from defrag.api.check_isolation import check_isolation
from defrag.batches.layout import default_attention
from defrag.documents.buffer import TIE, Buffer, Field
from defrag.experiments.configurations import (
    OWN_OPTIONS,
    Entries,
    contenders_of,
    entries_of,
    flags_of,
    listed,
)
from defrag.experiments.context_gain import ALONE, context_gain, load_model
from defrag.experiments.evaluator import Yardstick
from defrag.experiments.pages import comparison_page, comparison_plot
from defrag.experiments.results import Comparison
from defrag.experiments.sampling import read_sample
from defrag.experiments.verdict import Sweep, better_threshold, joined, rank, verdict
from defrag.options import (
    ATTENTION,
    OPTIONS,
    Attention,
    CompareOptions,
    Settings,
    StrategyName,
    StrPath,
    described,
)
from defrag.plan.planner import STRATEGIES, Packer
from defrag.plan.retrieval import check_embeddings
from defrag.read.inputs import Inputs, packed_inputs
from defrag.report.wording import csv_rows
from defrag.run.job import describe_settings
from defrag.support.errors import DefragError, checked, count_of, log
from defrag.support.files import refuse_unwritable, write_text
from defrag.support.workers import worker_count
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import TokenizerSource, load_tokenizer


@described
def compare(
    inputs: Inputs,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int | None = None,
    strategies: Sequence[StrategyName] = ("related",),
    retrievers: Entries = ("bm25",),
    seeds: int = 1,
    sweep: Mapping[str, Sequence[object]] | None = None,
    sample: int | str = 100_000,
    topic_field: str | None = None,
    link_field: str | None = None,
    with_links: bool = False,
    model: Any = None,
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
    """Run each of the `strategies` with each of the `retrievers`, beside random and best fit.

    Args:
        inputs, tokenizer, chunk_size, workers, progress: As for `pack`.
        retrievers: A list, or a dict by names of your own. Each is a retriever as for `pack`, or a
            dict of a "retriever" and the options that it alone has.
        seeds: How many to run, from `seed` on. All have the same sample.
        sweep: One option and its values, at each of which all contenders run.
        sample: Most records to use.
        topic_field, link_field: Fields of topics and of linked ids, which judge the contenders.
        with_links: Also run each contender with the links, which is marked.
        model: A causal language model, or its name or path, for the context gain.
        model_documents, attention: How many documents it scores, and under which attention modes.
        html, csv, plot, overwrite: A page, a table and an SVG plot to write, and whether they may
            replace files.
    """
    for name in options.keys() & (OPTIONS.keys() - CompareOptions.__annotations__.keys()):
        why = "it tries several ways, and writes no folder"
        raise DefragError(f"compare has no option {name!r}: {why}")
    refuse_unwritable([path for path in (html, csv, plot) if path], overwrite)
    if with_links and not link_field:
        raise DefragError("--with-links needs a --link-field")
    if plot and Path(plot).suffix.lower() != ".svg":
        raise DefragError(f"--plot writes SVG, so name it {Path(plot).with_suffix('.svg')}")
    most, count = (
        checked("sample", count_of("sample", sample), kind=int, low=1),
        checked("seeds", seeds, kind=int, low=1),
    )
    scored = checked("model_documents", model_documents, kind=int, low=2)
    modes = [checked("attention", mode, kind=str, choices=ATTENTION) for mode in listed(attention)]
    entries = entries_of(retrievers)
    swept = Sweep.of(sweep or {}, {"chunk_size": chunk_size, **options}, entries)
    twins = link_field if with_links else None
    rounds = [contenders_of(base, listed(strategies), entries, twins) for base in swept.bases]
    packers = [Packer(settings) for contenders in rounds for settings in contenders.values()]
    fields = [field for packer in packers for field in packer.fields]
    fields += [Field(TIE, name) for name in (topic_field, link_field) if name]
    loaded = load_tokenizer(tokenizer, swept.bases[0].options, packed_inputs(inputs))
    if model is not None:
        model = load_model(model, loaded, max(base.chunk_size for base in swept.bases))
        check_isolation(model)
    for packer in packers:
        packer.prepare()
    paths = [os.fspath(path) for path in listed(inputs) if isinstance(path, os.PathLike)]
    paths = [inputs] if isinstance(inputs, str) else paths
    asked = {"inputs": paths, "sample": most, "topic_field": topic_field, "link_field": link_field}

    buffer: Buffer | None = None
    results, shown = list[Comparison](), []
    for base, contenders in zip(swept.bases, rounds, strict=True):
        if buffer is None or buffer.targets is not None or swept.option not in _AFTER_READING:
            loaded = (
                load_tokenizer(tokenizer, base.options, packed_inputs(inputs))
                if results
                else loaded
            )
            buffer, records = read_sample(inputs, Tokenizing(loaded, base, fields), most)
            _check_sample(packers, buffer, records)
        yardstick = Yardstick(
            buffer, base.chunk_size, topic_field, link_field, worker_count(workers)
        )
        numbers = [base.options["seed"] + number for number in range(count)]
        packings, plans = yardstick.measure(contenders, numbers, loaded.name, progress)
        default, gain = default_attention(buffer.targets is not None), None
        if model is not None:
            views = {("random", "chunk"): plans["random"], (ALONE, "document"): yardstick.alone}
            for name, mode in product(plans, [*modes, default]):  # the verdict needs the default
                # Without a retriever, group attention is document attention.
                if mode != "group" or STRATEGIES[contenders[name].options["strategy"]].retrieves:
                    views[name, mode] = plans[name]
            gain = context_gain(model, buffer, views, base, scored, progress)
        result: Comparison = {
            "verdict": [],
            "default_attention": default,
            "winner": "",
            "ranked_by": rank(packings),
            "sweep": None,
            "seeds": numbers,
            "version": __version__,
            "settings": asked | _shared(base),
            "tokenizer": loaded.name,
            "chunk_size": base.chunk_size,
            "records": records,
            "documents": len(buffer),
            "tokens": int(buffer.lengths.sum()),
            "sampled": records > most,
            "packings": packings,
            "context_gain": gain,
        }
        _conclude(result, contenders, swept, buffer)
        results.append(result)
        shown.append((plans, buffer))
    best, result = joined(swept, results)
    if html:
        write_text(html, comparison_page(result, *shown[best]))
    if plot:
        write_text(plot, comparison_plot(result))
    if csv:
        rows, text = list(csv_rows(result)), io.StringIO()
        csv_module.writer(text).writerows([rows[0], *(row.values() for row in rows)])
        write_text(csv, text.getvalue())
    return result


_AFTER_READING = {*OWN_OPTIONS, "chunk_size"}


def _shared(base: Settings) -> dict[str, object]:
    known = {"chunk_size", *CompareOptions.__annotations__}
    return {name: value for name, value in describe_settings(base).items() if name in known}


def _check_sample(packers: list[Packer], buffer: Buffer, records: int) -> None:
    for packer in packers:
        check_embeddings(packer.options, records)
    for note in dict.fromkeys(note for packer in packers for note in packer.idle_fields(buffer)):
        log.warning("%s", note)


def _conclude(
    result: Comparison, contenders: Mapping[str, Settings], swept: Sweep, buffer: Buffer
) -> None:
    """Fill in the winner and the verdict."""
    result["winner"], lines = verdict(result)
    settings, packer = contenders[result["winner"]], Packer(contenders[result["winner"]])
    (packing,) = (p for p in result["packings"] if p["name"] == result["winner"])
    if threshold := better_threshold(packing, result["default_attention"]):
        lines.insert(1, "Its own threshold wastes much of that, so the flags have the matched one.")
        settings = settings.but(threshold=threshold)
    buffers = packer.router.buffer_count(packer.router.costs(buffer.lengths).sum(), len(buffer))
    if swept.is_unrouted:
        settings = settings.but(routing=OPTIONS["routing"].default)
    elif buffers > 1 and packer.router.by_topic:
        routed = f"Routing over the whole sample fills its {buffers:,} buffers, and does part of the work"
        lines.insert(1, f"{routed}; --routing random shows what such a buffer gives alone.")
    result["verdict"] = [*lines, f"Pack with: {flags_of(settings, result['tokenizer'])}"]
