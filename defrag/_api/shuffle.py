"""`shuffle`: re-order and re-shard a packed folder, or blend several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._folder.manifest import InputEntry, Recipe
from .._folder.output import output_folder
from .._folder.reader import refuse_unlike
from .._folder.shards import chunks_per_shard
from .._options.options import Exhausted, StrPath
from .._run.shuffling import reshuffle
from .._serve.order import Blend
from .._support.errors import DefragError, checked
from .._support.files import digest_of
from .._version import __version__
from .folder import Folder, PackedFolder, stored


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
    refuse_unlike(inputs := list(map(stored, given)), same_size=True)
    if len(inputs) > 1 and any(folder.is_blend for folder in inputs):
        raise DefragError("a blend cannot be blended again: name all the folders at once")
    if len({folder.layout["job"] for folder in inputs}) < len(inputs):
        raise DefragError("one packing is named twice; give it a larger weight instead")
    blend, first = Blend(list(map(len, inputs)), weights, exhausted, seed), inputs[0].manifest
    if shard_chunks is None:
        mean = max(f.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] for f in inputs)
        shard_chunks = chunks_per_shard(len(blend), int(mean * len(blend)), first["chunk_size"])
    step = checked("shard_chunks", shard_chunks, kind=int, low=-(-len(blend) // 100_000))
    shares = blend.weights.tolist()
    how = {"seed": seed, "weights": shares, "exhausted": exhausted, "shard_chunks": step}
    tokenizer = first["tokenizer"]
    names = [InputEntry(name=str(f.path), bytes=0, fingerprint=f.layout["job"]) for f in inputs]
    recipe = Recipe(
        defrag_version=__version__, settings=how, tokenizer=tokenizer, inputs=names, stages=[]
    )
    manifest = first | {"job": digest_of(recipe), "chunks": len(blend), "chunks_per_shard": step}
    manifest["shuffled"] = how
    with output_folder(Path(output), overwrite) as folder:
        if work := folder.begin(recipe):
            folder.publish(reshuffle(inputs, blend, manifest, work, None if progress else True))
    return PackedFolder(output)
