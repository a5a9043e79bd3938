"""Audit a packed folder by itself, and against its inputs.

Each document gets a sum of hashes of (position, token), which does not depend on how it was cut.
With its spans tiling it, equal sums on both sides show that each token is there once, unchanged.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypedDict

import numpy as np

from .._documents.buffer import span_digests
from .._documents.ledger import Ledger, balances, document_count
from .._folder import manifest
from .._folder.left_out import left_out_batches
from .._folder.reader import StoredFolder
from .._folder.shards import Chunks
from .._options.options import ReadOptions, TokenizeOptions
from .._options.settings import Settings
from .._plan.plan import running_in_chunk, spans
from .._read.bundles import bundled
from .._read.inputs import Inputs, find_sources
from .._support.arrays import Array, changes
from .._support.errors import DefragError, with_progress
from .._support.files import describe_file
from .._tokenize.load import stored_tokenizer
from .._tokenize.tokenizing import Tokenizing

_DOCUMENT = np.dtype(
    [
        ("length", np.int64), ("placed", np.int64), ("digest", np.uint64),
        ("repeated", np.int64), ("repeats_digest", np.uint64),
        ("listed", np.int64),  # if the table of those left out has it: its tokens there, plus one
    ]
)  # fmt: skip
_READING = {*ReadOptions.__annotations__, *TokenizeOptions.__annotations__, "where"}


class Verified(TypedDict):
    files: Annotated[int, "Files whose checksums were checked."]
    chunks: Annotated[int, "Chunks checked."]
    spans: Annotated[int, "Their spans."]
    tokens: Annotated[int, "Their real tokens."]
    against_inputs: Annotated[bool, "Whether each token was checked against its source."]


def audit(packed: StoredFolder, inputs: Inputs | None, progress: bool) -> Verified:
    ledger, shards = packed.manifest["ledger"], range(manifest.shard_count(packed.layout))
    if packed.is_blend and inputs is not None:
        raise DefragError(f"{packed.path} is a blend: verify its sources against their inputs")
    _check_files(packed, shards, progress)
    with tempfile.TemporaryDirectory() as scratch:
        records, placed, span_count = max(manifest.record_count(packed.manifest), 1), 0, 0
        documents = np.memmap(Path(scratch, "documents"), _DOCUMENT, "w+", shape=records)
        pieces = [left_out := np.array(ledger["spans_left_out"], np.int64).reshape(-1, 3)]
        for number in with_progress(shards, "checking spans", progress):
            shard, name = packed.shard(number), packed.path / manifest.shard_file("spans", number)
            _check_shard(shard, packed.layout, name)
            placed, span_count = placed + int(shard.loads.sum()), span_count + len(shard.spans)
            if not packed.is_blend:  # which may repeat a document, or hold only part of one
                pieces.append(_add_to_documents(documents, shard, name))
        if not packed.is_blend:
            _check_tiling(documents, np.concatenate(pieces), left_out, ledger)
            _check_repeats(documents, packed)
            _check_left_out(documents, packed)
        if placed != (stated := ledger["tokens_placed"]):
            raise DefragError(f"the spans hold {placed:,} tokens, but the ledger says {stated:,}")
        if not balances(ledger):
            raise DefragError("the ledger does not balance")
        if inputs is not None:
            _check_inputs(packed, inputs, documents, Path(scratch), progress)
    return {
        "files": len(packed.manifest["files"]),
        "chunks": len(packed),
        "spans": span_count,
        "tokens": placed,
        "against_inputs": inputs is not None,
    }


def _check_files(packed: StoredFolder, shards: range, progress: bool) -> None:
    listed, names = packed.manifest["files"], {entry.name for entry in packed.path.iterdir()}
    needed = (manifest.shard_files(number, packed.layout["has_targets"]) for number in shards)
    unlisted = set(filter(manifest.is_our_name, names)).union(*needed) - listed.keys()
    faults = [f"{name} is not in the manifest" for name in sorted(unlisted)]
    for name, entry in with_progress(listed.items(), "checking files", progress):
        if name not in names:
            faults.append(f"{name} is missing")
        elif (found := describe_file(packed.path / name)) != entry:
            twin = next((other for other in listed if listed[other] == found), None)
            size = f"it has {found['bytes']:,} bytes, not {entry['bytes']:,}"
            damage = size if found["bytes"] != entry["bytes"] else "its checksum differs"
            fault = f"is swapped: it holds {twin}" if twin else f"is damaged: {damage}"
            faults.append(f"{name} {fault}")
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise DefragError(f"{packed.path}: {'; '.join(faults[:8])}{more}")


def _check_shard(shard: Chunks, layout: manifest.Layout, name: Path) -> None:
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
    for number, tokens, load in zip(shard.numbers, shard.tokens, shard.loads.tolist(), strict=True):
        if (tokens[load:] != pad_id).any() or tokens[:load].max(initial=0) >= vocab_size:
            raise DefragError(f"{name}, chunk {number}: its padding or its token ids are wrong")


def _add_to_documents(documents: Array, shard: Chunks, name: Path) -> Array:
    """Gives (doc, start, length) for the spans of cut documents."""
    doc, start, length = (shard.spans[key] for key in ("doc", "start", "length"))
    if doc.min(initial=0) < 0 or doc.max(initial=0) >= len(documents):
        raise DefragError(f"{name}: a span names a document that the input did not have")
    whole_lengths, digests = shard.column("doc_length"), shard.digests(shard.targets())
    documents["length"][doc], again = whole_lengths, shard.plan()["repeat"] > 0
    for own, tokens, digest in (
        (~again, "placed", "digest"),
        (again, "repeated", "repeats_digest"),
    ):
        np.add.at(documents[tokens], doc[own], length[own])
        np.add.at(documents[digest], doc[own], digests[own])
    return np.stack([doc, start, length], 1)[(length < whole_lengths) & ~again]


def _check_repeats(documents: Array, packed: StoredFolder) -> None:
    docs = np.flatnonzero(documents["repeated"])
    own, ledger = documents[docs], packed.manifest["ledger"]
    times, rest = np.divmod(own["repeated"], own["length"])
    wrong = (rest > 0) | (own["repeats_digest"] != own["digest"] * times.astype(np.uint64))
    if packed.manifest["settings"].get("drop_last"):  # which may take a part of any pass
        wrong &= (rest == 0) & ~np.isin(docs, [span[0] for span in ledger["spans_left_out"]])
    if wrong.any():
        raise DefragError(
            f"document {docs[wrong.argmax()]}: its repeats have other tokens than it has"
        )
    if (found := int(own["repeated"].sum())) != ledger["tokens_repeated"]:
        problem = f"the spans repeat {found:,} tokens"
        raise DefragError(f"{problem}, but the ledger says {ledger['tokens_repeated']:,}")


def _check_left_out(documents: Array, packed: StoredFolder) -> None:
    ledger, records, tokens = packed.manifest["ledger"], Counter[str](), Counter[str]()
    for batch in left_out_batches(packed, ["doc", "tokens", "reason"]):
        docs, lengths, reasons = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
        if not ((docs >= 0) & (docs < len(documents))).all() or documents["length"][docs].any():
            raise DefragError(f"{manifest.LEFT_OUT} lists a document that is placed, or is none")
        documents["listed"][docs] = lengths + 1
        records.update(reasons)
        tokens.update({reason: int(lengths[reasons == reason].sum()) for reason in set(reasons)})
    is_same = all(ledger["tokens_left_out"].get(reason, 0) == n for reason, n in tokens.items())
    is_each_once = np.count_nonzero(documents["listed"]) == records.total()
    if records != Counter(ledger.get("records_left_out", {})) or not (is_same and is_each_once):
        raise DefragError(f"{manifest.LEFT_OUT} does not agree with the ledger")


def _check_tiling(documents: Array, pieces: Array, left_out: Array, ledger: Ledger) -> None:
    np.add.at(documents["placed"], left_out[:, 0], left_out[:, 2])
    unseen = left_out[documents["length"][left_out[:, 0]] == 0, 0]  # left out entirely
    documents["length"][unseen] = documents["placed"][unseen]
    if len(wrong := np.flatnonzero(documents["placed"] != documents["length"])):
        length, placed, *_ = documents[wrong[0]].tolist()
        fault = "a span is repeated" if placed > length else "a span is missing"
        problem = f"has {length} tokens, but its spans hold {placed}"
        raise DefragError(f"document {wrong[0]} {problem}: {fault}")
    doc, start, length = pieces[np.lexsort((pieces[:, 1], pieces[:, 0]))].T
    if len(wrong := doc[start != running_in_chunk(spans(doc=doc, chunk=doc), length)]):
        fault = "its spans overlap, so tokens are repeated and lost"
        raise DefragError(f"document {wrong[0]}: {fault}")
    expected = document_count(ledger)
    if (found := np.count_nonzero(documents["length"])) != expected:
        raise DefragError(f"the spans name {found:,} documents, but the ledger counts {expected:,}")


def _check_inputs(
    packed: StoredFolder, inputs: Inputs, documents: Array, scratch: Path, progress: bool
) -> None:
    """Tokenized by `tokenizers` itself, so that the fast back end is audited too."""
    size, first, total = packed.chunk_size, 0, len(documents)
    left_out = np.array(packed.manifest["ledger"]["spans_left_out"], np.int64).reshape(-1, 3)
    recorded = packed.manifest["settings"]
    settings = Settings.of(size, {name: recorded[name] for name in recorded.keys() & _READING})
    tokenizer = stored_tokenizer(packed.location, packed.layout["tokenizer"])
    tokenizer.trusts_fast = False
    # A folder from before `ties` numbered each of its inputs apart, also the two sides of one.
    repacks = "ties" in packed.manifest
    reading = tokenizer.reading(settings, packed.path)
    sources = find_sources(inputs, reading, scratch, repacks, audits=True)
    blocks = (read() for source in bundled(sources) for read in source.blocks())
    set_aside, absent = _set_aside(packed), Counter[str]()
    tokenizing = Tokenizing(tokenizer, settings, audits=True)
    for rows in with_progress(blocks, "checking inputs", progress):
        found, _ = tokenizing.documents(rows, {})
        lengths, origins = found.lengths, found.offsets[:-1].copy()
        if len(own := documents[first : first + len(lengths)]) < len(lengths):
            problem = f"the folder was packed from only {total:,} records"
            raise DefragError(f"{rows.place(len(own))}: {problem}")
        lengths[np.isin(first + np.arange(len(lengths)), set_aside)] = 0
        is_listed = own["listed"] > 0
        if (wrong := is_listed & (own["listed"] != lengths + 1)).any():
            problem = f"it has other tokens than {manifest.LEFT_OUT} says"
            raise DefragError(f"{rows.place(int(wrong.argmax()))}: {problem}")
        lengths[is_listed] = 0
        if "split" in packed.manifest:  # what it lacks is on the other side, and is counted below
            elsewhere = (own["length"] == 0) & (lengths > 0)
            absent.update(documents=int(elsewhere.sum()), tokens=int(lengths[elsewhere].sum()))
            lengths[elsewhere] = 0
        if not (wrong := lengths != own["length"]).any():
            targets = None if found.targets is None else found.targets.view(np.uint8)
            digests = span_digests(found.tokens, targets, origins, 0 * lengths, lengths)
            here = (left_out[:, 0] >= first) & (left_out[:, 0] < first + len(lengths))
            doc, start, length = left_out[here].T.copy()
            gone = span_digests(found.tokens, targets, origins[doc - first] + start, start, length)
            np.subtract.at(digests, doc - first, gone)
            wrong = digests != own["digest"]
        if wrong.any():
            problem = f"document {first + wrong.argmax()} has other tokens in the folder"
            earlier = [entry["name"] for entry in packed.manifest["inputs"] if "packed" in entry]
            if earlier and not rows.is_packed and not own["length"][wrong.argmax()]:
                advice = f"verify that against {earlier[0]}"
                problem = f"it is not in the folder, which was repacked: {advice}"
            raise DefragError(f"{rows.place(int(wrong.argmax()))}: {problem}")
        first += len(lengths)
    if first != total:
        problem = f"the folder was packed from {total:,}"
        raise DefragError(f"the inputs have {first:,} records, but {problem}")
    held: Mapping[str, object] = packed.manifest["report"].get("validation") or {}
    if not packed.is_validation and any(absent[name] != held.get(name, 0) for name in absent):
        problem = "lacks {documents:,} documents with {tokens:,} tokens".format_map(absent)
        doubt = "which is not what it held out; was it repacked from others?"
        raise DefragError(f"the folder {problem}, {doubt}")


def _set_aside(packed: StoredFolder) -> list[int]:
    """Also for a fault in a field, which is not read here."""
    if manifest.SET_ASIDE not in packed.manifest["files"]:
        return []
    with packed.checked_file(manifest.SET_ASIDE).open("rb") as file:
        return [json.loads(line)["doc"] for line in file]
