"""--dedupe: leave a document out only for an earlier one that is kept, and that it matches itself."""

from functools import partial

import numpy as np

from defrag.documents.sides import families
from defrag.documents.store import Store
from defrag.documents.table import Fate
from defrag.run.job import Job
from defrag.run.kin import Search, find_kin, likely_copies, really_alike
from defrag.support.arrays import Array, changes, places_in_runs
from defrag.support.files import load_array, save_array
from defrag.support.workers import Workers

_ROUNDS, _AT_ONCE = 16, 2  # in each round, a kept document is compared with so many more
_COPIES = "copies.npy"


def find_copies(job: Job, workers: Workers) -> None:
    """Among those that the rules for single documents leave."""
    (scratch := job.buffers / "copies").mkdir(exist_ok=True)
    search = Search(job.store, -1, [], scratch, partial(_screened, job))
    found, _ = find_kin(search, workers, near=False)
    if job.settings.options["dedupe"] == "near":
        near = _near(search, workers)
        # An exact copy matches whatever its original does.
        found = np.vstack([near, np.c_[_kept_for(found[:, 0], near), found[:, 1]]])
    save_array(job.buffers / _COPIES, found[np.argsort(found[:, 1])].T.copy())


def copies_in(job: Job, first: int, stop: int) -> Array:
    """The documents that are kept, and the copies of them among these numbers."""
    if not job.settings.options["dedupe"]:
        return np.zeros((2, 0), np.int64)
    found = load_array(job.buffers / _COPIES)
    return np.array(found[:, slice(*found[1].searchsorted([first, stop]))])


def _screened(job: Job, store: Store, position: int) -> Array:
    fates = load_array(job.screened_path(position))
    return np.asarray(store.index["first_doc"][position] + np.flatnonzero(fates <= Fate.HELD_OUT))


def _near(search: Search, workers: Workers) -> Array:
    """Pairs of a kept document and a later one that goes for it."""
    if not len(likely := likely_copies(search, workers)):
        return likely
    # Sketches propose close ones, so that in a large family most would never meet its first.
    later = likely[changes(likely[:, 1]), 1]
    likely = np.vstack([np.c_[families(likely, later), later], likely])
    likely = likely[np.argsort(likely[:, 1], kind="stable")]
    tried = alike = found = likely[:0]
    for _ in range(_ROUNDS):
        pairs = likely[~np.isin(likely[:, 1], found[:, 1])]
        pairs = np.vstack([tried, np.c_[_kept_for(pairs[:, 0], found), pairs[:, 1]]])
        firsts = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
        pairs = pairs[firsts[firsts >= len(tried)]]
        if not len(pairs := pairs[places_in_runs(pairs[:, 1]) < _AT_ONCE]):
            break
        tried, alike = (
            np.vstack([tried, pairs]),
            np.vstack([alike, really_alike(search, pairs, workers)]),
        )
        kept_for = dict[int, int]()
        for earlier, own in alike[np.lexsort(alike.T)].tolist():
            if earlier not in kept_for:
                kept_for.setdefault(own, earlier)
        found = np.array([list(kept_for.values()), list(kept_for)], np.int64).T
    return found


def _kept_for(docs: Array, found: Array) -> Array:
    """Each one itself, unless it goes. `found` ascends by those that go."""
    if not len(found):
        return docs
    own = found[found[:, 1].searchsorted(docs).clip(max=len(found) - 1)]
    return np.where(own[:, 1] == docs, own[:, 0], docs)
