"""Stage 2: decide the fate of every record. The later stages and the ledgers follow from that."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._documents import ledger, removals
from .._documents.fates import Fate, FateRules
from .._documents.fields import ID, span_bytes
from .._documents.ledger import Ledger
from .._folder.manifest import SET_ASIDE
from .._folder.output import STAGED
from .._support.arrays import Array
from .._support.files import Checksum, atomic, describe_file, save_array
from .._tokenize.store import Block, Store
from .job import Job
from .splitting import held_out
from .workers import Workers


class Portion(NamedTuple):
    """What one block gives to one packed folder."""

    ledger: Ledger
    documents: int
    #: The bytes that planning them takes, and that their fields take in the spans files.
    cost: int
    field_bytes: int


def decide(job: Job, workers: Workers) -> list[list[Portion]]:
    """Save each block's fates. Gives the blocks' portions of those PLACED, and of those HELD_OUT."""
    runs = np.array_split(np.arange(len(job.store().index)), workers.count)
    found = workers.run("deciding", decide_blocks, [(job, run.tolist()) for run in runs])
    blocks = [block for run in found for block in run]
    return [[block[fate] for block in blocks] for fate in (Fate.PLACED, Fate.HELD_OUT)]


def decide_blocks(job: Job, positions: list[int]) -> list[list[Portion]]:
    rules = FateRules(job.settings, job.recipe["removed"])
    fields = [field for field in rules.fields() if field in (ID, *job.tokenizing.fields)]
    store, found = job.store(), []
    for position in positions:
        block, first_doc = store.block(position), int(store.index["first_doc"][position])
        documents = store.buffer(store.filled([position]), fields)
        fates = np.full(len(block.table), Fate.NO_TOKENS, np.uint8)
        rows = documents.docs - first_doc
        inputs = _inputs(job, store, position)[rows]
        fates[rows] = rules.fates(documents, inputs, held_out(job, store, documents.docs))
        save_array(job.fates_path(position), fates)
        found.append(list(_portions(job, block, fates, first_doc)))
    return found


def _portions(job: Job, block: Block, fates: Array, first_doc: int) -> Iterator[Portion]:
    costs = job.packer.router.costs(lengths := np.diff(block.offsets))
    sizes = span_bytes(block.table) * (1 + lengths // job.packer.chunk_size)
    ledgers = ledger.by_fate(block.summary["ledger"], fates, lengths, first_doc)
    if job.heritage.is_validation:  # then there is no training side to answer for anything
        ledgers = [ledger.summed([]), ledger.summed(ledgers)]
    for fate, own in enumerate(ledgers):
        chosen = fates == fate
        yield Portion(own, int(chosen.sum()), int(costs[chosen].sum()), int(sizes[chosen].sum()))


def _inputs(job: Job, store: Store, position: int) -> Array:
    """The fingerprint of the input of each of a block's records."""
    first, origins = store.index["input"][position], store.block(position).origins()
    entries = job.recipe["inputs"][first : first + origins.max(initial=0) + 1]
    return np.array([entry["fingerprint"] for entry in entries], object).take(origins)


def collect_set_aside(job: Job, positions: list[int]) -> Checksum:
    """Write the records that were set aside, with their places."""
    store, path = job.store(), job.shards / STAGED / SET_ASIDE
    with atomic(path) as file:
        for position in positions:
            table, inputs = store.block(position).table, _inputs(job, store, position)
            first_doc, first_line = store.index[["first_doc", "first_line"]][position].tolist()
            for row, text in enumerate(table["set aside"].to_pylist()):
                if text is not None:
                    line = first_line + table["line"][row].as_py()
                    entry = {"doc": first_doc + row, "line": line} | json.loads(text)
                    if removals.has(job.recipe["removed"], entry["id"], inputs[row]):
                        entry = removals.purged(entry)
                    file.write(json.dumps(entry).encode() + b"\n")
    return describe_file(path)
