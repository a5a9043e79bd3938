"""Find the kin in a whole corpus: copies, near-duplicates, and documents that share a field's value.

Each comes as pairs of document numbers, just enough to connect those that belong together.
"""

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from retrievers._shared import values

from .._documents.buffer import Buffer
from .._documents.fields import TIE, Field
from .._documents.sides import content_hashes, families
from .._folder.reader import StoredFolder
from .._plan.duplicates import BANDS, BINS, Duplicates, likely_pairs
from .._read.packed import packed_source
from .._read.rows import TOKENS
from .._support import arrow
from .._support.arrays import Array, changes, rows_by_value
from .._support.files import load_array, save_array, seal
from .._tokenize.load import stored_tokenizer
from .._tokenize.store import Block, Store
from .inheriting import refuse_lost_sets
from .._support.workers import Workers, start_workers, worker_count

_COMPARED = 1 << 17  # tokens; longer documents are judged by their sketches, to spare memory
_BATCH_PAIRS, _BATCH_TOKENS = 1 << 12, 1 << 22
_ROUNDS = 8  # each compares every document with the likeliest one that is not yet in its family
_NO_PAIRS = np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class Search:
    store: Callable[[], Store]
    eos_id: int
    #: Documents that share the value of one of these are a set.
    fields: Sequence[Field]
    scratch: Path
    #: To leave copies out: the documents of a block that are searched. Copies then have equal tokens,
    #: and not only equal letters, and no sketch is trusted.
    among: Callable[[Store, int], Array] | None = None

    def path(self, name: object) -> Path:
        return self.scratch / f"kin-{name}.npy"

    def sketches(self, count: int) -> Array:
        return np.asarray(np.memmap(self.scratch / "kin.bin", np.uint8, "r", shape=(count, BINS)))


def find_kin(search: Search, workers: Workers, near: bool = True) -> tuple[Array, Array]:
    """The pairs of copies, with the `near` ones, and those of sets."""
    workers.over_blocks("sketching", _mark, search, len(search.store().index))
    ((copies, *sets),) = workers.run("finding copies", _index, [(search,)])
    if near and len(load_array(search.path("distinct"))):
        copies = np.vstack([copies, _near_duplicates(search, workers)])
    return copies, np.vstack([_NO_PAIRS, *sets])


def kin_in_folder(folder: StoredFolder, beside: Path) -> Array:
    """All pairs, numbered as a repack would. The documents are put together again `beside` it."""
    refuse_lost_sets(folder, "pack the text again, with --validation")
    ties = [run.get("ties", run["settings"]) for run in folder.runs]
    names = {own.get(option) for own in ties for option in ("keep_together", "validation_by")}
    fields = [Field(TIE, own.name) for own in folder.fields if own.name in names]
    pieces = stored_tokenizer(folder.location, folder.layout["tokenizer"]).vocabulary.pieces

    def tables(scratch: Path) -> Iterator[Any]:
        for read in packed_source("", [folder], scratch / "pile").blocks():
            table = read().records
            columns = {own.column: table[own.name].cast(pa.large_string()) for own in fields}
            yield pa.table(columns | {"tokens": table[TOKENS], "id": table["id"]})

    eos_id = folder.layout["tokenizer"]["eos_id"]
    with tempfile.TemporaryDirectory(prefix=".defrag-", dir=beside) as name:
        return _kin_in(tables(Path(name)), pieces, eos_id, fields, Path(name), worker_count(None))


def copies_in_memory(buffer: Buffer, threads: int) -> Array:
    """As pairs of its rows."""
    batches = rows_by_value(np.cumsum(buffer.lengths) // _BATCH_TOKENS)
    parts = (buffer.take(rows).whole() for _, rows in batches)
    tables = (pa.table({"tokens": arrow.from_lists(own.tokens, own.offsets)}) for own in parts)
    with tempfile.TemporaryDirectory() as name:
        return _kin_in(tables, buffer.pieces or (), -1, [], Path(name), threads)


def _kin_in(
    tables: Iterable[Any],
    pieces: Sequence[bytes],
    eos_id: int,
    fields: list[Field],
    scratch: Path,
    threads: int,
) -> Array:
    counts = [0]
    for number, table in enumerate(tables):
        Block(table, {"fitted_to": None}).save(scratch / str(number))  # type: ignore[typeddict-item]
        counts.append(len(table))
    index = np.cumsum(counts[:-1]).view([("first_doc", np.int64)])
    store = Store(index, lambda position: Block.open(scratch / str(position)), pieces)
    with start_workers(threads) as workers:
        return np.vstack(find_kin(Search(lambda: store, eos_id, fields, scratch), workers))


def contents_of(search: Search, position: int) -> tuple[Array, Array]:
    """After `find_kin`: a block's documents, and the hashes of their texts."""
    marks = load_array(search.path(position))
    return marks["doc"], marks["keys"][:, 0]


def _mark(search: Search, positions: list[int]) -> list[None]:
    store = search.store()
    columns = [("doc", "i8"), ("keys", "u8", (1 + len(search.fields),)), ("sketch", "u1", BINS)]
    for position in positions:
        docs = search.among(store, position) if search.among else store.filled([position])
        buffer = store.buffer(docs, search.fields)
        marks = np.zeros(len(buffer), columns)
        if len(buffer):
            found = (map(values.key, buffer.metadata[field.name]) for field in search.fields)
            hashes = [values.hashes(list(keys)) for keys in found]
            own = buffer.digests() if search.among else content_hashes(buffer, search.eos_id)
            marks["keys"] = np.stack([own, *hashes], 1)
            marks["doc"], marks["sketch"] = buffer.docs, Duplicates(buffer.whole()).sketches
        save_array(search.path(position), marks)
    return []


def _index(search: Search) -> list[Array]:
    """The pairs that are equal in each key. Also joins the sketches, with each text once."""
    paths = list(map(search.path, range(len(search.store().index))))
    docs = np.concatenate([load_array(path)["doc"].copy() for path in paths])
    found = []
    for key in range(1 + len(search.fields)):
        hashes = np.concatenate([load_array(path)["keys"][:, key].copy() for path in paths])
        _, firsts, value = np.unique(hashes, return_index=True, return_inverse=True)
        first = docs[firsts[value]]
        is_later = (first != docs) & (hashes != 0)
        found.append(np.stack([first[is_later], docs[is_later]], 1))
    is_distinct = np.ones(docs.max(initial=0) + 1, bool)
    is_distinct[found[0][:, 1]] = False
    save_array(search.path("distinct"), docs[is_distinct[docs]])
    sketches = [own["sketch"][is_distinct[own["doc"]]] for own in map(load_array, paths)]
    seal(search.scratch / "kin.bin", *(own.ravel() for own in sketches))
    return found


def _near_duplicates(search: Search, workers: Workers) -> Array:
    untried, found = likely_copies(search, workers), _NO_PAIRS
    for _ in range(_ROUNDS):
        family = families(found, untried)
        if not len(untried := untried[family[:, 0] != family[:, 1]]):
            break
        is_next = changes(untried[:, 1])
        pairs, untried = untried[is_next], untried[~is_next]
        found = np.vstack([found, really_alike(search, pairs, workers)])
    return found


def likely_copies(search: Search, workers: Workers) -> Array:
    """After `find_kin`: pairs of an earlier and a later document, by the later, the likeliest first."""
    bands = workers.run("finding near-duplicates", _in_band, [(search, b) for b in range(BANDS)])
    return np.unique(np.vstack(bands), axis=0)[:, [2, 0]]


def really_alike(search: Search, pairs: Array, workers: Workers) -> Array:
    batches = np.array_split(pairs, workers.count + len(pairs) // _BATCH_PAIRS)
    alike = workers.run("comparing", _alike, [(search, own) for own in batches if len(own)])
    return np.vstack([_NO_PAIRS, *alike])


def _in_band(search: Search, band: int) -> Array:
    """Rows of: the later document, the bins in which the sketches differ, the earlier document."""
    docs = load_array(search.path("distinct"))
    earlier, later, differences = likely_pairs(search.sketches(len(docs)), band).T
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
