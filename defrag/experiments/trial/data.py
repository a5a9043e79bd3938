"""The trial's own small corpus: a part of the user's, in a vocabulary that a small model can afford.

Held-out texts, in pairs of relatives, and the contexts in which each is scored.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from tokenizers import ByteLevelBPETokenizer

from defrag.documents.buffer import OWN_ID, Buffer
from defrag.documents.constraints import TIE_OPTIONS
from defrag.documents.sides import families
from defrag.options import Settings
from defrag.plan.planner import Packer
from defrag.run.kin import copies_in_memory
from defrag.support.arrays import Array, mix, offsets_of, random_stream, rows_by_value
from defrag.support.errors import DefragError
from defrag.tokenize.backends import Vocabulary
from retrievers import BM25Retriever, values

_LEARNED = _BATCH = 1 << 24  # tokens of the pool


def in_related_order(pool: Buffer, settings: Settings, scale: float, threads: int) -> Array:
    """The rows, by shuffled related chunks: in a plain sample, few would still have their relatives."""
    ties = {name: settings.options.get(name) for name in TIE_OPTIONS}
    plan = Packer(Settings.of(int(settings.chunk_size * scale), ties)).plan_all(pool, threads)
    return np.asarray(plan["doc"][plan["start"] + plan["length"] == plan["doc_length"]])


def openings(buffer: Buffer, longest: float) -> Buffer:
    return replace(buffer, lengths=buffer.lengths.clip(max=int(longest)), targets=None)


def first(buffer: Buffer, tokens: float) -> Buffer:
    """The documents that start within so many tokens."""
    return buffer.take(np.flatnonzero(offsets_of(buffer.lengths)[:-1] < tokens))


def retokenized(training: Buffer, held: Buffer, vocabulary: int) -> Iterator[Buffer]:
    """Both, with a BPE of that size, which is learned from the first. Its last id is EOS."""
    tokenizer, texts = ByteLevelBPETokenizer(), _texts(first(training, _LEARNED))
    tokenizer.train_from_iterator(texts, vocabulary - 1, show_progress=False)
    pieces = Vocabulary.parse(tokenizer.to_str()).pieces
    pieces += (b"",) * (vocabulary - len(pieces))
    for buffer in (training, held):
        documents = []
        for _, rows in rows_by_value(offsets_of(buffer.lengths)[:-1] // _BATCH):
            encoded = tokenizer.encode_batch(_texts(buffer.take(rows)))
            documents += [np.array([*own.ids, vocabulary - 1], np.uint16) for own in encoded]
        lengths = np.array(list(map(len, documents)))
        places = {"array_of": 0 * lengths, "starts": offsets_of(lengths)[:-1], "lengths": lengths}
        yield replace(buffer, arrays=[np.concatenate(documents)], pieces=pieces, **places)


def _texts(buffer: Buffer) -> list[str]:
    return list(map(buffer.whole().text, range(len(buffer))))


# An arm may never have seen a text start at position 0, or never one after an EOS. So "alone" is
# scored in both ways, and the better one counts.
AFTER_EOS = "after an EOS"
CONTEXTS = ("alone", "relative", "stranger", "among strangers", "far relative", "own end")
_MOST_PAIRS, _FEWEST_PAIRS, _SHARE = 300, 3, 0.03  # of the documents
_SHORTEST, _CANDIDATES = 12, 8
_PASSAGE, _AT_A_TIME = 32, 1 << 22  # tokens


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

    def probes(self, held: Buffer, training: Buffer, size: int) -> list[Probe]:
        """`held` has the pairs' documents, in order. Other pairs supply the strangers."""
        texts, eos = _own_passages(held, training), len(held.pieces or ()) - 1
        is_kept = np.reshape([len(own) for own in texts], (-1, 2)).min(axis=1) > _SHORTEST // 2
        if is_kept.sum() < 2:
            raise DefragError("too little is left of the held-out texts without their boilerplate")
        found, rng, pairs = [], random_stream(0, "contexts"), np.arange(len(texts)) // 2
        for number, pair in enumerate(np.flatnonzero(is_kept).tolist()):
            is_other = is_kept[pairs] & (pairs != pair)
            related = [row for own in self.rows[pair].tolist() for row in self._relatives(own)]
            is_stranger = is_other & ~np.isin(self.rows.ravel(), related)
            strangers = [
                texts[i] for i in np.flatnonzero(is_stranger if is_stranger.any() else is_other)
            ]
            for text in (2 * pair, 2 * pair + 1):
                contexts = _contexts(texts[text], texts[text ^ 1], strangers, eos, size, rng)
                found += [Probe(name, number, before, scored) for name, before, scored in contexts]
        return found


def _own_passages(held: Buffer, training: Buffer) -> list[Array]:
    """Each text without the passages that are also trained on, such as a licence, and without EOS,
    whose place in a text that was cut would follow from its position."""
    whole = held.whole()
    passages, copied = _passages(whole.tokens), []
    distinct, tokens = np.unique(passages), training.whole().tokens
    for first in range(0, len(tokens), _AT_A_TIME):
        own = _passages(tokens[first : first + _AT_A_TIME + _PASSAGE - 1])
        copied.append(own[distinct.take(distinct.searchsorted(own), mode="clip") == own])
    is_own = np.convolve(np.isin(passages, np.concatenate(copied)), np.ones(_PASSAGE)) == 0
    ends = pairwise(whole.offsets.tolist())
    return [whole.tokens[a : b - 1][is_own[a : b - 1]] for a, b in ends]


def _passages(tokens: Array) -> Array:
    """A hash of each run of _PASSAGE tokens, by doubling."""
    hashes, length = mix(tokens), 1
    while length < _PASSAGE:
        hashes, length = mix(hashes[:-length]) + hashes[length:], 2 * length
    return hashes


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
    whole: Array, relative: Array, strangers: list[Array], eos_id: int, size: int, rng: Generator
) -> Iterator[tuple[str, Array, Array]]:
    """No text is longer than a quarter of a chunk, so that every context fits one."""
    eos, most = np.array([eos_id]), size // 4

    def ended(own: Array, length: int = most) -> Array:
        return np.append(own[: length - 1], eos)

    def filler(length: int) -> Array:
        found = eos[:0]
        while len(found) < length:
            found = np.append(found, ended(strangers[rng.integers(len(strangers))]))
        return ended(found, length)

    def far_back(first: Array, scored: Array) -> Array:
        return np.append(first, filler(size - len(first) - len(scored)))

    near, own, half = ended(relative), whole[:most], min(len(whole) // 2, most)
    among = [near, filler(len(near)), filler(len(near))]
    yield "alone", eos[:0], own
    yield AFTER_EOS, eos, own
    yield "relative", near, own
    yield "stranger", filler(len(near)), own  # as long, so that positions play no part
    yield "among strangers", np.concatenate([among[i] for i in rng.permutation(3)]), own
    yield "far relative", far_back(near, own), own
    end = whole[half:][-most:]
    yield "own end", far_back(ended(whole[:half]), end), end
