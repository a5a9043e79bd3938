"""A packed folder as an input: its documents, put together again from their spans.

The spans are first sorted by document into files of bounded size. A block is a slice of one. Those of
a large folder carry their tokens there, since fetching each from its shard would read at random.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import OWN_ID, SOURCE, WAS_HELD_OUT, span_bytes
from defrag.folder.manifest import InputEntry, record_count, shard_count
from defrag.folder.pieces import Carried, taken, with_tokens
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import MOST_FIELD_BYTES
from defrag.options import Need
from defrag.read.records import BLOCK_BYTES, BLOCK_RECORDS, IN_PART, TARGETS, TOKENS, LazyRows, Rows
from defrag.read.sources import Source
from defrag.support.arrays import (
    ARROW_TEXT,
    Array,
    arrow_to_numpy,
    as_one_array,
    changes,
    lists_to_arrow,
    numbers_to_arrow,
    offsets_of,
    rows_by_value,
    strings_to_arrow,
    text_column,
)
from defrag.support.errors import log
from defrag.support.external_shuffle import Dealt, Pile, Piles, loads, piles
from defrag.support.files import atomic, digest_of
from defrag.support.stores import Url
from defrag.support.workers import ALONE, Workers
from retrievers import values

_SPANS_PER_PILE = 1 << 19
_CARRIED_FROM = 256 << 20  # bytes; a smaller folder is soon all in the system's cache
_USED = ("chunk", "offset", "start", "length", "doc_length", "id", "line")


class _Slice(NamedTuple):
    pile: Path
    rows: range
    docs: range


@dataclass
class PackedSource(Source):
    """It has a record for each of the folder's numbers. One that is not held there is empty."""

    name: str
    #: One folder, or the two sides of one.
    folders: list[StoredFolder]
    slices: list[_Slice]
    #: For itself, or each source of a blend: the fingerprints of the inputs that its documents came from.
    used: list[set[str]]
    meets, format = Need.NOTHING, "a packed folder"

    def __post_init__(self) -> None:
        self._dtype = np.dtype(self.folders[0].layout["dtype"])
        ledgers = [folder.manifest["ledger"] for folder in self.folders]
        tokens = sum(own["tokens_placed"] - own["tokens_repeated"] for own in ledgers)
        self.size = tokens * self._dtype.itemsize

    def max_readers(self) -> int:
        return len(self.slices)

    def fingerprint(self) -> str:
        return "+".join(digest_of(folder.manifest["files"]) for folder in self.folders)

    def entries(self) -> list[InputEntry]:
        """Its own inputs follow it, since its documents keep their places in those."""
        earlier = [entry for entry in self.folders[0].manifest["inputs"] if "packed" in entry]
        return [super().entries()[0] | {"packed": True}, *self.folders[0].origins, *earlier]

    def in_runs(self, workers: Workers) -> list["PackedSource"]:
        """Its blocks, shared out."""
        runs = workers.runs_of(len(self.slices))
        return [replace(self, slices=self.slices[run.start : run.stop]) for run in runs]

    def blocks(self) -> Iterator[LazyRows]:
        return (partial(self._read, part) for part in self.slices)

    def _read(self, part: _Slice) -> Rows:
        with pa.memory_map(str(part.pile)) as mapped:
            table = pa.ipc.open_file(mapped).read_all().slice(part.rows.start, len(part.rows))
        doc, length, whole = (arrow_to_numpy(table[n]) for n in ("doc", "length", "doc_length"))
        row, count = doc - part.docs.start, len(part.docs)
        offsets = offsets_of(np.bincount(row, length, count).astype(np.int64))
        first_span, lines, in_part = np.full(count, -1), *np.zeros((2, count), np.int64)
        first_span[row[changes(row)]] = np.flatnonzero(changes(row))
        lines[row], in_part[row] = arrow_to_numpy(table["line"]), np.diff(offsets)[row] != whole
        own = table.take(numbers_to_arrow(first_span, first_span >= 0))
        columns = {IN_PART: numbers_to_arrow(in_part), OWN_ID: own["id"], "id": own["id"]}
        for name, flat in self._gathered(table).items():
            columns[name] = lists_to_arrow(flat, offsets)
        texts: dict[str, Any] = {}
        for use, _, name in (column.partition(":") for column in own.column_names if ":" in column):
            text = as_one_array(own[f"{use}:{name}"])  # one source may keep what another ties by
            texts[name] = text.fill_null(texts[name]) if name in texts else text
            columns[name] = pa.ExtensionArray.from_storage(pa.json_(ARROW_TEXT), texts[name])
        origins = np.append(arrow_to_numpy(table["origin"]), 0)[first_span].tolist()
        size = int(offsets[-1]) * self._dtype.itemsize
        return Rows(pa.table(columns), self.name, lines.tolist(), size, size, origins=origins)

    def _gathered(self, table: Any) -> dict[str, Array]:
        """The spans' tokens end to end, and their targets."""
        if own := {TOKENS, TARGETS} & set(table.column_names):
            return {name: arrow_to_numpy(as_one_array(table[name]).flatten()) for name in own}
        sides, chunks, lengths = (arrow_to_numpy(table[n]) for n in ("folder", "chunk", "length"))
        found = Carried(lengths, self._dtype, self.folders[0].layout["has_targets"])
        for side, rows in rows_by_value(sides):
            found.copy_from(
                self.folders[side], rows, chunks[rows], arrow_to_numpy(table["offset"])[rows]
            )
        return found.flat


def packed_source(
    name: str, folders: list[StoredFolder], scratch: Path, workers: Workers = ALONE
) -> PackedSource:
    """Without workers it leaves the tokens where they are, so that a stream starts at once."""
    for folder in folders:
        folder.refuse_incomplete()
    is_large = sum(size for folder in folders for size in folder.shard_bytes()) > _CARRIED_FROM
    carries = workers is not ALONE and (is_large or isinstance(folders[0].location, Url))
    edges, used = _pile_edges(folders, carries), [set[str]() for _ in folders[0].runs]
    fingerprints = ["", *(entry["fingerprint"] for entry in folders[0].origins)]
    with piles(scratch := scratch.absolute(), len(edges) - 1, workers, carries) as by_document:
        dealers = [
            (folders, side, run, by_document, np.array(edges), carries)
            for side, folder in enumerate(folders)
            for run in loads(folder.shard_bytes(), workers.count)
        ]
        dealt = []
        for own, seen in workers.results("dealing", _deal, dealers):
            dealt.append(own)
            for packing, origin in seen:
                used[packing].add(fingerprints[origin])
        tasks = [(folders, Path(f"{scratch}-{d[0]}"), range(*d)) for d in itertools.pairwise(edges)]
        found = list(by_document.each(workers, "sorting", _sort, dealt, tasks))
    slices, repeated = [part for own, _ in found for part in own], sum(n for _, n in found)
    source = PackedSource(name, folders, slices, used)
    if repeated and name:  # as a blend may; without a name it is only searched
        source.notes = [f"{name} holds {repeated:,} documents more than once; each is taken once."]
        log.warning("%s", *source.notes)
    return source


def _deal(
    folders: list[StoredFolder],
    side: int,
    run: range,
    by_document: Piles,
    edges: Array,
    carries: bool,
) -> tuple[list[Dealt], list[list[int]]]:
    """Also gives the pairs of a packing and an origin that occur."""
    table = pa.concat_tables(_span_tables(folders, side, run))
    table = table.take(numbers_to_arrow(np.argsort(arrow_to_numpy(table["doc"]))))
    docs, *pairs = (arrow_to_numpy(table[name]) for name in ("doc", "packing", "origin"))
    if carries:
        table = with_tokens(table, folders[side], arrow_to_numpy(table["chunk"]))
    dealt = by_document.deal(f"{side}-{run.start}", table, edges.searchsorted(docs, "right") - 1)
    return dealt, np.unique(np.stack(pairs, 1), axis=0).tolist()


def _span_tables(folders: list[StoredFolder], side: int, shards: range) -> Iterator[Any]:
    """The spans of each shard, with the documents numbered across a blend's sources."""
    columns = dict.fromkeys(field.column for folder in folders for field in folder.fields)
    manifest = (folder := folders[side]).manifest
    firsts = offsets_of(list(map(record_count, folder.runs)))
    origins = np.cumsum(["packed" not in entry for entry in manifest["inputs"]])
    sources = _as_json(source["folder"] for source in manifest.get("sources", ()))
    for shard in map(folder.checked_shard, shards):
        zeros = np.zeros(len(shard.table), np.int64)
        packing = shard.column("source") if folder.is_blend else zeros
        numbers = {
            "doc": shard.column("doc") + firsts[packing],
            "origin": origins[shard.column("input")],
            "packing": packing,
            "folder": zeros + side,
            "repeat": shard.column("repeat") if "repeat" in shard.column_names else zeros,
        }
        found = {name: numbers_to_arrow(own) for name, own in numbers.items()}
        found |= {name: shard.table[name] for name in _USED}
        found |= {name: text_column(shard.table, name) for name in columns}
        found[WAS_HELD_OUT.column] = _as_json(folder.held_out).take(found["packing"])
        if len(sources):
            found[SOURCE.column] = sources.take(shard.table["source"])
        yield pa.table(found)


def _as_json(found: Iterable[object]) -> Any:
    return strings_to_arrow(list(map(values.stored, found)))


def _field_bytes(table: Any, folder: StoredFolder) -> Array:
    """Streams count their place in blocks, so those of a folder from before `ties` must not move."""
    has_ties = any("ties" in run for run in folder.runs)
    return span_bytes(table) if has_ties else np.zeros(len(table), np.int64)


def _pile_edges(folders: list[StoredFolder], carries: bool) -> list[int]:
    """The first document of each pile, and the number of all."""
    records = sum(map(record_count, folders[0].runs))
    per_chunk = (f.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] for f in folders)
    spans = sum(mean * len(folder) for mean, folder in zip(per_chunk, folders, strict=True))
    count = max(spans, records) // _SPANS_PER_PILE + 1
    edges = [*range(0, records, math.ceil(records / count)), records]
    # Chunks are shuffled, so one shard shows which documents have heavy fields, or many tokens.
    for side, folder in enumerate(folders if folders[0].fields or carries else ()):
        (table,) = _span_tables(folders, side, range(1))
        order = np.argsort(docs := arrow_to_numpy(table["doc"]))
        weights = np.cumsum(_field_bytes(table, folder)[order]) * shard_count(folder.layout)
        edges += docs[order][changes(weights // (2 * MOST_FIELD_BYTES))][1:].tolist()
        if carries and len(docs):
            shares = np.cumsum(arrow_to_numpy(table["length"])[order], dtype=float)
            shares *= sum(folder.shard_bytes()) / shares[-1] / (_CARRIED_FROM // 2)
            edges += docs[order][changes(shares.astype(np.int64))][1:].tolist()
    return sorted(set(edges))


def _sort(
    folders: list[StoredFolder], path: Path, docs: range, pile: Pile
) -> tuple[list[_Slice], int]:
    """Write it in order, with each span once. Also counts the repeated documents."""
    if (table := pile.table(mapped=True)) is None:
        table = next(_span_tables(folders, 0, range(1)))[:0]
    names = "doc", "start", "folder", "repeat"
    doc, start, side, repeat = (arrow_to_numpy(table[name]) for name in names)
    order = np.lexsort((start, repeat, doc))
    # A document that is on both sides counts as held out.
    order = order[(side[order] == 1) | ~np.isin(doc[order], doc[side == 1])]
    # A repeat may be cut elsewhere, so one pass alone is taken.
    first_pass = repeat[order][opens := changes(doc[order])][np.cumsum(opens) - 1]
    is_new = changes(doc[order], start[order]) & (repeat[order] == first_pass)
    table = taken(table, order[is_new])
    with atomic(path, durable=False) as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    return _sliced(path, table, docs, folders[0]), len(np.unique(doc[order[~is_new]]))


def _sliced(pile: Path, table: Any, docs: range, folder: StoredFolder) -> list[_Slice]:
    doc = arrow_to_numpy(table["doc"])
    # A token counts as the four bytes that its text would have.
    sizes = 4 * arrow_to_numpy(table["length"]) + _field_bytes(table, folder)
    sizes = np.bincount(doc - docs.start, sizes, len(docs))
    shares = np.cumsum(sizes / BLOCK_BYTES + 1 / BLOCK_RECORDS).astype(np.int64)
    edges = [*(docs.start + np.flatnonzero(changes(shares))).tolist(), docs.stop]
    bounds = itertools.pairwise(edges)
    return [_Slice(pile, range(*np.searchsorted(doc, own).tolist()), range(*own)) for own in bounds]
