"""The stages of `pack` in order. The driver sees summaries of blocks, plans and shards, and no tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from .._documents import ledger
from .._documents.fates import Fate
from .._documents.fields import KEPT
from .._documents.kept import merged
from .._documents.ledger import Ledger
from .._documents.removals import Removals
from .._folder.manifest import (
    FORMAT_VERSION,
    SET_ASIDE,
    TOKENIZER,
    BlendSource,
    Manifest,
    Recipe,
    Split,
)
from .._folder.output import STAGED
from .._folder.report import HeldOut, StoredReport, figures, links_of, sets_of, threshold_of
from .._plan.counts import Tally, total
from .._plan.retrieval import check_embeddings, describe_retriever
from .._read.inputs import refuse_changed
from .._read.source import Source
from .._serve.context import with_context
from .._support.errors import DefragError, log
from .._support.files import Checksum, atomic, describe_file
from .._tokenize.block import BlockSummary
from .._tokenize.records import HELD_IN_PART
from .checking import redo_damaged, refuse_damaged
from .deciding import Portion, collect_set_aside, decide
from .job import Destination, Job, ties_of
from .leaks import leaked
from .planning import plan_buffers
from .regions import route
from .storing import tokenize_inputs
from .workers import Workers
from .writing import write_shards


def run_stages(
    job: Job, recipe: Recipe, sources: Sequence[Source], removed: Removals, workers: Workers
) -> list[Manifest]:
    """The folder's manifest, and then that of its validation folder, if it has one."""
    _stage_tokenizer(job, job.folders.shards / STAGED)  # other processes read it there
    redo_damaged(job, workers)
    blocks = tokenize_inputs(job, sources, workers)
    records = sum(block["ledger"]["records"] for block in blocks)
    check_embeddings(job.packer.options, records)
    first_lines, inputs = (
        job.store().index["first_line"],
        [entry["name"] for entry in recipe["inputs"]],
    )
    notes = [note for source in sources for note in source.notes()]
    notes += job.tokenizing.notices(blocks, lambda position: int(first_lines[position]))

    portions = decide(job, inputs, removed, workers)
    ledgers = [ledger.summed(portion.ledger for portion in side) for side in portions]
    destinations = _destinations(job, portions, ledgers)
    held = (
        _held_out(job, blocks, ledgers[Fate.HELD_OUT], workers) if len(destinations) > 1 else None
    )

    manifests = []
    for place in destinations:
        own = ledgers[place.fate] if held else ledger.summed(ledgers)
        manifest = _packed(job, place, recipe, blocks, portions[place.fate], own, workers)
        manifest["report"]["validation"] = held
        manifest["report"]["notes"] += notes
        if job.heritage.sides:
            name = job.heritage.split.get("name") if job.heritage.split else destinations[0].name
            manifest["split"] = Split(
                is_validation=place.fate == Fate.HELD_OUT, records=records, name=name
            )
        if blended := job.heritage.sources:
            manifest["sources"] = [cast(BlendSource, {"folder": own}) for own in blended]
        manifests.append(manifest | {"removed": removed})
    if with_bad := [i for i, block in enumerate(blocks) if block["ledger"]["records_set_aside"]]:
        tasks = [(job, with_bad, inputs, removed)]
        (manifests[0]["files"][SET_ASIDE],) = workers.run("setting aside", collect_set_aside, tasks)
        manifests[0]["report"]["notes"].append(
            f"The records that were set aside are in {SET_ASIDE}."
        )
    refuse_damaged(job, destinations, manifests, workers)
    refuse_changed(sources)
    return manifests


def _stage_tokenizer(job: Job, staged: Path) -> dict[str, Checksum]:
    if job.tokenizer.definition is None:
        return {}
    with atomic(staged / TOKENIZER) as file:
        file.write(job.tokenizer.definition.encode())
    return {TOKENIZER: describe_file(staged / TOKENIZER)}


def _destinations(
    job: Job, portions: list[list[Portion]], ledgers: list[Ledger]
) -> list[Destination]:
    placed, held = (sum(portion.documents for portion in side) for side in portions)
    heritage, whole = job.heritage, ledgers[Fate.PLACED]
    if in_part := whole["records_set_aside"].get(HELD_IN_PART):
        log.warning("%d documents are held only in part, and are set aside", in_part)
    if gone := len(whole["spans_left_out"]):
        log.warning("%d documents were removed earlier, and stay out", gone)
    if not placed + held:
        raise DefragError(
            "every document was removed earlier; choose another output to pack them again"
        )
    if heritage.is_validation:
        return [job.destination(Fate.HELD_OUT, is_beside=False)]
    if heritage.sides and not (placed and (held or heritage.was_split)):
        share, which = job.settings.split["validation"], "all" if held else "none"
        raise DefragError(
            f"--validation {share} holds out {which} of the {placed + held:,} documents"
        )
    training = job.destination(Fate.PLACED, is_beside=False)
    return [training, job.destination(Fate.HELD_OUT, is_beside=True)] if held else [training]


def _held_out(job: Job, blocks: Sequence[BlockSummary], own: Ledger, workers: Workers) -> HeldOut:
    positions = [position for position, block in enumerate(blocks) if block["tokens"]]
    if copies := leaked(job, positions, workers):
        log.warning("%d held-out documents have a near-duplicate on the training side", len(copies))
    return HeldOut(documents=own["records"], tokens=own["tokens_in"], near_duplicates=copies)


def _packed(
    job: Job,
    place: Destination,
    recipe: Recipe,
    blocks: Sequence[BlockSummary],
    portions: Sequence[Portion],
    unplaced: Ledger,
    workers: Workers,
) -> Manifest:
    """Route, plan and write the documents of one folder."""
    records = sum(block["ledger"]["records"] for block in blocks)
    has_targets = any(block["fitted_to"] and block["tokens"] for block in blocks)
    files = _stage_tokenizer(job, place.staged)
    buffers, links = route(job, place, portions, records, workers)
    plans = plan_buffers(job, place, buffers, workers)
    field_bytes = sum(portion.field_bytes for portion in portions)
    layout, shards = write_shards(job, place, plans, has_targets, field_bytes, workers)

    packed = total([links, *(s["tally"] for s in shards), *(plan["counts"] for plan in plans)])
    report = _report(job, place, packed, total(plan["baseline"] for plan in plans), has_targets)
    types, sources = merged(block["fields"] for block in blocks), job.heritage.sources
    return {
        "format_version": FORMAT_VERSION,
        "defrag_version": recipe["defrag_version"],
        "settings": recipe["settings"],
        "inputs": recipe["inputs"],
        **layout,  # type: ignore[typeddict-item]
        "fields": {f.name: types[f.column] for f in job.tokenizing.fields if f.use == KEPT},
        "ties": ties_of(job.heritage, job.packer),
        "ledger": ledger.placed(unplaced, packed["tokens"], plans[-1]["left_out"]),
        "report": with_context(
            report | {"buffers": len(buffers)}, place.staged, layout, len(sources)
        ),
        "files": files
        | {name: entry for shard in shards for name, entry in shard["files"].items()},
    }


def _report(
    job: Job, place: Destination, packed: Tally, random: Tally, has_targets: bool
) -> StoredReport:
    packer = job.packer
    size, options, strategy, tying = (
        packer.chunk_size,
        packer.options,
        packer.strategy,
        packer.tying,
    )
    random["chunks"] = -(-random["tokens"] // size)  # as if it were one buffer
    ours = figures(packed, size, strategy.retrieves)
    notes = tying.idle(packed) if place.fate == Fate.PLACED else []
    for note in notes:
        log.warning("%s", note)
    if strategy.aims_at_fill and not packer.cuts and ours["fill"] < options["fill"]:
        whole = "sets" if tying.keep_together else "documents"
        advice = "" if has_targets or tying.keep_together else "; --exact cuts documents instead"
        problem = f"The fill target of {options['fill']:g} is out of reach with whole {whole}"
        notes.append(f"{problem}, so chunks are padded{advice}.")
    return {
        "strategy": strategy.name,
        "retriever": describe_retriever(options["retriever"]) if strategy.retrieves else None,
        "chunk_size": size,
        "packed": ours,
        "random": figures(random, size, strategy.retrieves),
        "threshold": threshold_of(packed),
        "links": links_of(packed) if tying.link_field else None,
        "sets": sets_of(packed) if tying.keep_together else None,
        "notes": notes,
    }
