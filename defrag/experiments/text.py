"""This module presents the result of `compare` as tables, as text for a terminal, and as CSV.

The main table has one number for each measure of relatedness. If there is something to rank, that is
the matched figure, on which the ranks rest (see `verdict.py`). Otherwise it is the figure as packed.
All other diagnostics are in the detail tables. The comparison's web page shows the same tables.
"""

import csv
import io
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from defrag.experiments.configurations import BASELINES
from defrag.experiments.results import (
    FIGURE_LABELS,
    ComparedPacking,
    Comparison,
    ContextGain,
    Estimate,
    format_mean,
)
from defrag.experiments.verdict import MIN_FORECAST_GAIN, find_model_row
from defrag.report.text import (
    NARROW_TERMINAL,
    TERMINAL_WIDTH,
    ExplainedTable,
    Table,
    get_figure_format,
    indent_lines,
    render_explained_table,
    render_table,
    shorten_name,
)
from defrag.support.errors import escape_unprintable, remove_credentials

# Names are shortened so that a table fits the terminal, but never below this length.
_MIN_NAME_LENGTH = 8
# A spreadsheet would take a cell that begins with one of these for a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# The verdict's last line begins with this, and goes on with the flags for `defrag pack`.
_FLAGS_PREFIX = "Pack with: "
# When the main table ranks, these of its columns come from the pair test.
_PAIR_TEST_COLUMNS = ("same-topic rate", "linked rate", "predicted gain")
_PAIR_TEST = (
    "To rank the retrievers fairly, a pair test measures the {measures}. Each retriever "
    "picks its best pairs of documents, and all retrievers pick the same number of pairs. The "
    "baselines have no retriever, so they are measured as they were packed."
)

_Figure: TypeAlias = Estimate | float | None


class _Column(NamedTuple):
    """A column of a table that has a row for each packing."""

    title: str
    get_figure: Callable[[ComparedPacking], _Figure]
    #: What the column means. It is empty if the caption or another column explains it.
    meaning: str = ""
    #: The `str.format` pattern for a plain number. An estimate always has three decimals.
    pattern: str = "{:.3f}"


def format_comparison(result: Comparison, details: bool = False) -> str:
    """Return what `defrag compare` prints: one table, the verdict, and the command to pack with.

    With `details`, the tables of diagnostics come between the main table and the verdict.
    """
    tables = [build_main_table(result)]
    if details:
        tables += build_detail_tables(result)
    sections = [
        render_explained_table(part._replace(table=_fit_to_terminal(part.table)), NARROW_TERMINAL)
        for part in tables
    ]
    if details:
        seeds = ", ".join(map(str, result["seeds"]))
        sections.append(f"This was measured by defrag {result['version']}. Seeds: {seeds}.")
    else:
        sections[0] += "\n  Pass --details to see confidence intervals and further measures."
    sections.append("\n".join(["Verdict:", *indent_lines(result["verdict"][:-1])]))
    # The command is not wrapped, so that it can be pasted into a shell.
    sections.append(escape_unprintable(_FLAGS_PREFIX + format_pack_command(result)))
    return "\n\n".join(sections)


def format_pack_command(result: Comparison) -> str:
    """Return the command that packs the compared inputs as the winner does."""
    paths = cast(list[str], result["settings"]["inputs"])
    inputs = shlex.join(map(remove_credentials, paths)) or "INPUT"
    return f"defrag pack {inputs} -o packed {result['verdict'][-1].removeprefix(_FLAGS_PREFIX)}"


def format_comparison_csv(result: Comparison) -> str:
    """Return CSV text with a row for each packing: its figures, their intervals, and the settings."""
    rows = [_build_csv_row(result, packing) for packing in result["packings"]]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0].keys())
    for row in rows:
        writer.writerow([_escape_formula(value) for value in row.values()])
    return text.getvalue()


def build_main_table(result: Comparison) -> ExplainedTable:
    """Return the table that has one figure for each measure. The ranks and the verdict rest on it."""
    mode = result["default_attention"]
    rank_meaning = f"The order by {FIGURE_LABELS[result['ranked_by']]}"
    if result["sweep"]:
        rank_meaning += f", for each {result['sweep'].replace('_', ' ')} separately"
    # One configuration beside the baselines needs no ranks, and so no test that makes ranks fair.
    has_ranks = bool(result["sweep"]) or len(result["packings"]) > len(BASELINES) + 1

    def get_figures(row: ComparedPacking) -> Any:
        return row["matched"] if has_ranks else row["attention"][mode]

    partner = "their partner" if has_ranks else "another document of their group"
    columns = [
        _Column(
            "rank",
            lambda row: row["rank"] if has_ranks else None,
            f"{rank_meaning}. The baselines have none.",
            "{:,}",
        ),
        _make_report_column("fill", lambda row: row["fill"])._replace(pattern="{:.1%}"),
        _make_report_column("needless_cuts", lambda row: row["needless_cuts"]),
        _Column(
            "related context",
            lambda row: row["attention"][mode]["related_context"],
            "The share of tokens that follow a related document in their group. A group is a run of "
            "related documents in a chunk."
            if mode == "group"
            else "This is 0, because each fine-tuning example attends only to itself by default.",
            "{:.1%}",
        ),
        _Column(
            "same-topic rate",
            lambda row: get_figures(row)["net"]["topic_mates"],
            f"The share of documents that have the same topic (--topic-field) as {partner}. What "
            "luck alone would give is subtracted, so 0 is no better than luck.",
        ),
        _Column(
            "linked rate",
            lambda row: get_figures(row)["net"]["link_mates"],
            f"Of the documents with links (--link-field), the share that link to {partner}. What "
            "luck alone would give is subtracted, so 0 is no better than luck.",
        ),
        _Column(
            "predicted gain",
            lambda row: get_figures(row)["forecast"],
            f"A simple language model reads the documents twice: alone, and with {partner} as "
            "context. This is the number of bits per token that the context saves. Higher is better, "
            f"and {MIN_FORECAST_GAIN} or less is too small to matter. Needless cuts lower it.",
        ),
    ]
    # A sweep keeps the context gains of only one value, which the verdict lists.
    if result["context_gain"] and not result["sweep"]:
        meaning = (
            f"The nats per token by which the loss of {result['context_gain']['model']} falls, "
            "compared with reading each document alone. This decides the winner."
        )
        columns.append(_Column("context gain", lambda row: _get_context_gain(result, row), meaning))
    columns.append(
        _Column(
            "time (s)",
            lambda row: row["seconds"],
            "The seconds for retrieval and planning.",
            "{:.1f}",
        )
    )
    explained = _build_packings_table(result, _describe_sample(result), columns)
    explanations = {"configuration": _explain_labels(result)}
    pair_measures = [title for title in explained.explanations if title in _PAIR_TEST_COLUMNS]
    for title, meaning in explained.explanations.items():
        if has_ranks and title in pair_measures:
            measures = " and the ".join(pair_measures)
            explanations.setdefault("Note", _PAIR_TEST.format(measures=measures))
        explanations[title] = meaning
    return explained._replace(explanations=explanations)


def _describe_sample(result: Comparison) -> str:
    """Return the main table's caption, which says what was packed."""
    caption = (
        f"Each configuration packed {result['documents']:,} documents ({result['tokens']:,} tokens)"
    )
    if result["sweep"] != "chunk_size":
        caption += f" into chunks of {result['chunk_size']:,} tokens"
    caption += "."
    if len(result["seeds"]) > 1:
        caption += (
            f" The figures are means of {len(result['seeds'])} seeds, and ± gives their standard "
            "deviation."
        )
    return caption


def _explain_labels(result: Comparison) -> str:
    """Return the meaning of the first column, which depends on whether `label_packing` shortens names."""
    meaning = "The way of packing. random and best-fit are the baselines."
    for packing in result["packings"]:
        if label_packing(packing, result["packings"]).removesuffix("*") != packing["name"]:
            return (
                f"{meaning} The other rows use the strategy 'related'. Each is named after its "
                "retriever, which is the search method that finds related documents."
            )
    return f"{meaning} A strategy's retriever is named in brackets."


def _get_context_gain(result: Comparison, packing: ComparedPacking) -> Estimate | None:
    model_row = find_model_row(result, packing)
    return model_row["over_alone"] if model_row else None


def _make_report_column(key: str, get_figure: Callable[[ComparedPacking], _Figure]) -> _Column:
    """Return a column for a figure that a folder's report has too, in the report's words."""
    figure_format = get_figure_format(key)
    return _Column(figure_format.label, get_figure, figure_format.meaning, figure_format.pattern)


def build_detail_tables(result: Comparison) -> list[ExplainedTable]:
    """Return the tables of diagnostics. One that would have no figures is left out."""
    tables = [
        _build_intervals_table(result),
        _build_as_packed_table(result),
        _build_retrieval_table(result),
        _build_distance_table(result),
        _build_chunks_table(result),
    ]
    if result["context_gain"]:
        tables.append(_build_context_gain_table(result["context_gain"], result["sweep"]))
    return [explained for explained in tables if explained.table.rows]


def _build_intervals_table(result: Comparison) -> ExplainedTable:
    caption = (
        "The next table has the results of the pair test, with their 95% intervals. In that test, "
        "each retriever picks its best pairs of documents, and all pick the same number of pairs."
    )
    columns = [
        _Column("same-topic rate", lambda row: row["matched"]["net"]["topic_mates"]),
        _Column("linked rate", lambda row: row["matched"]["net"]["link_mates"]),
        _Column("predicted gain", lambda row: row["matched"]["forecast"]),
    ]
    return _build_packings_table(result, caption, columns, with_intervals=True)


def _build_as_packed_table(result: Comparison) -> ExplainedTable:
    mode = result["default_attention"]
    caption = (
        "The next table applies the same measures to the real groups that `pack` would form, with "
        f"{mode} attention. It shows whether a packing is worth using at all. It cannot say which "
        "retriever is better, because one that forms larger groups scores higher for that alone."
    )
    columns = [
        _Column("same-topic rate", lambda row: row["attention"][mode]["net"]["topic_mates"]),
        _Column("linked rate", lambda row: row["attention"][mode]["net"]["link_mates"]),
        _Column(
            "predicted gain",
            lambda row: row["attention"][mode]["forecast"],
            f"A gain of {MIN_FORECAST_GAIN} or less is too small to matter, so the whole interval "
            "should lie above that.",
        ),
    ]
    return _build_packings_table(result, caption, columns, with_intervals=True)


def _build_retrieval_table(result: Comparison) -> ExplainedTable:
    mode = result["default_attention"]
    columns = [
        _Column(
            "net gain (pairs)",
            lambda row: row["matched"]["net"]["forecast"],
            "The predicted gain in the pair test, minus the gain that random partners would give.",
        ),
        _Column(
            "net gain (packed)",
            lambda row: row["attention"][mode]["net"]["forecast"],
            "The predicted gain in the real groups, minus the gain that random groups would give.",
        ),
        _Column(
            "topic precision@10",
            lambda row: row["precision_at_10"],
            "The share of a document's ten nearest neighbours that have one of its topics. A "
            "baseline is scored on ten random documents.",
        ),
        _Column(
            "link recall@10",
            lambda row: row["recall_at_10"],
            "The share of a document's links that lead to its ten nearest neighbours. A baseline is "
            "scored on ten random documents.",
        ),
    ]
    caption = (
        "The next table judges only the choice of neighbours. Cuts do not affect its gains, because "
        "each gain is compared with that of random neighbours under the same cuts."
    )
    return _build_packings_table(result, caption, columns)


def _build_distance_table(result: Comparison) -> ExplainedTable:
    mode = result["default_attention"]

    def make_column(distance: str) -> _Column:
        def get_share(packing: ComparedPacking) -> float | None:
            shares = packing["attention"][mode]["gain_from_beyond"]
            return shares.get(distance) if any(shares.values()) else None

        return _Column(f"beyond {int(distance):,} tokens", get_share, pattern="{:.0%}")

    distances = {
        distance
        for packing in result["packings"]
        for distance in packing["attention"][mode]["gain_from_beyond"]
    }
    caption = (
        "The next table shows the share of the predicted gain that comes from distant context. For "
        "example, 'beyond 512 tokens' counts only the context that lies more than 512 tokens back."
    )
    columns = [make_column(distance) for distance in sorted(distances, key=int)]
    return _build_packings_table(result, caption, columns)


def _build_chunks_table(result: Comparison) -> ExplainedTable:
    columns = [
        _Column(
            "mean fragments",
            lambda row: row["fragments_per_chunk"]["mean"],
            "The mean number of documents, or pieces of documents, in a chunk.",
            "{:.1f}",
        ),
        _make_report_column("near_duplicate_rate", lambda row: row["near_duplicate_rate"]),
        _make_report_column("burstiness", lambda row: row["burstiness"]),
        _make_report_column("diversity_within", lambda row: row["diversity_within"])._replace(
            title="diversity within"
        ),
        _make_report_column("diversity_between", lambda row: row["diversity_between"])._replace(
            title="diversity between"
        ),
    ]
    return _build_packings_table(
        result, "The next table describes the text of the chunks.", columns
    )


def label_packing(packing: ComparedPacking, all_packings: list[ComparedPacking]) -> str:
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


def _collect_figures(packing: ComparedPacking, attention: str) -> dict[str, Any]:
    """Return a packing's value for each figure of the CSV file: a number, Estimate or None."""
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


def _build_packings_table(
    result: Comparison, caption: str, columns: Sequence[_Column], *, with_intervals: bool = False
) -> ExplainedTable:
    """Return a table with a row for each packing, and those of the `columns` that have any value.

    If no column has one, the table has no rows.
    """
    packings = result["packings"]
    columns = [
        column
        for column in columns
        if any(column.get_figure(packing) is not None for packing in packings)
    ]
    titles = ["configuration"]
    if result["sweep"]:
        titles.append(result["sweep"].replace("_", " "))
    titles += [column.title for column in columns]

    rows = []
    for packing in packings if columns else []:
        row = [label_packing(packing, packings)]
        if result["sweep"]:
            row.append(packing["swept"] or "")
        for column in columns:
            row.append(_format_figure(column.get_figure(packing), column.pattern, with_intervals))
        rows.append(row)

    # The last word of each title goes on the lower line of the header, and any others above it.
    header = [title.rpartition(" ")[2] for title in titles]
    upper_header = [title.rpartition(" ")[0] for title in titles]
    explanations = {column.title: column.meaning for column in columns if column.meaning}
    return ExplainedTable(caption, Table(header, rows, upper_header), explanations)


def _format_figure(figure: _Figure, pattern: str, with_interval: bool) -> str:
    """Format a cell. An estimate gets its interval, or its deviation over seeds as in 0.246±.005."""
    if figure is None:
        return "-"
    if not isinstance(figure, dict):
        return pattern.format(figure)
    if with_interval:
        return _format_with_interval(figure)
    text = format_mean(figure)
    if "spread" in figure:
        text += "±" + f"{figure['spread']:.3f}".removeprefix("0")
    return text


def _build_context_gain_table(gain: ContextGain, sweep: str | None) -> ExplainedTable:
    rows = [
        [
            row["name"],
            row["attention"],
            f"{row['loss']:.3f}",
            _format_with_interval(row["over_random"]),
            _format_with_interval(row["over_alone"]),
            format_mean(row["over_alone_copied"]),
            format_mean(row["over_alone_not_copied"]),
        ]
        for row in gain["rows"]
    ]
    table = Table(
        upper_header=["", "", "", "gain over", "context", "", "not"],
        header=["configuration", "mask", "loss", "random", "gain", "copied", "copied"],
        rows=rows,
    )
    caption = (
        f"The model {gain['model']} scored {gain['tokens']:,} tokens of {gain['documents']:,} "
        "documents. The figures are in nats per token, with 95% intervals."
    )
    if sweep:
        caption += f" They are for the {sweep.replace('_', ' ')} that the verdict names."
    explanations = {
        "mask": "The attention mask with which the model read the chunks.",
        "gain over random": "How much lower the loss is than for random packing with chunk attention.",
        "context gain": "How much lower the loss is than when each document is read alone.",
        "copied": "The part of the context gain on tokens that end a 4-gram which an earlier "
        "fragment in view has too.",
        "not copied": "The rest of the context gain.",
    }
    return ExplainedTable(caption, table, explanations)


def _format_with_interval(figure: Estimate) -> str:
    low, high = (round(end, 3) + 0.0 for end in (figure["low"], figure["high"]))
    return f"{format_mean(figure)} [{low:.3f}, {high:.3f}]"


def _fit_to_terminal(table: Table) -> Table:
    """Shorten the names in a table's first column to the width that its other columns leave."""
    without_names = table._replace(
        header=["", *table.header[1:]], rows=[["", *row[1:]] for row in table.rows]
    )
    used_width = max(map(len, render_table(without_names, NARROW_TERMINAL).split("\n")))
    name_length = max(TERMINAL_WIDTH - used_width, _MIN_NAME_LENGTH)
    rows = [[shorten_name(escape_unprintable(row[0]), name_length), *row[1:]] for row in table.rows]
    return table._replace(rows=rows)


def _build_csv_row(result: Comparison, packing: ComparedPacking) -> dict[str, object]:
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
