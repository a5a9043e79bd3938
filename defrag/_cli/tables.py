"""Results as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from .._errors import printable
from .._evaluate.wording import comparison_tables, figures_table

_PREVIEW = 88


def grid(rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def report(found: dict[str, Any]) -> str:
    name = found["strategy"] + (f" ({found['retriever']})" if found["retriever"] else "")
    table = figures_table(
        found["chunk_size"],
        [(name, found["packed"]), *([("random", found["random"])] if found["random"] else [])],
    )
    return "\n".join([grid(table), "", *ledger(found["ledger"]), *map(printable, found["notes"])])


def comparison(result: dict[str, Any]) -> str:
    tables = [
        f"{printable(caption)}\n{grid(rows)}" for caption, rows in comparison_tables(result).items()
    ]
    return "\n\n".join([*tables, "\n".join(map(printable, result["verdict"]))])


def ledger(counts: dict[str, Any]) -> list[str]:
    def itemized(reasons: dict[str, int]) -> str:
        listed = ", ".join(f"{count:,} {printable(reason)}" for reason, count in reasons.items())
        return f" ({listed})" if listed else ""

    aside, left_out = counts["records_set_aside"], counts["tokens_left_out"]
    extras = {
        "examples_truncated": "truncated",
        "examples_with_control_tokens": "with control tokens",
    }
    repeated = f" + {counts['tokens_repeated']:,} repeated" if counts["tokens_repeated"] else ""
    return [
        f"records: {counts['records']:,} read, {counts['empty_documents']:,} empty, "
        f"{sum(aside.values()):,} set aside{itemized(aside)}"
        + "".join(f", {counts[key]:,} {label}" for key, label in extras.items() if counts[key]),
        f"tokens: {counts['tokens_in']:,} in{repeated} = {counts['tokens_placed']:,} placed + "
        f"{sum(left_out.values()):,} left out{itemized(left_out)}",
    ]


def export(result: dict[str, Any]) -> str:
    rows = [
        (o["path"], o["split"], f"{o['chunks']:,}", f"{o['tokens']:,}") for o in result["outputs"]
    ]
    if (rest := result["left_out"])["chunks"]:
        rows.append(("(not written)", "", f"{rest['chunks']:,}", f"{rest['tokens']:,}"))
    return "\n".join(
        [grid([(result["format"], "split", "chunks", "tokens"), *rows]), "", *result["notes"]]
    )


def verified(found: dict[str, Any]) -> str:
    counts = (
        "sound: {files:,} files, {chunks:,} chunks, {spans:,} spans, {tokens:,} tokens".format_map(
            found
        )
    )
    if found["against_inputs"]:
        return f"{counts}\nEach source token is there once and unchanged, or in the ledger as left out."
    return f"{counts}\nName the inputs as well to check each token against its source."


def trace(spans: list[dict[str, Any]]) -> str:
    keys = ("file", "line", "id", "doc", "start", "length", "chunk", "offset")
    return grid(
        [keys, *(["" if span[key] is None else span[key] for key in keys] for span in spans)]
    )


def chunk(spans: list[dict[str, Any]], chunk_size: int) -> str:
    padding = chunk_size - sum(span["length"] for span in spans)
    groups = spans[-1]["group"] + 1
    lines = [
        f"chunk {spans[0]['chunk']}: {len(spans)} fragments, {groups} groups, {padding} padding tokens"
    ]
    for span, before in zip(spans, [None, *spans], strict=False):
        opens = before is None or before["group"] != span["group"]
        if opens:
            lines += ["", f"group {span['group']}"]
        lines.append(f"  {describe_span(span)}")
        if not opens:
            terms = printable(", ".join(span["shared_terms"]) or "no words")
            lines.append(f"      score {span['score']:.2f}; shares {terms}")
        lines.append(
            f"      {printable(' '.join(span['text'][: 4 * _PREVIEW].split())[:_PREVIEW])}"
        )
    return "\n".join(lines)


def describe_span(span: dict[str, Any]) -> str:
    name = f"doc {span['doc']}" + ("" if span["id"] is None else f", id {printable(span['id'])}")
    if span["length"] == span["doc_length"]:
        return f"{name}: {span['length']:,} tokens"
    return f"{name}: tokens {span['start']:,} to {span['start'] + span['length']:,} of {span['doc_length']:,}"
