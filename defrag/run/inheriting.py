"""What a run takes over from the packed folders among its inputs: fields, ties, sides and sources."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from defrag.documents.buffer import KEPT, SOURCE, TIE, WAS_HELD_OUT, Field
from defrag.documents.constraints import TIE_OPTIONS
from defrag.documents.sides import Sides
from defrag.folder.manifest import PackRun, Split
from defrag.folder.reader import StoredFolder
from defrag.options import OPTIONS, Settings
from defrag.plan.planner import STRATEGIES
from defrag.read.records import is_among
from defrag.support.errors import DefragError, flag_of, log

OTHER_INPUTS = "(other inputs)"  # the source of what is added to a blend


@dataclass
class Heritage:
    #: The run's own, with the options that it takes over.
    settings: Settings
    #: The fields that come along unasked, and so may be empty.
    fields: list[Field] = field(default_factory=list)
    #: The field of each option that ties documents, also where this strategy has no use for it.
    ties: dict[str, str] = field(default_factory=dict)
    sides: Sides | None = None
    #: Whether an input has sides already, and whether all input is held out.
    was_split: bool = False
    is_validation: bool = False
    #: The split that the input is one side of, if it is just that.
    split: Split | None = None
    sources: Sequence[str] = ()


def inherit_ties(settings: Settings, folders: list[StoredFolder], runs: list[PackRun]) -> Heritage:
    """An option that is given takes the place of the runs' own. An empty one switches it off."""
    given, found, usable = settings.options, Heritage(settings), {}
    lacking = STRATEGIES[given["strategy"]].lacks(given["exact"])
    kept = (own for folder in folders for own in folder.fields if own.use == KEPT)
    found.fields += [own for own in kept if own.name not in given["keep_field"]]
    for option in (option for option in TIE_OPTIONS if given.get(option) is None):
        # A folder from before `ties` has only its settings, and the values only if it kept them.
        name = _agreed(option, (p.get("ties", p["settings"]).get(option) for p in runs))
        lost = f"the input was packed with {flag_of(option)} {name}, which is not followed"
        if name and not any(_has(folder, name) for folder in folders):
            log.warning("%s: that field was not kept", lost)
        elif name:
            found.ties[option] = name
            found.fields.append(Field(TIE, name))
            if OPTIONS[option].needs & lacking:
                log.warning("%s by this strategy; a later repack can follow it again", lost)
            else:
                usable[option] = name
    return replace(found, settings=settings.but(**usable))


def inherit(settings: Settings, folders: list[StoredFolder], has_others: bool) -> Heritage:
    """`has_others` says whether some inputs are not packed."""
    runs, given = [run for folder in folders for run in folder.runs], settings.options
    found = inherit_ties(settings, folders, runs)
    blends = [folder for folder in folders if "sources" in folder.manifest]
    if sources := [source["folder"] for folder in blends for source in folder.manifest["sources"]]:
        sources += [OTHER_INPUTS] if has_others or len(blends) < len(folders) else []
        found.sources = list(dict.fromkeys(sources))
        found.fields.append(SOURCE)
    rules = [rule for run in runs if "split" in run and (rule := Sides.of(run["settings"]))]
    if not rules or given["validation"] == "none":
        return replace(found, sides=Sides.of(found.settings.options))
    least, by = min(rule.share for rule in rules), given["validation_by"]
    if by is None and (by := _agreed("validation_by", (rule.field for rule in rules))):
        found.fields.append(Field(TIE, by))
    # An empty field says that sides go by ids, whatever --keep-together is now.
    share = given["validation"] or least
    found.settings = found.settings.but(validation=share, validation_by=by or "")
    if not (given.get("validation_copies") or all(rule.near for rule in rules)):
        found.settings = found.settings.but(validation_copies="exact")
    sides = cast(Sides, Sides.of(found.settings.options))
    is_same_field = all(given["validation_by"] in (None, "", rule.field) for rule in rules)
    is_same = is_same_field and sides.share <= least
    found.sides, found.was_split = replace(sides, keeps_training=is_same), True
    found.fields.append(WAS_HELD_OUT)
    found.is_validation = not has_others and all(folder.is_validation for folder in folders)
    if is_same and len(folders) == 1 and not has_others:
        found.split = folders[0].manifest.get("split")
    return found


def refuse_missing(folders: list[StoredFolder], fields: Sequence[Field], found: Heritage) -> None:
    """Fields that are asked for, but that a packed folder has not stored."""
    sides = found.sides
    for folder in folders:
        is_settled = None not in folder.held_out and sides is not None and sides.keeps_training
        if sides and sides.field and not is_settled and not _has(folder, sides.field):
            problem = f"{folder.path} has no field {sides.field!r}, only those of --keep-field"
            raise DefragError(f"{problem}, so its documents cannot be held out by that")
        if sides and not is_settled and found.settings.options["keep_together"] is None:
            refuse_lost_sets(folder, "pack the text again, or pass --keep-together ''")
        for own in fields:
            if own not in found.fields and not _has(folder, own.name):
                log.warning("%s has no field %r, only those of --keep-field", folder.path, own.name)


def refuse_lost_sets(folder: StoredFolder, advice: str) -> None:
    """A folder from before `ties` may not know its sets, and a split would part them."""
    for name in (run.get("ties", run["settings"]).get("keep_together") for run in folder.runs):
        if name and not _has(folder, name):
            problem = f"{folder.path} has not kept the field {name!r}"
            raise DefragError(f"{problem}, so a split would part its sets: {advice}")


def _agreed(option: str, names: Iterable[str | None]) -> str | None:
    if len(found := sorted(set(filter(None, names)))) > 1:
        problem = f"the inputs were packed with {flag_of(option)} {found[0]}, and with {found[1]}"
        raise DefragError(f"{problem}: name one, or '' for none")
    return found[0] if found else None


def _has(folder: StoredFolder, name: str) -> bool:
    return is_among(name, ["id", *(field.name for field in folder.fields)])
