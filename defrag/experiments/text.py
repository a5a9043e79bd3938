"""This module presents the result of `compare` as tables, as text for a terminal, and as CSV.

The comparison's web page shows the same tables.
"""

import csv
import io
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from defrag.report.text import (
    NARROW_TERMINAL,
    TERMINAL_WIDTH,
    FigureFormat,
    Table,
    render_table,
    shorten_name,
    wrap_paragraphs,
)
from defrag.support.errors import escape_unprintable

if TYPE_CHECKING:
    from defrag.experiments.results import ComparedPacking, Comparison, ContextGain, Estimate

# Names are shortened so that a table fits the terminal, but never below this length.
_MIN_NAME_LENGTH = 8
# A spreadsheet would take a cell that begins with one of these for a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

# These are the columns of the two main tables, by their names in the CSV file.
_AS_PACKED_COLUMNS = {
    "fill": FigureFormat("fill", "{:.1%}"),
    "fragments_per_chunk": FigureFormat("fragments /chunk", "{:.1f}"),
    "needless_cuts": FigureFormat("needless cuts", "{:,}"),
    "related_context": FigureFormat("related context", "{:.1%}"),
    "net_topic_mates": FigureFormat("topic mates", "{:.3f}"),
    "net_link_mates": FigureFormat("link mates", "{:.3f}"),
    "net_forecast": FigureFormat("forecast bits", "{:.3f}"),
}
_MATCHED_COLUMNS = {
    "rank": FigureFormat("rank", "{:,}"),
    "matched_net_topic_mates": FigureFormat("topic mates", "{:.3f}"),
    "matched_net_link_mates": FigureFormat("link mates", "{:.3f}"),
    "matched_net_forecast": FigureFormat("forecast bits", "{:.3f}"),
    "precision_at_10": FigureFormat("topic P@10", "{:.3f}"),
    "recall_at_10": FigureFormat("link R@10", "{:.3f}"),
    "seconds": FigureFormat("secs", "{:.1f}"),
}


def format_comparison(result: "Comparison", details: bool = False) -> str:
    """Return what `defrag compare` prints: each table under its caption, and then the verdict."""
    sections = []
    for caption, table in build_comparison_tables(result).items():
        caption_lines = wrap_paragraphs(caption.split("\n"))
        table_text = render_table(_fit_to_terminal(table), NARROW_TERMINAL)
        sections.append("\n".join([*caption_lines, table_text]))

    *sentences, flags_line = result["verdict"]
    seeds = ", ".join(map(str, result["seeds"]))
    sentences.append(f"defrag {result['version']}, seeds {seeds}.")
    # The flags are not wrapped, so that they can be pasted into a shell.
    sections.append("\n".join([*wrap_paragraphs(sentences), escape_unprintable(flags_line)]))
    return "\n\n".join(sections)


def format_comparison_csv(result: "Comparison") -> str:
    """Return CSV text with a row for each packing: its figures, their intervals, and the settings."""
    rows = [_build_csv_row(result, packing) for packing in result["packings"]]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0].keys())
    for row in rows:
        writer.writerow([_escape_formula(value) for value in row.values()])
    return text.getvalue()


def build_comparison_tables(result: "Comparison") -> dict[str, Table]:
    """Return the tables by their captions: as packed, matched, and with a model its context gain."""
    sample = f"{result['documents']:,} documents and {result['tokens']:,} tokens"
    if result["sweep"] != "chunk_size":
        sample += f" in chunks of {result['chunk_size']:,}"
    if len(result["seeds"]) > 1:
        sample += f"; means ± standard deviations of {len(result['seeds'])} seeds"
    as_packed_caption = (
        f"{sample}.\nAs packed, with {result['default_attention']} attention. "
        "Mates and forecast are net of chance."
    )
    matched_caption = (
        "Matched: the groups are as many of its best pairs, whatever its threshold. "
        f"Ranks are by {result['ranked_by']}."
    )
    tables = {
        as_packed_caption: _build_packings_table(result, _AS_PACKED_COLUMNS),
        matched_caption: _build_packings_table(result, _MATCHED_COLUMNS),
    }
    gain = result["context_gain"]
    if gain:
        gain_caption = (
            f"Context gain with {gain['model']}: nats saved a token, with 95% intervals, on "
            f"{gain['tokens']:,} tokens of {gain['documents']:,} documents"
        )
        tables[gain_caption] = _build_context_gain_table(gain)
    return tables


def label_packing(packing: "ComparedPacking", all_packings: list["ComparedPacking"]) -> str:
    """Return a packing's label in tables and plots. A star marks one that was given the links.

    If every packing with a retriever has the default strategy, "related (bm25)" becomes "bm25".
    """
    label = packing["name"]
    names_with_retriever = [other["name"] for other in all_packings if "(" in other["name"]]
    if all(name.startswith("related (") for name in names_with_retriever):
        label = re.sub(r"^related \((.*)\)", r"\1", label, flags=re.DOTALL)
    if packing["given_the_links"]:
        label += "*"
    return label


def _collect_figures(packing: "ComparedPacking", attention: str) -> dict[str, Any]:
    """Return a packing's value for each column of the two main tables: a number, Estimate or None."""
    as_packed = packing["attention"][attention]
    matched_net = packing["matched"]["net"]
    return {
        "fill": packing["fill"],
        "fragments_per_chunk": packing["fragments_per_chunk"]["mean"],
        "needless_cuts": packing["needless_cuts"],
        "related_context": as_packed["related_context"],
        "net_topic_mates": as_packed["net"]["topic_mates"],
        "net_link_mates": as_packed["net"]["link_mates"],
        "net_forecast": as_packed["net"]["forecast"],
        "rank": packing["rank"],
        "matched_net_topic_mates": matched_net["topic_mates"],
        "matched_net_link_mates": matched_net["link_mates"],
        "matched_net_forecast": matched_net["forecast"],
        "precision_at_10": packing["precision_at_10"],
        "recall_at_10": packing["recall_at_10"],
        "seconds": packing["seconds"],
    }


def _build_packings_table(result: "Comparison", columns: Mapping[str, FigureFormat]) -> Table:
    """Return a table with a row for each packing, and those of the `columns` that have any value."""
    packings = result["packings"]
    all_figures = [_collect_figures(packing, result["default_attention"]) for packing in packings]
    keys = [key for key in columns if any(figures[key] is not None for figures in all_figures)]

    titles = [""]
    if result["sweep"]:
        titles.append(result["sweep"].replace("_", " "))
    titles += [columns[key].label for key in keys]

    rows = []
    for packing, figures in zip(packings, all_figures, strict=True):
        row = [label_packing(packing, packings)]
        if result["sweep"]:
            row.append(packing["swept"] or "")
        row += [_format_figure(figures[key], columns[key].pattern) for key in keys]
        rows.append(row)

    # The last word of each title goes on the lower line of the header, and any others above it.
    header = [title.rpartition(" ")[2] for title in titles]
    upper_header = [title.rpartition(" ")[0] for title in titles]
    return Table(header, rows, upper_header)


def _format_figure(figure: "Estimate | float | None", pattern: str) -> str:
    """Format a cell. An estimate over several seeds gets its standard deviation, as in 0.246±.005."""
    if figure is None:
        return "-"
    if not isinstance(figure, dict):
        return pattern.format(figure)
    # Adding 0.0 turns a negative zero into a plain one, so that "-0.000" is never shown.
    text = pattern.format(round(figure["mean"], 3) + 0.0)
    if "spread" in figure:
        text += "±" + pattern.format(figure["spread"]).removeprefix("0")
    return text


def _build_context_gain_table(gain: "ContextGain") -> Table:
    rows = [
        [
            row["name"],
            row["attention"],
            f"{row['loss']:.3f}",
            _format_with_interval(row["over_random"]),
            _format_with_interval(row["over_alone"]),
            f"{row['over_alone_copied']['mean']:+.3f}",
            f"{row['over_alone_not_copied']['mean']:+.3f}",
        ]
        for row in gain["rows"]
    ]
    return Table(
        upper_header=["", "", "", "over", "over", "", "not"],
        header=["", "attention", "loss", "random", "alone", "copied", "copied"],
        rows=rows,
    )


def _format_with_interval(figure: "Estimate") -> str:
    return f"{figure['mean']:+.3f} [{figure['low']:+.3f},{figure['high']:+.3f}]"


def _fit_to_terminal(table: Table) -> Table:
    """Shorten the names in a table's first column to the width that its other columns leave."""
    without_names = table._replace(rows=[["", *row[1:]] for row in table.rows])
    used_width = max(map(len, render_table(without_names, NARROW_TERMINAL).split("\n")))
    name_length = max(TERMINAL_WIDTH - used_width, _MIN_NAME_LENGTH)
    rows = [[shorten_name(escape_unprintable(row[0]), name_length), *row[1:]] for row in table.rows]
    return table._replace(rows=rows)


def _build_csv_row(result: "Comparison", packing: "ComparedPacking") -> dict[str, object]:
    """Return one packing's values by column. An estimate takes four columns."""
    row: dict[str, object] = {"contender": packing["name"]}
    if result["sweep"]:
        row[result["sweep"]] = packing["swept"]
    for key, figure in _collect_figures(packing, result["default_attention"]).items():
        if isinstance(figure, dict):
            row[key] = figure["mean"]
            for part in ("spread", "low", "high"):
                row[f"{key}_{part}"] = figure.get(part)
        else:
            row[key] = figure
    for name in ("inputs", "topic_field", "link_field"):
        row[name] = result["settings"][name]
    row["documents"] = result["documents"]
    row["seeds"] = result["seeds"]
    row["version"] = result["version"]
    row["settings"] = f"pack {packing['flags']}"
    return row


def _escape_formula(value: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
