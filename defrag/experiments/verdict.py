"""What a comparison means under the default attention: ranks, one winner, and the evidence on it.

Ranks are taken at the matched operating point, so no threshold bears on them. Whether related
packing pays at all is for a real model to say, or without one for the forecast.

One option at several values, at each of which there is a comparison.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from defrag.experiments.configurations import BASELINES, listed
from defrag.experiments.results import Comparison, Estimate, Gain, Packing, Related
from defrag.folder.context import short_context_notes
from defrag.options import OPTIONS, CompareOptions, Settings, refuse_unknown, typed
from defrag.support.errors import DefragError, flag_of

_CLEAR_GAIN = 0.002  # bits a token; chance groups in unrelated text earn less
_BY_MODEL, _FORECAST = "context gain", "forecast"
_ALONE = "a token over each document alone"
_UNITS = {_BY_MODEL: f" nats {_ALONE}", _FORECAST: f" bits {_ALONE}"}


def ranking_figures(found: Related, net: Related) -> dict[str, Estimate]:
    """The weightiest first. Strangers add nothing to the forecast, and its net would hide cuts."""
    mates = {"link mates": net["link_mates"], "topic mates": net["topic_mates"]}
    return {name: mate for name, mate in mates.items() if mate} | {_FORECAST: found["forecast"]}


def at_matched(packing: Packing) -> dict[str, Estimate]:
    return ranking_figures(packing["matched"], packing["matched"]["net"])


def rank(packings: list[Packing]) -> str:
    """Fill in the ranks, and name the figure. One that was given the links would judge itself."""
    by = next(iter(at_matched(packings[0])))
    ranked = [p for p in packings if p["name"] not in BASELINES and not p["given_the_links"]]
    for packing in ranked:
        own = at_matched(packing)[by]["mean"]
        packing["rank"] = 1 + sum(at_matched(other)[by]["mean"] > own for other in ranked)
    return by


def verdict(result: Comparison) -> tuple[str, list[str]]:
    """The winner's name, and the sentences."""
    mode, packings = result["default_attention"], {p["name"]: p for p in result["packings"]}
    evidence = {name: _evidence(result, p) for name, p in packings.items() if name not in BASELINES}
    given = [name for name in evidence if packings[name]["given_the_links"]]
    if not result["context_gain"] and len(given) < len(evidence):
        evidence = {name: found for name, found in evidence.items() if name not in given}
    judge, bar = (_BY_MODEL, 0.0) if result["context_gain"] else (_FORECAST, _CLEAR_GAIN)
    opening = f"With {mode} attention, the default,"
    judged = {name: found[judge] for name, found in evidence.items() if judge in found}
    for name in judged if judge == _FORECAST else ():
        # Even in unrelated text the best pairs share a word, so chance is the better test.
        if packings[name]["by_chance"]:
            judged[name] = packings[name]["attention"][mode]["forecast"]
    paying = [name for name, gain in judged.items() if gain["low"] > bar and mode != "document"]
    if paying:
        by = next(iter(evidence[paying[0]]))
        winner, *others = sorted(paying, key=lambda name: -evidence[name][by]["mean"])
        lines = [f"{opening} {winner} is best by {by}.", _figures(result, packings[winner])]
        if close := [n for n in others if evidence[n][by]["high"] >= evidence[winner][by]["low"]]:
            lines.append(f"It is not clearly ahead of {' and '.join(close)}.")
        if (row := _model_row(result, packings[winner])) and row["over_random"]["low"] <= 0:
            lines.append(f"By {judge} it is not clearly ahead of random with chunk attention.")
        lines += _reach(packings[winner], mode)
    else:
        winner = BASELINES[1]
        reason = f"no {judge} over each document alone is clearly above {bar:g}"
        reason = "an example sees only itself" if mode == "document" else reason
        lines = [f"{opening} nothing beats the baselines: {reason}. So {winner} will do."]
        lines += [_figures(result, packings[name]) for name in evidence if judge == _BY_MODEL]
    for name in given:
        caveat = "was packed by the links that it is scored on, so its link mates prove nothing"
        lines.append(f"* {name} {caveat} more. {_figures(result, packings[name])}")
    lines += short_context_notes([packings[winner]["attention"][mode]], result["chunk_size"], mode)
    if result["sampled"]:
        lines.append(
            f"These are {result['documents']:,} of {result['records']:,} records. A sample understates "
            "relatedness, because most of each document's neighbours are not in it."
        )
    if paying and not result["context_gain"]:
        lines.append("The forecast also rewards repeated text; --model asks a real language model.")
    return winner, [*lines, "None of this replaces a training run."]


def better_threshold(packing: Packing, mode: str) -> float | None:
    """The matched one, if the contender's own is fixed and clearly wastes what it finds."""
    own, matched = packing["attention"][mode]["forecast"], packing["matched"]
    is_wasteful = not packing["by_chance"] and own["high"] < matched["forecast"]["low"]
    return round(matched["threshold"], 3) if is_wasteful and matched["threshold"] else None


def _reach(packing: Packing, mode: str) -> list[str]:
    beyond = packing["attention"][mode]["gain_from_beyond"]
    shares = ", ".join(f"{share:.0%} over {int(distance):,}" for distance, share in beyond.items())
    line = f"Of its forecast gain, this much comes from far back: {shares} tokens."
    return [line] if any(beyond.values()) else []


def _model_row(result: Comparison, packing: Packing) -> Gain | None:
    rows = result["context_gain"]["rows"] if result["context_gain"] else []
    view = packing["name"], result["default_attention"]
    return next((row for row in rows if (row["name"], row["attention"]) == view), None)


def _evidence(result: Comparison, packing: Packing) -> dict[str, Estimate]:
    row = _model_row(result, packing)
    return ({_BY_MODEL: row["over_alone"]} if row else {}) | at_matched(packing)


def _figures(result: Comparison, packing: Packing) -> str:
    listed = "; ".join(
        "{} {mean:.3f} [{low:.3f}, {high:.3f}]".format(name, **found)
        + _UNITS.get(name, " net of chance")
        for name, found in _evidence(result, packing).items()
    )
    return f"{packing['name']}, with 95% intervals: {listed}."


_UNROUTED = (
    "Buffers were filled at random, so that each size shows what it gives alone. pack fills them by "
    "similarity, which gives more; --routing similar shows that."
)


class Sweep(NamedTuple):
    """Without an option, it has one round."""

    option: str | None
    values: list[str]
    bases: list[Settings]
    #: Whether routing was switched off, since it would do the work of a larger buffer.
    is_unrouted: bool

    @classmethod
    def of(
        cls,
        sweep: Mapping[str, Sequence[object]],
        given: Mapping[str, Any],
        entries: list[dict[str, Any]],
    ) -> "Sweep":
        """`given` are the shared options, and `entries` the contenders' own."""
        if not sweep:
            return cls(None, [], [_settings(given)], False)
        (spelled, values), *others = sweep.items()
        option = spelled.removeprefix("--").replace("-", "_")
        if others:
            raise DefragError("--sweep takes one option; a contender can carry others of its own")
        if option in ("seed", "strategy", "retriever"):
            raise DefragError(f"give several with --{option.replace('seed', 'seeds')}, not --sweep")
        refuse_unknown(option, {"chunk_size", *CompareOptions.__annotations__})
        default = OPTIONS[option].default if option in OPTIONS else None
        if given.get(option, default) != default or any(option in own for own in entries):
            raise DefragError(f"{flag_of(option)} is swept, so it cannot be given too")
        if not (values := list(dict.fromkeys(typed(option, value) for value in listed(values)))):
            raise DefragError(f"--sweep has no values for {flag_of(option)}")
        is_unrouted = option in ("buffer_size", "memory") and "routing" not in given
        shared = {**given, "routing": "random"} if is_unrouted else given
        bases = [_settings({**shared, option: value}) for value in values]
        return cls(option, list(map(str, values)), bases, is_unrouted)


def _settings(given: Mapping[str, Any]) -> Settings:
    if given["chunk_size"] is None:
        raise DefragError("give a --chunk-size, or sweep it")
    return Settings.of(given["chunk_size"], {k: v for k, v in given.items() if k != "chunk_size"})


def joined(sweep: Sweep, results: list[Comparison]) -> tuple[int, Comparison]:
    """The round whose winner is best, and its result with the packings of all rounds."""
    if sweep.option is None:
        return 0, results[0]
    merits, winners = [], []
    for value, result in zip(sweep.values, results, strict=True):
        for packing in result["packings"]:
            packing["swept"] = value
        (winner,) = (p for p in result["packings"] if p["name"] == result["winner"])
        own = winner["attention"][result["default_attention"]]["forecast"]
        merits.append((at_matched(winner)[result["ranked_by"]]["mean"], own["mean"]))
        winners.append(f"{winner['name']} at {value}")
    best = merits.index(max(merits))
    first, *others = results[best]["verdict"]
    lines = [f"By {flag_of(sweep.option)}, the winners are {', '.join(winners)}."]
    lines += [_UNROUTED] if sweep.is_unrouted else []
    return best, results[best] | {
        "sweep": sweep.option,
        "packings": [packing for result in results for packing in result["packings"]],
        "verdict": [f"{first} That is at {sweep.values[best]}.", *lines, *others],
    }
