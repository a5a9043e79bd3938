"""Results as text for a terminal."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from defrag.report.wording import (
    choice_lines,
    comparison_tables,
    contamination_lines,
    ledger_lines,
    report_tables,
    structure_lines,
    threshold_lines,
)
from defrag.support.errors import printable

if TYPE_CHECKING:
    from defrag.api.estimate import Estimated
    from defrag.api.export import Exported
    from defrag.api.remove import Removed
    from defrag.experiments.results import Comparison
    from defrag.experiments.trial.api import Trial
    from defrag.folder.report import Report
    from defrag.folder.trace import LeftOut, Span
    from defrag.report.audit import Verified
    from defrag.report.explain import ExplainedSpan

_PREVIEW, _WIDTH, _NARROW = 88, 100, "  "
_WORTH_NAMING = 0.0005  # a share of the tokens; less would be shown as 0.0%


def grid(rows: Sequence[Sequence[object]], gap: str = "   ") -> str:
    """The first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(gap.join(line).rstrip() for line in lines)


def report(found: "Report") -> str:
    lines = [
        *threshold_lines(found),
        *_boilerplate(found),
        *structure_lines(found),
        *choice_lines(found),
        *ledger_lines(found["ledger"]),
    ]
    lines += map(printable, found["notes"])
    return "\n\n".join([*map(grid, report_tables(found)), "\n".join(lines)])


def _boilerplate(found: "Report") -> list[str]:
    if not (seen := found.get("boilerplate")) or seen["share"] < _WORTH_NAMING:
        return []
    lines = [f"boilerplate: {seen['share']:.1%} of the tokens, which stay but relate nothing"]
    for passage in seen["commonest"]:
        counts = "  {share:6.2%} {times:>7,} times  ".format_map(passage)
        lines.append(counts + printable(passage["text"])[: _PREVIEW - len(counts)])
    return lines


def chunks(spans: list["ExplainedSpan"], found: "Report") -> str:
    each = itertools.groupby(spans, lambda span: span["chunk"])
    shown = [chunk(list(own), found["chunk_size"]) for _, own in each]
    return "\n\n".join([*shown, *threshold_lines(found)])


def comparison(result: "Comparison") -> str:
    parts = []
    for caption, rows in comparison_tables(result).items():
        room = _WIDTH - max(map(len, grid([["", *row[1:]] for row in rows], _NARROW).split("\n")))
        named = [[_shortened(printable(row[0]), max(room, 8)), *row[1:]] for row in rows]
        parts.append("\n".join([*_wrapped(caption.split("\n")), grid(named, _NARROW)]))
    *sentences, flags = result["verdict"]
    made = f"defrag {result['version']}, seeds {', '.join(map(str, result['seeds']))}."
    return "\n\n".join([*parts, "\n".join([*_wrapped([*sentences, made]), printable(flags)])])


def _wrapped(lines: list[str]) -> list[str]:
    return [textwrap.fill(printable(line), _WIDTH, break_on_hyphens=False) for line in lines]


def _shortened(name: str, most: int) -> str:
    """In the middle, since names tend to differ at their ends."""
    return name if len(name) <= most else f"{name[: (most - 1) // 2]}…{name[-(most // 2) :]}"


def trial(found: "Trial") -> str:
    head = ["held-out nats a token", *found["arms"][0]["losses"]]
    rows = [[arm["name"], *map("{:.3f}".format, arm["losses"].values())] for arm in found["arms"]]
    lines = [*found["verdict"], f"The plot is {found['plot']}."]
    return "\n\n".join([found["setup"], grid([head, *rows]), "\n".join(map(printable, lines))])


def export(result: "Exported") -> str:
    outputs = result["outputs"]
    rows = [(o["path"], o["split"], f"{o['chunks']:,}", f"{o['tokens']:,}") for o in outputs]
    if (rest := result["left_out"])["chunks"]:
        rows.append(("(not written)", "", f"{rest['chunks']:,}", f"{rest['tokens']:,}"))
    header = result["format"], "split", "chunks", "tokens"
    return "\n".join([grid([header, *rows]), "", *result["notes"]])


def verified(found: "Verified") -> str:
    line = "sound: {files:,} files, {chunks:,} chunks, {spans:,} spans, {tokens:,} tokens"
    counts = line.format_map(found)
    if found["against_inputs"]:
        return f"{counts}\nEach source token is there once and unchanged, or in the ledger as left out."
    return f"{counts}\nName the inputs as well to check each token against its source."


def trace(spans: list["Span"], gone: list["LeftOut"]) -> str:
    from defrag.folder.trace import why

    keys = ("file", "line", "id", "doc", "start", "length", "chunk", "offset")
    extras = list(_extras(spans[0])) if spans else []
    rows = ([*map(span.get, keys), *_extras(span).values()] for span in spans)
    table = grid([[*keys, *extras], *(["" if v is None else v for v in row] for row in rows)])
    place = "doc {doc}, id {id}, from {file}, line {line}".format_map
    lines = [printable(f"{place(row)} was left out: {why(row)}") for row in gone]
    return "\n".join([table, *lines] if spans or not gone else lines)


def estimated(found: "Estimated") -> str:
    reasons = list(dict.fromkeys(why for own in found["inputs"] for why in own["left_out"]))
    rows = [["about", "read", "records", "tokens", *reasons, "left"]]
    for own in found["inputs"]:
        gone = [own["left_out"].get(why, 0) for why in reasons]
        counts = own["records"], own["tokens"], *gone, own["tokens"] - sum(gone)
        rows.append([_shortened(own["input"], 32), f"{own['sampled']:.0%}", *map(_about, counts)])
    lines = [
        f"--share {name} can draw from {_about(n)} tokens." for name, n in found["shares"].items()
    ]
    size, work = (
        f"{count / 1e9:,.2f} GB" for count in (found["folder_bytes"], found["work_bytes"])
    )
    lines.append(
        f"About {_about(found['tokens'])} tokens would be placed, in {size}, with "
        f"{work} more for the work. It would take about "
        f"{timedelta(seconds=round(found['seconds']))} on this machine."
    )
    return "\n".join([grid(rows), "", *_wrapped([*lines, *found["notes"]])])


def _about(count: int) -> str:
    power = min((len(str(round(float(f"{count:.3g}")))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g}{['', 'k', 'M', 'B', 'T'][power]}"


def _extras(span: "Span") -> dict[str, object]:
    blended = {"from": span["source_name"]} if "source_name" in span else {}
    fields = span.get("fields", {}).items()
    return blended | {name: None if value is None else f"{value!s:.60}" for name, value in fields}


def removed(result: "Removed") -> str:
    line = (
        "removed {documents:,} documents and {tokens:,} tokens from {chunks_changed:,} chunks, of which "
        "{chunks_emptied:,} are now empty; {shards_rewritten:,} shards were rewritten"
    )
    unmatched = (f"matches nothing: {printable(name)}" for name in result["unmatched"])
    return "\n".join(
        [line.format_map(result), *unmatched, *contamination_lines(result["contamination"])]
    )


def chunk(spans: list["ExplainedSpan"], chunk_size: int) -> str:
    padding = chunk_size - sum(span["length"] for span in spans)
    sizes = Counter(span["group"] for span in spans)
    ((largest, most),) = sizes.most_common(1)
    title = f"{len(spans)} fragments, {len(sizes)} groups, {padding} padding tokens"
    title += f"; the largest is group {largest}, with {most}" if most > 1 else ""
    lines = [f"chunk {spans[0]['chunk']}: {title}"]
    for span, before in zip(spans, [None, *spans], strict=False):
        opens = before is None or before["group"] != span["group"]
        if opens:
            lines += ["", f"group {span['group']}{_border(span)}"]
        lines.append(f"  {describe_span(span)}")
        if not opens:
            terms = printable(", ".join(span["shared_terms"]) or "no words")
            fit = f", fit {span['fit']:.2f}" if span.get("fit") else ""
            lines.append(f"      score {span['score']:.2f}{fit}; shares {terms}")
        preview = " ".join(span["text"][: 4 * _PREVIEW].split())[:_PREVIEW]
        lines += [f"      {line}" for line in _marked(span) or [printable(preview)]]
    return "\n".join(lines)


def _marked(span: "ExplainedSpan") -> list[str]:
    """A line for each run of an example. Of a long one, the ends matter."""
    lines = []
    for run in span.get("runs", ()):
        text = printable(run["text"])
        text = text if len(text) <= 2 * _PREVIEW else f"{text[:_PREVIEW]} … {text[-_PREVIEW:]}"
        lines.append(f"trained  [[{text}]]" if run["trained"] else f"         {text}")
    return lines


def _border(span: "ExplainedSpan") -> str:
    if score := span.get("border"):
        return f" (scores {score:.2f} with the group before)"
    if (estimate := span["word_border"]) is None:
        return ""
    return f" (scores about {estimate:.2f} with the group before, by BM25)"


def describe_span(span: "Span") -> str:
    name = f"doc {span['doc']}" + ("" if span["id"] is None else f", id {printable(span['id'])}")
    name += "".join(printable(f", {k} {v}") for k, v in _extras(span).items() if v is not None)
    if span["length"] == span["doc_length"]:
        return f"{name}: {span['length']:,} tokens"
    return f"{name}: tokens {span['start']:,} to {span['start'] + span['length']:,} of {span['doc_length']:,}"
