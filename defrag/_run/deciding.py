"""Stage 2: decide the fate of every record. The later stages and the ledgers follow from that."""

import json
from typing import NamedTuple

import numpy as np

from .._documents import ledger, removals
from .._documents.fates import Fate, fates_of
from .._documents.fields import ID, TIE, WAS_HELD_OUT, Field, span_bytes
from .._documents.ledger import Ledger
from .._documents.removals import Removals
from .._folder.manifest import SET_ASIDE
from .._folder.output import STAGED
from .._support.files import Checksum, atomic, describe_file
from .._support.sealed import save_array
from .job import Job
from .workers import Workers


class Portion(NamedTuple):
    """What one block gives to one packed folder."""

    ledger: Ledger
    documents: int
    #: The bytes that planning them takes, and that their fields take in the spans files.
    cost: int
    field_bytes: int


def decide(job: Job, inputs: list[str], removed: Removals, workers: Workers) -> list[list[Portion]]:
    """Save each block's fates. Gives the blocks' portions of those PLACED, and of those HELD_OUT."""
    runs = np.array_split(np.arange(len(job.store().index)), workers.count)
    tasks = [(job, run.tolist(), inputs, removed) for run in runs if len(run)]
    blocks = [block for run in workers.run("deciding", decide_blocks, tasks) for block in run]
    return [list(side) for side in zip(*blocks, strict=True)]


def decide_blocks(
    job: Job, positions: list[int], inputs: list[str], removed: Removals
) -> list[list[Portion]]:
    store, sides, found = job.store(), job.heritage.sides, []
    by = [Field(TIE, sides.field), WAS_HELD_OUT] if sides and sides.field else [WAS_HELD_OUT]
    fields = [ID, *(f for f in job.tokenizing.fields if f in by)] if sides or removed else []
    for position in positions:
        block, (_, _, first_doc, _, first_input) = (
            store.block(position),
            store.index[position].tolist(),
        )
        documents = store.buffer(store.filled([position]), fields)
        names = np.array(inputs, object)[first_input + block.origins()]
        fates = fates_of(
            documents, documents.docs - first_doc, names, sides, removed, job.tokenizer.eos_id
        )
        save_array(job.fates_path(position), fates)
        lengths = np.diff(block.offsets)
        costs = job.packer.router.costs(lengths)
        sizes = span_bytes(block.table) * (1 + lengths // job.packer.chunk_size)
        ledgers = ledger.by_fate(block.summary["ledger"], fates, lengths, first_doc)
        found.append([
            Portion(own, int(chosen.sum()), int(costs[chosen].sum()), int(sizes[chosen].sum()))
            for own, chosen in zip(ledgers, (fates == Fate.PLACED, fates == Fate.HELD_OUT), strict=True)
        ])  # fmt: skip
    return found


def collect_set_aside(
    job: Job, positions: list[int], inputs: list[str], removed: Removals
) -> Checksum:
    """Write the records that were set aside, with their places."""
    store, path = job.store(), job.folders.shards / STAGED / SET_ASIDE
    with atomic(path) as file:
        for position in positions:
            block, (_, _, first_doc, first_line, first_input) = (
                store.block(position),
                store.index[position].tolist(),
            )
            lines, origins = block.table["line"].to_pylist(), first_input + block.origins()
            for row, text in enumerate(block.table["set aside"].to_pylist()):
                if text is not None:
                    entry = {"doc": first_doc + row, "line": first_line + lines[row]} | json.loads(
                        text
                    )
                    if removals.has(removed, entry["id"], inputs[origins[row]]):
                        entry = removals.purged(entry)
                    file.write(json.dumps(entry).encode() + b"\n")
    return describe_file(path)
