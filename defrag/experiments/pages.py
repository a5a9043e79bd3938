"""This module presents the result of `compare` as a web page and as an SVG plot.

It works out what the templates in `templates/` draw: the panels of the plots, and chunks to read.
A panel plots one metric for all packings. It is either "as packed", with each retriever's own
threshold, or "matched", with the same number of related pairs for each. `verdict.py` says why.
"""

import math
from itertools import pairwise
from typing import NamedTuple, cast

from defrag.documents.buffer import ID_FIELD_NAME, Buffer
from defrag.experiments.results import FIGURE_LABELS, Comparison, Estimate
from defrag.experiments.text import (
    build_detail_tables,
    build_main_table,
    format_pack_command,
    label_packing,
)
from defrag.experiments.verdict import get_matched_figures, get_ranking_figures
from defrag.folder.report import PackingShape
from defrag.folder.trace import Span
from defrag.plan.spans import find_chunk_starts
from defrag.report.explain import BACKGROUND_TOKENS, ExplainedSpan, explain_spans
from defrag.report.pages import count_chunks_to_show, render_template
from defrag.report.text import ExplainedTable, build_figures_table, explain_figures
from defrag.support.arrays import Array

_PACKAGE = "defrag.experiments"
# An axis is divided into about so many steps.
_AXIS_STEPS = 5


class _Tick(NamedTuple):
    """A mark on an axis, at a position from 0 to 1."""

    position: float
    label: str


class _Axis(NamedTuple):
    """The range of values that a panel shows, and its marks."""

    low: float
    high: float
    ticks: list[_Tick]

    def locate(self, value: float) -> float:
        """Return a value's position on the axis, from 0 to 1."""
        return (value - self.low) / (self.high - self.low)


class _Point(NamedTuple):
    """An estimate in a panel. `low`, `mean` and `high` are positions, and `value` is the mean itself."""

    low: float
    mean: float
    high: float
    value: float


class _Panel(NamedTuple):
    """The plot of one figure for all packings, which templates/panel.svg draws."""

    title: str
    ticks: list[_Tick]
    swept_values: list[str | None]
    #: The points of each configuration by its label: one, or in a sweep one for each value.
    series: dict[str, list[_Point]]


def render_comparison_page(result: Comparison, plans: dict[str, Array], buffer: Buffer) -> str:
    """Return the HTML of a comparison's page.

    `plans` has each configuration's plan of the documents in `buffer`, from which the page takes
    chunks to read. The winner's come first.
    """
    packings = result["packings"]
    columns = [
        (
            f"{label_packing(packing, packings)} {packing['swept'] or ''}",
            {key: packing.get(key) for key in PackingShape.__annotations__},
        )
        for packing in packings
    ]
    chunk_lists = {
        name: _explain_first_chunks(plans[name], buffer, result["chunk_size"])
        for name in dict.fromkeys([result["winner"], *plans])
    }
    # The panel that is measured as packed would give the main view a second value for one measure.
    panels = _build_panels(result)
    as_packed_panel = panels.pop(1)
    shapes = build_figures_table("", columns)
    shapes_caption = "These figures say how full the chunks are, and how often documents are cut."
    shapes_table = ExplainedTable(shapes_caption, shapes, explain_figures(shapes))
    return render_template(
        "comparison.html",
        package=_PACKAGE,
        result=result,
        pack_command=format_pack_command(result),
        panels=panels,
        as_packed_panel=as_packed_panel,
        main_table=build_main_table(result),
        detail_tables=[*build_detail_tables(result), shapes_table],
        chunk_lists=chunk_lists,
        chunk_size=result["chunk_size"],
        open_all_lists=False,
    )


def render_comparison_plot(result: Comparison) -> str:
    """Return an SVG plot of the figure that gives the ranks, both matched and as packed."""
    panels = _build_panels(result)[:2]
    return render_template("plot.svg", package=_PACKAGE, result=result, panels=panels)


def _build_panels(result: Comparison) -> list[_Panel]:
    """Return a panel for each matched metric, and one for the ranking metric as packed.

    The ranking metric is the first of the matched ones. Its two panels come first, side by side,
    because the SVG plot shows only those.
    """
    matched_figures = [get_matched_figures(packing) for packing in result["packings"]]
    panels = []
    for name in matched_figures[0]:
        estimates = [figures[name] for figures in matched_figures]
        panels.append(_build_panel(result, name, "pair test", estimates))

    as_packed = []
    for packing in result["packings"]:
        default_view = packing["attention"][result["default_attention"]]
        as_packed.append(
            get_ranking_figures(default_view, default_view["net"])[result["ranked_by"]]
        )
    panels.insert(1, _build_panel(result, result["ranked_by"], "as packed", as_packed))
    return panels


def _build_panel(
    result: Comparison, figure_name: str, grouping: str, estimates: list[Estimate]
) -> _Panel:
    """Return the panel of one figure, given its estimate for each packing of the result.

    `grouping` ends the title, and is "pair test" for a matched figure, or "as packed".
    """
    packings = result["packings"]
    axis = _choose_axis(estimates)
    series: dict[str, list[_Point]] = {}
    for packing, estimate in zip(packings, estimates, strict=True):
        point = _Point(
            low=axis.locate(estimate["low"]),
            mean=axis.locate(estimate["mean"]),
            high=axis.locate(estimate["high"]),
            value=round(estimate["mean"], 3) + 0.0,  # This is never shown as "-0.000".
        )
        series.setdefault(label_packing(packing, packings), []).append(point)
    unit = " in bits per token" if figure_name == "forecast" else ""
    return _Panel(
        title=f"{FIGURE_LABELS[figure_name].capitalize()}{unit} ({grouping})",
        ticks=axis.ticks,
        swept_values=list(dict.fromkeys(packing["swept"] for packing in packings)),
        series=series,
    )


def _choose_axis(estimates: list[Estimate]) -> _Axis:
    """Return an axis that covers 0 and all the intervals, with ticks at round numbers."""
    lowest = min(0, *(estimate["low"] for estimate in estimates))
    highest = max(0.01, *(estimate["high"] for estimate in estimates))
    extent = highest - lowest
    magnitude = 10.0 ** math.floor(math.log10(extent / _AXIS_STEPS))
    round_steps = [magnitude * factor for factor in (1, 2, 5, 10)]
    step = next(step for step in round_steps if step * _AXIS_STEPS >= extent)

    # An interval that reaches less than a fifth of a step below a tick gets no further tick.
    first_tick = math.floor(lowest / step + 0.2)
    last_tick = math.ceil(highest / step)
    axis = _Axis(low=min(lowest, first_tick * step), high=last_tick * step, ticks=[])
    for number in range(first_tick, last_tick + 1):
        value = number * step
        axis.ticks.append(_Tick(axis.locate(value), f"{value:g}"))
    return axis


def _explain_first_chunks(
    plan: Array, buffer: Buffer, chunk_size: int
) -> list[list[ExplainedSpan]]:
    """Return the explained spans of a plan's first chunks, which are a random sample of them all."""
    shown_count = count_chunks_to_show(chunk_size)
    # The chunks after those that are shown serve as a background for weighing terms.
    plan = plan[plan["chunk"] < max(BACKGROUND_TOKENS // chunk_size, shown_count)]
    spans_by_chunk = []
    for first, stop in pairwise(find_chunk_starts(plan)[: shown_count + 1]):
        spans_by_chunk.append(_convert_to_spans(plan[first:stop], buffer))
    fragments = buffer.fragments(plan["doc"], plan["start"], plan["length"])
    return explain_spans(spans_by_chunk, fragments)


def _convert_to_spans(plan: Array, buffer: Buffer) -> list[Span]:
    """Return a plan's rows as dicts, each with its document's id and its number in the input."""
    spans = []
    for values in plan.tolist():
        span = dict(zip(plan.dtype.names or (), values, strict=True))
        buffer_row = span["doc"]
        span["id"] = buffer.metadata[ID_FIELD_NAME][buffer_row]
        span["doc"] = buffer.docs[buffer_row]
        spans.append(cast(Span, span))
    return spans
