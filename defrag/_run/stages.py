"""The stages of `pack` in order. The driver sees summaries of blocks, plans and shards, no more."""

from collections.abc import Sequence

import numpy as np

from .._documents.kept import merged
from .._documents.ledger import Ledger, balances, summed
from .._folder.manifest import FORMAT_VERSION, SET_ASIDE, TOKENIZER, Manifest, Recipe, Split
from .._folder.report import HeldOut, StoredReport, figures, links_of, sets_of, threshold_of
from .._plan.counts import Tally, total
from .._plan.retrieval import check_embeddings, describe_retriever
from .._plan.structure import idle_fields
from .._read.inputs import refuse_changed
from .._read.rows import Source
from .._serve.context import with_context
from .._support.errors import DefragError, log
from .._support.files import Checksum, atomic, describe_file
from .._tokenize.records import HELD_IN_PART
from .checking import redo_damaged, refuse_damaged
from .job import Job
from .leaks import leaked
from .planning import plan_buffers
from .regions import route
from .storing import StoredBlock, collect_set_aside, tokenize_inputs
from .workers import Workers
from .writing import write_shards


def run_stages(
    job: Job, recipe: Recipe, sources: Sequence[Source], workers: Workers
) -> list[Manifest]:
    """The folder's manifest, and then that of its validation folder, if it has one."""
    jobs = [job, job.for_validation()] if job.sides else [job]
    files = [_staged_tokenizer(own) for own in jobs]
    redo_damaged(job, workers)
    blocks = tokenize_inputs(job, sources, workers)
    whole = summed(block.summary["ledger"] for block in blocks)
    check_embeddings(job.packer.options, whole["records"])
    notes = [note for source in sources for note in getattr(source, "notes", ())]
    first_lines = job.store().index["first_line"]
    notes += job.tokenizing.notices(
        [block.summary for block in blocks], lambda n: int(first_lines[n])
    )
    if in_part := whole["records_set_aside"].get(HELD_IN_PART):
        log.warning("%d documents are held only in part, and are set aside", in_part)
    if with_bad := [i for i, b in enumerate(blocks) if b.summary["ledger"]["records_set_aside"]]:
        (files[0][SET_ASIDE],) = workers.run("setting aside", collect_set_aside, [(job, with_bad)])
    held = _held_out(jobs, blocks, workers) if job.sides else None
    manifests = []
    for own, ledger, listed in zip(jobs, _ledgers(whole, held), files, strict=False):
        manifests.append(manifest := _packed(own, recipe, blocks, ledger, workers))
        manifest["files"] = listed | manifest["files"]
        manifest["report"]["validation"] = held
        aside = [f"The records that were set aside are in {SET_ASIDE}."] * (SET_ASIDE in listed)
        manifest["report"]["notes"] += [*aside, *notes]
        if held:
            manifest["split"] = Split(is_validation=own.is_validation, records=whole["records"])
    refuse_damaged(jobs, manifests, workers)
    refuse_changed(sources)
    return manifests


def _staged_tokenizer(job: Job) -> dict[str, Checksum]:
    if job.tokenizer.definition is None:
        return {}
    with atomic(job.staged / TOKENIZER) as file:
        file.write(job.tokenizer.definition.encode())
    return {TOKENIZER: describe_file(job.staged / TOKENIZER)}


def _held_out(jobs: list[Job], blocks: Sequence[StoredBlock], workers: Workers) -> HeldOut:
    (others, _, _), (documents, tokens, _) = np.sum([block.loads for block in blocks], 0).tolist()
    if not (documents and others):
        share, which = jobs[0].settings.split["validation"], "all" if documents else "none"
        raise DefragError(
            f"--validation {share} holds out {which} of the {documents + others:,} documents"
        )
    positions = [position for position, block in enumerate(blocks) if block.summary["tokens"]]
    if copies := leaked(jobs[0], jobs[1], positions, workers):
        log.warning("%d held-out documents have a near-duplicate on the training side", len(copies))
    return HeldOut(documents=documents, tokens=tokens, near_duplicates=copies)


def _ledgers(whole: Ledger, held: HeldOut | None) -> list[Ledger]:
    """What is empty, set aside or truncated counts on the training side."""
    records, tokens = (held["documents"], held["tokens"]) if held else (0, 0)
    rest = whole | {"records": whole["records"] - records, "tokens_in": whole["tokens_in"] - tokens}
    return [rest, summed([]) | {"records": records, "tokens_in": tokens}]


def _packed(
    job: Job, recipe: Recipe, blocks: Sequence[StoredBlock], ledger: Ledger, workers: Workers
) -> Manifest:
    """Route, plan and write the documents of the job's side."""
    buffers, links = route(job, blocks, workers)
    plans = plan_buffers(job, buffers, workers)
    has_targets = any(block.summary["fitted_to"] and block.summary["tokens"] for block in blocks)
    layout, shards = write_shards(job, plans, has_targets, workers)

    # The ledger's three counts come from three different stages, so their balance is a real check.
    packed = total([links, *(s["tally"] for s in shards), *(plan["counts"] for plan in plans)])
    ledger["tokens_placed"], ledger["spans_left_out"] = packed["tokens"], plans[-1]["left_out"]
    if dropped := sum(length for _, _, length in ledger["spans_left_out"]):
        ledger["tokens_left_out"]["last partial chunk"] = dropped
    if not balances(ledger):
        raise RuntimeError(f"the ledger does not balance: {ledger}")
    report = _report(job, packed, total(plan["baseline"] for plan in plans), has_targets)
    types = merged(block.summary["fields"] for block in blocks)
    return {
        "format_version": FORMAT_VERSION,
        "defrag_version": recipe["defrag_version"],
        "settings": recipe["settings"],
        "inputs": recipe["inputs"],
        **layout,  # type: ignore[typeddict-item]
        "fields": {name: types[name] for name in job.kept},
        "ledger": ledger,
        "report": with_context(report | {"buffers": len(buffers)}, job.staged, layout, 0),
        "files": {name: entry for shard in shards for name, entry in shard["files"].items()},
    }


def _report(job: Job, packed: Tally, random: Tally, has_targets: bool) -> StoredReport:
    packer = job.packer
    size, options, strategy = packer.chunk_size, packer.options, packer.strategy
    random["chunks"] = -(-random["tokens"] // size)  # as if it were one buffer
    ours = figures(packed, size, strategy.retrieves)
    notes = [] if job.is_validation else idle_fields(packed, options, packer.traits.link_field)
    for note in notes:
        log.warning("%s", note)
    if strategy.aims_at_fill and not packer.cuts and ours["fill"] < options["fill"]:
        whole = "sets" if options["keep_together"] else "documents"
        advice = (
            "" if has_targets or options["keep_together"] else "; --exact cuts documents instead"
        )
        problem = f"The fill target of {options['fill']:g} is out of reach with whole {whole}"
        notes.append(f"{problem}, so chunks are padded{advice}.")
    return {
        "strategy": strategy.name,
        "retriever": describe_retriever(options["retriever"]) if strategy.retrieves else None,
        "chunk_size": size,
        "packed": ours,
        "random": figures(random, size, strategy.retrieves),
        "threshold": threshold_of(packed),
        "links": links_of(packed) if packer.traits.link_field else None,
        "sets": sets_of(packed) if options["keep_together"] else None,
        "notes": notes,
    }
