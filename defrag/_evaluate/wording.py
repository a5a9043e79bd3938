"""The rows of the evaluator's tables, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._folder.report import Context
    from .results import Comparison, Gain, Packing

Table = list[list[str]]
_Columns = Sequence[tuple[str, Mapping[str, object]]]  # each one's title and figures
_Rows = Mapping[str, tuple[str, str]]  # each figure's label and format

_COUNT, _DECIMAL, _SHARE = "{:,}", "{:.3f}", "{:.1%}"
_SPREAD = "{0[mean]:.1f} / {0[p95]} / {0[max]}"
_ROWS: _Rows = {
    "chunks": ("chunks", _COUNT),
    "fill": ("fill", "{:.2%}"),
    "padding": ("padding tokens", _COUNT),
    "fragments_per_chunk": ("fragments per chunk: mean / p95 / max", _SPREAD),
    "fragments_per_document": ("fragments per document", _DECIMAL),
    "documents_cut": ("documents cut", _COUNT),
    "needless_cuts": ("needless cuts", _COUNT),
    "related_context": ("tokens with related context", _SHARE),
    "fit": ("their fit to the whole group", "{:.2f}"),
    "near_duplicates": ("documents with a near-duplicate", _COUNT),
    "near_duplicates_kept_apart": ("near-duplicates kept apart", _COUNT),
    "near_duplicate_rate": ("tokens after a near-duplicate", "{:.2%}"),
    "burstiness": ("burstiness (Zipf coefficient)", _DECIMAL),
    "diversity_within": ("diversity within chunks", _DECIMAL),
    "diversity_between": ("diversity between chunks", _DECIMAL),
    "seconds": ("seconds to retrieve and plan", "{:.2f}"),
    "median_span": ("median span", _COUNT),
    "2048": ("see over 2k", _SHARE),
    "8192": ("see over 8k", _SHARE),
    "32768": ("see over 32k", _SHARE),
}
_SEEN = {
    "cache_gain": ("cache gain over random with chunk attention", "{0[mean]:.3f}"),
    "cache_gain_over_alone": ("cache gain over alone", "{0[mean]:.3f}"),
    "topic_mates": ("topic mates", "{0[mean]:.3f}"),
    "link_mates": ("link mates", "{0[mean]:.3f}"),
    **{key: _ROWS[key] for key in ("median_span", "2048", "8192", "32768")},
}
_GAIN_HEADER = ("packing", "attention", "loss", "over random", "over alone", "copied", "not copied")


def figures_table(corner: str, columns: _Columns, rows: _Rows = _ROWS) -> Table:
    """Figures that were not measured have no row."""
    return [[corner, *(name for name, _ in columns)]] + [
        [
            label,
            *("-" if found.get(key) is None else form.format(found[key]) for _, found in columns),
        ]
        for key, (label, form) in rows.items()
        if any(found.get(key) is not None for _, found in columns)
    ]


def context_cells(context: "Context") -> Mapping[str, object]:
    return {**context, **context["seeing_more_than"]}


def comparison_tables(result: "Comparison") -> dict[str, Table]:
    """Each table by its caption."""
    packings, default = result["packings"], result["default_attention"]
    caption = "{documents:,} documents, {tokens:,} tokens of {tokenizer}".format_map(result)
    corner = f"chunk size {result['chunk_size']:,}"
    tables = {caption: figures_table(corner, [(_title(p), p) for p in packings])}
    for mode in sorted(packings[0]["attention"], key=lambda mode: mode != default):
        columns = [(_title(p), context_cells(p["attention"][mode])) for p in packings]
        which = f"{mode} attention, the default" if mode == default else f"{mode} attention"
        tables[f"What tokens see with {which}"] = figures_table("", columns, _SEEN)
    if gain := result["context_gain"]:
        caption = (
            f"Context gain with {gain['model']}: nats saved a token, with 95% intervals, on "
            f"{gain['tokens']:,} tokens of {gain['documents']:,} documents"
        )
        tables[caption] = [list(_GAIN_HEADER), *map(_gain_cells, gain["rows"])]
    return tables


def _title(packing: "Packing") -> str:
    return packing["name"] + ("*" if packing["given_the_links"] else "")


def _gain_cells(row: "Gain") -> list[str]:
    interval = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format_map
    gains = map(interval, (row["over_random"], row["over_alone"]))
    parts = (f"{p['mean']:+.3f}" for p in (row["over_alone_copied"], row["over_alone_not_copied"]))
    return [row["name"], row["attention"], f"{row['loss']:.3f}", *gains, *parts]
