"""Hold a folder's documents against its inputs, tokenized by `tokenizers` itself, so that the fast
back end is audited too.

Audit a packed folder by itself, and against its inputs.

Each document gets a sum of hashes of (position, token), which does not depend on how it was cut.
With its spans tiling it, equal sums on both sides show that each token is there once, unchanged.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypedDict

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import span_digests
from defrag.documents.table import document_count, is_balanced
from defrag.folder import manifest
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import Chunks
from defrag.folder.trace import left_out_batches
from defrag.options import ReadOptions, Settings, StrPath, TokenizeOptions
from defrag.plan.spans import running_in_chunk, spans
from defrag.read.inputs import Inputs, find_sources
from defrag.read.records import MAX_RECORD_BYTES, Rows, by_columns
from defrag.read.sources import Share, bundled, shared_out
from defrag.support.arrays import Array, arrow_to_numpy, changes, numbers_to_arrow, offsets_of
from defrag.support.errors import DefragError
from defrag.support.external_shuffle import Dealt, Pile, Piles, loads, piles
from defrag.support.files import load_array, save_array
from defrag.support.stores import local_output
from defrag.support.workers import Workers
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import stored_tokenizer

# `listed`: if the table of those left out has it, its tokens there plus one.
DOCUMENT = np.dtype([("length", np.int64), ("digest", np.uint64), ("listed", np.int64)])
_READING = {*ReadOptions.__annotations__, *TokenizeOptions.__annotations__, "where"}


@dataclass(frozen=True)
class Documents:
    """What a folder holds of each of `count` records, in files of `step` rows."""

    folder: Path
    count: int
    step: int

    @property
    def parts(self) -> int:
        return -(-self.count // self.step)

    def save(self, part: int, rows: Array) -> None:
        save_array(self.folder / f"documents-{part}.npy", rows)

    def among(self, first: int, stop: int) -> Array:
        found = [np.zeros(0, DOCUMENT)]
        for part in range(self.parts)[first // self.step : -(-stop // self.step)]:
            rows, start = load_array(self.folder / f"documents-{part}.npy"), part * self.step
            found.append(rows[max(first - start, 0) : stop - start])
        return np.concatenate(found)


def check_inputs(packed: StoredFolder, inputs: Inputs, held: Documents, workers: Workers) -> None:
    tokenizing = _auditor(packed).tokenizing
    reading = tokenizing.tokenizer.reading(tokenizing.settings, Path(str(packed.path)))
    # A folder from before `ties` numbered each of its inputs apart, also the two sides of one.
    repacks = "ties" in packed.manifest
    sources = bundled(find_sources(inputs, reading, held.folder, repacks, True, workers))
    # Counted first, which costs little beside tokenizing, so that each task knows its documents.
    with shared_out(sources, workers, held.folder) as shares:
        counts = dict(
            sorted(own for found in workers.run("counting", _counted, shares) for own in found)
        )
    firsts, absent = [dict[int, int]() for _ in sources], Counter[str]()
    edges = offsets_of(list(counts.values())).tolist()
    for (source, number), first in zip(counts, edges, strict=False):
        firsts[source][number] = first
    with shared_out(sources, workers, held.folder) as shares:
        tasks = [(packed, held, firsts[source], share) for source, share in shares]
        found = workers.run("checking inputs", _check_share, tasks)
    for _, fault in sorted(fault for _, fault in found if fault):  # the first, whoever found it
        raise DefragError(fault)
    if edges[-1] != held.count:
        problem = f"the folder was packed from {held.count:,}"
        raise DefragError(f"the inputs have {edges[-1]:,} records, but {problem}")
    for own, _ in found:
        absent.update(own)
    out: Mapping[str, object] = packed.manifest["report"].get("validation") or {}
    if not packed.is_validation and any(absent[name] != out.get(name, 0) for name in absent):
        problem = "lacks {documents:,} documents with {tokens:,} tokens".format_map(absent)
        doubt = "which is not what it held out; was it repacked from others?"
        raise DefragError(f"the folder {problem}, {doubt}")


def _counted(source: int, share: Share) -> list[tuple[tuple[int, int], int]]:
    return [((source, n), len(by_columns(read, MAX_RECORD_BYTES).lines)) for n, read in share]


def _check_share(
    packed: StoredFolder, held: Documents, firsts: dict[int, int], share: Share
) -> tuple[Counter[str], tuple[int, str] | None]:
    """What lies on the other side of a split, and the first fault with its block's place."""
    absent = Counter[str]()
    for number, read in share:
        if fault := _auditor(packed).fault(read(), firsts[number], held, absent):
            return absent, (firsts[number], fault)
    return absent, None


class _Auditor:
    def __init__(self, packed: StoredFolder) -> None:
        self._manifest, recorded = packed.manifest, packed.manifest["settings"]
        settings = Settings.of(
            packed.chunk_size, {n: recorded[n] for n in recorded.keys() & _READING}
        )
        tokenizer = stored_tokenizer(packed.location, packed.layout["tokenizer"])
        tokenizer.trusts_fast = False
        self.tokenizing = Tokenizing(tokenizer, settings, audits=True)
        spans = np.array(packed.manifest["ledger"]["spans_left_out"], np.int64).reshape(-1, 3)
        self._dropped, self._set_aside = spans[np.argsort(spans[:, 0])].T.copy(), _set_aside(packed)

    def fault(self, rows: Rows, first: int, held: Documents, absent: Counter[str]) -> str | None:
        found, _ = self.tokenizing.documents(rows, {})
        lengths, origins, stop = found.lengths, found.offsets[:-1].copy(), first + len(rows.lines)
        if len(own := held.among(first, stop)) < len(lengths):
            return f"{rows.place(len(own))}: the folder was packed from only {held.count:,} records"
        lengths[self._set_aside[slice(*self._set_aside.searchsorted([first, stop]))] - first] = 0
        is_listed = own["listed"] > 0
        if (wrong := is_listed & (own["listed"] != lengths + 1)).any():
            problem = f"it has other tokens than {manifest.LEFT_OUT} says"
            return f"{rows.place(int(wrong.argmax()))}: {problem}"
        lengths[is_listed] = 0
        if "split" in self._manifest:
            elsewhere = (own["length"] == 0) & (lengths > 0)
            absent.update(documents=int(elsewhere.sum()), tokens=int(lengths[elsewhere].sum()))
            lengths[elsewhere] = 0
        if not (wrong := lengths != own["length"]).any():
            targets = None if found.targets is None else found.targets.view(np.uint8)
            digests = span_digests(found.tokens, targets, origins, 0 * lengths, lengths)
            doc, start, length = self._dropped[
                :, slice(*self._dropped[0].searchsorted([first, stop]))
            ].copy()
            gone = span_digests(found.tokens, targets, origins[doc - first] + start, start, length)
            np.subtract.at(digests, doc - first, gone)
            wrong = digests != own["digest"]
        if not wrong.any():
            return None
        problem = f"document {first + wrong.argmax()} has other tokens in the folder"
        earlier = [entry["name"] for entry in self._manifest["inputs"] if "packed" in entry]
        if earlier and not rows.is_packed and not own["length"][wrong.argmax()]:
            problem = (
                f"it is not in the folder, which was repacked: verify that against {earlier[0]}"
            )
        return f"{rows.place(int(wrong.argmax()))}: {problem}"


_auditor = lru_cache(maxsize=1)(_Auditor)  # a process loads the tokenizer once


def _set_aside(packed: StoredFolder) -> Array:
    """Also for a fault in a field, which is not read here."""
    if manifest.SET_ASIDE not in packed.manifest["files"]:
        return np.zeros(0, np.int64)
    with packed.checked_file(manifest.SET_ASIDE).open("rb") as file:
        return np.sort(np.array([json.loads(line)["doc"] for line in file], np.int64))


_DOCUMENTS_IN_A_PART = 1 << 19
# What a row on a pile stands for.
_PLACED, _REPEATED, _DROPPED, _LISTED = range(4)


class Verified(TypedDict):
    files: Annotated[int, "Files whose checksums were checked."]
    chunks: Annotated[int, "Chunks checked."]
    spans: Annotated[int, "Their spans."]
    tokens: Annotated[int, "Their real tokens."]
    against_inputs: Annotated[bool, "Whether each token was checked against its source."]


def audit(
    packed: StoredFolder, inputs: Inputs | None, work: StrPath | None, threads: Workers
) -> Verified:
    ledger, records = packed.manifest["ledger"], max(manifest.record_count(packed.manifest), 1)
    if packed.is_blend and inputs is not None:
        raise DefragError(f"{packed.path} is a blend: verify its sources against their inputs")
    if work is None and not threads.local:  # a temporary folder is one machine's own
        if not isinstance(packed.location, Path):
            raise DefragError("on a cluster, --work must name a folder that all workers see")
        work = packed.location.parent
    if work is not None:
        (work := local_output(work)).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".defrag-", dir=work) as name,
        threads.sized(lambda: 2 * ledger["tokens_placed"]) as workers,
    ):
        documents = Documents(Path(name).absolute(), records, _DOCUMENTS_IN_A_PART)
        with piles(documents.folder / "spans", documents.parts, workers) as by_document:
            dealt, counts = _check_files(packed, by_document, documents.step, workers)
            if not packed.is_blend:  # which may repeat a document, or hold only part of one
                dealt += workers.run(
                    "listing", _deal_others, [(packed, by_document, documents.step)]
                )
                tasks = [
                    (packed, documents, part, inputs is not None) for part in range(documents.parts)
                ]
                for own in by_document.each(
                    workers, "checking documents", _check_part, dealt, tasks
                ):
                    counts.update(own)
                _check_counts(packed, counts)
        if (placed := counts["tokens"]) != (stated := ledger["tokens_placed"]):
            raise DefragError(f"the spans hold {placed:,} tokens, but the ledger says {stated:,}")
        if not is_balanced(ledger):
            raise DefragError("the ledger does not balance")
        if inputs is not None:
            check_inputs(packed, inputs, documents, workers)
    return {
        "files": len(packed.manifest["files"]),
        "chunks": len(packed),
        "spans": counts["spans"],
        "tokens": placed,
        "against_inputs": inputs is not None,
    }


def _check_files(
    packed: StoredFolder, by_document: Piles, step: int, workers: Workers
) -> tuple[list[list[Dealt]], Counter[str]]:
    """Each shard's spans are checked right after its files, so that those are read once."""
    listed, names = packed.manifest["files"], set(manifest.names_in(packed.location))
    shards = range(manifest.shard_count(packed.layout))
    needed = {
        name for n in shards for name in manifest.shard_files(n, packed.layout["has_targets"])
    }
    unlisted = (needed | set(filter(manifest.is_our_name, names))) - listed.keys()
    faults = [f"{name} is not in the manifest" for name in sorted(unlisted)]
    faults += [f"{name} is missing" for name in listed if name not in names]
    left = dict.fromkeys(name for name in listed if name in names)

    def files_of(shard: int) -> list[str]:
        own = (manifest.shard_file(kind, shard) for kind in ("chunks", "spans", "targets", "index"))
        return [name for name in own if left.pop(name, True) is None]

    runs = [] if faults else loads(packed.shard_bytes(), workers.count)
    tasks: list[Any] = [(packed, {n: files_of(n) for n in run}, by_document, step) for run in runs]
    tasks += [(packed, {None: [name]}, by_document, step) for name in left]
    dealt, counts = [], Counter[str]()
    for damage, own, found in workers.results("checking files", _check_shards, tasks):
        faults += damage
        dealt.append(own)
        counts.update(found)
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise DefragError(f"{packed.path}: {'; '.join(faults[:8])}{more}")
    return dealt, counts


def _damage(packed: StoredFolder, name: str) -> str | None:
    listed = packed.manifest["files"]
    if (found := packed.measured(name)) == (entry := listed[name]):
        return None
    twin = next((other for other in listed if listed[other] == found), None)
    size = f"it has {found['bytes']:,} bytes, not {entry['bytes']:,}"
    damage = size if found["bytes"] != entry["bytes"] else "its checksum differs"
    return f"{name} is swapped: it holds {twin}" if twin else f"{name} is damaged: {damage}"


def _check_shards(
    packed: StoredFolder, files: dict[int | None, list[str]], by_document: Piles, step: int
) -> tuple[list[str], list[Dealt], Counter[str]]:
    faults, rows, counts = list[str](), [], Counter[str]()
    for number, names in files.items():
        faults += filter(None, (_damage(packed, name) for name in names))
        if number is not None and not faults:
            shard, name = (
                packed.shard(number),
                f"{packed.path}/{manifest.shard_file('spans', number)}",
            )
            _check_shard(shard, packed.layout, name)
            counts.update(tokens=int(shard.loads.sum()), spans=len(shard.spans))
            if not packed.is_blend:
                rows.append(_rows_of(shard, manifest.record_count(packed.manifest), name))
    return faults, _deal(by_document, min(files, key=str), rows, step), counts


def _check_shard(shard: Chunks, layout: manifest.Layout, name: str) -> None:
    chunk, own = shard.column("chunk"), shard.spans
    ends, steps = own["offset"] + own["length"], np.diff(own["group"], prepend=0)
    expected = running_in_chunk(spans(doc=own["doc"], chunk=chunk), own["length"])
    misplaced = (own["offset"] != expected) | (np.diff(chunk, prepend=0) < 0)
    outside = (own["start"] < 0) | (own["start"] + own["length"] > shard.column("doc_length"))
    miscounted = np.where(changes(chunk), own["group"] != 0, (steps < 0) | (steps > 1))
    too_long = ends > layout["chunk_size"]
    faults = {
        "spans overlap, leave a gap, or are out of order": misplaced,
        "a span is empty, or ends beyond its chunk": (own["length"] < 1) | too_long,
        "a span lies outside its document": outside,
        "its groups do not count up from 0": miscounted,
    }
    for fault, where in faults.items():
        if where.any():
            raise DefragError(f"{name}, chunk {chunk[where.argmax()]}: {fault}")
    pad_id, vocab_size = layout["pad_id"], layout["tokenizer"]["vocab_size"]
    for batch in shard.batches(np.arange(len(shard))):
        real, tokens = batch.real, batch.tokens
        for number in batch.numbers[
            ((tokens >= vocab_size) & real | (tokens != pad_id) & ~real).any(axis=1)
        ]:
            raise DefragError(f"{name}, chunk {number}: its padding or its token ids are wrong")


def _rows(kind: Any, doc: Any, start: Any, length: Any, whole: Any = 0, digest: Any = 0) -> Array:
    return np.stack(np.broadcast_arrays(kind, doc, start, length, whole, digest)).astype(np.int64)


def _rows_of(shard: Chunks, records: int, name: str) -> Array:
    doc, start, length = (shard.spans[key] for key in ("doc", "start", "length"))
    if doc.min(initial=0) < 0 or doc.max(initial=0) >= max(records, 1):
        raise DefragError(f"{name}: a span names a document that the input did not have")
    kind = np.where(shard.plan()["repeat"] > 0, _REPEATED, _PLACED)
    digests = shard.digests(shard.targets()).view(np.int64)
    return _rows(kind, doc, start, length, shard.column("doc_length"), digests)


def _deal(by_document: Piles, dealer: object, rows: list[Array], step: int) -> list[Dealt]:
    columns = np.hstack([_rows(0, np.zeros(0), 0, 0), *rows])
    table = pa.table({str(number): numbers_to_arrow(own) for number, own in enumerate(columns)})
    return by_document.deal(dealer, table, columns[1] // step)


def _deal_others(packed: StoredFolder, by_document: Piles, step: int) -> list[Dealt]:
    """The spans that the ledger lists, and the records in the table of those left out."""
    ledger, records, tokens = packed.manifest["ledger"], Counter[str](), Counter[str]()
    dropped = np.array(ledger["spans_left_out"], np.int64).reshape(-1, 3)
    rows, dealt = [_rows(_DROPPED, *dropped.T)], list[Dealt]()

    def deal() -> None:
        if any(
            ((own[1] < 0) | (own[1] >= manifest.record_count(packed.manifest))).any()
            for own in rows
        ):
            raise DefragError(f"the ledger or {manifest.LEFT_OUT} lists a document that is none")
        dealt.extend(_deal(by_document, f"others-{len(dealt)}", rows, step))
        rows.clear()

    for batch in left_out_batches(packed, ["doc", "tokens", "reason"]):
        docs, lengths, reasons = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
        rows.append(_rows(_LISTED, docs, 0, lengths))
        records.update(reasons)
        tokens.update({reason: int(lengths[reasons == reason].sum()) for reason in set(reasons)})
        if len(rows) > 16:
            deal()
    deal()
    is_same = all(ledger["tokens_left_out"].get(reason, 0) == n for reason, n in tokens.items())
    if records != Counter(ledger.get("records_left_out", {})) or not is_same:
        raise DefragError(f"{manifest.LEFT_OUT} does not agree with the ledger")
    return dealt


def _check_part(
    packed: StoredFolder, documents: Documents, part: int, saves: bool, pile: Pile
) -> Counter[str]:
    first, table = part * documents.step, pile.table()
    columns = list(map(arrow_to_numpy, table.columns)) if table else _rows(0, np.zeros(0), 0, 0)
    kind, doc, start, length, whole, digest = columns
    own, row = np.zeros(min(documents.step, documents.count - first), DOCUMENT), doc - first

    def summed(values: Array, *kinds: int) -> Array:
        found, chosen = np.zeros(len(own), values.dtype), np.isin(kind, kinds)
        np.add.at(found, row[chosen], values[chosen])
        return found

    own["length"] = placed = summed(length, _PLACED, _DROPPED)  # holds for one that is all left out
    own["length"][row[kind <= _REPEATED]] = whole[kind <= _REPEATED]
    own["digest"], own["listed"] = (
        summed(digest.view(np.uint64), _PLACED),
        summed(length + 1, _LISTED),
    )
    if len(wrong := np.flatnonzero(placed != own["length"])):
        size, held = own["length"][wrong[0]], placed[wrong[0]]
        fault = "a span is repeated" if held > size else "a span is missing"
        raise DefragError(
            f"document {first + wrong[0]} has {size} tokens, but its spans hold {held}: {fault}"
        )
    (pieces,) = np.nonzero(np.isin(kind, (_PLACED, _DROPPED)))
    pieces = pieces[np.lexsort((start[pieces], doc[pieces]))]
    due = running_in_chunk(spans(doc=doc[pieces], chunk=doc[pieces]), length[pieces])
    if len(wrong := doc[pieces][start[pieces] != due]):
        raise DefragError(
            f"document {wrong[0]}: its spans overlap, so tokens are repeated and lost"
        )
    times, rest = np.divmod(repeated := summed(length, _REPEATED), own["length"].clip(min=1))
    differs = summed(digest.view(np.uint64), _REPEATED) != own["digest"] * times.astype(np.uint64)
    wrong = (rest > 0) | differs
    if packed.manifest["settings"].get("drop_last"):  # which may take a part of any pass
        wrong &= (rest == 0) & (summed(length, _DROPPED) == 0)
    if wrong.any():
        raise DefragError(
            f"document {first + wrong.argmax()}: its repeats have other tokens than it has"
        )
    if own["length"][own["listed"] > 0].any():
        raise DefragError(f"{manifest.LEFT_OUT} lists a document that is placed")
    if np.count_nonzero(own["listed"]) != np.count_nonzero(kind == _LISTED):
        raise DefragError(f"{manifest.LEFT_OUT} does not agree with the ledger")
    if saves:
        documents.save(part, own)
    return Counter(documents=int(np.count_nonzero(own["length"])), repeated=int(repeated.sum()))


def _check_counts(packed: StoredFolder, counts: Counter[str]) -> None:
    ledger = packed.manifest["ledger"]
    if (found := counts["documents"]) != (expected := document_count(ledger)):
        raise DefragError(f"the spans name {found:,} documents, but the ledger counts {expected:,}")
    if (found := counts["repeated"]) != (expected := ledger["tokens_repeated"]):
        raise DefragError(f"the spans repeat {found:,} tokens, but the ledger says {expected:,}")
