"""The tables and lines of reports and comparisons, for the terminal and the page alike."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from defrag.support.errors import printable

if TYPE_CHECKING:
    from defrag.documents.table import Ledger
    from defrag.experiments.results import Comparison, Estimate, Gain, Packing
    from defrag.folder.report import Contamination, Context, Report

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
    "median_span": ("median span", _COUNT),
    "2048": ("see over 2k", _SHARE),
    "8192": ("see over 8k", _SHARE),
    "32768": ("see over 32k", _SHARE),
}
_RELATED = {"topic_mates": "topic mates", "link_mates": "link mates", "forecast": "forecast bits"}
_AS_PACKED: _Rows = {
    "fill": ("fill", _SHARE),
    "fragments_per_chunk": ("fragments /chunk", "{:.1f}"),
    "needless_cuts": ("needless cuts", _COUNT),
    "related_context": ("related context", _SHARE),
    **{f"net_{key}": (label, _DECIMAL) for key, label in _RELATED.items()},
}
_MATCHED: _Rows = {
    "rank": ("rank", _COUNT),
    **{f"matched_net_{key}": (label, _DECIMAL) for key, label in _RELATED.items()},
    "precision_at_10": ("topic P@10", _DECIMAL),
    "recall_at_10": ("link R@10", _DECIMAL),
    "seconds": ("secs", "{:.1f}"),
}
_GAIN_HEADS = [
    ["", "", "", "over", "over", "", "not"],
    ["", "attention", "loss", "random", "alone", "copied", "copied"],
]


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


def report_tables(found: "Report") -> list[Table]:
    name = found["strategy"] + (f" ({found['retriever']})" if found["retriever"] else "")
    columns = [(name, found["packed"])]
    if found["random"]:
        columns.append(("random", found["random"]))
    seen = []
    for context in found["context"]:
        source = "" if context["source"] is None else f", source {context['source']}"
        seen.append((context["attention"] + source, context_cells(context)))
    figures = figures_table(f"chunk size {found['chunk_size']:,}", columns)
    return [figures, list(map(list, zip(*figures_table("attention", seen), strict=True)))]


def structure_lines(found: "Report") -> list[str]:
    links = "links: {kept:,} kept in a group, {parted:,} parted, {dangling:,} dangling"
    sets = "sets: {whole:,} whole in a group, {parted:,} parted"
    lines = (links, found["links"]), (sets, found["sets"])
    shown = [line.format_map(counts) for line, counts in lines if counts]
    if held := found["validation"]:
        size = f"{held['documents']:,} documents and {held['tokens']:,} tokens are held out"
        copies = f"{len(held['near_duplicates']):,} have a near-duplicate on the training side"
        shown.append(f"validation: {size}; {copies}")
    return shown


def choice_lines(found: "Report") -> list[str]:
    lines, drawn = [], sum(own["tokens"] for own in found.get("mix") or ())
    for own in found.get("mix") or ():
        got = (
            f"{own['tokens'] / drawn:.1%} with {own['tokens']:,} of its {own['available']:,} tokens"
        )
        lines.append(f"mix: {own['value']} was asked for {own['asked']:.1%}, and has {got}")
    return [*map(printable, lines), *contamination_lines(found.get("contamination") or [])]


def contamination_lines(files: list["Contamination"]) -> list[str]:
    lines = []
    for file in files:
        unusable = f"; {file['unusable']:,} could not be looked for" if file["unusable"] else ""
        lines.append(
            "{file}: {documents:,} documents hold one of its {items:,} items".format_map(file)
            + unusable
        )
        for match in file["matches"][:5]:
            name = f"doc {match['doc']}" if match["id"] is None else match["id"]
            lines.append(f"  {name:.40} has line {match['line']}: {match['words']:.80}")
    return list(map(printable, lines))


def threshold_lines(found: "Report") -> list[str]:
    if not (used := found["threshold"]):
        return []
    if not used["by_chance"]:
        return [f"groups: scores above a fixed threshold of {used['low']:g}"]
    fixed = ", or a fixed threshold where fragments were too few" if used["by_chance"] < 1 else ""
    levels = f"mostly {used['low']:.2f} to {used['high']:.2f} by kind and length"
    return [f"groups: scores above chance, {levels}{fixed}"]


def ledger_lines(counts: "Ledger") -> list[str]:
    def itemized(reasons: dict[str, int]) -> str:
        listed = ", ".join(f"{count:,} {printable(reason)}" for reason, count in reasons.items())
        return f" ({listed})" if listed else ""

    aside, left_out = counts["records_set_aside"], counts["tokens_left_out"]
    records = f"records: {counts['records']:,} read, {counts['empty_documents']:,} empty"
    records += f", {sum(aside.values()):,} set aside{itemized(aside)}"
    if unchosen := counts.get("records_left_out"):
        records += f", {sum(unchosen.values()):,} left out{itemized(unchosen)}"
    if truncated := counts["examples_truncated"]:
        records += f", {truncated:,} truncated"
    if with_control := counts["examples_with_control_tokens"]:
        records += f", {with_control:,} with control tokens"
    repeated = f" + {counts['tokens_repeated']:,} repeated" if counts["tokens_repeated"] else ""
    tokens = f"tokens: {counts['tokens_in']:,} in{repeated} = {counts['tokens_placed']:,} placed"
    return [records, f"{tokens} + {sum(left_out.values()):,} left out{itemized(left_out)}"]


def comparison_tables(result: "Comparison") -> dict[str, Table]:
    """Each table by its caption. It has two lines of heads."""
    mode, seeds, packings = result["default_attention"], result["seeds"], result["packings"]
    sample = "{documents:,} documents and {tokens:,} tokens".format_map(result)
    sample += "" if result["sweep"] == "chunk_size" else f" in chunks of {result['chunk_size']:,}"
    spread = f"; means ± standard deviations of {len(seeds)} seeds" if seeds[1:] else ""
    captions = (
        f"{sample}{spread}.\nAs packed, with {mode} attention. Mates and forecast are net of chance.",
        "Matched: the groups are as many of its best pairs, whatever its threshold. "
        f"Ranks are by {result['ranked_by']}.",
    )
    tables, rows = {}, [figures_of(packing, mode) for packing in packings]
    for caption, columns in zip(captions, (_AS_PACKED, _MATCHED), strict=True):
        shown = [key for key in columns if any(row[key] is not None for row in rows)]
        swept = [(result["sweep"] or "").replace("_", " ")] if result["sweep"] else []
        heads = [
            head.rpartition(" ")[::2] for head in ("", *swept, *(columns[k][0] for k in shown))
        ]
        tables[caption] = [*map(list, zip(*heads, strict=True))] + [
            [title(packing, packings), *(packing["swept"] or "" for _ in swept)]
            + [_cell(row[key], columns[key][1]) for key in shown]
            for packing, row in zip(packings, rows, strict=True)
        ]
    if gain := result["context_gain"]:
        caption = (
            f"Context gain with {gain['model']}: nats saved a token, with 95% intervals, on "
            f"{gain['tokens']:,} tokens of {gain['documents']:,} documents"
        )
        tables[caption] = [*_GAIN_HEADS, *map(_gain_cells, gain["rows"])]
    return tables


def figures_of(packing: "Packing", mode: str) -> dict[str, Any]:
    """Those of the tables, by the names of their columns."""
    net, matched = packing["attention"][mode]["net"], packing["matched"]["net"]
    found = {
        **packing,
        "fragments_per_chunk": packing["fragments_per_chunk"]["mean"],
        "related_context": packing["attention"][mode]["related_context"],
        **{f"net_{name}": figure for name, figure in net.items()},
        **{f"matched_net_{name}": figure for name, figure in matched.items()},
    }
    return {key: found[key] for key in (*_AS_PACKED, *_MATCHED)}


def title(packing: "Packing", among: list["Packing"]) -> str:
    """Without the strategy, where all contenders have the default one."""
    name = packing["name"]
    if all(other["name"].startswith("related (") for other in among if "(" in other["name"]):
        name = re.sub(r"^related \((.*)\)", r"\1", name, flags=re.DOTALL)
    return name + ("*" if packing["given_the_links"] else "")


def _cell(figure: "Estimate | float | None", form: str) -> str:
    if not isinstance(figure, dict):
        return "-" if figure is None else form.format(figure)
    spread = form.format(figure["spread"]).removeprefix("0") if "spread" in figure else ""
    return form.format(round(figure["mean"], 3) + 0.0) + (spread and f"±{spread}")


def csv_rows(result: "Comparison") -> Iterator[dict[str, object]]:
    """Both tables side by side, with each estimate's spread and interval, and how it was made."""
    for packing in result["packings"]:
        row: dict[str, object] = {"contender": packing["name"]}
        row |= {result["sweep"]: packing["swept"]} if result["sweep"] else {}
        for key, figure in figures_of(packing, result["default_attention"]).items():
            if isinstance(figure, dict):
                ends = {f"{key}_{end}": figure.get(end) for end in ("spread", "low", "high")}
                row |= {key: figure["mean"], **ends}
            else:
                row[key] = figure
        row |= {name: result["settings"][name] for name in ("inputs", "topic_field", "link_field")}
        row |= {"documents": result["documents"], "seeds": result["seeds"]}
        row |= {"version": result["version"], "settings": f"pack {packing['flags']}"}
        yield {key: _not_a_formula(value) for key, value in row.items()}


def _not_a_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value[:1] in "=+-@\t\r" else value


def _gain_cells(row: "Gain") -> list[str]:
    interval = "{mean:+.3f} [{low:+.3f},{high:+.3f}]".format_map
    gains = map(interval, (row["over_random"], row["over_alone"]))
    parts = (f"{p['mean']:+.3f}" for p in (row["over_alone_copied"], row["over_alone_not_copied"]))
    return [row["name"], row["attention"], f"{row['loss']:.3f}", *gains, *parts]
