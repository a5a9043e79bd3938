"""This module draws the conclusions of a comparison: the ranks, one winner, and the evidence in words.

A retriever with a lenient threshold makes more and larger groups, which flatters its figures "as
packed". So ranks come from the "matched" figures. For those, each configuration is planned again
without its threshold, and the same number of its best-scoring pairs of documents count as groups.

The figures are "link mates" and "topic mates", the shares of documents that can attend to one that
they link to or share a topic with, and the "forecast", the bits per token that a cache language
model saves. Whether related packing pays at all is decided by a pretrained model's context gain,
or without a model by the forecast. The verdict speaks only of the default attention mode.
"""

from collections.abc import Mapping
from typing import NamedTuple

from defrag.documents.buffer import Buffer
from defrag.experiments.configurations import BASELINES, BUFFER_OPTIONS, Sweep, format_pack_flags
from defrag.experiments.results import (
    ComparedPacking,
    Comparison,
    ContextGainRow,
    Estimate,
    Relatedness,
)
from defrag.folder.report import describe_short_contexts
from defrag.plan.planner import Packer
from defrag.settings import OPTIONS, Settings
from defrag.support.errors import format_flag

# A forecast counts as a gain only above so many bits a token. Groups in unrelated text earn less.
_MIN_FORECAST_GAIN = 0.002
# This baseline wins when no configuration pays.
_FALLBACK_WINNER = "best-fit"

# These are the names of the two figures that can decide whether a configuration pays.
_CONTEXT_GAIN = "context gain"
_FORECAST = "forecast"
_UNITS = {
    _CONTEXT_GAIN: "nats a token over each document alone",
    _FORECAST: "bits a token over each document alone",
}

_NOTE_ON_DISABLED_ROUTING = (
    "Buffers were filled at random, so that each size shows what it gives alone. pack fills them by "
    "similarity, which gives more; --routing similar shows that."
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
        lines.insert(1, "Its own threshold wastes much of that, so the flags have the matched one.")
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
            f"Routing over the whole sample fills its {buffer_count:,} buffers, and does part of "
            "the work; --routing random shows what such a buffer gives alone.",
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
        test = _BenefitTest(_FORECAST, _MIN_FORECAST_GAIN)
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
        lines.append("The forecast also rewards repeated text; --model asks a real language model.")
    lines.append("None of this replaces a training run.")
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
    lines = [
        f"{headline} That is at {sweep.values[best]}.",
        f"By {format_flag(sweep.option)}, the winners are {', '.join(winners)}.",
    ]
    if sweep.disables_routing:
        lines.append(_NOTE_ON_DISABLED_ROUTING)
    lines += other_lines
    return best, results[best] | {"sweep": sweep.option, "packings": all_packings, "verdict": lines}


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


def _find_model_row(result: Comparison, packing: ComparedPacking) -> ContextGainRow | None:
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
    model_row = _find_model_row(result, packing)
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
    mode = result["default_attention"]
    figure_name = next(iter(_collect_evidence(result, beneficial[0])))
    figures = {
        packing["name"]: _collect_evidence(result, packing)[figure_name] for packing in beneficial
    }
    winner, *runners_up = sorted(figures, key=lambda name: -figures[name]["mean"])
    winning_packing = _find_packing(result, winner)

    lines = [
        f"With {mode} attention, the default, {winner} is best by {figure_name}.",
        _describe_evidence(result, winning_packing),
    ]
    close_rivals = [name for name in runners_up if figures[name]["high"] >= figures[winner]["low"]]
    if close_rivals:
        lines.append(f"It is not clearly ahead of {' and '.join(close_rivals)}.")
    model_row = _find_model_row(result, winning_packing)
    if model_row and model_row["over_random"]["low"] <= 0:
        lines.append(
            f"By {test.figure_name} it is not clearly ahead of random with chunk attention."
        )

    share_by_distance = winning_packing["attention"][mode]["gain_from_beyond"]
    if any(share_by_distance.values()):
        shares = ", ".join(
            f"{share:.0%} over {int(distance):,}" for distance, share in share_by_distance.items()
        )
        lines.append(f"Of its forecast gain, this much comes from far back: {shares} tokens.")
    return winner, lines


def _explain_why_none_pays(
    result: Comparison, candidates: list[ComparedPacking], test: _BenefitTest
) -> list[str]:
    """Return the sentences of a verdict in which a baseline wins."""
    mode = result["default_attention"]
    if mode == "document":
        reason = "an example sees only itself"
    else:
        reason = f"no {test.figure_name} over each document alone is clearly above {test.minimum:g}"
    lines = [
        f"With {mode} attention, the default, nothing beats the baselines: {reason}. "
        f"So {_FALLBACK_WINNER} will do."
    ]
    if test.figure_name == _CONTEXT_GAIN:
        lines += [_describe_evidence(result, packing) for packing in candidates]
    return lines


def _list_caveats(result: Comparison, winner: ComparedPacking) -> list[str]:
    """Return sentences on packings that were given the links, on short contexts, and on sampling."""
    lines = []
    for packing in result["packings"]:
        if packing["given_the_links"] and packing["name"] not in BASELINES:
            lines.append(
                f"* {packing['name']} was packed by the links that it is scored on, so its link "
                f"mates prove nothing more. {_describe_evidence(result, packing)}"
            )
    mode = result["default_attention"]
    lines += describe_short_contexts([winner["attention"][mode]], result["chunk_size"], mode)
    if result["sampled"]:
        lines.append(
            f"These are {result['documents']:,} of {result['records']:,} records. A sample "
            "understates relatedness, because most of each document's neighbours are not in it."
        )
    return lines


def _describe_evidence(result: Comparison, packing: ComparedPacking) -> str:
    """Return a sentence with each of a packing's figures, its interval and its unit."""
    parts = []
    for name, figure in _collect_evidence(result, packing).items():
        interval = f"[{figure['low']:.3f}, {figure['high']:.3f}]"
        unit = _UNITS.get(name, "net of chance")
        parts.append(f"{name} {figure['mean']:.3f} {interval} {unit}")
    return f"{packing['name']}, with 95% intervals: {'; '.join(parts)}."


def _suggest_threshold(packing: ComparedPacking, attention: str) -> float | None:
    """Return the matched threshold if the packing's own is fixed and clearly worse, or else None."""
    matched = packing["matched"]
    if packing["by_chance"] or not matched["threshold"]:
        return None
    forecast_as_packed = packing["attention"][attention]["forecast"]
    if forecast_as_packed["high"] < matched["forecast"]["low"]:
        return round(matched["threshold"], 3)
    return None
