"""This module turns the results of single commands into text for a terminal.

It serves `show`, `trace`, `verify`, `export`, `remove`, `trial` and `pack --dry-run`. The summary of
a packed folder is in `defrag.report.text`, and that of a comparison in `defrag.experiments.text`.
Result types are imported only for type checking, so that `defrag --help` stays quick.
"""

import itertools
from collections import Counter
from typing import TYPE_CHECKING

from defrag.report.text import (
    NARROW_TERMINAL,
    PREVIEW_LENGTH,
    ExplainedTable,
    Table,
    describe_contamination,
    explain_drop_reason,
    format_count,
    render_explained_table,
    render_explanations,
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
    from defrag.folder.trace import LeftOut, Span
    from defrag.report.audit import Verified
    from defrag.report.explain import ExplainedSpan, TargetRun

# These are the headings of the columns of `trace`, by their keys in a span.
_TRACE_COLUMNS = {
    "file": "file",
    "line": "line",
    "id": "id",
    "doc": "doc",
    "start": "start in doc",
    "length": "tokens",
    "chunk": "chunk",
    "offset": "start in chunk",
}
_TRACE_EXPLANATION = (
    "Each row is a document, or a piece of one. 'doc' is the document's position in the input. Lines "
    "are counted from 1, and documents, chunks and token positions from 0."
)
_MAX_INPUT_NAME_LENGTH = 32
# So many characters of the end of a long fragment are shown, which is room for its EOS.
_PREVIEW_END_LENGTH = 24
_THOUSANDS_SUFFIXES = ("", "k", "M", "B", "T")


def format_chunks(spans: list["ExplainedSpan"], chunk_size: int) -> str:
    """Return what `defrag show` prints for the spans of one or more whole chunks."""
    sections = []
    for _, chunk_spans in itertools.groupby(spans, lambda span: span["chunk"]):
        sections.append(_format_chunk(list(chunk_spans), chunk_size))
    explanations = _explain_chunks(spans)
    if explanations:
        sections.append(render_explanations(explanations))
    return "\n\n".join(sections)


def _explain_chunks(spans: list["ExplainedSpan"]) -> dict[str, str]:
    """Return the meanings of those terms that the listing of these spans uses."""
    if not spans:
        return {}
    explanations = {
        "fragment": "A whole document, or a piece of one. A group is a run of related fragments.",
        "doc": "The document's position in the input, counted from 0.",
    }
    if len({(span["chunk"], span["group"]) for span in spans}) < len(spans):
        explanations["score"] = (
            "The retriever's highest similarity between the fragment and an earlier one of its group."
        )
        if any(span.get("fit") for span in spans):
            explanations["fit"] = (
                "The share of the group's members that the fragment is related to. A relation through one "
                "other fragment counts too. How high the scores are does not matter here."
            )
    if any(span["group"] > 0 for span in spans):
        explanations["similarity to the previous group"] = (
            "The best score between a fragment of each of the two groups. Even a high score does not "
            "always join them. For example, short texts often match by accident, so they need a "
            "higher score."
        )
    if any(span.get("runs") for span in spans):
        explanations["trained [[...]]"] = "The loss is computed only on these tokens."
    return explanations


def _format_chunk(spans: list["ExplainedSpan"], chunk_size: int) -> str:
    """List a chunk's fragments by group, each with the reason why it is there and a preview."""
    lines = [_describe_chunk(spans, chunk_size)]
    previous_group = None
    for span in spans:
        opens_group = span["group"] != previous_group
        previous_group = span["group"]
        if opens_group:
            lines.append("")
            lines.append(f"Group {span['group']}{_describe_border(span)}")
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
        f"Chunk {spans[0]['chunk']} has {format_count(len(spans), 'fragment')} in "
        f"{format_count(len(group_sizes), 'group')}, and {format_count(padding, 'padding token')}."
    )
    largest_group, largest_size = group_sizes.most_common(1)[0]
    if largest_size > 1 and len(group_sizes) > 1:
        title += f" The largest is group {largest_group}, with {largest_size} fragments."
    return title


def _describe_border(first_span: "ExplainedSpan") -> str:
    """Say how similar a group is to the one before it, given the group's first span.

    The retriever's own score is preferred. Where none was stored, BM25's stands in.
    """
    stored_score = first_span.get("border")
    if stored_score:
        return f" (similarity to the previous group: {stored_score:.2f})"
    bm25_score = first_span["word_border"]
    if bm25_score is None:
        return ""
    return f" (similarity to the previous group: about {bm25_score:.2f})"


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
    layout = f", and {added:,} added by --repo-format or --fim" if added else ""
    if own_length == span["doc_length"]:
        return f"{name}: the whole document, {format_count(own_length, 'token')}{layout}"
    stop = span["start"] + own_length
    return (
        f"{name}: a piece, tokens {span['start']:,} to {stop:,} of {span['doc_length']:,}{layout}"
    )


def _describe_relatedness(span: "ExplainedSpan") -> str:
    """Say what relates a fragment to the earlier fragments of its group."""
    scores = f"score {span['score']:.2f}"
    if span.get("fit"):
        scores += f" and fit {span['fit']:.2f}"
    shared_words = ", ".join(span["shared_terms"]) or "none"
    return f"Related with {scores}. Shared words: {escape_unprintable(shared_words)}."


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
        lines.append(f"It has these special tokens: {counts}.")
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
    if spans:
        lines.append(render_table(_build_trace_table(spans)))
        lines.append("")
        lines += wrap_paragraphs([_TRACE_EXPLANATION])
    elif not dropped_records:
        lines.append("There are no fragments to list.")
    for record in dropped_records:
        name = f"doc {record['doc']}"
        if record["id"] is not None:
            name += f", id {record['id']}"
        line = (
            f"The record in {record['file']}, line {record['line']} ({name}) was left out: "
            f"{explain_drop_reason(describe_drop_reason(record), 1)}."
        )
        lines.append(escape_unprintable(line))
    return "\n".join(lines)


def _build_trace_table(spans: list["Span"]) -> Table:
    header = list(_TRACE_COLUMNS.values())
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
        f"The folder is valid. Its {format_count(result['files'], 'file')} have the right checksums, "
        f"and hold {format_count(result['chunks'], 'chunk')} with "
        f"{format_count(result['spans'], 'fragment')} and {format_count(result['tokens'], 'token')}."
    )
    if result["against_inputs"]:
        remark = (
            "Every token that was read from the inputs is there unchanged, or is recorded as dropped or "
            "held out. No token is repeated by mistake."
        )
    else:
        remark = (
            "To also check each token against the original data, name the inputs after the folder. "
            "That is not possible for a blend."
        )
    return "\n".join(wrap_paragraphs([counts, remark]))


def format_export(result: "Exported") -> str:
    """Return a table of the outputs that `defrag export` wrote, and its notes."""
    rows = [
        [output["path"], output["split"], f"{output['chunks']:,}", f"{output['tokens']:,}"]
        for output in result["outputs"]
    ]
    unwritten = result["left_out"]
    if unwritten["chunks"]:
        rows.append(
            [
                "(not written, because of --budget)",
                "",
                f"{unwritten['chunks']:,}",
                f"{unwritten['tokens']:,}",
            ]
        )
    table = Table(["output", "split", "chunks", "tokens"], rows)
    heading = f"Exported the folder in the format '{result['format']}'."
    # Notes may hold settings to paste, so they are not wrapped.
    return "\n".join([heading, "", render_table(table), "", *result["notes"]])


def format_removal(result: "Removed") -> str:
    """Return what `defrag remove` took out of a folder, and the ids that matched nothing."""
    lines = [
        f"Removed {format_count(result['documents'], 'document')} and "
        f"{format_count(result['tokens'], 'token')} from {format_count(result['chunks_changed'], 'chunk')}.",
        f"That left {format_count(result['chunks_emptied'], 'chunk')} with only padding, and rewrote "
        f"{format_count(result['shards_rewritten'], 'shard')}.",
    ]
    for record in result["copies"]:
        name = f"doc {record['doc']}" if record["id"] is None else escape_unprintable(record["id"])
        lines.append(f"This document was also removed as an exact copy: {name}")
    for name in result["unmatched"]:
        lines.append(f"This id matches nothing: {escape_unprintable(name)}")
    lines.extend(describe_contamination(result["contamination"]))
    return "\n".join(lines)


def format_trial(result: "Trial") -> str:
    """Return the setup of a training trial, tables of its losses and effects, and the verdict."""
    verdict = [*result["verdict"], f"The plot is in {result['plot']}."]
    # The lines with flags and code are not wrapped, so that they can be pasted.
    verdict_lines = [
        escape_unprintable(line)
        if line.startswith(("Pack with: ", "Train with: "))
        else wrap_paragraphs([line])[0]
        for line in verdict
    ]
    return "\n\n".join(
        [
            *wrap_paragraphs([result["setup"]]),
            render_explained_table(_build_trial_losses_table(result), NARROW_TERMINAL),
            render_explained_table(_build_trial_effects_table(result), NARROW_TERMINAL),
            "\n".join(verdict_lines),
        ]
    )


def _build_trial_losses_table(result: "Trial") -> ExplainedTable:
    """Return a table with a row for each arm, and a column for its loss in each context."""
    from defrag.experiments.trial.held_out import CONTEXT_LABELS, CONTEXT_MEANINGS

    contexts = list(result["arms"][0]["losses"])
    labels = [CONTEXT_LABELS[context] for context in contexts]
    rows = [
        [arm["name"], *(f"{loss:.3f}" for loss in arm["losses"].values())] for arm in result["arms"]
    ]
    table = Table(
        header=["arm", *(label.rpartition(" ")[2] for label in labels)],
        rows=rows,
        upper_header=["", *(label.rpartition(" ")[0] for label in labels)],
    )
    explanations = {
        "arm": "The packing strategy and the attention mask that a model was trained with. 'window' "
        "means that the attention window grew during training. 'matched random' has the same "
        "documents in each optimizer step as your packing, but packs them at random."
    }
    for context in contexts:
        explanations[CONTEXT_LABELS[context]] = CONTEXT_MEANINGS[context]
    caption = (
        "This is each model's loss on the held-out texts, in nats per token. Lower is better. The "
        "columns differ in what the model read before each text."
    )
    return ExplainedTable(caption, table, explanations)


def _build_trial_effects_table(result: "Trial") -> ExplainedTable:
    """Return a table of what related context gains and what correlated steps cost, by context."""
    from defrag.experiments.trial.held_out import CONTEXT_LABELS
    from defrag.experiments.trial.verdict import format_estimate

    gains = {arm["name"]: arm["context_gain"] for arm in result["arms"] if arm["context_gain"]}
    effects = [*gains.values(), result["step_cost"]]
    rows = [
        [CONTEXT_LABELS[context], *(format_estimate(effect[context]) for effect in effects)]
        for context in result["step_cost"]
    ]
    table = Table(
        header=["context", *(f"[{name}]" for name in gains), "correlated steps"],
        rows=rows,
        upper_header=["", *["context gain of"] * len(gains), "cost of"],
    )
    explanations = {
        "context gain": "How much lower the arm's loss is than that of 'matched random'.",
        "cost of correlated steps": "How much higher the loss of 'matched random' is than that of "
        "random packing, because the documents of one step are alike.",
    }
    caption = (
        "Your packing has two effects. They are in nats per token, and ± gives the 95% interval."
    )
    return ExplainedTable(caption, table, explanations)


def _format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("hour", 3600), ("minute", 60)):
        if seconds >= 2 * unit_seconds:
            return format_count(round(seconds / unit_seconds), unit)
    return format_count(max(round(seconds), 1), "second")


def format_dry_run(estimate: "DryRun") -> str:
    """Return what `pack --dry-run` prints: the tokens of each input, and the disk and time needed."""
    sentences = [
        f"--share {value} can draw from {_abbreviate_count(tokens)} tokens."
        for value, tokens in estimate["shares"].items()
    ]
    sentences.append(
        f"About {_abbreviate_count(estimate['tokens'])} tokens would be placed in the chunks. The "
        f"output would take {_format_bytes(estimate['folder_bytes'])} of disk, and temporary files "
        f"{_format_bytes(estimate['work_bytes'])} more. Packing would take about "
        f"{_format_duration(estimate['seconds'])} on this machine."
    )
    if estimate["validation_tokens"]:
        held_out = _abbreviate_count(estimate["validation_tokens"])
        sentences.append(f"The validation folder would get about {held_out} more tokens.")
    sentences.extend(estimate["notes"])
    table = render_explained_table(_build_dry_run_table(estimate))
    return "\n".join([table, "", *wrap_paragraphs(sentences)])


def _build_dry_run_table(estimate: "DryRun") -> ExplainedTable:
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
    table = Table(["input", "sampled", "records", "tokens", *reasons, "tokens kept"], rows)
    explanations = {"sampled": "The share of the input's bytes that was read for this estimate."}
    for reason in reasons:
        explanations[reason] = (
            f"The tokens that would be dropped for this reason: {explain_drop_reason(reason)}."
        )
    caption = (
        "This is a dry run, so no folder was written. The figures are estimates from a sample."
    )
    return ExplainedTable(caption, table, explanations)


def _abbreviate_count(count: int) -> str:
    """Return a count with three significant digits and a suffix, such as 1.25M."""
    # Rounding comes first, so that 999,999 becomes 1M and not 1e+03k.
    rounded = round(float(f"{count:.3g}"))
    digits = len(str(rounded))
    power = min((digits - 1) // 3, len(_THOUSANDS_SUFFIXES) - 1)
    return f"{count / 1000**power:.3g}{_THOUSANDS_SUFFIXES[power]}"
