"""The shape of a trial's result."""

from typing import Annotated, TypedDict

from .._evaluate.estimates import Estimate


class ArmResult(TypedDict):
    name: Annotated[str, "Its strategy, its attention, and whether the window grows."]
    losses: Annotated[dict[str, float], "Held-out nats a token, by context, and their 'mean'."]
    saved: Annotated[dict[str, Estimate], "Against the control: by document if alone, else random."]


class Trial(TypedDict):
    verdict: Annotated[list[str], "What it all means, and the flags and the collator to use."]
    winner: Annotated[str, "The arm with the lowest mean loss."]
    too_small: Annotated[bool, "Whether the run cannot tell the user's arms from the controls."]
    setup: Annotated[str, "What was trained, in words."]
    seeds: Annotated[int, "Those that every arm has finished."]
    arms: Annotated[list[ArmResult], "The controls, and then the user's."]
    plot: Annotated[str, "The path of an SVG file."]
