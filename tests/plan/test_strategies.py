"""Every strategy places each token once, and `related` makes related, whole and full chunks."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    STRATEGIES,
    assert_holds,
    byte_ids,
    data_files,
    load,
    members,
    packer,
    planned,
    topic_purity,
    topical,
    unpack,
)

from defrag.documents.buffer import Buffer
from defrag.plan.best_fit import best_fit
from defrag.plan.related import choose_budget
from defrag.plan.repetition import NearDuplicateFinder
from retrievers import Fragments

MODES = [{"strategy": name} for name in STRATEGIES] + [{"exact": True}]


def all_different(lengths):
    """Return documents of these lengths, counting their EOS (0), in which no other id repeats."""
    ids = iter(range(69_999, 0, -1))
    return [[*(next(ids) for _ in range(n - 1)), 0] if n else [] for n in lengths]


@pytest.mark.parametrize("mode", MODES, ids=str)
@settings(max_examples=6)
@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=40).filter(any),
    st.integers(2, 33),
    st.integers(0, 9),
)
@example([16, 17, 15, 32, 33, 1, 0], 16, 0)
def test_each_token_is_placed_once_and_a_seed_gives_the_same_bytes(
    pack, wide_tokenizer, mode, lengths, size, seed
):
    documents = all_different(lengths)
    first, second = (pack(documents, size, wide_tokenizer, seed=seed, **mode) for _ in range(2))
    assert_holds(first.path, documents)
    assert data_files(first.path) == data_files(second.path)
    assert first[0].tokens.dtype == np.uint32


@pytest.mark.parametrize("mode", MODES, ids=str)
@settings(max_examples=120)
@given(
    st.lists(st.integers(1, 130), min_size=1, max_size=120), st.integers(2, 64), st.integers(2, 300)
)
def test_a_plans_spans_cover_documents_and_chunks_without_gaps_or_overlaps(
    mode, lengths, size, vocabulary
):
    """Small vocabularies make dense graphs and near-duplicates, which all-different ids do not."""
    lengths, rng = np.array(lengths), np.random.default_rng(vocabulary)
    tokens = rng.integers(vocabulary, size=lengths.sum()).astype(np.uint16)
    docs = np.arange(len(lengths))
    buffer = Buffer([tokens], 0 * docs, lengths.cumsum() - lengths, lengths, docs, None)
    plan = planned(buffer, size, rng, **mode)

    seen = np.zeros(len(tokens), int)
    for span in plan:
        assert span["start"] + span["length"] <= lengths[span["doc"]]
        seen[buffer.starts[span["doc"]] + span["start"] :][: span["length"]] += 1
    assert (seen == 1).all()
    loads = np.bincount(plan["chunk"], plan["length"])
    assert loads.min() > 0 and loads.max() <= size
    for chunk in range(len(loads)):
        spans = plan[plan["chunk"] == chunk]
        assert (spans["offset"] == spans["length"].cumsum() - spans["length"]).all()
        assert spans["group"][0] == 0 and set(np.diff(spans["group"])) <= {0, 1}
    if packer(size, **mode).cuts:
        assert (loads[:-1] == size).all()
    else:
        assert len(plan) == sum(math.ceil(n / size) for n in lengths)
    if mode == {"strategy": "related"}:
        rests = lengths[lengths % size > 0] % size
        fewest = (lengths // size).sum() + len(set(best_fit(rests, size)))
        assert len(loads) <= max(fewest, lengths.sum() / (0.99 * size))


@given(
    st.lists(st.integers(1, 37), min_size=1, max_size=60), st.lists(st.integers(0, 37), max_size=5)
)
def test_best_fit_equals_a_plain_loop(sizes, start):
    loads = list(start)
    for size in sorted(sizes, reverse=True):
        if not (fits := [i for i, load in enumerate(loads) if load + size <= 37]):
            fits, loads = [len(loads)], [*loads, 0]
        loads[max(fits, key=loads.__getitem__)] += size
    found = np.bincount(best_fit(np.array(sizes), 37, np.array(start)), sizes, len(loads))
    found[: len(start)] += start
    assert sorted(found) == sorted(loads)


def test_related_chunks_are_related_whole_and_full(packed, records):
    assert_holds(packed.path, byte_ids(record["text"] for record in records))
    chunks, spans = load(packed.path)
    assert len(spans) == len(records)
    assert sum(span["length"] for span in spans) / chunks.size >= 0.99
    assert topic_purity(packed.path, records) > 0.85
    groups = members(packed.path, "chunk", "group")
    assert np.mean([len({records[doc]["topic"] for doc in docs}) == 1 for docs in groups]) > 0.95
    assert len(groups) < 2 * len(chunks)


@pytest.mark.parametrize(
    ("strategy", "low", "high"),
    [("chain", 0.8, 1), ("path", 0.8, 1), ("random", 0, 0.2), ("best-fit", 0, 0.2)],
)
def test_only_strategies_with_a_retriever_put_documents_of_one_topic_together(
    pack, corpus, records, strategy, low, high
):
    assert low < topic_purity(pack(corpus, 2048, strategy=strategy).path, records) <= high


def test_consecutive_chunks_are_unrelated_and_follow_the_seed(pack, corpus, records):
    first, second = (pack(corpus, 2048, strategy="path", seed=seed) for seed in (0, 1))
    topics = [records[docs[0]]["topic"] for docs in members(first.path)]
    assert np.mean(np.diff(topics) == 0) < 0.25
    assert members(first.path) != members(second.path)


def test_an_unreachable_fill_target_gives_padding_and_a_note(pack):
    folder = pack([record["text"][:59] for record in topical(30)], 100)
    report = folder.report()
    assert report["packed"]["fill"] == 0.6 and report["packed"]["documents_cut"] == 0
    assert "out of reach" in report["notes"][0]


def test_exact_mode_cuts_few_documents_and_accounts_for_the_last_chunk(pack, corpus, records):
    tokens = sum(len(record["text"]) + 1 for record in records)
    padded = pack(corpus, 2048, exact=True).report()
    assert padded["packed"]["padding"] == -tokens % 2048
    assert padded["packed"]["documents_cut"] < padded["random"]["documents_cut"] / 3

    dropped = pack(corpus, 2048, exact=True, drop_last=True)
    chunks, spans = load(dropped.path)
    ledger = dropped.report()["ledger"]
    assert sum(span["length"] for span in spans) == chunks.size == ledger["tokens_placed"]
    assert ledger["tokens_left_out"] == {"last partial chunk": tokens % 2048}
    assert sum(length for _, _, length in ledger["spans_left_out"]) == tokens % 2048


def test_near_duplicates_are_kept_but_share_no_chunk(pack):
    texts = [record["text"] for record in topical(300)]
    texts += [text + " again" for text in texts[:40]] + texts[:40]
    folder = pack(texts, 2048)
    for docs in members(folder.path):
        originals = [doc if doc < 300 else (doc - 300) % 40 for doc in docs]
        assert len(set(originals)) == len(docs)
    assert len(unpack(folder.path)) == 380
    assert folder.report()["packed"]["near_duplicates_kept_apart"] == 120


def test_duplicates_share_a_chunk_if_nothing_else_can_fill_it_but_never_a_group(pack):
    folder = pack(["the very same words again and again"] * 100, 360)
    assert len(folder) == 10
    assert {len(docs) for docs in members(folder.path, "chunk", "group")} == {1}


def test_duplicate_clusters_follow_the_exact_jaccard_similarity():
    rng = np.random.default_rng(0)
    documents, similarities = [], []
    for _ in range(400):
        a = rng.integers(50_000, size=rng.integers(30, 400))
        b = np.where(rng.random(len(a)) < rng.uniform(0, 0.06), 7, a)
        grams = [set(zip(*(x[i:] for i in range(5)), strict=False)) for x in (a, b)]
        similarities.append(len(grams[0] & grams[1]) / len(grams[0] | grams[1]))
        documents += [a, b]
    offsets = np.cumsum([0, *map(len, documents)])
    clusters = NearDuplicateFinder(
        Fragments(np.concatenate(documents).astype(np.uint16), offsets)
    ).find_clusters()
    found, true = (
        (clusters[::2] >= 0) & (clusters[::2] == clusters[1::2]),
        np.array(similarities) >= 0.8,
    )
    assert 100 < true.sum() < 300
    assert not found[~true].any() and found[true].mean() >= 0.99


def test_the_work_budget_depends_only_on_effort_and_fragments_per_chunk():
    few, many, roomy = (np.full(n, size) for n, size in ((9, 100), (10**6, 100), (9, 1000)))
    assert (
        choose_budget(few, 2048, 1) == choose_budget(many, 2048, 1) < choose_budget(roomy, 2048, 1)
    )
    assert choose_budget(few, 2048, 3).sweeps == 3 * choose_budget(few, 2048, 1).sweeps


@pytest.mark.parametrize("mode", [{"exact": True}, {"strategy": "path"}], ids=str)
def test_a_cut_that_leaves_a_near_duplicate_ends_the_group(mode):
    rng, grouped = np.random.default_rng(0), 0
    bodies = rng.integers(60_000, size=(150, 30))
    documents = [d for body in bodies for d in (np.r_[rng.integers(60_000, size=12), body], body)]
    lengths, docs = np.array([len(d) for d in documents]), np.arange(300)
    tokens = np.concatenate(documents).astype(np.uint16)
    buffer = Buffer([tokens], 0 * docs, lengths.cumsum() - lengths, lengths, docs, None)
    for size in range(75, 100):
        plan = planned(buffer, size, rng, **mode)
        for pair in (plan[i - 1 : i + 1] for i in np.flatnonzero(plan["score"])):
            pieces = [documents[s["doc"]][s["start"] :][: s["length"]] for s in pair]
            a, b = (set(zip(*(x[i:] for i in range(5)), strict=False)) for x in pieces)
            assert len(a & b) < 0.8 * max(len(a | b), 1)
            grouped += 1
    assert grouped > 1000
