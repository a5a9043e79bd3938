"""Settle what a run inherits from existing folders, before the pipeline starts.

A repack takes over its packed inputs' kept fields, grouping constraints, validation split, blend
sources, epochs, repeats and evaluation sets. Any run takes over the texts that its packed inputs, and the
folder that it replaces, keep out of training.
The result is `RunSettings`, plain values that the stages use without asking where they came from.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from defrag.documents.buffer import CONSTRAINT, KEPT, SOURCE, TIMES_HELD, WAS_HELD_OUT, Field
from defrag.documents.constraints import CONSTRAINT_OPTIONS, describe_constraint
from defrag.documents.exclusions import ANY_REASON, Exclusion, Exclusions
from defrag.documents.removals import Removals
from defrag.documents.table import Split
from defrag.folder.lineage import (
    ValidationRule,
    check_both_splits_are_read,
    check_removals_are_known,
    collect_removals,
    is_among,
    merge_evaluation_sets,
    pair_with_validation,
)
from defrag.folder.manifest import EvaluationSet, PackRun
from defrag.folder.reader import StoredFolder
from defrag.folder.write import OTHER_INPUTS
from defrag.plan.planner import STRATEGIES
from defrag.read.records import is_field_among
from defrag.recognition import collect_exclusions
from defrag.settings import OPTIONS, Settings
from defrag.support.errors import DefragError, format_flag, log
from defrag.support.files import compute_digest
from defrag.support.workers import Workers


@dataclass(frozen=True)
class RunSettings:
    """Everything that shapes one run. The defaults are those of a run that inherits nothing."""

    #: The user's options, together with those that are inherited.
    settings: Settings
    #: The packed folders that the run reads, each followed by its validation folder.
    packed_inputs: Sequence[StoredFolder] = ()
    #: Fields that are stored only because an input has them. They may be empty in every record.
    carried_fields: Sequence[Field] = ()
    #: The field of each inherited grouping constraint, by its option. The output stores these even
    #: if its strategy cannot follow them, so that a later repack can.
    inherited_constraints: Mapping[str, str] = field(default_factory=dict)
    #: The field whose values form sets. A set stays in one split, and a mix draws it as a whole.
    set_field: str | None = None
    validation: ValidationRule | None = None
    #: The split that the output folder holds. The other one, if any, goes into a folder beside it.
    main_split: Split = Split.TRAINING
    #: If an input is a blend, the names of its sources, whose documents stay in separate chunks.
    blend_sources: Sequence[str] = ()
    #: Whether some input is not a packed folder.
    has_other_inputs: bool = True
    #: Whether a packed input stands beside another input, which may have the same records.
    inputs_may_overlap: bool = False
    #: Whether each document is used as many times as its packed input holds it.
    keeps_repeats: bool = False
    #: The evaluation sets that a packed input was screened against, as all inputs must be.
    evaluation_sets: Sequence[EvaluationSet] = ()
    #: The texts that this run keeps out of training, and the records that were removed by their ids.
    exclusions: Exclusions | None = None
    removed: Removals = field(default_factory=dict)
    #: The texts that the replaced folder held out or found contaminated. Training on one is an error.
    replaced_exclusions: Exclusions | None = None
    #: A validation folder that the run replaces without reading it.
    replaced_validation: StoredFolder | None = None
    #: A digest of those inherited values that neither the options nor the inputs' files show.
    inherited_digest: str = ""
    #: The arguments of `pack` that would make the same folder again, if there are such arguments.
    recipe: dict[str, Any] | None = None


def inherit_for_output(
    settings: Settings,
    named: list[StoredFolder],
    input_count: int,
    replaced: list[StoredFolder],
    scratch: Path,
    workers: Workers,
) -> RunSettings:
    """Return the settings of a `pack`, with all that it takes over from packed folders.

    Args:
        settings: The options that the user gave.
        named: The packed folders among the inputs.
        input_count: The number of all inputs, packed or not.
        replaced: The packed folder at the output's place, if any, and its validation folder.
        scratch: A folder for temporary files, which the workers can reach.
    """
    binding_reasons = ANY_REASON
    if settings.options["validation"] == "none":
        binding_reasons &= ~Exclusion.HELD_OUT
    if "none" in settings.options["decontaminate"]:
        binding_reasons &= ~Exclusion.CONTAMINATED
    keeps_held_out = Exclusion.HELD_OUT in binding_reasons

    pairs = [pair for pair in pair_with_validation(named) if pair]
    if input_count > 1 and keeps_held_out:
        check_both_splits_are_read(pairs)
    packed = [folder for pair in pairs for folder in pair]
    check_removals_are_known(replaced, packed)
    run = inherit(settings, packed, has_other_inputs=len(named) < input_count)

    unread = [folder for folder in replaced if not is_among(folder, packed)]
    input_exclusions = collect_exclusions(packed, scratch, workers).only(binding_reasons)
    replaced_exclusions = collect_exclusions(unread, scratch, workers).only(binding_reasons)
    exclusions = Exclusions.union([input_exclusions, replaced_exclusions.only(Exclusion.REMOVED)])
    removed = collect_removals([*packed, *unread])
    removed_texts = exclusions.only(Exclusion.REMOVED).hashes.tobytes().hex()
    inherited = [removed, removed_texts, int(binding_reasons), run.keeps_repeats]
    # A run that resumes after publishing finds its own output, and must get the same digest.
    inherits_nothing = not (removed or removed_texts or packed)

    replaces_unread_validation = len(replaced) == 2 and replaced[1] in unread
    if replaces_unread_validation and keeps_held_out and replaced[0] not in unread:
        raise DefragError(
            f"This run would delete the validation folder {replaced[1].path} without reading it. "
            "Name it as an input to keep its documents, or pass `--validation none` to delete it."
        )
    return replace(
        run,
        inputs_may_overlap=len(pairs) + run.has_other_inputs > 1,
        exclusions=exclusions,
        removed=removed,
        replaced_exclusions=replaced_exclusions.only(~Exclusion.REMOVED),
        replaced_validation=replaced[1] if replaces_unread_validation and keeps_held_out else None,
        inherited_digest="" if inherits_nothing else compute_digest(inherited),
    )


def inherit(settings: Settings, folders: list[StoredFolder], has_other_inputs: bool) -> RunSettings:
    """Return the settings of a run that reads these packed folders, and perhaps other inputs."""
    run = inherit_constraints(settings, folders, list_constraints(folders))
    run = replace(run, has_other_inputs=has_other_inputs)
    run = _inherit_evaluation_sets(run, folders)
    run = _inherit_epochs(run, folders)
    run = _inherit_repeats(run, folders)
    run = _inherit_blend_sources(run, folders)
    return _inherit_validation(run, folders)


def _inherit_evaluation_sets(run: RunSettings, folders: list[StoredFolder]) -> RunSettings:
    """Take over the folders' evaluation sets, unless one value of --decontaminate is "none"."""
    paths = run.settings.options["decontaminate"]
    if "none" not in paths:
        return replace(run, evaluation_sets=merge_evaluation_sets(folders))
    other_paths = tuple(path for path in paths if path != "none")
    return replace(run, settings=run.settings.with_options(decontaminate=other_paths))


def _inherit_epochs(run: RunSettings, folders: list[StoredFolder]) -> RunSettings:
    """Write as many epochs as the folders have, unless the user has given a number."""
    counts = sorted({folder.epochs for folder in folders if not folder.is_validation})
    if run.settings.options["epochs"] or counts in ([], [1]):
        return run
    if len(counts) > 1:
        raise DefragError(
            f"One input has {counts[-1]} epochs, and another has {counts[0]}. Say with --epochs "
            "how many the output is to have."
        )
    return replace(run, settings=run.settings.with_options(epochs=counts[0]))


def _inherit_repeats(run: RunSettings, folders: list[StoredFolder]) -> RunSettings:
    """Keep the repeats that give a mix or a blend its shares, unless the user has chosen otherwise."""
    options = run.settings.options
    has_own_mix = options["budget"] or options["share"]
    if folders and options["max_repeats"] == 1 and not has_own_mix:
        return replace(run, settings=run.settings.with_options(max_repeats=None))
    repeating = [folder for folder in folders if folder.has_repeats]
    if not repeating or options["share"] or options["max_repeats"]:
        return run
    if options["budget"]:
        raise DefragError(
            f"{repeating[0].path} repeats some documents, and --budget would draw each at most once, "
            "which changes its shares. Choose the shares with --share, or the repeats with "
            "--max-repeats, which may be 1."
        )
    return replace(run, keeps_repeats=True, carried_fields=[*run.carried_fields, TIMES_HELD])


def inherit_constraints(
    settings: Settings, folders: list[StoredFolder], constraints: Sequence[Mapping[str, str | None]]
) -> RunSettings:
    """Take over the folders' kept fields, and the grouping `constraints` that their runs followed.

    An option that the user gives replaces the inherited one, and an empty value switches it off.
    """
    options = settings.options
    unsupported = STRATEGIES[options["strategy"]].unmet_needs(options["exact"])
    carried_fields = [
        stored
        for folder in folders
        for stored in folder.fields
        if stored.use == KEPT and stored.name not in options["keep_field"]
    ]
    inherited = {}
    followed = {}
    for option in CONSTRAINT_OPTIONS:
        if options.get(option) is not None:
            continue
        name = _agreed_field(option, (fields.get(option) for fields in constraints))
        if name is None:
            continue
        not_followed = (
            f"The input was packed with {describe_constraint(option, name)}, which is not followed "
            "in this run"
        )
        if not any(_has_field(folder, name) for folder in folders):
            log.warning("%s, because that field was not kept.", not_followed)
            continue
        inherited[option] = name
        carried_fields.append(Field(CONSTRAINT, name))
        if OPTIONS[option].needs & unsupported:
            log.warning(
                "%s, because the strategy does not support it. A later repack can follow it again.",
                not_followed,
            )
        else:
            followed[option] = name
    return RunSettings(
        settings=settings.with_options(**followed),
        packed_inputs=folders,
        carried_fields=carried_fields,
        inherited_constraints=inherited,
        set_field=options["keep_together"] or inherited.get("keep_together"),
    )


def _inherit_blend_sources(run: RunSettings, folders: list[StoredFolder]) -> RunSettings:
    """If some inputs are blends, keep their sources apart. All other inputs form one more source."""
    blends = [folder for folder in folders if "sources" in folder.manifest]
    names = [source["folder"] for blend in blends for source in blend.manifest["sources"]]
    if not names:
        return run
    if run.has_other_inputs or len(blends) < len(folders):
        names.append(OTHER_INPUTS)
    return replace(
        run, blend_sources=list(dict.fromkeys(names)), carried_fields=[*run.carried_fields, SOURCE]
    )


def _inherit_validation(run: RunSettings, folders: list[StoredFolder]) -> RunSettings:
    """Set the validation rule: the user's own, completed from the rules of inputs that were split."""
    options = run.settings.options
    split_runs = [packing for folder in folders for packing in folder.runs if "split" in packing]
    parsed_rules = [_read_validation_rule(packing) for packing in split_runs]
    old_rules = [rule for rule in parsed_rules if rule is not None]
    if not old_rules or options["validation"] == "none":
        return replace(run, validation=ValidationRule.from_options(options))

    carried_fields = list(run.carried_fields)
    least_share = min(rule.share for rule in old_rules)
    split_field = options["validation_by"]
    if split_field is None:
        split_field = _agreed_field("validation_by", (rule.field for rule in old_rules))
        if split_field:
            carried_fields.append(Field(CONSTRAINT, split_field))
    # An empty field says that documents are split by their ids, whatever --keep-together is now.
    settings = run.settings.with_options(
        validation=options["validation"] or least_share, validation_by=split_field or ""
    )
    if not options["validation_copies"] and not all(rule.near for rule in old_rules):
        settings = settings.with_options(validation_copies="exact")
    rule = ValidationRule.from_options(settings.options)
    assert rule is not None
    if rule.tokens:
        raise DefragError(
            "An input was split before, so --validation must be a share, and not a number of "
            f"tokens. Leave it out to keep that split, which held out {least_share:.3%}."
        )

    # A larger share, or another field, holds out some documents that used to be trained on.
    has_same_field = all(options["validation_by"] in (None, "", old.field) for old in old_rules)
    is_same_rule = has_same_field and rule.share <= least_share
    is_lone_repack = is_same_rule and len(folders) == 1 and not run.has_other_inputs
    holds_out_everything = not run.has_other_inputs and all(
        folder.is_validation for folder in folders
    )
    rule = replace(
        rule,
        inputs_were_split=True,
        keeps_training=is_same_rule,
        holds_out_everything=holds_out_everything,
        repacked_split=folders[0].manifest.get("split") if is_lone_repack else None,
    )
    return replace(
        run,
        settings=settings,
        validation=rule,
        main_split=Split.VALIDATION if holds_out_everything else Split.TRAINING,
        carried_fields=[*carried_fields, WAS_HELD_OUT],
    )


def _read_validation_rule(packing: PackRun) -> ValidationRule | None:
    """Return the rule of a run that made a split, with the share that its number of tokens gave."""
    rule = ValidationRule.from_options(packing["settings"])
    if rule and rule.tokens:
        return replace(rule, share=packing["split"]["share"])
    return rule


def check_packed_inputs_have(fields: Sequence[Field], run: RunSettings) -> None:
    """Stop if a packed input has not stored a field by which this run would group or split.

    Its documents may well have had that field, so its absence says nothing about them.
    """
    rule = run.validation
    # Where the folders followed different fields, the user has to choose one of those.
    followed_before = {
        name
        for folder in run.packed_inputs
        for fields in folder.constraints
        for name in fields.values()
    }
    for folder in run.packed_inputs:
        keeps_its_splits = rule is not None and rule.keeps_training and None not in folder.held_out
        if rule is not None and not keeps_its_splits:
            if rule.field and not _has_field(folder, rule.field):
                raise DefragError(
                    f"{folder.path} has no field {rule.field!r}, only those of --keep-field, so "
                    "its documents cannot be split by it. Pack its text again with --keep-field "
                    f"{rule.field}, or name another field."
                )
            if run.settings.options["keep_together"] is None:
                _check_sets_are_known(folder)
        for wanted in fields:
            if wanted in run.carried_fields or _has_field(folder, wanted.name):
                continue
            problem = f"{folder.path} has no field {wanted.name!r}, only those of --keep-field"
            if wanted.use == CONSTRAINT and wanted.name not in followed_before:
                raise DefragError(
                    f"{problem}, so its documents cannot be grouped by it. Pack its text again. Or, "
                    "if only the other inputs have that field, pack them by themselves with this "
                    "option, and then repack both folders without it."
                )
            log.warning("%s, so its documents have no value in it.", problem)


def _check_sets_are_known(folder: StoredFolder) -> None:
    """Stop if a folder was packed with --keep-together but has not stored that field.

    A new split would divide its sets.
    """
    for fields in list_constraints([folder]):
        name = fields.get("keep_together")
        if name and not _has_field(folder, name):
            raise DefragError(
                f"{folder.path} has not kept the field {name!r}, so a validation split could "
                "divide its keep-together sets. Pack its text again, or pass --keep-together '' "
                "to split without regard to the sets."
            )


def list_constraints(folders: Sequence[StoredFolder]) -> list[Mapping[str, str | None]]:
    """Return the grouping constraints of each run that made these folders, as fields by option."""
    constraints: list[Mapping[str, str | None]] = []
    for folder in folders:
        constraints += [*folder.constraints, *folder.traits.unlisted_constraints]
    return constraints


def _agreed_field(option: str, names: Iterable[str | None]) -> str | None:
    """Return the one field that the inputs name for an option, and stop if they name several."""
    distinct = sorted({name for name in names if name})
    if len(distinct) > 1:
        raise DefragError(
            f"The inputs were packed with {format_flag(option)} {distinct[0]}, and with "
            f"{distinct[1]}. Pass {format_flag(option)} with the field to use, or with '' for none."
        )
    return distinct[0] if distinct else None


def _has_field(folder: StoredFolder, name: str) -> bool:
    return is_field_among(name, ["id", *(stored.name for stored in folder.fields)])
