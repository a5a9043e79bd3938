"""The pipeline of `pack`. Start reading here: `run_pipeline` calls every stage in order.

    read -> tokenize -> select -> route -> plan -> write -> publish

Each stage takes what it needs as arguments and returns a typed result. The heavy work runs in tasks
on the workers. This process, the driver, sees only summaries of blocks, plans and shards, and never
their tokens. Stages save their results in work folders, so that an interrupted run can resume.
"""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from defrag._version import __version__
from defrag.documents.buffer import CONSTRAINT, KEPT, Field, check_kept_field_names
from defrag.documents.constraints import CONSTRAINT_OPTIONS
from defrag.documents.table import DocumentTable, Split, SplitTotals, Status, close_ledger
from defrag.folder import manifest as manifests
from defrag.folder.dropped import write_left_out, write_set_aside
from defrag.folder.manifest import (
    EXCLUDED,
    LEFT_OUT,
    SET_ASIDE,
    BlendSource,
    EvaluationSet,
    InputEntry,
    JobDescription,
    Manifest,
    SkippedFile,
)
from defrag.folder.output import Output, WorkFolders, check_work_is_intact, remove_damaged_work
from defrag.folder.report import StoredReport, ValidationReport, add_context_to_report, build_report
from defrag.folder.shards import ADDED
from defrag.folder.write import ChunkFormat, WrittenShards, write
from defrag.inheritance import RunSettings
from defrag.options import Stage
from defrag.plan.planner import Packer, Plans, plan
from defrag.plan.retrieval import check_embeddings, describe_retriever
from defrag.plan.routing import Routing, route
from defrag.plan.spans import sum_tallies
from defrag.read.files import InputFile, check_files_unchanged
from defrag.read.inputs import (
    Inputs,
    announce_sources,
    as_paths,
    check_options_apply,
    find_sources,
)
from defrag.read.sources import Source, bundle_small_files, estimate_decoded_size, list_entries
from defrag.select.decontamination.evaluation import Evaluation
from defrag.select.excluded import check_all_inputs_are_screened
from defrag.select.mix import Mix, describe_missed_shares
from defrag.select.shortfalls import Shortfall, Shortfalls
from defrag.select.stage import Selection, allot_resources, select
from defrag.settings import SOURCE_OPTIONS, Settings
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, log
from defrag.support.files import compute_digest
from defrag.support.workers import Workers
from defrag.tokenize.blocks import BlockTokenizer, Tokenized, save_tokenizer, tokenize
from defrag.tokenize.tokenizer import Tokenizer

if TYPE_CHECKING:
    from defrag.tokenize.by_source import SourceTokenizers

#: Before publishing, one task checks that this many input files have not changed.
_FILES_PER_CHECK = 1024


def run_pipeline(
    inputs: Inputs, run: RunSettings, parts: "Components", output: Output, workers: Workers
) -> None:
    """Pack the inputs into the output folder, and into a validation folder if the run has one."""
    packer = parts.packer
    data = read(inputs, run, parts, output, workers)

    job = describe_job(data, run, parts)
    if output.has_made(job, run.packed_inputs):
        return  # An interrupted run had only its files left to move, and they are in place now.
    work = WorkFolders.of_stages(output.begin(job))

    with workers.sized_for(partial(estimate_decoded_size, data.sources)) as workers:
        remove_damaged_work(work, workers)
        tokenized = tokenize(
            data.sources,
            parts.block_tokenizer,
            packer.retriever is not None,
            work,
            workers,
            parts.by_source,
        )

        run = settle_validation(tokenized.table, run, parts, data, work, workers)
        selection = Selection(tokenized.table)
        if needs_selection(run):
            selection = select(
                tokenized.table, run, parts.tokenizer, data.evaluation, data.mix, work, workers
            )
        table = selection.table
        check_embeddings(packer.options, table.record_count)
        totals = table.totals(run.main_split, workers)
        check_selection(selection, totals, data.mix, run, work, workers)
        for note in describe_shortfalls(selection, totals, data.mix, run, workers):
            log.warning("%s", note)
            tokenized.notes.append(note)

        folders = []
        for split, folder in choose_folders(totals, run, work):
            routing = route(table, split, packer.router, folder.buffers, workers)
            plans = plan(table, routing, packer, folder.plans, folder.scratch, workers)
            written = write(table, split, routing, plans, parts.chunk_format, folder, workers)
            folders.append(PackedSplit(split, folder, routing, plans, written))

        described = describe_folders(
            folders, totals, data, tokenized, selection, job, run, parts, workers
        )
        publish(described, data.sources, work, output, workers)


@dataclass(frozen=True)
class Components:
    """The objects that do a packing's work. Callers that pack in memory use the same ones."""

    tokenizer: Tokenizer
    #: Turns a block of records into a block of tokens, with that tokenizer.
    block_tokenizer: BlockTokenizer
    packer: Packer
    chunk_format: ChunkFormat
    mix: Mix | None
    #: The field of each grouping constraint and of the validation split, by its option.
    constraint_fields: dict[str, str]
    #: If the run has named sources, these tokenize them, each under its own options.
    by_source: "SourceTokenizers | None" = None


def build_components(run: RunSettings, packer: Packer, tokenizer: Tokenizer) -> Components:
    """Work out which record fields the run must store, and build its components."""
    settings = run.settings
    options = settings.options
    constraint_fields = dict(run.inherited_constraints)
    for option in CONSTRAINT_OPTIONS:
        if getattr(packer.constraints, option):
            constraint_fields[option] = getattr(packer.constraints, option)
    if run.validation and run.validation.field:
        constraint_fields["validation_by"] = run.validation.field
    check_kept_field_names(options["keep_field"])
    settings.check_fim_options()
    mix = Mix.from_options(options) if settings.selection_options else None

    fields = list(run.carried_fields)
    fields += [Field(KEPT, name) for name in options["keep_field"]]
    fields += [Field(CONSTRAINT, name) for name in constraint_fields.values()]
    fields += packer.fields
    if mix:
        fields += mix.stored_fields
    block_tokenizer = BlockTokenizer(tokenizer, settings, fields, packer.cuts, run.carried_fields)
    by_source = None
    if settings.sources:
        from defrag.tokenize.by_source import SourceTokenizers

        by_source = SourceTokenizers.build(block_tokenizer)
        if mix and any(source.share for source in settings.sources):
            mix = replace(mix, is_of_sources=True)

    chunk_format = ChunkFormat(
        chunk_size=settings.chunk_size,
        dtype=tokenizer.dtype,
        pad_id=tokenizer.eos_id if options["pad_id"] is None else options["pad_id"],
        shuffle_seed=options["seed"],
        tokenizer=tokenizer.identity(),
        fields=block_tokenizer.fields,
        within=packer.constraints.within,
        blend_sources=run.blend_sources,
    )
    return Components(
        tokenizer, block_tokenizer, packer, chunk_format, mix, constraint_fields, by_source
    )


class InputData(NamedTuple):
    """The result of the read stage. Records are read later, by the tasks that tokenize them."""

    sources: list[Source]
    #: What the manifest says about each input file.
    entries: list[InputEntry]
    #: The files that were not read, in this run or in those that made its packed inputs.
    skipped_files: list[SkippedFile]
    #: The items of --decontaminate.
    evaluation: Evaluation | None
    #: The evaluation sets that the output counts as screened against, with the inherited ones.
    evaluation_sets: list[EvaluationSet]
    #: The mix, which now knows the inputs that its shares name.
    mix: Mix | None


def read(
    inputs: Inputs, run: RunSettings, parts: Components, output: Output, workers: Workers
) -> InputData:
    """Turn what the user named (files, folders, URLs or an iterable) into sources of records."""
    settings = run.settings
    options = settings.options
    evaluation = None
    if options["decontaminate"] or options["question_field"]:
        evaluation = Evaluation.read(
            options["decontaminate"], options["question_field"], options["memory"]
        )
    screened_now = evaluation.sets if evaluation else []
    if run.evaluation_sets:
        check_all_inputs_are_screened(run, screened_now)
    reading = parts.tokenizer.make_read_context(settings, output.path)
    if settings.sources:
        from defrag.read.named_sources import find_named_sources

        sources = find_named_sources(reading, output.spool, workers)
    else:
        sources = find_sources(inputs, reading, output.spool, is_repack=True, workers=workers)
        check_options_apply(settings, inputs, sources)
        announce_sources(sources, options)
    sources = bundle_small_files(sources)
    entries_by_source = [list_entries(source) for source in sources]
    entries = [entry for of_source in entries_by_source for entry in of_source]
    earlier_manifests = [folder.manifest for folder in run.packed_inputs]
    skipped_files = manifests.list_skipped_files(earlier_manifests, reading.skipped_files, entries)
    evaluation_sets = manifests.list_distinct_sets([*run.evaluation_sets, *screened_now])
    mix = parts.mix
    if mix:
        mix = mix.with_sources(
            as_paths(inputs) or [], entries_by_source, reading.skipped_files, run
        )
    return InputData(sources, entries, skipped_files, evaluation, evaluation_sets, mix)


def needs_selection(run: RunSettings) -> bool:
    """Return whether an option, or something that the run inherits, chooses among the documents."""
    inherits_exclusions = run.exclusions or run.removed or run.replaced_exclusions
    inherits_a_rule = inherits_exclusions or run.inputs_may_overlap or run.keeps_repeats
    has_a_rule = run.settings.selection_options or run.settings.sources or run.validation
    return bool(has_a_rule or inherits_a_rule or run.settings.epochs > 1)


def settle_validation(
    table: DocumentTable,
    run: RunSettings,
    parts: Components,
    data: InputData,
    work: WorkFolders,
    workers: Workers,
    sample_weights: Array | None = None,
) -> RunSettings:
    """If --validation is a number of tokens, return the run with the share that this comes to."""
    if not (run.validation and run.validation.tokens):
        return run
    from defrag.select.held_out import settle_validation_share

    def select_for(run: RunSettings, work: WorkFolders) -> Selection:
        return select(table, run, parts.tokenizer, data.evaluation, data.mix, work, workers)

    return settle_validation_share(run, select_for, work, workers, sample_weights)


def describe_shortfalls(
    selection: Selection,
    totals: dict[Split, SplitTotals],
    mix: Mix | None,
    run: RunSettings,
    workers: Workers,
) -> list[str]:
    """Return a note wherever a named source or the validation folder got other than was asked."""
    if not (run.settings.sources or (run.validation and run.validation.tokens)):
        return []
    from defrag.select.held_out import explain_absent_sources, explain_missed_size

    notes = explain_missed_size(run, totals[Split.VALIDATION].ledger["tokens_in"])
    if run.settings.sources:
        notes += explain_absent_sources(selection.table, run, workers)
    if mix and mix.is_of_sources and selection.drawn:
        notes += describe_missed_shares(mix, selection.drawn)
    return notes


def describe_job(data: InputData, run: RunSettings, parts: Components) -> JobDescription:
    """Describe what is being made, and name a work folder for each stage.

    A folder's name is a digest of all that the stage depends on, including the stage before it. So
    a later run finds exactly the saved work that is still valid for its own inputs and options.
    """
    settings = run.settings
    identity = parts.tokenizer.identity()
    tokens = compute_digest([__version__, identity, settings.options_that_invalidate(Stage.TOKENS)])

    # The stored fields only affect which documents there are if a bad value sets its record aside.
    checked_fields = parts.block_tokenizer.fields if settings.options["on_error"] == "skip" else ()
    evaluation_items = data.evaluation.digest if data.evaluation else ""
    documents: list[object] = [data.entries, checked_fields, run.inherited_digest, evaluation_items]
    described = describe_settings(settings)
    if settings.sources:
        documents += [described["sources"], parts.block_tokenizer.fields]
    router = repr(vars(parts.packer.router))
    buffers = compute_digest(
        [tokens, *documents, settings.options_that_invalidate(Stage.BUFFERS), router]
    )

    # A retriever without a fingerprint may have changed unseen, so its plans are never reused.
    retriever = parts.packer.traits.fingerprint or uuid.uuid4().hex
    plans = compute_digest(
        [buffers, settings.options_that_invalidate(Stage.PLANS) | {"retriever": retriever}]
    )
    return {
        "defrag_version": __version__,
        "settings": described,
        "tokenizer": identity,
        "inputs": data.entries,
        "inherited": run.inherited_digest,
        "stages": [f"tokens-{tokens}", f"buffers-{buffers}", f"plans-{plans}"],
    }


def describe_settings(settings: Settings) -> dict[str, object]:
    """Return the settings as JSON values, which change whenever the result could."""
    described: dict[str, object] = {"chunk_size": settings.chunk_size, **settings.recorded_options}
    embeddings = os.fspath(settings.options["embeddings"] or "")
    if os.path.isfile(embeddings):
        described["embeddings"] = f"{embeddings} ({InputFile.local(embeddings).fingerprint()})"
    described["retriever"] = describe_retriever(settings.options["retriever"])
    if settings.sources:
        described["sources"] = [
            {"name": source.name, "input_count": len(source.inputs), "share": source.share}
            | {name: source.settings.options.get(name) for name in SOURCE_OPTIONS}
            for source in settings.sources
        ]
    return described


def check_selection(
    selection: Selection,
    totals: dict[Split, SplitTotals],
    mix: Mix | None,
    run: RunSettings,
    work: WorkFolders,
    workers: Workers,
) -> None:
    """Stop, and say why, if selection has left a share, a split or the whole output too little."""

    def shortfalls() -> Shortfalls:
        return Shortfalls(selection.table, run, allot_resources(run, work, workers), workers)

    if mix and selection.drawn:
        shortfalls().check_shares(mix, selection.drawn)

    trained_on = totals[Split.TRAINING].documents
    held_out = totals[Split.VALIDATION].documents
    if trained_on + held_out == 0:
        counts = totals[run.main_split].ledger.get("records_left_out", {})
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        explanation = (
            "If the documents were removed from this folder earlier, choose another output."
        )
        if reasons:
            explanation = f"The records were dropped for these reasons: {reasons}."
        raise Shortfall(f"After filtering, no document is left. {explanation}")

    rule = run.validation
    may_hold_out = rule is not None and not rule.holds_out_everything
    if rule and may_hold_out:
        holds_out_nothing = held_out == 0 and not rule.inputs_were_split
        if trained_on == 0 or holds_out_nothing:
            empty_split = Split.TRAINING if held_out else Split.VALIDATION
            raise Shortfall(
                f"--validation {run.settings.options['validation']} holds out "
                f"{'all' if held_out else 'none'} of the {trained_on + held_out:,} documents. "
                f"{shortfalls().explain_empty_split(empty_split)}"
            )
    if run.replaced_validation and not (may_hold_out and held_out > 0):
        error_type = Shortfall if may_hold_out else DefragError
        raise error_type(
            f"This run would delete the validation folder {run.replaced_validation.path}, and "
            "write none in its place. To keep a validation folder, name it as an input or pass "
            "--validation with a share. To delete it, pass `--validation none`."
        )
    removed_tokens = totals[run.main_split].ledger["tokens_left_out"].get(Status.REMOVED.reason)
    if removed_tokens:
        log.warning(
            "Documents that were removed earlier stay out of this run too. They have %s tokens.",
            f"{removed_tokens:,}",
        )


def choose_folders(
    totals: dict[Split, SplitTotals], run: RunSettings, work: WorkFolders
) -> list[tuple[Split, WorkFolders]]:
    """Return each split that gets a packed folder, with its work folders. The output's is first."""
    folders = [(run.main_split, work)]
    if run.main_split is Split.TRAINING and totals[Split.VALIDATION].documents > 0:
        folders.append((Split.VALIDATION, work.for_validation_folder()))
    return folders


class PackedSplit(NamedTuple):
    """What the stages made of one split."""

    split: Split
    work: WorkFolders
    routing: Routing
    plans: Plans
    written: WrittenShards


def describe_folders(
    folders: list[PackedSplit],
    totals: dict[Split, SplitTotals],
    data: InputData,
    tokenized: Tokenized,
    selection: Selection,
    job: JobDescription,
    run: RunSettings,
    parts: Components,
    workers: Workers,
) -> list[tuple[WorkFolders, Manifest]]:
    """Return each folder's manifest, and stage the files that it lists beside its shards."""
    held_out = None
    if len(folders) > 1:
        ledger = totals[Split.VALIDATION].ledger
        # Duplicates always share a split. Only reports of earlier releases can list some that do not.
        held_out = ValidationReport(
            documents=ledger["records"], tokens=ledger["tokens_in"], near_duplicates=[]
        )
    kept_fields = [field for field in parts.block_tokenizer.fields if field.use == KEPT]
    described = []
    for folder in folders:
        tokenizer_files = tokenized.files
        if folder.split is not run.main_split:
            tokenizer_files = save_tokenizer(parts.tokenizer, folder.work.staged)
        tokens_placed = folder.written.counts["tokens"]
        added = folder.written.counts.get(ADDED)
        dropped_spans = [span for one in folder.plans.summaries for span in one["dropped_spans"]]
        manifest: Manifest = {
            "format_version": manifests.choose_format_version(folder.written.layout),
            "defrag_version": job["defrag_version"],
            "settings": job["settings"],
            "inputs": job["inputs"],
            "skipped_files": data.skipped_files,
            **folder.written.layout,  # type: ignore[typeddict-item]
            "fields": {field.name: tokenized.field_types[field.column] for field in kept_fields},
            "ties": parts.constraint_fields,
            "removed": run.removed,
            "evaluation_sets": data.evaluation_sets,
            "ledger": close_ledger(
                totals[folder.split].ledger, tokens_placed, dropped_spans, added
            ),
            "report": _report_packing(folder, parts.packer),
            "files": tokenizer_files | folder.written.files,
        }
        if selection.exclusions:
            manifest["files"][EXCLUDED] = selection.exclusions.write(folder.work.staged / EXCLUDED)
        if run.blend_sources:
            manifest["sources"] = [cast(BlendSource, {"folder": n}) for n in run.blend_sources]
        manifest["report"] = add_context_to_report(manifest, folder.work.staged.joinpath, workers)
        manifest["report"]["validation"] = held_out
        manifest["report"]["notes"] += tokenized.notes
        if run.validation:
            repacked = run.validation.repacked_split
            manifest["split"] = manifests.SplitEntry(
                is_validation=folder.split is Split.VALIDATION,
                records=selection.table.record_count,
                name=repacked.get("name") if repacked else folders[0].work.name,
            )
            if run.validation.tokens:
                manifest["split"]["share"] = run.validation.share
        described.append((folder.work, manifest))
    _add_what_was_not_packed(*described[0], tokenized, selection, workers)
    if run.recipe is not None:
        described[0][1]["recipe"] = run.recipe
    return described


def _report_packing(folder: PackedSplit, packer: Packer) -> StoredReport:
    """Add up the counts of the route, plan and write stages, and turn them into a report."""
    summaries = folder.plans.summaries
    of_plans = [summary["counts"] for summary in summaries]
    counts = sum_tallies([folder.routing.counts, folder.written.counts, *of_plans])
    baseline_counts = sum_tallies(summary["baseline_counts"] for summary in summaries)
    report = build_report(packer, counts, baseline_counts, folder.written.layout["has_targets"])
    if packer.constraints.fields and folder.split is Split.TRAINING:
        idle_constraints = packer.constraints.describe_ineffective_fields(counts)
        for note in idle_constraints:
            log.warning("%s", note)
        report["notes"] = idle_constraints + report["notes"]
    report["buffers"] = len(folder.routing.buffers)
    return report


def _add_what_was_not_packed(
    work: WorkFolders,
    manifest: Manifest,
    tokenized: Tokenized,
    selection: Selection,
    workers: Workers,
) -> None:
    """Stage the lists of dropped and bad records, and enter them in the output folder's manifest."""
    manifest["report"]["mix"] = selection.drawn
    manifest["report"]["contamination"] = selection.contamination
    removed = manifest["removed"]
    if manifest["ledger"].get("records_left_out"):
        evaluation_files = [entry["file"] for entry in selection.contamination or ()]
        checksum = write_left_out(selection.table, evaluation_files, removed, work, workers)
        manifest["files"][LEFT_OUT] = checksum
    if tokenized.blocks_with_bad_records:
        task = (selection.table, tokenized.blocks_with_bad_records, removed, work)
        (manifest["files"][SET_ASIDE],) = workers.run("setting aside", write_set_aside, [task])
        manifest["report"]["notes"].append(
            f"The records that were set aside are listed in {SET_ASIDE}."
        )


def publish(
    folders: list[tuple[WorkFolders, Manifest]],
    sources: Sequence[Source],
    work: WorkFolders,
    output: Output,
    workers: Workers,
) -> None:
    """Check that neither the work nor the inputs changed during the run, and move the files in."""
    staged_files = {folder.staged: manifest["files"] for folder, manifest in folders}
    check_work_is_intact(work, staged_files, workers)
    files = [file for source in sources for file in source.files]
    starts = range(0, len(files), _FILES_PER_CHECK)
    workers.run(
        "checking", check_files_unchanged, [(files[n : n + _FILES_PER_CHECK],) for n in starts]
    )
    output.publish(*(manifest for _, manifest in folders))
