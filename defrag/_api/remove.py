"""`remove`: take documents out of a packed folder, and leave all else where it is."""

import os
from collections.abc import Iterable
from pathlib import Path

from .._folder.manifest import InputEntry, Recipe, validation_folder
from .._folder.output import STAGED, output_folder
from .._options.described import described
from .._options.options import StrPath
from .._run.removing import Removed, without
from .._support.errors import DefragError, log
from .._support.files import digest_of
from .._version import __version__
from .folder import Folder, stored


@described
def remove(
    folder: Folder,
    output: StrPath,
    *,
    ids: str | Iterable[str | int],
    overwrite: bool = False,
    progress: bool = True,
) -> Removed:
    """Write the packed `folder` to `output` without the documents that have these `ids`.

    Every chunk keeps its number, so a loader's saved state resumes on the result.

    Args:
        overwrite: Replace an existing output, which may be the folder itself.
        progress: Show progress on a terminal.
    """
    if isinstance(ids, os.PathLike):
        raise DefragError("ids must be the ids themselves, not a file of them")
    wanted = list(dict.fromkeys(map(str, [ids] if isinstance(ids, str | int) else ids)))
    if not wanted:
        raise DefragError("name the documents to remove, with --ids or --id")
    with output_folder(Path(output), overwrite) as target:
        packed = stored(folder)
        entry = InputEntry(name=str(packed.path), bytes=0, fingerprint=digest_of(packed.manifest))
        recipe = Recipe(
            defrag_version=__version__, settings={"ids": digest_of(wanted)}, inputs=[entry],
            tokenizer=packed.layout["tokenizer"], stages=[],
        )  # fmt: skip
        if not (work := target.begin(recipe)):
            raise DefragError(f"{output} is done: an interrupted run had already written it")
        manifest, removed = without(packed, wanted, work / STAGED, None if progress else True)
        target.publish(manifest)
    if count := len(removed["unmatched"]):
        beside = validation_folder(packed.path)
        hint = f"; they may be in {beside}" * ("split" in manifest and beside.exists())
        log.warning("%d of the ids match nothing%s", count, hint)
    return removed
