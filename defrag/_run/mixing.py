"""Draw the documents of a budget or a mix, across all blocks.

Lots are parted into ranges, each small enough for one task, and a set's members have one lot. Held-out
documents are drawn by the same limits, so that both sides have the same mix.
"""

from typing import NamedTuple, cast

import numpy as np

from retrievers._shared import values

from .._documents.fates import Fate
from .._documents.fields import SOURCE, TIE, Field
from .._documents.shares import BY_INPUT, Drawn, Shares
from .._support.arrays import Array, changes, mix
from .._support.files import load_array, save_array
from .._tokenize.store import Store
from .deduping import copies_in
from .job import Job
from .._support.workers import Workers

_MARK = [("doc", "i8"), ("lot", "u8"), ("tokens", "i8"), ("label", "i4"), ("trains", "?")]
_DOCUMENTS_PER_PART, _NAMED = 1 << 21, 8
#: In place of a number of passes.
NO_SHARE = -1


class _Units(NamedTuple):
    """The documents and sets of one range of lots, by their lots."""

    docs: Array
    unit_of: Array
    classes: Array
    #: Each one's on the side that the budget is for.
    tokens: Array


def draw(job: Job, shares: Shares, records: int, workers: Workers) -> list[Drawn]:
    """Save how often each document is placed."""
    seen = workers.over_blocks("drawing lots", _mark, job, len(job.store().index))
    parts = [(job, part, _parts(records)) for part in range(_parts(records))]
    in_parts = np.array(workers.run("weighing", _weigh, parts))
    available = in_parts.sum(axis=0)
    passes, rest = np.divmod(shares.wanted(available, sorted(set(seen))[:_NAMED]), available)
    rests = rest - (np.cumsum(in_parts, axis=0) - in_parts)
    tasks = [(*part, passes, own) for part, own in zip(parts, rests, strict=True)]
    drawn = np.sum(workers.run("drawing", _draw, tasks), axis=0)
    own = zip(shares.shares, drawn.tolist(), available.tolist(), strict=True)
    return [Drawn(value=s.name, asked=s.share, tokens=got, available=had) for s, got, had in own]


def passes_in(job: Job, first: int, stop: int, records: int) -> Array:
    """After `draw`: the documents among these numbers that took part, and their passes."""
    parts = (load_array(job.buffers / f"drawn-{part}.npy") for part in range(_parts(records)))
    return np.hstack([own[:, slice(*own[0].searchsorted([first, stop]))] for own in parts])


def _parts(records: int) -> int:
    return 1 + records // _DOCUMENTS_PER_PART


def _mark(job: Job, positions: list[int]) -> list[str]:
    """Gives some of the values, for a message."""
    store, shares, seen = job.store(), cast(Shares, job.shares), set[str]()
    sets = [Field(TIE, name)] if (name := job.ties.get("keep_together")) else []
    blended = [SOURCE] if job.heritage.sources else []
    salt = mix(np.array([job.settings.options["seed"] % 2**64], np.uint64))
    for position in positions:
        fates, first = (
            np.array(load_array(job.screened_path(position))),
            store.index["first_doc"][position],
        )
        fates[copies_in(job, first, first + len(fates))[1] - first] = Fate.DUPLICATE
        rows = np.flatnonzero(fates <= Fate.HELD_OUT)
        buffer = store.buffer(first + rows, [*shares.fields, *sets, *blended])
        found = buffer.metadata.get(shares.mix or "", [None] * len(rows))
        if shares.mix == BY_INPUT:
            names = _input_names(job, store, position)[rows]
            sources = buffer.metadata.get(SOURCE.name, names)
            found = [source or own for source, own in zip(sources, names, strict=True)]
        keys = values.hashes(list(map(values.key, buffer.metadata[name]))) if name else 0 * rows
        marks = np.zeros(len(rows), _MARK)
        marks["doc"], marks["tokens"], marks["label"] = (
            buffer.docs,
            buffer.lengths,
            shares.labels(found),
        )
        marks["lot"] = mix(
            np.where(keys, keys.astype(np.uint64), buffer.docs.astype(np.uint64)) ^ salt
        )
        marks["trains"] = fates[rows] == job.heritage.is_validation
        save_array(job.buffers / f"lots-{position}.npy", marks)
        seen.update(
            f"{value!s:.60}" for value in found[:: len(rows) // 64 + 1] if value is not None
        )
    return sorted(seen)[:_NAMED]


def _input_names(job: Job, store: Store, position: int) -> Array:
    """Of a packed folder's documents, that folder's."""
    block = store.block(position)
    numbers = store.index["input"][position] + block.origins() * (not block.summary["is_repacked"])
    return np.array([job.recipe["inputs"][number]["name"] for number in numbers], object)


def _units(job: Job, part: int, parts: int) -> _Units:
    """A set has its first document's value, and the length of all."""
    every = (load_array(job.buffers / f"lots-{n}.npy") for n in range(len(job.store().index)))
    marks = np.concatenate([own[(own["lot"] >> 32) * parts >> 32 == part] for own in every])
    marks = marks[np.argsort(marks["lot"], kind="stable")]
    unit_of = np.cumsum(opens := changes(marks["lot"])) - 1
    lengths, tokens = (np.bincount(unit_of, marks["tokens"] * n) for n in (1, marks["trains"]))
    classes = cast(Shares, job.shares).classes(marks["label"][opens], lengths)
    return _Units(marks["doc"], unit_of, classes, tokens.astype(np.int64))


def _by_share(job: Job, units: _Units, tokens: Array) -> Array:
    count = len(cast(Shares, job.shares).shares)
    return np.bincount(units.classes + 1, tokens, count + 1)[1:].astype(np.int64)


def _weigh(job: Job, part: int, parts: int) -> Array:
    return _by_share(job, units := _units(job, part, parts), units.tokens)


def _draw(job: Job, part: int, parts: int, passes: Array, rests: Array) -> Array:
    """Each share has whole `passes`, and so many tokens more from this part on. Gives its tokens here."""
    units = _units(job, part, parts)
    times = np.full(len(units.classes), NO_SHARE)
    for number, (whole, rest) in enumerate(zip(passes, rests, strict=True)):
        tokens = units.tokens[own := units.classes == number]
        times[own] = whole + (np.cumsum(tokens) - tokens / 2 < rest)
    order = np.argsort(units.docs)
    save_array(
        job.buffers / f"drawn-{part}.npy",
        np.stack([units.docs, times[units.unit_of]])[:, order].copy(),
    )
    return _by_share(job, units, units.tokens * times)
