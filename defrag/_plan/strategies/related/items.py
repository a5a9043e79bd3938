"""What is put into chunks: fragments, or bundles of them that stay together."""

from dataclasses import dataclass, replace

import numpy as np

from ...._support.arrays import Array
from ...neighbours import Neighbours
from ...strategy import Relations
from .assign import assign, weigh
from .budget import Budget


@dataclass(frozen=True)
class Items:
    sizes: Array
    neighbours: Neighbours
    family: Array
    capacity: int
    budget: Budget
    rng: np.random.Generator

    @classmethod
    def of(cls, relations: Relations, budget: Budget) -> "Items":
        task, sizes = relations.task, relations.nodes["length"]
        found = relations.neighbours, relations.duplicates.family
        return cls(sizes, *found, task.chunk_size, budget, task.rng)

    def among(self, rows: Array) -> "Items":
        own = self.neighbours.among(rows)
        return replace(self, sizes=self.sizes[rows], neighbours=own, family=self.family[rows])

    def assigned(self, allowance: int | None = None, insist: bool = False) -> Array:
        """Each item's chunk, of `allowance` chunks; by default of as few as can hold them."""
        sizes, capacity = self.sizes, self.capacity
        if np.sort(sizes)[:2].sum() > capacity:
            return np.arange(len(sizes))
        edges = weigh(sizes, self.neighbours, self.family, capacity)
        allowance = -(-int(sizes.sum()) // capacity) if allowance is None else allowance
        return assign(sizes, edges, self.family, capacity, allowance, self.budget, self.rng, insist)
