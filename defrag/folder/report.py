"""The report of a packing: its shape, and the figures that follow from the counts."""

from collections.abc import Mapping
from typing import Annotated, NotRequired, TypedDict

import numpy as np

from defrag.documents.table import Ledger
from defrag.plan.planner import Packer
from defrag.plan.repetition import BoilerplateReport, boilerplate_report
from defrag.plan.retrieval import describe_retriever
from defrag.plan.spans import CHUNKS_WITH, THRESHOLD, UNBOUNDED_CHUNKS, Tally, histogram
from defrag.support.arrays import Array


class Drawn(TypedDict):
    value: Annotated[str, "As it was given."]
    asked: Annotated[float, "Its share."]
    tokens: Annotated[int, "Those that were drawn, with repeats."]
    available: Annotated[int, "Those that the other rules left."]


class Found(TypedDict):
    doc: Annotated[int, "The document's number."]
    id: Annotated[str | None, "Its own id."]
    line: Annotated[int, "The item's line or row in the evaluation file."]
    words: Annotated[str, "Those of the document that matched."]


class Contamination(TypedDict):
    file: Annotated[str, "The evaluation file."]
    items: Annotated[int, "Its items."]
    unusable: Annotated[int, "Those that are too short or too much alike to be looked for."]
    documents: Annotated[int, "Those that hold one of the others."]
    matches: Annotated[list[Found], "The first of them. left-out.parquet has all."]


class FragmentCounts(TypedDict):
    mean: Annotated[float, "Over all chunks."]
    p95: Annotated[int, "The 95th percentile."]
    max: Annotated[int, "The most."]


class Shape(TypedDict):
    chunks: Annotated[int, "How many there are."]
    fill: Annotated[float, "Real tokens / (chunks x chunk size)."]
    padding: Annotated[int, "Tokens of padding."]
    fragments_per_chunk: Annotated[FragmentCounts, "Documents, or pieces of them, in a chunk."]
    fragments_per_document: Annotated[float, "1 if nothing is cut."]
    documents_cut: Annotated[int, "Those in more than one fragment."]
    needless_cuts: Annotated[int | None, "Fragments beyond the fewest that the lengths force."]


class Figures(Shape):
    related_context: Annotated[float | None, "Share of tokens that follow a relative in a group."]
    fit: NotRequired[Annotated[float | None, "Those tokens' mean share of a group that is near."]]
    near_duplicates: Annotated[int | None, "Documents with a near-duplicate in their buffer."]
    near_duplicates_kept_apart: Annotated[int | None, "Those that share no chunk with one."]


class Threshold(TypedDict):
    by_chance: Annotated[float, "Share of fragments for which it was measured, and not fixed."]
    low: Annotated[float, "Its 5th percentile over the fragments."]
    high: Annotated[float, "Its 95th."]


class Context(TypedDict):
    attention: Annotated[str, "What a token sees."]
    source: Annotated[int | None, "In a blend, whose tokens these are; None for all."]
    median_span: Annotated[int, "Half of the tokens lie in attention spans up to this long."]
    seeing_more_than: Annotated[dict[str, float], "Shares of tokens, by the tokens in their view."]


class Links(TypedDict):
    kept: Annotated[int, "Both documents are in one group."]
    parted: Annotated[int, "They are not."]
    dangling: Annotated[int, "No document has that id."]


class Sets(TypedDict):
    whole: Annotated[int, "Values of several documents that are all in one group."]
    parted: Annotated[int, "The others: too large for a chunk, or parted by --within."]


class SpanBound(TypedDict):
    most: Annotated[int, "Fragments in a chunk."]
    fill_without: Annotated[float, "That of the same packing without the bound."]
    fill_cost: Annotated[float, "By how much the bound lowered it."]


class HeldOut(TypedDict):
    documents: Annotated[int, "In the validation folder."]
    tokens: Annotated[int, "Theirs."]
    near_duplicates: Annotated[list[int], "The numbers of those with one on the training side."]


class StoredReport(TypedDict):
    strategy: Annotated[str, "Its name, or 'blend'."]
    retriever: Annotated[str | None, "Its name, or its class and parameters."]
    chunk_size: Annotated[int, "Tokens in a chunk."]
    buffers: NotRequired[Annotated[int, "How many the corpus needed. A blend has none."]]
    packed: Annotated[Figures, "This packing."]
    random: Annotated[Figures | None, "Random packing of the same documents."]
    threshold: NotRequired[Annotated[Threshold | None, "The score above which groups formed."]]
    boilerplate: NotRequired[Annotated[BoilerplateReport | None, "What retrieval passed over."]]
    context: NotRequired[Annotated[list[Context], "What tokens see under each attention mode."]]
    links: NotRequired[Annotated[Links | None, "With --link-field."]]
    sets: NotRequired[Annotated[Sets | None, "With --keep-together."]]
    max_spans: NotRequired[Annotated[SpanBound | None, "With --max-spans, as it was packed."]]
    validation: NotRequired[Annotated[HeldOut | None, "With --validation."]]
    mix: NotRequired[Annotated[list[Drawn] | None, "With --budget or --share."]]
    contamination: NotRequired[Annotated[list[Contamination] | None, "With --decontaminate."]]
    notes: Annotated[list[str], "What the reader should know."]


class Report(StoredReport):
    ledger: Annotated[Ledger, "Every record and token."]


def most_fragments(report: StoredReport) -> int:
    return report["packed"]["fragments_per_chunk"]["max"]


def quantile(values: Array, weights: Array, share: float) -> float:
    """`values` must ascend."""
    return float(values[np.searchsorted(np.cumsum(weights), share * weights.sum())])


def report_of(packer: Packer, packed: Tally, random: Tally, has_targets: bool) -> StoredReport:
    size, options, strategy = packer.chunk_size, packer.options, packer.strategy
    random["chunks"] = -(-random["tokens"] // size)  # as if it were one buffer
    ours = figures(packed, size, strategy.retrieves)
    notes, tying = [], packer.tying
    free, bound = ours["fill"], None
    if most := options["max_spans"]:
        free = packed["tokens"] / (packed[UNBOUNDED_CHUNKS] * size)
        bound = SpanBound(most=most, fill_without=free, fill_cost=max(free - ours["fill"], 0.0))
        cost = f"cost {bound['fill_cost']:.2%} of fill" if bound["fill_cost"] else "cost no fill"
        notes.append(f"--max-spans {most} {cost}: {ours['fill']:.2%}, and {free:.2%} without it.")
    if strategy.aims_at_fill and not packer.cuts and max(free, ours["fill"]) < options["fill"]:
        whole = "sets" if tying.keep_together else "documents"
        advice = (
            "" if has_targets or tying.keep_together or most else "; --exact cuts documents instead"
        )
        problem = f"The fill target of {options['fill']:g} is out of reach with whole {whole}"
        notes.append(f"{problem}, so chunks are padded{advice}.")
    kept = packed["links in full chunks" if packed["ends regrouped"] else "links kept"]
    links = Links(kept=kept, parted=packed["links"] - kept, dangling=packed["links dangling"])
    sets = Sets(whole=packed["sets whole"], parted=packed["sets"] - packed["sets whole"])
    return {
        "strategy": strategy.name,
        "retriever": describe_retriever(options["retriever"], True) if strategy.retrieves else None,
        "chunk_size": size,
        "packed": ours,
        "random": figures(random, size, strategy.retrieves) | {"fit": None},
        "threshold": _threshold(packed),
        "boilerplate": boilerplate_report(packed),
        "links": links if tying.link_field else None,
        "sets": sets if tying.keep_together else None,
        "max_spans": bound,
        "notes": notes,
    }


def _threshold(counts: Mapping[str, int]) -> Threshold | None:
    values, fragments = histogram(counts, THRESHOLD)
    if not len(values):
        return None
    low, high = (quantile(values, fragments, share) for share in (0.05, 0.95))
    return {"by_chance": counts["by chance"] / int(fragments.sum()), "low": low, "high": high}


def figures(counts: Mapping[str, int], chunk_size: int, retrieved: bool) -> Figures:
    duplicates, with_fit = counts["near_duplicates"], counts["tokens_with_fit"]
    return {
        **shape(counts, chunk_size),
        "related_context": counts["related_tokens"] / counts["tokens"] if retrieved else None,
        "fit": counts["fitting_tokens"] / with_fit if with_fit else None,
        "near_duplicates": duplicates,
        "near_duplicates_kept_apart": duplicates - counts["near_duplicates_together"],
    }


def shape(counts: Mapping[str, int], chunk_size: int) -> Shape:
    sizes, frequencies = histogram(counts, CHUNKS_WITH)
    space, tokens = counts["chunks"] * chunk_size, counts["tokens"]
    return {
        "chunks": counts["chunks"],
        "fill": tokens / space,
        "padding": space - tokens,
        "fragments_per_chunk": {
            "mean": float(np.average(sizes, weights=frequencies)),
            "p95": int(quantile(sizes, frequencies, 0.95)),
            "max": int(sizes[-1]),
        },
        "fragments_per_document": counts["fragments"] / max(counts["documents"], 1),
        "documents_cut": counts["documents_cut"],
        "needless_cuts": max(counts["fragments"] - counts["fewest_fragments"], 0),
    }
