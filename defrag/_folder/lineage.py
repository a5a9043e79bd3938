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


def with_twin(folder: StoredFolder) -> list[StoredFolder]:
    """It, and its validation folder if that lies beside it."""
    return list(filter(None, [folder, twin_of(folder)]))


def replaced_at(path: Path) -> list[StoredFolder]:
    return with_twin(StoredFolder(path)) if is_packed(path) else []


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
    if united([removed, removals_of(old := replaced_at(output))]) != removed:
        problem = f"{output} is not replaced: documents were removed from it that the input holds"
        raise DefragError(f"{problem}; remove them there too, or delete it")
    for twin in old[1:]:
        if len(new) < 2 and not any(are_twins(folder, twin) for folder in new):
            problem = f"{twin.path} would be left over, and may overlap the new data"
            raise DefragError(f"{problem}: delete it, or choose another folder")


def refuse_losing(twin: StoredFolder, inputs: list[StoredFolder], is_chosen: bool) -> None:
    """The output's validation folder is neither lost, nor left beside data that may overlap it."""
    problem = f"the output holds documents out in {twin.path}"
    if not is_chosen:
        advice = "pass --validation again, or --validation none to train on all and delete it"
        raise DefragError(f"{problem}: {advice}")
    if any(are_twins(own, twin) for own in inputs) and not any(f.is_validation for f in inputs):
        raise DefragError(f"{problem}: name that as an input too")


def recipe_of_copy(folders: Sequence[StoredFolder], how: dict[str, Any]) -> Recipe:
    """For a command that makes one folder from others, and has no stages."""
    jobs = ((str(folder.path), folder.layout["job"]) for folder in folders)
    inputs = [InputEntry(name=name, bytes=0, fingerprint=job, packed=True) for name, job in jobs]
    own = folders[0].layout["tokenizer"]
    return Recipe(defrag_version=__version__, settings=how, tokenizer=own, inputs=inputs, stages=[])
