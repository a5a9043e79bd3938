"""A comparison's page, and its plot of the figure that decides."""

import math
from itertools import pairwise
from typing import Any, cast

from defrag.documents.buffer import OWN_ID, Buffer
from defrag.experiments.results import Comparison, Estimate
from defrag.experiments.verdict import at_matched, ranking_figures
from defrag.folder.trace import Span
from defrag.plan.spans import chunk_starts
from defrag.report.explain import BACKGROUND_TOKENS, ExplainedSpan, with_reasons
from defrag.report.pages import chunks_shown, rendered
from defrag.report.wording import comparison_tables, figures_table, title
from defrag.support.arrays import Array


def comparison_page(result: Comparison, plans: dict[str, Array], buffer: Buffer) -> str:
    size, packings = result["chunk_size"], result["packings"]
    columns = [(f"{title(p, packings)} {p['swept'] or ''}", p) for p in packings]
    return rendered(
        "comparison.html",
        result=result,
        panels=_panels(result),
        tables=comparison_tables(result),
        more=figures_table("", columns),
        chunks={name: _chunks(plans[name], buffer, size) for name in [result["winner"], *plans]},
    )


def comparison_plot(result: Comparison) -> str:
    return rendered("plot.svg", result=result, panels=_panels(result)[:2])


def _panels(result: Comparison) -> list[dict[str, object]]:
    """The figure that decides, matched and as packed; and then the others, matched."""
    seen = [packing["attention"][result["default_attention"]] for packing in result["packings"]]
    as_packed = [ranking_figures(own, own["net"]) for own in seen]
    matched = list(map(at_matched, result["packings"]))
    shown = [(name, "matched", matched) for name in matched[0]]
    shown.insert(1, (result["ranked_by"], "as packed", as_packed))
    return [_panel(result, name, how, [row[name] for row in rows]) for name, how, rows in shown]


def _panel(result: Comparison, name: str, how: str, found: list[Estimate]) -> dict[str, object]:
    """Figures become places from 0 to 1, between the first tick and the last."""
    low, high = min(0, *(f["low"] for f in found)), max(0.01, *(f["high"] for f in found))
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * times for times in (1, 2, 5, 10) if power * times * 5 >= high - low)
    first, last = math.floor(low / step + 0.2), math.ceil(high / step)
    low, high = min(low, first * step), last * step
    series: dict[str, list[Any]] = {}
    for packing, own in zip(result["packings"], found, strict=True):
        places = [
            (figure - low) / (high - low) for figure in (own["low"], own["mean"], own["high"])
        ]
        series.setdefault(title(packing, result["packings"]), []).append([*places, own["mean"]])
    against = "bits over each alone" if name == "forecast" else "net of chance"
    return {
        "title": f"{name.capitalize()} {against}, {how}",
        "ticks": [
            ((n * step - low) / (high - low), f"{n * step:g}") for n in range(first, last + 1)
        ],
        "values": list(dict.fromkeys(packing["swept"] for packing in result["packings"])),
        "series": series,
    }


def _chunks(plan: Array, buffer: Buffer, size: int) -> list[list[ExplainedSpan]]:
    """The first in training order, which are a random sample of them all."""
    plan = plan[plan["chunk"] < max(BACKGROUND_TOKENS // size, chunks_shown(size))]
    edges, ids = chunk_starts(plan)[: chunks_shown(size) + 1], buffer.metadata[OWN_ID]
    rows = [
        dict(zip(plan.dtype.names or (), row, strict=True)) for row in plan[: edges[-1]].tolist()
    ]
    spans = [cast(Span, r | {"id": ids[r["doc"]], "doc": buffer.docs[r["doc"]]}) for r in rows]
    fragments = buffer.fragments(plan["doc"], plan["start"], plan["length"])
    return with_reasons([spans[first:stop] for first, stop in pairwise(edges)], fragments)
