"""What a comparison means under the default attention: one winner, and the evidence on it.

Whether related packing pays at all is for a real model to say, or without one for the cache model.
Among the packings that do, the model chooses, or else the corpus's labels, or else the cache model.
"""

from .._serve.context import short_context_notes
from .contenders import BASELINES
from .results import Comparison, Estimate, Gain, Packing

_CLEAR_GAIN = 0.01  # bits a token; chance groups in unrelated text earn a few thousandths
_BY_MODEL, _BY_CACHE = "context gain", "cache gain"
_ALONE = "a token over each document alone"
_UNITS = {_BY_MODEL: f" nats {_ALONE}", _BY_CACHE: f" bits {_ALONE}"}


def verdict(result: Comparison) -> tuple[str, list[str]]:
    """The winner's name, and the sentences."""
    mode, packings = result["default_attention"], {p["name"]: p for p in result["packings"]}
    evidence = {name: _evidence(result, p) for name, p in packings.items() if name not in BASELINES}
    given = [name for name in evidence if packings[name]["given_the_links"]]
    if not result["context_gain"] and len(given) < len(evidence):  # it would be its own judge
        evidence = {name: found for name, found in evidence.items() if name not in given}
    judge, bar = (_BY_MODEL, 0.0) if result["context_gain"] else (_BY_CACHE, _CLEAR_GAIN)
    opening = f"With {mode} attention, the default,"
    judged = {name: found[judge] for name, found in evidence.items() if judge in found}
    if paying := [name for name, gain in judged.items() if gain["low"] > bar]:
        by = next(iter(evidence[paying[0]]))
        winner, *others = sorted(paying, key=lambda name: -evidence[name][by]["mean"])
        lines = [f"{opening} {winner} is best by {by}.", _figures(result, packings[winner])]
        if close := [n for n in others if evidence[n][by]["high"] >= evidence[winner][by]["low"]]:
            lines.append(f"Its {by} is not clearly ahead of {' and '.join(close)}.")
        row, seen = _model_row(result, packings[winner]), packings[winner]["attention"][mode]
        if (row["over_random"] if row else seen["cache_gain"])["low"] <= 0:
            lines.append(f"By {judge} it is not clearly ahead of random with chunk attention.")
    else:
        winner = BASELINES[1]
        reason = f"no {judge} over each document alone is clearly above {bar:g}"
        reason = "an example sees only itself" if mode == "document" else reason
        lines = [f"{opening} nothing beats the baselines: {reason}. So {winner} will do."]
        lines += [_figures(result, packings[name]) for name in evidence if mode != "document"]
    for name in given:
        caveat = "was packed by the links that it is scored on, so its link mates prove nothing"
        lines.append(f"* {name} {caveat} more. {_figures(result, packings[name])}")
    lines += short_context_notes([packings[winner]["attention"][mode]], result["chunk_size"], mode)
    if result["sampled"]:
        lines.append(
            f"These are {result['documents']:,} of {result['records']:,} records. A sample understates "
            "relatedness, because most of each document's neighbours are not in it."
        )
    if not result["context_gain"]:
        lines.append("Cache gain also rewards repeated text; --model asks a real language model.")
    return winner, [*lines, "This is a forecast. It does not replace a training run."]


def _model_row(result: Comparison, packing: Packing) -> Gain | None:
    rows = result["context_gain"]["rows"] if result["context_gain"] else []
    view = packing["name"], result["default_attention"]
    return next((row for row in rows if (row["name"], row["attention"]) == view), None)


def _evidence(result: Comparison, packing: Packing) -> dict[str, Estimate]:
    """The weightiest first."""
    seen, row = packing["attention"][result["default_attention"]], _model_row(result, packing)
    found = {
        _BY_MODEL: row["over_alone"] if row else None,
        "link mates": seen["link_mates"],
        "topic mates": seen["topic_mates"],
        _BY_CACHE: seen["cache_gain_over_alone"],
    }
    return {name: estimate for name, estimate in found.items() if estimate}


def _figures(result: Comparison, packing: Packing) -> str:
    listed = "; ".join(
        "{} {mean:.3f} [{low:.3f}, {high:.3f}]".format(name, **found) + _UNITS.get(name, "")
        for name, found in _evidence(result, packing).items()
    )
    related = packing["attention"][result["default_attention"]]["related_context"]
    return (
        f"In {packing['name']}, {related:.1%} of tokens follow a relative, at a fill of "
        f"{packing['fill']:.1%} with {packing['needless_cuts']:,} needless cuts. With 95% intervals: {listed}."
    )
