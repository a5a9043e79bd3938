"""Search unit vectors with FAISS: exactly in a small buffer, through inverted lists in a large one."""

import sys
from typing import Any

import numpy as np

from .._protocol import Array, Search

EXACT_LIMIT = 8192  # vectors; about where building and probing lists becomes the faster way
_RECALL = 0.97  # at 10, on the probes; the margin over 0.95 covers their sampling error
_PROBES = 500


def vector_search(vectors: Array, threads: int, exact_limit: int = EXACT_LIMIT) -> Search:
    import faiss

    # On macOS faiss and torch each bring an OpenMP runtime, and crash if both start threads.
    threads = 1 if sys.platform == "darwin" else threads
    faiss.omp_set_num_threads(threads)
    exact = len(vectors) <= exact_limit
    index = faiss.IndexFlatIP(vectors.shape[1]) if exact else _inverted_lists(faiss, vectors)
    if exact:
        index.add(vectors)

    def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        faiss.omp_set_num_threads(threads)
        options = None
        if allowed is not None:
            bits = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
            if exact:
                options = faiss.SearchParameters(sel=selector)
            else:  # the fewer are allowed, the further away the best of them lie
                lists = min(index.nlist, index.nprobe * len(allowed) // max(allowed.sum(), 1))
                options = faiss.SearchParametersIVF(sel=selector, nprobe=int(lists))
        scores, ids = index.search(vectors[queries], k + 1, params=options)
        usable = (ids >= 0) & (ids != np.asarray(queries)[:, None]) & (scores > 0)
        columns = np.argsort(~usable, axis=1, kind="stable")[:, :k]
        ids, scores = np.where(usable, ids, -1), np.where(usable, scores.clip(max=1), 0)
        return np.take_along_axis(ids, columns, 1), np.take_along_axis(scores, columns, 1)

    return search


def _inverted_lists(faiss: Any, vectors: Array) -> Any:
    """An index that probes as many lists as this data needs. Unlike a graph's, its build is repeatable."""
    lists = int(len(vectors) ** 0.5)
    index = faiss.index_factory(vectors.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 64, 1
    index.train(vectors)
    index.add(vectors)
    probes = vectors[:: max(1, len(vectors) // _PROBES)]
    # By score and not by id, so that equal vectors count for each other. The first is the probe.
    tenth = faiss.knn(probes, vectors, 11, faiss.METRIC_INNER_PRODUCT)[0][:, -1:] - 1e-5
    while index.nprobe < lists and (index.search(probes, 11)[0][:, 1:] >= tenth).mean() < _RECALL:
        index.nprobe = min(lists, index.nprobe * 3 // 2 + 1)
    return index
