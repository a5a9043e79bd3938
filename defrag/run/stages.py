"""The stages of `pack` in order. The driver sees summaries of blocks, plans and shards, and no tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from defrag.documents.buffer import KEPT, merged_types
from defrag.documents.sides import IF_TOO_ALIKE
from defrag.documents.store import BlockSummary
from defrag.documents.table import Fate, Ledger, ledger_placed, sum_ledgers
from defrag.folder.context import with_context
from defrag.folder.manifest import (
    FORMAT_VERSION,
    LEFT_OUT,
    SET_ASIDE,
    TOKENIZER,
    BlendSource,
    Manifest,
    Split,
)
from defrag.folder.output import STAGED
from defrag.folder.reader import StoredFolder
from defrag.folder.report import HeldOut, report_of
from defrag.plan.retrieval import check_embeddings
from defrag.plan.spans import total
from defrag.read.files import refuse_changed
from defrag.read.sources import Source
from defrag.run.checking import refuse_damaged, remove_damaged
from defrag.run.deciding import Portion, collect_left_out, collect_set_aside, decide
from defrag.run.deduping import find_copies
from defrag.run.job import Destination, Job
from defrag.run.mixing import draw
from defrag.run.planning import plan_buffers
from defrag.run.regions import route
from defrag.run.screening import screen
from defrag.run.splitting import refuse_training_on, settle_kin
from defrag.run.storing import tokenize_inputs
from defrag.run.writing import layout_of, write_shards
from defrag.select.decontamination import Evaluation
from defrag.support.errors import DefragError, log
from defrag.support.files import Checksum, atomic, describe_file
from defrag.support.workers import Workers


def run_stages(
    job: Job,
    sources: Sequence[Source],
    workers: Workers,
    unread: StoredFolder | None,
    evaluation: Evaluation | None,
) -> list[Manifest]:
    """The folder's manifest, and then that of its validation folder, if it has one.

    `unread` is a validation folder that they replace, and that is not among the sources.
    """
    files = _stage_tokenizer(job, job.shards / STAGED)  # other processes read it there
    if damaged := remove_damaged(job, workers):
        log.warning("%s is damaged; making it again, with all that follows from it", damaged)
    blocks = tokenize_inputs(job, sources, workers)
    first_lines = job.store().index["first_line"]
    notes = [note for source in sources for note in source.notes]
    notes += job.tokenizing.notices(blocks, lambda position: int(first_lines[position]))

    sides = None if job.heritage.is_validation else job.heritage.sides
    records = sum(block["ledger"]["records"] for block in blocks)
    leaked = settle_kin(job, sides, records, workers) if sides else []
    contamination = screen(job, evaluation, workers)
    if job.settings.options["dedupe"]:
        find_copies(job, workers)
    drawn = draw(job, job.shares, records, workers) if job.shares else None
    portions = decide(job, workers)
    if sides and unread:
        refuse_training_on(unread, job, sides, workers)
    ledgers = [sum_ledgers(portion.ledger for portion in side) for side in portions]
    whole = sum_ledgers(ledgers)
    places = _destinations(job, portions[:2], whole)
    check_embeddings(job.packer.options, records)
    held = _held_out(ledgers[Fate.HELD_OUT], leaked) if len(places) > 1 else None
    if gone := whole["tokens_left_out"].get("removed"):
        log.warning("documents that were removed earlier stay out, with %d tokens", gone)

    manifests = []
    for place in places:
        passes = [portions[place.fate], *(portions[2:] if place is places[0] else ())]
        manifests.append(manifest := _packed(job, place, blocks, passes, workers))
        own = files if place is places[0] else _stage_tokenizer(job, place.staged)
        manifest["files"] = own | manifest["files"]
        if blended := job.heritage.sources:
            manifest["sources"] = [cast(BlendSource, {"folder": path}) for path in blended]
        manifest["report"] = with_context(manifest, place.staged.joinpath, workers)
        manifest["report"]["validation"] = held
        manifest["report"]["notes"] += notes
        if job.heritage.sides:
            name = job.heritage.split.get("name") if job.heritage.split else places[0].name
            is_held = place.fate == Fate.HELD_OUT
            manifest["split"] = Split(is_validation=is_held, records=records, name=name)
    manifests[0]["report"] |= {"mix": drawn, "contamination": contamination}
    if whole.get("records_left_out"):
        names = [own["file"] for own in contamination or ()]
        manifests[0]["files"][LEFT_OUT] = collect_left_out(job, names, workers)
    if with_bad := [i for i, block in enumerate(blocks) if block["ledger"]["records_set_aside"]]:
        (entry,) = workers.run("setting aside", collect_set_aside, [(job, with_bad)])
        manifests[0]["files"][SET_ASIDE] = entry
        manifests[0]["report"]["notes"].append(f"The records set aside are in {SET_ASIDE}.")
    refuse_damaged(job, dict(zip(places, manifests, strict=True)), workers)
    inputs = [file for source in sources for file in source.files]
    tasks = [(inputs[first : first + 1024],) for first in range(0, len(inputs), 1024)]
    workers.run("checking", refuse_changed, tasks)
    return manifests


def _stage_tokenizer(job: Job, staged: Path) -> dict[str, Checksum]:
    if job.tokenizer.definition is None:
        return {}
    with atomic(staged / TOKENIZER) as file:
        file.write(job.tokenizer.definition.encode())
    return {TOKENIZER: describe_file(staged / TOKENIZER)}


def _destinations(job: Job, portions: list[list[Portion]], whole: Ledger) -> list[Destination]:
    placed, held = (sum(portion.documents for portion in side) for side in portions)
    if not placed + held:
        advice = "if they were removed earlier, choose another output"
        reasons = ", ".join(f"{n:,} {why}" for why, n in whole.get("records_left_out", {}).items())
        raise DefragError(f"no document is left; {reasons or advice}")
    if job.heritage.is_validation:
        return [Destination(job, Fate.HELD_OUT)]
    if job.heritage.sides and not (placed and (held or job.heritage.was_split)):
        which = f"{'all' if held else 'none'} of the {placed + held:,} documents"
        problem = f"--validation {job.settings.options['validation']} holds out {which}"
        raise DefragError(f"{problem}. Copies and sets stay on one side; {IF_TOO_ALIKE}")
    training = Destination(job, Fate.PLACED)
    return [training, Destination(job, Fate.HELD_OUT, is_beside=True)] if held else [training]


def _held_out(own: Ledger, leaked: list[int]) -> HeldOut:
    if leaked:
        problem = f"{len(leaked):,} held-out documents have a near-duplicate on the training side"
        log.warning("%s, since packed inputs keep their sides", problem)
    return HeldOut(documents=own["records"], tokens=own["tokens_in"], near_duplicates=leaked)


def _packed(
    job: Job,
    place: Destination,
    blocks: list[BlockSummary],
    passes: list[list[Portion]],
    workers: Workers,
) -> Manifest:
    """Route, plan and write the documents of one folder."""
    records = sum(block["ledger"]["records"] for block in blocks)
    has_targets = any(block["fitted_to"] and block["tokens"] for block in blocks)
    own, buffers, links = [portion for one in passes for portion in one], [], []
    for repeat, portions in enumerate(passes):
        names, counts = route(job, within := place.in_pass(repeat), portions, records, workers)
        buffers += [(within, name) for name in names]
        links.append(counts)
    weights = np.sum([[portion.weight for portion in one] for one in passes], axis=0)
    plans = plan_buffers(job, buffers, weights, workers)
    layout = layout_of(job, place, plans, has_targets, sum(portion.field_bytes for portion in own))
    shards = write_shards(job, place, layout, [plan["spans"] for plan in plans], weights, workers)

    packed = total([*links, *(s["tally"] for s in shards), *(plan["counts"] for plan in plans)])
    report = report_of(job.packer, packed, total(plan["random"] for plan in plans), has_targets)
    for note in (idle := job.packer.tying.idle(packed) if place.fate == Fate.PLACED else []):
        log.warning("%s", note)
    report["notes"] = idle + report["notes"]
    report["buffers"], types = len(buffers), merged_types(block["fields"] for block in blocks)
    unplaced = sum_ledgers(portion.ledger for portion in own)
    return {
        "format_version": FORMAT_VERSION,
        "defrag_version": job.recipe["defrag_version"],
        "settings": job.recipe["settings"],
        "inputs": job.recipe["inputs"],
        **layout,  # type: ignore[typeddict-item]
        "fields": {f.name: types[f.column] for f in job.tokenizing.fields if f.use == KEPT},
        "ties": job.ties,
        "removed": job.recipe["removed"],
        "ledger": ledger_placed(unplaced, packed["tokens"], plans[-1]["dropped"]),
        "report": report,
        "files": {name: s["files"][name] for s in shards for name in s["files"]},
    }
