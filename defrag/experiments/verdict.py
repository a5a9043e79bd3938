"""This module draws the conclusions of a comparison: the ranks, one winner, and the evidence in words.

A retriever with a lenient threshold makes more and larger groups, which flatters its figures "as
packed". So ranks come from the "matched" figures. For those, each configuration is planned again
without its threshold, and the same number of its best-scoring pairs of documents count as groups.

The figures are "link mates" and "topic mates", the shares of documents that can attend to one that
they link to or share a topic with, and the "forecast", the bits per token that a cache language
model saves. Users read them as the linked rate, the same-topic rate and the predicted gain. Whether
related packing pays at all is decided by a pretrained model's context gain, or without a model by
the forecast. The verdict speaks only of the default attention mode, and quotes only figures that
the main table of `text.py` shows too.
"""

from collections.abc import Mapping
from typing import NamedTuple

from defrag.documents.buffer import Buffer
from defrag.experiments.configurations import BASELINES, BUFFER_OPTIONS, Sweep, format_pack_flags
from defrag.experiments.results import (
    FIGURE_LABELS,
    ComparedPacking,
    Comparison,
    ContextGainRow,
    Estimate,
    Relatedness,
    format_mean,
)
from defrag.folder.report import describe_short_contexts
from defrag.plan.planner import Packer
from defrag.settings import OPTIONS, Settings
from defrag.support.errors import format_flag

# A forecast counts as a gain only above so many bits a token. Groups in unrelated text earn less.
MIN_FORECAST_GAIN = 0.002
# This baseline wins when no configuration pays.
_FALLBACK_WINNER = "best-fit"

# These are the names of the two figures that can decide whether a configuration pays.
_CONTEXT_GAIN = "context gain"
_FORECAST = "forecast"
_UNITS = {_CONTEXT_GAIN: " nats per token", _FORECAST: " bits per token"}

_NOTE_ON_DISABLED_ROUTING = (
    "Buffers were filled at random, so that the table shows the effect of their size alone. "
    "By default, `pack` puts similar documents in one buffer, which gives more. Pass --routing "
    "similar to measure that."
)


class _BenefitTest(NamedTuple):
    """A configuration pays if the whole interval of the named figure lies above the minimum."""

    figure_name: str
    minimum: float


def rank_packings(packings: list[ComparedPacking]) -> str:
    """Fill in the "rank" of each packing, and return the name of the figure that gave the ranks.

    The baselines get no rank. Nor does a packing that was given the links, as it would judge itself.
    """
    figure_name = next(iter(get_matched_figures(packings[0])))
    ranked = [
        packing
        for packing in packings
        if packing["name"] not in BASELINES and not packing["given_the_links"]
    ]
    means = [get_matched_figures(packing)[figure_name]["mean"] for packing in ranked]
    for packing, mean in zip(ranked, means, strict=True):
        better_means = [other_mean for other_mean in means if other_mean > mean]
        packing["rank"] = 1 + len(better_means)
    return figure_name


def add_verdict(
    result: Comparison, configurations: Mapping[str, Settings], sweep: Sweep, buffer: Buffer
) -> None:
    """Fill in the "winner" and the "verdict" of one round. The last line has the flags to pack with."""
    winner, lines = choose_winner(result)
    settings = configurations[winner]
    router = Packer(settings).router

    threshold = _suggest_threshold(_find_packing(result, winner), result["default_attention"])
    if threshold:
        lines.insert(
            1,
            "Its own threshold would lose much of its gain, so the flags below set --threshold to the "
            "score of the weakest pair that the table measured.",
        )
        settings = settings.with_options(threshold=threshold)

    buffer_count = _count_buffers(settings, buffer)
    if sweep.option in BUFFER_OPTIONS:
        # A limit that gives the sample no fewer buffers than the default can only cost relatedness,
        # even if it held the whole sample and so looked as good as any.
        unlimited = settings.with_options(**{sweep.option: OPTIONS[sweep.option].default})
        if unlimited != settings and _count_buffers(unlimited, buffer) <= buffer_count:
            settings = unlimited
            lines.insert(
                1,
                f"The flags leave out {format_flag(sweep.option)}, because the default gives these "
                "documents buffers that are at least as large.",
            )
    if sweep.disables_routing:
        # Routing was off only for the measurement, so the flags must not switch it off.
        settings = settings.with_options(routing=OPTIONS["routing"].default)
    elif buffer_count > 1 and router.by_topic:
        lines.insert(
            1,
            f"The sample was divided into {buffer_count:,} buffers by similarity, which does part of "
            "the work. Pass --routing random to see what a buffer of this size gives alone.",
        )
    result["winner"] = winner
    result["verdict"] = [*lines, f"Pack with: {format_pack_flags(settings, result['tokenizer'])}"]


def _count_buffers(settings: Settings, documents: Buffer) -> int:
    """Return the number of buffers into which these settings divide the documents."""
    router = Packer(settings).router
    return router.count_buffers(router.estimate_costs(documents.lengths).sum(), len(documents))


def choose_winner(result: Comparison) -> tuple[str, list[str]]:
    """Return the name of the packing to use, and the sentences that give the reasons and caveats."""
    if result["context_gain"]:
        test = _BenefitTest(_CONTEXT_GAIN, 0.0)
    else:
        test = _BenefitTest(_FORECAST, MIN_FORECAST_GAIN)
    candidates = _list_candidates(result)
    beneficial = [
        packing for packing in candidates if _beats_documents_alone(result, packing, test)
    ]
    if beneficial:
        winner, lines = _choose_among_beneficial(result, beneficial, test)
    else:
        winner = _FALLBACK_WINNER
        lines = _explain_why_none_pays(result, candidates, test)

    lines += _list_caveats(result, _find_packing(result, winner))
    if beneficial and not result["context_gain"]:
        lines.append(
            "Treat the predicted gain with care, because text that is merely repeated raises it too. "
            "Pass --model to measure the gain with a real language model."
        )
    lines.append("None of this replaces a training run, which `defrag trial` can do.")
    return winner, lines


def merge_rounds(sweep: Sweep, results: list[Comparison]) -> tuple[int, Comparison]:
    """Return the number of the round whose winner is best, and one result for the whole sweep.

    That result is the best round's, with the packings of all rounds, each marked with its value.
    """
    if sweep.option is None:
        return 0, results[0]
    all_packings = []
    merits = []
    winners = []
    for value, result in zip(sweep.values, results, strict=True):
        for packing in result["packings"]:
            packing["swept"] = value
            all_packings.append(packing)
        winner = _find_packing(result, result["winner"])
        ranking_figure = get_matched_figures(winner)[result["ranked_by"]]
        # Values that leave the matched figure unchanged are told apart by the forecast as packed.
        forecast = winner["attention"][result["default_attention"]]["forecast"]
        merits.append((ranking_figure["mean"], forecast["mean"]))
        winners.append(f"{winner['name']} at {value}")

    best = merits.index(max(merits))
    headline, *other_lines = results[best]["verdict"]
    flag = format_flag(sweep.option)
    label = FIGURE_LABELS[results[best]["ranked_by"]]
    lines = [
        f"{headline} That is with {flag} {sweep.values[best]}.",
        f"For each value of {flag}, the winners are {', '.join(winners)}. The one with the highest "
        f"{label} was chosen.",
    ]
    if any(result["winner"] == _FALLBACK_WINNER for result in results):
        lines.append(
            f"Where {_FALLBACK_WINNER} wins, no other configuration passed the test of a clear gain "
            "over reading each document alone."
        )
    if sum(ranking_mean == merits[best][0] for ranking_mean, _ in merits) > 1:
        lines[1] += (
            " A tie was settled by the predicted gain in the real groups, which --details shows."
        )
    if results[best]["context_gain"]:
        # Only this round's context gains are kept, so the table cannot have a column for them.
        lines.append(f"With {flag} {sweep.values[best]}, {_list_context_gains(results[best])}")
    if sweep.disables_routing:
        lines.append(_NOTE_ON_DISABLED_ROUTING)
    lines += other_lines
    return best, results[best] | {"sweep": sweep.option, "packings": all_packings, "verdict": lines}


def _list_context_gains(result: Comparison) -> str:
    """Return the end of a sentence that gives each configuration's context gain."""
    gains = []
    for packing in result["packings"]:
        model_row = find_model_row(result, packing)
        if model_row:
            gains.append(f"{packing['name']} {format_mean(model_row['over_alone'])}")
    return f"the model's context gains in nats per token are: {', '.join(gains)}."


def get_ranking_figures(raw: Relatedness, net: Relatedness) -> dict[str, Estimate]:
    """Return the measured figures that can rank packings, by name, with the most telling first.

    Link and topic figures are taken `net` of chance. The forecast is taken `raw`, because unrelated
    documents add nothing to it, and because its net would hide the cost of cutting documents.
    """
    figures = {}
    if net["link_mates"]:
        figures["link mates"] = net["link_mates"]
    if net["topic_mates"]:
        figures["topic mates"] = net["topic_mates"]
    figures[_FORECAST] = raw["forecast"]
    return figures


def get_matched_figures(packing: ComparedPacking) -> dict[str, Estimate]:
    """Return a packing's ranking figures with its best pairs as groups, the most telling first."""
    return get_ranking_figures(packing["matched"], packing["matched"]["net"])


def _find_packing(result: Comparison, name: str) -> ComparedPacking:
    return next(packing for packing in result["packings"] if packing["name"] == name)


def find_model_row(result: Comparison, packing: ComparedPacking) -> ContextGainRow | None:
    """Return the model's figures for this packing under the default attention, if it has any."""
    if not result["context_gain"]:
        return None
    for row in result["context_gain"]["rows"]:
        if row["name"] == packing["name"] and row["attention"] == result["default_attention"]:
            return row
    return None


def _collect_evidence(result: Comparison, packing: ComparedPacking) -> dict[str, Estimate]:
    """Return the figures that a packing is judged by, under their names.

    The first one decides the winner. It is the pretrained model's context gain if a model was run,
    and otherwise the first of the matched figures.
    """
    evidence = {}
    model_row = find_model_row(result, packing)
    if model_row:
        evidence[_CONTEXT_GAIN] = model_row["over_alone"]
    return evidence | get_matched_figures(packing)


def _list_candidates(result: Comparison) -> list[ComparedPacking]:
    """Return the packings that may beat the baselines.

    One that was given the links it is scored on takes part only if a model judges, or if there are
    no others.
    """
    candidates = [packing for packing in result["packings"] if packing["name"] not in BASELINES]
    without_links = [packing for packing in candidates if not packing["given_the_links"]]
    if result["context_gain"] or not without_links:
        return candidates
    return without_links


def _beats_documents_alone(
    result: Comparison, packing: ComparedPacking, test: _BenefitTest
) -> bool:
    """Return whether a packing is clearly better than showing each document alone."""
    mode = result["default_attention"]
    gain = _collect_evidence(result, packing).get(test.figure_name)
    if gain is None or mode == "document":
        return False
    if test.figure_name == _FORECAST and packing["by_chance"]:
        # Even in unrelated text the best pairs share a word. Groups that passed a calibrated
        # threshold are the better test.
        gain = packing["attention"][mode]["forecast"]
    return gain["low"] > test.minimum


def _choose_among_beneficial(
    result: Comparison, beneficial: list[ComparedPacking], test: _BenefitTest
) -> tuple[str, list[str]]:
    """Return the name of the best packing by the most telling figure, and sentences about its lead."""
    figure_name = next(iter(_collect_evidence(result, beneficial[0])))
    figures = {
        packing["name"]: _collect_evidence(result, packing)[figure_name] for packing in beneficial
    }
    winner, *runners_up = sorted(figures, key=lambda name: -figures[name]["mean"])
    winning_packing = _find_packing(result, winner)

    label = FIGURE_LABELS[figure_name]
    value = format_mean(figures[winner]) + _UNITS.get(figure_name, "")
    lines = [f"The best configuration is {winner}. Its {label} is {value}."]
    if len(result["packings"]) == len(BASELINES) + 1 and not result["context_gain"]:
        lines = [f"The best configuration is {winner}, because it has a clear predicted gain."]
    close_rivals = [name for name in runners_up if figures[name]["high"] >= figures[winner]["low"]]
    if close_rivals:
        lines.append(
            f"It is not clearly ahead of {' and '.join(close_rivals)}, because their 95% intervals "
            "overlap."
        )
    model_row = find_model_row(result, winning_packing)
    if model_row and model_row["over_random"]["low"] <= 0:
        lines.append("By the model's loss, it is not clearly ahead of random with chunk attention.")
    lines += _explain_passed_over(result, winning_packing, beneficial, test)
    return winner, lines


def _explain_passed_over(
    result: Comparison,
    winner: ComparedPacking,
    beneficial: list[ComparedPacking],
    test: _BenefitTest,
) -> list[str]:
    """Return a sentence on each packing that did not win, although the table puts it ahead."""
    beneficial_names = {packing["name"] for packing in beneficial}
    figure_name, winning_figure = next(iter(_collect_evidence(result, winner).items()))
    lines = []
    for packing in _list_candidates(result):
        name = packing["name"]
        figure = _collect_evidence(result, packing).get(figure_name)
        if name not in beneficial_names and figure and figure["mean"] > winning_figure["mean"]:
            lines.append(
                f"{name} has a higher {FIGURE_LABELS[figure_name]}, but it cannot win, because its "
                f"{_describe_tested_figure([packing], test)} is not clearly above {test.minimum:g}. "
                "--details shows the intervals."
            )
        elif packing["rank"] == 1 and winner["rank"] != 1 and figure_name == _CONTEXT_GAIN:
            lines.append(f"{name} has rank 1, but with --model the context gain decides.")
    return lines


def _describe_tested_figure(packings: list[ComparedPacking], test: _BenefitTest) -> str:
    """Name the figure that decided whether these packings pay. See `_beats_documents_alone`."""
    label = FIGURE_LABELS[test.figure_name]
    if test.figure_name == _FORECAST and any(packing["by_chance"] for packing in packings):
        return f"{label} in the groups that `pack` would form"
    return label


def _explain_why_none_pays(
    result: Comparison, candidates: list[ComparedPacking], test: _BenefitTest
) -> list[str]:
    """Return the sentences of a verdict in which a baseline wins."""
    mode = result["default_attention"]
    if mode == "document":
        reason = "a fine-tuning example sees only itself by default"
    elif not candidates:
        reason = "no other configuration was measured"
    else:
        reason = (
            f"no {_describe_tested_figure(candidates, test)} is clearly above "
            f"{test.minimum:g}{_UNITS[test.figure_name]}"
        )
    lines = [f"No configuration beats the baselines, because {reason}. So use {_FALLBACK_WINNER}."]
    if mode == "document" or not candidates:
        return lines
    is_calibrated = any(packing["by_chance"] for packing in candidates)
    if test.figure_name == _FORECAST and is_calibrated and len(candidates) > 1:
        lines.append(
            "The table may show a higher gain, because the pair test takes the best matches, "
            "and those share some words even in unrelated text."
        )
    lines.append(
        "A gain is clear if its whole 95% interval is above the limit. --details shows them."
    )
    return lines


def _list_caveats(result: Comparison, winner: ComparedPacking) -> list[str]:
    """Return sentences on packings that were given the links, on short contexts, and on sampling."""
    lines = []
    packings = result["packings"]
    if any(packing["given_the_links"] and packing["name"] not in BASELINES for packing in packings):
        lines.append(
            "A configuration marked * was packed by the links that it is scored on, so its linked "
            "rate proves nothing, and it has no rank."
        )
    mode = result["default_attention"]
    lines += describe_short_contexts([winner["attention"][mode]], result["chunk_size"], mode)
    if result["sampled"]:
        lines.append(
            f"The sample has {result['documents']:,} of the {result['records']:,} records. A sample "
            "understates relatedness, because most of each document's neighbours are not in it."
        )
    return lines


def _suggest_threshold(packing: ComparedPacking, attention: str) -> float | None:
    """Return the matched threshold if the packing's own is fixed and clearly worse, or else None."""
    matched = packing["matched"]
    if packing["by_chance"] or not matched["threshold"]:
        return None
    forecast_as_packed = packing["attention"][attention]["forecast"]
    if forecast_as_packed["high"] < matched["forecast"]["low"]:
        return round(matched["threshold"], 3)
    return None
