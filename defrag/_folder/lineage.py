"""How folders belong together: the two sides of a split, and a folder and the one that it replaces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._documents.removals import Removals, united
from .._support.errors import DefragError
from .._version import __version__
from .manifest import InputEntry, Recipe, is_packed, validation_folder
from .reader import StoredFolder


def are_twins(training: StoredFolder, validation: StoredFolder) -> bool:
    """Whether they are the two sides of one split, or copies of those."""
    are_opposite = validation.is_validation and not training.is_validation
    return are_opposite and _split_of(training) == _split_of(validation)


def _split_of(folder: StoredFolder) -> object:
    split, inputs = folder.manifest.get("split"), [entry["fingerprint"] for entry in folder.origins]
    return (split.get("name"), split["records"], inputs) if split else folder


def twin_of(folder: StoredFolder) -> StoredFolder | None:
    """Its validation folder, if that lies beside it."""
    if "split" not in folder.manifest or not is_packed(path := validation_folder(folder.location)):
        return None
    return twin if are_twins(folder, twin := StoredFolder(path)) else None


def with_twin(path: Path) -> list[StoredFolder]:
    """The packed folder there, if there is one, and its validation folder."""
    return (
        list(filter(None, [folder := StoredFolder(path), twin_of(folder)]))
        if is_packed(path)
        else []
    )


def paired(folders: Sequence[StoredFolder]) -> list[list[StoredFolder]]:
    """Each alone or with its validation folder, which is one of the others or else lies beside it."""
    pairs = [[folder] for folder in folders]
    for pair in pairs:
        if pair:
            named = next((other for other in pairs if other and are_twins(pair[0], other[0])), None)
            pair += filter(None, [named.pop() if named else twin_of(pair[0])])
    return pairs


def removals_of(folders: Sequence[StoredFolder]) -> Removals:
    return united(folder.manifest.get("removed", {}) for folder in folders)


def refuse_forgetting(output: Path, new: Sequence[StoredFolder], removed: Removals) -> None:
    """Copies of the `new` folders may replace the output only if they undo no removal and no split."""
    old = with_twin(output)
    if united([removed, removals_of(old)]) != removed:
        problem = "documents were removed from it that the input still holds"
        raise DefragError(
            f"{output} is not replaced: {problem}; remove them there too, or delete it"
        )
    if len(old) == 2 and not any(
        folder.is_validation or are_twins(folder, old[1]) for folder in new
    ):
        problem = "would be left over, and may overlap the new data"
        raise DefragError(f"{old[1].path} {problem}: delete it, or choose another folder")


def recipe_of_copy(folders: Sequence[StoredFolder], how: dict[str, Any]) -> Recipe:
    """For a command that makes one folder from others, and has no stages."""
    inputs = [InputEntry(name=str(f.path), bytes=0, fingerprint=f.layout["job"]) for f in folders]
    tokenizer = folders[0].layout["tokenizer"]
    return Recipe(
        defrag_version=__version__, settings=how, tokenizer=tokenizer, inputs=inputs, stages=[]
    )
