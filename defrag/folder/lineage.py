"""How packed folders belong together, and which of them a new folder may replace.

A training folder and its validation folder are the two splits of one corpus. The checks here need
only manifests. Those that compare texts are in `defrag/recognition.py`.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from defrag._version import __version__
from defrag.documents.removals import Removals, merge_removals
from defrag.folder.manifest import (
    EvaluationSet,
    InputEntry,
    JobDescription,
    PackRun,
    SplitEntry,
    has_notice,
    is_packed,
    list_distinct_sets,
    locate_validation_folder,
)
from defrag.folder.reader import StoredFolder
from defrag.support.errors import DefragError, parse_count
from defrag.support.files import compute_digest, is_same_location
from defrag.support.stores import Location

_SHARE_PATTERN = re.compile(r"(?P<number>\d*\.?\d+(?:e-\d+)?) ?(?P<percent>%?)")
#: A smaller number for --validation is more likely a percentage that lacks its sign.
_FEWEST_VALIDATION_TOKENS = 1000
#: What identifies a run's split: its name, and the number of records in both splits together.
_SplitIdentity = tuple[str | None, int]


def parse_share(value: object, *, may_be_whole: bool = False) -> float | None:
    """Return a share that is written like 0.01 or 1%, or None if the value is not such a share."""
    match = _SHARE_PATTERN.fullmatch(str(value))
    if not match:
        return None
    share = float(match["number"]) / (100 if match["percent"] else 1)
    return share if 0 < share < 1 or (may_be_whole and share == 1) else None


def _parse_validation_tokens(value: object) -> int:
    """Return a value of --validation that is no share as a number of tokens."""
    tokens = 0
    with suppress(DefragError):  # The error below names all the forms that the value may have.
        tokens = parse_count("validation", value, "token")
    if tokens < _FEWEST_VALIDATION_TOKENS:
        raise DefragError(
            "--validation must be a share such as 1% or 0.01, a number of tokens (at least 1k), "
            f"or none, not {value!r}."
        )
    return tokens


@dataclass(frozen=True)
class ValidationRule:
    """Which documents a run holds out."""

    share: float
    #: Documents that share a value of this field are held out together.
    field: str | None
    #: Whether near-duplicates must stay in one split, as exact duplicates always do.
    near: bool = True
    #: If the user asked for a number of tokens, `share` is 0 until the corpus has been counted.
    tokens: int | None = None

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
                raise DefragError(
                    f"{flag} needs --validation. Add a share to hold out, such as --validation 1%."
                )
            return None
        share = parse_share(text)
        tokens = None if share else _parse_validation_tokens(text)
        if field is None:
            field = options.get("keep_together")
        return cls(share or 0, field or None, options.get("validation_copies") != "exact", tokens)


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
    # Opening an unfinished folder is an error, and so it is never taken for an absent one.
    if is_packed(path) or has_notice(path):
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
    pairs: list[list[StoredFolder]] = [[folder] for folder in folders]
    for position, folder in enumerate(folders):
        named_partners = [
            other
            for other, pair in enumerate(pairs)
            if pair and are_splits_of_one_corpus(folder, folders[other])
        ]
        if named_partners:
            partner = named_partners[0]
            pairs[position] = [folder, folders[partner]]
            pairs[partner] = []
            continue
        beside = find_own_validation_folder(folder)
        if beside is not None:
            pairs[position] = [folder, beside]
    return pairs


def collect_removals(folders: Sequence[StoredFolder]) -> Removals:
    """Return all the removals that these folders remember."""
    return merge_removals(folder.manifest.get("removed", {}) for folder in folders)


def merge_evaluation_sets(
    folders: Sequence[StoredFolder], new_sets: Iterable[EvaluationSet] = ()
) -> list[EvaluationSet]:
    """Return the evaluation sets that these folders were screened against and the new ones, once each."""
    inherited = [entry for folder in folders for entry in folder.evaluation_sets]
    return list_distinct_sets([*inherited, *new_sets])


def list_shared_evaluation_sets(folders: Sequence[StoredFolder]) -> list[EvaluationSet]:
    """Return the evaluation sets that every one of these folders was screened against."""
    return [
        wanted
        for wanted in merge_evaluation_sets(folders)
        if all(is_screened_against(wanted, folder.evaluation_sets) for folder in folders)
    ]


def is_screened_against(wanted: EvaluationSet, screenings: Iterable[EvaluationSet]) -> bool:
    """Return whether one of the `screenings` had the file of `wanted`, and all its question fields."""
    wanted_fields = set(wanted.get("question_fields", ()))
    for other in screenings:
        # An earlier release kept only the file's name.
        if wanted["digest"] is None or other["digest"] is None:
            is_same_file = os.path.basename(wanted["file"]) == os.path.basename(other["file"])
        else:
            is_same_file = wanted["digest"] == other["digest"]
        if is_same_file and wanted_fields.issubset(other.get("question_fields", ())):
            return True
    return False


def is_among(folder: StoredFolder, others: Iterable[StoredFolder]) -> bool:
    """Return whether one of the `others` is this very folder, under whatever name."""
    return any(is_same_location(folder.location, other.location) for other in others)


def check_removals_are_known(
    replaced: Sequence[StoredFolder], inputs: Sequence[StoredFolder]
) -> None:
    """Stop if the output had documents removed by a release that kept no record of them.

    Such a folder can only be replaced by one that is made from it.
    """
    has_unknown_removals = any(folder.traits.has_unknown_removals for folder in replaced)
    if has_unknown_removals and not is_among(replaced[0], inputs):
        raise DefragError(
            f"{replaced[0].path} is not replaced, because documents were removed from it and might "
            "come back. The folder does not record which documents those were. Delete it first, "
            "or choose another output."
        )


def check_no_validation_left_over(staying: list[StoredFolder], inputs: list[StoredFolder]) -> None:
    """Stop if a validation folder would stay beside an output that is not its training split."""
    new_splits = _identify_splits(run for folder in inputs for run in folder.runs)
    for validation in staying:
        if not set(_identify_splits(validation.runs)).issubset(new_splits):
            raise DefragError(
                f"The validation folder {validation.path} would be left over beside the new "
                "output, and may share documents with it. Delete it, or choose another output."
            )


def check_both_splits_are_read(pairs: list[list[StoredFolder]]) -> None:
    """Stop if an input is a training folder whose validation folder is missing.

    Further inputs can only be kept apart from held-out documents if those are read too.
    """
    folders = [folder for pair in pairs for folder in pair]
    read_splits = _identify_splits(
        run for folder in folders if folder.is_validation for run in folder.runs
    )
    for folder in folders:
        holds_documents_out = folder.is_blend or folder.manifest["report"].get("validation")
        unread_splits = set(_identify_splits(folder.runs)) - {None, *read_splits}
        if holds_documents_out and unread_splits:
            raise DefragError(
                f"{folder.path} is missing its validation folder, so the other inputs cannot be "
                "searched for near-duplicates of the held-out documents. Name that folder as an "
                "input too, or pass `--validation none` to train on such texts."
            )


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
        inherited=compute_digest(
            [[folder.manifest["files"], folder.manifest.get("removed")] for folder in folders]
        ),
    )
