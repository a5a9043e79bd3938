"""What a run takes over from the packed folders among its inputs: fields, ties, sides and sources."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from .._documents.fields import KEPT, SOURCE, TIE, WAS_HELD_OUT, Field
from .._documents.sides import Sides
from .._documents.ties import TIE_OPTIONS
from .._folder.manifest import PackRun, Split
from .._folder.reader import StoredFolder
from .._options.settings import OPTIONS, Settings
from .._plan.packer import STRATEGIES
from .._read.columns import is_among
from .._support.errors import DefragError, flag_of, log

OTHER_INPUTS = "(other inputs)"  # the source of what is added to a blend


@dataclass(frozen=True)
class Heritage:
    #: The fields that come along unasked, and so may be empty.
    fields: tuple[Field, ...] = ()
    #: The field of each option that ties documents, also where this strategy has no use for it.
    ties: dict[str, str] = field(default_factory=dict)
    sides: Sides | None = None
    #: Whether an input has sides already, and whether all input is held out.
    was_split: bool = False
    is_validation: bool = False
    #: The split that the input is one side of, if it is just that.
    split: Split | None = None
    sources: tuple[str, ...] = ()


def inherit_ties(
    settings: Settings, folders: Sequence[StoredFolder], runs: Sequence[PackRun]
) -> tuple[Settings, Heritage]:
    """An option that is given takes the place of the runs' own. An empty one switches it off."""
    given, ties, usable = settings.options(), {}, {}
    strategy, asked = STRATEGIES[given["strategy"]], given["keep_field"]
    fields = [
        f for folder in folders for f in folder.fields if f.use == KEPT and f.name not in asked
    ]
    for option in (option for option in TIE_OPTIONS if given[option] is None):
        # A folder from before `ties` has only its settings, and the values only if it kept them.
        name = _agreed(option, (p.get("ties", p["settings"]).get(option) for p in runs))
        lost = f"the input was packed with {flag_of(option)} {name}, which is not followed"
        if name and not any(_has(folder, name) for folder in folders):
            log.warning("%s: that field was not kept", lost)
        elif name:
            ties[option] = name
            fields.append(Field(TIE, name))
            if OPTIONS[option].option.needs & strategy.lacks(given["exact"]):
                log.warning("%s by this strategy; a later repack can follow it again", lost)
            else:
                usable[option] = name
    return settings.but(**usable), Heritage(tuple(fields), ties)


def inherit(
    settings: Settings, folders: Sequence[StoredFolder], has_others: bool
) -> tuple[Settings, Heritage]:
    """`has_others` says whether some inputs are not packed."""
    runs, given = [run for folder in folders for run in folder.runs], settings.split
    settings, found = inherit_ties(settings, folders, runs)
    blends = [folder for folder in folders if "sources" in folder.manifest]
    if sources := [source["folder"] for folder in blends for source in folder.manifest["sources"]]:
        sources += [OTHER_INPUTS] if has_others or len(blends) < len(folders) else []
        found = replace(
            found, fields=(*found.fields, SOURCE), sources=tuple(dict.fromkeys(sources))
        )
    rules = [rule for p in runs if "split" in p and (rule := Sides.of(p["settings"]))]
    if not rules or given["validation"] == "none":
        return settings, replace(found, sides=Sides.of(settings.options()))
    least, by = min(rule.share for rule in rules), given["validation_by"]
    inherited_by = _agreed("validation_by", (rule.field for rule in rules)) if by is None else None
    settings = settings.but(
        validation=given["validation"] or least, validation_by=by or inherited_by
    )
    sides = Sides.of(settings.options())
    assert sides is not None
    is_same = sides.share <= least and (not by or all(rule.field == by for rule in rules))
    return settings, replace(
        found,
        fields=(*found.fields, WAS_HELD_OUT, *([Field(TIE, inherited_by)] if inherited_by else [])),
        sides=replace(sides, keeps_training=is_same),
        was_split=True,
        split=folders[0].manifest.get("split")
        if is_same and len(folders) == 1 and not has_others
        else None,
        is_validation=not has_others and all(folder.is_validation for folder in folders),
    )


def refuse_missing(
    folders: Sequence[StoredFolder], job_fields: Sequence[Field], found: Heritage
) -> None:
    """Fields that are asked for, but that a packed folder has not stored."""
    sides = found.sides
    for folder in folders:
        has_side = all("split" in run for run in folder.runs)
        is_settled = has_side and sides is not None and sides.keeps_training
        if sides and sides.field and not is_settled and not _has(folder, sides.field):
            problem = f"{folder.path} has no field {sides.field!r}, only those of --keep-field"
            raise DefragError(f"{problem}, so its documents cannot be held out by that")
        for own in job_fields:
            if own not in found.fields and not _has(folder, own.name):
                log.warning("%s has no field %r, only those of --keep-field", folder.path, own.name)


def _agreed(option: str, names: Iterable[str | None]) -> str | None:
    if len(found := sorted(set(filter(None, names)))) > 1:
        problem = f"the inputs were packed with {flag_of(option)} {found[0]}, and with {found[1]}"
        raise DefragError(f"{problem}: name one, or '' for none")
    return found[0] if found else None


def _has(folder: StoredFolder, name: str) -> bool:
    return is_among(name, ["id", *(field.name for field in folder.fields)])
