"""Figures with their 95% intervals, over documents and over seeds."""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np

from .._support.arrays import Array

_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # at 95%, by degrees of freedom


class Estimate(TypedDict):
    mean: Annotated[float, "The figure."]
    low: Annotated[float, "The start of its 95% interval."]
    high: Annotated[float, "The end."]
    spread: NotRequired[Annotated[float, "With several seeds: the standard deviation over them."]]


def estimate(sums: Array, counts: Array | None = None) -> Estimate:
    """sums.sum() / counts.sum(), if the rows are independent documents. By default each counts 1."""
    counts = np.ones(len(sums)) if counts is None else counts
    mean = float(sums.sum() / counts.sum())
    half = float(1.96 * np.linalg.norm(sums - mean * counts) / counts.sum())
    return {"mean": mean, "low": mean - half, "high": mean + half}


def student(count: int) -> float:
    """What takes the place of 1.96 for the mean of so few."""
    return _STUDENT[count - 2] if count - 2 < len(_STUDENT) else 1.96 + 2.7 / (count - 1)


def over_seeds(runs: Sequence[Any]) -> Any:
    """The mean of results of one shape. Counts stay whole, and intervals widen by the seeds' luck."""
    first, *others = runs = [run for run in runs if run is not None] or [None]
    if not others or isinstance(first, str | bool):
        return first
    if not isinstance(first, dict):
        return round(np.mean(runs)) if isinstance(first, int) else float(np.mean(runs))
    found = {key: over_seeds([run.get(key) for run in runs]) for key in first}
    if found.keys() == {"mean", "low", "high"}:
        mean, spread = found["mean"], float(np.std([run["mean"] for run in runs], ddof=1))
        half = float(np.hypot(found["high"] - mean, student(len(runs)) * spread / len(runs) ** 0.5))
        found |= {"low": mean - half, "high": mean + half, "spread": spread}
    return found
