"""Every retriever keeps the same contract. The later tests cover what is particular to each."""

import dataclasses
import os
import pickle

import numpy as np
import pytest
from support import assert_holds, byte_ids, cli, data_files, members, topic_purity, write

from defrag import DefragError
from retrievers import (
    BM25Retriever,
    DenseRetriever,
    Fragments,
    HybridRetriever,
    MetadataRetriever,
    RankBM25Retriever,
    RetrieverError,
    traits_of,
)
from retrievers.dense import SentenceEncoder, _choose_gpu, index_vectors

PAIRS = [
    "The glacier carved a deep valley as its ice moved down the mountain.",
    "Mountain ice: how a moving glacier makes a valley deep.",
    "A compiler parses source code and emits machine instructions.",
    "Machine instructions are what the compiler makes of parsed source code.",
    "Knead the dough, let the yeast rise, and bake the bread in a hot oven.",
    "Bread needs dough with yeast, time to rise, and an oven to bake in.",
]
RETRIEVERS = [
    BM25Retriever(), RankBM25Retriever(), DenseRetriever(), HybridRetriever(), MetadataRetriever("site"),
]  # fmt: skip
contract = pytest.mark.parametrize("retriever", RETRIEVERS, ids=lambda r: type(r).__name__)


def fragments(texts):
    return Fragments.from_texts(texts, metadata={"site": [i // 2 for i in range(len(texts))]})


@contract
def test_neighbours_are_ranked_scored_and_repeatable(retriever):
    queries = np.array([5, 0, 3, 2, 1, 4])
    ids, scores = retriever.index(fragments(PAIRS))(queries, 9, None)
    assert ids.shape == scores.shape == (6, 9)
    assert (ids[:, 0] == queries ^ 1).all() and (ids != queries[:, None]).all()
    threshold = traits_of(retriever).threshold
    assert (scores[:, 0] > threshold).all() and (scores[:, 1] < threshold).all()
    assert scores.max() <= 1 and (np.diff(scores) <= 0).all() and ((ids < 0) == (scores == 0)).all()
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in ids)
    again = pickle.loads(pickle.dumps(retriever)).index(fragments(PAIRS))(queries, 9, None)
    assert np.array_equal(ids, again[0]) and np.array_equal(scores, again[1])


@contract
def test_only_allowed_fragments_are_returned(retriever):
    search = retriever.index(fragments([*PAIRS, PAIRS[0] + " It melts."]))
    assert search(np.array([0]), 3, np.arange(7) > 1)[0][0, 0] == 6
    assert 6 not in search(np.array([0]), 3, np.arange(7) < 6)[0]
    assert (search(np.array([0, 1]), 3, np.zeros(7, bool))[0] == -1).all()


@contract
@pytest.mark.parametrize("texts", [["alone"], ["", "?!", "..."], ["same"] * 4])
def test_buffers_of_one_empty_or_identical_texts_can_be_searched(retriever, texts):
    search = retriever.index(fragments(texts))
    ids, scores = search(np.arange(len(texts)), 2, None)
    assert ids.shape == (len(texts), 2) and ((scores >= 0) & (scores <= 1)).all()
    assert search(np.arange(0), 2, None)[0].shape == (0, 2)


@contract
@pytest.mark.parametrize("strategy", ["related", "chain"])
def test_a_retriever_can_pack_token_ids_without_their_text(pack, retriever, strategy):
    records = [{"tokens": ids, "site": i // 2} for i, ids in enumerate(byte_ids(PAIRS))]
    folder = pack(records, 145, retriever=retriever, strategy=strategy)
    assert_holds(folder.path, byte_ids(PAIRS))
    if strategy == "related":
        assert sorted(map(sorted, members(folder.path, "chunk", "group"))) == [
            [0, 1],
            [2, 3],
            [4, 5],
        ]


def test_a_rerun_embeds_nothing(tmp_path, monkeypatch):
    embedded, real = [], SentenceEncoder._encode
    monkeypatch.setattr(
        SentenceEncoder,
        "_encode",
        lambda self, texts, n: embedded.extend(texts) or real(self, texts, n),
    )
    dense = DenseRetriever(cache=tmp_path)
    for texts in (PAIRS[:4], PAIRS[:4], PAIRS[::-1]):
        dense.index(fragments(texts))
    assert sorted(embedded) == sorted(PAIRS)
    dataclasses.replace(dense, prefix="other: ").index(fragments(PAIRS))
    assert len(embedded) == 12


@pytest.mark.parametrize(
    ("model", "prefix", "precision"),
    [
        (DenseRetriever.model, "", "float32"),
        (DenseRetriever.model, "", "bfloat16"),
        ("intfloat/e5-small-v2", "query: ", "float32"),
    ],
)
def test_the_tuned_encoder_matches_plain_sentence_transformers(model, prefix, precision):
    from sentence_transformers import SentenceTransformer

    plain = SentenceTransformer(model).encode(
        [prefix + text for text in PAIRS], normalize_embeddings=True
    )
    tuned = SentenceEncoder(model, None, 64, precision, None).embed(PAIRS, None, 1)
    assert (plain * tuned).sum(axis=1).min() > (0.9995 if precision == "float32" else 0.9)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_vector_does_not_depend_on_what_the_cache_held(tmp_path, precision):
    texts = [" ".join(text.split()[:words]) for text in PAIRS for words in range(4, 12)]
    encoder = SentenceEncoder(DenseRetriever.model, None, 64, precision, "cpu")
    cold = encoder.embed(texts, None, 2)
    encoder.embed(texts[::3], tmp_path, 1)
    # Some processors choose their kernels by a batch's size, which may move a last bit.
    assert np.abs(encoder.embed(texts, tmp_path, 1) - cold).mean() < 1e-6


@pytest.fixture(scope="module")
def static_model(tmp_path_factory):
    """Return a folder that holds MiniLM's token vectors as a static model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    full = SentenceTransformer(DenseRetriever.model, device="cpu")
    table = full[0].auto_model.get_input_embeddings().weight.detach()
    folder = tmp_path_factory.mktemp("static")
    static = StaticEmbedding(full.tokenizer, embedding_weights=table)
    SentenceTransformer(modules=[static]).save(str(folder), create_model_card=False)
    return str(folder)


def test_a_static_model_embeds_the_first_tokens_as_sentence_transformers_does(static_model):
    from sentence_transformers import SentenceTransformer

    plain = SentenceTransformer(static_model).encode(
        [*PAIRS, "the ice moved down", ""], normalize_embeddings=True
    )
    whole, cut = (SentenceEncoder(static_model, None, n, "auto", None) for n in (64, 4))
    assert np.abs(whole.embed(PAIRS, None, 2) - plain[:6]).max() < 1e-3
    assert np.abs(cut.embed(["the ice moved down the hill", ""], None, 1) - plain[6:]).max() < 1e-3
    assert not whole.embed([""], None, 1).any()


def test_a_static_model_packs_on_the_chosen_device(pack, static_model):
    options = {"retriever": "dense", "embedding_model": static_model}
    folder = pack(PAIRS, 145, embedding_device="cpu", **options)
    assert sorted(map(sorted, members(folder.path))) == [[0, 1], [2, 3], [4, 5]]
    for device in ("cuda:99", "abacus"):
        with pytest.raises(DefragError, match=f"cannot be loaded on '{device}'"):
            pack(PAIRS, 145, embedding_device=device, **options)
    with pytest.raises(DefragError, match="no effect without --retriever dense or hybrid"):
        pack(PAIRS, 145, embedding_device="cpu")


def test_the_rank_or_else_the_process_id_chooses_among_several_gpus(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert _choose_gpu(3) == f"cuda:{os.getpid() % 3}"
    for rank, device in enumerate(["cuda:0", "cuda:1", "cuda:2", "cuda:0"]):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert _choose_gpu(3) == device
    assert _choose_gpu(1) is None and _choose_gpu(0) is None


def test_an_unknown_precision_is_refused():
    with pytest.raises(RetrieverError, match="precision must be one of"):
        DenseRetriever(precision="int8")


def test_the_approximate_index_recalls_the_exact_neighbours():
    rng = np.random.default_rng(0)
    vectors = (
        rng.normal(size=(200, 48))[rng.integers(200, size=8000)] + rng.normal(size=(8000, 48))
    ).astype("f4")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for allowed in (None, np.arange(8000) % 4 == 0):
        queries = np.arange(1, 8000, 7)
        exact, approximate = (
            index_vectors(vectors, 2, limit)(queries, 10, allowed)[0] for limit in (8000, 0)
        )
        assert (approximate[:, :, None] == exact[:, None]).any(axis=2).mean() >= 0.95


def test_user_embeddings_pack_the_same_from_a_field_and_from_a_file(pack, records, tmp_path):
    labels = np.random.default_rng(0).integers(8, size=201)
    vectors = np.eye(20, dtype="f4")[labels] + np.random.default_rng(1).normal(
        0, 0.05, (201, 20)
    ).astype("f4")
    rows = [
        {"text": r["text"], "topic": t, "v": v}
        for r, t, v in zip([{"text": ""}, *records], labels, vectors, strict=False)
    ]
    np.save(tmp_path / "v.npy", vectors)
    by_field, by_file = (
        pack(rows, 2048, retriever="dense", embeddings=e) for e in ("v", tmp_path / "v.npy")
    )
    assert topic_purity(by_field.path, rows) > 0.8
    assert data_files(by_field.path) == data_files(by_file.path)
    with pytest.raises(DefragError, match="201 rows, but the input has 200 records"):
        pack(rows[1:], 2048, retriever="dense", embeddings=tmp_path / "v.npy")
    with pytest.raises(DefragError, match="document 201 has 1 numbers"):
        pack([*rows, {"text": "short", "v": [1]}], 2048, retriever="dense", embeddings="v")


@pytest.mark.parametrize("mode", [{}, {"strategy": "random"}, {"exact": True, "buffer_size": 150}])
def test_the_within_option_never_mixes_values_in_a_chunk(pack, records, mode):
    rows = [
        {**record, "meta": {"lang": ["en", "de", None][i % 3]}} for i, record in enumerate(records)
    ]
    folder = pack(rows, 2048, within="meta.lang", **mode)
    assert_holds(folder.path, byte_ids(record["text"] for record in records))
    assert {len({doc % 3 for doc in docs}) for docs in members(folder.path)} == {1}


def test_a_shared_value_outweighs_the_text(pack, records):
    rows = [{"text": record["text"], "topic": i % 150} for i, record in enumerate(records)]
    assert topic_purity(pack(rows, 2048, related_by="topic").path, rows) > 0.65
    with pytest.raises(DefragError, match="no record has a value in the field 'repo'"):
        pack(rows, 2048, related_by="repo")


class Answers:
    threshold = 0.5

    def __init__(self, answer):
        self.answer = answer

    def index(self, fragments):
        return lambda queries, k, allowed: self.answer(queries[:, None] + np.zeros(k, int))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda q: (q + 6, q * 0.1), "returned id 6, but there are only 6 fragments"),
        (lambda q: (q - 2, q * 0.1), "returned id -2"),
        (lambda q: (q ^ 1, q * np.nan), "score nan"),
        (lambda q: (q ^ 1, q + 7.0), "must lie in 0..1"),
        (lambda q: (q / 2, q * 0.1), "not integers"),
        (lambda q: (q[1:], q[1:]), "shapes"),
        (lambda q: None, "two arrays"),
    ],
)
def test_an_invalid_search_result_gets_a_clear_error(pack, answer, message):
    with pytest.raises(DefragError, match=rf"retriever Answers failed\. .*{message}"):
        pack(PAIRS, retriever=Answers(answer))


@pytest.mark.parametrize("strategy", ["related", "chain", "path"])
@pytest.mark.parametrize(
    "answer",
    [lambda q: (q, q * 0 + 1.0), lambda q: (q * 0, q * 0 + 0.9), lambda q: (q ^ 1, q - 9.0)],
)
def test_self_matches_repeated_neighbours_and_negative_scores_are_dropped(pack, strategy, answer):
    assert_holds(
        pack(PAIRS, 150, retriever=Answers(answer), strategy=strategy).path, byte_ids(PAIRS)
    )


def test_an_entry_point_gives_a_retriever_a_short_name(tmp_path, corpus, packed, monkeypatch):
    write(
        tmp_path / "site/mine-1.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: mine\nVersion: 1\n",
    )
    write(
        tmp_path / "site/mine-1.dist-info/entry_points.txt",
        "[defrag.retrievers]\nmine = retrievers:BM25Retriever\n",
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    flags = ("pack", corpus, "--tokenizer", "bytes", "--chunk-size", 2048, "--retriever")
    cli(*flags, "mine", "-o", tmp_path / "out")
    assert data_files(tmp_path / "out") == data_files(packed.path)
    assert (
        "No module named 'absent'"
        in cli(*flags, "absent:Thing", "-o", tmp_path / "b", ok=False).stderr
    )
