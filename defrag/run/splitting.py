"""Give each document its side of a validation split: by its own lot, or together with its kin."""

import tempfile
from pathlib import Path

import numpy as np

from defrag.documents.buffer import ID, TIE, WAS_HELD_OUT, Buffer, Field
from defrag.documents.sides import Sides, content_hashes, families
from defrag.documents.store import Store
from defrag.documents.table import Fate
from defrag.folder.reader import StoredFolder
from defrag.read.packed import PackedSource, packed_source
from defrag.read.records import TOKENS
from defrag.run.job import Job
from defrag.run.kin import Search, contents_of, find_kin
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.support.files import load_array, save_array
from defrag.support.workers import Workers
from defrag.tokenize.documents import id_lists
from defrag.tokenize.load import stored_tokenizer

_WITH_KIN, _HELD_OUT = "with-kin.npy", "held-out-kin.npy"
_WAS_HELD_OUT = "was-held-out.npy"


def settle_kin(job: Job, sides: Sides, records: int, workers: Workers) -> list[int]:
    """Save the sides of those that have kin. Gives the held-out ones with a copy in training,
    which only the sides that packed inputs bring along can cause."""
    copies, sets = find_kin(_search(job, sides), workers, sides.near)
    docs, held_out = np.unique(np.vstack([copies, sets])), np.zeros(0, bool)
    if len(docs):
        parts = [(job, sides, own) for own in np.array_split(docs, workers.count) if len(own)]
        tickets = np.concatenate(workers.run("drawing", _tickets, parts))
        rows = docs.searchsorted(copies), docs.searchsorted(sets)
        held_out = sides.held_out_with_kin(tickets, *rows, records)
    save_array(job.buffers / _WITH_KIN, docs)
    save_array(job.buffers / _HELD_OUT, held_out)
    family = families(copies, docs)
    return list(docs[held_out & np.isin(family, family[~held_out])].tolist())


def _search(job: Job, sides: Sides) -> Search:
    names = dict.fromkeys([sides.field, job.ties.get("keep_together")])
    return Search(job.store, job.tokenizer.eos_id, [Field(TIE, n) for n in names if n], job.buffers)


def refuse_training_on(old: StoredFolder, job: Job, sides: Sides, workers: Workers) -> None:
    """`old` is a validation folder that this run replaces without reading it. A family's lot can
    change with the corpus, and the rule with the release."""
    with tempfile.TemporaryDirectory(dir=job.buffers.parent) as scratch:
        source = packed_source("", [old], Path(scratch, "pile"), workers)
        held = workers.run("hashing", _contents, [(own,) for own in source.in_runs(workers)])
    save_array(job.buffers / _WAS_HELD_OUT, np.unique(np.concatenate(held)))
    if count := sum(
        workers.over_blocks("comparing", _trained_on, (job, sides), len(job.store().index))
    ):
        problem = f"the output holds documents out in {old.path}, and {count:,} would be trained on"
        raise DefragError(f"{problem}: add to that folder by naming it as an input, or delete both")


def _contents(source: PackedSource) -> Array:
    identity, held = source.folders[0].layout["tokenizer"], []
    pieces = stored_tokenizer(source.folders[0].location, identity).vocabulary.pieces
    for texts in (id_lists(read(), TOKENS) for read in source.blocks()):
        rows = np.flatnonzero(texts.lengths)
        buffer = Buffer(
            [texts.tokens], 0 * rows, texts.offsets[rows], texts.lengths[rows], rows, pieces
        )
        held.append(content_hashes(buffer, identity["eos_id"]))
    return np.concatenate(held)


def _trained_on(given: tuple[Job, Sides], positions: list[int]) -> list[int]:
    (job, sides), counts = given, []
    store, known = job.store(), load_array(job.buffers / _WAS_HELD_OUT)
    for position in positions:
        docs, contents = contents_of(_search(job, sides), position)
        is_known = known.searchsorted(contents) < known.searchsorted(contents, "right")
        counts.append(int(np.isin(docs[is_known], job.docs(store, [position], Fate.PLACED)).sum()))
    return counts


def held_out(job: Job, store: Store, docs: Array) -> Array:
    """For documents of one block, after `settle_kin`."""
    if job.heritage.is_validation or not (sides := job.heritage.sides) or not len(docs):
        return np.full(len(docs), job.heritage.is_validation)
    found = sides.held_out(_tickets(job, sides, docs, store))
    with_kin = load_array(job.buffers / _WITH_KIN)
    own = slice(*np.searchsorted(with_kin, [docs[0], docs[-1] + 1]))
    found[np.searchsorted(docs, with_kin[own])] = load_array(job.buffers / _HELD_OUT)[own]
    return found


def _tickets(job: Job, sides: Sides, docs: Array, store: Store | None = None) -> Array:
    wanted = WAS_HELD_OUT, Field(TIE, sides.field or "")
    fields = [ID, *(field for field in wanted if field in job.tokenizing.fields)]
    store, found = store or job.store(), []
    for position, places, rows in store.locate(docs):
        numbers = store.index["input"][position] + store.block(position).origins()[rows]
        inputs = [job.recipe["inputs"][number] for number in numbers]
        found.append(
            sides.tickets(store.buffer(docs[places], fields), job.tokenizer.eos_id, inputs)
        )
    return np.concatenate(found)
