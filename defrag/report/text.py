"""This module describes tables, renders them as text, and words the report of a packed folder.

`format_report` gives the summary that `defrag pack` prints. The folder's web page and its data
card, and the other commands, use the same `Table`. The command line imports this module at
start-up, so it must not import numpy, numba or pyarrow.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from defrag.support.errors import escape_unprintable

if TYPE_CHECKING:
    from defrag.documents.table import Ledger
    from defrag.folder.report import Contamination, Report

TERMINAL_WIDTH = 100
#: How many characters of a document's text are shown on one line.
PREVIEW_LENGTH = 88

# Boilerplate with a smaller share of the tokens is not mentioned, since it would show as 0.0%.
_MIN_BOILERPLATE_SHARE = 0.0005
# If more evaluation files than this have no match, one line sums them up.
_UNMATCHED_FILES_SHOWN = 10
# How many contaminated documents are listed for each evaluation file.
_MATCHES_SHOWN = 5


class Table(NamedTuple):
    """A table of values. The cells hold raw text, which whoever renders the table escapes."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    #: A line of words above the header, one entry a column, which lets long titles stay narrow.
    upper_header: Sequence[str] | None = None


class TableStyle(NamedTuple):
    """The way in which `render_table` writes a table."""

    #: The text between two columns.
    separator: str
    #: Turns a cell into text that the terminal or the Markdown viewer will not interpret.
    escape: Callable[[object], str] = escape_unprintable
    #: Whether to write a Markdown table. Otherwise the columns are aligned with spaces.
    is_markdown: bool = False


class FigureFormat(NamedTuple):
    """The label of a figure in a table, and the `str.format` pattern for its value."""

    label: str
    pattern: str


def escape_markdown(text: object) -> str:
    """Return a user's text on one line, with a backslash before each character that is markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", escape_unprintable(text))


TERMINAL = TableStyle(separator="   ")
NARROW_TERMINAL = TableStyle(separator="  ")
MARKDOWN = TableStyle(separator=" | ", escape=escape_markdown, is_markdown=True)

# The figures that `build_figures_table` can show, in order, by their keys in a report.
_FIGURE_FORMATS = {
    "chunks": FigureFormat("chunks", "{:,}"),
    "fill": FigureFormat("fill", "{:.2%}"),
    "padding": FigureFormat("padding tokens", "{:,}"),
    "fragments_per_chunk": FigureFormat(
        "fragments per chunk: mean / p95 / max", "{0[mean]:.1f} / {0[p95]} / {0[max]}"
    ),
    "fragments_per_document": FigureFormat("fragments per document", "{:.3f}"),
    "documents_cut": FigureFormat("documents cut", "{:,}"),
    "needless_cuts": FigureFormat("needless cuts", "{:,}"),
    "related_context": FigureFormat("tokens with related context", "{:.1%}"),
    "fit": FigureFormat("their fit to the whole group", "{:.2f}"),
    "near_duplicates": FigureFormat("documents with a near-duplicate", "{:,}"),
    "near_duplicates_kept_apart": FigureFormat("near-duplicates kept apart", "{:,}"),
    "near_duplicate_rate": FigureFormat("tokens after a near-duplicate", "{:.2%}"),
    "burstiness": FigureFormat("burstiness (Zipf coefficient)", "{:.3f}"),
    "diversity_within": FigureFormat("diversity within chunks", "{:.3f}"),
    "diversity_between": FigureFormat("diversity between chunks", "{:.3f}"),
    "median_span": FigureFormat("median span", "{:,}"),
    "2048": FigureFormat("see over 2k", "{:.1%}"),
    "8192": FigureFormat("see over 8k", "{:.1%}"),
    "32768": FigureFormat("see over 32k", "{:.1%}"),
}


def format_summary(report: "Report", output: str) -> str:
    """Return the short summary with which `pack` and `shuffle` end. `output` is the folder's path."""
    return format_report(report)


def format_report(report: "Report") -> str:
    """Return a packed folder's report as text for a terminal: two tables, and then notes."""
    tables = [render_table(table) for table in build_report_tables(report)]
    lines = [
        *describe_threshold(report),
        *_describe_boilerplate(report),
        *describe_grouping_and_split(report),
        *describe_selection(report),
        describe_eos(report),
        *describe_ledger(report["ledger"]),
        *describe_trained_tokens(report),
        *map(escape_unprintable, report["notes"]),
    ]
    return "\n\n".join([*tables, "\n".join(lines)])


def render_table(table: Table, style: TableStyle = TERMINAL) -> str:
    """Return a table as text, with every cell escaped.

    For a terminal, the first column is aligned to the left and the others to the right.
    """
    raw_lines: list[Sequence[object]] = [table.header, *table.rows]
    if table.upper_header is not None:
        raw_lines.insert(0, table.upper_header)
    lines = [[style.escape(cell) for cell in line] for line in raw_lines]

    if style.is_markdown:
        lines.insert(1, ["---"] * len(table.header))
        return "\n".join(f"| {style.separator.join(line)} |" for line in lines)

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned_lines = []
    for line in lines:
        cells = [line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]
        aligned_lines.append(style.separator.join(cells).rstrip())
    return "\n".join(aligned_lines)


def wrap_paragraphs(paragraphs: Iterable[str]) -> list[str]:
    """Return each paragraph escaped for a terminal, and wrapped to its width."""
    return [
        textwrap.fill(escape_unprintable(paragraph), TERMINAL_WIDTH, break_on_hyphens=False)
        for paragraph in paragraphs
    ]


def shorten_name(name: str, max_length: int) -> str:
    """Cut the middle out of a name that is too long, since names tend to differ at their ends."""
    if len(name) <= max_length:
        return name
    beginning = name[: (max_length - 1) // 2]
    ending = name[-(max_length // 2) :]
    return f"{beginning}…{ending}"


def build_report_tables(report: "Report") -> list[Table]:
    """Return the report's two tables.

    The first sets the packing's figures beside those of random packing. The second says how much
    context tokens have under each attention mode.
    """
    name = report["strategy"]
    if report["retriever"]:
        name += f" ({report['retriever']})"
    packings = [(name, report["packed"])]
    if report["random"]:
        packings.append(("random", report["random"]))
    packing_table = build_figures_table(f"chunk size {report['chunk_size']:,}", packings)

    attention_modes = []
    for context in report["context"]:
        label = context["attention"]
        if context["source"] is not None:
            label += f", source {context['source']}"
        attention_modes.append((label, {**context, **context["seeing_more_than"]}))
    context_table = _transpose(build_figures_table("attention", attention_modes))
    return [packing_table, context_table]


def build_figures_table(corner: str, columns: Sequence[tuple[str, Mapping[str, object]]]) -> Table:
    """Return a table with a row for each known figure that at least one column has.

    Args:
        corner: The text of the top left cell.
        columns: The title of each column, and its figures by their keys in a report.
    """
    rows = []
    for key, figure_format in _FIGURE_FORMATS.items():
        values = [figures.get(key) for _, figures in columns]
        if all(value is None for value in values):
            continue
        cells = ["-" if value is None else figure_format.pattern.format(value) for value in values]
        rows.append([figure_format.label, *cells])
    titles = [title for title, _ in columns]
    return Table([corner, *titles], rows)


def _transpose(table: Table) -> Table:
    """Swap rows and columns, so that the first column becomes the header."""
    first_column, *other_columns = zip(table.header, *table.rows, strict=True)
    return Table(first_column, other_columns)


def describe_threshold(report: "Report") -> list[str]:
    """Return a line on the score above which groups formed, or no line without a retriever."""
    threshold = report["threshold"]
    if not threshold:
        return []
    calibrated_share = threshold["by_chance"]
    if not calibrated_share:
        return [f"groups: scores above a fixed threshold of {threshold['low']:g}"]
    line = (
        f"groups: scores above chance, mostly {threshold['low']:.2f} to {threshold['high']:.2f} "
        "by kind and length"
    )
    if calibrated_share < 1:
        line += ", or a fixed threshold where fragments were too few"
    return [line]


def _describe_boilerplate(report: "Report") -> list[str]:
    """Return lines on the passages that many documents repeat, if those are worth a mention."""
    boilerplate = report.get("boilerplate")
    if not boilerplate or boilerplate["share"] < _MIN_BOILERPLATE_SHARE:
        return []
    lines = [
        f"boilerplate: {boilerplate['share']:.1%} of the tokens, which stay but relate nothing"
    ]
    for passage in boilerplate["commonest"]:
        counts = f"  {passage['share']:6.2%} {passage['times']:>7,} times  "
        preview = escape_unprintable(passage["text"])[: PREVIEW_LENGTH - len(counts)]
        lines.append(counts + preview)
    return lines


def describe_grouping_and_split(report: "Report") -> list[str]:
    """Return a line each on links, keep-together sets, passes and the validation split, if there are any."""
    lines = []
    links = report["links"]
    if links:
        lines.append(
            f"links: {links['kept']:,} kept in a group, {links['parted']:,} parted, "
            f"{links['dangling']:,} dangling"
        )
    sets = report["sets"]
    if sets:
        lines.append(f"sets: {sets['whole']:,} whole in a group, {sets['parted']:,} parted")
    recurring = report.get("recurring_pairs")
    if recurring:
        lines.append(
            f"Of the pairs of documents that share a group, {recurring['between_two_passes']:.0%} "
            f"recur between two passes on average. In the later passes, "
            f"{recurring['in_any_earlier_pass']:.0%} have met in some earlier one."
        )
    validation = report["validation"]
    if validation:
        lines.append(
            f"validation: {validation['documents']:,} documents and {validation['tokens']:,} "
            f"tokens are held out; {len(validation['near_duplicates']):,} have a near-duplicate "
            "on the training side"
        )
    return lines


def describe_selection(report: "Report") -> list[str]:
    """Return lines on what the mix drew, on the named sources, and on what decontamination found."""
    mix = report.get("mix") or []
    drawn_tokens = sum(share["tokens"] for share in mix)
    lines = []
    for share in mix:
        line = (
            f"mix: {share['value']} was asked for {share['asked']:.1%}, and has "
            f"{share['tokens'] / drawn_tokens:.1%} with {share['tokens']:,} of its "
            f"{share['available']:,} tokens"
        )
        lines.append(escape_unprintable(line))
    for source in report.get("sources", ()):
        line = (
            f"source: {source['name']} has {source['tokens']:,} tokens, of which "
            f"{source['trained_tokens']:,} are trained on"
        )
        lines.append(escape_unprintable(line))
    return lines + describe_contamination(report.get("contamination") or [])


def describe_contamination(evaluation_files: list["Contamination"]) -> list[str]:
    """Return a line for each evaluation file, followed by the first documents that matched it."""
    lines = []
    unmatched = [file for file in evaluation_files if file["documents"] == 0]
    if len(unmatched) > _UNMATCHED_FILES_SHOWN:  # A set may have a file for each item.
        evaluation_files = [file for file in evaluation_files if file["documents"] > 0]
        items = sum(file["items"] for file in unmatched)
        unusable = sum(file["unusable"] for file in unmatched)
        lines.append(
            f"No document holds any of the {items:,} items of {len(unmatched):,} evaluation files. "
            f"{unusable:,} of those items could not be looked for."
        )
    for file in evaluation_files:
        summary = (
            f"{file['file']}: {file['documents']:,} documents hold one of its "
            f"{file['items']:,} items"
        )
        if file["unusable"]:
            summary += f"; {file['unusable']:,} could not be looked for"
        lines.append(summary)
        for match in file["matches"][:_MATCHES_SHOWN]:
            name = match["id"]
            if name is None:
                name = f"doc {match['doc']}"
            lines.append(f"  {name:.40} has line {match['line']}: {match['words']:.80}")
    return [escape_unprintable(line) for line in lines]


def describe_eos(report: "Report") -> str:
    """Return a line that names the EOS, since a tokenizer may have several tokens that could be."""
    eos = report["eos"]
    return escape_unprintable(f"EOS: {eos['token']} (id {eos['id']})")


def describe_ledger(ledger: "Ledger") -> list[str]:
    """Return one line that accounts for every record, and one that accounts for every token."""
    records = [
        f"{ledger['records']:,} read",
        f"{ledger['empty_documents']:,} empty",
        _itemize(ledger["records_set_aside"], "set aside"),
    ]
    dropped_records = ledger.get("records_left_out")
    if dropped_records:
        records.append(_itemize(dropped_records, "left out"))
    if ledger["examples_truncated"]:
        records.append(f"{ledger['examples_truncated']:,} truncated")
    if ledger["examples_with_control_tokens"]:
        records.append(f"{ledger['examples_with_control_tokens']:,} with control tokens")

    tokens_in = f"{ledger['tokens_in']:,} in"
    if ledger["tokens_repeated"]:
        tokens_in += f" + {ledger['tokens_repeated']:,} repeated"
    if "tokens_added" in ledger:
        tokens_in += f" + {ledger['tokens_added']:,} added by the layout"
    dropped_tokens = _itemize(ledger["tokens_left_out"], "left out")
    return [
        f"records: {', '.join(records)}",
        f"tokens: {tokens_in} = {ledger['tokens_placed']:,} placed + {dropped_tokens}",
    ]


def describe_trained_tokens(report: "Report") -> list[str]:
    """Return a line on the tokens that are trained on, if plain text lies beside examples."""
    trained = report.get("trained_tokens")
    if not trained:
        return []
    example_tokens = report["ledger"]["tokens_placed"] - trained["text"]
    return [
        f"trained on: all {trained['text']:,} tokens of plain text, and {trained['examples']:,} "
        f"of the {example_tokens:,} tokens of examples"
    ]


def _itemize(counts_by_reason: Mapping[str, int], label: str) -> str:
    """Return a total with its parts, such as "5 left out (3 too short, 2 duplicate)"."""
    total = f"{sum(counts_by_reason.values()):,} {label}"
    if not counts_by_reason:
        return total
    parts = [
        f"{count:,} {escape_unprintable(reason)}" for reason, count in counts_by_reason.items()
    ]
    return f"{total} ({', '.join(parts)})"
