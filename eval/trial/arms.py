"""An arm is `STRATEGY:ATTENTION`, then perhaps `,NAME=VALUE` for options of `pack` and for recipes.

ATTENTION is `chunk`, `group` or `document`; `A+B` draws one for each chunk, and `A>B` changes over
halfway. The recipes: `most=N` makes groups of at most N that are strangers to the rest of their
chunk, `closest=S` hides neighbours that score above S, and `reverse=1` turns each group round.
The first two also hide neighbours below chance from the planner, as `closest=1` alone does.
"""

import ast
import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from defrag.training import Collator
from retrievers import BM25Retriever

BASELINES = RANDOM, BY_DOCUMENT = ("random:chunk", "best-fit:document")
_CANDIDATES = 16


@dataclass(frozen=True)
class Recipe:
    """BM25's relatives, less those that a recipe leaves out."""

    most: int | None
    closest: float
    threshold = 0.0

    def index(self, fragments):
        inner = BM25Retriever().index(fragments)
        ids, scores = inner(np.arange(len(fragments)), _CANDIDATES, None)
        levels = (
            inner.chance()
            if hasattr(inner, "chance")
            else np.full(len(ids), BM25Retriever.usual_threshold)
        )
        scores = (
            scores * (scores > np.sqrt(levels[:, None] * levels[ids])) * (scores <= self.closest)
        )
        if self.most:
            group = _small_groups(ids, scores, self.most)
            scores *= group[:, None] == group[ids]
        return lambda queries, k, allowed: (ids[queries], scores[queries])


def _small_groups(ids, scores, most):
    """Each fragment's group, merged along the best edges first."""
    members = [[row] for row in range(len(ids))]
    for flat in np.argsort(-scores, axis=None, kind="stable")[: np.count_nonzero(scores)]:
        one, other = members[flat // ids.shape[1]], members[ids.flat[flat]]
        if one is not other and len(one) + len(other) <= most:
            one += other
            for row in other:
                members[row] = one
    return np.array([group[0] for group in members])


class Arm:
    def __init__(self, name: str) -> None:
        head, *pairs = name.split(",")
        strategy, _, attention = head.partition(":")
        self.options: dict[str, Any] = {"strategy": strategy}
        for key, _, value in (pair.partition("=") for pair in pairs):
            with contextlib.suppress(ValueError, SyntaxError):  # anything else is text
                value = ast.literal_eval(value)
            self.options[key] = value
        self._reverse = self.options.pop("reverse", False)
        if self.options.keys() & {"most", "closest"}:
            if "retriever" in self.options:
                raise ValueError("the recipes are for BM25")
            most, closest = self.options.pop("most", None), self.options.pop("closest", 1)
            self.options["retriever"] = Recipe(most, closest)
        if not attention:
            raise ValueError("name its attention, as in related:group")
        self._phases = [
            [Collator(attention=mode) for mode in phase.split("+")]
            for phase in attention.split(">")
        ]

    def collate(
        self, samples, progress: float, rng: np.random.Generator
    ) -> dict[str, torch.Tensor]:
        choices = self._phases[int(progress * len(self._phases))]
        samples = map(_reversed, samples) if self._reverse else samples
        rows = [choices[rng.integers(len(choices))]([sample]) for sample in samples]
        return {
            k: torch.cat([row[k] for row in rows]) for k in ("input_ids", "position_ids", "labels")
        }


def _reversed(sample):
    lengths, groups = sample["fragment_lens"], sample["fragment_groups"]
    *parts, padding = sample["input_ids"].split([*lengths, len(sample["input_ids"]) - sum(lengths)])
    order = sorted(range(len(lengths)), key=lambda i: (groups[i], -i))
    tokens = torch.cat([*(parts[i] for i in order), padding])
    return {**sample, "input_ids": tokens, "fragment_lens": [lengths[i] for i in order]}
