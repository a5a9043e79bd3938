"""Draw what each arm of a trial saves against its control, with the confidence intervals."""

from importlib import resources
from pathlib import Path

import jinja2

from defrag.experiments.trial.arms import Arms
from defrag.experiments.trial.held_out import CONTEXT_LABELS
from defrag.experiments.trial.verdict import ArmResult, get_control
from defrag.support.files import open_atomic


def write_plot(path: Path, arms: list[ArmResult], controls: Arms) -> None:
    """Write an SVG file with a panel for each context, which shows each arm's saving and interval."""
    panels = [
        {
            "context": context,
            "label": CONTEXT_LABELS[context],
            "control": get_control(controls, context).name,
            "axis_limit": _choose_axis_limit(arms, context),
        }
        for context in arms[0]["saved"]
    ]
    source = resources.files(__package__).joinpath("plot.svg").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    with open_atomic(path) as file:
        file.write(template.render(panels=panels, arms=arms).encode())


def _choose_axis_limit(arms: list[ArmResult], context: str) -> float:
    """Return how far a context's axis must reach, to either side of 0, to show the arms' intervals."""
    limit = 0.001
    for arm in arms:
        # A model that was masked by document does badly after any other text. Making room for it
        # would squeeze the other arms together.
        if context != "alone" and ", document" in arm["name"]:
            continue
        saving = arm["saved"][context]
        limit = max(limit, abs(saving["low"]), abs(saving["high"]))
    return limit
