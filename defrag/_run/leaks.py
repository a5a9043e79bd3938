"""Find the held-out documents that have a near-duplicate on the training side, in any buffer.

The held-out documents' sketches are indexed on disk, and each block of the others is looked up there.
"""

import numpy as np

from retrievers import Fragments

from .._documents.buffer import Buffer
from .._documents.fates import Fate
from .._plan.duplicates import Duplicates, band_index, likely_pairs
from .._support.arrays import Array, rows_by_value
from .._support.files import load_array, save_array
from .job import Job
from .workers import Workers

_COMPARED = 1 << 17  # tokens of a document, so that a book costs no more memory than a long chunk
_BATCH_TOKENS = 1 << 22
_NAMES = ("held-docs.npy", "held-sketches.npy", "held-index.npy")


def leaked(job: Job, workers: Workers) -> list[int]:
    positions = range(len(job.store().index))
    workers.run("indexing", _index, [(job, positions)])
    tasks = [(job, positions[first :: workers.count]) for first in range(workers.count)]
    return sorted({doc for found in workers.run("finding leaks", _look_up, tasks) for doc in found})


def _openings(buffer: Buffer, rows: Array) -> Fragments:
    return buffer.fragments(rows, 0 * rows, buffer.lengths[rows].clip(max=_COMPARED))


def _index(job: Job, positions: range) -> None:
    docs, sketches, store = [], [], job.store()
    for position in positions:
        if len(buffer := store.buffer(job.docs(store, [position], Fate.HELD_OUT))):
            docs.append(buffer.docs)
            sketches.append(Duplicates(_openings(buffer, np.arange(len(buffer)))).sketches)
    arrays = np.concatenate(docs), (every := np.concatenate(sketches)), band_index(every)
    for name, values in zip(_NAMES, arrays, strict=True):
        save_array(job.buffers / name, values)


def _look_up(job: Job, positions: range) -> list[int]:
    docs, indexed, index = (load_array(job.buffers / name) for name in _NAMES)
    store, known = job.store(), np.zeros(len(docs), bool)
    for position in positions:
        if not len(buffer := store.buffer(job.docs(store, [position], Fate.PLACED))):
            continue
        sketches = Duplicates(_openings(buffer, np.arange(len(buffer)))).sketches
        held, own = likely_pairs(indexed, index, sketches, known)
        batch = np.cumsum(buffer.lengths[own].clip(max=_COMPARED)) // _BATCH_TOKENS
        for _, at in rows_by_value(batch):
            both, rows = np.unique(np.c_[buffer.docs[own[at]], docs[held[at]]], return_inverse=True)
            pairs = Duplicates(_openings(store.buffer(both), rows.ravel()))
            known[held[at][pairs.copies(np.arange(0, rows.size + 1, 2))[1::2]]] = True
    return list(docs[known].tolist())
