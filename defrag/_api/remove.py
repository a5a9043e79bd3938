"""`remove`: take documents out of a packed folder, and leave all else where it is."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from .._documents.removals import has_id, united
from .._folder.lineage import recipe_of_copy, refuse_forgetting, removals_of, with_twin
from .._folder.output import output_folder
from .._folder.reader import StoredFolder
from .._options.described import described
from .._options.options import StrPath
from .._packed_folder import Folder, stored
from .._plan.counts import total
from .._run.removing import Removed, without
from .._support.errors import DefragError, log
from .._support.files import digest_of


@described
def remove(
    folder: Folder,
    output: StrPath,
    *,
    ids: str | Iterable[str | int] = (),
    id_files: Iterable[StrPath] = (),
    overwrite: bool = False,
    progress: bool = True,
) -> Removed:
    """Write the packed `folder` to `output` without the documents that have these `ids`.

    Every chunk keeps its number, so a loader's saved state resumes on the result. A validation
    folder beside it is written in the same way, beside the output.

    Args:
        id_files: Files with further ids, one a line; "-" is standard input.
        overwrite: Replace an existing output, which may be the folder itself.
        progress: Show progress on a terminal.
    """
    if isinstance(ids, os.PathLike):
        raise DefragError("ids must be the ids themselves; a file of them goes into id_files")
    wanted = list(map(str, [ids] if isinstance(ids, str | int) else ids))
    files = [id_files] if isinstance(id_files, str | os.PathLike) else id_files
    lines = [line for file in files for line in _lines(file)]
    if not wanted + lines:
        raise DefragError("name the documents to remove, with --ids or --id")
    with output_folder(Path(output), overwrite) as target:
        if len(sides := with_twin(stored(folder))) == 2:
            target.claim_validation()
        wanted = list(dict.fromkeys(wanted + _meant(lines, sides)))
        state = [side.manifest["files"] for side in sides]
        target.begin(recipe_of_copy(sides, {"ids": digest_of(wanted), "files": digest_of(state)}))
        places, hidden = zip(sides, target.staged, strict=True), None if progress else True
        found = [without(side, set(wanted), staged, hidden) for side, staged in places]
        if not (first := found[0].manifest):
            raise DefragError("that would remove every document")
        removed = united([removals_of(sides), *(own.removals for own in found)])
        refuse_forgetting(target.path, sides, removed)
        matched = {name for own in found for name in own.matched}
        manifests = [own.manifest | {"removed": removed} for own in found if own.manifest]
        for entry in (entry for manifest in manifests for entry in manifest["inputs"]):
            if entry["name"] in matched:  # a file that was named by itself has its name for an id
                entry["name"] = "(removed)"
        target.publish(*manifests)
    if unmatched := [name for name in wanted if name not in matched]:
        is_lone = "split" in first and len(sides) == 1
        hint = "; they may be on its other side" if is_lone else ""
        log.warning("%d of the ids match nothing%s", len(unmatched), hint)
    counts = total(own.counts for own in found)
    return cast(Removed, {n: counts[n] for n in Removed.__annotations__} | {"unmatched": unmatched})


def _lines(file: StrPath) -> list[str]:
    import click

    try:
        with click.open_file(os.fspath(file), encoding="utf-8-sig") as lines:
            return [line.removesuffix("\n") for line in lines if line.strip()]
    except UnicodeDecodeError as error:
        raise DefragError(f"{file}: not valid UTF-8; save it as UTF-8") from error


def _meant(lines: list[str], folders: list[StoredFolder]) -> list[str]:
    """Spaces around a line are taken for a slip, unless a document has or had an id with them."""
    spaced, removed = {line for line in lines if line != line.strip()}, removals_of(folders)
    exact = {line for line in spaced if has_id(removed, line)}
    for shard in (shard for folder in folders if spaced for shard in folder.shards()):
        exact |= spaced.intersection(shard.table["id"].to_pylist())
    return [line if line in exact else line.strip() for line in lines]
