"""One option at several values, at each of which there is a comparison."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._options.options import CompareOptions
from .._options.settings import OPTIONS, Settings, refuse_unknown, typed
from .._support.errors import DefragError, flag_of
from .contenders import listed
from .results import Comparison
from .verdict import at_matched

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
