"""The select stage decides which documents are packed, into which split, and how many times.

Each step reads the document table and sets a column of it. The steps run in this order, and a
dropped document is counted under the first step that drops it:

1. --where, which has run already, since it spares tokenizing.
2. Records that a packed input holds already (`packed_inputs.py`).
3. The validation split (`split.py`). It drops nothing, and sees documents before the later rules do,
   so that changing those rules moves no document to the other split.
4. Texts that an earlier run removed, found contaminated or held out (`excluded.py`).
5. --max-tokens and --min-tokens (this file).
6. --decontaminate (`decontamination/`).
7. --dedupe (`duplicates.py`). What no share covers is dropped before it (`covered_copies.py`).
8. --budget and --share (`mix.py`), or else the repeats of packed inputs (`packed_inputs.py`).
9. --epochs (this file), which multiplies the uses of every document that is left.

A step whose option is not given does not run.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from defrag.documents.exclusions import Exclusions
from defrag.documents.table import DocumentRows, DocumentTable, ItemMatch, Split, Status
from defrag.folder.output import WorkFolders
from defrag.folder.report import Contamination, ContaminationMatch, MixValueReport
from defrag.inheritance import RunSettings
from defrag.options import MAX_PASSES
from defrag.select import excluded
from defrag.select.covered_copies import deduplicate_covered
from defrag.select.decontamination.evaluation import Evaluation, Screen
from defrag.select.duplicates import drop_duplicates
from defrag.select.mix import Mix, Sampling, draw_mix
from defrag.select.packed_inputs import drop_already_there, drop_earlier_duplicates, keep_repeats
from defrag.select.queries import QueryResources
from defrag.select.split import assign_splits
from defrag.settings import Settings
from defrag.support.errors import DefragError, parse_size
from defrag.support.workers import Workers
from defrag.tokenize.content_hash import TokenHasher
from defrag.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class Selection:
    """The result of the select stage: the table, and what the report says about its steps."""

    table: DocumentTable
    contamination: list[Contamination] | None = None
    drawn: list[MixValueReport] | None = None
    #: The texts that the output keeps out of training: those that it inherits, and its own.
    exclusions: Exclusions | None = None


def select(
    table: DocumentTable,
    run: RunSettings,
    tokenizer: Tokenizer,
    evaluation: Evaluation | None,
    mix: Mix | None,
    work: WorkFolders,
    workers: Workers,
) -> Selection:
    """Apply the rules that are switched on to the document table."""
    options = run.settings.options
    folder = work.buffers
    resources = allot_resources(run, work, workers)
    hasher = TokenHasher.of(tokenizer)
    inherits_exclusions = bool(run.exclusions or run.removed)
    contamination = None
    drawn = None

    if run.inputs_may_overlap:
        table = drop_already_there(table, hasher, folder, resources, workers)
    if inherits_exclusions:
        table = excluded.mark_excluded(table, run, hasher, folder, workers)
    if run.validation:
        table = assign_splits(
            table, run.validation, run.set_field, folder, resources, workers, run.settings.sources
        )
    if inherits_exclusions:
        table = excluded.drop_excluded(table, folder, workers)
    table = apply_filters(table, run.settings, folder, workers)
    if evaluation:
        table = drop_contaminated(table, evaluation, folder, workers)
        contamination = report_contamination(table, evaluation, workers)
    if options["dedupe"]:
        deduplicate = partial(
            _deduplicate, run=run, mix=mix, folder=folder, resources=resources, workers=workers
        )
        if mix:
            table = deduplicate_covered(
                table, deduplicate, mix, Sampling.of_run(run), folder, resources, workers
            )
        else:
            table = deduplicate(table)
    if mix:
        table, drawn = draw_mix(table, mix, Sampling.of_run(run), folder, resources, workers)
    elif run.keeps_repeats:
        table = keep_repeats(table, run.main_split, folder, workers)
    if run.settings.epochs > 1:
        repeat = partial(_repeat_for_epochs, run.main_split, run.settings.epochs)
        table = table.update("repeating for epochs", repeat, folder, workers)

    if run.replaced_exclusions:
        excluded.check_not_trained_on(table, run.replaced_exclusions, hasher, folder, workers)
    exclusions = [part for part in (run.exclusions, run.replaced_exclusions) if part]
    if run.validation or evaluation:
        exclusions.append(excluded.list_new_exclusions(table, hasher, workers))
    return Selection(table, contamination, drawn, Exclusions.union(exclusions))


def _repeat_for_epochs(split: Split, epochs: int, rows: DocumentRows) -> None:
    """Multiply the uses of a split's documents. Pass number p then belongs to epoch p % epochs."""
    is_used = rows.in_pass(split, repeat=0)
    most_uses = int(rows.uses[is_used].max(initial=0))
    if most_uses * epochs > MAX_PASSES:
        raise DefragError(
            f"A document is used {most_uses} times in each of {epochs} epochs, but it can be packed "
            f"at most {MAX_PASSES} times in all. Lower --epochs or --max-repeats."
        )
    rows.uses[is_used] *= epochs


def allot_resources(run: RunSettings, work: WorkFolders, workers: Workers) -> QueryResources:
    """Return the disk, memory and threads that a run's queries over the table may use."""
    memory = parse_size("--memory", run.settings.options["memory"])
    return QueryResources(work.scratch / "select", memory, workers.threads_per_task(1))


def _deduplicate(
    table: DocumentTable,
    run: RunSettings,
    mix: Mix | None,
    folder: Path,
    resources: QueryResources,
    workers: Workers,
) -> DocumentTable:
    """Drop the duplicates that a packed input's run has found, and then all others."""
    if (mix or table.has_targets) and run.inputs_may_overlap:
        table = drop_earlier_duplicates(table, run, folder, workers)
    near = run.settings.options["dedupe"] == "near"
    return drop_duplicates(table, near, folder, resources, workers)


def apply_filters(
    table: DocumentTable, settings: Settings, folder: Path, workers: Workers
) -> DocumentTable:
    """Drop the documents that one of the `FILTERS` rejects, for each filter whose option is given."""
    settings_by_source = {source.name: source.settings for source in settings.sources}
    active = {}
    for source_name, of_source in (settings_by_source or {"": settings}).items():
        options: dict[str, Any] = dict(of_source.options)
        active[source_name] = {name: options[name] for name in FILTERS if options[name] is not None}
    if not any(active.values()):
        return table
    return table.update("filtering", partial(_mark_filtered, table, active), folder, workers)


def _is_too_long(rows: DocumentRows, max_tokens: int) -> Any:
    return rows.untruncated_length > max_tokens


def _is_too_short(rows: DocumentRows, min_tokens: int) -> Any:
    return rows.untruncated_length < min_tokens


#: For each option that judges a document by its own row: a function of the rows and the option's
#: value that says which rows it rejects, and the status that those get. They run in this order.
FILTERS = {
    "max_tokens": (_is_too_long, Status.TOO_LONG),
    "min_tokens": (_is_too_short, Status.TOO_SHORT),
}


def _mark_filtered(
    table: DocumentTable, active: dict[str, dict[str, Any]], rows: DocumentRows
) -> None:
    for name, option_value in active[table.get_source_name(rows)].items():
        rejects, status = FILTERS[name]
        is_rejected = rejects(rows, option_value) & (rows.status == Status.SELECTED)
        rows.drop(is_rejected, status)


def drop_contaminated(
    table: DocumentTable, evaluation: Evaluation, folder: Path, workers: Workers
) -> DocumentTable:
    """Drop the documents that contain an item of an evaluation set, and record what matched."""
    mark = partial(_mark_contaminated, evaluation.save(folder))
    return table.update("decontaminating", mark, folder, workers, prefetch=True)


def _mark_contaminated(screen: Screen, rows: DocumentRows) -> None:
    selected = rows.selected()
    if len(selected) == 0:
        return
    for match in screen.find_matches(rows.documents(selected).to_fragments()):
        row = int(selected[match.row])
        rows.drop(row, Status.CONTAMINATED)
        rows.matches.append(ItemMatch(row, match.file, match.line, match.words))


def report_contamination(
    table: DocumentTable, evaluation: Evaluation, workers: Workers
) -> list[Contamination]:
    """Return, for each evaluation file, how many documents matched it, with the first few."""
    by_block = table.map_blocks("counting", _list_matches, workers)
    return evaluation.with_matches(match for matches in by_block for match in matches)


def _list_matches(rows: DocumentRows) -> list[tuple[int, ContaminationMatch]]:
    """Return a block's matches as the report shows them, each with its evaluation file's number."""
    matches = []
    for match in rows.matches:
        document_id = rows.block.table["id"][match.row].as_py()
        doc = int(rows.doc[match.row])
        entry = ContaminationMatch(doc=doc, id=document_id, line=match.line, words=match.words)
        matches.append((match.file, entry))
    return matches
