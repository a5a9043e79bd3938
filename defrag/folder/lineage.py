"""How folders belong together: the two sides of a split, and a folder and the one that it replaces."""

from collections.abc import Iterable, Sequence
from typing import Any

from defrag._version import __version__
from defrag.documents.removals import Removals, united
from defrag.documents.sides import Sides
from defrag.folder.manifest import InputEntry, PackRun, Recipe, is_packed, validation_folder
from defrag.folder.reader import StoredFolder
from defrag.options import Settings
from defrag.support.errors import DefragError
from defrag.support.stores import Place, is_same


def are_twins(training: StoredFolder, validation: StoredFolder) -> bool:
    """Whether they are the two sides of one split, or copies or like blends of those."""

    def numbering(folder: StoredFolder) -> object:
        return _splits(folder.runs), [entry["fingerprint"] for entry in folder.origins]

    are_opposite = validation.is_validation and not training.is_validation
    return are_opposite and numbering(training) == numbering(validation)


def _splits(runs: Iterable[PackRun]) -> list[object]:
    return [(r["split"].get("name"), r["split"]["records"]) if "split" in r else None for r in runs]


def with_validation(folder: StoredFolder) -> list[StoredFolder]:
    """It, and if it has held documents out, the validation folder that lies beside it."""
    if any(_splits(folder.runs)) and is_packed(path := validation_folder(folder.location)):
        return [folder, beside] if (beside := StoredFolder(path)).is_validation else [folder]
    return [folder]


def twin_of(folder: StoredFolder) -> StoredFolder | None:
    return next((own for own in with_validation(folder)[1:] if are_twins(folder, own)), None)


def replaced_at(path: Place) -> list[StoredFolder]:
    return with_validation(StoredFolder(path)) if is_packed(path) else []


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


def refuse_forgetting(old: list[StoredFolder], new: list[StoredFolder], removed: Removals) -> None:
    """What is made from the `new` folders, without the `removed`, must undo no removal in the `old`."""
    lost = [own for own in old if "removed" in own.manifest["ledger"]["tokens_left_out"]]
    unnoted = any("removed" not in own.manifest for own in lost)  # older folders keep no hashes
    is_in_place = any(is_same(own.location, old[0].location) for own in new if old)
    if (unnoted and not is_in_place) or united([removed, removals_of(old)]) != removed:
        problem = f"{old[0].path} is not replaced: documents were removed from it, and may return"
        raise DefragError(f"{problem}; remove them from the input too, or delete it")


def refuse_overlap(staying: list[StoredFolder], new: list[StoredFolder]) -> None:
    """A validation folder that is `staying` beside the output needs its other side there."""
    splits = _splits(run for own in new for run in own.runs)
    for beside in (own for own in staying if not set(_splits(own.runs)).issubset(splits)):
        problem = f"{beside.path} would be left over, and may overlap the new data"
        raise DefragError(f"{problem}: delete it, or choose another folder")


def refuse_lone_sides(pairs: list[list[StoredFolder]]) -> None:
    """Other inputs can be kept apart from held-out documents only if those are read."""
    for folder, *twin in filter(None, pairs):
        if not twin and not folder.is_validation and folder.manifest["report"].get("validation"):
            problem = (
                f"{folder.path} holds one side of a split, and other inputs may copy the other"
            )
            raise DefragError(f"{problem}: name that too, or pass --validation none")


def unread_validation(
    replaced: list[StoredFolder], inputs: list[StoredFolder], settings: Settings
) -> StoredFolder | None:
    """The output's validation folder, if it is none of the inputs. Its documents must stay held out."""
    if len(replaced) < 2:
        return None
    beside = replaced[1]
    problem, sides = f"the output holds documents out in {beside.path}", Sides.of(settings.options)
    ours, runs = set(_splits(beside.runs)), [run for own in inputs for run in own.runs]
    missing = ours - set(_splits(r for r in runs if "split" in r and r["split"]["is_validation"]))
    if missing.intersection(_splits(runs)):
        raise DefragError(f"{problem}: name that as an input too")
    rules = filter(None, (Sides.of(run["settings"]) for run in beside.runs))
    is_kept = sides and all(sides.field == old.field and sides.share >= old.share for old in rules)
    if missing and not (is_kept or settings.options["validation"] == "none"):
        advice = "split as before, or pass --validation none to train on all and delete it"
        raise DefragError(f"{problem}: {advice}")
    return beside if missing else None


def recipe_of_copy(folders: Sequence[StoredFolder], how: dict[str, Any]) -> Recipe:
    """For a command that makes one folder from others, and has no stages."""
    jobs = ((str(folder.path), folder.layout["job"]) for folder in folders)
    inputs = [InputEntry(name=name, bytes=0, fingerprint=job, packed=True) for name, job in jobs]
    own = folders[0].layout["tokenizer"]
    return Recipe(defrag_version=__version__, settings=how, tokenizer=own, inputs=inputs, stages=[])
