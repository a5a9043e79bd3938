"""`shuffle`: re-order and re-shard a packed folder, or blend several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._documents.fields import span_bytes
from .._folder.lineage import recipe_of_copy, refuse_forgetting, removals_of
from .._folder.output import output_folder
from .._folder.reader import StoredFolder, refuse_unlike
from .._folder.shards import chunks_per_shard
from .._options.options import Exhausted, StrPath
from .._packed_folder import Folder, PackedFolder, stored
from .._run.shuffling import reshuffle
from .._serve.order import Blend
from .._support.errors import DefragError, checked
from .._support.files import digest_of


def shuffle(
    folders: Folder | Sequence[Folder],
    output: StrPath,
    *,
    weights: Sequence[float] | None = None,
    exhausted: Exhausted = "stop",
    seed: int = 0,
    shard_chunks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> PackedFolder:
    """Shuffle and re-shard a packed folder, or blend several `folders`, into `output`, and open it.

    Args:
        weights: The folders' shares of chunks. By default every chunk comes once.
        exhausted: When a folder runs out: end there, start it again, or go on without it.
        seed: Of the shuffle.
        shard_chunks: Chunks in each file.
        overwrite: Replace an existing output.
        progress: Show progress on a terminal.
    """
    given: Any = folders if isinstance(folders, list | tuple) else [folders]
    with output_folder(Path(output), overwrite) as folder:
        refuse_unlike(inputs := list(map(stored, given)), same_size=True)
        if len(inputs) > 1 and any(own.is_blend for own in inputs):
            raise DefragError("a blend cannot be blended again: name all the folders at once")
        if len({own.layout["job"] for own in inputs}) < len(inputs):
            raise DefragError("one packing is named twice; give it a larger weight instead")
        refuse_forgetting(folder.path, inputs[:1] if len(inputs) == 1 else [], removals_of(inputs))
        blend, first = Blend(list(map(len, inputs)), weights, exhausted, seed), inputs[0].manifest
        if shard_chunks is None:
            shard_chunks = min(_usual_shard(own, len(blend)) for own in inputs)
        step = checked("shard_chunks", shard_chunks, kind=int, low=-(-len(blend) // 100_000))
        shares = blend.weights.tolist()
        how = {"seed": seed, "weights": shares, "exhausted": exhausted, "shard_chunks": step}
        recipe = recipe_of_copy(inputs, how)
        if not folder.has_made(recipe, inputs):
            manifest = first | {"job": digest_of(recipe), "shuffled": how}
            manifest |= {"chunks": len(blend), "chunks_per_shard": step}
            (work,) = folder.begin(recipe)
            folder.publish(reshuffle(inputs, blend, manifest, work, None if progress else True))
    return PackedFolder(output)


def _usual_shard(folder: StoredFolder, chunks: int) -> int:
    spans = folder.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] * chunks
    field_bytes = span_bytes((first := folder.shard(0)).table).sum() * chunks // len(first)
    return chunks_per_shard(chunks, int(spans), int(field_bytes), folder.chunk_size)
