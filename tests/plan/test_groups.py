"""Groups hold related documents and end at unrelated ones, whatever their lengths and the retriever."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from support import TEXTS, load, members

import defrag
from retrievers import BM25Retriever, Fragments, MetadataRetriever


def zipf_texts(lengths, seed=0):
    """Return texts of so many words, which are drawn independently so that nothing is related."""
    rng, odds = np.random.default_rng(seed), 1 / np.arange(10, 30_010)
    words = iter(rng.choice(len(odds), sum(lengths), p=odds / odds.sum()))
    return [" ".join(f"w{next(words)}" for _ in range(n)) for n in lengths]


@pytest.fixture(scope="module")
def unrelated_texts():
    return zipf_texts([6] * 1500 + [300] * 300)


@pytest.fixture(scope="module")
def with_pairs(unrelated_texts):
    """Return the unrelated texts, and then 50 pairs of long texts that share a few rare words."""
    marks = [" ".join(f"pair{i // 2}x{j}" for j in range(8)) for i in range(100)]
    return unrelated_texts + [
        f"{a} {b}" for a, b in zip(zipf_texts([300] * 100, 1), marks, strict=True)
    ]


def pairs_in_one_group(folder):
    groups = members(folder.path, "chunk", "group")
    return sum(a >= 1800 and a ^ 1 == b for docs in groups for a, b in combinations(docs, 2))


def share_with_related_context(folder, docs):
    """Return the share of these documents that follow a related one in their group."""
    return np.mean([s["score"] > 0 for s in load(folder.path)[1] if s["doc"] in docs])


@pytest.mark.parametrize("retriever", ["bm25", BM25Retriever(), MetadataRetriever("id")], ids=str)
def test_weakly_related_long_documents_are_grouped_and_unrelated_short_ones_are_not(
    pack, with_pairs, retriever
):
    folder = pack(
        [{"id": i, "text": t} for i, t in enumerate(with_pairs)], 8192, retriever=retriever
    )
    assert pairs_in_one_group(folder) >= 45
    assert (
        share_with_related_context(folder, range(1500)) < 0.08
        and share_with_related_context(folder, range(1500, 1800)) < 0.08
    )
    used = folder.report()["threshold"]
    assert used["by_chance"] == 1 and used["high"] > 2 * used["low"]


def test_no_fixed_threshold_suits_both_short_and_long_documents(pack, with_pairs):
    strict, lenient = (pack(with_pairs, 8192, threshold=value) for value in (0.3, 0.06))
    assert (
        pairs_in_one_group(strict) == 0 and share_with_related_context(lenient, range(1500)) > 0.3
    )


class Wrapper:
    threshold = 0.3

    def index(self, fragments):
        return BM25Retriever().index(fragments)


def test_a_subclass_keeps_its_own_threshold(pack, records):
    class Strict(MetadataRetriever):
        threshold = 0.9

    assert pack(records, 2048, retriever=Strict("id")).report()["threshold"]["low"] == 0.9


def test_the_within_option_calibrates_a_threshold_for_each_language(pack):
    texts = zipf_texts([40] * 1000)
    rows = [{"in": i % 2, "text": t.replace("w", "wv"[i % 2])} for i, t in enumerate(texts)]
    assert share_with_related_context(pack(rows, 4096, within="in"), range(1000)) < 0.06


@pytest.mark.parametrize(
    "options",
    [{"threshold": 0.3}, {"retriever": BM25Retriever(threshold=0.3)}, {"retriever": Wrapper()}],
    ids=["option", "parameter", "the user's own"],
)
def test_a_fixed_threshold_holds_for_all_and_its_value_does_not_change_the_chunks(
    pack, with_pairs, options
):
    folder = pack(with_pairs, 8192, **options)
    assert min(span["score"] for span in load(folder.path)[1] if span["score"]) > 0.3
    assert folder.report()["threshold"] == {"by_chance": 0, "low": 0.3, "high": 0.3}
    other = pack(with_pairs, 8192, threshold=0.05)
    assert sorted(map(sorted, members(folder.path))) == sorted(map(sorted, members(other.path)))


def test_fixed_and_calibrated_thresholds_give_different_chunks(pack, with_pairs):
    by_chance, fixed = pack(with_pairs, 8192), pack(with_pairs, 8192, threshold=0.3)
    assert sorted(map(sorted, members(by_chance.path))) != sorted(map(sorted, members(fixed.path)))


def test_too_few_fragments_to_calibrate_get_the_default_threshold(pack, unrelated_texts):
    assert pack(unrelated_texts[:20]).report()["threshold"] == {
        "by_chance": 0,
        "low": 0.3,
        "high": 0.3,
    }


@pytest.mark.full
@pytest.mark.parametrize("retriever", ["dense", "hybrid"])
@pytest.mark.parametrize("dimensions", [12, 200])
def test_the_calibrated_threshold_adapts_to_the_embedding_dimensions(
    pack, tmp_path, retriever, dimensions
):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(3000, dimensions))
    vectors[2901::2] = vectors[2900::2] + rng.normal(size=(50, dimensions)) * dimensions / 200
    np.save(path := tmp_path / "e.npy", vectors + 1)
    texts = zipf_texts([20] * 2950)
    texts = [
        *texts[:2900],
        *(f"{text[:60]} {i}" for text in texts[2900:] for i in ("a b c", "d e f g")),
    ]
    texts[2901::2] = [" ".join(text.split()[::-1]) for text in texts[2901::2]]
    folder = pack(texts, 2048, retriever=retriever, embeddings=path)
    assert (
        share_with_related_context(folder, range(2900)) < 0.02 and pairs_in_one_group(folder) >= 40
    )


@pytest.mark.full
def test_a_few_clear_topics_in_embeddings_score_above_the_calibrated_threshold(pack, tmp_path):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(3, 64))[np.arange(400) % 3] + rng.normal(0, 0.3, (400, 64))
    np.save(path := tmp_path / "e.npy", vectors)
    folder = pack(zipf_texts([20] * 400), 2048, retriever="dense", embeddings=path)
    assert share_with_related_context(folder, range(400)) > 0.8
    assert all(
        len({doc % 3 for doc in docs}) == 1 for docs in members(folder.path, "chunk", "group")
    )


@pytest.mark.full
def test_the_dense_retriever_relates_few_texts_of_random_words(pack):
    rng, words = np.random.default_rng(0), " ".join(TEXTS).split()
    texts = [" ".join(rng.choice(words, 12)) for _ in range(300)]
    assert share_with_related_context(pack(texts, 2048, retriever="dense"), range(300)) < 0.1
    assert (
        share_with_related_context(pack(texts, 2048, retriever="dense", threshold=0.3), range(300))
        > 0.5
    )


def test_a_retriever_that_calibrates_too_few_thresholds_is_refused(pack, unrelated_texts):
    class Wrong(Wrapper):
        by_chance = True

        def index(self, fragments):
            def search(*arguments):
                return inner(*arguments)

            inner, search.chance = super().index(fragments), lambda: [0.1]
            return search

    with pytest.raises(defrag.DefragError, match="a score of 0 or more for each fragment"):
        pack(unrelated_texts[:9], retriever=Wrong())


def test_the_border_score_is_the_best_score_between_two_adjacent_groups(pack, records):
    texts = [record["text"] for record in records[:15]]  # so few that all are neighbours
    exact = BM25Retriever(signature_size=None)
    ids, found = exact.index(Fragments.from_texts(texts))(np.arange(15), 14, None)
    scores = np.zeros((15, 15))
    np.put_along_axis(scores, ids, found, 1)
    folder = pack(texts, 8192, retriever=exact, threshold=0.25)
    spans, groups = folder.explain(0), members(folder.path, "chunk", "group")
    firsts = [span for span in spans if span["doc"] == groups[span["group"]][0]]
    assert max(Counter(span["group"] for span in spans).values()) > 1 and len(firsts) > 3
    for span, before, own in zip(firsts[1:], groups, groups[1:], strict=False):
        best = pytest.approx(scores[np.ix_(before, own)].max(), abs=1e-5)
        assert span["border"] == best and span["word_border"] == best
    assert spans[0]["border"] == 0 and spans[0]["word_border"] is None
