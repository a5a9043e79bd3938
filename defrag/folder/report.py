"""The report that is stored in a packed folder's manifest: its keys, and how they are computed.

Most figures follow from tallies, which are counts over a plan that add up across buffers and
shards. The context statistics, which say how many earlier tokens a token can attend to, are
measured on the spans files once those are written. The package `defrag.report` presents the result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import numpy as np

from defrag.documents.table import Ledger
from defrag.folder.manifest import Manifest, count_shards, shard_file_name
from defrag.folder.shards import (
    get_folder_attention,
    mark_attention_starts,
    mark_text_chunks,
    read_spans,
)
from defrag.options import ATTENTION
from defrag.plan.planner import Packer
from defrag.plan.repetition import BoilerplateReport, report_boilerplate
from defrag.plan.retrieval import describe_retriever
from defrag.plan.spans import (
    CHUNK_FRAGMENTS_PREFIX,
    THRESHOLD_PREFIX,
    UNBOUNDED_CHUNKS,
    Tally,
    read_histogram,
)
from defrag.support.arrays import Array, arrow_to_numpy, group_rows_by_value, lengths_to_offsets
from defrag.support.files import load_array
from defrag.support.workers import Workers

# For each of these context lengths, the report gives the share of tokens that see more.
_CONTEXT_LENGTHS = (2048, 8192, 32_768)
# Contexts are called short if the median attention span fits into a chunk this many times.
_SHORT_CONTEXT_FACTOR = 4

# A plan (a structured array), or the columns of a spans file by name.
_SpanColumns = Array | Mapping[str, Array]
# Maps (source of a blend, attention mode) to the number of attention spans of each length. The
# source None stands for the whole folder.
_LengthHistograms = dict[tuple[int | None, str], Counter[int]]


class MixValueReport(TypedDict):
    """What was drawn for one value of the field that --mix names."""

    value: Annotated[str, "This is the field's value, spelled as it was given."]
    asked: Annotated[float, "This share of the tokens was requested for the value."]
    tokens: Annotated[int, "This many tokens were drawn for each epoch, counting repeats."]
    available: Annotated[int, "This many of the value's tokens were left after the other filters."]


class ContaminationMatch(TypedDict):
    """A document that contains an item of an evaluation file."""

    doc: Annotated[int, "This is the document's position in the input, counted from 0."]
    id: Annotated[str | None, "This is the id that the input gave the document."]
    line: Annotated[int, "This is the item's line or row, or its position in a nested JSON file."]
    words: Annotated[str, "These words of the document matched the item."]


class Contamination(TypedDict):
    """What --decontaminate found for one evaluation file."""

    file: Annotated[str, "This is the name of the evaluation file."]
    items: Annotated[int, "The evaluation file has this many items."]
    unusable: Annotated[int, "This many items are empty, or too short to be searched for."]
    documents: Annotated[int, "This many documents contain one of the usable items."]
    matches: Annotated[
        list[ContaminationMatch], "These are the first matches; left-out.parquet lists them all."
    ]


class FragmentCounts(TypedDict):
    """The distribution of the number of fragments in a chunk."""

    mean: Annotated[float, "A chunk has this many fragments on average."]
    p95: Annotated[int, "95% of the chunks have at most this many fragments."]
    max: Annotated[int, "No chunk has more fragments than this."]


class PackingShape(TypedDict):
    """How full a packing's chunks are, and how often it cuts documents."""

    chunks: Annotated[int, "The packing has this many chunks."]
    fill: Annotated[float, "This share of the chunks' tokens is not padding."]
    padding: Annotated[int, "The chunks hold this many tokens of padding."]
    fragments_per_chunk: Annotated[
        FragmentCounts, "This says how many documents, or pieces of documents, a chunk holds."
    ]
    fragments_per_document: Annotated[
        float, "A document has this many fragments on average; 1 means that none is cut."
    ]
    documents_cut: Annotated[int, "This many documents are cut into several fragments."]
    needless_cuts: Annotated[
        int | None, "There are this many more fragments than the documents' lengths require."
    ]


class PackingFigures(PackingShape):
    """A packing's shape, and how related its neighbouring documents are."""

    related_context: Annotated[
        float | None, "This share of the tokens follows a related document in the same group."
    ]
    fit: NotRequired[
        Annotated[
            float | None,
            "A token that follows a related document is near this share of its group, on average.",
        ]
    ]
    near_duplicates: Annotated[
        int | None, "This many documents have a near-duplicate in their buffer."
    ]
    near_duplicates_kept_apart: Annotated[
        int | None, "This many documents have near-duplicates but share no chunk with any of them."
    ]


class ThresholdReport(TypedDict):
    """The range of the scores above which two fragments counted as related."""

    by_chance: Annotated[
        float, "For this share of the fragments, the threshold was calibrated on shuffled text."
    ]
    low: Annotated[float, "This is the 5th percentile of the fragments' thresholds."]
    high: Annotated[float, "This is the 95th percentile of the fragments' thresholds."]


class ContextReport(TypedDict):
    """How much context the tokens have under one attention mode."""

    attention: Annotated[str, "Attention stops at the end of each document, group or chunk."]
    source: Annotated[
        int | None, "The figures are for this source of a blend, or for all tokens if it is None."
    ]
    median_span: Annotated[int, "Half of the tokens lie in attention spans of at most this length."]
    seeing_more_than: Annotated[
        dict[str, float], "This maps a context length to the share of tokens that see more."
    ]


class LinksReport(TypedDict):
    """What became of the links that --link-field gave."""

    kept: Annotated[int, "This many links have both of their documents in one group."]
    parted: Annotated[int, "This many links have their documents in different groups."]
    dangling: Annotated[int, "This many links name an id that no document has."]


class SetsReport(TypedDict):
    """What became of the keep-together sets that have more than one document."""

    whole: Annotated[int, "This many keep-together sets lie entirely in one group."]
    parted: Annotated[int, "This many sets were too large for a chunk, or divided by --within."]


class MaxSpansReport(TypedDict):
    """What the limit of --max-spans cost."""

    most: Annotated[int, "A chunk was allowed at most this many fragments."]
    fill_without: Annotated[float, "The same packing would have this fill without the limit."]
    fill_cost: Annotated[float, "The limit lowered the fill by this much."]


class RecurrenceReport(TypedDict):
    """How often two documents of one group meet again, in a folder that has several passes."""

    between_two_passes: Annotated[
        float, "This share of a pass's pairs is also in another given pass, on average."
    ]
    in_any_earlier_pass: Annotated[
        float, "This share of the pairs of the later passes has met in some earlier pass."
    ]


class ValidationReport(TypedDict):
    """What --validation held out."""

    documents: Annotated[int, "The validation folder has this many documents."]
    tokens: Annotated[int, "The validation documents have this many tokens."]
    near_duplicates: Annotated[
        list[int], "These validation documents have a near-duplicate in the training split."
    ]


class TrainedTokensReport(TypedDict):
    """The tokens that are trained on, in a folder that has plain text beside examples."""

    text: Annotated[int, "The plain text has this many tokens, and all are targets."]
    examples: Annotated[int, "This many tokens of the fine-tuning examples are targets."]


class SourceReport(TypedDict):
    """What a folder holds of one named source."""

    name: Annotated[str, "This is the name that the source's table gave it."]
    tokens: Annotated[int, "The chunks hold this many of its tokens, counting repeats."]
    trained_tokens: Annotated[int, "This many of those tokens are targets of the loss."]


class StoredReport(TypedDict):
    """The report as the manifest stores it."""

    strategy: Annotated[str, "This is the name of the packing strategy, or 'blend' for a blend."]
    retriever: Annotated[str | None, "This is the retriever's name, or its class and parameters."]
    chunk_size: Annotated[int, "Each chunk has this many tokens."]
    buffers: NotRequired[
        Annotated[int, "The corpus was planned in this many buffers. A blend has no such count."]
    ]
    epochs: NotRequired[
        Annotated[
            int,
            "A folder with several epochs has this many, to be trained on once and in order. In a "
            "blend, this counts the sections that must stay in order.",
        ]
    ]
    packed: Annotated[PackingFigures, "These figures describe this packing."]
    random: Annotated[
        PackingFigures | None, "These figures describe a random packing of the same documents."
    ]
    threshold: NotRequired[
        Annotated[ThresholdReport | None, "Fragments counted as related above this score."]
    ]
    boilerplate: NotRequired[
        Annotated[BoilerplateReport | None, "Retrieval ignored this repeated text."]
    ]
    context: NotRequired[
        Annotated[list[ContextReport], "This says how much a token sees in each attention mode."]
    ]
    links: NotRequired[
        Annotated[LinksReport | None, "With --link-field, this says how many links were kept."]
    ]
    sets: NotRequired[
        Annotated[SetsReport | None, "With --keep-together, this says how many sets stayed whole."]
    ]
    max_spans: NotRequired[
        Annotated[MaxSpansReport | None, "With --max-spans, this says what the limit cost."]
    ]
    recurring_pairs: NotRequired[
        Annotated[RecurrenceReport | None, "With several passes, this says how alike they are."]
    ]
    validation: NotRequired[
        Annotated[ValidationReport | None, "With --validation, this says what was held out."]
    ]
    mix: NotRequired[
        Annotated[
            list[MixValueReport] | None, "With --budget or --share, this says what was drawn."
        ]
    ]
    contamination: NotRequired[
        Annotated[list[Contamination] | None, "With --decontaminate, this says what matched."]
    ]
    trained_tokens: NotRequired[
        Annotated[TrainedTokensReport, "With text beside examples, this counts each one's targets."]
    ]
    sources: NotRequired[
        Annotated[list[SourceReport], "With named sources, this counts the tokens of each."]
    ]
    notes: Annotated[list[str], "These sentences point out what deserves attention."]


class EosReport(TypedDict):
    """The token that ends a document."""

    id: Annotated[int, "This is the token's id."]
    token: Annotated[str, "This is the token's text."]


class Report(StoredReport):
    """The report as users get it, which includes the EOS and the ledger."""

    is_repack: Annotated[bool, "This is true if one of the inputs was itself a packed folder."]
    eos: Annotated[EosReport, "This token ends each document of plain text."]
    ledger: Annotated[Ledger, "The ledger accounts for every record and every token."]


def get_max_fragments(report: StoredReport) -> int:
    """Return the largest number of fragments in any chunk."""
    return report["packed"]["fragments_per_chunk"]["max"]


# Figures that follow from tallies


def build_report(packer: Packer, packed: Tally, random: Tally, has_targets: bool) -> StoredReport:
    """Build the report of a packing, except for its context statistics.

    `packed` holds the counts of the packing itself, and `random` those of a random packing of the
    same documents, which is the baseline.
    """
    chunk_size = packer.chunk_size
    strategy = packer.strategy
    figures = compute_figures(packed, chunk_size, was_retrieved=strategy.retrieves)

    # Count the baseline's chunks as if it had been one buffer, so that only its last is partial.
    random["chunks"] = (random["tokens"] + chunk_size - 1) // chunk_size
    random_figures = compute_figures(random, chunk_size, was_retrieved=strategy.retrieves)
    random_figures["fit"] = None

    notes = []
    best_fill = figures["fill"]
    max_spans = None
    if packer.options["max_spans"]:
        max_spans = _measure_max_spans_cost(packer.options["max_spans"], packed, chunk_size)
        notes.append(_describe_max_spans_cost(max_spans, figures["fill"]))
        best_fill = max(best_fill, max_spans["fill_without"])
    if strategy.aims_at_fill and not packer.cuts and best_fill < packer.options["fill"]:
        notes.append(_describe_missed_fill(packer, has_targets=has_targets))
    if packed.get("rearranged") or packed.get("too long to rearrange"):
        notes.append(
            f"{packed['rearranged']:,} files are rearranged for fill-in-the-middle. "
            f"{packed['too long to rearrange']:,} more were chosen, but stay as they are because "
            "they do not fit in a chunk."
        )

    retriever = None
    if strategy.retrieves:
        retriever = describe_retriever(packer.options["retriever"], briefly=True)
    return {
        "strategy": strategy.name,
        "retriever": retriever,
        "chunk_size": chunk_size,
        "packed": figures,
        "random": random_figures,
        "threshold": _summarize_thresholds(packed),
        "boilerplate": report_boilerplate(packed),
        "links": _summarize_links(packed) if packer.constraints.link_field else None,
        "sets": _summarize_sets(packed) if packer.constraints.keep_together else None,
        "max_spans": max_spans,
        "notes": notes,
    }


def compute_figures(
    counts: Mapping[str, int], chunk_size: int, *, was_retrieved: bool
) -> PackingFigures:
    """Compute a packing's figures from its tally.

    `was_retrieved` says whether a retriever ran. Without one, nothing is known about relatedness.
    """
    related_context = None
    if was_retrieved:
        related_context = counts["related_tokens"] / counts["tokens"]
    fit = None
    if counts["tokens_with_fit"]:
        fit = counts["fitting_tokens"] / counts["tokens_with_fit"]
    return {
        **compute_shape(counts, chunk_size),
        "related_context": related_context,
        "fit": fit,
        "near_duplicates": counts["near_duplicates"],
        "near_duplicates_kept_apart": counts["near_duplicates"]
        - counts["near_duplicates_together"],
    }


def compute_shape(counts: Mapping[str, int], chunk_size: int) -> PackingShape:
    """Compute a packing's fill, padding and cuts from its tally."""
    fragment_counts, chunks_with_count = read_histogram(counts, CHUNK_FRAGMENTS_PREFIX)
    capacity = counts["chunks"] * chunk_size
    return {
        "chunks": counts["chunks"],
        "fill": counts["tokens"] / capacity,
        "padding": capacity - counts["tokens"],
        "fragments_per_chunk": {
            "mean": float(np.average(fragment_counts, weights=chunks_with_count)),
            "p95": int(_weighted_quantile(fragment_counts, chunks_with_count, 0.95)),
            "max": int(fragment_counts[-1]),
        },
        "fragments_per_document": counts["fragments"] / max(counts["documents"], 1),
        "documents_cut": counts["documents_cut"],
        "needless_cuts": max(counts["fragments"] - counts["fewest_fragments"], 0),
    }


def _measure_max_spans_cost(limit: int, counts: Tally, chunk_size: int) -> MaxSpansReport:
    """Compare the fill with what the planner would have reached without --max-spans."""
    fill = counts["tokens"] / (counts["chunks"] * chunk_size)
    fill_without = counts["tokens"] / (counts[UNBOUNDED_CHUNKS] * chunk_size)
    fill_cost = max(fill_without - fill, 0.0)
    return MaxSpansReport(most=limit, fill_without=fill_without, fill_cost=fill_cost)


def _describe_max_spans_cost(max_spans: MaxSpansReport, fill: float) -> str:
    """Return the note that says how much fill --max-spans cost."""
    fill_cost = max_spans["fill_cost"]
    cost = f"cost {fill_cost:.2%} of fill" if fill_cost else "cost no fill"
    return (
        f"The limit --max-spans {max_spans['most']} {cost}. The fill is {fill:.2%}, and would be "
        f"{max_spans['fill_without']:.2%} without it."
    )


def _describe_missed_fill(packer: Packer, *, has_targets: bool) -> str:
    """Return the note that the fill target was missed. It suggests --exact where that may cut."""
    keeps_sets = bool(packer.constraints.keep_together)
    reason = "of --keep-together" if keeps_sets else "documents are kept whole"
    problem = f"A fill of {100 * packer.options['fill']:g}% is out of reach, because {reason}."
    if has_targets or keeps_sets or packer.options["max_spans"]:
        return f"{problem} The chunks therefore have more padding."
    return f"{problem} Pass --exact to fill the chunks by cutting documents."


def _summarize_thresholds(counts: Tally) -> ThresholdReport | None:
    """Return the range of the relatedness thresholds, or None if no threshold was used."""
    thresholds, fragment_counts = read_histogram(counts, THRESHOLD_PREFIX)
    if len(thresholds) == 0:
        return None
    return {
        "by_chance": counts["by chance"] / int(fragment_counts.sum()),
        "low": _weighted_quantile(thresholds, fragment_counts, 0.05),
        "high": _weighted_quantile(thresholds, fragment_counts, 0.95),
    }


def _summarize_links(counts: Tally) -> LinksReport:
    """Count the links whose two documents share a group, and those that do not."""
    # If the buffers' partial chunks were packed again, only links in full chunks are sure to hold.
    kept = counts["links in full chunks"] if counts["ends regrouped"] else counts["links kept"]
    return LinksReport(kept=kept, parted=counts["links"] - kept, dangling=counts["links dangling"])


def _summarize_sets(counts: Tally) -> SetsReport:
    """Count the keep-together sets that lie in one group, and those that do not."""
    return SetsReport(whole=counts["sets whole"], parted=counts["sets"] - counts["sets whole"])


def _weighted_quantile(sorted_values: Array, weights: Array, share: float) -> float:
    """Return the first value at which the running sum of weights reaches `share` of their total."""
    position = np.searchsorted(np.cumsum(weights), share * weights.sum())
    return float(sorted_values[position])


# Context statistics


def add_context_to_report(
    manifest: Manifest, locate_file: Callable[[str], Path], workers: Workers
) -> StoredReport:
    """Return a copy of the manifest's report with context statistics, and any notes on them.

    This reads all of the folder's spans files. `locate_file` gives the local path of a file's name.
    If the folder has text beside examples, the targets of each kind are counted too. If it has
    several passes, so are its epochs and the pairs of documents that recur.
    """
    chunk_size = manifest["chunk_size"]
    source_count = len(manifest.get("sources", ()))
    tasks = [
        (locate_file, shard_numbers, source_count)
        for shard_numbers in workers.split_range(count_shards(manifest))
    ]
    histograms: _LengthHistograms = defaultdict(Counter)
    for task_histograms in workers.results("measuring", _count_span_lengths_in_shards, tasks):
        for key, length_counts in task_histograms.items():
            histograms[key].update(length_counts)
    contexts = _summarize_histograms(histograms, chunk_size)

    report = manifest["report"]
    epoch_count = len(manifest.get("section_chunks", ()))
    if epoch_count > 1:
        report = report | {"epochs": epoch_count}
    if manifest.get("has_text_beside_examples"):
        shards = [(locate_file, number) for number in range(count_shards(manifest))]
        text, examples = np.sum(workers.run("counting", _count_targets, shards), axis=0).tolist()
        report = report | {"trained_tokens": TrainedTokensReport(text=text, examples=examples)}
    if any("source" in entry for entry in manifest["inputs"]):
        report = report | {"sources": _report_sources(manifest, locate_file, workers)}
    if manifest["ledger"]["tokens_repeated"] > 0 and report["strategy"] != "blend":
        report = report | {"recurring_pairs": _report_recurrence(manifest, locate_file, workers)}
    attention = get_folder_attention(manifest)
    notes = report["notes"] + describe_short_contexts(contexts, chunk_size, attention)
    return report | {"context": contexts, "notes": notes}


def _report_recurrence(
    manifest: Manifest, locate_file: Callable[[str], Path], workers: Workers
) -> RecurrenceReport | None:
    from defrag.folder.recurrence import measure_recurrence  # Most runs need not load this.

    shares = measure_recurrence(manifest, locate_file, workers)
    if shares is None:
        return None
    return RecurrenceReport(
        between_two_passes=shares.between_two_passes,
        in_any_earlier_pass=shares.in_any_earlier_pass,
    )


def _report_sources(
    manifest: Manifest, locate_file: Callable[[str], Path], workers: Workers
) -> list[SourceReport]:
    """Count the tokens and the targets of each named source in the folder's shards."""
    names = [entry.get("source") for entry in manifest["inputs"]]
    reports = {name: SourceReport(name=name, tokens=0, trained_tokens=0) for name in names if name}
    tasks = [
        (locate_file, number, number * manifest["chunks_per_shard"], manifest["has_targets"])
        for number in range(count_shards(manifest))
    ]
    for counts in workers.results("counting", _count_tokens_by_input, tasks):
        for number, tokens, targets in counts:
            name = names[number]
            if name:
                reports[name]["tokens"] += tokens
                reports[name]["trained_tokens"] += targets
    return list(reports.values())


def _count_tokens_by_input(
    locate_file: Callable[[str], Path], shard_number: int, first_chunk: int, has_targets: bool
) -> list[tuple[int, int, int]]:
    """Return the number of each input that has tokens in a shard, with its tokens and its targets."""
    columns = ["input", "chunk", "offset", "length"]
    spans = read_spans(locate_file(shard_file_name("spans", shard_number)), columns)
    inputs, chunks, offsets, lengths = (arrow_to_numpy(spans[name]) for name in columns)
    targets = lengths.copy()
    if has_targets:
        target_bits = load_array(locate_file(shard_file_name("targets", shard_number)))
        for chunk, rows in group_rows_by_value(chunks):
            running = lengths_to_offsets(np.unpackbits(target_bits[chunk - first_chunk]))
            targets[rows] = running[offsets[rows] + lengths[rows]] - running[offsets[rows]]
    return [
        (int(number), int(lengths[rows].sum()), int(targets[rows].sum()))
        for number, rows in group_rows_by_value(inputs)
    ]


def _count_targets(locate_file: Callable[[str], Path], shard_number: int) -> tuple[int, int]:
    """Return the number of targets in a shard's plain text, and that in its examples."""
    target_bits = load_array(locate_file(shard_file_name("targets", shard_number)))
    targets_by_chunk = np.unpackbits(target_bits, axis=1).sum(axis=1)
    is_text = mark_text_chunks(target_bits)
    return int(targets_by_chunk[is_text].sum()), int(targets_by_chunk[~is_text].sum())


def measure_contexts(tables: Iterable[_SpanColumns], chunk_size: int) -> list[ContextReport]:
    """Return the context statistics of each attention mode, for tables of whole chunks' spans."""
    return _summarize_histograms(_count_span_lengths(tables, source_count=0), chunk_size)


def describe_short_contexts(
    contexts: list[ContextReport], chunk_size: int, attention: str
) -> list[str]:
    """Return a note for each context of this attention mode that is much shorter than a chunk.

    `remove` finds a folder's outdated notes by their text, so the wording must not change.
    """
    notes = []
    for context in contexts:
        median = context["median_span"]
        shares = context["seeing_more_than"]
        is_short = median * _SHORT_CONTEXT_FACTOR <= chunk_size
        # Chunks that are too small for any of the reported context lengths need no note.
        if context["attention"] != attention or not is_short or not shares:
            continue
        where = "" if context["source"] is None else f" in source {context['source']}"
        longest = max(int(length) for length in shares)
        notes.append(
            f"The chunks have {chunk_size:,} tokens, but contexts are short{where}: with {attention} "
            f"attention, half of the tokens lie in spans of at most {median:,}, and "
            f"{shares[str(longest)]:.1%} see more than {longest:,}."
        )
    return notes


def _count_span_lengths_in_shards(
    locate_file: Callable[[str], Path], shard_numbers: range, source_count: int
) -> _LengthHistograms:
    """Count the attention spans of each length in these shards. This is one worker's task."""
    columns = ["chunk", "group", "length"]
    if source_count:
        columns.append("source")

    def read_shards_in_turn() -> Iterator[_SpanColumns]:
        for shard_number in shard_numbers:
            table = read_spans(locate_file(shard_file_name("spans", shard_number)), columns)
            yield {name: arrow_to_numpy(table[name]) for name in columns}

    return _count_span_lengths(read_shards_in_turn(), source_count)


def _count_span_lengths(tables: Iterable[_SpanColumns], source_count: int) -> _LengthHistograms:
    """Count the attention spans of each length, under every attention mode.

    They are counted for all tokens together, and for each of a blend's `source_count` sources.
    """
    histograms: _LengthHistograms = {}
    for source in [None, *range(source_count)]:
        for attention in ATTENTION:
            histograms[source, attention] = Counter()

    for table in tables:
        for attention in ATTENTION:
            is_start = mark_attention_starts(table["chunk"], table["group"], attention)
            first_rows = np.flatnonzero(is_start)
            span_lengths = np.add.reduceat(table["length"], first_rows)
            histograms[None, attention].update(span_lengths.tolist())
            for source in range(source_count):
                is_from_source = table["source"][first_rows] == source
                histograms[source, attention].update(span_lengths[is_from_source].tolist())
    return histograms


def _summarize_histograms(histograms: _LengthHistograms, chunk_size: int) -> list[ContextReport]:
    """Turn each histogram of attention span lengths that is not empty into context statistics."""
    contexts = []
    for (source, attention), length_counts in histograms.items():
        if not length_counts:
            continue
        lengths, span_counts = np.array(sorted(length_counts.items())).T
        tokens_by_length = lengths * span_counts
        total_tokens = int(tokens_by_length.sum())

        shares = {}
        for context_length in _CONTEXT_LENGTHS:
            if context_length < chunk_size:
                # In each span, the tokens after the first `context_length` see more than that.
                tokens_seeing_more = (lengths - context_length).clip(min=0) @ span_counts
                shares[str(context_length)] = int(tokens_seeing_more) / total_tokens

        median = int(_weighted_quantile(lengths, tokens_by_length, 0.5))
        contexts.append(
            ContextReport(
                attention=attention, source=source, median_span=median, seeing_more_than=shares
            )
        )
    return contexts
