"""`shuffle`: re-order and re-shard a packed folder, or blend several.

Their spans are dealt onto piles on disk, and each pile is then sorted into a shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np
import pyarrow as pa

from defrag.batches.order import Blend
from defrag.documents.buffer import merged_types, span_bytes
from defrag.documents.table import ledger_of_blend
from defrag.folder.context import with_context
from defrag.folder.lineage import (
    recipe_of_copy,
    refuse_forgetting,
    refuse_overlap,
    removals_of,
    replaced_at,
)
from defrag.folder.manifest import (
    LEFT_OUT,
    SET_ASIDE,
    TOKENIZER,
    Layout,
    Manifest,
    PackRun,
    shard_count,
)
from defrag.folder.output import STAGED, output_folder
from defrag.folder.pieces import assembled_shard, with_tokens
from defrag.folder.reader import StoredFolder, refuse_unlike
from defrag.folder.report import StoredReport, figures
from defrag.folder.shards import Chunks, chunks_per_shard, span_table, write_shard
from defrag.options import Exhausted, StrPath, described
from defrag.packed_folder import Folder, PackedFolder, stored
from defrag.plan.spans import SPAN_DTYPE, Tally, tally, total
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    numbers_to_arrow,
    offsets_of,
    ranges,
    text_column,
)
from defrag.support.errors import DefragError, checked
from defrag.support.external_shuffle import Dealt, Pile, Piles, loads, piles
from defrag.support.files import Checksum, digest_of
from defrag.support.workers import Running, Workers, start_workers

_PLANNED = SPAN_DTYPE.names or ()


@described
def shuffle(
    folders: Folder | Sequence[Folder],
    output: StrPath,
    *,
    weights: Sequence[float] | None = None,
    exhausted: Exhausted | None = None,
    seed: int = 0,
    shard_chunks: int | None = None,
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[Running],
) -> PackedFolder:
    """Shuffle and re-shard a packed folder, or blend several `folders`, into `output`, and open it.

    Args:
        weights: The folders' shares of chunks. By default every chunk comes once.
        exhausted: When a folder runs out: end there, start it again, or go on without it.
            Needed with weights, since each of these gives something up.
        seed: Of the shuffle.
        shard_chunks: Chunks in each file.
        overwrite: Replace an existing output.
        work: As for `pack`, if the output is a URL.
    """
    given: Any = folders if isinstance(folders, list | tuple) else [folders]
    if exhausted not in (None, "stop") and weights is None:
        raise DefragError("--exhausted has no effect without --weights")
    with (
        start_workers(**options) as threads,
        output_folder(output, overwrite, threads, work) as folder,
    ):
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
            (scratch,) = folder.begin(recipe)
            with threads.sized(lambda: 2 * len(blend) * inputs[0].chunk_size) as workers:
                manifest = _shuffled(inputs, blend, manifest, scratch, workers)
            folder.publish(manifest)
    return PackedFolder(output)


def _usual_shard(folder: StoredFolder, chunks: int) -> int:
    spans = folder.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] * chunks
    field_bytes = span_bytes((first := folder.shard(0)).table).sum() * chunks // len(first)
    return chunks_per_shard(chunks, int(spans), int(field_bytes), folder.chunk_size)


def _shuffled(
    inputs: list[StoredFolder], blend: Blend, manifest: Manifest, work: Path, workers: Workers
) -> Manifest:
    """`manifest` is the first folder's, with the new layout. Gives it complete."""
    files, tallies, staged = {}, [], work / STAGED
    for name in (TOKENIZER,) if len(inputs) > 1 else (TOKENIZER, SET_ASIDE, LEFT_OUT):
        if name in manifest["files"]:
            inputs[0].checked_file(name)
            files[name] = manifest["files"][name]
            inputs[0].link(name, staged)
    layout = cast(Layout, {key: dict(manifest)[key] for key in Layout.__annotations__})
    with piles(work / "piles", shard_count(layout), workers, in_sections=True) as new:
        dealers = _dealers(inputs, blend, layout["chunks_per_shard"], new, workers.count)
        dealt, drawn = zip(*workers.run("dealing", _Dealer.deal, dealers), strict=True)
        tasks = [(layout, staged, shard, dealers[0][0]) for shard in range(new.count)]
        for own, counts in new.each(workers, "writing", _write, dealt, tasks, "shard"):
            files |= own
            tallies.append(counts)
    manifest = manifest | {"files": files}
    if len(inputs) > 1:
        manifest = _blended(manifest, inputs, blend, total(tallies), sum(drawn))
        manifest["report"] = with_context(manifest, staged.joinpath, workers)
    return manifest


@dataclass(frozen=True)
class _Dealer:
    """Puts the spans of one folder on the piles of their new shards."""

    folder: StoredFolder
    corpus: int
    blend: Blend
    step: int
    piles: Piles
    #: In a blend: the inputs of the folders before this one, and the columns of all their fields.
    blended: tuple[int, list[str]] | None

    def deal(self, shards: range, laps: range) -> tuple[list[Dealt], int]:
        """In these passes over the folder. Also gives the tokens drawn, without repeats."""
        table, places, drawn = self.spans(shards, laps)
        name = f"{self.corpus}-{shards.start}-{laps.start}"
        return self.piles.deal(name, table, places // self.step), drawn

    def spans(self, numbers: range, laps: range) -> tuple[Any, Array, int]:
        tables, chunks, drawn = [], [], 0
        for shard in map(self.folder.shard, numbers):
            rows, places = self.blend.places(self.corpus, shard.numbers, laps)
            drawn += 0 if laps.start else int(shard.loads[np.unique(rows)].sum())
            counts = np.diff(shard.starts)[rows]
            spans = ranges(shard.starts[rows], counts)
            tables.append(self._renumbered(shard, spans, np.repeat(places, counts)))
            chunks.append(np.repeat(shard.numbers[rows], counts))
        places = arrow_to_numpy((table := pa.concat_tables(tables))["chunk"])
        table = table.take(numbers_to_arrow(order := np.argsort(places, kind="stable")))
        return with_tokens(table, self.folder, np.concatenate(chunks)[order]), places[order], drawn

    def _renumbered(self, shard: Chunks, rows: Array, places: Array) -> Any:
        plan, table = shard.plan()[rows], shard.table.take(numbers_to_arrow(rows))
        plan["chunk"] = places
        if not self.blended:
            return span_table(
                plan, **{n: table[n] for n in table.column_names if n not in _PLANNED}
            )
        earlier_inputs, fields = self.blended
        others = {
            "id": table["id"],
            "input": numbers_to_arrow(shard.column("input")[rows] + earlier_inputs),
            "line": table["line"],
            **{name: text_column(table, name) for name in fields},
            "source": numbers_to_arrow(np.full(len(table), self.corpus)),
        }
        return span_table(plan, **others)


def _dealers(
    inputs: list[StoredFolder], blend: Blend, step: int, new: Piles, workers: int
) -> list[tuple[_Dealer, range, range]]:
    fields = list(dict.fromkeys(field.column for folder in inputs for field in folder.fields))
    earlier, found = offsets_of([len(folder.manifest["inputs"]) for folder in inputs]).tolist(), []
    for corpus, folder in enumerate(inputs):
        blended = (earlier[corpus], fields) if len(inputs) > 1 else None
        dealer, sizes = (
            _Dealer(folder, corpus, blend, step, new, blended),
            folder.shard_bytes(),
        )
        # A small folder may be repeated many times, and a task then takes some of its passes.
        for laps in loads([sum(sizes)] * max(-(-int(blend.counts[corpus]) // len(folder)), 1)):
            found += [(dealer, run, laps) for run in loads(np.array(sizes) * len(laps), workers)]
    return found


def _write(
    layout: Layout, staged: Path, shard: int, dealer: _Dealer, pile: Pile
) -> tuple[dict[str, Checksum], Tally]:
    if (table := pile.table()) is None:  # all its chunks were emptied by a removal
        table, _, _ = dealer.spans(range(1), range(0))
    chunks = assembled_shard(table, layout, shard)
    return write_shard(staged, shard, chunks), tally(
        chunks.plan(), layout["chunk_size"], len(chunks)
    )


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
        "ledger": ledger_of_blend((m["ledger"] for m in manifests), drawn, counts["tokens"]),
        "removed": removals_of(inputs),
    }
