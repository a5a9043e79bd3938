"""The rows of the evaluator's tables, for the terminal and the page alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .results import Comparison

Table = list[list[str]]

_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "chunks": ("chunks", "{:,}".format),
    "fill": ("fill", "{:.2%}".format),
    "padding": ("padding tokens", "{:,}".format),
    "fragments_per_chunk": (
        "fragments per chunk: mean / p95 / max",
        "{mean:.1f} / {p95} / {max}".format_map,
    ),
    "fragments_per_document": ("fragments per document", "{:.3f}".format),
    "documents_cut": ("documents cut", "{:,}".format),
    "needless_cuts": ("needless cuts", "{:,}".format),
    "related_context": ("tokens with related context", "{:.1%}".format),
    "near_duplicates": ("documents with a near-duplicate", "{:,}".format),
    "near_duplicates_kept_apart": ("near-duplicates kept apart", "{:,}".format),
    "cache_gain": ("cache gain, bits a token", "{:.3f}".format),
    "topic_mates": ("topic mates", "{:.3f}".format),
    "link_mates": ("link mates", "{:.3f}".format),
    "near_duplicate_rate": ("tokens after a near-duplicate", "{:.2%}".format),
    "burstiness": ("burstiness (Zipf coefficient)", "{:.3f}".format),
    "diversity_within": ("diversity within chunks", "{:.3f}".format),
    "diversity_between": ("diversity between chunks", "{:.3f}".format),
    "seconds": ("seconds to retrieve and plan", "{:.2f}".format),
}


def figures_table(chunk_size: int, columns: Sequence[tuple[str, Mapping[str, object]]]) -> Table:
    """A column a packing. Figures that were not measured have no row."""
    rows = [
        [label, *("-" if found[key] is None else show(found[key]) for _, found in columns)]
        for key, (label, show) in _ROWS.items()
        if any(found.get(key) is not None for _, found in columns)
    ]
    return [[f"chunk size {chunk_size:,}", *(name for name, _ in columns)], *rows]


def comparison_tables(result: "Comparison") -> dict[str, Table]:
    """Each table by its caption."""
    caption = (
        f"{result['documents']:,} documents, {result['tokens']:,} tokens of {result['tokenizer']}"
    )
    tables = {
        caption: figures_table(result["chunk_size"], [(p["name"], p) for p in result["packings"]])
    }
    if gain := result["context_gain"]:
        interval = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format_map
        caption = (
            f"Context gain with {gain['model']}: nats saved a token, with 95% intervals, on "
            f"{gain['tokens']:,} tokens of {gain['documents']:,} documents"
        )
        tables[caption] = [
            ["packing", "attention", "loss", "over random", "over alone", "copied", "not copied"]
        ]
        tables[caption] += [
            [
                row["name"], row["attention"], f"{row['loss']:.3f}",
                interval(row["over_random"]), interval(row["over_alone"]),
                f"{row['over_alone_copied']['mean']:+.3f}", f"{row['over_alone_not_copied']['mean']:+.3f}",
            ]
            for row in gain["rows"]
        ]  # fmt: skip
    return tables
