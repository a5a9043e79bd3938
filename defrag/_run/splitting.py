"""Give each document its side of a validation split: by its own lot, or together with its kin."""

import numpy as np

from .._documents.fields import ID, TIE, WAS_HELD_OUT, Field
from .._documents.sides import Sides, families
from .._support.arrays import Array
from .._support.files import load_array, save_array
from .._tokenize.store import Store
from .job import Job
from .kin import Search, find_kin
from .workers import Workers

_WITH_KIN, _HELD_OUT = "with-kin.npy", "held-out-kin.npy"


def settle_kin(job: Job, sides: Sides, records: int, workers: Workers) -> list[int]:
    """Save the sides of those that have kin. Gives the held-out ones with a copy in training,
    which only the sides that packed inputs bring along can cause."""
    names = dict.fromkeys([sides.field, job.ties.get("keep_together")])
    fields = [Field(TIE, name) for name in names if name]
    copies, sets = find_kin(
        Search(job.store, job.tokenizer.eos_id, fields, job.buffers), workers, sides.near
    )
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
