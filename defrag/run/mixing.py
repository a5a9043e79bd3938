"""Draw the documents of a budget or a mix, across all blocks.

Lots are parted into ranges, each small enough for one task, and a set's members have one lot. Held-out
documents are drawn by the same limits, so that both sides have the same mix.
"""

from typing import NamedTuple, cast

import numpy as np

from defrag.documents.buffer import SOURCE, TIE, Field
from defrag.documents.store import Store
from defrag.documents.table import Fate
from defrag.folder.report import Drawn
from defrag.run.deduping import copies_in
from defrag.run.job import Job
from defrag.select.shares import BY_INPUT, Shares
from defrag.support.arrays import Array, arrow_to_records, changes, mix, records_to_arrow
from defrag.support.external_shuffle import Dealt, Pile, Piles, loads, piles
from defrag.support.files import load_array, save_array
from defrag.support.workers import Workers
from retrievers import values

_MARK = [("doc", "i8"), ("lot", "u8"), ("tokens", "i8"), ("label", "i4"), ("trains", "?")]
_DRAWN = [("doc", "i8"), ("passes", "i8")]
_BYTES_EACH = 64  # a mark, and its copy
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
    first_docs, parts = job.store().index["first_doc"], 1 + records // _DOCUMENTS_PER_PART
    runs = loads(np.diff(first_docs, append=records) * _BYTES_EACH, workers.count)
    with piles(job.shards / "lots", parts, workers) as by_lot:
        dealt, named = zip(
            *workers.run("drawing lots", _mark, [(job, by_lot, r) for r in runs]), strict=True
        )
        weighed = by_lot.each(workers, "weighing", _weigh, dealt, [(job, n) for n in range(parts)])
        in_parts, seen = np.array(list(weighed)), {name for own in named for name in own}
    available = in_parts.sum(axis=0)
    passes, rest = np.divmod(shares.wanted(available, sorted(seen)[:_NAMED]), available)
    rests = rest - (np.cumsum(in_parts, axis=0) - in_parts)
    with piles(job.shards / "draws", len(runs), workers) as by_doc:
        edges = first_docs[[run.start for run in runs]]
        tasks = [(job, part, passes, own, by_doc, edges) for part, own in enumerate(rests)]
        dealt, tokens = zip(*workers.run("drawing", _draw, tasks), strict=True)
        list(by_doc.each(workers, "drawing", _save_passes, dealt, [(job, run) for run in runs]))
    drawn = np.sum(tokens, axis=0)
    own = zip(shares.shares, drawn.tolist(), available.tolist(), strict=True)
    return [Drawn(value=s.name, asked=s.share, tokens=got, available=had) for s, got, had in own]


def passes_in(job: Job, position: int) -> Array:
    """After `draw`: those of a block's documents that took part, and their passes."""
    return load_array(job.buffers / f"drawn-{position}.npy")


def _mark(job: Job, by_lot: Piles, positions: range) -> tuple[list[Dealt], list[str]]:
    """Also gives some of the values, for a message."""
    store, shares, seen = job.store(), cast(Shares, job.shares), set[str]()
    sets = [Field(TIE, name)] if (name := job.ties.get("keep_together")) else []
    blended = [SOURCE] if job.heritage.sources else []
    salt = mix(np.array([job.settings.options["seed"] % 2**64], np.uint64))
    every = []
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
        every.append(marks)
        seen.update(
            f"{value!s:.60}" for value in found[:: len(rows) // 64 + 1] if value is not None
        )
    marks = np.concatenate(every)
    parts = ((marks["lot"] >> 32) * by_lot.count >> 32).astype(np.int64)
    return by_lot.deal(positions.start, records_to_arrow(marks), parts), sorted(seen)[:_NAMED]


def _input_names(job: Job, store: Store, position: int) -> Array:
    """Of a packed folder's documents, that folder's."""
    block = store.block(position)
    numbers = store.index["input"][position] + block.origins() * (not block.summary["is_repacked"])
    return np.array([job.recipe["inputs"][number]["name"] for number in numbers], object)


def _units(job: Job, marks: Array) -> _Units:
    """A set has its first document's value, and the length of all."""
    unit_of = np.cumsum(opens := changes(marks["lot"])) - 1
    lengths, tokens = (np.bincount(unit_of, marks["tokens"] * n) for n in (1, marks["trains"]))
    classes = cast(Shares, job.shares).classes(marks["label"][opens], lengths)
    return _Units(marks["doc"], unit_of, classes, tokens.astype(np.int64))


def _by_share(job: Job, units: _Units, tokens: Array) -> Array:
    count = len(cast(Shares, job.shares).shares)
    return np.bincount(units.classes + 1, tokens, count + 1)[1:].astype(np.int64)


def _weigh(job: Job, part: int, pile: Pile) -> Array:
    marks = arrow_to_records(pile.table(), _MARK)
    save_array(
        job.buffers / f"lots-{part}.npy", marks := marks[np.lexsort((marks["doc"], marks["lot"]))]
    )
    return _by_share(job, units := _units(job, marks), units.tokens)


def _draw(
    job: Job, part: int, passes: Array, rests: Array, by_doc: Piles, edges: Array
) -> tuple[list[Dealt], Array]:
    """Each share has whole `passes`, and so many tokens more from this part on. Gives its tokens here."""
    units = _units(job, load_array(job.buffers / f"lots-{part}.npy"))
    times = np.full(len(units.classes), NO_SHARE)
    for number, (whole, rest) in enumerate(zip(passes, rests, strict=True)):
        tokens = units.tokens[own := units.classes == number]
        times[own] = whole + (np.cumsum(tokens) - tokens / 2 < rest)
    drawn = np.empty(len(units.docs), _DRAWN)
    drawn["doc"], drawn["passes"] = units.docs, times[units.unit_of]
    dealt = by_doc.deal(part, records_to_arrow(drawn), edges.searchsorted(units.docs, "right") - 1)
    return dealt, _by_share(job, units, units.tokens * times)


def _save_passes(job: Job, positions: range, pile: Pile) -> None:
    drawn = arrow_to_records(pile.table(), _DRAWN)
    drawn, first_docs = drawn[np.argsort(drawn["doc"])], job.store().index["first_doc"]
    cuts = drawn["doc"].searchsorted(first_docs[positions.start + 1 : positions.stop])
    for position, own in zip(positions, np.split(drawn, cuts), strict=True):
        save_array(job.buffers / f"drawn-{position}.npy", np.stack([own["doc"], own["passes"]]))
