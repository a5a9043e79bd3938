"""How packed folders belong together, and which of them a new folder may replace.

A training folder and its validation folder are the two splits of one corpus. A folder that is
overwritten hands on what it has removed and held out. The checks here stop any command whose result
would train on such documents again.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from defrag._version import __version__
from defrag.documents.removals import Removals, merge_removals
from defrag.folder.manifest import (
    InputEntry,
    JobDescription,
    PackRun,
    SplitEntry,
    is_packed,
    locate_validation_folder,
)
from defrag.folder.reader import StoredFolder
from defrag.settings import Settings
from defrag.support.errors import DefragError
from defrag.support.files import is_same_location
from defrag.support.stores import Location

_SHARE_PATTERN = re.compile(r"(?P<number>\d*\.?\d+(?:e-\d+)?) ?(?P<percent>%?)")
#: What identifies a run's split: its name, and the number of records in both splits together.
_SplitIdentity = tuple[str | None, int]


@dataclass(frozen=True)
class ValidationRule:
    """Which documents a run holds out."""

    share: float
    #: Documents that share a value of this field are held out together.
    field: str | None
    #: Whether near-duplicates must stay in one split, as exact duplicates always do.
    near: bool = True

    # The remaining attributes only matter if a packed input has been split before.
    inputs_were_split: bool = False
    #: Whether what such an input trained on stays training data. What it held out always stays out.
    keeps_training: bool = True
    #: Whether every input is a validation folder, so that the output is one too.
    holds_out_everything: bool = False
    #: If the run only repacks one split folder, that folder's entry `split`, whose name it keeps.
    repacked_split: SplitEntry | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "ValidationRule | None":
        """Parse the options of a run or of a manifest. Return None if they hold nothing out."""
        text = options.get("validation")
        field = options.get("validation_by")
        if text in (None, "none"):
            if field or options.get("validation_copies"):
                flag = "--validation-by" if field else "--validation-copies"
                raise DefragError(f"{flag} needs --validation with a share")
            return None
        share = 0.0
        match = _SHARE_PATTERN.fullmatch(str(text))
        if match:
            share = float(match["number"]) / (100 if match["percent"] else 1)
        if not 0 < share < 1:
            raise DefragError(
                f"--validation must be a share such as 1% or 0.01, or none, not {text!r}"
            )
        if field is None:
            field = options.get("keep_together")
        return cls(share, field or None, near=options.get("validation_copies") != "exact")


def are_splits_of_one_corpus(training: StoredFolder, validation: StoredFolder) -> bool:
    """Return whether two folders are a training folder and its own validation folder.

    Copies of such a pair count too, and so do two blends of the same pairs.
    """

    def corpus_of(folder: StoredFolder) -> object:
        return _identify_splits(folder.runs), [
            entry["fingerprint"] for entry in folder.original_inputs
        ]

    are_opposite = validation.is_validation and not training.is_validation
    return are_opposite and corpus_of(training) == corpus_of(validation)


def _identify_splits(runs: Iterable[PackRun]) -> list[_SplitIdentity | None]:
    """Return what identifies each run's split, or None for a run that held nothing out."""
    return [
        (run["split"].get("name"), run["split"]["records"]) if "split" in run else None
        for run in runs
    ]


def with_validation_folder(folder: StoredFolder) -> list[StoredFolder]:
    """Return the folder and, if it has held documents out, the validation folder beside it."""
    if not any(_identify_splits(folder.runs)):
        return [folder]
    path = locate_validation_folder(folder.location)
    if is_packed(path):
        beside = StoredFolder(path)
        if beside.is_validation:
            return [folder, beside]
    return [folder]


def find_own_validation_folder(folder: StoredFolder) -> StoredFolder | None:
    """Return the validation folder beside this folder, if it belongs to the same split."""
    for beside in with_validation_folder(folder)[1:]:
        if are_splits_of_one_corpus(folder, beside):
            return beside
    return None


def folders_replaced_at(path: Location) -> list[StoredFolder]:
    """Return the packed folder that writing to `path` would replace, and its validation folder."""
    if not is_packed(path):
        return []
    return with_validation_folder(StoredFolder(path))


def pair_with_validation(folders: Sequence[StoredFolder]) -> list[list[StoredFolder]]:
    """Return a list for each folder: the folder, followed by its validation folder if it has one.

    The validation folder is taken from among the others if it is there, which leaves its own list
    empty. Otherwise it is looked for beside the folder.
    """
    pairs = [[folder] for folder in folders]
    for pair in pairs:
        if not pair:
            continue
        for other in pairs:
            if other and are_splits_of_one_corpus(pair[0], other[0]):
                pair.append(other.pop())
                break
        else:
            beside = find_own_validation_folder(pair[0])
            if beside is not None:
                pair.append(beside)
    return pairs


def collect_removals(folders: Sequence[StoredFolder]) -> Removals:
    """Return all the removals that these folders remember."""
    return merge_removals(folder.manifest.get("removed", {}) for folder in folders)


def check_removals_are_kept(
    replaced: list[StoredFolder], inputs: list[StoredFolder], removed: Removals
) -> None:
    """Stop if a new folder could bring back a document that was removed from the one it replaces.

    The new folder is made from these packed `inputs`, without the `removed` documents.
    """
    if not replaced:
        return
    is_in_place = any(is_same_location(folder.location, replaced[0].location) for folder in inputs)
    has_unknown_removals = any(folder.traits.has_unknown_removals for folder in replaced)
    forgets_a_removal = merge_removals([removed, collect_removals(replaced)]) != removed
    if forgets_a_removal or (has_unknown_removals and not is_in_place):
        raise DefragError(
            f"{replaced[0].path} is not replaced: documents were removed from it, and may return; "
            "remove them from the input too, or delete it"
        )


def check_no_validation_left_over(staying: list[StoredFolder], inputs: list[StoredFolder]) -> None:
    """Stop if a validation folder would stay beside an output that is not its training split."""
    new_splits = _identify_splits(run for folder in inputs for run in folder.runs)
    for validation in staying:
        if not set(_identify_splits(validation.runs)).issubset(new_splits):
            raise DefragError(
                f"{validation.path} would be left over, and may overlap the new data: "
                "delete it, or choose another folder"
            )


def check_both_splits_are_read(pairs: list[list[StoredFolder]]) -> None:
    """Stop if an input is a training folder whose validation folder is missing.

    Further inputs can only be kept apart from held-out documents if those are read too.
    """
    for pair in pairs:
        if len(pair) != 1:
            continue
        folder = pair[0]
        if not folder.is_validation and folder.manifest["report"].get("validation"):
            raise DefragError(
                f"{folder.path} holds one side of a split, and other inputs may copy the other: "
                "name that too, or pass --validation none"
            )


def find_unread_validation(
    replaced: list[StoredFolder], inputs: list[StoredFolder], settings: Settings
) -> StoredFolder | None:
    """Return the output's old validation folder, if this run replaces it without reading it.

    Its documents must stay held out. So the run stops here unless it splits at least as much as
    before and by the same field, or the user has passed `--validation none`.
    """
    if len(replaced) < 2:
        return None
    validation = replaced[1]
    input_runs = [run for folder in inputs for run in folder.runs]
    held_out_runs = [run for run in input_runs if "split" in run and run["split"]["is_validation"]]
    unread_splits = set(_identify_splits(validation.runs)) - set(_identify_splits(held_out_runs))
    if not unread_splits:
        return None

    problem = f"the output holds documents out in {validation.path}"
    if unread_splits.intersection(_identify_splits(input_runs)):
        raise DefragError(f"{problem}: name that as an input too")
    rule = ValidationRule.from_options(settings.options)
    old_rules = [ValidationRule.from_options(run["settings"]) for run in validation.runs]
    holds_out_as_before = rule is not None and all(
        rule.field == old.field and rule.share >= old.share for old in old_rules if old is not None
    )
    if not holds_out_as_before and settings.options["validation"] != "none":
        raise DefragError(
            f"{problem}: split as before, or pass --validation none to train on all and delete it"
        )
    return validation


def describe_copy_job(folders: Sequence[StoredFolder], arguments: dict[str, Any]) -> JobDescription:
    """Describe the job of `shuffle` or `remove`, which make a folder from others in one stage."""
    inputs = [
        InputEntry(name=str(folder.path), bytes=0, fingerprint=folder.layout["job"], packed=True)
        for folder in folders
    ]
    return JobDescription(
        defrag_version=__version__,
        settings=arguments,
        tokenizer=folders[0].layout["tokenizer"],
        inputs=inputs,
        stages=[],
    )
