"""A retriever's optional attributes reach the planner, whether it is given by name or as an object."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from support import data_files, packer

import defrag
from defrag import pipeline
from retrievers import (
    BM25Retriever,
    DenseRetriever,
    HybridRetriever,
    LinkRetriever,
    MetadataRetriever,
    traits_of,
)


@dataclass(frozen=True)
class Mine:
    setting: Any
    threshold: float = 0.5


class Plain:
    threshold = 0.5

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Tuned(BM25Retriever):
    def __init__(self, boost):
        super().__init__()
        self.boost = boost


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Mine(1), Mine(2)),
        (Mine(1), Mine("1")),
        (Mine(None), Mine(None, 0.1)),
        (Plain(fingerprint="v1"), Plain(fingerprint="v2")),
        (Tuned(1), Tuned(2)),
        (BM25Retriever(), BM25Retriever(threshold=0.3)),
        (BM25Retriever(), BM25Retriever(signature_size=None)),
        (MetadataRetriever("a"), LinkRetriever("a")),
        (MetadataRetriever("a", Mine(1)), MetadataRetriever("a", Mine(2))),
        (Mine(Plain(fingerprint="v1")), Mine(Plain(fingerprint="v2"))),
    ],
)
def test_a_fingerprint_is_declared_or_covers_every_plain_value(one, other):
    again = pickle.loads(pickle.dumps(one))
    first, same, second = (traits_of(retriever).fingerprint for retriever in (one, again, other))
    assert first and second and first == same != second


@pytest.mark.parametrize(
    "retriever",
    [Plain(), Mine([1]), Mine(np.zeros(3)), Mine(np.dtype("f4")), Mine(min), Mine(Plain())],
)
def test_a_retriever_with_opaque_settings_has_no_fingerprint(retriever):
    assert traits_of(retriever).fingerprint is None


@pytest.mark.full
def test_a_fingerprint_follows_a_file_of_embeddings_and_not_the_cache(tmp_path):
    np.save(path := tmp_path / "e.npy", np.ones((2, 2)))
    before = traits_of(DenseRetriever(embeddings=path)).fingerprint
    assert traits_of(DenseRetriever(embeddings=path, cache=False)).fingerprint == before
    np.save(path, np.ones((3, 2)))
    assert traits_of(DenseRetriever(embeddings=path)).fingerprint != before


@pytest.mark.parametrize(
    ("first", "second", "indexed"), [("v1", "v1", 1), ("v1", "v2", 2), (None, None, 2)]
)
def test_plans_are_resumed_only_if_the_fingerprint_is_unchanged(
    corpus, tmp_path, monkeypatch, first, second, indexed
):
    calls = []

    def index(fragments):
        calls.append(len(fragments))
        return BM25Retriever().index(fragments)

    def run(fingerprint):
        retriever = Plain(index=index, fingerprint=fingerprint)
        options = {"tokenizer": "bytes", "chunk_size": 2048, "workers": 1}
        defrag.pack(corpus, tmp_path / "out", retriever=retriever, **options)

    def plan_and_stop(*arguments):
        plan(*arguments)
        raise InterruptedError

    plan = pipeline.plan
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(pipeline, "plan", plan_and_stop)
        run(first)
    run(second)
    assert calls == [600] * indexed


def test_a_threshold_is_none_unless_it_is_given():
    usual, given = BM25Retriever(), BM25Retriever(threshold=0.3)
    assert usual.threshold is None and traits_of(usual).by_chance
    assert given.threshold == 0.3 and not traits_of(given).by_chance
    assert traits_of(usual).threshold == traits_of(given).threshold == 0.3


def test_a_combined_retriever_has_the_traits_of_all_its_parts():
    prepared = []
    own = Plain(fields="v", vector_fields=["v"], extra_bytes=7, prepare=lambda: prepared.append(1))
    traits = traits_of(MetadataRetriever("site", HybridRetriever(dense=own, dense_weight=0.5)))
    assert traits.fields == ("site", "v") and traits.vector_fields == ("v",)
    assert traits.extra_bytes == 7 and traits.by_chance
    assert traits.threshold == pytest.approx(0.49 * (0.3 + 0.5) / 2)
    traits.prepare()
    assert prepared == [1]
    assert not traits_of(MetadataRetriever("site", own)).by_chance


def test_vector_fields_arrive_as_float32_arrays_and_other_fields_unchanged(pack):
    seen = {}

    def index(fragments):
        seen.update(fragments.metadata)
        return BM25Retriever().index(fragments)

    records = [{"text": "a", "v": [1, 2.5], "w": [1, 2]}, {"text": "b", "v": "[3, 4]", "w": "x"}]
    pack(records, retriever=Plain(index=index, fields=["v", "w"], vector_fields=["v"]), workers=1)
    assert [(v.dtype, v.tolist()) for v in seen["v"]] == [("f4", [1, 2.5]), ("f4", [3, 4])]
    assert seen["w"] == [[1, 2], "x"]


def test_a_retriever_object_packs_the_same_as_its_name(pack, corpus, packed):
    assert vars(packer(64, retriever=BM25Retriever()).router) == vars(packer(64).router)
    assert vars(packer(64, retriever="rank-bm25").router) != vars(packer(64).router)
    assert data_files(pack(corpus, 2048, retriever=BM25Retriever()).path) == data_files(packed.path)
