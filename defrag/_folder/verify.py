"""`verify`: audit a packed folder by itself, and against its inputs.

Each document gets a sum of hashes of (position, token), which does not depend on how it was cut.
With its spans tiling it, equal sums on both sides show that each token is there once, unchanged.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from retrievers._jit import kernel

from .. import _arrow
from .._arrays import Array, changes
from .._errors import DefragError
from .._files import describe_file
from .._plan.plan import running_in_chunk, spans
from .._read.inputs import find_sources
from .._settings import Settings
from .._tokenize.records import tokenize_rows
from .manifest import is_our_name, shard_count, shard_file, shard_files
from .reader import PackedFolder, Shard, as_folder

# What decides the documents' tokens, besides the stored tokenizer.
_READING = (
    "format", "text_field", "include", "exclude", "newline_marker", "token_dtype", "split", "subset",
    "limit", "on_error", "too_long", "allow_control_tokens",
)  # fmt: skip
_DOCUMENT = np.dtype([("length", np.int64), ("placed", np.int64), ("digest", np.uint64)])


def verify(
    folder: str | os.PathLike[str] | PackedFolder, inputs: Any = None, *, progress: bool = True
) -> dict[str, Any]:
    """Raise DefragError, naming the fault, unless the folder is sound; else say what was checked.

    With `inputs`, as `pack` was given them, every source token is accounted for too.
    """
    packed, hidden = as_folder(folder), None if progress else True
    manifest, ledger = packed._manifest, packed._manifest["ledger"]
    is_blend = "sources" in manifest
    if is_blend and inputs is not None:
        raise DefragError(f"{packed.path} is a blend: verify its sources against their inputs")
    _check_files(packed, hidden)
    with tempfile.TemporaryDirectory() as scratch:
        documents = np.memmap(
            Path(scratch, "documents"), _DOCUMENT, "w+", shape=max(ledger["records"], 1)
        )
        placed = span_count = 0
        pieces = [np.array(ledger["spans_left_out"], np.int64).reshape(-1, 3)]
        for number, shard in enumerate(
            tqdm(
                packed._shards(),
                "checking spans",
                shard_count(manifest),
                disable=hidden,
                leave=False,
            )
        ):
            name = packed.path / shard_file("spans", number)
            _check_shard(shard, manifest, name)
            placed += int(shard.spans["length"].sum())
            span_count += len(shard.spans)
            if not is_blend:  # which may repeat a document, or hold only part of one
                pieces.append(_add_to_documents(documents, shard, name))
        if not is_blend:
            _check_tiling(documents, np.concatenate(pieces), pieces[0], ledger)
        if placed != ledger["tokens_placed"]:
            raise DefragError(
                f"the spans hold {placed:,} tokens, but the ledger says {ledger['tokens_placed']:,}"
            )
        if ledger["tokens_in"] + ledger["tokens_repeated"] != placed + sum(
            ledger["tokens_left_out"].values()
        ):
            raise DefragError("the ledger does not balance")
        if inputs is not None:
            _check_inputs(packed, inputs, documents, pieces[0], Path(scratch), hidden)
    return {
        "files": len(manifest["files"]),
        "chunks": len(packed),
        "spans": span_count,
        "tokens": placed,
        "against_inputs": inputs is not None,
    }


def _check_files(packed: PackedFolder, hidden: bool | None) -> None:
    manifest, faults = packed._manifest, []
    listed = manifest["files"]
    expected = {
        name
        for n in range(shard_count(manifest))
        for name in shard_files(n, manifest["has_targets"])
    }
    present = {entry.name for entry in packed.path.iterdir() if is_our_name(entry.name)}
    faults += [
        f"{name} is not in the manifest" for name in sorted((present | expected) - listed.keys())
    ]
    for name, entry in tqdm(listed.items(), "checking files", disable=hidden, leave=False):
        if name not in present:
            faults.append(f"{name} is missing")
        elif (found := describe_file(packed.path / name)) != entry:
            twin = next((other for other in listed if listed[other] == found), None)
            size = f"it has {found['bytes']:,} bytes, not {entry['bytes']:,}"
            damage = size if found["bytes"] != entry["bytes"] else "its checksum differs"
            faults.append(
                f"{name} is swapped: it holds {twin}" if twin else f"{name} is damaged: {damage}"
            )
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise DefragError(f"{packed.path}: {'; '.join(faults[:8])}{more}")


def _check_shard(shard: Shard, manifest: dict[str, Any], name: Path) -> None:
    chunk, own = _arrow.to_numbers(shard.table["chunk"]), shard.spans
    ends, steps = own["offset"] + own["length"], np.diff(own["group"], prepend=0)
    faults = {
        "spans overlap, leave a gap, or are out of order": (
            own["offset"] != running_in_chunk(spans(doc=own["doc"], chunk=chunk), own["length"])
        )
        | (np.diff(chunk, prepend=0) < 0),
        "a span is empty, or ends beyond its chunk": (own["length"] < 1)
        | (ends > manifest["chunk_size"]),
        "a span lies outside its document": (own["start"] < 0)
        | (own["start"] + own["length"] > _arrow.to_numbers(shard.table["doc_length"])),
        "its groups do not count up from 0": np.where(
            changes(chunk), own["group"] != 0, (steps < 0) | (steps > 1)
        ),
    }
    for fault, where in faults.items():
        if where.any():
            raise DefragError(f"{name}, chunk {chunk[where.argmax()]}: {fault}")
    for row, load in enumerate(ends[shard.starts[1:] - 1].tolist()):
        tokens = shard.chunks[row]
        if (tokens[load:] != manifest["pad_id"]).any() or tokens[:load].max() >= manifest[
            "tokenizer"
        ]["vocab_size"]:
            raise DefragError(
                f"{name}, chunk {shard.first_chunk + row}: its padding or its token ids are wrong"
            )


def _add_to_documents(documents: Array, shard: Shard, name: Path) -> Array:
    """Gives (doc, start, length) for the spans of cut documents."""
    doc, start, length = (shard.spans[key].copy() for key in ("doc", "start", "length"))
    if doc.min() < 0 or doc.max() >= len(documents):
        raise DefragError(f"{name}: a span names a document that the input did not have")
    whole_lengths = _arrow.to_numbers(shard.table["doc_length"])
    rows = _arrow.to_numbers(shard.table["chunk"]) - shard.first_chunk
    targets = (
        None
        if shard.targets is None
        else np.unpackbits(shard.targets, axis=1, count=shard.chunks.shape[1]).ravel()
    )
    origins = rows * shard.chunks.shape[1] + shard.spans["offset"]
    documents["length"][doc] = whole_lengths
    np.add.at(documents["placed"], doc, length)
    np.add.at(
        documents["digest"], doc, _digests(shard.chunks.ravel(), targets, origins, start, length)
    )
    return np.stack([doc, start, length], 1)[length < whole_lengths]


def _check_tiling(documents: Array, pieces: Array, left_out: Array, ledger: dict[str, Any]) -> None:
    np.add.at(documents["placed"], left_out[:, 0], left_out[:, 2])
    unseen = left_out[documents["length"][left_out[:, 0]] == 0, 0]  # left out entirely
    documents["length"][unseen] = documents["placed"][unseen]
    if len(wrong := np.flatnonzero(documents["placed"] != documents["length"])):
        length, placed, _ = documents[wrong[0]].tolist()
        fault = "a span is repeated" if placed > length else "a span is missing"
        raise DefragError(
            f"document {wrong[0]} has {length} tokens, but its spans hold {placed}: {fault}"
        )
    doc, start, length = pieces[np.lexsort((pieces[:, 1], pieces[:, 0]))].T
    if len(wrong := doc[start != running_in_chunk(spans(doc=doc, chunk=doc), length)]):
        raise DefragError(
            f"document {wrong[0]}: its spans overlap, so tokens are repeated and lost"
        )
    expected = (
        ledger["records"] - ledger["empty_documents"] - sum(ledger["records_set_aside"].values())
    )
    if (found := np.count_nonzero(documents["length"])) != expected:
        raise DefragError(f"the spans name {found:,} documents, but the ledger counts {expected:,}")


def _check_inputs(
    packed: PackedFolder,
    inputs: Any,
    documents: Array,
    left_out: Array,
    scratch: Path,
    hidden: bool | None,
) -> None:
    """Tokenized by `tokenizers` itself, so that the fast back end is audited too."""
    stored, first = packed._manifest["settings"], 0
    settings = Settings.of(packed.chunk_size, {name: stored[name] for name in _READING})
    sources = find_sources(inputs, settings, packed._tokenizer, scratch, packed.path)
    for read in tqdm(
        (r for source in sources for r in source.blocks()),
        "checking inputs",
        disable=hidden,
        leave=False,
    ):
        found, _ = tokenize_rows(rows := read(), packed._tokenizer, settings, fast=False)
        lengths = found.lengths
        targets = None if found.targets is None else found.targets.view(np.uint8)
        if len(own := documents[first : first + len(lengths)]) < len(lengths):
            raise DefragError(
                f"{rows.place(len(own))}: the folder was packed from only {len(documents):,} records"
            )
        digests = _digests(found.tokens, targets, found.offsets[:-1].copy(), 0 * lengths, lengths)
        doc, start, length = left_out[
            (left_out[:, 0] >= first) & (left_out[:, 0] < first + len(lengths))
        ].T
        if not (wrong := lengths != own["length"]).any():
            gone = _digests(
                found.tokens,
                targets,
                found.offsets[doc - first] + start,
                start.copy(),
                length.copy(),
            )
            np.subtract.at(digests, doc - first, gone)
            wrong = digests != own["digest"]
        if wrong.any():
            row = int(wrong.argmax())
            raise DefragError(
                f"{rows.place(row)}: document {first + row} has other tokens in the folder"
            )
        first += len(lengths)
    if first != len(documents):
        raise DefragError(
            f"the inputs have {first:,} records, but the folder was packed from {len(documents):,}"
        )


@kernel
def _digests(
    tokens: Array, targets: Array | None, origins: Array, starts: Array, lengths: Array
) -> Array:
    digests = np.zeros(len(lengths), np.uint64)
    for span in range(len(lengths)):
        for i in range(lengths[span]):
            value = np.uint64(tokens[origins[span] + i]) | np.uint64(
                starts[span] + i + 1
            ) << np.uint64(33)
            if targets is not None:
                value |= np.uint64(targets[origins[span] + i]) << np.uint64(32)
            value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            digests[span] += value ^ value >> np.uint64(31)
    return digests
