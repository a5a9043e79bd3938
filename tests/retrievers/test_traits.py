"""What retrievers state about themselves reaches the planner, however they were chosen."""

import re
import subprocess
import sys
import threading
from collections import deque
from functools import partial

import numpy as np
import pytest
from support import data_files, packer

from retrievers import BM25Retriever, MetadataRetriever, traits_of


class Mine:
    threshold = 0.5

    def __init__(self, setting):
        self._setting = setting


def scaled(factor):
    return lambda score: factor * score


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1, 2], [1, 3]),
        ({"a": (1,)}, {"a": (2,)}),
        (np.zeros(3), np.ones(3)),
        (min, max),
        (partial(round, ndigits=1), partial(round, ndigits=2)),
        (scaled(1), scaled(2)),
        (range(3), range(4)),
        (deque([1]), deque([2])),
        (re.compile("a"), re.compile("b")),
        (BM25Retriever(), BM25Retriever(threshold=0.3)),
        (BM25Retriever(), BM25Retriever(signature_size=None)),
        (MetadataRetriever("a", Mine(1)), MetadataRetriever("a", Mine(2))),
    ],
)
def test_a_fingerprint_covers_every_parameter(one, other):
    first, again, second = (traits_of(Mine(value)).fingerprint for value in (one, one, other))
    assert first == again != second


def test_a_fingerprint_covers_the_class_and_survives_what_cannot_be_pickled(monkeypatch):
    loop = [threading.Lock(), (x for x in "never used up")]
    loop.append(loop)
    before = traits_of(Mine(loop)).fingerprint
    monkeypatch.setattr(Mine, "threshold", 0.1)
    assert traits_of(Mine(loop)).fingerprint != before and next(loop[1]) == "n"


def test_a_fingerprint_follows_files_and_not_the_process(tmp_path):
    path = tmp_path / "weights"
    before = traits_of(Mine(path)).fingerprint
    path.write_text("new")
    assert traits_of(Mine(path)).fingerprint != before
    script = "import retrievers as r; print(r.traits_of([{*'abcdef'}, object(), len]).fingerprint)"
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 1


def test_an_object_gets_the_buffers_and_the_bytes_of_its_name(pack, corpus, packed):
    assert packer(64, retriever=BM25Retriever()).router == packer(64).router
    assert packer(64, retriever="rank-bm25").router != packer(64).router
    assert data_files(pack(corpus, 2048, retriever=BM25Retriever()).path) == data_files(packed.path)
