"""Only content relates documents: boilerplate, duplicates, a shared language and chains do not."""

import itertools
import random
import unicodedata

import numpy as np
import pytest
from support import TEXTS, cli, load, members, topical

import defrag
from retrievers import BM25Retriever, Fragments

FOOTERS = [" ".join(f"site{site}word{i}" for i in range(12)) for site in range(5)]


def adjacent_in_groups(folder):
    """Return each pair of documents that follow one another in a group."""
    groups = members(folder.path, "chunk", "group")
    return [pair for docs in groups for pair in itertools.pairwise(docs)]


def related_context(folder):
    return folder.report()["packed"]["related_context"]


def unrelated_texts(count, letter="w", seed=0):
    """Return texts whose words are drawn independently, so that none are related."""
    rng, odds = np.random.default_rng(seed), 1 / np.arange(10, 20_010)
    words = rng.choice(len(odds), (count, 40), p=odds / odds.sum())
    return [" ".join(f"{letter}{word}" for word in row) for row in words]


@pytest.fixture(scope="module")
def with_footers(records):
    sites = np.random.default_rng(0).integers(len(FOOTERS), size=len(records))
    return [
        r | {"text": f"{r['text']}\n{FOOTERS[s]}", "site": s.item()}
        for r, s in zip(records, sites, strict=True)
    ]


@pytest.mark.parametrize("options", [{}, {"buffer_size": 200}], ids=str)
def test_a_shared_footer_does_not_relate_documents(pack, with_footers, options):
    pairs = [
        (with_footers[a], with_footers[b])
        for a, b in adjacent_in_groups(pack(with_footers, 4096, **options))
    ]
    assert len(pairs) > 250 and np.mean([a["site"] == b["site"] for a, b in pairs]) < 0.3
    assert np.mean([a["topic"] == b["topic"] for a, b in pairs]) > 0.95


@pytest.mark.full
def test_the_dense_retriever_does_not_see_the_footers(pack):
    rng, words = np.random.default_rng(0), " ".join(TEXTS).split()
    texts = [f"{' '.join(rng.choice(words, 12))} {FOOTERS[i % 5]}" for i in range(100)]
    pairs = adjacent_in_groups(pack(texts, 4096, retriever="dense", threshold=0.2))
    assert len(pairs) > 30 and np.mean([a % 5 == b % 5 for a, b in pairs]) < 0.4


@pytest.mark.parametrize("buffer_size", [None, 200])
def test_the_report_names_the_boilerplate(pack, with_footers, buffer_size):
    folder = pack(with_footers, 4096, buffer_size=buffer_size)
    found, tokens = (report := folder.report())["boilerplate"], report["ledger"]["tokens_in"]
    for passage in found["commonest"]:
        (site,) = (site for site, footer in enumerate(FOOTERS) if footer in passage["text"])
        times = sum(record["site"] == site for record in with_footers)
        assert passage["times"] == times
        assert passage["share"] == pytest.approx(times * len(FOOTERS[site]) / tokens, rel=0.05)
    assert found["share"] == pytest.approx(sum(p["share"] for p in found["commonest"]))
    assert (
        defrag.verify(folder, with_footers) and FOOTERS[0][:30] in cli("report", folder.path).stdout
    )


def test_the_manifest_does_not_quote_the_boilerplate_of_removed_documents(
    pack, tmp_path, with_footers
):
    ids = [record["id"] for record in with_footers if record["site"] == 0]
    defrag.remove(pack(with_footers, 4096), tmp_path / "out", ids=ids)
    assert "site0" not in (tmp_path / "out/manifest.json").read_text()


def test_a_passage_that_only_a_few_documents_quote_relates_them(pack):
    texts = unrelated_texts(600)
    texts[:20] = [f"{text} {FOOTERS[i // 4]}" for i, text in enumerate(texts[:20])]
    folder = pack(texts, 4096)
    assert folder.report()["boilerplate"]["share"] == 0
    assert sum(b < 20 and a // 4 == b // 4 for a, b in adjacent_in_groups(folder)) >= 13


@pytest.mark.parametrize("strategy", ["related", "path"])
def test_every_duplicate_gets_related_documents_of_its_own(pack, strategy):
    texts = [record["text"] for record in topical(150)]
    plain, copied = (pack(texts * copies, 2048, strategy=strategy) for copies in (1, 24))
    assert related_context(copied) > 0.8 * related_context(plain) > 0.3
    assert copied.report()["boilerplate"]["share"] == 0
    spans = ("chunk",) if strategy == "related" else ("chunk", "group")
    assert all(
        len({d % 150 for d in docs}) == len(set(docs)) for docs in members(copied.path, *spans)
    )


def test_a_shared_language_does_not_relate_documents(pack):
    texts = unrelated_texts(2000) + unrelated_texts(200, "v")
    assert sum(b >= 2000 for _, b in adjacent_in_groups(pack(texts, 4096))) < 0.08 * 200


class Overlap:
    """A retriever that scores by the Jaccard similarity of words, and states no threshold."""

    def index(self, fragments):
        words = [set(fragments.text(i).split()) for i in range(len(fragments))]
        return make_search(
            np.array([[len(a & b) / (len(a | b) or 1) for b in words] for a in words])
        )


class Noise:
    """A retriever whose scores are random."""

    def index(self, fragments):
        return make_search(np.random.default_rng(0).random((len(fragments), len(fragments))))


def make_search(scores):
    def search(queries, k, allowed):
        ids = np.argsort(-scores[queries], axis=1)[:, : k + 1]
        return ids, np.take_along_axis(scores[queries], ids, 1)

    return search


def test_a_retriever_without_a_threshold_gets_a_calibrated_one(pack, records):
    folder = pack(records, 4096, retriever=Overlap())
    assert related_context(folder) > 0.5 and folder.report()["threshold"]["by_chance"] == 1
    assert (
        np.mean([records[a]["topic"] == records[b]["topic"] for a, b in adjacent_in_groups(folder)])
        > 0.95
    )
    assert related_context(pack(unrelated_texts(500), 4096, retriever=Overlap())) < 0.05
    assert related_context(pack(records, 4096, retriever=Noise())) < 0.05


@pytest.mark.full
def test_zero_vectors_match_nothing(pack, tmp_path):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(150, 64)).repeat(4, axis=0) + rng.normal(0, 0.3, (600, 64)) + 1
    vectors[::10] = 0
    np.save(path := tmp_path / "e.npy", vectors)
    pairs = adjacent_in_groups(pack(unrelated_texts(600), 2048, retriever="dense", embeddings=path))
    assert len(pairs) > 300 and all(doc % 10 for pair in pairs for doc in pair)


def test_a_chain_of_documents_is_split_into_groups_and_its_fit_is_reported(pack):
    """Each text shares words with the next, and none with any further one."""
    links = [" ".join(f"link{i}x{j}" for j in range(3)) for i in range(401)]
    texts = [f"{a} {b}" for a, b in itertools.pairwise(links)] + unrelated_texts(1200)
    random.Random(0).shuffle(texts)
    whole, broken = (pack(texts, 32_768, **options) for options in ({"threshold": 0.3}, {}))
    longest = [max(map(len, members(f.path, "chunk", "group"))) for f in (whole, broken)]
    assert longest[0] > 40 and 8 < longest[1] <= 17
    assert broken.report()["packed"]["fit"] > 1.5 * whole.report()["packed"]["fit"]
    spans = load(whole.path)[1]
    for docs in members(whole.path, "chunk", "group"):
        places = {d: int(texts[d][4:].split("x")[0]) for d in docs if texts[d].startswith("link")}
        for span in (span for span in spans if span["doc"] in places):
            near = sum(0 < abs(other - places[span["doc"]]) <= 2 for other in places.values())
            assert span["fit"] == pytest.approx(near / max(len(docs) - 1, 1))


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("bệnh viện điều trị", "NFD"),
        ("빙하가 녹으면서 계곡이", "NFD"),
        ("ガラスのパンダがいる", "NFD"),
        ("கொடு போது", "NFD"),
        ("كَتَبَ الطَّالِبُ دَرْسًا", "كتب الطالب درسا"),
        ("שָׁלוֹם עוֹלָם", "שלום עולם"),
        ("ﬁrst Straße ΟΔΟΣ ｶﾞﾗｽ co\u00adop", "first STRASSE οδος ガラス coop"),
    ],
)
def test_unicode_variants_of_a_text_match_perfectly(text, other):
    other = unicodedata.normalize(other, text) if other == "NFD" else other
    search = BM25Retriever().index(Fragments.from_texts([text, other, "benh vien カンナ"]))
    ids, scores = search(np.array([0]), 2, None)
    assert other != text and ids[0].tolist() == [1, -1] and scores[0, 0] > 0.99
    assert BM25Retriever.spell(text).keys() == BM25Retriever.spell(other).keys()
