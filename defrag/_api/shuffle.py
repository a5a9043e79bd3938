"""`shuffle`: re-order and re-shard a packed folder, or blend several.

Their chunks are dealt onto piles on disk, and each pile is then sorted into a shard.
"""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .._documents.fields import merged_types, span_bytes
from .._documents.ledger import blended
from .._folder.lineage import (
    recipe_of_copy,
    refuse_forgetting,
    refuse_overlap,
    removals_of,
    replaced_at,
)
from .._folder.manifest import LEFT_OUT, SET_ASIDE, TOKENIZER, Manifest, PackRun, shard_count
from .._folder.output import STAGED, output_folder
from .._folder.reader import StoredFolder, refuse_unlike
from .._folder.report import StoredReport, figures
from .._folder.shards import Chunks, chunks_per_shard, span_table, write_shard
from .._options.options import Exhausted, StrPath
from .._packed_folder import Folder, PackedFolder, stored
from .._plan.counts import Tally, tally, total
from .._plan.plan import SPAN_DTYPE
from .._serve.context import with_context
from .._serve.order import Blend
from .._support import arrow
from .._support.arrays import Array, offsets_of, rows_by_value
from .._support.errors import DefragError, checked, with_progress
from .._support.files import digest_of, local_output, naming

_PLANNED = SPAN_DTYPE.names or ()


def shuffle(
    folders: Folder | Sequence[Folder],
    output: StrPath,
    *,
    weights: Sequence[float] | None = None,
    exhausted: Exhausted | None = None,
    seed: int = 0,
    shard_chunks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> PackedFolder:
    """Shuffle and re-shard a packed folder, or blend several `folders`, into `output`, and open it.

    Args:
        weights: The folders' shares of chunks. By default every chunk comes once.
        exhausted: When a folder runs out: end there, start it again, or go on without it.
            Needed with weights, since each of these gives something up.
        seed: Of the shuffle.
        shard_chunks: Chunks in each file.
        overwrite: Replace an existing output.
        progress: Show progress on a terminal.
    """
    given: Any = folders if isinstance(folders, list | tuple) else [folders]
    if exhausted not in (None, "stop") and weights is None:
        raise DefragError("--exhausted has no effect without --weights")
    with output_folder(local_output(output), overwrite) as folder:
        refuse_unlike(inputs := list(map(stored, given)), same_size=True)
        if len(inputs) > 1 and any(own.is_blend for own in inputs):
            raise DefragError("a blend cannot be blended again: name all the folders at once")
        if len({own.layout["job"] for own in inputs}) < len(inputs):
            raise DefragError("one packing is named twice; give it a larger weight instead")
        refuse_forgetting(replaced := replaced_at(folder.path), inputs, removals_of(inputs))
        refuse_overlap(replaced[1:], inputs)
        blend = Blend(list(map(len, inputs)), weights, exhausted, seed)
        if shard_chunks is None:
            shard_chunks = min(_usual_shard(own, len(blend)) for own in inputs)
        step = checked("shard_chunks", shard_chunks, kind=int, low=-(-len(blend) // 100_000))
        how: dict[str, Any] = {
            "seed": seed,
            "weights": blend.weights.tolist(),
            "shard_chunks": step,
        }
        how["exhausted"] = exhausted or ("stop" if weights is None else "reweigh")
        recipe = recipe_of_copy(inputs, how)
        if not folder.has_made(recipe, inputs):
            manifest = inputs[0].manifest | {
                "job": digest_of(recipe),
                "shuffled": how,
                "recipe": None,
            }
            manifest |= {"chunks": len(blend), "chunks_per_shard": step}
            (work,) = folder.begin(recipe)
            folder.publish(_shuffled(inputs, blend, manifest, work, progress))
    return PackedFolder(output)


def _usual_shard(folder: StoredFolder, chunks: int) -> int:
    spans = folder.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] * chunks
    field_bytes = span_bytes((first := folder.shard(0)).table).sum() * chunks // len(first)
    return chunks_per_shard(chunks, int(spans), int(field_bytes), folder.chunk_size)


def _shuffled(
    inputs: list[StoredFolder], blend: Blend, manifest: Manifest, work: Path, progress: bool
) -> Manifest:
    """`manifest` is the first folder's, with the new layout. Gives it complete."""
    for stale in work.glob("pile-*"):
        stale.unlink()
    drawn = _deal(inputs, blend, manifest["chunks_per_shard"], work, progress)
    files, tallies = {}, []
    for name in (TOKENIZER,) if len(inputs) > 1 else (TOKENIZER, SET_ASIDE, LEFT_OUT):
        if name in manifest["files"]:
            inputs[0].checked_file(name)
            files[name] = manifest["files"][name]
            inputs[0].link(name, work / STAGED)
    for shard in with_progress(range(shard_count(manifest)), "writing", progress):
        chunks = _sorted_pile(work / f"pile-{shard}", manifest["has_targets"])
        chunks.tokens[~chunks.real] = manifest["pad_id"]
        files |= write_shard(work / STAGED, shard, chunks)
        tallies.append(tally(chunks.plan(), manifest["chunk_size"], len(chunks)))
    manifest = manifest | {"files": files}
    if len(inputs) > 1:
        manifest = _blended(manifest, inputs, blend, total(tallies), drawn)
        manifest["report"] = with_context(manifest, work / STAGED)
    return manifest


def _deal(inputs: list[StoredFolder], blend: Blend, step: int, work: Path, progress: bool) -> int:
    """Append each chunk to the pile of its new shard. Gives the tokens drawn, without repeats."""
    corpora, numbers = blend.stretch(0, len(blend), 0, stored_first=False)
    drawn, earlier_inputs = 0, 0
    fields = dict.fromkeys(field.column for folder in inputs for field in folder.fields)
    for corpus, folder in enumerate(inputs):
        (places,) = np.nonzero(corpora == corpus)
        shards, rows = np.divmod(numbers[places], folder.layout["chunks_per_shard"])
        for number, at in with_progress(list(rows_by_value(shards)), "dealing", progress):
            shard = folder.shard(number)
            drawn += int(shard.loads[np.unique(rows[at])].sum())
            for pile, among in rows_by_value(places[at] // step):
                batch = shard.take(rows[at[among]])
                batch = replace(batch, numbers=places[at[among]])
                plan, table = batch.plan(), batch.table
                plan["chunk"] = np.repeat(batch.numbers, np.diff(batch.starts))
                others = {n: table[n] for n in table.column_names if n not in _PLANNED}
                if len(inputs) > 1:
                    others = {
                        "id": table["id"],
                        "input": arrow.from_numbers(batch.column("input") + earlier_inputs),
                        "line": table["line"],
                        **{name: arrow.texts(table, name) for name in fields},
                        "source": arrow.from_numbers(np.full(len(table), corpus)),
                    }
                _append(work / f"pile-{pile}", replace(batch, table=span_table(plan, **others)))
        earlier_inputs += len(folder.manifest["inputs"])
    return drawn


def _append(pile: Path, batch: Chunks) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.table.schema) as writer:
        writer.write_table(batch.table)
    bits = np.zeros(0, np.uint8) if batch.target_bits is None else batch.target_bits
    counts = np.stack([batch.numbers, np.diff(batch.starts)], 1)
    with naming(pile), pile.open("ab") as file:
        for array in (batch.tokens, bits, np.frombuffer(sink.getvalue(), np.uint8), counts):
            np.save(held := io.BytesIO(), array)  # into a file, it would hide why a write failed
            file.write(held.getbuffer())


def _sorted_pile(pile: Path, has_targets: bool) -> Chunks:
    arrays: list[Array] = []
    with pile.open("rb") as file:
        while file.peek(1):
            arrays.append(np.load(file))
    pile.unlink()
    table = pa.concat_tables([pa.ipc.open_stream(pa.py_buffer(d)).read_all() for d in arrays[2::4]])
    bits = np.concatenate(arrays[1::4]) if has_targets else None
    numbers, counts = np.concatenate(arrays[3::4]).T
    chunks = Chunks(np.concatenate(arrays[::4]), bits, table, offsets_of(counts), numbers)
    return chunks.take(np.argsort(numbers))


def _blended(
    first: Manifest, inputs: list[StoredFolder], blend: Blend, counts: Tally, drawn: int
) -> Manifest:
    manifests, size = [folder.manifest for folder in inputs], first["chunk_size"]
    shares = blend.shares([str(folder.path) for folder in inputs])
    packed = figures(counts, size, any(m["report"]["retriever"] for m in manifests))
    packed |= {"needless_cuts": None, "near_duplicates": None, "near_duplicates_kept_apart": None}
    note = "source {}: {folder}, asked {asked:.1%}, got {actual:.1%} in {passes:.2f} passes"
    notes = [note.format(number, **share) for number, share in enumerate(shares)]
    report = StoredReport(
        strategy="blend", retriever=None, chunk_size=size, packed=packed, random=None, notes=notes
    )
    sources: list[Any] = [
        {**share, **{key: m.get(key) for key in PackRun.__annotations__ if key in m}}
        for share, m in zip(shares, manifests, strict=True)
    ]
    first.pop("split", None)
    first.pop("ties", None)
    return first | {
        "inputs": [entry for manifest in manifests for entry in manifest["inputs"]],
        "settings": {},
        "sources": sources,
        "fields": merged_types(m.get("fields", {}) for m in manifests),
        "report": report,
        "ledger": blended((m["ledger"] for m in manifests), drawn, counts["tokens"]),
        "removed": removals_of(inputs),
    }
