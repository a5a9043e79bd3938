"""A packed folder as an input: its documents, put together again from their spans.

The spans are first sorted by document into files of bounded size. A block is a slice of one.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._documents import kept
from .._documents.buffer import OWN_ID, copy_spans
from .._folder.manifest import MANIFEST, InputEntry, record_count, shard_count
from .._folder.reader import StoredFolder
from .._folder.shards import open_rows
from .._support import arrow
from .._support.arrays import Array, changes, offsets_of, ranges, rows_by_value
from .._support.errors import log
from .._support.files import digest_of
from .rows import BLOCK_BYTES, BLOCK_RECORDS, IN_PART, TARGETS, TOKENS, LazyRows, Rows, Source

_SPANS_PER_PILE = 1 << 19
_USED = ("chunk", "offset", "doc", "start", "length", "doc_length", "id", "input", "line")


def is_packed(name: str) -> bool:
    """Also one that is damaged, so that opening it says so."""
    path = Path(name)
    shards = itertools.chain(path.glob("chunks-0*.npy"), path.glob("spans-0*.parquet"))
    return os.path.isfile(path / MANIFEST) and any(shards)


class _Slice(NamedTuple):
    pile: Path
    rows: range
    docs: range


@dataclass(frozen=True)
class PackedSource:
    """It has a record for each of the folder's numbers. One that is not held there is empty."""

    name: str
    folder: StoredFolder
    slices: list[_Slice]
    #: What the reader of a report should know.
    notes: list[str]
    #: For itself, or each source of a blend: the fingerprints of the files that its documents came
    #: from, and whether it is their validation side, if it is a side.
    parts: list[tuple[set[str], bool | None]]

    @property
    def size(self) -> int:
        return self.folder.manifest["ledger"]["tokens_placed"] * self._dtype.itemsize

    @property
    def max_readers(self) -> int:
        return len(self.slices)

    @property
    def entries(self) -> list[InputEntry]:
        """Its own inputs follow it, since its documents keep their places in those."""
        own = InputEntry(
            name=self.name, bytes=self.size, fingerprint=self.fingerprint(), packed=True
        )
        return [own, *self.folder.manifest["inputs"]]

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(self.folder.layout["dtype"])

    def fingerprint(self) -> str:
        return digest_of(self.folder.manifest["files"])

    def blocks(self) -> Iterator[LazyRows]:
        return (partial(self._read, part) for part in self.slices)

    def _read(self, part: _Slice) -> Rows:
        with pa.memory_map(str(part.pile)) as mapped:
            table = pa.ipc.open_file(mapped).read_all().slice(part.rows.start, len(part.rows))
        doc, length, whole = (arrow.to_numbers(table[n]) for n in ("doc", "length", "doc_length"))
        row, count = doc - part.docs.start, len(part.docs)
        offsets = offsets_of(np.bincount(row, length, count).astype(np.int64))
        first_span, lines, in_part = np.full(count, -1), *np.zeros((2, count), np.int64)
        first_span[row[changes(row)]] = np.flatnonzero(changes(row))
        lines[row], in_part[row] = arrow.to_numbers(table["line"]), np.diff(offsets)[row] != whole
        own = table.take(arrow.from_numbers(first_span, first_span >= 0))
        tokens, targets = self._gathered(table, length)
        columns = {
            TOKENS: arrow.from_lists(tokens, offsets),
            IN_PART: arrow.from_numbers(in_part),
            OWN_ID: own["id"],
            "id": own["id"],
        }
        if targets is not None:
            columns[TARGETS] = arrow.from_lists(targets, offsets)
        for name in self.folder.manifest.get("fields", ()):
            text = arrow.whole(own[kept.PREFIX + name])
            columns[name] = pa.ExtensionArray.from_storage(pa.json_(text.type), text)
        self.folder.refuse_replaced()
        origins = np.append(arrow.to_numbers(table["input"]) + 1, 0)[first_span].tolist()
        size = tokens.nbytes
        return Rows(pa.table(columns), self.name, lines.tolist(), size, size, origins=origins)

    def _gathered(self, table: Any, lengths: Array) -> tuple[Array, Array | None]:
        layout, places = self.folder.layout, offsets_of(lengths)
        shards, rows = np.divmod(arrow.to_numbers(table["chunk"]), layout["chunks_per_shard"])
        offsets, tokens = arrow.to_numbers(table["offset"]), np.empty(places[-1], self._dtype)
        targets = np.empty(places[-1], np.uint8) if layout["has_targets"] else None
        for number, at in rows_by_value(shards):
            chunks, bits = open_rows(self.folder.location, layout, number)
            origins = rows[at] * layout["chunk_size"] + offsets[at]
            copy_spans(chunks.ravel(), origins, tokens, places[at], lengths[at])
            if bits is not None and targets is not None:
                bit = ranges(rows[at] * bits.shape[1] * 8 + offsets[at], lengths[at])
                targets[ranges(places[at], lengths[at])] = bits.ravel()[bit >> 3] >> (~bit & 7) & 1
        return tokens, targets


def packed_source(name: str, scratch: Path) -> PackedSource:
    folder = StoredFolder(Path(name))
    manifest = folder.manifest
    sources: list[Any] = manifest.get("sources", [manifest])
    firsts = offsets_of(list(map(record_count, sources)))
    spans = manifest["report"]["packed"]["fragments_per_chunk"]["mean"] * len(folder)
    records = int(firsts[-1])
    step = -(-records // int(max(spans, records) // _SPANS_PER_PILE + 1))
    piles = [Path(f"{scratch.absolute()}-{number}") for number in range(-(-records // step))]
    schema, used = _deal(folder, firsts, step, piles)
    slices, repeated = list[_Slice](), 0
    for number, pile in enumerate(piles):
        docs = range(number * step, min(number * step + step, records))
        table, twice = _sort(pile, schema)
        slices, repeated = slices + _sliced(pile, table, docs), repeated + twice
    notes = [f"{name} holds {repeated:,} documents more than once; each is taken once."] * bool(
        repeated
    )
    for note in notes:
        log.warning("%s", note)
    parts = [
        (
            {manifest["inputs"][i]["fingerprint"] for i in own},
            part["split"]["is_validation"] if "split" in part else None,
        )
        for part, own in zip(sources, used, strict=True)
    ]
    return PackedSource(name, folder, slices, notes, parts)


def warn_of_doubles(sources: Sequence[Source]) -> None:
    """Two packings of one file, or a packing beside that file, hold the same documents."""
    if not (parts := [part for s in sources if isinstance(s, PackedSource) for part in s.parts]):
        return
    raw = {source.fingerprint() for source in sources if not isinstance(source, PackedSource)}
    for (ours, side), (theirs, other) in itertools.combinations([*parts, (raw, None)], 2):
        if ours & theirs and {side, other} != {True, False}:
            problem = "the inputs hold one file's documents more than once, and each copy is packed"
            log.warning("%s: name only one packing of it", problem)
            return


def _deal(
    folder: StoredFolder, firsts: Array, step: int, piles: list[Path]
) -> tuple[Any, list[set[int]]]:
    """Append each span to the pile of its document. Gives their schema, and each source's inputs."""
    names = [*_USED, *(kept.PREFIX + name for name in folder.manifest.get("fields", ()))]
    used = [set[int]() for _ in firsts[1:]]
    for pile in piles:
        pile.write_bytes(b"")
    for number in range(shard_count(folder.layout)):
        shard = folder.checked_shard(number)
        source = shard.column("source") if folder.is_blend else np.zeros(len(shard.table), np.int64)
        docs = shard.column("doc") + firsts[source]
        for own, rows in rows_by_value(source):
            used[own].update(np.unique(shard.column("input")[rows]).tolist())
        table = shard.table.select(names).set_column(
            names.index("doc"), "doc", arrow.from_numbers(docs)
        )
        for pile_number, rows in rows_by_value(docs // step):
            with piles[pile_number].open("ab") as file:
                file.writelines(
                    b.serialize() for b in table.take(arrow.from_numbers(rows)).to_batches()
                )
    return table.schema, used


def _sort(pile: Path, schema: Any) -> tuple[Any, int]:
    """Rewrite it in order, with each span once. Gives its table, and counts the repeated documents."""
    messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(pile.read_bytes()))
    table = pa.Table.from_batches([pa.ipc.read_record_batch(m, schema) for m in messages], schema)
    doc, start = arrow.to_numbers(table["doc"]), arrow.to_numbers(table["start"])
    order = np.lexsort((start, doc))
    is_new = changes(doc[order], start[order])
    table = table.take(arrow.from_numbers(order[is_new])).combine_chunks()
    with pile.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
        writer.write_table(table)
    return table, len(np.unique(doc[order[~is_new]]))


def _sliced(pile: Path, table: Any, docs: range) -> list[_Slice]:
    doc = arrow.to_numbers(table["doc"])
    tokens = np.bincount(doc - docs.start, arrow.to_numbers(table["length"]), len(docs))
    # A token counts as the four bytes that its text would have.
    shares = np.cumsum(4 * tokens / BLOCK_BYTES + 1 / BLOCK_RECORDS).astype(np.int64)
    edges = [*(docs.start + np.flatnonzero(changes(shares))).tolist(), docs.stop]
    return [
        _Slice(pile, range(*np.searchsorted(doc, own).tolist()), range(*own))
        for own in itertools.pairwise(edges)
    ]
