"""Held-out texts, in pairs of relatives, and the contexts in which each is scored."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrievers import BM25Retriever
from retrievers._shared import values

from .._documents.buffer import OWN_ID, Buffer
from .._documents.sides import families
from .._run.kin import copies_in_memory
from .._support.arrays import Array, random_stream, rows_by_value
from .._support.errors import DefragError

# An arm may never have seen a text start at position 0, or never one after an EOS. So "alone" is
# scored in both ways, and the better one counts.
AFTER_EOS = "after an EOS"
CONTEXTS = ("alone", "relative", "stranger", "among strangers", "far relative", "own end")
_MOST_PAIRS, _FEWEST_PAIRS, _SHARE = 300, 3, 0.03  # of the documents
_SHORTEST, _CANDIDATES = 12, 8


class Probe(NamedTuple):
    context: str
    pair: int
    before: Array
    scored: Array


class Pairs:
    """Documents of the pool to hold out, each with a relative that is no copy of it."""

    def __init__(self, pool: Buffer, field: str | None, scale: float, threads: int) -> None:
        rng, found = random_stream(0, "held out"), list[tuple[int, int]]()
        self._family = family = families(copies_in_memory(pool, threads), np.arange(len(pool)))
        self._relatives = cache(_relatives(pool, field, threads))
        wanted = np.clip(_SHARE * len(pool), _FEWEST_PAIRS, _MOST_PAIRS)
        # A large family would take much of the training data with it.
        is_free = (pool.lengths > _SHORTEST * scale) & (
            np.bincount(family)[family] < len(pool) / 20
        )
        for row in rng.permutation(len(pool)).tolist():
            near = self._relatives(row) if is_free[row] and len(found) < wanted else []
            if others := [own for own in near if is_free[own] and family[own] != family[row]]:
                found.append((row, rng.choice(others) if field else others[0]))
                is_free &= ~np.isin(family, family[list(found[-1])])
        if len(found) < _FEWEST_PAIRS:
            by = f"by the field {field!r}" if field else "that is no copy"
            raise DefragError(f"too few of the {len(pool):,} documents have a relative {by}")
        self.rows = np.array(found)

    def keep(self, chunks: int) -> None:
        """As many as can be scored in the time of training on so many `chunks`.

        A pair has about nine chunks of contexts, and scoring is three times as fast as training.
        """
        self.rows = self.rows[: max(chunks // 3, _FEWEST_PAIRS)]

    def without_copies(self, rows: Array) -> Array:
        return np.asarray(rows[~np.isin(self._family[rows], self._family[self.rows])])

    def probes(self, texts: Buffer, size: int) -> list[Probe]:
        """`texts` are those of the pairs, in order. Other pairs supply the strangers."""
        found, rng = [], random_stream(0, "contexts")
        for number, (one, other) in enumerate(self.rows.tolist()):
            is_other = np.arange(len(texts)) // 2 != number
            is_stranger = is_other & ~np.isin(
                self.rows.ravel(), self._relatives(one) + self._relatives(other)
            )
            strangers = np.flatnonzero(is_stranger if is_stranger.any() else is_other)
            for text in (2 * number, 2 * number + 1):
                contexts = _contexts(texts, text, text ^ 1, strangers, size, rng)
                found += [Probe(name, number, before, scored) for name, before, scored in contexts]
        return found


def _relatives(corpus: Buffer, field: str | None, threads: int) -> Callable[[int], list[int]]:
    """Those that a row's field names by id; or else those with its value; or else BM25's nearest."""
    if not field:
        search = BM25Retriever().index(corpus.whole(threads))
        return lambda row: [o for o in search(np.array([row]), _CANDIDATES, None)[0][0] if o >= 0]
    sources, targets = values.link_pairs(corpus.metadata[field], corpus.metadata[OWN_ID])
    if len(sources):
        return lambda row: [*targets[sources == row], *sources[targets == row]]
    numbers = values.numbers(corpus.metadata[field])
    sets = dict(rows_by_value(numbers)) | {-1: numbers[:0]}
    return lambda row: sets[numbers[row]].tolist()


def _contexts(
    corpus: Buffer, text: int, relative: int, strangers: Array, size: int, rng: Generator
) -> Iterator[tuple[str, Array, Array]]:
    """No text is longer than a quarter of a chunk, so that every context fits one."""
    eos, most = np.array([len(corpus.pieces or ()) - 1]), size // 4

    def tokens(row: int) -> Array:
        """Without EOS, whose place in a text that was cut would follow from its position."""
        return corpus.arrays[0][corpus.starts[row] :][: corpus.lengths[row] - 1]

    def ended(own: Array, length: int = most) -> Array:
        return np.append(own[: length - 1], eos)

    def filler(length: int) -> Array:
        found = eos[:0]
        while len(found) < length:
            found = np.append(found, ended(tokens(rng.choice(strangers))))
        return ended(found, length)

    def far_back(first: Array, scored: Array) -> Array:
        return np.append(first, filler(size - len(first) - len(scored)))

    whole, near = tokens(text), ended(tokens(relative))
    own, half = whole[:most], min(len(whole) // 2, most)
    among = [near, filler(len(near)), filler(len(near))]
    yield "alone", eos[:0], own
    yield AFTER_EOS, eos, own
    yield "relative", near, own
    yield "stranger", filler(len(near)), own  # as long, so that positions play no part
    yield "among strangers", np.concatenate([among[i] for i in rng.permutation(3)]), own
    yield "far relative", far_back(near, own), own
    end = whole[half:][-most:]
    yield "own end", far_back(ended(whole[:half]), end), end
