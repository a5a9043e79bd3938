"""A trial's intervals as a picture."""

from importlib import resources
from pathlib import Path

import jinja2

from .._support.files import atomic
from .held_out import CONTEXTS
from .results import ArmResult
from .verdict import BY_DOCUMENT, RANDOM


def write_plot(path: Path, arms: list[ArmResult]) -> None:
    panels = []
    for context in CONTEXTS:
        # A model masked by document is lost in any context, and would squeeze the others together.
        scaled = [a for a in arms if context == "alone" or ", document" not in a["name"]]
        ends = [abs(arm["saved"][context][end]) for arm in scaled for end in ("low", "high")]
        control = BY_DOCUMENT if context == "alone" else RANDOM
        panels.append({"context": context, "control": control, "reach": max(*ends, 0.001)})
    text = resources.files(__package__).joinpath("plot.svg").read_text("utf-8")
    template = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined)
    with atomic(path) as file:
        file.write(template.render(panels=panels, arms=arms).encode())
