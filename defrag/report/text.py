"""This module describes tables, renders them as text, and words the report of a packed folder.

`format_summary` gives the few lines with which `defrag pack` ends, and `format_report` all that
`defrag report` prints. The folder's web page and its data card, and the other commands, use the same
`Table`. The command line imports this module at start-up, so it must not import numpy, numba or
pyarrow.
"""

import os
import re
import shlex
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from defrag.support.errors import escape_unprintable, remove_credentials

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
# The summary names so many sources. `defrag report` lists them all.
_SOURCES_IN_SUMMARY = 8

# The ledger stores a short reason for each loss. These clauses explain each, for one record and for
# several.
_DROP_REASON_MEANINGS = {
    "filtered out": (
        "--where or --split did not choose it",
        "--where or --split did not choose them",
    ),
    "no value to filter by": (
        "it has no value for --where to test",
        "they have no value for --where to test",
    ),
    "already there": (
        "a packed input already holds the same document, which is kept",
        "a packed input already holds the same documents, which are kept",
    ),
    "contaminated earlier": (
        "an earlier run found an evaluation item in it",
        "an earlier run found an evaluation item in them",
    ),
    "held out earlier": (
        "an earlier run held it out for validation",
        "an earlier run held them out for validation",
    ),
    "too short": ("it is shorter than --min-tokens", "they are shorter than --min-tokens"),
    "over --max-tokens": ("it is longer than --max-tokens", "they are longer than --max-tokens"),
    "too long": (
        "it is an example that does not fit in a chunk",
        "they are examples that do not fit in a chunk",
    ),
    "contaminated": ("it contains an evaluation item", "they contain an evaluation item"),
    "duplicate": ("it duplicates another document", "they duplicate other documents"),
    "not in the mix": ("no share covers it", "no share covers them"),
    "not drawn": (
        "the shares or the budget were filled without it",
        "the shares or the budget were filled without them",
    ),
    "not drawn by the blend": (
        "the blend's weights were met without it",
        "the blend's weights were met without them",
    ),
    "last partial chunk": (
        "--drop-last left out the last, partial chunk",
        "--drop-last left out the last, partial chunk",
    ),
    "removed": ("`defrag remove` took it out", "`defrag remove` took them out"),
    "truncated": (
        "it was cut off the end of an example that does not fit in a chunk",
        "they were cut off the ends of examples that do not fit in a chunk",
    ),
    "unreadable": ("it could not be read or used", "they could not be read or used"),
    "no target tokens": (
        "it is an example with nothing to train on",
        "they are examples with nothing to train on",
    ),
    "held only in part": (
        "the packed input holds only a part of it",
        "the packed input holds only a part of them",
    ),
}
_NO_LOSSES = "Nothing was dropped or set aside."


class Table(NamedTuple):
    """A table of values. The cells hold raw text, which whoever renders the table escapes."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    #: A line of words above the header, one entry a column, which lets long titles stay narrow.
    upper_header: Sequence[str] | None = None


class ExplainedTable(NamedTuple):
    """A table with the sentences that introduce it, and with an explanation of its figures."""

    caption: str
    table: Table
    #: What each row or column means, by its heading.
    explanations: Mapping[str, str]


class TableStyle(NamedTuple):
    """The way in which `render_table` writes a table."""

    #: The text between two columns.
    separator: str
    #: Turns a cell into text that the terminal or the Markdown viewer will not interpret.
    escape: Callable[[object], str] = escape_unprintable
    #: Whether to write a Markdown table. Otherwise the columns are aligned with spaces.
    is_markdown: bool = False


class FigureFormat(NamedTuple):
    """The label of a figure in a table, the `str.format` pattern for its value, and its meaning."""

    label: str
    pattern: str
    #: This is empty if the label says it all.
    meaning: str = ""


def escape_markdown(text: object) -> str:
    """Return a user's text on one line, with a backslash before each character that is markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", escape_unprintable(text))


TERMINAL = TableStyle(separator="   ")
NARROW_TERMINAL = TableStyle(separator="  ")
MARKDOWN = TableStyle(separator=" | ", escape=escape_markdown, is_markdown=True)

# The figures that `build_figures_table` can show, in order, by their keys in a report.
_FIGURE_FORMATS = {
    "chunks": FigureFormat("chunks", "{:,}"),
    "fill": FigureFormat("fill", "{:.2%}", "The share of the chunks' tokens that are not padding."),
    "padding": FigureFormat("padding tokens", "{:,}"),
    "fragments_per_chunk": FigureFormat(
        "fragments per chunk (mean / p95 / max)",
        "{0[mean]:.1f} / {0[p95]} / {0[max]}",
        "A fragment is a whole document, or a piece of one that was cut. p95 is the 95th percentile.",
    ),
    "fragments_per_document": FigureFormat("fragments per document", "{:.3f}"),
    "documents_cut": FigureFormat("documents cut into pieces", "{:,}"),
    "needless_cuts": FigureFormat(
        "needless cuts", "{:,}", "Cuts beyond those that documents longer than a chunk require."
    ),
    "related_context": FigureFormat(
        "tokens with related context",
        "{:.1%}",
        "The share of tokens that follow a related fragment in their group, which is a run of "
        "related fragments in one chunk. The retriever itself judges what is related, so use "
        "`defrag compare` to compare retrievers.",
    ),
    "fit": FigureFormat(
        "fit to the group",
        "{:.2f}",
        "How well a group keeps to one subject, from 0 to 1. It is 1 if all members are closely "
        "related, and lower if the group is a chain whose two ends have little in common.",
    ),
    "near_duplicates": FigureFormat(
        "documents with a near-duplicate",
        "{:,}",
        "Documents that nearly copy another one in their buffer, which is the batch of documents "
        "that are packed together.",
    ),
    "near_duplicates_kept_apart": FigureFormat(
        "separated from their near-duplicates",
        "{:,}",
        "Documents whose near-duplicates are all in other chunks. This is good, because a model "
        "cannot then copy from them.",
    ),
    "near_duplicate_rate": FigureFormat(
        "tokens after a near-duplicate",
        "{:.2%}",
        "The share of tokens in fragments that have a near-duplicate earlier in their chunk.",
    ),
    "burstiness": FigureFormat(
        "burstiness",
        "{:.3f}",
        "How much the same tokens recur within a chunk, measured as a Zipf coefficient. Related "
        "documents usually raise it a little. It does not affect any verdict.",
    ),
    "diversity_within": FigureFormat(
        "diversity within chunks",
        "{:.3f}",
        "The number of distinct token bigrams in a chunk, divided by the number of all its bigrams.",
    ),
    "diversity_between": FigureFormat(
        "diversity between chunks",
        "{:.3f}",
        "How much a chunk's token bigrams differ from those of the next chunk. It is 0 if "
        "they are the same, and 1 if the chunks have none in common.",
    ),
    "median_span": FigureFormat("median span (tokens)", "{:,}"),
    "2048": FigureFormat("context over 2k", "{:.1%}"),
    "8192": FigureFormat("context over 8k", "{:.1%}"),
    "32768": FigureFormat("context over 32k", "{:.1%}"),
}


def format_summary(report: "Report", output: str) -> str:
    """Return the short summary with which `pack` and `shuffle` end. `output` is the folder's path."""
    output = remove_credentials(os.fspath(output))
    ledger = report["ledger"]
    # In a repack, the empty records are mostly the places of documents that were left out earlier.
    losses = describe_losses(report, with_empty_records=not report["is_repack"])
    findings = [
        *_summarize_packing(report),
        *(("Dropped", loss) for loss in losses or [_NO_LOSSES]),
        ("Repeated", _describe_repeats(report)),
        ("Epochs", describe_epochs(report)),
        ("Held out", _summarize_validation(report, output)),
        ("Sources", _summarize_sources(report)),
        ("Note", _describe_control_tokens(ledger)),
        *(("Note", note) for note in report["notes"]),
    ]
    lines = [escape_unprintable(_describe_output(report, output))]
    previous_label = ""
    for label, text in findings:
        if text:
            heading = "" if label == previous_label else f"{label}:"
            lines.append(_wrap(text, first_indent=f"  {heading:<10}", indent=" " * 12))
            previous_label = label
    return "\n".join([*lines, *_suggest_commands(output)])


def _describe_output(report: "Report", output: str) -> str:
    """Return the summary's first line, which says what was written and where."""
    ledger = report["ledger"]
    contents = format_count(ledger["tokens_placed"], "token")
    # The ledger also counts documents that a blend did not draw, or that were removed later.
    if report["strategy"] != "blend" and "removed" not in ledger["tokens_left_out"]:
        set_aside = sum(ledger["records_set_aside"].values())
        dropped = sum(ledger.get("records_left_out", {}).values())
        documents = ledger["records"] - ledger["empty_documents"] - set_aside - dropped
        contents = f"{format_count(documents, 'document')} and {contents}"
        if report.get("epochs"):
            contents += f" over {report['epochs']:,} epochs"
    chunks = format_count(report["packed"]["chunks"], "chunk")
    return f"Wrote {output}: {contents}, in {chunks} of {report['chunk_size']:,} tokens."


def _summarize_packing(report: "Report") -> list[tuple[str, str]]:
    """Return a label and a sentence each on how full, how whole and how related the chunks are."""
    packed = report["packed"]
    random: Mapping[str, object] = report["random"] or {}

    def beside_random(key: str, pattern: str) -> str:
        if random.get(key) is None:
            return "."
        return f" (random packing: {pattern.format(random[key])})."

    full = f"{packed['fill']:.1%} of the chunks' space holds data, not padding"
    cuts = _describe_cuts(packed["documents_cut"], packed["needless_cuts"])
    cuts += beside_random("needless_cuts", "{:,} needless cuts")
    related = "This was not measured, because no retriever was used."
    if packed["related_context"] is not None:
        related = f"{packed['related_context']:.1%} of the tokens follow a related document"
        related += beside_random("related_context", "{:.1%}")
    return [
        ("Fill", full + beside_random("fill", "{:.1%}")),
        ("Cuts", cuts),
        ("Related", related),
    ]


def _describe_cuts(documents_cut: int, needless_cuts: int | None) -> str:
    """Return a sentence on the needless cuts, without its full stop."""
    if needless_cuts is None:
        return "These are not counted for a blend, which may hold only a part of a document"
    if documents_cut == 0:
        return "No document is cut"
    if needless_cuts == 0:
        return "Only documents that are longer than a chunk are cut"
    if needless_cuts == 1:
        return "There is 1 needless cut"
    return f"There are {needless_cuts:,} needless cuts"


def _summarize_validation(report: "Report", output: str) -> str:
    """Return sentences on what was held out and where it is, or nothing without a validation split."""
    folder = f"{output.rstrip('/')}-valid"
    # `shuffle` keeps the figures of the validation split, but writes no validation folder.
    if not os.path.isdir(folder):
        folder = "that `pack` wrote beside its output, with -valid added to the name"
    return _describe_validation(report, f"The validation folder {folder}")


def _summarize_sources(report: "Report") -> str:
    """Return the share of the tokens that each named source has, or else each value of the mix."""
    tokens = {source["name"]: source["tokens"] for source in report.get("sources", ())}
    if not tokens:
        tokens = {share["value"]: share["tokens"] for share in report.get("mix") or ()}
    total = sum(tokens.values())
    if total == 0:
        return ""
    largest_first = sorted(tokens, key=lambda name: -tokens[name])
    shares = [f"{name} {tokens[name] / total:.1%}" for name in largest_first[:_SOURCES_IN_SUMMARY]]
    if len(tokens) > _SOURCES_IN_SUMMARY:
        shares.append(f"and {len(tokens) - _SOURCES_IN_SUMMARY:,} more")
    return f"The shares of the tokens are: {', '.join(shares)}."


def _suggest_commands(output: str) -> list[str]:
    """Return the lines that name the next commands. They can be pasted into a shell."""
    folder = escape_unprintable(shlex.quote(output))
    return [
        "Next, you can run:",
        f"  defrag report {folder}   # See all figures, with explanations.",
        f"  defrag show {folder}     # Read a chunk, and see why its documents are together.",
        f"  defrag verify {folder}   # Check that the folder is complete and undamaged.",
    ]


def format_report(report: "Report") -> str:
    """Return a packed folder's report as text for a terminal: two tables, and then sentences."""
    parts = [render_explained_table(table) for table in build_report_tables(report)]
    sections = build_report_sections(report) | {
        "Boilerplate": _describe_boilerplate(report),
        "Notes": report["notes"],
    }
    for title, lines in sections.items():
        if lines:
            parts.append("\n".join([f"{title}:", *indent_lines(lines)]))
    return "\n\n".join(parts)


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun in the right number, such as "1 chunk" or "1,024 chunks"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def render_explained_table(explained: ExplainedTable, style: TableStyle = TERMINAL) -> str:
    """Return a table for a terminal, with its caption above it and its explanations below it."""
    parts = [*wrap_paragraphs([explained.caption]), render_table(explained.table, style)]
    if explained.explanations:
        parts.append(render_explanations(explained.explanations))
    return "\n\n".join(parts)


def render_explanations(explanations: Mapping[str, str]) -> str:
    """Return an indented line for each term, followed by what it means."""
    return "\n".join(indent_lines(f"{term}: {meaning}" for term, meaning in explanations.items()))


def indent_lines(lines: Iterable[str]) -> list[str]:
    """Escape, indent and wrap each line. One that is already indented is a quotation, and not wrapped."""
    return [
        f"  {escape_unprintable(line)}" if line.startswith(" ") else _wrap(line, "  ", "    ")
        for line in lines
    ]


def _wrap(text: str, first_indent: str = "", indent: str = "") -> str:
    """Return the text escaped and wrapped for a terminal. Paths and flags are never broken."""
    return textwrap.fill(
        escape_unprintable(text),
        TERMINAL_WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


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
    return [_wrap(paragraph) for paragraph in paragraphs]


def shorten_name(name: str, max_length: int) -> str:
    """Cut the middle out of a name that is too long, since names tend to differ at their ends."""
    if len(name) <= max_length:
        return name
    beginning = name[: (max_length - 1) // 2]
    ending = name[-(max_length // 2) :]
    return f"{beginning}…{ending}"


def build_report_tables(report: "Report") -> list[ExplainedTable]:
    """Return the report's two tables.

    The first sets the packing's figures beside those of random packing. The second says how much
    context tokens have under each attention mode.
    """
    return [_build_packing_table(report), _build_context_table(report)]


def _build_packing_table(report: "Report") -> ExplainedTable:
    caption = f"Each chunk has {report['chunk_size']:,} tokens. "
    if report["strategy"] == "blend":
        caption += "The folder is a blend of packed folders."
    else:
        caption += f"The folder was packed with the strategy '{report['strategy']}'"
        caption += f" and the retriever {report['retriever']}." if report["retriever"] else "."
    packings = [("this folder", report["packed"])]
    if report["random"]:
        packings.append(("random packing", report["random"]))
        caption += (
            " Random packing, the baseline, shuffles the documents, joins them and cuts them "
            "into chunks."
        )
    if report.get("epochs"):
        caption += " The figures cover all epochs."
    table = build_figures_table("", packings)
    return ExplainedTable(caption, table, explain_figures(table))


def _build_context_table(report: "Report") -> ExplainedTable:
    attention_modes = []
    for context in report["context"]:
        label = context["attention"]
        if context["source"] is not None:
            label += f", source {context['source']}"
        attention_modes.append((label, {**context, **context["seeing_more_than"]}))
    table = _transpose(build_figures_table("attention", attention_modes))
    explanations = {
        "attention": "A token attends to the earlier tokens of its whole chunk, of its group, or of "
        "its own document.",
        "median span": "The typical length of a stretch of tokens that can see each other under this "
        "mask.",
    }
    if any(context["seeing_more_than"] for context in report["context"]):
        explanations["context over 2k"] = (
            "The share of tokens that can attend to more than 2,048 tokens, themselves included."
        )
    caption = "The next table shows how much context a token has under each attention mask."
    if all(context["median_span"] == report["chunk_size"] for context in report["context"]):
        caption += (
            " Here the median span is the same for all masks, because most tokens are in long "
            "documents that fill whole chunks."
        )
    return ExplainedTable(caption, table, explanations)


def get_figure_format(key: str) -> FigureFormat:
    """Return the label, the pattern and the meaning of the figure with this key in a report."""
    return _FIGURE_FORMATS[key]


def explain_figures(table: Table) -> dict[str, str]:
    """Return the meaning of each row of a `build_figures_table` that needs one, by its label."""
    labels = {row[0] for row in table.rows}
    return {
        figure.label.partition(" (")[0]: figure.meaning
        for figure in _FIGURE_FORMATS.values()
        if figure.label in labels and figure.meaning
    }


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


def build_report_sections(report: "Report") -> dict[str, list[str]]:
    """Return the report's sentences by the title of their section. Empty sections are left out."""
    sections = {
        "Records and tokens": _describe_ledger(report),
        "Epochs and repeats": [
            describe_epochs(report),
            _describe_repeats(report),
            _describe_recurrence(report),
        ],
        "Sources": _describe_sources(report),
        "Validation split": [_describe_validation(report, "The validation folder")],
        "Evaluation sets": describe_contamination(report.get("contamination") or []),
        "Groups": [*describe_threshold(report), *_describe_constraints(report)],
    }
    return {title: list(filter(None, lines)) for title, lines in sections.items() if any(lines)}


def describe_threshold(report: "Report") -> list[str]:
    """Return a line on the score above which groups formed, or no line without a retriever."""
    threshold = report["threshold"]
    if not threshold:
        return []
    opening = "Two fragments count as related if their similarity is above"
    calibrated_share = threshold["by_chance"]
    if not calibrated_share:
        return [f"{opening} a fixed threshold of {threshold['low']:g}."]
    line = (
        f"{opening} the score that texts of their lengths can reach by accident. defrag measures that "
        "score after shuffling the words among the documents. It is higher for short texts, and here mostly "
        f"lies between {threshold['low']:.2f} and {threshold['high']:.2f}."
    )
    if calibrated_share < 1:
        line += " Where there were too few fragments to measure it, a fixed threshold was used."
    return [line]


def _describe_boilerplate(report: "Report") -> list[str]:
    """Return lines on the passages that many documents repeat, if those are worth a mention."""
    boilerplate = report.get("boilerplate")
    if not boilerplate or boilerplate["share"] < _MIN_BOILERPLATE_SHARE:
        return []
    lines = [
        f"{boilerplate['share']:.1%} of the tokens are in passages that many documents repeat. They "
        "stay in the chunks, but the retriever ignores them. These have the largest shares of the "
        "tokens:"
    ]
    for passage in boilerplate["commonest"]:
        if passage["times"] == 1:  # This is a join of several passages, each of which is repeated.
            continue
        counts = f"  {passage['share']:6.2%} {passage['times']:>7,} times  "
        preview = escape_unprintable(passage["text"])[: PREVIEW_LENGTH - len(counts)]
        lines.append(counts + preview)
    return lines


def _describe_constraints(report: "Report") -> list[str]:
    """Return a line each on the links and on the keep-together sets, if there are any."""
    lines = []
    links = report["links"]
    if links:
        lines.append(
            f"Links (--link-field): {links['kept']:,} have both documents in one group, "
            f"{links['parted']:,} have them in different groups, and {links['dangling']:,} name an "
            "id that no document has."
        )
    sets = report["sets"]
    if sets:
        lines.append(
            f"Sets (--keep-together): {sets['whole']:,} lie whole in one group, and "
            f"{sets['parted']:,} were too large for a chunk or were divided by --within."
        )
    return lines


def describe_epochs(report: "Report") -> str:
    """Say how to train on a folder that has several epochs. For any other folder, return nothing."""
    epochs = report.get("epochs")
    if not epochs:
        return ""
    contents = f"{epochs:,} epochs, one after another. Its tokens, chunks and cuts are counted over all of them"
    if report["strategy"] == "blend":
        contents = "the epochs of the folders that were blended, one after another"
    return (
        f"The folder holds {contents}. Train on it once and in order, because shuffling all of its "
        "chunks would mix the epochs."
    )


def _describe_repeats(report: "Report") -> str:
    """Say how many tokens are repeats and why, or return nothing if none are."""
    repeated = report["ledger"]["tokens_repeated"]
    if not repeated:
        return ""
    if report["strategy"] == "blend":
        return (
            f"The blend repeats {repeated:,} tokens, because a folder had too few for its weight."
        )
    if not report.get("epochs"):
        cause = "the mix uses some documents more than once"
    elif any(share["tokens"] > share["available"] for share in report.get("mix") or ()):
        cause = "each epoch holds the documents again, and the mix uses some more than once"
    else:
        cause = "each epoch holds the documents again"
    return f"{repeated:,} of the tokens are repeats, because {cause}."


def _describe_recurrence(report: "Report") -> str:
    """Say how often the same documents meet again when they are repeated."""
    recurring = report.get("recurring_pairs")
    if not recurring:
        return ""
    return (
        "Of the pairs of documents that share a group in one pass over the data, "
        f"{recurring['between_two_passes']:.0%} recur in any given other pass, on average. Of the "
        f"pairs in the later passes, {recurring['in_any_earlier_pass']:.0%} have met in some earlier one."
    )


def _describe_validation(report: "Report", folder: str) -> str:
    """Say what was held out, with `folder` as the subject. Without a validation split, say nothing."""
    validation = report.get("validation")
    if not validation:
        return ""
    text = (
        f"{folder} has {format_count(validation['documents'], 'more document')} and "
        f"{format_count(validation['tokens'], 'token')}."
    )
    leaked = len(validation["near_duplicates"])
    if leaked:
        verb = "has" if leaked == 1 else "have"
        text += f" Of those documents, {leaked:,} {verb} a near-duplicate in the training split."
    return text


def _describe_sources(report: "Report") -> list[str]:
    """Return a line on each value that the mix drew, and on each named source."""
    mix = report.get("mix") or []
    drawn_tokens = sum(share["tokens"] for share in mix)
    in_one_epoch = " in each epoch" if report.get("epochs") else ""
    in_all_epochs = " over all epochs" if report.get("epochs") else ""
    lines = [
        f"In the mix, {share['value']} was asked for {share['asked']:.1%} and got "
        f"{share['tokens'] / drawn_tokens:.1%}. That is {share['tokens']:,} tokens{in_one_epoch}, "
        f"drawn from the {share['available']:,} that it has."
        for share in mix
    ]
    for source in report.get("sources", ()):
        lines.append(
            f"The source {source['name']} has {source['tokens']:,} tokens{in_all_epochs}, of which "
            f"{source['trained_tokens']:,} are trained on."
        )
    return lines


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
            f"{unusable:,} of those items could not be looked for, being empty or too short."
        )
    for file in evaluation_files:
        verb = "holds" if file["documents"] == 1 else "hold"
        summary = (
            f"{file['file']}: {format_count(file['documents'], 'document')} {verb} one of its "
            f"{format_count(file['items'], 'item')}."
        )
        if file["unusable"]:
            summary += f" Of the items, {file['unusable']:,} could not be looked for, being empty or too short."
        lines.append(summary)
        for match in file["matches"][:_MATCHES_SHOWN]:
            name = match["id"]
            if name is None:
                name = f"doc {match['doc']}"
            lines.append(f"  {name:.40} has the item in line {match['line']}: {match['words']:.80}")
    return [escape_unprintable(line) for line in lines]


def _describe_ledger(report: "Report") -> list[str]:
    """Return lines that account for every record and every token, and that name the EOS."""
    ledger = report["ledger"]
    records = format_count(ledger["records"], "record")
    read = f"The input had {records}"
    if report["strategy"] == "blend":
        read = f"The blended folders were packed from {records}"
    elif report.get("validation"):
        read += ", not counting those in the validation folder"

    tokens_in = f"{ledger['tokens_in']:,} in the input"
    if ledger["tokens_repeated"]:
        tokens_in += f" + {ledger['tokens_repeated']:,} repeated"
    if "tokens_added" in ledger:
        tokens_in += f" + {ledger['tokens_added']:,} added by --repo-format or --fim"
    dropped_tokens = sum(ledger["tokens_left_out"].values())
    eos = report["eos"]
    return [
        f"{read}.",
        *(describe_losses(report) or [_NO_LOSSES]),
        _describe_control_tokens(ledger),
        f"Every token is accounted for: {tokens_in} = {ledger['tokens_placed']:,} in the chunks + "
        f"{dropped_tokens:,} dropped.",
        _describe_trained_tokens(report),
        # A tokenizer may have several tokens that could be the EOS, so the report names it.
        f"EOS: {eos['token']} (id {eos['id']}) is the end-of-document token.",
    ]


def describe_losses(report: "Report", *, with_empty_records: bool = True) -> list[str]:
    """Return a sentence for each reason that records or tokens were lost, or none if none were."""
    ledger = report["ledger"]
    set_aside = ledger["records_set_aside"]
    records = {**ledger.get("records_left_out", {}), **set_aside}
    tokens = {reason: count for reason, count in ledger["tokens_left_out"].items() if count}

    def count_with_verb(count: int, noun: str, aside: str = "") -> str:
        return f"{format_count(count, noun)}{aside} {'was' if count == 1 else 'were'}"

    sentences = []
    for reason in dict.fromkeys([*records, *tokens]):
        if reason not in records:
            subject = count_with_verb(tokens[reason], "token")
        else:
            size = f" ({format_count(tokens[reason], 'token')})" if reason in tokens else ""
            subject = count_with_verb(records[reason], "record", size)
        verb = "set aside" if reason in set_aside else "dropped"
        sentences.append(f"{subject} {verb}, because {_state_reason(reason, records.get(reason))}.")
    if ledger["examples_truncated"]:
        sentences.append(f"{count_with_verb(ledger['examples_truncated'], 'example')} truncated.")
    if ledger["empty_documents"] and with_empty_records:
        subject = count_with_verb(ledger["empty_documents"], "record")
        # A packed folder has an empty record in the place of each document that it does not hold.
        state = (
            "empty, or had already been left out of a packed input"
            if report["is_repack"]
            else "empty"
        )
        sentences.append(f"{subject} {state}.")
    if records and report["strategy"] == "blend":
        sentences.insert(0, "The counts of records come from packing the blended folders.")
    return sentences


def _state_reason(reason: str, record_count: int | None) -> str:
    """Return a clause that explains one of the ledger's reasons, for one record or for several."""
    singular, plural = _DROP_REASON_MEANINGS.get(reason, (f"of the rule '{reason}'",) * 2)
    return singular if record_count == 1 else plural


def _describe_control_tokens(ledger: "Ledger") -> str:
    """Say how many examples spell out a special token, or return nothing if none does."""
    count = ledger["examples_with_control_tokens"]
    if not count:
        return ""
    return (
        f"The text of {format_count(count, 'example')} spells out one of the tokenizer's control "
        "tokens."
    )


def _describe_trained_tokens(report: "Report") -> str:
    """Say which tokens are trained on, if plain text lies beside examples."""
    trained = report.get("trained_tokens")
    if not trained:
        return ""
    example_tokens = report["ledger"]["tokens_placed"] - trained["text"]
    return (
        f"A model is trained on all {trained['text']:,} tokens of plain text, and on "
        f"{trained['examples']:,} of the {example_tokens:,} tokens of fine-tuning examples."
    )


def explain_drop_reason(reason: str, record_count: int | None = None) -> str:
    """Return one of the ledger's reasons, followed by its meaning if that is known."""
    if reason not in _DROP_REASON_MEANINGS:
        return reason
    return f"{reason} ({_state_reason(reason, record_count)})"
