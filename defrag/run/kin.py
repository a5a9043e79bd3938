"""Find the kin in a whole corpus: copies, near-duplicates, and documents that share a field's value.

Each comes as pairs of document numbers, just enough to connect those that belong together.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import TIE, Buffer, Field
from defrag.documents.sides import content_hashes, families
from defrag.documents.store import Block, Store
from defrag.folder.reader import StoredFolder
from defrag.plan.repetition import BANDS, BINS, Duplicates, likely_pairs
from defrag.read.packed import PackedSource, packed_source
from defrag.read.records import TOKENS
from defrag.run.inheriting import refuse_lost_sets
from defrag.support.arrays import (
    Array,
    arrow_to_records,
    changes,
    lists_to_arrow,
    mix,
    offsets_of,
    records_to_arrow,
    rows_by_value,
)
from defrag.support.external_shuffle import Dealt, Pile, Piles, piles
from defrag.support.files import load_array, save_array
from defrag.support.workers import Workers, start_workers
from defrag.tokenize.load import stored_tokenizer
from retrievers import values

_COMPARED = 1 << 17  # tokens; longer documents are judged by their sketches, to spare memory
_BATCH_PAIRS, _BATCH_TOKENS = 1 << 12, 1 << 22
_ROUNDS = 8  # each compares every document with the likeliest one that is not yet in its family
_DOCUMENTS_IN_A_PART, _BLOCKS_IN_A_RUN = 1 << 19, 16
_MARK = np.dtype([("doc", "i8"), ("hash", "u8"), ("sketch", "u1", BINS)])
_NO_PAIRS = np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class Search:
    #: Like `Job.store`.
    store: Callable[..., Store]
    eos_id: int
    #: Documents that share the value of one of these are a set.
    fields: Sequence[Field]
    scratch: Path
    #: To leave copies out: the documents of a block that are searched. Copies then have equal tokens,
    #: and not only equal letters, and no sketch is trusted.
    among: Callable[[Store, int], Array] | None = None

    def path(self, name: object) -> Path:
        return self.scratch / f"kin-{name}.npy"

    @property
    def parts(self) -> int:
        """Into which the documents are parted by a hash."""
        return 1 + int(self.store().index["first_doc"][-1]) // _DOCUMENTS_IN_A_PART


def find_kin(search: Search, workers: Workers, near: bool = True) -> tuple[Array, Array]:
    """The pairs of copies, with the `near` ones, and those of sets."""
    parts, blocks = search.parts, len(search.store().index)
    with piles(search.scratch / "hashes", parts * (1 + len(search.fields)), workers) as by_hash:
        runs = [(search, by_hash, run) for run in workers.runs_of(blocks, _BLOCKS_IN_A_RUN)]
        tasks = [(search, part if part < parts else None) for part in range(by_hash.count)]
        dealt = workers.run("sketching", _mark, runs)
        found = list(by_hash.each(workers, "finding copies", _equal, dealt, tasks))
    copies, sets = np.vstack(found[:parts]), found[parts:]
    if near:
        copies = np.vstack([copies, _near_duplicates(search, workers)])
    return copies, np.vstack([_NO_PAIRS, *sets])


def kin_in_folder(folder: StoredFolder, scratch: Path, workers: Workers) -> Array:
    """All pairs, numbered as a repack would. The documents are put together again in `scratch`."""
    refuse_lost_sets(folder, "pack the text again, with --validation")
    ties = [run.get("ties", run["settings"]) for run in folder.runs]
    names = {own.get(option) for own in ties for option in ("keep_together", "validation_by")}
    fields = [Field(TIE, own.name) for own in folder.fields if own.name in names]
    source = packed_source("", [folder], scratch / "pile", workers)
    tasks = [
        (replace(source, slices=[own]), fields, scratch / str(n))
        for n, own in enumerate(source.slices)
    ]
    counts, identity = workers.run("gathering", _gather, tasks), folder.layout["tokenizer"]
    store = partial(_store_in, scratch, offsets_of(counts)[:-1], partial(_pieces_of, folder))
    return np.vstack(find_kin(Search(store, identity["eos_id"], fields, scratch), workers))


def _gather(source: PackedSource, fields: list[Field], path: Path) -> int:
    (table,) = (read().records for read in source.blocks())
    columns = {own.column: table[own.name].cast(pa.large_string()) for own in fields}
    return _save(pa.table(columns | {"tokens": table[TOKENS], "id": table["id"]}), path)


@lru_cache(maxsize=1)
def _pieces_of(folder: StoredFolder) -> Sequence[bytes]:
    return stored_tokenizer(folder.location, folder.layout["tokenizer"]).vocabulary.pieces


def copies_in_memory(buffer: Buffer, threads: int) -> Array:
    """As pairs of its rows."""
    with tempfile.TemporaryDirectory() as name, start_workers(threads, progress=False) as workers:
        counts = []
        for number, (_, rows) in enumerate(
            rows_by_value(np.cumsum(buffer.lengths) // _BATCH_TOKENS)
        ):
            own = buffer.take(rows).whole()
            table = pa.table({"tokens": lists_to_arrow(own.tokens, own.offsets)})
            counts.append(_save(table, Path(name, str(number))))
        store = partial(_store_in, Path(name), offsets_of(counts)[:-1], lambda: buffer.pieces or ())
        return np.vstack(find_kin(Search(store, -1, [], Path(name)), workers))


def _save(table: Any, path: Path) -> int:
    Block(table, {"fitted_to": None}).save(path)  # type: ignore[typeddict-item]
    return len(table)


def _store_in(
    scratch: Path, first_docs: Array, pieces: Callable[[], Sequence[bytes]], prefetch: bool = False
) -> Store:
    index = first_docs.view([("first_doc", np.int64)])
    return Store(index, lambda position: Block.open(scratch / str(position), prefetch), pieces())


def contents_of(search: Search, position: int) -> tuple[Array, Array]:
    """After `find_kin`: a block's documents, and the hashes of their texts."""
    docs, hashes = load_array(search.path(position))
    return docs.view(np.int64), hashes


def _mark(search: Search, by_hash: Piles, positions: range) -> list[Dealt]:
    """Deal each document by its text's hash, and by that of each of its fields."""
    store, parts, found, targets = search.store(prefetch=True), search.parts, [], []
    for position in positions:
        docs = search.among(store, position) if search.among else store.filled([position])
        buffer = store.buffer(docs, search.fields)
        marks = np.zeros((1 + len(search.fields), len(buffer)), _MARK)
        if len(buffer):
            keys = (map(values.key, buffer.metadata[field.name]) for field in search.fields)
            own = buffer.digests() if search.among else content_hashes(buffer, search.eos_id)
            marks["hash"] = np.stack([own, *(values.hashes(list(one)) for one in keys)])
            marks["doc"], marks["sketch"][0] = buffer.docs, Duplicates(buffer.whole()).sketches
        save_array(
            search.path(position), np.stack([marks["doc"][0].astype(np.uint64), marks["hash"][0]])
        )
        key = np.arange(len(marks))[:, None]
        is_kept = (key == 0) | (marks["hash"] != 0)
        found.append(marks[is_kept])
        targets.append((key * parts + _part_of(marks["hash"], parts))[is_kept])
    return by_hash.deal(
        positions.start, records_to_arrow(np.concatenate(found)), np.concatenate(targets)
    )


def _part_of(keys: Array, parts: int) -> Array:
    return np.asarray(mix(keys) % np.uint64(parts), np.int64)


def _equal(search: Search, part_of_texts: int | None, pile: Pile) -> Array:
    """The pairs that have one hash. Of texts, each is also saved once, with its sketch."""
    marks = arrow_to_records(pile.table(), _MARK)
    marks = marks[np.lexsort((marks["doc"], marks["hash"]))]
    opens = changes(marks["hash"]) | (marks["hash"] == 0)
    if part_of_texts is not None:
        save_array(search.path(f"distinct-{part_of_texts}"), marks[opens])
    return np.stack([marks["doc"][opens][np.cumsum(opens) - 1][~opens], marks["doc"][~opens]], 1)


def _near_duplicates(search: Search, workers: Workers) -> Array:
    untried, found = likely_copies(search, workers), _NO_PAIRS
    for _ in range(_ROUNDS if len(untried) else 0):
        family = families(found, untried)
        if not len(untried := untried[family[:, 0] != family[:, 1]]):
            break
        is_next = changes(untried[:, 1])
        pairs, untried = untried[is_next], untried[~is_next]
        found = np.vstack([found, really_alike(search, pairs, workers)])
    return found


def likely_copies(search: Search, workers: Workers) -> Array:
    """After `find_kin`: pairs of an earlier and a later document, by the later, the likeliest first."""
    parts, found = search.parts, list[Array]()
    step = -(-4 * workers.count // parts)  # bands at a time: each is a copy of all sketches
    for bands in (range(BANDS)[first : first + step] for first in range(0, BANDS, step)):
        with piles(search.scratch / "bands", len(bands) * parts, workers) as by_band:
            dealers = [(search, by_band, bands, *own) for own in product(bands, range(parts))]
            tasks = [(band,) for band in bands for _ in range(parts)]
            dealt = workers.run("finding near-duplicates", _deal_band, dealers)
            found += by_band.each(workers, "finding near-duplicates", _in_band, dealt, tasks)
        found = [np.unique(np.vstack(found), axis=0)]
    return found[0][:, [2, 0]]


def _deal_band(search: Search, by_band: Piles, bands: range, band: int, part: int) -> list[Dealt]:
    marks, parts = load_array(search.path(f"distinct-{part}")), by_band.count // len(bands)
    keys = np.ascontiguousarray(marks["sketch"]).view(np.uint32)[:, band]
    targets = bands.index(band) * parts + _part_of(keys, parts)
    return by_band.deal(f"{band}-{part}", records_to_arrow(marks), targets)


def really_alike(search: Search, pairs: Array, workers: Workers) -> Array:
    batches = np.array_split(pairs, workers.count + len(pairs) // _BATCH_PAIRS)
    alike = workers.run("comparing", _alike, [(search, own) for own in batches if len(own)])
    return np.vstack([_NO_PAIRS, *alike])


def _in_band(band: int, pile: Pile) -> Array:
    """Rows of: the later document, the bins in which the sketches differ, the earlier document."""
    if not len(marks := arrow_to_records(pile.table(), _MARK)):
        return np.zeros((0, 3), np.int64)
    docs = marks["doc"][order := np.argsort(marks["doc"])]
    earlier, later, differences = likely_pairs(marks["sketch"][order], band).T
    return np.stack([docs[later], differences, docs[earlier]], 1)


def _alike(search: Search, pairs: Array) -> Array:
    docs, rows = np.unique(pairs, return_inverse=True)
    buffer, rows = search.store().buffer(docs), rows.reshape(pairs.shape)
    sizes = buffer.lengths[rows].sum(axis=1)
    is_long = sizes > (_BATCH_TOKENS if search.among else 2 * _COMPARED)
    is_alike, short = is_long & (search.among is None), np.flatnonzero(~is_long)
    for _, at in rows_by_value(np.cumsum(sizes[short]) // _BATCH_TOKENS):
        both = buffer.take(rows[short[at]].ravel())
        is_alike[short[at]] = Duplicates(both.whole()).copies(np.arange(0, len(both) + 1, 2))[1::2]
    return np.asarray(pairs[is_alike])
