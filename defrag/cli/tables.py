"""This module turns the results of single commands into text for a terminal.

It serves `show`, `trace`, `verify`, `export`, `remove`, `trial` and `pack --dry-run`. The summary of
a packed folder is in `defrag.report.text`, and that of a comparison in `defrag.experiments.text`.
Result types are imported only for type checking, so that `defrag --help` stays quick.
"""

import itertools
from collections import Counter
from datetime import timedelta
from typing import TYPE_CHECKING

from defrag.report.text import (
    PREVIEW_LENGTH,
    Table,
    describe_contamination,
    describe_threshold,
    render_table,
    shorten_name,
    wrap_paragraphs,
)
from defrag.support.errors import escape_unprintable

if TYPE_CHECKING:
    from defrag.api.estimate import DryRun
    from defrag.api.export import Exported
    from defrag.api.remove import Removed
    from defrag.experiments.trial.api import Trial
    from defrag.folder.report import Report
    from defrag.folder.trace import LeftOut, Span
    from defrag.report.audit import Verified
    from defrag.report.explain import ExplainedSpan, TargetRun

_TRACE_COLUMNS = ("file", "line", "id", "doc", "start", "length", "chunk", "offset")
_MAX_INPUT_NAME_LENGTH = 32
# So many characters of the end of a long fragment are shown, which is room for its EOS.
_PREVIEW_END_LENGTH = 24
_THOUSANDS_SUFFIXES = ("", "k", "M", "B", "T")


def format_chunks(spans: list["ExplainedSpan"], folder_report: "Report") -> str:
    """Return what `defrag show` prints for the spans of one or more whole chunks."""
    sections = []
    for _, chunk_spans in itertools.groupby(spans, lambda span: span["chunk"]):
        sections.append(_format_chunk(list(chunk_spans), folder_report["chunk_size"]))
    return "\n\n".join([*sections, *describe_threshold(folder_report)])


def _format_chunk(spans: list["ExplainedSpan"], chunk_size: int) -> str:
    """List a chunk's fragments by group, each with the reason why it is there and a preview."""
    lines = [_describe_chunk(spans, chunk_size)]
    previous_group = None
    for span in spans:
        opens_group = span["group"] != previous_group
        previous_group = span["group"]
        if opens_group:
            lines.append("")
            lines.append(f"group {span['group']}{_describe_border(span)}")
        lines.append(f"  {_describe_span(span)}")
        if not opens_group:
            lines.append(f"      {_describe_relatedness(span)}")
        for preview_line in _preview_text(span):
            lines.append(f"      {preview_line}")
    return "\n".join(lines)


def _describe_chunk(spans: list["ExplainedSpan"], chunk_size: int) -> str:
    """Return a chunk's title, which counts its fragments, groups and padding."""
    padding = chunk_size - sum(span["length"] for span in spans)
    group_sizes = Counter(span["group"] for span in spans)
    title = (
        f"chunk {spans[0]['chunk']}: {len(spans)} fragments, {len(group_sizes)} groups, "
        f"{padding} padding tokens"
    )
    largest_group, largest_size = group_sizes.most_common(1)[0]
    if largest_size > 1:
        title += f"; the largest is group {largest_group}, with {largest_size}"
    return title


def _describe_border(first_span: "ExplainedSpan") -> str:
    """Say how similar a group is to the one before it, given the group's first span.

    The retriever's own score is preferred. Where none was stored, BM25's stands in.
    """
    stored_score = first_span.get("border")
    if stored_score:
        return f" (scores {stored_score:.2f} with the group before)"
    bm25_score = first_span["word_border"]
    if bm25_score is None:
        return ""
    return f" (scores about {bm25_score:.2f} with the group before, by BM25)"


def _describe_span(span: "Span") -> str:
    """Name a span's document, and say which of the document's tokens the span holds."""
    name = f"doc {span['doc']}"
    if span["id"] is not None:
        name += f", id {escape_unprintable(span['id'])}"
    for column, value in _collect_extra_columns(span).items():
        if value is not None:
            name += escape_unprintable(f", {column} {value}")
    added = span.get("added", 0)
    own_length = span["length"] - added
    layout = f", and {added:,} of the layout" if added else ""
    if own_length == span["doc_length"]:
        return f"{name}: {own_length:,} tokens{layout}"
    stop = span["start"] + own_length
    return f"{name}: tokens {span['start']:,} to {stop:,} of {span['doc_length']:,}{layout}"


def _describe_relatedness(span: "ExplainedSpan") -> str:
    """Say what relates a fragment to the earlier fragments of its group."""
    scores = f"score {span['score']:.2f}"
    if span.get("fit"):
        scores += f", fit {span['fit']:.2f}"
    shared_words = ", ".join(span["shared_terms"]) or "no words"
    return f"{scores}; shares {escape_unprintable(shared_words)}"


def _preview_text(span: "ExplainedSpan") -> list[str]:
    """Return both ends of a fragment's text, or a line for each run of a fine-tuning example.

    If the part between the ends has special tokens, a second line counts all of the fragment's.
    """
    runs = span.get("runs")
    if runs:
        return [_preview_run(run) for run in runs]

    preview = " ".join(span["full_text"].split())
    if len(preview) > PREVIEW_LENGTH + _PREVIEW_END_LENGTH:
        preview = f"{preview[:PREVIEW_LENGTH]} … {preview[-_PREVIEW_END_LENGTH:]}"
    lines = [preview]
    special_tokens = span["special_tokens"].items()
    if any(preview.count(token) < count for token, count in special_tokens):
        counts = ", ".join(f"{count:,} {token}" for token, count in special_tokens)
        lines.append(f"special tokens: {counts}")
    return [escape_unprintable(line) for line in lines]


def _preview_run(run: "TargetRun") -> str:
    """Return a run of tokens on one line, marked if it is trained on. A long run keeps its ends."""
    text = escape_unprintable(run["text"])
    if len(text) > 2 * PREVIEW_LENGTH:
        text = f"{text[:PREVIEW_LENGTH]} … {text[-PREVIEW_LENGTH:]}"
    if run["trained"]:
        return f"trained  [[{text}]]"
    return f"         {text}"


def format_trace(spans: list["Span"], dropped_records: list["LeftOut"]) -> str:
    """Return a table of the traced spans, and a line for each traced record that was dropped."""
    from defrag.folder.trace import describe_drop_reason

    lines = []
    if spans or not dropped_records:
        lines.append(render_table(_build_trace_table(spans)))
    for record in dropped_records:
        place = (
            f"doc {record['doc']}, id {record['id']}, from {record['file']}, line {record['line']}"
        )
        lines.append(escape_unprintable(f"{place} was left out: {describe_drop_reason(record)}"))
    return "\n".join(lines)


def _build_trace_table(spans: list["Span"]) -> Table:
    header = list(_TRACE_COLUMNS)
    if spans:
        header.extend(_collect_extra_columns(spans[0]))
    rows = []
    for span in spans:
        values = [span.get(column) for column in _TRACE_COLUMNS]
        values.extend(_collect_extra_columns(span).values())
        rows.append(["" if value is None else value for value in values])
    return Table(header, rows)


def _collect_extra_columns(span: "Span") -> dict[str, str | None]:
    """Return the span's source folder, if it is in a blend, and its kept fields, cut short."""
    columns: dict[str, str | None] = {}
    if "source_name" in span:
        columns["from"] = span["source_name"]
    for name, value in span.get("fields", {}).items():
        columns[name] = None if value is None else f"{value!s:.60}"
    return columns


def format_verification(result: "Verified") -> str:
    """Return what `defrag verify` prints for a valid folder."""
    counts = (
        f"sound: {result['files']:,} files, {result['chunks']:,} chunks, "
        f"{result['spans']:,} spans, {result['tokens']:,} tokens"
    )
    if result["against_inputs"]:
        remark = "Every token of the inputs is there unchanged, and as often as the ledger says."
    else:
        remark = "Name the inputs as well to check each token against its source."
    return f"{counts}\n{remark}"


def format_export(result: "Exported") -> str:
    """Return a table of the outputs that `defrag export` wrote, and its notes."""
    rows = [
        [output["path"], output["split"], f"{output['chunks']:,}", f"{output['tokens']:,}"]
        for output in result["outputs"]
    ]
    unwritten = result["left_out"]
    if unwritten["chunks"]:
        rows.append(["(not written)", "", f"{unwritten['chunks']:,}", f"{unwritten['tokens']:,}"])
    table = Table([result["format"], "split", "chunks", "tokens"], rows)
    return "\n".join([render_table(table), "", *result["notes"]])


def format_removal(result: "Removed") -> str:
    """Return what `defrag remove` took out of a folder, and the ids that matched nothing."""
    lines = [
        f"removed {result['documents']:,} documents and {result['tokens']:,} tokens from "
        f"{result['chunks_changed']:,} chunks, of which {result['chunks_emptied']:,} are now "
        f"empty; {result['shards_rewritten']:,} shards were rewritten"
    ]
    for record in result["copies"]:
        name = f"doc {record['doc']}" if record["id"] is None else escape_unprintable(record["id"])
        lines.append(f"also removed as an exact copy: {name}")
    for name in result["unmatched"]:
        lines.append(f"matches nothing: {escape_unprintable(name)}")
    lines.extend(describe_contamination(result["contamination"]))
    return "\n".join(lines)


def format_trial(result: "Trial") -> str:
    """Return the setup of a training trial, tables of its losses and effects, and the verdict."""
    from defrag.experiments.trial.verdict import format_estimate

    contexts = list(result["arms"][0]["losses"])
    rows = []
    effects = {}
    for arm in result["arms"]:
        losses = [f"{loss:.3f}" for loss in arm["losses"].values()]
        rows.append([arm["name"], *losses])
        if arm["context_gain"] is not None:
            effects[f"context gain of [{arm['name']}]"] = arm["context_gain"]
    effects["cost of correlated steps"] = result["step_cost"]
    effect_rows = [
        [context, *(format_estimate(effect[context]) for effect in effects.values())]
        for context in contexts
    ]

    verdict = [*result["verdict"], f"The plot is {result['plot']}."]
    return "\n\n".join(
        [
            escape_unprintable(result["setup"]),
            render_table(Table(["held-out nats a token", *contexts], rows)),
            render_table(Table(["nats a token", *effects], effect_rows)),
            "\n".join(map(escape_unprintable, verdict)),
        ]
    )


def format_dry_run(estimate: "DryRun") -> str:
    """Return what `pack --dry-run` prints: the tokens of each input, and the disk and time needed."""
    sentences = [
        f"--share {value} can draw from {_abbreviate_count(tokens)} tokens."
        for value, tokens in estimate["shares"].items()
    ]
    folder_gigabytes = estimate["folder_bytes"] / 1e9
    work_gigabytes = estimate["work_bytes"] / 1e9
    duration = timedelta(seconds=round(estimate["seconds"]))
    sentences.append(
        f"About {_abbreviate_count(estimate['tokens'])} tokens would be placed, in "
        f"{folder_gigabytes:,.2f} GB, with {work_gigabytes:,.2f} GB more for the work. "
        f"It would take about {duration} on this machine."
    )
    if estimate["validation_tokens"]:
        held_out = _abbreviate_count(estimate["validation_tokens"])
        sentences.append(f"The validation folder would get about {held_out} more tokens.")
    sentences.extend(estimate["notes"])
    table = _build_dry_run_table(estimate)
    return "\n".join([render_table(table), "", *wrap_paragraphs(sentences)])


def _build_dry_run_table(estimate: "DryRun") -> Table:
    """Return a table with a row for each input, and a column for each reason to drop tokens."""
    inputs = estimate["inputs"]
    reasons = list(dict.fromkeys(reason for source in inputs for reason in source["left_out"]))
    rows = []
    for source in inputs:
        dropped_tokens = [source["left_out"].get(reason, 0) for reason in reasons]
        remaining_tokens = source["tokens"] - sum(dropped_tokens)
        counts = [source["records"], source["tokens"], *dropped_tokens, remaining_tokens]
        name = shorten_name(source["input"], _MAX_INPUT_NAME_LENGTH)
        rows.append([name, f"{source['sampled']:.0%}", *map(_abbreviate_count, counts)])
    return Table(["about", "read", "records", "tokens", *reasons, "left"], rows)


def _abbreviate_count(count: int) -> str:
    """Return a count with three significant digits and a suffix, such as 1.25M."""
    # Rounding comes first, so that 999,999 becomes 1M and not 1e+03k.
    rounded = round(float(f"{count:.3g}"))
    digits = len(str(rounded))
    power = min((digits - 1) // 3, len(_THOUSANDS_SUFFIXES) - 1)
    return f"{count / 1000**power:.3g}{_THOUSANDS_SUFFIXES[power]}"
