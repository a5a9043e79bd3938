"""`shuffle`: deal the chunks of packed folders onto piles on disk, then sort each pile into a shard."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from .. import _arrow
from .._arrays import Array, rows_by_value
from .._errors import DefragError
from .._evaluate.tally import figures, tally, total
from .._files import atomic, describe_file, digest_of
from .._folder.manifest import SET_ASIDE, TOKENIZER, shard_count
from .._folder.order import Blend
from .._folder.output import STAGED, output_folder
from .._folder.reader import Folder, PackedFolder, as_folder, refuse_unlike
from .._folder.shards import chunks_per_shard, write_shard
from .._plan.plan import SPAN_DTYPE, spans
from .._settings import checked
from .._version import __version__
from .batches import Batch


def shuffle(
    folders: Folder | Sequence[Folder],
    output: str | os.PathLike[str],
    *,
    weights: Sequence[float] | None = None,
    exhausted: str = "stop",
    seed: int = 0,
    shard_chunks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> PackedFolder:
    """Shuffle and re-shard a packed folder, or blend several, into `output`, and open it."""
    given: Any = folders if isinstance(folders, list | tuple) else [folders]
    inputs = [as_folder(folder) for folder in given]
    refuse_unlike(inputs, "tokenizer", "has_targets", "chunk_size")
    if len(inputs) > 1 and any("sources" in folder._manifest for folder in inputs):
        raise DefragError("a blend cannot be blended again: name all the folders at once")
    if len({folder._manifest["job"] for folder in inputs}) < len(inputs):
        raise DefragError("one packing is named twice; give it a larger weight instead")
    blend = Blend([len(folder) for folder in inputs], weights, exhausted, seed)
    first = inputs[0]._manifest
    if shard_chunks is None:
        per_chunk = max(
            folder.report()["packed"]["fragments_per_chunk"]["mean"] for folder in inputs
        )
        shard_chunks = chunks_per_shard(
            len(blend), int(per_chunk * len(blend)), first["chunk_size"]
        )
    step = checked("shard_chunks", shard_chunks, kind=int, low=-(-len(blend) // 100_000))
    how = {
        "seed": seed,
        "weights": blend.weights.tolist(),
        "exhausted": exhausted,
        "shard_chunks": step,
    }
    job = {
        "defrag_version": __version__,
        "settings": how,
        "inputs": [{"name": str(f.path), "job": f._manifest["job"]} for f in inputs],
    }
    manifest = first | {
        "job": digest_of(job),
        "chunks": len(blend),
        "chunks_per_shard": step,
        "shuffled": how,
    }
    hidden = None if progress else True

    with output_folder(Path(output), overwrite) as folder:
        if work := folder.begin(job):
            for stale in work.glob("pile-*"):
                stale.unlink()
            drawn = _deal(inputs, blend, step, work, hidden)
            files, tallies = _copied_files(inputs, work / STAGED), []
            for shard in tqdm(range(shard_count(manifest)), "writing", disable=hidden, leave=False):
                batch = _sorted_pile(
                    work / f"pile-{shard}", first["chunk_size"], first["has_targets"]
                )
                chunks = np.where(batch.real, batch.chunks, first["pad_id"]).astype(first["dtype"])
                targets = None if batch.targets is None else np.packbits(batch.targets, axis=1)
                files |= write_shard(work / STAGED, shard, chunks, batch.table, targets)
                tallies.append(
                    tally(
                        spans(**{n: batch.column(n) for n in SPAN_DTYPE.names or ()}),
                        first["chunk_size"],
                    )
                )
            if len(inputs) > 1:
                manifest |= _blended(inputs, blend, total(tallies), drawn)
            folder.publish(manifest | {"files": files})
    return PackedFolder(output)


def _deal(
    inputs: list[PackedFolder], blend: Blend, step: int, work: Path, hidden: bool | None
) -> int:
    """Append each chunk to the pile of its new shard. Gives the tokens drawn, without repeats."""
    corpora, numbers = blend.stretch(0, len(blend), 0, stored_first=False)
    drawn = earlier_inputs = 0
    for corpus, folder in enumerate(inputs):
        positions, manifest = np.flatnonzero(corpora == corpus), folder._manifest
        shards = list(rows_by_value(numbers[positions] // manifest["chunks_per_shard"]))
        for number, at in tqdm(shards, "dealing", disable=hidden, leave=False):
            shard = folder._load_checked(number)
            rows = numbers[positions[at]] - shard.first_chunk
            drawn += int(
                np.add.reduceat(shard.spans["length"], shard.starts[:-1])[np.unique(rows)].sum()
            )
            for pile, among in rows_by_value(positions[at] // step):
                batch = Batch.of(shard, rows[among])
                columns = dict(zip(batch.table.column_names, batch.table.columns, strict=True))
                columns["chunk"] = _arrow.from_numbers(
                    np.repeat(positions[at[among]], np.diff(batch.starts))
                )
                if len(inputs) > 1:
                    columns.pop("within", None)
                    columns["input"] = _arrow.from_numbers(batch.column("input") + earlier_inputs)
                    columns["source"] = _arrow.from_numbers(np.full(len(batch.table), corpus))
                _append(work / f"pile-{pile}", batch, pa.table(columns))
        earlier_inputs += len(manifest["inputs"])
    return drawn


def _append(pile: Path, batch: Batch, table: Any) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    targets = np.zeros(0, np.uint8) if batch.targets is None else np.packbits(batch.targets, axis=1)
    with pile.open("ab") as file:
        for array in (batch.chunks, targets, np.frombuffer(sink.getvalue(), np.uint8)):
            np.save(file, array)


def _sorted_pile(pile: Path, chunk_size: int, has_targets: bool) -> Batch:
    arrays: list[Array] = []
    with pile.open("rb") as file:
        while file.peek(1):
            arrays.append(np.load(file))
    pile.unlink()
    table = pa.concat_tables(
        [pa.ipc.open_stream(pa.py_buffer(data)).read_all() for data in arrays[2::3]]
    )
    chunk = _arrow.to_numbers(table["chunk"])
    order = np.argsort(chunk[_arrow.to_numbers(table["offset"]) == 0])
    targets = (
        np.unpackbits(np.concatenate(arrays[1::3])[order], axis=1, count=chunk_size).view(bool)
        if has_targets
        else None
    )
    return Batch(
        np.concatenate(arrays[::3])[order],
        table.take(_arrow.from_numbers(np.argsort(chunk, kind="stable"))),
        targets,
    )


def _copied_files(inputs: list[PackedFolder], staged: Path) -> dict[str, Any]:
    names = [
        n
        for n in (TOKENIZER, SET_ASIDE)[: 1 if len(inputs) > 1 else 2]
        if n in inputs[0]._manifest["files"]
    ]
    for name in names:
        with (inputs[0].path / name).open("rb") as old, atomic(staged / name) as new:
            shutil.copyfileobj(old, new)
    return {name: describe_file(staged / name) for name in names}


def _blended(inputs: list[PackedFolder], blend: Blend, counts: Any, drawn: int) -> dict[str, Any]:
    """The parts of the manifest in which a blend differs from its first folder."""
    manifests = [folder._manifest for folder in inputs]
    available = sum(manifest["ledger"]["tokens_placed"] for manifest in manifests)
    shares = blend.shares([str(folder.path) for folder in inputs])
    packed = figures(counts, inputs[0].chunk_size, any(m["report"]["retriever"] for m in manifests))
    unknown = dict.fromkeys(("needless_cuts", "near_duplicates", "near_duplicates_kept_apart"))
    notes = [
        "source {}: {folder}, asked {asked:.1%}, got {actual:.1%} in {passes:.2f} passes".format(
            n, **s
        )
        for n, s in enumerate(shares)
    ]
    return {
        "inputs": [entry for manifest in manifests for entry in manifest["inputs"]],
        "settings": {},
        "sources": [
            share | {key: m[key] for key in ("settings", "ledger")}
            for share, m in zip(shares, manifests, strict=True)
        ],
        "report": {
            "strategy": "blend",
            "retriever": None,
            "chunk_size": inputs[0].chunk_size,
            "packed": packed | unknown,
            "random": None,
            "notes": notes,
        },
        "ledger": {
            **{
                key: sum(m["ledger"][key] for m in manifests)
                for key in (
                    "records",
                    "empty_documents",
                    "examples_truncated",
                    "examples_with_control_tokens",
                )
            },
            "records_set_aside": total(m["ledger"]["records_set_aside"] for m in manifests),
            "tokens_in": available,
            "tokens_repeated": counts["tokens"] - drawn,
            "tokens_placed": counts["tokens"],
            "tokens_left_out": {"not drawn by the blend": available - drawn}
            if available > drawn
            else {},
            "spans_left_out": [],
        },
    }
